"""A large graph as arrays in the cache, so that only its first load parses its files.

A damaged snapshot is made again, and a cache that cannot be written costs only time.
"""

import hashlib
import io
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, note
from common.files import atomic, digest
from data import npz
from data.reading import reading, unpickle

READERS = Path(__file__).parent
ENTRIES = 8  # of users' graphs; the most recently used stay


@cache
def code(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


def stamp(files: Sequence[Path]) -> str:
    """A key that changes with these files, and with the code that reads graphs."""
    return digest([code(READERS), [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]])


def write(path: Path, key: str, content: tuple, name: str) -> None:
    """Store a graph called `name` and what comes with it: a small pickle, and beside it the arrays' bytes."""
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps((key, content), protocol=5, buffer_callback=buffers.append)
    parts = [np.frombuffer(buffer.raw(), np.uint8) for buffer in (pickle.PickleBuffer(outline), *buffers)]
    try:
        with atomic(path) as partial, partial.open("wb") as file:
            np.savez(file, *parts)
    except UserError as error:
        note(f"the next load will parse {name} again: {error}")


def read(path: Path, key: str) -> Any:
    """What `write` stored, or None if it is missing, stale or damaged. A zip has checksums."""
    try:
        with reading(path):
            outline, *buffers = npz.load(path).values()
            stored_key, content = unpickle(io.BytesIO(outline), buffers)
    except UserError:
        return None
    with suppress(OSError):
        path.touch()
    return content if stored_key == key else None


def sweep(folder: Path) -> None:
    """Remove old entries, and what a writer that was killed an hour or more ago left behind."""
    with suppress(OSError):  # another process may be sweeping too
        entries = [path for path in folder.iterdir() if path.suffix != ".part"]
        for path in sorted(entries, key=lambda path: -path.stat().st_mtime_ns)[ENTRIES:]:
            path.unlink()
        for path in folder.glob(".*.part"):
            if path.stat().st_mtime < time.time() - 3600:
                path.unlink()
