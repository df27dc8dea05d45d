"""A network of any ordinary layer of PyTorch Geometric, which is optional.

    python train_baseline.py --dataset cora --model pyg:GATv2Conv

A layer is ordinary if it is made from its two widths, and called with `x` and `edge_index` alone.
"""

import difflib
import inspect
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from common.errors import UserError
from engine import ops
from engine.inputs import Inputs, pick
from engine.network import Network, Stack
from models import Architecture, Layer

PREFIX = "pyg:"
OF_OTHER_WIDTHS = ("MixHopConv", "EGConv")  # three times the width asked for; only multiples of 8


class PyGNetwork(Network):
    """Laid out as our GCN is. It reads dense features, and always computes all nodes."""

    def __init__(self, g: Inputs, s: Architecture, layer: Layer):
        super().__init__()
        self.stack = Stack(layer, g.features, g.classes, s)
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        *layers, last = self.stack.layers
        h = ops.dropout(g.dense_x, self.s.input_dropout, self.training)
        for layer, norm in zip(layers, self.stack.norms, strict=True):
            h = ops.relu_dropout(norm(layer(h, g.edge_index)), self.s.dropout, self.training)
        return pick(last(h, g.edge_index), rows)


def layer_named(name: str) -> Layer:
    layers = ordinary_layers()
    if name not in layers:
        near = difflib.get_close_matches(name, layers, 1, cutoff=0.8)
        hint = f"Did you mean {PREFIX}{near[0]}? " if near else ""
        raise UserError(
            f"PyG has no layer {name[:60]!r} that needs only two widths, x and edge_index. {hint}"
            f"Choose from {', '.join(sorted(layers))}, or write a model as docs/models.md shows."
        )
    return layers[name]


@cache
def ordinary_layers() -> dict[str, Layer]:
    try:
        from torch_geometric.nn import conv
    except ImportError:
        raise UserError(f"{PREFIX} models need PyTorch Geometric. Run: pip install torch_geometric") from None

    def gin(inputs: int, outputs: int) -> nn.Module:
        return conv.GINConv(nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs)))

    layers: dict[str, Layer] = {"GINConv": gin, "ChebConv": partial(conv.ChebConv, K=2)}
    members: dict[str, Any] = dict(inspect.getmembers(conv, inspect.isclass))
    for name, layer in members.items():
        if conv.MessagePassing not in layer.__mro__ or name in OF_OTHER_WIDTHS:
            continue
        made_from_widths = required(layer.__init__) == ["in_channels", "out_channels"]
        if made_from_widths and required(layer.forward) == ["x", "edge_index"]:
            layers[name] = layer
    return layers


def required(method: Any) -> list[str]:
    """The names of a method's positional parameters that have no default, after `self`."""
    _, *parameters = inspect.signature(method).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
