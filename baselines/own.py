"""Your own network, from your own file.

    python train_baseline.py --dataset cora --model mine.py:Net --skip 0.3

A plain module is built as `Net(in_channels, out_channels, **settings)`. Its `forward(x, edge_index)` gives
the logits of all nodes, and may also take `edge_weight=None`. If it has `loss(logits, y)`, that replaces
the cross-entropy on the training nodes.
One of our `Network`s is built as `Net(g, s, **settings)`. Keyword defaults become settings.
"""

import inspect
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from common import own_code
from common.errors import UserError
from common.own_code import keywords, sizes_of
from engine.inputs import Inputs, pick
from engine.network import Network


class PlainModule(Network):
    """A user's module as a `Network`. It reads dense features, and always computes all nodes."""

    kind: ClassVar[type]

    def __init__(self, g: Inputs, s: Any):
        super().__init__()
        widths = dict(zip(sizes_of(self.kind), (g.features, g.classes), strict=True))
        self.module = self.kind(**widths, **{name: getattr(s, name) for name in keywords(self.kind)})
        self.weighted = False
        if getattr(s, "weighted", False):
            self.read_weights()
        if any(map(nn.parameter.is_lazy, self.parameters())):  # as after GCNConv(-1, 16)
            with torch.no_grad():
                self.to(g.device).eval()(g)
            self.train()

    def read_weights(self) -> None:
        """From now on, hand it the edges' weights: for --weighted, and for an attack's gradient."""
        if not self.reads_weights:
            raise UserError(f"{self.kind.__name__}.forward must also take edge_weight=None. Add it there.")
        self.weighted = True

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        weights = {"edge_weight": g.edge_weight} if self.weighted else {}
        logits = self.module(g.dense_x, g.edge_index, **weights)
        if not isinstance(logits, Tensor) or logits.shape != (g.nodes, g.classes):
            raise UserError(
                f"{self.kind.__name__}.forward returns {described(logits)}. Return the logits of all nodes, "
                f"here {g.nodes} x {g.classes}."
            )
        return pick(logits, rows)


class PlainModuleWithLoss(PlainModule):
    def loss(self, g: Inputs) -> Tensor:
        loss = self.module.loss(self(g, g.train), g.y_train)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError(f"{self.kind.__name__}.loss returns {described(loss)}. Return a scalar tensor.")
        return loss.reshape(())


def described(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def network_named(name: str) -> type[Network]:
    return as_network(own_code.load(name))


@cache
def as_network(kind: type) -> type[Network]:
    own_settings = keywords(kind)
    if not issubclass(kind, nn.Module):
        raise UserError(f"{kind.__name__} is not a torch.nn.Module. Derive it from that.")
    if issubclass(kind, Network):

        def build(self: Network, g: Inputs, s: Any) -> None:
            kind.__init__(self, g, s, **{name: getattr(s, name) for name in own_settings})

        return type(kind.__name__, (kind,), {"__init__": build})

    require_signature(kind, "forward", "x, edge_index")
    if hasattr(kind, "loss"):
        require_signature(kind, "loss", "logits, y")
    base = PlainModuleWithLoss if hasattr(kind, "loss") else PlainModule
    reads_weights = "edge_weight" in inspect.signature(kind.forward).parameters
    return type(kind.__name__, (base,), {"kind": kind, "reads_weights": reads_weights})


def require_signature(kind: type, method: str, arguments: str) -> None:
    try:
        inspect.signature(getattr(kind, method)).bind("self", *arguments.split())
    except TypeError:
        raise UserError(
            f"{kind.__name__}.{method} must be {method}(self, {arguments}). Change it so."
        ) from None
