"""The checks of `bash run_all.sh gpu`. Each takes a device, and returns figures with their limits."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import attacks
import checkpoints
import data
import train_mowst
from baselines import MODELS
from benchmarks.training import ARXIV, OGB
from common import methods
from common.errors import Unavailable
from common.runs import Record
from data.graph import Graph
from engine import checkpoint, memory, precision, presets, runner, training
from engine.inputs import Inputs
from engine.network import Network
from engine.trainer import Trainer, trainer_for

CPU = torch.device("cpu")
NODES = 1000  # above this a CPU stores narrow arrays by columns, and the same draws give other dropout masks
CLOSE = 1e-3  # of an array's norm. Rounding alone gives about 1e-6
NEAR = 5e-2  # where rounding can also switch a ReLU, swap a nearest neighbour, or end a solver sooner
POINTS = 4.0  # of accuracy: the devices draw other random numbers, so they differ as two seeds do
FLIPS = 0.4  # the share that may differ, since one tie changes all later ones
FULL = {"epochs": 60, "rounds": 2, "folds": 2, "cvae_steps": 100}
SMALL = {"epochs": 2, "rounds": 1, "folds": 2, "cvae_steps": 2, "cvae_hidden": 16, "hops": 2}


@dataclass(frozen=True)
class Figure:
    value: float
    limit: float = math.inf
    remark: str = ""

    @property
    def holds(self) -> bool:
        return self.value <= self.limit  # never if it is NaN


Figures = dict[str, Figure]


def is_rehearsal(device: torch.device) -> bool:
    """A CPU in the GPU's place runs every step small."""
    return device.type == "cpu"


def every_method() -> list[str]:
    mixtures = [f"mowst-{variant}-gcn".replace("in-turn-", "") for variant in train_mowst.VARIANTS]
    scripts = [script.removeprefix("train_") for script in methods.SCRIPTS]
    return [
        *MODELS,
        "pyg:GCNConv",
        *mixtures,
        *(name for name in scripts if name not in ("baseline", "mowst")),
    ]


def graph_of(features: str, device: torch.device) -> Graph:
    """A graph with "sparse" or "dense" features. No similarities tie, as devices break ties differently."""
    nodes = NODES // 5 if is_rehearsal(device) else NODES
    if features == "dense":
        graph = data.synthetic.skewed(nodes, 4 * nodes, features=32, classes=4)
    else:
        graph = data.synthetic.small(nodes)
        weights = np.random.default_rng(0).uniform(0.5, 1, graph.x.shape).astype(np.float32)
        graph = replace(graph, x=sp.csr_array(graph.x * weights))
    train, val, test = data.splits.fractional(graph.y, 0, 0.4, 0.55)
    return replace(graph, train=train, val=val, test=test, split="fractional")


def shortened(
    method: str, graph: Graph, device: torch.device, **given: Any
) -> tuple[Trainer, presets.Resolved]:
    trainer, selecting = trainer_for(method)
    start = presets.resolve(trainer, graph, "general", selecting).settings
    known = vars(start).keys() - set(trainer.ignored_settings(start))
    short = {
        name: value for name, value in (SMALL if is_rehearsal(device) else FULL).items() if name in known
    }
    return trainer, presets.resolve(trainer, graph, "general", selecting | short | given)


def train(
    trainer: Trainer, chosen: presets.Resolved, graph: Graph, device: torch.device, mode: str = "auto"
) -> runner.Trained:
    options = runner.Options(device=device, memory=mode, test=False)
    return runner.Run(trainer, graph, chosen, 0, options).train()


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty cache, so that nothing computed earlier or on the other device is taken over."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GRAPH_CACHE=folder):
        yield Path(folder)


def gap(actual: Tensor, expected: Tensor) -> float:
    """The distance, relative to the expected norm. If both are zero it is NaN, which is within no limit."""
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm().cpu())


def worst(cases: list[Figures]) -> Figures:
    """Each figure in the case where it comes nearest to its limit. NaN is beyond any."""
    return {
        name: max(
            (case[name] for case in cases),
            key=lambda figure: np.nan_to_num(figure.value / figure.limit, nan=np.inf),
        )
        for name in cases[0]
    }


