"""Metattack: the edge flips that most damage a GNN trained afterwards (Zügner and Günnemann, ICLR 2019).

    python attacks.py --dataset cora-lcc --rate 0.05 --save flips.csv
    python train_dagcn.py --dataset cora-lcc --perturb flips.csv

The attacker solves a bilevel problem, one flip at a time:

    maximise over A   loss_atk(f(A, θ*))   where θ* is what training on A makes of the weights

The paper minimises minus that loss. The meta-gradient ∂loss_atk/∂A goes through the training.

The first section is the method, on dense matrices with autograd. Edit it freely. The fast form that follows
stands in for `flip_scores`, with no N x N array, and only while the two agree. It also has the self-training.
engine/constraints.py says which flips are allowed, and extensions/aimed.py aims at a model of your choice.

Shapes: N nodes, L labelled nodes, f features, h hidden units, C classes, T steps of training.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

import flips
from common import fingerprint
from common.errors import UserError, note, run_script
from data import synthetic
from data.graph import UNLABELLED, Graph, hash_arrays
from engine import ops
from engine.constraints import FlipConstraints, first_allowed, first_pair
from engine.inputs import normalised
from engine.ops import Matrix, Sparse
from experiments import attack_cache
from experiments.attack_cli import parser, run_command
from extensions import aimed
from flips import Attack, Pair

# DeepRobust's defaults, with which the published attacked graphs were made.
HIDDEN = 16
STEPS = 100  # T
LEARNING_RATE = 0.1
MOMENTUM = 0.9
PSEUDO_LABEL_STEPS = 200
PSEUDO_LABEL_DECAY = 5e-4
PSEUDO_LABEL_KEEP = 0.5  # the share of hidden units that dropout leaves
ADAM_RATE = 0.01  # for the pseudo-labels and A-Meta
TRAIN_SHARE = {"self": 0.0, "both": 0.5, "train": 1.0}  # λ, the labelled nodes' part of the attack loss

CPU = torch.device("cpu")
Weights = list[Tensor]
Chooser = Callable[[FlipConstraints, np.random.Generator], Pair | None]  # the next flip, if any is allowed


# ---- The method ----


def surrogate_logits(a: Tensor, x: Tensor, weights: Weights) -> Tensor:
    """(N, C) Â Â X W1 W2: a two-layer GCN without its ReLU."""
    w1, w2 = weights
    h = a @ (x @ w1)
    return a @ (h @ w2)


def initial_weights(known: "AttackerData", rng: np.random.Generator) -> Weights:
    """θ_0: W1 (f, h) and W2 (h, C)."""
    features, classes = known.x.shape[1], len(known.targets)
    return [known.uniform(features, HIDDEN, rng), known.uniform(HIDDEN, classes, rng)]


def dense_meta_gradient(
    adj: Tensor, x: Tensor, weights: Weights, labels: Tensor, train: Tensor, train_share: float
) -> Tensor:
    """(N, N) ∂loss_atk/∂A. `labels` are true where `train` is set, and pseudo-labels elsewhere."""
    adj = adj.clone().requires_grad_()
    looped = adj + torch.eye(len(adj), device=adj.device)
    scale = looped.sum(1).rsqrt()
    a = scale[:, None] * looped * scale  # Â = D^-1/2 (A + I) D^-1/2

    # Train with momentum, keeping each step differentiable.
    weights = [w.clone().requires_grad_() for w in weights]
    velocities = [torch.zeros_like(w) for w in weights]
    for _ in range(STEPS):
        loss_train = F.cross_entropy(surrogate_logits(a, x, weights)[train], labels[train])
        gradients = torch.autograd.grad(loss_train, weights, create_graph=True)
        velocities = [MOMENTUM * v + gradient for v, gradient in zip(velocities, gradients, strict=True)]
        weights = [w - LEARNING_RATE * v for w, v in zip(weights, velocities, strict=True)]

    losses = F.cross_entropy(surrogate_logits(a, x, weights), labels, reduction="none")  # (N,)
    loss_atk = train_share * losses[train].mean() + (1 - train_share) * losses[~train].mean()
    return torch.autograd.grad(loss_atk, adj)[0]


def flip_scores(
    known: "AttackerData", edges: sp.csr_array, weights: Weights, labels: Tensor, train_share: float
) -> Tensor:
    """(N, N) S(i, j) = (G_ij + G_ji)(1 - 2 A_ij): how much flipping a pair should raise the loss."""
    x, train = known.dense()
    adj = to_tensor(edges.toarray(), x)
    gradient = require_finite(dense_meta_gradient(adj, x, weights, labels, train, train_share))
    return (gradient + gradient.T) * (1 - 2 * adj)


def metattack(graph: Graph, attack: Attack, device: torch.device) -> Chooser:
    """Meta-Self, Meta-Train and Meta-Both. Each flip trains a fresh surrogate, and takes the best pair."""
    known, labels = attacker_data(graph, device), pseudo_labels(graph, attack, device)
    train_share = TRAIN_SHARE[attack.method.partition("-")[2]]
    score = fast_form(graph, attack) or flip_scores

    def next_flip(constraints: FlipConstraints, rng: np.random.Generator) -> Pair | None:
        weights = initial_weights(known, rng)
        scores = score(known, constraints.adj(), weights, labels, train_share)  # alter them in flip_scores
        return highest_allowed(scores, constraints)

    return next_flip


def greedy(graph: Graph, attack: Attack, next_flip: Chooser, done: Iterable[Pair] = ()) -> Iterator[Pair]:
    """The flips that follow those `done`, until the constraints allow no more.

    Flip k depends only on the flips before it and on the random stream (seed, k). So the list itself is
    the checkpoint: an interrupted attack goes on to the same result, and a smaller budget is a prefix.
    """
    constraints = FlipConstraints(graph.adj, attack.degree_test)
    for pair in done:
        constraints.flip(pair)
    while True:
        k = len(constraints.history) + 1
        chosen = next_flip(constraints, np.random.default_rng([attack.seed, k]))
        if chosen is None:
            return
        constraints.flip(chosen)
        yield chosen


# ======== The fast form. It is written for the linear surrogate above, and is checked against it. ========

MOST_DENSE_NODES = 5000  # a flip by autograd then takes about a minute


def fast_form(graph: Graph, attack: Attack) -> Callable[..., "Gradient"] | None:
    """What stands in for `flip_scores`, if both give the same on a small graph. It also makes A-Meta."""
    toy, share = replace(synthetic.small(30, 3, 12), train=np.arange(9)), 0.3
    known, labels = attacker_data(toy, CPU, np.float64), torch.tensor(toy.y)
    weights = initial_weights(known, np.random.default_rng(0))
    scores = flip_scores(known, toy.adj, weights, labels, share)
    with suppress(ValueError, RuntimeError):  # the edited weights have other shapes
        gradient = meta_gradient(Surrogate(known, toy.adj), weights, labels, share).dense()
        fast_scores = gradient * (1 - 2 * to_tensor(toy.adj.toarray(), gradient))
        if (scores - fast_scores).norm() <= 1e-7 * fast_scores.norm():
            differentiate = meta_gradient if attack.method.startswith("meta") else approximate_gradient
            return torch.inference_mode()(
                lambda known, adj, *rest: differentiate(Surrogate(known, adj), *rest)
            )
    edited = "the fast form of Metattack no longer equals the first section of attacks.py"
    if not attack.method.startswith("meta") or graph.nodes > MOST_DENSE_NODES:
        raise UserError(
            f"{edited}, which alone can make only the meta methods, on up to {MOST_DENSE_NODES:,} nodes. "
            "Choose such a method and graph, or edit both forms alike."
        )
    note(f"{edited}, so that section runs. It is far slower.")
    return None


def pseudo_labels(graph: Graph, attack: Attack, device: torch.device) -> Tensor:
    """(N,) from the linear surrogate on the clean graph, so that an ablation keeps the same labels."""
    surrogate = Surrogate(attacker_data(graph, device), graph.adj)
    return surrogate.pseudo_labels(np.random.default_rng([attack.seed, 0]))


# ---- The surrogate ----


@dataclass(frozen=True)
class AttackerData:
    """All that the attacker knows apart from the edges. No label outside L gets in."""

    host_x: np.ndarray | sp.csr_array  # (N, f)
    x: Matrix  # the same on the device
    train: np.ndarray  # (L,)
    targets: Tensor  # (C, L) Y, one-hot

    def uniform(self, rows: int, columns: int, rng: np.random.Generator) -> Tensor:
        """Weights in ±1 / sqrt(columns). Drawn on the host, so that every device starts alike."""
        return to_tensor(rng.uniform(-1, 1, (rows, columns)) / np.sqrt(columns), self.targets)

    def dense(self) -> tuple[Tensor, Tensor]:
        """(N, f) X, and (N,) whether each node is a training node."""
        x = to_tensor(sp.csr_array(self.host_x).toarray(), self.targets)
        return x, ops.tensor(np.isin(np.arange(len(x)), self.train), x.device)


def attacker_data(graph: Graph, device: torch.device = CPU, dtype: type = np.float32) -> AttackerData:
    train = np.sort(graph.train)
    host_x: np.ndarray | sp.csr_array = graph.x.astype(dtype, copy=False)
    x = Sparse.of(host_x, device) if sp.issparse(host_x) else ops.tensor(host_x, device)
    targets = np.eye(graph.classes, dtype=dtype).take(graph.y[train], axis=1)
    return AttackerData(host_x, x, train, ops.tensor(targets, device))


def to_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    """A host array with the device and precision of `like`."""
    return torch.as_tensor(array, dtype=like.dtype, device=like.device)


class Surrogate:
    """On one state of the graph. It sees A only through Z = Â² X, and its training only the rows Z_L."""

    def __init__(self, known: AttackerData, adj: sp.csr_array):
        device = known.targets.device
        a = normalised(adj.astype(known.host_x.dtype, copy=False))  # Â = D^-1/2 (A + I) D^-1/2
        labelled_rows = a[known.train]
        near = np.flatnonzero(np.bincount(labelled_rows.indices))  # the only rows of Â X that Z_L reads
        ax = a[near] @ known.host_x
        ax = ops.tensor(ax.toarray() if sp.issparse(ax) else ax, device)

        self.known = known
        self.host_a = a
        self.a = Sparse.of(a, device)
        self.z = Sparse.of(labelled_rows[:, near], device) @ ax  # (L, f) Z_L
        self.degree = to_tensor(np.diff(a.indptr), ax)  # (N,) of A + I
        self.train = ops.tensor(known.train, device)

    def logits(self, w: Tensor) -> Tensor:
        """(N, C) O = Â² X W, for W = W1 W2."""
        return self.a @ (self.a @ (self.known.x @ w))

    def adam_path(self, weights: Weights, masks: Iterable[Tensor | float], decay: float = 0) -> list[Tensor]:
        """W before each step of Adam on L, with one dropout mask (h, L) a step.

        Adam is written out because torch.optim takes longer to import than 30 flips take.
        """
        features = len(weights[0])
        theta = torch.cat([weights[0], weights[1].T])  # (f + C, h); w1 and w2 are views of it
        w1, w2 = theta[:features], theta[features:].T
        mean, square = torch.zeros_like(theta), torch.zeros_like(theta)
        path = []
        for t, mask in enumerate(masks, 1):
            path.append(w1 @ w2)
            h = (w1.T @ self.z.T) * mask  # (h, L)
            error = ((w2.T @ h).softmax(0) - self.known.targets) / len(self.z)  # (C, L)
            w1_grad = (((w2 @ error) * mask) @ self.z).T
            grad = torch.cat([w1_grad, error @ h.T]).add_(theta, alpha=decay)
            mean.lerp_(grad, 0.1)
            square.lerp_(grad * grad, 0.001)
            size = (square / (1 - 0.999**t)).sqrt_().add_(1e-8)
            theta.addcdiv_(mean, size, value=-ADAM_RATE / (1 - 0.9**t))
        return path

    def pseudo_labels(self, rng: np.random.Generator) -> Tensor:
        """(N,) for self-training: true labels on L, and elsewhere the answers of a trained surrogate."""
        features, classes = self.z.shape[1], len(self.known.targets)
        weights = [self.known.uniform(features, HIDDEN, rng), self.known.uniform(HIDDEN, classes, rng)]
        shape = (HIDDEN, len(self.z))
        kept = (rng.random(shape) < PSEUDO_LABEL_KEEP for _ in range(PSEUDO_LABEL_STEPS))
        masks = (to_tensor(mask / PSEUDO_LABEL_KEEP, self.z) for mask in kept)
        w = self.adam_path(weights, masks, PSEUDO_LABEL_DECAY)[-1]
        labels = self.logits(w).argmax(1)
        labels[self.train] = self.known.targets.argmax(0)
        return labels

    def attack_loss_gradient(self, w: Tensor, labels: Tensor, train_share: float) -> Tensor:
        """(N, C) R = ∂loss_atk/∂O, for loss_atk = λ CE(L) + (1 - λ) CE(all other nodes, pseudo-labels)."""
        unlabelled = max(1, len(labels) - len(self.train))
        weight = torch.full_like(self.degree, (1 - train_share) / unlabelled)
        weight[self.train] = train_share / len(self.train)
        error = ops.softmax(self.logits(w))
        error[torch.arange(len(labels), device=labels.device), labels] -= 1
        return (error * weight[:, None]).contiguous()


# ---- Unrolled training: θ_t+1 = θ_t - α v_t+1, with v_t+1 = μ v_t + ∇loss_train(θ_t) ----


def unrolled_training(
    z: Tensor, targets: Tensor, weights: Weights
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Train on Z_L for T steps. Return W = W1 W2, and the function from ∂loss/∂W to ∂loss/∂Z_L.

    We follow the hidden layer H = Z_L W1 in place of W1. With K = Z_L Z_Lᵀ and E = softmax(H W2) - Y, the
    gradient of W1 moves H along K E W2ᵀ, and that of W2 is Hᵀ E. H and E are stored transposed, nodes last,
    which suits the vector units. The backward pass is written out: a name in `_bar` is ∂loss/∂ that variable.
    """
    w1_start, w2 = weights
    labelled, features = z.shape
    rate = LEARNING_RATE / labelled  # the loss is a mean
    kernel = [z @ z.T] if labelled <= 2 * features else [z, z.T]  # K, whole or as its factors

    def times_kernel(rows: Tensor) -> Tensor:
        for factor in kernel:
            rows = rows @ factor
        return rows

    h = w1_start.T @ z.T  # (h, L)
    h_velocity, w2_velocity = torch.zeros_like(h), torch.zeros_like(w2)
    tape = []
    for _ in range(STEPS):
        p = (w2.T @ h).softmax(0)  # (C, L)
        e = p - targets
        ke = times_kernel(e)
        tape.append((h, w2, p, e, ke))
        h_velocity.addmm_(w2, ke, beta=MOMENTUM)
        w2_velocity.addmm_(h, e.T, beta=MOMENTUM)
        h = h.sub(h_velocity, alpha=rate)
        w2 = w2.sub(w2_velocity, alpha=rate)

    # W1 = W1_0 - Z_Lᵀ B, where B sums each step's E W2ᵀ, weighted by how far momentum has carried it.
    _, w2_path, _, e_path, _ = zip(*tape, strict=True)
    carried = [rate * (1 - MOMENTUM ** (STEPS - t)) / (1 - MOMENTUM) for t in range(STEPS)]
    errors = torch.cat(e_path)  # (T C, L)
    b = torch.cat([c * w2_t for c, w2_t in zip(carried, w2_path, strict=True)], 1) @ errors  # (h, L)
    w1_end = w1_start - (b @ z).T
    w2_end = w2

    def backward(w_bar: Tensor) -> Tensor:
        w1_bar = w_bar @ w2_end.T
        w2_bar = w1_end.T @ w_bar
        b_bar = -w1_bar.T @ z.T
        h_bar, h_velocity_bar, w2_velocity_bar = map(torch.zeros_like, (b_bar, b_bar, w2_bar))
        ke_bars = []
        for (h, w2, p, e, ke), c in zip(reversed(tape), reversed(carried), strict=True):
            h_velocity_bar.mul_(MOMENTUM).sub_(h_bar, alpha=rate)
            w2_velocity_bar.mul_(MOMENTUM).sub_(w2_bar, alpha=rate)
            ke_bars.append(w2.T @ h_velocity_bar)
            e_bar = times_kernel(ke_bars[-1]).addmm_(w2_velocity_bar.T, h).addmm_(w2.T, b_bar, alpha=c)
            e_bar *= p
            o_bar = e_bar.addcmul_(p, e_bar.sum(0), value=-1)  # back through the softmax
            w2_bar.addmm_(h_velocity_bar, ke.T).addmm_(b_bar, e.T, alpha=c).addmm_(h, o_bar.T)
            h_bar.addmm_(w2, o_bar).addmm_(w2_velocity_bar, e)

        # Z_L entered through K on both sides, through the first H, and through the last W1.
        ke_bar = torch.cat(ke_bars[::-1])  # (T C, L)
        if len(kernel) == 1:
            k_bar = errors.T @ ke_bar
            z_bar = (k_bar + k_bar.T) @ z
        else:
            z_bar = (errors.T @ (ke_bar @ z)).addmm_(ke_bar.T, errors @ z)
        z_bar.addmm_(h_bar.T, w1_start.T)
        return z_bar.addmm_(b.T, w1_bar.T, alpha=-1)

    return w1_end @ w2_end, backward


