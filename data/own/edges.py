"""An edge table as node numbers and weights: which columns hold them, and which nodes the ends name."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data.own.cells import ANY_NUMBER, NUMERIC_GAPS, decimal_mark, first_misfit, read_numbers
from data.own.columns import Column, Table, bare, codes, distinct, fold, matches, share
from data.own.encoding import ANY_WEIGHTS
from data.own.flags import Options, quoted
from data.own.ids import check_ids, columns_holding, is_index, named_by, named_column, taken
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
Edges = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # (E,) sources, targets and any weights


def read_edges(nodes: Table, table: Table, options: Options) -> tuple[Table, Column, Edges]:
    """The nodes, with any that --unknown-nodes adds; their ids; and the edges."""
    within(table.rows, "edges", table.path)
    weight_column = find_weights(table, options)
    ends = find_ends(table, weight_column, options)
    if weight_column is None or any(end is weight_column for end in ends):
        weights, wanted = None, np.ones(table.rows, bool)
    else:
        weights, wanted = read_weights(weight_column, options, table.notes)

    cells = pa.chunked_array(ends[0].cells.chunks + ends[1].cells.chunks, ends[0].cells.type)
    ids, keys = find_ids(nodes, cells, options.count_from or table.count_from, options)
    numbers = codes(cells, keys.cells.cast(cells.type)).reshape(2, -1)
    if numbers.min(initial=0) < 0:
        cells = cells.cast(pa.string())
        wanted &= ~(matches(cells[: table.rows], "^[#%]").to_numpy() & (numbers[0] < 0))  # comments
    if (unknown := (numbers < 0) & wanted).any():
        check_unknown(nodes, keys, ends, cells.filter(np.tile(wanted, 2)), unknown, options)
    if unknown.any() and options.unknown_nodes == "add":
        new = distinct(cells.filter(unknown.ravel()))
        numbers = np.where(unknown, nodes.rows + codes(cells, new).reshape(2, -1), numbers)
        rows = np.append(np.arange(nodes.rows), np.full(len(new), -1))
        nodes = replace(nodes, columns=[taken(column, rows) for column in nodes.columns])
        ids = replace(taken(ids, rows), cells=pa.chunked_array([*ids.cells.chunks, new], pa.string()))
        table.notes.append(f"nodes added, with no features or label: {len(new):,}")
    elif unknown.any():
        wanted &= ~unknown.any(0)
        table.notes.append(f"edges dropped, as they name an unknown node: {unknown.any(0).sum():,}")
    return nodes, ids, (numbers[0, wanted], numbers[1, wanted], None if weights is None else weights[wanted])


# The columns.


def end_names(names: list[str], options: Options) -> tuple[str, str] | None:
    """The columns of sources and targets, among these."""
    spelled = {bare(name): name for name in names} | {fold(name): name for name in names}
    for source, target in ENDS:
        pair = fold(options.source_column or source), fold(options.target_column or target)
        if pair[0] in spelled and pair[1] in spelled:
            return spelled[pair[0]], spelled[pair[1]]
    return None


def find_ends(table: Table, weights: Column | None, options: Options) -> list[Column]:
    others = [column for column in table.columns if not is_index(column) and column is not weights]
    headless, flagged = table.names[:2] == ["1", "2"], options.source_column or options.target_column
    lettered = [fold(column.name) for column in others[:2]] in (["u", "v"], ["i", "j"])
    names = end_names(table.names, options)
    if not (names or flagged) and len(table.columns) > max(9, table.rows - 2):
        raise table.fault(
            "this is an adjacency matrix, or an edge_index. List one edge on each line instead."
        )
    if not (names or flagged) and (headless or lettered or len(others) == 2):
        if headless and len(table.columns) > 2 and options.weight_column in (None, "none"):
            refuse_triples(table)
        names = others[0].name, others[1].name
        table.notes.append(f"{table.path.name}: the sources and targets are columns {listed(names)}")
    if not (names or flagged) and (name := table.get("name")) and share(name.cells, CYTOSCAPE) == 1:
        parts = pc.extract_regex(name.cells, CYTOSCAPE)
        return [replace(name, cells=pc.struct_field(parts, end)) for end in ("source", "target")]
    names = names or (options.source_column or "source", options.target_column or "target")
    source, target = table.require(names[0], "source_column"), table.require(names[1], "target_column")
    if source is target:
        raise table.fault("--source-column and --target-column name the same column. Name two.")
    if unused := [column.name for column in others if not column.is_in(names)]:
        table.notes.append(f"{table.path.name}: edges have no features here, so not used: {listed(unused)}")
    return [source, target]


def refuse_triples(table: Table) -> None:
    """Ask about a third column that names nodes, as in head, relation, tail, or in lists of neighbours."""
    heads, middles, tails = (pc.unique(column.cells) for column in table.columns[:3])
    if len(tails) > max(10, len(middles) / 2) and pc.mean(pc.is_in(tails, heads)).as_py() > 0.3:
        raise table.fault(
            "column 3 seems to name nodes. If a line lists a node's neighbours, write one edge a line. "
            "Otherwise say --source-column 1 --target-column 3, or --source-column 1 --target-column 2."
        )


def find_weights(table: Table, options: Options) -> Column | None:
    if options.weight_column == "none":
        return None
    if options.weight_column not in (None, ANY_WEIGHTS):
        return table.require(options.weight_column, "weight_column")
    usual = (column for column in table.columns if bare(column.name) in WEIGHTS + PERHAPS_WEIGHTS)
    return next(usual, table.get("3") if table.names[:2] == ["1", "2"] else None)


def read_weights(column: Column, options: Options, notes: list[str]) -> tuple[np.ndarray | None, np.ndarray]:
    """The weights, unless all are 1, and which rows are edges. Only a column of known meaning drops any."""
    name, ignore = shown(column.name), "Correct it, or say --weight-column none."
    cells = column.without(NUMERIC_GAPS) if pa.types.is_string(column.cells.type) else None
    if cells is None:
        weights = column.cells.to_numpy()
    elif readings := read_numbers(cells, options.decimal):
        weights = readings[decimal_mark(column, readings, set())]
    elif column.name == "3" and not share(cells, ANY_NUMBER):
        notes.append(f"{column.path.name}: edges have no features here, so not used: {name}")
        weights = np.ones(len(cells))
    else:
        raise column.fault(first_misfit(cells, options.decimal), f"is no weight. {ignore}")

    weights = np.where(np.isnan(weights), 1, weights)
    column.refuse(np.abs(weights) > 1e30, f"is too large a weight. {ignore}")
    if not options.weight_column and bare(column.name) not in WEIGHTS:
        advice = f"Say --weight-column none for times or kinds, or --weight-column {quoted(column.name)}"
        column.refuse(weights <= 0, f"would drop its edge if this column holds weights. {advice}.")
    if not options.negative_edges:
        cause = f"{np.count_nonzero(weights < 0):,} of the {len(weights):,} edges have a negative weight"
        advice = "Say --negative-edges drop, or --negative-edges keep"
        column.refuse(weights < 0, f"is below 0: {cause}, which most models take for a friend. {advice}.")
    wanted = weights != 0 if options.negative_edges == "keep" else weights > 0
    if (weights == 1).all():
        return None, wanted
    notes.append(f"weights, for Auto and --weighted: {name}; edges dropped for theirs: {(~wanted).sum():,}")
    return weights, wanted


# The nodes that the ends name.


def find_ids(nodes: Table, ends: pa.ChunkedArray, start: str | None, options: Options) -> list[Column]:
    """What the user calls each node, and what the edges call it: its id, or its row counted from `start`."""
    ids = named_column(nodes, options)
    if ids is None and start is None:
        ids, start = named_by(ends, nodes, options)
    if ids:
        check_ids(ids)
    if (ids and nodes.matrix is not None) or (start and nodes.matrix is None) or start == "1":
        nodes.notes.append(f"the edges name {f'rows, from {start}' if start else 'ids'} (see --count-from)")
    if ids and start is None:
        return [ids, ids]
    numbers = pa.chunked_array([np.arange(nodes.rows) + int(start or 0)]).cast(pa.string())
    rows = replace(nodes.columns[0], name=ROW, cells=numbers)
    return [ids or rows, rows]


def check_unknown(
    nodes: Table, keys: Column, ends: list[Column], cells: pa.ChunkedArray, unknown: Any, options: Options
) -> None:
    """Refuse ends that name no node, with the likely cause. --unknown-nodes does not hide a shift by one."""
    for end, is_unknown in zip(ends, unknown, strict=True):
        is_empty = pc.equal(end.cells.cast(pa.string()), "").to_numpy()
        end.refuse(is_empty & is_unknown, "is an empty id. Complete the row, or delete it.")
    row, side = divmod(int(unknown.T.argmax()), 2)
    name, choices = str(ends[side].cells[row]), ["drop", "add"] if nodes.matrix is None else ["drop"]
    unpadded = re.escape(re.sub(r"^0+(?=.)|[.,]0+$", "", name[:99]))  # Excel drops zeros, and pandas adds .0
    if not options.trust_edges and (advice := shift_advice(keys, cells)):
        why = f", but the ends all fit when shifted by one. {advice}, or --trust-edges if they are right"
    elif options.unknown_nodes in choices:
        return
    elif name == keys.name:
        why = ", but its first line begins so, and is taken for a header. Add a line that names the columns"
    elif others := [column.name for column in columns_holding(nodes, cells, 1)]:
        why = f", but its column {shown(others[0])} holds them all. Say --id-column {quoted(others[0])}"
    elif name.isascii() and (near := keys.cells.filter(matches(keys.cells, rf"(?i)^0*{unpadded}([.,]0+)?$"))):
        why = f", though {shown(str(near[0]))} is, and ids are compared as text. Write them alike"
    elif unknown.mean() > 0.5 and share(cells, r"^\d+$") == 1 and len(pc.unique(cells)) <= nodes.rows:
        why = ", nor are most ends. If they are rows' numbers, say --count-from 0 or --count-from 1"
    else:
        flags = " or ".join(f"--unknown-nodes {choice}" for choice in choices)
        why = f" (edges with an unknown node: {unknown.any(0).sum():,}). Correct them, or say {flags}"
    what = "a row" if keys.name == ROW else "an id"
    raise ends[side].fault(row, f"is not {what} in {nodes.path.name}{why}.")


def shift_advice(keys: Column, ends: pa.ChunkedArray) -> str | None:
    """What to do if the ends fit the nodes only when shifted by one."""
    named = pc.unique(ends)
    if min(share(named, r"^\d{1,18}$"), share(keys.cells, r"^\d{1,18}$")) < 1:
        return None
    numbers, ids = named.cast(pa.int64()).to_numpy(), keys.cells.cast(pa.int64()).to_numpy()
    for shift, mend in ((1, "Subtract 1 from"), (-1, "Add 1 to")):
        if np.isin(numbers - shift, ids).all():
            are_rows = ids[0] + shift in (0, 1) and (np.diff(ids) == 1).all()
            return f"Say --count-from {ids[0] + shift}" if are_rows else f"{mend} each"
    return None
