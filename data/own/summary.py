"""The few lines that tell a user how their graph was read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from common.errors import note
from data.graph import UNLABELLED, Graph
from data.splits import DRAWN, Split

summarised: set[Hashable] = set()


@dataclass(frozen=True)
class Loaded:
    """A graph as it was read, before a split is chosen."""

    graph: Graph
    shipped: list[Split]
    origin: str  # of the shipped splits, for messages
    notes: list[str]  # how the files were read


def shown(text: str) -> str:
    """A user's text inside a message: short, on one line, and with no control characters."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listed(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more


def edge_note(source: np.ndarray, target: np.ndarray, graph: Graph) -> str:
    """What became of the listed edges."""
    loops = int(np.count_nonzero(source == target))
    arcs = (graph.adj if graph.listed_edges is None else graph.listed_edges).nnz
    changes = {
        "self-loops dropped": loops,
        "duplicates merged": len(source) - loops - arcs,
        "merged with their reverse": arcs - graph.edges,
        "symmetrised (see --directed)": graph.adj.nnz - arcs,
    }
    made = [f"{count:,} {change}" for change, count in changes.items() if count]
    return ", ".join([f"edges: {len(source):,} listed", *made])


def homophily(graph: Graph) -> float | None:
    """Of the edges between two labelled nodes, the share inside one class."""
    y = graph.y.astype(np.int16)
    here, there = np.repeat(y, graph.degree), y[graph.adj.indices]
    both = (here != UNLABELLED) & (there != UNLABELLED)
    return np.count_nonzero(both & (here == there)) / np.count_nonzero(both) if both.any() else None


def summarise_once(subject: Hashable, graph: Graph, notes: list[str]) -> None:
    """Print the summary once for each `subject`, however many seeds load it."""
    if subject not in summarised:
        summarised.add(subject)
        note(summary(graph, notes))


def split_note(graph: Graph, origin: str) -> str:
    source = f"{graph.split}, drawn from the seed" if graph.split in DRAWN else f"from {origin}"
    line = f"split: {len(graph.train):,} train, {len(graph.val):,} val, {len(graph.test):,} test ({source})"
    trained, present = (
        np.bincount(y + 1, minlength=graph.classes + 1)[1:] for y in (graph.y[graph.train], graph.y)
    )
    if untrained := np.count_nonzero(present[trained == 0]):
        line += f"; classes with no training node: {untrained:,}"
    return line


def summary(graph: Graph, notes: list[str]) -> str:
    linked = graph.degree > 0
    linked[graph.adj.indices] = True
    sizes = np.bincount(graph.y[graph.y != UNLABELLED], minlength=graph.classes)
    classes = [f"{graph.label_names[c][:30]!r} {sizes[c]:,}" for c in np.argsort(-sizes, kind="stable")]
    share = homophily(graph)
    name = f"{graph.name} (synthetic)" if graph.synthetic else graph.name
    lines = [
        f"{name}: {graph.nodes:,} nodes, {graph.edges:,} "
        f"{'directed' if graph.directed else 'undirected'} edges, {graph.features:,} features, "
        f"{graph.classes:,} classes",
        f"isolated nodes: {graph.nodes - linked.sum():,}; unlabelled nodes: {graph.nodes - sizes.sum():,}; "
        f"edge homophily: {'unknown' if share is None else f'{share:.2f}'}",
    ]
    if sizes.any():
        lines.append(
            "classes: " + ", ".join(classes if len(classes) < 7 else [*classes[:4], "...", classes[-1]])
        )
    return "\n  ".join(lines + notes)
