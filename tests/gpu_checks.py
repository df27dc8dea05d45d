"""The steps of `bash run_all.sh gpu`, which alone collects this file. Each prints its figures.

A CPU in the GPU's place runs every step small. tests/benchmarks/test_gpu.py shows each one a fault to find.
"""

import faulthandler
import json
import operator
import os
import tempfile
from argparse import Namespace
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import attacks
import checkpoints
import data
from benchmarks import tables
from benchmarks.contenders import Workload
from benchmarks.gpu import STEPS
from benchmarks.machine import about
from benchmarks.training import ARXIV, LARGE, OGB, SMALL, race
from common.errors import UserError
from common.files import write_text
from engine import (
    checkpoint,
    cli,
    cuda_graphs,
    devices,
    memory,
    precision,
    presets,
    runner,
    side_by_side,
    training,
)
from engine.trainer import trainer_for

STEP_SECONDS = 120
CPU = torch.device("cpu")
NODES = 1000  # above this a CPU stores narrow arrays by columns, and the same draws give other dropout masks
CLOSE = 1e-3  # of an array's norm. Rounding alone gives about 1e-6
NEAR = 5e-2  # where rounding can also switch a ReLU, swap a nearest neighbour, or end a solver sooner
POINTS = 4.0  # of accuracy: the devices draw other random numbers, so they differ as two seeds do
FLIPS = 0.4  # the share that may differ, since one tie changes all later ones
FULL = {"epochs": 60, "rounds": 2, "folds": 2, "cvae_steps": 100}
REHEARSED = {"epochs": 2, "rounds": 1, "folds": 2, "cvae_steps": 2, "cvae_hidden": 16, "hops": 2}


def machine_flags(device):
    return Namespace(device=str(device), threads=1, backend="auto", memory="auto", precision="float32")


@pytest.fixture
def device():
    """A step that hangs, or after which no kernel runs, ends its process. The next step gets a new one."""
    device = cli.set_up_machine(machine_flags(os.environ["GPU_CHECK_DEVICE"]))
    faulthandler.dump_traceback_later(STEP_SECONDS, exit=True)
    yield device
    faulthandler.cancel_dump_traceback_later()
    if devices.why_unusable(str(device)):
        os._exit(1)
    memory.release()


def at_most(limit, name, value):
    """Print a figure, and fail if it is over its limit or NaN."""
    print(f"{name} {value:.3g}")
    assert value <= limit, f"{name} {value:.3g}, over {limit:g}"


def graph_of(features, device):
    """A graph with "sparse" or "dense" features. No similarities tie, as devices break ties differently."""
    nodes = NODES // 5 if device == CPU else NODES
    if features == "dense":
        graph = data.synthetic.skewed(nodes, 4 * nodes, features=32, classes=4)
    else:
        graph = data.synthetic.small(nodes)
        weights = np.random.default_rng(0).uniform(0.5, 1, graph.x.shape).astype(np.float32)
        graph = replace(graph, x=sp.csr_array(graph.x * weights))
    train, val, test = data.splits.fractional(graph.y, 0, 0.4, 0.55)
    return replace(graph, train=train, val=val, test=test, split="fractional")


@cache
def like_cora():
    """A synthetic graph with Cora's counts of nodes, features, classes and labels, and about its edges."""
    facts = data.describe("cora")
    graph = data.synthetic.small(facts.nodes, facts.classes, facts.features)
    train, val, test = data.splits.fractional(graph.y, 0, 140 / facts.nodes, 500 / facts.nodes)
    return replace(graph, train=train, val=val, test=test)


@cache
def like_arxiv(scale):
    return ARXIV.times(scale).graph()


def shortened(method, graph, device, **given):
    trainer, selecting = trainer_for(method)
    start = presets.resolve(trainer, graph, "general", selecting).settings
    known = vars(start).keys() - set(trainer.ignored_settings(start))
    short = {name: value for name, value in (REHEARSED if device == CPU else FULL).items() if name in known}
    return trainer, presets.resolve(trainer, graph, "general", selecting | short | given)


def train(trainer, chosen, graph, device, mode="auto"):
    options = runner.Options(device=device, memory=mode, test=False)
    return runner.Run(trainer, graph, chosen, 0, options).train()


@contextmanager
def scratch():
    """An empty cache, so that nothing computed earlier or on the other device is taken over."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GRAPH_CACHE=folder):
        yield Path(folder)


@contextmanager
def skipping_without_packages():
    try:
        yield
    except (UserError, ModuleNotFoundError) as error:
        cause = error
        while cause and not isinstance(cause, ModuleNotFoundError):
            cause = cause.__context__
        if not cause:
            raise
        pytest.skip(f"{cause.name} is not installed")


def gap(actual, expected):
    """The distance, relative to the expected norm. If both are zero it is NaN, which is within no limit."""
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm().cpu())


@torch.no_grad()
def probabilities(g, model):
    return model.eval().predict(g).probabilities


def gradient(g, model):
    """The training loss's gradient, dropout included; or the loss itself, if all weights are frozen."""
    torch.manual_seed(0)
    loss = model.train().loss(g)
    if not loss.requires_grad:
        return loss
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


