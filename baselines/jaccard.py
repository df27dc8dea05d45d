"""GCN-Jaccard: a GCN on the graph without its edges between unlike nodes (Wu et al. 2019).

python train_baseline.py --dataset cora-lcc --model jaccard --min-similarity 0.01
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from baselines.settings import BaselineSettings
from engine.inputs import Inputs
from models import GCN

BLOCK = 1 << 22  # feature entries that are compared at a time


def similarities(x: Any, adj: sp.csr_array) -> np.ndarray:
    """(entries,) for the ends of each edge: Jaccard's index if all features are 0 or 1, else the cosine."""
    values = x.data if sp.issparse(x) else x
    sources, targets = np.arange(adj.shape[0]).repeat(np.diff(adj.indptr)), adj.indices
    step = max(1, BLOCK * x.shape[0] // max(values.size, 1))
    shared, squares = np.zeros(adj.nnz), (x * x).sum(1).astype(np.float64)
    for start in range(0, adj.nnz, step):
        part = slice(start, start + step)
        shared[part] = (x[sources[part]] * x[targets[part]]).sum(1)
    if ((values == 0) | (values == 1)).all():
        return shared / (squares[sources] + squares[targets] - shared).clip(min=1)
    return shared / np.sqrt(squares[sources] * squares[targets]).clip(min=1e-30)


def pruned(x: Any, adj: sp.csr_array, threshold: float) -> sp.csr_array:
    kept = adj.copy()
    kept.data[similarities(x, adj) < threshold] = 0
    kept.eliminate_zeros()
    return kept


class JaccardGCN(GCN):
    """Prunes whichever graph it is given, once."""

    s: BaselineSettings

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        least = self.s.min_similarity
        return super().forward(g.pruned(("jaccard", least), lambda adj: pruned(g.graph.x, adj, least)), rows)
