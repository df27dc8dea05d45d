"""What the experts read, and what must be kept of training to read a graph with new nodes in the same way.

Shapes: N nodes, f features, k components.
"""

import hashlib
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from data.graph import UNLABELLED, Graph, no_nodes
from engine import ops
from engine.inputs import Inputs, scaled, unit_rows
from extensions.auto import signals

COMPONENTS = 32  # up to twice as many features are kept as they are
SAMPLED_EDGES = 1000
LAST_EDGES = 20  # of that sample, by row: deleting any row above them moves their ends
ABSENT = -1


class Reader(nn.Module):
    """Fitted once, on the graph of training. It can know that graph's nodes by a hash of their ids."""

    def __init__(self, g: Inputs, words: bool):
        super().__init__()
        self.words = words
        self.reduces = g.features > 2 * COMPONENTS
        width = COMPONENTS if self.reduces else g.features
        self.rarity = nn.Buffer(torch.ones(g.features))
        self.axes = nn.Buffer(torch.zeros(g.features, width * self.reduces))
        self.common = nn.Buffer(torch.zeros(min(g.features, 4 * COMPONENTS), dtype=torch.int64))
        self.moments = nn.Buffer(torch.zeros(2, width + signals.STRUCTURE))  # mean and deviation
        self.keys: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.int64))
        self.labels: Tensor = nn.Buffer(torch.zeros(2, 0, dtype=torch.int64))  # of training, and of a refit
        self.edges = nn.Buffer(torch.zeros(2, SAMPLED_EDGES, dtype=torch.int64))
        self.last_structure: tuple[Any, Any] = None, None  # an adjacency matrix, and its `signals.structure`

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        nodes = state.get(prefix + "keys", self.keys).numel()
        self.keys, self.labels = (torch.zeros(shape, dtype=torch.int64) for shape in (nodes, (2, nodes)))
        super()._load_from_state_dict(state, prefix, *more)

    def fit(self, graph: Graph) -> "Signals":
        """Fit what is quick. `fit_signals` is slow, and a time limit may leave no use for it."""
        x: Any = graph.x
        counts = np.bincount(x.indices, minlength=graph.features) if sp.issparse(x) else (x != 0).sum(0)
        self.common.copy_(torch.from_numpy(np.argsort(-counts, kind="stable")[: len(self.common)]))
        if self.words:
            self.rarity.copy_(torch.from_numpy(1 + np.log((graph.nodes + 1) / counts.clip(min=1))))
        return Signals(self, replace(graph, train=np.sort(graph.train)), np.arange(graph.nodes))

    @property
    def has_signals(self) -> bool:
        return bool(self.moments.any())

    def fit_signals(self, inputs: "Signals") -> None:
        if self.reduces:
            axes = main_axes(inputs.weighted)
            self.axes[:, : axes.shape[1]] = axes
        mean, deviation = inputs.unscaled.mean(0, np.float64), inputs.unscaled.std(0, np.float64)
        if self.reduces:  # a weak component stays weak
            deviation[:COMPONENTS] = deviation[:COMPONENTS].mean()
        self.moments.copy_(torch.from_numpy(np.stack([mean, np.where(deviation > 1e-6, deviation, 1)])))

    def remember_nodes(self, graph: Graph) -> None:
        """Keep the hashed ids, a sample of the edges, and which nodes were trained on, all as class 0."""
        self.keys = torch.from_numpy(keys_of(graph))
        self.labels = torch.full((2, graph.nodes), UNLABELLED)
        self.labels[0, graph.train] = 0
        if graph.adj.nnz:
            entries = np.linspace(0, graph.adj.nnz - 1, SAMPLED_EDGES).astype(np.int64)
            rows = graph.adj.indptr.searchsorted(entries, side="right") - 1
            self.edges.copy_(torch.from_numpy(np.stack([rows, graph.adj.indices[entries]])))

    def remember_labels(self, graph: Graph, of_validation: bool) -> None:
        self.labels[0, graph.train] = torch.from_numpy(graph.y[graph.train])
        if of_validation:
            self.labels[1, graph.val] = torch.from_numpy(graph.y[graph.val])

    def places_in(self, graph: Graph) -> np.ndarray:
        """Where each node of training stands in this graph, or ABSENT."""
        keys, wanted = keys_of(graph), self.keys.numpy()
        order = keys.argsort()
        places = order[keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)]
        return np.where(keys[places] == wanted, places, ABSENT)

    def why_another_graph(self, graph: Graph, places: np.ndarray) -> str:
        """How this graph fails to be training's with some nodes and edges changed, or nothing if it is."""
        ends = places[np.unique(self.edges.numpy() % len(places), axis=1)]
        present = (ends != ABSENT).all(0)
        kept = (present & (graph.adj[ends[0], ends[1]] != 0)) | (not self.edges.any())
        if (share := min((places != ABSENT).mean(), kept.mean())) < 0.5:
            return f"has only {share:.0%} of the nodes or edges of training, by id"
        numbered = np.array_equal(graph.node_ids, np.arange(graph.nodes).astype(str))
        shorter = graph.ids is None and graph.nodes < len(places)
        if shorter or (numbered and kept[present][-LAST_EDGES:].mean() < 0.5):
            return "knows its nodes by their row numbers, but rows seem to have been deleted or moved"
        return ""

    def read(self, graph: Graph) -> "Signals":
        """Any graph, with the labels of training in place of its own."""
        places, labels = self.places_in(graph), self.labels.numpy()
        known = (places != ABSENT) & (labels >= 0) & (labels < graph.classes)
        y = np.full(graph.nodes, UNLABELLED)
        train, val = (places[mask] for mask in known)
        y[train], y[val] = labels[0, known[0]], labels[1, known[1]]
        return Signals(self, replace(graph, y=y, train=train, val=val, test=no_nodes()), places)


