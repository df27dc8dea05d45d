"""An edge table as node numbers and weights: which columns hold them, and which nodes the ends name."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data.own import cells as read_cells
from data.own import ids as node_ids
from data.own.columns import Column, Table, bare, codes, distinct, first, fold, matches, share
from data.own.encoding import ANY_WEIGHTS
from data.own.flags import Options, quoted
from data.own.limits import within
from data.own.summary import listed, shown

# The usual names, as `bare` spells them.
WEIGHTS, PERHAPS_WEIGHTS = ("weight", "weights", "edgeweight"), ("w", "sign")
ENDS = [
    (start + suffix, end + suffix)
    for start, end in (("source", "target"), ("src", "dst"), ("from", "to"), ("start", "end"), ("src", "tgt"),
                       ("src", "dest"), ("source", "destination"), ("source", "dest"))
    for suffix in ("", "id", "node", "nodeid")
] + [(f"{stem}1", f"{stem}2") for stem in ("node", "id", "numericid")]  # fmt: skip
CYTOSCAPE = r"^(?P<source>.+) \(.+\) (?P<target>.+)$"  # an edge's name: A (interacts with) B
ROW = "(row)"  # the name of the ids where the nodes go by their rows' numbers


@dataclass(frozen=True)
class Edges:
    source: np.ndarray  # (E,) node numbers
    target: np.ndarray
    weights: np.ndarray | None


def read_edges(nodes: Table, table: Table, options: Options, notes: list[str]) -> tuple[Table, Column, Edges]:
    """The nodes, with any that --unknown-nodes adds; their ids; and the edges."""
    within(table.rows, "edges", table.path)
    if len(table.columns) >= nodes.rows > 9 and table.rows in (nodes.rows, nodes.rows + 1):
        raise table.fault(
            "this is an adjacency matrix. List a source and a target on each line, or save .mtx."
        )
    weight_column = find_weights(table, options)
    ends = find_ends(table, weight_column, options, notes)
    weights = read_weights(weight_column, ends, options, notes)
    wanted = np.ones(table.rows, bool)
    if weights is not None:
        wanted = weights != 0 if options.negative_edges == "keep" else weights > 0
        if not wanted.all():
            notes.append(f"edges dropped for their weights: {np.count_nonzero(~wanted):,}")

    cells = pa.chunked_array(ends[0].cells.chunks + ends[1].cells.chunks, ends[0].cells.type)
    ids, keys = find_ids(nodes, cells, options.count_from or table.count_from, options, notes)
    numbers = codes(cells, keys.cells.cast(cells.type)).reshape(2, -1)
    if numbers.min(initial=0) < 0:
        cells = cells.cast(pa.string())
        wanted &= ~(matches(cells[: table.rows], "^[#%]").to_numpy() & (numbers[0] < 0))  # comments
    if (unknown := (numbers < 0) & wanted).any():
        check_unknown(nodes, keys, ends, cells.filter(np.tile(wanted, 2)), unknown, options)
        if options.unknown_nodes == "add":
            new = distinct(cells.filter(unknown.ravel()))
            nodes = replace(
                nodes, columns=[longer(c, new if c is ids else [""] * len(new)) for c in nodes.columns]
            )
            ids = longer(ids, new)
            numbers = codes(cells, longer(keys, new).cells).reshape(2, -1)
            notes.append(f"nodes added, with no features or label: {len(new):,}")
        else:
            wanted &= ~unknown.any(0)
            notes.append(f"edges dropped, as they name an unknown node: {np.count_nonzero(unknown.any(0)):,}")
    return nodes, ids, Edges(*numbers[:, wanted], None if weights is None else weights[wanted])


# The columns.


def end_names(names: list[str], options: Options) -> tuple[str, str] | None:
    """The columns of sources and targets, among these."""
    spelled = {bare(name): name for name in names} | {fold(name): name for name in names}
    for source, target in ENDS:
        pair = fold(options.source_column or source), fold(options.target_column or target)
        if pair[0] in spelled and pair[1] in spelled:
            return spelled[pair[0]], spelled[pair[1]]
    return None


def find_ends(table: Table, weights: Column | None, options: Options, notes: list[str]) -> list[Column]:
    others = [column for column in table.columns if not node_ids.is_index(column) and column is not weights]
    headless, flagged = table.names[:2] == ["1", "2"], options.source_column or options.target_column
    lettered = [fold(column.name) for column in others[:2]] in (["u", "v"], ["i", "j"])
    if names := end_names(table.names, options):
        ends = [table.require(name, "source_column") for name in names]
    elif not flagged and (headless or lettered or len(others) == 2):
        if headless and len(table.columns) > 2 and are_triples(*table.columns[:3]):
            raise table.fault(
                "column 3 names nodes, and column 2 may be kinds of relation. "
                "Say --source-column 1 --target-column 3, or --source-column 1 --target-column 2."
            )
        ends = others[:2]
        notes.append(
            f"{table.path.name}: the sources and targets are columns {listed([c.name for c in ends])}"
        )
    elif not flagged and (name := table.get("name")) and share(name.cells, CYTOSCAPE) == 1:
        parts = pc.extract_regex(name.cells, CYTOSCAPE)
        ends = [replace(name, cells=pc.struct_field(parts, end)) for end in ("source", "target")]
    else:
        ends = [
            table.require(options.source_column or "source", "source_column"),
            table.require(options.target_column or "target", "target_column"),
        ]
    if ends[0] is ends[1]:
        raise table.fault("--source-column and --target-column name the same column. Name two.")
    if unused := [column.name for column in others if column.name not in (ends[0].name, ends[1].name)]:
        notes.append(f"{table.path.name}: edges have no features here, so not used: {listed(unused)}")
    return ends


def are_triples(head: Column, relation: Column, tail: Column) -> bool:
    tails = pc.unique(tail.cells)
    return (
        len(tails) > 2 * len(pc.unique(relation.cells)) and pc.mean(pc.is_in(tails, head.cells)).as_py() > 0.3
    )


def find_weights(table: Table, options: Options) -> Column | None:
    if options.weight_column == "none":
        return None
    if options.weight_column not in (None, ANY_WEIGHTS):
        return table.require(options.weight_column, "weight_column")
    usual = (column for column in table.columns if bare(column.name) in WEIGHTS + PERHAPS_WEIGHTS)
    return next(usual, table.get("3") if table.names[:2] == ["1", "2"] else None)


def read_weights(
    column: Column | None, ends: list[Column], options: Options, notes: list[str]
) -> np.ndarray | None:
    """(E,) with 1 for a gap. A column that need not hold weights is never allowed to drop an edge."""
    if column is None or column is ends[0] or column is ends[1]:
        return None
    if not pa.types.is_string(column.cells.type):
        weights = column.cells.to_numpy()
    elif readings := read_cells.read_numbers(
        cells := column.without(read_cells.NUMERIC_GAPS), options.decimal
    ):
        weights = readings[read_cells.decimal_mark(column, readings, set())]
    elif column.name == "3" and not share(cells, read_cells.ANY_NUMBER):
        notes.append(f"{column.path.name}: edges have no features here, so not used: column 3")
        return None
    else:
        row = read_cells.first_misfit(cells, options.decimal)
        raise column.fault(row, "is no weight. Correct it, or say --weight-column none.")

    weights = np.where(np.isnan(weights), 1, weights)
    if (huge := np.abs(weights) > 1e30).any():
        raise column.fault(
            int(huge.argmax()), "is too large a weight. Correct it, or say --weight-column none."
        )
    if (weights <= 0).any() and not options.weight_column and bare(column.name) not in WEIGHTS:
        raise column.fault(
            int(np.argmax(weights <= 0)),
            "would drop its edge if this column holds weights. Say --weight-column none if it holds times or "
            f"kinds, or --weight-column {quoted(column.name)}.",
        )
    if (negative := weights < 0).any() and not options.negative_edges:
        raise column.fault(
            int(negative.argmax()),
            f"is below 0: {negative.sum():,} of the {len(weights):,} edges have a negative weight, and most "
            "models would take them for ordinary edges. Say --negative-edges drop or --negative-edges keep.",
        )
    if (weights == 1).all():
        return None
    notes.append(f"edge weights, for Auto and --weighted: {shown(column.name)} (see --weight-column)")
    return weights


# The nodes that the ends name.


def find_ids(
    nodes: Table, ends: pa.ChunkedArray, count_from: str | None, options: Options, notes: list[str]
) -> tuple[Column, Column]:
    """What the user calls each node, and what the edges call it: its id, or its row's number."""
    ids = node_ids.named_column(nodes, options)
    if ids is None and count_from is None:
        ids = node_ids.column_named_by(ends, nodes, options, notes) if nodes.matrix is None else None
        count_from = None if ids else first_row_number(nodes, ends)
    if ids:
        node_ids.check_ids(ids)
    if ids and count_from is None:
        if nodes.matrix is not None:
            notes.append("the edges name ids, not rows (see --count-from)")
        return ids, ids
    if ids or nodes.matrix is None or count_from == "1":
        notes.append(f"the edges name the nodes by row, from {count_from}")
    numbers = pa.chunked_array([np.arange(nodes.rows) + int(count_from or 0)]).cast(pa.string())
    rows = replace(nodes.columns[0], name=ROW, cells=numbers)
    return ids or rows, rows


