"""A node table's columns as features and classes, and the recipe that makes the same ones again.

A recipe is a dict of JSON types for one column: its name, its kind, and either its categories or the numbers
in (value - shift) / scale and the value that fills a gap.
"""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from data import own_numbers as numbers
from data.graph import UNLABELLED, feature_matrix
from data.own_flags import Options
from data.own_limits import within
from data.own_table import Column, among, first, fold, listed, shown

Recipe = dict[str, Any]
Piece: TypeAlias = np.ndarray | sp.csc_array  # (N,) for one dense feature, or (N, k)
LEFT_OUT = ("constant", "unique")  # kinds of column that make no feature
LARGEST = float(np.finfo(np.float32).max)


def in_order(text: str) -> list[Any]:
    """A sort key under which f2 comes before f10, and -1 before 0."""
    parts = re.split(r"((?:^-)?[0-9]{1,18})", text)
    return [[int(part) if place % 2 else part for place, part in enumerate(parts)], text]


def typed(text: str) -> str:
    """As it would be given to a flag."""
    return shlex.quote(text) if text.isprintable() and len(text) <= 40 else "..."


def as_written(column: Column, options: Options) -> bool:
    return fold(column.name) in map(fold, options.categorical)


def without(column: Column, gaps: Sequence[str]) -> pa.ChunkedArray:
    """The cells, with empty ones and these as nulls."""
    gap = among(column.cells, ["", *gaps])
    return pc.if_else(gap, None, column.cells) if pc.any(gap).as_py() else column.cells


def distinct(cells: pa.ChunkedArray) -> list[str]:
    return sorted(pc.unique(cells).drop_null().to_pylist(), key=in_order)


def codes(cells: pa.ChunkedArray, values: Sequence[str]) -> np.ndarray:
    """Each cell's place among `values`, or -1."""
    return pc.index_in(cells, pa.array(values, pa.string())).fill_null(-1).to_numpy()


def check_spelling(column: Column, values: list[str]) -> None:
    """'Paris' and 'paris.' are more often a slip than two categories."""
    seen: dict[str, str] = {}
    for value in values:
        other = seen.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip(".") or value, value)
        if other != value:
            early, late = sorted(column.find([one]) for one in (other, value))
            raise column.fault(
                late,
                f"is nearly {shown(column.cells[early].as_py())} of line {column.lines[early]}. Spell them "
                f"alike, or keep them apart with --categorical {typed(column.name)}.",
            )


# Classes.


def read_labels(
    column: Column, options: Options, known: list[str] | None, for_prediction: bool, notes: list[str]
) -> tuple[np.ndarray, list[str]]:
    """y and the class names. `known` are a checkpoint's."""
    cells = without(column, options.unlabelled)
    if not as_written(column, options) and all(re.fullmatch(r"-?\d+", name) for name in known or ()):
        whole = without(column, [*options.unlabelled, *numbers.GAPS])
        if numbers.share(whole, r"^-?\d+([.,]0+)?$") == 1:  # pandas writes 1.0 once a column has a gap
            cells = pc.replace_substring_regex(whole, r"[.,]0+$", "")
            cells = pc.if_else(among(cells, options.unlabelled), None, cells)
    within(pc.count_distinct(cells).as_py(), "classes", f"{column.path}, column {shown(column.name)},")
    names = distinct(cells)
    if known is None:
        check_classes(column, cells, names, options)
    elif new := sorted(set(names) - set(known)):
        if not for_prediction:
            row = first(among(cells, new))
            raise column.fault(row, f"is not one of the checkpoint's classes ({listed(known)}). Train again.")
        notes.append(f"labels that the model never saw count as unlabelled: {listed(new)}")
    y = codes(cells, known or names).astype(np.int64)
    return np.where(y < 0, UNLABELLED, y), known or names


def check_classes(column: Column, cells: pa.ChunkedArray, names: list[str], options: Options) -> None:
    keep, labelled = f"--categorical {typed(column.name)}", len(cells) - cells.null_count
    if len(names) < 2:
        cause = "is the only class" if names else "is no label, and no row has one"
        raise column.fault(max(0, first(cells.is_valid())), f"{cause}. Label nodes of at least two classes.")
    if as_written(column, options):
        return
    doubtful = [name for name in names if name in numbers.GAPS]
    if len(names) > 2 and names[0] == "-1" and all(name.isdecimal() for name in names[1:]):
        doubtful.append("-1")
    if doubtful:
        raise column.fault(
            first(among(cells, doubtful[:1])),
            f"could be a class or a missing label. Say --unlabelled {typed(doubtful[0])}, "
            f"or {keep} for a class.",
        )
    if len(names) > max(20, labelled / 2):
        raise column.fault(
            first(cells.is_valid()),
            f"is one of {len(names):,} different labels on {labelled:,} nodes, which look like "
            f"measurements or names. Choose the classes' column with --label-column, or say {keep}.",
        )
    check_spelling(column, names)


