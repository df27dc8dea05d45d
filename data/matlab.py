"""MATLAB 5 files. SciPy reads them, but a damaged one can crash it, so their structure is checked first.

A file is a 128-byte header and then elements, each led by its type and length. A matrix holds elements too.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

COMPRESSED = 15
NUMBERS = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13}  # the types of element that hold integers or floats
SPARSE, DENSE = 5, range(6, 16)  # classes of matrix
COMPLEX = 0x800


def elements(file: IO[bytes], order: str, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The type of each element between two positions, and where its content starts and ends."""
    while start < end:
        file.seek(start)
        kind, length = struct.unpack(order + "II", file.read(8))
        if kind >> 16:  # up to four bytes of content, packed with their type and length into eight
            kind, length = kind & 0xFFFF, 0
        yield kind, start + 8, start + 8 + length
        start += 8 + length + (0 if kind == COMPRESSED else -length % 8)
    if start != end:
        raise ValueError("it is cut off")


def check(path: Path, thorough: bool = True) -> None:
    """Raise an error unless the file is whole. `thorough` also checks what is compressed."""
    with path.open("rb") as file:
        header, size = file.read(128), path.stat().st_size
        if not header.startswith(b"MATLAB 5") or size <= 128:
            raise ValueError("it is not a MATLAB 5 file")
        order = "<" if header.endswith(b"IM") else ">"
        for kind, start, end in list(elements(file, order, 128, size)):
            if kind != COMPRESSED:
                check_matrix(file, order, start, end)
            elif thorough:
                file.seek(start)
                zlib.decompress(file.read(end - start))  # the stream ends with a checksum


def check_matrix(file: IO[bytes], order: str, start: int, end: int) -> None:
    """Flags, shape and name; then values, or a sparse matrix's three arrays; then imaginary parts."""
    kinds = [kind for kind, _, _ in elements(file, order, start, end)]
    file.seek(start + 8)
    (flags,) = struct.unpack(order + "I", file.read(4))
    if flags & 0xFF in (SPARSE, *DENSE):
        arrays = (3 if flags & 0xFF == SPARSE else 1) + bool(flags & COMPLEX)
        if len(kinds) != 3 + arrays or not NUMBERS.issuperset(kinds[3:]):
            raise ValueError("a matrix in it is damaged")


def load(path: Path, *names: str) -> list[Any]:
    from scipy.io import loadmat  # slow to import

    check(path)
    variables = loadmat(path, variable_names=names)
    return [variables[name] for name in names]
