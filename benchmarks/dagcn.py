"""DSKNN's approximate search beside the exact one, and a seed of DaGCN beside an earlier checkout's.

Times are CPU seconds.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

import data
from benchmarks.precision import one_run, with_pooled
from benchmarks.reproduction import checkout, children_seconds, require_before
from benchmarks.timing import Rows, summary
from benchmarks.training import ARXIV
from common.errors import UserError, note
from common.files import ROOT, cache_dir
from common.settings import flag
from data.graph import Graph
from engine import presets
from engine.inputs import Inputs, unit_rows
from extensions.neighbours import approximate_neighbours
from train_dagcn import TRAINER, Search, Settings, binarised, nearest_neighbours

K = Settings().neighbours
SAMPLE = 1000  # nodes that recall is measured on
SEEDS = 5


def gaussian(nodes: float, rank: int) -> Graph:
    """ogbn-arxiv's counts of features and classes. The higher the features' rank, the harder for an index."""
    facts, nodes = data.describe(ARXIV.like), max(400, round(nodes))
    graph = data.synthetic.skewed(nodes, nodes, rank, facts.classes)
    basis, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((facts.features, rank), np.float32))
    return replace(graph, name=f"Gaussian of rank {rank}", x=graph.x @ basis.T)


def timed(search: Search, x: Any, g: Inputs) -> tuple[float, np.ndarray]:
    start = time.process_time()
    nodes = search(x, None, K, g)["nodes"].numpy()
    return time.process_time() - start, nodes


def recall(x: Any, found: np.ndarray) -> float:
    """The share of the neighbours found that are as similar as a node's K-th, so that no tie is a miss."""
    unit, hits = unit_rows(x), []
    sample = np.random.default_rng(0).permutation(len(found))[:SAMPLE]
    for nodes in np.array_split(sample, 20):
        cosines = (unit @ (unit[nodes].toarray() if sp.issparse(unit) else unit[nodes]).T).T.copy()
        cosines[np.arange(len(nodes)), nodes] = -np.inf
        least = np.partition(cosines, -found.shape[1])[:, [-found.shape[1]]]
        hits.append(np.take_along_axis(cosines, found[nodes], 1) >= least - 1e-6)
    return float(np.concatenate(hits).mean())


def searched(graph: Graph, exactly: bool) -> dict[str, Any]:
    note(f"DSKNN, {graph.name}, {graph.nodes:,} nodes")
    x, g = binarised(graph.x) if presets.has_words(graph) else graph.x, Inputs(graph)
    seconds, found = timed(approximate_neighbours, x, g)
    return {
        "graph": graph.name,
        "synthetic": graph.synthetic,
        "nodes": graph.nodes,
        "features": graph.features,
        "seconds": seconds,
        "recall": recall(x, found),
        "exact_seconds": timed(nearest_neighbours, x, g)[0] if exactly else None,
    }


def search(args: Namespace) -> Rows:
    """On real features, and on noise of full rank, which is the hardest case."""
    graphs = [data.load(name) for name in ([args.dataset] if args.dataset else ["pubmed", "cs", "photo"])]
    return [searched(graph, exactly=True) for graph in (*graphs, gaussian(50_000 * args.scale, rank=128))]


def scaling(args: Namespace) -> Rows:
    graphs = (gaussian(nodes * args.scale, rank=16) for nodes in (100_000, 1_000_000))
    small, large = (searched(graph, exactly=False) for graph in graphs)
    return [small, large | {"growth": large["seconds"] / small["seconds"]}]


def accuracy(args: Namespace) -> Rows:
    """Whole runs in pairs, under the preset that a large graph gets."""
    rows: Rows = []
    for name in [args.dataset] if args.dataset else ["cora", "citeseer"]:
        note(f"DaGCN with both searches, {name}")
        runs: dict[str, list[dict[str, Any]]] = {"exact": [], "approximate": []}
        for seed in range(args.rounds or SEEDS):
            graph = data.load(name, seed)
            settings = asdict(presets.resolve(TRAINER, graph, "general", shortened(args)).settings)
            for used, made in runs.items():
                changed = settings | {"approximate": used == "approximate"}
                made.append(one_run("train_dagcn", graph, changed, seed, args))
        rows.append({"title": "DaGCN", "graph": graph.name, "synthetic": graph.synthetic, "runs": runs})
    return with_pooled(rows)


def shortened(args: Namespace) -> dict[str, int]:
    return dict.fromkeys(("epochs", "cvae_steps"), max(2, round(500 * args.scale))) if args.scale < 1 else {}


def one_seed(root: Path, words: list[str]) -> tuple[float, dict[str, Any]]:
    """The whole command with an empty cache, and its record."""
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"GRAPH_CACHE": scratch, "GRAPH_MIRROR": str(cache_dir())}
        command = [sys.executable, str(root / "train_dagcn.py"), *words, "--out", scratch]
        before = children_seconds()
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        seconds = children_seconds() - before
    if done.returncode:
        raise UserError(f"{command[1]} failed: {''.join(done.stderr.strip().splitlines()[-1:])}")
    return seconds, json.loads(done.stdout.splitlines()[0])


def seed(args: Namespace) -> Rows:
    """Each checkout under its own default preset, in turn."""
    require_before(args)
    graph = data.load(name := args.dataset or "cora")  # which puts its files in the cache
    words = ["--dataset", name, "--seeds", "1", "--no-test", "--json", "--device", args.device]
    for setting, count in shortened(args).items():
        words += [flag(setting), str(count)]
    seconds: dict[str, list[float]] = {"before": [], "now": []}
    with tempfile.TemporaryDirectory() as scratch:
        roots = {"before": checkout(args.before, Path(scratch, "checkout")), "now": ROOT}
        for side in list(roots) * (args.rounds or 2):
            note(f"DaGCN, {graph.name}, {side}")
            taken, record = one_seed(roots[side], words)
            seconds[side].append(taken)
    title = f"DaGCN, CVAE, DSKNN and {record['epochs']:,} epochs (preset {record['preset']})"
    sides = {side: summary(seconds[side]) for side in roots}
    return [{"title": title, "graph": graph.name, "synthetic": graph.synthetic, **sides}]
