"""The timings of `bash run_all.sh gpu`: bench.py's races, on generated graphs.

The contenders share a process, since starting one with CUDA takes longer than a race does.
"""

import math
import os
import time
from argparse import Namespace
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
import torch

import data
from benchmarks.gpu_steps import NEAR, Figure, Figures, gap, is_rehearsal, probabilities, scratch, shortened
from benchmarks.timing import ROUNDED, TOLERANCE, difference, in_turn
from benchmarks.training import ARXIV, LARGE, SMALL, require_pyg
from benchmarks.worker import Job, Worker
from common.errors import Unavailable
from data.graph import Graph
from engine import cuda_graphs, devices, precision, runner, training

STEPS = [f"{kind}-{model}" for kind in ("step", "tf32", "bf16") for model in LARGE]
CASES = [*SMALL, *STEPS]
BEST, EXAMPLE, AUTOCAST = "PyG at its best", "PyG as in its examples", "PyG under autocast"
ROUNDS = 5


@cache
def like_cora() -> Graph:
    """Its nodes, features, classes and training nodes, and about its edges."""
    facts = data.describe("cora")
    graph = data.synthetic.small(facts.nodes, facts.classes, facts.features)
    train, val, test = data.splits.fractional(graph.y, 0, 140 / facts.nodes, 500 / facts.nodes)
    return replace(graph, train=train, val=val, test=test)


@cache
def like_arxiv(scale: float) -> Graph:
    return ARXIV.times(scale).graph()


def job_of(case: str, device: torch.device) -> Job:
    if case in SMALL:
        return Job(like_cora, "train_baseline", SMALL[case][2] | {"model": case}, "epochs")
    kind, model = case.split("-")
    _, script, settings = LARGE[model]
    wanted = "float32" if kind == "step" else kind
    if needed := precision.lacking(wanted, device):
        raise Unavailable(f"{wanted} needs {needed}")
    scale = 0.0125 if is_rehearsal(device) else 1  # just large enough for bf16
    return Job(partial(like_arxiv, scale), script, settings | {"precision": wanted})


def race(case: str, device: torch.device) -> Figures:
    """Median milliseconds of an epoch or a step. As in bench.py, a peer that disagrees is not timed."""
    job = job_of(case, device)
    require_pyg()
    machine = Namespace(device=str(device), threads=1, backend="auto", memory="auto", precision="float32")
    ours = Worker(job, machine)
    ours.be_ours()
    ours.time("steps")  # so that biases and BatchNorm's statistics are no longer trivial
    weights, expected = ours.weights(), ours.logits()

    contenders, untimed = {"Ours": ours}, {}
    for name in {"float32": [BEST, EXAMPLE], "tf32": [BEST], "bf16": [BEST, AUTOCAST]}[ours.precision]:
        peer = Worker(job, machine)
        try:
            peer.be_peer(weights, best=name != EXAMPLE, autocast=name == AUTOCAST)
            logits = peer.logits()
            peer.time("steps")
        except RuntimeError as error:  # PyG may lack the memory, or a kernel in bf16
            if name != AUTOCAST and not devices.ran_out_of_memory(error):
                raise
            untimed[f"{name}, ms"] = Figure(math.inf, remark=f"{name}: {str(error).partition('. ')[0][:100]}")
            continue
        difference(
            logits, expected, f"{name} and ours", TOLERANCE if ours.precision == "float32" else ROUNDED
        )
        contenders[name] = peer

    timers = {name: partial(one.time, job.work) for name, one in contenders.items()}
    if is_rehearsal(device):
        times = {name: {"median": timer(1), "spread": 0} for name, timer in timers.items()}
    else:
        times = in_turn(timers, ROUNDS)
    figures = {f"{name}, ms": Figure(1000 * one["median"]) for name, one in times.items()} | untimed
    if BEST in times:
        figures[f"{BEST} / ours"] = Figure(times[BEST]["median"] / times["Ours"]["median"])
    return figures | {"Largest spread, %": Figure(100 * max(one["spread"] for one in times.values()))}


def replay(name: str, device: torch.device) -> Figures:
    """One seed without CUDA graphs and with them. Both draw the same random numbers."""
    graph = data.load("synthetic") if is_rehearsal(device) else like_cora()
    trainer, chosen = shortened(name, graph, device, validate_every=1, patience=0, select="loss")
    figures, answers, clock, before = {}, [], list[float](), cuda_graphs.replays
    for title, switch in (("Eager", "0"), ("Replayed", "1")):
        clock.clear()
        state = training.RunState(watch=lambda epoch, score: clock.append(time.perf_counter()))
        with scratch(), mock.patch.dict(os.environ, CUDA_GRAPHS=switch), training.tracking(state):
            g, model, _ = runner.train(trainer, graph, chosen.settings, 0, runner.Options(device=device))
        answers.append(probabilities(g, model))
        figures[f"{title}, ms"] = Figure(1000 * float(np.median(np.diff(clock))))
    wanted = 0 if is_rehearsal(device) else 2 * (state.epochs - cuda_graphs.WARM_UP * state.phases)
    return figures | {
        "Replays missed": Figure(wanted - (cuda_graphs.replays - before), 0),
        "Probabilities differ by": Figure(gap(*answers), NEAR),
    }
