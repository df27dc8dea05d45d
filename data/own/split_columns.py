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
from data.own.columns import Column, Table, all_match, bare, codes, matches
from data.own.flags import Options
from data.own.ids import check_ids
from data.own.summary import shown
from data.splits import Split

PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
MASK = re.compile(  # train_mask, is_test, idx_val, train_mask_3
    rf"(?:is|in|mask|idx)?({'|'.join(PARTS)})(?:masks?|set|split|flag|idx|index|indices|ids|nodes)?(\d*)"
)
TICK, CROSS = r"(?i)^(true|1|1\.0|yes|x|t)$", r"(?i)^(false|0|0\.0|no|f|)$"


def read_split(columns: list[Column], options: Options) -> tuple[list[Split], list[str]]:
    """The splits that columns of words or of masks give, and the names of those columns."""
    words = [column for column in columns if column.is_in([options.split_column or "split"])]
    unnamed = [column for column in columns if not column.is_in(options.categorical) and names_parts(column)]
    shipped = [split_of(part) for part in map(read_parts, words or unnamed) if part.max() >= 0]

    masks: dict[str, dict[int, Column]] = defaultdict(dict)  # by the split's number, and then the part
    for column in columns:
        if (match := MASK.fullmatch(bare(column.name))) and all_match(column.cells, f"{TICK}|{CROSS}"):
            masks[match[2]][PARTS[match[1]]] = column
    marks = [column.name for column in [*words, *unnamed]]
    for parts in masks.values():
        names = [column.name for column in parts.values()]
        if len(names) > 1 or re.search("mask|^i[sn](train|test)$", bare(names[0])):  # `test` may be anything
            marks += names
            shipped += [] if words else [split_of(read_masks(parts))]
    return shipped, list(dict.fromkeys(marks))


def split_of(part: np.ndarray) -> Split:
    """The split that a vector of 0 (train), 1 (val), 2 (test) and -1 (none) describes."""
    return np.flatnonzero(part == 0), np.flatnonzero(part == 1), np.flatnonzero(part == 2)


def names_parts(column: Column) -> bool:
    """Whatever a column is called, it is a split if it holds only train, val and test."""
    for cells in (column.cells[:100], column.cells):
        values = {value.casefold() for value in pc.unique(cells).to_pylist() if value not in ("", *GAPS)}
        if not values <= PARTS.keys():
            return False
    return {PARTS[value] for value in values} > {0}


def read_parts(column: Column) -> np.ndarray:
    cells = pc.utf8_lower(column.without(GAPS))
    part = np.array([*PARTS.values(), -1])[codes(cells, list(PARTS))]
    is_other = cells.is_valid().to_numpy() & (part < 0)
    column.refuse(is_other, "is not train, val or test. Correct it, or leave it empty.")
    return part


def read_masks(masks: dict[int, Column]) -> np.ndarray:
    """The nodes in no mask train or test, whichever has no mask."""
    rest = next((number for number in (0, 2) if number not in masks), -1)
    part = np.full(len(masks[min(masks)].cells), rest)
    for number, column in masks.items():
        ticked = matches(column.cells, TICK).to_numpy()
        column.refuse(ticked & (part != rest), "puts the node in a second part of the split. Keep one.")
        part[ticked] = number
    return part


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


def read_split_file(graph: Graph, options: Options) -> list[Split]:
    """The --split-file, a table of id and split. Nodes that it leaves out are in no part."""
    if not (path := Path(options.split_file or "").expanduser()).is_file():
        raise UserError(f"--split-file: there is no file {path}. Check the path.")
    table = read_csv.read_nodes(path, "split", Options(text_encoding=options.text_encoding))
    ids, parts = table.get("id"), table.get("split")
    if ids is None or parts is None or not parts.is_filled.any():
        raise table.fault("a split file needs a column id, and a column split that says train, val or test.")
    check_ids(ids)
    nodes = codes(csv_export.unescape(ids.cells), names := graph.node_ids.tolist())  # as we export them
    nodes = codes(ids.cells, names) if (nodes < 0).any() else nodes
    ids.refuse(nodes < 0, f"is not a node of {graph.name}. Use this graph's split file.")
    part = np.full(graph.nodes, -1)
    part[nodes] = read_parts(parts)
    return [split_of(part)]
