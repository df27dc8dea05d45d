"""Two experts for what the adjacency matrix leaves out of a user's edges: their weights and their direction.

Each splits the edges in two, heavy and light or incoming and outgoing, and adds each half's columns to the
table of `Trees`. It grows trees only if those columns clearly help on the validation nodes.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from data.graph import Graph
from extensions.auto.reader import ExpertInputs
from extensions.auto.trees import Trees, TreeSettings, from_neighbours

CLEAR = 3.0  # standard errors, by which the new columns must lower the validation error
MOST_NODES = 5000  # that the trial is fitted on


class NoGain(Exception):
    """An expert's reason for not training."""


class DirectionTrees(Trees):
    reads = "direction"

    def halves(self, graph: Graph) -> list[sp.csr_array]:
        arcs = graph.adj if graph.arcs is None else graph.arcs
        return [arcs, arcs.T.tocsr()]

    def table(self, g: ExpertInputs) -> np.ndarray:
        def wider(plain: np.ndarray) -> np.ndarray:
            columns = [plain]
            for half in self.halves(g.graph):
                counts, totals = np.diff(half.indptr), half.astype(np.float64).sum(1)
                columns.append(np.arcsinh(np.column_stack([counts, totals, totals / counts.clip(min=1)])))
                columns += from_neighbours(g, (half != 0).astype(np.float32))
            return np.hstack(columns, dtype=np.float32)

        return g.cached("wider table", lambda: wider(Trees.table(self, g)))

    def own_schedule(self, g: ExpertInputs, s: TreeSettings) -> dict[str, Any]:
        if len(g.val) and not helps(self.table(g), super().table(g), g.graph):  # a refit has no such nodes
            raise NoGain(f"no gain from the edges' {self.reads}")
        return super().own_schedule(g, s)


class WeightTrees(DirectionTrees):
    reads = "weights"

    def __init__(self, g: ExpertInputs, s: TreeSettings):
        super().__init__(g, s)
        weights = g.graph.weighted_adj.data
        # Of the mean and the median, the lower bounds the light edges, and the higher the heavy ones.
        cuts = sorted([weights.mean(dtype=np.float64), np.median(weights)]) if len(weights) else [1, 1]
        self.cuts: Tensor = nn.Buffer(torch.tensor(cuts, dtype=torch.float32))

    def halves(self, graph: Graph) -> list[sp.csr_array]:
        adj, (light, heavy) = graph.weighted_adj, self.cuts.tolist()
        halves = [adj.copy(), adj.copy()]
        for half, kept in zip(halves, (adj.data >= heavy, adj.data <= light), strict=True):
            half.data *= kept
            half.eliminate_zeros()
        return halves


def helps(wider: np.ndarray, plain: np.ndarray, graph: Graph) -> bool:
    """Is a ridge regression of the labels clearly better with the wider table, paired by validation node?"""
    from sklearn.linear_model import RidgeCV  # slow to import
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    train, y = graph.train[:: 1 + len(graph.train) // MOST_NODES], np.eye(graph.classes)[graph.y]

    def errors(x: np.ndarray) -> np.ndarray:
        ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(0, 4, 9)))
        ridge.fit(x[train].astype(np.float64), y[train])
        return ((ridge.predict(x[graph.val]).clip(0, 1) - y[graph.val]) ** 2).sum(1)

    gains = errors(plain) - errors(wider)
    return bool(gains.mean() > CLEAR * gains.std() / np.sqrt(len(gains)))
