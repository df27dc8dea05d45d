"""DaGCN: virtual neighbours and a second graph for the nodes that GCN fails on (Huang et al., ICML 2024).

    python train_dagcn.py --dataset cora

1. A conditional VAE learns what a node's neighbours look like, and gives each node a virtual one: X̄.
2. DSKNN, a k-nearest-neighbour graph Ŝ, joins each node to its most similar: its potential real neighbours.
3. Each layer runs on two views, the original graph Â and Ŝ, and assembles them node by node.
4. Assembling can raise the entropy of a prediction, so a second loss reduces it.

Our sources are the authors' talk and their released code, not the full paper. Where they differ we follow
the code. Two departures of ours are on by default, and are marked OURS: X̄ has low rank, and the second loss
is weighed by the fit to the labels. `--preset paper` has neither, and follows the talk's equations.

In the code, g is the graph and s the settings. Shapes: N nodes, f features, h = --hidden, C classes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from common import fingerprint
from common.errors import UserError, run_script
from common.settings import BaseSettings, setting
from data.graph import hash_arrays
from engine import cli, low_memory, ops, tensor_files
from engine.adam import Adam
from engine.inputs import Inputs, normalised, pick, scaled
from engine.network import Linear, Network, cross_entropy, uniform
from engine.ops import Matrix, Sparse
from engine.scoring import METRICS, Prediction
from engine.trainer import Trainer
from engine.training import Details, FitResult, Phase, TrainSettings, optimiser_for
from extensions import dagcn as options
from extensions.neighbours import approximate_neighbours

BLOCK = 1 << 23  # similarities held at a time: never N x N
DECODED_BLOCK = 1 << 22  # entries of X̄ decoded at a time: never N x f
BASIS_ROWS = 4096  # rows of X̄ that the low-rank basis is fitted to

Features: TypeAlias = np.ndarray | sp.csr_array  # (N, f) X, on the host
Search = Callable[[Features, Tensor | None, int, Inputs], dict[str, Tensor]]  # as `nearest_neighbours`


# These defaults are the preset `general`. On the paper's graphs, paper/dagcn.toml replaces many of them with
# the authors' settings, and a run names those. `--preset general` keeps yours.
@dataclass(frozen=True)
class CVAESettings(BaseSettings):
    latent: int = setting(10, "size of the CVAE's z", least=1)
    cvae_hidden: int = setting(256, "width of its encoder and decoder", least=1)
    cvae_steps: int = setting(500, "its training steps", least=1)
    cvae_batch: int = setting(128, "edges in each step", least=1)
    cvae_passes: bool = setting(False, "take the edges in shuffled passes, rather than sample them")
    cvae_lr: float = setting(0.01, "its learning rate", most=1e6)
    cvae_seed: int = setting(0, "its seed: like the authors, all runs on a graph share one CVAE")
    likelihood: str = setting(
        "auto",
        "squared is the error of a sigmoid; auto is bernoulli for binary or sparse, positive features",
        ("auto", "bernoulli", "squared", "gaussian"),
    )


@dataclass(frozen=True)
class ViewSettings(CVAESettings):
    vng: bool = setting(True, "virtual neighbour generation; --no-vng puts X in place of X̄")
    virtual: str = setting(
        "low-rank", "X̄ of low rank (ours), or dense as in the paper", ("low-rank", "dense")
    )
    rank: int = setting(64, "rank of the low-rank X̄", least=1)
    draws: int = setting(4, "draws of X̄ to average (low-rank) or choose from (dense); 0 draws at each use")
    rng: bool = setting(True, "the DSKNN graph of potential real neighbours; --no-rng puts Â in place of Ŝ")
    neighbours: int = setting(20, "k of the DSKNN graph", least=1)
    similarity: str = setting("both", "what DSKNN compares: [X, X̄], or X alone", ("both", "features"))
    binarise: bool = setting(False, "DSKNN compares which features are present; for bags of words")
    approximate: bool = setting(False, "search for DSKNN's neighbours with an index; for large graphs (ours)")
    weighted: bool = setting(False, "use the weights of your graph's edges in Â")


@dataclass(frozen=True)
class Settings(TrainSettings, ViewSettings):
    lr: float = 0.01
    weight_decay: float = 5e-4
    epochs: int = 500
    patience: int = 100
    validate_every: int = 4

    hidden: int = setting(32, "width of each half of the hidden layer", least=1)
    dropout: float = setting(0.6, "dropout rate on the features and the hidden layer", most=0.99)
    sum_to_one: bool = setting(True, "normalise the last layer's assembling weights too")
    init: str = setting(
        "uniform", "uniform in ±σ, or the authors' normal of mean -σ", ("uniform", "released")
    )
    erl: bool = setting(True, "the entropy-reduction loss; --no-erl leaves cross-entropy alone")
    tau: float = setting(0.5, "temperature τ of the sharpened target", least=0.01)
    beta: float = setting(0.5, "weight β of the distance to that target")
    agreement: float = setting(0.0, "weight I of the term that ties the two views together")
    agreement_form: str = setting(
        "softmax",
        "that term: each view's exp or softmax against the target, or the talk's distance between the views",
        ("exp", "softmax", "distance"),
    )
    fit_weight: bool = setting(True, "weigh the entropy loss by the fit to the training labels (ours)")

    # Options of ours, which no preset uses (extensions/dagcn.py).
    floor: float = setting(0.0, "share of each node kept for the original graph (ours)", most=1)
    hops: int = setting(1, "the last layer reads the mean of Â to Â^hops (ours; 1 in the paper)", least=1)
    assembling: str = setting(
        "joint", "fit λ with the rest, or on hidden nodes (ours)", ("joint", "held-out")
    )


# ---- 1. Virtual neighbour generation (VNG) ----


class CVAE(nn.Module):
    """For an edge (v, u), the encoder reads [X_u, X_v] and the decoder rebuilds X_u from [z, X_v].

    Each first layer has one weight for each of its two inputs, so that the features can stay sparse.
    """

    bernoulli: Tensor  # does the decoder end in a sigmoid? It does for the likelihoods bernoulli and squared

    def __init__(self, g: Inputs, s: CVAESettings):
        super().__init__()
        f, width = g.features, s.cvae_hidden
        self.encode_u = uniform(2 * f, f, width)  # the layer's fan-in, then the shape
        self.encode_v = uniform(2 * f, f, width)
        self.encode_bias = uniform(2 * f, width)
        self.posterior = Linear(width, 2 * s.latent)
        self.decode_z = uniform(f + s.latent, s.latent, width)
        self.decode_v = uniform(f + s.latent, f, width)
        self.decode_bias = uniform(f + s.latent, width)
        self.output = Linear(width, f)
        self.register_buffer("bernoulli", torch.tensor(likelihood_of(g, s) != "gaussian"))
        self.latent = s.latent

    def encode(self, x_u: Matrix, x_v: Matrix) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of q(z | X_u, X_v), (n, latent) each."""
        h = (x_u @ self.encode_u + x_v @ self.encode_v + self.encode_bias).relu()
        mean, log_variance = self.posterior(h).chunk(2, 1)
        return mean, log_variance.clamp(-20, 20)

    def decode(self, z: Tensor, x_v: Matrix) -> Tensor:
        """(n, f) the logits or the mean of p(X_u | z, X_v)."""
        h = (z @ self.decode_z + x_v @ self.decode_v + self.decode_bias).relu()
        return self.output(h)

    def negative_elbo(self, x_u: Matrix, x_v: Matrix, noise: Tensor, likelihood: str) -> Tensor:
        """-ELBO, averaged over a batch. The prior is N(0, I) as in the code; the talk writes p(z | X_v)."""
        mean, log_variance = self.encode(x_u, x_v)
        z = mean + noise * (log_variance / 2).exp()
        rebuilt = self.decode(z, x_v)
        target = x_u.dense() if isinstance(x_u, Sparse) else x_u
        if likelihood == "bernoulli":  # above 1, as Pubmed's TF-IDF can be, cross-entropy has no minimum
            error = F.binary_cross_entropy_with_logits(rebuilt, target.clamp(0, 1), reduction="sum")
        elif likelihood == "squared":  # the authors' loss on Amazon and Coauthor
            error = F.mse_loss(rebuilt.sigmoid(), target, reduction="sum")
        else:  # Gaussian of unit variance, without the constant
            error = F.mse_loss(rebuilt, target, reduction="sum") / 2
        kl_divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error + kl_divergence) / len(target)

    @torch.no_grad()
    def draw(self, x_v: Matrix) -> Tensor:
        """(n, f) one virtual neighbour for each node, on the scale of the raw features."""
        z = torch.randn(x_v.shape[0], self.latent, device=self.decode_z.device)
        out = self.decode(z, x_v)
        return out.sigmoid_() if self.bernoulli else out

    def row_scale(self, drawn: Tensor, g: Inputs) -> Tensor:
        """(n, 1) what a draw is divided by for the network: its sum. Real values follow --normalise."""
        if self.bernoulli or g.normalise:
            return (drawn if self.bernoulli else drawn.abs()).sum(1, keepdim=True).clamp_min(1e-12)
        return drawn.new_ones(len(drawn), 1)


