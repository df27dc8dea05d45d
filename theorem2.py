"""DaGCN's Theorem 2 beside simulation: the chance that a node has no label within two hops.

A graph has n nodes and m edges, and q of its nodes, chosen at random, are labelled.
"""

import numpy as np
import scipy.sparse as sp

from data.graph import adjacency

MULTIPLES = (0.25, 0.5, 1, 2, 4, 8)  # of a graph's own number of labels
DRAWS = 5  # label sets for each


def formula(n: int, m: int, q: int) -> float:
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


def sweep(adj: sp.csr_array, edges: int, labels: int, seed: int) -> dict[str, list[float]]:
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
        "formula": [round(formula(n, m, q), 4) for q in counts],
        "random_graph": simulated(random_graph(n, m, random)),
        "real_graph": simulated(adj),
    }
