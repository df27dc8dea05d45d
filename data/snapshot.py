"""A large graph as arrays in the cache, so that only its first load parses its files.

A damaged snapshot is made again, and a cache that cannot be written costs only time.
"""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from common.errors import UserError, note
from common.files import atomic, digest
from data import npz
from data.graph import Graph, text_array
from data.reading import Parsed

READERS = Path(__file__).parent
ENTRIES = 8  # of users' graphs; the most recently used stay


@cache
def code(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


def stamp(files: Sequence[Path]) -> str:
    """A key that changes with these files, and with the code that reads graphs."""
    return digest([code(READERS), [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]])


def layout(arrays: dict[str, np.ndarray]) -> dict[str, str]:
    """The arrays' types and shapes. A damaged header could cut a read short of the zip's checksum."""
    return {name: f"{array.dtype}{array.shape}" for name, array in arrays.items()}


def write(path: Path, key: str, parsed: Parsed, remarks: dict[str, Any]) -> None:
    graph, shipped = parsed
    arrays = {"y": graph.y, "indices": graph.adj.indices, "indptr": graph.adj.indptr}
    if isinstance(graph.x, np.ndarray):
        arrays["x"] = graph.x
    else:
        arrays |= {"x_data": graph.x.data, "x_indices": graph.x.indices, "x_indptr": graph.x.indptr}
    if (listed := graph.listed_edges) is not None:
        arrays |= {
            "listed_data": listed.data,
            "listed_indices": listed.indices,
            "listed_indptr": listed.indptr,
        }
    for n, (train, val, test) in enumerate(shipped):
        arrays |= {f"train{n}": train, f"val{n}": val, f"test{n}": test}
    about = {
        "key": key,
        "layout": layout(arrays),
        "splits": len(shipped),
        "shape": graph.x.shape,
        "fields": {name: getattr(graph, name) for name in ("name", "classes", "directed", "encoding")},
        "class_names": graph.class_names,
        "ids": None if graph.ids is None else graph.ids.tolist(),
        "remarks": remarks,
    }
    try:
        with atomic(path) as partial, partial.open("wb") as file:
            np.savez(
                file, allow_pickle=False, about=np.frombuffer(json.dumps(about).encode(), np.uint8), **arrays
            )
    except UserError as error:
        note(f"the next load will parse {graph.name} again: {error}")


def read(path: Path, key: str) -> tuple[Parsed, dict[str, Any]] | None:
    """The graph, splits and remarks that `write` stored, or None if it is missing, stale or damaged."""
    try:
        with npz.opened(path) as stored:
            about = json.loads(stored["about"].tobytes())
            if about["key"] != key:
                return None
            arrays = {name: stored[name] for name in about["layout"]}
    except UserError:
        return None
    if layout(arrays) != about["layout"]:
        return None
    with suppress(OSError):
        path.touch()
    y, indices = arrays["y"], arrays["indices"]
    adj = sp.csr_array((np.ones(len(indices), np.float32), indices, arrays["indptr"]), (len(y), len(y)))
    if "x" in arrays:
        x = arrays["x"]
    else:
        x = sp.csr_array((arrays["x_data"], arrays["x_indices"], arrays["x_indptr"]), about["shape"])
    listed = None
    if "listed_data" in arrays:
        listed = sp.csr_array(
            (arrays["listed_data"], arrays["listed_indices"], arrays["listed_indptr"]), adj.shape
        )
    names, ids = tuple(about["class_names"] or ()) or None, about["ids"] and text_array(about["ids"])
    graph = Graph(x=x, adj=adj, y=y, class_names=names, ids=ids, listed_edges=listed, **about["fields"])
    shipped = [(arrays[f"train{n}"], arrays[f"val{n}"], arrays[f"test{n}"]) for n in range(about["splits"])]
    return (graph, shipped), about["remarks"]


def sweep(folder: Path) -> None:
    """Remove old entries, and what a writer that was killed an hour or more ago left behind."""
    with suppress(OSError):  # another process may be sweeping too
        entries = [path for path in folder.iterdir() if path.suffix != ".part"]
        for path in sorted(entries, key=lambda path: -path.stat().st_mtime_ns)[ENTRIES:]:
            path.unlink()
        for path in folder.glob(".*.part"):
            if path.stat().st_mtime < time.time() - 3600:
                path.unlink()
