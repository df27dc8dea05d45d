"""tunedGNN's GCN and SAGE (Luo, Shi and Wu 2024): classic GNNs, tuned until they match graph transformers.

    python train_baseline.py --dataset chameleon-filtered --model tunedgnn-gcn --seeds 10

They are the networks of models.py, except that all --layers are hidden, and a linear classifier follows.
The presets hold the authors' depth, width, --residual and norm for each graph.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from engine import ops
from engine.inputs import Hop, Inputs, pick
from engine.network import Linear
from engine.ops import Sparse
from models import Architecture, GCNLayer, MessagePassing, SAGELayer


class Classifier(nn.Module):
    """h W + b, in the place of a layer that would read the graph."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.linear = Linear(inputs, outputs)

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        return self.linear(h)


class TunedGNN(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture, layer: Callable[[int, int], nn.Module], operator: str):
        super().__init__(g, replace(s, layers=s.layers + 1), layer, operator)
        self.stack.layers[-1] = Classifier(s.hidden, g.classes)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        h, a = ops.dropout(g.x, self.s.input_dropout, self.training), Hop(g.operator(self.operator))
        for index in range(self.s.layers - 1):
            h = self.stack.activate(self.stack.layers[index](h, a), index)
        return pick(self.stack.layers[-1](h, a), rows)


class TunedGCN(TunedGNN):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, GCNLayer, "gcn")


class TunedSAGE(TunedGNN):
    """As in the authors' code, a node counts among its own neighbours."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, SAGELayer, "mean-with-loops")
