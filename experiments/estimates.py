"""A run's rough seconds on one CPU thread, and its memory, from the committed costs."""

import math
from functools import cache
from statistics import median

import data
import flips
from common import runs
from common.files import ROOT
from engine import cuda_graphs, side_by_side
from experiments import jobs
from experiments.commands import FlipList
from reports import costs
from reports.costs import Cost
from reports.table_files import Cell

UNKNOWN = 10.0  # seconds, on a user's own graph, or where results/ holds no cost at all
WIDE_GRAPHS = ("flickr", "ogbn-arxiv", "ogbn-products")  # trained 256 wide, four times the usual
IDLE_MIB = 200  # of a record's peak: what the process takes with no graph


@cache
def committed() -> dict[str, list[Cost]]:
    """By method."""
    return runs.grouped(costs.read(ROOT / "results"), key=lambda cost: cost.method)


def similar(cell: Cell) -> list[Cost]:
    """The cell's own cost, or else those of its method on its graph, or else all of its method's."""
    stand_ins = (cell.method, cell.method.replace("sage", "gcn"), "gcn")
    known = next((committed()[method] for method in stand_ins if method in committed()), [])
    if cell.dataset not in data.NAMES:
        return []
    here = [cost for cost in known if cost.dataset == cell.dataset]
    return [cost for cost in here if cost[:3] == costs.key_of(cell)] or here or known


def width(graph: str) -> int:
    return 4 if graph in WIDE_GRAPHS else 1


def size(graph: str) -> float:
    """A hidden layer's entries and the edges, which are weighted as in bench.py's `step-gcn`."""
    facts = data.describe(graph)
    return facts.nodes * width(graph) + 0.06 * facts.edges


@cache
def seconds(cell: Cell) -> float:
    """The time of one seed."""
    work = {graph: size(graph) * width(graph) for graph in data.NAMES}
    scaled = [cost.seconds * work[cell.dataset] / work[cost.dataset] for cost in similar(cell)]
    return median(scaled or [UNKNOWN])


def memory(cell: Cell) -> int:
    """The bytes that a job of this cell needs on its device, scaled from the largest graph that tells."""
    if not (by_graph := runs.grouped(similar(cell), key=lambda cost: cost.dataset)):
        return jobs.WORKER_BYTES
    largest = max(by_graph, key=size)
    mib = max(0, median(cost.peak_mib for cost in by_graph[largest]) - IDLE_MIB)
    return jobs.PROCESS_BYTES + int(2**20 * mib * size(cell.dataset) / size(largest))


def lanes(cell: Cell) -> int:
    """How many of its seeds a GPU trains at once."""
    nodes = data.describe(cell.dataset).nodes if cell.dataset in data.NAMES else math.inf
    return side_by_side.lanes_for(int(nodes)) if nodes <= cuda_graphs.MOST_NODES else 1


def attack_seconds(flip_list: FlipList) -> float:
    if flip_list.dataset not in data.NAMES:
        return UNKNOWN
    facts = data.describe(flip_list.dataset)
    each = 2.5e-5 * facts.nodes if flip_list.attack.method in flips.META else 3e-4
    return each * flip_list.rate * facts.edges
