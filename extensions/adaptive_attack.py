"""Attacks that follow any victim's own gradients, before its training (poisoning) or after it (evasion).

    python train_tutor.py --dataset cora-lcc --perturb adaptive:0.05
    python attacks.py --dataset cora-lcc --rate 0.05 --evasion model.pt --save flips.csv

Both are PR-BCD (Geisler et al., NeurIPS 2021). Each pair of a random sample is flipped by a share p in
[0, 1], with Σp within the budget, and p follows projected gradient ascent on E: how far the nodes outside
training have left the clean victim's answers. Pairs whose p is 0 make way for new ones.

Evasion differentiates the frozen victim. Retraining would undo most of that, so for poisoning two copies of
the trained victim go on training as p moves:

    free    minimises T(p), the victim's own training loss
    nudged  minimises T(p) + β E(p)

As β → 0, the difference of these two minima, divided by β, tends to the E of the retrained victim. Its
gradient in p needs no second derivative (equilibrium propagation, Scellier and Bengio 2017).
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from common.errors import UserError
from data.graph import Graph
from engine import ops, training
from engine.inputs import Inputs
from engine.network import Network
from extensions.relaxed import Sample
from extensions.victims import Victim


@dataclass(frozen=True)
class Schedule:
    steps: int
    warm_up: int  # steps in which p waits, while the two copies part
    resample_every: int
    last_sample: int  # the step after which the sample stays
    sample: int  # new pairs in each sample, or two for each flip if that is more
    training_ends: float  # the share of them that start at a training node
    step_size: float  # of the p that move fastest


# These were chosen on cora-lcc and citeseer-lcc with their public splits, and with no test label.
POISONING = Schedule(
    steps=200, warm_up=10, resample_every=10, last_sample=160, sample=10_000, training_ends=0.3, step_size=0.1
)
EVASION = Schedule(
    steps=200, warm_up=0, resample_every=5, last_sample=170, sample=20_000, training_ends=0.0, step_size=0.07
)
NUDGE = 0.6  # β
WEIGHT_RATE = 0.002  # the learning rate of the two copies


@dataclass(frozen=True)
class Target:
    """A trained model, and how many edges and features may be flipped."""

    name: str
    model: Network
    g: Inputs
    s: Any
    edges: int
    features: int
    poisoning: bool


def ranking(target: Target, seed: int) -> np.ndarray:
    """(pairs, 2) the last sample, the most flipped first."""
    with ops.seeded(seed, target.g.device):
        ((pairs, p),) = deque(ascent(target, seed), maxlen=1)
    return pairs[p.argsort(descending=True, stable=True).cpu().numpy()]


def ascent(target: Target, seed: int) -> Iterator[tuple[np.ndarray, Tensor]]:
    """The sample's (pairs, 2) and how far each is flipped, after each step."""
    graph, device = target.g.graph, target.g.device
    schedule, rng = POISONING if target.poisoning else EVASION, np.random.default_rng([seed, 0])
    pairs, p = np.empty((0, 2), dtype=np.int64), torch.zeros(0, device=device)
    for step in range(schedule.steps):
        if step % schedule.resample_every == 0 and step <= schedule.last_sample:
            pairs, p = resample(pairs, p, target, schedule, rng)
            sample = Sample(graph, pairs[:, 0], pairs[:, 1], device)
            edges = int((pairs[:, 1] < graph.nodes).sum())  # they come first
        if step == 0:
            victim = Victim(target.name, target.model, target.g, sample, len(p))
            gradient_at = (through_training if target.poisoning else of_frozen)(victim, target)

        gradient = gradient_at(sample, p.clone().requires_grad_())
        if not gradient.isfinite().all():
            raise UserError(f"{target.name}'s gradient is NaN or infinite. Scale the features down.")
        if step >= schedule.warm_up:
            budgets = (slice(edges), target.edges), (slice(edges, None), target.features)
            p = torch.cat(
                [ascend(p[part], gradient[part], budget, schedule.step_size) for part, budget in budgets]
            )
        yield pairs, p


# ---- The gradient in p ----

Gradient = Callable[[Sample, Tensor], Tensor]


def damage(victim: Victim, target: Target) -> Callable[[Tensor], Tensor]:
    """E, from (N, C) logits: the mean margin of the best other class over the clean answer.

    Both forms level off once a node is lost, so that the budget moves on to other nodes.
    """
    g, answers = target.g, victim.clean_logits.argmax(1, keepdim=True)
    weight = torch.ones(g.nodes, device=g.device).index_fill(0, g.train, 0)
    if target.poisoning:  # any retraining changes the unsure answers, and many of those were wrong already
        first, second = victim.clean_logits.softmax(1).topk(2).values.T
        weight *= first - second
    weight /= weight.sum().clamp_min(1e-12)

    def mean_margin(logits: Tensor) -> Tensor:
        log_p = ops.log_softmax(logits)
        own = log_p.gather(1, answers)[:, 0]
        rival = log_p.scatter(1, answers, -torch.inf).amax(1)
        margin = (rival - own).tanh() if target.poisoning else rival.exp() - own.exp()
        return margin @ weight

    return mean_margin


