"""A table of results, apart from how it is written. It shows what was run, and counts the rest."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from common.missing import Reason
from reports import stats
from reports.cells import BOTH_DEVICES, Cell, devices_of
from reports.missing import Absent, Run, explained

GAP = "–"
MARKS = "†‡§¶"  # for the presets other than a table's usual one
NO_FIGURE = "some runs share no seed, or lack a figure, as those made without --groups do"


@dataclass(frozen=True)
class Number:
    """A measured or published figure. `parts` are its CSV cells, of which "" is the figure itself."""

    text: str
    parts: dict[str, float]
    count: int = 0  # of seeds or pairs
    preset: str = ""
    published: bool = False
    best: bool = False
    devices: frozenset[str] = frozenset()  # of its runs


Entry = Number | Absent | str | None  # None is a blank: a run that nobody plans


def spread(values: Sequence[float], digits: int = 1, preset: str = "") -> Number | Absent:
    if not values:
        return Absent(why=NO_FIGURE)
    mean, sd = stats.mean_sd(values)
    parts = {"": mean, "sd": sd if len(values) > 1 else math.nan, "seeds": len(values)}
    return Number(stats.spread(values, digits), parts, len(values), preset)


def score(run: Run | None, path: str = "test_acc", digits: int = 1) -> Entry:
    """Mean ± sd over the seeds."""
    return made_by(spread(run.values(path), digits, run.preset), run) if isinstance(run, Cell) else run


def made_by(entry: Entry, *runs: Cell) -> Entry:
    return replace(entry, devices=devices_of(*runs)) if isinstance(entry, Number) else entry


def interval(gap: stats.Difference, counted: bool = True) -> Number | Absent:
    if not gap.pairs:
        return Absent(why=NO_FIGURE)
    parts = {"": gap.mean, "low": gap.low, "high": gap.high, "pairs": gap.pairs}
    return Number(gap.text(), parts, gap.pairs if counted else 0)


def minus(run: Run | None, base: Run | None, path: str = "test_acc", base_path: str = "") -> Entry:
    """Paired by split and seed, with a 95 % interval."""
    if not isinstance(run, Cell):
        return run
    if not isinstance(base, Cell):
        return base
    return made_by(interval(stats.paired(run, base, path, base_path)), run, base)


def number(value: float | None, form: str = ",.0f", published: bool = False) -> Number | None:
    return None if value is None else Number(format(value, form), {"": value}, published=published)


def theirs(text: str | None) -> Entry:
    """A published figure, as its source prints it."""
    if not (text and (figure := stats.parse(text))):
        return text
    return Number(text, {"": figure[0], "sd": figure[1] if "±" in text else math.nan}, published=True)


@dataclass(frozen=True, eq=False)
class Row:
    label: str
    entries: Sequence[Entry] = ()
    published: Sequence[Entry] = ()  # they get a row of their own, below
    group: str = ""
    rival: bool = False  # the best of a group's rivals in each column is in bold


@dataclass(frozen=True)
class Line:
    """A row as it is shown."""

    group: str
    label: str
    entries: list[Entry]
    published: bool = False


def measured(entries: Iterable[Entry]) -> bool:
    return any(isinstance(one, Number) and not one.published for one in entries)


def worth_showing(column: list[Entry]) -> bool:
    """A column of runs needs one that was made. Any other needs only an entry."""
    return measured(column) if any(isinstance(one, Absent) for one in column) else any(column)


def at(entries: Sequence[Entry], n: int) -> Entry:
    """A row may stop short."""
    return entries[n] if n < len(entries) else None


@dataclass
class Table:
    """`header` names the rows' labels and then their entries. It is false if nothing in it was run."""

    title: str
    about: str
    header: Sequence[str]
    rows: Sequence[Row]
    groups: str = ""  # what the rows' groups are, such as Graph
    listing: bool = False  # every row is shown, and gives its own seeds and preset
    lowest: Sequence[str] = ()  # the columns in which less is better

    columns: list[str] = field(init=False)
    lines: list[Line] = field(init=False)

    def __post_init__(self) -> None:
        run = [row for row in self.rows if self.listing or measured(row.entries)]
        shown = [n for n in range(len(self.header) - 1) if worth_showing([at(r.entries, n) for r in run])]
        self.columns, self.lines = [self.header[n + 1] for n in shown], []
        for row in self.rows:
            group = [one for one in run if one.group == row.group]
            if row in group:
                rivals = [one.entries for one in group if one.rival and row.rival]
                ours = [self.bold_if_best(row.entries, rivals, n) for n in shown]
                self.lines.append(Line(row.group, row.label, ours))
            printed = [at(row.published, n) for n in shown]
            if any(printed) and (row in group or (group and not row.entries)):
                self.lines.append(Line(row.group, f"{row.label}, published", printed, published=True))

    def bold_if_best(self, entries: Sequence[Entry], rivals: list[Sequence[Entry]], n: int) -> Entry:
        entry, best = at(entries, n), min if self.header[n + 1] in self.lowest else max
        means = [one.parts[""] for row in rivals if isinstance(one := at(row, n), Number)]
        if isinstance(entry, Number) and means[1:] and entry.parts[""] == best(means):
            return replace(entry, best=True)
        return entry

    def __bool__(self) -> bool:
        return bool(self.lines)

    def numbers(self) -> list[Number]:
        return [one for line in self.lines for one in line.entries if isinstance(one, Number)]

    def counts(self) -> list[int]:
        """The numbers of seeds or pairs, the commonest first."""
        return [n for n, _ in Counter(one.count for one in self.numbers() if one.count).most_common()]

    def marks(self) -> dict[str, str]:
        """The mark of each preset. The commonest has none."""
        presets = [name for name, _ in Counter(n.preset for n in self.numbers() if n.preset).most_common()]
        return dict(zip(presets, ["", *MARKS], strict=False))

    def remarks(self) -> list[list[str]]:
        """What follows each entry: a preset's mark, and its seeds where they are not the usual number."""
        usual, marks = [0, *self.counts()[:1]], self.marks()

        def remark(one: Entry) -> str:
            if self.listing or not isinstance(one, Number):
                return ""
            mark = marks.get(one.preset, "")
            return mark if one.count in usual else f"{mark}({one.count})"

        return [[remark(one) for one in line.entries] for line in self.lines]

    def key(self, reasons: Sequence[Reason]) -> str:
        """How to read the table, and what it lacks."""
        counts, marks, said = self.counts(), self.marks(), []
        if counts and not self.listing:
            others = ", or as in brackets" if counts[1:] else ""
            said.append(f"Seeds: {counts[0]}{others}.")
        if marks and not self.listing:
            said.append(f"Preset: {'; '.join(f'{mark} {name}'.strip() for name, mark in marks.items())}.")
        if len({device for one in self.numbers() for device in one.devices}) > 1:
            said.append(BOTH_DEVICES)
        if any(one.best for one in self.numbers()):
            said.append("Our best mean is in bold.")
        if any(one.published for one in self.numbers()):
            said.append("Published figures are in italics.")
        if gaps := [one for row in self.rows for one in row.entries if isinstance(one, Absent)]:
            marked = any(isinstance(one, Absent) for line in self.lines for one in line.entries)
            count = "1 entry is" if len(gaps) == 1 else f"{len(gaps)} entries are"
            said.append(f"{count} not run, and " + (f"marked {GAP} or left out." if marked else "left out."))
            if why := explained(gaps, reasons):
                said.append(f"Known reasons: {why}.")
        return " ".join(said)


