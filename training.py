"""The loop that every method shares: early stopping, best weights, progress and resuming."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import stash
from errors import UserError
from inputs import Inputs
from layers import Network
from scoring import METRICS
from settings import Checked, setting

SAVE_EVERY = 30.0  # seconds between the checkpoints of a long run
WORST = (-math.inf, -math.inf)

Judge = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (rows, their labels) -> loss, score
Probe = Callable[[Any, Inputs], dict[str, Any]]  # (model, graph) -> what to note at a validation


@dataclass(frozen=True)
class Schedule(Checked):
    normalise: bool = setting(False, "divide each node's features by their sum")
    lr: float = setting(0.01, "learning rate", most=1e6)
    weight_decay: float = setting(5e-4, "weight decay", most=1e6)
    optimiser: str = setting(
        "adam", "adam adds the decay to the gradient; adamw decouples it", ("adam", "adamw")
    )
    epochs: int = setting(500, "most epochs (Mowst: in each phase)", least=1)
    patience: int = setting(100, "stop after this many epochs without a gain; 0 never stops early")
    validate_every: int = setting(1, "epochs between validations", least=1)
    select: str = setting(
        "score",
        "keep the best epoch by validation score or loss, or by training loss",
        ("score", "loss", "train-loss"),
    )
    metric: str = setting("accuracy", "the score to select by and to report beside accuracy", METRICS)


@dataclass
class Journal:
    """Follows one run through its calls of `fit`, its phases."""

    folder: Path | None = None  # for checkpoints
    watch: Callable[[int, float], None] | None = None  # hears (epochs so far, score) at each validation
    phases: int = 0
    epochs: int = 0
    earlier_seconds: float = 0.0  # spent before an interruption
    probe: Probe | None = None


journal = Journal()


@contextmanager
def following(new: Journal) -> Iterator[Journal]:
    global journal
    old, journal = journal, new
    try:
        yield new
    finally:
        journal = old


@dataclass
class Fit:
    """The state of one phase, and in the end its result."""

    merit: tuple[float, float]  # of the best epoch, higher is better; the second entry breaks ties
    weights: list[Tensor]
    best_epoch: int = 0
    epoch: int = 0
    seconds: float = 0.0
    history: list[list[float]] = field(default_factory=list)
    notes: list[dict[str, Any]] = field(default_factory=list)  # one for each row of the history

    def stalled(self, patience: int) -> bool:
        """Counted to the last validation: the epochs since then have not been judged."""
        return bool(self.history) and 0 < patience <= self.history[-1][0] - self.best_epoch

    def curve(self, points: int = 40) -> dict[str, list[Any]]:
        """The history and the notes, thinned for a record."""
        step = math.ceil(len(self.history) / points)
        names, columns = (
            ("epoch", "train_loss", "val_loss", "val_score"),
            zip(*self.history[::step], strict=True),
        )
        curve = {name: [round(one, 3) for one in column] for name, column in zip(names, columns, strict=True)}
        return curve | {name: [note[name] for note in self.notes[::step]] for name in self.notes[0]}


def optimiser_for(groups: Any, s: Schedule) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if s.optimiser == "adamw" else torch.optim.Adam
    return kind(groups, lr=s.lr, weight_decay=s.weight_decay, fused=True)


def fit(
    model: nn.Module,
    g: Inputs,
    s: Schedule,
    optimiser: torch.optim.Optimizer,
    loss: Callable[[], Tensor],
    judge: Judge,
    to_beat: tuple[float, float] = WORST,
    probe: Probe | None = None,
) -> Fit:
    """Minimise `loss()`, and leave `model` at its best epoch, or as it came if none beats `to_beat`."""
    frozen = {name for name, one in model.named_parameters() if not one.requires_grad}
    live = [one for name, one in model.state_dict().items() if name not in frozen]
    state, phase = Fit(to_beat, [one.clone() for one in live]), Phase(model, optimiser, g.device)
    state = phase.resume() or state
    rows, y = (g.train, g.y_train) if s.select == "train-loss" else (g.val, g.y_val)

    with tqdm(total=s.epochs, initial=state.epoch, unit="epoch", leave=False, delay=2, disable=None) as bar:
        while state.epoch < s.epochs and not state.stalled(s.patience):
            model.train()
            optimiser.zero_grad()
            value = loss()
            value.backward()
            optimiser.step()
            state.epoch += 1
            bar.update()
            if state.epoch % s.validate_every and state.epoch < s.epochs:
                continue

            model.eval()
            with torch.no_grad():  # reading these three numbers is the loop's only wait for the device
                train_loss, val_loss, score = torch.stack([value, *judge(rows, y)]).tolist()
                notes = [one(model, g) for one in (probe, journal.probe) if one]
            if not math.isfinite(train_loss + val_loss):
                raise UserError(
                    f"the loss is NaN or infinite at epoch {state.epoch}. Lower --lr, or use --normalise."
                )
            state.history.append([state.epoch, train_loss, val_loss, 100 * score])
            state.notes.append({name: seen for note in notes for name, seen in note.items()})
            merit = (score, -val_loss) if s.select == "score" else (-val_loss, score)
            if merit > state.merit:
                state.merit, state.best_epoch = merit, state.epoch
                copy(live, state.weights)
            if journal.watch:
                journal.watch(journal.epochs + state.epoch, 100 * score)
            phase.save(state, after=SAVE_EVERY)

    phase.save(state, after=SAVE_EVERY / 6)  # a shorter phase is simply run again
    journal.epochs += state.epoch
    copy(state.weights, live)
    model.eval()
    return state


def fit_network(network: Network, g: Inputs, s: Schedule) -> Fit:
    """Train a network on its own loss."""

    def judge(rows: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        said = network.predict(g, rows)
        return said.loss(y), METRICS[s.metric](said, y)

    return fit(network, g, s, optimiser_for(network.parameter_groups(), s), lambda: network.loss(g), judge)


def copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


class Phase:
    """The checkpoint of one call of `fit`. A resumed run replays its phases, each from where it stood."""

    def __init__(self, model: nn.Module, optimiser: torch.optim.Optimizer, device: torch.device):
        journal.phases += 1
        self.path = journal.folder and journal.folder / f"{journal.phases}.pt"
        self.model, self.optimiser, self.device, self.saved = model, optimiser, device, time.perf_counter()

    def resume(self) -> Fit | None:
        found = self.path and stash.recall(self.path, "progress")
        if not found:
            return None
        self.model.load_state_dict(found["model"])
        self.optimiser.load_state_dict(found["optimiser"])
        torch.set_rng_state(found["random"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(found["device_random"], self.device)
        journal.earlier_seconds += found["fit"]["seconds"]
        return Fit(**found["fit"])

    def save(self, state: Fit, after: float) -> None:
        elapsed = time.perf_counter() - self.saved
        if self.path is None or elapsed < after:
            return
        state.seconds += elapsed
        content = {
            "fit": vars(state),
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "random": torch.get_rng_state(),
            "device_random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }
        stash.save(self.path, "progress", content)
        self.saved = time.perf_counter()
