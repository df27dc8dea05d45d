"""A user's own graph, from files or from Python. docs/own-graph.md describes the formats.

    graph = data.load("example", seed=0, drop=["region"])
    graph = own.from_arrays(x, edge_index, labels)

Every input takes one path. formats.py makes it a table of nodes and a table of edges, tables.py builds the
graph from those, and checks.py checks the result. The first two need Arrow, which is slow to import and
which named or cached graphs do not need, so they are imported where they are used.
"""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from common import csv_export
from common.errors import UserError, note
from common.files import cache_dir, digest
from data import snapshot, splits
from data.catalogue import GRAPHS
from data.graph import Graph
from data.own import checks, files, flags
from data.own.encoding import VERSION, Encoding, as_stored_encoding, column_recipes, options_of
from data.own.flags import Options, add_flags, flag, options
from data.own.limits import within
from data.own.summary import Loaded, summary

__all__ = ["VERSION", "add_flags", "as_stored_encoding", "flag", "flags", "options"]

SYNTHETIC = "SYNTHETIC.txt"  # a folder that holds this file is labelled synthetic in all results
WORTH_KEEPING = 1 << 20  # bytes of input; less is parsed about as fast as it is read back from the cache

recent: dict[str, Loaded] = {}  # the last graph read, for all its seeds
summarised: set[tuple] = set()  # so that many seeds print one summary


def load(
    path: Path | str,
    seed: int = 0,
    split: str | None = None,
    *,
    encoding: Encoding | None = None,
    for_prediction: bool = False,
    **given: Any,
) -> Graph:
    """The graph at `path` under split number `seed`: by default its own split, or else a stratified one.

    With a checkpoint's `encoding`, columns become the features and classes that they were in training. With
    `for_prediction`, labels and the split may be missing. `given` are the flags, as keywords.
    """
    path, chosen = Path(path), options_of(given, encoding, for_prediction)
    key, loaded = read(path, replace(chosen, split_file=None))
    graph = replace(loaded.graph, name=name_of(path), synthetic=(path / SYNTHETIC).exists())
    return as_task(loaded._replace(graph=graph), key, seed, split, chosen)


def from_python(
    source: Any, seed: int = 0, split: str | None = None, name: str = "graph", **given: Any
) -> Graph:
    """A graph from DataFrames as (nodes, edges), a NetworkX graph or a PyG `Data`. `given` are flags."""
    return from_object(source, options_of(given), name, seed, split)


from_pyg = from_python


def from_arrays(
    x: Any,
    edges: Any,
    labels: Any,
    *,
    train: Any = None,
    val: Any = None,
    test: Any = None,
    seed: int = 0,
    ids: Any = None,
    name: str = "graph",
    **given: Any,
) -> Graph:
    """A graph from arrays, lists, tensors, SciPy matrices or pandas. `given` are flags, as keywords.

    x       (N, f), dense or sparse
    edges   (2, E) row numbers, (E, 2) ids or else row numbers, or (N, N) with (i, j) for an edge from i to j
    labels  (N,) whole numbers or text; a negative number, NaN, None or "" is unlabelled
    ids     (N,) by default the index of a DataFrame `x`, by which any Series is ordered too
    train, val, test   masks or row numbers; without them, a stratified split is drawn from `seed`
    """
    stored = {"x": x, "edges": edges, "y": labels, "ids": ids, "train": train, "val": val, "test": test}
    return from_object(stored, options_of(given), name, seed)


def from_memory(source: Any, encoding: Encoding, given: dict[str, Any]) -> Graph:
    """A `Graph`, or what `from_python` takes, for prediction with the checkpoint that holds `encoding`."""
    return from_object(source, options_of(given, encoding, predicting=True))


def with_split_file(graph: Graph, path: Path | str, seed: int, split: str | None) -> Graph:
    """A named graph under the split in a user's file."""
    chosen = options_of({"split_file": path})
    return replace(checks.with_split(Loaded(graph, [], "", []), seed, split, chosen)[0], split="file")


