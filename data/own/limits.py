"""How large a user's graph may be, and the checks that refuse a larger one before it fills the memory."""

import gzip
import zipfile
from collections.abc import Iterator
from pathlib import Path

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
        raise UserError(f"{where} has more than {LIMITS[what]:,} {what}, which is the limit. Use a part.")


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


def check_archive(path: Path) -> list[str]:
    """The names in a zip. An oversized one is refused by its headers, beyond which `zipfile` never reads."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is a zip archive that is cut off. Copy it again.")
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(entry.file_size for entry in archive.infolist()), path.stat().st_size, path)
        if any(entry.compress_type > zipfile.ZIP_DEFLATED for entry in archive.infolist()):
            raise ValueError("it is compressed in a way that NumPy does not write")
        return archive.namelist()
