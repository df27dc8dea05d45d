"""The one graph type: NumPy and SciPy arrays on the host. `engine/inputs.py` puts it on a device."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

UNLABELLED = -1


def no_nodes() -> np.ndarray:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Graph:
    """A node-classification task. Change one with `dataclasses.replace`, never in place."""

    name: str
    x: np.ndarray | sp.csr_array  # (N, f) float32, as stored: normalising is a model's choice
    adj: sp.csr_array  # (N, N) float32 ones, sorted, loop-free; row i lists the nodes that i hears from
    y: np.ndarray  # (N,) int64 in 0..classes-1, or UNLABELLED
    classes: int
    train: np.ndarray = field(default_factory=no_nodes)  # int64 node numbers; the three are disjoint
    val: np.ndarray = field(default_factory=no_nodes)
    test: np.ndarray = field(default_factory=no_nodes)
    split: str = "public"  # how they were chosen: one of `splits.KINDS`, "file" or "time"
    directed: bool = False
    synthetic: bool = False
    ids: np.ndarray | None = None  # (N,) the user's own node ids, as text
    class_names: tuple[str, ...] | None = None
    encoding: dict[str, Any] | None = None  # how a table's columns became x, in JSON types
    listed_edges: sp.csr_array | None = None  # (N, N) from `listed_edges`; models read `arcs` instead

    @property
    def nodes(self) -> int:
        return self.adj.shape[0]

    @property
    def edges(self) -> int:
        """Undirected pairs counted once; arcs in a directed graph."""
        return self.adj.nnz if self.directed else self.adj.nnz // 2

    @property
    def features(self) -> int:
        return self.x.shape[1]

    @property
    def degree(self) -> np.ndarray:
        return np.diff(self.adj.indptr)

    @property
    def node_ids(self) -> np.ndarray:
        """What the user calls each node, as text."""
        return np.arange(self.nodes).astype(str) if self.ids is None else self.ids

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.class_names or tuple(map(str, range(self.classes)))

    @cached_property
    def arcs(self) -> sp.csr_array | None:
        """(N, N) the edges with the user's direction and weights: entry (i, j) is the edge from j to i.

        None if they say no more than `adj`. They follow a change to `adj`, such as an attack: a removed edge
        is gone, and an added edge has the median weight.
        """
        if self.listed_edges is None:
            return None
        kept = self.listed_edges.multiply(self.adj).tocsr()
        covered = kept != 0 if self.directed else (kept != 0) + (kept != 0).T
        added = (self.adj - covered) * np.median(np.abs(self.listed_edges.data))
        return sp.csr_array(kept + added, dtype=np.float32).sorted_indices()

    @cached_property
    def weighted_adj(self) -> sp.csr_array:
        """`adj` with the user's weights. An undirected pair that is listed both ways has their mean."""
        if self.arcs is None or self.directed:
            return self.adj if self.arcs is None else self.arcs
        listings = (self.arcs != 0).astype(np.float32)
        return (self.arcs + self.arcs.T).multiply((listings + listings.T).power(-1)).tocsr().sorted_indices()

    @cached_property
    def arcs_hash(self) -> str | None:
        """A hash of the weights and directions, which `content_hash` and `task_hash` leave out."""
        if self.arcs is None:
            return None
        return hash_arrays(*(np.asarray(ends, np.int64) for ends in self.arcs.tocoo().coords), self.arcs.data)

    @cached_property
    def content_hash(self) -> str:
        """A hash of features and edges: the key of whatever is derived without labels."""
        x = [self.x] if isinstance(self.x, np.ndarray) else [self.x.indptr, self.x.indices, self.x.data]
        return hash_arrays(np.array(self.x.shape), *x, self.adj.indptr, self.adj.indices)

    @cached_property
    def task_hash(self) -> str:
        """A hash of the graph with its labels and split."""
        content = np.frombuffer(self.content_hash.encode(), dtype=np.uint8)
        return hash_arrays(content, self.y, self.train, self.val, self.test)


def text_array(texts: list[str]) -> np.ndarray:
    """Texts as `Graph.ids`. NumPy pads text to the longest, so long ids stay Python strings."""
    return np.array(texts, dtype=str if max(map(len, texts)) <= 32 else object)


def hash_arrays(*arrays: np.ndarray) -> str:
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(f"{array.dtype}{array.shape}".encode())
        sha.update(np.ascontiguousarray(array).data)
    return sha.hexdigest()[:16]


def adjacency(source: np.ndarray, target: np.ndarray, nodes: int, directed: bool = False) -> sp.csr_array:
    """An edge list as `Graph.adj`: loops dropped, duplicates merged, reverses added unless directed."""
    keep = source != target
    rows, columns = target[keep].astype(np.int32), source[keep].astype(np.int32)
    pattern = sp.csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape=(nodes, nodes))
    del rows, columns
    if not directed:
        pattern = pattern + pattern.T
    pattern.sum_duplicates()
    return sp.csr_array((np.ones(pattern.nnz, np.float32), pattern.indices, pattern.indptr), pattern.shape)


def listed_edges(
    source: np.ndarray, target: np.ndarray, adj: sp.csr_array, weights: np.ndarray | None = None
) -> sp.csr_array | None:
    """The edge list behind `adj`, as `Graph.listed_edges`. The weights of a repeated edge add up."""
    if weights is None or (weights == 1).all():
        arcs = adjacency(source, target, adj.shape[0], directed=True)
        return None if arcs.nnz == adj.nnz else arcs
    keep = source != target
    ends = target[keep].astype(np.int32), source[keep].astype(np.int32)
    return sp.csr_array((weights[keep].astype(np.float32), ends), adj.shape) if keep.any() else None


def is_dense(x: Any) -> bool:
    return (x.count_nonzero() if sp.issparse(x) else np.count_nonzero(x)) > 0.4 * x.shape[0] * x.shape[1]


def feature_matrix(x: Any) -> np.ndarray | sp.csr_array:
    """Any matrix as `Graph.x`. Mostly-zero features are kept sparse, which is much of our speed."""
    if sp.issparse(x):
        x = sp.csr_array(x, dtype=np.float32, copy=True)
        x.sum_duplicates()
        x.eliminate_zeros()
    if is_dense(x):
        return np.ascontiguousarray(x.toarray() if sp.issparse(x) else x, dtype=np.float32)
    x = sp.csr_array(x, dtype=np.float32)
    return sp.csr_array((x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32)), x.shape)
