"""A node table's columns as features, and the recipes that make the same ones again.

A recipe is a dict of JSON types for one column: its name, its kind, and its scale, categories or vocabulary.
"""

import re
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from data.graph import feature_matrix, is_dense
from data.own import cells as read
from data.own import drift, scaling
from data.own.columns import Column, Table, all_match, codes, distinct, fold, matches, sample, share
from data.own.flags import Options, quoted
from data.own.ids import could_be_ids, has_id_name
from data.own.limits import within
from data.own.scaling import Recipe
from data.own.summary import listed, shown
from data.reading import checked_features, reading

Matrix: TypeAlias = np.ndarray | sp.csr_array  # as Graph.x
Piece: TypeAlias = np.ndarray | sp.csc_array  # (N, k)
KINDS = {
    "number": "numbers",
    "yes/no": "true or false",
    "date": "dates, as days",
    "vector": "vectors",
    "category": "one-hot",
    "tags": "lists, multi-hot",
    "words": "text, as a bag of words",
    "id": "left out, as ids",
    "unique": "left out, as names that teach nothing (--categorical keeps them)",
    "constant": "left out, as empty or constant",
}
LEFT_OUT = ("id", "unique", "constant")
LARGEST = float(np.finfo(np.float32).max)
VOCABULARY = 10_000  # the commonest words or tags of a column
ITEM = r"(?i)^([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|-?inf)$"  # of a vector


def read_features(nodes: Table, columns: list[Column], ids: Column, options: Options) -> tuple[Matrix, dict]:
    """`Graph.x`, and the part of the encoding that makes it again."""
    if nodes.matrix is not None:
        return matrix_features(nodes, options)
    known, notes = options.known, nodes.notes
    id_recipe = {"name": ids.name, "kind": "category", "ids": True, "coverage": 0}
    if known:
        id_recipe = next((r for r in known["columns"] if r.get("ids") or ids.is_in([r["name"]])), id_recipe)
        columns, recipes = matched(nodes, columns, [r for r in known["columns"] if r is not id_recipe])
    else:
        recipes = [{"name": column.name} for column in columns]
    pieces = column_features(columns, recipes, options, notes)
    ask_about_ids(nodes, [recipe["name"] for recipe in recipes if recipe["kind"] == "id" and not known])
    if not any(piece.shape[1] for piece in pieces):
        notes.append("no column is a feature, so each node's id is, one-hot")
        recipes.append(dict(id_recipe))
        pieces = [indicators(ids, ids.cells, recipes[-1], False, notes)]
        if not pieces[0].size:
            raise ids.fault(0, "is not a node of the checkpoint, whose features are its ids. Train again.")
    within(sum(piece.shape[1] for piece in pieces), "features", nodes.path)
    by_kind = {kind: [recipe["name"] for recipe in recipes if recipe["kind"] == kind] for kind in KINDS}
    notes[:0] = [f"{KINDS[kind]}: {listed(names)}" for kind, names in by_kind.items() if names]
    return side_by_side(pieces), {"columns": recipes}


def ask_about_ids(nodes: Table, names: list[str]) -> None:
    if names:
        raise nodes.fault(
            f"column {listed(names, 20)} could be ids or features, as the values hardly repeat. Say "
            f"--drop {quoted(*names[:20])} for ids, or --keep {quoted(*names[:20])} for features."
        )


def matched(nodes: Table, columns: list[Column], recipes: list[Recipe]) -> tuple[list[Column], list[Recipe]]:
    """The columns of a checkpoint's recipes, in their order. Any other set of features is refused."""
    here = {fold(column.name): column for column in columns}
    if lacking := [r["name"] for r in recipes if r["kind"] not in LEFT_OUT and fold(r["name"]) not in here]:
        raise nodes.fault(f"{drift.DIFFER}, which also needs {listed(lacking)}. Add them, or train again.")
    expected = {fold(recipe["name"]) for recipe in recipes}
    if extra := [column.name for name, column in here.items() if name not in expected]:
        advice = f"Say --drop {quoted(*extra[:6])}, or train on this graph"
        raise nodes.fault(f"{drift.DIFFER}, which was trained without {listed(extra)}. {advice}.")
    present = [dict(recipe) for recipe in recipes if fold(recipe["name"]) in here]
    return [here[fold(recipe["name"])] for recipe in present], present


