"""Named graphs in .npz files: gnn-benchmark (Shchur et al. 2018), Platonov et al. (2023), and Flickr."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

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


def read_gnn_benchmark(path: Path, binary: bool = False) -> Parsed:
    """The CSR parts adj_* and attr_*, the labels, and class_names unless they are pickled."""
    with opened(path) as arrays:
        x, labels = csr_from(arrays, "attr_"), arrays["labels"]
        edges = edge_list(csr_from(arrays, "adj_"), len(labels))
        graph, _ = assemble(path.stem, x > 0 if binary else x, edges, labels)
        with suppress(KeyError, ValueError):
            if len(set(names := arrays["class_names"].astype(str).tolist())) == graph.classes:
                graph = replace(graph, class_names=tuple(names))
        return graph, []


def read_heterophilous(path: Path) -> Parsed:
    """node_features (N, f), node_labels (N,), edges (E, 2), and {train,val,test}_masks (splits, N)."""
    with opened(path) as arrays:
        masks = zip(arrays["train_masks"], arrays["val_masks"], arrays["test_masks"], strict=True)
        shipped = [list(map(np.flatnonzero, split)) for split in masks]
        return assemble(path.stem, arrays["node_features"], arrays["edges"].T, arrays["node_labels"], shipped)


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