def averages(rows: Sequence[Row], group: str = "") -> list[Row]:
    """The last two rows of a table of differences that has a row for each graph."""
    over_seeds: list[Entry] = []
    over_graphs: list[Entry] = []
    for column in zip(*(row.entries for row in rows), strict=True):
        found = [one.parts for one in column if isinstance(one, Number) and "pairs" in one.parts]
        gaps = [stats.Difference(int(one["pairs"]), one[""], one["high"] - one[""]) for one in found]
        means = [gap.mean for gap in gaps]
        over_seeds.append(interval(stats.average(gaps), counted=False) if gaps[1:] else None)
        over_graphs.append(interval(stats.difference(means), counted=False) if gaps[1:] else None)
    return [
        Row("Average, interval over seeds", over_seeds, group=group),
        Row("Average, interval over graphs", over_graphs, group=group),
    ]


def shortfalls(runs: Iterable[Run], points: float = 1) -> str:
    """A sentence on the means that lie well below their published ones."""
    gaps: dict[Cell, float] = {
        run: run.mean() - figure[0] for run in runs if run and (figure := stats.parse(run.published))
    }
    short = sum(round(gap, 1) < -points for gap in gaps.values())
    if not short:
        return ""
    worst = min(gaps, key=gaps.__getitem__)
    return (
        f" Means more than {points:g} below the published one: {short} of {len(gaps)}. The furthest is "
        f"{worst.name} on {worst.place.name}, by {-gaps[worst]:.1f}."
    )
