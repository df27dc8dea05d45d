"""Which runs make each table and figure. reproduce.py runs them.

bash run_all.sh dagcn --plan    # prints a stage as plain commands
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import data
from storage import ROOT

# Estimated seconds a seed on one CPU thread. They order the work, set the time estimate and choose the number
# of seeds; no result is read from here.
# fmt: off
GRAPHS =              ("cora", "citeseer", "pubmed", "computers", "photo", "physics", "cs", "amherst41")
SECONDS = {
    "mlp":            (     1,          1,        8,        None,    None,      None, None,           2),
    "gcn":            (     1,          1,        3,          60,      30,        80,   40,           5),
    "gat":            (     8,          8,       40,         200,     100,       200,  100,        None),
    "appnp":          (    10,         10,       50,         200,     100,       200,  100,        None),
    "gcn-lpa":        (     5,          3,       15,         100,      50,       100,   50,        None),
    "dagnn":          (    10,         12,       80,         300,      80,       200,  110,        None),
    "wgcn":           (    15,         60,      200,         200,     100,       300,  200,        None),
    "aero":           (   200,        200,     1500,        6000,    3000,      7000, 3000,        None),
    "dagcn":          (    35,         40,      200,         300,     140,       700,  400,        None),
    "dagcn exact":    (   500,       1200,     None,        None,    None,      None, None,        None),
    "mowst-gcn":      (  None,       None,       60,        None,    None,      None, None,          30),
    "mowst-star-gcn": (  None,       None,       30,        None,    None,      None, None,          15),
    "ooc":            (     6,          8,       20,          20,      12,        60,   30,        None),
}
# fmt: on

CITATION = ("cora", "citeseer", "pubmed")
SEVEN = (*CITATION, "computers", "photo", "physics", "cs")
BASELINES = ("gcn", "gat", "appnp", "gcn-lpa", "dagnn", "wgcn", "aero")
COMMANDS = {
    **{model: f"train_baseline.py --model {model}" for model in ("mlp", *BASELINES)},
    "mowst-gcn": "train_mowst.py --strong gcn --variant in-turn",
    "mowst-star-gcn": "train_mowst.py --strong gcn --variant star",
    "dagcn": "train_dagcn.py",
    "ooc": "ooc.py",
}


@dataclass(frozen=True)
class Cell:
    """One entry of a table, or one point of a figure: a method on a graph, for seeds 0 to `seeds` - 1."""

    part: str  # of its stage
    method: str
    graph: str
    flags: str
    seeds: int
    seconds: float  # a seed, estimated

    @property
    def command(self) -> list[str]:
        return [*COMMANDS[self.method].split(), "--dataset", self.graph, *self.flags.split()]


def cell(part: str, method: str, graph: str, flags: str = "", seeds: int | None = None) -> Cell:
    """Unless told otherwise: 10 seeds where one takes under 2 minutes, else 3."""
    seconds = SECONDS.get(f"{method} {part}", SECONDS[method])[GRAPHS.index(graph)]
    assert seconds, f"SECONDS has no estimate for {method} on {graph}"
    return Cell(part, method, graph, flags, seeds or (10 if seconds < 120 else 3), seconds)


def quick(out: Path) -> Iterator[Cell]:
    """Five methods, shortened, on one small graph"""
    shortened = {
        "mlp": ("--epochs 100", 3),
        "gcn": ("--epochs 100", 3),
        "mowst-gcn": ("--epochs 100 --rounds 3", 5),
        "mowst-star-gcn": ("--epochs 100", 4),
        "dagcn": ("--epochs 500 --cvae-steps 400", 15),
    }
    for graph in ("cora", "citeseer", "synthetic"):  # only the first that can be had is run
        for method, (flags, seconds) in shortened.items():
            yield Cell("main", method, graph, f"{flags} --groups --tag quick", 3, seconds)


def mowst(out: Path) -> Iterator[Cell]:
    """Mowst and Mowst* beside their experts, on 50/25/25 splits"""
    for graph, flags in {"amherst41": "", "pubmed": "--split fractional"}.items():
        for method in ("mlp", "gcn", "mowst-gcn", "mowst-star-gcn"):
            yield cell("main", method, graph, flags, seeds=5)


def dagcn(out: Path) -> Iterator[Cell]:
    """DaGCN's tables and figures: seven graphs, seven baselines"""
    for graph in SEVEN:
        yield cell("groups", "ooc", graph, seeds=5)
        for model in BASELINES:
            yield cell("main", model, graph, "--groups")
        yield cell("main", "dagcn", graph, "--preset released --groups")
        tuned = f"tuned/{graph}-{data.describe(graph).split}-dagcn.json"
        if (out / tuned).is_file() or (ROOT / "results" / tuned).is_file():
            yield cell("main", "dagcn", graph, "--preset tuned --groups")

    for graph in CITATION:
        for flag in ("--no-vng", "--no-rng", "--no-erl"):
            yield cell("ablation", "dagcn", graph, f"{flag} --groups")

    for flag, values in {"--tau": (0.1, 0.3, 0.7, 0.9), "--beta": (0.1, 0.5, 2, 4)}.items():
        for value in values:
            yield cell("sensitivity", "dagcn", "cora", f"--preset released {flag} {value} --groups", seeds=3)

    for graph in ("cora", "citeseer"):  # does the low-rank form of the virtual neighbours cost accuracy?
        yield cell("exact", "dagcn", graph, "--virtual dense --draws 0 --groups", seeds=3)


# Each takes the output folder, where a user's own tuned settings lie. Its docstring is its line in --list.
STAGES: dict[str, Callable[[Path], Iterator[Cell]]] = {"quick": quick, "mowst": mowst, "dagcn": dagcn}
FULL = ("mowst", "dagcn")  # what `bash run_all.sh` runs when no stage is named
