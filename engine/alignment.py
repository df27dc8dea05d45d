"""DaGCN's label-feature smoothing alignment: which nodes are under GCN's control (UC), and which out (OOC).

A node is UC if smoothing an MLP's predictions and smoothing the training labels point to the same class.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from common import fingerprint
from engine import ops, tensor_files, training
from engine.inputs import Inputs
from engine.network import Linear, Network, Stack, StackSettings
from engine.ops import Sparse

RULES = ("strict", "released")
MLP_SHAPE = StackSettings(hidden=256, dropout=0.6)
MLP_SCHEDULE = training.TrainSettings(lr=0.005, weight_decay=5e-4, epochs=300, patience=50)


@dataclass(frozen=True)
class Alignment:
    by_features: np.ndarray  # (N,) argmax of Â² softmax(MLP(X))
    by_labels: np.ndarray  # (N,) argmax of the propagated labels; -1 where none arrives

    def uc(self, rule: str = "strict") -> np.ndarray:
        """(N,) bool. The authors' rule gives class 0 to a node that no label reaches; ours calls it OOC."""
        return self.by_features == (self.by_labels.clip(min=0) if rule == "released" else self.by_labels)


class FeatureMLP(Network):
    """Not the MLP of models.py, so that an edit there leaves the groups alone."""

    def __init__(self, g: Inputs):
        super().__init__()
        self.stack = Stack(Linear, g.features, g.classes, MLP_SHAPE)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return self.stack(ops.dropout(g.x_of(rows), MLP_SHAPE.dropout, self.training), g.low_memory)


def mlp_probabilities(g: Inputs, seed: int) -> Tensor:
    """(N, C) from an MLP on the raw features. Cached, so that all methods are scored on the same groups."""

    def make() -> dict[str, Tensor]:
        raw = Inputs(g.graph, g.device) if g.normalise or g.oversample else g
        mlp = FeatureMLP(raw).to(g.device)
        with training.tracking(training.RunState()):
            training.fit_network(mlp, raw, MLP_SCHEDULE)
        return {"p": ops.softmax(mlp(raw).detach())}

    key = [g.graph.task_hash, fingerprint.of(mlp_probabilities)]
    return tensor_files.cached("alignment", key, g.device, seed, make)["p"]


def label_steps(g: Inputs) -> int:
    """The authors propagate further on their two sparsest-labelled graphs."""
    return 5 if g.graph.name in ("citeseer", "pubmed") else 3


def propagate_labels(g: Inputs, operator: Sparse, steps: int) -> Tensor:
    """(N, C) steps of Y <- 0.9 P Y + 0.1 Y, with training rows reset and entries clipped to 1."""
    known = torch.eye(g.classes, device=g.device)[g.y_train]
    spread = torch.zeros(g.nodes, g.classes, device=g.device).index_copy_(0, g.train, known)
    for _ in range(steps):
        spread = spread.lerp(operator @ spread, 0.9).index_copy_(0, g.train, known).clamp_(max=1)
    return spread


def align(g: Inputs, seed: int, operator: Sparse | None = None, steps: int | None = None) -> Alignment:
    """On the original graph, or on another operator such as DSKNN's."""
    operator = operator or g.operator()
    by_features = (operator @ (operator @ mlp_probabilities(g, seed))).argmax(1)
    mass, by_labels = propagate_labels(g, operator, steps or label_steps(g)).max(1)
    return Alignment(by_features.cpu().numpy(), by_labels.where(mass > 0, -1).cpu().numpy())


def label_distance(g: Inputs) -> np.ndarray:
    """(N,) hops from the nearest training node; inf if there is no path."""
    return dijkstra(g.graph.adj.T, indices=g.graph.train, unweighted=True, min_only=True)


def groups(g: Inputs, labels: np.ndarray, nodes: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Masks over `nodes`, for scoring a finished model. The last two, for Theorem 1, read the true labels."""
    alignment = g.cached(("alignment", seed), lambda: align(g, seed))
    uc = alignment.uc()[nodes]
    released = alignment.uc("released")[nodes]
    agrees = alignment.by_labels[nodes] == labels[nodes]
    return {"uc": uc, "ooc": ~uc, "uc_released": released, "ooc_released": ~released,
            "lpa_right": agrees, "lpa_wrong": ~agrees}  # fmt: skip
