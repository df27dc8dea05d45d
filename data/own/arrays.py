"""Named arrays, from a file or from Python, as a table of nodes and a table of edges."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from data.graph import UNLABELLED
from data.own.columns import Table, table_of
from data.own.split_columns import MASK, PARTS
from data.own.summary import listed, shown
from data.reading import Unread, integers, node_numbers

NAMES = {  # the usual ones for each array, in lower case and without underscores
    "features": "x nodefeatures nodefeat features feats feat attrmatrix attr attributes",
    "labels": "y nodelabels nodelabel labels label target",
    "edges": "edgeindex edges edgelist adjt adj adjmatrix adjacency a network homo",
    "weights": "edgeweight edgeweights weights weight",
    "ids": "nodenames nodeids ids",
    "classes": "classnames",
    "split": "split",
}


def tables(stored: dict[str, Any], path: Path) -> tuple[Table, Table]:
    """The nodes and the edges. Call it inside `reading`."""
    stored = {key: value for key, value in stored.items() if value is not None}
    spelled = {key.lower().replace("_", ""): key for key in stored}
    keys = {role: spelled[n] for role, names in NAMES.items() for n in names.split()[::-1] if n in spelled}
    masks = {key: match for name, key in spelled.items() if (match := MASK.fullmatch(name))}
    unused = [key for key in stored if key not in (*keys.values(), *masks)]
    for key in [*(key for role, key in keys.items() if role not in ("ids", "classes")), *masks]:
        if isinstance(stored[key], Unread):
            raise ValueError(f"{key} is pickled, and so could run code. Save it as a tensor or plain numbers")
    arrays = {role: plain(stored[key]) for role, key in keys.items()}

    needed = ["edges"] if "features" in arrays else ["edges", "labels"]
    if any(len(getattr(stored[key], "shape", ())) == 2 and "edge" not in key for key in unused):
        needed.append("features")  # they may be here, under a name that we do not know
    if lacking := [role for role in needed if role not in arrays]:
        held = listed(list(stored), 12) or "nothing"
        raise ValueError(f"it has no {lacking[0]}: it holds {held}. Name the arrays x, edge_index and y")
    if strange := [key for key in unused if re.search("train|split", key.lower())]:
        raise ValueError(f"{shown(strange[0])} looks like a split. Store train_mask, val_mask and test_mask")

    notes = [f"not used: {listed(unused)}"] if unused else []
    x = arrays.get("features")
    if x is not None and (x.ndim not in (1, 2) or x.dtype.kind not in "biuf" or 0 in x.shape):
        raise ValueError(f"the features must be a matrix of numbers, not {x.dtype} of shape {x.shape}")
    labels = arrays["labels"] if "labels" in arrays else np.full(arrays["features"].shape[0], UNLABELLED)
    cells, classes = label_cells(labels, arrays.get("classes"))
    nodes = len(cells)
    if x is None:
        notes.append("there are no features, so each node has one of its own")
        x = sp.eye_array(nodes, format="csr")
    if x.shape[0] != nodes:
        raise ValueError(f"the features have shape {x.shape}, but there are {nodes} labels")

    columns = {"label": cells} | mask_cells({key: plain(stored[key]) for key in masks}, masks, nodes)
    if "split" in arrays and not masks:
        if arrays["split"].size != nodes:
            raise ValueError("split must say train, val or test for each node")
        columns["split"] = text(arrays["split"].ravel())
    ids = arrays["ids"] if are_distinct(arrays.get("ids"), nodes) else None
    if ids is not None:
        columns["id"] = text(ids)
    table = table_of(path, columns, "row", notes=notes, matrix=x.reshape(nodes, -1), classes=classes)
    return table, edge_table(arrays["edges"], keys["edges"], arrays.get("weights"), nodes, ids, path)


def plain(values: Any) -> Any:
    """A NumPy array or a SciPy matrix. Tensors are known by their methods, so PyTorch is not imported."""
    if hasattr(values, "to_scipy"):  # torch_sparse
        return values.to_scipy(layout="csr")
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
        if "sparse" in str(values.layout):
            values = values.to_sparse_coo().coalesce()
            return sp.csr_array((values.values().numpy(), tuple(values.indices().numpy())), (*values.shape,))
        values = values.numpy()
    if isinstance(values, list | tuple) and any(isinstance(value, str) for value in values):
        return np.array(values, dtype=object)  # or NaN would become the text "nan"
    if hasattr(values, "check_format"):  # SciPy's routines trust the indices
        values.check_format(full_check=True)
    return values if sp.issparse(values) else np.asarray(values)


def text(values: np.ndarray) -> pa.ChunkedArray:
    """Cells from a vector. Whole numbers are written without a decimal point."""
    if values.dtype.kind in "iuf":
        return pa.chunked_array([values.astype(values.dtype.newbyteorder("="))]).cast(pa.string())
    return pa.chunked_array([values.astype(str).tolist()], pa.string())


def are_distinct(names: np.ndarray | None, count: int) -> bool:
    """Is this a table of so many names? Several published files have a wrong one, and go without."""
    return names is not None and names.shape == (count,) and len(set(names.astype(str).tolist())) == count


def label_cells(labels: Any, class_names: np.ndarray | None) -> tuple[pa.ChunkedArray, list[str]]:
    """The labels as text, and the classes in order, from numbers, text or one-hot rows."""
    labels = labels.toarray() if sp.issparse(labels) else labels
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        if several := np.count_nonzero(labels.sum(1) > 1):
            raise ValueError(f"{several:,} nodes have several labels. Keep one column of them")
        labels = np.where(labels.any(1), labels.argmax(1), UNLABELLED)
    if labels.shape[1:] not in ((), (1,)) or not labels.ndim or labels.dtype.kind not in "biufUSO":
        raise ValueError(f"each node needs one number or text as its label, not {labels.dtype}{labels.shape}")
    labels = labels.ravel().astype(np.int64) if labels.dtype.kind == "b" else labels.ravel()
    if labels.dtype.kind == "O":
        import pandas as pd  # slow to import

        gap = "" if any(isinstance(label, str) for label in labels) else np.nan
        labels = np.where(pd.isna(labels), gap, labels).astype(type(gap))

    labelled = labels.astype(str) != "" if labels.dtype.kind in "US" else labels >= 0  # and not NaN
    values = np.unique(labels[labelled])
    names = values.astype(str).tolist()
    names = [name.removesuffix(".0") for name in names] if values.dtype.kind == "f" else names
    if names == list(map(str, range(len(names)))) and are_distinct(class_names, len(names)):
        names = np.asarray(class_names).astype(str).tolist()
    places = np.where(labelled, np.searchsorted(values, labels), len(names))
    return pa.chunked_array([[*names, ""]]).take(places), names


def mask_cells(arrays: dict[str, Any], names: dict[str, re.Match], nodes: int) -> dict[str, pa.ChunkedArray]:
    """A column for each part of each split, from masks or node numbers. A matrix holds several splits."""
    masks: dict[str, list[np.ndarray]] = defaultdict(list)
    for key, values in arrays.items():
        if values.ndim == 2 and len(values) == nodes and not (key.endswith("s") and values.shape[1] == nodes):
            values = values.T
        for row in np.atleast_2d(values):
            if row.shape != (nodes,) or not np.isin(row, (0, 1)).all():
                if row.dtype.kind == "b" or ("mask" in key and len(row) >= nodes):
                    raise ValueError(f"{key} must be true or false for each of the {nodes} nodes")
                row = np.isin(np.arange(nodes), node_numbers(row, nodes, "the splits"))
            masks[("train", "val", "test")[PARTS[names[key][1]]]].append(row.astype(np.int8))
    if len({len(rows) for rows in masks.values()}) > 1:
        raise ValueError("the masks do not all have the same number of splits")
    return {f"{part}_mask_{n}": text(row) for part, rows in masks.items() for n, row in enumerate(rows)}


def edge_table(edges: Any, key: str, weights: Any, nodes: int, ids: np.ndarray | None, path: Path) -> Table:
    """From (2, E), (E, 2), (E, 3), or a matrix whose entry (i, j) is an edge from i to j."""
    if sp.issparse(edges) or (edges.shape == (nodes, nodes) and "index" not in key):
        return matrix_table(edges.T if key == "adj_t" else edges, nodes, path)
    edges = edges if edges.size else np.empty((2, 0), dtype=np.int64)
    is_edge_index = edges.ndim == 2 and len(edges) == 2 and (edges.shape[1] != 2 or "index" in key)
    if not is_edge_index and (edges.shape[1:] not in ((2,), (3,)) or edges.shape == (3, 3)):
        raise ValueError(f"the edges have shape {edges.shape}, not (2, E), (E, 2) or ({nodes}, {nodes})")
    columns = list(edges if is_edge_index else edges.T)

    # PyG's edge_index names rows. Other edges name ids if they can, and MATLAB's may count rows from 1.
    by_row = edges.dtype.kind in "biuf" or ids is None
    if by_row and ids is not None and ids.dtype.kind in "iuf":
        by_row = is_edge_index and edges.max(initial=0) < nodes
    if by_row:
        columns[:2] = (integers(ends, "the edges").astype(np.int64) for ends in columns[:2])
    by_row = by_row and (ids is not None or path.suffix != ".mat")
    stay_numbers = by_row and len(columns) == 2  # text would cost a large graph time and memory
    cells = columns if stay_numbers else map(text, columns)
    named = dict(zip(("source", "target") if len(columns) == 2 else "123", cells, strict=True))
    if weights is not None:
        if weights.size != len(columns[0]) or weights.dtype.kind not in "biuf":
            raise ValueError(f"the weights must be one number for each of the {len(columns[0]):,} edges")
        named["weight"] = weights.ravel().astype(np.float64)
    return table_of(path, named, "edge", count_from="0" if by_row else None)


def matrix_table(matrix: Any, nodes: int, path: Path) -> Table:
    if matrix.shape != (nodes, nodes):
        raise ValueError(f"the adjacency matrix has shape {matrix.shape}, but there are {nodes} nodes")
    entries = sp.coo_array(matrix)
    columns = {"source": entries.row, "target": entries.col, "weight": entries.data.astype(np.float64)}
    return table_of(path, columns, "entry", count_from="0")