def gives_away(column: Column, y: np.ndarray, labelled: np.ndarray) -> bool:
    """Is this column the labels again, under other names? A few rows settle it for most."""
    for rows in (labelled[:200], labelled):
        cells = column.cells[: rows[-1] + 1].take(rows)
        values = pc.unique(cells)
        pairs = pc.index_in(cells, values).to_numpy().astype(np.int64) * len(y) + y[rows]
        if not len(values) == len(np.unique(y[rows])) == len(np.unique(pairs)):
            return False
    return len(values) > 1


# Features.


def read_features(
    columns: list[Column], delimiter: str, options: Options, known: list[Recipe] | None, notes: list[str]
) -> tuple[list[Piece], list[Recipe]]:
    """Fit a recipe to each column, or follow a checkpoint's, which are in the order of `columns`."""
    kinds = [recipe["kind"] for recipe in known] if known else [None] * len(columns)
    read = [interpret(column, kind, options) for column, kind in zip(columns, kinds, strict=True)]
    evidence = set().union(*(values.evidence for _, values in read if isinstance(values, numbers.Numbers)))
    marks = [float(mark) for mark in options.missing if re.fullmatch(r"-?\d+(\.\d+)?", mark)]
    recipes: list[Recipe] = []
    pieces, gaps, commas = [], {}, []
    for place, column in enumerate(columns):
        kind, values = read.pop(0)
        if kind in LEFT_OUT:
            recipes.append({"name": column.name, "kind": kind})
            continue
        if kind == "category":
            recipe = known[place] if known else {"categories": distinct(values)}
            pieces.append(one_hot(column, values, recipe["categories"], notes))
            gaps[column.name] = values.null_count
        else:
            if isinstance(values, numbers.Numbers):
                decimal = numbers.settle(column, values, evidence, delimiter)
                values = values.readings[decimal]
                commas += [column.name] * (decimal == "comma")
                values = np.where(np.isin(values, marks), np.nan, values)  # --missing -99 covers -99.0
            check_range(column, values)
            recipe = known[place] if known else fit_scale(values, options.scaling)
            pieces.append(scaled(column, values, recipe))
            gaps[column.name] = int(np.isnan(values).sum())
        recipes.append({"name": column.name, "kind": kind} | recipe)
    if commas:
        notes.append(f"read with a decimal comma: {listed(commas)}")
    if gappy := [name for name, count in gaps.items() if count]:
        notes.append(
            f"gaps filled (numbers by the mean, categories by 0): {sum(gaps.values()):,} in {listed(gappy)}"
        )
    return pieces, recipes


def interpret(column: Column, kind: str | None, options: Options) -> tuple[str, Any]:
    """A column's kind and its values. `kind` is what a checkpoint expects, if there is one."""
    if kind in LEFT_OUT:
        return kind, None
    if kind == "category" or (not kind and as_written(column, options)):
        cells = without(column, [] if column.is_id else options.missing)
        return "category" if kind or cells.null_count < len(cells) else "constant", cells
    cells, name = without(column, [*options.missing, *numbers.NUMERIC_GAPS]), typed(column.name)
    advice = "as in training." if kind else f"or use --categorical {name} or --drop {name}."
    if kind and cells.null_count == len(cells):
        return kind, np.full(len(cells), np.nan)
    if not kind and len(pc.unique(cells[:100]).drop_null()) < 2 and len(values := distinct(cells)) < 2:
        if not values or not cells.null_count:
            return "constant", None
        if values[0].casefold() in ("1", "1.0", "x", "true", "yes"):
            return as_categories(column, options)  # a tick or nothing: filling the gaps would erase it

    if kind in (None, "number") and (found := numbers.read_numbers(cells, options.decimal)).readings:
        digits = not kind and pc.all(pc.ascii_is_decimal(cells)).as_py()
        if digits and pc.any(numbers.matches(cells, r"^0\d")).as_py():  # 007 and 02134 are codes
            return as_categories(column, options)
        return "number", found
    if kind in (None, "yes/no") and (truth := numbers.read_truth(cells)) is not None:
        return "yes/no", truth
    if kind == "yes/no":
        row = first(pc.invert(among(pc.utf8_lower(cells).fill_null("no"), numbers.TRUTH)))
        raise column.fault(row, f"is neither true nor false. Make it one of them, {advice}")
    if kind == "date" or (not kind and numbers.share(cells, numbers.ANY_DATE) >= 0.5):
        return "date", numbers.read_dates(column, cells, advice)
    if kind or numbers.share(cells, "|".join([numbers.DRESSED, *numbers.NUMBER.values()])) >= 0.5:
        row = numbers.first_misfit(cells, options.decimal)
        mark = typed(cells[row].as_py())
        raise column.fault(
            row,
            f"is not a plain number, in a column of numbers. Call it a gap with --missing {mark}, "
            f"or correct it, {advice}",
        )
    return as_categories(column, options)


