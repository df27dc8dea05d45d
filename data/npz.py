"""Named graphs in .npz files: gnn-benchmark (Shchur et al. 2018), Platonov et al. (2023), and Flickr."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from data.reading import Parsed, assemble, checked_split, csr_from, edge_list, reading
from data.splits import Split

Arrays = Mapping[str, np.ndarray]
FLICKR = tuple(f"flickr/{file}" for file in ("adj_full.npz", "feats.npy", "class_map.json", "role.json"))


@contextmanager
def opened(path: Path) -> Iterator[Arrays]:
    """The arrays of an .npz, each read when asked for. A pickled one is refused."""
    with reading(path), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is cut off, or not an .npz archive")
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            yield arrays


def require(arrays: Arrays, *keys: str) -> None:
    if missing := [key for key in keys if key not in arrays]:
        raise ValueError(f"it lacks {', '.join(missing)} (it holds {', '.join(arrays) or 'nothing'})")


def names_in(arrays: Arrays, key: str, count: int) -> np.ndarray | None:
    """An optional table of distinct names. Several published files pickle theirs, and go without."""
    with suppress(KeyError, ValueError):
        names = arrays[key].astype(str)
        if names.shape == (count,) == np.unique(names).shape:
            return names
    return None


def read_gnn_benchmark(path: Path, binary: bool = False) -> Parsed:
    """CSR parts adj_* and attr_* (or a dense attr_matrix), and labels. No features means one a node."""
    with opened(path) as arrays:
        require(arrays, "adj_data", "adj_indices", "adj_indptr", "adj_shape", "labels")
        labels = arrays["labels"]
        edges = edge_list(csr_from(arrays, "adj_"), len(labels))
        if any(f"attr_{part}" in arrays for part in ("data", "indices", "indptr")):
            require(arrays, "attr_data", "attr_indices", "attr_indptr", "attr_shape")
            x = csr_from(arrays, "attr_")
        else:
            x = arrays["attr_matrix"] if "attr_matrix" in arrays else sp.eye_array(len(labels), format="csr")
        graph, _ = assemble(path.stem, x > 0 if binary else x, edges, labels)

        class_names = names_in(arrays, "class_names", graph.classes)
        if class_names is not None and graph.class_names is None:
            graph = replace(graph, class_names=tuple(class_names.tolist()))
        return graph, []


def read_heterophilous(path: Path) -> Parsed:
    """node_features (N, f), node_labels (N,), edges (E, 2); optionally {train,val,test}_masks (k, N)."""
    with opened(path) as arrays:
        require(arrays, "node_features", "node_labels", "edges")
        labels, edges = arrays["node_labels"], arrays["edges"]
        if edges.ndim != 2 or edges.shape[1] != 2:
            raise ValueError(f"edges has shape {edges.shape}, but each row must be a source and a target")

        shipped = []
        keys = ("train_masks", "val_masks", "test_masks")
        if any(key in arrays for key in keys):
            require(arrays, *keys)
            masks = [np.atleast_2d(arrays[key]) for key in keys]
            for key, mask in zip(keys, masks, strict=True):
                if mask.shape != (len(masks[0]), len(labels)) or not np.isin(mask, (0, 1)).all():
                    raise ValueError(f"{key} must be true or false for each split (row) and node (column)")
            shipped = [[np.flatnonzero(row) for row in rows] for rows in zip(*masks, strict=True)]
        return assemble(path.stem, arrays["node_features"], edges.T, labels, shipped)


def read_split(path: Path, y: np.ndarray) -> Split:
    """The node numbers train, valid and test, as tunedGNN (Luo et al. 2024) stores them."""
    with opened(path) as arrays:
        return checked_split([arrays["train"], arrays["valid"], arrays["test"]], y)


def graphsaint_arrays(
    adj_path: Path, features_path: Path, classes_path: Path, roles_path: Path
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray], list, tuple[list, list, list]]:
    """Features, edges, labels and the split, in the layout of GraphSAINT (Zeng et al. 2020)."""
    with reading(features_path):
        x = np.load(features_path, allow_pickle=False)
        nodes = len(x)
    with opened(adj_path) as arrays:
        edges = edge_list(csr_from(arrays), nodes)
    with reading(classes_path):
        class_of = json.loads(classes_path.read_bytes())
        labels = [class_of[str(node)] for node in range(nodes)]
    with reading(roles_path):
        roles = json.loads(roles_path.read_bytes())
        return x, edges, labels, (roles["tr"], roles["va"], roles["te"])


def read_flickr(*paths: Path) -> Parsed:
    """Flickr as in Mowst: the whole graph, with its features as stored."""
    x, edges, labels, split = graphsaint_arrays(*paths)
    with reading(paths[0].parent):
        return assemble("flickr", x, edges, labels, [split])
