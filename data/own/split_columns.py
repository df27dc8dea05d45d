"""The split that a table gives: as a column of words, as masks, by time, or in a file of its own."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from common import csv_export
from common.errors import UserError
from data.graph import UNLABELLED, Graph
from data.own import features, read_csv
from data.own.cells import GAPS, decimal_mark
from data.own.columns import Column, Table, among, bare, codes, fold
from data.own.flags import Options
from data.own.ids import check_ids
from data.own.summary import listed, shown
from data.splits import Split

PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
MASK = re.compile(  # train_mask, is_test, idx_val, train_mask_3
    rf"(?:is|in|mask|idx)?({'|'.join(PARTS)})(?:masks?|set|split|flag|idx|index|indices|ids|nodes)?(\d*)"
)
TICKS = ("true", "1", "1.0", "yes", "x", "t")
CROSSES = ("false", "0", "0.0", "no", "f", "")


def read_split(columns: list[Column], options: Options) -> tuple[list[Split], list[str]]:
    """The splits that columns of words or of masks give, and the names of those columns."""
    words = [column for column in columns if column.is_in([options.split_column or "split"])]
    unnamed = [column for column in columns if not column.is_in(options.categorical) and names_parts(column)]
    shipped = [split for c in words or unnamed for split in read_parts(c, np.arange(len(c.cells)))]

    masks: dict[str, dict[int, Column]] = defaultdict(dict)  # by the split's number, and then the part
    for column in columns:
        if (match := MASK.fullmatch(bare(column.name))) and is_ticked(column):
            masks[match[2]][PARTS[match[1]]] = column
    marks = [column.name for column in [*words, *unnamed]]
    for parts in masks.values():
        if len(parts) > 1 or any("mask" in fold(column.name) for column in parts.values()) or is_flag(parts):
            marks += [column.name for column in parts.values()]
            if not words:
                shipped.append(read_masks(parts))
    return shipped, list(dict.fromkeys(marks))


def names_parts(column: Column) -> bool:
    """Whatever a column is called, it is a split if it holds only train, val and test."""
    for cells in (column.cells[:100], column.cells):
        values = {value.casefold() for value in pc.unique(cells).to_pylist() if value not in ("", *GAPS)}
        if not values <= PARTS.keys():
            return False
    return {PARTS[value] for value in values} > {0}


def is_ticked(column: Column) -> bool:
    return pc.all(among(pc.utf8_lower(column.cells), TICKS + CROSSES)).as_py()


def is_flag(parts: dict[int, Column]) -> bool:
    """is_train alone is a split. A column called train or test alone may be about anything."""
    return all(re.fullmatch("i[sn](train|test)", bare(column.name)) for column in parts.values())


def read_masks(parts: dict[int, Column]) -> Split:
    """The nodes in no mask train or test, whichever has no mask."""
    rows = len(next(iter(parts.values())).cells)
    masks = np.zeros((3, rows), dtype=bool)
    for part, column in parts.items():
        masks[part] = among(pc.utf8_lower(column.cells), TICKS).to_numpy()
        column.refuse(masks.sum(0) > 1, "puts the node in a second part of the split. Keep one.")
    if lacking := [part for part in (0, 2) if part not in parts]:
        masks[lacking[0]] = ~masks.any(0)
    train, val, test = map(np.flatnonzero, masks)
    return train, val, test


def read_parts(column: Column, nodes: np.ndarray) -> list[Split]:
    """The split that a column gives, if any. Row r speaks of node nodes[r]."""
    cells = pc.utf8_lower(column.without(GAPS))
    if cells.null_count == len(cells):
        return []
    is_part = among(cells.fill_null("train"), PARTS)
    column.refuse(pc.invert(is_part), "is not train, val or test. Correct it, or leave it empty.")
    part = np.array([*PARTS.values(), -1])[codes(cells, list(PARTS))]
    train, val, test = (np.sort(nodes[part == number]) for number in range(3))
    return [(train, val, test)]


def by_time(nodes: Table, name: str, y: np.ndarray, options: Options) -> Split:
    """The oldest half of the labelled nodes train, and the newest quarter test. Equal times stay together."""
    if nodes.matrix is not None and name.isdecimal() and int(name) < nodes.matrix.shape[1]:
        times = nodes.matrix @ (np.arange(nodes.matrix.shape[1]) == int(name)).astype(np.float64)
    else:
        column, recipe = nodes.require(name, "split_by"), {"name": name}
        times = features.interpret(column, recipe, replace(options, categorical=()))
        if recipe["kind"] not in ("date", "number"):
            raise nodes.fault(f"column {shown(name)} is not dates or numbers that differ. Split by another.")
        times = times[decimal_mark(column, times, set())] if isinstance(times, dict) else times
    if undated := np.count_nonzero((y != UNLABELLED) & np.isnan(times)):
        nodes.notes.append(f"labelled nodes in no split, as they have no {shown(name)}: {undated:,}")

    labelled = np.flatnonzero((y != UNLABELLED) & ~np.isnan(times))
    _, rank, counts = np.unique(times[labelled], return_inverse=True, return_counts=True)
    if len(counts) < 3:
        raise nodes.fault(f"the labelled nodes have under three values of {shown(name)}. Split by another.")
    shares = np.cumsum(counts) / len(labelled)
    last_train = np.abs(shares[:-2] - 0.5).argmin()
    last_val = max(last_train + 1, np.abs(shares[:-1] - 0.75).argmin())
    part = np.searchsorted([last_train, last_val], rank)
    return labelled[part == 0], labelled[part == 1], labelled[part == 2]


def read_split_file(path: Path, graph: Graph, text_encoding: str | None) -> list[Split]:
    """A table of id and split. Nodes that it leaves out are in no part."""
    if not path.is_file():
        raise UserError(f"--split-file: there is no file {path}. Check the path.")
    table = read_csv.read_nodes(path, ["id", "split"], (), Options(text_encoding=text_encoding))
    ids, parts = table.get("id"), table.get("split")
    if ids is None or parts is None:
        raise table.fault(f"a split file needs the columns id and split, not {listed(table.names)}.")
    check_ids(ids)
    names = graph.node_ids.tolist()
    nodes = codes(csv_export.unescape(ids.cells), names)  # as we export them
    if (nodes < 0).any():
        nodes = codes(ids.cells, names)
    ids.refuse(nodes < 0, f"is not a node of {graph.name}. Use this graph's split file.")
    if not (shipped := read_parts(parts, nodes.astype(np.int64))):
        raise table.fault("the split column is empty. Mark nodes as train, val or test.")
    return shipped
