"""One run: a seed of a method on a graph, from its settings to its record. Test labels are read only here."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

import data
import flips
from common import runs
from common.errors import UserError
from common.files import digest, runs_dir
from common.runs import Record
from data.graph import Graph, feature_matrix, hash_arrays
from engine import alignment, memory, ops, precision, tensor_files, training
from engine.curves import CurveLog
from engine.inputs import Inputs
from engine.network import Network
from engine.presets import Resolved, built_in, graph_hash
from engine.scoring import METRICS, Prediction, accuracy
from engine.trainer import Curve, Trainer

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
    reading: dict[str, Any] = field(default_factory=dict)  # how the user's files were read, for a checkpoint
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
        with precision.using(precision.usable(s, g.nodes, g.device), g.device):
            return g, *trainer.train(g, s)


def identity(
    code: str, method: str, graph: Graph, chosen: Resolved, seed: int, device: torch.device
) -> Record:
    """The part of a record that is known before the run, and that its id is a hash of."""
    return {
        "format": runs.FORMAT,
        "method": method,
        "dataset": graph.name,
        "own": not built_in(graph),
        "synthetic": graph.synthetic,
        "split": graph.split,
        "directed": graph.directed,
        "perturb": "",
        "graph": graph_hash(graph),
        "task": graph.task_hash,
        "seed": seed,
        "preset": chosen.preset,
        "tuned_file": chosen.tuned_file,
        "changed": chosen.changed,
        "tag": "",
        "settings": asdict(chosen.settings),
        "code": code,
        "device": device.type,
        "backend": ops.backend,
    }


def cost(g: Inputs, seconds: float) -> Record:
    """The part that says what a finished run took, and when it was made."""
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


def planned(
    trainer: Trainer, clean: Graph, chosen: Resolved, seed: int, options: Options
) -> tuple[Record, Graph]:
    """The run's identity with its id, and the graph that it trains on."""
    graph, perturb = flips.perturb(clean, options.perturb) if options.perturb else (clean, "")
    s = chosen.settings
    if (used := precision.usable(s, graph.nodes, options.device)) != s.precision:  # a record says what ran
        s, changed = replace(s, precision=used), {k: v for k, v in chosen.changed.items() if k != "precision"}
        chosen = replace(chosen, settings=s, changed=changed)
    record = identity(trainer.code(s), trainer.method_name(s), graph, chosen, seed, options.device)
    record |= {"perturb": perturb, "tag": options.tag}
    if ":" in perturb:  # a named attack is one cell on every split; two files of flips may share a name
        record["graph"] = graph_hash(clean)
    grouped = options.groups or trainer.adds_groups(s, graph)
    record["id"] = digest([record, options.test, grouped, options.test_curve])
    return record, graph


def run(
    trainer: Trainer, clean: Graph, chosen: Resolved, seed: int, options: Options, save: Path | None = None
) -> Record:
    """The stored record of this run if there is one, else a new one. `save` and a log always train."""
    record, graph = planned(trainer, clean, chosen, seed, options)
    may_reuse = not (save or options.log_dir)
    if may_reuse and (found := runs.finished(options.out, record, quiet=True)):
        return runs.reuse(options.out, found)

    folder = options.out / "unfinished" / record["id"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):  # whoever comes second waits, and then finds the record
        if may_reuse and (found := runs.finished(options.out, record)):
            return found
        trained = train_and_score(trainer, graph, chosen.settings, record, options, folder)
        runs.write(options.out, trained.record)
        if save:
            save_checkpoint(save, trainer, trained, options.reading)
        if not runs.is_provisional(trained.record):  # else the next attempt trains only what this one lacks
            shutil.rmtree(folder, ignore_errors=True)
    return trained.record


def train_and_score(
    trainer: Trainer, graph: Graph, s: Any, record: Record, options: Options, folder: Path | None = None
) -> Trained:
    """Complete a `planned` record. With a `folder`, an interrupted run goes on from its checkpoints."""

    def attempt(mode: str) -> Trained:
        return try_once(trainer, graph, s, record, replace(options, memory=mode), folder)

    return memory.retrying(attempt, trainer.networks(s), options.device, options.memory)


