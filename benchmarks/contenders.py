"""The sides of a race. bench.py gives each a process of its own, so that the peak memory is its own too."""

import importlib
import os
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

from benchmarks.timing import clock, summary
from common.errors import Unavailable
from common.runs import Record
from data.graph import Graph
from engine import cli, cuda_graphs, memory, precision, presets, runner, training
from engine.inputs import Inputs

GPU_EPOCHS = 200  # the fewest that are timed there: a whole run, so that its capture counts as it would
MATRIX_PRODUCTS = {"mm", "mv", "bmm", "addmm", "addmm_", "sparse_sampled_addmm", "spmm_sum"}
MATRIX_PRODUCTS |= {"_embedding_bag", "_embedding_bag_forward_only"}  # ops.multiply's wide sparse product


@dataclass(frozen=True)
class Workload:
    graph: Callable[[], Graph]  # called in the contender's process
    script: str  # a trainer
    settings: Record
    unit: str = "steps"  # or "epochs": steps, each with its validation


def describe(graph: Graph) -> Record:
    return {"graph": graph.name, "synthetic": graph.synthetic, "nodes": graph.nodes, "edges": graph.edges}


class Contender:
    """Holds the graph and measures. A subclass adds `steps(count)`, `epochs(count)` and `val_logits()`."""

    val_logits: Callable[[], Tensor]

    def __init__(self, work: Workload, args: Namespace):
        self.device, self.mode, self.unit = cli.set_up_machine(args), args.memory, work.unit
        self.trainer = importlib.import_module(work.script).TRAINER
        torch.manual_seed(0)
        self.graph = work.graph()
        self.facts: Record = {"loaded_mib": self.bytes_held() >> 20}
        self.given = {"precision": args.precision} | work.settings
        self.s = self.trainer.settings_class(**self.given)
        self.precision = precision.usable(self.s, self.graph.nodes, self.device)

    def bytes_held(self) -> int:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.memory_allocated(self.device) if on_gpu else psutil.Process().memory_info().rss

    def inputs(self, s: Any) -> Inputs:
        """The graph as our trainers read it under these settings, noting their memory mode and estimate."""
        g = Inputs(self.graph, self.device, s.normalise)
        memory.plan(g, self.trainer.networks(s), s, self.mode)
        estimate = memory.estimate(g, self.trainer.networks(s), s, g.low_memory)
        self.facts |= {"low_memory": g.low_memory, "estimate_mib": estimate >> 20}
        return g

    def describe(self) -> Record:
        return describe(self.graph) | {"precision": self.precision}

    def memory(self) -> Record:
        return self.facts | {"peak_mib": memory.peak(self.device) >> 20}

    @torch.no_grad()
    def logits(self) -> np.ndarray:
        with memory.advising(self.device, self.mode), precision.using(self.precision, self.device):
            return self.val_logits().cpu().numpy()

    def time(self, count: int, unit: str = "") -> float:
        """Seconds for each of `count` steps, epochs or validations; by default, of the workload's unit."""
        if self.device.type == "cuda" and (unit or self.unit) == "epochs":
            count = max(count, GPU_EPOCHS)
        start = clock(self.device)
        with memory.advising(self.device, self.mode), precision.using(self.precision, self.device):
            getattr(self, unit or self.unit)(count)
        return (clock(self.device) - start) / count

    def whole_run(self) -> Record:
        """Train a seed under the default preset, with an empty cache. The test set is not scored."""
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["GRAPH_CACHE"] = scratch
            options = runner.Options(Path(scratch), self.device, self.mode, test=False)
            chosen = presets.resolve(self.trainer, self.graph, None, self.given)
            self.inputs(chosen.settings)
            record = runner.Run(self.trainer, self.graph, chosen, 0, options).record()
        kept = ("preset", "settings", "epochs", "val_acc", "cpu_seconds")
        figures = {key: record[key] for key in kept} | {
            "leaderboard": record["details"].get("leaderboard", [])
        }
        return figures | summary(record["seconds"]) | self.memory()


