"""Mixing weights fitted on nodes that the branches did not train on: Mowst's gate, and DaGCN's λ.

This is ours, not the papers'. Both branches fit their training nodes almost perfectly, so a gate that is
fitted there cannot see where each one fails.

Shapes: M experts, N nodes, n of them asked about, C classes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import alignment
import ops
from errors import UserError, note
from inputs import Inputs, pick
from layers import Network
from settings import flag

PRIOR = 0.5  # the weight of |θ - θ at the start|² beside the summed loss; it matters only with few labels
IDLE = ("pretrain", "pretrain_lr", "pretrain_dropout", "pretrain_select", "rounds", "round_patience",
        "frozen_dropout")  # fmt: skip


def fit_gates(
    model: Any, g: Inputs, pretrained: Callable[[Inputs], Any], objective: Callable[..., Tensor]
) -> dict[str, Any]:
    """Fit a Mowst's gates and temperatures to what copies of its experts say of nodes hidden from them.

    `pretrained(g)` makes a copy, and `objective(opinions, y)` is Eq. 3.
    """
    held, logits, marks = [], [], []
    for fewer, rows in folds(g, model.s.folds):
        copy = pretrained(fewer)
        with torch.no_grad():
            held.append(rows)
            logits.append(torch.stack([expert.eval()(fewer, rows) for expert in copy.experts]))  # (M, n, C)
            marks.append([heard(copy, m, fewer, rows) for m in range(len(copy.experts))])
    rows, z = torch.cat(held), torch.cat(logits, 1)
    joined = [None if parts[0] is None else torch.cat(parts, 1) for parts in zip(*marks, strict=True)]

    def loss() -> Tensor:
        return objective([model.weigh(m, z[m], joined[m], g, rows) for m in range(len(z))], g.y[rows])

    free = [model.sharpness, *model.eval().confidences.parameters()]
    return {"held_out_loss": minimise(loss, free, len(rows))}


def folds(g: Inputs, count: int) -> Iterator[tuple[Inputs, Tensor]]:
    """For each share of the training nodes: the graph without their labels, and those nodes."""
    if len(g.train) < 2 * count:
        raise UserError(
            f"{g.graph.name} has {len(g.train)} training nodes, too few for --folds {count}. "
            "Label more, or use --variant star."
        )
    shuffled = g.graph.train[torch.randperm(len(g.train)).numpy()]
    by_class = shuffled[g.graph.y[shuffled].argsort(kind="stable")]  # so that the folds share each class
    for fold in range(count):
        held = by_class[fold::count]
        fewer = Inputs(replace(g.graph, train=np.setdiff1d(g.graph.train, held)), g.device, g.normalise)
        fewer.low_memory = g.low_memory
        yield fewer, ops.tensor(np.sort(held), g.device)


def heard(model: Any, m: int, g: Inputs, rows: Tensor | None) -> Tensor | None:
    """(4, n) the signals for expert m's gate, if it takes any. They are kept: train the expert first."""
    if not model.s.gate_signals or m == len(model.confidences):
        return None
    return pick(g.keep((model, m), lambda: signals(model.experts[m], g)).T, rows).T


@torch.no_grad()
def signals(expert: Network, g: Inputs) -> Tensor:
    """(4, N) DaGCN's marks of a node that GCN fails on, each of about unit size.

    Agreement of label smoothing with the smoothed and the own predictions; degree; nearness to a label.
    """
    if not len(g.train) or (g.graph.y[g.graph.train] < 0).any():
        raise UserError(
            "--gate-signals reads the training labels. Give the graph of training, with its labels."
        )
    p, operator = ops.softmax(expert.eval()(g)), g.operator()
    spread = alignment.propagate_labels(g, operator, alignment.label_steps(g))
    spread /= spread.sum(1, keepdim=True).clamp_min(1e-12)
    place = np.stack([np.log1p(g.graph.degree) / 5, 1 / alignment.label_distance(g).clip(min=1)])
    agreements = [((operator @ (operator @ p)) * spread).sum(1), (p * spread).sum(1)]
    return torch.cat([torch.stack(agreements), ops.tensor(place, g.device).to(p.dtype)])


def minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor], nodes: int) -> float:
    """Bring a mean loss over so many nodes to its minimum, and return that. No validation label is read."""
    starts = [one.detach().clone() for one in parameters]
    optimiser = torch.optim.LBFGS(parameters, max_iter=50, line_search_fn="strong_wolfe")

    def penalised() -> Tensor:
        optimiser.zero_grad()
        moved = sum((one - start).square().sum() for one, start in zip(parameters, starts, strict=True))
        total = loss() + PRIOR * moved / nodes
        total.backward(inputs=list(parameters))
        return total.detach()

    optimiser.step(penalised)
    return round(loss().item(), 4)


def warn_of_idle(flags: Mapping[str, Any]) -> None:
    """This variant is a default, so a flag may have been meant for one of the paper's."""
    if idle := [flag(name) for name in IDLE if name in flags]:
        note(
            f"warning: --variant held-out ignores {', '.join(idle)}. The paper's are in-turn, joint and star."
        )
