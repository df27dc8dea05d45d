"""The one path from a table of nodes and a table of edges to a graph: which column plays which part."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from common.errors import UserError
from data.graph import UNLABELLED, Graph, adjacency, listed_edges, text_array
from data.own import checks, features, labels, split_columns
from data.own.columns import Column, Table, codes, fold, in_order, share
from data.own.edges import ROW, read_edges
from data.own.encoding import VERSION, unscaled_features
from data.own.flags import Options
from data.own.ids import is_index
from data.own.limits import within
from data.own.summary import Loaded, edge_note, listed, shown

LAYOUTS = {"csv": "tables of nodes and edges", "arrays": "arrays, such as an .npz"}
SAVETXT = r"^\d\.\d{18}e\+0\d$"
TOTAL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|average|mean", re.IGNORECASE)


def build(tables: tuple[Table, Table], options: Options) -> Loaded:
    """Fit an encoding to the tables of nodes and of edges, or apply a checkpoint's."""
    known, predicting = options.known, options.predicting
    layout = "csv" if tables[0].matrix is None else "arrays"
    if layout == "csv" and not (known and known.get("exponents_as_written")):
        tables = whole_numbers(tables[0]), whole_numbers(tables[1])
    check_request(tables[0], layout, options)
    nodes, ids, (source, target, weights) = read_edges(*tables, options)
    edge_path, edge_notes, has_edges = tables[1].path, tables[1].notes, tables[1].rows > 0
    del tables  # the edges' text can be large
    if TOTAL.fullmatch(str(ids.cells[-1]).rstrip(":")) and nodes.rows - 1 not in np.append(source, target):
        raise ids.fault(-1, "looks like a row of totals, not a node. Delete the row, or move it up.")

    columns = [column for column in other_columns(nodes, ids) if not column.is_in(options.drop)]
    spoken_for = {fold(name) for name in (*options.trained_columns, *options.keep)}  # these are features
    free = [column for column in columns if fold(column.name) not in spoken_for]
    label_column = labels.find_labels(nodes, free, options)
    if label_column and label_column.name == ids.name:
        raise nodes.fault("the ids cannot be the labels too. Name another column with --label-column.")
    y, classes = labels.read_labels(label_column, nodes, options)

    if options.split_column and not predicting:
        nodes.require(options.split_column, "split_column")
    shipped, marks = split_columns.read_split([c for c in free if c is not label_column], options)
    origin = f"{nodes.path.name}, column {listed(marks, 3)}"
    if options.split_by and not predicting:
        shipped = [split_columns.by_time(nodes, options.split_by, y, options)]
        origin = f"{shown(options.split_by)}, oldest first"

    columns = [column for column in columns if column is not label_column and column.name not in marks]
    columns.sort(key=lambda column: in_order(fold(column.name)))  # so their order in the file is no matter
    x, recipes = features.read_features(nodes, columns, ids, options)

    adj = adjacency(source, target, nodes.rows, options.directed)
    graph = Graph("", x, adj, y, len(classes), directed=options.directed, class_names=tuple(classes) or None)
    graph = replace(graph, listed_edges=listed_edges(source, target, adj, weights))
    if layout == "csv" or ids.name != ROW or str(ids.cells[0]) != "0":
        graph = replace(graph, ids=text_array(ids.cells.to_pylist()))
    if has_edges and not options.trust_edges:
        checks.check_edges(graph, edge_path)
    notes = [edge_note(source, target, graph), *nodes.notes, *edge_notes]

    # If each pair is listed once and sorted, the direction gives away a node's row, and perhaps its class.
    has_direction = options.directed or bool((source < target).any() and (source > target).any())
    encoding = known or {
        "version": VERSION,
        "layout": layout,
        "features": graph.features,
        "classes": classes,
        "directed": options.directed,
        "keeps_direction": has_direction,
        "options": options.remembered(),
        **recipes,
    }
    if not encoding.get("keeps_direction", True) and graph.listed_edges is not None:
        notes[0] += "; their direction only follows the rows' order, and is not kept"
        graph = replace(graph, listed_edges=None if weights is None else graph.weighted_adj)
    return Loaded(replace(graph, encoding=encoding), shipped, origin, notes)


def as_in_training(graph: Graph, options: Options) -> Graph:
    """A finished graph with the scale and the classes of a checkpoint's encoding."""
    known, its_own, x = options.known or {}, graph.encoding or {}, graph.x
    alike = all(its_own.get(key) == known.get(key) for key in ("columns", "matrix", "left_out"))
    if graph.directed != known["directed"] or (not alike and "columns" in its_own | known):
        raise UserError(f"{graph.name} was not read as in training. Give the path, or its tables.")
    if not alike:  # it was scaled by its own columns
        x, _ = features.matrix_features(Table(Path(graph.name), [], matrix=unscaled_features(graph)), options)
    names = tuple(known["classes"])
    y = np.append(codes(pa.array(graph.label_names), names), UNLABELLED)[graph.y]
    return replace(graph, x=x, y=y, classes=len(names), class_names=names, encoding=known)


def check_request(nodes: Table, layout: str, options: Options) -> None:
    """Refuse a table without rows, and flags or a checkpoint that do not fit it."""
    if not nodes.rows:
        raise nodes.fault("it has no nodes. Export the table again.")
    within(nodes.rows, "nodes", nodes.path)
    if (known := options.known) and known["layout"] != layout:
        cause = f"the features of {nodes.path} differ from the checkpoint's, which came from"
        raise UserError(f"{cause} {LAYOUTS[known['layout']]}. Give the graph in that form, or train on it.")
    if options.missing and layout == "arrays":
        raise UserError(f"--missing is for tables of nodes and edges, not for {nodes.path}. Leave it out.")
    for option in ("drop", "keep", "categorical"):
        for name in getattr(options, option):
            is_number = layout == "arrays" and name.isdecimal() and option != "categorical"
            if not is_number and not (known and name in known["options"].get(option, ())):
                nodes.require(name, option)


def whole_numbers(table: Table) -> Table:
    """The table with 12 where numpy.savetxt wrote 1.200000000000000000e+01."""
    columns = list(table.columns)
    for place, cells in enumerate(column.cells for column in table.columns):
        if pa.types.is_string(cells.type) and share(cells[:1], SAVETXT) and share(cells, SAVETXT) == 1:
            with suppress(pa.ArrowInvalid):  # a fraction
                whole = cells.cast(pa.float64()).cast(pa.int64())
                columns[place] = replace(columns[place], cells=whole.cast(pa.string()))
    return replace(table, columns=columns)


def other_columns(nodes: Table, ids: Column) -> list[Column]:
    """All columns but the ids and a row index."""
    columns = []
    for place, column in enumerate(nodes.columns):
        if column.name == ids.name and (ids.name or not place):
            continue
        if is_index(column) and (column.name or not place):
            nodes.notes.append("left out, as a row index: the column with no name")
        elif fold(column.name):
            columns.append(column)
        else:
            column.refuse(column.is_filled, "is in a column with no name. Name it, or delete it.")
    return columns
