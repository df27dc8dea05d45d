"""Are a graph's columns those that a model was trained on? Only a plain difference counts."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse as sp

from common.errors import UserError

Profile = dict[str, Any]
DIFFER = "the features differ from the checkpoint's"
LEVELS = [0.1, 0.25, 0.5, 0.75, 0.9]
ENOUGH = 10  # values, for a column's bulk to be told from a few outlying nodes
TIME = re.compile(r"(?i)(?<![a-z])(date|year|tenure|time|timestamp|since|created|joined|cohort)(?![a-z])")


class Differs(UserError):
    def __init__(self, how: str):
        advice = "Check the columns' units, names and order, or say --trust-columns if they are right"
        super().__init__(f"{DIFFER}: {how}. {advice}.")


def between(ordered: np.ndarray, low: float, high: float) -> np.ndarray:
    return ordered[np.searchsorted(ordered, low) : np.searchsorted(ordered, high, "right")]


def profile(ordered: np.ndarray, inliers: np.ndarray) -> Profile:
    """What a checkpoint keeps of a column: a generous range, the share outside it, and quantiles inside."""
    low, high = float(inliers[0]), float(inliers[-1])
    margin = (high - low) or abs(high)
    inside = between(ordered, low - margin, high + margin)
    return {
        "range": [low - margin, high + margin],
        "outside": 1 - len(inside) / len(ordered),
        "count": len(inside),
        "quantiles": np.quantile(inside[:: len(inside) // 10_000 + 1], LEVELS).tolist(),
    }


def check_matrix(x: Any, recipe: dict[str, Any], name: str = "") -> None:
    """Raise `Differs` unless a matrix is as in training. `name` is that of a table's column of vectors."""
    prefix, whole = (f"{name}, item", name) if name else ("column", "the feature matrix")
    names, nodes, totals = [f"{prefix} {c}" for c in range(x.shape[1])], recipe["nodes"], recipe["sums"]
    check_order(names, sums(x[:nodes]), totals)
    check_columns(
        (names[c], sp.csc_array(x[:, [c]]).toarray()[:, 0], scale | {"nodes": nodes, "sum": totals[c]})
        for c, scale in ((int(c), scale) for c, scale in recipe["scales"].items() if "usual" in scale)
    )
    if "usual" in recipe:  # of a bag of words, whose common words must stay the common ones
        compared(whole, sp.csr_array(x).data, recipe["usual"])
        compared(f"{whole} of the new rows", sp.csr_array(x[nodes:]).data, recipe["usual"], batch=True)
        both = np.array([sums(x), totals])
        is_uneven = both.any(1).all() and (both.var(1) > 5 * both.mean(1)).all()  # far beyond chance
        if len(names) >= 20 and is_uneven and np.corrcoef(np.sqrt(both))[0, 1] < 0.2:
            raise Differs(f"{whole} has its largest totals in other columns than in training")


def check_columns(columns: Iterable[tuple[str, np.ndarray, dict[str, Any]]]) -> None:
    """Raise `Differs` unless these columns, each a name, its values and its recipe, are as in training."""
    moved, totals = {}, {}
    for name, values, recipe in columns:
        values, then = values.astype(np.float64), recipe["usual"]
        if TIME.search(name) or 1900 < then["quantiles"][0] <= then["quantiles"][-1] < 2100:
            low, high = then["range"]  # a year or a tenure moves on, so only its units are checked
            then = then | {"range": [low, high + abs(high)], "count": 0}
        now = compared(name, values, then)
        compared(f"{name} of the new rows", new_values(values, recipe, then), then, batch=True)
        new, old = np.array(now["quantiles"]), np.array(then["quantiles"])
        if np.abs(new - old).mean() > noise(now, then) * min(np.ptp(new), np.ptp(old)) > 0:
            moved[name] = new, old
        totals[name] = sums(values[: recipe["nodes"]]), recipe["sum"]
    if moved:
        check_swaps(list(moved), *zip(*moved.values(), strict=True))
    if totals:
        check_order(list(totals), *zip(*totals.values(), strict=True))