def keys_of(graph: Graph) -> np.ndarray:
    ids = (text.encode(errors="surrogatepass") for text in graph.node_ids.tolist())
    return np.frombuffer(bytearray().join(hashlib.sha256(raw).digest()[:8] for raw in ids), "<i8")


def main_axes(x: Any) -> Tensor:
    """(f, k) the first right singular vectors, by subspace iteration. x stays sparse."""
    matrix: Any = ops.Sparse.of(x, torch.device("cpu")) if sp.issparse(x) else torch.from_numpy(x)
    basis = torch.randn(x.shape[1], COMPONENTS + 10, generator=torch.Generator().manual_seed(0))
    for _ in range(4):
        basis = torch.linalg.qr(matrix.T @ (matrix @ basis)).Q
    return basis @ torch.linalg.svd(matrix @ basis, full_matrices=False).Vh[:COMPONENTS].T


class Signals:
    """One graph as a `Reader` reads it, on the host. Each array is made when first asked for."""

    def __init__(self, reader: Reader, graph: Graph, places: np.ndarray):
        self.reader, self.places, self.raw = reader, places, graph.x
        self.graph = replace(graph, x=unit_rows(graph.x)) if reader.words else graph

    def with_validation_labels(self) -> "Signals":
        """The same, with the validation nodes as training nodes. Both keep the order of training's graph."""
        labelled = np.isin(self.places, np.concatenate([self.graph.train, self.graph.val]))
        other = copy(self)
        other.graph = replace(self.graph, train=self.places[labelled], val=no_nodes())
        return other

    @cached_property
    def weighted(self) -> Any:
        """(N, f) the features, with rare words counting for more."""
        if not self.reader.words:
            return self.raw
        return unit_rows(scaled(sp.csr_array(self.raw), np.ones(self.graph.nodes), self.kept("rarity")))

    def kept(self, name: str) -> np.ndarray:
        return self.reader.get_buffer(name).numpy()

    @cached_property
    def unscaled(self) -> np.ndarray:
        x = self.weighted @ self.kept("axes") if self.reader.reduces else as_array(self.weighted)
        if self.reader.last_structure[0] is not self.graph.adj:  # an explanation changes x alone, many times
            self.reader.last_structure = self.graph.adj, signals.structure(self.graph)
        return np.hstack([x, self.reader.last_structure[1]])

    @cached_property
    def standard(self) -> np.ndarray:
        mean, deviation = self.kept("moments")
        return (self.unscaled - mean) / deviation

    @property
    def components(self) -> np.ndarray:
        """(N, k) the features in few columns, each of about unit variance."""
        return np.ascontiguousarray(self.standard[:, : -signals.STRUCTURE])

    @property
    def structure(self) -> np.ndarray:
        return np.ascontiguousarray(self.standard[:, -signals.STRUCTURE :])

    @property
    def columns(self) -> np.ndarray:
        """(N, up to 4 k) a wide table's fullest columns, which its components blur."""
        wanted = self.kept("common") if self.reader.reduces and not self.reader.words else no_nodes()
        return as_array(self.raw[:, wanted % self.graph.features])


def as_array(x: Any) -> np.ndarray:
    return x.toarray() if sp.issparse(x) else x


class ExpertInputs(Inputs):
    """The `Inputs` of one expert, with the `signals` that all share."""

    def __init__(self, shared: Signals, device: torch.device, s: Any):
        super().__init__(shared.graph, device, s.normalise, s.oversample)
        self.signals = shared

    def signal(self, name: str) -> Tensor:
        return self.cached(name, lambda: ops.tensor(getattr(self.signals, name), self.device))
