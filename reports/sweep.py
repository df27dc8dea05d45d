"""What `search.py --vary` ends with: a table, a CSV file, and a line plot or heat maps."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from common import csv_export
from common.errors import printable
from reports import markup, plot_style
from reports.stats import mean_sd


@dataclass(frozen=True)
class Point:
    values: dict[str, Any]
    scores: list[float]  # on validation, one a seed; none if its training failed


@dataclass(frozen=True)
class Sweep:
    title: str
    metric: str
    space: dict[str, list[Any]]
    points: list[Point]

    def scores_at(self, values: dict[str, Any]) -> list[float]:
        """The scores of the point with these values. It has none if --trials left it out."""
        return next((point.scores for point in self.points if values.items() <= point.values.items()), [])

    def columns(self) -> dict[str, list[Any]]:
        """A row for each point, in the order of the values as they were given."""
        space = self.space.items()
        points = sorted(self.points, key=lambda p: [some.index(p.values[name]) for name, some in space])
        scores = [point.scores for point in points]
        return {name: [point.values[name] for point in points] for name in self.space} | {
            "val_mean": [round(mean_sd(some)[0], 4) for some in scores],
            "val_deviation": [round(mean_sd(some)[1], 4) if len(some) > 1 else math.nan for some in scores],
            "seeds": [len(some) for some in scores],
        }


def text(value: object) -> str:
    """A setting's value as it would be typed."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def table(sweep: Sweep) -> str:
    rows = [[*sweep.space, "mean", "deviation", "seeds"]]
    for *values, mean, deviation, seeds in zip(*sweep.columns().values(), strict=True):
        figures = f"{mean:.2f}" if seeds else "failed", f"{deviation:.2f}" if seeds > 1 else "-", str(seeds)
        rows.append([*map(text, values), *figures])
    lines = ["  ".join(row).rstrip() for row in markup.aligned(rows)]
    return "\n".join([f"{printable(sweep.title)}, validation {sweep.metric} in %", *lines])


def write(sweep: Sweep, stem: Path) -> list[Path]:
    paths = [stem.with_name(f"{stem.name}.{kind}") for kind in ("csv", "png", "pdf")]
    csv_export.write_csv(paths[0], sweep.columns())
    with plot_style.styled():
        plot_style.save(figure(sweep), paths[1])
    return paths


def figure(sweep: Sweep) -> Figure:
    """A line for one setting, and a heat map for two. Each combination of any others gets a panel.

    Values are evenly spaced, since a sweep's often grow by factors.
    """
    varied = {name: sorted(values) for name, values in sweep.space.items() if len(values) > 1}
    (across, xs), *others = (varied or sweep.space).items()
    label = f"validation {sweep.metric} (%)"
    if len(varied) < 2:
        drawing, (ax,) = plot_style.panels([sweep.title], 2.0, wide=len(xs) > 5)
        style = plot_style.SERIES[0] | {"linestyle": "-" if type(xs[0]) in (int, float) else "none"}
        plot_style.curve(ax, range(len(xs)), [sweep.scores_at({across: x}) for x in xs], **style)
        ax.set_xticks(range(len(xs)), map(text, xs))
        ax.set(xlabel=across, ylabel=label, xlim=(-0.4, len(xs) - 0.6))
        return drawing

    (up, ys), *rest = others
    panels = [dict(held) for held in product(*([(name, value) for value in some] for name, some in rest))]
    titles = [", ".join(f"{name} {text(value)}" for name, value in held.items()) for held in panels]
    drawing, axes = plot_style.panels(titles, 2.0, across=2, wide=len(xs) > 4)
    means = sweep.columns()["val_mean"]
    scale = {"cmap": "Blues", "vmin": np.nanmin(means), "vmax": np.nanmax(means), "origin": "lower"}
    for ax, held in zip(axes, panels, strict=True):
        values = [[mean_sd(sweep.scores_at({across: x, up: y, **held}))[0] for x in xs] for y in ys]
        plot_style.heat_map(ax, values, [*map(text, ys)], [*map(text, xs)], ".1f", **scale)
        ax.set(xlabel=across, ylabel=up)
    drawing.suptitle(printable(sweep.title), wrap=True)
    drawing.colorbar(axes[0].images[0], ax=axes, label=label)
    return drawing
