"""How good: each class's precision and recall, calibration, and accuracy against the share answered.

Shapes: n labelled nodes that the model did not learn from, C classes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from common.errors import printable

BINS = 10  # of the answer's probability
SHARES = (1.0, 0.75, 0.5, 0.25, 0.1)  # of the nodes, the surest first
MOST_CLASSES = 20  # that are printed
FRACTIONS = ("probability", "threshold", "weight", "log-odds")  # start the headings of numbers not in %
Figures = dict[str, Any]  # in JSON types, for a record
Row = dict[str, Any]  # of a table, by heading


@dataclass(frozen=True)
class Answers:
    probabilities: np.ndarray  # (n, C)
    classes: np.ndarray  # (n,) the answers
    # (C,) if the answer is the class with the highest probability / threshold, and not simply the likeliest
    thresholds: np.ndarray | None = None

    def at(self, rows: np.ndarray) -> "Answers":
        return Answers(self.probabilities[rows], self.classes[rows], self.thresholds)

    def probability_of(self, classes: np.ndarray) -> np.ndarray:
        return self.probabilities[np.arange(len(classes)), classes]


def operating_points(scores: np.ndarray, right: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """A row for each threshold: itself, the nodes whose score reaches it, and how many of those are right."""
    return np.array([(least, (scores >= least).sum(), right[scores >= least].sum()) for least in thresholds])


def top_shares(scores: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """For each share, the highest threshold that at least this share of the scores reach."""
    return -np.quantile(-scores, shares, method="inverted_cdf")


def calibration(sureness: np.ndarray, right: np.ndarray) -> np.ndarray:
    """(BINS, 3) by bin of probability: the nodes, their summed probability, and how many are right."""
    bins = (sureness * BINS).astype(int).clip(0, BINS - 1)
    return np.column_stack([np.bincount(bins, weights, BINS) for weights in (None, sureness, right)])


def calibration_error(bins: np.ndarray) -> float:
    """The gap in points between a bin's mean probability and its accuracy, as a mean over the nodes."""
    nodes, expected, right = bins.T
    return float(100 * np.abs(expected - right).sum() / nodes.sum())


def figures(answers: Answers, y: np.ndarray) -> Figures:
    """Counts that can be added up over seeds. docs/formats.md describes them."""
    sureness, right = answers.probability_of(answers.classes), answers.classes == y
    pairs, counts = np.unique(np.column_stack([y, answers.classes]), axis=0, return_counts=True)
    return {
        "confusion": np.column_stack([pairs, counts]).tolist(),
        "calibration": calibration(sureness, right).round(3).tolist(),
        "answered": operating_points(sureness, right, top_shares(sureness, SHARES)).round(4).tolist(),
        "thresholds": None if answers.thresholds is None else answers.thresholds.round(4).tolist(),
    }


def is_lopsided(y: np.ndarray) -> bool:
    """Does the commonest class alone score so well that accuracy says little?"""
    return bool(np.bincount(y).max() > 2 / 3 * len(y))


def confusion(seeds: Sequence[Figures], classes: int) -> sp.csr_array:
    """(C, C) the mean number of nodes of each true class (row) that got each answer (column)."""
    truth, answer, counts = np.concatenate([seed["confusion"] for seed in seeds]).T
    return sp.csr_array((counts, (truth, answer)), (classes, classes)) / len(seeds)


def percentage(part: float, whole: float) -> float | None:
    return float(100 * part / whole) if whole else None


def by_class(seeds: Sequence[Figures], names: Sequence[str]) -> list[Row]:
    """A row for each class, the largest first. Precision is None for a class that is never the answer."""
    matrix = confusion(seeds, len(names))
    nodes, named, right = matrix.sum(1), matrix.sum(0), matrix.diagonal()
    rows = [
        {
            "class": name,
            "nodes": round(nodes[c]),
            "named": round(named[c]),
            "precision": percentage(right[c], named[c]),
            "recall": percentage(right[c], nodes[c]),
        }
        for c, name in enumerate(names)
    ]
    if seeds[0]["thresholds"]:
        for row, threshold in zip(rows, np.mean([seed["thresholds"] for seed in seeds], 0), strict=True):
            row["threshold"] = float(threshold)
    return [rows[c] for c in np.argsort(-nodes, kind="stable")]


def by_share_answered(seeds: Sequence[Figures]) -> list[Row]:
    """A row for each of SHARES. Where probabilities tie, more nodes are answered, and rows merge."""
    points = np.mean([seed["answered"] for seed in seeds], 0)
    rows = {
        f"{answered / points[0, 1]:.0%}": {
            "accuracy": 100 * right / answered,
            "probability from": least,
        }
        for least, answered, right in points
    }
    return [{"surest answered": share} | row for share, row in rows.items()]


def lines(seeds: Sequence[Figures], names: Sequence[str], title: str) -> list[str]:
    """The accuracy beside the commonest class's, and both tables. `title` is such as "test nodes"."""
    matrix, rows = confusion(seeds, len(names)), by_class(seeds, names)
    accuracy, commonest = 100 * np.array([matrix.trace(), matrix.sum(1).max()]) / matrix.sum()
    scores = f"accuracy {accuracy:.2f} (the commonest class alone: {commonest:.2f})"
    text = [f"on {matrix.sum():,.0f} {title}: {scores}", *aligned(rows[:MOST_CLASSES])]
    if len(rows) > MOST_CLASSES:
        text.append(f"  and {len(rows) - MOST_CLASSES:,} smaller classes")
    if seeds[0]["thresholds"]:
        rule = "reaches" if len(names) == 2 else "is the highest multiple of"
        text.append(f"  The answer is the class whose probability {rule} its threshold.")
    return [*text, "", *aligned(by_share_answered(seeds))]


def aligned(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A table as indented lines under its headings: the first column to the left, the others to the right."""

    def shown(cell: Any, heading: str) -> str:
        if isinstance(cell, float):
            return f"{cell:z.3f}" if heading.startswith(FRACTIONS) else f"{cell:z.1f}"
        return "-" if cell is None else printable(str(cell))[:60]

    first, *others = ([heading, *(shown(row[heading], heading) for row in rows)] for heading in rows[0])
    columns = [[cell.ljust(max(map(len, first))) for cell in first]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in others]
    return ["  " + "  ".join(cells) for cells in zip(*columns, strict=True)]
