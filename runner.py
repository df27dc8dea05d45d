"""One run: a seed of a method on a graph, from its settings to its record. Test labels are read only here."""

import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

import alignment
import data
import flips
import memory
import ops
import runs
import stash
import training
from data.graph import Graph, feature_matrix, hash_arrays
from errors import UserError
from inputs import Inputs
from layers import Network
from presets import Family, Resolved, built_in, graph_hash
from runs import Record
from scoring import METRICS, Prediction, accuracy
from storage import digest, runs_dir

PARTS = ("train", "val", "test")
Curve = tuple[dict[str, Any], torch.Tensor]  # figures for the record, and (points, nodes) classes to score


@dataclass(frozen=True)
class Trainer:
    """What a training script offers to the command line, to search.py and to predict.py."""

    script: str  # its __file__
    family: Family
    build: Callable[[Inputs, Any], Network]  # untrained, for a checkpoint's weights
    train: Callable[[Inputs, Any], tuple[Network, dict[str, Any]]]  # the model, and details for the record
    networks: Callable[[Any], list[str]]  # for the memory estimate
    routing: Callable[[Any, Inputs, np.ndarray], Curve | None] | None = None  # of a trained model, on nodes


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
        g = Inputs(graph, options.device, s.normalise)
        memory.plan(g, trainer.networks(s), s, options.memory)
        return g, *trainer.train(g, s)


def identity(
    script: str, method: str, graph: Graph, chosen: Resolved, seed: int, device: torch.device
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
        "changed": chosen.changed,
        "tag": "",
        "settings": asdict(chosen.settings),
        "code": runs.fingerprint(script),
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
        "made": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }


def run(
    trainer: Trainer, clean: Graph, chosen: Resolved, seed: int, options: Options, save: Path | None = None
) -> Record:
    """The record of this run: the stored one if there is one, else a new one. `save` always trains."""
    graph, perturb = flips.perturb(clean, options.perturb) if options.perturb else (clean, "")
    method = trainer.family.method(chosen.settings)
    record = identity(trainer.script, method, graph, chosen, seed, options.device)
    record |= {"perturb": perturb, "tag": options.tag}
    if ":" in perturb:  # a named attack is one cell on every split; two files of flips may share a name
        record["graph"] = graph_hash(clean)
    record["id"] = digest([record, options.test, options.groups] + ["test curve"] * options.test_curve)
    folder = options.out / "unfinished" / record["id"]
    if not save and (found := runs.finished(options.out, record, quiet=True)):
        return found

    folder.parent.mkdir(parents=True, exist_ok=True)
    # Whoever comes second waits, and then finds the record.
    with FileLock(folder.with_suffix(".lock")), memory.advising(options.device, options.memory):
        if not save and (found := runs.finished(options.out, record)):
            return found
        start = time.perf_counter()
        probe = test_probe(graph, chosen.settings, options.device) if options.test_curve else None
        with training.following(training.Journal(folder, probe=probe)) as journal:
            g, model, details = train(trainer, graph, chosen.settings, seed, options)
        with torch.no_grad():
            said = model.eval().predict(g)
        seconds = time.perf_counter() - start + journal.earlier_seconds

        for part, nodes in {"val": graph.val, "test": graph.test if options.test else graph.test[:0]}.items():
            record[f"{part}_acc"] = record[f"{part}_score"] = None
            if len(nodes):
                groups = alignment.groups(g, graph.y, nodes, seed) if options.groups else {}
                figures = score(said, graph.y, nodes, chosen.settings.metric, groups)
                record[f"{part}_acc"], record[f"{part}_score"] = figures.pop("acc"), figures.pop("score")
                details[part] = figures
                if trainer.routing and (curve := trainer.routing(model, g, nodes)):
                    figures["routing"] = scored(curve, graph.y[nodes])
                if graph.name.startswith("ogbn-") and not record["own"] and said.chances is None:
                    answers = said.probabilities.argmax(1).cpu().numpy()[nodes]  # for OGB's own Evaluator
                    record[f"{part}_acc"] = round(
                        100 * data.ogb_accuracy(graph.name, graph.y[nodes], answers), 3
                    )
        record |= {"epochs": journal.epochs, **cost(g, seconds), "details": details}
        runs.write(options.out, record)
        if save:
            stash.save(save, "checkpoint", checkpoint(trainer, model, graph, record, options))
        shutil.rmtree(folder, ignore_errors=True)
    return record


def test_probe(graph: Graph, s: Any, device: torch.device) -> training.Probe:
    """Scores the test nodes at each validation, for a figure. `fit` notes the answer, and never reads it."""
    rows, y = (ops.tensor(array, device) for array in (graph.test, graph.y[graph.test]))

    def probe(model: Any, g: Inputs) -> dict[str, Any]:
        if not (isinstance(model, Network) and len(rows)):  # one of AdaGCN's stages; no test set
            return {}
        return {"test_score": round(100 * METRICS[s.metric](model.predict(g, rows), y).item(), 2)}

    return probe


def score(
    said: Prediction, labels: np.ndarray, nodes: np.ndarray, metric: str, groups: dict[str, Any]
) -> dict[str, Any]:
    """Percentages and mean columns on these nodes, and on each group of them (a mask over `nodes`)."""
    device = said.probabilities.device
    said, y = said.at(ops.tensor(nodes, device)), ops.tensor(labels[nodes], device)

    def percent(share: torch.Tensor) -> float:
        return round(100 * share.item(), 3)

    def summary(said: Prediction, y: torch.Tensor) -> dict[str, Any]:
        if not len(y):
            return {"nodes": 0}
        means = {name: round(column.float().mean().item(), 4) for name, column in said.columns.items()}
        return {"nodes": len(y), "acc": percent(accuracy(said, y)), **means}

    figures = summary(said, y) | {"score": percent(METRICS[metric](said, y))}
    if said.parts:
        figures["parts"] = {name: percent(accuracy(Prediction(part), y)) for name, part in said.parts.items()}
    if groups:
        masks = {name: ops.tensor(mask, device) for name, mask in groups.items()}
        figures["groups"] = {name: summary(said.at(mask), y[mask]) for name, mask in masks.items()}
    return figures


def scored(curve: Curve, y: np.ndarray) -> dict[str, Any]:
    """A curve's figures, with the accuracy at each point."""
    figures, answers = curve
    return figures | {"acc": [round(100 * float(np.mean(row == y)), 3) for row in answers.cpu().numpy()]}


def checkpoint(
    trainer: Trainer, model: Network, graph: Graph, record: Record, options: Options
) -> dict[str, Any]:
    """All that predict.py needs, in types that load under `weights_only` (docs/predict.md)."""
    return {
        "trainer": Path(trainer.script).stem,
        "weights": {name: value.cpu() for name, value in model.state_dict().items()},
        "nodes": graph.nodes,
        "features": graph.features,
        "class_names": list(graph.label_names),
        "hashes": hashes(graph, graph.nodes),
        "split": {part: torch.tensor(getattr(graph, part), dtype=torch.int32) for part in PARTS},
        "encoding": graph.encoding,
        "reading": options.reading,
        "record": record,
    }


def hashes(graph: Graph, nodes: int) -> dict[str, str]:
    """Of all edges, and of the first nodes' features, to tell what has changed since training."""
    x = feature_matrix(graph.x[:nodes])
    return {
        "edges": hash_arrays(
            graph.adj.indptr.astype(np.int64), graph.adj.indices.astype(np.int32, copy=False)
        ),
        "features": hash_arrays(*([x] if isinstance(x, np.ndarray) else [x.indptr, x.indices, x.data])),
    }
