"""Mowst's confidence c = G(D(p)): how dispersed an expert's prediction is, and the gate that reads that.

Definition 2.1 asks that D be continuous, quasiconvex and zero only at the uniform distribution, and that G
be non-decreasing with G(0) = 0 and 0 < G(x) <= 1 elsewhere.

Shapes: n nodes, C classes, K dispersions, M experts. Each gate maps (K, n) dispersions to (n,) confidences.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.settings import setting
from engine.inputs import Inputs
from engine.network import Linear, Stack, StackSettings, uniform
from engine.scoring import TINY

OOC_SIGNALS = 4  # signs that a node is out of GCN's control, for --gate-signals (extensions/held_out_gate.py)


def variance(p: Tensor) -> Tensor:
    """(n,) from (n, C): (C |p|² - 1) / (C - 1), as a distance, which rounding cannot make negative."""
    classes = p.shape[1]
    distance = (p - 1 / classes).square().sum(1)
    return (distance * (classes / (classes - 1))).clamp(max=1)


def negative_entropy(p: Tensor) -> Tensor:
    """(n,) from (n, C): 1 - H(p) / ln C."""
    classes = p.shape[1]
    divergence = (p * (classes * p).clamp_min(TINY).log()).sum(1)  # from uniform: ln C - H(p)
    return (divergence / math.log(classes)).clamp(0, 1)


DISPERSIONS: dict[str, Callable[[Tensor], Tensor]] = {"variance": variance, "entropy": negative_entropy}


class FixedGate(nn.Module):
    """`--gate fixed`: G(x) = x, of the mean of the dispersions."""

    def __init__(self, g: Inputs, s: "GateSettings"):
        super().__init__()

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        return d.mean(0)


class StepGate(FixedGate):
    """`--gate step`: G(x) = [x > 0], which the paper's proofs use."""

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        return (d.mean(0) > 1e-6).to(d.dtype)  # a uniform softmax leaves up to 1e-7 of rounding in D


class MonotoneGate(nn.Module):
    """The default: a learnable G that obeys Definition 2.1 whatever its weights. Its form is ours.

    D is a convex combination of convex dispersions, so it is convex. G is a convex combination of soft steps
    sigmoid(a (x - b)) (1 - exp(-a x)) with a > 0, each of which rises from 0 towards 1.
    """

    def __init__(self, g: Inputs, s: "GateSettings", steps: int = 8):
        super().__init__()
        self.blend = nn.Parameter(torch.zeros(len(s.dispersions)))
        self.shares = nn.Parameter(torch.zeros(steps))
        self.log_slope = nn.Parameter(torch.full((steps, 1), 2.0))
        self.middle = nn.Parameter(torch.linspace(0, 1.5, steps)[:, None])

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        x = self.blend.softmax(0) @ d  # (n,)
        slope = self.log_slope.exp()
        steps = torch.sigmoid(slope * (x - self.middle)) * -torch.expm1(-slope * x)  # (steps, n)
        return (self.shares.softmax(0) @ steps).clamp(max=1)


class NetworkGate(nn.Module):
    """`--gate network`, the authors' gate: an MLP of the dispersions and, if asked, the node's features.

    Nothing makes it monotone or zero at the uniform distribution, so it breaks Definition 2.1.
    """

    def __init__(self, g: Inputs, s: "GateSettings"):
        super().__init__()
        shape = replace(s, hidden=s.gate_hidden or s.hidden, layers=s.gate_layers or s.layers)
        self.mlp = Stack(Linear, len(s.dispersions), 1, shape)
        self.of_features = None
        if s.gate_features:  # one first layer of [D, X], kept in two parts so that X can stay sparse
            first = self.mlp.layers[0]
            inputs = len(s.dispersions) + g.features
            first.weight = uniform(inputs, *first.weight.shape)
            first.bias = uniform(inputs, *first.bias.shape)
            self.of_features = uniform(inputs, g.features, len(first.bias))

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        h = self.mlp.layers[0](d.T)
        if self.of_features is not None:
            h += g.x_of(rows) @ self.of_features
        return self.mlp.after_first(h, g.low_memory)[:, 0].sigmoid()


class LogisticGate(nn.Module):
    """`--gate logistic`, ours: sigmoid(w·D + b), small enough to fit on a few dozen held-out nodes."""

    def __init__(self, g: Inputs, s: "GateSettings"):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(s.dispersions) + (OOC_SIGNALS if s.gate_signals else 0)))
        self.bias = nn.Parameter(torch.full((), -1.0))  # without evidence, the stronger expert leads

    def forward(self, d: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        return (self.weight @ d + self.bias).sigmoid()


GATES: dict[str, Callable[..., nn.Module]] = {
    "fixed": FixedGate,
    "step": StepGate,
    "monotone": MonotoneGate,
    "network": NetworkGate,
    "logistic": LogisticGate,
}


@dataclass(frozen=True)
class GateSettings(StackSettings):
    dispersion: str = setting("both", "D; both is variance and entropy", (*DISPERSIONS, "both"))
    gate: str = setting("monotone", "G; fixed, step and monotone obey Definition 2.1", GATES)
    gate_features: bool = setting(False, "feed the network gate the node's features too (authors' code)")
    gate_hidden: int = setting(0, "the network gate's width; 0 copies --hidden")
    gate_layers: int = setting(0, "the network gate's depth; 0 copies --layers")
    detach: bool = setting(False, "pass no gradient from c to the expert, as the authors' code does")
    gate_signals: bool = setting(False, "feed the logistic gate DaGCN's signs of an OOC node too (ours)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gate_features and self.gate != "network":
            raise UserError(
                f"the {self.gate} gate reads no features. Use --gate network or --no-gate-features."
            )

    @property
    def dispersions(self) -> list[str]:
        return ["variance", "entropy"] if self.dispersion == "both" else [self.dispersion]


class Confidence(nn.Module):
    """c = G(D(p)): (n,) from one expert's (n, C) probabilities on `rows`."""

    def __init__(self, g: Inputs, s: GateSettings):
        super().__init__()
        self.gate = GATES[s.gate](g, s)
        self.s = s

    def dispersion(self, p: Tensor) -> Tensor:
        """(K, n) D(p)."""
        if self.s.detach:  # the expert then cannot learn to abstain by flattening p (Theorem 2.4)
            p = p.detach()
        return torch.stack([DISPERSIONS[name](p) for name in self.s.dispersions])

    def forward(self, p: Tensor, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return self.gate(self.dispersion(p), g, rows)


def mixing_weights(confidences: Sequence[Tensor]) -> Tensor:
    """Eq. 40: τ_m = c_m Π_{i<m} (1 - c_i). (M, n) from each expert's (n,) c, weakest first, with c_M = 1.

    For two experts, τ = (c, 1 - c).
    """
    weights = [confidences[0]]
    remaining: Tensor | float = 1.0
    for weaker, c in pairwise(confidences):
        remaining = remaining * (1 - weaker)
        weights.append(remaining * c)
    return torch.stack(weights)
