"""Training the experts one by one, cheapest first, within the time and the memory. One may fail alone."""

import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from common.errors import Unavailable, UserError, note, printable
from engine import devices, memory, ops, precision, tensor_files, training
from engine.inputs import Inputs
from engine.network import Network
from engine.scoring import METRICS, TINY, Prediction
from engine.training import RunState
from extensions.auto import costs
from extensions.auto.costs import Cost
from extensions.auto.edge_trees import NoGain
from extensions.auto.experts import Expert
from extensions.auto.reader import ExpertInputs, Signals

FEWEST_EPOCHS = 30  # an expert that cannot have so many is not started
LAST_EPOCHS = 4  # the time that an expert leaves to validate, and to answer for all nodes
FOR_EXPERTS, BEFORE_REFIT, WITH_REFIT = 0.9, 0.65, 0.95  # shares of the time limit
REFIT_SETTINGS = {"select": "train-loss", "metric": "accuracy", "patience": 0, "validate_every": 10**9}
STORED = ("logits", "epochs", "best_epoch", "seconds", "remark", "late")  # of a finished expert, for resuming


@dataclass
class Outcome:
    """What came of training one expert: a line of the leaderboard."""

    expert: Expert
    network: Network | None = None
    logits: Tensor = field(default_factory=torch.Tensor)  # (N, C), on the CPU
    epochs: int = 0
    best_epoch: int = 0
    seconds: float = 0.0
    remark: str = ""  # why it is missing, or trained less than its recipe says
    late: bool = False  # the time limit skipped it, or cut it short
    refitted: bool = False
    provisional: bool = False  # it lacked memory or a library, which may be there next time


class Clock:
    """The time limit, and this machine's pace beside the one that `costs` assumes."""

    def __init__(self, limit: float, state: RunState):
        self.limit, self.state, self.started = limit, state, time.perf_counter()
        self.foreseen, self.taken = 1.0, 1.0  # seconds of the experts so far

    def left(self, share: float) -> float:
        """Seconds until this share of the limit is used. Work before an interruption counts."""
        used = time.perf_counter() - self.started + self.state.earlier_seconds
        return share * self.limit - used if self.limit else math.inf

    def at_this_pace(self, seconds: float) -> float:
        return seconds * self.taken / self.foreseen