# ---- The meta-gradient: G = ∂loss_atk(f(A, θ_T))/∂A, where θ_T depends on A too ----

FEW_LABELS = 400  # up to here, one factor column for each labelled node is cheap and bounds scores best


@dataclass(frozen=True)
class Gradient:
    """G in thin factors: G_ij + G_ji = left_i · right_j + left_j · right_i + offset_i + offset_j."""

    left: Tensor  # (N, k)
    right: Tensor  # (N, k)
    offset: Tensor  # (N,) the path through the degrees
    edges: tuple[np.ndarray, np.ndarray]  # those of A, with i < j
    on_edges: np.ndarray  # G_ij + G_ji there

    def dense(self) -> Tensor:
        """(N, N) G + Gᵀ, for comparisons."""
        half = self.left @ self.right.T + self.offset
        return half + half.T


def meta_gradient(surrogate: Surrogate, weights: Weights, labels: Tensor, train_share: float) -> Gradient:
    """Exact, through all T steps from `weights`: ∂loss/∂Z = R Wᵀ, plus Q on the labelled rows."""
    known, a = surrogate.known, surrogate.a
    w, backward = unrolled_training(surrogate.z, known.targets, weights)
    r = surrogate.attack_loss_gradient(w, labels, train_share)
    w_bar = known.x.T @ (a @ (a @ r))  # (f, C) ∂loss/∂W = Zᵀ R
    q = require_finite(backward(w_bar))  # (L, f) Q = ∂loss/∂Z_L, through the training alone

    if len(q) <= min(FEW_LABELS, q.shape[1]):
        q_left, q_right = torch.eye(len(q)).to(q), q.T
    else:
        q_left, q_right = thin_factors(q)
    q_left = q_left.new_zeros(len(r), q_left.shape[1]).index_copy_(0, surrogate.train, q_left)  # L rows to N
    return back_to_edges(surrogate, torch.cat([r, q_left], 1), torch.cat([w, q_right], 1))


