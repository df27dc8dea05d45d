"""A trained model under attack: its answers and its training loss, as functions of the flips."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError, note
from engine.inputs import Inputs
from engine.network import Network
from extensions.relaxed import NotFollowed, Relaxed, Sample, relaxed, weighing_messages


@dataclass
class Part:
    network: Network
    g: Relaxed | None  # None if the flips have no gradient through it
    clean_logits: Tensor

    def run(self, function: Callable[[Any, Inputs], Tensor]) -> Tensor:
        assert self.g
        with weighing_messages(self.network, self.g):
            return function(self.network, self.g)


class Victim:
    """A model is one part, unless it has `parts`: then those with no gradient keep their clean answers."""

    def __init__(self, name: str, model: Any, g: Inputs, sample: Sample, pairs: int):
        whole = {name: (model, g)}, lambda z: z[0]
        self.mix: Callable[[Tensor], Tensor]
        networks, self.mix = model.parts(g) if hasattr(model, "parts") else whole
        self.parts = [as_part(network, inputs, sample, pairs) for network, inputs in networks.values()]
        self.followed = [part for part in self.parts if part.g]
        self.clean_logits = self.mix(torch.stack([part.clean_logits for part in self.parts]))
        if not self.followed:
            raise UserError(
                f"{name} has no gradient in the flips: it reads no edge, or reads them in a way of its own. "
                "Attack it with flips made for another model, such as meta-self or adaptive-gcn."
            )
        if blind := [label for label, part in zip(networks, self.parts, strict=True) if not part.g]:
            note(f"no gradient passes through {', '.join(blind)}, so the attack aims at the rest of {name}")

    def move(self, sample: Sample, p: Tensor) -> None:
        for part in self.followed:
            assert part.g
            part.g.move(sample, p)

    def logits(self, learning: bool) -> Tensor:
        """(N, C). Where a teacher answers, `learning` asks for those of the pupil, whom the loss trains."""

        def logits_of(network: Any, g: Inputs) -> Tensor:
            return getattr(network, "pupil_logits", network)(g) if learning else network(g)

        return self.mix(
            torch.stack([part.run(logits_of) if part.g else part.clean_logits for part in self.parts])
        )

    def loss(self) -> Tensor:
        return torch.stack([part.run(lambda network, g: network.loss(g)) for part in self.followed]).sum()

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [group for part in self.followed for group in part.network.parameter_groups()]

    def train(self, mode: bool = True) -> "Victim":
        for part in self.followed:
            part.network.train(mode)
        return self

    def twin(self) -> "Victim":
        """With weights of its own, on the same graph."""
        twin = copy(self)
        twin.parts = [
            Part(deepcopy(part.network), part.g, part.clean_logits) if part.g else part for part in self.parts
        ]
        twin.followed = [part for part in twin.parts if part.g]
        return twin


def as_part(network: Network, g: Inputs, sample: Sample, pairs: int) -> Part:
    """A network is followed if it has a gradient in p, and gives its clean answers while p is 0."""
    with torch.no_grad():
        clean = network.eval()(g)
    p = torch.zeros(pairs, device=g.device, requires_grad=True)
    part = Part(network, relaxed(g, sample, p), clean)
    with suppress(NotFollowed):
        logits = part.run(lambda network, g: network(g))
        if logits.requires_grad and (logits - clean).norm() <= 0.01 * clean.norm():
            (gradient,) = torch.autograd.grad(logits.square().sum(), p, allow_unused=True)
            if gradient is not None:
                return part
    return Part(network, None, clean)
