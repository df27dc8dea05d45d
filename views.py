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
from ops import Sparse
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
    # (view, W, dropout rate, training) -> P drop(X̄) W, (N, hidden)
    virtual: Callable[[int, Tensor, float, bool], Tensor]


def build(g: Inputs, generator: cvae.CVAE | None, s: Viewing) -> Views:
    """Depends on the graph, the CVAE and the settings alone, so a checkpoint can rebuild it for new nodes."""
    raw: Tensor | None = None  # a matrix with the dot products of the unscaled X̄, for DSKNN

    if generator is None:

        def virtual(view: int, weight: Tensor, p: float, training: bool) -> Tensor:
            return operators[view] @ (ops.dropout(g.x, p, training) @ weight)

    elif s.virtual == "low-rank":
        found = derive(g, generator, s, lambda: cvae.low_rank(generator, g, s.rank, max(1, s.draws)))
        raw = found["u"] * found["scale"]
        propagated: dict[int, Tensor] = {}

        def virtual(view: int, weight: Tensor, p: float, training: bool) -> Tensor:
            """(P U)(Vᵀ W). A departure: X̄ is neither redrawn nor dropped out, and P U is computed once."""
            if view not in propagated:
                propagated[view] = operators[view] @ found["u"]
            return ops.times(propagated[view], (weight.T @ found["v"]).T)

    else:
        x, bernoulli = g.put(g.graph.x), bool(generator.bernoulli)
        first = derive(
            g, generator, s, lambda: {str(n): generator.draw(x, bernoulli) for n in range(max(1, s.draws))}
        )
        raw, pool = first["0"], [drawn / cvae.row_scale(drawn, g, bernoulli) for drawn in first.values()]

        def virtual(view: int, weight: Tensor, p: float, training: bool) -> Tensor:
            """Validation and prediction use fixed draws, so that a saved model gives the same answers."""
            if training and s.draws == 0:
                drawn = generator.draw(x, bernoulli)
                drawn /= cvae.row_scale(drawn, g, bernoulli)
            else:
                drawn = pool[int(torch.randint(len(pool), ())) if training else view % len(pool)]
            return operators[view] @ ops.times(ops.dropout(drawn, p, training), weight)

    second = (
        dsknn.operator(g, raw if s.similarity == "both" else None, s.neighbours) if s.rng else g.operator()
    )
    operators = g.operator(), second
    return Views(operators, virtual)


def derive(
    g: Inputs, generator: cvae.CVAE, s: Viewing, make: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    weights = hash_arrays(*(value.cpu().numpy() for value in generator.state_dict().values()))
    key = [g.graph.content_hash, g.normalise, weights, runs.fingerprint(__file__), s.virtual, s.rank, s.draws]
    return stash.cached("virtual", key, g.device, s.cvae_seed, make)
