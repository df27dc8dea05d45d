"""DaGCN's virtual neighbours: a conditional VAE learns what the features of a node's neighbours look like.

For an edge (v, u), the encoder reads [X_u, X_v] and the decoder rebuilds X_u from [z, X_v]. A virtual
neighbour X̄_v is the decoder's output for a fresh z. No label is involved.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import runs
import stash
from errors import UserError
from inputs import Inputs
from layers import Linear, uniform
from ops import Matrix, Sparse
from settings import Checked, setting

BLOCK = 1 << 22  # entries of X̄ decoded at a time
BASIS_ROWS = 4096  # rows of X̄ that the low-rank basis is fitted to


@dataclass(frozen=True)
class Generating(Checked):
    latent: int = setting(10, "size of the CVAE's z", least=1)
    cvae_hidden: int = setting(256, "width of its encoder and decoder", least=1)
    cvae_steps: int = setting(500, "its training steps", least=1)
    cvae_batch: int = setting(128, "edges sampled for each step", least=1)
    cvae_lr: float = setting(0.01, "its learning rate", most=1e6)
    cvae_seed: int = setting(0, "its seed: like the authors, all runs on a graph share one CVAE")
    likelihood: str = setting("auto", "of the features; auto: bernoulli for binary or sparse, positive ones",
                              ("auto", "bernoulli", "gaussian"))  # fmt: skip


def is_bernoulli(g: Inputs, s: Generating) -> bool:
    if s.likelihood != "auto":
        return s.likelihood == "bernoulli"
    x = g.graph.x
    return bool(np.isin(x, (0, 1)).all() if isinstance(x, np.ndarray) else (x.data >= 0).all())


class CVAE(nn.Module):
    """Each first layer is kept as one weight for each of its inputs, so that features can stay sparse."""

    def __init__(self, g: Inputs, s: Generating):
        super().__init__()
        f, width, self.latent = g.features, s.cvae_hidden, s.latent
        self.encode_u, self.encode_v = uniform(2 * f, f, width), uniform(2 * f, f, width)
        self.encode_bias, self.posterior = uniform(2 * f, width), Linear(width, 2 * s.latent)
        self.decode_z, self.decode_v = uniform(f + s.latent, s.latent, width), uniform(f + s.latent, f, width)
        self.decode_bias, self.output = uniform(f + s.latent, width), Linear(width, f)
        self.bernoulli: Tensor
        self.register_buffer("bernoulli", torch.tensor(is_bernoulli(g, s)))  # so that a checkpoint holds it

    def encode(self, x_u: Matrix, x_v: Matrix) -> tuple[Tensor, ...]:
        """The mean and log-variance of q(z | X_u, X_v), (n, latent) each."""
        return self.posterior((x_u @ self.encode_u + x_v @ self.encode_v + self.encode_bias).relu()).chunk(
            2, 1
        )

    def decode(self, z: Tensor, x_v: Matrix) -> Tensor:
        """(n, f) the logits or the mean of p(X_u | z, X_v)."""
        return self.output((z @ self.decode_z + x_v @ self.decode_v + self.decode_bias).relu())

    def negative_elbo(self, x_u: Matrix, x_v: Matrix, noise: Tensor, bernoulli: bool) -> Tensor:
        """A batch's mean. The prior is N(0, I) as in the authors' code; their talk writes p(z | X_v)."""
        mean, log_variance = self.encode(x_u, x_v)
        log_variance = log_variance.clamp(-20, 20)
        rebuilt = self.decode(mean + noise * (log_variance / 2).exp(), x_v)
        target = x_u.dense() if isinstance(x_u, Sparse) else x_u
        if bernoulli:  # above 1, as Pubmed's TF-IDF and word counts can be, cross-entropy has no minimum
            error = F.binary_cross_entropy_with_logits(rebuilt, target.clamp(0, 1), reduction="sum")
        else:  # unit variance, without the constant
            error = (rebuilt - target).square().sum() / 2
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error + divergence) / len(target)

    @torch.no_grad()
    def draw(self, x_v: Matrix, bernoulli: bool) -> Tensor:
        """(n, f) one virtual neighbour for each node, on the scale of the raw features."""
        out = self.decode(torch.randn(x_v.shape[0], self.latent, device=self.decode_z.device), x_v)
        return out.sigmoid_() if bernoulli else out


def train(g: Inputs, s: Generating) -> CVAE:
    """Adam on sampled edges, whatever the graph's size. The last weights are kept.

    The authors pick weights by a helper GCN's score, which costs far more than the training and reads labels.
    """
    adj, x, bernoulli = g.graph.adj, g.graph.x, is_bernoulli(g, s)
    if adj.nnz == 0:
        raise UserError(
            f"{g.graph.name} has no edges for the CVAE. Add some, or run train_dagcn.py --no-vng."
        )
    model, sampler = CVAE(g, s).to(g.device), np.random.default_rng(s.cvae_seed)
    optimiser = torch.optim.Adam(model.parameters(), lr=s.cvae_lr, fused=True)
    for _ in trange(s.cvae_steps, desc="CVAE", unit="step", leave=False, delay=2, disable=None):
        edges = sampler.integers(adj.nnz, size=s.cvae_batch, dtype=adj.indptr.dtype)
        u, v = adj.indices[edges], np.searchsorted(adj.indptr, edges, side="right") - 1
        noise = torch.randn(s.cvae_batch, s.latent, device=g.device)
        loss = model.negative_elbo(g.put(x[u]), g.put(x[v]), noise, bernoulli)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    if not math.isfinite(loss.item()):
        raise UserError("the CVAE's loss is NaN or infinite. Lower --cvae-lr, or scale the features down.")
    return model


def trained_weights(g: Inputs, s: Generating) -> dict[str, Any]:
    """From the cache, if this code has met these features, edges and settings before."""
    key = [
        g.graph.content_hash,
        runs.fingerprint(__file__),
        [getattr(s, name) for name in Generating.__annotations__],
    ]
    return stash.cached("cvae", key, g.device, s.cvae_seed, lambda: dict(train(g, s).state_dict()))


def row_scale(drawn: Tensor, g: Inputs, bernoulli: bool) -> Tensor:
    """(n, 1) what a draw is divided by for the network: its sum. Real-valued features follow --normalise."""
    if bernoulli or g.normalise:
        return drawn.abs().sum(1, keepdim=True).clamp_min(1e-12)
    return drawn.new_ones(len(drawn), 1)


def low_rank(model: CVAE, g: Inputs, rank: int, draws: int) -> dict[str, Tensor]:
    """The scaled mean of a few draws as X̄ ≈ U Vᵀ, with U (N, rank) and an orthonormal V (f, rank).

    Nothing is N x f. `scale` (N, 1) takes it back to the scale of the raw features.
    """
    bernoulli = bool(model.bernoulli)

    def mean_draw(nodes: Any) -> tuple[Tensor, Tensor]:
        x_v = g.put(g.graph.x[nodes])
        drawn = torch.zeros(x_v.shape, device=g.device)
        for _ in range(draws):
            drawn += model.draw(x_v, bernoulli)
        scale = row_scale(drawn.div_(draws), g, bernoulli)
        return drawn.div_(scale), scale

    sample, _ = mean_draw(torch.randperm(g.nodes)[:BASIS_ROWS].numpy())
    basis = torch.svd_lowrank(sample, q=min(rank + 8, *sample.shape), niter=2)[2][:, :rank].contiguous()
    del sample
    step = max(1, BLOCK // g.features)
    blocks = (mean_draw(slice(start, start + step)) for start in range(0, g.nodes, step))
    factors, scales = zip(*((drawn @ basis, scale) for drawn, scale in blocks), strict=True)
    return {"u": torch.cat(factors), "v": basis, "scale": torch.cat(scales)}
