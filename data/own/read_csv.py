"""A text table as people save it. We find the header, and with it the delimiter; Arrow parses the rest."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4 import UnicodeDammit

from common.errors import UserError
from data.own.columns import PADDING, Column, Table, bare, matches
from data.own.edges import end_names
from data.own.files import seems_to_be
from data.own.flags import Options
from data.own.ids import IDS, named_column
from data.own.labels import LABELS
from data.own.limits import LIMITS, bounded_blocks, within
from data.own.summary import shown

DELIMITERS = ",;\t| "  # a space stands for any run of spaces and tabs
HEADER_WITHIN = 50  # lines
COMMENT = ("#", "%")
NUMBER = r"[-\d.]+(e[-+]\d+)?"
QUOTED = '"(?:[^"]|"")*"'


@dataclass(frozen=True)
class Row:
    """An early line, split by one of the delimiters."""

    line: int
    height: int  # a cell may hold a line break
    delimiter: str
    cells: list[str]
    is_comment: bool


class Text:
    """A file's content, and its first lines under every delimiter."""

    def __init__(self, path: Path, rows: str, options: Options):
        self.path, self.notes, self.has_comments = path, [], rows == "edges"
        text, encoding = decoded(path, options.text_encoding)
        if encoding != "utf-8":
            self.notes.append(f"{path.name}: read as {encoding} (see --text-encoding)")
        text = text.replace("\0", "")  # as fixed-width exports leave
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        self.content = unicodedata.normalize("NFC", text).encode()
        if not self.content.endswith(b"\n"):
            self.content += b"\n"
        starts = np.append(0, np.flatnonzero(np.frombuffer(self.content, np.uint8) == ord("\n")) + 1)
        within(len(starts) - 100, rows, path)  # a header and a title are not rows
        start, end = starts[np.diff(starts).argmax() :][:2]  # of the longest line
        within(len(self.content[start:end].decode()) - 1, "characters on a line", path)

        self.starts = starts[: 2 * HEADER_WITHIN + 1].tolist()  # of the first lines, in `content`
        self.head = [f"{line}\n" for line in self.content[: self.starts[-1]].decode().split("\n")[:-1]]
        self.delimiters = options.delimiter or DELIMITERS
        csv.field_size_limit(max(csv.field_size_limit(), LIMITS["characters on a line"]))

    def rows(self, delimiters: str = "", after: int = 0) -> Iterator[Row]:
        """The early lines that are not blank, each under each delimiter."""
        for number in range(after, min(after + HEADER_WITHIN, len(self.head))):
            is_comment = self.head[number].lstrip().startswith(COMMENT)
            for delimiter in delimiters or self.delimiters:
                lines = self.head[number:]
                if delimiter == " ":
                    lines = [" ".join(lines[0].split()).removeprefix("# ").removeprefix("% ")]
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                try:
                    cells = [cell.strip(PADDING) for cell in next(reader)]
                except csv.Error:  # an unclosed quote must not swallow the rows below
                    continue
                if any(cells):
                    yield Row(number + 1, reader.line_num, delimiter, cells, is_comment)

    def could_be_header(self, row: Row) -> bool:
        """Any title has spaces and any comment has words, so these must also fit the row below."""
        if row.delimiter != " " and not row.is_comment:
            return True
        below = next((later for later in self.rows(row.delimiter, row.line) if not later.is_comment), row)
        widths = [len("\n".join(cells).rstrip().split("\n")) for cells in (row.cells, below.cells)]
        return widths[0] == widths[1] or len(row.cells) == len(below.cells)

    def above(self, row: Row) -> list[Row]:
        """The lines before this one, other than comments."""
        return [early for early in self.rows(row.delimiter) if early.line < row.line and not early.is_comment]

    def fault(self, row: Row, cause: str) -> UserError:
        return UserError(f"{self.path}, line {row.line}: {cause}")

    def table(self, row: Row, is_header: bool = True) -> Table:
        """The table that starts at `row`. Columns with no header are called 1, 2 and so on."""
        within(len(row.cells), "columns", self.path)
        skipped = row.line - 1 + (row.height if is_header else 0)
        body, names = self.content[self.starts[skipped] :], row.cells
        self.content = b""  # a file can be large
        if not is_header:
            names = [str(place) if cell else "" for place, cell in enumerate(names, 1)]
        if not is_header and row.cells[-1].endswith("}"):  # NetworkX ends each edge with a dict
            body = replaced(body, r"(?m)\{.*'weight': (?:np\.\w+\()?([^,})]+).*\}$", r"\1")
            body, names = replaced(body, r"(?m)\{.*\}$", "1"), ["1", "2", "weight"]
        if self.above(row):
            self.notes.append(f"{self.path.name}: skipped what stands above line {row.line}")
        columns = read_rows(body, names, row.delimiter, skipped, self.has_comments, self.path)
        return Table(self.path, columns, row.line, self.notes)


