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

from data.reading import Parsed, assemble, checked_split, reading
from errors import UserError

SPLIT_FOLDERS = {"ogbn-arxiv": "time", "ogbn-products": "sales_ranking"}
PARTS = ("train", "valid", "test")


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


def find(folder: Path, stem: str) -> Path:
    for path in (folder / f"{stem}.csv.gz", folder / f"{stem}.csv"):
        if path.is_file():
            return path
    raise UserError(f"{folder} has no {stem}.csv.gz, which OGB's layout needs.")


def table(path: Path, dtype: type) -> np.ndarray:
    """A CSV file with no header, as a matrix."""
    import pandas as pd

    with reading(path):  # a blank line is an unlabelled node; dropping it would shift the rest
        return pd.read_csv(path, header=None, dtype=dtype, skip_blank_lines=dtype is np.int64).to_numpy()


def read_graph(raw: Path, name: str, directed: bool) -> Parsed:
    x = table(find(raw, "node-feat"), np.float32)
    labels = table(find(raw, "node-label"), np.float64)
    edges = table(find(raw, "edge"), np.int64)
    with reading(raw):
        if edges.shape[1] != 2:
            raise ValueError(f"the edge file has {edges.shape[1]} columns, not a source and a target")
        for stem, found in (("num-node-list", len(x)), ("num-edge-list", len(edges))):
            if any(raw.glob(f"{stem}.csv*")):
                stated = table(find(raw, stem), np.int64).ravel()
                if stated.tolist() != [found]:
                    raise ValueError(
                        f"{stem} says {stated[:3].tolist()}, but there is one graph with {found}"
                    )
        return assemble(name, x, edges.T, labels, directed=directed)


def read_folder(folder: Path, directed: bool = False) -> Parsed:
    """raw/{edge,node-feat,node-label}.csv.gz, and a split for each split/*/{train,valid,test}.csv.gz."""
    graph, shipped = read_graph(folder / "raw", folder.resolve().name, directed)
    for split in sorted(path for path in folder.glob("split/*") if path.is_dir()):
        with reading(split):
            shipped.append(checked_split([table(find(split, part), np.int64) for part in PARTS], graph.y))
    return graph, shipped


def read_zip(name: str, path: Path, directed: bool = False) -> Parsed:
    """One of OGB's downloads."""
    with (
        reading(path),
        zipfile.ZipFile(path) as bundle,
        tempfile.TemporaryDirectory(dir=path.parent) as scratch,
    ):
        # CSV files only: ogb would hand a split_dict.pt to torch.load
        bundle.extractall(scratch, [entry for entry in bundle.namelist() if entry.endswith(".csv.gz")])
        folder = Path(scratch, path.stem)
        graph, _ = read_graph(folder / "raw", name, directed)
        dataset = SimpleNamespace(root=str(folder), is_hetero=False)
        split = package().NodePropPredDataset.get_idx_split(dataset, SPLIT_FOLDERS[name])
        return graph, [checked_split([split[part] for part in PARTS], graph.y)]
