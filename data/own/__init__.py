"""A user's own graph, from files or from Python. docs/own-graph.md describes the formats.

graph = data.load("example", seed=0, drop=["region"])
graph = own.from_arrays(x, edge_index, labels)
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from common import csv_export
from common.errors import UserError
from common.files import cache_dir, digest
from data import snapshot, splits
from data.catalogue import GRAPHS
from data.graph import Graph, hash_arrays
from data.own import array_files, arrays, drift, flags, task
from data.own.flags import Options, add_flags, flag, options
from data.own.limits import within
from data.own.summary import Loaded, tell_once

__all__ = ["add_flags", "export_split", "flag", "from_arrays", "from_pyg", "load", "options"]

VERSION = 2  # of `Graph.encoding`
SYNTHETIC = "SYNTHETIC.txt"  # a folder that holds this file is labelled synthetic in all results
LAYOUTS = {"csv": "tables of nodes and edges", "arrays": "arrays, such as an .npz"}
TABLE = r"((\.csv|\.tsv|\.txt|\.edgelist){1,2}(\.gz)?|\.parquet)"  # Windows doubles endings
WORTH_KEEPING = 1 << 20  # bytes of input; less is parsed about as fast as it is read back from the cache

recent: dict[str, Loaded] = {}  # the last graph read, for all its seeds


def load(
    path: Path | str,
    seed: int = 0,
    split: str | None = None,
    *,
    encoding: dict[str, Any] | None = None,
    for_prediction: bool = False,
    **given: Any,
) -> Graph:
    """The graph at `path` under split number `seed`: by default its own split, or else a stratified one.

    With a checkpoint's `encoding`, columns become the features and classes that they were in training. With
    `for_prediction`, labels and the split may be missing. `given` are the flags, as keywords.
    """
    path, given = Path(path), flags.checked(given)
    split_file = given.pop("split_file", None)
    files = files_of(path)
    layout = "csv" if files.keys() & {"nodes", "graphml"} else "arrays"
    chosen = options_for(path, layout, given, encoding)
    key, loaded = read(path, files, layout, chosen, encoding, for_prediction)
    graph = replace(loaded.graph, name=name_of(path), synthetic=(path / SYNTHETIC).exists())
    loaded = replace(loaded, graph=graph)
    if split_file:
        from data.own.split_columns import read_split_file

        if split not in (None, "public"):
            raise UserError(f"--split {split} draws a split, and --split-file gives one. Use one of them.")
        file = Path(split_file).expanduser()
        shipped = read_split_file(file, graph, chosen.text_encoding)
        loaded = replace(loaded, shipped=shipped, origin=str(file))
    return as_task(loaded, key, seed, split, chosen, bool(encoding), for_prediction)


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
    """A graph from arrays, lists, tensors or SciPy matrices. `given` are flags, such as `directed=True`.

    x       (N, f), dense or sparse
    edges   (2, E) or (E, 2) node numbers, or an (N, N) matrix whose entry (i, j) is an edge from i to j
    labels  (N,) whole numbers or text; a negative number, NaN, None or "" is unlabelled
    train, val, test   masks or node numbers; without them, a stratified split is drawn from `seed`
    """
    with faults_of(name):
        is_pair = isinstance(edges, tuple) and len(edges) == 2
        edges = np.stack([arrays.plain(end) for end in edges]) if is_pair else arrays.plain(edges)
        if edges.shape == (2, 2) and not is_pair:
            raise ValueError(
                "edges of shape (2, 2) could be rows or columns: give a tuple, (sources, targets)"
            )
        if x is None or labels is None:
            raise ValueError("the features and the labels must have a shape, and cannot be None")
        if ids is not None and not arrays.distinct_names(arrays.plain(ids), len(labels)):
            raise ValueError(f"ids must hold {len(labels)} different values, one for each node")
    stored = {"x": x, "edge_index" if is_pair else "edges": edges, "y": labels, "ids": ids}
    return from_named(stored | {"train": train, "val": val, "test": test}, seed, name, given)


def from_pyg(data: Any, *, seed: int = 0, name: str = "graph", **given: Any) -> Graph:
    """A graph from a PyG `Data`. Of masks with a column for each of several splits, `seed` picks one."""
    return from_named(attributes_of(data), seed, name, given)


def from_memory(source: Any, encoding: dict[str, Any], given: dict[str, Any]) -> Graph:
    """A `Graph` or a PyG `Data`, for prediction with the checkpoint that holds `encoding`."""
    if not isinstance(source, Graph):
        return from_named(attributes_of(source), 0, "graph", given, encoding)
    theirs = source.encoding or {}
    alike = all(theirs.get(key) == encoding.get(key) for key in ("columns", "matrix", "left_out"))
    if source.directed != encoding["directed"] or (not alike and "columns" in theirs | encoding):
        raise UserError(
            f"{source.name} was not read as the checkpoint's graph was. Give the path of its files."
        )
    y, _ = task.as_in_training(source.y, source.label_names, encoding["classes"], [])
    x = source.x
    if not alike:  # it was scaled by its own columns
        stored = {"x": arrays.as_stored(source), "adj_t": source.adj}
        x = from_named(stored, 0, source.name, given, encoding).x
    names = tuple(encoding["classes"])
    return replace(source, x=x, y=y, classes=len(names), class_names=names, encoding=encoding)


def with_split_file(graph: Graph, path: Path | str, seed: int, split: str | None) -> Graph:
    """A named graph under the split in a user's file."""
    from data.own.split_columns import read_split_file

    if split:
        raise UserError(f"--split {split} and --split-file each give a split. Use one of them.")
    shipped = read_split_file(Path(path).expanduser(), graph, None)
    return replace(task.with_split(graph, None, seed, shipped, str(path))[0], split="file")