def try_once(
    trainer: Trainer, graph: Graph, s: Any, record: Record, options: Options, folder: Path | None
) -> Trained:
    start, cpu_start, state = time.perf_counter(), time.process_time(), training.RunState(folder)
    with ExitStack() as stack:
        if options.test_curve:
            state.probe = test_probe(graph, s, options.device)
        if options.log_dir:
            name = f"{runs.safe(record['dataset'])}-{runs.path_of(options.out, record).stem}"
            state.log = stack.enter_context(closing(CurveLog(options.log_dir / name)))
        with training.tracking(state):
            g, model, details = train(trainer, graph, s, record["seed"], options)
        with torch.no_grad():
            prediction = model.eval().assess(g)
        seconds = time.perf_counter() - start + state.earlier_seconds
        cpu_seconds = time.process_time() - cpu_start + state.earlier_seconds

        record = record | dict.fromkeys(("val_acc", "val_score", "test_acc", "test_score"))
        grouped = options.groups or trainer.adds_groups(s, graph)
        for part, nodes in {"val": graph.val, "test": graph.test}.items():
            if not len(nodes) or (part == "test" and not options.test):
                continue
            groups = alignment.groups(g, graph.y, nodes, record["seed"]) if grouped else {}
            details[part] = figures = score(prediction, graph.y, nodes, s.metric, groups, trainer.figures)
            record[f"{part}_acc"] = figures.pop("acc")
            record[f"{part}_score"] = figures.pop("score")
            if trainer.routing and (curve := trainer.routing(model, g, nodes)):
                figures["routing"] = scored(curve, graph.y[nodes])
            if graph.name.startswith("ogbn-") and not record["own"] and prediction.chances is None:
                answers = prediction.choices().cpu().numpy()[nodes]  # for OGB's own Evaluator
                record[f"{part}_acc"] = percent(data.ogb_accuracy(graph.name, graph.y[nodes], answers))
    record |= {"epochs": state.epochs, **cost(g, seconds), "cpu_seconds": round(cpu_seconds, 2)}
    record["details"] = details
    return Trained(record, graph, g, model)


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
    if metric == "balanced-accuracy":
        figures["commonest"] = percent(np.bincount(labels[nodes]).max() / len(nodes))
    if groups:
        masks = {name: ops.tensor(mask, device) for name, mask in groups.items()}
        figures["groups"] = {name: summary(prediction.at(mask), y[mask]) for name, mask in masks.items()}
    return figures


def scored(curve: Curve, y: np.ndarray) -> dict[str, Any]:
    """A curve's figures, with the accuracy at each point."""
    figures, answers = curve
    return figures | {"acc": [round(100 * float(np.mean(row == y)), 3) for row in answers.cpu().numpy()]}


def save_checkpoint(path: Path, trainer: Trainer, trained: Trained, reading: dict[str, Any]) -> None:
    """All that predict.py needs, in types that load under `weights_only` (docs/formats.md)."""
    graph = trained.graph
    content = {
        "trainer": trainer.name,
        "weights": {name: value.cpu() for name, value in trained.model.state_dict().items()},
        "nodes": graph.nodes,
        "features": graph.features,
        "class_names": list(graph.label_names),
        "hashes": hashes(graph, graph.nodes),
        "split": {part: torch.tensor(getattr(graph, part), dtype=torch.int32) for part in PARTS},
        "encoding": graph.encoding,
        "reading": reading,
        "record": trained.record,
    }
    tensor_files.save(path, "checkpoint", content)


def hashes(graph: Graph, nodes: int) -> dict[str, str]:
    """Of all edges, and of the first nodes' features, to tell what has changed since training."""
    x = feature_matrix(graph.x[:nodes])
    return {
        "edges": hash_arrays(
            graph.adj.indptr.astype(np.int64), graph.adj.indices.astype(np.int32, copy=False)
        ),
        "features": hash_arrays(*([x] if isinstance(x, np.ndarray) else [x.indptr, x.indices, x.data])),
    }
