"""A deep GNN with the parts that tunedGNN (Luo, Shi and Wu 2024) adds: residual connections and a norm.

    python train_baseline.py --dataset minesweeper --model deep --metric roc-auc --layers 12 --batch-norm

The norm is LayerNorm, or BatchNorm with --batch-norm. Our skip also goes around the norm.
tunedgnn.py has the authors' own networks.
"""

from torch import Tensor, nn

from engine import ops
from engine.inputs import Inputs, pick
from engine.network import Linear, Network
from engine.ops import Sparse
from models import Architecture


class ResidualBlock(nn.Module):
    """h + dropout(ReLU(norm(h W_own + Â h W + b)))."""

    def __init__(self, s: Architecture):
        super().__init__()
        self.own = Linear(s.hidden, s.hidden)
        self.others = Linear(s.hidden, s.hidden, bias=False)
        self.norm = nn.BatchNorm1d(s.hidden) if s.batch_norm else nn.LayerNorm(s.hidden)
        self.dropout = s.dropout

    def forward(self, h: Tensor, operator: Sparse) -> Tensor:
        update = self.own(h).addmm_(operator @ h, self.others.weight)
        return h + ops.relu_dropout(self.norm(update), self.dropout, self.training)


class DeepGNN(Network):
    """A linear map opens it, --layers residual blocks follow, and a linear map closes it."""

    def __init__(self, g: Inputs, s: Architecture, inputs: int | None = None):
        super().__init__()
        self.opening = Linear(inputs or g.features, s.hidden)
        self.blocks = nn.ModuleList(ResidualBlock(s) for _ in range(s.layers))
        self.closing = Linear(s.hidden, g.classes)
        self.s = s

    def opened(self, g: Inputs) -> Tensor:
        return self.opening(ops.dropout(g.x, self.s.input_dropout, self.training))

    def through_blocks(self, h: Tensor, g: Inputs) -> Tensor:
        h = ops.relu_dropout(h, self.s.dropout, self.training)
        for block in self.blocks:
            h = block(h, g.operator())
        return h

    def embeddings(self, g: Inputs) -> Tensor:
        return self.through_blocks(self.opened(g), g)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return self.closing(pick(self.embeddings(g), rows))
