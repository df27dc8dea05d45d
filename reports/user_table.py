"""A user's table file as LaTeX, CSV, Markdown and a figure, with ranks and paired tests."""

import re
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from common import missing
from common.files import ROOT
from common.runs import Record, grouped, read_all
from reports import cells, export, plot_style, robustness, stats
from reports.cells import Runs
from reports.names import graph_name
from reports.table import Entry, Number, Row, Table, number, score
from reports.table_files import CELL_KEYS, Cell, TableFile

LEVEL = 0.05  # of the paired tests, all taken together
RANK = "Mean rank"
SIGNIFICANT, COMMITTED = "*", "°"
CHOSEN = {"color": "black", "marker": "*", "linewidth": 1.8}  # the curve of the row that is tested against


class UserTable:
    """A table file and its runs. Cells inherited from ours come from results/, if it has them."""

    def __init__(self, file: TableFile, afresh: bool = False):
        self.file = file
        self.runs = {labels: Runs() for labels in product(file.rows, file.columns)}  # `write` fills them
        self.committed: dict[Cell, Runs] = {}
        inherited = [cell for cell in file.cells.values() if cell.inherited]
        if inherited and not afresh and (records := list(read_all(ROOT / "results"))):
            results = cells.arrange(records)
            available = {cell: results.find(cell).only(range(cell.seeds)) for cell in inherited}
            self.committed = {cell: runs for cell, runs in available.items() if runs}

    def is_committed(self, cell: Cell) -> bool:
        return cell.inherited and cell in self.committed

    def to_train(self) -> list[Cell]:
        return [cell for cell in self.file.cells.values() if not self.is_committed(cell)]

    def write(self, done: dict[Cell, list[Record]], out: Path) -> str:
        """Write its files, given the records of the cells to train. Returns the text to print."""
        for labels, cell in self.file.cells.items():
            runs = self.committed[cell] if self.is_committed(cell) else Runs.of(done[cell])
            self.runs[labels] = replace(runs, cell=cell)
        if not (table := self.table()):
            return f"There is no table {self.file.name}, since none of its runs has finished."
        name, reasons = self.file.name, missing.read(out)
        grid = {
            row: {column: self.runs[row, column] for column in self.file.columns} for row in self.file.rows
        }
        paths = export.write(table, out / "tables" / name, reasons)
        with plot_style.styled():
            worst_case = robustness.figure(grid)
            plot_style.save(worst_case or self.figure(), figure := out / "figures" / name)
        if worst_case:  # the study's summary says more than its many columns
            rates = replace(robustness.by_rate(grid), title=table.title)
            paths += export.write(rates, out / "tables" / f"{name}-rates", reasons)
            if areas := replace(robustness.areas(grid), title=table.title):
                paths += export.write(areas, out / "tables" / f"{name}-areas", reasons)
            table = areas or rates
        files = "\n".join([*map(str, paths), f"{figure}.png", f"{figure}.pdf"])
        return f"\n{export.captioned(table, reasons)}\n\n{files}"

    def metric(self, column: str) -> str:
        """The metric that all its rows share, or else accuracy."""
        return cells.measure(*(self.runs[row, column] for row in self.file.rows))[1]

    def path(self, column: str) -> str:
        """Where a record has the column's score."""
        return "test_acc" if self.metric(column) == "accuracy" else "test_score"

    def tests(self) -> dict[tuple[str, str], tuple[float, float]]:
        """Each cell's mean difference from the chosen row's, and its p-value after Holm's correction."""
        gaps = {
            (row, column): stats.paired(runs, base, self.path(column))
            for (row, column), runs in self.runs.items()
            if row != self.file.against and runs and (base := self.runs[self.file.against, column])
        }
        gaps = {labels: gap for labels, gap in gaps.items() if gap.pairs > 1}
        corrected = stats.holm([gap.p_value for gap in gaps.values()]) if gaps else []
        return {labels: (gap.mean, p) for (labels, gap), p in zip(gaps.items(), corrected, strict=True)}

    def entry(self, row: str, column: str, test: tuple[float, float] | None) -> Entry:
        entry, cell = score(self.runs[row, column], self.path(column)), self.file.cell(row, column)
        if not (cell and isinstance(entry, Number)):
            return entry
        mark, parts = "", dict(entry.parts)
        if test:
            parts["difference"], parts["p"] = test
            mark = SIGNIFICANT if parts["p"] < LEVEL else ""
        mark += COMMITTED if self.is_committed(cell) else ""
        return replace(entry, mark=mark, parts=parts)

    def table(self) -> Table:
        file, tests = self.file, self.tests()
        means = {
            column: {row: self.runs[row, column].mean(self.path(column)) for row in file.rows}
            for column in file.columns
        }
        complete = pd.DataFrame(means).dropna(how="all").dropna(axis="columns")
        ranks = stats.mean_ranks(complete) if len(complete) > 1 else {}
        rows = []
        for row in file.rows:
            entries = [self.entry(row, column, tests.get((row, column))) for column in file.columns]
            rows.append(Row(row, [*entries, number(ranks.get(row), ".1f")], rival=True))

        about = self.caption(len(tests), len(complete.columns) if len(ranks) else 0)
        return Table(["Method", *file.columns, RANK], rows, title=file.title, about=about, lowest=[RANK])

    def caption(self, tests: int, ranked: int) -> str:
        said = ["Test accuracy in %, mean ± sd."]
        for metric, columns in grouped(self.file.columns, self.metric).items():
            if metric != "accuracy":
                said.append(f"Scored by {metric} instead: {'; '.join(columns)}.")
        if synthetic := [column for (_, column), runs in self.runs.items() if runs and runs["synthetic"]]:
            said.append(f"Synthetic graphs: {'; '.join(dict.fromkeys(synthetic))}.")
        if tests:
            said.append(
                f"{SIGNIFICANT}: differs from {self.file.against}, by a t-test paired by split and seed, "
                f"at {100 * LEVEL:g} % after Holm's correction for {tests} test{'s' * (tests > 1)}."
            )
        if 0 < ranked < len(self.file.columns):
            said.append(
                f"Ranks are over the graphs that every row has: {ranked} of {len(self.file.columns)}."
            )
        if self.committed:
            said.append(f"{COMMITTED}: from the committed runs in results/, not trained here.")
        return " ".join(said)

    def figure(self) -> Figure:
        """A panel of curves for each attack that has several rates, and one of dots for each other column."""
        rows, curves = list(self.file.rows), attack_curves(self.file)
        run = {column for (_, column), runs in self.runs.items() if runs}
        curves = [(title, rates) for title, rates in curves if len(run.intersection(rates)) > 1]
        drawn = {column for _, rates in curves for column in rates}
        singles = [column for column in self.file.columns if column in run - drawn]
        height = max(2.0, 0.4 + 0.16 * len(rows) * bool(singles))
        figure, axes = plot_style.panels([*singles, *(title for title, _ in curves)], height)
        labels = [plot_style.wrapped(row, 30) for row in rows]

        for ax, column in zip(axes, singles, strict=False):
            scores = [self.runs[row, column].values(self.path(column)) for row in rows]
            plot_style.dots(ax, scores, **plot_style.SERIES[0])
            chosen = self.runs[self.file.against, column].mean(self.path(column))
            ax.axvline(chosen, color="black", linewidth=0.5, linestyle=":")
            plot_style.label_rows(ax, labels)
            ax.tick_params(labelleft=ax.get_subplotspec().is_first_col())  # type: ignore[union-attr]
            ax.set_xlabel(f"Test {self.metric(column)} (%)")
        for ax, (_, rates) in zip(axes[len(singles) :], curves, strict=True):
            looks = cycle(product(("-", "--", ":"), plot_style.SERIES))
            for row, label, (dash, style) in zip(rows, labels, looks, strict=False):
                scores = [self.runs[row, column].values(self.path(column)) for column in rates]
                label = f" {label}"  # a legend would hide one that starts with _
                style = CHOSEN if row == self.file.against else style | {"linestyle": dash}
                plot_style.curve(ax, list(rates.values()), scores, label=label, **style)
            metric = self.metric(next(column for column in rates if column in run))
            ax.set(xlabel="Edges flipped (%)", ylabel=f"Test {metric} (%)", xticks=list(rates.values()))
        return plot_style.finish(figure)


def attack_curves(file: TableFile) -> list[tuple[str, dict[str, float]]]:
    """The columns that differ only in the rate of one attack: a title, and their rates in %, rising.

    The clean graph is rate 0 of every attack on it.
    """
    rates: dict[tuple[str, str, str], dict[str, float]] = {}  # by graph, its other flags, and attack
    for column, cell in {cell.column: cell for cell in file.cells.values()}.items():
        entry = file.columns[column]
        attack, _, rate = entry.get("perturb", "").rpartition(":")
        flags = str(sorted((key, entry[key]) for key in entry.keys() - {"perturb", *CELL_KEYS}))
        if not Path(entry.get("perturb", "")).is_absolute():  # a file of flips has no rate
            rates.setdefault((cell.dataset, flags, attack), {})[column] = 100 * float(rate or 0)
    curves = []
    for (graph, flags, attack), attacked in rates.items():
        points = sorted((rates.get((graph, flags, ""), {}) | attacked).items(), key=lambda point: point[1])
        if attack:
            curves.append((f"{graph_name(Path(graph).name)}, {re.sub('/.*/', '', attack)}", dict(points)))
    return curves
