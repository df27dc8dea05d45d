"""Mowst: a weak MLP and a strong GNN, mixed by the MLP's confidence (Zeng et al., ICLR 2024).

    python train_mowst.py --dataset amherst41 --strong gcn --variant star

in-turn   Mowst, the default: minimise Eq. 1 over one expert at a time (Algorithm 2); answer by Algorithm 1
joint     minimise Eq. 1 over everything at once; answer by Algorithm 1
star      Mowst*: minimise Eq. 3 over everything at once; answer with the mixture

By default the experts are first trained alone, as in the authors' code. The default gate's form, undoing a
turn that gains nothing, and `--fall-back` are ours. So are three more variants, which end this file:

held-out  train the experts apart, and fit the gate by Eq. 3 on nodes that they did not train on
alone     a control: the GNN's pretraining and turns, with no MLP beside it
average   a control: the mean of experts that were trained apart

The experts are in models.py, and c = G(D(p)) in confidence.py. Eq. 40, for more than two experts, is in the
paper's Appendix C.2. In the code, g is the graph, s the settings, and `rows` some nodes (None: all of them).
Shapes: M experts (2 in the experiments), n nodes, C classes. (The paper's n is classes, its C confidence.)
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from baselines import MODELS
from baselines.settings import BaselineSettings
from common.errors import UserError, note, run_script
from common.settings import flag, listed, setting
from confidence import Confidence, GateSettings, mixing_weights
from data.graph import Graph
from engine import cli, ops
from engine.inputs import Inputs
from engine.network import Network, cached_first_layers, require_weights_read
from engine.scoring import METRICS, TINY, Prediction, one_hot_best
from engine.trainer import Trainer
from engine.training import WORST, Details, FitResult, Optimiser, Phase, TrainSettings, curve, optimiser_for
from extensions import fallback, frozen_experts, held_out_gate, routing_curve, traces

OUR_VARIANTS = ("held-out", "alone", "average")


# These defaults are the preset `general`. paper/mowst.toml adapts them to the other variants, and holds the
# authors' settings. A run names any default that its preset replaced.
@dataclass(frozen=True)
class Settings(TrainSettings, GateSettings, BaselineSettings):
    hidden: int = 64
    layers: int = 2
    dropout: float = 0.5
    input_dropout: float = 0.2
    lr: float = 0.03  # at lower rates a turn ends before the gate has moved
    weight_decay: float = 5e-4
    epochs: int = 500
    patience: int = 100

    variant: str = setting("in-turn", "how to train and answer", ("in-turn", "joint", "star", *OUR_VARIANTS))
    strong: str = setting("gcn", "the strong expert, beside an MLP", frozen_experts.EXPERTS)
    experts: str = setting("", "all experts, weakest first, such as mlp,sgc,gcn (Eq. 40); replaces --strong")
    rounds: int = setting(20, "most rounds of Algorithm 2", least=1)
    round_patience: int = setting(1, "stop after this many rounds without a gain", least=1)
    trace: bool = setting(False, "record the confidence through training or, in turns, how embeddings move")

    # These are in the authors' code, and not in their paper.
    mix: str = setting(
        "probabilities", "what Mowst* mixes; Eq. 3 has probabilities", ("probabilities", "logits")
    )
    frozen_dropout: bool = setting(False, "in turns, leave the frozen experts in training mode")
    # Beside a pretrained GNN, an untrained MLP's confidence falls to 0, and it then gets no gradient.
    pretrain: str = setting("both", "the experts that first train alone", ("none", "weak", "strong", "both"))
    pretrain_lr: float = setting(0.01, "learning rate of pretraining", most=1e6)
    pretrain_dropout: float = setting(0.5, "dropout rate of pretraining", most=0.99)
    pretrain_select: str = setting("score", "--select for pretraining", ("score", "loss", "train-loss"))

    # These are ours.
    fall_back: bool = setting(True, "end as one pretrained expert alone, if that validates better (ours)")
    expert_settings: str = setting("", "for experts with a loss of their own, such as dagcn.hops=4 (ours)")
    folds: int = setting(3, "shares of the training nodes that the held-out variant hides in turn", least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_settings(self)

    @property
    def all_names(self) -> list[str]:
        return [name.strip() for name in self.experts.split(",")] if self.experts else ["mlp", self.strong]

    @property
    def names(self) -> list[str]:
        """The names of the experts that take part, weakest first."""
        return self.all_names[-1:] if self.variant == "alone" else self.all_names

    def is_pretrained(self, m: int) -> bool:
        role = "strong" if m == len(self.names) - 1 else "weak"
        return self.pretrain in (role, "both")


# ---- The model (Section 2) ----


@dataclass(frozen=True)
class ExpertOutput:
    log_p: Tensor  # (n, C) the expert's log-probabilities
    c: Tensor  # (n,) its confidence


class Mowst(Network):
    """Experts, and a confidence for each but the last. VARIANTS gives the loss and the way to answer."""

    def __init__(self, g: Inputs, s: Settings):
        super().__init__()
        self.s = s
        self.variant = VARIANTS[s.variant]
        self.experts: Any = nn.ModuleList(frozen_experts.build_expert(name, g, s) for name in s.names)
        self.confidences = nn.ModuleList(self.variant.confidence(g, s) for _ in s.names[:-1])
        self.frozen: dict[int, Callable[[Tensor | None], ExpertOutput]] = {}  # set during another's turn

    def expert_output(self, m: int, g: Inputs, rows: Tensor | None) -> ExpertOutput:
        log_p = ops.log_softmax(self.experts[m](g, rows))
        if m == len(self.confidences):  # the strongest takes whatever is left: c_M = 1
            return ExpertOutput(log_p, log_p.new_ones(len(log_p)))
        return ExpertOutput(log_p, self.confidences[m](log_p.exp(), g, rows))

    def outputs(self, g: Inputs, rows: Tensor | None) -> list[ExpertOutput]:
        return [
            self.frozen[m](rows) if m in self.frozen else self.expert_output(m, g, rows)
            for m in range(len(self.experts))
        ]

    def loss(self, g: Inputs) -> Tensor:
        return self.variant.loss(self.outputs(g, g.train), g.y_train, self.s)

    def loss_and_score(self, g: Inputs, rows: Tensor, y: Tensor, metric: str) -> tuple[Tensor, Tensor]:
        """What the best epoch is chosen by."""
        outputs = self.outputs(g, rows)
        loss = self.variant.loss(outputs, y, self.s)
        return loss, METRICS[metric](self.variant.answer(outputs, self.s), y)

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        """The answer, with the first expert's c, the likeliest expert's number and each expert's own p."""
        outputs = self.outputs(g, rows)
        tau = mixing_weights([output.c for output in outputs])
        columns = {"confidence": tau[0], "expert": tau.max(0).indices}
        parts = {f"{m + 1}-{name}": outputs[m].log_p.exp() for m, name in enumerate(self.s.names)}
        return replace(self.variant.answer(outputs, self.s), columns=columns, parts=parts)

    def parameter_groups(self, only: int | None = None) -> list[dict[str, Any]]:
        """The optimiser's groups: of everything, or of one expert with its gate."""
        part = slice(None) if only is None else slice(only, only + 1)
        groups = [group for expert in self.experts[part] for group in expert.parameter_groups()]
        if gates := list(self.confidences[part].parameters()):
            groups.append({"params": gates})
        return groups

    def embeddings(self, g: Inputs) -> Tensor:
        """The strong expert's last hidden layer, which `--trace` follows."""
        return self.experts[-1].embeddings(g)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        """The answer as logits, for other programs. A run does not call this."""
        return self.predict(g, rows).probabilities.clamp_min(TINY).log()


