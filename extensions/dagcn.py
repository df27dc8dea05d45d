"""What we add to DaGCN. docs/dagcn.md gives the evidence for each.

Two departures are on by default: X̄ of low rank, and a weight on the entropy-reduction loss.
A third, --approximate, is on for large graphs only (extensions/neighbours.py).
Three options are off, and a run is named for them: --floor, --hops and --assembling held-out.

`model` is a train_dagcn.DaGCN, and `cvae` its CVAE. Shapes: N nodes, f features, h = --hidden, C classes.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from common import fingerprint
from common.settings import BaseSettings, setting
from data.graph import hash_arrays
from engine import ops, tensor_files
from engine.inputs import Inputs
from engine.ops import Sparse
from engine.training import fit_network
from extensions.folds import folds, minimise

BLOCK = 1 << 22  # entries of X̄ decoded at a time
BASIS_ROWS = 4096  # rows of X̄ that the low-rank basis is fitted to
FOLDS = 3  # --assembling held-out hides one of so many shares of the training labels
CLOSED_BIAS = 10.0  # biases of ±CLOSED_BIAS give Ŝ no weight to speak of


@dataclass(frozen=True)
class OurSettings(BaseSettings):
    virtual: str = setting(
        "low-rank",
        "X̄ as a low-rank mean of draws (ours), or dense as the authors have it",
        ("low-rank", "dense"),
    )
    rank: int = setting(64, "rank of the low-rank X̄", least=1)
    fit_weight: bool = setting(False, "weigh the entropy loss by the fit to the training labels (ours)")
    approximate: bool = setting(False, "search for DSKNN's neighbours with an index; for large graphs (ours)")
    floor: float = setting(0.0, "share of each node kept for the original graph (ours)", most=1)
    hops: int = setting(1, "the last layer reads the mean of Â to Â^hops (ours; 1 in the paper)", least=1)
    assembling: str = setting(
        "joint", "fit λ with the rest, or on hidden training nodes (ours)", ("joint", "held-out")
    )


class LowRankNeighbours:
    """X̄ ≈ U Vᵀ: the mean of a few draws, with U (N, rank) and orthonormal V (f, rank). Nothing is N x f."""

    def __init__(self, g: Inputs, cvae: Any, s: Any):
        weights = hash_arrays(*(value.cpu().numpy() for value in cvae.state_dict().values()))
        code = fingerprint.of(low_rank, type(cvae))
        key = [g.graph.content_hash, g.normalise, weights, code, s.rank, s.draws]
        found = tensor_files.cached(
            "virtual", key, g.device, s.cvae_seed, lambda: low_rank(cvae, g, s.rank, max(1, s.draws))
        )
        self.u, self.v = found["u"], found["v"]
        self.unscaled = self.u * found["scale"]  # has the dot products of the unscaled X̄

    def times(self, weight: Tensor, view: int, p: float, training: bool) -> Tensor:
        """(N, h) dropout(U) (Vᵀ W).

        It needs that noise: without it the network leans on X̄, and does worse on validation than with none.
        """
        return ops.times(ops.dropout(self.u, p, training), (weight.T @ self.v).T)


def low_rank(cvae: Any, g: Inputs, rank: int, draws: int) -> dict[str, Tensor]:
    """U, V, and the (N, 1) `scale` that takes U Vᵀ back to the scale of the raw features."""

    def mean_draw(nodes: Any) -> tuple[Tensor, Tensor]:
        x_v = g.to_device(g.graph.x[nodes])
        drawn = torch.zeros(x_v.shape, device=g.device)
        for _ in range(draws):
            drawn += cvae.draw(x_v)
        scale = cvae.row_scale(drawn.div_(draws), g)
        return drawn.div_(scale), scale

    sample, _ = mean_draw(torch.randperm(g.nodes)[:BASIS_ROWS].numpy())
    basis = torch.svd_lowrank(sample, q=min(rank + 8, *sample.shape), niter=2)[2][:, :rank].contiguous()
    del sample
    step = max(1, BLOCK // g.features)
    blocks = (mean_draw(slice(start, start + step)) for start in range(0, g.nodes, step))
    factors, scales = zip(*((drawn @ basis, scale) for drawn, scale in blocks), strict=True)
    return {"u": torch.cat(factors), "v": basis, "scale": torch.cat(scales)}


@torch.no_grad()
def fit_to_labels(logits: Tensor, y: Tensor) -> Tensor:
    """(C p - 1) / (C - 1), with p the mean probability of the right class: 0 at chance, 1 for a perfect fit.

    Sharpening the answers of a network that has learned nothing yet can put every node in one class.
    """
    classes = logits.shape[1]
    p = ops.softmax(logits).gather(1, y[:, None]).mean()
    return ((classes * p - 1) / max(classes - 1, 1)).clamp(0, 1)


def with_floor(shares: Tensor, floor: float) -> Tensor:
    """(2, N) λ, with at least `floor` for Â. Training nodes favour the view that fits them faster."""
    if not floor:
        return shares
    return torch.stack([floor + (1 - floor) * shares[0], (1 - floor) * shares[1]])


def mean_of_powers(operator: Sparse, z: Tensor, count: int) -> Tensor:
    """The mean of z, P z, ..., P^(count - 1) z."""
    total = z
    for _ in range(count - 1):
        z = operator @ z
        total = total + z
    return total / count


def fit_assembling(model: Any, g: Inputs, s: Any) -> None:
    """With a share of the labels hidden, train once at λ = ½ and once on Â alone. Then λ stays frozen.

    Ŝ stays only if it lowers the loss on the hidden nodes by a standard error, and λ is then fitted to them.
    The trial is needed because a network that has learned to lean on both views resists a change of λ.
    """
    gates: list[Tensor] = [*model.first.parameters(), *model.second.parameters()]
    for one in gates:
        one.requires_grad_(False).zero_()
    if len(g.graph.train) < 2 * FOLDS or not s.rng:
        return
    plain = deepcopy(model)
    for layer in (plain.first, plain.second):
        layer.c[0], layer.c[1] = CLOSED_BIAS, -CLOSED_BIAS
    fewer, rows = next(folds(g, FOLDS))
    shorter = replace(s, epochs=math.ceil(s.epochs / 2))
    fit_network(model, fewer, shorter, name="trial of both views")
    fit_network(plain, fewer, shorter, name="trial of the graph alone")

    y = g.y[rows]
    gain = hidden_losses(plain, fewer, rows, y, free=[]) - hidden_losses(model, fewer, rows, y, free=[])
    if gain.mean() > gain.std() / len(gain) ** 0.5:
        hidden_losses(model, fewer, rows, y, free=gates)
    else:
        model.load_state_dict(plain.state_dict())


def hidden_losses(model: Any, fewer: Inputs, rows: Tensor, y: Tensor, free: list[Tensor]) -> Tensor:
    """(n,) the loss on nodes that the model did not train on, once `free` and a temperature fit them."""
    sharpness = torch.zeros((), device=fewer.device)  # or λ would be spent on undoing overconfidence

    def losses() -> Tensor:
        return -ops.log_softmax(model(fewer, rows) * sharpness.exp()).gather(1, y[:, None])[:, 0]

    fitted = [one.requires_grad_() for one in (*free, sharpness)]
    minimise(lambda: losses().mean(), fitted, len(rows))
    for one in free:
        one.requires_grad_(False)
    return losses().detach()
