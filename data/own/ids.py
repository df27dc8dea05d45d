"""Which column holds the nodes' ids, and several tables of nodes joined by it."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data.own.columns import Column, Table, bare, codes, fold, share
from data.own.flags import Options
from data.own.summary import listed, shown

IDS = ("id", "nodeid", "node", "nid", "vertexid", "vertex")  # the usual names, as `bare` spells them
ID_NAME = re.compile(
    r"((^|[\W_])(u?id|[ug]uid|key|idx|index|row|no|nr|num|number|code|serial|ref|account|acct|phone|tel)"
    r"|(user|node|account|customer|row)(id|no|num|number))$",
    re.IGNORECASE,
)


def has_id_name(name: str) -> bool:
    return bool(ID_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name)))


def could_be_ids(values: np.ndarray, name: str = "") -> bool:
    """Are these whole numbers that hardly repeat, and are called like ids or count in even steps?"""
    if np.nansum(values[:100] % 1) or np.nansum(values % 1):
        return False
    steps = np.diff(np.sort(values[~np.isnan(values)]))
    if len(steps) < 19 or np.mean(steps == 0) > 0.1:
        return False
    return has_id_name(name) or bool(steps.all() and np.mean(steps == steps.min()) > 0.5)


def is_index(column: Column) -> bool:
    """Is this the column in which pandas or R wrote the rows' names?"""
    return fold(column.name) in ("", "unnamed: 0", "__index_level_0__")


def named_column(table: Table, options: Options) -> Column | None:
    if options.id_column:
        return table.require(options.id_column, "id_column")
    usual = (column for name in IDS for column in table.columns if bare(column.name) == name)
    return table.get("id") or next(usual, None)


def columns_holding(table: Table, ends: pa.ChunkedArray, least: float) -> list[Column]:
    """The columns of distinct values that hold at least this share of the nodes that the edges name."""
    named = pc.unique(ends)
    return [
        column
        for column in table.columns
        if len(pc.unique(column.cells[:100])) == len(column.cells[:100])
        and (pc.mean(pc.is_in(named, column.cells)).as_py() or 0) >= least
        and len(pc.unique(column.cells)) >= 0.9 * len(column.cells)
    ]


def named_by(ends: pa.ChunkedArray, table: Table, options: Options) -> tuple[Column | None, str | None]:
    """What the edges name where no column is called id: a column, or else the rows from a first number."""
    holding = columns_holding(table, ends, 0.8) if table.matrix is None else []
    candidates, leading = [column for column in holding if not column.is_in(options.keep)], table.columns[0]
    if is_index(leading) and all(column is leading for column in candidates):
        candidates = [leading]
    for ids in candidates[:1]:
        could_be_rank = ids is not leading and not has_id_name(ids.name) and share(ids.cells, r"^\d+$")
        if not could_be_rank and all(column.cells.equals(ids.cells) for column in candidates):
            table.notes.append(f"the ids are in {shown(ids.name) if ids.name else 'the column with no name'}")
            return ids, None
    for start, proof in (("0", "0"), ("1", str(table.rows))):
        if not candidates and (not len(ends) or pc.index(ends, proof).as_py() >= 0):
            return None, start
    if not candidates and share(ends, r"^\d+$") < 0.5:
        table.require("id", "id_column")
    raise table.fault(
        f"no column is called id. The edges may name {listed([c.name for c in candidates]) or 'a column'} "
        "or the rows, which may count from 0 or 1. Say --id-column NAME, --count-from 0 or --count-from 1."
    )


def check_ids(ids: Column) -> None:
    ids.refuse(~ids.is_filled, "is an empty id. Give the node one, or delete the row.")
    earliest = codes(ids.cells, ids.cells)
    if (repeated := earliest != np.arange(len(earliest))).any():
        line = ids.lines[earliest[repeated.argmax()]]
        ids.refuse(repeated, f"is a duplicate id, first on {ids.unit} {line}. Keep one row a node.")


def taken(column: Column, rows: np.ndarray) -> Column:
    """These rows of a column, with a gap where a row is -1."""
    cells = column.cells.take(pa.array(rows, mask=rows < 0)).fill_null("")
    return replace(column, cells=cells, lines=np.append(column.lines, 0)[rows])


def joined(tables: list[Table], options: Options) -> Table:
    """The first table, with the other tables' columns. A node that one of them lacks has gaps there."""
    nodes = tables[0]
    for table in tables[1:]:
        ids = named_column(nodes, options) or nodes.columns[0]
        if not (keys := table.get(ids.name) or named_column(table, options)):
            raise table.fault(f"no column of ids joins it to {nodes.path.name}. Give both a column id.")
        check_ids(keys)
        cause = f"is not an id in {nodes.path.name}. Correct it, or name first the table that has all nodes."
        keys.refuse(codes(keys.cells, ids.cells) < 0, cause)
        rows = codes(ids.cells, keys.cells)
        added = [taken(c, rows) for c in table.columns if c is not keys and not is_index(c)]
        if len(added) == 1 and re.match(r"(target|label)s\.", table.path.name) and not options.label_column:
            added = [replace(added[0], name="label")]
        notes = [*nodes.notes, *table.notes, f"joined by id: {table.path.name}, with {table.rows:,} nodes"]
        nodes = replace(nodes, columns=nodes.columns + added, notes=notes)
    return nodes