def decoded(path: Path, stated: str | None) -> tuple[str, str]:
    """The text, and the name of its encoding."""
    content = b"".join(bounded_blocks(path))
    if kind := seems_to_be(content[:512]):
        raise UserError(f"{path} is {kind}, not a CSV file. Save it as CSV, plain or with gzip.")
    # Other text is hardly ever valid UTF-8, and the flag may be meant for the graph's other file.
    wanted = [stated] if stated and stated.startswith("utf") else ["utf-8", stated or "windows-1252"]
    decoder = UnicodeDammit(content or b"\n", user_encodings=wanted)
    encoding = decoder.original_encoding or ""
    is_wanted = encoding in (*wanted, decoder.detector.sniffed_encoding)
    if not is_wanted or decoder.contains_replacement_characters:
        raise UserError(
            f"{path} is not text in {' or '.join(wanted)}. Save it as UTF-8, or name its encoding with "
            "--text-encoding (cp1250, cp1251, shift_jis, gbk, utf-16-le...)."
        )
    return decoder.unicode_markup or "", encoding


def read_nodes(path: Path, label: str, options: Options) -> Table:
    """The header is the early line that best shows the names of the ids and `label`, or else usual ones."""
    text, wanted = Text(path, "nodes", options), {bare(options.id_column or "id"), bare(label)}
    usual = {*IDS, *LABELS, *map(bare, options.trained_columns)}

    def score(row: Row) -> tuple[int, int, bool]:
        cells = set(map(bare, row.cells))
        return len(cells & wanted), len(cells & usual), len(row.cells) > 1

    header = None
    for row in text.rows():
        if (not header or score(row) > score(header)) and text.could_be_header(row):
            header = row
        if header and score(header)[0] == len(wanted):
            break
    if not header:
        raise UserError(f"{path} is empty, or has no header in {HEADER_WITHIN} lines. Export it again.")
    if score(header)[1] == 0 and re.fullmatch(NUMBER, header.cells[0]):
        example = shown(f"id{header.delimiter}label")
        raise text.fault(header, f"this is a node, so the table has no header. Add one, such as {example}.")
    for row in text.above(header):
        numbers = any(re.match(r"-?\d", cell) for cell in row.cells[1:])
        if len(row.cells) == len(header.cells) > 2 and row.cells[0] and numbers:
            raise text.fault(header, f"the header stands below line {row.line}, which is a node. Move it up.")
    return text.table(header)


def read_content(path: Path, options: Options) -> Table:
    """Cora's layout, with no header: an id, the features, and last the label."""
    text = Text(path, "nodes", options)
    if not (rows := [row for row in text.rows(" ") if len(row.cells) > 1]):
        raise UserError(f"{path} has no line with an id and a label. Get a fresh copy.")
    table = text.table(rows[0], is_header=False)
    ids, *features, labels = table.columns
    return replace(table, columns=[replace(ids, name="id"), *features, replace(labels, name="label")])


def read_edges(path: Path, nodes: Table, options: Options) -> Table:
    """An edge table with a header that names its ends, with any other header, or with none."""
    text, ids = Text(path, "edges", options), named_column(nodes, options)

    @cache
    def is_node(cell: str) -> bool:
        if ids and not options.count_from:
            return ids.find(cell) >= 0
        return cell.isdecimal() or any(column.find(cell) >= 0 for column in nodes.columns[:50] if cell)

    def is_edge(row: Row) -> bool:
        return len(row.cells) > 1 and all(map(is_node, row.cells[:2]))

    def is_numbering(row: Row) -> bool:
        return row.line == 1 and row.cells == list(map(str, range(len(row.cells))))

    for row in text.rows():
        ends = end_names(row.cells, options)  # --source-column 1 is a place, and names no cell
        if ends and (is_numbering(row) or not ends[0].isdecimal()) and text.could_be_header(row):
            if early := next(filter(is_edge, text.above(row)), None):
                raise text.fault(row, f"the header stands below line {early.line}, an edge. Move it up.")
            return text.table(row)

    rows = [r for r in text.rows() if not r.is_comment or is_node(r.cells[0]) and r.delimiter != " "]
    if not rows:
        raise UserError(f"{path} is empty. For a graph with no edges, write the header source,target.")
    widest = max(rows[: len(text.delimiters)], key=lambda row: len(row.cells))
    start = next(filter(is_edge, rows), widest)
    for row in reversed([row for row in rows if row.delimiter == start.delimiter and row.line <= start.line]):
        if len(row.cells) != len(start.cells):
            continue
        if not row.cells[0] or not any(is_node(cell) or re.fullmatch(NUMBER, cell) for cell in row.cells[:2]):
            is_repeated = len(row.cells) == 2 and row.cells[0] == row.cells[1]
            return text.table(replace(row, cells=["source", "target"]) if is_repeated else row)
        start = row  # an edge, though perhaps to an unknown node
    if is_numbering(start) and start.delimiter != " " and options.edge_header != "no":
        if not options.edge_header:
            advice = "Say --edge-header no if it is an edge, or --edge-header yes"
            raise text.fault(start, f"0,1 could be an edge, or the header that pandas writes. {advice}.")
        return text.table(replace(start, cells=[str(int(cell) + 1) for cell in start.cells]))
    return text.table(start, is_header=False)


