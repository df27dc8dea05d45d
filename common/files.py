"""Where files live, and how they are written so that a reader never sees half of one."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from common.errors import UserError

ROOT = Path(__file__).resolve().parent.parent


def cache_dir() -> Path:
    """Downloads and derived arrays. Everything in it can be fetched or computed again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GRAPH_CACHE") or home / "mowst-dagcn").expanduser()


def runs_dir() -> Path:
    """The default output folder: runs/ in a checkout, ./runs when installed as a package."""
    return (Path.cwd() if (ROOT / "__init__.py").is_file() else ROOT) / "runs"  # only the wheel has that file


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it into place only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:  # not the file system's: a time-out inside the block, say
            raise
        raise UserError(
            f"cannot write {path}: {error.strerror}. Free space or choose another path."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def digest(value: Any) -> str:
    """A short, stable hash of anything JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