class Ours(Contender):
    """The trainer's own model, optimiser and choice of memory mode."""

    def __init__(self, work: Workload, args: Namespace):
        super().__init__(work, args)
        self.g = self.inputs(self.s)
        self.model = self.trainer.build(self.g, self.s)
        self.optimiser = training.optimiser_for(self.model.parameter_groups(), self.s)
        self.network = getattr(self.model, "experts", [self.model])[-1]  # what a peer rebuilds

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    def too_large_for(self, peers: list[str]) -> dict[str, str]:
        """Those of PyG's contenders whose arrays alone exceed the free memory, each with the figures.

        A hidden layer keeps four arrays (for BatchNorm, ReLU, dropout and the next weights) and two more
        come and go. Without a fused product, two arrays of edges x width do too.
        """
        graph, s, free = self.graph, self.s, memory.available(self.device) / memory.GIB
        entries = graph.adj.nnz + graph.nodes
        floats = graph.nodes * (graph.features + (4 * s.layers - 2) * s.hidden) + 8 * entries
        needs = {
            name: 4 * (floats + 2 * entries * s.hidden * (name == "pyg-example")) / memory.GIB
            for name in peers
        }
        return {
            name: f"needs about {gib:.0f} GiB, with {free:.0f} free"
            for name, gib in needs.items()
            if gib > free
        }

    def val_logits(self) -> Tensor:
        return self.network.eval()(self.g, self.g.val)

    def steps(self, count: int) -> None:
        self.model.train()
        for _ in range(count):
            self.optimiser.zero_grad()
            self.model.loss(self.g).backward()
            self.optimiser.step()

    def epochs(self, count: int) -> None:
        with cuda_graphs.using(
            cuda_graphs.serve(partial(self.trainer.code, self.s), self.device, self.g.nodes)
        ):
            training.fit_network(self.model, self.g, replace(self.s, epochs=count, patience=0))

    @torch.no_grad()
    def validations(self, count: int) -> None:
        for _ in range(count):
            self.model.eval().predict(self.g, self.g.val)


class Floor(Ours, TorchDispatchMode):
    """Records the dense and sparse matrix products of our work, and replays them with nothing between."""

    def __init__(self, work: Workload, args: Namespace):
        Ours.__init__(self, work, Namespace(**vars(args) | {"memory": "fast"}))
        TorchDispatchMode.__init__(self)
        self.products: list[Callable[[], object]] = []
        self.time(1)  # what is computed only once is no part of a step
        with self:
            self.time(1)
        self.unit = "replays"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.mm.default:  # the floor does not even allocate these results
            self.products.append(partial(torch.mm, *args, out=torch.empty_like(result)))
        elif func.overloadpacket.__name__ in MATRIX_PRODUCTS:
            self.products.append(partial(func, *args, **(kwargs or {})))
        return result

    @torch.no_grad()
    def replays(self, count: int) -> None:
        for product in self.products * count:
            product()

    def memory(self) -> Record:
        return {}  # it holds every product's operands, so its peak means nothing


contender: Contender  # in a Remote's process


def create(kind: type[Contender], *arguments: Any) -> None:
    global contender
    contender = kind(*arguments)


def call(method: str, *arguments: Any) -> Any:
    return getattr(contender, method)(*arguments)


class Remote:
    """`kind(*arguments)` in a fresh process, which ends with the stack. Its methods are called as usual."""

    def __init__(self, stack: ExitStack, kind: type[Contender], *arguments: Any):
        self.pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        self.wait_for(create, kind, *arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self.wait_for, call, method)

    def wait_for(self, *task: Any) -> Any:
        try:
            return self.pool.submit(*task).result()
        except BrokenProcessPool:
            raise Unavailable("a process was killed: it probably ran out of memory. Lower --scale.") from None