def likelihood_of(g: Inputs, s: CVAESettings) -> str:
    if s.likelihood != "auto":
        return s.likelihood
    x = g.graph.x
    like_words = np.isin(x, (0, 1)).all() if isinstance(x, np.ndarray) else (x.data >= 0).all()
    return "bernoulli" if like_words else "gaussian"


def edge_batches(adj: sp.csr_array, s: CVAESettings) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each step, the two ends (u, v) of some edges."""
    rng = np.random.default_rng(s.cvae_seed)
    waiting = np.empty(0, dtype=adj.indptr.dtype)
    for _ in range(s.cvae_steps):
        if not s.cvae_passes:
            waiting = rng.integers(adj.nnz, size=s.cvae_batch, dtype=waiting.dtype)
        elif not len(waiting):
            waiting = rng.permutation(np.arange(adj.nnz, dtype=waiting.dtype))
        edges, waiting = waiting[: s.cvae_batch], waiting[s.cvae_batch :]
        yield adj.indices[edges], np.searchsorted(adj.indptr, edges, side="right") - 1


def train_cvae(g: Inputs, s: CVAESettings) -> CVAE:
    """Maximise the ELBO over the edges. No label is read.

    We keep the last weights. On the citation graphs, the authors pick them by a helper GCN's score.
    """
    adj, x, likelihood = g.graph.adj, g.graph.x, likelihood_of(g, s)
    if adj.nnz == 0:
        raise UserError(
            f"{g.graph.name} has no edges for the CVAE. Add some, or run train_dagcn.py --no-vng."
        )
    cvae = CVAE(g, s).to(g.device)
    optimiser = Adam(cvae.parameters(), s.cvae_lr)
    for u, v in tqdm(edge_batches(adj, s), "CVAE", s.cvae_steps, leave=False, delay=2, disable=None):
        optimiser.zero_grad()
        noise = torch.randn(len(u), s.latent, device=g.device)
        loss = cvae.negative_elbo(g.rows_to_device(x, u), g.rows_to_device(x, v), noise, likelihood)
        loss.backward()
        optimiser.step()
    if not math.isfinite(loss.item()):
        raise UserError("the CVAE's loss is NaN or infinite. Lower --cvae-lr, or scale the features down.")
    return cvae


def cvae_weights(g: Inputs, s: CVAESettings) -> dict[str, Tensor]:
    """The weights from `train_cvae`, cached for this graph, the code above and the settings that it reads."""
    key = fingerprint.of_call(train_cvae, g, s)
    return tensor_files.cached(
        "cvae", key, g.device, s.cvae_seed, lambda: dict(train_cvae(g, s).state_dict())
    )


class DenseNeighbours:
    """The authors' X̄, for `--preset paper`: draws from the decoder, each row divided by its sum."""

    def __init__(self, g: Inputs, cvae: CVAE, s: ViewSettings):
        self.g, self.cvae, self.s = g, cvae, s
        self.x = g.to_device(g.graph.x)
        with ops.seeded(s.cvae_seed, g.device):  # so that a saved model meets the same draws again
            draws = [cvae.draw(self.x) for _ in range(max(s.draws, 1))]
        self.unscaled = draws[0]  # what DSKNN compares
        self.pool = [drawn / cvae.row_scale(drawn, g) for drawn in draws]

    def draw(self, view: int, training: bool) -> Tensor:
        """(N, f) X̄."""
        if not training:
            return self.pool[view % len(self.pool)]
        if self.s.draws:
            return self.pool[int(torch.randint(len(self.pool), ()))]
        x_bar = self.cvae.draw(self.x)
        return x_bar.div_(self.cvae.row_scale(x_bar, self.g))

    def in_basis(self, weight: Tensor) -> Tensor:
        return weight


