"""The last checks of a finished graph, whatever its format: its edges, its split, and leaks of its labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from common.errors import UserError
from data import splits
from data.graph import UNLABELLED, Graph
from data.own.encoding import column_recipes
from data.own.flags import Options, quoted
from data.own.summary import Loaded, ends_at, listed

SMALL_GRAPH = 50  # nodes; with fewer, no shape is unusual
FEW_NODES = 15  # on fewer training nodes, a column can match the labels by chance


def check_edges(graph: Graph, where: object) -> None:
    """Refuse what misread edges have in common: most nodes isolated, or nearly all edges on a few nodes."""
    if graph.nodes < SMALL_GRAPH:
        return
    degree = ends_at(graph)
    is_hub = np.zeros(graph.nodes, bool)
    is_hub[np.argsort(-degree)[: max(3, graph.nodes // 50)]] = True
    elsewhere = ~is_hub @ (graph.adj @ (~is_hub).astype(np.float64))  # entries of adj that touch no hub
    if (isolated := np.count_nonzero(degree == 0)) > graph.nodes / 2:
        fault = f"{isolated:,} of the {graph.nodes:,} nodes have no edge"
        cause = "The edges may be cut off, or belong to other nodes, or be a matrix or lists of neighbours"
    elif elsewhere < 0.1 * graph.adj.nnz:
        fault = f"{1 - elsewhere / graph.adj.nnz:.0%} of the edges touch one of {is_hub.sum():,} nodes"
        cause = "A column of kinds or weights may be taken for an end (see --source-column, --target-column)"
    else:
        return
    raise UserError(f"{where}: {fault}. {cause}. If the graph is like that, say --trust-edges.")


def check_shift(graph: Graph) -> None:
    """Refuse edges that leave out the first or last row, and fit the training labels far better shifted."""
    degree, y = ends_at(graph), np.full(graph.nodes, UNLABELLED)
    y[graph.train] = graph.y[graph.train]
    for row, start, shift in ((0, 1, 1), (-1, 0, -1)):
        if degree[row] == 0 and beyond_chance(graph, np.roll(y, shift)) > 8 + 2 * beyond_chance(graph, y):
            advice = f"Say --count-from {start} if they count rows from {start}, or else --trust-edges"
            raise UserError(f"{graph.name}: the edges fit the labels only when shifted by one. {advice}.")


def beyond_chance(graph: Graph, y: np.ndarray) -> float:
    """By how many standard errors the number of edges inside a class differs from chance."""
    members = sp.eye_array(graph.classes + 1, graph.classes, format="csr")[y]  # unlabelled: the last row
    pairs = members.T @ graph.adj @ members  # (C, C)
    expected = pairs.sum(0) @ pairs.sum(1) / max(pairs.sum(), 1)
    return abs(pairs.trace() - expected) / np.sqrt(expected + 1)


def with_split(loaded: Loaded, seed: int, split: str | None, chosen: Options) -> tuple[Graph, str]:
    """The graph under the split that the flags choose, if that can train and score; and a line about it."""
    graph, shipped, origin, _ = loaded
    if sum(map(bool, (split not in (None, "public"), chosen.split_file, chosen.split_by))) > 1:
        raise UserError("--split, --split-file and --split-by each give a split. Use one of them.")
    if chosen.split_file:
        from data.own.split_columns import read_split_file  # which imports Arrow

        shipped, origin = read_split_file(graph, chosen), chosen.split_file
    if (graph.y == UNLABELLED).all():
        raise UserError(f"{graph.name} has no labelled node. Label nodes of at least two classes.")
    kind = "time" if chosen.split_by else split or ("public" if shipped else "stratified")
    graph = splits.with_split(graph, kind, seed, shipped)
    given = graph.train, graph.val, graph.test
    train, val, test = (nodes[graph.y[nodes] != UNLABELLED] for nodes in given)
    remarks = ""
    if unlabelled := sum(map(len, given)) - len(train) - len(val) - len(test):
        remarks += f"; left out of it, as unlabelled: {unlabelled:,}"
    source, fix = f"{kind}, drawn from the seed", "Label more nodes"
    if kind not in splits.DRAWN:
        source, fix = f"from {origin}", "Mark labelled nodes for it, or say --split stratified"
        if len(train) and not len(val):
            kept, held, rest = splits.stratified(graph.y[train], seed, train=0.75)
            train, val = train[kept], train[np.union1d(held, rest)]
            remarks += "; the validation nodes are drawn from its training nodes"

    where = f"the {kind} split of {graph.name}" if kind in splits.DRAWN else f"the split {source}"
    for role, nodes in {"training": train, "validation": val, "test": test}.items():
        if not len(nodes):
            raise UserError(f"{where} has an empty {role} set: no labelled node is in it. {fix}.")
    if len(classes := np.unique(graph.y[train])) < 2:
        only = graph.label_names[classes[0]]
        raise UserError(f"{where} has one class only in its training set, {only!r}. {fix}.")
    if len(untrained := np.setdiff1d(graph.y, [UNLABELLED, *classes])):
        remarks += f"; classes with no training node: {len(untrained):,}"
    line = f"split: {len(train):,} train, {len(val):,} val, {len(test):,} test ({source}){remarks}"
    return replace(graph, train=train, val=val, test=test), line


def check_leaks(graph: Graph, keep: Sequence[str]) -> list[str]:
    """Refuse a copy of the training labels, and return a note on other columns that give them alone."""
    by_class = [graph.train[nodes] for nodes in splits.members(graph.y[graph.train]) if len(nodes) > 1]
    each = max(5, 2000 // max(len(by_class), 1))
    rows = np.array([node for nodes in by_class for node in nodes[:: len(nodes) // each + 1]], dtype=np.int64)
    if len(by_class) < 2 or len(rows) < FEW_NODES:
        return []
    rows = np.random.RandomState(0).permutation(rows)  # so that equal values are in no order of class
    x, y = sp.csc_array(graph.x[rows]), np.unique(graph.y[rows], return_inverse=True)[1]
    is_filled = np.diff(x.indptr) >= 0.9 * (len(y) - np.bincount(y).max())  # in all classes but one
    is_indicator, kept = class_indicators(x, y), {name.casefold() for name in keep}

    copies, telling = [], []
    for recipe, places in column_recipes(graph):
        if has_levels := recipe["kind"] == "category":
            columns = [x[:, places] @ np.arange(1, len(places) + 1)]
        else:
            columns = [x[:, [place]].toarray()[:, 0] for place in places[is_filled[places]]]
        levels = [len(set(values)) for values in columns if predicts_labels(values, y)]
        # A number is a copy only if it has about one value a class.
        is_copy = is_indicator[places].any() or any(has_levels or n <= 2 * y.max() + 4 for n in levels)
        if is_copy and recipe["name"].casefold() not in kept:
            copies.append(recipe["name"])
        elif is_copy or levels or any(separates(values, y) for values in columns):
            telling.append(recipe["name"])
    if copies:
        names = quoted(*copies[:20])
        raise UserError(
            f"{graph.name}: the training labels can be read off column {listed(copies)}, so a score would "
            f"mean nothing. Say --drop {names}, or --keep {names} if new nodes will have it too."
        )
    warning = "warning: columns that each give the class alone (--drop any that was made from the labels)"
    return [f"{warning}: {listed(telling, 20)}"] if telling else []


def predicts_labels(values: np.ndarray, y: np.ndarray) -> bool:
    """Does nearly every node have the class that is commonest among the other nodes of its value?

    The value with the most errors is set aside, since it may mark a gap.
    """
    _, value, counts = np.unique(values, return_inverse=True, return_counts=True)
    if 2 * len(counts) > len(y):
        return False
    right = (sp.csr_array((np.ones(len(y)), (value, y))).argmax(axis=1)[value] == y) & (counts[value] > 1)
    for kept in (value >= 0, value != np.bincount(value, ~right).argmax()):
        sizes = np.bincount(y[kept], minlength=y.max() + 1)
        recall = np.bincount(y, right & kept) / np.maximum(sizes, 1)
        if kept.sum() >= FEW_NODES and right[kept].mean() >= 0.97 and recall.mean() >= 0.9:
            return True
    return False


def separates(values: np.ndarray, y: np.ndarray) -> bool:
    """In the order of these values, does the class change far less often than by chance?"""
    changes = np.count_nonzero(np.diff(y[np.argsort(values, kind="stable")]))
    by_chance = len(y) - np.square(np.bincount(y)).sum() / len(y)
    return bool(changes - y.max() <= 0.05 * by_chance)


def class_indicators(x: sp.csc_array, y: np.ndarray) -> np.ndarray:
    """(f,) the labels, one-hot: features that are non-zero on one class, for all classes but perhaps one."""
    sizes, filled = np.bincount(y), np.diff(x.indptr)
    hits = ((x != 0).T @ sp.eye_array(len(sizes), format="csr")[y]).tocoo()  # (f, C)
    size, strays = sizes[hits.col], filled[hits.row] - hits.data
    exact = (hits.data >= np.maximum(5, 0.95 * size)) & (strays <= 0.05 * np.minimum(size, len(y) - size))
    return np.isin(np.arange(x.shape[1]), hits.row[exact]) & (len(set(hits.col[exact])) >= len(sizes) - 1)