def weighted_sum(outputs: list[ExpertOutput], values: list[Tensor]) -> Tensor:
    """(n, C) Σ_m τ_m value_m. For two experts: c value + (1 - c) value'."""
    tau = mixing_weights([output.c for output in outputs])  # (M, n)
    total = values[0] * tau[0, :, None]
    for m in range(1, len(values)):
        total = total + values[m] * tau[m, :, None]
    return total


# ---- The losses ----


def loss_eq1(outputs: list[ExpertOutput], y: Tensor, s: Settings) -> Tensor:
    """Eq. 1, a mixture of losses: c ℓ + (1 - c) ℓ'. With more experts it is Eq. 40: Σ_m τ_m ℓ_m."""
    tau = mixing_weights([output.c for output in outputs])  # (M, n)
    losses = torch.stack([-output.log_p.gather(1, y[:, None])[:, 0] for output in outputs])  # (M, n)
    return (tau * losses).sum(0).mean()


def mixture(outputs: list[ExpertOutput], s: Settings) -> Tensor:
    """(n, C) q = c p + (1 - c) p', for `--variant star`. The authors' code mixes the logits instead."""
    if s.mix == "logits":
        return ops.softmax(weighted_sum(outputs, [output.log_p for output in outputs]))
    return weighted_sum(outputs, [output.log_p.exp() for output in outputs])


