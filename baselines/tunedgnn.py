"""tunedGNN's GCN and SAGE (Luo, Shi and Wu 2024): classic GNNs, tuned until they match graph transformers.

    python train_baseline.py --dataset chameleon-filtered --model tunedgnn-gcn --seeds 10

They are the networks of models.py, except that all --layers are hidden, and a linear classifier follows.
The presets hold the authors' depth, width, --residual and norm for each graph.
"""

from dataclasses import replace

from torch import Tensor, nn

from engine.inputs import Inputs
from engine.network import Linear
from engine.ops import Sparse
from models import Architecture, GCNLayer, Layer, MessagePassing, SAGELayer


class Classifier(nn.Module):
    """h W + b, in the place of a layer that would read the graph."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.linear = Linear(inputs, outputs)

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        return self.linear(h)


class TunedGNN(MessagePassing):
    def __init__(self, g: Inputs, s: Architecture, layer: Layer, operator: str):
        super().__init__(g, replace(s, layers=s.layers + 1), layer, operator)
        self.stack.layers[-1] = Classifier(s.hidden, g.classes)


class TunedGCN(TunedGNN):
    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, GCNLayer, "gcn")


class TunedSAGE(TunedGNN):
    """As in the authors' code, a node counts among its own neighbours."""

    def __init__(self, g: Inputs, s: Architecture):
        super().__init__(g, s, SAGELayer, "mean-with-loops")
