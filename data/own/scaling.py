"""Numbers to features, alike for a table's columns and an array's. A recipe is a dict of JSON types."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from data.graph import is_dense
from data.own import drift

Recipe = dict[str, Any]
FENCE = 15  # median deviations, which are 10 standard ones of a normal column
LIMIT = 6.0  # a scaled value grows only very slowly beyond this
SMALL = 20  # values of a sparse matrix up to this are counts or weights, and stay as they are


def inliers(ordered: np.ndarray) -> np.ndarray:
    """Sorted values less those far from most cells, or from most distinct ones: -9999 may be commonest."""
    low, high = -np.inf, np.inf
    for some in (ordered, ordered[np.append(True, ordered[1:] > ordered[:-1])]):
        some = some[:: len(some) // 10_000 + 1]
        centre = np.median(some)
        if len(deviations := np.abs(some[some != centre] - centre)):
            spread = np.quantile(deviations, 0.5, method="lower")
            low, high = max(low, centre - FENCE * spread), min(high, centre + FENCE * spread)
    kept = drift.between(ordered, low, high)
    return kept if len(kept) and kept[0] < kept[-1] else ordered


def fit(values: np.ndarray, scaling: str, zeros: int = 0, sparse_from: float = 0.5) -> Recipe:
    """A recipe for mean 0 and deviation 1. Flags stay 0 or 1, and a share `sparse_from` of zeros is kept.

    NaN is a gap, and `zeros` counts further zeros that `values` leaves out.
    """
    present = values[~np.isnan(values)]
    cells, nonzero = len(present) + zeros, present[present != 0]
    if not len(nonzero):
        return {"shift": 0.0, "scale": 1.0, "fill": 0.0}
    sparse = len(nonzero) < cells * (0.1 if scaling == "standard" else 1 - sparse_from)
    body = np.sort(nonzero if sparse else np.append(present, np.zeros(zeros)))
    usual = inliers(body)
    recipe: Recipe = {"usual": drift.profile(body, usual) | {"nonzero": sparse}}
    if scaling == "robust":
        body, recipe["limit"] = usual, LIMIT
    mean = float(body.mean())
    if scaling == "none" or ((body == 0) | (body == 1)).all():
        shift, scale = 0.0, 1.0
    elif sparse:
        shift, scale = 0.0, float(np.abs(body).max())
    elif body.min() == body.max():  # its computed deviation would be rounding error
        mean = shift = float(body[0])
        scale = 1.0
    else:
        shift, scale = mean, float(body.std()) or 1.0
    return recipe | {"shift": shift, "scale": scale, "fill": mean * len(nonzero) / cells if sparse else mean}


def scaled(values: np.ndarray, recipe: Recipe) -> np.ndarray:
    with np.errstate(over="ignore"):
        z = (np.where(np.isnan(values), recipe["fill"], values) - recipe["shift"]) / recipe["scale"]
    limit = recipe.get("limit", np.inf)
    far = np.abs(z) > limit
    z[far] = np.sign(z[far]) * (limit + np.log1p(np.log1p(np.minimum(np.abs(z[far]), 1e300) - limit)))
    return z


def unscaled(z: np.ndarray, recipe: Recipe) -> np.ndarray:
    z, limit = z.copy(), recipe.get("limit", np.inf)
    far = np.abs(z) > limit
    z[far] = np.sign(z[far]) * (limit + np.expm1(np.expm1(np.abs(z[far]) - limit)))
    return z * recipe["scale"] + recipe["shift"]


# Matrices: dense arrays, or CSC if they are mostly zeros.


def by_column(x: Any) -> Any:
    if is_dense(x):
        return np.asfortranarray(x.toarray() if sp.issparse(x) else x)
    x = sp.csc_array(x, dtype=np.float64, copy=True)
    x.sum_duplicates()
    x.eliminate_zeros()
    return x


def stored(x: Any, place: int) -> np.ndarray:
    """A view of a column's values, but for the zeros of a sparse matrix."""
    return x.data[x.indptr[place] : x.indptr[place + 1]] if sp.issparse(x) else x[:, place]


def fit_matrix(x: Any, scaling: str) -> Recipe:
    nodes, width = x.shape
    places, sparse_from = np.arange(width), 0.5
    recipe: Recipe = {"width": width, "nodes": nodes, "sums": drift.sums(x).tolist()}
    if sp.issparse(x):  # a bag of words stays one, but for measurements among its columns
        largest, filled = abs(x).max(axis=0).toarray(), np.diff(x.indptr)
        places, sparse_from = np.flatnonzero((largest > SMALL) | (filled >= 0.9 * nodes)), 0.1
        if x.nnz:
            ordered = np.sort(x.data)
            recipe["usual"] = drift.profile(ordered, inliers(ordered))
    recipe["scales"] = {}
    for place in places:
        values = stored(x, place).astype(np.float64)
        recipe["scales"][str(place)] = fit(values, scaling, nodes - len(values), sparse_from)
    return recipe


def transformed(x: Any, recipe: Recipe, change: Any = scaled) -> Any:
    """The matrix with `change` applied to each column that has a scale."""
    scales = {int(place): scale for place, scale in recipe["scales"].items()}
    if sp.issparse(x):  # a shift changes a column's zeros too, so they are stored, as NaN for a moment
        shifted = [place for place, scale in scales.items() if scale["shift"]]
        zeros = sp.csc_array(np.where(x[:, shifted].toarray(), 0, np.nan))
        x = sp.csc_array(x + zeros @ sp.eye_array(x.shape[1], format="csr")[shifted])
        x.data[np.isnan(x.data)] = 0
    x = x.astype(np.result_type(x.dtype, np.float32))
    for place, scale in scales.items():
        with np.errstate(over="ignore"):
            stored(x, place)[:] = change(stored(x, place).astype(np.float64), scale)
    return x
