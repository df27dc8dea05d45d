"""Mowst's confidence c = G(D(p)): how dispersed an expert's prediction is, and the gate that reads that.

Definition 2.1 asks that D be continuous, quasiconvex and zero only at the uniform distribution, and that G
be non-decreasing with G(0) = 0 and 0 < G(x) <= 1 elsewhere.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from inputs import Inputs
from layers import Architecture, Linear, Stack, uniform
from scoring import TINY
from settings import setting

SIGNALS = 4  # rows of held_out.signals


def variance(p: Tensor) -> Tensor:
    """(n,) from (n, C): (C |p|² - 1) / (C - 1), as a distance, which rounding cannot make negative."""
    classes = p.shape[1]
    return ((p - 1 / classes).square().sum(1) * (classes / (classes - 1))).clamp(max=1)


def negative_entropy(p: Tensor) -> Tensor:
    """(n,) from (n, C): 1 - H(p) / ln C."""
    classes = p.shape[1]
    return ((p * (classes * p).clamp_min(TINY).log()).sum(1) / math.log(classes)).clamp(0, 1)


DISPERSIONS: dict[str, Callable[[Tensor], Tensor]] = {"variance": variance, "entropy": negative_entropy}


class FixedGate(nn.Module):
    """G(x) = x, of the mean of the dispersions."""

    def __init__(self, g: Inputs, s: "Gating"):
        super().__init__()

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        return d.mean(0)


class StepGate(FixedGate):
    """G(x) = [x > 0], which the paper's proofs use."""

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        return (d.mean(0) > 1e-6).to(d.dtype)  # a uniform softmax leaves up to 1e-7 of rounding in D


class MonotoneGate(nn.Module):
    """A learnable G that obeys Definition 2.1 whatever its weights.

    D is a convex combination of convex dispersions, so it is convex. G is a convex combination of soft steps
    sigmoid(a (x - b)) (1 - exp(-a x)) with a > 0, each of which rises from 0 towards 1.
    """

    def __init__(self, g: Inputs, s: "Gating", steps: int = 8):
        super().__init__()
        self.blend = nn.Parameter(torch.zeros(len(s.dispersions)))
        self.shares = nn.Parameter(torch.zeros(steps))
        self.log_slope = nn.Parameter(torch.full((steps, 1), 2.0))
        self.middle = nn.Parameter(torch.linspace(0, 1.5, steps)[:, None])

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        x, slope = self.blend.softmax(0) @ d, self.log_slope.exp()
        steps = torch.sigmoid(slope * (x - self.middle)) * -torch.expm1(-slope * x)  # (steps, n)
        return (self.shares.softmax(0) @ steps).clamp(max=1)


class LogisticGate(nn.Module):
    """sigmoid(w·x + b), of the dispersions and any signals: small enough to fit on a few dozen nodes."""

    def __init__(self, g: Inputs, s: "Gating"):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(s.dispersions) + SIGNALS * s.gate_signals))
        self.bias = nn.Parameter(torch.full((), -1.0))  # without evidence, the stronger expert leads

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        return (self.weight @ d + self.bias).sigmoid()


class NetworkGate(nn.Module):
    """The authors' gate: an MLP of the dispersions and, if asked, the node's features.

    Nothing makes it monotone or zero at the uniform distribution, so it breaks Definition 2.1.
    """

    def __init__(self, g: Inputs, s: "Gating"):
        super().__init__()
        shape = replace(s, hidden=s.gate_hidden or s.hidden, layers=s.gate_layers or s.layers)
        self.mlp, self.of_features = Stack(Linear, len(s.dispersions), 1, shape), None
        if s.gate_features:  # one first layer of [D, X], kept in two parts so that X can stay sparse
            first, inputs = self.mlp.layers[0], len(s.dispersions) + g.features
            first.weight, first.bias = (
                uniform(inputs, *first.weight.shape),
                uniform(inputs, *first.bias.shape),
            )
            self.of_features = uniform(inputs, g.features, len(first.bias))

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        h = self.mlp.layers[0](d.T)
        if self.of_features is not None:
            h += g.x_of(rows) @ self.of_features
        return self.mlp.after_first(h, low_memory=g.low_memory)[:, 0].sigmoid()


GATES: dict[str, Callable[[Inputs, "Gating"], nn.Module]] = {
    "fixed": FixedGate,
    "step": StepGate,
    "monotone": MonotoneGate,
    "logistic": LogisticGate,
    "network": NetworkGate,
}


@dataclass(frozen=True)
class Gating(Architecture):
    dispersion: str = setting("both", "D; both is variance and entropy", (*DISPERSIONS, "both"))
    gate: str = setting("monotone", "G; all but logistic and network obey Definition 2.1", GATES)
    gate_features: bool = setting(False, "feed the network gate the node's features too (not in the paper)")
    gate_signals: bool = setting(False, "feed the held-out gate DaGCN's signs of an OOC node too")
    gate_hidden: int = setting(0, "the network gate's width; 0 copies --hidden")
    gate_layers: int = setting(0, "the network gate's depth; 0 copies --layers")
    detach: bool = setting(False, "pass no gradient from c to the expert, as the authors' code does")

    @property
    def dispersions(self) -> list[str]:
        return ["variance", "entropy"] if self.dispersion == "both" else [self.dispersion]


class Confidence(nn.Module):
    """c = G(D(p)): (n,) from one expert's (n, C) probabilities on `rows`."""

    def __init__(self, g: Inputs, s: Gating):
        super().__init__()
        self.gate, self.s = GATES[s.gate](g, s), s

    def forward(
        self, p: Tensor, g: Inputs, rows: Tensor | None = None, signals: Tensor | None = None
    ) -> Tensor:
        # Detached, an expert cannot learn to abstain by flattening p, which is the mechanism of Theorem 2.4.
        p = p.detach() if self.s.detach else p
        d = torch.stack([DISPERSIONS[name](p) for name in self.s.dispersions])
        return self.gate(d if signals is None else torch.cat([d, signals]), g, rows)


def mixing_weights(confidences: Sequence[Tensor]) -> Tensor:
    """Eq. 40: τ_m = c_m Π_{i<m} (1 - c_i), with c_M = 1. (M, n) from the M - 1 confidences, weakest first."""
    weights, left = [], torch.ones_like(confidences[0])
    for c in confidences:
        weights.append(left * c)
        left = left * (1 - c)
    return torch.stack([*weights, left])
