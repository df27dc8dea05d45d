"""What a graph says of a node besides its features: its place in the graph, and the labels around it.

Shapes: N nodes, C classes. Everything here is made on the host, in time linear in the edges.
"""

import numpy as np
import scipy.sparse as sp

from data.graph import Graph
from engine.inputs import OPERATORS, normalised

STRUCTURE = 10  # columns
FOLDS = 10  # a training node's far labels are read with its own tenth hidden
FAR_HOPS = 6
MOST_WEDGES = 50_000_000  # paths of two edges that are followed to count triangles
BLOCK = 5_000_000  # of them at a time


def neighbours_mean(adj: sp.csr_array) -> sp.csr_array:
    return OPERATORS["mean"](adj)


def extreme(adj: sp.csr_array, values: np.ndarray, which: np.ufunc) -> np.ndarray:
    """(N, width) the np.maximum or np.minimum of the neighbours' values; 0 for a node with none."""
    out, linked = np.zeros_like(values), np.diff(adj.indptr) > 0
    for column in range(values.shape[1]):
        out[linked, column] = which.reduceat(values[adj.indices, column], adj.indptr[:-1][linked])
    return out


def clustering(adj: sp.csr_array) -> np.ndarray:
    """(N,) the share of a node's pairs of neighbours that are linked.

    Counting triangles follows every path of two edges. If they are too many, those through hubs are left out.
    """
    degree = np.diff(adj.indptr).astype(np.float64)
    wedges = degree * adj.sum(0)  # through each node
    ordered = np.sort(wedges)
    followed = wedges < ordered[ordered.cumsum() > MOST_WEDGES].min(initial=np.inf)
    through, onward = adj[:, followed], adj[followed]
    blocks = np.array_split(np.arange(len(degree)), 1 + wedges[followed].sum() // BLOCK)
    closed = np.concatenate([((through[rows] @ onward) * adj[rows]).sum(1) for rows in blocks])
    return closed / (through.sum(1) * (degree - 1)).clip(min=1)


def structure(graph: Graph) -> np.ndarray:
    """(N, STRUCTURE) degrees, the neighbours' degrees, PageRank and clustering, on a logarithmic scale."""
    adj = graph.adj.astype(np.float64)  # in float32, equal degrees have a spread, and trees split on it
    mean = neighbours_mean(adj)
    log_in_degree = np.log1p(graph.degree)[:, None]
    log_out_degree = np.log1p(adj.sum(0))[:, None]  # the same, unless the graph is directed
    around = mean @ log_in_degree
    spread = np.sqrt((mean @ log_in_degree**2 - around**2).clip(min=0))
    rank = np.ones(graph.nodes)
    for _ in range(10):
        rank = 0.15 + 0.85 * (mean.T @ rank)
    columns = [
        log_in_degree,
        log_out_degree,
        around,
        spread,
        extreme(adj, log_in_degree, np.maximum),
        extreme(adj, log_in_degree, np.minimum),
        mean @ around,
        np.log1p(adj @ graph.degree),
        np.log(rank),
        clustering(graph.adj),
    ]
    return np.column_stack(columns).round(6).astype(np.float32)


def one_hot_labels(graph: Graph, nodes: np.ndarray) -> np.ndarray:
    """(N, C), with rows of zeros for all other nodes."""
    labels = np.zeros((graph.nodes, graph.classes), np.float32)
    labels[nodes, graph.y[nodes]] = 1
    return labels


def labels_around(graph: Graph) -> np.ndarray:
    """(N, 3 C + 3) the classes' shares among the training labels one hop, two hops and several hops away.

    A node's own label would come back to it along an edge, so training nodes are cross-fitted.
    """
    smooth, mean = normalised(graph.adj), neighbours_mean(graph.adj)

    def far_from(nodes: np.ndarray) -> np.ndarray:
        h = labels = one_hot_labels(graph, nodes)
        total = np.zeros_like(labels)
        for _ in range(FAR_HOPS):
            h = smooth @ h
            total += h
        return np.stack([mean @ (mean @ labels), total])

    far = far_from(graph.train)
    shuffled = np.random.default_rng(0).permutation(graph.train)
    for fold in range(FOLDS):
        hidden = shuffled[fold::FOLDS]
        far[:, hidden] = (far_from(np.setdiff1d(graph.train, hidden)) * FOLDS / (FOLDS - 1))[:, hidden]
    columns = []
    for mass in (graph.adj @ one_hot_labels(graph, graph.train), *far):
        total = mass.sum(1, keepdims=True)
        columns += [mass / total.clip(min=1e-12), np.log1p(total)]
    return np.hstack(columns)


def has(what: str, graph: Graph) -> bool:
    """Do the user's edges have "weights", or a "direction", that the adjacency matrix lacks?"""
    if (arcs := graph.arcs) is None or not arcs.nnz:
        return False
    if what == "weights":
        return bool(arcs.data.min() < arcs.data.max())
    return bool((arcs != arcs.T).nnz)