def loss_eq3(outputs: list[ExpertOutput], y: Tensor, s: Settings) -> Tensor:
    """Eq. 3, for `--variant star`: -ln q[y], the loss of the mixture. It is at most Eq. 1 (Prop. 2.5)."""
    q = mixture(outputs, s)
    return -q.gather(1, y[:, None]).clamp_min(TINY).log().mean()


# ---- Inference ----


def answer_by_algorithm1(outputs: list[ExpertOutput], s: Settings) -> Prediction:
    """Algorithm 1: the MLP answers with chance c, and otherwise the GNN does.

    We keep the chance of each answer, so the expected accuracy needs no sampling. routing.py does draw.
    """
    probabilities = weighted_sum(outputs, [output.log_p.exp() for output in outputs])
    chances = weighted_sum(outputs, [one_hot_best(output.log_p) for output in outputs])
    return Prediction(probabilities, chances)


def answer_by_mixture(outputs: list[ExpertOutput], s: Settings) -> Prediction:
    """`--variant star` answers argmax q, as it was trained. The authors' code scores mixed probabilities."""
    return Prediction(mixture(outputs, s))


# ---- Training ----


def train(g: Inputs, s: Settings) -> tuple[Mowst, Details]:
    """A whole run: the experts train alone, and then together as the variant says."""
    model = build(g, s)
    pretrain(model, g, s)
    if not any(weight.requires_grad for weight in model.parameters()):  # frozen experts under a fixed gate
        return model, {}
    if s.fall_back:  # ours: the same training, which is then compared with each expert alone
        return model, fallback.train(model, g, s)
    return model, model.variant.train(model, g, s)


def build(g: Inputs, s: Settings) -> Mowst:
    model = VARIANTS[s.variant].model(g, s)
    if s.fall_back:
        fallback.allow(model)
    return model.to(g.device)


def train_phase(
    name: str, model: Network, optimiser: Optimiser, g: Inputs, s: Settings, **options: Any
) -> FitResult:
    """The loop of pretraining, of each turn and of joint training."""
    phase = Phase(name, model, optimiser, g, s, **options)  # early stopping, logs and resuming

    @phase.replayable
    def step() -> Tensor:
        optimiser.zero_grad()
        loss = model.loss(g)  # Eq. 1 or Eq. 3; in pretraining, one expert's cross-entropy
        loss.backward()
        optimiser.step()
        return loss.detach()

    @phase.replayable
    @torch.no_grad()
    def validate() -> tuple[Tensor, Tensor]:
        return model.loss_and_score(g, phase.rows, phase.y, s.metric)

    for epoch in phase.epochs():
        model.train()
        train_loss = step()
        if phase.validates(epoch):
            model.eval()
            val_loss, val_score = validate()
            phase.record(train_loss, val_loss, val_score)
    return phase.restore_best()


def pretrain(model: Mowst, g: Inputs, s: Settings) -> None:
    """Train experts alone first. Not in the paper, but in 11 of the authors' 12 GCN and SAGE settings."""
    if s.variant != "held-out":  # ours: that variant's experts train only here, with --lr and --dropout
        s = replace(s, lr=s.pretrain_lr, dropout=s.pretrain_dropout, select=s.pretrain_select)
    for m, (name, expert) in enumerate(zip(s.names, model.experts, strict=True)):
        if isinstance(expert, frozen_experts.FrozenExpert):  # ours: DaGCN, say, which has a loss of its own
            expert.learn(g)
        elif s.is_pretrained(m):
            twin = MODELS[name](g, s).to(g.device)  # it has pretraining's dropout
            optimiser = optimiser_for(twin.parameter_groups(), s)
            train_phase(f"pretraining of {name}", twin, optimiser, g, s)
            expert.load_state_dict(twin.state_dict())


