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
from extensions.auto.experts import Expert
from extensions.auto.reader import Seen, Signals

FEWEST_EPOCHS = 30  # an expert that cannot have so many is not started
LAST_EPOCHS = 4  # the time that an expert leaves to validate, and to answer for all nodes
FOR_EXPERTS, BEFORE_REFIT, WITH_REFIT = 0.9, 0.65, 0.95  # shares of the time limit
BLIND = {"select": "train-loss", "metric": "accuracy", "patience": 0, "validate_every": 10**9}  # for a refit
STORED = ("logits", "epochs", "best_epoch", "seconds", "remark", "late")  # of a finished expert, for resuming


@dataclass
class Entry:
    """One line of the leaderboard."""

    expert: Expert
    network: Network | None = None
    logits: Tensor = field(default_factory=torch.Tensor)  # (N, C), on the CPU
    epochs: int = 0
    best_epoch: int = 0
    seconds: float = 0.0
    remark: str = ""  # why it is missing, or trained less than its recipe says
    late: bool = False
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

    def here(self, seconds: float) -> float:
        return seconds * self.taken / self.foreseen


class Contest:
    def __init__(self, g: Inputs, s: Any):
        self.g, self.s, self.state = g, s, training.run_state
        self.seed = int(torch.randint(2**31, ()))
        self.clock = Clock(s.time_limit, self.state)
        # A metric that these labels do not allow is refused now, rather than after all the work.
        METRICS[s.metric](Prediction(torch.ones(len(g.val), g.classes, device=g.device)), g.y_val)

    def hold(self, experts: Sequence[Expert], found: Signals) -> list[Entry]:
        """Train each expert. The entries are in the order given."""
        entries: dict[Expert, Entry] = {}
        for expert, cost in self.cheapest_first(experts, found):
            trained = sum(entry.network is not None for entry in entries.values())
            mixing = self.clock.here(costs.of_mixing(trained + 1, self.g))
            left = self.clock.left(BEFORE_REFIT if self.s.refit else FOR_EXPERTS) - mixing
            if lacks_signals(expert, found):
                cost = replace(cost, set_up=cost.set_up + costs.of_signals(self.g))
            least = cost.seconds(min(expert.s.epochs, FEWEST_EPOCHS)) if trained else 0.0  # one must answer
            entries[expert] = self.enter("expert", expert, found, cost, least, left)
            announce(f"expert {len(entries)} of {len(experts)}", entries[expert])
        return [entries[expert] for expert in experts]

    def refit(self, members: Sequence[Entry], found: Signals) -> list[Entry]:
        """Train each again on the training and validation labels, for as many epochs as were best before.

        A member that cannot finish stays as it was, and the list is empty if none can.
        """
        found = found.with_validation_labels()
        before = {one.expert.changed(**BLIND, epochs=max(1, one.best_epoch)): one for one in members}
        for number, (expert, cost) in enumerate(self.cheapest_first(list(before), found), 1):
            least, left = cost.seconds(allowed_epochs(expert, cost, self.s)), self.clock.left(WITH_REFIT)
            member, new = before[expert], self.enter("refit", expert, found, cost, least, left)
            announce(f"refit {number} of {len(members)}", new)
            member.seconds += new.seconds
            member.provisional = new.provisional
            if new.network and not new.late:
                member.network, member.logits, member.refitted = new.network, new.logits, True
            else:
                member.remark = joined(member.remark, f"refit {new.remark}")
        return list(members) if any(member.refitted for member in members) else []

    def cheapest_first(self, experts: Sequence[Expert], found: Signals) -> list[tuple[Expert, Cost]]:
        priced = [(expert, costs.of(expert, Seen(found, self.g.device, expert.s))) for expert in experts]
        return sorted(priced, key=lambda pair: pair[1].seconds(pair[0].s.epochs))

    def enter(
        self, stage: str, expert: Expert, found: Signals, cost: Cost, least: float, left: float
    ) -> Entry:
        """Recall the expert from an earlier run, or skip it if it needs `least` seconds, or train it."""
        g = Seen(found, self.g.device, expert.s)
        seed = zlib.crc32(f"{stage} {expert.name}".encode(), self.seed)  # whoever else takes part
        folder = self.state.folder and self.state.folder / str(seed)
        if folder and (done := tensor_files.recall(folder / "done.pt", "expert")):
            if lacks_signals(expert, found):
                found.reader.fit_signals(found)
            network = expert.build(g)
            network.load_state_dict(done["weights"])
            self.state.epochs += done["epochs"]
            self.state.earlier_seconds += done["seconds"]
            return Entry(expert, network.eval(), **{key: done[key] for key in STORED})
        if skipped := self.skipped(expert, cost, least, left):
            return skipped

        start = time.perf_counter()
        deadline = start + left - self.clock.here(LAST_EPOCHS * cost.epoch)
        log = self.state.log if len(g.val) else None
        state = RunState(folder, log=log, epochs=self.state.epochs, title=expert.name, deadline=deadline)
        with training.tracking(state), ops.seeded(seed, g.device):
            try:
                entry = self.train(expert, g, allowed_epochs(expert, cost, self.s))
            except Exception as error:  # any library's, or that of a user's own expert
                entry = failure(expert, error)
        seconds = time.perf_counter() - start
        entry.seconds = seconds + state.earlier_seconds
        self.state.epochs = state.epochs
        self.state.earlier_seconds += state.earlier_seconds

        if entry.network:
            self.clock.foreseen += cost.seconds(entry.epochs or FEWEST_EPOCHS)
            self.clock.taken += entry.seconds
        if entry.network and folder:
            content = {key: getattr(entry, key) for key in STORED} | {"weights": entry.network.state_dict()}
            tensor_files.save(folder / "done.pt", "expert", content)
        return entry

    def skipped(self, expert: Expert, cost: Cost, least: float, left: float) -> Entry | None:
        free, needed = memory.available(self.g.device), self.clock.here(least)
        if (budget := min(least, cost.seconds(FEWEST_EPOCHS)) / 2) > self.s.budget:
            return Entry(expert, remark=f"skipped: it needs a --budget of {math.ceil(budget)}")
        if needed and left < 0.05:
            return Entry(expert, remark="skipped: --time-limit leaves it no time")
        if needed and left < needed:
            reason = f"it needs about {needed:.1f} s, and --time-limit leaves it {left:.1f}"
            return Entry(expert, remark=f"skipped: {reason}")
        if cost.bytes > free and not self.g.low_memory:  # --memory low tries regardless, as in any trainer
            reason = f"it needs about {cost.bytes / memory.GIB:.1f} GiB, and {free / memory.GIB:.1f} are free"
            return Entry(expert, remark=f"skipped: {reason}", provisional=True)
        return None

    def train(self, expert: Expert, g: Seen, allowed: int) -> Entry:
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
        entry = Entry(expert, network, logits, epochs, details.get("best_epoch", allowed), late=late)
        if late:
            entry.remark = "cut short by --time-limit"
        elif epochs == allowed < expert.s.epochs:
            entry.remark = f"cut to {allowed} epochs by --budget"
        return entry


