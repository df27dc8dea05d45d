"""DaGCN: virtual neighbours and a second graph for the nodes that GCN fails on (Huang et al., ICML 2024).

    python train_dagcn.py --dataset cora

1. A conditional VAE learns what a node's neighbours look like, and gives each node a virtual one: X̄.
2. The DSKNN graph Ŝ joins each node to its most similar nodes, its potential real neighbours.
3. Each layer runs on two views, the original graph Â and Ŝ, and assembles them node by node.
4. Assembling can raise the entropy of a prediction, so a second loss reduces it.

Our sources are the authors' talk and their released code, not the full paper. Where they differ we follow
the code; `--preset paper` follows the talk. Two departures of ours, on by default, end this file.
Shapes: N nodes, f features, h = --hidden, C classes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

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
from engine.scoring import Prediction
from engine.trainer import Trainer
from engine.training import TrainSettings, fit_network
from extensions import dagcn as ours
from extensions.neighbours import approximate_neighbours

BLOCK = 1 << 23  # similarities held at a time: never N x N
Search = Callable[[Any, Tensor | None, int, Inputs], dict[str, Tensor]]  # as `nearest_neighbours`


# A default here is what a stored file means if it lacks the setting. paper/dagcn.toml has those of a run.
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
    draws: int = setting(4, "draws of X̄ to average (low-rank) or choose from (dense); 0 draws at each use")
    rng: bool = setting(True, "the DSKNN graph of potential real neighbours; --no-rng puts Â in place of Ŝ")
    neighbours: int = setting(20, "k of the DSKNN graph", least=1)
    similarity: str = setting("both", "what DSKNN compares: [X, X̄], or X alone", ("both", "features"))
    binarise: bool = setting(False, "DSKNN compares which features are present; for bags of words")


@dataclass(frozen=True)
class PaperSettings(TrainSettings, ViewSettings):
    hidden: int = setting(32, "width of each half of the hidden layer", least=1)
    dropout: float = setting(0.6, "dropout rate on the features and the hidden layer", most=0.99)
    sum_to_one: bool = setting(True, "normalise the last layer's assembling weights too")
    init: str = setting(
        "uniform", "uniform in ±σ, or the authors' normal of mean -σ", ("uniform", "released")
    )
    erl: bool = setting(True, "the entropy-reduction loss; --no-erl leaves cross-entropy alone")
    tau: float = setting(0.5, "temperature τ of the sharpened target", least=0.01)
    beta: float = setting(1.0, "weight β of the distance to that target")
    agreement: float = setting(0.0, "weight I of the term that ties the two views together")
    agreement_form: str = setting(
        "softmax",
        "that term: each view's exp or softmax against the target, or the talk's distance between the views",
        ("exp", "softmax", "distance"),
    )


# ---- 1. Virtual neighbour generation (VNG) ----


class CVAE(nn.Module):
    """For an edge (v, u), the encoder reads [X_u, X_v] and the decoder rebuilds X_u from [z, X_v].

    Each first layer has one weight for each of its two inputs, so that the features can stay sparse.
    """

    bernoulli: Tensor  # does the decoder end in a sigmoid? So too for `squared`. Checkpoints hold it.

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
        """A batch's mean. The prior is N(0, I) as in the authors' code; their talk writes p(z | X_v)."""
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
            return drawn.abs().sum(1, keepdim=True).clamp_min(1e-12)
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
        noise = torch.randn(len(u), s.latent, device=g.device)
        loss = cvae.negative_elbo(g.rows_to_device(x, u), g.rows_to_device(x, v), noise, likelihood)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    if not math.isfinite(loss.item()):
        raise UserError("the CVAE's loss is NaN or infinite. Lower --cvae-lr, or scale the features down.")
    return cvae


def cvae_weights(g: Inputs, s: CVAESettings) -> dict[str, Any]:
    """`train_cvae`, cached for this graph, the code above and the settings that it reads."""
    key = fingerprint.of_call(train_cvae, g, s)
    return tensor_files.cached(
        "cvae", key, g.device, s.cvae_seed, lambda: dict(train_cvae(g, s).state_dict())
    )


class VirtualNeighbours:
    """X̄ as the authors have it: dense draws from the decoder, each row divided by its sum."""

    def __init__(self, g: Inputs, cvae: CVAE, s: ViewSettings):
        self.g, self.cvae, self.s = g, cvae, s
        self.x = g.to_device(g.graph.x)
        with ops.seeded(s.cvae_seed, g.device):  # so that a saved model meets the same draws again
            draws = [cvae.draw(self.x) for _ in range(max(s.draws, 1))]
        self.unscaled = draws[0]  # what DSKNN compares
        self.pool = [drawn / cvae.row_scale(drawn, g) for drawn in draws]

    def times(self, weight: Tensor, view: int, p: float, training: bool) -> Tensor:
        """(N, h) dropout(X̄) W."""
        if not training:
            x_bar = self.pool[view % len(self.pool)]
        elif self.s.draws:
            x_bar = self.pool[int(torch.randint(len(self.pool), ()))]
        else:
            x_bar = self.cvae.draw(self.x)
            x_bar /= self.cvae.row_scale(x_bar, self.g)
        return ops.times(ops.dropout(x_bar, p, training), weight)


class NoVirtualNeighbours:
    """The ablation --no-vng: X in place of X̄."""

    unscaled = None

    def __init__(self, g: Inputs):
        self.x = g.x

    def times(self, weight: Tensor, view: int, p: float, training: bool) -> Tensor:
        return ops.times(ops.dropout(self.x, p, training), weight)


# ---- 2. Potential real neighbours (RNG): the DSKNN graph ----


def nearest_neighbours(x: Any, x_bar: Tensor | None, k: int, g: Inputs) -> dict[str, Tensor]:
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
    x: Any, x_bar: Tensor | None, k: int, g: Inputs, search: Search = nearest_neighbours
) -> sp.csr_array:
    """(N, N) S, with the cosines as weights. As in the authors' code, it is not symmetrised. Cached."""
    arrays = [x.indptr, x.indices, x.data] if sp.issparse(x) else [x]
    if x_bar is not None:
        arrays.append(x_bar.cpu().numpy())
    key = [hash_arrays(*arrays), k, fingerprint.of(search)]
    found = tensor_files.cached("dsknn", key, g.device, 0, lambda: search(x, x_bar, k, g))

    cosines = found["cosines"].clamp_min(0).cpu().numpy()
    nodes = found["nodes"].cpu().numpy()
    starts = np.arange(g.nodes + 1) * nodes.shape[1]
    graph = sp.csr_array((cosines.ravel(), nodes.ravel(), starts), (g.nodes, g.nodes))
    graph.eliminate_zeros()  # a node that is not similar at all is no neighbour
    graph.sort_indices()
    return graph