def train_in_turns(model: Mowst, g: Inputs, s: Settings) -> Details:
    """Algorithm 2, weakest expert first, until `round_patience` rounds bring no gain on validation."""
    groups = {m: model.parameter_groups(only=m) for m in range(len(model.experts))}
    optimisers = {m: optimiser_for(groups[m], s) for m in groups if groups[m]}
    first_embedding = traces.embedding(model, g) if s.trace else None
    best, best_round, turns = WORST, 0, []
    for current_round in range(1, s.rounds + 1):
        for m, optimiser in optimisers.items():
            turn = train_one_expert(model, m, g, s, optimiser, best)
            turns.append(turn)
            if turn.val_key > best:
                best, best_round = turn.val_key, current_round
        if current_round - best_round >= s.round_patience:
            break

    details = {"rounds": current_round, "best_round": best_round, "curve": curve(turns)}
    if first_embedding is not None:
        details["moves"] = traces.moves(model, g, first_embedding)
    return details


def train_one_expert(
    model: Mowst, m: int, g: Inputs, s: Settings, optimiser: Optimiser, best_so_far: tuple[float, float]
) -> FitResult:
    """One turn: minimise the loss over expert m and its gate, with the other experts frozen.

    Algorithm 2 trains until convergence. We stop on validation, and undo a turn that does not beat
    `best_so_far`, gate included. The authors' code keeps the last gate.
    """
    model.frozen = {other: freeze(model, other, g, s) for other in range(len(model.experts)) if other != m}
    with cached_first_layers([model.experts[other] for other in model.frozen]):  # only for speed
        turn = train_phase(f"turn of {s.names[m]}", model, optimiser, g, s, best_so_far=best_so_far)
    model.frozen = {}
    return turn


def freeze(model: Mowst, m: int, g: Inputs, s: Settings) -> Callable[[Tensor | None], ExpertOutput]:
    """Expert m's output as a function of the rows, with no gradient."""
    output: Callable[[Tensor | None], ExpertOutput] = torch.no_grad()(partial(model.expert_output, m, g))
    if not s.frozen_dropout:  # without dropout it is a constant, so it is computed now and remembered
        model.eval()
        output = cache(output)
        output(g.train)
        output(g.val)
    return output


def train_jointly(model: Mowst, g: Inputs, s: Settings) -> Details:
    """`--variant star` and `--variant joint`: minimise the loss over all experts and gates at once."""
    optimiser = optimiser_for(model.parameter_groups(), s)
    probe = traces.confidence_histogram if s.trace else None
    return train_phase("mixture", model, optimiser, g, s, probe=probe).details()


@dataclass(frozen=True)
class Variant:
    loss: Callable[[list[ExpertOutput], Tensor, Settings], Tensor]
    train: Callable[[Any, Inputs, Settings], Details]
    answer: Callable[[list[ExpertOutput], Settings], Prediction]
    model: type[Mowst] = Mowst
    confidence: Callable[[Inputs, Settings], nn.Module] = Confidence


VARIANTS = {
    "in-turn": Variant(loss_eq1, train_in_turns, answer_by_algorithm1),
    "joint": Variant(loss_eq1, train_jointly, answer_by_algorithm1),
    "star": Variant(loss_eq3, train_jointly, answer_by_mixture),
}


# ======== The paper ends here. The rest adds our variants, and tells the command line about Mowst. ========


class HeldOutMowst(Mowst):
    """Each expert has a temperature too. Without one, an overconfident expert drowns a better one."""

    def __init__(self, g: Inputs, s: Settings):
        super().__init__(g, s)
        self.sharpness = nn.Parameter(torch.zeros(len(self.experts)))  # -ln of the temperatures

    def expert_output(self, m: int, g: Inputs, rows: Tensor | None) -> ExpertOutput:
        logits = self.experts[m](g, rows)
        return self.from_logits(m, logits, held_out_gate.gate_signals(self, m, g, rows), g, rows)

    def from_logits(self, m: int, z: Tensor, signals: Tensor, g: Inputs, rows: Tensor | None) -> ExpertOutput:
        """As for Mowst, but c = G([D(p), signals])."""
        log_p = ops.log_softmax(z * self.sharpness[m].exp())
        if m == len(self.confidences):
            return ExpertOutput(log_p, log_p.new_ones(len(log_p)))
        confidence: Any = self.confidences[m]
        gate_inputs = torch.cat([confidence.dispersion(log_p.exp()), signals])
        return ExpertOutput(log_p, confidence.gate(gate_inputs, g, rows))


class EqualShare(nn.Module):
    """The confidence of `--variant average`: 1 / M."""

    def __init__(self, g: Inputs, s: Settings):
        super().__init__()
        self.share = 1 / len(s.names)

    def forward(self, p: Tensor, g: Inputs, rows: Tensor | None) -> Tensor:
        return p.new_full(p.shape[:1], self.share)