def lacks_signals(expert: Expert, found: Signals) -> bool:
    """The first expert to need them makes them, in its own time."""
    return expert.reads_signals and not found.reader.has_signals


def allowed_epochs(expert: Expert, cost: Cost, s: Any) -> int:
    return min(expert.s.epochs, max(FEWEST_EPOCHS, int(s.budget / cost.epoch)))


@torch.no_grad()
def logits_of(network: Network, g: Seen) -> Tensor:
    with precision.using("float32", g.device):
        return network.eval().predict(g).probabilities.clamp_min(TINY).log().cpu()


def failure(expert: Expert, error: Exception) -> Entry:
    if isinstance(error, TimeoutError):
        return Entry(expert, remark="skipped: --time-limit came before its answer")
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    of_the_machine = isinstance(error, ImportError | MemoryError | OSError | Unavailable)
    provisional = of_the_machine or (isinstance(error, RuntimeError) and devices.ran_out_of_memory(error))
    return Entry(expert, remark=f"failed: {printable(cause)[:200]}", provisional=provisional)


def joined(*remarks: str) -> str:
    return "; ".join(filter(None, remarks))


def announce(turn: str, entry: Entry) -> None:
    seconds = f"{entry.seconds:.1f} s" if entry.network else ""
    note(f"  {turn}, {entry.expert.name}: {joined(seconds, entry.remark)}")
