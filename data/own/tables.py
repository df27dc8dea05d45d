"""The one path from a table of nodes and a table of edges to a graph: which column plays which part."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import UserError
from data.graph import UNLABELLED, Graph, adjacency, listed_edges, text_array
from data.own import checks, drift, features, labels, split_columns
from data.own.columns import Column, Table, first, fold, in_order, share
from data.own.edges import ROW, Edges, read_edges
from data.own.encoding import VERSION, Encoding
from data.own.flags import Options
from data.own.ids import is_index
from data.own.limits import within
from data.own.summary import Loaded, edge_note, listed

LAYOUTS = {"csv": "tables of nodes and edges", "arrays": "arrays, such as an .npz"}
SAVETXT = r"^\d\.\d{18}e\+0\d$"
TOTAL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|average|mean", re.IGNORECASE)


def build(
    tables: tuple[Table, Table], options: Options, known: Encoding | None, for_prediction: bool
) -> Loaded:
    """Fit an encoding to the tables, or apply a checkpoint's, which is `known`."""
    nodes, links = tables
    notes, layout = nodes.notes + links.notes, "csv" if nodes.matrix is None else "arrays"
    check_request(nodes, layout, options, known)
    if layout == "csv" and not (known and known.get("exponents_as_written")):
        nodes, links = (
            replace(table, columns=[*map(whole_numbers, table.columns)]) for table in (nodes, links)
        )
    where, has_edges = links.path, links.rows > 0
    nodes, ids, edges = read_edges(nodes, links, options, notes)
    del tables, links  # the edges' text can be large
    last = nodes.rows - 1
    if TOTAL.fullmatch(str(ids.cells[last]).rstrip(":")) and last not in np.append(
        edges.source, edges.target
    ):
        raise ids.fault(last, "looks like a row of totals, not a node. Delete the row, or move it up.")

    columns = [column for column in other_columns(nodes, ids, notes) if not column.is_in(options.drop)]
    trained = [recipe["name"] for recipe in known["columns"]] if known and layout == "csv" else []
    free = [column for column in columns if not column.is_in([*trained, *options.keep])]  # for other parts
    label_column, y, classes = read_labels(nodes, ids, free, options, known, for_prediction, notes)
    if options.split_column and not for_prediction:
        nodes.require(options.split_column, "split_column")
    shipped, marks = split_columns.read_split([c for c in free if c is not label_column], options)
    origin = f"{nodes.path.name}, column {listed(marks, 3)}"
    if options.split_by and not for_prediction:
        shipped, origin = split_columns.by_time(nodes, y, options, notes)

    columns = [column for column in columns if column is not label_column and column.name not in marks]
    columns.sort(key=lambda column: in_order(fold(column.name)))  # so their order in the file is no matter
    try:
        x, recipes = features.read_features(nodes, columns, ids, options, known, notes)
    except drift.Differs as error:
        raise UserError(
            f"the features of {nodes.path} differ from the checkpoint's: {error}. Check the columns' units, "
            "names and order, or say --trust-columns if they are right."
        ) from None

    has_ids = layout == "csv" or ids.name != ROW or str(ids.cells[0]) != "0"
    adj = adjacency(edges.source, edges.target, nodes.rows, options.directed)
    graph = Graph(
        "",
        x,
        adj,
        y,
        len(classes),
        directed=options.directed,
        ids=text_array(ids.cells.to_pylist()) if has_ids else None,
        class_names=tuple(classes) or None,
        listed_edges=listed_edges(edges.source, edges.target, adj, edges.weights),
    )
    if has_edges and not options.trust_edges:
        checks.check_edges(graph, where)
    notes.insert(0, edge_note(edges.source, edges.target, graph))
    keeps_direction = known.get("keeps_direction", True) if known else has_direction(edges, options)
    if not keeps_direction and graph.listed_edges is not None:
        notes[0] += "; their direction is not kept, as it only follows the order of the rows"
        graph = replace(graph, listed_edges=None if edges.weights is None else graph.weighted_adj)
    encoding = known or {
        "version": VERSION,
        "layout": layout,
        "features": graph.features,
        "classes": classes,
        "directed": options.directed,
        "keeps_direction": keeps_direction,
        "options": options.remembered(),
        **recipes,
    }
    return Loaded(replace(graph, encoding=encoding), shipped, origin, notes)