@torch.no_grad()
def probabilities(g: Inputs, model: Network) -> Tensor:
    return model.eval().predict(g).probabilities


def gradient(g: Inputs, model: Network) -> Tensor:
    """The training loss's gradient, dropout included; or the loss itself, if all weights are frozen."""
    torch.manual_seed(0)
    loss = model.train().loss(g)
    if not loss.requires_grad:
        return loss
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


class HostDraws(TorchDispatchMode):
    """Draws every random number on the CPU, so that two devices meet the same ones."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        like = next((arg for arg in args if isinstance(arg, Tensor)), torch.empty(0))
        on_host = (arg.cpu() if isinstance(arg, Tensor) else arg for arg in args)
        drawn = func(*on_host, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        return like.copy_(drawn) if func._schema.is_mutable else drawn.to(kwargs.get("device") or like.device)


def reloaded(
    trainer: Trainer, trained: runner.Trained, device: torch.device, folder: Path
) -> tuple[Inputs, Network]:
    checkpoint.save(folder / "model.pt", trainer, trained, reading={})
    return checkpoints.rebuild(checkpoints.read(folder / "model.pt"), trainer, trained.graph, device)


def method(name: str, device: torch.device) -> Figures:
    """Train on both devices. Then give both the device's weights, and the same random numbers."""
    cases, accuracies = [], {}
    for features in ("sparse", "dense"):
        graph = graph_of(features, device)
        trainer, chosen = shortened(name, graph, device)
        with scratch():
            there = train(trainer, chosen, graph, device)
        with scratch():
            here = train(trainer, chosen, graph, CPU)

        answers, gradients = [], []
        for target in (device, CPU):
            with scratch() as folder, HostDraws():
                g, model = reloaded(trainer, there, target, folder)
                answers.append(probabilities(g, model))
                gradients.append(gradient(g, model))
                has_neighbours = (folder / "derived").exists() or name == "auto"
        accuracies[f"Accuracy, {features}"] = Figure(there.record["val_acc"])
        cases.append({
            "Points from the CPU's": Figure(abs(there.record["val_acc"] - here.record["val_acc"]), POINTS),
            "Probabilities differ by": Figure(gap(*answers), NEAR if has_neighbours else CLOSE),
            "Gradients differ by": Figure(gap(*gradients), NEAR),
        } | failed_experts(there.record))  # fmt: skip
    return accuracies | worst(cases)


def failed_experts(record: Record) -> Figures:
    """Count the experts that Auto went on without, unless for want of a library: each may hide a fault."""
    rows = record["details"].get("leaderboard", [])
    failed = [row for row in rows if "failed" in row["remark"] and not row["provisional"]]
    remark = "; ".join(f"{row['name']} {row['remark']}" for row in failed)
    return {"Experts that failed": Figure(len(failed), 0.5, remark)} if rows else {}  # `worst` divides by it


def moved_checkpoint(name: str, device: torch.device) -> Figures:
    """Train on one device, and predict from the file on the other."""
    graph, figures = graph_of("sparse", device), {}
    trainer, chosen = shortened(name, graph, device, batch_norm=True)
    for title, source, target in (("Onto the CPU", device, CPU), ("From the CPU", CPU, device)):
        with scratch() as folder:
            trained = train(trainer, chosen, graph, source)
            moved = probabilities(*reloaded(trainer, trained, target, folder))
            figures[f"{title}, probabilities differ by"] = Figure(
                gap(moved, probabilities(trained.g, trained.model)), CLOSE
            )
    return figures


