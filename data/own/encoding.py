"""`Graph.encoding`: all that a checkpoint needs to read other files as those of training, in JSON types.

It has the flags to remember, the classes, and either a recipe for each of a table's `columns`, or one for the
`matrix` of arrays with the numbers of the columns `left_out`.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from common.errors import UserError
from data.graph import Graph
from data.own import flags, scaling
from data.own.flags import Options
from data.own.scaling import Recipe

Encoding = dict[str, Any]
VERSION = 3
ANY_WEIGHTS = "(any)"  # as --weight-column: whichever column may hold weights does, with no question


def migrated(encoding: Encoding) -> Encoding:
    """An encoding of any version as one of today's, which reads the same files in the same way."""
    version, encoding = encoding.get("version", 0), dict(encoding)
    if version not in range(1, VERSION + 1):
        raise UserError(
            f"the checkpoint's feature encoding has version {version}, and this code reads versions up to "
            f"{VERSION}. Train again, or use the code that wrote it."
        )
    options, is_table = dict(encoding.get("options", {})), encoding["layout"] == "csv"
    if version == 1:  # it listed the default names too, and read no weights but a matrix's zeros
        options = {name: value for name, value in options.items() if f"{value}_column" != name}
        options |= {"weight_column": "none"} if is_table else {"negative_edges": "keep"}
    if version == 1 and is_table:
        encoding["exponents_as_written"] = True
        encoding["columns"] = [recipe | stand_in_profile(recipe) for recipe in encoding["columns"]]
    if version < 3:  # it asked nothing about the edges, and those of arrays named rows
        unasked = {"weight_column": ANY_WEIGHTS, "edge_header": "no", "trust_edges": True}
        options = unasked | ({} if is_table else {"count_from": "0"}) | options
    if not is_table and "matrix" not in encoding:  # the features were taken as stored
        width = encoding["features"]
        encoding.update(matrix={"width": width, "nodes": 0, "sums": [0] * width, "scales": {}}, left_out=[])
    return encoding | {"version": VERSION, "options": options}


def stand_in_profile(recipe: Recipe) -> Recipe:
    """What `drift` needs of a column of which only the mean and the deviation were kept."""
    if not recipe.get("shift"):
        return {}
    low, high, *quantiles = (recipe["shift"] + z * recipe["scale"] for z in (-6, 6, -1, 1))
    usual = {"range": [low, high], "outside": 0, "count": 0, "quantiles": quantiles}
    return {"usual": usual, "nodes": 0, "sum": 0}


def options_of(given: dict[str, Any], encoding: Encoding | None = None, predicting: bool = False) -> Options:
    """The flags given now, on top of those of the training run if there is one."""
    given, known = flags.checked(given), migrated(encoding) if encoding else None
    earlier = flags.checked(known["options"] | {"directed": known["directed"]}) if known else {}
    given |= {key: sorted({*old, *given.get(key, ())}) for key, old in earlier.items() if type(old) is list}
    return Options(known, predicting, **earlier | given)


def as_stored_encoding(x: np.ndarray | sp.csr_array) -> Encoding:
    """The part of an encoding that leaves a matrix like this one unscaled, but checks its columns."""
    return {"matrix": scaling.fit_matrix(scaling.by_column(x), "none"), "left_out": []}


def unscaled_features(graph: Graph) -> np.ndarray | sp.sparray:
    """The matrix that a graph's features were made from. Columns that were left out come back as zeros."""
    if not graph.encoding or "matrix" not in graph.encoding:
        return graph.x
    matrix = graph.encoding["matrix"]
    spread = sp.eye_array(matrix["width"], format="csr")[kept_columns(graph.encoding)]
    x = graph.x.astype(np.float64)[:, : spread.shape[0]] @ spread
    return scaling.transformed(scaling.by_column(x), matrix, scaling.unscaled)


def kept_columns(encoding: Encoding) -> np.ndarray:
    return np.delete(np.arange(encoding["matrix"]["width"]), encoding["left_out"])


def column_recipes(graph: Graph) -> list[tuple[Recipe, np.ndarray]]:
    """Each of the user's columns that made features: its recipe, and its columns of `graph.x`."""
    encoding = graph.encoding or {}
    if "columns" in encoding:
        recipes = [r for r in encoding["columns"] if r.keys() & {"categories", "width", "scale"}]
    else:
        numbers = kept_columns(encoding).tolist() if "matrix" in encoding else []
        recipes = [{"name": str(number), "kind": "number"} for number in numbers or range(graph.features)]
    widths = [len(r["categories"]) if "categories" in r else r.get("width", 1) for r in recipes]
    return list(zip(recipes, np.split(np.arange(graph.features), np.cumsum(widths)[:-1]), strict=True))
