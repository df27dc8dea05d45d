"""GCN-LPA: a GCN whose edge weights are also trained by label propagation (Wang and Leskovec 2020)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baselines.settings import BaselineSettings
from engine import ops
from engine.inputs import Hop, Inputs, pick, propagate_linear
from engine.network import Network, cross_entropy, glorot


class GCNLPA(Network):
    """A GCN without biases on P, the row-wise softmax of a free score for each edge and self-loop.

    Label propagation through the same P adds λ CE(softmax(P^m Y), y) to the loss (Wang and Leskovec 2020).
    The scores belong to one graph's edges, so a trained model serves that graph only.
    """

    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        widths = [g.features, *[s.hidden] * (s.layers - 1), g.classes]
        self.weights, self.s = nn.ParameterList(glorot(*pair) for pair in pairwise(widths)), s
        entries = g.host_operator("numbered").nnz
        self.scores = nn.Parameter(torch.empty(entries).uniform_(-1, 1) * (6 / entries) ** 0.5)

    def shares(self, g: Inputs) -> Tensor:
        """(entries,) the values of P."""
        return ops.segment_softmax(self.scores, g.operator("numbered").pattern)

    def forward(self, g: Inputs, rows: Tensor | None = None, shares: Tensor | None = None) -> Tensor:
        x, hops = g.receptive_field("numbered", rows, self.s.layers)
        hops = filled(hops, self.shares(g) if shares is None else shares)
        h = propagate_linear(hops[0], ops.dropout(x, self.s.input_dropout, self.training), self.weights[0])
        for index in range(1, len(hops)):
            h = ops.relu_dropout(h, self.s.dropout, self.training)
            h = propagate_linear(hops[index], h, self.weights[index])
        return h

    def loss(self, g: Inputs) -> Tensor:
        """As in the authors' code, known labels are not reset between steps, and a node hears its own."""
        shares = self.shares(g)
        labels = shares.new_zeros(g.nodes, g.classes)
        labels[g.train] = F.one_hot(g.y_train, g.classes).to(labels.dtype)
        steps = self.s.hops
        _, hops = g.receptive_field("numbered", g.train, steps, cut=steps)  # the first step reads all nodes
        for hop in filled(hops, shares):
            labels = hop.matrix @ labels
        own = cross_entropy(self(g, g.train, shares), g.y_train)
        return own + self.s.lpa_weight * cross_entropy(labels, g.y_train)


def filled(hops: list[Hop], values: Tensor) -> list[Hop]:
    """Hops of the `numbered` operator, with each entry's number replaced by its value."""
    numbers = {hop.matrix: None if hop.places is None else hop.matrix.values for hop in hops}
    matrices = {matrix: matrix.with_values(pick(values, wanted)) for matrix, wanted in numbers.items()}
    return [Hop(matrices[hop.matrix], hop.places) for hop in hops]  # whole hops share one transpose
