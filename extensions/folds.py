"""Fitting a few weights on training nodes whose labels a network has not seen: Mowst's gate, DaGCN's λ."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from engine import ops
from engine.inputs import Inputs, oversampled

# The weight of |θ - θ at the start|² beside the summed loss. It matters only with few labels.
L2_TO_START = 0.5


def folds(g: Inputs, count: int) -> Iterator[tuple[Inputs, Tensor]]:
    """For each share of the training nodes: the graph without their labels, and those nodes."""
    train, y = g.graph.train, g.graph.y
    if len(train) < 2 * count:
        raise UserError(
            f"{g.graph.name} has {len(train)} training nodes, too few for --folds {count}. "
            "Label more, or use --variant star."
        )
    shuffled = train[torch.randperm(len(train)).numpy()]
    by_class = shuffled[y[shuffled].argsort(kind="stable")]  # so that the folds share each class
    for fold in range(count):
        held = np.sort(by_class[fold::count])
        fewer = g.with_graph(replace(g.graph, train=np.setdiff1d(train, held)))
        yield fewer, ops.tensor(oversampled(held, y) if g.oversample else held, g.device)


def minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor], nodes: int) -> float:
    """Bring a mean loss over so many nodes to its minimum, and return that. No validation label is read."""
    starts = [parameter.detach().clone() for parameter in parameters]
    optimiser = torch.optim.LBFGS(parameters, max_iter=50, line_search_fn="strong_wolfe")

    def penalised() -> Tensor:
        optimiser.zero_grad()
        moved = sum((now - start).square().sum() for now, start in zip(parameters, starts, strict=True))
        total = loss() + L2_TO_START * moved / nodes
        total.backward(inputs=list(parameters))
        return total.detach()

    optimiser.step(penalised)
    return round(loss().item(), 4)
