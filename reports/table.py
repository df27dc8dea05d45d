"""A table of results, apart from how it is written. It shows what was run, and counts the rest."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from common import published
from common.missing import Reason, reason_for
from common.runs import grouped
from reports import stats
from reports.cells import BOTH_DEVICES, Grid, Runs
from reports.measures import published_figure, shortfall
from reports.names import graph_name

GAP = "–"
MARKS = "†‡§¶"  # for the presets other than a table's usual one
NO_FIGURE = Runs(missing_because="some runs share no seed, or lack a figure, as those without --groups do")


@dataclass(frozen=True)
class Number:
    """A measured or published figure. `parts` are its CSV cells, of which "" is the figure itself."""

    text: str
    parts: dict[str, float]
    count: int = 0  # of seeds or pairs
    preset: str = ""
    devices: frozenset[str] = frozenset()
    published: bool = False
    best: bool = False
    mark: str = ""  # that the table's caption explains


Entry = Number | Runs | str | None  # Runs stands for runs that are missing, and None is a blank


def spread(runs: Runs, values: Sequence[float], digits: int = 1) -> Entry:
    """Mean ± sd of values that come from these runs."""
    if not runs:
        return runs if runs.missing else None
    if not values:
        return NO_FIGURE
    mean, sd = stats.mean_sd(values)
    parts = {"": mean, "sd": sd if len(values) > 1 else math.nan, "seeds": len(values)}
    return Number(stats.spread(values, digits), parts, len(values), runs.preset, runs.devices)


def score(runs: Runs, path: str = "test_acc", digits: int = 1) -> Entry:
    """Mean ± sd over the seeds."""
    return spread(runs, runs.values(path), digits)


def interval(gap: stats.Difference) -> Number:
    return Number(gap.text(), {"": gap.mean, "low": gap.low, "high": gap.high, "pairs": gap.pairs})


def minus(runs: Runs, base: Runs, path: str = "test_acc", base_path: str = "") -> Entry:
    """The difference, paired by split and seed, with a 95 % interval."""
    if not (runs and base):
        return score(base if runs else runs)
    if not (gap := stats.paired(runs, base, path, base_path)).pairs:
        return NO_FIGURE
    return replace(interval(gap), count=gap.pairs, devices=runs.devices | base.devices)


def number(value: float | None, form: str = ",.0f", published: bool = False) -> Number | None:
    if value is None or math.isnan(value):
        return None
    return Number(format(value, form), {"": value}, published=published)


def quoted(figure: str | None) -> Entry:
    """A published figure, as its source prints it."""
    mean, sd = published.mean_sd(figure)
    return figure if math.isnan(mean) else Number(str(figure), {"": mean, "sd": sd}, published=True)


@dataclass(frozen=True, eq=False)
class Row:
    label: str
    entries: Sequence[Entry]
    group: str = ""
    rival: bool = False  # the best of a group's rivals in each column is in bold
    published: bool = False


def measured(entries: Iterable[Entry]) -> bool:
    return any(isinstance(entry, Number) and not entry.published for entry in entries)


def with_published(row: Row, figures: Sequence[Entry]) -> list[Row]:
    """The row, and below it the published figures if it was run."""
    below = Row(f"{row.label}, published", figures, row.group, published=True)
    return [row, below] if measured(row.entries) else [row]


def score_rows(grid: Grid, path: str = "test_acc", digits: int = 1, group: str = "") -> list[Row]:
    """A row of scores for each of the grid's, as rivals, with their published figures."""
    rows = []
    for label, cells in grid.items():
        ours = Row(label, [score(runs, path, digits) for runs in cells.values()], group, rival=True)
        rows += with_published(ours, [quoted(published_figure(runs, path)) for runs in cells.values()])
    return rows


