"""The last checks of a finished graph, whatever its format: its edges, its split, and leaks of its labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from common.errors import UserError
from data import splits
from data.graph import UNLABELLED, Graph
from data.own.encoding import column_recipes
from data.own.flags import quoted
from data.own.summary import listed, split_note

SMALL_GRAPH = 50  # nodes; with fewer, no shape is unusual
FEW_NODES = 15  # on fewer training nodes, a column can match the labels by chance


def check_edges(graph: Graph, where: object) -> None:
    """Refuse what misread edges have in common: most nodes isolated, or nearly all edges on a few nodes."""
    if graph.nodes < SMALL_GRAPH:
        return
    degree = graph.degree + np.bincount(graph.adj.indices, minlength=graph.nodes)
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


def with_split(graph: Graph, kind: str, seed: int, shipped: list, origin: str) -> tuple[Graph, str]:
    """The graph with a split that can train, stop and score a model, and a line about it."""
    if (graph.y == UNLABELLED).all():
        raise UserError(f"{graph.name} has no labelled node. Label nodes of at least two classes.")
    graph = splits.with_split(graph, kind, seed, shipped)
    given = graph.train, graph.val, graph.test
    train, val, test = (nodes[graph.y[nodes] != UNLABELLED] for nodes in given)
    remarks = []
    if unlabelled := sum(map(len, given)) - len(train) - len(val) - len(test):
        remarks.append(f"left out of it, as unlabelled: {unlabelled:,}")
    where, fix = f"the {kind} split of {graph.name}", "Label more nodes"
    if kind not in splits.DRAWN:
        where, fix = f"the split from {origin}", "Mark labelled nodes for it, or say --split stratified"
        if len(train) and not len(val):
            kept, held, rest = splits.stratified(graph.y[train], seed, train=0.75)
            train, val = train[kept], train[np.union1d(held, rest)]
            remarks.append("the validation nodes are drawn from its training nodes")

    for role, nodes in {"training": train, "validation": val, "test": test}.items():
        if not len(nodes):
            raise UserError(f"{where} has an empty {role} set: no labelled node is in it. {fix}.")
    if len(classes := np.unique(graph.y[train])) < 2:
        only = graph.label_names[classes[0]]
        raise UserError(f"{where} has one class only in its training set, {only!r}. {fix}.")
    graph = replace(graph, train=train, val=val, test=test)
    return graph, "; ".join([split_note(graph, origin), *remarks])


def check_leaks(graph: Graph, keep: Sequence[str]) -> list[str]:
    """Refuse a copy of the labels, and return a note on other columns that give the class alone.

    Only training labels are read.
    """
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
        if recipe["kind"] == "category":
            columns = [x[:, places] @ np.arange(1, len(places) + 1)]
        else:
            columns = [x[:, [place]].toarray()[:, 0] for place in places[is_filled[places]]]
        has_levels = recipe["kind"] == "category"  # a number is a copy only if it has about one a class
        is_copy = is_indicator[places].any() or any(
            (has_levels or len(set(values)) <= 2 * y.max() + 4) and predicts_labels(values, y)
            for values in columns
        )
        if is_copy and recipe["name"].casefold() not in kept:
            copies.append(recipe["name"])
        elif is_copy or any(separates(values, y) or predicts_labels(values, y) for values in columns):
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
