"""OGB's node-classification graphs (Hu et al. 2020), and any folder in their raw CSV layout.

We read the CSV files ourselves, and take the official splits and the metric from the ogb package. Its dataset
constructor is never called: that is what prompts, and what writes a cache that `torch.load` later refuses.
"""

import importlib
import sys
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from common.errors import UserError
from data.reading import Parsed, assemble, checked_split, reading

SPLIT_FOLDERS = {"ogbn-arxiv": "time", "ogbn-products": "sales_ranking"}
PARTS = ("train", "valid", "test")

Place = Path | zipfile.Path  # on disk, or inside a download


def package() -> ModuleType:
    """ogb.nodeproppred. Its import starts an online version check, unless `outdated` cannot be imported."""
    modules: dict[str, Any] = sys.modules
    before = modules.get("outdated")
    modules["outdated"] = None
    try:
        return importlib.import_module("ogb.nodeproppred")
    except ImportError as error:
        raise UserError(f"the OGB graphs need the ogb package ({error}): run pip install ogb.") from None
    finally:
        del modules["outdated"]
        if before:
            modules["outdated"] = before


def ogb_accuracy(name: str, y_true: Any, y_pred: Any) -> float:
    """Accuracy in [0, 1] by OGB's own Evaluator. The classes are arrays or tensors, shaped (n,) or (n, 1)."""
    columns = {"y_true": y_true.reshape(-1, 1), "y_pred": y_pred.reshape(-1, 1)}
    return float(package().Evaluator(name).eval(columns)["acc"])


def holds(folder: Place, stem: str) -> Place | None:
    paths: list[Place] = [folder / f"{stem}.csv.gz", folder / f"{stem}.csv"]
    return next((path for path in paths if path.exists()), None)


def table(folder: Place, stem: str, dtype: type) -> np.ndarray:
    """A CSV file with no header, as a matrix."""
    import pandas as pd

    path = holds(folder, stem)
    if path is None:
        raise UserError(f"{folder} has no {stem}.csv.gz, which OGB's layout needs.")
    with reading(path), path.open("rb") as file:
        return pd.read_csv(
            file,
            compression="gzip" if path.name.endswith(".gz") else None,
            header=None,
            dtype=dtype,
            skip_blank_lines=dtype is np.int64,  # a blank label is an unlabelled node
        ).to_numpy()


def read_raw(raw: Place, dtype: type = np.float32) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, labels and (E, 2) edges."""
    x = table(raw, "node-feat", dtype)
    labels = table(raw, "node-label", np.float64)
    edges = table(raw, "edge", np.int64)
    with reading(raw):
        if edges.shape[1] != 2:
            raise ValueError(f"the edge file has {edges.shape[1]} columns, not a source and a target")
        for stem, count in (("num-node-list", len(x)), ("num-edge-list", len(edges))):
            if holds(raw, stem):
                stated = table(raw, stem, np.int64).ravel()
                if stated.tolist() != [count]:
                    raise ValueError(
                        f"{stem} says {stated[:3].tolist()}, but there is one graph with {count}"
                    )
    return x, labels, edges


def read_zip(name: str, path: Path, directed: bool = False) -> Parsed:
    """One of OGB's downloads, read in place."""
    with reading(path), zipfile.ZipFile(path) as bundle, tempfile.TemporaryDirectory() as scratch:
        for part in PARTS:  # these three only: ogb would hand a split_dict.pt to torch.load
            bundle.extract(f"{path.stem}/split/{SPLIT_FOLDERS[name]}/{part}.csv.gz", scratch)
        dataset = SimpleNamespace(root=str(Path(scratch, path.stem)), is_hetero=False)
        split = package().NodePropPredDataset.get_idx_split(dataset, SPLIT_FOLDERS[name])
        x, labels, edges = read_raw(zipfile.Path(bundle, f"{path.stem}/raw/"))
        graph, _ = assemble(name, x, edges.T, labels, directed=directed)
        return graph, [checked_split([split[part] for part in PARTS], graph.y)]
