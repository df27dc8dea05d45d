"""Means, deviations and paired differences over seeds, and how they are printed."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from common.runs import Record
from reports.cells import Cell, comparable


def mean_sd(values: Sequence[float]) -> tuple[float, float]:
    """The sample deviation, or 0 for one value."""
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def spread(values: Sequence[float], digits: int = 2) -> str:
    """81.52 ± 0.61. One seed has no deviation, and none has no mean."""
    if not values:
        return ""
    mean, sd = mean_sd(values)
    return f"{mean:.{digits}f} ± {sd:.{digits}f}" if len(values) > 1 else f"{mean:.{digits}f}"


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

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def p_value(self) -> float:
        """Of the two-sided paired t-test. For one `difference` of two pairs or more, not for an `average`."""
        if not self.margin:
            return 0.0 if self.mean else 1.0
        standard_error = self.margin / student(self.pairs - 1)
        return float(2 * stdtr(self.pairs - 1, -abs(self.mean) / standard_error))

    def text(self, digits: int = 2) -> str:
        if self.pairs == 0:
            return "no seed in common"
        mean, low, high = (f"{value:+z.{digits}f}" for value in (self.mean, self.low, self.high))
        return f"{mean} [{low}, {high}]" if math.isfinite(self.margin) else f"{mean} [no interval]"


def student(freedom: float) -> float:
    """Standard errors in half a 95 % interval."""
    return float(stdtrit(freedom, 0.975))


def difference(gaps: Sequence[float]) -> Difference:
    """Their mean, with Student's t interval."""
    if (n := len(gaps)) < 2:
        return Difference(n, gaps[0] if gaps else math.nan, math.inf)
    mean, sd = mean_sd(gaps)
    return Difference(n, mean, student(n - 1) * sd / math.sqrt(n))


def average(differences: Iterable[Difference]) -> Difference:
    """Of one or more independent differences, weighed equally, with Welch and Satterthwaite's interval."""
    parts = list(differences)
    pairs, mean = sum(one.pairs for one in parts), sum(one.mean for one in parts) / len(parts)
    if any(one.pairs < 2 for one in parts):
        return Difference(pairs, mean, math.inf)
    freedoms = np.array([one.pairs - 1 for one in parts])
    variances = np.array([(one.margin / student(one.pairs - 1) / len(parts)) ** 2 for one in parts])
    if not (total := float(variances.sum())):
        return Difference(pairs, mean, 0.0)
    return Difference(
        pairs, mean, student(1 / ((variances / total) ** 2 / freedoms).sum()) * math.sqrt(total)
    )


def shared(*found: Cell) -> list[Cell]:
    """Each cut to the runs that all have, in one order: those with the same graph, split and seed.

    Runs under different attacks on one graph share its split, so there the seed alone pairs them.
    """
    one_attack = len({cell["perturb"] for cell in found}) == 1

    def key(cell: Cell, record: Record) -> tuple[object, ...]:
        task = (cell.place, record.get("task")) if one_attack else (cell["dataset"], cell["split"])
        return *task, record["seed"]

    keyed = [{key(cell, record): record for record in cell.records} for cell in found]
    common = [key for key in keyed[0] if all(key in one for one in keyed)]
    return [Cell(tuple(one[key] for key in common)) for one in keyed]


def each(value: Callable[..., float], *found: Cell) -> Difference:
    """Of `value(a record of each cell)` over the shared runs. A run that lacks a figure is left out."""
    values = []
    for records in zip(*(cell.records for cell in shared(*found)), strict=True):
        with suppress(LookupError, ZeroDivisionError):  # no --groups, or a group without nodes
            values.append(value(*records))
    return difference(values)


def paired(cell: Cell, base: Cell, path: str = "test_acc", base_path: str = "") -> Difference:
    """`cell` minus `base` over their shared runs. `base_path` reads another figure from the base."""
    ours, theirs = (side.records for side in shared(cell, base))
    values = (
        (comparable(a, path), comparable(b, base_path or path)) for a, b in zip(ours, theirs, strict=True)
    )
    return difference([a - b for a, b in values if None not in (a, b)])


def ranked(found: Sequence[Cell], path: str = "val_acc") -> list[Cell]:
    """Worst first, on the seeds that all of them have. Of equals, the later is the better."""
    totals = {cell: sum(cut.values(path)) for cell, cut in zip(found, shared(*found), strict=True)}
    return sorted(found, key=totals.__getitem__)


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected for their number, by Holm's step-down rule."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)].tolist()
