"""Means, deviations and paired differences over seeds, and how they are printed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from reports.cells import Runs


def mean_sd(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the sample deviation. One value has a deviation of 0, and none has a mean of NaN."""
    if not values:
        return math.nan, 0.0
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Such as 81.52 ± 0.61. One seed has no deviation."""
    mean, sd = mean_sd(values)
    return f"{mean:.{digits}f} ± {sd:.{digits}f}" if len(values) > 1 else f"{mean:.{digits}f}"


@dataclass(frozen=True)
class Difference:
    pairs: int
    mean: float
    margin: float  # half the 95 % interval; infinite for one pair

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def p_value(self) -> float:
        """The two-sided paired t-test's. It needs a `difference` of two pairs or more, not an `average`."""
        if not self.margin:
            return 0.0 if self.mean else 1.0
        standard_error = self.margin / student(self.pairs - 1)
        return float(2 * stdtr(self.pairs - 1, -abs(self.mean) / standard_error))

    def text(self, digits: int = 2) -> str:
        mean, low, high = (f"{value:+z.{digits}f}" for value in (self.mean, self.low, self.high))
        return f"{mean} [{low}, {high}]" if math.isfinite(self.margin) else f"{mean} [no interval]"


def student(freedom: float) -> float:
    """The standard errors in half a 95 % interval."""
    return float(stdtrit(freedom, 0.975))


def difference(gaps: Iterable[float]) -> Difference:
    """The mean of the gaps, with Student's t interval."""
    values = list(gaps)
    (mean, sd), n = mean_sd(values), len(values)
    return Difference(n, mean, student(n - 1) * sd / math.sqrt(n) if n > 1 else math.inf)


def average(differences: Iterable[Difference]) -> Difference:
    """The mean of independent differences, weighed equally, with Welch and Satterthwaite's interval."""
    parts = list(differences)
    pairs, mean = sum(part.pairs for part in parts), sum(part.mean for part in parts) / len(parts)
    if any(part.pairs < 2 for part in parts):
        return Difference(pairs, mean, math.inf)
    freedoms = np.array([part.pairs - 1 for part in parts])
    variances = np.array([(part.margin / student(part.pairs - 1) / len(parts)) ** 2 for part in parts])
    if not (total := float(variances.sum())):
        return Difference(pairs, mean, 0.0)
    freedom = 1 / ((variances / total) ** 2 / freedoms).sum()
    return Difference(pairs, mean, student(freedom) * math.sqrt(total))


def shared_seeds(*cells: Runs) -> list[int]:
    """The seeds that all cells have on the same graph and split. Attacks on one graph keep its split."""
    keys = ["seed", "dataset", "split"]
    if len({runs["perturb"] for runs in cells if runs}) == 1:
        keys += ["graph", "task"]
    keyed = ({tuple(record[key] for key in keys) for record in runs.records} for runs in cells)
    return sorted(seed for seed, *_ in set.intersection(*keyed))


def shared(*cells: Runs) -> list[Runs]:
    """Each cell, cut to the runs that all have."""
    seeds = shared_seeds(*cells)
    return [runs.only(seeds) for runs in cells]


def paired(runs: Runs, base: Runs, path: str = "test_acc", base_path: str = "") -> Difference:
    """`runs` minus `base`, seed by seed. `base_path` reads another figure from the base."""
    gaps = runs.series(path) - base.series(base_path or path)
    return difference(gaps.reindex(shared_seeds(runs, base)).dropna())


def best(cells: Sequence[Runs], path: str = "val_acc", sign: int = 1) -> Runs:
    """The cell with the highest mean on the seeds that all have, or with `sign` -1 the lowest.

    Cells that were not run take no part, and a tie goes to the first.
    """
    if not (made := [runs for runs in cells if runs]):
        return next((runs for runs in cells if runs.missing), cells[0])
    seeds = shared_seeds(*made)
    return max(made, key=lambda runs: sign * runs.series(path).reindex(seeds).sum())


def mean_ranks(means: pd.DataFrame) -> pd.Series:
    """Each row's mean rank over the columns; 1 is the best. A gap shares the last place, as in Mowst."""
    return means.rank(ascending=False, method="min").fillna(means.count()).mean(axis="columns")


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values corrected for their number, by Holm's step-down rule."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)].tolist()
