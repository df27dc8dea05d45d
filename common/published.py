"""The papers' own figures, from paper/published.toml. Whatever shows one must label it as published."""

import math
import re
import tomllib
from functools import cache
from typing import Any

from common.files import ROOT


@cache
def tables() -> dict[str, Any]:
    return tomllib.loads((ROOT / "paper" / "published.toml").read_text(encoding="utf-8"))


def cell(table: str, row: str, column: str) -> str | None:
    """A figure as the paper prints it, such as "81.5 ± 0.82"."""
    figures = tables().get(table, {})
    if row not in figures.get("rows", {}) or column not in figures["columns"]:
        return None
    return figures["rows"][row][figures["columns"].index(column)] or None


def mean_sd(figure: str | None) -> tuple[float, float]:
    """A figure's mean and deviation. What it lacks is NaN, as are both for words such as "out of memory"."""
    mean, _, sd = (figure or "").partition("±")
    try:
        return float(mean), float(sd or "nan")
    except ValueError:
        return math.nan, math.nan


def accuracy(method: str, dataset: str, perturb: str = "") -> str | None:
    """Test accuracy under the graph's usual split."""
    if f"attack-{dataset}" in tables():
        source, _, rate = (perturb or "prognn:0").partition(":")
        # DaGCN's repository holds Pro-GNN's attacked graphs, except for Citeseer at 20 and 25 %.
        differ = dataset == "citeseer-lcc" and rate in ("0.2", "0.25")
        sources = ["dagcn" if method == "dagcn" else "prognn"] if differ else ["prognn", "dagcn"]
        return cell(f"attack-{dataset}", method, rate) if source in sources else None
    if perturb:
        return None
    either_variant = re.sub("^mowst-star-", "mowst-", method)  # Table 1 does not say which a cell is
    tried = [(table, method) for table in ("dagcn-main", "stronger", "mowst-variants")]
    tried.append(("mowst-main", either_variant))
    return next(filter(None, (cell(table, row, dataset) for table, row in tried)), None)
