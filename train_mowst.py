"""Mowst: a weak MLP and a strong GNN, mixed by the MLP's confidence (Zeng et al., ICLR 2024).

    python train_mowst.py --dataset amherst41 --strong gcn --variant star

in-turn   Algorithm 2: minimise Eq. 1 over one expert at a time; answer by Algorithm 1
joint     minimise Eq. 1 over everything at once; answer by Algorithm 1
star      Mowst*: minimise Eq. 3 over everything at once; answer with the mixture

Three more are not in the paper. The first is the default on a new graph, and the others are controls:

held-out  train the experts apart; fit the gate by Eq. 3 where they did not train (held_out.py)
alone     the GNN's pretraining and turns, with no MLP beside it
average   the mean of experts that were trained apart

Shapes: M experts, n nodes, C classes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import cli
import held_out
import ops
import routing_curve
import traces
from confidence import Confidence, Gating, mixing_weights
from data.graph import Graph
from errors import UserError, run_script
from experts import EXPERTS, Apart, own_settings, spelled_out
from inputs import Inputs
from layers import Network
from models import MODELS
from presets import Family
from runner import Trainer
from scoring import METRICS, TINY, Prediction, one_hot_best
from settings import setting
from training import WORST, Schedule, fit, fit_network, optimiser_for

CONTROLS = ("alone", "average")
VARIANTS = ("in-turn", "joint", "star", "held-out", *CONTROLS)


@dataclass(frozen=True)
class Settings(Schedule, Gating):
    variant: str = setting("star", "how to train and answer", VARIANTS)
    strong: str = setting("gcn", "the strong expert, beside an MLP", EXPERTS)
    experts: str = setting("", "all experts, weakest first, such as mlp,sgc,gcn (Eq. 40); replaces --strong")
    expert_settings: str = setting("", "for experts with a loss of their own, such as dagcn.hops=4")
    mix: str = setting(
        "probabilities", "what Mowst* mixes; Eq. 3 mixes probabilities", ("probabilities", "logits")
    )
    pretrain: str = setting(
        "none", "experts first trained alone (not in the paper)", ("none", "weak", "strong", "both")
    )
    pretrain_lr: float = setting(0.01, "learning rate of pretraining", most=1e6)
    pretrain_dropout: float = setting(0.5, "dropout rate of pretraining", most=0.99)
    pretrain_select: str = setting("score", "--select for pretraining", ("score", "loss", "train-loss"))
    rounds: int = setting(20, "most rounds of turns", least=1)
    round_patience: int = setting(2, "stop after this many rounds without a gain", least=1)
    frozen_dropout: bool = setting(False, "leave frozen experts in training mode, as the authors' code does")
    folds: int = setting(3, "shares of the training nodes that the held-out variant hides in turn", least=2)
    trace: bool = setting(False, "record the confidence through training or, in turns, how embeddings move")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.listed) < 2 or not set(self.listed) <= set(EXPERTS):
            raise UserError(
                f"--experts takes two or more of {', '.join(EXPERTS)} with commas, not {self.experts!r}."
            )
        if self.gate_features and self.gate != "network":
            raise UserError(
                f"the {self.gate} gate reads no features. Use --gate network or --no-gate-features."
            )
        if self.gate_signals and not (self.held_out and self.gate == "logistic"):
            raise UserError("--gate-signals needs --variant held-out and --gate logistic. Give both.")
        if self.trace and self.variant in ("held-out", *CONTROLS):
            raise UserError(f"--variant {self.variant} has no gate to trace. Use --variant star or in-turn.")
        if self.variant in ("held-out", "average"):  # whose experts have no other training
            object.__setattr__(self, "pretrain", "both")

    @property
    def listed(self) -> list[str]:
        return [name.strip() for name in self.experts.split(",")] if self.experts else ["mlp", self.strong]

    @property
    def names(self) -> list[str]:
        """The experts that take part."""
        return self.listed[-1:] if self.variant == "alone" else self.listed

    @property
    def held_out(self) -> bool:
        return self.variant == "held-out"

    @property
    def idle(self) -> tuple[str, ...]:
        """The settings that this variant ignores."""
        return held_out.IDLE if self.held_out else ()

    @cached_property
    def apart(self) -> dict[str, Any]:
        """The settings of each expert that trains by a loss of its own."""
        return own_settings(self.expert_settings, self.names)

    @property
    def routes(self) -> bool:
        """Is there a gate that can send a node to one expert, with no pass over the whole graph?"""
        return not (self.variant in CONTROLS or self.gate_signals or self.apart)


@dataclass(frozen=True)
class Opinion:
    """What one expert says about some nodes."""

    log_p: Tensor  # (n, C)
    c: Tensor | None  # (n,) its confidence; the last expert needs none


def weights(opinions: list[Opinion]) -> Tensor:
    """(M, n) τ, each expert's share of each node. For two experts it is (c, 1 - c)."""
    if confidences := [one.c for one in opinions if one.c is not None]:
        return mixing_weights(confidences)
    return opinions[0].log_p.new_full((len(opinions), len(opinions[0].log_p)), 1 / len(opinions))  # a control