def first_row_number(nodes: Table, ends: pa.ChunkedArray) -> str:
    if not len(ends) or first(pc.equal(ends, "0")) >= 0:
        return "0"
    if share(ends, r"^\d+$") < 0.5:
        raise nodes.lacks("id", "id_column")
    if first(pc.equal(ends, str(nodes.rows))) >= 0:
        return "1"
    raise nodes.fault(
        f"no column holds ids, and as no edge names node 0 or node {nodes.rows}, the rows may count from 0 "
        "or 1. Say --count-from 0 or --count-from 1, or name a column with --id-column."
    )


def check_unknown(
    nodes: Table,
    keys: Column,
    ends: list[Column],
    cells: pa.ChunkedArray,
    unknown: np.ndarray,
    options: Options,
) -> None:
    """Refuse ends that name no node, with the likely cause. --unknown-nodes does not hide a shift by one."""
    for end, is_unknown in zip(ends, unknown, strict=True):
        if (empty := pc.equal(end.cells.cast(pa.string()), "").to_numpy() & is_unknown).any():
            raise end.fault(int(empty.argmax()), "is an empty id. Complete the row, or delete it.")
    row, side = divmod(int(unknown.T.argmax()), 2)
    name, where = str(ends[side].cells[row]), nodes.path.name
    cause = f"is not the number of a row in {where}" if keys.name == ROW else f"is not an id in {where}"
    if not options.trust_edges and (advice := shift_advice(keys, cells)):
        raise ends[side].fault(row, f"{cause}, but {advice}. If they are right, say --trust-edges.")
    choices = ["drop", "add"] if nodes.matrix is None else ["drop"]
    if options.unknown_nodes in choices:
        return

    core = re.escape(
        re.sub(r"^0+(?=.)|[.,]0+$", "", name)
    )  # spreadsheets turn 007 into 7, and pandas into 7.0
    near = (
        first(matches(keys.cells, rf"(?i)^0*{core}([.,]0+)?$")) if name.isascii() and len(name) < 99 else -1
    )
    if name == keys.name:
        cause += (
            ", but its first line begins so, and is taken for a header. Add a line that names the columns."
        )
    elif others := [column.name for column in node_ids.columns_holding(nodes, cells, 1)]:
        cause += f", but its column {shown(others[0])} holds them all. Say --id-column {quoted(others[0])}."
    elif near >= 0:
        cause += (
            f", though {shown(str(keys.cells[near]))} is, and ids are compared as text. Write them alike."
        )
    elif unknown.mean() > 0.5 and share(cells, r"^\d+$") == 1 and len(pc.unique(cells)) <= nodes.rows:
        cause += ", nor are most ends. If they are rows' numbers, say --count-from 0 or --count-from 1."
    else:
        flags = " or ".join(f"--unknown-nodes {choice}" for choice in choices)
        cause += f" (edges with an unknown node: {unknown.any(0).sum():,}). Correct them, or say {flags}."
    raise ends[side].fault(row, cause)


def shift_advice(keys: Column, ends: pa.ChunkedArray) -> str | None:
    """What to do if the ends fit the nodes only when shifted by one."""
    named = pc.unique(ends)
    if min(share(named, r"^\d{1,18}$"), share(keys.cells, r"^\d{1,18}$")) < 1:
        return None
    numbers, ids = named.cast(pa.int64()).to_numpy(), keys.cells.cast(pa.int64()).to_numpy()
    for shift, mend in ((1, "Subtract 1 from"), (-1, "Add 1 to")):
        if np.isin(numbers - shift, ids).all():
            are_rows = ids[0] + shift in (0, 1) and (np.diff(ids) == 1).all()
            fix = f"Say --count-from {ids[0] + shift}" if are_rows else f"{mend} each"
            return f"the ends all fit when shifted by one. {fix}"
    return None


def longer(column: Column, cells: list[str]) -> Column:
    lines = np.append(column.lines, column.lines[-1] + 1 + np.arange(len(cells)))
    return replace(column, cells=pa.chunked_array([*column.cells.chunks, cells], pa.string()), lines=lines)