def column_features(columns: list[Column], recipes: list[Recipe], options: Options, notes: list[str]) -> list:
    """Each column's `Piece` of the features. A checkpoint's recipe is followed, and a new one filled in."""
    contents = [interpret(column, recipe, options) for column, recipe in zip(columns, recipes, strict=True)]
    evidence = {min(values) for values in contents if isinstance(values, dict) and len(values) == 1}
    marks = [float(mark) for mark in options.missing if re.fullmatch(r"-?\d+(\.\d+)?", mark)]
    pieces, gaps, commas, numeric = [], {}, [], []
    checking = bool(options.known) and not options.trust_columns
    for column, recipe in zip(columns, recipes, strict=True):
        if isinstance(values := contents.pop(0), dict):
            if (decimal := read.decimal_mark(column, values, evidence)) == "comma":
                commas.append(column.name)
            values = np.where(np.isin(values[decimal], marks), np.nan, values[decimal])  # -99 covers -99.0
            check_range(column, values)
            if not (options.known or column.is_in(options.keep)) and could_be_ids(values, column.name):
                recipe["kind"] = "id"
        if recipe["kind"] in LEFT_OUT:
            continue

        is_numeric = isinstance(values, np.ndarray)
        gaps[column.name] = int(np.isnan(values).sum()) if is_numeric else values.null_count
        filled = len(values) - gaps[column.name]
        if not options.known:
            recipe["filled"] = filled / len(values)
        elif checking and recipe.get("filled", 0.5) * len(values) > 3 + 20 * filled:
            raise drift.Differs(f"column {shown(column.name)} has {filled:,} values on {len(values):,} nodes")
        if checking and "usual" in recipe and recipe["kind"] in ("number", "yes/no"):  # dates move on
            numeric.append((f"column {shown(column.name)}", values, recipe))
        if is_numeric:
            pieces.append(numbers(column, values, recipe, options))
        elif recipe["kind"] == "vector":
            pieces.append(vectors(column, values, recipe, options))
        else:
            pieces.append(indicators(column, values, recipe, checking, notes))
    drift.check_columns(numeric)
    if commas:
        notes.append(f"read with a decimal comma: {listed(commas)}")
    if gappy := [name for name, count in gaps.items() if count]:
        count = sum(gaps.values())
        notes.append(f"gaps filled (numbers by the mean, categories by 0): {count:,} in {listed(gappy)}")
    return pieces


