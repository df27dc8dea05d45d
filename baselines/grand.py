"""GRAND: random propagation, with a loss that makes its views agree (Feng et al. 2020).

    python train_baseline.py --dataset cora --model grand

Shapes: S views, N nodes, f features, C classes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from baselines.settings import BaselineSettings
from engine import ops
from engine.inputs import Inputs, pick
from engine.network import Linear, Network, Stack

BLOCK = 32  # features that `moments` makes dense at a time


class GRAND(Network):
    """A view is MLP(Ā M X): Ā is the mean of Â^0..Â^K, and M zeroes whole nodes at random.

    With --batch-norm, a BatchNorm stands before each of the MLP's dropouts: on Ā M X, and after each ReLU.
    """

    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        self.mlp, self.s = Stack(Linear, g.features, g.classes, s), s
        self.input_norm: Any = nn.BatchNorm1d(g.features) if s.batch_norm else None

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        h = self.first_layer(g, 1)
        if self.training and self.s.batch_norm:  # the statistics are those of all nodes
            return pick(self.other_layers(h)[:, 0], rows)
        return self.other_layers(pick(h, rows))[:, 0]

    def loss(self, g: Inputs) -> Tensor:
        """The views' mean CE, plus λ times their mean squared distance from their sharpened mean."""
        logits = self.other_layers(self.first_layer(g, self.s.views))
        log_q = logits.permute(2, 1, 0).contiguous().log_softmax(0)  # (C, S, N)
        own = -log_q.index_select(2, g.train).gather(0, g.y_train.expand(1, self.s.views, -1)).mean()
        q = log_q.exp()
        target = (q.detach().mean(1, keepdim=True).log() / self.s.sharpening).softmax(0)
        return own + self.s.consistency * (q - target).square().sum(0).mean()

    def first_layer(self, g: Inputs, views: int) -> Tensor:
        """(N, S, width) Ā M X W + b.

        The authors propagate the dense features of each view, and drop entries of Ā M X. The default order,
        Ā M (X W), keeps X sparse and propagates all views side by side at the hidden width. Without
        BatchNorm, its one difference is that input dropout falls on X, before the propagation.
        """
        s, first = self.s, self.mlp.layers[0]
        kept = first.weight.new_full((g.nodes, views, 1), 1 - s.node_dropout)  # at test time, M's mean
        kept = (kept.bernoulli() if self.training else kept) / (s.hops + 1)
        if s.propagate == "features":
            h = summed_powers(g, g.dense_x[:, None] * kept, s.hops)
            if self.input_norm:
                h = torch.stack([self.input_norm(view) for view in h.unbind(1)], 1)
            return ops.dropout(h, s.input_dropout, self.training) @ first.weight + first.bias
        if self.input_norm:
            return self.folded(g, kept)
        draws = views if s.input_dropout else 1
        mapped = [ops.dropout(g.x, s.input_dropout, self.training) @ first.weight for _ in range(draws)]
        return summed_powers(g, torch.stack(mapped, 1) * kept, s.hops) + first.bias

    def folded(self, g: Inputs, kept: Tensor) -> Tensor:
        """(N, S, width) dropout(Z) W + b for Z = BatchNorm(Ā M X), without making Z. Exact at test time.

        Training departs from the authors twice. All views share their expected statistics, so that BatchNorm
        is one affine map, which folds into W. And dropout becomes the noise ±√(p / (1 - p)) Z E W, with a
        random sign for each feature (the diagonal E) and one for each node of a view. That has dropout's
        mean and covariance at every node, and is uncorrelated between nodes and views.
        """
        s, norm, first = self.s, self.input_norm, self.mlp.layers[0]
        if self.training:
            mean, variance = g.cached(("moments", s.hops, s.node_dropout), lambda: moments(g, s))
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - scale * norm.running_mean

        def z_times(w: Tensor, plus: Tensor | float = 0.0) -> Tensor:
            mapped = g.x @ (scale[:, None] * w)
            return summed_powers(g, mapped[:, None] * kept, s.hops) + (shift @ w + plus)

        h = z_times(first.weight, first.bias)
        if not (self.training and s.input_dropout):
            return h
        deviation = (s.input_dropout / (1 - s.input_dropout)) ** 0.5
        noise = z_times(deviation * signs(scale)[:, None] * first.weight)
        return h.addcmul_(signs(kept), noise)

    def other_layers(self, h: Tensor) -> Tensor:
        """(N, S, C) from the first layer's output. BatchNorm takes each view on its own."""
        if not self.input_norm:
            return self.mlp.after_first(h.flatten(0, 1)).unflatten(0, h.shape[:2])
        views = list(h.unbind(1))
        for norm, layer in zip(self.mlp.norms, self.mlp.layers[1:], strict=True):
            views = [layer(ops.dropout(norm(view.relu()), self.s.dropout, self.training)) for view in views]
        return torch.stack(views, 1)


def summed_powers(g: Inputs, h: Tensor, depth: int) -> Tensor:
    """Σ_{k=0..K} Â^k h for an (N, S, width) h, by Horner's rule."""
    total = flat = h.flatten(1)
    for _ in range(depth):
        total = (g.operator() @ total).add_(flat)
    return total.view_as(h)


def signs(like: Tensor) -> Tensor:
    return torch.randint_like(like, 2) * 2 - 1


def moments(g: Inputs, s: BaselineSettings) -> tuple[Tensor, Tensor]:
    """(f,) each: the mean and variance over nodes that a training view Ā M X is expected to have.

    With q = 1 - node dropout, a view is q Ā X + Ā (M - q) X. The second term's variance is estimated with
    ±√(q (1 - q)) in place of M - q. Those signs have their own seed, so a resumed run draws the same.
    """
    q = 1 - s.node_dropout
    coins = torch.randint(2, (g.nodes, 1), generator=torch.Generator().manual_seed(0))
    terms = torch.stack([torch.full(coins.shape, q), (q * (1 - q)) ** 0.5 * (2 * coins - 1)], 1)
    terms, means, variances = terms.to(g.device) / (s.hops + 1), [], []
    for start in range(0, g.features, BLOCK):
        x = g.to_device(g.host_x[:, start : start + BLOCK])
        h = summed_powers(g, (x if isinstance(x, Tensor) else x.dense())[:, None] * terms, s.hops)
        means.append(h[:, 0].mean(0))
        variances.append((h[:, 0] - means[-1]).square().mean(0) + h[:, 1].square().mean(0))
    return torch.cat(means), torch.cat(variances)
