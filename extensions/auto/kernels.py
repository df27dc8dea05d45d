"""A Gaussian process on the labels, whose kernel is a learned sum over many views of the graph.

A view is a matrix Φ = P X: some features X, after some propagation P. With K = Σ w_v Φ_v Φ_vᵀ, the answer is
K[:, T] (K[T, T] + σ² I)⁻¹ Y for the training nodes T. The w_v and σ² maximise the marginal likelihood, so
nothing is tuned and no validation label is read. Neither Φ nor K is ever made whole: time is linear in the
edges. Only the weights are stored, and the system is solved on whatever graph is given.

Shapes: N nodes, C classes, V views, m sampled training nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.settings import setting
from engine import precision, training
from engine.inputs import pick, smoothed, unit_rows
from engine.network import Network
from engine.scoring import TINY
from engine.training import TrainSettings
from extensions.auto.reader import ExpertInputs

# Each is (P, X), with P applied from right to left. "nodes" is the identity, so such a view is P itself.
VIEWS = (
    ((), "features"),
    ((), "components"),
    ((), "waves of components"),
    ((), "waves of structure"),
    (("mean",), "features"),
    (("mean",), "waves of components"),
    (("gcn", "gcn"), "features"),
    (("far",), "components"),
    (("far",), "nodes"),
    ((), "unit adjacency"),
    (("gcn",), "unit adjacency"),
    (("adjacency",), "nodes"),
    (("mean", "adjacency"), "nodes"),
)
FAR_HOPS = 8
WAVES = 128
MOST_STEPS = 1000  # of conjugate gradients
MOST_KEPT = 1 << 26  # numbers in the residuals that they keep
BLOCK = 128  # columns of a kernel that are made at a time
NEGLIGIBLE = 0.003  # a view with a smaller share of the variance is dropped
SHARPNESS = 5  # takes a regression on one-hot labels to about the scale of logits


@dataclass(frozen=True)
class KernelSettings(TrainSettings):
    """`epochs` is the most steps of conjugate gradients."""

    sample: int = setting(800, "most training nodes that the views are weighed on", least=2, most=5000)


def waves(x: Tensor) -> Tensor:
    """(N, 2 WAVES) random Fourier features, whose products approach a Gaussian kernel of x."""
    directions = torch.randn(x.shape[1], WAVES, generator=torch.Generator().manual_seed(0))
    phase = x @ directions.to(x) / x.shape[1] ** 0.5
    return torch.cat([phase.cos(), phase.sin()], 1)


MATRICES: dict[str, Callable[[ExpertInputs], Any]] = {
    "features": lambda g: g.x,
    "components": lambda g: g.signal("components"),
    "waves of components": lambda g: waves(g.signal("components")),
    "waves of structure": lambda g: waves(g.signal("structure")),
    "adjacency": lambda g: g.to_device(g.graph.adj),
    "unit adjacency": lambda g: g.to_device(unit_rows(g.graph.adj)),
    "mean": lambda g: g.operator("mean"),
    "gcn": lambda g: g.operator("gcn"),
}


def times(name: str, h: Tensor, g: ExpertInputs, transposed: bool) -> Tensor:
    if name == "nodes":
        return h
    if name == "far":
        return smoothed(g.operator().T if transposed else g.operator(), h, FAR_HOPS)
    matrix = g.cached(("view", name), lambda: MATRICES[name](g))
    return (matrix.T if transposed else matrix) @ h


def kernel_times(view: tuple[tuple[str, ...], str], values: Tensor, nodes: Tensor, g: ExpertInputs) -> Tensor:
    """(N, width) Φ Φ[nodes]ᵀ values."""
    factors = [*view[0], view[1]]
    h = values.new_zeros(g.nodes, values.shape[1]).index_add_(0, nodes, values)
    for name in factors:
        h = times(name, h, g, transposed=True)
    for name in reversed(factors):
        h = times(name, h, g, transposed=False)
    return h


def variances(kernels: Tensor, y: Tensor, steps: int = 12) -> Tensor:
    """(V + 1,) the weights of (V, m, m) centred kernels, and σ², for (m, C) centred labels.

    The likelihood is at its peak where |Φᵀ α|² = C tr(K⁻¹ Φ Φᵀ) for each view, with α = K⁻¹ Y. Each step
    multiplies a weight by the ratio of the two sides.
    """
    size, total = len(y), y.var().clamp_min(1e-6)
    flat = torch.cat([kernels, torch.eye(size).to(y)[None]]).flatten(1)
    w = total / 2 * torch.tensor([1 / len(kernels)] * len(kernels) + [1.0]).to(y)
    for _ in range(steps):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky((w @ flat).view(size, size) + 1 / size))
        alpha = inverse @ y
        fit, freedom = flat @ (alpha @ alpha.T).flatten(), y.shape[1] * (flat @ inverse.flatten())
        w = w * fit.clamp_min(0) / freedom.clamp_min(1e-9)
        w[-1].clamp_(min=0.01 * total)
    return w


def solve(matrix_times: Callable[[Tensor], Tensor], y: Tensor, steps: int) -> Tensor:
    """(n, C) x with A x = y, by conjugate gradients for each column.

    Each residual is made orthogonal to its column's earlier ones, as it would be in exact arithmetic.
    Otherwise rounding grows with each step, and the answer follows the CPU and the order of the graph's rows.
    """
    solution, residual, direction = torch.zeros_like(y), y, y
    size = start = y.square().sum(0)  # (C,)
    earlier = y.new_empty(y.shape[1], min(steps, MOST_KEPT // max(1, y.numel())), len(y))  # unit residuals
    for number in range(steps):
        if not size.sum() > 1e-7 * start.sum():  # or it is NaN
            break
        training.run_state.stop_if_late()
        if number < earlier.shape[1]:
            earlier[:, number] = F.normalize(residual.T)
        image = matrix_times(direction)
        step = size / (direction * image).sum(0).clamp_min(TINY)
        solution = solution + step * direction
        residual = residual - step * image
        basis = earlier[:, : number + 1]
        residual = residual - (residual.T[:, None] @ basis.mT @ basis)[:, 0].T
        before, size = size, residual.square().sum(0)
        direction = residual + size / before.clamp_min(TINY) * direction
    return solution


class Kernels(Network):
    def __init__(self, g: ExpertInputs, s: KernelSettings):
        super().__init__()
        self.weights = nn.Buffer(torch.zeros(len(VIEWS)))
        self.noise = nn.Buffer(torch.ones(()))
        self.steps = nn.Buffer(torch.tensor(s.epochs))  # stored, since --budget may have cut them

    def own_schedule(self, g: ExpertInputs, s: KernelSettings) -> dict[str, Any]:
        with precision.using("float32", g.device):
            self.weigh_views(g, g.train[torch.randperm(len(g.train))[: s.sample].to(g.device)])
        return {}

    def weigh_views(self, g: ExpertInputs, nodes: Tensor) -> None:
        blocks = []
        for columns in torch.eye(len(nodes), device=g.device).split(BLOCK, 1):
            training.run_state.stop_if_late()
            blocks.append(torch.stack([kernel_times(view, columns, nodes, g)[nodes] for view in VIEWS]))
        kernels = torch.cat(blocks, 2).double()  # (V, m, m)
        size = kernels.diagonal(0, 1, 2).mean(1)
        kernels -= kernels.mean(1, keepdim=True)
        kernels -= kernels.mean(2, keepdim=True)
        spread = kernels.diagonal(0, 1, 2).mean(1)
        scale = torch.where(spread > 1e-4 * size, 1 / spread, 0)  # a constant view leaves only rounding

        y = torch.eye(g.classes, device=g.device)[g.y[nodes]]
        w = variances((kernels * scale[:, None, None]).float(), y - y.mean(0))
        self.weights.copy_(torch.where(w > NEGLIGIBLE * w.sum(), w, 0)[:-1] * scale)
        self.noise.copy_(w[-1])

    @torch.no_grad()
    def posterior_mean(self, g: ExpertInputs) -> Tensor:
        """(N, C)."""
        used = [(view, w) for view, w in zip(VIEWS, self.weights.tolist(), strict=True) if w]

        def centred_kernel_times(alpha: Tensor) -> Tensor:
            h = alpha.new_zeros(g.nodes, g.classes)
            for view, weight in used:
                h += weight * kernel_times(view, alpha - alpha.mean(0), g.train, g)
            return h - h[g.train].mean(0)

        y = torch.eye(g.classes, device=g.device)[g.y_train]
        steps = int(self.steps.clamp(0, MOST_STEPS))
        alpha = solve(lambda a: centred_kernel_times(a)[g.train] + self.noise * a, y - y.mean(0), steps)
        return centred_kernel_times(alpha) + y.mean(0)

    def forward(self, g: ExpertInputs, rows: Tensor | None = None) -> Tensor:
        return SHARPNESS * pick(self.posterior_mean(g), rows)