def matrix_features(nodes: Table, options: Options) -> tuple[Matrix, dict]:
    """The features of arrays, whose columns go by number."""
    x: Any = nodes.matrix
    known = options.known
    within(width := x.shape[1], "features", nodes.path)
    if known and width != known["matrix"]["width"]:
        cause = f"it has {width:,} a node, and the model takes {known['matrix']['width']:,}"
        raise nodes.fault(f"{drift.DIFFER}: {cause}. Give the same features, or train on this graph.")
    x = scaling.by_column(x.astype(np.float32) if x.dtype.itemsize < 4 else x)
    if not (np.abs(x.data if sp.issparse(x) else x) <= LARGEST).all():
        raise nodes.fault("the features hold a missing or infinite value. Fill it in.")

    left_out = known["left_out"] if known else sorted({int(c) for c in options.drop if c.isdecimal()})
    if left_out and left_out[-1] >= width:
        raise nodes.fault(f"there is no column {left_out[-1]}. Give numbers from 0 to {width - 1}.")
    recipe = known["matrix"] if known else scaling.fit_matrix(x, options.scaling)
    if not known:
        scales = recipe["scales"] = {c: s for c, s in recipe["scales"].items() if int(c) not in left_out}
        unasked = [c for c in scales if c not in options.keep and options.scaling != "none"]
        ask_about_ids(nodes, [c for c in unasked if could_be_ids(scaling.stored(x, int(c)).astype(float))])
        if changed := sum((scale["shift"], scale["scale"]) != (0, 1) for scale in scales.values()):
            nodes.notes.append(f"columns scaled (see --scaling): {changed:,}")
    elif not options.trust_columns:
        drift.check_matrix(x, recipe)
    x = scaling.transformed(x, recipe)
    if len(left_out) == width:
        nodes.notes.append("no column is a feature, so each node has one of its own")
        x = sp.eye_array(x.shape[0], recipe["nodes"], format="csr")
    elif left_out:
        x = x[:, np.delete(np.arange(width), left_out)]
    with reading(nodes.path):
        return checked_features(x, x.shape[0]), {"matrix": recipe, "left_out": left_out}


# Which kind a column is.


def interpret(column: Column, recipe: Recipe, options: Options) -> Any:
    """The column's values under its recipe. A recipe that has no kind yet is given one."""
    cells, name = column.without([*options.missing, *read.NUMERIC_GAPS]), quoted(column.name)
    advice = "as in training." if "kind" in recipe else f"or use --categorical {name} or --drop {name}."
    readings = read.read_numbers(cells, options.decimal) if recipe.get("kind") in (None, "number") else {}
    if "kind" not in recipe:
        recipe |= kind_of(column, cells, bool(readings), options)
    if recipe["kind"] in ("category", "words"):
        return column.without(options.missing)
    if recipe["kind"] not in ("number", "yes/no", "date"):
        return cells
    if cells.null_count == len(cells):
        return np.full(len(cells), np.nan)
    if recipe["kind"] == "date":
        return read.read_dates(column, cells, options.date_order, recipe, advice)
    if recipe["kind"] == "yes/no":
        is_other = pc.invert(matches(cells.fill_null("no"), read.TRUTH))
        column.refuse(is_other, f"is neither true nor false. Make it one of them, {advice}")
        return read.floats(matches(cells, "(?i)true|yes"))
    if not readings:
        row = read.first_misfit(cells, options.decimal)
        advice = f"Call it a gap with --missing {quoted(cells[row].as_py())}, or correct it, {advice}"
        raise column.fault(row, f"is not a plain number, in a column of numbers. {advice}")
    return readings


def kind_of(column: Column, cells: pa.ChunkedArray, are_numbers: bool, options: Options) -> Recipe:
    """The start of a recipe. `cells` are the column's, less all that could mark a gap among numbers."""
    if column.is_in(options.categorical):
        return {"kind": "category" if column.without(options.missing).drop_null() else "constant"}
    if len(pc.unique(cells[:100]).drop_null()) < 2 and len(values := distinct(cells)) < 2:
        if not values or not cells.null_count:
            return {"kind": "constant"}
        if values[0].casefold() in ("1", "1.0", "x", "true", "yes"):
            return text_recipe(column, options)  # a tick or nothing: filling the gaps would erase it
    if are_numbers:  # but 007 and 02134 are codes
        are_codes = pc.all(pc.ascii_is_decimal(cells)).as_py() and share(cells, r"^0\d")
        return text_recipe(column, options) if are_codes else {"kind": "number"}
    if all_match(cells, read.TRUTH):
        return {"kind": "yes/no"}
    if share(some := sample(cells), read.ANY_DATE) >= 0.5:
        return {"kind": "date"}
    if as_list := list_recipe(column, some):
        return as_list
    return {"kind": "number"} if share(some, read.ANY_NUMBER) >= 0.5 else text_recipe(column, options)


