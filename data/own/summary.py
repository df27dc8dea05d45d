"""The few lines that tell a user how their graph was read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data.graph import UNLABELLED, Graph
from data.splits import Split


class Loaded(NamedTuple):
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


def ends_at(graph: Graph) -> np.ndarray:
    """(N,) in-degree plus out-degree."""
    return graph.degree + np.bincount(graph.adj.indices, minlength=graph.nodes)


def homophily(graph: Graph) -> float | None:
    """Of the edges between two labelled nodes, the share inside one class."""
    y = graph.y.astype(np.int16)
    here, there = np.repeat(y, graph.degree), y[graph.adj.indices]
    both = (here != UNLABELLED) & (there != UNLABELLED)
    return np.count_nonzero(both & (here == there)) / np.count_nonzero(both) if both.any() else None


def summary(graph: Graph, notes: list[str]) -> str:
    sizes = np.bincount(graph.y[graph.y != UNLABELLED], minlength=graph.classes)
    classes = [f"{graph.label_names[c][:30]!r} {sizes[c]:,}" for c in np.argsort(-sizes, kind="stable")]
    share = homophily(graph)
    name = f"{graph.name} (synthetic)" if graph.synthetic else graph.name
    edges = f"{graph.edges:,} {'directed' if graph.directed else 'undirected'} edges"
    lines = [
        f"{name}: {graph.nodes:,} nodes, {edges}, {graph.features:,} features, {graph.classes:,} classes",
        f"isolated nodes: {np.sum(ends_at(graph) == 0):,}; unlabelled nodes: {graph.nodes - sizes.sum():,}; "
        f"edge homophily: {'unknown' if share is None else f'{share:.2f}'}",
    ]
    classes = classes if len(classes) < 7 else [*classes[:4], "...", classes[-1]]
    if sizes.any():
        lines.append(f"classes: {', '.join(classes)}")
    return "\n  ".join(lines + notes)