def feature_columns(graph: Graph) -> dict[str, np.ndarray]:
    """For each of the user's columns, by name, the columns of `graph.x` that were made from it."""
    if not (graph.encoding or {}).keys() & {"columns", "matrix"}:
        return {str(place): np.array([place]) for place in range(graph.features)}
    places: dict[str, list[int]] = {}
    for place, recipe in enumerate(task.sources_of(graph.encoding or {}, graph.features)):
        places.setdefault(recipe["name"], []).append(place)
    return {name: np.array(some) for name, some in places.items()}


def dates_ignored_by_split(graph: Graph) -> list[str]:
    """The graph's columns of dates, if its split was drawn at random. --split-by can name one of them."""
    recipes = (graph.encoding or {}).get("columns", []) if graph.split in splits.DRAWN else []
    return [recipe["name"] for recipe in recipes if recipe["kind"] == "date"]


def export_split(graph: Graph, path: Path | str) -> None:
    """Write id and split for every node, as --split-file reads them."""
    part = np.full(graph.nodes, "", dtype="U5")
    for name in ("train", "val", "test"):
        part[getattr(graph, name)] = name
    csv_export.write_csv(path, {"id": graph.node_ids, "split": part})


# From arrays in memory.


def attributes_of(data: Any) -> dict[str, Any]:
    keys = (
        "x",
        "edge_index",
        "adj_t",
        "edge_weight",
        "y",
        "train_mask",
        "val_mask",
        "valid_mask",
        "test_mask",
    )
    stored = {key: getattr(data, key, None) for key in keys}
    if stored["x"] is None:
        raise UserError(f"cannot make a graph of this {type(data).__name__}: it has no x.")
    return stored


def from_named(
    stored: dict[str, Any],
    seed: int,
    name: str,
    given: dict[str, Any],
    encoding: dict[str, Any] | None = None,
) -> Graph:
    chosen = options_for(name, "arrays", flags.checked(given), encoding)
    stored = {key: value for key, value in stored.items() if value is not None}
    with faults_of(name):
        loaded = arrays.read(stored, name, chosen, encoding, bool(encoding))
    graph = with_encoding(replace(loaded.graph, name=name), encoding)
    key = graph.content_hash + hash_arrays(graph.y)
    return as_task(replace(loaded, graph=graph), key, seed, None, chosen, bool(encoding), bool(encoding))


# From files.


def name_of(path: Path) -> str:
    """The base name. A folder called cora must not pass for Cora, in a table or in the settings."""
    name = "".join(letter if letter.isprintable() else "_" for letter in Path(os.path.abspath(path)).name)
    return f"{name}-own" if name.lower() in GRAPHS else name or "graph"


def files_of(path: Path) -> dict[str, Path]:
    """Every file that the graph is read from, by its role."""
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is neither a file nor a folder. Check the path.")
        with path.open("rb") as file:
            if b"<graphml" in file.read(4096) or re.search(r"\.graphml(\.gz|z)?$", path.name, re.IGNORECASE):
                return {"graphml": path}
        if re.search(f"{TABLE}$", path.name, re.IGNORECASE):
            raise UserError(f"{path} is one table. Give the folder that holds nodes.csv and edges.csv.")
        return {"arrays": path}
    tables = {role: table_in(path, role) for role in ("nodes", "edges")}
    if not any(tables.values()) and (path / "raw").is_dir():
        found = sorted([*path.glob("raw/*.csv*"), *path.glob("split/*/*.csv*")])
        return {file.relative_to(path).as_posix(): file for file in found}
    if lacking := [f"{role}.csv" for role, file in tables.items() if not file]:
        held = ", ".join(sorted(file.name for file in path.iterdir())[:6]) or "nothing"
        raise UserError(
            f"{path} has no {' and no '.join(lacking)} (it holds {held}). Rename the tables, or give "
            f"one file's path. These are read: {array_files.FORMATS}."
        )
    return {role: file for role, file in tables.items() if file}


def table_in(folder: Path, role: str) -> Path | None:
    pattern = re.compile(role + TABLE, re.IGNORECASE)
    found = sorted(file for file in folder.iterdir() if pattern.fullmatch(file.name) and file.is_file())
    if texts := [file for file in found if file.suffix.lower() not in (".parquet", ".edgelist")]:
        found = texts
    if len(found) > 1:
        raise UserError(
            f"{folder} holds both {found[0].name} and {found[1].name}. Keep only one of them there."
        )
    return found[0] if found else None