def check_request(nodes: Table, layout: str, options: Options, known: Encoding | None) -> None:
    """Refuse a table without rows, and flags or a checkpoint that do not fit it."""
    if not nodes.rows:
        raise nodes.fault("it has no nodes. Export the table again.")
    within(nodes.rows, "nodes", nodes.path)
    if known and known["layout"] != layout:
        raise UserError(
            f"the features of {nodes.path} differ from the checkpoint's, which came from "
            f"{LAYOUTS[known['layout']]}. Give the graph in that form, or train on this one."
        )
    if options.missing and layout == "arrays":
        raise UserError(f"--missing is for tables of nodes and edges, not for {nodes.path}. Leave it out.")
    for option in ("drop", "keep", "categorical"):
        for name in getattr(options, option):
            is_number = layout == "arrays" and name.isdecimal() and option != "categorical"
            if not is_number and not (known and name in known["options"].get(option, ())):
                nodes.require(name, option)


def whole_numbers(column: Column) -> Column:
    """The column with 12 where numpy.savetxt wrote 1.200000000000000000e+01."""
    cells = column.cells
    if pa.types.is_string(cells.type) and share(cells[:1], SAVETXT) and share(cells, SAVETXT) == 1:
        numbers = cells.cast(pa.float64())
        if pc.all(pc.equal(numbers, pc.floor(numbers))).as_py():
            return replace(column, cells=numbers.cast(pa.int64()).cast(pa.string()))
    return column


def other_columns(nodes: Table, ids: Column, notes: list[str]) -> list[Column]:
    """All columns but the ids and a row index."""
    columns = []
    for place, column in enumerate(nodes.columns):
        if column.name == ids.name and (ids.name or not place):
            continue
        if is_index(column) and (column.name or not place):
            notes.append("left out, as a row index: the column with no name")
        elif fold(column.name):
            columns.append(column)
        elif (row := first(pc.not_equal(column.cells, ""))) >= 0:
            raise column.fault(row, "is in a column with no name. Name it in the header, or delete it.")
    return columns


def read_labels(
    nodes: Table,
    ids: Column,
    free: list[Column],
    options: Options,
    known: Encoding | None,
    for_prediction: bool,
    notes: list[str],
) -> tuple[Column | None, np.ndarray, list[str]]:
    """The column of labels, y and the classes. For prediction, the column may be missing or empty."""
    if not known:  # Neptune's ~label is the kind of node, which need not be the class
        free = [column for column in free if not column.name.startswith("~")]
    column, classes = labels.find_labels(nodes, free, options, notes), known["classes"] if known else []
    if column and column.name == ids.name:
        raise nodes.fault("the ids cannot be the labels too. Name another column with --label-column.")
    if for_prediction and (column is None or first(pc.not_equal(column.cells, "")) < 0):
        return column, np.full(nodes.rows, UNLABELLED, dtype=np.int64), classes
    if column is None:
        raise nodes.lacks(options.label_column or "label", "label_column")
    y, names = labels.read_labels(column, nodes.classes, options, classes)
    if not known:
        return column, y, names
    if not for_prediction and (new := [c for c, name in enumerate(names) if name not in classes]):
        cause = f"is not one of the checkpoint's classes ({listed(classes)}). Train again."
        raise column.fault(int(np.argmax(y == new[0])), cause)
    return column, labels.renumbered(y, names, classes, notes), classes


def has_direction(edges: Edges, options: Options) -> bool:
    """False if every edge runs the same way through the rows, as when each pair is listed once, sorted.

    Such a direction gives away a node's row, and with it the class if the rows are sorted by class.
    """
    return options.directed or bool(
        (edges.source < edges.target).any() and (edges.source > edges.target).any()
    )
