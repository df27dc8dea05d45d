"""The base class of every model, and the parts that know nothing of the graph: linear layers and stacks."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.settings import BaseSettings, setting
from engine import ops, precision
from engine.inputs import Inputs
from engine.low_memory import Deferred, activate, can_defer
from engine.ops import Matrix, times
from engine.precision import BF16, lent
from engine.scoring import METRICS, Prediction


class Network(nn.Module):
    """Built as `Network(g, settings)`. `network(g, rows)` gives (rows, C) logits; None means all nodes."""

    # A network that one loop over `loss` cannot train defines this: (g, settings) -> details for the record.
    own_schedule: Any = None
    reads_edges = True
    reads_weights = False  # those of the edges, under --weighted
    recent: Any = None  # see `cached_first_layers`

    def loss(self, g: Inputs) -> Tensor:
        return cross_entropy(self(g, g.train), g.y_train)

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        return Prediction(ops.softmax(self(g, rows)))

    def assess(self, g: Inputs) -> Prediction:
        """What a run's record scores. A model that has learned from the validation labels overrides this."""
        return self.predict(g)

    def loss_and_score(self, g: Inputs, rows: Tensor, y: Tensor, metric: str) -> tuple[Tensor, Tensor]:
        """What the best epoch is chosen by."""
        prediction = self.predict(g, rows)
        return prediction.loss(y), METRICS[metric](prediction, y)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimiser. A group may set its own `weight_decay`."""
        return [{"params": list(self.parameters())}]

    def embeddings(self, g: Inputs) -> Tensor:
        """(N, width) what the last layer reads. A network with no `stack` of layers gives its logits."""
        stack = getattr(self, "stack", None)
        if not isinstance(stack, Stack) or len(stack.layers) == 1:
            return self(g)
        seen: list[Tensor] = []
        with stack.layers[-1].register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self(g)
        return seen[0]

    def train(self, mode: bool = True) -> Self:
        """As `nn.Module.train`, without its checks: they take up to a tenth of a small graph's epoch."""
        waiting: list[Any] = [self]
        for module in waiting:
            if module is self or type(module).train in (nn.Module.train, Network.train):
                vars(module)["training"] = mode
                waiting += [child for child in module._modules.values() if child is not None]
            else:
                module.train(mode)
        return self


Builder = Callable[[Inputs, Any], Network]  # a class of network, or a function that makes one


def require_weights_read(networks: dict[str, Any]) -> None:
    """Refuse --weighted unless all of these networks (classes, by name) that read edges use their weights."""
    readers = {name: kind for name, kind in networks.items() if getattr(kind, "reads_edges", True)}
    for name, kind in (readers or networks).items():
        if not getattr(kind, "reads_weights", False):
            raise UserError(
                f"{name} cannot use the edges' weights. Leave --weighted out, or use gcn or sage."
            )


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return -ops.log_softmax(logits).gather(1, y[:, None]).mean()


def first_decays(network: Network) -> list[dict[str, Any]]:
    """Parameter groups in which only the first weight matrix decays."""
    first, *rest = network.parameters()
    return [{"params": [first]}, {"params": rest, "weight_decay": 0.0}]


def glorot(rows: int, columns: int, copies: int = 1) -> nn.Parameter:
    """`copies` such matrices stand side by side."""
    gain = ((rows + copies * columns) / (rows + columns)) ** 0.5
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, copies * columns), gain))


def uniform(inputs: int, *shape: int) -> nn.Parameter:
    """As `nn.Linear` starts."""
    return nn.Parameter(torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5))


@contextmanager
def cached_first_layers(networks: list[Network]) -> Iterator[None]:
    """While these networks are frozen, their lean forms reuse the first layer's output: most of a pass."""
    for network in networks:
        network.recent = deque(maxlen=2)  # for the training and the validation nodes
    try:
        yield
    finally:
        for network in networks:
            network.recent = None


class Linear(nn.Module):
    """h W + b. Weights are (inputs, outputs), as in the papers, and h may be sparse."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True):
        super().__init__()
        self.weight = uniform(inputs, inputs, outputs)
        self.bias: Any = uniform(inputs, outputs) if bias else None

    def forward(self, h: Matrix | Deferred) -> Tensor:
        out = times(h, self.weight).contiguous()
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class StackSettings(BaseSettings):
    hidden: int = setting(64, "width of a hidden layer (GAT: of all heads together)", least=1)
    layers: int = setting(2, "number of layers (SGC: of hops)", least=1)
    dropout: float = setting(0.5, "dropout rate on hidden layers", most=0.99)
    batch_norm: bool = setting(False, "BatchNorm before each ReLU (MLP, GCN, SAGE, GIN) or dropout (GRAND)")
    layer_norm: bool = setting(False, "LayerNorm in that place, with or without --batch-norm")


class Stack(nn.Module):
    """`layers`, and the `norms` between them. Called, it is an MLP: layer, norm, ReLU, dropout, layer, ..."""

    def __init__(self, layer: Callable[[int, int], nn.Module], inputs: int, outputs: int, s: StackSettings):
        super().__init__()
        widths = [inputs, *[s.hidden] * (s.layers - 1), outputs]
        norm = nn.LayerNorm if s.layer_norm else nn.BatchNorm1d if s.batch_norm else nn.Identity
        self.layers: Any = nn.ModuleList(layer(*pair) for pair in pairwise(widths))
        self.norms: Any = nn.ModuleList(norm(width) for width in widths[1:-1])
        self.dropout = s.dropout

    def forward(self, x: Matrix, low_memory: bool = False) -> Tensor:
        return self.after_first(self.layers[0](x), low_memory)

    def after_first(self, h: Tensor, low_memory: bool = False) -> Tensor:
        """From the first layer's output to the last one's."""
        (_, *layers), norms, dtype = self.layers, [*self.norms, None], h.dtype
        if len(layers) > 1 and h.dim() == 2 and precision.pays(*h.shape):  # a square product follows
            h = h.to(BF16) if can_defer(norms) else h
        for layer, (norm, next_norm) in zip(layers, pairwise(norms), strict=True):
            h = activate(h, norm, self.dropout, self.training, low_memory)
            h = lent(layer, h.dtype, next_norm)(h)
        return h.to(dtype)
