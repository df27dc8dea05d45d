"""The experts: an MLP and the usual GNNs. To add one, write a `Network` and enter it in MODELS.

`network(g, rows)` returns the logits of those rows, equal to the same rows of a full pass. Where it can, it
computes only their receptive field: that speeds up training, and lets Mowst really skip its GNN. So a layer
is handed a `Hop`, the rows and columns of the graph's operator that it needs. baselines/ has more networks.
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
from engine import ops
from engine.inputs import Hop, Inputs, pick, propagate, propagate_linear
from engine.low_memory import Deferred
from engine.network import Linear, Network, Stack, StackSettings, first_decays, glorot, uniform
from engine.ops import Matrix, Sparse
from engine.precision import widened


@dataclass(frozen=True)
class Architecture(StackSettings):
    """With `hidden`, `layers`, `dropout` and `batch_norm`."""

    input_dropout: float = setting(0.0, "dropout rate on the features", most=0.99)
    edge_dropout: float = setting(0.0, "dropout rate on attention (GAT) or on Â (APPNP)", most=0.99)
    heads: int = setting(8, "attention heads in a hidden layer", least=1)
    output_heads: int = setting(1, "attention heads in the last layer, averaged", least=1)
    penalise: str = setting("all", "the weights that decay (GCN, SAGE, GIN)", ("all", "first"))
    residual: bool = setting(False, "add a learned skip connection to each layer (GCN, SAGE, GIN)")


class MLP(Network):
    """With BatchNorm, the statistics are those of the rows trained on, not of all nodes."""

    reads_edges = False

    def __init__(self, g: Inputs, s: Architecture, bias: bool = True):
        super().__init__()
        self.stack = Stack(partial(Linear, bias=bias), g.features, g.classes, s)
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x = g.rounded(g.x_of(rows), self.s.hidden)  # for --precision bf16, as is `widened`
        x = ops.dropout(x, self.s.input_dropout, self.training)
        return widened(self.stack(x, g.low_memory))


class MessagePassing(Network):
    """Dropout, layer, (BatchNorm), ReLU, dropout, layer, ... Each layer reads one hop of one operator."""

    has_low_memory_mode = True

    def __init__(self, g: Inputs, s: Architecture, layer: Callable[[int, int], nn.Module], operator: str):
        super().__init__()
        self.stack = Stack(partial(Residual, layer) if s.residual else layer, g.features, g.classes, s)
        self.operator = operator
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        # BatchNorm trains on the statistics of all nodes, so then only the last layer can leave any out.
        cut = 1 if self.training and self.s.batch_norm else None
        x, hops = g.receptive_field(self.operator, rows, self.s.layers, cut)
        low_memory = g.low_memory and self.has_low_memory_mode
        if self.has_low_memory_mode:  # bf16 works through that mode
            x = g.rounded(x, self.s.hidden)

        h = ops.dropout(x, self.s.input_dropout, self.training)
        h = self.stack.layer(0, h, hops[0], g if h is x else None)  # g caches Â X, if X is constant
        for index in range(1, self.s.layers):
            h = self.stack.activate(h, index - 1, low_memory)
            h = self.stack.layer(index, h, hops[index])
        return widened(h)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return first_decays(self) if self.s.penalise == "first" else super().parameter_groups()


class Residual(nn.Module):
    """layer(h) + h R + c: the learned skip connection of Luo, Shi and Wu (2024)."""

    def __init__(self, layer: Callable[[int, int], nn.Module], inputs: int, outputs: int):
        super().__init__()
        self.layer = layer(inputs, outputs)
        self.skip = Linear(inputs, outputs)

    def forward(self, h: Matrix, hop: Hop, g: Inputs | None = None) -> Tensor:
        return self.layer(h, hop, g) + hop.own(self.skip(h))


class GCNLayer(nn.Module):
    """Â h W + b, with Â = D^-1/2 (A + I) D^-1/2 (Kipf and Welling 2017)."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.weight = glorot(inputs, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, h: Matrix | Deferred, hop: Hop, g: Inputs | None = None) -> Tensor:
        out = propagate_linear(hop, h, self.weight, g)  # hop.matrix @ h @ self.weight, in the cheaper order
        return out.add_(self.bias)


class GCN(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, GCNLayer, operator="gcn")  # `Inputs.operator` makes Â


