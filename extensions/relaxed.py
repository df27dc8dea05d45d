"""A graph whose edges and features are partly flipped, so that any network has a gradient in the flips.

A flip is a pair (i, j): an edge if j < N, and feature j - N of node i otherwise. A `Sample` holds some pairs,
and p in [0, 1] says how far each is flipped. `relaxed(g)` gives `Inputs` that follow p.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only

from data.graph import Graph
from engine import ops
from engine.inputs import Hop, Inputs, rows_of, with_loops
from engine.ops import Matrix, Pattern, Sparse
from flips import is_binary

T = TypeVar("T")


class NotFollowed(Exception):
    """The network reads the graph in a way that has no relaxed form."""


class Entries:
    """The entries of a 0/1 matrix and of the places where it may be flipped. `flips` numbers those from 1."""

    def __init__(self, clean: sp.csr_array, flips: sp.csr_array, device: torch.device):
        self.host = (2 * flips + clean.astype(flips.dtype)).sorted_indices()
        self.pattern = Pattern(self.host.indptr, self.host.indices, self.host.shape, device)
        self.flip = ops.tensor(self.host.data >> 1, device)
        self.present = ops.tensor((self.host.data & 1).astype(np.float32), device)
        self.sign = 1 - 2 * self.present
        self.kept: dict[Hashable, Any] = {}

    def values(self, p: Tensor) -> Tensor:
        return torch.addcmul(
            self.present, self.sign, torch.cat([p.new_zeros(1), p]).index_select(0, self.flip)
        )

    def of_rows(self, rows: Tensor) -> tuple[Pattern, Tensor]:
        """The pattern of some rows, and the place of each of its entries among all."""
        if rows not in self.kept:
            host, device = self.host, self.pattern.device
            numbered = sp.csr_array((np.arange(host.nnz), host.indices, host.indptr), host.shape)
            places, columns, starts = rows_of(numbered, rows.cpu().numpy())
            self.kept[rows] = (
                Pattern(starts, columns, (len(rows), host.shape[1]), device),
                ops.tensor(places, device),
            )
        return self.kept[rows]


class Sample:
    """Pairs (i, j) with i < j, and the entries of A + I and of X that they reach."""

    def __init__(self, graph: Graph, i: np.ndarray, j: np.ndarray, device: torch.device):
        nodes, number, is_edge = graph.nodes, np.arange(1, len(i) + 1, dtype=np.int32), j < graph.nodes
        upper = sp.csr_array((number[is_edge], (i[is_edge], j[is_edge])), graph.adj.shape)
        self.edges = Entries(with_loops(graph.adj), upper + upper.T, device)
        self.features = None
        if not is_edge.all():
            flips = sp.csr_array((number[~is_edge], (i[~is_edge], j[~is_edge] - nodes)), graph.x.shape)
            self.features = Entries(sp.csr_array(graph.x), flips, device)


class Live(Sparse):
    """A matrix that a network may keep, and that is always the one of the current p."""

    def __init__(self, current: Callable[[], Sparse]):
        self.current = current

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "current")(), name)

    def __matmul__(self, dense: Matrix) -> Tensor:
        return object.__getattribute__(self, "current")() @ dense


class Blend:
    """(1 - share) first + share second, as far as a product can tell."""

    def __init__(self, first: Sparse, second: Sparse, share: float):
        self.first, self.second, self.share = first, second, share

    def __matmul__(self, dense: Tensor) -> Tensor:
        return (self.first @ dense).lerp(self.second @ dense, self.share)


class Relaxed(Inputs):
    """Whatever a network derives on the host, such as DaGCN's DSKNN graph, stays that of the clean graph."""

    clean: Inputs
    sample: Sample
    p: Tensor
    prunings: tuple[Callable[[sp.csr_array], sp.csr_array], ...] = ()
    children: list["Relaxed"]
    of_step: dict[Hashable, Any]

    def move(self, sample: Sample, p: Tensor) -> None:
        """From now on the graph is that of this sample, flipped by p."""
        self.sample, self.p, self.of_step = sample, p, {}
        for child in self.children:
            child.move(sample, p)

    def for_step(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.of_step:
            with torch.enable_grad():  # a teacher may ask first, with no gradient
                self.of_step[key] = make()
        return self.of_step[key]

    def cached(self, key: Hashable, make: Callable[[], T], rows: Tensor | None = None) -> T:
        """What has a gradient depends on p, and lasts for one step."""
        if (key, id(rows)) in self.of_step:
            return self.of_step[key, id(rows)]
        with torch.enable_grad():
            value = super().cached(key, make, rows)
        if tree_any_only(Tensor, lambda part: part.requires_grad, value):
            self.of_step[key, id(rows)] = self.kept[id(rows)].pop(key)
        return value

    def live(self, key: Hashable, make: Callable[[], Sparse]) -> Sparse:
        return Live(lambda: self.for_step(key, make))

    # ---- The edges ----

    def weights(self) -> Tensor:
        """(entries,) of A + I."""

        def make() -> Tensor:
            edges = self.sample.edges
            weights = edges.values(self.p)
            for prune in self.prunings:
                if prune not in edges.kept:
                    remaining = with_loops(prune(edges.host.astype(np.float32)))[edges.host.nonzero()]
                    edges.kept[prune] = ops.tensor(remaining != 0, self.device)
                weights = weights * edges.kept[prune]
            return weights

        return self.for_step("weights", make)

    def operator(self, kind: str = "gcn") -> Sparse:
        if kind not in ("gcn", "mean", "mean-with-loops", "loops"):
            raise NotFollowed

        def make() -> Sparse:
            pattern, weights = self.sample.edges.pattern, self.weights()
            if kind == "loops":
                pattern.weights = weights  # for attention
                return Sparse(pattern, weights, symmetric=True)
            if kind == "mean":
                weights = weights * (pattern.rows != pattern.columns)
            degree = ops.segment(weights, pattern, "sum").clamp_min(1)
            if kind != "gcn":
                return Sparse(pattern, weights / degree.index_select(0, pattern.rows))
            scale = degree.rsqrt()
            values = weights * scale.index_select(0, pattern.rows) * scale.index_select(0, pattern.columns)
            return Sparse(pattern, values, symmetric=True)

        return self.live(kind, make)

    def host_operator(self, kind: str) -> sp.csr_array:
        raise NotFollowed

    def some_rows(self, key: Hashable, whole: Sparse, entries: Callable[[], Any], rows: Tensor) -> Sparse:
        def make() -> Sparse:
            pattern, places = entries().of_rows(rows)
            values = whole.values.index_select(0, places)
            if key == "loops":
                pattern.weights = values
            return Sparse(pattern, values)

        return self.live((key, rows), make)

    def receptive_field(
        self, kind: str, rows: Tensor | None, depth: int, cut: int | None = None
    ) -> tuple[Matrix, list[Hop]]:
        """A sample soon joins all nodes, so only the last hop leaves any out."""
        if not depth:
            return self.x_of(rows), []
        whole = self.operator(kind)
        last = whole if rows is None else self.some_rows(kind, whole, lambda: self.sample.edges, rows)
        return self.x, [*[Hop(whole)] * (depth - 1), Hop(last, rows)]

    def pruned(self, key: Hashable, prune: Callable[[sp.csr_array], sp.csr_array]) -> Inputs:
        def make() -> Relaxed:
            child = relaxed(self.clean, self.sample, self.p)
            child.prunings = (*self.prunings, prune)
            self.children.append(child)
            return child

        return self.cached(key, make)

    def blended_operator(self, other: sp.csr_array, share: float) -> Any:
        return Blend(self.operator(), Sparse.of(other.astype(np.float32), self.device), share)

    @property
    def edge_index(self) -> Tensor:
        pattern = self.sample.edges.pattern
        ends = lambda: torch.stack([pattern.columns, pattern.rows])[:, pattern.rows != pattern.columns].long()  # noqa: E731
        return self.for_step("edge_index", ends)

    @property
    def edge_weight(self) -> Tensor:
        pattern = self.sample.edges.pattern
        return self.for_step("edge_weight", lambda: self.weights()[pattern.rows != pattern.columns])

    # ---- The features ----

    def scaled_x(self, power: int) -> Sparse:
        """X with each row divided by its sum (power 1) or its length (2), or as it is (0)."""

        def make() -> Sparse:
            assert (entries := self.sample.features)
            values = entries.values(self.p)
            if power:
                sizes = ops.segment(values**power, entries.pattern, "sum").clamp_min(1) ** (1 / power)
                values = values / sizes.index_select(0, entries.pattern.rows)
            return Sparse(entries.pattern, values)

        return self.live(("x", power), make)

    @property
    def power(self) -> int:
        """Of `x`, for `scaled_x`. Only Auto hands its experts features that are no longer 0 or 1."""
        return 1 if self.normalise else self.cached("power", lambda: 0 if is_binary(self.graph.x) else 2)

    @property
    def x(self) -> Matrix:
        return self.scaled_x(self.power) if self.sample.features else self.clean.x

    @property
    def unit_x(self) -> Matrix:
        return self.scaled_x(2) if self.sample.features else self.clean.unit_x

    @property
    def dense_x(self) -> Tensor:
        return self.for_step("dense_x", self.x.dense) if self.sample.features else self.clean.dense_x  # type: ignore[union-attr]

    def x_of(self, rows: Tensor | None) -> Matrix:
        if rows is None or not self.sample.features:
            return self.x if rows is None else self.clean.x_of(rows)
        return self.some_rows("x", self.scaled_x(self.power), lambda: self.sample.features, rows)


def relaxed(clean: Inputs, sample: Sample, p: Tensor) -> Relaxed:
    """`clean`, which may be of a subclass of `Inputs`, with the pairs of `sample` flipped by p."""
    g: Relaxed = object.__new__(
        type("Relaxed", (Relaxed, type(clean)), {}) if type(clean) is not Inputs else Relaxed
    )
    vars(g).update(vars(clean), clean=clean, children=[], kept={}, low_memory=False)
    g.move(sample, p)
    return g


# ---- Layers of PyG, which are given edge_index alone ----


@contextmanager
def weighing_messages(network: nn.Module, g: Relaxed) -> Iterator[None]:
    """Make each layer of PyG in a network, and a user's `forward` that takes `edge_weight`, follow g's."""
    with ExitStack() as hooks:
        for module in network.modules():
            parameters = list(inspect.signature(module.forward).parameters)
            if "edge_weight" in parameters and "edge_index" in parameters:
                hook = passing_weights(parameters, g)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            elif hasattr(module, "register_message_forward_hook"):
                hooks.enter_context(module.register_message_forward_hook(scaling_messages(g)))  # type: ignore[operator]
        yield


def passing_weights(parameters: list[str], g: Relaxed) -> Callable[..., Any]:
    def hook(module: nn.Module, args: tuple, named: dict[str, Any]) -> Any:
        given = dict(zip(parameters, args, strict=False)) | named
        if given.get("edge_weight") is None and given["edge_index"] is g.edge_index:
            return (), given | {"edge_weight": g.edge_weight}
        return None

    return hook


def scaling_messages(g: Relaxed) -> Callable[..., Tensor]:
    def hook(layer: Any, inputs: tuple[dict[str, Any]], messages: Tensor) -> Tensor:
        """A message counts by its edge's weight. A mean or a softmax then sums to 1 again."""
        loops = torch.arange(len(messages) - len(g.edge_weight), device=g.device)  # PyG appends them
        weights = torch.cat([g.edge_weight, torch.ones_like(loops)]).view(-1, *[1] * (messages.dim() - 1))
        target = torch.cat([g.edge_index[1], loops])

        def totals(values: Tensor) -> Tensor:
            return values.new_zeros(g.nodes, *values.shape[1:]).index_add(0, target, values)[target]

        if "alpha" in inputs[0]:  # (entries, heads) attention
            weights = weights / totals(weights * inputs[0]["alpha"][..., None]).clamp_min(1e-12)
        elif layer.aggr == "mean":
            weights = weights * totals(torch.ones_like(weights)) / totals(weights).clamp_min(1)
        return weights * messages

    return hook