def new_values(values: np.ndarray, recipe: dict[str, Any], then: Profile) -> np.ndarray:
    """The values of the rows added since training. A checkpoint has no ids, so the old total finds them."""
    added = len(values) - recipe["nodes"]
    if added <= 0:
        return values[:0]
    for old, new in ((values[:-added], values[-added:]), (values[added:], values[:added])):
        if np.isclose(sums(old), recipe["sum"], rtol=1e-5, atol=0):
            return new
    # The rows are mixed, or have changed. Values outside the old range can still be told apart.
    outside = values[(values < then["range"][0]) | (values > then["range"][1])]
    surplus = len(outside) - then["outside"] * len(values)
    return outside if surplus > max(0.4 * added, 4 * np.sqrt(len(outside))) else values[:0]


def compared(name: str, values: np.ndarray, then: Profile, batch: bool = False) -> Profile:
    """The profile of these values, unless they are in other units or of another meaning than in training.

    A `batch` of new rows may well be alike, or have small counts: new customers have bought little.
    """
    values = values[~np.isnan(values)]
    if not batch and len(values) >= then["count"] >= 2 * ENOUGH and not values.any():
        raise Differs(f"{name} is all zeros, but was mostly {span(then['quantiles'])} in training")
    if then.get("nonzero"):
        values = values[values != 0]
    if len(values) < ENOUGH:
        return then
    inside = values[(values >= then["range"][0]) & (values <= then["range"][1])]
    differs = 1 - len(inside) / len(values) > then["outside"] + 0.4 or not len(inside)
    now = then
    if not differs and then["count"] >= ENOUGH and not (batch and (inside % 1 == 0).all()):
        now = {"quantiles": np.quantile(inside, LEVELS).tolist(), "count": len(inside)}
        new, old = now["quantiles"], then["quantiles"]
        width, old_width = new[-1] - new[0], old[-1] - old[0]
        factor = 4 * np.exp(5 / np.sqrt(min(len(inside), then["count"])))  # few values say little of a width
        moved = old_width > 0 and abs(new[2] - old[2]) > old_width * (1 + noise(now, then))
        stretched = min(width, old_width) > 0 and not 1 / factor < width / old_width < factor
        flattened = old[3] > old[1] and len(inside) >= 3 * ENOUGH and inside.min() == inside.max()
        differs = moved or stretched or (flattened and not batch)
    if differs:
        bulk = span(np.quantile(values, LEVELS).tolist())
        raise Differs(f"{name} is mostly {bulk}, but was mostly {span(then['quantiles'])} in training")
    return now


def span(quantiles: Any) -> str:
    return f"{quantiles[0]:.5g} to {quantiles[-1]:.5g}"


def noise(now: Profile, then: Profile) -> float:
    """About four standard errors of a quantile, as a share of the column's width."""
    return 2 / np.sqrt(max(now["count"], 1)) + 2 / np.sqrt(max(then["count"], 1))


def check_swaps(names: list[str], now: Any, then: Any) -> None:
    """Refuse columns whose quantiles have each moved to where those of another were."""
    from scipy.spatial import KDTree  # slow to import

    distance, nearest = KDTree(then).query(now, p=1)
    is_elsewhere = distance < np.abs(np.subtract(now, then)).sum(1) / 2.5
    for place in np.flatnonzero(is_elsewhere & is_elsewhere[nearest]):
        change = (
            f"{names[place]} is mostly {span(now[place])}, but was mostly {span(then[place])} in training"
        )
        raise Differs(f"{change}: it looks like {names[nearest[place]]}")


def sums(x: Any) -> Any:
    """A mark of each column that the order of the rows does not change."""
    return abs(x).sum(axis=0) if sp.issparse(x) else np.nansum(np.abs(x), axis=0, dtype=np.float64)


def check_order(names: list[str], now: Any, then: Any) -> None:
    """Refuse columns whose `sums` over the old nodes have changed places, however alike their ranges."""
    changed = np.flatnonzero(~np.isclose(now, then, rtol=1e-5, atol=0))
    now, then = np.take(now, changed), np.take(then, changed)
    if len(changed) > 1 and np.allclose(np.sort(now), np.sort(then), rtol=1e-5, atol=0):
        other = changed[np.abs(then - now[0]).argmin()]
        raise Differs(f"{names[changed[0]]} holds the values that {names[other]} held in training")
