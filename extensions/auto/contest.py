"""Training the experts one by one, cheapest first, within the time and the memory. One may fail alone."""

import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError, note, printable
from data.graph import no_nodes
from engine import memory, ops, precision, tensor_files, training
from engine.inputs import Inputs
from engine.network import Network
from engine.scoring import TINY
from engine.training import RunState
from extensions.auto import costs
from extensions.auto.costs import Cost
from extensions.auto.experts import Expert
from extensions.auto.reader import Seen, Signals

FEWEST_EPOCHS = 30  # an expert that cannot have so many is not started
LAST_EPOCHS = 4  # the time that an expert leaves to validate, and to answer for all nodes
FOR_EXPERTS = {False: 0.9, True: 0.65}  # their share of the time limit, without and with --refit
FOR_MIXING = 0.2  # seconds, and as many again for each million logits
KEPT = ("logits", "best_epoch", "seconds", "remark", "late")  # of a finished expert, for resuming


@dataclass
class Entry:
    """One line of the leaderboard."""

    expert: Expert
    network: Network | None = None
    logits: Tensor = field(default_factory=torch.Tensor)  # (N, C), on the CPU
    best_epoch: int = 0
    seconds: float = 0.0
    remark: str = ""  # why it is missing, or trained less than its recipe says
    late: bool = False
    refitted: bool = False


@torch.no_grad()
def logits_of(network: Network, g: Seen) -> Tensor:
    with precision.using("float32", g.device):
        return network.eval().predict(g).probabilities.clamp_min(TINY).log().cpu()


