"""What every training loop needs: early stopping, the best weights, progress, logs and resuming.

That is `Phase`. Each paper's script writes its own loop around it, and `fit` is the loop of all other models.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from common.errors import UserError
from common.settings import BaseSettings, setting
from engine import cuda_graphs, side_by_side, tensor_files
from engine.adam import Adam
from engine.curves import CurveLog
from engine.inputs import Inputs
from engine.network import Network
from engine.precision import PRECISIONS
from engine.scoring import METRICS

SAVE_EVERY = 30.0  # seconds between the checkpoints of a long run
AHEAD = 50  # most validations that a GPU may have queued before the host reads them
WORST = (-math.inf, -math.inf)
COLUMNS = ("epoch", "train_loss", "val_loss", "val_score")  # of a history

T = TypeVar("T")
Details = dict[str, Any]  # what a run's record keeps of its training
Optimiser = torch.optim.Optimizer
Probe = Callable[[Any, Inputs], Details]  # (model, graph) -> what to note at a validation


@dataclass(frozen=True)
class TrainSettings(BaseSettings):
    normalise: bool = setting(False, "divide each node's features by their sum")
    oversample: bool = setting(False, "repeat the training nodes of rare classes (not in the papers)")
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
    precision: str = setting("float32", "of large products in training; tf32 is for a GPU", PRECISIONS)


def optimiser_for(groups: Iterable[Tensor | dict], s: TrainSettings) -> Optimiser:
    return Adam(groups, s.lr, s.weight_decay, decoupled=s.optimiser == "adamw")


@dataclass
class FitResult:
    """The state of one phase of training, and in the end its result."""

    val_key: tuple[float, float]  # of the best epoch, higher is better; the second entry breaks ties
    weights: list[Tensor]
    best_epoch: int = 0
    epoch: int = 0
    seconds: float = 0.0
    history: list[Details] = field(default_factory=list)  # for each validation: COLUMNS and the probes' notes

    def stalled(self, patience: int) -> bool:
        """Has the patience run out? It is counted to the last validation, not to the last epoch."""
        return bool(self.history) and 0 < patience <= self.history[-1]["epoch"] - self.best_epoch

    def details(self) -> Details:
        return {"best_epoch": self.best_epoch, "curve": curve([self])}


def curve(results: list[FitResult], points: int = 40) -> Details:
    """The histories of successive phases as one, thinned for a record."""
    rows, before = [], 0
    for result in results:
        rows += [row | {"epoch": before + row["epoch"]} for row in result.history]
        before += result.epoch
    rows = rows[:: math.ceil(len(rows) / points)]
    names = [name for name in rows[0] if name != "logged"]
    return {name: [round(row[name], 3) if name in COLUMNS else row[name] for row in rows] for name in names}


@dataclass
class RunState:
    """Follows one run through its phases."""

    folder: Path | None = None  # for checkpoints
    watch: Callable[[int, float], None] | None = None  # gets (epochs so far, score) at each validation
    probe: Probe | None = None
    log: CurveLog | None = None
    phases: int = 0
    epochs: int = 0
    earlier_seconds: float = 0.0  # spent before an interruption
    title: str = ""  # names the phases, in the log and the progress bar
    deadline: float = math.inf  # by time.perf_counter(): a phase then validates, and ends

    def is_late(self) -> bool:
        return time.perf_counter() > self.deadline

    def stop_if_late(self) -> None:
        """Raise TimeoutError past the deadline: for work that has no answer until it is done."""
        if self.is_late():
            raise TimeoutError


run_state = RunState()


@contextmanager
def tracking(new: RunState) -> Iterator[RunState]:
    global run_state
    old, run_state = run_state, new
    try:
        yield new
    finally:
        run_state = old


class Phase:
    """The book-keeping of one training loop. A resumed run repeats its phases, each from where it stood.

    `rows` and `y` are the nodes and labels to validate on. An epoch is kept only if it beats `best_so_far`.
    """

    def __init__(
        self,
        name: str,
        model: nn.Module,
        optimiser: Optimiser,
        g: Inputs,
        s: TrainSettings,
        best_so_far: tuple[float, float] = WORST,
        probe: Probe | None = None,
    ):
        run_state.phases += 1
        self.name = run_state.title or name
        self.model, self.optimiser, self.g, self.s = model, optimiser, g, s
        self.rows, self.y = (g.train, g.y_train) if s.select == "train-loss" else (g.val, g.y_val)
        self.probes = list(filter(None, (probe, run_state.probe)))
        self.path = run_state.folder and run_state.folder / f"{run_state.phases}.pt"
        self.saved_at = side_by_side.clock()
        frozen = {key for key, weight in model.named_parameters() if not weight.requires_grad}
        self.weights = [weight for key, weight in model.state_dict().items() if key not in frozen]
        self.result = self.resume() or FitResult(best_so_far, [weight.clone() for weight in self.weights])
        self.unread: list[tuple[int, Tensor]] = []  # epochs, with their figures on the device
        self.keeper: cuda_graphs.Keeper | None = None
        if cuda_graphs.in_force.get() and not (self.probes or run_state.log or run_state.deadline < math.inf):
            by_score, result = s.select == "score", self.result
            self.keeper = cuda_graphs.Keeper(self.weights, result.weights, result.val_key, by_score)

    def replayable(self, step: Callable[[], T]) -> Callable[[], T]:
        """A decorator that changes no result. With it, a GPU may replay the step in one launch."""
        return cuda_graphs.replayed(step, self.model, self.g.device)

    def epochs(self) -> Iterator[int]:
        """Count from 1 until --epochs or --patience runs out, with a progress bar and checkpoints."""
        result, s = self.result, self.s
        looks: Any = {"desc": run_state.title, "unit": "epoch", "leave": False, "delay": 2, "disable": None}
        with tqdm(total=s.epochs, initial=result.epoch, **looks) as bar:
            while result.epoch < s.epochs and not result.stalled(s.patience):
                if result.history and run_state.is_late():
                    break
                result.epoch, known = result.epoch + 1, len(result.history)
                yield result.epoch
                bar.update()
                side_by_side.pause()
                if self.is_time_to_read():
                    side_by_side.wait(self.g.device)
                    self.read()
                if new := result.history[known:]:
                    for row in new if run_state.watch else ():
                        run_state.watch(run_state.epochs + row["epoch"], row["val_score"])  # type: ignore[misc]
                    self.save(after=SAVE_EVERY)

    def is_time_to_read(self) -> bool:
        """Whatever the unread validations say, the phase cannot end before the patience known so far does."""
        result, s = self.result, self.s
        if not self.unread or self.unread[-1][0] != result.epoch:
            return False
        may_end = result.epoch == s.epochs or 0 < s.patience <= result.epoch - result.best_epoch
        return may_end or len(self.unread) >= AHEAD

    def validates(self, epoch: int) -> bool:
        """Is this one of every --validate-every epochs, or the last?"""
        return epoch % self.s.validate_every == 0 or epoch == self.s.epochs or run_state.is_late()

    @torch.no_grad()
    def record(self, *figures: Tensor) -> None:
        """Note the training loss and the validation loss and score. Keep the weights if they are the best."""
        self.unread.append((self.result.epoch, torch.stack(figures)))
        if self.keeper:
            self.keeper(self.unread[-1][1])
        else:
            self.read()

    def read(self) -> None:
        """Enter the unread validations in the history. This is the loop's only wait for the device."""
        result, unread, self.unread = self.result, self.unread, []
        rows = torch.stack([figures for _, figures in unread]).tolist() if unread else []
        for (epoch, _), (train_loss, val_loss, score) in zip(unread, rows, strict=True):
            if not math.isfinite(train_loss + val_loss):
                raise UserError(
                    f"the loss is NaN or infinite at epoch {epoch}. Lower --lr, or use --normalise."
                )
            row = dict(zip(COLUMNS, (epoch, train_loss, val_loss, 100 * score), strict=True))
            for probe in self.probes:
                row |= probe(self.model, self.g)
            if run_state.log:
                row["logged"] = run_state.log.measure(self.model, self.g)
            result.history.append(row)
            self.log(row)

            val_key = (score, -val_loss) if self.s.select == "score" else (-val_loss, score)
            if val_key > result.val_key:
                result.val_key, result.best_epoch = val_key, epoch
                if not self.keeper:
                    for kept, weight in zip(result.weights, self.weights, strict=True):
                        kept.copy_(weight)

    def restore_best(self) -> FitResult:
        """End the phase, with the model at its best epoch and in evaluation mode."""
        self.read()
        self.save(after=SAVE_EVERY / 6)  # a shorter phase is simply run again
        run_state.epochs += self.result.epoch
        for weight, kept in zip(self.weights, self.result.weights, strict=True):
            weight.copy_(kept)
        self.model.eval()
        return self.result

    def log(self, row: Details) -> None:
        if run_state.log:
            run_state.log.write(run_state.phases, self.name, run_state.epochs + row["epoch"], row)

    def resume(self) -> FitResult | None:
        progress = self.path and tensor_files.recall(self.path, "progress")
        if not progress:
            return None
        self.model.load_state_dict(progress["model"])
        self.optimiser.load_state_dict(progress["optimiser"])
        torch.set_rng_state(progress["random"])
        if self.g.device.type == "cuda":
            torch.cuda.set_rng_state(progress["device_random"], self.g.device)
        result = FitResult(**progress["fit"])
        result.weights = [weight.to(self.g.device) for weight in result.weights]
        run_state.earlier_seconds += result.seconds
        for row in result.history:
            self.log(row)
        return result

    def save(self, after: float) -> None:
        """Write the progress, if so many seconds have passed since it was last written."""
        elapsed, device = side_by_side.clock() - self.saved_at, self.g.device
        if self.path is None or elapsed < after:
            return
        self.result.seconds += elapsed
        progress = {
            "fit": vars(self.result),
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "random": torch.get_rng_state(),
            "device_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        tensor_files.save(self.path, "progress", progress)
        self.saved_at = side_by_side.clock()


def fit(
    model: nn.Module,
    g: Inputs,
    s: TrainSettings,
    optimiser: Optimiser,
    *,
    loss: Callable[[], Tensor],
    evaluate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],  # (rows, their labels) -> loss, score
    name: str = "training",
) -> FitResult:
    """Minimise `loss()`, and leave `model` at its best epoch."""
    phase = Phase(name, model, optimiser, g, s)

    @phase.replayable
    def step() -> Tensor:
        optimiser.zero_grad()
        train_loss = loss()
        train_loss.backward()
        optimiser.step()
        return train_loss.detach()

    validate = phase.replayable(torch.no_grad()(lambda: evaluate(phase.rows, phase.y)))
    for epoch in phase.epochs():
        model.train()
        train_loss = step()
        if phase.validates(epoch):
            model.eval()
            phase.record(train_loss, *validate())
    return phase.restore_best()


def fit_network(network: Network, g: Inputs, s: TrainSettings, name: str = "training") -> FitResult:
    """Train a network on its own loss."""
    return fit(
        network,
        g,
        s,
        optimiser_for(network.parameter_groups(), s),
        loss=lambda: network.loss(g),
        evaluate=lambda rows, y: network.loss_and_score(g, rows, y, s.metric),
        name=name,
    )
