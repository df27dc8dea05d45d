"""What the ledger of claims is made of, and the one rule that gives every verdict."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import NamedTuple

from common import methods
from reports import stats
from reports.cells import Cell, grouped
from reports.missing import Absent, Run
from reports.stats import Difference
from reports.table import NO_FIGURE

VERDICTS = HOLDS, FAILS, SEEN, NOT_SEEN, OPEN, WITHHELD, UNTESTABLE, NOT_RUN = (
    "holds", "does not hold", "seen", "not seen", "inconclusive", "no verdict", "not testable here", "not run"
)  # fmt: skip
Range = tuple[float, float]
GAIN: Range = (0.0, math.inf)
SMALLEST = 0.5  # stands in for a gain that has no published figure
COLLAPSE = 0.75  # of its cell's median validation accuracy, below which a seed has collapsed
NEAR = 1.0  # points that a baseline may lie below its published figures, on average
OUR_TEST = "in our own test"  # the scope of a control that the paper does not run

RULE = f"""\
Each claim says that an effect lies in a range: above zero, unless its row names another. We measure the \
effect on runs with the same graph, split and seed, with a 95 % interval.

| Verdict | When |
|---|---|
| {HOLDS} | The whole interval is in the range. "But smaller" marks a gain whose whole interval is below the \
published one. |
| {FAILS} | The whole interval is outside the range, or a gain's interval includes zero and stays below the \
published gain. Where no gain is published, {SMALLEST:g} stands in for it. "Reversed" marks a gain whose \
whole interval is below zero. |
| {SEEN}, {NOT_SEEN} | The same two outcomes, where our test departs from the paper's protocol or scope: \
other graphs, our form of a part, a test of our own, or runs that are still missing ("so far"). |
| {OPEN} | Any other interval, or none |
| {WITHHELD} | The runs do not meet the claim's conditions. Such a graph stays out of the average. |
| {UNTESTABLE} | No run of this project can decide it |
| {NOT_RUN} | This folder lacks the runs that would decide it |

If our baseline averages more than {NEAR:g} point below its published figures, the graphs on which it falls \
that short get no verdict. If one seed alone collapses, to under {100 * COLLAPSE:g} % of its cell's median \
validation accuracy, it is left out, and the graph's row gives the effect with it too. The report's tables \
keep every seed."""


class Verdict(NamedTuple):
    word: str  # one of VERDICTS
    scope: str = ""
    remark: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.word} {self.scope}".strip(), self.remark]))


def judge(ours: Difference, claimed: float | None = None, within: Range = GAIN, scope: str = "") -> Verdict:
    """RULE, for an effect that was measured. `scope` says how our test departs from the paper's."""
    gain, (least, most) = within == GAIN, within
    if least < ours.low and ours.high < most:
        smaller = gain and claimed is not None and ours.high < claimed
        return Verdict(SEEN if scope else HOLDS, scope, "but smaller" if smaller else "")
    size = claimed if claimed is not None and claimed > 0 else SMALLEST
    if ours.high <= least or most <= ours.low or (gain and ours.high < size):
        return Verdict(NOT_SEEN if scope else FAILS, scope, "reversed" if gain and ours.high < 0 else "")
    return Verdict(OPEN)


@dataclass(frozen=True)
class Finding:
    """A claim's effect on one graph, or on average."""

    where: str
    published: float | None = None
    ours: Difference | None = None
    absent: Absent = Absent()  # why `ours` is None
    cells: Sequence[Cell] = ()  # that it rests on
    partial: bool = False  # runs that it should cover are missing
    aside: str = ""  # why it was measured and does not count
    note: str = ""

    @property
    def fixed(self) -> bool:
        """Is there one split for all seeds?"""
        return any(len(set(cell.values("task"))) == 1 < len(cell) for cell in self.cells)


def without_collapse(cell: Cell) -> Cell:
    """One such seed in three or more is an accident. Two are how the method behaves, and stay."""
    floor = COLLAPSE * median(cell.values("val_acc"))
    sound = tuple(record for record in cell.records if record["val_acc"] >= floor)
    return Cell(sound) if len(sound) == len(cell) - 1 > 1 else cell


