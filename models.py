"""The networks, and the table that names them. To add one, write a `Network` and enter it in MODELS.

`network(g, rows)` returns the logits of those rows, equal to the same rows of a full pass. Where it can, it
computes only their receptive field: that speeds up training, and lets Mowst really skip its GNN.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ops
from adagcn import AdaGCN
from aero import AERO
from baselines import DAGNN, GCNLPA, OmegaGCN, powers
from errors import UserError
from grand import GRAND
from inputs import Inputs, pick
from jaccard import JaccardGCN
from layers import (
    Architecture,
    GATLayer,
    GCNLayer,
    GINLayer,
    Linear,
    MessagePassing,
    Network,
    SAGELayer,
    Stack,
    cross_entropy,
    first_decays,
    through,
    uniform,
)
from moe import MoEGCN, MoESAGE


class MLP(Network):
    """With BatchNorm, the statistics are those of the rows trained on, not of all nodes."""

    def __init__(self, g: Inputs, s: Architecture, bias: bool = True):
        super().__init__()
        self.stack = Stack(partial(Linear, bias=bias), g.features, g.classes, s)
        self.input_dropout = s.input_dropout

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x = ops.dropout(g.x_of(rows), self.input_dropout, self.training)
        return self.stack.after_first(self.stack.layers[0](x), low_memory=g.low_memory)


class GCN(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, GCNLayer, "gcn")


class SharpenedGCN(GCN):
    """DaGCN's control: its loss CE + β mean ‖y - t‖² over all nodes, t = softmax(Z / τ), on a plain GCN.

    β and τ are GRAND's --consistency and --sharpening: with one view, GRAND's term is this one.
    """

    def loss(self, g: Inputs) -> Tensor:
        z = self(g)  # (N, C)
        distance = (ops.softmax(z) - ops.softmax(z.detach() / self.s.sharpening)).square().sum() / len(z)
        return cross_entropy(z[g.train], g.y_train) + self.s.consistency * distance


class SAGE(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, SAGELayer, "mean")


class GIN(MessagePassing):
    """As in Mowst, each layer's own MLP is as deep as the network."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, partial(GINLayer, s=s), "loops")

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        if self.training and self.s.batch_norm:  # the last layer holds a BatchNorm too
            return pick(super().forward(g), rows)
        return super().forward(g, rows)


class SGC(Network):
    """Â^K X W + b. Dense features are propagated once; sparse ones stay sparse, as Â^K (X W)."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.linear, self.hops = Linear(g.features, g.classes), s.layers

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x, hops = g.field("gcn", rows, self.hops)
        if isinstance(x, Tensor):
            return self.linear(g.keep(("sgc", self.hops), lambda: through(hops, x), rows))
        return through(hops, x @ self.linear.weight) + self.linear.bias


class GAT(Network):
    """Hidden heads are concatenated and pass through ELU; output heads are averaged."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        if s.hidden % s.heads:
            raise UserError(
                f"GAT shares --hidden among its heads: {s.hidden} is no multiple of --heads {s.heads}."
            )
        widths = [g.features, *[s.hidden] * (s.layers - 1)]
        hidden = [
            GATLayer(width, s.hidden // s.heads, s.heads, s.edge_dropout, False) for width in widths[:-1]
        ]
        last = GATLayer(widths[-1], g.classes, s.output_heads, s.edge_dropout, True)
        self.layers, self.s = nn.ModuleList([*hidden, last]), s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x, hops = g.field("loops", rows, self.s.layers)
        h = self.layers[0](ops.dropout(x, self.s.input_dropout, self.training), hops[0])
        for layer, hop in zip(self.layers[1:], hops[1:], strict=True):
            h = layer(ops.dropout(F.elu(h), self.s.dropout, self.training), hop)
        return h


class APPNP(Network):
    """Z_0 = H = MLP(X), then K steps of Z <- (1 - α) Â Z + α H. The MLP has no biases."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.mlp, self.s = MLP(g, s, bias=False), s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        z = h = self.mlp(g)
        for _ in range(self.s.hops):
            z = (ops.dropout(g.operator(), self.s.edge_dropout, self.training) @ z).lerp(h, self.s.alpha)
        return pick(z, rows)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Its authors penalise the first layer only."""
        return first_decays(self)


class GPRGNN(Network):
    """Σ_{k=0..K} γ_k Â^k dropout(MLP(X)), with γ learned and free in sign (Chien et al. 2021)."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.mlp, self.s = MLP(g, s), s
        gammas = [s.alpha * (1 - s.alpha) ** k for k in range(s.hops)] + [(1 - s.alpha) ** s.hops]
        self.gammas = nn.Parameter(torch.tensor(gammas))  # APPNP's, to begin with

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        h = ops.dropout(self.mlp(g), self.s.logit_dropout, self.training)
        return torch.tensordot(self.gammas, powers(g, h, rows, self.s.hops), 1)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.mlp.parameters())}, {"params": [self.gammas], "weight_decay": 0.0}]


class GCNII(Network):
    """H_l = ReLU(((1 - α) Â H_{l-1} + α H_0)((1 - β_l) I + β_l W_l)), β_l = ln(1 + λ / l) (Chen et al. 2020).

    Linear maps open and close it, and dropout comes before every layer.
    """

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.opening, self.closing, self.s = Linear(g.features, s.hidden), Linear(s.hidden, g.classes), s
        self.weights = uniform(s.hidden, s.layers, s.hidden, s.hidden)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        s, (x, hops) = self.s, g.field("gcn", rows, self.s.layers)
        beta = (
            s.hop_scale / torch.arange(1, s.layers + 1, device=g.device, dtype=self.weights.dtype)
        ).log1p()
        maps = torch.eye(s.hidden, device=g.device, dtype=beta.dtype).lerp(self.weights, beta[:, None, None])
        h = self.opening(ops.dropout(x, s.input_dropout, self.training))
        start = s.alpha * h.relu()
        for hop, weight in zip(hops, maps, strict=True):
            if hop is hops[-1] or hop.matrix.shape[0] < len(start):  # otherwise the same nodes in order
                start = hop.own(start)
            h = (
                start.add(hop.matrix @ ops.relu_dropout(h, s.dropout, self.training), alpha=1 - s.alpha)
                @ weight
            )
        return self.closing(ops.relu_dropout(h, s.dropout, self.training))

    def parameter_groups(self) -> list[dict[str, Any]]:
        ends = [*self.opening.parameters(), *self.closing.parameters()]
        return [{"params": ends}, {"params": [self.weights], "weight_decay": self.s.layer_decay}]


MODELS: dict[str, Callable[[Inputs, Any], Network]] = {
    "mlp": MLP,
    "gcn": GCN,
    "sage": SAGE,
    "sgc": SGC,
    "gat": GAT,
    "gin": GIN,
    "appnp": APPNP,
    "gcn-lpa": GCNLPA,
    "dagnn": DAGNN,
    "wgcn": OmegaGCN,
    "aero": AERO,
    "gpr": GPRGNN,
    "adagcn": AdaGCN,
    "moe-gcn": MoEGCN,
    "moe-sage": MoESAGE,
    "jaccard": JaccardGCN,
    "grand": GRAND,
    "gcnii": GCNII,
    "gcn-erl": SharpenedGCN,
}