class HostDraws(TorchDispatchMode):
    """Draws every random number on the CPU, so that two devices meet the same ones."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        like = next((arg for arg in args if isinstance(arg, Tensor)), torch.empty(0))
        on_host = (arg.cpu() if isinstance(arg, Tensor) else arg for arg in args)
        drawn = func(*on_host, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        return like.copy_(drawn) if func._schema.is_mutable else drawn.to(kwargs.get("device") or like.device)


def reloaded(trainer, trained, device, folder):
    checkpoint.save(folder / "model.pt", trainer, trained, reading={})
    return checkpoints.rebuild(checkpoints.read(folder / "model.pt"), trainer, trained.graph, device)


@pytest.mark.parametrize("name", STEPS["method"])
@skipping_without_packages()
def test_method(name, device):
    """Train on both devices. Then give both the device's weights, and the same random numbers."""
    for features in ("sparse", "dense"):
        graph = graph_of(features, device)
        trainer, chosen = shortened(name, graph, device)
        with scratch():
            there = train(trainer, chosen, graph, device)
        with scratch():
            here = train(trainer, chosen, graph, CPU)
        for row in there.record["details"].get("leaderboard", []):  # Auto goes on without such an expert
            assert "failed" not in row["remark"] or row["provisional"], f"An expert failed: {row}"
        print(f"Accuracy with {features} features {there.record['val_acc']:.2f}")
        at_most(POINTS, "Points from the CPU's", abs(there.record["val_acc"] - here.record["val_acc"]))

        answers, gradients = [], []
        for target in (device, CPU):
            with scratch() as folder, HostDraws():
                g, model = reloaded(trainer, there, target, folder)
                answers.append(probabilities(g, model))
                gradients.append(gradient(g, model))
                has_neighbours = (folder / "derived").exists() or name == "auto"
        at_most(NEAR if has_neighbours else CLOSE, "Probabilities differ by", gap(*answers))
        at_most(NEAR, "Gradients differ by", gap(*gradients))


@pytest.mark.parametrize("name", STEPS["resume"])
def test_resume(name, device, epochs=12):
    """Interrupt a run half-way through its last phase, and compare its end with an undisturbed one's."""
    graph = graph_of("sparse", device)
    trainer, chosen = shortened(name, graph, device, epochs=epochs, validate_every=1, select="loss")

    def run(folder, stop=None):
        trained = []

        def watch(epoch, score):
            if epoch == stop:
                raise KeyboardInterrupt
            trained.append(epoch)

        with training.tracking(training.RunState(folder, watch)):
            g, model, _ = runner.train(trainer, graph, chosen.settings, 0, runner.Options(device=device))
        return probabilities(g, model), trained

    with scratch() as folder, mock.patch.multiple(training, SAVE_EVERY=0, AHEAD=1):
        expected, whole = run(None)
        stop = whole[-epochs // 2]
        with suppress(KeyboardInterrupt):
            run(folder, stop)
        resumed, rest = run(folder)
    at_most(0, "Epochs repeated or lost", abs(rest[0] - stop))
    at_most(CLOSE, "Probabilities differ by", gap(resumed, expected))


@pytest.mark.parametrize("name", STEPS["checkpoint"])
def test_checkpoint(name, device):
    """Train on one device, and predict from the file on the other."""
    graph = graph_of("sparse", device)
    trainer, chosen = shortened(name, graph, device, batch_norm=True)
    for title, source, target in (("Onto the CPU", device, CPU), ("From the CPU", CPU, device)):
        with scratch() as folder:
            trained = train(trainer, chosen, graph, source)
            moved = probabilities(*reloaded(trainer, trained, target, folder))
            expected = probabilities(trained.g, trained.model)
        at_most(CLOSE, f"{title}, probabilities differ by", gap(moved, expected))


@pytest.mark.parametrize("name", STEPS["attack"])
def test_attack(name, device):
    """The first meta-gradient, and then a list of flips. The surrogate is drawn alike on both devices."""
    graph, count = graph_of("sparse", device), 2 if device == CPU else 20
    differentiate = attacks.meta_gradient if name.startswith("meta") else attacks.approximate_gradient
    gradients, lists = [], []
    for target in (device, CPU):
        known = attacks.attacker_data(graph, target)
        weights = attacks.initial_weights(known, np.random.default_rng(0))
        labels = torch.from_numpy(graph.y).to(target)
        gradients.append(differentiate(attacks.Surrogate(known, graph.adj), weights, labels, 0).dense())
        next_flip = attacks.metattack(graph, attacks.Attack(name), target)
        pairs = islice(attacks.greedy(graph, attacks.Attack(name), next_flip), count)
        lists.append(set(map(frozenset, pairs)))
    at_most(CLOSE if name.startswith("meta") else NEAR, "Gradients differ by", gap(*gradients))
    at_most(FLIPS, "Share of flips that differ", 1 - len(lists[0] & lists[1]) / count)


@pytest.mark.parametrize("name", STEPS["precision"])
def test_precision(name, device):
    """One seed in each precision that the device has, on a graph large enough for bf16."""
    graph = data.synthetic.skewed(2100, 8400, features=64, classes=4, train_share=0.2)
    usable = [used for used in precision.PRECISIONS if not precision.lacking(used, device)]
    if usable == ["float32"]:
        pytest.skip(f"bf16 needs {precision.lacking('bf16', device)}")
    accuracies = {}
    for used in usable:
        trainer, chosen = shortened(name, graph, device, **OGB, precision=used)
        accuracies[used] = train(trainer, chosen, graph, device).record["val_acc"]
        print(f"Accuracy in {used} {accuracies[used]:.2f}")
        at_most(POINTS, "Points from float32", abs(accuracies[used] - accuracies["float32"]))


@pytest.mark.parametrize("name", STEPS["memory"])
def test_memory(name, device):
    """A deep network's peaks beside their estimates. Then it gets less than `fast` took, and runs out."""
    if device == CPU:
        pytest.skip("only a GPU's allocator can be given a limit")
    graph = ARXIV.times(2).graph()  # a layer must be several of the low-memory mode's blocks
    trainer, chosen = shortened(name, graph, device, **OGB | {"layers": 12, "epochs": 2})
    s, peaks, estimates = chosen.settings, {}, {}
    for mode in ("fast", "low"):
        memory.release()
        torch.cuda.reset_peak_memory_stats(device)
        estimates[mode] = memory.estimate(
            train(trainer, chosen, graph, device, mode).g, trainer.networks(s), s, mode == "low"
        )
        peaks[mode] = memory.peak(device)

    memory.release()
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(0.95 * peaks["fast"] / total, device.index)
    try:
        assert train(trainer, chosen, graph, device).record["low_memory"], "Not tried again in low memory"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device.index)
    for mode in peaks:
        at_most(1, f"Peak over estimate, {mode}", peaks[mode] / estimates[mode])


