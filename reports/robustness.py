"""The robustness study: each victim's worst accuracy over all attacks, against the budget.

It reads any table that has an aimed attack. The protocol follows Mujkanovic et al. (NeurIPS 2022).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from common.runs import grouped
from flips import AIMED
from reports import plot_style
from reports.cells import Grid, Runs
from reports.names import graph_name
from reports.table import Entry, Number, Row, Table, number, score, spread
from reports.table_files import Cell

THREATS = POISONING, EVASION = "poisoning", "evasion"
SLACK = 0.5  # points by which an aimed attack may trail a transferred one
UNPROVEN = "?"


@dataclass(frozen=True)
class Curve:
    """One victim on one graph, under the attacks of one threat."""

    clean: Runs
    attacked: dict[float, list[Runs]]  # by rising rate, in %
    with_features: list[Runs]  # those flips have a budget of their own, so they stay out of the curve

    @property
    def cells(self) -> list[Runs]:
        return [self.clean, *(runs for attacks in self.attacked.values() for runs in attacks)]

    @cached_property
    def worst(self) -> pd.DataFrame:
        """(seeds, rates) the lowest accuracy within each budget, for the seeds that met every attack."""
        lowest = {
            rate: pd.concat([runs.series() for runs in attacks], axis="columns").min(axis=1, skipna=False)
            for rate, attacks in ({0.0: [self.clean]} | self.attacked).items()
        }
        return pd.DataFrame(lowest).dropna().cummin(axis="columns")

    def area(self, mlp: Runs) -> pd.Series:
        """By seed: how far the curve lies above the MLP, or 0 where below, averaged over the budgets."""
        lead = self.worst.sub(mlp.series(), axis="index").dropna()
        budgets = np.linspace(0, max(self.attacked), 1001)
        areas = [np.interp(budgets, lead.columns, row).clip(min=0).mean() for row in lead.to_numpy()]
        return pd.Series(areas, lead.index, float)

    @cached_property
    def aimed_trails_by(self) -> float:
        """Mean accuracy under its own attack minus that under the best transferred one, at the worst rate.

        It is infinite if a rate has no aimed attack, and NaN if there is nothing to compare with.
        """
        gaps = []
        for attacks in self.attacked.values():
            means = [(is_aimed(runs), runs.only(self.worst.index).mean()) for runs in attacks]
            aimed = min((mean for own, mean in means if own), default=math.inf)
            gaps.append(aimed - min((mean for own, mean in means if not own), default=math.nan))
        return float(pd.Series(gaps).max())

    @property
    def is_unproven(self) -> bool:
        return round(self.aimed_trails_by, 1) > SLACK

    def entry(self, values: pd.Series) -> Entry:
        """Mean ± sd of a figure of this curve, or else the first of its cells that is missing."""
        return spread(next((runs for runs in self.cells if not runs), self.clean), values.tolist())


@dataclass(frozen=True)
class Panel:
    """All victims on one graph, under one threat."""

    graph: str
    threat: str
    mlp: Curve | None
    victims: dict[str, Curve]

    @property
    def title(self) -> str:
        return f"{self.graph}, {self.threat}"


def is_aimed(runs: Runs) -> bool:
    return bool(runs.cell and runs.cell.attack[0].partition("+")[0] in AIMED)


def threat_of(cell: Cell) -> str:
    return EVASION if cell.perturb.startswith("evasion") else POISONING


def curve(cells: list[Runs], threat: str) -> Curve:
    """From one victim's cells on one graph. A file of flips has no rate, and takes no part."""
    planned = [(runs, runs.cell) for runs in cells if runs.cell]
    clean = next(
        (runs for runs, cell in planned if not cell.perturb), Runs(missing_because="no clean column")
    )
    attacks = [(runs, *cell.attack) for runs, cell in planned if cell.attack[1] and threat_of(cell) == threat]
    by_rate: dict[float, list[Runs]] = {}
    for runs, name, rate in sorted(attacks, key=lambda attack: attack[2]):
        if "+features" not in name:
            by_rate.setdefault(100 * rate, []).append(runs)
    return Curve(clean, by_rate, [runs for runs, name, _ in attacks if "+features" in name])


