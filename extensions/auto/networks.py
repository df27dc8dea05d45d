"""Two experts that read more than features: the adjacency itself, and the training labels."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from baselines.deep import DeepGNN
from engine import ops
from engine.inputs import pick, scaled, unit_rows
from engine.network import Linear, Network, cross_entropy
from extensions.auto import signals
from extensions.auto.reader import ABSENT, ExpertInputs
from models import Architecture

SHOWN = 0.75  # the share of the training labels that a step of LabelledGNN reads; it predicts the rest


class Link(Network):
    """An MLP of a node's row of the adjacency matrix, beside its features, after LINKX (Lim et al. 2021).

    Its columns are the nodes of training. So a new node is known by its old neighbours.
    """

    def __init__(self, g: ExpertInputs, s: Architecture):
        super().__init__()
        self.of_row = Linear(len(g.signals.places), s.hidden)
        self.of_features = Linear(g.features, s.hidden, bias=False)
        self.closing = Linear(s.hidden, g.classes)
        self.s = s

    def adjacency_rows(self, g: ExpertInputs, rows: Tensor | None) -> ops.Matrix:
        adj, places = g.graph.adj if rows is None else g.graph.adj[rows.cpu().numpy()], g.signals.places
        old = scaled(sp.csr_array(adj[:, places]), np.ones(adj.shape[0]), places != ABSENT)
        return g.to_device(unit_rows(old))

    def forward(self, g: ExpertInputs, rows: Tensor | None = None) -> Tensor:
        links = g.cached("adjacency rows", lambda: self.adjacency_rows(g, rows), rows)
        h = self.of_row(ops.dropout(links, self.s.input_dropout, self.training))
        h = h + self.of_features(ops.dropout(g.x_of(rows), self.s.input_dropout, self.training))
        return self.closing(ops.relu_dropout(h, self.s.dropout, self.training))


class LabelledGNN(DeepGNN):
    """The deep GNN on the features' components, the structure, and the training labels.

    Each step hides some labels and predicts those, as UniMP does (Shi et al. 2021).
    """

    def __init__(self, g: ExpertInputs, s: Architecture):
        super().__init__(g, s, inputs=g.signals.reader.moments.shape[1] - signals.STRUCTURE)
        self.of_structure = Linear(signals.STRUCTURE, s.hidden, bias=False)
        self.of_labels = Linear(g.classes, s.hidden, bias=False)

    def opened(self, g: ExpertInputs, hidden: Tensor | None = None) -> Tensor:  # type: ignore[override]
        labels: Any = g.cached("labels", lambda: g.to_device(signals.one_hot_labels(g.graph, g.graph.train)))
        if hidden is not None:
            labels = labels.index_fill(0, hidden, 0)
        x = g.signal("components")
        x = ops.dropout(x * (2 / x.shape[1] ** 0.5), self.s.input_dropout, self.training)
        return self.opening(x) + self.of_structure(0.1 * g.signal("structure")) + self.of_labels(labels)

    def loss(self, g: ExpertInputs) -> Tensor:  # type: ignore[override]
        hidden = g.train[torch.randperm(len(g.train), device=g.device)[int(SHOWN * len(g.train)) :]]
        h = self.through_blocks(self.opened(g, hidden), g)
        return cross_entropy(self.closing(pick(h, hidden)), g.y[hidden])
