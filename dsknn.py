"""DaGCN's DSKNN graph: each node's most similar nodes in two spaces, its own features and its neighbours'.

The talk's s_ij = ½ (X_i ⊕ X̄_i)·(X_j ⊕ X̄_j) is, in the authors' code and here, the cosine of those vectors.
"""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from tqdm import trange

import runs
import stash
from data.graph import hash_arrays
from inputs import Inputs, normalised, scaled
from ops import Sparse

BLOCK = 1 << 23  # similarities held at a time: never N x N


def nearest(g: Inputs, virtual: Tensor | None, k: int) -> dict[str, Tensor]:
    """Each node's k most similar other nodes, and the cosines: (N, k) each.

    `virtual` is X̄, or any (N, r) matrix with the same dot products, or None to compare X alone.
    """
    x, k = g.graph.x, min(k, g.nodes - 1)
    squares = (x * x).sum(1) + (0 if virtual is None else virtual.square().sum(1).cpu().numpy())
    inverse = 1 / np.sqrt(squares).clip(min=1e-12)
    x = scaled(x, inverse) if sp.issparse(x) else x * inverse[:, None]
    unit = g.put(x)
    if virtual is not None:
        virtual = virtual * torch.from_numpy(inverse).to(virtual)[:, None]

    step = max(32, min(512, BLOCK * (1 if g.device.type == "cpu" else 32) // g.nodes))
    cosines = torch.empty(g.nodes, k, device=g.device)
    nodes = torch.empty(g.nodes, k, device=g.device, dtype=torch.int64)
    for start in trange(0, g.nodes, step, desc="DSKNN", unit="block", leave=False, delay=2, disable=None):
        rows = slice(start, start + step)
        if isinstance(unit, Sparse):
            block = (unit @ Sparse.of(x[rows], g.device).dense().T).T.contiguous()  # (step, N)
        else:
            block = unit[rows] @ unit.T
        if virtual is not None:
            block.addmm_(virtual[rows], virtual.T)
        block.diagonal(start).fill_(-torch.inf)
        cosines[rows], nodes[rows] = block.topk(k, sorted=False)
    return {"cosines": cosines, "nodes": nodes}


def similarity_graph(g: Inputs, virtual: Tensor | None, k: int) -> sp.csr_array:
    """S, with the cosines as weights. It is not symmetrised, as in the authors' code. Cached by content."""
    key = [g.graph.content_hash, runs.fingerprint(__file__), k]
    key += [] if virtual is None else [hash_arrays(virtual.cpu().numpy())]
    found = stash.cached("dsknn", key, g.device, 0, lambda: nearest(g, virtual, k))
    cosines, nodes = found["cosines"].clamp_min(0).cpu().numpy(), found["nodes"].cpu().numpy()
    starts = np.arange(g.nodes + 1) * nodes.shape[1]
    graph = sp.csr_array((cosines.ravel(), nodes.ravel(), starts), (g.nodes, g.nodes))
    graph.eliminate_zeros()  # a node that is not similar at all is no neighbour
    graph.sort_indices()
    return graph


def operator(g: Inputs, virtual: Tensor | None, k: int) -> Sparse:
    """Ŝ = D^-1/2 (S + I) D^-1/2, with D the row sums."""
    return Sparse.of(normalised(similarity_graph(g, virtual, k)), g.device)