def resume(name: str, device: torch.device, epochs: int = 12) -> Figures:
    """Interrupt a run half-way through its last phase, and compare its end with an undisturbed one's."""
    graph = graph_of("sparse", device)
    trainer, chosen = shortened(name, graph, device, epochs=epochs, validate_every=1, select="loss")

    def run(folder: Path | None, stop: int | None = None) -> tuple[Tensor, list[int]]:
        trained: list[int] = []

        def watch(epoch: int, score: float) -> None:
            if epoch == stop:
                raise KeyboardInterrupt
            trained.append(epoch)

        with training.tracking(training.RunState(folder, watch)):
            g, model, _ = runner.train(trainer, graph, chosen.settings, 0, runner.Options(device=device))
        return probabilities(g, model), trained

    with scratch() as folder, mock.patch.object(training, "SAVE_EVERY", 0):
        expected, whole = run(None)
        stop = whole[-epochs // 2]
        with suppress(KeyboardInterrupt):
            run(folder, stop)
        resumed, rest = run(folder)
    return {
        "Epochs repeated or lost": Figure(abs(rest[0] - stop), 0),
        "Probabilities differ by": Figure(gap(resumed, expected), CLOSE),
    }


def attack(name: str, device: torch.device) -> Figures:
    """The first meta-gradient, and then a list of flips. The surrogate is drawn alike on both devices."""
    graph, count = graph_of("sparse", device), 2 if is_rehearsal(device) else 20
    differentiate = attacks.meta_gradient if name.startswith("meta") else attacks.approximate_gradient
    gradients, lists = [], []
    for target in (device, CPU):
        known = attacks.attacker_data(graph, target)
        weights = attacks.initial_weights(known, np.random.default_rng(0))
        labels = torch.from_numpy(graph.y).to(target)
        gradients.append(differentiate(attacks.Surrogate(known, graph.adj), weights, labels, 0).dense())
        next_flip = attacks.metattack(graph, attacks.Attack(name), count, target)
        pairs = islice(attacks.greedy(graph, attacks.Attack(name), next_flip), count)
        lists.append(set(map(frozenset, pairs)))
    return {
        "Gradients differ by": Figure(gap(*gradients), CLOSE if name.startswith("meta") else NEAR),
        "Share of flips that differ": Figure(1 - len(lists[0] & lists[1]) / count, FLIPS),
    }


def lower_precision(name: str, device: torch.device) -> Figures:
    """One seed in each precision that the device has, on a graph large enough for bf16."""
    graph = data.synthetic.skewed(2100, 8400, features=64, classes=4, train_share=0.2)
    accuracies = {}
    for used in (used for used in precision.PRECISIONS if not precision.lacking(used, device)):
        trainer, chosen = shortened(name, graph, device, **OGB, precision=used)
        accuracies[used] = train(trainer, chosen, graph, device).record["val_acc"]
    if len(accuracies) == 1:
        raise Unavailable(f"bf16 needs {precision.lacking('bf16', device)}")
    widest = max(abs(accuracy - accuracies["float32"]) for accuracy in accuracies.values())
    figures = {f"Accuracy, {used}": Figure(accuracy) for used, accuracy in accuracies.items()}
    return figures | {"Points from float32": Figure(widest, POINTS)}


def scarce_memory(name: str, device: torch.device) -> Figures:
    """A deep network's peaks beside their estimates. Then it gets less than `fast` took, and runs out."""
    if device.type != "cuda":
        raise Unavailable("only a GPU's allocator can be given a limit")
    graph = ARXIV.times(0.5).graph()
    trainer, chosen = shortened(name, graph, device, **OGB | {"layers": 12, "epochs": 2})
    s, peaks, figures = chosen.settings, {}, {}
    for mode in ("fast", "low"):
        memory.release()
        torch.cuda.reset_peak_memory_stats(device)
        estimate = memory.estimate(
            train(trainer, chosen, graph, device, mode).g, trainer.networks(s), s, mode == "low"
        )
        peaks[mode] = memory.peak(device)
        figures[f"Peak over estimate, {mode}"] = Figure(peaks[mode] / estimate, 1)

    memory.release()
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(0.95 * peaks["fast"] / total, device.index)
    try:
        was_retried = train(trainer, chosen, graph, device).record["low_memory"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device.index)
    return figures | {"Retries missed": Figure(int(not was_retried), 0)}
