"""OURS: Mowst's `--fall-back`, which ends as one pretrained expert alone if that validates better.

A mixture can equal either expert (Prop. 2.6 and 2.8), but training need not get there. Eq. 1 gives a node to
the expert that fits its training label better, whichever generalises better, and a turn can undo pretraining.
"""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from engine.inputs import Inputs
from engine.training import Details

if TYPE_CHECKING:
    from train_mowst import Mowst, Settings


def allow(model: "Mowst") -> None:
    """Give each confidence a number `held`, which stands in for every node's c unless it is negative."""
    for confidence in model.confidences:
        confidence.register_buffer("held", torch.tensor(-1.0))
        confidence.register_forward_hook(held_or_own)


def held_or_own(confidence: Any, inputs: Any, c: Tensor) -> Tensor:
    return torch.where(confidence.held < 0, c, confidence.held)


def leave_to(model: "Mowst", m: int) -> None:
    """Expert m answers for every node: its c is 1, and the others' is 0."""
    for other, confidence in enumerate(model.confidences):
        confidence.get_buffer("held").fill_(other == m)


@torch.no_grad()
def validation_score(model: "Mowst", g: Inputs, s: "Settings") -> float:
    return model.eval().loss_and_score(g, g.val, g.y_val, s.metric)[1].item()


def train(model: "Mowst", g: Inputs, s: "Settings") -> Details:
    """Train as the variant says, and keep the best on validation. The mixture wins a tie."""
    pretrained = deepcopy(model.state_dict())
    details = model.variant.train(model, g, s)
    best, best_score = deepcopy(model.state_dict()), validation_score(model, g, s)
    for m in filter(s.is_pretrained, range(len(s.names))):
        model.load_state_dict(pretrained)
        leave_to(model, m)
        if (score := validation_score(model, g, s)) > best_score:
            best, best_score = deepcopy(model.state_dict()), score
            details["fell_back_to"] = s.names[m]
    model.load_state_dict(best)
    return details