@pytest.mark.parametrize("name", STEPS["time"])
def test_time(name, device):
    """A race of bench.py's, on a generated graph. The contenders share a process, as CUDA starts slowly."""
    pytest.importorskip("torch_geometric", reason="PyG is not installed")
    if name in SMALL:
        case, (title, _, settings) = name, SMALL[name]
        work = Workload(like_cora, "train_baseline", settings | {"model": name}, "epochs")
    else:
        kind, model = name.split("-")
        case, (title, script, settings) = name.replace("tf32", "step"), LARGE[model]
        wanted = "float32" if kind == "step" else kind
        if needed := precision.lacking(wanted, device):
            pytest.skip(f"{wanted} needs {needed}")
        scale = 0.0125 if device == CPU else 1  # just large enough for bf16
        work = Workload(partial(like_arxiv, scale), script, settings | {"precision": wanted})

    args = machine_flags(device)
    row = race(work, args, 1 if device == CPU else 5, operator.call, floor=False)
    for figures in row["contenders"].values():
        del figures["peak_mib"]  # it is that of all contenders
    record = about(case, f"bash run_all.sh gpu --device {device}", args)
    record["rows"] = [{"title": f"{title} {work.unit.removesuffix('s')}"} | row]
    file = f"gpu{'-rehearsal' if device == CPU else ''}-{name}.json"
    write_text(Path(os.environ["GPU_CHECK_OUT"], file), json.dumps(record, indent=1) + "\n")
    print(tables.markdown(record))


@pytest.mark.parametrize("name", STEPS["replay"])
def test_replay(name, device):
    """One seed without CUDA graphs and with them. Both draw the same random numbers."""
    graph = data.load("synthetic") if device == CPU else like_cora()
    trainer, chosen = shortened(name, graph, device, validate_every=1, patience=0, select="loss")
    answers, before = [], cuda_graphs.replays
    for switch in "01":
        state = training.RunState()
        with scratch(), mock.patch.dict(os.environ, CUDA_GRAPHS=switch), training.tracking(state):
            g, model, _ = runner.train(trainer, graph, chosen.settings, 0, runner.Options(device=device))
        answers.append(probabilities(g, model))
    wanted = 0 if device == CPU else 3 * (state.epochs - cuda_graphs.WARM_UP * state.phases)
    at_most(0, "Replays missed", wanted - (cuda_graphs.replays - before))
    at_most(NEAR, "Probabilities differ by", gap(*answers))


@pytest.mark.parametrize("name", STEPS["together"])
def test_together(name, device):
    """Three seeds side by side, and each alone."""
    graph = data.load("synthetic") if device == CPU else like_cora()
    trainer, chosen = shortened(name, graph, device, select="loss")

    def answer(seed):
        return probabilities(
            *runner.train(trainer, graph, chosen.settings, seed, runner.Options(device=device))[:2]
        )

    with scratch():
        together = side_by_side.run([partial(answer, seed) for seed in range(3)], device, 3)
        for seed, probabilities_there in enumerate(together):
            at_most(NEAR, f"Seed {seed}, probabilities differ by", gap(probabilities_there, answer(seed)))