def replaced(content: bytes, pattern: str, replacement: str) -> bytes:
    return pc.replace_substring_regex(pa.scalar(content, pa.large_binary()), pattern, replacement).as_py()


def regular(body: bytes, delimiter: str, skipped: int, path: Path) -> bytes:
    """The body without spaces that Arrow would take for cells. A quote that would run on is refused."""
    mark = rf"\x{ord(delimiter):02x}"
    if delimiter == " ":
        body = body.replace(b"\t", b" ")
        if body.startswith(b" ") or any(run in body for run in (b"  ", b"\n ", b" \n")):
            body = replaced(body, rf"(?m)({QUOTED})|^ +| +$|( ) +", r"\1\2")
    elif b'"' in body and b' "' in body:  # one byte is found far sooner
        body = replaced(body, rf"(^|[\n{mark}]) *({QUOTED})", r"\1\2")
    cells = rf'(?:(?:{QUOTED}|[^"\n{mark}][^\n{mark}]*|)[\n{mark}])*'
    if b'"' in body and not matches(pa.scalar(body, pa.large_binary()), f"^{cells}$").as_py():
        sound = re.match(f"{cells}+".encode(), body)
        line = skipped + 1 + body.count(b"\n", 0, sound.end() if sound else 0)
        raise UserError(
            f"{path}, line {line}: a cell begins with a quote but does not end with one. "
            'Close it, and write a quote inside a quoted cell as "".'
        )
    return body


def parse(body: bytes, width: int, delimiter: str) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    """The rows of this width, and the others."""
    names = list(map(str, range(width)))
    ragged: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(body or b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 25),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=b'"' in body,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    return table, ragged


def read_rows(
    body: bytes, names: list[str], delimiter: str, skipped: int, comments: bool, path: Path
) -> list[Column]:
    """The body's columns. Blank rows are left out, and trailing delimiters may be too many or too few."""
    width, named = len(names), max(place for place, name in enumerate(names, 1) if name)
    table, ragged = parse(regular(body, delimiter, skipped, path), width, delimiter)
    mended, misfit = [], None
    for row in ragged:
        text = row.text.rstrip(delimiter + PADDING + "\x1a")  # DOS ends a file with Ctrl-Z
        filled = row.actual_columns - row.text.count(delimiter, len(text))
        if not text or (comments and text.lstrip().startswith(COMMENT)):
            text, filled = "", 1
        elif row.actual_columns < named or filled > width:
            text, filled, misfit = "", 1, misfit or row
        mended.append(text + delimiter * (width - filled) + "\n")
    if ragged:
        places = np.array([row.number - 1 for row in ragged])
        places = np.concatenate([np.delete(np.arange(len(table) + len(ragged)), places), places])
        table = pa.concat_tables([table, parse("".join(mended).encode(), width, delimiter)[0]])
        table = table.take(np.argsort(places))

    lines = np.arange(skipped + 1, skipped + 1 + len(table))
    if b'"' in body and body.count(b"\n") > len(table):
        breaks = np.sum([pc.count_substring(cells, "\n").to_numpy() for cells in table.columns], axis=0)
        lines += np.cumsum(breaks) - breaks
    if misfit:
        raise UserError(
            f"{path}, line {lines[misfit.number - 1]}: {shown(misfit.text)} has {misfit.actual_columns} "
            f"cell{'s' if misfit.actual_columns > 1 else ''}, but the table has {width} columns. "
            f"Complete or delete the row, and quote any cell that contains {delimiter!r}."
        )

    columns = table.columns
    if not body.isascii() or any(byte in body for byte in b' \t"'):  # else nothing can be padded
        columns = [pc.utf8_trim(cells, PADDING) for cells in columns]
    kept = np.zeros(len(lines), dtype=bool)
    for cells in columns:
        if not kept.all():
            kept |= pc.binary_length(cells).to_numpy() > 0
    if not kept.all():
        columns, lines = [cells.filter(kept) for cells in columns], lines[kept]
    named_cells = zip(names, columns, strict=True)
    return [Column(name, cells, lines, path, "line", delimiter) for name, cells in named_cells]
