"""A graph as the models see it: on a device, without test labels, with its operators built once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from common.errors import UserError
from data.graph import UNLABELLED, Graph, no_nodes
from engine import precision
from engine.ops import Matrix, Pattern, Sparse, tensor, times

T = TypeVar("T")
MAX_FIELD_SHARE = 0.8  # a receptive field over this share of the nodes is not worth cutting out
SMALL_SLICE = 20_000  # entries, below which SciPy takes longer to check a slice than NumPy to make it


def scaled(matrix: sp.csr_array, left: np.ndarray, right: np.ndarray | None = None) -> sp.csr_array:
    """diag(left) matrix diag(right), sharing the index arrays."""
    values = left.astype(matrix.dtype).repeat(np.diff(matrix.indptr))
    values *= matrix.data
    if right is not None:
        values *= right.astype(matrix.dtype)[matrix.indices]
    return sp.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def with_loops(adj: sp.csr_array) -> sp.csr_array:
    return adj + sp.eye_array(adj.shape[0], dtype=adj.dtype, format="csr")


def normalised(adj: sp.csr_array) -> sp.csr_array:
    """Â = D^-1/2 (A + I) D^-1/2, with D the row sums of A + I."""
    adj = with_loops(adj)
    scale = adj.sum(1) ** -0.5
    return scaled(adj, scale, scale)


def numbered(adj: sp.csr_array) -> sp.csr_array:
    """The entries of A + I, each holding its own number: for a network that learns their values."""
    adj = with_loops(adj)
    return sp.csr_array((np.arange(adj.nnz, dtype=np.int32), adj.indices, adj.indptr), adj.shape)


def neighbour_mean(adj: sp.csr_array) -> sp.csr_array:
    """D^-1 A."""
    return scaled(adj, 1 / adj.sum(1).astype(np.float64).clip(min=1e-30))


def edge_weights(graph: Graph) -> sp.csr_array:
    """A under --weighted."""
    weights = graph.weighted_adj
    if weights.nnz and (weights.data == 1).all():
        raise UserError(
            f"this model uses the edges' weights (--weighted), and those of {graph.name} have none. "
            "Add a column `weight` to them, or train without --weighted."
        )
    if (weights.data < 0).any():
        raise UserError(
            f"--weighted needs weights of at least 0, and {graph.name} has {weights.data.min():g}. "
            "Drop the negative edges, or leave --weighted out."
        )
    return weights


# Functions of A. "weighted gcn", and so on, are the same of `edge_weights`.
OPERATORS: dict[str, Callable[[sp.csr_array], sp.csr_array]] = {
    "gcn": normalised,
    "mean": neighbour_mean,
    "mean-with-loops": lambda adj: neighbour_mean(with_loops(adj)),
    "loops": with_loops,  # A + I
    "numbered": numbered,
}
SYMMETRIC = ("gcn", "loops")  # on an undirected graph; the backward pass then needs no transpose


def row_normalised(x: Any) -> Any:
    """Each row divided by the sum of its absolute values. A row of zeros stays so."""
    scale = 1 / abs(x).sum(1).clip(min=1e-12)
    return scaled(x, scale) if sp.issparse(x) else x * scale[:, None]


def unit_rows(x: Any) -> Any:
    """Each row divided by its length."""
    scale = 1 / np.sqrt((x * x).sum(1)).clip(min=1e-12)
    return scaled(x, scale) if sp.issparse(x) else x * scale[:, None]


def rows_of(matrix: sp.csr_array, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `data`, `indices` and `indptr` of matrix[nodes]."""
    first, starts = matrix.indptr.take(nodes), np.zeros(len(nodes) + 1, np.int64)
    lengths = matrix.indptr[1:].take(nodes) - first
    lengths.cumsum(out=starts[1:])
    if starts[-1] > SMALL_SLICE:
        part = matrix[nodes]
        return part.data, part.indices, part.indptr
    entries = (first - starts[:-1]).repeat(lengths) + np.arange(starts[-1])
    return matrix.data.take(entries), matrix.indices.take(entries), starts


def renumbered(nodes: np.ndarray, columns: np.ndarray, total: int) -> tuple[np.ndarray, ...] | None:
    """The sorted union of both arrays, and each one's places in it. None if that is most of the graph."""
    if 100 * (len(nodes) + len(columns)) < total:  # a small query must not cost a pass over all nodes
        union, places = np.unique(np.concatenate([nodes, columns]), return_inverse=True)
        return union, places[: len(nodes)], places[len(nodes) :]
    read = np.zeros(total, dtype=bool)
    read[columns] = read[nodes] = True
    if len(union := read.nonzero()[0]) > MAX_FIELD_SHARE * total:
        return None
    place = np.empty(total, dtype=np.int32)
    place[union] = np.arange(len(union))
    return union, place[nodes], place[columns]


