"""PyTorch's fused Adam, called through its function rather than its class.

The numbers are the same. The class imports the compiler, which takes longer than a GCN takes to train on
Cora, and its hooks take a tenth of such an epoch. Any `torch.optim` optimiser can take its place in a loop.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

NOT_OPTIONS = ("params", "_lr", "_momentum")  # schedulers keep initial_lr and the like in a group


class Adam(torch.optim.Optimizer):  # so that schedulers take it. The constructor of that class is not called
    """`groups` are parameters, or groups of them that may set their own options, as for PyTorch's."""

    def __init__(self, groups: Iterable[Any], lr: float, weight_decay: float = 0.0, decoupled: bool = False):
        given = list(groups)
        if given and isinstance(given[0], Tensor):
            given = [{"params": given}]
        self.defaults = {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.999), "eps": 1e-8}
        self.defaults |= {"maximize": False, "decoupled_weight_decay": decoupled}  # AdamW
        self.param_groups = [self.defaults | group | {"params": parameters_of(group)} for group in given]
        self.parameters = [weight for group in self.param_groups for weight in group["params"]]
        self.state: Any = {}  # the count of a weight's steps, and its two moments

    def zero_grad(self) -> None:  # type: ignore[override]
        for weight in self.parameters:
            weight.grad = None

    def state_of(self, weight: Tensor) -> list[Tensor]:
        if weight not in self.state:
            steps = torch.zeros((), device=weight.device)
            self.state[weight] = [steps, torch.zeros_like(weight), torch.zeros_like(weight)]
        return self.state[weight]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                gradients = [weight.grad for weight in weights]
                steps, means, squares = map(list, zip(*map(self.state_of, weights), strict=True))
                options = {name: value for name, value in group.items() if not name.endswith(NOT_OPTIONS)}
                options["beta1"], options["beta2"] = options.pop("betas")
                adam(weights, gradients, means, squares, [], steps, fused=True, amsgrad=False, **options)

    def state_dict(self) -> dict[str, Any]:
        return {"state": [self.state.get(weight, []) for weight in self.parameters]}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        pairs = zip(self.parameters, stored["state"], strict=True)
        self.state = {weight: [part.to(weight.device) for part in parts] for weight, parts in pairs if parts}


def parameters_of(group: dict[str, Any]) -> list[Tensor]:
    return [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
