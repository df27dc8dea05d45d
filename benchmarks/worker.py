"""One contender of a benchmark, in a process of its own, so that the peak memory is its own too."""

import importlib
import os
import resource
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import clock
from common.errors import Unavailable
from data.graph import Graph
from engine import cli, memory, precision, presets, runner, training
from engine.inputs import Inputs
from engine.trainer import Trainer

MATRIX_PRODUCTS = {"mm", "mv", "bmm", "addmm", "addmm_", "sparse_sampled_addmm", "spmm_sum"}
MATRIX_PRODUCTS |= {"_embedding_bag", "_embedding_bag_forward_only"}  # ops.multiply's wide sparse product


@dataclass(frozen=True)
class Job:
    graph: Callable[[], Graph]  # called in the contender's process
    script: str  # a trainer
    settings: dict[str, Any]
    work: str = "steps"  # or "epochs": steps, each with its validation


class Ours:
    """The trainer's own model, optimiser and choice of memory mode."""

    def __init__(self, g: Inputs, trainer: Trainer, s: Any, mode: str):
        memory.plan(g, trainer.networks(s), s, mode)
        self.g, self.s, self.model = g, s, trainer.build(g, s)
        self.optimiser = training.optimiser_for(self.model.parameter_groups(), s)
        experts: Any = getattr(self.model, "experts", [self.model])
        self.network = experts[-1]  # what the peer rebuilds

    def logits(self) -> Tensor:
        return self.network.eval()(self.g, self.g.val)

    def steps(self, count: int) -> None:
        self.model.train()
        for _ in range(count):
            self.optimiser.zero_grad()
            self.model.loss(self.g).backward()
            self.optimiser.step()

    def epochs(self, count: int) -> None:
        training.fit_network(self.model, self.g, replace(self.s, epochs=count, patience=0))

    @torch.no_grad()
    def validations(self, count: int) -> None:
        for _ in range(count):
            self.model.eval().predict(self.g, self.g.val)