def as_categories(column: Column, options: Options) -> tuple[str, Any]:
    cells = without(column, options.missing)
    if pc.count_distinct(cells).as_py() > max(50, (len(cells) - cells.null_count) / 2):
        return "unique", None  # names or free text: one-hot, they could only be memorised
    check_spelling(column, distinct(cells))
    return "category", cells


def check_range(column: Column, values: np.ndarray) -> None:
    if (wrong := np.abs(values) > LARGEST).any():
        row = int(wrong.argmax())
        mark = typed(column.cells[row].as_py())
        raise column.fault(
            row, f"is infinite, or too large for float32. Correct it, or say --missing {mark}."
        )


def fit_scale(values: np.ndarray, scaling: str) -> Recipe:
    """Mean 0 and deviation 1 over all nodes, but flags stay 0 or 1 and a sparse column keeps its zeros."""
    present = values[~np.isnan(values)]
    mean = float(present.mean()) if len(present) else 0.0
    if scaling == "none" or ((present == 0) | (present == 1)).all():
        shift, scale = 0.0, 1.0
    elif np.count_nonzero(present) < 0.1 * len(present):
        shift, scale = 0.0, float(np.abs(present).max())
    elif present.min() == present.max():  # its computed deviation would be rounding error
        mean = shift = float(present[0])
        scale = 1.0
    else:
        shift, scale = mean, float(present.std()) or 1.0
    return {"shift": shift, "scale": scale, "fill": mean}


def scaled(column: Column, values: np.ndarray, recipe: Recipe) -> Piece:
    with np.errstate(over="ignore"):
        values = (np.where(np.isnan(values), recipe["fill"], values) - recipe["shift"]) / recipe["scale"]
    check_range(column, values)
    values = values.astype(np.float32)
    return values if np.count_nonzero(values) > 0.4 * len(values) else sp.csc_array(values[:, None])


def one_hot(column: Column, cells: pa.ChunkedArray, categories: list[str], notes: list[str]) -> sp.csc_array:
    place = codes(cells, categories)
    rows = np.flatnonzero(place >= 0)
    if len(rows) < len(cells) - cells.null_count:
        new = distinct(cells.filter(place < 0))
        if not len(rows):
            raise column.fault(
                column.find(new),
                f"is not a category of the checkpoint ({listed(categories)}), nor is any other "
                "cell of the column. Spell them as in training.",
            )
        notes.append(
            f"categories of {shown(column.name)} that the model never saw count as gaps: {listed(new)}"
        )
    return sp.csc_array((np.ones(len(rows), np.float32), (rows, place[rows])), (len(cells), len(categories)))


def side_by_side(pieces: list[Piece]) -> np.ndarray | sp.csr_array:
    """The pieces as `Graph.x`, without a dense copy of sparse features or a sparse copy of dense ones."""
    widths = [piece.shape[1] if piece.ndim == 2 else 1 for piece in pieces]
    nodes = pieces[0].shape[0]
    if sum(piece.size for piece in pieces) <= 0.4 * nodes * sum(widths):  # a sparse size counts non-zeros
        columns = [piece if piece.ndim == 2 else sp.csc_array(piece[:, None]) for piece in pieces]
        return feature_matrix(sp.hstack(columns, format="csc"))
    return feature_matrix(
        np.vstack([piece if isinstance(piece, np.ndarray) else piece.T.toarray() for piece in pieces]).T
    )