@dataclass(frozen=True)
class Hop:
    """One layer's part of an operator: a row for each node it computes, a column for each it reads."""

    matrix: Sparse
    places: Tensor | None = None  # where the computed nodes stand among those read; None if they are the same

    def own(self, h: Tensor) -> Tensor:
        """The computed nodes' own rows of a layer's input."""
        return pick(h, self.places)


def propagate(hops: list[Hop], h: Tensor) -> Tensor:
    for hop in hops:
        h = hop.matrix @ h
    return h


def smoothed(p: Sparse, h: Tensor, hops: int) -> Tensor:
    """The mean of h, P h, ..., P^hops h, by Horner's rule."""
    total = h
    for _ in range(hops):
        total = (p @ total).add_(h)
    return total / (hops + 1) if hops else h


def propagate_linear(hop: Hop, h: Any, weight: Tensor, g: Inputs | None = None) -> Tensor:
    """P h W, in the cheaper order. Pass `g` if h is constant: P h is then computed once."""
    if isinstance(h, Tensor) and g is not None:
        return g.cached(("P x", h.dtype), lambda: hop.matrix @ h, hop.matrix.values) @ weight
    if isinstance(h, Tensor) and weight.shape[0] < weight.shape[1]:
        return (hop.matrix @ h) @ weight
    return hop.matrix @ times(h, weight)


