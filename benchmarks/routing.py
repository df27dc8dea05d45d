"""Mowst's routed inference beside a full pass of its own GNN: `python bench.py query all-nodes`.

Both sides hold the same operators and features, and neither keeps anything that a weight has entered.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
import train_mowst
from benchmarks.contenders import describe
from benchmarks.timing import Rows, Timer, difference, in_turn, timer
from benchmarks.training import MOWST, PRODUCTS, shortened
from common.runs import Record
from engine import memory, presets, runner
from engine.inputs import Inputs, pick
from engine.ops import tensor
from extensions.work import Counting, work_of
from routing import THRESHOLD, Router

QUERIES = 200  # different ones of each size, asked in turn
LARGE: Record = MOWST | {"variant": "in-turn"}


def query(args: Namespace) -> Rows:
    """Ask for one node, 100 nodes and all, of a Mowst trained in turns with its default preset."""
    graph = data.load(args.dataset or "pubmed", 0, "fractional")
    chosen = presets.resolve(
        train_mowst.TRAINER, graph, None, {"variant": "in-turn"} | shortened(args, "epochs")
    )
    s, options = chosen.settings, runner.Options(device=torch.device(args.device), memory=args.memory)
    g, model, _ = runner.train(train_mowst.TRAINER, graph, s, 0, options)
    about = {"title": f"{s.layers} x {s.hidden} Mowst-GCN, trained", "settings": asdict(s)}
    rng, count, rows = np.random.default_rng(0), max(5, round(QUERIES * args.scale)), []
    for size in (1, min(100, g.nodes), None):
        queries = [rng.choice(g.nodes, size, replace=False) for _ in range(count)] if size else [None]
        rows.append(about | beside_full_pass(model, g, queries, THRESHOLD, args.rounds or 7))
    return rows


def all_nodes(args: Namespace) -> Rows:
    """Ask for all nodes. With untrained weights, the threshold sets the share routed: none, half, and all."""
    torch.manual_seed(0)
    size, s = PRODUCTS.times(0.04 * args.scale), train_mowst.Settings(**LARGE)
    g = Inputs(size.graph(), args.device)
    memory.plan(g, train_mowst.TRAINER.networks(s), s, args.memory)
    model: Any = train_mowst.build(g, s).eval().requires_grad_(False)
    about = {"title": "3 x 256 Mowst-GCN, untrained", "settings": LARGE}
    thresholds = 0.0, model.expert_output(0, g, None).c.median().item(), 1.0
    return [
        about | beside_full_pass(model, g, [None], threshold, args.rounds or 3) for threshold in thresholds
    ]


@torch.no_grad()
def beside_full_pass(model: Any, g: Inputs, queries: list[Any], threshold: float, rounds: int) -> Record:
    """A query is node numbers, or None for all. Each call gets a fresh tensor, so its field is cut anew."""

    def fresh(nodes: np.ndarray | None) -> Tensor | None:
        return None if nodes is None else tensor(nodes, g.device)

    routers = {"routed": Router(model, g, threshold=threshold)}
    if queries[0] is not None:
        routers["served"] = Router(model, g, threshold=threshold, serve=True)
    counting = Counting(g)
    every = torch.stack([output.log_p.exp() for output in model.outputs(counting, None)])  # (M, N, C)
    work: Record = {"full": dict(zip(("nodes", "edges"), work_of(counting.reads), strict=True))}
    gaps, numbers = [], torch.arange(g.nodes, device=g.device)
    for name, router in routers.items():
        counts = []
        for nodes in queries:
            prediction, done = router(rows := fresh(nodes))
            expected = every[prediction.columns["expert"], pick(numbers, rows)].cpu().numpy()
            answers = prediction.probabilities.cpu().numpy()
            gaps.append(difference(answers, expected, f"{name} and full outputs"))
            counts.append((done.asked[-1] / done.asked[0], done.nodes, done.edges))
        work[name] = dict(zip(("share", "nodes", "edges"), np.mean(counts, 0).tolist(), strict=True))

    def asking(answer: Callable[[Any], Any]) -> Timer:
        stream = map(fresh, cycle(queries))
        return timer(work=lambda: answer(next(stream)), device=g.device)

    contenders: dict[str, Any] = {"full": lambda rows: model.experts[-1](g), **routers}
    times = in_turn({name: asking(answer) for name, answer in contenders.items()}, rounds)
    return describe(g.graph) | {
        "query": None if queries[0] is None else len(queries[0]),
        "threshold": threshold,
        "difference": max(gaps),
        "contenders": {name: times[name] | {"work": work[name]} for name in contenders},
    }