def binarised(x: Any) -> Any:
    """Is each word present? The authors' Pubmed graph compares this, and not the TF-IDF values."""
    return (x != 0).astype(x.dtype)


def dsknn_operator(
    g: Inputs, x_bar: Tensor | None, s: ViewSettings, search: Search = nearest_neighbours
) -> Sparse:
    """Ŝ = D^-1/2 (S + I) D^-1/2, with D the row sums."""
    x = binarised(g.graph.x) if s.binarise else g.graph.x
    graph = dsknn_graph(x, x_bar if s.similarity == "both" else None, s.neighbours, g, search)
    return Sparse.of(normalised(graph), g.device)


# ---- 3. The network: two views, assembled node by node ----


class Assembling(nn.Module):
    """Adaptive node-level assembling: λ_P = sigmoid(a_P·H_P + c_P), and H = λ_Â H_Â + λ_Ŝ H_Ŝ.

    The two λ are divided by their sum. The talk says that they sum to 1, but also writes an L2 norm.
    """

    def __init__(self, width: int, sum_to_one: bool, s: Any):
        super().__init__()
        self.a = uniform(width, 2, width)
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
        return torch.addcmul(h[0] * shares[0, :, None], h[1], shares[1, :, None]), shares


@dataclass(frozen=True)
class Output:
    z: Tensor  # (N, C) the assembled logits
    z_of_views: list[Tensor]  # (N, C) each view's own
    h: Tensor  # (N, 2h) the assembled hidden layer
    shares: tuple[Tensor, Tensor]  # (2, N) λ in each layer


