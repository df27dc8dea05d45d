"""One run: a seed of a method on a graph, from its settings to its record. Test labels are read only here."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import flips
from common import methods, runs
from common.errors import UserError
from common.files import digest, runs_dir
from common.runs import Record
from data.graph import Graph
from engine import alignment, cuda_graphs, memory, ops, precision, side_by_side, training
from engine.curves import CurveLog
from engine.inputs import Inputs
from engine.network import Network
from engine.presets import Resolved, built_in, graph_hash
from engine.scoring import METRICS, Prediction, accuracy
from engine.trainer import Curve, Trainer
from predictions import quality

PARTS = ("train", "val", "test")


@dataclass(frozen=True)
class Options:
    """How to run. Unlike settings, these do not define the method."""

    out: Path = field(default_factory=runs_dir)
    device: torch.device = torch.device("cpu")
    memory: str = "auto"
    perturb: str = ""
    tag: str = ""
    test: bool = True
    groups: bool = False
    test_curve: bool = False
    log_dir: Path | None = None


def require_labels(graph: Graph) -> None:
    if not (len(graph.train) > 1 and len(graph.val)):
        raise UserError(
            f"{graph.name} needs two training nodes and a validation node. Label more, or change the split."
        )


def train(trainer: Trainer, graph: Graph, s: Any, seed: int, options: Options) -> tuple[Inputs, Network, Any]:
    """Train one model and store nothing."""
    require_labels(graph)
    torch.manual_seed(seed)
    with memory.advising(options.device, options.memory):
        g = Inputs(graph, options.device, s.normalise, s.oversample)
        memory.plan(g, trainer.networks(s), s, options.memory)
        replays = cuda_graphs.serve(partial(trainer.code, s), g.device, g.nodes)
        with precision.using(precision.usable(s, g.nodes, g.device), g.device), cuda_graphs.using(replays):
            return g, *trainer.train(g, s)


def cost(g: Inputs, seconds: float) -> Record:
    """The part of a record that says what the run took, and when it was made."""
    return {
        "seconds": round(seconds, 2),
        "peak_mib": memory.peak(g.device) >> 20,
        "low_memory": g.low_memory,
        "threads": torch.get_num_threads(),
        "commit": runs.commit(),
        "made": runs.now(),
    }


@dataclass(frozen=True)
class Trained:
    """A run that was trained just now."""

    record: Record
    graph: Graph  # after any flips
    g: Inputs
    model: Network


@dataclass
class Run:
    """One seed of a method on a graph. `record()` trains only if no stored record has this run's `id`.

    `graph` has the flips of --perturb, unless they are aimed at a victim: those are made only by training.
    """

    trainer: Trainer
    clean: Graph
    chosen: Resolved
    seed: int = 0
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        self.s, self.changed = self.chosen.settings, self.chosen.changed
        used = precision.usable(self.s, self.clean.nodes, self.options.device)
        if used != self.s.precision:  # a record says what ran
            self.s = replace(self.s, precision=used)
            self.changed = {name: value for name, value in self.changed.items() if name != "precision"}

        spec = self.options.perturb
        self.aim = flips.aim(self.clean, spec, self.seed, (self.trainer, self.s)) if spec else None
        self.graph, self.attack = (
            flips.perturb(self.clean, spec) if spec and not self.aim else (self.clean, spec)
        )
        self.grouped = self.options.groups or self.trainer.adds_groups(self.s, self.graph)

    @cached_property
    def identity(self) -> Record:
        """The part of the record that is known before training, with the `id` that is a hash of it."""
        graph, options = self.graph, self.options
        record = {
            "format": runs.FORMAT,
            "method": methods.recorded(self.trainer.method_name(self.s)),
            "dataset": graph.name,
            "own": not built_in(graph),
            "synthetic": graph.synthetic,
            "split": graph.split,
            "directed": graph.directed,
            "perturb": self.attack,
            # A named attack is one cell on every split. Two files of flips may share a name.
            "graph": graph_hash(self.clean if ":" in self.attack else graph),
            "task": graph.task_hash,
            "seed": self.seed,
            "preset": self.chosen.preset,
            "tuned_file": self.chosen.tuned_file,
            "changed": self.changed,
            "tag": options.tag,
            "settings": asdict(self.s),
            "code": self.trainer.code(self.s),
            "device": options.device.type,
            "backend": ops.backend,
        }
        counted = record | {"settings": self.trainer.settings_that_count(self.s)}
        scope = [self.aim and self.aim.key, graph.arcs_hash, options.test, self.grouped, options.test_curve]
        return record | {"id": digest([counted, *scope])}

    def stored(self, quiet: bool = True) -> Record | None:
        """The finished record with this run's id under `options.out`, if there is one."""
        return runs.finished(self.options.out, self.identity, quiet)

    def record(self, keep: Callable[[Trained], None] | None = None) -> Record:
        """The stored record, or a new one, which is stored. `keep` gets the model, so it always trains."""
        out, may_reuse = self.options.out, not (keep or self.options.log_dir)
        if may_reuse and (stored := self.stored()):
            return runs.reuse(out, stored)

        folder = out / "unfinished" / self.identity["id"]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with side_by_side.locked(folder.with_suffix(".lock")):  # whoever comes second finds the record
            if may_reuse and (stored := self.stored(quiet=False)):
                return stored
            trained = self.train(folder)
            runs.write(out, trained.record)
            if keep:
                keep(trained)
            if not runs.is_provisional(trained.record):  # else the next attempt goes on from this folder
                shutil.rmtree(folder, ignore_errors=True)
        return trained.record

    def train(self, folder: Path | None = None) -> Trained:
        """Train and score, storing no record. With a `folder`, an interrupted run goes on from there."""
        attempt = partial(self.attempt, folder)
        return memory.retrying(
            attempt, self.trainer.networks(self.s), self.options.device, self.options.memory
        )

    def attempt(self, folder: Path | None, memory_mode: str) -> Trained:
        graph, options, record = self.graph, replace(self.options, memory=memory_mode), self.identity
        start, cpu_start, state = side_by_side.clock(), time.process_time(), training.RunState(folder)
        if self.aim and self.aim.poisons:
            graph = flips.apply(graph, self.aim.stored_flips(options.device)[0])
        with ExitStack() as stack:
            if options.test_curve:
                state.probe = test_probe(graph, self.s, options.device)
            if options.log_dir:
                name = f"{runs.safe(graph.name)}-{runs.path_of(options.out, record).stem}"
                state.log = stack.enter_context(closing(CurveLog(options.log_dir / name)))
            with training.tracking(state):
                g, model, details = train(self.trainer, graph, self.s, self.seed, options)
        evaded = self.aim.evaded(model, g) if self.aim and not self.aim.poisons else None
        with torch.no_grad():
            prediction = model.eval().predict(evaded) if evaded else model.eval().assess(g)
        seconds = side_by_side.clock() - start + state.earlier_seconds
        cpu_seconds = time.process_time() - cpu_start + state.earlier_seconds
        cpu_seconds = min(cpu_seconds, seconds * torch.get_num_threads())  # the rest is other lanes'

        record = record | dict.fromkeys(("val_acc", "val_score", "test_acc", "test_score"))
        for part, nodes in {"val": graph.val, "test": graph.test}.items():
            if len(nodes) and (part == "val" or options.test):
                details[part] = self.figures(model, evaded or g, prediction, nodes)
                record[f"{part}_acc"] = details[part].pop("acc")
                record[f"{part}_score"] = details[part].pop("score")
        record |= {"epochs": state.epochs, **cost(g, seconds), "cpu_seconds": round(cpu_seconds, 2)}
        return Trained(record | {"details": details}, graph, g, model)

    def figures(self, model: Network, g: Inputs, prediction: Prediction, nodes: np.ndarray) -> Record:
        """All that a record says of the validation nodes, or of the test nodes."""
        graph, trainer = self.graph, self.trainer
        groups = alignment.groups(g, graph.y, nodes, self.seed) if self.grouped else {}
        figures = score(prediction, graph.y, nodes, self.s.metric, groups, trainer.figures)
        if self.grouped or not built_in(graph) or quality.is_lopsided(graph.y[graph.train]):
            figures["quality"] = quality.figures(prediction.on_host().at(nodes), graph.y[nodes])
        if trainer.routing and (curve := trainer.routing(model, g, nodes)):
            figures["routing"] = scored(curve, graph.y[nodes])
        if graph.name.startswith("ogbn-") and built_in(graph) and prediction.chances is None:
            answers = prediction.choices().cpu().numpy()[nodes]  # for OGB's own Evaluator
            figures["acc"] = percent(data.ogb_accuracy(graph.name, graph.y[nodes], answers))
        return figures