class Floor(TorchDispatchMode):
    """Records the dense and sparse matrix products of some work, and replays them with nothing between."""

    def __init__(self, work: Callable[[int], None]):
        super().__init__()
        self.products: list[Callable[[], Any]] = []
        work(1)  # what is computed only once is no part of a step
        with self:
            work(1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.mm.default:  # the floor does not even allocate these results
            self.products.append(partial(torch.mm, *args, out=torch.empty_like(result)))
        elif func.overloadpacket.__name__ in MATRIX_PRODUCTS:
            self.products.append(partial(func, *args, **(kwargs or {})))
        return result

    @torch.no_grad()
    def steps(self, count: int) -> None:
        for _ in range(count):
            for product in self.products:
                product()

    epochs = steps


class Worker:
    def __init__(self, job: Job, machine: Namespace):
        self.device, self.mode, self.job = cli.set_up_machine(machine), machine.memory, job
        self.trainer = importlib.import_module(job.script).TRAINER
        torch.manual_seed(0)
        torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports much, which is no graph's memory
        self.facts: dict[str, Any] = {"idle_mib": self.held() >> 20}
        self.graph = job.graph()
        self.facts["loaded_mib"] = self.held() >> 20
        self.given = {"precision": machine.precision} | job.settings
        self.s = self.trainer.settings_class(**self.given)
        self.precision = precision.usable(self.s, self.graph.nodes, self.device)
        self.contender: Any = None

    def held(self) -> int:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.memory_allocated(self.device) if on_gpu else psutil.Process().memory_info().rss

    def inputs(self) -> Inputs:
        return Inputs(self.graph, self.device, self.s.normalise)

    def be_ours(self) -> None:
        g = self.inputs()
        self.contender = Ours(g, self.trainer, self.s, self.mode)
        self.note_estimate(g, self.s)

    def note_estimate(self, g: Inputs, s: Any) -> None:
        estimate = memory.estimate(g, self.trainer.networks(s), s, g.low_memory)
        self.facts |= {"low_memory": g.low_memory, "estimate_mib": estimate >> 20}

    def be_floor(self) -> None:
        with precision.using(self.precision, self.device):
            self.contender = Floor(getattr(Ours(self.inputs(), self.trainer, self.s, "fast"), self.job.work))

    def be_peer(self, weights: dict[str, np.ndarray], best: bool, autocast: bool = False) -> None:
        from benchmarks.pyg import Peer

        self.precision = "float32"  # --precision is ours alone
        if self.device.type == "cpu" and sys.platform == "linux":  # fail, rather than swamp the machine
            limit = psutil.Process().memory_info().data + int(0.9 * memory.available(self.device))
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or limit < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        self.contender = Peer(
            self.inputs(), self.trainer.networks(self.s)[-1], self.s, weights, best, autocast
        )

    def peer_needs(self, best: bool) -> tuple[int, int]:
        """Roughly the bytes that PyG needs, and those that are free.

        A hidden layer keeps four arrays (for BatchNorm, ReLU, dropout and the next weights) and two more
        come and go. Without a fused product, two arrays of edges x width do too.
        """
        graph, s = self.graph, self.s
        entries = graph.adj.nnz + graph.nodes
        floats = graph.nodes * (graph.features + (4 * s.layers - 2) * s.hidden) + 8 * entries
        return 4 * (floats + (0 if best else 2 * entries * s.hidden)), memory.available(self.device)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: one.cpu().numpy() for name, one in self.contender.network.state_dict().items()}

    @torch.no_grad()
    def logits(self) -> np.ndarray:
        with precision.using(self.precision, self.device):
            return self.contender.logits().cpu().numpy()

    def time(self, work: str, count: int = 1) -> float:
        """Seconds for each of `count` steps, epochs or validations."""
        start = clock(self.device)
        with precision.using(self.precision, self.device):
            getattr(self.contender, work)(count)
        return (clock(self.device) - start) / count

    def seed(self) -> dict[str, Any]:
        """A whole run under the default preset, with an empty cache. The test set is not scored."""
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["GRAPH_CACHE"] = scratch
            options = runner.Options(Path(scratch), self.device, self.mode, test=False)
            chosen = presets.resolve(self.trainer, self.graph, None, self.given)
            self.note_estimate(self.inputs(), chosen.settings)
            start = clock(self.device)
            record = runner.run(self.trainer, self.graph, chosen, 0, options)
            seconds = clock(self.device) - start
        kept = ("preset", "settings", "epochs", "val_acc", "cpu_seconds")
        return {
            "seconds": seconds,
            "precision": record["settings"]["precision"],
            **{key: record[key] for key in kept},
            **{key: value for key, value in record["details"].items() if key == "leaderboard"},
        }

    def memory(self) -> dict[str, Any]:
        return self.facts | {"peak_mib": memory.peak(self.device) >> 20}

    def describe(self) -> dict[str, Any]:
        graph = self.graph
        sizes = {"nodes": graph.nodes, "edges": graph.edges}
        return {"graph": graph.name, "synthetic": graph.synthetic, **sizes, "precision": self.precision}


worker: Worker


def start(job: Job, machine: Namespace) -> None:
    global worker
    worker = Worker(job, machine)


def call(method: str, *arguments: Any) -> Any:
    with memory.advising(worker.device, worker.mode):
        return getattr(worker, method)(*arguments)


class Remote:
    """A `Worker` in a fresh process. `remote("time", "steps")` calls its method, and waits."""

    def __init__(self, stack: ExitStack, job: Job, machine: Namespace):
        self.pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        self.wait(start, job, machine)

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self.wait(call, method, *arguments)

    def wait(self, *task: Any) -> Any:
        try:
            return self.pool.submit(*task).result()
        except BrokenProcessPool:
            raise Unavailable("a process was killed: it probably ran out of memory. Lower --scale.") from None