class Scheduler:
    def __init__(self, g: Inputs, s: Any):
        self.g, self.s, self.state = g, s, training.run_state
        self.seed = int(torch.randint(2**31, ()))
        self.clock = Clock(s.time_limit, self.state)
        # A metric that these labels do not allow is refused now, rather than after all the work.
        METRICS[s.metric](Prediction(torch.ones(len(g.val), g.classes, device=g.device)), g.y_val)

    def train_experts(self, experts: Sequence[Expert], signals: Signals) -> list[Outcome]:
        """Train each expert on the training labels. The outcomes are in the order given."""
        outcomes: dict[Expert, Outcome] = {}
        needs: dict[Expert, float] = {}  # the seconds foreseen up to each expert's end
        share = BEFORE_REFIT if self.s.refit else FOR_EXPERTS
        for expert, cost in self.cheapest_first(experts, signals):
            trained = sum(outcome.network is not None for outcome in outcomes.values())
            mixing = costs.of_mixing(trained + 1, self.g)
            left = self.clock.left(share) - self.clock.at_this_pace(mixing)
            if lacks_signals(expert, signals):
                cost = replace(cost, set_up=cost.set_up + costs.of_signals(self.g))
            needs[expert] = max(needs.values(), default=mixing) + cost.seconds(expert.s.epochs)
            least = cost.seconds(min(expert.s.epochs, FEWEST_EPOCHS)) if trained else 0.0  # one must start
            outcomes[expert] = self.train_expert("expert", expert, signals, cost, least, left)
            announce(f"expert {len(outcomes)} of {len(experts)}", outcomes[expert])

        # An MLP alone, or a network stopped in its first epochs, is no useful model of a graph.
        wanted = [outcomes[expert] for expert in needs if expert.method != "mlp"] or list(outcomes.values())
        starved = [outcome.expert for outcome in wanted if outcome.late and outcome.epochs < FEWEST_EPOCHS]
        if starved and not any(outcome.network and outcome.expert not in starved for outcome in wanted):
            enough = max(1.5 * self.clock.at_this_pace(needs[starved[0]]) / share, 2 * self.s.time_limit)
            raise UserError(
                f"--time-limit {self.s.time_limit:g} is too short for a useful model: even {starved[0].name} "
                f"could not train. Give --time-limit {math.ceil(enough)} or more, or leave it out."
            )
        return [outcomes[expert] for expert in experts]

    def refit(self, members: Sequence[Outcome], signals: Signals) -> None:
        """Train each again on the training and validation labels, for as many epochs as were best before.

        A member that cannot finish stays as it was.
        """
        signals = signals.with_validation_labels()
        by_recipe = {
            member.expert.changed(**REFIT_SETTINGS, epochs=max(1, member.best_epoch)): member
            for member in members
        }
        for number, (expert, cost) in enumerate(self.cheapest_first(list(by_recipe), signals), 1):
            least, left = cost.seconds(allowed_epochs(expert, cost, self.s)), self.clock.left(WITH_REFIT)
            member, new = by_recipe[expert], self.train_expert("refit", expert, signals, cost, least, left)
            announce(f"refit {number} of {len(members)}", new)
            member.seconds += new.seconds
            member.provisional = new.provisional
            if new.network and not new.late:
                member.network, member.logits, member.refitted = new.network, new.logits, True
            else:
                member.remark = joined(member.remark, f"refit {new.remark}")

    def cheapest_first(self, experts: Sequence[Expert], signals: Signals) -> list[tuple[Expert, Cost]]:
        priced = [
            (expert, costs.of(expert, ExpertInputs(signals, self.g.device, expert.s))) for expert in experts
        ]
        return sorted(priced, key=lambda pair: pair[1].seconds(pair[0].s.epochs))

    def train_expert(
        self, stage: str, expert: Expert, signals: Signals, cost: Cost, least: float, left: float
    ) -> Outcome:
        """Recall the expert from an earlier run, skip it if `least` seconds are not `left`, or train it."""
        g = ExpertInputs(signals, self.g.device, expert.s)
        seed = zlib.crc32(f"{stage} {expert.name}".encode(), self.seed)  # whoever else takes part
        folder = self.state.folder and self.state.folder / str(seed)
        if folder and (done := tensor_files.recall(folder / "done.pt", "expert")):
            if lacks_signals(expert, signals):
                signals.reader.fit_signals(signals)
            network = expert.build(g)
            network.load_state_dict(done["weights"])
            self.state.epochs += done["epochs"]
            self.state.earlier_seconds += done["seconds"]
            return Outcome(expert, network.eval(), **{key: done[key] for key in STORED})
        if skipped := self.skipped(expert, cost, least, left):
            return skipped

        start = time.perf_counter()
        deadline = start + left - self.clock.at_this_pace(LAST_EPOCHS * cost.epoch)
        log = self.state.log if len(g.val) else None
        state = RunState(folder, log=log, epochs=self.state.epochs, title=expert.name, deadline=deadline)
        with training.tracking(state), ops.seeded(seed, g.device):
            try:
                outcome = self.fit(expert, g, allowed_epochs(expert, cost, self.s))
            except Exception as error:  # any library's, or that of a user's own expert
                outcome = failure(expert, error)
        outcome.seconds = time.perf_counter() - start + state.earlier_seconds
        self.state.epochs = state.epochs
        self.state.earlier_seconds += state.earlier_seconds

        if outcome.network:
            self.clock.foreseen += cost.seconds(outcome.epochs or FEWEST_EPOCHS)
            self.clock.taken += outcome.seconds
        if outcome.network and folder:
            content = {key: getattr(outcome, key) for key in STORED}
            tensor_files.save(
                folder / "done.pt", "expert", content | {"weights": outcome.network.state_dict()}
            )
        return outcome

    def skipped(self, expert: Expert, cost: Cost, least: float, left: float) -> Outcome | None:
        free, needed = memory.available(self.g.device), self.clock.at_this_pace(least)
        if (budget := min(least, cost.seconds(FEWEST_EPOCHS)) / 2) > self.s.budget:
            return Outcome(expert, remark=f"skipped: it needs a --budget of {math.ceil(budget)}")
        if needed and left < needed:
            reason = f"it needs about {needed:.1f} s, and --time-limit leaves it {max(left, 0):.1f}"
            return Outcome(expert, remark=f"skipped: {reason}", late=True)
        if cost.bytes > free and not self.g.low_memory:  # --memory low tries regardless, as in any trainer
            reason = f"it needs about {cost.bytes / memory.GIB:.1f} GiB, and {free / memory.GIB:.1f} are free"
            return Outcome(expert, remark=f"skipped: {reason}", provisional=True)
        return None

    def fit(self, expert: Expert, g: ExpertInputs, allowed: int) -> Outcome:
        state, before = training.run_state, training.run_state.epochs
        if lacks_signals(expert, g.signals):
            g.signals.reader.fit_signals(g.signals)
        if expert.networks:
            memory.plan(g, expert.networks, expert.s, "low" if self.g.low_memory else "auto")
        network, details = expert.changed(epochs=allowed).train(g)
        epochs = state.epochs - before
        late = state.is_late() and epochs != allowed

        logits = logits_of(network, g)
        if not logits.isfinite().all():
            raise UserError("its answers are NaN")
        outcome = Outcome(expert, network, logits, epochs, details.get("best_epoch", allowed), late=late)
        if late:
            outcome.remark = "cut short by --time-limit"
        elif epochs == allowed < expert.s.epochs:
            outcome.remark = f"cut to {allowed} epochs by --budget"
        return outcome


def lacks_signals(expert: Expert, signals: Signals) -> bool:
    """Must the components and the structure be made first? The first expert to read them pays for that."""
    return expert.reads_labels and not signals.reader.has_signals


def allowed_epochs(expert: Expert, cost: Cost, s: Any) -> int:
    return min(expert.s.epochs, max(FEWEST_EPOCHS, int(s.budget / cost.epoch)))


@torch.no_grad()
def logits_of(network: Network, g: ExpertInputs) -> Tensor:
    with precision.using("float32", g.device):
        return network.eval().predict(g).probabilities.clamp_min(TINY).log().cpu()


def failure(expert: Expert, error: Exception) -> Outcome:
    if isinstance(error, TimeoutError):
        return Outcome(expert, remark="skipped: --time-limit came before its answer", late=True)
    if isinstance(error, NoGain):
        return Outcome(expert, remark=f"skipped: {error}")
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    of_the_machine = isinstance(error, ImportError | MemoryError | OSError | Unavailable)
    provisional = of_the_machine or (isinstance(error, RuntimeError) and devices.ran_out_of_memory(error))
    return Outcome(expert, remark=f"failed: {printable(cause)[:200]}", provisional=provisional)


def joined(*remarks: str) -> str:
    return "; ".join(filter(None, remarks))


def announce(turn: str, outcome: Outcome) -> None:
    seconds = f"{outcome.seconds:.1f} s" if outcome.network else ""
    note(f"  {turn}, {outcome.expert.name}: {joined(seconds, outcome.remark)}")
