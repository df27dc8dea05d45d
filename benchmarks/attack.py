"""Metattack beside DeepRobust 0.2.11's: first the same gradient, then the time of a flip.

Of DeepRobust's many dependencies, Metattack needs only scikit-learn and tqdm.
"""

import importlib.util
import io
import sys
import time
import warnings
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import attacks
import data
from benchmarks.contenders import describe
from benchmarks.timing import Rows, difference, summary, timer
from common.errors import Unavailable
from common.runs import Record
from data.graph import Graph
from engine import memory
from engine.constraints import FlipConstraints
from flips import Pair

TOLERANCE = 1e-5  # of the largest entry of the gradient


def run(args: Namespace) -> Rows:
    """On the CPU. DeepRobust makes a single flip; our search slows a little as flips accumulate."""
    graph, flips = data.load(args.dataset or "cora-lcc"), max(2, round(50 * args.scale))
    peer, ours = compare(graph), time_flips(graph, flips)
    rows = [
        describe(graph)
        | {"title": f"A flip; ours: mean of {flips}", "contenders": {"ours": ours, "deeprobust": peer}}
    ]
    if args.scale == 1 and not args.dataset:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that the memory is the attack's own
            rows.append(fresh.submit(ours_alone, "pubmed-prognn", 10).result())
    return rows


def compare(graph: Graph) -> Record:
    """DeepRobust's time for a Meta-Self flip, once it agrees with ours from the same weights and labels."""
    known, rng = attacks.attacker_data(graph), np.random.default_rng(0)
    surrogate = attacks.Surrogate(known, graph.adj)
    labels = surrogate.pseudo_labels(rng)
    weights = attacks.initial_weights(known, rng)
    gradient = attacks.meta_gradient(surrogate, weights, labels, 0)
    ours = attacks.best_flip(gradient, FlipConstraints(graph.adj))
    expected, theirs, seconds = peer_flip(graph, weights, labels)
    error = difference(
        gradient.dense().fill_diagonal_(0).numpy(), expected.numpy(), "the gradients", TOLERANCE
    )
    return summary(seconds) | {"gradient_error": error, "same_flip": set(ours or ()) == set(theirs)}


def peer_class() -> Any:
    """DeepRobust's Metattack. Its package's __init__, which needs numba and torch_sparse, is skipped."""
    name = "deeprobust.graph.global_attack"
    if not importlib.util.find_spec("deeprobust") or not (spec := importlib.util.find_spec(name)):
        raise Unavailable("DeepRobust is not installed: pip install --no-deps deeprobust==0.2.11")
    package: Any = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    package.BaseAttack = importlib.import_module(f"{name}.base_attack").BaseAttack
    return importlib.import_module(f"{name}.mettack").Metattack


def peer_flip(graph: Graph, weights: attacks.Weights, labels: Tensor) -> tuple[Tensor, Pair, float]:
    """DeepRobust's gradient, flip and seconds, at its fastest: sparse features, and no degree test."""
    surrogate = SimpleNamespace(
        nfeat=graph.features,
        nclass=graph.classes,
        hidden_sizes=[attacks.HIDDEN],
        with_relu=False,
        output=torch.eye(graph.classes)[labels],
    )
    peer = peer_class()(surrogate, graph.nodes, lambda_=0)
    peer.weights, peer._initialize = [w.clone() for w in weights], lambda: None  # in place of its own draw
    gradients: list[Tensor] = []
    peer.adj_changes.register_hook(gradients.append)
    adj, others = graph.adj.toarray(), np.setdiff1d(np.arange(graph.nodes), graph.train)
    silent = io.StringIO()
    with redirect_stdout(silent), redirect_stderr(silent), warnings.catch_warnings(action="ignore"):
        started = time.perf_counter()
        peer.attack(graph.x, adj, labels.numpy(), graph.train, others, 1, ll_constraint=False)
        seconds = time.perf_counter() - started
    i, j = np.argwhere(peer.modified_adj.numpy() != adj)[0].tolist()
    return gradients[0], (i, j), seconds


def time_flips(graph: Graph, flips: int) -> Record:
    """The mean time of our first flips. As for the peer, pseudo-labels are not timed."""
    attack = attacks.Attack()
    pairs = attacks.greedy(graph, attack, attacks.metattack(graph, attack, attacks.CPU))
    return summary(timer(lambda: next(pairs), attacks.CPU)(flips))


def ours_alone(dataset: str, flips: int) -> Record:
    """A row for a graph that DeepRobust cannot hold."""
    torch.set_flush_denormal(True)
    graph = data.load(dataset)
    ours = time_flips(graph, flips) | {"peak_mib": memory.peak(attacks.CPU) >> 20}
    return describe(graph) | {"title": f"A flip; ours: mean of {flips}", "contenders": {"ours": ours}}
