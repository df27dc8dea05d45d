"""DaGCN: virtual neighbours and a second graph for the nodes that GCN fails on (Huang et al., ICML 2024).

    python train_dagcn.py --dataset cora

Our sources are the authors' talk and their released code, not the full paper. The two views are the original
graph Â and the DSKNN graph Ŝ; views.py builds Ŝ and the virtual neighbours X̄.

Shapes: N nodes, h = --hidden, C classes.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import cli
import cvae
import held_out
import ops
import views
from errors import run_script
from inputs import Inputs, pick
from layers import Network, cross_entropy, uniform
from presets import Family
from runner import Trainer
from scoring import Prediction
from settings import setting
from training import Schedule, fit_network

SHARES = 3  # --assembling held-out hides one of so many shares of the training labels
SHUT = 10.0  # biases of ±SHUT give Ŝ no weight to speak of


@dataclass(frozen=True)
class Settings(Schedule, views.Viewing):
    hidden: int = setting(32, "width of each half of the hidden layer", least=1)
    dropout: float = setting(0.6, "dropout rate on the features and the hidden layer", most=0.99)
    erl: bool = setting(True, "the entropy-reduction loss; --no-erl leaves cross-entropy alone")
    tau: float = setting(0.5, "temperature τ of the sharpened target", least=0.01)
    beta: float = setting(1.0, "weight β of the distance to that target")
    agreement: float = setting(0.0, "weight I of the term that ties the two views together")
    agreement_form: str = setting(
        "softmax",
        "that term: each view's exp or softmax against the target, or the talk's distance between the views",
        ("exp", "softmax", "distance"),
    )
    sum_to_one: bool = setting(True, "normalise the last layer's assembling weights too")
    init: str = setting(
        "uniform", "uniform in ±σ, or the authors' normal of mean -σ", ("uniform", "released")
    )
    assembling: str = setting(
        "joint", "fit λ with the rest, as the paper does, or on hidden training nodes", ("joint", "held-out")
    )
    floor: float = setting(0.0, "share of each node kept for the original graph (not in the paper)", most=1)
    hops: int = setting(1, "the last layer reads the mean of Â to Â^hops (1 in the paper)", least=1)


def initial(s: Settings, *shape: int) -> nn.Parameter:
    """σ = 1 / sqrt(output width). The authors call normal_(-σ, σ), probably meaning uniform_."""
    if s.init == "released":
        return nn.Parameter((torch.randn(shape) - 1) * shape[-1] ** -0.5)
    return uniform(shape[-1], *shape)


class Assembling(nn.Module):
    """Adaptive node-level assembling: λ_P = sigmoid(a_P·H_P + c_P), and H = λ_Â H_Â + λ_Ŝ H_Ŝ."""

    def __init__(self, width: int, sum_to_one: bool, floor: float):
        super().__init__()
        self.a, self.c = uniform(width, 2, width), uniform(width, 2, 1)
        self.sum_to_one, self.floor = sum_to_one, floor

    def forward(self, h: list[Tensor]) -> tuple[Tensor, Tensor]:
        """From each view's (N, width): the assembled (N, width), and λ (2, N)."""
        read = h if self.a.requires_grad else [one.detach() for one in h]  # a frozen λ is not to be gamed
        share = (torch.stack([read[0] @ self.a[0], read[1] @ self.a[1]]) + self.c).sigmoid()
        if self.sum_to_one:
            share = share / share.sum(0).clamp_min(1e-12)
        if self.floor:
            # λ is fitted on training nodes, which both views soon memorise. It then follows the view that
            # fits them faster, not the one that generalises: on Pubmed it collapses onto Ŝ (docs/dagcn.md).
            share = torch.stack([self.floor + (1 - self.floor) * share[0], (1 - self.floor) * share[1]])
        return torch.addcmul(h[0] * share[0, :, None], h[1], share[1, :, None]), share


@dataclass(frozen=True)
class Output:
    z: Tensor  # (N, C) the assembled logits
    of_views: list[Tensor]  # (N, C) each view's own
    shares: tuple[Tensor, Tensor]  # (2, N) λ in each layer