def panels(grid: Grid) -> list[Panel]:
    """For each threat and graph on which an attack is aimed at some victim that has runs."""
    planned = [(row, runs, runs.cell) for row, cells in grid.items() for runs in cells.values() if runs.cell]
    graphs = grouped(planned, lambda entry: (entry[2].dataset, entry[2].flags.get("split")))
    result = []
    for threat, ((dataset, split), entries) in product(THREATS, graphs.items()):
        rows = grouped(entries, lambda entry: entry[0])
        curves = {row: curve([runs for _, runs, _ in cells], threat) for row, cells in rows.items()}
        mlp = next((curves.pop(row) for row, cells in rows.items() if cells[0][2].method == "mlp"), None)
        victims = {row: victim for row, victim in curves.items() if victim.attacked}
        name = graph_name(Path(dataset).name)
        if sum(other == dataset for other, _ in graphs) > 1:
            name += f" ({split or 'usual'} split)"
        if any(runs and is_aimed(runs) for victim in victims.values() for runs in victim.cells):
            result.append(Panel(name, threat, mlp, victims))
    return result


def areas(grid: Grid) -> Table:
    """A row for each victim, and a column for each graph and threat."""
    shown, rows = [(panel, panel.mlp.clean) for panel in panels(grid) if panel.mlp], []
    for label in grid:
        entries: list[Entry] = []
        for panel, mlp in shown:
            victim = panel.victims.get(label)
            entry = victim.entry(victim.area(mlp)) if victim else None
            if victim and isinstance(entry, Number):
                entry = replace(entry, mark=UNPROVEN * victim.is_unproven, preset="")
            entries.append(entry)
        rows.append(Row(label, entries, rival=True))
    about = (
        "The area above the MLP: the points by which a victim's worst test accuracy exceeds the MLP's, "
        f"averaged over the budgets, mean ± sd. {UNPROVEN}: robustness unproven, since the attack aimed at "
        f"the victim leaves it over {SLACK:g} above a transferred one, at some rate."
    )
    return Table(["Victim", *(panel.title for panel, _ in shown)], rows, about=about)


def by_rate(grid: Grid) -> Table:
    """The figures behind `areas`."""
    shown, rows = panels(grid), []
    rates = sorted(
        {0, *(rate for panel in shown for victim in panel.victims.values() for rate in victim.attacked)}
    )
    for panel in shown:
        for label, victim in (panel.victims | ({"MLP": panel.mlp} if panel.mlp else {})).items():
            entries = [victim.entry(victim.worst[rate]) if rate in victim.worst else None for rate in rates]
            entries += [number(victim.aimed_trails_by, "+.1f"), *map(score, victim.with_features[-1:])]
            rows.append(Row(label, entries, panel.title))
    header = ["Victim", *(f"{rate:g} %" for rate in rates), "Aimed minus transferred", "With features"]
    return Table(header, rows, "Graph, threat")


def figure(grid: Grid) -> Figure | None:
    if not (shown := panels(grid)):
        return None
    drawing, axes = plot_style.panels([panel.title for panel in shown], 2.1, wide=True)
    looks = (style | {"linestyle": dash} for dash, style in product(("-", "--", ":"), plot_style.SERIES))
    styles = dict(zip(grid, cycle(looks), strict=False))
    for ax, panel in zip(axes, shown, strict=True):
        if panel.mlp and panel.mlp.clean:
            ax.axhline(panel.mlp.clean.mean(), **plot_style.MLP_LINE)
        for label, victim in panel.victims.items():
            if len(worst := victim.worst):
                points = [worst[rate].tolist() for rate in worst]
                name = f" {plot_style.wrapped(label, 30)}"  # a legend would hide one that starts with _
                plot_style.curve(ax, list(worst), points, label=name, **styles[label])
                ax.set_xticks(list(worst))
    return plot_style.finish(drawing, "Edges flipped (%)", "Worst test accuracy (%)")
