"""Mowst's gate, fitted on nodes that its experts did not train on: `--variant held-out`.

Both experts fit their training nodes almost perfectly, so a gate that is fitted there cannot see where each
one fails. Shapes: M experts, N nodes, n of them asked about, C classes.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from engine import alignment, ops
from engine.inputs import Inputs, pick
from engine.network import Network
from extensions.folds import folds, minimise

if TYPE_CHECKING:
    from train_mowst import HeldOutMowst, Settings


def fit_gates(model: "HeldOutMowst", g: Inputs, s: "Settings", pretrain: Callable) -> dict[str, float]:
    """Fit gates and temperatures by Eq. 3, to what copies of the experts say of nodes hidden from them."""
    experts = range(len(model.experts))
    held, logits, signals = [], [], []
    for fewer, rows in folds(g, s.folds):
        copy = type(model)(fewer, s).to(g.device)
        pretrain(copy, fewer, s)
        with torch.no_grad():
            held.append(rows)
            logits.append(torch.stack([expert.eval()(fewer, rows) for expert in copy.experts]))  # (M, n, C)
            signals.append([gate_signals(copy, m, fewer, rows) for m in experts])
    rows, z = torch.cat(held), torch.cat(logits, 1)
    joined = [torch.cat(parts, 1) for parts in zip(*signals, strict=True)]

    def loss() -> Tensor:
        outputs = [model.from_logits(m, z[m], joined[m], g, rows) for m in experts]
        return model.variant.loss(outputs, g.y[rows], s)

    free = [model.sharpness, *model.eval().confidences.parameters()]
    return {"held_out_loss": minimise(loss, free, len(rows))}


def gate_signals(model: "HeldOutMowst", m: int, g: Inputs, rows: Tensor | None) -> Tensor:
    """(4, n) for expert m's gate, or (0, n) if it takes none. They are cached: train the expert first."""
    if not model.s.gate_signals or m == len(model.confidences):
        return model.sharpness.new_empty(0, g.nodes if rows is None else len(rows))
    return pick(g.cached((model, m), lambda: ooc_signals(model.experts[m], g)).T, rows).T


@torch.no_grad()
def ooc_signals(expert: Network, g: Inputs) -> Tensor:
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
