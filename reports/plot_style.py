"""The one look of all figures, and how they are written: the same records give the same bytes."""

import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from common.errors import printable
from common.files import atomic
from reports.stats import mean_sd

COLUMN, TEXT = 3.25, 6.75  # inches: the widths of a column and of the text, on a two-column page

# Okabe and Ito's colour-blind-safe palette. Series also differ in marker or dash, for print.
BLUE, ORANGE, GREEN, SKY, GREY = "#0072B2", "#D55E00", "#009E73", "#56B4E9", "#555555"
YELLOW, PINK = "#E69F00", "#CC79A7"
Style = dict[str, Any]
SERIES: list[Style] = [
    {"color": colour, "marker": marker}
    for colour, marker in zip((BLUE, ORANGE, GREEN, SKY, YELLOW, PINK, GREY), "os^vxPD", strict=True)
]
PUBLISHED: Style = {"color": ORANGE, "marker": "D", "fillstyle": "none", "linestyle": "none"}
MLP_LINE: Style = {"color": GREY, "linestyle": "-.", "linewidth": 0.9, "label": "MLP"}

STYLE = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "figure.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#E4E4E4",
    "lines.markersize": 3.5,
    "lines.linewidth": 1.1,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "text.parse_math": False,  # a $ in a user's tag is a dollar
    "pdf.fonttype": 42,  # text stays text, as publishers ask
    "savefig.dpi": 170,
}
UNSTAMPED = {"png": {"Software": None}, "pdf": dict.fromkeys(("CreationDate", "Creator", "Producer"))}


@contextmanager
def styled() -> Iterator[None]:
    """Draw in our style alone, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box is drawn; the tables hold the text
        yield


def wrapped(text: str, letters: int, lines: int = 2) -> str:
    return textwrap.fill(printable(text), letters, max_lines=lines, placeholder="…")


def panels(
    titles: Sequence[str], height: float = 1.7, across: int = 3, wide: bool = False, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """A panel `height` inches high for each title. One panel fills a column, and several fill the text."""
    rows = math.ceil(len(titles) / across)
    columns = math.ceil(len(titles) / rows)
    width = TEXT if wide or columns > 1 else COLUMN
    figure = Figure((width, height * rows + 0.6), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for ax, title in zip(axes, titles, strict=False):
        ax.set_title(wrapped(title, int(12.5 * width / columns)))
    for spare in axes[len(titles) :]:
        spare.remove()
    return figure, axes[: len(titles)]


def finish(figure: Figure, x: str = "", y: str = "", order: Sequence[str] = ()) -> Figure:
    """Label the axes once for all panels, and put one legend above them, with `order` first in it."""
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if labels := [label for label in dict.fromkeys([*order, *entries]) if label in entries]:
        most = max(1, int(figure.get_figwidth() / (0.45 + 0.058 * max(map(len, labels)))))
        across = math.ceil(len(labels) / math.ceil(len(labels) / most))
        figure.legend([entries[label] for label in labels], labels, loc="outside upper center", ncols=across)
    if x:
        figure.supxlabel(x)
    if y:
        figure.supylabel(y)
    return figure


def curve(ax: Axes, xs: Sequence[float], points: Iterable[Sequence[float]], **style: Any) -> None:
    """A line through the mean ± sd of each point's values. A point with none breaks the line."""
    means, sds = zip(*map(mean_sd, points), strict=True)
    ax.errorbar(xs, means, sds, elinewidth=0.6, **style)


def dots(ax: Axes, rows: Iterable[Sequence[float]], shift: float = 0, **style: Any) -> None:
    """The mean ± sd of each row's values, for a chart with `label_rows`."""
    means, sds = zip(*map(mean_sd, rows), strict=True)
    ax.errorbar(means, np.arange(len(means)) + shift, xerr=sds, linestyle="none", elinewidth=0.8, **style)


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Give a chart a row for each label, the first on top."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.grid(axis="x")


def heat_map(
    ax: Axes, values: list[list[float]], rows: Sequence[str], columns: Sequence[str], form: str, **scale: Any
) -> None:
    """A heat map with each value written in its square, so that it needs no colour bar."""
    image = ax.imshow(values, aspect="auto", **scale)
    is_dark = image.to_rgba(np.array(values))[..., :3].sum(2) < 1.45
    for (row, column), value in np.ndenumerate(values):
        text = "–" if math.isnan(value) else format(value, form)
        colour = "white" if is_dark[row, column] and not math.isnan(value) else "black"
        ax.text(column, row, text, ha="center", va="center", size=7, color=colour)
    ax.set_xticks(range(len(columns)), columns, size=7)
    ax.set_yticks(range(len(rows)), rows)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)


def log_x(ax: Axes, ticks: Sequence[float] = ()) -> None:
    """A logarithmic axis with plain numbers."""
    ax.set_xscale("log")
    if ticks:
        ax.set_xticks(ticks)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_locator(NullLocator())


def save(figure: Figure, stem: Path) -> None:
    for kind, metadata in UNSTAMPED.items():
        with atomic(stem.with_suffix(f".{kind}")) as partial:
            figure.savefig(partial, format=kind, metadata=metadata)
        figure.set_layout_engine("none")  # laying out is most of the time, and once is enough
