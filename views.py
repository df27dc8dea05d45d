"""What DaGCN derives from a graph before it trains: virtual neighbours X̄ and the DSKNN operator Ŝ."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import cvae
import dsknn
import ops
import runs
import stash
from data.graph import hash_arrays
from inputs import Inputs
from ops import Matrix, Sparse
from settings import setting


@dataclass(frozen=True)
class Viewing(cvae.Generating):
    vng: bool = setting(True, "virtual neighbour generation; --no-vng puts X in place of X̄")
    rng: bool = setting(True, "the DSKNN graph of potential real neighbours; --no-rng puts Â in place of Ŝ")
    virtual: str = setting(
        "low-rank", "X̄ as a low-rank mean of draws, or dense as the authors have it", ("low-rank", "dense")
    )
    rank: int = setting(64, "rank of the low-rank X̄", least=1)
    draws: int = setting(
        4, "draws to average (low-rank) or to choose from (dense); 0 draws afresh at each use"
    )
    neighbours: int = setting(20, "k of the DSKNN graph", least=1)
    similarity: str = setting(
        "both", "what DSKNN compares: [X, X̄], or the features alone", ("both", "features")
    )


@dataclass(frozen=True)
class Views:
    operators: tuple[Sparse, Sparse]  # Â, Ŝ
    # X̄ W is computed as left (right W). Given a view, and whether it is for training, this returns left.
    left: Callable[[int, bool], Matrix]
    right: Tensor | None = None

    def virtual(self, view: int, weight: Tensor, p: float, training: bool) -> Tensor:
        """(N, h) drop(X̄) W.

        A departure: the low-rank form drops entries of U, and never redraws. It needs that noise: without it
        the network leans on X̄, and does worse on validation than with no virtual neighbours at all.
        """
        weight = weight if self.right is None else (weight.T @ self.right.T).T
        return ops.times(ops.dropout(self.left(view, training), p, training), weight)


def build(g: Inputs, generator: cvae.CVAE | None, s: Viewing) -> Views:
    """Depends on the graph, the CVAE and the settings alone, so a checkpoint can rebuild it for new nodes."""

    def operators(raw: Tensor | None) -> tuple[Sparse, Sparse]:
        """`raw` has the dot products of the unscaled X̄."""
        compared = raw if s.similarity == "both" else None
        return g.operator(), dsknn.operator(g, compared, s.neighbours) if s.rng else g.operator()

    if generator is None:
        return Views(operators(None), lambda view, training: g.x)

    if s.virtual == "low-rank":  # X̄ ≈ U Vᵀ
        found = derive(g, generator, s, lambda: cvae.low_rank(generator, g, s.rank, max(1, s.draws)))
        return Views(operators(found["u"] * found["scale"]), lambda view, training: found["u"], found["v"].T)

    x, bernoulli = g.put(g.graph.x), bool(generator.bernoulli)
    kept = derive(
        g, generator, s, lambda: {str(n): generator.draw(x, bernoulli) for n in range(s.draws or 1)}
    )
    pool = [drawn / cvae.row_scale(drawn, g, bernoulli) for drawn in kept.values()]

    def dense(view: int, training: bool) -> Tensor:
        """Validation and prediction use fixed draws, so that a saved model gives the same answers."""
        if training and s.draws == 0:
            drawn = generator.draw(x, bernoulli)
            return drawn.div_(cvae.row_scale(drawn, g, bernoulli))
        return pool[int(torch.randint(len(pool), ())) if training else view % len(pool)]

    return Views(operators(kept["0"]), dense)


def derive(
    g: Inputs, generator: cvae.CVAE, s: Viewing, make: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    weights = hash_arrays(*(value.cpu().numpy() for value in generator.state_dict().values()))
    key = [g.graph.content_hash, g.normalise, weights, runs.fingerprint(__file__), s.virtual, s.rank, s.draws]
    return stash.cached("virtual", key, g.device, s.cvae_seed, make)