@dataclass
class Table:
    """`header` names the rows' labels and then their entries. A table is false if nothing in it was run."""

    header: Sequence[str]
    rows: Sequence[Row]  # a row may stop short of the last columns
    groups: str = ""  # what the rows' groups are, such as Graph
    title: str = ""
    about: str = ""  # its caption
    listing: bool = False  # every row is shown, and gives its own seeds and preset
    lowest: Sequence[str] = ()  # the columns in which less is better

    columns: list[str] = field(init=False)  # those that are shown
    lines: list[Row] = field(init=False)  # the rows that are shown, cut to those columns

    def __post_init__(self) -> None:
        width = len(self.header) - 1
        rows = [replace(row, entries=[*row.entries, *[None] * width][:width]) for row in self.rows]
        run = [row for row in rows if self.listing or measured(row.entries)]
        shown = [n for n in range(width) if worth_showing([row.entries[n] for row in run])]
        self.columns, self.lines = [self.header[n + 1] for n in shown], []
        for row in rows:
            group = [other for other in run if other.group == row.group]
            rivals = [other for other in group if other.rival and row.rival]
            entries = [self.bold_if_best(row, rivals, n) for n in shown]
            if row in group or (row.published and group and any(entries)):
                self.lines.append(replace(row, entries=entries))

    def bold_if_best(self, row: Row, rivals: list[Row], n: int) -> Entry:
        entry, best = row.entries[n], min if self.header[n + 1] in self.lowest else max
        means = [other.parts[""] for rival in rivals if isinstance(other := rival.entries[n], Number)]
        if isinstance(entry, Number) and len(means) > 1 and entry.parts[""] == best(means):
            return replace(entry, best=True)
        return entry

    def __bool__(self) -> bool:
        return bool(self.lines)

    def numbers(self) -> list[Number]:
        return [entry for line in self.lines for entry in line.entries if isinstance(entry, Number)]

    def counts(self) -> list[int]:
        """The numbers of seeds or pairs, the commonest first."""
        return [count for count, _ in Counter(n.count for n in self.numbers() if n.count).most_common()]

    def marks(self) -> dict[str, str]:
        """The mark of each preset. The commonest has none."""
        presets = [name for name, _ in Counter(n.preset for n in self.numbers() if n.preset).most_common()]
        return dict(zip(presets, ["", *MARKS], strict=False))

    def remarks(self) -> list[list[str]]:
        """What follows each entry: its marks, and its seeds where they are not the usual number."""
        usual, marks = [0, *self.counts()[:1]], self.marks()

        def remark(entry: Entry) -> str:
            if self.listing or not isinstance(entry, Number):
                return ""
            mark = entry.mark + marks.get(entry.preset, "")
            return mark if entry.count in usual else f"{mark}({entry.count})"

        return [[remark(entry) for entry in line.entries] for line in self.lines]

    def key(self, reasons: Sequence[Reason] = ()) -> str:
        """How to read the table, and what it lacks."""
        counts, marks, numbers, said = self.counts(), self.marks(), self.numbers(), []
        if counts and not self.listing:
            said.append(f"Seeds: {counts[0]}{', or as in brackets' if len(counts) > 1 else ''}.")
        if marks and not self.listing:
            said.append(f"Preset: {'; '.join(f'{mark} {name}'.strip() for name, mark in marks.items())}.")
        if len({device for entry in numbers for device in entry.devices}) > 1:
            said.append(BOTH_DEVICES)
        if any(entry.best for entry in numbers):
            said.append("Bold: the best measured.")
        if any(entry.published for entry in numbers):
            said.append("Italics: published.")
        if gaps := [entry for row in self.rows for entry in row.entries if isinstance(entry, Runs)]:
            said.append(f"Missing: {len(gaps)} ({GAP}, or left out){explained(gaps, reasons)}.")
        return " ".join(said)


def worth_showing(column: list[Entry]) -> bool:
    """A column of runs needs one that was made. Any other column needs only an entry."""
    return measured(column) if any(isinstance(entry, Runs) for entry in column) else any(column)


def explained(gaps: Iterable[Runs], reasons: Sequence[Reason]) -> str:
    """The known reasons why these runs are missing, each once and with its graphs, to end a sentence."""

    def why(gap: Runs) -> str:
        if gap.missing_because or not (cell := gap.cell):
            return gap.missing_because
        return reason_for(reasons, cell.method, cell.dataset, cell.flags)

    said = ""
    for reason, alike in grouped(gaps, key=why).items():
        graphs = ", ".join(dict.fromkeys(graph_name(gap.cell.dataset) for gap in alike if gap.cell))
        if reason:
            said += f"; {reason} ({graphs})" if graphs else f"; {reason}"
    return said


def averages(rows: Sequence[Row], group: str = "") -> list[Row]:
    """The last two rows of a table of differences that has a row for each graph."""
    over_seeds: list[Entry] = []
    over_graphs: list[Entry] = []
    for column in zip(*(row.entries for row in rows), strict=True):
        parts = [entry.parts for entry in column if isinstance(entry, Number) and "pairs" in entry.parts]
        gaps = [stats.Difference(int(part["pairs"]), part[""], part["high"] - part[""]) for part in parts]
        several = len(gaps) > 1
        over_seeds.append(interval(stats.average(gaps)) if several else None)
        over_graphs.append(interval(stats.difference(gap.mean for gap in gaps)) if several else None)
    return [
        Row("Average, interval over seeds", over_seeds, group),
        Row("Average, interval over graphs", over_graphs, group),
    ]


def shortfalls(grid: Grid) -> str:
    """A sentence on the means that lie over a point below their published ones."""
    cells = [runs for row in grid.values() for runs in row.values() if not math.isnan(shortfall(runs))]
    if not (short := [runs for runs in cells if round(shortfall(runs), 1) > 1]):
        return ""
    worst = max(short, key=shortfall)
    return (
        f"{len(short)} of {len(cells)} means are over 1 point below the published one; the furthest is "
        f"{worst.name} on {worst.condition.name}, by {shortfall(worst):.1f}."
    )


def ablated(runs: Runs, full: Runs) -> Runs:
    """The runs of a variant, unless they differ from the full method's in more than their flags say.

    They can, if one has another preset or the preset was altered between the runs.
    """
    if not (runs and full):
        return runs
    a, b = runs["settings"], full["settings"]
    names = (a.keys() & b.keys()) - runs["changed"].keys() - full["changed"].keys()
    if runs["preset"] != full["preset"] or any(a[name] != b[name] for name in names):
        return Runs(cell=runs.cell, missing_because="it was run under other settings than the full method")
    return runs