def approximate_gradient(
    surrogate: Surrogate, weights: Weights, labels: Tensor, train_share: float
) -> Gradient:
    """A-Meta: Σ_t ∂loss_atk(f(A, θ_t))/∂A along the path of training, with each θ_t held constant."""
    path = surrogate.adam_path(weights, [1.0] * STEPS)
    r = torch.cat([surrogate.attack_loss_gradient(w, labels, train_share) for w in path], 1)  # (N, T C)
    mix, basis = thin_factors(require_finite(torch.cat(path, 1).T))  # successive weights are nearly dependent
    return back_to_edges(surrogate, r @ mix, basis)


def back_to_edges(surrogate: Surrogate, u: Tensor, v: Tensor) -> Gradient:
    """From ∂loss/∂Z = u vᵀ, with u (N, k) and v (f, k), to ∂loss/∂A."""
    # M = ∂loss/∂Â = u (Â X v)ᵀ + (Â u)(X v)ᵀ, and A_ij reaches Â_ij divided by sqrt(d_i d_j).
    a = surrogate.a
    xv = surrogate.known.x @ v
    scale = surrogate.degree.rsqrt()[:, None]
    left = torch.cat([u, a @ u], 1).mul_(scale)
    right = torch.cat([a @ xv, xv], 1).mul_(scale)

    # Through the degrees: offset_i = -Σ_j (Â_ij M_ij + Â_ji M_ji) / (2 d_i), over the edges and loops.
    rows, columns = surrogate.host_a.tocoo().coords
    one_way = ops.entry_dots(a, left, right).cpu().numpy()  # left_i · right_j, which is Â_ij M_ij there
    other_way = sp.csr_array((one_way, columns, surrogate.host_a.indptr)).T.tocsr().data
    both_ways = one_way + other_way
    offset = -np.bincount(rows, both_ways) / (2 * np.bincount(rows))

    upper = rows < columns
    i, j = rows[upper], columns[upper]
    on_edges = both_ways[upper] + offset[i] + offset[j]
    return Gradient(left, right, require_finite(to_tensor(offset, u)), (i, j), on_edges)


