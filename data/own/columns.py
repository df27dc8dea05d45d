"""A table from any format, as columns of trimmed text that know where each cell came from."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from common.errors import UserError
from data.own.flags import flag
from data.own.limits import within
from data.own.summary import listed, shown

PADDING = " \t\n\xa0\u2009\u200b\u202f\u3000\ufeff"


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.ChunkedArray  # text, with "" for an empty cell; only the edges of arrays stay numbers
    lines: np.ndarray | range
    path: Path
    unit: str = "line"  # what `lines` counts
    delimiter: str = ""

    def fault(self, row: int, cause: str) -> UserError:
        """`cause` continues a sentence that begins with the cell."""
        place = f"{self.path}, {self.unit} {self.lines[row]}, column {shown(self.name)}"
        return UserError(f"{place}: {shown(str(self.cells[row]))} {cause}")

    def refuse(self, wrong: Any, cause: str) -> None:
        """Raise the `fault` of the first row where the mask `wrong` holds, if there is one."""
        if (wrong := np.asarray(wrong, dtype=bool)).any():
            raise self.fault(int(wrong.argmax()), cause)

    @property
    def is_filled(self) -> np.ndarray:
        return pc.binary_length(self.cells).to_numpy() > 0

    def find(self, text: str) -> int:
        """The first row that holds this, or -1."""
        return pc.index(self.cells, text).as_py()

    def without(self, gaps: Iterable[str]) -> pa.ChunkedArray:
        """The cells, with empty ones and these as nulls."""
        gap = among(self.cells, ["", *gaps])
        return pc.if_else(gap, None, self.cells) if pc.any(gap).as_py() else self.cells

    def is_in(self, names: Iterable[str]) -> bool:
        return fold(self.name) in map(fold, names)


@dataclass(frozen=True)
class Table:
    """Nodes or edges. Every format is read as one table of each."""

    path: Path
    columns: list[Column]
    header_line: int = 0  # 0 if the file has no lines, or no header
    notes: list[str] = field(default_factory=list)  # for the summary; each step of reading adds its own
    matrix: np.ndarray | sp.sparray | None = None  # (N, f) the features of arrays, which have no names
    classes: Sequence[str] = ()  # the labels' order, if the format gives one
    count_from: str | None = None  # the first row's number, if the format says that the edges name rows

    def __post_init__(self) -> None:
        within(len(self.columns), "columns", self.path)
        if repeated := [name for name, count in Counter(map(fold, self.names)).items() if name and count > 1]:
            raise self.fault(f"two columns are called {shown(repeated[0])}. Rename or delete one.")

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def rows(self) -> int:
        return len(self.columns[0].cells)

    def get(self, name: str) -> Column | None:
        return next((column for column in self.columns if column.is_in([name])), None)

    def require(self, name: str, option: str) -> Column:
        if (column := self.get(name)) is None:
            cause = f"no column is called {shown(name)} (there are {listed(self.names)})"
            raise self.fault(f"{cause}. Name the right one with {flag(option)}.")
        return column

    def fault(self, cause: str) -> UserError:
        place = f"{self.path}, line {self.header_line}" if self.header_line else self.path
        return UserError(f"{place}: {cause}")


def table_of(path: Path, columns: dict[str, Any], unit: str, **about: Any) -> Table:
    """A table of arrays, from a format without lines. Messages count its rows from 1, each as a `unit`."""
    rows = range(1, max(map(len, columns.values())) + 1)
    chunked = {n: pa.chunked_array([a]) if isinstance(a, np.ndarray) else a for n, a in columns.items()}
    return Table(path, [Column(name, cells, rows, path, unit) for name, cells in chunked.items()], **about)


def fold(name: str) -> str:
    """A column's name without what people vary: case, spacing, and the # that numpy.savetxt puts first."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().strip(PADDING).removeprefix("#").split())


def bare(name: str) -> str:
    """A name as the usual ones are listed: Node ID is nodeid, Neo4j's user:ID(User) is id, w:float is w."""
    name = re.sub(r"^.*:((start_|end_)?id)(\(.*\))?$", r"\1", fold(name))
    return re.sub(r":(int|long|float|double|string|boolean)$|[ _.~-]", "", name)


def in_order(text: str) -> list[object]:
    """A sort key under which f2 comes before f10, and -1 before 0."""
    parts = re.split(r"((?:^-)?[0-9]{1,18})", text)
    return [[int(part) if place % 2 else part for place, part in enumerate(parts)], text]


def among(cells: pa.ChunkedArray, texts: Iterable[str]) -> pa.ChunkedArray:
    return pc.is_in(cells, pa.array(list(texts), pa.string()))


def matches(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, pattern)


def all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    """Gaps aside. The first cells are tried first, since most columns fail there."""
    parts = (part for part in (cells[:100], cells[100:]) if len(part))
    return all(pc.all(matches(part, pattern), min_count=0).as_py() for part in parts)


def share(cells: pa.ChunkedArray, pattern: str) -> float:
    """The share of the cells that match, gaps aside."""
    return pc.mean(matches(cells, pattern)).as_py() or 0.0


def distinct(cells: pa.ChunkedArray) -> list[str]:
    return sorted(pc.unique(cells).drop_null().to_pylist(), key=in_order)


def codes(cells: pa.ChunkedArray, values: Sequence[str] | pa.ChunkedArray) -> np.ndarray:
    """Each cell's place among `values`, or -1."""
    known = values if isinstance(values, pa.ChunkedArray) else pa.array(values, pa.string())
    return pc.index_in(cells, known).fill_null(-1).to_numpy()


def sample(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A thousand cells or so, from all over the column and none a gap: enough to tell its kind."""
    present = cells.drop_null()
    return present.take(np.arange(0, len(present), len(present) // 1000 + 1))
