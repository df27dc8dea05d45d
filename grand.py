"""GRAND: random propagation, with a loss that makes its views agree (Feng et al. 2020).

    python train_baseline.py --dataset cora --model grand

Shapes: S views, N nodes, C classes.
"""

import torch
from torch import Tensor

import ops
from inputs import Inputs, pick
from layers import Architecture, Linear, Network, Stack


class GRAND(Network):
    """A view is MLP(Ā M X): Ā is the mean of Â^0..Â^K, and M zeroes whole nodes at random."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.mlp, self.s = Stack(Linear, g.features, g.classes, s), s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return self.mlp.after_first(pick(self.first_layer(g, 1)[:, 0], rows))

    def loss(self, g: Inputs) -> Tensor:
        """The views' mean CE, plus λ times their mean squared distance from their sharpened mean."""
        logits = self.mlp.after_first(self.first_layer(g, self.s.views).flatten(0, 1))
        log_q = logits.unflatten(0, (g.nodes, -1)).permute(2, 1, 0).contiguous().log_softmax(0)  # (C, S, N)
        own = -log_q.index_select(2, g.train).gather(0, g.y_train.expand(1, self.s.views, -1)).mean()
        q = log_q.exp()
        target = (q.detach().mean(1, keepdim=True).log() / self.s.sharpening).softmax(0)
        return own + self.s.consistency * (q - target).square().sum(0).mean()

    def first_layer(self, g: Inputs, views: int) -> Tensor:
        """(N, S, width) Ā M X W + b.

        The authors propagate the dense features of each view, and drop entries of Ā M X. The default order,
        Ā M (X W), keeps X sparse and propagates all views side by side at the hidden width. Its one
        difference is that input dropout falls on X, before the propagation.
        """
        s, first = self.s, self.mlp.layers[0]
        kept = first.weight.new_full((g.nodes, views, 1), 1 - s.node_dropout)  # at test time, M's mean
        kept = (kept.bernoulli() if self.training else kept) / (s.hops + 1)
        if s.propagate == "features":
            x = g.x if isinstance(g.x, Tensor) else g.keep("dense x", g.x.dense)
            h = ops.dropout(summed_powers(g, x[:, None] * kept, s.hops), s.input_dropout, self.training)
            return h @ first.weight + first.bias
        draws = views if s.input_dropout else 1
        mapped = [ops.dropout(g.x, s.input_dropout, self.training) @ first.weight for _ in range(draws)]
        return summed_powers(g, torch.stack(mapped, 1) * kept, s.hops) + first.bias


def summed_powers(g: Inputs, h: Tensor, depth: int) -> Tensor:
    """Σ_{k=0..K} Â^k h for an (N, S, width) h, by Horner's rule."""
    total = flat = h.flatten(1)
    for _ in range(depth):
        total = (g.operator() @ total).add_(flat)
    return total.view_as(h)