def thin_factors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`matrix` as left @ right.T at its numerical rank: what is left out is as small as its rounding errors.

    Training moves smoothly, so the rank is low: about 10 for Pubmed's Q, which is 1,971 x 500.
    """
    noise = (16 * torch.finfo(matrix.dtype).eps * matrix.norm()) ** 2
    rank = 32
    while True:
        sketch = to_tensor(np.random.default_rng(0).standard_normal((rank, len(matrix))), matrix)
        basis = torch.linalg.qr((sketch @ matrix).T).Q
        left = matrix @ basis
        if rank >= min(matrix.shape) or torch.addmm(matrix, left, basis.T, alpha=-1).norm() ** 2 <= noise:
            break
        rank *= 4
    _, sizes, axes = torch.linalg.svd(left, full_matrices=False)  # principal axes make the bounds tight
    keep = max(1, int((sizes.square().flip(0).cumsum(0) > noise / 16).sum()))
    return left @ axes[:keep].T, basis @ axes[:keep].T


def require_finite(values: Tensor) -> Tensor:
    if not values.norm().isfinite():
        raise UserError(
            "the surrogate's training diverges on this graph, so it has no gradient. Its step size suits "
            "features of about unit size: standardise them or scale them down."
        )
    return values


def memory_needed(graph: Graph, attack: Attack) -> int:
    """Bytes at the peak of one flip, supposing that no factor turns out thinner than its shape."""
    nodes, labelled, features, classes = graph.nodes, len(graph.train), graph.features, graph.classes
    near = min(nodes, labelled + int(graph.degree[graph.train].sum()))
    if attack.method.startswith("meta"):
        rank = classes + min(labelled, features, 2 * STEPS * classes + 2 * HIDDEN)
        tape = STEPS * labelled * (HIDDEN + 6 * classes) + 3 * min(labelled, 2 * features) ** 2
    else:
        rank = min(features, STEPS * classes)
        tape = 2 * STEPS * nodes * classes
    x = graph.x.size * (4 if sp.issparse(graph.x) else 1)  # a sparse matrix's size counts its entries
    return 4 * (x + 3 * (near + labelled) * features + tape + 10 * nodes * rank + 24 * graph.adj.nnz)


# ---- The best flip: the allowed pair with the highest score S(i, j) = (G_ij + G_ji)(1 - 2 A_ij) ----

BLOCK_ROWS = 128  # the most that we score at once
BLOCK_SCORES = 1 << 20


@torch.inference_mode()
def best_flip(gradient: Gradient, constraints: FlipConstraints) -> Pair | None:
    """The winner of a full scan, though most pairs are never scored."""
    best_score, best_pair = best_removal(gradient, constraints)

    # No right_j lies outside the box around them all, so left_i · right_j + offset_i ≤ bound_i, and an
    # addition scores at most bound_i + bound_j.
    left, right, offset = gradient.left, gradient.right, gradient.offset
    low, high = right.amin(0), right.amax(0)
    bound = left @ (high + low) / 2 + left.abs() @ (high - low) / 2 + offset  # (N,)
    bound, order = bound.sort(descending=True, stable=True)
    bounds, nodes = bound.cpu().numpy(), order.cpu().numpy()
    left, right, offset = (part.index_select(0, order) for part in (left, right, offset))

    # In falling order of bound, a row need only meet the later rows that could lift it above the best so
    # far, and those soon run out.
    start = 0
    while (width := int((bounds[start:] + bounds[start : start + 1] > best_score).sum())) > 1:
        height = min(max(start, 8), BLOCK_ROWS, max(1, BLOCK_SCORES // width), width)
        rows, columns = slice(start, start + height), slice(start, start + width)
        scores = offset[rows, None] + offset[columns]  # (height, width)
        scores.addmm_(left[rows], right[columns].T)
        scores.addmm_(right[rows], left[columns].T)
        if scores.max() > best_score:
            better = best_addition(scores.cpu().numpy(), nodes[rows], nodes[columns], constraints, best_score)
            if better:
                best_score, best_pair = better
        start += height
    return best_pair


def highest_allowed(scores: Tensor | Gradient, constraints: FlipConstraints) -> Pair | None:
    """The best pair, by an (N, N) matrix of scores or by the fast form's factors."""
    if isinstance(scores, Gradient):
        return best_flip(scores, constraints)
    for most in (min(1000, scores.numel()), scores.numel()):  # the top few nearly always hold it
        best = scores.flatten().topk(most).indices.cpu().numpy()
        if pair := first_allowed(constraints, *np.divmod(best, len(scores))):
            return pair
    return None


