"""What an expert will take on one CPU core, from the graph's counts. No clock is read, so a plan repeats."""

from dataclasses import dataclass

import scipy.sparse as sp

from engine import memory
from engine.inputs import Inputs
from extensions.auto import mixing, signals
from extensions.auto.experts import Expert
from extensions.auto.reader import ExpertInputs

# Nanoseconds, roughly: for an entry of a layer (activation, norm, dropout and their gradients), for one
# multiply-add of a dense product, and for one of a sparse product whose rows are or are not in the cache.
ENTRY, DENSE, SPARSE, SPARSE_LARGE = 8.0, 0.025, 0.15, 0.4
LARGE = 100_000  # nodes
CALLS = 1e6  # what an epoch costs on the smallest graph


@dataclass(frozen=True)
class Cost:
    set_up: float  # seconds
    epoch: float
    bytes: int

    def seconds(self, epochs: int) -> float:
        return self.set_up + epochs * self.epoch


def of_signals(g: Inputs) -> float:
    """Seconds for the components and the structure, which experts share."""
    wedges = min(float((g.graph.degree.astype(float) ** 2).sum()), signals.MOST_WEDGES)
    return (40 * wedges + 100 * g.graph.adj.nnz + 25 * g.graph.x.size) / 1e9


def of_mixing(experts: int, g: Inputs) -> float:
    """Seconds for all fits of the mixer, and for its answers."""
    fitted = min(len(g.val) * g.classes, max(mixing.MOST_ENTRIES, mixing.FEWEST_NODES * g.classes))
    return 0.3 + experts * (350 * g.nodes * g.classes + 4500 * fitted) / 1e9


def of(expert: Expert, g: ExpertInputs) -> Cost:
    s, nodes, classes, entries = expert.s, g.nodes, g.classes, g.graph.adj.nnz + g.nodes
    hop = entries * (SPARSE_LARGE if nodes > LARGE else SPARSE)  # for each column
    reading = g.graph.x.size * (SPARSE if sp.issparse(g.graph.x) else DENSE)  # the same, of X W
    hidden, layers = getattr(s, "hidden", 0), getattr(s, "layers", 2)
    first_layer = 2 * reading * hidden + 3 * g.graph.x.size
    set_up, floats = 50 * entries, 8.0 * entries

    if expert.method.endswith("trees") and expert.reads_labels:
        halves = 2 * bool(expert.needs)
        columns = 110 + 3 * classes + 128 * (g.features > 64 and not g.signals.reader.words)
        columns += halves * (70 + 3 * classes)
        set_up += 1e9 + (100 + 50 * halves) * classes * hop + 100 * nodes * columns
        growing = s.column_share * columns * (3 * len(g.train) + 60 * 63)
        epoch = classes * (growing + 8 * s.depth * nodes)
        floats += nodes * (3 * columns + 12 * classes)
    elif expert.method == "kernels":
        column = 2 * (28 * hop + 3 * reading + 1000 * DENSE * nodes) + 30 * nodes
        sample = min(s.sample, len(g.train))
        set_up += 4e8 + sample * column + 12 * (DENSE * sample**3 + 20 * sample**2)
        epoch = 0.5 * max(classes, 8) * column
        floats += nodes * (1200 + 6 * classes) + 80 * sample**2 + 4 * g.graph.x.size
    elif expert.method == "link":
        share = len(g.train) / nodes
        epoch = share * (first_layer + 2 * hop * hidden) + 3 * nodes * hidden
        floats += 10 * nodes * hidden + 4 * g.graph.x.size
    elif expert.method == "tutor":
        searched = nodes * (1e6 if s.approximate else 4 * nodes + reading)
        set_up += searched * bool(s.dsknn_share)
        wide = 1 + 20 * nodes * bool(s.dsknn_share) / entries
        epoch = 1.5 * first_layer + 3 * wide * hop * (s.hops * max(classes, 8) + s.hidden_hops * hidden)
        epoch += ENTRY * nodes * (hidden + 3 * classes)
    elif expert.method in ("labelled-gnn", "deep"):
        epoch = (layers + 1) * hidden * (2 * hop + nodes * (ENTRY + 6 * DENSE * hidden))
        floats += nodes * (hidden * (4 * layers + 6) + 4 * classes)
    elif expert.method == "mlp":
        epoch = (len(g.train) + len(g.val) / 5) / nodes * (first_layer + ENTRY * nodes * hidden)
    else:
        epoch = first_layer + (layers - 1) * hidden * (2 * hop + ENTRY * nodes) + 2 * hop * classes

    size = max(int(4 * floats), memory.estimate(g, expert.networks, s, low=True) if expert.networks else 0)
    return Cost(set_up / 1e9, (epoch + CALLS * layers / 2) / 1e9, size)