class Contest:
    def __init__(self, g: Inputs, s: Any):
        self.g, self.s, self.state = g, s, training.run_state
        self.seed = int(torch.randint(2**31, ()))
        self.started = time.perf_counter()
        self.foreseen, self.taken = 1.0, 1.0  # seconds of the experts so far, to correct `costs` by

    def left(self, share: float) -> float:
        """Seconds until this share of the time limit is used. Work before an interruption counts."""
        used = time.perf_counter() - self.started + self.state.earlier_seconds
        return share * self.s.time_limit - used if self.s.time_limit else math.inf

    def hold(self, experts: Sequence[Expert], found: Signals, stage: str = "expert") -> list[Entry]:
        """Train each expert on `found.graph`. The entries are in the order given."""
        cost = {expert: costs.of(expert, Seen(found, self.g.device, expert.s)) for expert in experts}
        entries: dict[Expert, Entry] = {}
        for expert in sorted(experts, key=lambda one: cost[one].seconds(one.s.epochs)):
            left, so_far = self.left(0.95), sum(bool(entry.network) for entry in entries.values())
            if stage == "expert":
                mixing = FOR_MIXING * (1 + (so_far + 1) * self.g.nodes * self.g.classes / 1e6)
                left = self.left(FOR_EXPERTS[self.s.refit]) - mixing * self.taken / self.foreseen
            needed = stage == "expert" and not so_far  # the first starts, however little time is left
            entries[expert] = entry = self.enter(expert, cost[expert], found, left, needed, stage)
            outcome = [f"{entry.seconds:.1f} s"] * bool(entry.network) + [entry.remark] * bool(entry.remark)
            note(f"  {stage} {len(entries)} of {len(experts)}, {expert.name}: {'; '.join(outcome)}")
        return [entries[expert] for expert in experts]

    def enter(
        self, expert: Expert, cost: Cost, found: Signals, left: float, needed: bool, stage: str
    ) -> Entry:
        """Recall the expert from an interrupted run, or skip it, or train it."""
        g, number = (
            Seen(found, self.g.device, expert.s),
            zlib.crc32(f"{stage} {expert.name}".encode(), self.seed),
        )
        folder = self.state.folder and self.state.folder / str(number)
        if folder and (done := tensor_files.recall(folder / "done.pt", "expert")):
            network = expert.build(g)
            network.load_state_dict(done["weights"])
            self.state.epochs += done["epochs"]
            self.state.earlier_seconds += done["seconds"]
            return Entry(expert, network.eval(), **{key: done[key] for key in KEPT})
        if reason := self.obstacle(expert, cost, left, needed):
            return Entry(expert, remark=f"skipped: {reason}")

        start = time.perf_counter()
        deadline = start + left - LAST_EPOCHS * cost.epoch * self.taken / self.foreseen
        log = self.state.log if len(g.val) else None
        state = RunState(folder, log=log, epochs=self.state.epochs, title=expert.name, deadline=deadline)
        with training.tracking(state), ops.seeded(number, g.device):
            entry = self.attempt(expert, cost, g)
        seconds, epochs = time.perf_counter() - start, state.epochs - self.state.epochs
        entry.seconds = seconds + state.earlier_seconds
        self.state.epochs += epochs
        self.state.earlier_seconds += state.earlier_seconds
        if entry.network:
            self.foreseen += cost.seconds(epochs or FEWEST_EPOCHS)
            self.taken += seconds
        if entry.network and folder:
            content = {key: getattr(entry, key) for key in KEPT}
            content |= {"weights": entry.network.state_dict(), "epochs": epochs}
            tensor_files.save(folder / "done.pt", "expert", content)
        return entry

    def obstacle(self, expert: Expert, cost: Cost, left: float, needed: bool) -> str:
        free, least = memory.available(self.g.device), cost.seconds(min(expert.s.epochs, FEWEST_EPOCHS))
        if cost.bytes > free:
            return f"it needs about {cost.bytes / memory.GIB:.1f} GiB, and {free / memory.GIB:.1f} are free"
        if least > 2 * self.s.budget and not needed:
            return f"it needs a --budget of {math.ceil(least / 2)}"
        if (here := least * self.taken / self.foreseen) > left and not needed:
            return f"it needs about {here:.1f} s, and --time-limit leaves it {max(left, 0):.1f}"
        return ""

    def attempt(self, expert: Expert, cost: Cost, g: Seen) -> Entry:
        state, wanted = training.run_state, expert.s.epochs
        epochs, before = min(wanted, max(FEWEST_EPOCHS, int(self.s.budget / cost.epoch))), state.epochs
        try:
            if expert.networks:
                memory.plan(g, expert.networks, expert.s, "low" if self.g.low_memory else "auto")
            network, details = expert.changed(epochs=epochs).train(g)
            late = state.is_late()
            logits = logits_of(network, g)
        except TimeoutError:
            return Entry(expert, remark="skipped: --time-limit came before its answer")
        except Exception as error:  # any library's, or that of a user's own expert
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            return Entry(expert, remark=f"failed: {printable(cause)[:200]}")
        if not logits.isfinite().all():
            return Entry(expert, remark="failed: its answers are NaN")

        entry = Entry(expert, network, logits, details.get("best_epoch", epochs), late=late)
        if late:
            entry.remark = "cut short by --time-limit"
        elif state.epochs - before == epochs < wanted:
            entry.remark = f"cut to {epochs} epochs by --budget"
        return entry

    def refit(self, members: Sequence[Entry], found: Signals) -> list[Entry]:
        """Train each again on the training and validation labels, for as many epochs as were best before.

        `found.graph` gains those labels. A member that cannot finish stays as it was, and the list is empty
        if none can.
        """
        graph = found.graph
        found.graph = replace(graph, train=np.union1d(graph.train, graph.val), val=no_nodes())
        blind = {"select": "train-loss", "metric": "accuracy", "patience": 0, "validate_every": 10**9}
        experts = [one.expert.changed(**blind, epochs=max(1, one.best_epoch)) for one in members]
        again = self.hold(experts, found, "refit")
        for member, new in zip(members, again, strict=True):
            member.seconds += new.seconds
            member.refitted = bool(new.network) and not new.late
            if not member.refitted:
                member.remark = "; ".join(filter(None, [member.remark, f"not refitted: {new.remark}"]))
        if not any(member.refitted for member in members):
            return []
        return [
            new if member.refitted else self.with_new_labels(member, found)
            for member, new in zip(members, again, strict=True)
        ]

    def with_new_labels(self, member: Entry, found: Signals) -> Entry:
        """Some experts read the labels as they answer."""
        assert member.network
        return replace(member, logits=logits_of(member.network, Seen(found, self.g.device, member.expert.s)))