def best_removal(gradient: Gradient, constraints: FlipConstraints) -> tuple[float, Pair | None]:
    i, j = gradient.edges
    allowed = constraints.may_remove(i, j)
    if not allowed.any():
        return -np.inf, None
    k = np.where(allowed, -gradient.on_edges, -np.inf).argmax()
    return float(-gradient.on_edges[k]), (int(i[k]), int(j[k]))


def best_addition(
    scores: np.ndarray, rows: np.ndarray, columns: np.ndarray, constraints: FlipConstraints, floor: float
) -> tuple[float, Pair] | None:
    """The best allowed entry of a block, if it is above `floor`. The top few nearly always hold it."""
    for least in (max(floor, np.median(scores.max(1))), floor):
        r, c = np.nonzero(scores > least)
        allowed = constraints.may_add(rows[r], columns[c])
        if allowed.any():
            k = np.where(allowed, scores[r, c], -np.inf).argmax()
            return float(scores[r[k], c[k]]), (int(rows[r[k]]), int(columns[c[k]]))
    return None


# ---- The controls ----

DRAWS = (32, 4096, 1 << 20)  # a control draws this many candidates in turn before it gives up


def dice(graph: Graph, attack: Attack, device: torch.device) -> Chooser:
    """DICE (Waniek et al., 2018): on a coin's toss, cut an edge inside a class or join two classes."""
    y = graph.y

    def next_flip(constraints: FlipConstraints, rng: np.random.Generator) -> Pair | None:
        for draws in DRAWS:
            for cut in rng.permutation([True, False]):  # the other kind, if the first has run out
                if cut and graph.edges:
                    i, j = np.divmod(rng.choice(constraints.clean_edges[:-1], draws), graph.nodes)
                    allowed = (y[i] == y[j]) & constraints.may_remove(i, j)
                else:
                    i, j = rng.integers(graph.nodes, size=(2, draws))
                    allowed = (y[i] != y[j]) & constraints.may_add(i, j)
                if pair := first_pair(i, j, allowed & (y[i] != UNLABELLED) & (y[j] != UNLABELLED)):
                    return pair
        return None

    return next_flip