def answer_by_mean(outputs: list[ExpertOutput], s: Settings) -> Prediction:
    return Prediction(torch.stack([output.log_p.exp() for output in outputs]).mean(0))


VARIANTS |= {
    "held-out": Variant(
        loss_eq3, partial(held_out_gate.fit_gates, pretrain=pretrain), answer_by_mixture, model=HeldOutMowst
    ),
    "alone": Variant(loss_eq1, train_in_turns, answer_by_mean),
    "average": Variant(loss_eq1, lambda model, g, s: {}, answer_by_mean, confidence=EqualShare),
}


def check_settings(s: Settings) -> None:
    if len(s.all_names) < 2 or not all(name in frozen_experts.EXPERTS for name in s.all_names):
        choices = listed(frozen_experts.EXPERTS)
        raise UserError(f"--experts takes two or more of {choices} with commas, not {s.experts!r}.")
    if s.gate_signals and (s.variant, s.gate) != ("held-out", "logistic"):
        raise UserError("--gate-signals needs --variant held-out and --gate logistic. Give both.")
    if s.weighted:  # DaGCN reads the weights as GCN does
        require_weights_read(
            {name: frozen_experts.EXPERTS["gcn" if name == "dagcn" else name] for name in s.names}
        )
    if s.trace and s.variant in OUR_VARIANTS:
        raise UserError(f"--variant {s.variant} has no gate to trace. Use --variant star or in-turn.")
    if s.variant in ("held-out", "average"):  # whose experts have no other training
        object.__setattr__(s, "pretrain", "both")
        object.__setattr__(s, "fall_back", False)


def method_name(s: Settings) -> str:
    """The name in records: mowst-gcn, mowst-joint-sage, mowst-star-mlp+sgc+gcn."""
    variant = "" if s.variant == "in-turn" else f"{s.variant}-"
    experts = s.all_names[1:] if s.all_names[:-1] == ["mlp"] else s.all_names
    return f"mowst-{variant}{'+'.join(experts)}"


def with_implied_variant(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The flags given, with --variant held-out if one of them belongs to that variant alone."""
    only_held_out = given.get("gate_signals") or "folds" in given or given.get("gate") == "logistic"
    return {"variant": "held-out", **given} if only_held_out else given


def ignored_settings(s: Settings) -> tuple[str, ...]:
    pretraining = ("pretrain", "pretrain_lr", "pretrain_dropout", "pretrain_select")
    in_turns = ("rounds", "round_patience", "frozen_dropout")
    return {"held-out": (*pretraining, *in_turns, "fall_back"), "average": ("fall_back",)}.get(s.variant, ())


def finalise(s: Settings, graph: Graph, given: Mapping[str, Any]) -> Settings:
    """Warn of flags that have no effect, and write out the settings of experts with a loss of their own."""
    if ignored := [flag(name) for name in ignored_settings(s) if name in given]:
        note(f"warning: --variant {s.variant} ignores {', '.join(ignored)}.")
    for name in filter(frozen_experts.has_own_loss, s.names):
        note(f"{name} has a loss of its own, so it trains apart, by --expert-settings, and is then frozen")
    return replace(s, expert_settings=frozen_experts.in_full(s.expert_settings, s.names, graph, given))


def preliminary_phases(s: Settings) -> int:
    """How many phases a search must not prune by: their scores are one expert's, not the mixture's."""
    if s.variant == "held-out" or any(map(frozen_experts.has_own_loss, s.names)):
        return sys.maxsize
    return sum(map(s.is_pretrained, range(len(s.names))))


TRAINER = Trainer(
    script=__file__,
    settings_class=Settings,
    build=build,
    train=train,
    method_name=method_name,
    method_fields=("variant", "strong", "experts"),
    preset_file="mowst.toml",
    preset_sections=lambda s: ["all", s.variant, s.names[-1]],
    networks=lambda s: [MODELS[name] for name in s.names if not frozen_experts.has_own_loss(name)],
    implied=with_implied_variant,
    finalise=finalise,
    nested_settings=lambda s: list(frozen_experts.own_settings(s.expert_settings, s.names).values()),
    ignored_settings=ignored_settings,
    preliminary_phases=preliminary_phases,
    routing=routing_curve.sweep,
    summary=traces.gate_summary,
)

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