class DaGCN(Network):
    """Two layers. The views P = Â and P = Ŝ share their weights."""

    assembling_class = Assembling

    def __init__(self, g: Inputs, s: Any):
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

    def virtual_neighbours(self, g: Inputs) -> Any:
        return VirtualNeighbours(g, self.generator, self.s) if self.generator else NoVirtualNeighbours(g)

    def search(self) -> Search:
        return nearest_neighbours

    def views(self, g: Inputs) -> tuple[Any, list[Sparse]]:
        """X̄ and [Â, Ŝ]. They follow from the graph and the CVAE, so a checkpoint serves new nodes too."""
        x_bar = self.virtual_neighbours(g)
        s_hat = dsknn_operator(g, x_bar.unscaled, self.s, self.search()) if self.s.rng else g.operator()
        return x_bar, [g.operator(), s_hat]

    def hidden_layer(self, g: Inputs, x_bar: Any, view: int, operator: Sparse) -> Tensor:
        """(N, 2h) H_P = ReLU([P X̄ W_virtual + b_virtual, P X W_own + b_own]).

        The talk has one W for X ⊕ X̄. The authors' code has these two halves, and a draw of X̄ for each view.
        """
        virtual = x_bar.times(self.w_virtual, view, self.s.dropout, self.training)
        own = ops.dropout(g.x, self.s.dropout, self.training) @ self.w_own
        h = ops.by_column(operator @ torch.cat([virtual, own], 1))  # by_column is only a faster layout
        return (h + torch.cat([self.b_virtual, self.b_own])).relu_()

    def output_layer(self, h: Tensor, view: int, operator: Sparse) -> Tensor:
        """(N, C) Z_P = P H W + b."""
        h = ops.dropout(h, self.s.dropout, self.training)
        return ops.by_column(operator @ ops.times(h, self.w)) + self.b

    def output(self, g: Inputs) -> Output:
        x_bar, operators = g.cached(self, lambda: self.views(g))
        h_of_views = [self.hidden_layer(g, x_bar, view, operators[view]) for view in (0, 1)]
        h, first_shares = self.first(h_of_views)
        z_of_views = [self.output_layer(h, view, operators[view]) for view in (0, 1)]
        z, second_shares = self.second(z_of_views)
        return Output(z, z_of_views, h, (first_shares, second_shares))

    def loss(self, g: Inputs) -> Tensor:
        out = self.output(g)
        supervised = cross_entropy(out.z[g.train], g.y_train)
        if not self.s.erl:
            return supervised
        return supervised + self.erl_weight(out, g) * entropy_reduction(out, self.s)

    def erl_weight(self, out: Output, g: Inputs) -> Tensor | float:
        return 1.0

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return pick(self.output(g).z, rows)

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        """The answer, with each node's λ."""
        out = self.output(g)
        columns = {}
        for layer, shares in enumerate(out.shares, 1):
            columns[f"graph_weight_{layer}"] = pick(shares[0], rows)
            columns[f"dsknn_weight_{layer}"] = pick(shares[1], rows)
        return Prediction(ops.softmax(pick(out.z, rows)), columns=columns)

    def embeddings(self, g: Inputs) -> Tensor:
        return self.output(g).h

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [one for one in self.parameters() if one.requires_grad]}]


def initial(s: PaperSettings, *shape: int) -> nn.Parameter:
    """σ = 1 / sqrt(output width). The authors call normal_(-σ, σ), probably meaning uniform_."""
    if s.init == "released":
        return nn.Parameter((torch.randn(shape) - 1) * shape[-1] ** -0.5)
    return uniform(shape[-1], *shape)


# ---- 4. The entropy-reduction loss (ERL) ----


