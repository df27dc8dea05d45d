"""Find the nodes that GCN fails on: DaGCN's label-feature smoothing alignment, as a tool.

    python ooc.py --dataset cora --csv nodes.csv

A node is under GCN's control (UC) if smoothing an MLP's predictions and smoothing the training labels point
to the same class, and out of it (OOC) otherwise. The counts are for the original graph, for the DSKNN graph
that train_dagcn.py builds, and for the two combined, which here means UC on either. No test label is read.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

import train_dagcn
from common import csv_export, fingerprint, published
from common.errors import note, run_script
from common.runs import Record
from data.graph import Graph, adjacency
from engine import alignment, cli, presets, runner
from engine.alignment import Alignment
from engine.inputs import Inputs
from engine.network import Network

GRAPHS = ("original", "dsknn", "combined")
DEGREES = (0, 1, 2, 3, 4, 5, 7, 10, 20, 50)  # where each bin starts
DISTANCES = (1, 2, 3, 4, 5, 6, np.inf)
MULTIPLES = (0.25, 0.5, 1, 2, 4, 8)  # of a graph's own number of labels, for Theorem 2
DRAWS = 5  # label sets for each


def align_both(g: Inputs, s: train_dagcn.Settings, seed: int) -> tuple[Alignment, Alignment]:
    """On the original graph and on the DSKNN graph."""
    s = replace(s, vng=s.vng and s.similarity == "both")  # otherwise Ŝ does not depend on the CVAE
    model = train_dagcn.build(g, s)
    train_dagcn.train_generator(model, g, s)
    _, (_, dsknn) = model.fixed_views(g)
    return alignment.align(g, seed), alignment.align(g, seed, dsknn)


def under_control(alignments: tuple[Alignment, Alignment], rule: str) -> dict[str, np.ndarray]:
    """(N,) bool for each of GRAPHS."""
    original, second = (each.uc(rule) for each in alignments)
    return dict(zip(GRAPHS, (original, second, original | second), strict=True))


def binned(values: np.ndarray, starts: tuple[float, ...], ooc: np.ndarray) -> dict[str, list[Any]]:
    """How many nodes fall in each bin, and how many of those are OOC."""

    def name(start: float, end: float) -> str:
        if end == np.inf:
            return "none" if start == np.inf else f"{start}+"
        return f"{start}" if end == start + 1 else f"{start}–{end - 1}"

    places = np.searchsorted(starts, values, side="right") - 1
    return {
        "bins": list(map(name, starts, (*starts[1:], np.inf))),
        "nodes": np.bincount(places, minlength=len(starts)).tolist(),
        "ooc": np.bincount(places[ooc], minlength=len(starts)).tolist(),
    }


# Theorem 2 beside simulation: the chance that a node has no label within two hops, in a graph of n nodes and
# m edges where q nodes, chosen at random, are labelled.


def theorem2_formula(n: int, m: int, q: int) -> float:
    """As the talk prints it. A factor that would be negative, on a tiny or nearly complete graph, is 0."""

    def product(edges: int, first: int, last: int) -> float:
        pairs = (n * (n - 1) - 2 * np.arange(first, last + 1)).clip(min=1)
        return float((1 - 2 * max(edges, 0) / pairs).clip(min=0).prod())

    return (1 - q / n) * max(0, 1 - q / (n - 1)) * product(m, 1, q) * product(m - 1, q, 2 * q)


def random_graph(n: int, m: int, random: np.random.Generator) -> sp.csr_array:
    """G(n, m): m different pairs. Pair number k joins k mod n to the node k // n + 1 places further round."""
    chosen = random.choice(n * (n - 1) // 2, m, replace=False, shuffle=False)
    return adjacency(chosen % n, (chosen % n + chosen // n + 1) % n, n)


def unreached(adj: sp.csr_array, labelled: np.ndarray) -> float:
    """The share of all nodes that are neither labelled nor within two hops of a label."""
    reached = np.zeros(adj.shape[0], dtype=np.float32)
    reached[labelled] = 1
    for _ in range(2):
        reached += adj @ reached
    return float((reached == 0).mean())


def theorem2_sweep(adj: sp.csr_array, edges: int, labels: int, seed: int) -> dict[str, list[float]]:
    """For several q: the formula, a random graph of this size, and this graph with random labels."""
    n, random = adj.shape[0], np.random.default_rng(seed)
    m = min(edges, n * (n - 1) // 2)  # a directed graph can have more
    counts = sorted({min(n, max(1, round(labels * multiple))) for multiple in MULTIPLES})

    def simulated(graph: sp.csr_array) -> list[float]:
        shares = [
            [unreached(graph, random.choice(n, q, replace=False)) for _ in range(DRAWS)] for q in counts
        ]
        return np.mean(shares, 1).round(4).tolist()

    return {
        "labels": [*counts],
        "formula": [round(theorem2_formula(n, m, q), 4) for q in counts],
        "random_graph": simulated(random_graph(n, m, random)),
        "real_graph": simulated(adj),
    }


def describe(g: Inputs, graph: Graph, alignments: tuple[Alignment, Alignment], seed: int) -> dict[str, Any]:
    """All that the tables and figures need. "Unlabelled" is every node outside the training set."""
    unlabelled = np.setdiff1d(np.arange(graph.nodes), graph.train)

    def count(uc: np.ndarray) -> dict[str, int]:
        return {
            f"{group}_{part}": int(mask[nodes].sum())
            for part, nodes in (("test", graph.test), ("unlabelled", unlabelled))
            for group, mask in (("uc", uc), ("ooc", ~uc))
        }

    ooc = ~alignments[0].uc()[unlabelled]
    return {
        "nodes": graph.nodes,
        "edges": graph.edges,
        "labels": len(graph.train),
        "counts": {
            rule: {name: count(uc) for name, uc in under_control(alignments, rule).items()}
            for rule in alignment.RULES
        },
        "unreached_test": int((alignments[0].by_labels[graph.test] < 0).sum()),
        "by_degree": binned(graph.degree[unlabelled], DEGREES, ooc),
        "by_distance": binned(alignment.label_distance(g)[unlabelled], DISTANCES, ooc),
        "theorem2": theorem2_sweep(graph.adj, graph.edges, len(graph.train), seed),
    }


class AlignmentRun(runner.Run):
    """A run that measures the alignment in place of training DaGCN. `chosen` are DaGCN's settings."""

    def __init__(self, graph: Graph, chosen: presets.Resolved, seed: int, options: runner.Options):
        trainer = replace(train_dagcn.TRAINER, script=__file__, method_name=lambda s: "ooc")
        super().__init__(trainer, graph, chosen, seed, options)

    def train(self, folder: Path | None = None) -> runner.Trained:
        graph = self.graph
        runner.require_labels(graph)
        start, g = time.perf_counter(), Inputs(graph, self.options.device, self.s.normalise)
        alignments = align_both(g, self.s, self.seed)
        right = alignments[0].by_features == graph.y  # of Â² MLP(X)
        record = self.identity | {
            "val_acc": round(100 * float(right[graph.val].mean()), 3),
            "test_acc": None,
            "details": describe(g, graph, alignments, self.seed),
            "epochs": 0,
            **runner.cost(g, time.perf_counter() - start),
        }
        return runner.Trained(record, graph, g, Network())


def node_table(graph: Graph, s: Any, seed: int, device: torch.device, rule: str) -> dict[str, Any]:
    """A row for each node. A cell is empty where there is no path to a label, or no label arrives."""
    g = Inputs(graph, device, s.normalise)
    alignments, hops = align_both(g, s, seed), alignment.label_distance(g)
    groups = {name: np.where(uc, "UC", "OOC") for name, uc in under_control(alignments, rule).items()}
    part, names = np.full(graph.nodes, "", dtype=object), np.array([*graph.label_names, ""])
    part[graph.train], part[graph.val], part[graph.test] = "train", "val", "test"
    return {
        "node": graph.node_ids,
        "split": part,
        "group": groups["original"],
        "degree": graph.degree,
        "label_distance": np.where(np.isfinite(hops), hops, np.nan),
        "class_by_features": names[alignments[0].by_features],
        "class_by_labels": names[alignments[0].by_labels],
        "group_dsknn": groups["dsknn"],
        "group_combined": groups["combined"],
    }


def summary(records: list[Record], rule: str, standard: bool) -> str:
    first, n = records[0], len(records)
    lines = [
        f"{first['dataset']}{' (synthetic)' * first['synthetic']}, {first['split']} split, {rule} rule, "
        f"DSKNN graph of preset {first['preset']}, " + (f"mean of {n} seeds" if n > 1 else "1 seed"),
        f"{'graph':9} {'UC test':>9} {'OOC test':>9} {'UC unlabelled':>14} {'OOC unlabelled':>15}",
    ]
    for name in GRAPHS:
        counts = [record["details"]["counts"][rule][name] for record in records]
        means = (statistics.mean(count[key] for count in counts) for key in counts[0])
        cells = (f"{mean:{width}.{int(n > 1)}f}" for mean, width in zip(means, (9, 9, 14, 15), strict=True))
        figure = published.cell("dagcn-counts", name, first["dataset"]) if standard else None
        lines.append(f"{name:9} {' '.join(cells)}" + (f"  (published UC test: {figure})" if figure else ""))
    lines.append("combined: UC on either graph.")
    if rule == "strict" and figure:
        lines.append("The published counts give class 0 to nodes that no label reaches: see --rule released.")
    return "\n".join(lines)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_graph_flags(parser)
    cli.add_seed_flags(parser, 1)
    add = parser.add_argument
    add(
        "--rule",
        choices=alignment.RULES,
        default="strict",
        help="a node that no label reaches is OOC (strict, the default) or has class 0 (released)",
    )
    add("--csv", type=Path, metavar="FILE", help="write each node's group, degree and distance (first seed)")
    add("--preset", choices=presets.PRESETS, help="of the DSKNN graph (default: as train_dagcn.py chooses)")
    cli.add_machine_flags(parser)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    fingerprint.pin(__file__)
    device = cli.set_up_machine(args)
    if args.csv:
        cli.check_output(args.csv, "--csv", args)
    graph = cli.load_graph(args, args.first_seed)
    chosen = presets.resolve(train_dagcn.TRAINER, graph, args.preset, {}, args.out)

    records: list[Record] = []
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        graph = cli.load_graph(args, seed) if records else graph
        records.append(record := AlignmentRun(graph, chosen, seed, runner.Options(args.out, device)).record())
        if args.csv and seed == args.first_seed:
            csv_export.write_csv(args.csv, node_table(graph, chosen.settings, seed, device, args.rule))
            note(f"wrote the nodes of seed {seed} to {args.csv}")
        if args.json:
            for name in GRAPHS:
                about = {"dataset": graph.name, "seed": seed, "rule": args.rule, "graph": name}
                print(json.dumps(about | record["details"]["counts"][args.rule][name]), flush=True)
    (note if args.json else print)(summary(records, args.rule, presets.standard(graph)))


if __name__ == "__main__":
    run_script(main)
