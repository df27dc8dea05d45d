"""Evasion beside PyG's PRBCDAttack on one trained GCN, and the attacks at ogbn-arxiv's size. On the CPU."""

import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from torch import Tensor

import attacks
import data
import flips
from benchmarks.attack import time_flips
from benchmarks.contenders import describe
from benchmarks.timing import Rows, difference, summary
from benchmarks.training import ARXIV
from common.errors import Unavailable
from common.runs import Record
from data.graph import Graph
from engine import memory, runner
from extensions.aimed import Aim, default_victim
from flips import Attack

BLOCK = 100_000  # the peer's pairs in each sample
TRAINING_NODES = 1000  # of Metattack on the large graph


class Trained:
    """A default GCN, and the attacks on it. Each gives its (k, 2) flips."""

    def __init__(self, graph: Graph, seed: int):
        self.graph, self.seed, self.run = graph, seed, default_victim(graph, "gcn")
        self.g, self.model, _ = runner.train(self.run[0], graph, self.run[1], seed, runner.Options())

    def none(self, budget: int) -> np.ndarray:
        return flips.as_array([])

    def ours(self, budget: int) -> np.ndarray:
        aim = Aim(self.graph, Attack("evasion", seed=self.seed), budget, self.run)
        return aim.flips_against(self.model, self.g)

    def dice(self, budget: int) -> np.ndarray:
        attack = Attack("dice", seed=self.seed)
        pairs = attacks.greedy(self.graph, attack, attacks.dice(self.graph, attack, attacks.CPU))
        return flips.as_array(list(islice(pairs, budget)))

    def pyg(self, budget: int) -> np.ndarray:
        """With its defaults, on the same weights, nodes and pseudo-labels as ours."""
        try:
            with warnings.catch_warnings(action="ignore"):  # that `contrib` is experimental
                from torch_geometric.contrib.nn import PRBCDAttack
        except ImportError:
            raise Unavailable("PyG is not installed: pip install torch_geometric") from None
        from benchmarks.pyg import Example

        class Weighted(Example):
            def forward(self, x: Tensor, edge_index: Tensor, weight: Tensor | None) -> Tensor:  # type: ignore[override]
                h = self.layers[0](x, edge_index, weight).relu()
                return self.layers[1](h, edge_index, weight)

        weights = {name: value.numpy() for name, value in self.model.state_dict().items()}
        peer = Weighted(self.g, "gcn", self.run[1], weights).eval().requires_grad_(False)
        logits = self.model.eval()(self.g).detach()
        difference(peer(peer.x, peer.edge_index, None).numpy(), logits.numpy(), "the two GCNs")
        others = torch.from_numpy(np.setdiff1d(np.arange(self.graph.nodes), self.graph.train))
        attack = PRBCDAttack(peer, BLOCK, log=False)
        return attack.attack(peer.x, peer.edge_index, logits.argmax(1), budget, others)[1].T.numpy()

    def measure(self, attack: Callable[["Trained", int], np.ndarray], rate: float) -> Record:
        start, cpu_start = time.perf_counter(), time.process_time()
        pairs = attack(self, flips.budget(self.graph, rate))
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        with torch.no_grad():
            answers = self.model.eval()(self.g.with_graph(flips.apply(self.graph, pairs))).argmax(1).numpy()
        accuracy = 100 * float((answers == self.graph.y)[self.graph.test].mean())
        return {"seconds": seconds, "cpu_seconds": cpu_seconds, "test_acc": accuracy}


def row(victims: list[Trained], rate: float, contenders: dict[str, Any]) -> Record:
    """Each contender on each victim, in turn. Accuracy and CPU time are means over the victims."""
    rounds = [
        {name: victim.measure(attack, rate) for name, attack in contenders.items()} for victim in victims
    ]
    figures = {
        name: summary(*(of_round[name]["seconds"] for of_round in rounds))
        | {
            key: float(np.mean([of_round[name][key] for of_round in rounds]))
            for key in ("cpu_seconds", "test_acc")
        }
        for name in contenders
    }
    clean = np.mean([victim.measure(Trained.none, 0)["test_acc"] for victim in victims])
    title = f"Evading a GCN of {clean:.1f} % with {100 * rate:g} % of the edges"
    return describe(victims[0].graph) | {"title": title, "contenders": figures}


def beside_pyg(args: Namespace) -> Rows:
    victims = [Trained(data.load(args.dataset or "cora-lcc", seed), seed) for seed in range(args.rounds or 3)]
    return [row(victims, rate, {"ours": Trained.ours, "prbcd": Trained.pyg}) for rate in (0.05, 0.2)]


def large_evasion(graph: Graph) -> Record:
    return row([Trained(graph, 0)], 0.05, {"ours": Trained.ours, "DICE": Trained.dice})


def large_metattack(graph: Graph) -> Record:
    graph = replace(graph, train=graph.train[:TRAINING_NODES])
    title = f"A Metattack flip with {len(graph.train):,} training nodes; mean of 5"
    return describe(graph) | {"title": title, "contenders": {"ours": time_flips(graph, 5)}}


def with_peak(work: Callable[[Graph], Record], make: Callable[[], Graph]) -> Record:
    torch.set_flush_denormal(True)
    result = work(make())
    result["contenders"]["ours"]["peak_mib"] = memory.peak(attacks.CPU) >> 20
    return result


def large(args: Namespace) -> Rows:
    """Each in a process of its own, so that the peak memory is its own too."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        measure = partial(with_peak, make=ARXIV.times(args.scale).graph)
        return list(fresh.map(measure, (large_metattack, large_evasion)))
