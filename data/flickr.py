"""Flickr as GraphSAINT (Zeng et al. 2020) released it. As in Mowst: the whole graph, features as stored."""

import json
from pathlib import Path

import numpy as np

from data import npz
from data.reading import Parsed, assemble, csr_from, edge_list, reading

FILES = tuple(f"flickr/{file}" for file in ("adj_full.npz", "feats.npy", "class_map.json", "role.json"))


def read(adj_path: Path, features_path: Path, classes_path: Path, roles_path: Path) -> Parsed:
    with reading(features_path):
        x = np.load(features_path, allow_pickle=False)
    with npz.opened(adj_path) as arrays:
        edges = edge_list(csr_from(arrays), len(x))
    with reading(classes_path):
        class_of = json.loads(classes_path.read_bytes())
        labels = [class_of[str(node)] for node in range(len(x))]
    with reading(roles_path):
        roles = json.loads(roles_path.read_bytes())
        split = roles["tr"], roles["va"], roles["te"]
    with reading(adj_path.parent):
        return assemble("flickr", x, edges, labels, [split])
