"""DSKNN's search for large graphs (--approximate): an index proposes neighbours, and their cosines decide.

The index is USearch's HNSW. It holds a short code of each node, so its size does not grow with the features.
docs/dagcn.md gives the method, and docs/speed.md its time and recall. Shapes: N nodes, n of them in a block.
"""

import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.spatial.distance import cdist
from torch import Tensor
from tqdm import tqdm

from engine import ops
from engine.inputs import Inputs

WIDTH = 1024  # more features than this share the columns of a code
NARROW = 64  # codes up to this width stay float32, and wider ones become bytes unless that blurs them
CANDIDATES = 100  # proposed for each node, or twice its neighbours if that is more
LINKS, BREADTH = 16, 64  # of HNSW: a node's links, and the nodes that they are chosen from
REGIONS = 256  # the searches are made region by region
BLOCK = 1 << 20  # entries of codes, or of candidates' features, made at a time


class Vectors:
    """Each node's X ⊕ X̄, on the host. The parts stay apart, so that a sparse X stays sparse."""

    def __init__(self, x: Any, x_bar: Tensor | None):
        self.parts = [x] if x_bar is None else [x, x_bar.cpu().numpy()]
        self.scale = 1 / np.sqrt(sum((part * part).sum(1) for part in self.parts)).clip(min=1e-12)
        self.sketches = [sketch(part.shape[1]) for part in self.parts]
        self.width = sum(fold.shape[1] for fold in self.sketches)
        self.dtype: Any = np.float32
        sample = np.arange(0, x.shape[0], 1 + x.shape[0] // REGIONS)
        if self.width > NARROW and survive_rounding(self.codes(sample)):
            self.dtype = np.int8

    def codes(self, nodes: np.ndarray) -> np.ndarray:
        """(n, width) rows that have about the cosines of the vectors."""
        pieces = [part[nodes] @ fold for part, fold in zip(self.parts, self.sketches, strict=True)]
        folded = np.hstack([piece.toarray() if sp.issparse(piece) else piece for piece in pieces])
        folded /= np.abs(folded).max(1, keepdims=True).clip(min=1e-30)
        return (np.rint(127 * folded) if self.dtype is np.int8 else folded).astype(self.dtype, order="C")

    def cosines(self, nodes: np.ndarray, others: np.ndarray) -> np.ndarray:
        """(n, c) exactly, of each node with its row of `others`."""
        dots = sum(paired_dots(part, nodes, others) for part in self.parts)
        return dots * self.scale[nodes, None] * self.scale[others]

    def centrality(self) -> np.ndarray:
        """(N,) the sum of each node's cosines with all nodes."""
        return sum(part @ (self.scale @ part) for part in self.parts) * self.scale


def survive_rounding(codes: np.ndarray) -> bool:
    """Can bytes tell close codes apart? Not if one unscaled column is thousands of times the others."""
    rows = np.unique(127.0 * codes, axis=0).astype(np.float64)
    distances = cdist(rows, rows, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    return bool(np.median(((rows - np.rint(rows)) ** 2).sum(1)) < 0.05 * np.median(distances.min(1)))


def sketch(features: int) -> sp.csr_array:
    """(features, at most WIDTH) adds each feature to one column, with a random sign: dot products survive."""
    rng, width = np.random.default_rng(0), min(features, WIDTH)
    signs, columns = rng.choice(np.array([-1, 1], np.float32), features), rng.permutation(features) % width
    return sp.csr_array((signs, columns, np.arange(features + 1)), (features, width))


def paired_dots(part: Any, nodes: np.ndarray, others: np.ndarray) -> np.ndarray:
    if sp.issparse(part):
        return (part[nodes.repeat(others.shape[1])] * part[others.ravel()]).sum(1).reshape(others.shape)
    return np.einsum("nf,ncf->nc", part[nodes], part[others])


def by_region(vectors: Vectors, nodes: np.ndarray) -> np.ndarray:
    """Similar nodes side by side, so that a search finds in the CPU's cache what the last one read."""
    centres = vectors.codes(nodes[:: max(1, len(nodes) // REGIONS)]).astype(np.float32)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(min=1e-30)
    parts = blocks(nodes, vectors.width + REGIONS, "DSKNN order")
    regions = np.concatenate([(vectors.codes(some) @ centres.T).argmax(1) for some in parts])
    return nodes[regions.argsort(kind="stable")]


def among_first(codes: np.ndarray, most: int, copies: Counter[int]) -> np.ndarray:
    """(n,) has each code been seen at most so many times? `copies` keeps count from block to block."""
    kept = []
    for checksum in map(zlib.crc32, codes):
        copies[checksum] += 1
        kept.append(copies[checksum] <= most)
    return np.array(kept)


def blocks(nodes: np.ndarray, entries_each: float, name: str) -> Iterable[np.ndarray]:
    step = max(2, int(BLOCK / entries_each))  # USearch answers a single query in another form
    return tqdm(np.array_split(nodes, max(1, len(nodes) // step)), name, leave=False, delay=2, disable=None)


def approximate_neighbours(x: Any, x_bar: Tensor | None, k: int, g: Inputs) -> dict[str, Tensor]:
    """What `train_dagcn.nearest_neighbours` gives, but for the neighbours that the index misses."""
    from usearch.index import Index  # only a large graph needs it

    vectors, k = Vectors(x, x_bar), min(k, g.nodes - 1)
    width, count = vectors.width, max(CANDIDATES, 2 * k)
    index: Any = Index(
        ndim=width, metric="cos", dtype=vectors.dtype, connectivity=LINKS, expansion_add=BREADTH
    )
    # A node that resembles all others must come last, or all link to it alone and the index falls apart.
    order = vectors.centrality().argsort(kind="stable")
    copies: Counter[int] = Counter()
    for nodes in blocks(order, width, "DSKNN index"):
        codes = vectors.codes(nodes)
        new = among_first(codes, k + 1, copies)  # a crowd of equal codes is a trap for a search
        if new.any():
            index.add(nodes[new], codes[new], threads=1)  # more threads would link differently each time

    index.expansion_search = count
    cosines, nearest = np.empty((g.nodes, k), np.float32), np.empty((g.nodes, k), np.int64)
    entries = width + count * sum(part.size for part in vectors.parts) / g.nodes
    for nodes in blocks(by_region(vectors, order), entries, "DSKNN"):
        matches = index.search(vectors.codes(nodes), count, threads=torch.get_num_threads())
        missing = np.arange(count) >= matches.counts[:, None]
        others = np.where(missing, nodes[:, None], matches.keys.astype(np.int64))
        similarity = np.where(others == nodes[:, None], -np.inf, vectors.cosines(nodes, others))
        best = np.argpartition(-similarity, k)[:, :k]
        cosines[nodes] = np.take_along_axis(similarity, best, 1)
        nearest[nodes] = np.take_along_axis(others, best, 1)
    return {"cosines": ops.tensor(cosines, g.device), "nodes": ops.tensor(nearest, g.device)}
