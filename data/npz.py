"""The reader of .npz files, and the graphs in them: Shchur et al. (2018), Platonov et al. (2023), Flickr."""

import json
import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from data.reading import Parsed, Unread, assemble, checked_split, edge_list, integers, reading
from data.splits import Split

FLICKR = tuple(f"flickr/{file}" for file in ("adj_full.npz", "feats.npy", "class_map.json", "role.json"))


def load(path: Path) -> dict[str, Any]:
    """The arrays by name. A CSR matrix stored in parts, as adj_data or adj.data and so on, becomes `adj`."""
    with reading(path), zipfile.ZipFile(path) as archive:
        arrays = {name[:-4]: read_npy(archive, name) for name in archive.namelist() if name.endswith(".npy")}
        for prefix in [key.removesuffix("indptr") for key in arrays if re.fullmatch("(.+[_.])?indptr", key)]:
            parts = [np.asarray(arrays.pop(prefix + part)) for part in ("data", "indices", "indptr", "shape")]
            arrays[prefix[:-1] or "adj"] = checked_csr(parts[0], *(integers(p, "indices") for p in parts[1:]))
        return arrays


def read_npy(archive: zipfile.ZipFile, name: str) -> Any:
    """An array, unless it is pickled. Its header is checked, since NumPy allocates whatever that asks for."""
    with archive.open(name) as file:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            return Unread()
        if math.prod(shape) * max(dtype.itemsize, 1) > archive.getinfo(name).file_size:
            raise ValueError(f"{name} is too short for its shape, {shape}")
        file.seek(0)
        return np.lib.format.read_array(file)


def checked_csr(values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: Any) -> sp.csr_array:
    """SciPy's routines trust the indices, so they are checked first."""
    if values.dtype.kind not in "biuf" or (indptr[1:] < indptr[:-1]).any():
        raise ValueError("a sparse matrix must hold numbers, and its indptr must not decrease")
    matrix = sp.csr_array((values.astype(np.float64), indices, indptr), shape=tuple(shape))
    matrix.check_format(full_check=True)
    return matrix


def read_gnn_benchmark(path: Path, binary: bool = False) -> Parsed:
    """The CSR matrices adj and attr, the labels, and class_names unless they are pickled."""
    with reading(path):
        arrays = load(path)
        x, labels = arrays["attr"], np.ravel(arrays["labels"])
        graph, _ = assemble(path.stem, x > 0 if binary else x, edge_list(arrays["adj"], len(labels)), labels)
        names = tuple(map(str, np.ravel(arrays.get("class_names", ()))))
        return replace(graph, class_names=names if len(set(names)) == graph.classes else None), []


def read_heterophilous(path: Path) -> Parsed:
    """node_features (N, f), node_labels (N,), edges (E, 2), and {train,val,test}_masks (splits, N)."""
    with reading(path):
        arrays = load(path)
        masks = zip(arrays["train_masks"], arrays["val_masks"], arrays["test_masks"], strict=True)
        shipped = [list(map(np.flatnonzero, split)) for split in masks]
        return assemble(path.stem, arrays["node_features"], arrays["edges"].T, arrays["node_labels"], shipped)


def read_split(path: Path, y: np.ndarray) -> Split:
    """The node numbers train, valid and test, as tunedGNN (Luo et al. 2024) stores them."""
    with reading(path):
        return checked_split(map(load(path).get, ("train", "valid", "test")), y)


def graphsaint_arrays(adj_path: Path, x_path: Path, classes_path: Path, roles_path: Path) -> dict[str, Any]:
    """The files of GraphSAINT (Zeng et al. 2020), as x, edge_index, y, train, val and test."""
    with reading(x_path):
        x = np.load(x_path, allow_pickle=False)
        nodes = len(x)
    with reading(adj_path):
        edges = edge_list(load(adj_path)["adj"], nodes)
    with reading(classes_path):
        class_of = json.loads(classes_path.read_bytes())
        y = [class_of[str(node)] for node in range(nodes)]
    with reading(roles_path):
        role = json.loads(roles_path.read_bytes())
        return {
            "x": x,
            "edge_index": edges,
            "y": y,
            "train": role["tr"],
            "val": role["va"],
            "test": role["te"],
        }


def read_flickr(*paths: Path) -> Parsed:
    """Flickr as in Mowst: the whole graph, with its features as stored."""
    x, edges, labels, *split = graphsaint_arrays(*paths).values()
    with reading(paths[0].parent):
        return assemble("flickr", x, edges, labels, [split])