def dice_pairs(graph: Graph) -> int:
    """How many pairs DICE can choose from: edges within a class, and non-edges between classes."""
    source, target = (graph.y[end] for end in sp.triu(graph.adj).coords)
    labelled = (source != UNLABELLED) & (target != UNLABELLED)
    edges_within = (labelled & (source == target)).sum()
    edges_between = (labelled & (source != target)).sum()
    sizes = np.bincount(graph.y[graph.y != UNLABELLED])
    pairs_between = (sizes.sum() ** 2 - (sizes**2).sum()) // 2
    return int(edges_within + pairs_between - edges_between)


def random_flips(graph: Graph, attack: Attack, device: torch.device) -> Chooser:
    """Any allowed pair, uniformly. In a sparse graph that is nearly always an addition."""

    def next_flip(constraints: FlipConstraints, rng: np.random.Generator) -> Pair | None:
        for draws in DRAWS:
            if pair := first_allowed(constraints, *rng.integers(graph.nodes, size=(2, draws))):
                return pair
        return None

    return next_flip


# ---- The table of attacks, and running one ----


@dataclass(frozen=True)
class Method:
    """A row of the table. Its name goes in flips.GREEDY too, for `--method` and `--perturb`."""

    chooser: Callable[[Graph, Attack, torch.device], Chooser]
    needs_training_nodes: bool = True
    pairs: Callable[[Graph], int] = lambda graph: graph.nodes * (graph.nodes - 1) // 2  # to choose from
    memory_needed: Callable[[Graph, Attack], int] = lambda graph, attack: 0
    reads_all_labels: bool = False