class SAGELayer(nn.Module):
    """h W_own + (mean of the neighbours' h) W + b (Hamilton, Ying and Leskovec 2017)."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.own = uniform(inputs, inputs, outputs)
        self.weight = uniform(inputs, inputs, outputs)
        self.bias = uniform(inputs, outputs)

    def forward(self, h: Matrix | Deferred, hop: Hop, g: Inputs | None = None) -> Tensor:
        if isinstance(h, Tensor):
            return propagate_linear(hop, h, self.weight, g).addmm_(hop.own(h), self.own).add_(self.bias)
        if isinstance(h, Sparse):  # one pass over h serves both weights
            own, others = (h @ torch.cat([self.own, self.weight], 1)).chunk(2, 1)
        else:
            own, others = h.times(self.own, self.weight)
        return (hop.matrix @ others).add_(hop.own(own)).add_(self.bias)


class SAGE(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, SAGELayer, operator="mean")


class GINLayer(nn.Module):
    """MLP((A + I) h) (Xu et al. 2019). As in Mowst, ε = 0 and the MLP is as deep as the network."""

    def __init__(self, inputs: int, outputs: int, s: Architecture):
        super().__init__()
        self.mlp = Stack(Linear, inputs, outputs, s)

    def forward(self, h: Matrix | Deferred, hop: Hop, g: Inputs | None = None) -> Tensor:
        first = self.mlp.layers[0]
        out = propagate_linear(hop, h, first.weight, g).add_(first.bias)
        return self.mlp.after_first(out)


class GIN(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, partial(GINLayer, s=s), operator="loops")

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        if self.training and self.s.batch_norm:  # the last layer holds a BatchNorm too
            return pick(super().forward(g), rows)
        return super().forward(g, rows)


class SGC(Network):
    """Â^K X W + b (Wu et al. 2019). Dense features are propagated once; sparse ones stay so, as Â^K (X W)."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        self.linear = Linear(g.features, g.classes)
        self.hops = s.layers

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x, hops = g.receptive_field("gcn", rows, self.hops)
        if isinstance(x, Tensor):
            return self.linear(g.cached(("sgc", self.hops), lambda: propagate(hops, x), rows))
        return propagate(hops, x @ self.linear.weight) + self.linear.bias


class GATLayer(nn.Module):
    """Each head: Σ_j a_ij h_j W. a_i is a softmax of LeakyReLU(u·h_i W + v·h_j W) over N(i) and i."""

    def __init__(self, inputs: int, width: int, heads: int, edge_dropout: float, average: bool):
        super().__init__()
        self.weight = glorot(inputs, heads * width)
        self.u = glorot(heads, width)
        self.v = glorot(heads, width)
        self.bias = nn.Parameter(torch.zeros(width if average else heads * width))
        self.heads, self.edge_dropout, self.average = heads, edge_dropout, average

    def forward(self, x: Matrix, hop: Hop) -> Tensor:
        h = (x @ self.weight).unflatten(1, self.u.shape).transpose(0, 1).contiguous()  # (heads, read, width)
        target, source = (torch.stack([self.u, self.v], 1) @ h.mT).unbind(1)  # (heads, read) each
        if hop.places is not None:
            target = target.index_select(1, hop.places)
        edges = hop.matrix.pattern.repeated(self.heads)
        scores = pick(target.flatten(), edges.rows) + pick(source.flatten(), edges.columns)
        attention = ops.segment_softmax(F.leaky_relu(scores, 0.2), edges)  # (heads x edges,)
        attention = ops.dropout(attention, self.edge_dropout, self.training)
        out = (Sparse(edges, attention) @ h.flatten(0, 1)).unflatten(0, (self.heads, -1))
        out = out.mean(0) if self.average else out.transpose(0, 1).flatten(1)
        return out + self.bias


class GAT(Network):
    """Veličković et al. 2018. Hidden heads are concatenated and pass through ELU; the last are averaged."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__()
        if s.hidden % s.heads:
            raise UserError(
                f"GAT shares --hidden among its heads: {s.hidden} is no multiple of --heads {s.heads}."
            )
        widths = [g.features, *[s.hidden] * (s.layers - 1)]
        self.layers: Any = nn.ModuleList()
        for inputs in widths[:-1]:
            self.layers.append(GATLayer(inputs, s.hidden // s.heads, s.heads, s.edge_dropout, average=False))
        self.layers.append(GATLayer(widths[-1], g.classes, s.output_heads, s.edge_dropout, average=True))
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        x, hops = g.receptive_field("loops", rows, self.s.layers)
        h = ops.dropout(x, self.s.input_dropout, self.training)
        h = self.layers[0](h, hops[0])
        for index in range(1, self.s.layers):
            h = ops.dropout(F.elu(h), self.s.dropout, self.training)
            h = self.layers[index](h, hops[index])
        return h


MODELS: dict[str, Callable[[Inputs, Any], Network]] = {
    "mlp": MLP,
    "gcn": GCN,
    "sage": SAGE,
    "sgc": SGC,
    "gat": GAT,
    "gin": GIN,
}
