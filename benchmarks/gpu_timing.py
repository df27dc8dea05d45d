"""The timings of `bash run_all.sh gpu`: bench.py's races, on generated graphs.

The contenders share a process, since starting one with CUDA takes longer than a race does.
"""

import math
import operator
import os
import time
from argparse import Namespace
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
import torch

import data
from benchmarks.contenders import Workload
from benchmarks.gpu_steps import NEAR, Figure, Figures, gap, is_rehearsal, probabilities, scratch, shortened
from benchmarks.tables import NAMES
from benchmarks.training import ARXIV, LARGE, SMALL, race
from common.errors import Unavailable
from data.graph import Graph
from engine import cuda_graphs, precision, runner, training

CASES = [*SMALL, *(f"{kind}-{model}" for kind in ("step", "tf32", "bf16") for model in LARGE)]


@cache
def like_cora() -> Graph:
    """A synthetic graph with Cora's counts of nodes, features, classes and labels, and about its edges."""
    facts = data.describe("cora")
    graph = data.synthetic.small(facts.nodes, facts.classes, facts.features)
    train, val, test = data.splits.fractional(graph.y, 0, 140 / facts.nodes, 500 / facts.nodes)
    return replace(graph, train=train, val=val, test=test)


@cache
def like_arxiv(scale: float) -> Graph:
    return ARXIV.times(scale).graph()


def workload(case: str, device: torch.device) -> Workload:
    if case in SMALL:
        return Workload(like_cora, "train_baseline", SMALL[case][2] | {"model": case}, "epochs")
    kind, model = case.split("-")
    _, script, settings = LARGE[model]
    wanted = "float32" if kind == "step" else kind
    if needed := precision.lacking(wanted, device):
        raise Unavailable(f"{wanted} needs {needed}")
    scale = 0.0125 if is_rehearsal(device) else 1  # just large enough for bf16
    return Workload(partial(like_arxiv, scale), script, settings | {"precision": wanted})


def times(case: str, device: torch.device) -> Figures:
    """Median milliseconds of an epoch or a step, for each contender."""
    args = Namespace(device=str(device), threads=1, backend="auto", memory="auto", precision="float32")
    row = race(workload(case, device), args, 1 if is_rehearsal(device) else 5, operator.call, floor=False)
    figures = {
        f"{NAMES[name]}, ms": Figure(1000 * timing["median"]) for name, timing in row["contenders"].items()
    }
    figures |= {
        name: Figure(math.inf, remark=f"{NAMES[name]}: {reason}") for name, reason in row["unfit"].items()
    }
    spread = max(timing["spread"] for timing in row["contenders"].values())
    return figures | {"Largest spread, %": Figure(100 * spread)}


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