def list_recipe(column: Column, some: pa.ChunkedArray) -> Recipe | None:
    """A recipe if the cells are lists: numbers of one length are a vector, and recurring items are tags."""
    separator, bracketed = read.list_separator(some), share(some, read.BRACKETED) > 0.5
    if not separator:
        return None
    is_marked = matches(some, r"\p{Sc}|^[^ ]*[-)%]$|\pL$")  # as $1,200 is
    with_unit = pc.mean(pc.and_(is_marked, matches(some, read.NUMBER_WITH_UNIT))).as_py()
    if not bracketed and (with_unit + share(some, read.PLAIN_NUMBER) > 0.8 or has_id_name(column.name)):
        return None
    different = pa.chunked_array([pc.unique(some)])
    rows, items = read.split(different, separator)
    lengths, kinds = np.bincount(rows, minlength=1), len(pc.unique(items))
    if share(items, ITEM) > 0.8 and (bracketed or np.mean(lengths > 1) > 0.2):
        even = np.bincount(lengths).max() / len(lengths)
        repeats = len(np.unique(rows * kinds + codes(items, distinct(items)))) < len(items)  # tags never do
        named = re.search(r"(^|[\W_])(ids|tags?)$", column.name, re.IGNORECASE)
        is_vector = share(items, r"\.|\d[eE]") > 0 or (not named and (even == 1 or (even > 0.9 and repeats)))
        return {"kind": "vector" if is_vector else "tags", "separator": separator}
    short = len(read.split(different, read.WORD_BREAK)[1]) <= 3 * len(items)
    if len(items) and (bracketed or (short and len(items) >= 1.3 * kinds and not is_name(column))):
        return {"kind": "tags", "separator": separator}
    return None


def is_name(column: Column) -> bool:
    return fold(column.name).endswith("name") or has_id_name(column.name)


def text_recipe(column: Column, options: Options) -> Recipe:
    """A recipe for categories, free text or names."""
    cells = column.without(options.missing)
    values, filled = pc.count_distinct(cells).as_py(), len(cells) - cells.null_count
    if values > 10:
        different = pc.unique(sample(cells))
        words = read.split(pa.chunked_array([different]), read.WORD_BREAK)[1]
        length, kinds = len(words) / len(different), len(pc.unique(words))
        is_prose = values > min(50, filled / 2) and length > (6 if is_name(column) else 2.5)
        combines = not is_name(column) and len(words) >= 3 * kinds and (values > 50 or 2 * kinds < values)
        if share(different, r"[\s/]") > 0.5 and len(words) > 1.1 * kinds and (is_prose or combines):
            return {"kind": "words", "separator": read.WORD_BREAK}
        if (values > max(50, filled / 2) or values == filled >= 20) and not column.is_in(options.keep):
            return {"kind": "unique" if values == filled else "id"}  # the user is asked about the latter
    read.check_spelling(column, distinct(cells))
    return {"kind": "category"}


# The features of each kind.


def check_range(column: Column, values: np.ndarray) -> None:
    if (wrong := np.abs(values) > LARGEST).any():
        row = int(np.argwhere(wrong)[0, 0])
        advice = f"Correct it, or say --missing {quoted(column.cells[row].as_py())}"
        raise column.fault(row, f"is infinite, or too large for float32. {advice}.")


def numbers(column: Column, values: np.ndarray, recipe: Recipe, options: Options) -> Piece:
    if not options.known:
        recipe |= scaling.fit(values, options.scaling)
        recipe |= {"nodes": len(values), "sum": float(drift.sums(values))}
    check_range(column, values := scaling.scaled(values, recipe))
    piece = values.astype(np.float32)[:, None]
    return piece if is_dense(piece) else sparse(piece)


