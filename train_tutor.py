"""Tutor, our combined model: an MLP that is taught by its own answers, once two graphs have smoothed them.

    python train_tutor.py --dataset cora

It keeps the parts of both papers that gained on validation (docs/extensions.md). From Mowst: a weak MLP
that can answer alone. From DaGCN: the DSKNN graph and the sharpened target. From GRAND: the mean of an
operator's powers, and a target that is steadier than the noisy pass which it teaches.

Shapes: N nodes, f features, h = --hidden, C classes.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from baselines import jaccard
from common.errors import run_script
from common.settings import setting
from engine import cli, ops
from engine.inputs import Inputs, normalised, pick, scaled, smoothed, unit_rows
from engine.network import Network, cross_entropy, glorot
from engine.ops import Matrix, Sparse
from engine.trainer import Trainer
from engine.training import Details, TrainSettings, fit_network
from extensions.neighbours import approximate_neighbours
from train_dagcn import Features, binarised, dsknn_graph, nearest_neighbours


# These defaults are the preset `general`. A run names any that its graph's preset replaced.
@dataclass(frozen=True)
class Settings(TrainSettings):
    lr: float = 0.03
    weight_decay: float = 2e-4
    epochs: int = 300
    validate_every: int = 5
    select: str = "loss"

    unit_rows: bool = setting(False, "give each node's features length 1, as suits counts of words")
    hidden: int = setting(32, "width of the hidden layer", least=1)
    dropout: float = setting(0.5, "dropout rate on the hidden layer", most=0.99)
    input_dropout: float = setting(0.5, "dropout rate on the features", most=0.99)
    hops: int = setting(4, "the answer is the mean of P^0 to P^hops, applied to the MLP's logits")
    hidden_hops: int = setting(0, "the same for the hidden layer; with 0 the MLP reads no edge")
    dsknn_share: float = setting(0.15, "share ρ of the DSKNN graph in P", most=1)
    neighbours: int = setting(10, "k of the DSKNN graph", least=1)
    binarise: bool = setting(False, "similarity compares which features are present; for bags of words")
    approximate: bool = setting(False, "search for DSKNN's neighbours with an index; for large graphs")
    min_similarity: float = setting(0.0, "delete edges whose ends have a lower cosine; 0 keeps all", most=1)
    beta: float = setting(0.5, "weight β of the answer's distance to the target")
    tutoring: float = setting(0.5, "weight γ of the MLP's own distance to the target")
    tau: float = setting(0.5, "temperature τ of the sharpened target", least=0.01)
    balance: float = setting(
        0.0, "pull the target's class shares to the training nodes'; 0 not, 1 fully", most=4
    )
    momentum: float = setting(0.9, "share of its weights that the teacher keeps at each epoch", most=0.999)
    warm_up: int = setting(50, "epochs over which β and γ rise from 0", least=1)


def features(g: Inputs, s: Settings) -> Features:
    return unit_rows(g.host_x) if s.unit_rows else g.host_x


def operator(g: Inputs, s: Settings) -> Sparse:
    """(N, N) P = (1 - ρ) Â + ρ Ŝ. DaGCN learns a ρ for each node, from labels that it has memorised."""
    x: Any = binarised(g.graph.x) if s.binarise else g.graph.x
    if sp.issparse(x):  # a rare word says more about likeness than a common one
        counts = np.bincount(x.indices, minlength=g.features).clip(min=1)
        x = scaled(x, np.ones(g.nodes), np.log((g.nodes + 1) / counts))
    edges, least = g, s.min_similarity
    if least:
        edges = g.pruned(("cosine", s.binarise, least), lambda adj: jaccard.pruned(unit_rows(x), adj, least))
    if not s.dsknn_share:
        return edges.operator()
    search = approximate_neighbours if s.approximate else nearest_neighbours
    similar = dsknn_graph(x, None, s.neighbours, g, search)
    return edges.blended_operator(normalised((similar + similar.T) / 2), s.dsknn_share)


class Pupil(nn.Module):
    """A two-layer MLP, whose logits are then smoothed."""

    def __init__(self, g: Inputs, s: Settings):
        super().__init__()
        self.w_in, self.b_in = glorot(g.features, s.hidden), nn.Parameter(torch.zeros(s.hidden))
        self.w_out, self.b_out = glorot(s.hidden, g.classes), nn.Parameter(torch.zeros(g.classes))
        self.s = s

        # What all nodes share tells no class. Both are stored, so that a subgraph is scaled as the whole was.
        x = features(g, s)
        centre = np.asarray(x.mean(0, dtype=np.float64))
        variance = (x * x).sum(dtype=np.float64) / g.nodes - centre @ centre
        scale = 1.0 if s.normalise or s.unit_rows or variance < 1e-12 else variance**-0.5
        self.centre: Tensor
        self.scale: Tensor
        self.register_buffer("centre", torch.from_numpy(centre).to(self.w_in))
        self.register_buffer("scale", torch.tensor(scale).to(self.w_in))

    def hidden_layer(self, x: Matrix, p: Sparse, noisy: bool) -> Tensor:
        """(N, h) before its ReLU."""
        w = self.scale * self.w_in
        h = ops.dropout(x, self.s.input_dropout, noisy) @ w - self.centre @ w
        return smoothed(p, h, self.s.hidden_hops) + self.b_in

    def forward(self, x: Matrix, p: Sparse, noisy: bool) -> tuple[Tensor, Tensor]:
        """(N, C) twice: the logits after smoothing, and before it."""
        s, h = self.s, self.hidden_layer(x, p, noisy)
        own = ops.times(ops.relu_dropout(h, s.dropout, noisy), self.w_out).contiguous()
        return smoothed(p, own, s.hops) + self.b_out, own + self.b_out


class Tutor(Network):
    """The pupil learns by gradient. The teacher, a running mean of its weights, sets targets and answers."""

    def __init__(self, g: Inputs, s: Settings):
        super().__init__()
        self.pupil, self.s = Pupil(g, s), s
        self.teacher = deepcopy(self.pupil)
        self.steps: Tensor
        self.register_buffer("steps", torch.zeros(()))

    def inputs(self, g: Inputs) -> tuple[Matrix, Sparse]:
        return g.cached(self, lambda: (g.unit_x if self.s.unit_rows else g.x, operator(g, self.s)))

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return pick(self.teacher(*self.inputs(g), False)[0], rows)

    def pupil_logits(self, g: Inputs) -> Tensor:
        """For an attack on training: the teacher's weights have no gradient to follow."""
        return self.pupil(*self.inputs(g), self.training)[0]

    def embeddings(self, g: Inputs) -> Tensor:
        return self.teacher.hidden_layer(*self.inputs(g), False).relu()

    @torch.no_grad()
    def target(self, g: Inputs) -> Tensor:
        """(N, C) t: the teacher's answer, sharpened as DaGCN sharpens its own."""
        z = self(g)
        if self.s.balance:  # sharpening feeds a class that is already predicted too often
            labelled = torch.eye(g.classes, device=g.device)[g.y_train].mean(0)
            z = z + self.s.balance * (labelled.clamp_min(1e-6) / ops.softmax(z).mean(0).clamp_min(1e-6)).log()
        return ops.softmax(z / self.s.tau)

    def loss(self, g: Inputs) -> Tensor:
        """CE + β mean ‖softmax(z) - t‖² + γ mean ‖softmax(own) - t‖², both means over all nodes.

        The last term is the tutoring: it hands the MLP what the graphs know of every unlabelled node.
        """
        s = self.s
        with torch.no_grad():
            self.steps += 1
            for slow, fast in zip(self.teacher.parameters(), self.pupil.parameters(), strict=True):
                slow.lerp_(fast, 1 - s.momentum)
        z, own = self.pupil(*self.inputs(g), True)
        loss = cross_entropy(z[g.train], g.y_train)
        if s.beta or s.tutoring:
            t = self.target(g)
            ramp = (self.steps / s.warm_up).clamp(max=1)  # an untrained teacher can talk all into one class
            for weight, logits in ((s.beta, z), (s.tutoring, own)):
                loss = loss + ramp * weight * (ops.softmax(logits) - t).square().sum() / g.nodes
        return loss

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.pupil.parameters())}]

    @staticmethod
    def floats_needed(g: Inputs, s: Settings) -> float:
        """How many numbers training holds: for the estimate of memory."""
        prepared = 4 * (g.graph.adj.nnz + g.nodes) + 2 * g.graph.x.size  # P, and the features scaled twice
        weights = s.hidden * (9 * g.features + 14 * s.hidden)
        return prepared + weights + g.nodes * (16 * s.neighbours + 8 * s.hidden + 12 * g.classes)


def build(g: Inputs, s: Settings) -> Tutor:
    return Tutor(g, s).to(g.device)


def train(g: Inputs, s: Settings) -> tuple[Tutor, Details]:
    model = build(g, s)
    return model, fit_network(model, g, s).details()


TRAINER = Trainer(
    script=__file__,
    settings_class=Settings,
    build=build,
    train=train,
    method_name=lambda s: "tutor",
    preset_file="tutor.toml",
    preset_sections=lambda s: ["tutor"],
    networks=lambda s: [Tutor],
)

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
