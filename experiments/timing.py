"""Rough seconds on one CPU thread, from the committed records. They order the work and set the estimates."""

import statistics
from functools import cache

import data
from common import runs
from common.files import ROOT
from common.runs import Record
from common.settings import flag

UNKNOWN = 10.0  # seconds, on a user's own graph, or where results/ holds no record at all
WIDE_GRAPHS = ("flickr", "ogbn-arxiv", "ogbn-products")  # trained 256 wide, four times the usual


@cache
def committed() -> dict[str, list[Record]]:
    """By method."""
    named = (record for record in runs.read_all(ROOT / "results") if record["dataset"] in data.NAMES)
    return runs.grouped(named, key=lambda record: record["method"])


@cache
def of_run(method: str, graph: str, flags: str) -> float:
    """The median of the records that are most like this run. With none on its graph, they are scaled."""
    records = committed().get(method) or committed().get("gcn")
    if not records or graph not in data.NAMES:
        return UNKNOWN
    words = set(flags.replace("=", " ").split())
    by_distance = runs.grouped(
        records, key=lambda record: (record["dataset"] != graph, len(words ^ words_of(record)))
    )
    nearest = by_distance[min(by_distance)]
    return statistics.median(record["seconds"] * work(graph) / work(record["dataset"]) for record in nearest)


def words_of(record: Record) -> set[str]:
    """Those of its command line that set it apart."""
    words = {record["tag"], record["perturb"], record["split"]} - {"", "public", "per-class"}
    for name, value in record["changed"].items():
        words |= {flag(f"no-{name}")} if value is False else {flag(name), str(value)}
    return words


def work(graph: str) -> float:
    """Dense products for each node and sparse ones for each edge, weighted as in bench.py's `step-gcn`."""
    facts = data.describe(graph)
    width = 4 if graph in WIDE_GRAPHS else 1
    return facts.nodes * width**2 + 0.06 * facts.edges * width


def of_flips(attack: str, graph: str, count: int) -> float:
    if attack.startswith("adaptive"):  # a fixed number of steps, whatever the budget
        return 60 if attack.endswith("dagcn") else 15
    return count * (3e-4 if attack in ("dice", "random") else 2.5e-5 * data.describe(graph).nodes)
