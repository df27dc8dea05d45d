"""The loop that all methods share: early stopping and best weights, with progress and resuming beside it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from common.errors import UserError
from common.settings import BaseSettings, setting
from engine import tensor_files
from engine.adam import Adam
from engine.cuda_graphs import replayed
from engine.inputs import Inputs
from engine.network import Network
from engine.precision import PRECISIONS
from engine.scoring import METRICS

SAVE_EVERY = 30.0  # seconds between the checkpoints of a long run
WORST = (-math.inf, -math.inf)
COLUMNS = ("epoch", "train_loss", "val_loss", "val_score")  # of a history

Optimiser = Adam | torch.optim.Optimizer
Evaluate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (rows, their labels) -> loss, score
Probe = Callable[[Any, Inputs], dict[str, Any]]  # (model, graph) -> what to note at a validation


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


def optimiser_for(groups: Any, s: TrainSettings) -> Optimiser:
    return Adam(groups, s.lr, s.weight_decay, decoupled=s.optimiser == "adamw")


@dataclass
class FitResult:
    """The state of one call of `fit`, and in the end its result."""

    val_key: tuple[float, float]  # of the best epoch, higher is better; the second entry breaks ties
    weights: list[Tensor]
    best_epoch: int = 0
    epoch: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)  # COLUMNS and the probes' notes

    def stalled(self, patience: int) -> bool:
        """Counted to the last validation: the epochs since then have not been evaluated."""
        return bool(self.history) and 0 < patience <= self.history[-1]["epoch"] - self.best_epoch

    def details(self) -> dict[str, Any]:
        """For a record."""
        return {"best_epoch": self.best_epoch, "curve": curve([self])}


def fit(
    model: nn.Module,
    g: Inputs,
    s: TrainSettings,
    optimiser: Optimiser,
    *,
    loss: Callable[[], Tensor],
    evaluate: Evaluate,
    best_so_far: tuple[float, float] = WORST,
    probe: Probe | None = None,
    name: str = "training",
) -> FitResult:
    """Minimise `loss()`, and leave `model` at its best epoch, or as it came if none beats `best_so_far`."""
    frozen = {key for key, one in model.named_parameters() if not one.requires_grad}
    weights = [one for key, one in model.state_dict().items() if key not in frozen]
    rows, y = (g.train, g.y_train) if s.select == "train-loss" else (g.val, g.y_val)
    phase = Phase(name, model, optimiser, g, probe)
    result = phase.resume() or FitResult(best_so_far, [one.clone() for one in weights])
    set_training = mode_switch(model)

    def step() -> Tensor:
        optimiser.zero_grad()
        train_loss = loss()
        train_loss.backward()
        optimiser.step()
        return train_loss.detach()

    train = replayed(step, model, g)  # these are `step` and `evaluate`, unless CUDA_GRAPHS=1
    validate = replayed(partial(evaluate, rows, y), model, g)
    for epoch in phase.epochs(result, s):
        set_training(True)
        train_loss = train()
        if epoch % s.validate_every and epoch < s.epochs and not run_state.is_late():
            continue

        set_training(False)
        with torch.no_grad():
            val_loss, score = phase.record(result, train_loss, *validate())
        val_key = (score, -val_loss) if s.select == "score" else (-val_loss, score)
        if val_key > result.val_key:
            result.val_key, result.best_epoch = val_key, epoch
            copy(weights, result.weights)

    copy(result.weights, weights)
    model.eval()
    return result


def fit_network(
    network: Network, g: Inputs, s: TrainSettings, probe: Probe | None = None, name: str = "training"
) -> FitResult:
    """Train a network on its own loss."""
    return fit(
        network,
        g,
        s,
        optimiser_for(network.parameter_groups(), s),
        loss=lambda: network.loss(g),
        evaluate=lambda rows, y: network.loss_and_score(g, rows, y, s.metric),
        probe=probe,
        name=name,
    )


def mode_switch(model: nn.Module) -> Callable[[bool], object]:
    """`model.train(mode)` without its walk through the modules, up to a tenth of a small graph's epoch."""
    modules = list(model.modules())
    if any(type(one).train is not nn.Module.train for one in modules):
        return model.train

    def switch(mode: bool) -> None:
        for one in modules:
            vars(one)["training"] = mode

    return switch


def copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def curve(results: list[FitResult], points: int = 40) -> dict[str, list[Any]]:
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
    """Follows one run through its calls of `fit`, its phases."""

    folder: Path | None = None  # for checkpoints
    watch: Callable[[int, float], None] | None = None  # hears (epochs so far, score) at each validation
    probe: Probe | None = None
    log: Any = None  # an engine.curves.CurveLog
    phases: int = 0
    epochs: int = 0
    earlier_seconds: float = 0.0  # spent before an interruption
    title: str = ""  # names the phases, in the log and the progress bar
    deadline: float = math.inf  # by time.perf_counter(): `fit` then validates, and ends

    def is_late(self) -> bool:
        return time.perf_counter() > self.deadline

    def stop_if_late(self) -> None:
        """For work that has no answer until it is done."""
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
    """The book-keeping of one call of `fit`. A resumed run replays its phases, each from where it stood."""

    def __init__(self, name: str, model: nn.Module, optimiser: Optimiser, g: Inputs, probe: Probe | None):
        run_state.phases += 1
        self.name, self.model, self.optimiser, self.g = run_state.title or name, model, optimiser, g
        self.probes = [one for one in (probe, run_state.probe) if one]
        self.path = run_state.folder and run_state.folder / f"{run_state.phases}.pt"
        self.saved = time.perf_counter()

    def epochs(self, result: FitResult, s: TrainSettings) -> Iterator[int]:
        """Counts on from `result.epoch` until the patience runs out, with a progress bar and checkpoints."""
        looks: Any = {"desc": run_state.title, "unit": "epoch", "leave": False, "delay": 2, "disable": None}
        with tqdm(total=s.epochs, initial=result.epoch, **looks) as bar:
            while result.epoch < s.epochs and not result.stalled(s.patience):
                if result.history and run_state.is_late():
                    break
                result.epoch += 1
                yield result.epoch
                bar.update()
                if result.history and result.history[-1]["epoch"] == result.epoch:
                    if run_state.watch:
                        run_state.watch(run_state.epochs + result.epoch, result.history[-1]["val_score"])
                    self.save(result, after=SAVE_EVERY)
        self.save(result, after=SAVE_EVERY / 6)  # a shorter phase is simply run again
        run_state.epochs += result.epoch

    def record(self, result: FitResult, *figures: Tensor) -> tuple[float, float]:
        """Note a validation, and return its loss and score. This is the loop's only wait for the device."""
        train_loss, val_loss, score = torch.stack(figures).tolist()
        if not math.isfinite(train_loss + val_loss):
            raise UserError(
                f"the loss is NaN or infinite at epoch {result.epoch}. Lower --lr, or use --normalise."
            )
        row = dict(zip(COLUMNS, (result.epoch, train_loss, val_loss, 100 * score), strict=True))
        for probe in self.probes:
            row |= probe(self.model, self.g)
        if run_state.log:
            row["logged"] = run_state.log.measure(self.model, self.g)
        result.history.append(row)
        self.log(row)
        return val_loss, score

    def log(self, row: dict[str, Any]) -> None:
        if run_state.log:
            run_state.log.write(run_state.phases, self.name, run_state.epochs + row["epoch"], row)

    def resume(self) -> FitResult | None:
        found = self.path and tensor_files.recall(self.path, "progress")
        if not found:
            return None
        self.model.load_state_dict(found["model"])
        self.optimiser.load_state_dict(found["optimiser"])
        torch.set_rng_state(found["random"])
        if self.g.device.type == "cuda":
            torch.cuda.set_rng_state(found["device_random"], self.g.device)
        result = FitResult(**found["fit"])
        run_state.earlier_seconds += result.seconds
        for row in result.history:
            self.log(row)
        return result

    def save(self, result: FitResult, after: float) -> None:
        elapsed, device = time.perf_counter() - self.saved, self.g.device
        if self.path is None or elapsed < after:
            return
        result.seconds += elapsed
        content = {
            "fit": vars(result),
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "random": torch.get_rng_state(),
            "device_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        tensor_files.save(self.path, "progress", content)
        self.saved = time.perf_counter()
