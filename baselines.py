"""GCN-LPA, DAGNN and ωGCN, three of the baselines in DaGCN's table. docs/models.md gives their sources.

python train_baseline.py --dataset cora --model dagnn
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ops
from inputs import Hop, Inputs, pick
from layers import Architecture, Linear, Network, Stack, cross_entropy, glorot, spread


class GCNLPA(Network):
    """A GCN without biases on P, the row-wise softmax of a free score for each edge and self-loop.

    Label propagation through the same P adds λ CE(softmax(P^m Y), y) to the loss (Wang and Leskovec 2020).
    The scores belong to one graph's edges, so a trained model serves that graph only.
    """

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        widths = [g.features, *[s.hidden] * (s.layers - 1), g.classes]
        self.weights, self.s = nn.ParameterList(glorot(*pair) for pair in pairwise(widths)), s
        entries = g.host_operator("numbered").nnz
        self.scores = nn.Parameter(torch.empty(entries).uniform_(-1, 1) * (6 / entries) ** 0.5)

    def shares(self, g: Inputs) -> Tensor:
        """(entries,) the values of P."""
        return ops.segment_softmax(self.scores, g.operator("numbered").pattern)

    def forward(self, g: Inputs, rows: Tensor | None = None, shares: Tensor | None = None) -> Tensor:
        x, hops = g.field("numbered", rows, self.s.layers)
        hops = filled(hops, self.shares(g) if shares is None else shares)
        h = spread(hops[0], ops.dropout(x, self.s.input_dropout, self.training), self.weights[0])
        for index in range(1, len(hops)):
            h = spread(hops[index], ops.relu_dropout(h, self.s.dropout, self.training), self.weights[index])
        return h

    def loss(self, g: Inputs) -> Tensor:
        """As in the authors' code, known labels are not reset between steps, and a node hears its own."""
        shares = self.shares(g)
        labels = shares.new_zeros(g.nodes, g.classes)
        labels[g.train] = F.one_hot(g.y_train, g.classes).to(labels.dtype)
        _, hops = g.field("numbered", g.train, self.s.hops, cut=self.s.hops)  # the first step reads all nodes
        for hop in filled(hops, shares):
            labels = hop.matrix @ labels
        own = cross_entropy(self(g, g.train, shares), g.y_train)
        return own + self.s.lpa_weight * cross_entropy(labels, g.y_train)


def filled(hops: list[Hop], values: Tensor) -> list[Hop]:
    """Hops of the `numbered` operator, with each entry's number replaced by its value."""
    numbers = {hop.matrix: None if hop.places is None else hop.matrix.values for hop in hops}
    matrices = {matrix: matrix.with_values(pick(values, wanted)) for matrix, wanted in numbers.items()}
    return [Hop(matrices[hop.matrix], hop.places) for hop in hops]  # whole hops share one transpose


class DAGNN(Network):
    """H_k = Â^k MLP(X), and z_i = Σ_{k=0..K} sigmoid(s·H_k[i] + b) H_k[i] (Liu, Gao and Ji 2020)."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.mlp, self.retain, self.s = Stack(Linear, g.features, g.classes, s), Linear(g.classes, 1), s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        h = self.mlp(ops.dropout(g.x, self.s.input_dropout, self.training))
        every = powers(g, h, rows, self.s.hops)
        return (self.retain(every).sigmoid() * every).sum(0)


def powers(g: Inputs, h: Tensor, rows: Tensor | None, depth: int) -> Tensor:
    """(K + 1, rows, C) those rows of Â^k h, for k = 0..K."""
    _, hops = g.field("gcn", rows, depth, cut=depth)  # each power is needed only near `rows`
    reached = [pick(h, rows)]
    for hop, places in zip(hops, g.keep(("places", depth), lambda: places_in(hops), rows), strict=True):
        h = hop.matrix @ h
        reached.append(pick(h, places))
    return torch.stack(reached)


def places_in(hops: list[Hop]) -> list[Tensor | None]:
    """For each hop, where the last hop's nodes stand among those that it computes. None: the same nodes."""
    places: list[Tensor | None] = [None]
    for hop in hops[:0:-1]:
        places.append(places[-1] if hop.places is None else pick(hop.places, places[-1]))
    return places[::-1]


class OmegaGCN(Network):
    """H <- ReLU((H - (H - Â H) diag(ω)) W) between two linear maps (Eliasof, Ruthotto and Treister 2023).

    Each layer has one ω for each channel: 1 smooths as GCN does, 0 leaves it alone, and less sharpens it.
    """

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.opening, self.closing, self.s = glorot(g.features, s.hidden), glorot(s.hidden, g.classes), s
        self.omegas = nn.Parameter(torch.ones(s.layers, s.hidden))
        self.weights = nn.Parameter(torch.eye(s.hidden) + 1e-4 * torch.rand(s.layers, s.hidden, s.hidden))

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x, hops = g.field("gcn", rows, self.s.layers)
        h = ops.dropout(x, self.s.input_dropout, self.training) @ self.opening
        for hop, omega, weight in zip(hops, self.omegas, self.weights, strict=True):
            h = h.relu_()
            h = hop.own(h).lerp(hop.matrix @ h, omega) @ weight
        return ops.times(ops.relu_dropout(h, self.s.dropout, self.training), self.closing)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """At the other weights' rate, each W soon strays far from the identity, and overfits a few labels."""
        if not self.s.omega_lr:
            return super().parameter_groups()
        slow = {"params": [self.omegas, self.weights], "lr": self.s.omega_lr, "weight_decay": 0.0}
        return [{"params": [self.opening, self.closing]}, slow]
