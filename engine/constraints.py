"""Which edges an attack may flip: the degree test of Zügner et al. (KDD 2018), and the other constraints."""

import numpy as np
import scipy.sparse as sp

import flips
from flips import Pair

MIN_DEGREE = 2  # d_min
DEGREE_CUTOFF = 0.004


def tail_statistics(degree: np.ndarray) -> np.ndarray:
    """(2, N) what each node adds to n, the number of degrees of at least d_min, and to S, their logs' sum."""
    return np.stack([np.ones(len(degree)), np.log(np.maximum(degree, 1))]) * (degree >= MIN_DEGREE)


def log_likelihood(n: np.ndarray, s: np.ndarray) -> np.ndarray:
    """Of the best power law. The true one ends in -(α + 1) S. The cut-off assumes DeepRobust's +."""
    alpha = 1 + n / np.maximum(s - n * np.log(MIN_DEGREE - 0.5), 1e-12)
    return n * np.log(alpha) + n * alpha * np.log(MIN_DEGREE) + (alpha + 1) * s


def likelihood_ratio(clean: np.ndarray, attacked: np.ndarray) -> np.ndarray:
    """Λ, from each graph's (n, S): how much better two power laws fit the degrees than one for both."""
    return 2 * (log_likelihood(*clean) + log_likelihood(*attacked) - log_likelihood(*(clean + attacked)))


class FlipConstraints:
    """A graph under attack. No flip makes a loop, undoes another or takes a node's last neighbour.

    With `degree_test`, the degrees must also still pass for a sample of the clean graph's power law.
    """

    def __init__(self, clean: sp.csr_array, degree_test: bool = False):
        self.clean = clean
        self.degree_test = degree_test
        self.degree = np.diff(clean.indptr)
        self.clean_tail = self.tail = tail_statistics(self.degree).sum(1, keepdims=True)
        # Sets of pairs are ascending codes, with a last one that ends every search.
        self.flipped = np.array([np.iinfo(np.int64).max])
        self.clean_edges = np.append(np.sort(self.code(*sp.triu(clean).coords)), self.flipped)
        self.history: list[Pair] = []

    def code(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """One number for each unordered pair."""
        return np.minimum(i, j).astype(np.int64) * len(self.degree) + np.maximum(i, j)

    def adj(self) -> sp.csr_array:
        """A, after the flips so far."""
        return flips.toggled(self.clean, flips.as_array(self.history))

    def flip(self, pair: Pair) -> None:
        i, j = np.array(pair)[:, None]
        code = self.code(i, j)
        change = -1 if is_among(code, self.clean_edges) else 1
        self.tail = self.tail_after(i, j, change)
        self.degree[list(pair)] += change
        self.flipped = np.insert(self.flipped, self.flipped.searchsorted(code), code)
        self.history.append(pair)

    def may_add(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        code = self.code(i, j)
        absent = ~is_among(code, self.clean_edges) & ~is_among(code, self.flipped)
        return absent & (i != j) & self.passes_degree_test(i, j, +1)

    def may_remove(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        code = self.code(i, j)
        present = is_among(code, self.clean_edges) & ~is_among(code, self.flipped)
        leaves_a_neighbour = np.minimum(self.degree[i], self.degree[j]) > 1
        return present & leaves_a_neighbour & self.passes_degree_test(i, j, -1)

    def passes_degree_test(self, i: np.ndarray, j: np.ndarray, change: int) -> np.ndarray | bool:
        if not self.degree_test:
            return True
        return likelihood_ratio(self.clean_tail, self.tail_after(i, j, change)) < DEGREE_CUTOFF

    def tail_after(self, i: np.ndarray, j: np.ndarray, change: int) -> np.ndarray:
        """(2, pairs) n and S after each flip. It changes two degrees, so the test costs O(1) a pair."""
        ends = self.degree[i], self.degree[j]
        return self.tail + sum(tail_statistics(degree + change) - tail_statistics(degree) for degree in ends)


def is_among(codes: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return ascending[ascending.searchsorted(codes)] == codes


def first_allowed(constraints: FlipConstraints, i: np.ndarray, j: np.ndarray) -> Pair | None:
    return first_pair(i, j, constraints.may_add(i, j) | constraints.may_remove(i, j))


def first_pair(i: np.ndarray, j: np.ndarray, allowed: np.ndarray) -> Pair | None:
    if not allowed.any():
        return None
    return int(i[allowed.argmax()]), int(j[allowed.argmax()])
