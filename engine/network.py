"""The base class of every model, and the parts that know nothing of the graph: linear layers and stacks."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from common.settings import BaseSettings, setting
from engine import ops, precision
from engine.inputs import Inputs
from engine.low_memory import Deferred
from engine.ops import Matrix
from engine.precision import BF16
from engine.scoring import METRICS, Prediction


class Network(nn.Module):
    """Built as `Network(g, settings)`. `network(g, rows)` gives (rows, C) logits; None means all nodes."""

    # A network that one loop over `loss` cannot train defines this: (g, settings) -> details for the record.
    own_schedule: Any = None
    reads_edges = True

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
        low_memory, g.low_memory = g.low_memory, False  # that mode never holds the whole array
        hook = stack.layers[-1].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        with hook, precision.using("float32", g.device):
            self(g)
        g.low_memory = low_memory
        return seen[0]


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
    """While their weights do not change, first layers answer inputs that they have just met from memory.

    That layer reads all the features, and so is most of the cost of a pass.
    """
    stacks = [getattr(network, "stack", None) for network in networks]
    layers = [stack.layers[0] for stack in stacks if isinstance(stack, Stack)]
    layers = [layer for layer in layers if not list(layer.children())]  # GIN's holds dropout and BatchNorm
    for layer in layers:
        layer.forward = remembering(layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def remembering(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    recent: deque[tuple[Any, Tensor]] = deque(maxlen=2)  # for the training and the validation nodes

    def remembered(*inputs: Any) -> Tensor:
        for earlier, out in recent:
            if all(map(operator.is_, inputs, earlier)):
                return out.clone()
        recent.append((inputs, out := forward(*inputs)))
        return out.clone()

    return remembered


class Linear(nn.Module):
    """h W + b. Weights are (inputs, outputs), as in the papers, and h may be sparse."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True):
        super().__init__()
        self.weight = uniform(inputs, inputs, outputs)
        self.bias: Any = uniform(inputs, outputs) if bias else None

    def forward(self, h: Matrix | Deferred) -> Tensor:
        out = ops.times(h, self.weight).contiguous()
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class StackSettings(BaseSettings):
    hidden: int = setting(64, "width of a hidden layer (GAT: of all heads together)", least=1)
    layers: int = setting(2, "number of layers (SGC: of hops)", least=1)
    dropout: float = setting(0.5, "dropout rate on hidden layers", most=0.99)
    batch_norm: bool = setting(False, "BatchNorm before each ReLU (MLP, GCN, SAGE, GIN) or dropout (GRAND)")
    layer_norm: bool = setting(False, "LayerNorm in that place, with or without --batch-norm")


class Stack(nn.Module):
    """Layers with optional BatchNorm, ReLU and dropout between them."""

    def __init__(self, layer: Callable[[int, int], nn.Module], inputs: int, outputs: int, s: StackSettings):
        super().__init__()
        widths = [inputs, *[s.hidden] * (s.layers - 1), outputs]
        self.layers: Any = nn.ModuleList(layer(*pair) for pair in pairwise(widths))
        norm = nn.LayerNorm if s.layer_norm else nn.BatchNorm1d if s.batch_norm else None
        self.norms: Any = nn.ModuleList(norm(width) for width in widths[1:-1] if norm)
        self.dropout = s.dropout

    def layer(self, index: int, h: Any, *more: Any) -> Tensor:
        """Call a layer. If h is in bf16, it is lent its weights in bf16, and so needs no code for that."""
        layer = self.layers[index]
        if h.dtype != BF16:
            return layer(h, *more)
        weights = {name: one.to(BF16) for name, one in layer.named_parameters() if "norms." not in name}
        if "bias" in weights and index < len(self.norms) and self.training:
            # BatchNorm cancels it. Adam would chase the rounding in its gradient, ahead of the running mean.
            weights["bias"] = weights["bias"].detach()
        return torch.func.functional_call(layer, weights, (h, *more))

    def activate(self, h: Tensor, index: int, low_memory: bool = False) -> Any:
        """dropout(ReLU(BatchNorm(h))) of layer `index`'s output. In low memory, the next layer does it."""
        norm = self.norms[index] if self.norms else None
        if low_memory or h.dtype == BF16:  # in bf16 that is the faster way
            return Deferred(h, norm, self.dropout, self.training)
        return ops.relu_dropout(norm(h) if norm else h, self.dropout, self.training)

    def forward(self, x: Matrix, low_memory: bool = False) -> Tensor:
        return self.after_first(self.layer(0, x), low_memory)

    def after_first(self, h: Tensor, low_memory: bool = False) -> Tensor:
        """From the first layer's output to the last one's."""
        dtype = h.dtype
        if len(self.layers) > 2 and h.dim() == 2 and precision.pays(*h.shape):  # a square product follows
            h = h.to(BF16)
        for index in range(len(self.layers) - 1):
            h = self.activate(h, index, low_memory)
            h = self.layer(index + 1, h)
        return h.to(dtype)
