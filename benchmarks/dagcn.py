"""DSKNN's approximate search beside the exact one: CPU seconds, recall, and DaGCN's accuracy with each."""

import time
from argparse import Namespace
from dataclasses import asdict, replace

import numpy as np
import scipy.sparse as sp

import data
from benchmarks.contenders import describe
from benchmarks.timing import Rows, summary
from benchmarks.training import ARXIV, SEEDS, paired_runs, shortened, with_pooled
from common.runs import Record
from data.graph import Graph
from engine import presets
from engine.inputs import Inputs, unit_rows
from extensions.neighbours import approximate_neighbours
from train_dagcn import TRAINER, Settings, binarised, nearest_neighbours

SEARCHES = {"exact": nearest_neighbours, "approximate": approximate_neighbours}
K = Settings().neighbours
SAMPLE = 1000  # nodes that recall is measured on


def gaussian(nodes: float, rank: int) -> Graph:
    """ogbn-arxiv's counts of features and classes. The higher the features' rank, the harder for an index."""
    facts, nodes = data.describe(ARXIV.like), max(400, round(nodes))
    graph = data.synthetic.skewed(nodes, nodes, rank, facts.classes)
    basis, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((facts.features, rank), np.float32))
    return replace(graph, name=f"Gaussian of rank {rank}", x=graph.x @ basis.T)


def recall(x: np.ndarray | sp.csr_array, neighbours: np.ndarray) -> float:
    """The share of the neighbours found that are as similar as a node's K-th, so that no tie is a miss."""
    unit, count, hits = unit_rows(x), neighbours.shape[1], []
    sample = np.random.default_rng(0).permutation(len(neighbours))[:SAMPLE]
    for nodes in np.array_split(sample, 20):
        cosines = (unit @ (unit[nodes].toarray() if sp.issparse(unit) else unit[nodes]).T).T.copy()
        cosines[np.arange(len(nodes)), nodes] = -np.inf
        least = np.partition(cosines, -count)[:, [-count]]
        hits.append(np.take_along_axis(cosines, neighbours[nodes], 1) >= least - 1e-6)
    return float(np.concatenate(hits).mean())


def searched(graph: Graph, *names: str) -> Record:
    x, g = binarised(graph.x) if presets.has_words(graph) else graph.x, Inputs(graph)
    contenders = {}
    for name in names:
        start = time.process_time()
        neighbours = SEARCHES[name](x, None, K, g)["nodes"].numpy()
        contenders[name] = summary(time.process_time() - start) | {"recall": recall(x, neighbours)}
    return describe(graph) | {"contenders": contenders}


def search(args: Namespace) -> Rows:
    """Both searches on real features, and on noise of full rank, which is the hardest case."""
    graphs = [data.load(name) for name in ([args.dataset] if args.dataset else ["pubmed", "cs", "photo"])]
    return [searched(graph, *SEARCHES) for graph in (*graphs, gaussian(50_000 * args.scale, rank=128))]


def scaling(args: Namespace) -> Rows:
    return [searched(gaussian(nodes * args.scale, rank=16), "approximate") for nodes in (100_000, 1_000_000)]


def accuracy(args: Namespace) -> Rows:
    """Whole runs in pairs, under the preset that a large graph gets."""
    rows = []
    for name in [args.dataset] if args.dataset else ["cora", "citeseer"]:
        graphs = [data.load(name, seed) for seed in range(args.rounds or SEEDS)]
        chosen = presets.resolve(TRAINER, graphs[0], "general", shortened(args, "epochs", "cvae_steps"))
        variants = {
            used: asdict(chosen.settings) | {"approximate": used == "approximate"} for used in SEARCHES
        }
        rows.append(paired_runs("DaGCN", "train_dagcn", graphs, variants, args))
    return with_pooled(rows)