def vectors(column: Column, cells: pa.ChunkedArray, recipe: Recipe, options: Options) -> Piece:
    separator = recipe["separator"]
    if "width" in recipe:  # this file may write its vectors in another way
        separator = read.list_separator(sample(cells)) or separator
    rows, items = read.split(cells, separator)
    lengths = np.bincount(rows, minlength=len(cells))
    width = recipe.get("width") or int(np.bincount(lengths[lengths > 0]).argmax())
    wrong = (lengths != width) & (lengths > 0)
    wrong[rows[pc.invert(matches(items, ITEM)).to_numpy()]] = True
    advice = f"Correct it, or say --drop {quoted(column.name)}"
    column.refuse(wrong, f"is not a vector of {width:,} numbers. {advice}.")
    x = np.full((len(cells), width), np.nan)
    x[lengths > 0] = read.floats(items).reshape(-1, width)
    check_range(column, x)
    if np.count_nonzero(x == 0) > 0.6 * np.count_nonzero(~np.isnan(x)):
        x = np.nan_to_num(x)  # a gap in a bag of words is an empty bag
    x = np.asfortranarray(x) if np.isnan(x).any() else scaling.by_column(x)
    if "width" not in recipe:
        recipe |= scaling.fit_matrix(x, options.scaling)
    elif not options.trust_columns:
        drift.check_matrix(x, recipe, f"column {shown(column.name)}")
    x = scaling.transformed(x, recipe).astype(np.float32)
    return x if sp.issparse(x) else np.nan_to_num(x)


def indicators(
    column: Column, cells: pa.ChunkedArray, recipe: Recipe, checking: bool, notes: list[str]
) -> Piece:
    """One feature for each category, tag or word."""
    kind = recipe["kind"]
    if kind == "category":
        rows, items = np.flatnonzero(cells.is_valid().to_numpy()), cells.drop_null()
    else:
        rows, items = read.split(cells, recipe["separator"])
    if "categories" not in recipe:
        recipe["categories"] = distinct(items) if kind == "category" else vocabulary(items, kind)
    places = codes(items, recipe["categories"])
    known = places >= 0
    coverage = float(known.mean()) if len(known) else 1.0
    if coverage < recipe.get("coverage", 1) and checking:
        new = distinct(items.filter(~known))
        if not known.any() or coverage < 0.25 * recipe.get("coverage", 0):
            held = listed(recipe["categories"], 3)
            raise drift.Differs(f"column {shown(column.name)} holds {listed(new, 3)}, but held {held}")
        notes.append(f"values of {shown(column.name)} that the model never saw count as gaps: {listed(new)}")
    recipe.setdefault("coverage", coverage)
    shape = len(cells), len(recipe["categories"])
    return sp.csc_array((np.ones(known.sum(), bool), (rows[known], places[known])), shape).astype(np.float32)


def vocabulary(items: pa.ChunkedArray, kind: str) -> list[str]:
    """The commonest items, less words that occur once. Ties go by the alphabet, not by the rows' order."""
    counts = pa.Table.from_struct_array(pc.value_counts(items))
    if kind == "words":
        counts = counts.filter(pc.field("counts") > 1)
    commonest = counts.sort_by([("counts", "descending"), ("values", "ascending")])[:VOCABULARY]
    return distinct(commonest["values"])


def sparse(piece: Piece) -> sp.csc_array:
    """The piece as CSC, by way of the transpose, which spares SciPy a pointer for every node."""
    return sp.csr_array(piece.T).T if isinstance(piece, np.ndarray) else piece


def side_by_side(pieces: list[Piece]) -> Matrix:
    """The pieces as `Graph.x`, without a dense copy of sparse features or a sparse copy of dense ones."""
    cells = sum(piece.shape[0] * piece.shape[1] for piece in pieces)
    if sum(piece.size for piece in pieces) <= 0.4 * cells:  # a sparse size counts non-zeros
        return feature_matrix(sp.hstack(list(map(sparse, pieces)), format="csc"))
    rows = [piece.T if isinstance(piece, np.ndarray) else piece.T.toarray() for piece in pieces]
    return feature_matrix(np.vstack(rows).T)
