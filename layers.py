"""What the networks are made of: their settings, their base class, and one layer of each kind."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ops
from inputs import Hop, Inputs
from lowmem import Deferred
from ops import Matrix, Sparse
from scoring import Prediction
from settings import Checked, setting


@dataclass(frozen=True)
class Architecture(Checked):
    hidden: int = setting(64, "width of a hidden layer (GAT: of all heads together)", least=1)
    layers: int = setting(2, "number of layers (SGC: of hops)", least=1)
    dropout: float = setting(0.5, "dropout rate on hidden layers", most=0.99)
    input_dropout: float = setting(0.0, "dropout rate on the features", most=0.99)
    edge_dropout: float = setting(0.0, "dropout rate on attention (GAT) or on Â (APPNP)", most=0.99)
    batch_norm: bool = setting(False, "BatchNorm before each ReLU (MLP, GCN, SAGE, GIN) or dropout (GRAND)")
    heads: int = setting(8, "attention heads in a hidden layer", least=1)
    output_heads: int = setting(1, "attention heads in the last layer, averaged", least=1)
    hops: int = setting(10, "propagation steps K, where they are apart from the layers", least=1)
    alpha: float = setting(0.1, "teleport probability α", most=1)
    penalise: str = setting("all", "the weights that decay (GCN, SAGE, GIN)", ("all", "first"))
    lpa_weight: float = setting(1.0, "weight λ of the label propagation loss (GCN-LPA)", most=1e6)
    omega_lr: float = setting(
        0.0, "learning rate of ωGCN's ω layers, with no decay; 0 treats them as the rest"
    )
    hop_scale: float = setting(1.0, "λ in the factor ln(1 + λ / k) of hop k (AERO-GNN, GCNII)", most=1e6)
    attention_decay: float = setting(5e-4, "weight decay of the attention vectors (AERO-GNN)", most=1e6)
    logit_dropout: float = setting(0.5, "dropout rate on the logits before propagation (GPR-GNN)", most=0.99)
    boosting: str = setting("samme", "the rule for the nodes' weights (AdaGCN)", ("samme", "released"))
    moe_experts: int = setting(8, "experts n in a mixture layer (GraphMoE)", least=2)
    moe_top: int = setting(4, "experts k that a node picks, all if k >= n (GraphMoE)", least=1)
    moe_balance: float = setting(1.0, "weight c of the balance loss (GraphMoE)", most=1e6)
    min_similarity: float = setting(0.01, "delete edges whose ends are less alike (GCN-Jaccard)", most=1)
    layer_decay: float = setting(0.01, "weight decay of the propagating layers (GCNII)", most=1e6)
    views: int = setting(4, "random views S in each epoch (GRAND)", least=1)
    node_dropout: float = setting(0.5, "share of the nodes that a view zeroes (GRAND)", most=0.99)
    consistency: float = setting(1.0, "weight λ of the consistency loss (GRAND, gcn-erl)", most=1e6)
    sharpening: float = setting(0.5, "temperature T of its target", least=1e-3, most=1e6)
    propagate: str = setting("hidden", "features is GRAND's exact order, and slow", ("hidden", "features"))


class Network(nn.Module):
    """Built as `Network(g, settings)`. `network(g, rows)` gives (rows, C) logits; None means all nodes."""

    # A network that one loop over `loss` cannot train defines this: (g, settings) -> details for the record.
    own_schedule: Any = None

    def loss(self, g: Inputs) -> Tensor:
        return cross_entropy(self(g, g.train), g.y_train)

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        return Prediction(ops.softmax(self(g, rows)))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimiser. A group may set its own `weight_decay`."""
        return [{"params": list(self.parameters())}]


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return -ops.log_softmax(logits).gather(1, y[:, None]).mean()


def glorot(rows: int, columns: int, copies: int = 1) -> nn.Parameter:
    """`copies` such matrices stand side by side."""
    gain = ((rows + copies * columns) / (rows + columns)) ** 0.5
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, copies * columns), gain))


def uniform(inputs: int, *shape: int) -> nn.Parameter:
    """As `nn.Linear` starts."""
    return nn.Parameter(torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5))


class Linear(nn.Module):
    """h W + b. Weights are (inputs, outputs), as in the papers, and h may be sparse."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True):
        super().__init__()
        self.weight = uniform(inputs, inputs, outputs)
        self.bias: Any = uniform(inputs, outputs) if bias else None

    def forward(self, h: Matrix | Deferred, hop: Hop | None = None) -> Tensor:
        out = ops.times(h, self.weight).contiguous()
        return out if self.bias is None else out.add_(self.bias)


def spread(hop: Hop, h: Any, weight: Tensor, g: Inputs | None = None) -> Tensor:
    """P h W, in the cheaper order. Pass `g` if h is constant: P h is then computed once."""
    if isinstance(h, Tensor) and g is not None:
        return g.keep("P x", lambda: hop.matrix @ h, hop.matrix.values) @ weight
    if isinstance(h, Tensor) and weight.shape[0] < weight.shape[1]:
        return (hop.matrix @ h) @ weight
    return hop.matrix @ ops.times(h, weight)


def through(hops: list[Hop], h: Tensor) -> Tensor:
    for hop in hops:
        h = hop.matrix @ h
    return h


class GCNLayer(nn.Module):
    """Â h W + b."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.weight, self.bias = glorot(inputs, outputs), nn.Parameter(torch.zeros(outputs))

    def forward(self, h: Matrix | Deferred, hop: Hop, g: Inputs | None = None) -> Tensor:
        return spread(hop, h, self.weight, g).add_(self.bias)