def weighted(tau: Tensor, parts: list[Tensor]) -> Tensor:
    """(n, C) Σ_m τ_m part_m."""
    first, *rest = (part * share[:, None] for share, part in zip(tau, parts, strict=True))
    return sum(rest, first)


def mixture(opinions: list[Opinion], s: Settings) -> Tensor:
    """(n, C) q of Eq. 3. We score as we train; the authors train on logits but score probabilities."""
    if s.mix == "logits" and s.variant in ("star", "held-out"):
        return ops.softmax(weighted(weights(opinions), [one.log_p for one in opinions]))
    return weighted(weights(opinions), [one.log_p.exp() for one in opinions])


def objective(opinions: list[Opinion], y: Tensor, s: Settings) -> Tensor:
    if s.variant in ("star", "held-out"):  # Eq. 3: -ln q[y]
        return -mixture(opinions, s).gather(1, y[:, None]).clamp_min(TINY).log().mean()
    losses = torch.stack([-one.log_p.gather(1, y[:, None])[:, 0] for one in opinions])  # (M, n)
    return (weights(opinions) * losses).sum(0).mean()  # Eq. 1 and Eq. 40: Σ_m τ_m ℓ_m


def answer(opinions: list[Opinion], s: Settings) -> Prediction:
    """Algorithm 1 lets expert m answer with chance τ_m, so its expected score needs no sampling."""
    if s.variant not in ("in-turn", "joint"):
        return Prediction(mixture(opinions, s))
    chances = weighted(weights(opinions), [one_hot_best(one.log_p) for one in opinions])
    return Prediction(mixture(opinions, s), chances)


class Mowst(Network):
    def __init__(self, g: Inputs, s: Settings):
        super().__init__()
        self.experts: Any = nn.ModuleList(
            Apart(name, g, s.apart[name]) if name in s.apart else MODELS[name](g, s) for name in s.names
        )
        gated = [] if s.variant in CONTROLS else s.names[:-1]
        self.confidences: Any = nn.ModuleList(Confidence(g, s) for _ in gated)
        # -ln of each expert's temperature. Without it, an overconfident expert drowns a better one.
        self.sharpness = nn.Parameter(torch.zeros(len(s.names))) if s.held_out else None
        self.s = s

    def weigh(self, m: int, z: Tensor, signals: Tensor | None, g: Inputs, rows: Tensor | None) -> Opinion:
        """From expert m's (n, C) logits."""
        log_p = ops.log_softmax(z if self.sharpness is None else z * self.sharpness[m].exp())
        gated = m < len(self.confidences)
        return Opinion(log_p, self.confidences[m](log_p.exp(), g, rows, signals) if gated else None)

    def opinion(self, m: int, g: Inputs, rows: Tensor | None) -> Opinion:
        return self.weigh(m, self.experts[m](g, rows), held_out.heard(self, m, g, rows), g, rows)

    def opinions(self, g: Inputs, rows: Tensor | None) -> list[Opinion]:
        return [self.opinion(m, g, rows) for m in range(len(self.experts))]

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return mixture(self.opinions(g, rows), self.s).clamp_min(TINY).log()

    def loss(self, g: Inputs) -> Tensor:
        return objective(self.opinions(g, g.train), g.y_train, self.s)

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        opinions = self.opinions(g, rows)
        tau, names = weights(opinions), [f"{m + 1}-{name}" for m, name in enumerate(self.s.names)]
        columns = {"confidence": tau[0], "expert": tau.max(0).indices}  # the likeliest expert's number
        parts = {name: one.log_p.exp() for name, one in zip(names, opinions, strict=True)}
        return replace(answer(opinions, self.s), columns=columns, parts=parts)

    def parameter_groups(self, only: int | None = None) -> list[dict[str, Any]]:
        """Of everything, or of one expert with its gate."""
        part = slice(None) if only is None else slice(only, only + 1)
        gates = list(self.confidences[part].parameters())
        groups = [group for expert in self.experts[part] for group in expert.parameter_groups()]
        return [*groups, {"params": gates}] if gates else groups


def judged(opinions: list[Opinion], y: Tensor, s: Settings) -> tuple[Tensor, Tensor]:
    return objective(opinions, y, s), METRICS[s.metric](answer(opinions, s), y)