def oversampled(nodes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The nodes, repeated until their classes are about equally common, or their number has trebled."""
    counts = np.bincount(y[nodes], minlength=1)
    wanted = min(int(counts.max()), 2 * len(nodes) / max(1, int(np.count_nonzero(counts))))
    return nodes.repeat(np.rint(wanted / counts[y[nodes]]).clip(min=1).astype(np.int64))


def pick(h: Tensor, rows: Tensor | None) -> Tensor:
    return h if rows is None else h.index_select(0, rows)


class Inputs:
    """What `model(g, rows)` reads. `rows` is a tensor of node numbers, or None for all nodes.

    Work done for some rows is kept as long as that tensor lives, so pass the same one (`g.train`) each epoch.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device | str = "cpu",
        normalise: bool = False,
        oversample: bool = False,
    ):
        known = np.concatenate([graph.train, graph.val])
        y = np.full_like(graph.y, UNLABELLED)
        y[known] = graph.y[known]
        self.graph = replace(graph, y=y, test=no_nodes())  # no trainer can see a test label
        self.device, self.normalise, self.oversample = torch.device(device), normalise, oversample
        self.nodes, self.features, self.classes = graph.nodes, graph.features, graph.classes
        train = oversampled(graph.train, y) if oversample else graph.train  # every loss then sees the repeats
        self.y, self.train, self.val = (tensor(array, self.device) for array in (y, train, graph.val))
        self.y_train, self.y_val = self.y[self.train], self.y[self.val]
        self.host_x = row_normalised(graph.x) if normalise else graph.x
        self.low_memory = False  # set by memory.plan
        self.kept: dict[int, dict[Hashable, Any]] = {}

    def with_graph(self, graph: Graph) -> Inputs:
        """Another graph, prepared as this one is."""
        other = Inputs(graph, self.device, self.normalise, self.oversample)
        other.low_memory = self.low_memory
        return other

    def pruned(self, key: Hashable, prune: Callable[[sp.csr_array], sp.csr_array]) -> Inputs:
        """These inputs with only the edges that `prune` leaves of A. An attack can follow this."""
        fewer = self.cached(key, lambda: self.with_graph(replace(self.graph, adj=prune(self.graph.adj))))
        fewer.low_memory = self.low_memory
        return fewer

    def cached(self, key: Hashable, make: Callable[[], T], rows: Tensor | None = None) -> T:
        """`make()`, computed once for this key and these rows, with --precision suspended meanwhile."""
        if id(rows) not in self.kept:
            self.kept[id(rows)] = {}
            if rows is not None:
                weakref.finalize(rows, forget, weakref.ref(self), id(rows))
        kept = self.kept[id(rows)]
        if key not in kept:
            with precision.using("float32", self.device):
                kept[key] = make()
        return kept[key]

    def to_device(self, matrix: Any) -> Matrix:
        return Sparse.of(matrix, self.device) if sp.issparse(matrix) else tensor(matrix, self.device)

    @cached_property
    def x(self) -> Matrix:
        """(N, f) all features."""
        return self.to_device(self.host_x)

    @cached_property
    def dense_x(self) -> Tensor:
        """(N, f) all features as an ordinary tensor, for a model that cannot use a `Sparse`."""
        return self.x.dense() if isinstance(self.x, Sparse) else self.x

    @cached_property
    def unit_x(self) -> Matrix:
        """(N, f) all features, each row of length 1."""
        return self.to_device(unit_rows(self.host_x))

    @cached_property
    def edge_index(self) -> Tensor:
        """(2, entries) the source and target of each edge, as PyG has them: both directions, no loops."""
        target, source = self.graph.adj.nonzero()
        return tensor(np.stack([source, target]).astype(np.int64), self.device)

    @cached_property
    def edge_weight(self) -> Tensor:
        """(entries,) the weight of each edge of `edge_index`, for --weighted."""
        return tensor(edge_weights(self.graph)[self.graph.adj.nonzero()], self.device)

    def x_of(self, rows: Tensor | None) -> Matrix:
        if rows is None:
            return self.x
        return self.cached("x", lambda: self.rows_to_device(self.host_x, rows.cpu().numpy()), rows)

    def rounded(self, x: Matrix, width: int) -> Matrix:
        """Constant features, in bf16 if hidden layers of this width are to be."""
        if not precision.pays(x.shape[0], width):
            return x
        return x.rounded if isinstance(x, Sparse) else self.cached("bf16", lambda: x.to(precision.BF16), x)

    def rows_to_device(self, matrix: Any, nodes: np.ndarray) -> Matrix:
        """matrix[nodes], from the host to the device."""
        if isinstance(matrix, np.ndarray):
            return tensor(matrix.take(nodes, 0), self.device)
        return self.sparse(*rows_of(matrix, nodes), matrix.shape[1])

    def sparse(self, values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> Sparse:
        pattern = Pattern(starts, columns, (len(starts) - 1, width), self.device)
        return Sparse(pattern, tensor(values, self.device))

    def host_operator(self, kind: str) -> sp.csr_array:
        def make() -> sp.csr_array:
            name = kind.removeprefix("weighted ")
            return OPERATORS[name](self.graph.adj if name == kind else edge_weights(self.graph))

        return self.cached(("host", kind), make)

    def operator(self, kind: str = "gcn") -> Sparse:
        """(N, N) one of OPERATORS."""
        symmetric = kind.removeprefix("weighted ") in SYMMETRIC and not self.graph.directed
        return self.cached(kind, lambda: Sparse.of(self.host_operator(kind), self.device, symmetric))

    def blended_operator(self, other: sp.csr_array, share: float) -> Sparse:
        """(N, N) (1 - share) Â + share `other`, for a symmetric `other`."""
        blend = (1 - share) * self.host_operator("gcn") + share * other
        return Sparse.of(blend.astype(self.graph.adj.dtype), self.device, not self.graph.directed)

    def receptive_field(
        self, kind: str, rows: Tensor | None, depth: int, cut: int | None = None
    ) -> tuple[Matrix, list[Hop]]:
        """The features and hops that `depth` layers need to give `rows` exactly what a full pass would.

        Entries are cut from the whole graph's operator, so degrees are kept. Only the last `cut` hops shrink.
        """

        def make() -> tuple[Matrix, list[Hop]]:
            nodes, hops = self.hops_to(kind, rows, depth, cut)
            return self.x if nodes is None else self.rows_to_device(self.host_x, nodes), hops

        return self.cached((kind, depth, cut), make, rows)

    def hops_to(
        self, kind: str, rows: Tensor | None, depth: int, cut: int | None = None
    ) -> tuple[np.ndarray | None, list[Hop]]:
        """The nodes that a field's first hop reads (None: all), and its hops."""
        hops, nodes = [], None if rows is None else rows.cpu().numpy()
        for hop in range(depth):
            if nodes is None:
                hops.append(Hop(self.operator(kind)))
                continue
            computed, (values, columns, starts) = nodes, rows_of(self.host_operator(kind), nodes)
            if hop + 1 != cut and (fewer := renumbered(nodes, columns, self.nodes)):
                nodes, computed, columns = fewer
            else:
                nodes = None
            matrix = self.sparse(values, columns, starts, self.nodes if nodes is None else len(nodes))
            hops.append(Hop(matrix, tensor(computed.astype(np.int64), self.device)))
        return nodes, hops[::-1]


def forget(inputs: weakref.ref[Inputs], rows: int) -> None:
    if (alive := inputs()) is not None:
        del alive.kept[rows]