def of_frozen(victim: Victim, target: Target) -> Gradient:
    e = damage(victim, target)

    def gradient(sample: Sample, p: Tensor) -> Tensor:
        victim.move(sample, p)
        return torch.autograd.grad(e(victim.logits(learning=False)), p)[0]

    return gradient


def through_training(victim: Victim, target: Target) -> Gradient:
    """Each call also trains both copies for a step. They share dropout masks, so that most noise cancels."""
    e, free, nudged = damage(victim, target), victim.twin().train(), victim.twin().train()
    groups = [{**group, "maximize": True} for group in free.parameter_groups()]  # its loss is subtracted
    optimiser = training.optimiser_for(groups + nudged.parameter_groups(), replace(target.s, lr=WEIGHT_RATE))

    def gradient(sample: Sample, p: Tensor) -> Tensor:
        victim.move(sample, p)
        with torch.random.fork_rng([p.device] if p.is_cuda else []):  # so the next loss draws the same masks
            subtracted = free.loss()
        gap = nudged.loss() + NUDGE * e(nudged.logits(learning=True)) - subtracted
        optimiser.zero_grad()
        gap.backward()
        optimiser.step()
        assert p.grad is not None
        return p.grad

    return gradient


# ---- Moving p ----


def ascend(p: Tensor, gradient: Tensor, budget: int, step_size: float) -> Tensor:
    if not len(p):
        return p
    fastest = gradient.topk(min(budget, len(p)), sorted=False).values.abs().mean().clamp_min(1e-20)
    return project(p + step_size * gradient / fastest, budget)


def project(p: Tensor, budget: int) -> Tensor:
    """The nearest point with entries in [0, 1] and a sum within the budget: p less a shift, clamped."""
    positive = p[p > 0]
    if positive.clamp(max=1).sum() <= budget:
        return p.clamp(0, 1)
    low, high = p.new_zeros(()), positive.max()
    for _ in range(20):
        middle = (low + high) / 2
        over = (positive - middle).clamp(0, 1).sum() > budget
        low, high = middle.where(over, low), high.where(over, middle)
    return (p - high).clamp(0, 1)


def resample(
    pairs: np.ndarray, p: Tensor, target: Target, schedule: Schedule, rng: np.random.Generator
) -> tuple[np.ndarray, Tensor]:
    """The pairs partly flipped so far, all that may be removed, and new ones. Edges come before features."""
    graph = target.g.graph
    kept, p = pairs[(p > 0).cpu().numpy()], p[p > 0]
    chances = chances_of_nodes(graph, kept, p, schedule.training_ends)

    def draw(budget: int, columns: int) -> np.ndarray:
        count = max(schedule.sample, 2 * budget)
        starts = np.arange(graph.nodes).repeat(rng.multinomial(count, chances))
        return np.stack([starts, rng.integers(columns, size=count)], 1)

    parts = [kept]
    if target.edges:
        existing, new = np.stack(sp.triu(graph.adj).coords, 1), np.sort(draw(target.edges, graph.nodes))
        parts += [existing[graph.degree[existing].min(1) > 1], new[new[:, 0] != new[:, 1]]]
    if target.features:
        existing, new = np.stack(graph.x.nonzero(), 1), draw(target.features, graph.features)
        parts += [np.concatenate([existing, new]) + [0, graph.nodes]]
    pairs = np.concatenate(parts, dtype=np.int64)
    p = torch.cat([p, p.new_zeros(len(pairs) - len(kept))])
    _, first = np.unique(pairs[:, 1] * graph.nodes + pairs[:, 0], return_index=True)
    return pairs[first], p[ops.tensor(first, p.device)]


def chances_of_nodes(graph: Graph, pairs: np.ndarray, p: Tensor, training_ends: float) -> np.ndarray:
    """(N,) where a new pair starts: at a training node, at one whose flips have paid so far, or anywhere."""
    trained = np.bincount(graph.train, minlength=graph.nodes) / len(graph.train)
    paid = np.bincount(pairs.ravel(), p.cpu().numpy().repeat(2), graph.nodes)[: graph.nodes]
    others = paid / max(paid.sum(), 1) + 1 / graph.nodes
    chances = training_ends * trained + (1 - training_ends) * others / others.sum()
    return chances / chances.sum()
