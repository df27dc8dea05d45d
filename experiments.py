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
    "mlp":            (     1,          1,        6,        None,    None,      None, None,           1),
    "gcn":            (     1,          1,        5,          21,       9,         3,    3,           3),
    "gat":            (     7,          6,       10,          70,      25,         5,    8,        None),
    "appnp":          (     6,          6,       40,          55,      24,        30,   85,        None),
    "gcn-lpa":        (     2,          1,        4,          34,      24,        12,    8,        None),
    "dagnn":          (     4,          6,       30,         200,      50,        40,   25,        None),
    "wgcn":           (     1,          1,        4,          20,      10,         6,    6,        None),
    "aero":           (   150,        150,     1100,         300,     140,       150,   55,        None),
    "dagcn":          (    20,         25,       90,         130,      65,       500,  250,        None),
    "dagcn exact":    (   300,        900,     None,        None,    None,      None, None,        None),
    "mowst-gcn":      (  None,       None,       28,        None,    None,      None, None,          12),
    "mowst-star-gcn": (  None,       None,       17,        None,    None,      None, None,           5),
    "ooc":            (     2,          2,        4,          15,       8,        40,   20,        None),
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
