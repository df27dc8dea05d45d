"""How the experts' answers become one: log p = Σ_m w_m log softmax(t_m z_m), less its normaliser.

The temperatures t and the weights w >= 0 minimise the log loss of validation nodes. The weights need not sum
to 1, so the same fit calibrates the mixture. Shapes: M experts, n nodes, C classes.
"""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import torch
from torch import Tensor, nn

from confidence import variance

FOLDS = 5
TO_PRIOR = 20.0  # the weight of |w - prior|² beside the summed loss. It matters only with few labels
PRIOR_SPREAD = 0.1  # an expert whose own loss exceeds the best by this share starts with 1 / e of its weight
TO_NO_GATE = 0.5  # the same for the gate's slopes
LEAST_WEIGHT = 0.02  # an expert with less is left out, which spares its time in predicting
LEAST_LOG = -30.0
MOST_ENTRIES = 400_000  # validation nodes x classes that a fit reads, but at least FEWEST_NODES
FEWEST_NODES = 5_000
# Names in a record, beside the experts'. An expert's has no space.
UNREFITTED, GATED, UNGATED, EQUAL = "training labels only", "with a gate", "without a gate", "equal weights"
NEAR, FAR = "near mixture alone", "far mixture alone"


def tempered(z: Tensor, sharpness: Tensor) -> Tensor:
    """(M, n, C) log-probabilities, from the experts' logits and (M,) inverse temperatures."""
    by_class = (z * sharpness[:, None, None]).permute(2, 0, 1).contiguous()  # far faster for few classes
    return by_class.log_softmax(0).clamp_min(LEAST_LOG).permute(1, 2, 0)


def confidences(log_p: Tensor) -> Tensor:
    """(M, n) Mowst's dispersion D of each expert's answer."""
    return variance(log_p.exp().flatten(0, 1)).view(log_p.shape[:2])


class Mixer(nn.Module):
    """With a gate, an expert's weight at a node is w_m exp(a_m (D - its usual D)), for a slope a_m >= 0."""

    def __init__(self, experts: int):
        super().__init__()
        self.sharpness: Tensor = nn.Buffer(torch.ones(experts))
        self.weights: Tensor = nn.Buffer(torch.full((experts,), 1 / experts))
        self.slopes: Tensor = nn.Buffer(torch.zeros(experts))
        self.usual: Tensor = nn.Buffer(torch.zeros(experts))

    def forward(self, z: Tensor) -> Tensor:
        """(n, C) log-probabilities from (M, n, C) logits."""
        return self.mixed(
            tempered(z, self.sharpness), self.weights, self.slopes if self.slopes.any() else None
        )

    def mixed(self, log_p: Tensor, weights: Tensor, slopes: Tensor | None) -> Tensor:
        by_node = weights[:, None]
        if slopes is not None:
            by_node = by_node * (slopes[:, None] * (confidences(log_p) - self.usual[:, None])).exp()
        return (by_node[:, :, None] * log_p).sum(0).T.log_softmax(0).T

    def of(self, experts: Tensor) -> "Mixer":
        """This mixer, cut down to the experts of a mask."""
        fewer = Mixer(int(experts.sum()))
        fewer.load_state_dict({name: values[experts] for name, values in self.state_dict().items()})
        return fewer

    def among(self, experts: Tensor) -> "Mixer":
        """The inverse of `of`: this mixer's experts stand where the mask is true, and the rest weigh 0."""
        more = Mixer(len(experts))
        more.weights.zero_()
        for name, values in self.state_dict().items():
            more.get_buffer(name)[experts] = values
        return more


def minimise(
    loss: Callable[[Tensor], Tensor], start: Tensor, least: list[float], most: list[float]
) -> Tensor:
    def with_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        with torch.enable_grad():
            value = loss(point)
        return value.item(), torch.autograd.grad(value, point)[0].double().numpy()

    bounds, options = scipy.optimize.Bounds(least, most), {"maxiter": 50, "ftol": 1e-6}
    best = scipy.optimize.minimize(with_gradient, start.numpy(), jac=True, bounds=bounds, options=options)
    return torch.from_numpy(best.x).float()


def fit(z: Tensor, y: Tensor, gate: bool) -> Mixer:
    """From (M, n, C) logits of nodes that no expert has learned from, on the CPU."""
    every = 1 + len(y) // max(FEWEST_NODES, MOST_ENTRIES // z.shape[2])
    z, y = z[:, ::every], y[::every]
    experts, nodes, classes = z.shape
    mixer = Mixer(experts)
    # As in Platt scaling, one node of no known class is imagined. A few nodes, all right, prove no certainty.
    target = (nodes * torch.eye(classes)[y] + 1 / classes) / (nodes + 1)

    def log_loss(log_p: Tensor) -> Tensor:
        return -(target * log_p).sum() / nodes

    logs = minimise(lambda t: log_loss(tempered(z, t.exp())), torch.zeros(experts), [-4.0], [3.0])
    mixer.sharpness = logs.exp()
    log_p = tempered(z, mixer.sharpness)
    mixer.usual = confidences(log_p).mean(1)

    losses = torch.stack([log_loss(of_expert) for of_expert in log_p])
    prior = (-losses / losses.min().clamp_min(1e-9) / PRIOR_SPREAD).softmax(0)

    def penalised(point: Tensor) -> Tensor:
        weights, slopes = point.chunk(2)
        penalty = TO_PRIOR * (weights - prior).square().sum() + TO_NO_GATE * slopes.square().sum()
        return log_loss(mixer.mixed(log_p, weights, slopes if gate else None)) + penalty / nodes

    point = minimise(penalised, torch.cat([prior, mixer.slopes]), [0.0], [10.0])
    weights = point[:experts]
    kept = (weights >= LEAST_WEIGHT) | (torch.arange(experts) == weights.argmax())
    if not kept.all():
        most = (10.0 * kept).repeat(2)
        point = minimise(penalised, point.minimum(most), [0.0], most.tolist())
    point[weights.argmax()].clamp_(min=1e-3)  # if all mislead, one must still answer
    mixer.weights, mixer.slopes = point.chunk(2)
    return mixer


def folds(y: Tensor) -> list[Tensor]:
    """(n,) masks that share out each class evenly. A single node has none.

    Otherwise a fold with many nodes of a rare class would be judged by a mixer that has seen few, and a
    metric that weighs classes alike could fall below chance.
    """
    fold = y.argsort(stable=True).argsort() % FOLDS
    return [fold == number for number in range(min(FOLDS, len(y)))] if len(y) > 1 else []


def with_ablations(z: Tensor, val: Tensor, y: Tensor, gate: bool) -> tuple[Mixer, dict[str, Tensor]]:
    """The mixer for (M, N, C) logits, and the (N, C) log-probabilities of it and of its alternatives.

    A validation node's come from temperatures and weights that were fitted without its fold.
    """
    mixers, answers = {}, {}
    for name, gated in ((UNGATED, False), (GATED, True)):
        mixers[gated] = fit(z[:, val], y, gated)
        answers[name] = mixers[gated](z)
        for held in folds(y):
            answers[name][val[held]] = fit(z[:, val[~held]], y[~held], gated)(z[:, val[held]])
    answers[EQUAL] = tempered(z, mixers[gate].sharpness).mean(0).log_softmax(1)
    return mixers[gate], {UNREFITTED: answers[GATED if gate else UNGATED], **answers}
