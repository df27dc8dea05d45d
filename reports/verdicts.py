"""The one rule that gives every claim its verdict, and the findings that it judges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from common.runs import grouped
from reports import stats
from reports.cells import Runs
from reports.stats import Difference

VERDICTS = HOLDS, MIXED, FAILS, OPEN, UNTESTED = "holds", "mixed", "does not hold", "inconclusive", "untested"
GAIN = (0.0, math.inf)  # the range of a claim that names no other
SMALLEST = 0.5  # points: the least gain, or shortfall, that counts
COLLAPSE = 0.75  # of its cell's median validation accuracy, below which a seed has collapsed

RULE = f"""\
Each claim says that an effect lies in a range: above zero, unless it names another. We measure the effect \
on runs with the same graph, split and seed, with a 95 % interval.

| Verdict | When |
|---|---|
| {HOLDS} | The whole interval is in the range. "But smaller": it is also below the published gain. |
| {MIXED} | It holds on some graph or on average, and on another the whole interval is outside the range. |
| {FAILS} | The whole interval is outside the range ("reversed"), or a gain's includes zero and stays below \
the published gain ({SMALLEST:g}, where there is none). |
| {OPEN} | Any other interval. Also any verdict against the side that we reproduce worse, be it the paper's \
method or its baseline, if our mean for it is over {SMALLEST:g} below the published one. |
| {UNTESTED} | This folder has no runs that meet the claim's conditions. |

A claim is judged on the average of its graphs, and one of "never" on its worst graph. The verdict holds for \
those graphs alone, and where a graph has one fixed split, for that split. A graph with a single pair stays \
out of the average. So does a lone seed that collapses to under {100 * COLLAPSE:g} % of its cell's median \
validation accuracy. "So far" marks runs still missing. Intervals are not widened for the number of claims, \
so about one in twenty misses its effect. The rule is our choice, made when most of the runs were known."""


class Verdict(NamedTuple):
    word: str  # one of VERDICTS
    remark: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


REVERSED = Verdict(FAILS, "reversed")


class Side(NamedTuple):
    """One side of a comparison, and how many points our mean for it lies below the published one."""

    name: str = ""
    shortfall: float = 0.0


@dataclass(frozen=True, eq=False)
class Finding:
    """A claim's effect in one column of a table, or on average."""

    where: str
    effects: pd.Series = field(default_factory=pd.Series)  # one for each pair of runs
    published: float = math.nan
    sides: tuple[Side, Side] = (Side(), Side())  # what the claim is for, and its baseline
    missing: Sequence[Runs] = ()  # runs that it should cover
    excluded_because: str = ""  # the runs do not meet the claim's conditions
    note: str = ""
    pooled: Difference | None = None  # an average has this in place of effects

    @cached_property
    def ours(self) -> Difference:
        return self.pooled or stats.difference(self.effects)


def judge(finding: Finding, within: tuple[float, float] = GAIN) -> Verdict:
    """RULE, for one effect."""
    ours, (least, most), (method, base) = finding.ours, within, finding.sides
    if not ours.pairs or finding.excluded_because:
        return Verdict(UNTESTED, finding.excluded_because)
    size = finding.published if finding.published > 0 else SMALLEST
    if least < ours.low and ours.high < most:
        smaller = within == GAIN and ours.high < finding.published
        verdict, loser, winner = Verdict(HOLDS, "but smaller" if smaller else ""), base, method
    elif ours.high < least or most < ours.low:
        verdict, loser, winner = REVERSED, method, base
    elif within == GAIN and ours.high < size:
        verdict, loser, winner = Verdict(FAILS), method, base
    else:
        return Verdict(OPEN)
    if loser.shortfall > max(SMALLEST, winner.shortfall):
        return Verdict(OPEN, f"as our {loser.name} is {loser.shortfall:.1f} below its published mean")
    return verdict


def without_collapse(runs: Runs) -> Runs:
    """The runs less a lone collapsed seed, which is an accident. Two are how the method behaves, and stay."""
    accuracy = runs.series("val_acc")
    sound = accuracy[accuracy >= COLLAPSE * accuracy.median()]
    return runs.only(sound.index) if len(sound) == len(runs) - 1 > 1 else runs


def average(parts: Sequence[Finding]) -> Finding:
    """The mean effect, in which graphs weigh equally.

    One seed's runs at several rates of attack on a graph are not independent, so they give one value.
    """
    if len(parts) == 1:
        return parts[0]
    missing = [runs for part in parts for runs in part.missing]
    counted = [part for part in parts if part.ours.pairs and not part.excluded_because]
    # A graph with a single pair would leave the average with no interval, so it waits for more seeds.
    if not (used := [part for part in counted if part.ours.pairs > 1] or counted):
        return Finding("", published=fmean(part.published for part in parts), missing=missing)
    graphs = grouped(used, key=lambda part: part.where.partition(", ")[0]).values()
    effects = (pd.concat([part.effects for part in rates], axis="columns").dropna() for rates in graphs)
    ours = stats.average(stats.difference(by_rate.mean(axis="columns")) for by_rate in effects)
    published = fmean(fmean(part.published for part in rates) for rates in graphs)
    method, base = (
        Side(" or ".join(dict.fromkeys(side.name for side in sides)), fmean(side.shortfall for side in sides))
        for sides in zip(*(part.sides for part in used), strict=True)
    )
    where = f"{len(graphs)} graphs" if len(graphs) > 1 else used[0].where.partition(", ")[0]
    missing += [Runs(missing_because="a graph has one seed")] * (len(used) < len(counted))
    return Finding(where, published=published, sides=(method, base), missing=missing, pooled=ours)


@dataclass(frozen=True)
class Claim:
    number: str
    text: str
    parts: Sequence[Finding]
    within: tuple[float, float] = GAIN
    effect: str = ""  # what is measured, where the text does not say; or why nothing can be
    scope: str = ""  # how our test departs from the paper's
    everywhere: bool = False  # it is about each graph, and not about their average
    headline: bool = False  # the report's opening screen lists it

    @cached_property
    def overall(self) -> Finding:
        if not self.parts:
            return Finding("")
        mean, run = average(self.parts), [part for part in self.parts if part.ours.pairs]
        if not (self.everywhere and run):
            return mean
        # The graph whose whole interval is furthest below the range, or else the one that reaches lowest.
        worst = min(run, key=lambda part: (min(part.ours.high, self.within[0]), part.ours.low))
        return replace(worst, where=f"{worst.where}, the worst of {len(run)}", missing=mean.missing)

    @cached_property
    def verdict(self) -> Verdict:
        """An average never hides a graph, or a rate of attack, that goes the other way."""
        word, remark = judge(self.overall, self.within)
        parts = [judge(part, self.within) for part in self.parts]
        holds_somewhere = HOLDS in (word, *(part.word for part in parts))
        if holds_somewhere and REVERSED in parts and not self.everywhere:
            word, remark = MIXED, "" if word == OPEN else f"and {word} on average"
        if remark == REVERSED.remark and self.within != GAIN:  # only a gain has a direction
            remark = ""
        so_far = "so far" if self.overall.missing and word in (HOLDS, FAILS) else ""
        return Verdict(word, ", ".join(filter(None, [remark, so_far])))