class DaGCN(Network):
    """Two layers, with weights shared by the views."""

    def __init__(self, g: Inputs, s: Settings):
        super().__init__()
        self.w_virtual, self.w_own = initial(s, g.features, s.hidden), initial(s, g.features, s.hidden)
        self.b_virtual, self.b_own = initial(s, s.hidden), initial(s, s.hidden)
        self.w, self.b = initial(s, 2 * s.hidden, g.classes), initial(s, g.classes)
        self.first = Assembling(2 * s.hidden, True, s.floor)
        self.second = Assembling(g.classes, s.sum_to_one, s.floor)
        self.generator = cvae.CVAE(g, s).requires_grad_(False) if s.vng else None
        self.s = s

    def output(self, g: Inputs) -> Output:
        s, derived = self.s, g.keep(self, lambda: views.build(g, self.generator, self.s))
        hidden, logits = [], []
        for view, operator in enumerate(derived.operators):  # H_P = ReLU([P X̄ W_v + b_v, P X W_x + b_x])
            virtual = derived.virtual(view, self.w_virtual, s.dropout, self.training)
            own = ops.dropout(g.x, s.dropout, self.training) @ self.w_own
            spread = ops.by_column(operator @ torch.cat([virtual, own], 1))
            hidden.append((spread + torch.cat([self.b_virtual, self.b_own])).relu_())
        h, first = self.first(hidden)  # (N, 2h)

        for view, operator in enumerate(derived.operators):  # Z_P = P H W + b
            steps = [operator @ ops.times(ops.dropout(h, s.dropout, self.training), self.w)]
            for _ in range(s.hops - 1 if view == 0 else 0):
                steps.append(operator @ steps[-1])
            logits.append(ops.by_column(sum(steps[1:], steps[0])) / len(steps) + self.b)
        z, second = self.second(logits)
        return Output(z, logits, (first, second))

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return pick(self.output(g).z, rows)

    def loss(self, g: Inputs) -> Tensor:
        out = self.output(g)
        supervised = cross_entropy(out.z[g.train], g.y_train)
        return supervised + entropy_reduction(out, self.s) if self.s.erl else supervised

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        out = self.output(g)
        columns = {
            f"{view}_weight_{layer}": pick(weight, rows)
            for layer, shares in enumerate(out.shares, 1)
            for view, weight in zip(("graph", "dsknn"), shares, strict=True)
        }
        return Prediction(ops.softmax(pick(out.z, rows)), columns=columns)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [one for one in self.parameters() if one.requires_grad]}]


def entropy_reduction(out: Output, s: Settings) -> Tensor:
    """Mixing two predictions raises entropy (Lemma 1), so pull each node towards its sharpened answer."""
    target = ops.softmax(out.z.detach() / s.tau)  # y^(1/τ), normalised

    def distance(p: Tensor) -> Tensor:
        return (p - target).square().sum() / len(target)

    loss = s.beta * distance(ops.softmax(out.z))
    if s.agreement and s.agreement_form == "distance":
        gap = ops.softmax(out.of_views[0]) - ops.softmax(out.of_views[1])
        return loss + s.agreement * (gap.square().sum(1) + 1e-12).sqrt().mean()
    if s.agreement:  # the authors' code takes exp of raw logits, where softmax was probably meant
        squash = torch.exp if s.agreement_form == "exp" else ops.softmax
        return loss + s.agreement / 4 * sum(distance(squash(z)) for z in out.of_views)
    return loss


def build(g: Inputs, s: Settings) -> DaGCN:
    return DaGCN(g, s).to(g.device)


def hidden_losses(model: DaGCN, fewer: Inputs, rows: Tensor, y: Tensor, free: list[Tensor]) -> Tensor:
    """(n,) the loss on nodes that the model did not train on, once `free` and a temperature fit them."""
    sharpness = torch.zeros((), device=fewer.device)  # or λ would be spent on undoing overconfidence

    def losses() -> Tensor:
        return -ops.log_softmax(model(fewer, rows) * sharpness.exp()).gather(1, y[:, None])[:, 0]

    fitted = [one.requires_grad_() for one in (*free, sharpness)]
    held_out.minimise(lambda: losses().mean(), fitted, len(rows))
    for one in free:
        one.requires_grad_(False)
    return losses().detach()


def fit_assembling(model: DaGCN, g: Inputs, s: Settings) -> None:
    """Not in the paper. With a share of the labels hidden, train once at λ = ½ and once on Â alone.

    Ŝ stays only if it lowers the loss on the hidden nodes by a standard error, and λ is then fitted to them.
    The trial is needed because a network that has learned to lean on both views resists a change of λ.
    """
    gates: list[Tensor] = [*model.first.parameters(), *model.second.parameters()]
    for one in gates:
        one.requires_grad_(False).zero_()
    if len(g.train) < 2 * SHARES or not s.rng:
        return
    plain = deepcopy(model)
    for layer in (plain.first, plain.second):
        layer.c[0], layer.c[1] = SHUT, -SHUT
    fewer, rows = next(held_out.folds(g, SHARES))
    for copy in (model, plain):
        fit_network(copy, fewer, replace(s, epochs=math.ceil(s.epochs / 2)))
    hidden = partial(hidden_losses, fewer=fewer, rows=rows, y=g.y[rows])
    gain = hidden(plain, free=[]) - hidden(model, free=[])
    if gain.mean() > gain.std() / len(gain) ** 0.5:
        hidden(model, free=gates)
    else:
        model.load_state_dict(plain.state_dict())


def train(g: Inputs, s: Settings) -> tuple[DaGCN, dict[str, Any]]:
    model = build(g, s)
    if model.generator is not None:
        model.generator.load_state_dict(cvae.trained_weights(g, s))
    if s.assembling == "held-out":
        fit_assembling(model, g, s)
    result = fit_network(model, g, s)
    return model, {"best_epoch": result.best_epoch, "curve": result.curve()}


FAMILY = Family(Settings, "dagcn.toml", (), lambda s: "dagcn", lambda s: ["dagcn"])
TRAINER = Trainer(__file__, FAMILY, build, train, lambda s: ["dagcn"])

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
