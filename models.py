"""The experts: an MLP and the usual GNNs. To add one, write a `Network` and enter it in MODELS.

`network(g, rows)` returns the logits of those nodes, or of all nodes if `rows` is None. In every layer,
`h` is (N, width), and `a` is a sparse (N, N) operator such as Â. A network that defines `loss` is trained
apart by Mowst, and then frozen. docs/models.md has examples, and baselines/ has more networks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.settings import setting
from engine import lean
from engine.inputs import Inputs, pick
from engine.network import Linear, Network, Stack, StackSettings, first_decays, glorot, uniform
from engine.ops import Sparse, dropout, segment_softmax

Layer = Callable[[int, int], nn.Module]  # makes a layer from its input and output widths


@dataclass(frozen=True)
class Architecture(StackSettings):
    """The networks' settings, beside `hidden`, `layers`, `dropout`, `batch_norm` and `layer_norm`."""

    input_dropout: float = setting(0.0, "dropout rate on the features", most=0.99)
    edge_dropout: float = setting(0.0, "dropout rate on attention (GAT) or on Â (APPNP)", most=0.99)
    heads: int = setting(8, "attention heads in a hidden layer", least=1)
    output_heads: int = setting(1, "attention heads in the last layer, averaged", least=1)
    penalise: str = setting("all", "the weights that decay (GCN, SAGE, GIN)", ("all", "first"))
    residual: bool = setting(False, "add a learned skip connection to each layer (GCN, SAGE, GIN)")
    weighted: bool = setting(False, "use the weights of your graph's edges (GCN, SAGE, GIN)")


class MLP(Network):
    """With BatchNorm, the statistics are those of the rows trained on, not of all nodes."""

    reads_edges = False

    def __init__(self, g: Inputs, s: Architecture, bias: bool = True):
        super().__init__()
        self.stack = Stack(partial(Linear, bias=bias), g.features, g.classes, s)
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        *layers, last = self.stack.layers
        h = dropout(g.x_of(rows), self.s.input_dropout, self.training)
        for layer, norm in zip(layers, self.stack.norms, strict=True):
            h = layer(h)
            h = norm(h)
            h = F.relu(h)
            h = dropout(h, self.s.dropout, self.training)
        return last(h)


class MessagePassing(Network):
    """GCN, SAGE and GIN, which differ in their layer and in their operator (engine/inputs.py makes those)."""

    reads_weights = True

    def __init__(self, g: Inputs, s: Architecture, layer: Layer, operator: str):
        super().__init__()
        self.stack = Stack(partial(Residual, layer) if s.residual else layer, g.features, g.classes, s)
        self.operator = f"weighted {operator}" if s.weighted else operator
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        *layers, last = self.stack.layers
        a = g.operator(self.operator)
        h = dropout(g.x, self.s.input_dropout, self.training)
        for layer, norm in zip(layers, self.stack.norms, strict=True):
            h = layer(h, a)
            h = norm(h)
            h = F.relu(h)
            h = dropout(h, self.s.dropout, self.training)
        return pick(last(h, a), rows)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return first_decays(self) if self.s.penalise == "first" else super().parameter_groups()


class GCNLayer(nn.Module):
    """Â h W + b, with Â = D^-1/2 (A + I) D^-1/2 (Kipf and Welling 2017)."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.weight = glorot(inputs, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        return a @ (h @ self.weight) + self.bias


class GCN(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, GCNLayer, operator="gcn")


class SAGELayer(nn.Module):
    """h W_own + (mean of the neighbours' h) W + b (Hamilton, Ying and Leskovec 2017)."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.own = uniform(inputs, inputs, outputs)
        self.weight = uniform(inputs, inputs, outputs)
        self.bias = uniform(inputs, outputs)

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        return h @ self.own + a @ (h @ self.weight) + self.bias


class SAGE(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, SAGELayer, operator="mean")


class GINLayer(nn.Module):
    """MLP((A + I) h) (Xu et al. 2019). As in Mowst, ε = 0 and the MLP is as deep as the network."""

    def __init__(self, inputs: int, outputs: int, s: Architecture):
        super().__init__()
        self.mlp = Stack(Linear, inputs, outputs, s)

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        return self.mlp(a @ h)


class GIN(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, partial(GINLayer, s=s), operator="loops")


class Residual(nn.Module):
    """layer(h) + h R + c: the learned skip connection of Luo, Shi and Wu (2024), under --residual."""

    def __init__(self, layer: Layer, inputs: int, outputs: int):
        super().__init__()
        self.layer = layer(inputs, outputs)
        self.skip = Linear(inputs, outputs)

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        return self.layer(h, a) + self.skip(h)


class SGC(Network):
    """Â^K X W + b (Wu et al. 2019)."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.linear = Linear(g.features, g.classes)
        self.hops = s.layers

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        h = g.x
        for _ in range(self.hops):
            h = g.operator("gcn") @ h
        return pick(self.linear(h), rows)


class GATLayer(nn.Module):
    """Each head: Σ_j α_ij z_j, with z = h W. α_i is a softmax of LeakyReLU(u·z_i + v·z_j) over N(i) and i."""

    def __init__(self, inputs: int, width: int, heads: int, edge_dropout: float, average: bool):
        super().__init__()
        self.weight = glorot(inputs, heads * width)
        self.u = glorot(heads, width)
        self.v = glorot(heads, width)
        self.bias = nn.Parameter(torch.zeros(width if average else heads * width))
        self.heads, self.edge_dropout, self.average = heads, edge_dropout, average

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        i, j = a.pattern.rows, a.pattern.columns  # (edges,) each: node i hears from node j
        heads = []
        for z, u, v in zip((h @ self.weight).chunk(self.heads, 1), self.u, self.v, strict=True):
            scores = F.leaky_relu((z @ u)[i] + (z @ v)[j], 0.2)
            attention = segment_softmax(scores, a.pattern)
            attention = dropout(attention, self.edge_dropout, self.training)
            heads.append(a.with_values(attention) @ z)
        out = torch.stack(heads).mean(0) if self.average else torch.cat(heads, 1)
        return out + self.bias


class GAT(Network):
    """Veličković et al. 2018. Hidden heads are concatenated, and those of the last layer averaged."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        if s.hidden % s.heads:
            raise UserError(
                f"GAT shares --hidden among its heads: {s.hidden} is no multiple of --heads {s.heads}."
            )
        widths = [g.features, *[s.hidden] * (s.layers - 1)]
        self.layers = nn.ModuleList()
        for inputs in widths[:-1]:
            self.layers.append(GATLayer(inputs, s.hidden // s.heads, s.heads, s.edge_dropout, average=False))
        self.layers.append(GATLayer(widths[-1], g.classes, s.output_heads, s.edge_dropout, average=True))
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        *layers, last = self.layers
        a = g.operator("loops")
        h = dropout(g.x, self.s.input_dropout, self.training)
        for layer in layers:
            h = layer(h, a)
            h = F.elu(h)
            h = dropout(h, self.s.dropout, self.training)
        return pick(last(h, a), rows)


MODELS: dict[str, Callable[[Inputs, Any], Network]] = {
    "mlp": MLP,
    "gcn": GCN,
    "sage": SAGE,
    "sgc": SGC,
    "gat": GAT,
    "gin": GIN,
}

# A network whose forwards are all unedited runs in a faster, equal form. One that you edit runs as written.
lean.serve_unedited(__name__)
