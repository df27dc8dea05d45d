"""What `train_mowst.py --variant held-out` needs to fit its gate on nodes that the experts did not train on.

This is ours, not the paper's. Both experts fit their training nodes almost perfectly, so a gate that is
fitted there cannot see where each one fails.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import alignment
import ops
from errors import UserError
from inputs import Inputs
from layers import Network

PRIOR = 0.5  # the weight of |θ - θ at the start|² beside the summed loss; it matters only with few labels


def folds(g: Inputs, count: int) -> Iterator[tuple[Inputs, Tensor]]:
    """For each share of the training nodes: the graph without their labels, and those nodes."""
    if len(g.train) < 2 * count:
        raise UserError(
            f"{g.graph.name} has {len(g.train)} training nodes, too few for --folds {count}. "
            "Label more, or use --variant star."
        )
    shuffled = g.graph.train[torch.randperm(len(g.train)).numpy()]
    by_class = shuffled[
        g.graph.y[shuffled].argsort(kind="stable")
    ]  # dealt in turn, each fold has every class
    for fold in range(count):
        held = by_class[fold::count]
        fewer = Inputs(replace(g.graph, train=np.setdiff1d(g.graph.train, held)), g.device, g.normalise)
        fewer.low_memory = g.low_memory
        yield fewer, ops.tensor(np.sort(held), g.device)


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
        total.backward()
        return total.detach()

    optimiser.step(penalised)
    return round(loss().item(), 4)