def pretrain(model: Mowst, g: Inputs, s: Settings) -> None:
    """Not in the paper, but in 11 of the authors' 12 GCN and SAGE settings."""
    alone = replace(s, lr=s.pretrain_lr, dropout=s.pretrain_dropout, select=s.pretrain_select)
    alone = s if s.held_out else alone  # there, this is the experts' only training
    for m, name in enumerate(s.names):
        if name in s.apart:
            model.experts[m].learn(g)
        elif s.pretrain in ("both", "strong" if m == len(s.names) - 1 else "weak"):
            network = MODELS[name](g, alone).to(g.device)
            fit_network(network, g, alone)
            model.experts[m].load_state_dict(network.state_dict())


def train_together(model: Mowst, g: Inputs, s: Settings) -> dict[str, Any]:
    optimiser = optimiser_for(model.parameter_groups(), s)

    def judge(rows: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return judged(model.opinions(g, rows), y, s)

    probe = traces.confidence_histogram if s.trace else None
    result = fit(model, g, s, optimiser, partial(model.loss, g), judge, probe=probe)
    return {"best_epoch": result.best_epoch, "curve": result.curve()}


def train_in_turns(model: Mowst, g: Inputs, s: Settings) -> dict[str, Any]:
    """Algorithm 2, weakest expert first. A turn that does not beat the best so far is undone.

    A gate is restored with its expert; the authors' code pairs the last gate with the best experts.
    """
    groups = {m: model.parameter_groups(m) for m in range(len(s.names))}
    optimisers = {m: optimiser_for(own, s) for m, own in groups.items() if own}
    merit, best_round = WORST, 0
    start = traces.embedding(model.experts[-1], g) if s.trace else None
    for number in range(1, s.rounds + 1):
        for m, optimiser in optimisers.items():
            before, merit = merit, turn(model, m, g, s, optimiser, merit)
            best_round = number if merit > before else best_round
        if number - best_round >= s.round_patience:
            break
    moves = {} if start is None else {"moves": traces.moves(model, g, start)}
    return {"rounds": number, "best_round": best_round, **moves}


def turn(model: Mowst, m: int, g: Inputs, s: Settings, optimiser: Any, to_beat: Any) -> tuple[float, float]:
    """Minimise Eq. 1 over expert m and its gate. The others are frozen, so they are asked only once."""
    with torch.no_grad():
        frozen = {id(rows): model.eval().opinions(g, rows) for rows in (g.train, g.val)}

    def opinions(rows: Tensor) -> list[Opinion]:
        said = []
        for other, opinion in enumerate(frozen[id(rows)]):
            if other == m or s.frozen_dropout:
                with torch.set_grad_enabled(other == m and model.training):
                    opinion = model.opinion(other, g, rows)
            said.append(opinion)
        return said

    def loss() -> Tensor:
        return objective(opinions(g.train), g.y_train, s)

    return fit(model, g, s, optimiser, loss, lambda rows, y: judged(opinions(rows), y, s), to_beat).merit


def build(g: Inputs, s: Settings) -> Mowst:
    return Mowst(g, s).to(g.device)


def pretrained(g: Inputs, s: Settings) -> Mowst:
    pretrain(model := build(g, s), g, s)
    return model


def train(g: Inputs, s: Settings) -> tuple[Mowst, dict[str, Any]]:
    model = pretrained(g, s)
    if s.held_out:
        return model, held_out.fit_gates(model, g, partial(pretrained, s=s), partial(objective, s=s))
    if s.variant == "average" or not model.parameter_groups():
        return model, {}
    return model, (train_in_turns if s.variant in ("in-turn", "alone") else train_together)(model, g, s)


def method(s: Settings) -> str:
    """mowst-gcn, mowst-joint-sage, mowst-star-mlp+sgc+gcn."""
    variant = "" if s.variant == "in-turn" else f"{s.variant}-"
    return f"mowst-{variant}" + (s.listed[1] if s.listed[:-1] == ["mlp"] else "+".join(s.listed))


def complete(s: Settings, graph: Graph, flags: Mapping[str, Any], out: Path) -> Settings:
    if s.held_out:
        held_out.warn_of_idle(flags)
    return replace(s, expert_settings=spelled_out(s.expert_settings, s.names, graph, flags, out))


def estimated(s: Settings) -> list[str]:
    """The networks that the memory estimate covers: those that Mowst's own settings describe."""
    return [name for name in s.names if name not in s.apart]


FAMILY = Family(
    Settings,
    "mowst.toml",
    ("variant", "strong", "experts"),
    method,
    lambda s: ["all", s.variant, s.names[-1]],
    complete,
)
TRAINER = Trainer(__file__, FAMILY, build, train, estimated, routing_curve.sweep)

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