def read(
    path: Path,
    files: dict[str, Path],
    layout: str,
    chosen: Options,
    encoding: dict | None,
    for_prediction: bool,
) -> tuple[str, Loaded]:
    """From memory, the cache or the files. Only content decides: names and dates may be alike or stale."""
    sizes = {file: file.stat().st_size for file in files.values()}
    for file, size in sizes.items():
        within(size, "bytes", file)
    settings = [vars(chosen), encoding, for_prediction]
    key = key_of(files, settings)
    if key in recent:
        return key, recent[key]
    recent.clear()
    entry, large = cache_dir() / "own" / f"{key}.npz", sum(sizes.values()) >= WORTH_KEEPING
    if large and (found := snapshot.read(entry, key)):
        (graph, shipped), remarks = found
        recent[key] = Loaded(graph, shipped, **remarks)
        return key, recent[key]

    if layout == "csv":
        from data.own import tables  # with it Arrow, which a cached graph does not need

        with unlike_training(path):
            loaded = tables.read(files, chosen, encoding, for_prediction)
    else:
        stored = array_files.read(path, list(files.values()))
        with faults_of(path):
            loaded = arrays.read(stored, str(path), chosen, encoding, for_prediction)
    if key_of(files, settings) != key:
        raise UserError(f"{path} changed while it was being read. Run again once it is complete.")
    recent[key] = loaded = replace(
        loaded, graph=with_encoding(replace(loaded.graph, name=name_of(path)), encoding)
    )
    if large:
        snapshot.write(
            entry, key, (loaded.graph, loaded.shipped), {"origin": loaded.origin, "notes": loaded.notes}
        )
        snapshot.sweep(entry.parent)
    return key, loaded


def key_of(files: dict[str, Path], settings: Any) -> str:
    hashes = {}
    for role, path in files.items():
        with path.open("rb") as file:
            hashes[role] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest([snapshot.stamp([]), hashes, settings])


# What both share.


def options_for(where: Path | str, layout: str, given: dict[str, Any], encoding: dict | None) -> Options:
    """The flags given now, on top of those of the training run if there is one."""
    if layout == "arrays" and (unused := [name for name in given if name not in arrays.FLAGS]):
        raise UserError(f"{flag(unused[0])} is for tables of nodes and edges, not for {where}. Leave it out.")
    if encoding is None:
        return Options(**given)
    if encoding.get("version") not in (1, VERSION):
        raise UserError(
            f"the checkpoint's feature encoding has version {encoding.get('version')}, and this code reads "
            f"versions up to {VERSION}. Train again, or use the code that wrote it."
        )
    if encoding["layout"] != layout:
        raise UserError(
            f"the features of {where} differ from the checkpoint's, which came from "
            f"{LAYOUTS[encoding['layout']]}. Give the graph in that form, or train on this one."
        )
    earlier = flags.checked(encoding.get("options", {}) | {"directed": encoding["directed"]})
    if encoding["version"] == 1:  # it listed the default names too, and read no weights but a matrix's zeros
        earlier = {name: value for name, value in earlier.items() if f"{value}_column" != name}
        earlier |= {"weight_column": "none"} if layout == "csv" else {"negative_edges": "keep"}
    lists: dict[str, Any] = {
        name: sorted({*value, *given.get(name, ())}) for name, value in earlier.items() if type(value) is list
    }
    return Options(**earlier | given | lists)


def with_encoding(graph: Graph, known: dict[str, Any] | None) -> Graph:
    """With all that a checkpoint needs to read a graph in the same way again."""
    common = {"features": graph.features, "classes": list(graph.label_names), "directed": graph.directed}
    return replace(graph, encoding=known or {"version": VERSION, **common, **(graph.encoding or {})})


def as_task(
    loaded: Loaded,
    key: str,
    seed: int,
    split: str | None,
    chosen: Options,
    trained: bool,
    for_prediction: bool,
) -> Graph:
    """With a split, checked, and summarised once. Prediction makes do without a split."""
    try:
        graph, line = task.with_split(loaded.graph, split, seed, loaded.shipped, loaded.origin)
    except UserError:
        if not for_prediction:
            raise
        graph, line = loaded.graph, "split: none"
    if not (trained or for_prediction):
        task.check_leaks(graph, chosen.keep)
    tell_once((key, graph.name, graph.split, loaded.origin), graph, [*loaded.notes, line])
    return graph


@contextmanager
def unlike_training(where: Path | str) -> Iterator[None]:
    try:
        yield
    except drift.Differs as error:
        raise UserError(
            f"the features of {where} differ from the checkpoint's: {error}. Check the columns' units, names "
            "and order, or say --trust-columns if they are right."
        ) from None


@contextmanager
def faults_of(where: Path | str) -> Iterator[None]:
    """NumPy refuses arrays of a wrong shape or type with these errors, and so does arrays.py."""
    try:
        with unlike_training(where):
            yield
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot make a graph of {where}: {' '.join(str(error).split())[:400]}.") from None