def percent(share: Any) -> float:
    """Kept to enough places that printing it to two is the only rounding that shows."""
    return round(100 * float(share), 6)


def test_probe(graph: Graph, s: Any, device: torch.device) -> training.Probe:
    """Scores the test nodes at each validation, for a figure. `fit` notes the answer, and never reads it."""
    rows, y = (ops.tensor(array, device) for array in (graph.test, graph.y[graph.test]))

    def probe(model: Any, g: Inputs) -> dict[str, Any]:
        if not (isinstance(model, Network) and len(rows)):  # one of AdaGCN's stages; no test set
            return {}
        return {"test_score": round(100 * METRICS[s.metric](model.predict(g, rows), y).item(), 2)}

    return probe


def score(
    prediction: Prediction,
    labels: np.ndarray,
    nodes: np.ndarray,
    metric: str,
    groups: dict[str, Any],
    more: Callable[[Prediction, torch.Tensor, str], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """Percentages and mean columns on these nodes, and on each group of them (a mask over `nodes`)."""
    device = prediction.probabilities.device
    prediction, y = prediction.at(ops.tensor(nodes, device)), ops.tensor(labels[nodes], device)

    def summary(prediction: Prediction, y: torch.Tensor, metric: str = "accuracy") -> dict[str, Any]:
        if not len(y):
            return {"nodes": 0}
        means = {name: round(column.float().mean().item(), 4) for name, column in prediction.columns.items()}
        figures = {"nodes": len(y), "acc": percent(accuracy(prediction, y)), **means}
        return figures | more(prediction, y, metric) if more else figures

    figures = summary(prediction, y, metric) | {"score": percent(METRICS[metric](prediction, y))}
    if prediction.parts and "parts" not in figures:
        figures["parts"] = {
            name: percent(accuracy(Prediction(part), y)) for name, part in prediction.parts.items()
        }
    if "expert" in prediction.columns:  # the share of the nodes on which each expert has the most weight
        counts = prediction.columns["expert"].bincount(minlength=len(prediction.parts)).tolist()
        figures["answered"] = {
            name: round(n / len(y), 4) for name, n in zip(prediction.parts, counts, strict=True)
        }
    if groups:
        masks = {name: ops.tensor(mask, device) for name, mask in groups.items()}
        figures["groups"] = {name: summary(prediction.at(mask), y[mask]) for name, mask in masks.items()}
    return figures


def scored(curve: Curve, y: np.ndarray) -> dict[str, Any]:
    """A curve's figures, with the accuracy at each point."""
    figures, answers = curve
    return figures | {"acc": [round(100 * float(np.mean(row == y)), 3) for row in answers.cpu().numpy()]}
