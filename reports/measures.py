"""Where a record keeps each figure, the figures that are computed from those, and their published values."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from common import published
from data.catalogue import GRAPHS
from reports.cells import Runs

GROUPS = "details.test.groups"
UC, OOC = f"{GROUPS}.uc_released.acc", f"{GROUPS}.ooc_released.acc"  # by the authors' rule
CONFIDENCE = "details.test.confidence"  # the share of Mowst's answers that its MLP gives
ABLATIONS = {"vng": "no-vng", "rng": "no-rng", "erl": "no-erl"}  # DaGCN's parts, and their published rows
TEST_NODES = 1000  # of the public splits, on which DaGCN's talk counts UC nodes

Read = Callable[[str], pd.Series]  # a figure by seed, given its path


def uc_count(graph: str, rule: str = "released") -> str:
    """The path of ooc.py's count of UC test nodes on the original, DSKNN or combined graph."""
    return f"details.counts.{rule}.{graph}.uc_test"


def published_figure(runs: Runs, path: str = "test_acc") -> str | None:
    """The paper's figure for this method on this graph, as it prints it, whether or not we have runs.

    Changed settings do not matter, unless they make an ablation or switch on an option of ours.
    """
    if runs and not (runs.condition.unusual or runs.additions):
        method, dataset, perturb, changed = (runs[key] for key in ("method", "dataset", "perturb", "changed"))
    elif not runs and (cell := runs.cell) and cell.flags.get("split") in (None, GRAPHS[cell.dataset].split):
        method, dataset, perturb, changed = cell.method, cell.dataset, cell.perturb, cell.settings
    else:
        return None
    if path != "test_acc":
        sources = {UC: ("dagcn-uc", method), OOC: ("dagcn-ooc", method)}
        sources |= {uc_count(graph): ("dagcn-counts", graph) for graph in ("original", "dsknn", "combined")}
        return published.cell(*sources[path], dataset) if path in sources else None
    for part, row in ABLATIONS.items():
        if method == "dagcn" and changed.get(part) is False:
            return published.cell("dagcn-ablation", row, dataset + perturb)
    return published.accuracy(method, dataset, perturb)


def published_mean(runs: Runs, path: str = "test_acc") -> float:
    return published.mean_sd(published_figure(runs, path))[0]


def shortfall(runs: Runs) -> float:
    """How far the mean lies below the published one. NaN without one, and for a run with a tag."""
    return published_mean(runs) - runs.mean() if runs and not runs["tag"] else math.nan


def dsknn_share(read: Read, nodes: str, layer: int) -> pd.Series:
    """The DSKNN view's share of DaGCN's mean weights λ on some nodes, which need not sum to 1."""
    dsknn, graph = read(f"{nodes}.dsknn_weight_{layer}"), read(f"{nodes}.graph_weight_{layer}")
    return dsknn / (dsknn + graph)


def ooc_share(read: Read, graph: str) -> pd.Series:
    """In % of the test nodes, on a citation graph."""
    return 100 * (1 - read(uc_count(graph)) / TEST_NODES)


def binned_ooc_share(read: Read, key: str, bins: slice) -> pd.Series:
    """In % of the nodes in these bins of degree or distance."""
    ooc, nodes = read(f"details.{key}.ooc"), read(f"details.{key}.nodes")
    return 100 * ooc.map(lambda counts: sum(counts[bins])) / nodes.map(lambda counts: sum(counts[bins]))


def out_of_reach(read: Read, source: str) -> pd.Series:
    """Theorem 2's chance of no label within two hops, for as many labels as the split has."""

    def chance(details: dict) -> float:
        sweep = details["theorem2"]
        return dict(zip(sweep["labels"], sweep[source], strict=True)).get(details["labels"], math.nan)

    return read("record").map(lambda record: chance(record["details"]))


def largest_fall(curve: list[float]) -> float:
    return float(np.max(np.maximum.accumulate(curve) - curve))


# The figures that paper/claims.toml names in words. Any other name there is a path.
DERIVED: dict[str, Callable[[Read], pd.Series]] = {
    "UC accuracy": lambda read: read(UC),
    "OOC accuracy": lambda read: read(OOC),
    "OOC minus UC accuracy": lambda read: read(OOC) - read(UC),
    "OOC share": partial(ooc_share, graph="original"),
    "OOC share, DSKNN": partial(ooc_share, graph="dsknn"),
    "OOC share, combined": partial(ooc_share, graph="combined"),
    "OOC share, degree to 2": partial(binned_ooc_share, key="by_degree", bins=slice(3)),
    "OOC share, degree from 3": partial(binned_ooc_share, key="by_degree", bins=slice(3, None)),
    "OOC share, 1 or 2 hops": partial(binned_ooc_share, key="by_distance", bins=slice(2)),
    "OOC share, 3 hops": partial(binned_ooc_share, key="by_distance", bins=slice(2, 3)),
    "formula": lambda read: 100 * out_of_reach(read, "formula"),
    "simulation": lambda read: 100 * out_of_reach(read, "random_graph"),
    "DSKNN's share, OOC": lambda read: 100 * dsknn_share(read, f"{GROUPS}.ooc_released", 2),
    "DSKNN's share, UC": lambda read: 100 * dsknn_share(read, f"{GROUPS}.uc_released", 2),
    "least validation loss": lambda read: read("details.curve.val_loss").map(min),
    "steadiness": lambda read: -read("details.curve.val_score").map(largest_fall),
    "the MLP's share": lambda read: 100 * read(CONFIDENCE),
}


def measured(figure: str, read: Read) -> pd.Series:
    return DERIVED[figure](read) if figure in DERIVED else read(figure)
