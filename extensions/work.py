"""How much of the graph a network reads: the work that routing saves."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor

from engine import lean
from engine.inputs import Hop, Inputs, T
from engine.network import Network
from engine.ops import Matrix, Sparse
from models import GAT, MessagePassing


@dataclass(frozen=True)
class Read:
    """One request for the graph: `receptive_field`'s arguments and its hops. A whole operator has `cut` 0."""

    kind: str
    cut: int | None
    hops: list[Hop]


class Counting(Inputs):
    """Stands for `g`, and lists what a network asks of it."""

    def __init__(self, g: Inputs):
        self.g = g
        self.reads: list[Read] = []
        self.hidden = False  # the network took the bare edges, and may do anything with them

    def __getattr__(self, name: str) -> object:
        return getattr(self.g, name)

    @property
    def x(self) -> Matrix:  # type: ignore[override]
        return self.g.x

    @property
    def dense_x(self) -> Tensor:  # type: ignore[override]
        return self.g.dense_x

    def cached(self, key: Hashable, make: Callable[[], T], rows: Tensor | None = None) -> T:
        return self.g.cached(key, make, rows)

    @property
    def edge_index(self) -> Tensor:  # type: ignore[override]
        self.hidden = True
        return self.g.edge_index

    def operator(self, kind: str = "gcn") -> Sparse:
        self.reads.append(Read(kind, 0, [Hop(self.g.operator(kind))]))
        return self.g.operator(kind)

    def receptive_field(
        self, kind: str, rows: Tensor | None, depth: int, cut: int | None = None
    ) -> tuple[Matrix, list[Hop]]:
        x, hops = self.g.receptive_field(kind, rows, depth, cut)
        self.reads.append(Read(kind, cut, hops))
        return x, hops

    def saw_all_of(self, network: Network) -> bool:
        """Was all of its work counted? A GNN that asked for nothing must have edges of its own."""
        if isinstance(network, MessagePassing | GAT) and not lean.is_served(network):
            return False  # once edited, it asks for the operator once, and multiplies by it in every layer
        return not self.hidden and (bool(self.reads) or not network.reads_edges)


def work_of(reads: list[Read]) -> tuple[int, int]:
    """Nodes computed and edges read, each summed over the hops. Self-loops count as edges."""
    matrices = [hop.matrix for read in reads for hop in read.hops]
    return sum(matrix.shape[0] for matrix in matrices), sum(len(matrix.values) for matrix in matrices)