def finding(
    where: str,
    *needed: Run,
    effect: Callable[..., Difference] = stats.paired,
    claimed: float | None = None,
    partial: bool = False,
    aside: str = "",
    note: str = "",
) -> Finding:
    """`effect` of the cells that it needs. Unless told otherwise, the first's accuracy minus the second's."""
    if absent := [run for run in needed if isinstance(run, Absent)]:
        return Finding(where, claimed, absent=absent[0])
    found = [run for run in needed if run]
    sound = [without_collapse(cell) for cell in found]
    if not (ours := effect(*sound)).pairs:
        return Finding(where, claimed, absent=Absent(why=NO_FIGURE))
    if (whole := effect(*found)).pairs > ours.pairs:
        note = "; ".join(filter(None, [note, f"with a collapsed seed, {whole.text()}"]))
    return Finding(where, claimed, ours, cells=sound, partial=partial, aside=aside, note=note)


def unreproduced(found: Iterable[Cell]) -> dict[str, float]:
    """By name, the baselines among these cells that average more than NEAR below their published figures."""
    baselines = [c for c in found if methods.script_of(c["method"])[0] == "train_baseline" and not c["tag"]]
    gaps = [(c.name, figure[0] - c.mean()) for c in baselines if (figure := stats.parse(c.published))]
    means = {name: fmean(gap for _, gap in some) for name, some in grouped(gaps, key=lambda g: g[0]).items()}
    return {name: mean for name, mean in means.items() if mean > NEAR}


def average(parts: Sequence[Finding]) -> Finding:
    """Graphs weigh equally. The published effect is cut to those that count, if any was run."""
    if len(parts) == 1:
        return parts[0]
    run = [one for one in parts if one.ours]
    counted = [one for one in run if not one.aside]
    # A graph with a single pair would leave the average with no interval, so it waits for more seeds.
    used = [one for one in counted if one.ours and one.ours.pairs > 1] or counted or run
    theirs = [one.published for one in used or parts if one.published is not None]
    claimed = fmean(theirs) if len(theirs) == len(used or parts) else None
    if not used:
        return Finding(f"{len(parts)} graphs", claimed, absent=parts[0].absent)
    return Finding(
        f"{len(used)} of {len(parts)} graphs" if len(used) < len(parts) else f"{len(parts)} graphs",
        claimed,
        stats.average(one.ours for one in used if one.ours),
        cells=[cell for one in used for cell in one.cells],
        partial=len(run) < len(parts) or len(used) < len(counted) or any(one.partial for one in used),
        aside="" if counted else "no graph meets the claim's conditions",
    )


def worst(parts: Sequence[Finding], least: float) -> Finding:
    """The graph whose whole interval is furthest below `least`, or else the one that reaches lowest."""
    run = [(one.ours, one) for one in parts if one.ours]
    if not run:
        return average(parts)
    _, found = min(run, key=lambda pair: (min(pair[0].high, least), pair[0].low))
    return replace(found, where=f"{found.where}, the worst of {len(run)}", partial=len(run) < len(parts))


@dataclass
class Claim:
    text: str
    measure: str  # the effect, in words; or why there is none, for a claim without parts
    parts: Sequence[Finding] = ()
    within: Range = GAIN
    scope: str = ""  # how our test departs from the paper's, such as "on our stand-in graphs"
    everywhere: bool = False  # it is a claim about each graph, and not about their average

    def __post_init__(self) -> None:
        """One graph's shortfall can be chance, so a baseline is first judged on all of them."""
        suspects = unreproduced(cell for one in self.parts for cell in one.cells)

        def checked(one: Finding) -> Finding:
            for name, gap in unreproduced(one.cells).items():
                if name in suspects:
                    return replace(one, aside=f"our {name} is {gap:.1f} below its published figure")
            return one

        self.parts = [*map(checked, self.parts)]
        self.overall = average(self.parts) if self.parts else Finding("")
        if self.everywhere:
            self.overall = worst(self.parts, self.within[0])

    def verdict(self, one: Finding) -> Verdict:
        if not one.ours:
            return Verdict(NOT_RUN if self.parts else UNTESTABLE)
        if one.aside:
            return Verdict(WITHHELD, remark=one.aside)
        scope = self.scope
        if not scope and one is self.overall and any(part.aside for part in self.parts):
            scope = "on the graphs that count"
        return judge(
            one.ours, one.published, self.within, f"so far {scope}".strip() if one.partial else scope
        )


def minus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b
