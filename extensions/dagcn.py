"""Our three options for DaGCN: --floor, --hops and --assembling held-out (docs/extensions.md).

They are off by default, and a run is named for them. Shapes: N nodes, n of them hidden.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engine import ops
from engine.inputs import Inputs
from engine.network import Network
from engine.ops import Sparse
from extensions.folds import folds, minimise

if TYPE_CHECKING:
    from train_dagcn import DaGCN, Settings

FOLDS = 3  # --assembling held-out hides one of so many shares of the training labels
CLOSED_BIAS = 10.0  # biases of ±CLOSED_BIAS give Ŝ no weight to speak of


def with_floor(shares: Tensor, floor: float) -> Tensor:
    """(2, N) λ, with at least `floor` for Â. Training nodes favour the view that fits them faster."""
    if not floor:
        return shares
    return torch.stack([floor + (1 - floor) * shares[0], (1 - floor) * shares[1]])


def mean_of_powers(operator: Sparse, z: Tensor, count: int) -> Tensor:
    """The mean of z, P z, ..., P^(count - 1) z."""
    total = z
    for _ in range(count - 1):
        z = operator @ z
        total = total + z
    return total / count


def fit_assembling(model: "DaGCN", g: Inputs, s: "Settings", train_network: Callable) -> None:
    """Set λ and freeze it. With a share of the labels hidden, train once at λ = ½ and once on Â alone.

    Ŝ stays only if it lowers the loss on the hidden nodes by a standard error, and λ is then fitted to them.
    The trial is needed because a network that has learned to lean on both views resists a change of λ.
    """
    gates: list[Tensor] = [*model.first.parameters(), *model.second.parameters()]
    for weight in gates:
        weight.requires_grad_(False).zero_()
    if len(g.graph.train) < 2 * FOLDS or not s.rng:
        return
    plain = deepcopy(model)
    for layer in (plain.first, plain.second):
        layer.c[0], layer.c[1] = CLOSED_BIAS, -CLOSED_BIAS
    fewer, rows = next(folds(g, FOLDS))
    shorter = replace(s, epochs=math.ceil(s.epochs / 2))
    train_network(model, fewer, shorter, name="trial of both views")
    train_network(plain, fewer, shorter, name="trial of the graph alone")

    y = g.y[rows]
    gain = hidden_losses(plain, fewer, rows, y, free=[]) - hidden_losses(model, fewer, rows, y, free=[])
    if gain.mean() > gain.std() / len(gain) ** 0.5:
        hidden_losses(model, fewer, rows, y, free=gates)
    else:
        model.load_state_dict(plain.state_dict())


def hidden_losses(model: Network, fewer: Inputs, rows: Tensor, y: Tensor, free: list[Tensor]) -> Tensor:
    """(n,) the loss on nodes that the model did not train on, once `free` and a temperature fit them."""
    sharpness = torch.zeros((), device=fewer.device)  # or λ would be spent on undoing overconfidence

    def losses() -> Tensor:
        return -ops.log_softmax(model(fewer, rows) * sharpness.exp()).gather(1, y[:, None])[:, 0]

    fitted = [weight.requires_grad_() for weight in (*free, sharpness)]
    minimise(lambda: losses().mean(), fitted, len(rows))
    for weight in free:
        weight.requires_grad_(False)
    return losses().detach()