REPLAYED = 12  # flips of a list that other code made

METHODS = {
    **dict.fromkeys(flips.META, Method(metattack, memory_needed=memory_needed)),
    "dice": Method(dice, needs_training_nodes=False, pairs=dice_pairs, reads_all_labels=True),
    "random": Method(random_flips, needs_training_nodes=False),
}


def identity(graph: Graph, attack: Attack) -> dict[str, Any]:
    """What a stored list must agree with, to stand for this attack. Edited code is a new attack."""
    method = METHODS[attack.method]
    labels = {"labels_hash": hash_arrays(graph.y)} if method.reads_all_labels else {}
    return labels | {"attack": attack.name, "code": fingerprint.of(method.chooser, greedy)}


def replays(graph: Graph, attack: Attack, pairs: np.ndarray) -> bool:
    """Would this code choose these flips? It repeats a few, from the first to the last."""
    next_flip = METHODS[attack.method].chooser(graph, attack, CPU)
    return all(
        set(next(greedy(graph, attack, next_flip, pairs[:k].tolist()), ())) == set(pairs[k])
        for k in np.unique(np.linspace(0, len(pairs) - 1, REPLAYED, dtype=int))
    )


def generate(
    graph: Graph, attack: Attack, count: int, device: torch.device = CPU, estimate: bool = True
) -> tuple[np.ndarray, dict[str, Any]]:
    """The first `count` flips (count, 2), and how they were made. Only those not yet cached are computed."""
    flips.require_undirected(graph)
    flips.require_known(attack)
    if attack.method in flips.AIMED:  # ours, and not in the paper
        return aimed.Aim(graph, attack, count).stored_flips(device)
    method = METHODS[attack.method]
    if method.needs_training_nodes and not len(graph.train):
        raise UserError(f"{graph.name} has no training node for the attack to learn from. Give it a split.")
    if not 0 <= count <= (most := method.pairs(graph)):
        raise UserError(
            f"{count:,} flips are impossible: {attack.method} has {most:,} pairs to choose from in "
            f"{graph.name}. Ask for 0 to {most:,}."
        )

    def go_on(done: list[Pair]) -> Iterator[Pair]:
        if estimate:
            attack_cache.require_memory(graph, attack, method.memory_needed(graph, attack), device)
        return greedy(graph, attack, method.chooser(graph, attack, device), done)

    return attack_cache.first_flips(graph, attack, count, identity(graph, attack), go_on, device)


def main(argv: list[str] | None = None) -> None:
    fingerprint.pin(__file__)
    run_command(parser(__doc__).parse_args(argv), generate)


if __name__ == "__main__":
    run_script(main)
