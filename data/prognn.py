"""The Metattack literature's graphs, with the splits and attacked graphs of Pro-GNN (Jin et al. 2020)."""

import json
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from data import npz, planetoid
from data.graph import Graph, adjacency
from data.reading import Parsed, assemble, checked_split, edge_list, reading
from data.splits import Split

STEMS = {"cora-lcc": "cora", "citeseer-lcc": "citeseer", "pubmed-prognn": "pubmed"}
RATES = (0.05, 0.1, 0.15, 0.2, 0.25)
DAGCN_OWN = {("citeseer-lcc", 0.2), ("citeseer-lcc", 0.25)}  # DaGCN's other 13 files are Pro-GNN's


def files(stem: str) -> tuple[str, ...]:
    clean = planetoid.files(stem) if stem == "pubmed" else (f"nettack/{stem}.npz",)
    return (f"prognn/splits/{stem}_prognn_splits.json", *clean)


def attacked_file(name: str, rate: float, source: str) -> str:
    folder = source if (name, rate) in DAGCN_OWN else "prognn"
    return f"{folder}/meta/{STEMS[name]}_meta_adj_{rate}.npz"


def read_split(path: Path, graph: Graph) -> Split:
    with reading(path):
        lists = json.loads(path.read_bytes())
        return checked_split([lists["idx_train"], lists["idx_val"], lists["idx_test"]], graph.y)


def read_component(split_path: Path, path: Path) -> Parsed:
    """The largest connected component, renumbered in its old order. The numbers are not Planetoid's."""
    from scipy.sparse.csgraph import connected_components  # slow to import

    whole, _ = npz.read_gnn_benchmark(path)
    _, component = connected_components(whole.adj, directed=False)
    keep = np.flatnonzero(component == np.bincount(component).argmax())
    graph, _ = assemble(whole.name, whole.x[keep], whole.adj[keep][:, keep].nonzero(), whole.y[keep])
    return graph, [read_split(split_path, graph)]


def read_pubmed(split_path: Path, *paths: Path) -> Parsed:
    graph, _ = planetoid.read(*paths)
    return graph, [read_split(split_path, graph)]


def read_attacked(path: Path, nodes: int) -> sp.csr_array:
    with reading(path):
        return adjacency(*edge_list(npz.load(path)["adj"], nodes), nodes)
