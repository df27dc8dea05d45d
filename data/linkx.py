"""The social networks of LINKX (Lim et al. 2021): Facebook100, pokec, twitch-gamer and Twitch DE."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from data.graph import Graph
from data.reading import (
    Parsed,
    assemble,
    checked_split,
    edge_list,
    integers,
    load_mat,
    member,
    pickled_npy,
    reading,
)
from data.splits import Split

GENDER = 1  # of Facebook100's columns: status, gender, major, second major, dorm, year, high school
TWITCH_TAGS = 3170  # shared by all the Twitch languages, so DE leaves some columns empty
TWITCH_DE = tuple(f"twitch-csv/DE/musae_DE_{part}" for part in ("edges.csv", "features.json", "target.csv"))


def read_splits(path: Path, graph: Graph) -> list[Split]:
    with reading(path):
        return [checked_split([s["train"], s["valid"], s["test"]], graph.y) for s in pickled_npy(path)]


def one_hot(column: np.ndarray) -> sp.csr_array:
    """One-hot columns as by label_binarize, which LINKX and Mowst use: two values make one column."""
    values, codes = np.unique(column, return_inverse=True)
    matrix = sp.eye_array(len(values), dtype=np.float32, format="csr")[codes]
    return matrix[:, 1:] if len(values) == 2 else matrix


def facebook_columns(info: np.ndarray) -> tuple[sp.csr_array, np.ndarray]:
    """The label is gender, unknown for some. The other six columns are one-hot, 'missing' included."""
    info = integers(info, "local_info").astype(np.int64)  # stored unsigned: 0 - 1 would wrap
    return sp.hstack([one_hot(column) for column in np.delete(info, GENDER, axis=1).T]), info[:, GENDER] - 1


def read_facebook(path: Path, splits_path: Path | None = None) -> Parsed:
    with reading(path):
        stored = load_mat(path)
        x, labels = facebook_columns(stored["local_info"])
        graph, _ = assemble(path.stem, x, edge_list(stored["A"], len(labels)), labels)
    return graph, read_splits(splits_path, graph) if splits_path else []


def read_pokec(path: Path, splits_path: Path, directed: bool = False) -> Parsed:
    with reading(path):
        stored = load_mat(path)
        x, edges, labels = stored["node_feat"], stored["edge_index"], stored["label"]
        graph, _ = assemble("pokec", x, edges, labels.ravel(), directed=directed)
    return graph, read_splits(splits_path, graph)


def read_twitch_gamer(path: Path, splits_path: Path, directed: bool = False) -> Parsed:
    """SNAP's zip, with LINKX's seven features. The label is `mature`."""
    import pandas as pd  # slow to import

    with reading(path), zipfile.ZipFile(path) as bundle:
        users = pd.read_csv(bundle.open(member(bundle, "large_twitch_features.csv")))
        edges = pd.read_csv(bundle.open(member(bundle, "large_twitch_edges.csv")))
        if not np.array_equal(users.pop("numeric_id"), np.arange(len(users))):
            raise ValueError("its users are not listed in the order of numeric_id")
        labels = users.pop("mature").to_numpy()
        for date in ("created_at", "updated_at"):
            users[date] = users[date].str.replace("-", "").astype(np.int64)  # YYYYMMDD
        users["language"] = pd.factorize(users["language"])[0]  # one number, by first appearance; not one-hot
        x = users.to_numpy(np.float32).astype(np.float64)  # float32 first rounds the dates, as in LINKX
        spread = x.std(0, ddof=1)
        x = (x - x.mean(0)) / np.where(spread == 0, 1, spread)
        ends = edges[["numeric_id_1", "numeric_id_2"]].to_numpy().T
        graph, _ = assemble("twitch-gamer", x, ends, labels, directed=directed)
    return graph, read_splits(splits_path, graph)


def read_twitch(edges_path: Path, features_path: Path, target_path: Path) -> Parsed:
    """One language of Rozemberczki et al. (2021). The label is `mature`; nodes go by `new_id`, not `id`."""
    with reading(target_path), target_path.open(encoding="utf-8", newline="") as file:
        mature = {int(row["new_id"]): row["mature"] == "True" for row in csv.DictReader(file)}
        labels = [mature[node] for node in range(len(mature))]
    with reading(features_path):
        tags = json.loads(features_path.read_bytes())
        listed = [sorted(set(tags[str(node)])) for node in range(len(labels))]
        node = np.repeat(np.arange(len(labels)), [len(row) for row in listed])
        tag = [number for row in listed for number in row]
        x = sp.csr_array((np.ones(len(node), np.float32), (node, tag)), shape=(len(labels), TWITCH_TAGS))
    with reading(edges_path):
        edges = np.loadtxt(edges_path, dtype=np.int64, delimiter=",", skiprows=1, ndmin=2)
        return assemble("twitch-de", x, edges.T, labels)
