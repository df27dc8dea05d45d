"""Means, deviations and paired differences over seeds, and how they are printed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from cells import Cell, dig


def mean_sd(values: Sequence[float]) -> tuple[float, float]:
    """The sample deviation, or 0 for one value."""
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def spread(values: Sequence[float], digits: int = 2) -> str:
    """81.52 ± 0.61. One seed has no deviation, and none has no mean."""
    if not values:
        return ""
    mean, sd = mean_sd(values)
    return f"{mean:.{digits}f}" + f" ± {sd:.{digits}f}" * (len(values) > 1)


def parse(figure: str | None) -> tuple[float, float] | None:
    """A published figure's mean and deviation. None if it is absent, or words such as "out of memory"."""
    mean, _, sd = (figure or "").partition("±")
    try:
        return float(mean), float(sd or 0)
    except ValueError:
        return None


@dataclass(frozen=True)
class Difference:
    pairs: int
    mean: float
    margin: float  # half the 95 % interval; infinite for one pair

    def text(self, digits: int = 2) -> str:
        if self.pairs == 0:
            return "no seed in common"
        mean, low, high = (f"{self.mean + side:+z.{digits}f}" for side in (0, -self.margin, self.margin))
        return f"{mean} [{low}, {high}]" if self.pairs > 1 else f"{mean} (one pair: no interval)"


def shared(a: Cell, b: Cell) -> tuple[Cell, Cell]:
    """Both cut to the runs that have the same graph, split and seed, in the same order."""
    theirs = {(b.place, record.get("task"), record["seed"]): record for record in b.records}
    ours = {key: r for r in a.records if (key := (a.place, r.get("task"), r["seed"])) in theirs}
    return Cell(tuple(ours.values())), Cell(tuple(theirs[key] for key in ours))


def paired(cell: Cell, base: Cell, path: str = "test_acc") -> Difference:
    """`cell` minus `base` over their shared runs, with Student's t interval."""
    ours, theirs = ([dig(record, path) for record in side.records] for side in shared(cell, base))
    gaps = [a - b for a, b in zip(ours, theirs, strict=True) if None not in (a, b)]
    if (n := len(gaps)) < 2:
        return Difference(n, gaps[0] if gaps else math.nan, math.inf)
    mean, sd = mean_sd(gaps)
    return Difference(n, mean, float(stdtrit(n - 1, 0.975)) * sd / math.sqrt(n))
