"""How large a user's graph may be, and the checks that refuse a larger one before it fills the memory."""

import gzip
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common.errors import UserError
from data.reading import reading

LIMITS = {
    "nodes": 50_000_000,  # ogbn-products has 2.4 million
    "edges": 1_000_000_000,  # it has 62 million; both directions of these still fit 32-bit indices
    "features": 1_000_000,
    "columns": 100_000,
    "classes": 10_000,
    "bytes": 32 << 30,  # of one file, unpacked
    "characters on a line": 4 << 20,
}
# Deflate reaches 1,032 to 1 on pure repetition. A bag of words, written out in full, stays under 500.
RATIO, ANY_RATIO_UP_TO = 500, 256 << 20


def within(count: int, what: str, where: Path | str) -> None:
    if count > LIMITS[what]:
        raise UserError(
            f"{where} has more than {LIMITS[what]:,} {what}, which is the limit. Use a part of it."
        )


def check_unpacked(size: int, packed: int, path: Path) -> None:
    within(size, "bytes", path)
    if size > max(ANY_RATIO_UP_TO, RATIO * packed):
        raise UserError(
            f"{path} unpacks to over {RATIO} times its size, as a compression bomb does. "
            "If you trust it, save it uncompressed."
        )


def bounded_blocks(path: Path) -> Iterator[bytes]:
    """A file's content, while it stays within the limits. gzip is known by its first bytes, not its name."""
    size = 0
    with reading(path), path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        while block := content.read(1 << 22):
            size += len(block)
            check_unpacked(size, file.tell(), path)
            yield block


def check_lines(content: bytes, rows: str, path: Path) -> None:
    """Refuse a table with too many lines, or too long a line. `rows` is nodes or edges."""
    within(content.count(b"\n") - 100, rows, path)  # a header and a title are not rows
    start, longest = 0, LIMITS["characters on a line"]
    while start + longest < len(content):
        end = content.rfind(b"\n", start, start + longest + 1)
        if end < 0:
            end = content.find(b"\n", start)
            within(len(content[start:end].decode()), "characters on a line", path)
        start = end + 1


def check_archive(path: Path) -> set[str]:
    """Refuse an oversized zip by its headers alone, since NumPy allocates whatever a header asks for.

    Returns the names of the pickled arrays.
    """
    pickled = set()
    with reading(path), zipfile.ZipFile(path) as archive:
        check_unpacked(sum(entry.file_size for entry in archive.infolist()), path.stat().st_size, path)
        for entry in archive.infolist():
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{entry.filename} is compressed in a way that NumPy does not write")
            with archive.open(entry) as file:
                if file.read(6) != np.lib.format.MAGIC_PREFIX:
                    continue
                first = file.read(2)[0] == 1
                header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, _, dtype = header(file)
            if dtype.hasobject:
                pickled.add(entry.filename.removesuffix(".npy"))
            elif math.prod(shape) * max(dtype.itemsize, 1) > entry.file_size:
                raise ValueError(f"{entry.filename} is too short for its shape, {shape}")
    return pickled