class LowRankNeighbours:
    """OURS, and the default: X̄ ≈ U Vᵀ, the mean of a few draws. Nothing is N x f, or drawn in an epoch."""

    def __init__(self, g: Inputs, cvae: CVAE, s: ViewSettings):
        weights = hash_arrays(*(weight.cpu().numpy() for weight in cvae.state_dict().values()))
        code = fingerprint.of(low_rank, type(cvae))
        key = [g.graph.content_hash, g.normalise, weights, code, s.rank, s.draws]
        factors = tensor_files.cached(
            "virtual", key, g.device, s.cvae_seed, lambda: low_rank(cvae, g, s.rank, max(1, s.draws))
        )
        self.u, self.v = factors["u"], factors["v"]
        self.unscaled = self.u * factors["scale"]  # what DSKNN compares: it has the dot products of X̄

    def draw(self, view: int, training: bool) -> Tensor:
        """(N, rank) U. Without dropout on it, the network leans on X̄, and validates worse."""
        return self.u

    def in_basis(self, weight: Tensor) -> Tensor:
        """(rank, h) Vᵀ W, so that X̄ W = U (Vᵀ W)."""
        return (weight.T @ self.v).T


def low_rank(cvae: CVAE, g: Inputs, rank: int, draws: int) -> dict[str, Tensor]:
    """U (N, rank), orthonormal V (f, rank), and the (N, 1) factor from U Vᵀ to the scale of raw features."""

    def mean_draw(nodes: np.ndarray | slice) -> tuple[Tensor, Tensor]:
        x_v = g.to_device(g.graph.x[nodes])
        drawn = torch.zeros(x_v.shape, device=g.device)
        for _ in range(draws):
            drawn += cvae.draw(x_v)
        scale = cvae.row_scale(drawn.div_(draws), g)
        return drawn.div_(scale), scale

    sample, _ = mean_draw(torch.randperm(g.nodes)[:BASIS_ROWS].numpy())
    v = torch.svd_lowrank(sample, q=min(rank + 8, *sample.shape), niter=2)[2][:, :rank].contiguous()
    del sample
    step = max(1, DECODED_BLOCK // g.features)
    blocks = (mean_draw(slice(start, start + step)) for start in range(0, g.nodes, step))
    u_blocks, scales = zip(*((drawn @ v, scale) for drawn, scale in blocks), strict=True)
    return {"u": torch.cat(u_blocks), "v": v, "scale": torch.cat(scales)}


class NoVirtualNeighbours:
    """The ablation `--no-vng`: X in place of X̄."""

    def __init__(self, g: Inputs):
        self.x, self.unscaled = g.x, None

    def draw(self, view: int, training: bool) -> Matrix:
        return self.x

    def in_basis(self, weight: Tensor) -> Tensor:
        return weight


VirtualNeighbours = DenseNeighbours | LowRankNeighbours | NoVirtualNeighbours


def virtual_neighbours(g: Inputs, cvae: CVAE | None, s: ViewSettings) -> VirtualNeighbours:
    if cvae is None:
        return NoVirtualNeighbours(g)
    return DenseNeighbours(g, cvae, s) if s.virtual == "dense" else LowRankNeighbours(g, cvae, s)


# ---- 2. Potential real neighbours (RNG): the DSKNN graph ----


def nearest_neighbours(x: Features, x_bar: Tensor | None, k: int, g: Inputs) -> dict[str, Tensor]:
    """Each node's k most similar other nodes, and the similarities: (N, k) each.

    The talk's s_ij = ½ (X_i ⊕ X̄_i)·(X_j ⊕ X̄_j) is a cosine, in the authors' code and here.
    `x_bar` may be any (N, r) matrix with X̄'s dot products, or None to compare X alone.
    """
    if x_bar is None:
        x_bar = torch.zeros(g.nodes, 0, device=g.device)
    squares = (x * x).sum(1) + x_bar.square().sum(1).cpu().numpy()
    scale = 1 / np.sqrt(squares).clip(min=1e-12)  # gives each X_i ⊕ X̄_i length 1
    x = scaled(x, scale) if sp.issparse(x) else x * scale[:, None]
    x_bar = x_bar * torch.from_numpy(scale).to(x_bar)[:, None]
    all_x = g.to_device(x)

    k = min(k, g.nodes - 1)
    cosines = torch.empty(g.nodes, k, device=g.device)
    nodes = torch.empty(g.nodes, k, device=g.device, dtype=torch.int64)
    step = max(32, min(512, BLOCK * (1 if g.device.type == "cpu" else 32) // g.nodes))
    for start in tqdm(range(0, g.nodes, step), "DSKNN", leave=False, delay=2, disable=None):
        rows = slice(start, start + step)
        if isinstance(all_x, Sparse):
            similarity = (all_x @ Sparse.of(x[rows], g.device).dense().T).T.contiguous()  # (step, N)
        else:
            similarity = all_x[rows] @ all_x.T
        if x_bar.shape[1]:
            similarity.addmm_(x_bar[rows], x_bar.T)
        similarity.diagonal(start).fill_(-torch.inf)  # no node is its own neighbour
        cosines[rows], nodes[rows] = similarity.topk(k, sorted=False)
    return {"cosines": cosines, "nodes": nodes}


def dsknn_graph(
    x: Features, x_bar: Tensor | None, k: int, g: Inputs, search: Search = nearest_neighbours
) -> sp.csr_array:
    """(N, N) S, with the cosines as weights. As in the authors' code, it is not symmetrised. Cached."""
    arrays = [x] if isinstance(x, np.ndarray) else [x.indptr, x.indices, x.data]
    if x_bar is not None:
        arrays.append(x_bar.cpu().numpy())
    key = [hash_arrays(*arrays), k, fingerprint.of(search)]
    nearest = tensor_files.cached("dsknn", key, g.device, 0, lambda: search(x, x_bar, k, g))

    cosines = nearest["cosines"].clamp_min(0).cpu().numpy()
    nodes = nearest["nodes"].cpu().numpy()
    starts = np.arange(g.nodes + 1) * nodes.shape[1]
    graph = sp.csr_array((cosines.ravel(), nodes.ravel(), starts), (g.nodes, g.nodes))
    graph.eliminate_zeros()  # a node that is not similar at all is no neighbour
    graph.sort_indices()
    return graph


def binarised(x: Features) -> Features:
    """1 where a word is present, for `--binarise`. The authors' Pubmed graph compares this, not TF-IDF."""
    return (x != 0).astype(x.dtype)


def dsknn_operator(g: Inputs, x_bar: Tensor | None, s: ViewSettings) -> Sparse:
    """Ŝ = D^-1/2 (S + I) D^-1/2, with D the row sums."""
    x = binarised(g.graph.x) if s.binarise else g.graph.x
    search = approximate_neighbours if s.approximate else nearest_neighbours  # the first is for large graphs
    graph = dsknn_graph(x, x_bar if s.similarity == "both" else None, s.neighbours, g, search)
    return Sparse.of(normalised(graph), g.device)


# ---- 3. The network: two views, assembled node by node ----


class Assembling(nn.Module):
    """Adaptive node-level assembling: λ_P = sigmoid(a_P·H_P + c_P), and H = λ_Â H_Â + λ_Ŝ H_Ŝ.

    The two λ are divided by their sum. The talk says that they sum to 1, but also writes an L2 norm.
    """

    def __init__(self, width: int, sum_to_one: bool, s: Settings):
        super().__init__()
        self.a = uniform(width, 2, width)  # the fan-in, then the shape (2, width)
        self.c = uniform(width, 2, 1)
        self.sum_to_one = sum_to_one
        self.s = s

    def shares(self, h: list[Tensor]) -> Tensor:
        """(2, N) λ, from each view's (N, width)."""
        scores = torch.stack([h[0] @ self.a[0], h[1] @ self.a[1]]) + self.c
        shares = scores.sigmoid()
        return shares / shares.sum(0).clamp_min(1e-12) if self.sum_to_one else shares

    def forward(self, h: list[Tensor]) -> tuple[Tensor, Tensor]:
        """(N, width) H, and λ."""
        shares = self.shares(h)
        from_graph = h[0] * shares[0, :, None]  # λ_Â H_Â
        return from_graph.addcmul(h[1], shares[1, :, None]), shares  # + λ_Ŝ H_Ŝ


@dataclass(frozen=True)
class Output:
    z: Tensor  # (N, C) the assembled logits
    z_of_views: list[Tensor]  # (N, C) each view's own
    h: Tensor  # (N, 2h) the assembled hidden layer
    shares: tuple[Tensor, Tensor]  # (2, N) λ in each layer


class DaGCN(Network):
    """Two layers. The views P = Â and P = Ŝ share their weights."""

    assembling_class = Assembling

    def __init__(self, g: Inputs, s: Settings):
        super().__init__()
        self.w_virtual = initial(s, g.features, s.hidden)
        self.w_own = initial(s, g.features, s.hidden)
        self.b_virtual = initial(s, s.hidden)
        self.b_own = initial(s, s.hidden)
        self.w = initial(s, 2 * s.hidden, g.classes)
        self.b = initial(s, g.classes)
        self.first = self.assembling_class(2 * s.hidden, True, s)
        self.second = self.assembling_class(g.classes, s.sum_to_one, s)
        self.generator = CVAE(g, s).requires_grad_(False) if s.vng else None  # trained beforehand
        self.s = s

    def fixed_views(self, g: Inputs) -> tuple[VirtualNeighbours, list[Sparse]]:
        """X̄ and [Â, Ŝ], made once for each graph. What should change with each step belongs in `output`."""
        if self.generator and any(weight.requires_grad for weight in self.generator.parameters()):
            raise UserError("X̄ is made once, so the CVAE gets no gradient. Freeze it, or draw X̄ in `output`.")
        x_bar = virtual_neighbours(g, self.generator, self.s)
        a_hat = g.operator("weighted gcn" if self.s.weighted else "gcn")
        s_hat = dsknn_operator(g, x_bar.unscaled, self.s) if self.s.rng else a_hat
        return x_bar, [a_hat, s_hat]

    def hidden_layer(self, g: Inputs, x_bar: Matrix, w_virtual: Tensor, p: Sparse) -> Tensor:
        """(N, 2h) H_P = ReLU([P X̄ W_virtual + b_virtual, P X W_own + b_own]).

        The talk has one W for X ⊕ X̄. The authors' code has these two halves, and a draw of X̄ for each view.
        """
        virtual = ops.dropout(x_bar, self.s.dropout, self.training)
        own = ops.dropout(g.x, self.s.dropout, self.training)
        h = ops.propagated(p, (virtual, w_virtual), (own, self.w_own))
        return h.add_(torch.cat([self.b_virtual, self.b_own])).relu_()

    def output_layer(self, h: Tensor, view: int, p: Sparse) -> Tensor:
        """(N, C) Z_P = P H W + b."""
        h = ops.dropout(h, self.s.dropout, self.training)
        return ops.propagated(p, (h, self.w)) + self.b

    def output(self, g: Inputs) -> Output:
        """The forward pass, over all nodes."""
        x_bar, operators = g.cached(self, lambda: self.fixed_views(g))
        w_virtual = x_bar.in_basis(self.w_virtual)
        h_of_views = [
            self.hidden_layer(g, x_bar.draw(view, self.training), w_virtual, p)
            for view, p in enumerate(operators)
        ]
        h, first_shares = self.first(h_of_views)
        z_of_views = [self.output_layer(h, view, p) for view, p in enumerate(operators)]
        z, second_shares = self.second(z_of_views)
        return Output(z, z_of_views, h, (first_shares, second_shares))

    def loss(self, g: Inputs) -> Tensor:
        """Cross-entropy on the training nodes, plus the entropy-reduction loss on all."""
        out = self.output(g)
        supervised = cross_entropy(out.z[g.train], g.y_train)
        if not self.s.erl:
            return supervised
        weight = fit_to_labels(out.z[g.train], g.y_train) if self.s.fit_weight else 1.0  # 1 in the paper
        return supervised + weight * entropy_reduction(out, self.s)

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        """The answer, with each node's λ."""
        out = self.output(g)
        columns = {}
        for layer, shares in enumerate(out.shares, 1):
            columns[f"graph_weight_{layer}"] = pick(shares[0], rows)
            columns[f"dsknn_weight_{layer}"] = pick(shares[1], rows)
        return Prediction(ops.softmax(pick(out.z, rows)), columns=columns)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimiser: all but the CVAE."""
        return [{"params": [weight for weight in self.parameters() if weight.requires_grad]}]

    def embeddings(self, g: Inputs) -> Tensor:
        """The hidden layer, for other programs. A run does not call this."""
        return self.output(g).h

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        """The logits of `output`, for other programs. A run does not call this."""
        return pick(self.output(g).z, rows)


def initial(s: Settings, *shape: int) -> nn.Parameter:
    """A weight in ±σ, with σ = 1 / sqrt(output width). The authors call normal_(-σ, σ), probably a slip."""
    if s.init == "released":
        return nn.Parameter((torch.randn(shape) - 1) * shape[-1] ** -0.5)
    return uniform(shape[-1], *shape)


# ---- 4. The entropy-reduction loss (ERL) ----


def entropy_reduction(out: Output, s: Settings) -> Tensor:
    """Pull each prediction towards its sharpened form, since assembling raises the entropy (Lemma 1)."""
    target = ops.softmax(out.z.detach() / s.tau)  # y^(1/τ), normalised
    loss = s.beta * mean_squared_distance(ops.softmax(out.z), target)
    if s.agreement:
        loss = loss + s.agreement * disagreement(out, target, s)
    return loss


def disagreement(out: Output, target: Tensor, s: Settings) -> Tensor:
    """How far apart the two views are, for `--agreement 1`.

    The talk has ‖y_Â - y_Ŝ‖. The authors' code compares exp of each view's logits with the target.
    """
    if s.agreement_form == "distance":
        gap = ops.softmax(out.z_of_views[0]) - ops.softmax(out.z_of_views[1])
        return (gap.square().sum(1) + 1e-12).sqrt().mean()
    squash = torch.exp if s.agreement_form == "exp" else ops.softmax  # softmax is what was probably meant
    first, second = (mean_squared_distance(squash(z), target) for z in out.z_of_views)
    return (first + second) / 4  # the authors' factor


def mean_squared_distance(p: Tensor, target: Tensor) -> Tensor:
    """The mean over nodes of ‖p - target‖², as in the authors' code. The talk divides by C as well."""
    return (p - target).square().sum() / len(target)


@torch.no_grad()
def fit_to_labels(logits: Tensor, y: Tensor) -> Tensor:
    """OURS: the weight of this loss, from 0 at chance to 1 for a perfect fit to the training labels.

    It is (C p - 1) / (C - 1), with p the mean probability of the right class. Sharpening the answers of a
    network that has learned nothing yet can put every node in one class.
    """
    classes = logits.shape[1]
    p = ops.softmax(logits).gather(1, y[:, None]).mean()
    return ((classes * p - 1) / max(classes - 1, 1)).clamp(0, 1)


# ---- Training ----


def train(g: Inputs, s: Settings) -> tuple[DaGCN, Details]:
    """A whole run: first the CVAE, which then stays frozen, and then the network."""
    low_memory.keep_freed_memory()  # only for speed
    model = build(g, s)
    train_generator(model, g, s)
    if s.assembling == "held-out":  # an option of ours
        options.fit_assembling(model, g, s, train_network)
    return model, train_network(model, g, s).details()


def train_generator(model: DaGCN, g: Inputs, s: Settings) -> None:
    if model.generator is not None:
        model.generator.load_state_dict(cvae_weights(g, s))


def train_network(model: DaGCN, g: Inputs, s: Settings, name: str = "training") -> FitResult:
    optimiser = optimiser_for(model.parameter_groups(), s)
    phase = Phase(name, model, optimiser, g, s)  # early stopping, logs and resuming

    @phase.replayable
    def step() -> Tensor:
        optimiser.zero_grad()
        loss = model.loss(g)
        loss.backward()
        optimiser.step()
        return loss.detach()

    @phase.replayable
    @torch.no_grad()
    def validate() -> tuple[Tensor, Tensor]:
        prediction = model.predict(g, phase.rows)
        return prediction.loss(phase.y), METRICS[s.metric](prediction, phase.y)

    for epoch in phase.epochs():
        model.train()
        train_loss = step()
        if phase.validates(epoch):
            model.eval()
            val_loss, val_score = validate()
            phase.record(train_loss, val_loss, val_score)
    return phase.restore_best()


# ======== The paper ends here. The rest adds our options, and tells the command line about DaGCN. ========


class AssemblingWithOptions(Assembling):
    def shares(self, h: list[Tensor]) -> Tensor:
        if self.s.assembling == "held-out" and not self.a.requires_grad:
            h = [view.detach() for view in h]  # or the network would learn to move a λ that is meant to stay
        return options.with_floor(super().shares(h), self.s.floor)


class DaGCNWithOptions(DaGCN):
    assembling_class = AssemblingWithOptions

    def output_layer(self, h: Tensor, view: int, p: Sparse) -> Tensor:
        z = super().output_layer(h, view, p)
        if view == 0 and self.s.hops > 1:
            return options.mean_of_powers(p, z - self.b, self.s.hops) + self.b
        return z

    @staticmethod
    def floats_needed(g: Inputs, s: Settings) -> float:
        """How many numbers training holds, with or without options: for the estimate of memory."""
        weights = 7 * s.hidden * (g.features + 2 * s.hidden) + 21 * g.features * s.cvae_hidden
        virtual = g.features * (s.draws + 6) * (s.vng and s.virtual == "dense") + 4 * s.rank
        return weights + g.nodes * (virtual + 8 * s.neighbours + 20 * s.hidden + 16 * g.classes)


def build(g: Inputs, s: Settings) -> DaGCN:
    has_options = s.floor > 0 or s.hops > 1 or s.assembling == "held-out"
    return (DaGCNWithOptions if has_options else DaGCN)(g, s).to(g.device)


TRAINER = Trainer(
    script=__file__,
    settings_class=Settings,
    build=build,
    train=train,
    method_name=lambda s: "dagcn",
    preset_file="dagcn.toml",
    preset_sections=lambda s: ["dagcn"],
    networks=lambda s: [DaGCNWithOptions],
    preliminary_phases=lambda s: 2 if s.assembling == "held-out" and s.rng else 0,
)

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
