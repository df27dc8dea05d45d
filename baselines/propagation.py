"""Baselines that propagate over many hops: APPNP, GPR-GNN, GCNII, DAGNN and ωGCN."""

from typing import Any

import torch
from torch import Tensor, nn

from baselines.settings import BaselineSettings
from engine import ops
from engine.inputs import Hop, Inputs, pick
from engine.network import Linear, Network, Stack, first_decays, glorot, uniform
from models import MLP


class APPNP(Network):
    """Z_0 = H = MLP(X), then K steps of Z <- (1 - α) Â Z + α H. The MLP has no biases."""

    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        self.mlp, self.s = MLP(g, s, bias=False), s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        z = h = self.mlp(g)
        for _ in range(self.s.hops):
            z = (ops.dropout(g.operator(), self.s.edge_dropout, self.training) @ z).lerp(h, self.s.alpha)
        return pick(z, rows)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Its authors penalise the first layer only."""
        return first_decays(self)


class GPRGNN(Network):
    """Σ_{k=0..K} γ_k Â^k dropout(MLP(X)), with γ learned and free in sign (Chien et al. 2021)."""

    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        self.mlp, self.s = MLP(g, s), s
        gammas = [s.alpha * (1 - s.alpha) ** k for k in range(s.hops)] + [(1 - s.alpha) ** s.hops]
        self.gammas = nn.Parameter(torch.tensor(gammas))  # APPNP's, to begin with

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        h = ops.dropout(self.mlp(g), self.s.logit_dropout, self.training)
        return torch.tensordot(self.gammas, powers(g, h, rows, self.s.hops), 1)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.mlp.parameters())}, {"params": [self.gammas], "weight_decay": 0.0}]


class GCNII(Network):
    """H_l = ReLU(((1 - α) Â H_{l-1} + α H_0)((1 - β_l) I + β_l W_l)), β_l = ln(1 + λ / l) (Chen et al. 2020).

    Linear maps open and close it, and dropout comes before every layer.
    """

    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        self.opening, self.closing, self.s = Linear(g.features, s.hidden), Linear(s.hidden, g.classes), s
        self.weights = uniform(s.hidden, s.layers, s.hidden, s.hidden)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        s, (x, hops) = self.s, g.receptive_field("gcn", rows, self.s.layers)
        depth = torch.arange(1, s.layers + 1, device=g.device, dtype=self.weights.dtype)
        beta = (s.hop_scale / depth).log1p()
        maps = torch.eye(s.hidden, device=g.device, dtype=beta.dtype).lerp(self.weights, beta[:, None, None])
        h = self.opening(ops.dropout(x, s.input_dropout, self.training))
        start = s.alpha * h.relu()
        for hop, weight in zip(hops, maps, strict=True):
            if hop is hops[-1] or hop.matrix.shape[0] < len(start):  # otherwise the same nodes in order
                start = hop.own(start)
            h = ops.relu_dropout(h, s.dropout, self.training)
            h = start.add(hop.matrix @ h, alpha=1 - s.alpha) @ weight
        return self.closing(ops.relu_dropout(h, s.dropout, self.training))

    def parameter_groups(self) -> list[dict[str, Any]]:
        ends = [*self.opening.parameters(), *self.closing.parameters()]
        return [{"params": ends}, {"params": [self.weights], "weight_decay": self.s.layer_decay}]


class DAGNN(Network):
    """H_k = Â^k MLP(X), and z_i = Σ_{k=0..K} sigmoid(s·H_k[i] + b) H_k[i] (Liu, Gao and Ji 2020)."""

    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        self.mlp, self.retain, self.s = Stack(Linear, g.features, g.classes, s), Linear(g.classes, 1), s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        h = self.mlp(ops.dropout(g.x, self.s.input_dropout, self.training))
        every = powers(g, h, rows, self.s.hops)
        return (self.retain(every).sigmoid() * every).sum(0)


def powers(g: Inputs, h: Tensor, rows: Tensor | None, depth: int) -> Tensor:
    """(K + 1, rows, C) those rows of Â^k h, for k = 0..K."""
    _, hops = g.receptive_field("gcn", rows, depth, cut=depth)  # each power is needed only near `rows`
    reached = [pick(h, rows)]
    for hop, places in zip(hops, g.cached(("places", depth), lambda: places_in(hops), rows), strict=True):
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

    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        self.opening, self.closing, self.s = glorot(g.features, s.hidden), glorot(s.hidden, g.classes), s
        self.omegas = nn.Parameter(torch.ones(s.layers, s.hidden))
        self.weights = nn.Parameter(torch.eye(s.hidden) + 1e-4 * torch.rand(s.layers, s.hidden, s.hidden))

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x, hops = g.receptive_field("gcn", rows, self.s.layers)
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