def export_split(graph: Graph, path: Path | str) -> None:
    """Write id and split for every node, as --split-file reads them."""
    part = np.full(graph.nodes, "", dtype="U5")
    for name in ("train", "val", "test"):
        part[getattr(graph, name)] = name
    csv_export.write_csv(path, {"id": graph.node_ids, "split": part})


def files_of(path: Path, **given: Any) -> dict[str, Path]:
    """Every file that the graph at `path` is read from under these flags, by name."""
    return {str(file): file for file in files.all_in(files.find(path, options_of(given))[1])}


def feature_columns(graph: Graph) -> dict[str, np.ndarray]:
    """For each of the user's columns, by name, the columns of `graph.x` that were made from it."""
    return {recipe["name"]: places for recipe, places in column_recipes(graph) if len(places)}


def dates_ignored_by_split(graph: Graph) -> list[str]:
    """The graph's columns of dates, if its split was drawn at random. --split-by can name one of them."""
    recipes = (graph.encoding or {}).get("columns", []) if graph.split in splits.DRAWN else []
    return [recipe["name"] for recipe in recipes if recipe["kind"] == "date"]


def name_of(path: Path) -> str:
    """The base name. A folder called cora must not pass for Cora, in a table or in the settings."""
    name = "".join(letter if letter.isprintable() else "_" for letter in Path(os.path.abspath(path)).name)
    return f"{name}-own" if name.lower() in GRAPHS else name or "graph"


def read(path: Path, chosen: Options) -> tuple[str, Loaded]:
    """A key for the graph, and the graph: from memory, from the cache, or from its files."""
    kind, parts = files.find(path, chosen)
    sizes = [file.stat().st_size for file in files.all_in(parts)]
    within(max(sizes, default=0), "bytes", path)
    if (key := key_of(parts, chosen)) in recent:
        return key, recent[key]
    recent.clear()
    entry, is_large = cache_dir() / "own" / f"{key}.npz", sum(sizes) >= WORTH_KEEPING
    if not (loaded := is_large and snapshot.read(entry, key)):
        from data.own import formats, tables

        loaded = tables.build(formats.read(path, kind, parts, chosen), chosen)
        if key_of(parts, chosen) != key:
            raise UserError(f"{path} changed while it was being read. Run again once it is complete.")
        if is_large:
            snapshot.write(entry, key, tuple(loaded), name_of(path))
            snapshot.sweep(entry.parent)
    recent[key] = Loaded(*loaded)
    return key, recent[key]


def key_of(parts: list[Path], chosen: Options) -> str:
    """A hash of the files' content, the options and the reading code. Dates may be alike or stale."""
    hashes = []
    for path in files.all_in(parts):
        with path.open("rb") as file:
            hashes.append([path.name, hashlib.file_digest(file, "sha256").hexdigest()])
    return digest([snapshot.stamp([]), hashes, vars(chosen)])


def from_object(
    source: Any, chosen: Options, name: str = "graph", seed: int = 0, split: str | None = None
) -> Graph:
    from data.own import formats, tables

    if isinstance(source, Graph) and chosen.known:
        return tables.as_in_training(source, chosen)
    loaded = tables.build(formats.from_python(source, name), chosen)
    graph = replace(loaded.graph, name=name)
    return as_task(loaded._replace(graph=graph), graph.task_hash, seed, split, chosen)


def as_task(loaded: Loaded, key: str, seed: int, split: str | None, chosen: Options) -> Graph:
    """The graph with a split, checked by its training labels, and summarised. Prediction needs no split."""
    try:
        graph, line = checks.with_split(loaded, seed, split, chosen)
    except UserError:
        if not chosen.predicting or chosen.split_file:
            raise
        graph, line = loaded.graph, "split: none"
    if not (chosen.trust_edges or chosen.count_from):
        checks.check_shift(graph)
    leaks = [] if chosen.known or chosen.predicting else checks.check_leaks(graph, chosen.keep)
    if (subject := (key, graph.name, graph.split, chosen.split_file)) not in summarised:
        summarised.add(subject)
        note(summary(graph, [*loaded.notes, line, *leaks]))
    return graph
