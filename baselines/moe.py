"""GraphMoE: a layer of several GCN or SAGE experts, of which each node picks a few (Wang et al. 2023).

    python train_baseline.py --dataset cora --model moe-gcn --moe-experts 8 --moe-top 4

Shapes: n experts, k of them picked, m nodes. Scores are (n, m), so that a CPU can vectorise over the nodes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baselines.settings import BaselineSettings
from engine import lean
from engine.inputs import Hop, Inputs
from engine.network import glorot
from engine.ops import Matrix, Sparse
from models import GCNLayer, Layer, MessagePassing, SAGELayer


class Mixture(nn.Module):
    """Σ_e g_e E_e(h), with g a softmax over a node's k highest scores, which are noisy in training.

    The authors' code also divides by n, which only rescales the experts' weights. We do not.
    """

    def __init__(self, layer: Layer, inputs: int, outputs: int, s: BaselineSettings):
        super().__init__()
        self.n, self.k = s.moe_experts, min(s.moe_top, s.moe_experts)
        self.experts = layer(inputs, self.n * outputs)  # side by side, so that they share one propagation
        if isinstance(self.experts, GCNLayer):  # each starts as a layer of its own would
            self.experts.weight = glorot(inputs, outputs, copies=self.n)
        self.router = nn.Parameter(torch.zeros(inputs, 2 * self.n))  # W_g and W_n
        self.imbalance: Tensor | None = None  # of the last training pass

    def forward(self, h: Tensor, a: Sparse) -> Tensor:
        return self.mixed(h @ self.router, self.experts(h, a))

    def mixed(self, routed: Tensor, outputs: Tensor) -> Tensor:
        """From (m, 2 n) h [W_g, W_n], and the experts' (m, n x width) outputs."""
        clean, raw = routed.T.contiguous().chunk(2)
        scores, scale = clean, None
        if self.training:
            scale = F.softplus(raw) + 0.01
            scores = clean.addcmul(torch.randn_like(clean), scale)
        picked, top = torch.ones_like(scores, dtype=torch.bool), None
        if self.k < self.n:
            top, places = scores.topk(self.k + 1, 0)
            picked = torch.zeros_like(picked).scatter_(0, places[:-1], True)
        gates = scores.masked_fill(~picked, -torch.inf).softmax(0)

        if scale is not None:
            self.imbalance = variation(gates.sum(1))  # importance
            if top is not None:  # load: the chance of being picked, were this expert's noise drawn again
                to_beat = torch.where(picked, top[-1], top[-2])  # the k-th highest of the other experts
                load = torch.special.ndtr((clean - to_beat) / scale).sum(1)
                self.imbalance = self.imbalance + variation(load)
        outputs = outputs.unflatten(1, (self.n, -1))  # (m, n, width)
        if outputs.shape[2] <= 8:  # a narrow output is summed twice as fast with the nodes last
            return (outputs.flatten(1).T.contiguous().unflatten(0, (self.n, -1)) * gates[:, None]).sum(0).T
        return (outputs * gates.T[:, :, None]).sum(1)


@lean.form("48fcaee17eae5f9d")
def mixture_on_hop(layer: Mixture, h: Matrix, hop: Hop, g: Inputs | None) -> Tensor:
    return layer.mixed(hop.own(h @ layer.router), lean.on_hop(layer.experts, h, hop, g))


def variation(totals: Tensor) -> Tensor:
    """CV², the sample variance over the squared mean."""
    return totals.var() / (totals.mean() ** 2 + 1e-10)


class GraphMoE(MessagePassing):
    """Every layer between the first and the last is a mixture. If there is none, the last layer is."""

    s: BaselineSettings

    def __init__(self, g: Inputs, s: BaselineSettings, layer: Layer, operator: str):
        super().__init__(g, s, layer, operator)
        widths = [g.features, *[s.hidden] * (s.layers - 1), g.classes]
        for index in range(1, s.layers - 1) or [s.layers - 1]:
            self.stack.layers[index] = Mixture(layer, widths[index], widths[index + 1], s)

    def loss(self, g: Inputs) -> Tensor:
        """CE + c (CV²(importance) + CV²(load)) for each mixture, over the nodes that it computes."""
        total = super().loss(g)
        for layer in self.stack.layers:
            if isinstance(layer, Mixture) and layer.imbalance is not None:
                total, layer.imbalance = total + self.s.moe_balance * layer.imbalance, None
        return total


class MoEGCN(GraphMoE):
    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__(g, s, GCNLayer, "gcn")


class MoESAGE(GraphMoE):
    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__(g, s, SAGELayer, "mean")


lean.serve_unedited(__name__)
