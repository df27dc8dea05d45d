"""PyTorch's fused Adam, called through its function rather than its class.

The numbers are the same. The class imports the compiler, which takes longer than a GCN takes to train on
Cora, and its hooks take a tenth of such an epoch. `fit` accepts any `torch.optim` optimiser in its place.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """`groups` are parameters, or groups of them that may set their own options, as for PyTorch's."""

    def __init__(self, groups: Iterable[Any], lr: float, weight_decay: float = 0.0, decoupled: bool = False):
        given = list(groups)
        if given and isinstance(given[0], Tensor):
            given = [{"params": given}]
        usual = {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.999), "eps": 1e-8}
        usual |= {"amsgrad": False, "maximize": False, "decoupled_weight_decay": decoupled}  # AdamW
        self.param_groups = [usual | group | {"params": parameters_of(group)} for group in given]
        self.parameters = [one for group in self.param_groups for one in group["params"]]
        self.state: dict[Tensor, list[Tensor]] = {}  # the count of steps, two moments, and AMSGrad's peak

    def zero_grad(self) -> None:
        for one in self.parameters:
            one.grad = None

    def state_of(self, one: Tensor, amsgrad: bool) -> list[Tensor]:
        if one not in self.state:
            arrays = [torch.zeros_like(one) for _ in range(3 if amsgrad else 2)]
            self.state[one] = [torch.zeros((), device=one.device), *arrays]
        return self.state[one]

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            moving = [one for one in group["params"] if one.grad is not None]
            if not moving:
                continue
            states = [self.state_of(one, group["amsgrad"]) for one in moving]
            counts, means, squares, *peaks = map(list, zip(*states, strict=True))
            adam(
                moving,
                [one.grad for one in moving],
                means,
                squares,
                peaks[0] if peaks else [],
                counts,
                fused=True,
                decoupled_weight_decay=group["decoupled_weight_decay"],
                amsgrad=group["amsgrad"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=group["maximize"],
            )

    def state_dict(self) -> dict[str, Any]:
        return {"state": [self.state.get(one, []) for one in self.parameters]}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        pairs = zip(self.parameters, stored["state"], strict=True)
        self.state = {one: [part.to(one.device) for part in parts] for one, parts in pairs if parts}


def parameters_of(group: dict[str, Any]) -> list[Tensor]:
    return [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