class SAGELayer(nn.Module):
    """h W_own + (mean of the neighbours' h) W + b."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.own, self.weight = uniform(inputs, inputs, outputs), uniform(inputs, inputs, outputs)
        self.bias = uniform(inputs, outputs)

    def forward(self, h: Matrix | Deferred, hop: Hop, g: Inputs | None = None) -> Tensor:
        if isinstance(h, Tensor):
            return spread(hop, h, self.weight, g).addmm_(hop.own(h), self.own).add_(self.bias)
        if isinstance(h, Sparse):  # one pass over h serves both weights
            own, others = (h @ torch.cat([self.own, self.weight], 1)).chunk(2, 1)
        else:
            own, others = h.times(self.own, self.weight)
        return (hop.matrix @ others).add_(hop.own(own)).add_(self.bias)


class GINLayer(nn.Module):
    """MLP((A + I) h), with ε = 0 as in Mowst."""

    def __init__(self, inputs: int, outputs: int, s: Architecture):
        super().__init__()
        self.mlp = Stack(Linear, inputs, outputs, s)

    def forward(self, h: Matrix | Deferred, hop: Hop, g: Inputs | None = None) -> Tensor:
        first = self.mlp.layers[0]
        return self.mlp.after_first(spread(hop, h, first.weight, g).add_(first.bias))


class GATLayer(nn.Module):
    """Each head: Σ_j a_ij h_j W. a_i is a softmax of LeakyReLU(u·h_i W + v·h_j W) over N(i) and i."""

    def __init__(self, inputs: int, width: int, heads: int, edge_dropout: float, average: bool):
        super().__init__()
        self.heads, self.edge_dropout, self.average = heads, edge_dropout, average
        self.weight, self.u, self.v = (
            glorot(inputs, heads * width),
            glorot(heads, width),
            glorot(heads, width),
        )
        self.bias = nn.Parameter(torch.zeros(width if average else heads * width))

    def forward(self, x: Matrix, hop: Hop) -> Tensor:
        h = (x @ self.weight).unflatten(1, self.u.shape).transpose(0, 1).contiguous()  # (heads, read, width)
        listens, speaks = (torch.stack([self.u, self.v], 1) @ h.mT).unbind(1)  # (heads, read) each
        if hop.places is not None:
            listens = listens.index_select(1, hop.places)
        edges = hop.matrix.pattern.repeated(self.heads)
        scores = listens.flatten().index_select(0, edges.rows) + speaks.flatten().index_select(
            0, edges.columns
        )
        attention = ops.segment_softmax(F.leaky_relu(scores, 0.2), edges)  # (heads x edges,)
        attention = ops.dropout(attention, self.edge_dropout, self.training)
        out = (Sparse(edges, attention) @ h.flatten(0, 1)).unflatten(0, (self.heads, -1))
        return (out.mean(0) if self.average else out.transpose(0, 1).flatten(1)) + self.bias


class Stack(nn.Module):
    """Layers with optional BatchNorm, ReLU and dropout between them."""

    def __init__(self, layer: Callable[[int, int], nn.Module], inputs: int, outputs: int, s: Architecture):
        super().__init__()
        widths = [inputs, *[s.hidden] * (s.layers - 1), outputs]
        self.layers: Any = nn.ModuleList(layer(*pair) for pair in pairwise(widths))
        self.norms: Any = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:-1] if s.batch_norm)
        self.dropout = s.dropout

    def forward(self, x: Matrix) -> Tensor:
        return self.after_first(self.layers[0](x))

    def after_first(self, h: Any, hops: list[Hop] | None = None, low_memory: bool = False) -> Tensor:
        """From the first layer's output to the last one's."""
        for index in range(1, len(self.layers)):
            norm = self.norms[index - 1] if self.norms else None
            if low_memory:
                h = Deferred(h, norm, self.dropout, self.training)
            else:
                h = ops.relu_dropout(norm(h) if norm else h, self.dropout, self.training)
            h = self.layers[index](h, hops[index] if hops else None)
        return h


class MessagePassing(Network):
    """A stack of layers that each read one hop of the same operator."""

    defers = True  # has a low-memory mode

    def __init__(self, g: Inputs, s: Architecture, layer: Callable[[int, int], nn.Module], operator: str):
        super().__init__()
        self.stack, self.operator, self.s = Stack(layer, g.features, g.classes, s), operator, s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        # BatchNorm trains on the statistics of all nodes, so then only the last layer can leave any out.
        whole = self.training and self.s.batch_norm
        x, hops = g.field(self.operator, rows, self.s.layers, cut=1 if whole else None)
        dropped = ops.dropout(x, self.s.input_dropout, self.training)
        constant = g if dropped is x else None
        low_memory = g.low_memory and self.defers
        return self.stack.after_first(self.stack.layers[0](dropped, hops[0], constant), hops, low_memory)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return first_decays(self) if self.s.penalise == "first" else super().parameter_groups()


def first_decays(network: Network) -> list[dict[str, Any]]:
    """Parameter groups in which only the first weight matrix decays."""
    first, *rest = network.parameters()
    return [{"params": [first]}, {"params": rest, "weight_decay": 0.0}]