def entropy_reduction(out: Output, s: PaperSettings) -> Tensor:
    """A mixture's entropy is at least its parts' mean (Lemma 1), so pull it towards its sharpened self."""
    target = ops.softmax(out.z.detach() / s.tau)  # y^(1/τ), normalised
    loss = s.beta * mean_squared_distance(ops.softmax(out.z), target)
    if s.agreement:
        loss = loss + s.agreement * disagreement(out, target, s)
    return loss


def disagreement(out: Output, target: Tensor, s: PaperSettings) -> Tensor:
    """The talk has ‖y_Â - y_Ŝ‖. The authors' code compares exp of each view's logits with the target."""
    if s.agreement_form == "distance":
        gap = ops.softmax(out.z_of_views[0]) - ops.softmax(out.z_of_views[1])
        return (gap.square().sum(1) + 1e-12).sqrt().mean()
    squash = torch.exp if s.agreement_form == "exp" else ops.softmax  # softmax is what was probably meant
    first, second = (mean_squared_distance(squash(z), target) for z in out.z_of_views)
    return (first + second) / 4  # the authors' factor


def mean_squared_distance(p: Tensor, target: Tensor) -> Tensor:
    """Summed over classes, as in the authors' code, whose β we use. The talk divides by C as well."""
    return (p - target).square().sum() / len(target)


# ---- Training ----


def train_generator(model: DaGCN, g: Inputs, s: PaperSettings) -> None:
    """First the CVAE, which then stays frozen. `fit_network` trains the rest on `model.loss`."""
    if model.generator is not None:
        model.generator.load_state_dict(cvae_weights(g, s))


# ======== The paper ends here. The rest attaches our departures and options (extensions/dagcn.py). ========


@dataclass(frozen=True)
class Settings(PaperSettings, ours.OurSettings):
    pass


class OurAssembling(Assembling):
    def shares(self, h: list[Tensor]) -> Tensor:
        if self.s.assembling == "held-out" and not self.a.requires_grad:  # a frozen λ is not to be gamed
            h = [one.detach() for one in h]
        return ours.with_floor(super().shares(h), self.s.floor)


class OurDaGCN(DaGCN):
    """With `--virtual dense --draws 0 --no-fit-weight` and no option of ours, it equals the class above."""

    assembling_class = OurAssembling

    def virtual_neighbours(self, g: Inputs) -> Any:
        if self.generator and self.s.virtual == "low-rank":
            return ours.LowRankNeighbours(g, self.generator, self.s)
        return super().virtual_neighbours(g)

    def search(self) -> Search:
        return approximate_neighbours if self.s.approximate else super().search()

    def output_layer(self, h: Tensor, view: int, operator: Sparse) -> Tensor:
        z = super().output_layer(h, view, operator)
        if view == 0 and self.s.hops > 1:
            return ours.mean_of_powers(operator, z - self.b, self.s.hops) + self.b
        return z

    def erl_weight(self, out: Output, g: Inputs) -> Tensor | float:
        return ours.fit_to_labels(out.z[g.train], g.y_train) if self.s.fit_weight else 1.0


def build(g: Inputs, s: Settings) -> DaGCN:
    return OurDaGCN(g, s).to(g.device)


def train(g: Inputs, s: Settings) -> tuple[DaGCN, dict[str, Any]]:
    low_memory.keep_freed_memory()  # for speed: an epoch makes and frees dozens of (N, 2h) arrays
    model = build(g, s)
    train_generator(model, g, s)
    if s.assembling == "held-out":
        ours.fit_assembling(model, g, s)
    return model, fit_network(model, g, s).details()


TRAINER = Trainer(
    script=__file__,
    settings_class=Settings,
    build=build,
    train=train,
    method_name=lambda s: "dagcn",
    preset_file="dagcn.toml",
    preset_sections=lambda s: ["dagcn"],
    networks=lambda s: ["dagcn"],
    preliminary_phases=lambda s: 2 if s.assembling == "held-out" and s.rng else 0,
)

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
