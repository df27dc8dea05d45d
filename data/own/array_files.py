"""Files of arrays, each as a dict by the names that it uses: .npz, .pt, .mat, and two kinds of folder."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError
from data import linkx, npz, ogbn
from data.own.files import unknown_format
from data.own.limits import bounded_blocks, check_archive, check_unpacked
from data.own.summary import listed
from data.reading import Unread, load_mat, node_numbers

UNREAD_CLASSES = [
    *(f"torch_geometric.data.data.{name}" for name in ("Data", "DataEdgeAttr", "DataTensorAttr")),
    *(f"torch_geometric.data.storage.{name}" for name in ("GlobalStorage", "AttrType")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *("numpy.ndarray", "numpy.dtype"),
]


def read(path: Path, kind: str, parts: list[Path]) -> dict[str, Any]:
    """The arrays at `path`, whose format and parts `files.find` gave. Call it inside `reading`."""
    if kind == "ogb":
        return read_ogb(path, parts)
    if kind == "graphsaint":
        check_archive(parts[0])
        return npz.graphsaint_arrays(*parts)
    return {"mat": read_mat, "pt": read_pt, "zip": read_zip}[kind](path)


def read_zip(path: Path) -> dict[str, Any]:
    names = check_archive(path)
    if any(name.endswith("/data.pkl") for name in names):
        return read_pt(path)
    if not any(name.endswith(".npy") for name in names):
        kind = "an Excel workbook" if "xl/workbook.xml" in names else "a zip archive (unpack it)"
        raise unknown_format(path, f"{kind} that holds {listed(names, 4) or 'nothing'}")
    return npz.load(path)


def read_mat(path: Path) -> dict[str, Any]:
    arrays = {key: value for key, value in load_mat(path).items() if not key.startswith("__")}
    if "local_info" in arrays:
        arrays["x"], arrays["y"] = linkx.facebook_columns(arrays.pop("local_info"))
    # MATLAB has no vectors, only matrices of one row.
    return {key: a[0] if isinstance(a, np.ndarray) and len(a) == 1 else a for key, a in arrays.items()}


def read_pt(path: Path) -> dict[str, Any]:
    """A PyG `Data`, its `to_dict()`, or the file that a dataset of one graph keeps in processed/."""
    import torch

    allowed: list[Any] = [(Unread, name) for name in UNREAD_CLASSES]
    allowed.append((lambda factory: {}, "collections.defaultdict"))  # PyG caches its attributes' kinds in one
    before = torch.serialization.get_safe_globals()  # importing PyG allows classes of its own choice
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a {refused[1][:80]}" if refused else "is damaged, or has a pickle_protocol above 3"
        raise UserError(
            f"{path} {cause}, and only tensors are unpickled. Save one homogeneous graph with "
            "torch.save({'x': data.x, 'edge_index': data.edge_index, 'y': data.y}, path), and any masks."
        ) from None
    finally:
        torch.serialization.add_safe_globals(before)
    if isinstance(content, tuple | list):
        content, slices = [*content, None][:2]
        if slices is not None and not (isinstance(slices, dict) and {*map(len, slices.values())} <= {2}):
            raise unknown_format(path, "several graphs or arrays without names, not one PyG graph")
    for attribute in ("_store", "_mapping"):
        content = getattr(content, "__dict__", {}).get(attribute, content)
    if isinstance(content, torch.Tensor):
        raise unknown_format(path, f"one tensor of shape {tuple(content.shape)}")
    arrays = content if isinstance(content, dict) else vars(content)
    dense = [value for value in arrays.values() if getattr(value, "layout", None) == torch.strided]
    check_unpacked(sum(tensor.nbytes for tensor in dense), path.stat().st_size, path)  # a view can be huge
    return {str(key): value for key, value in arrays.items()}


def read_ogb(folder: Path, files: list[Path]) -> dict[str, Any]:
    """raw/{edge,node-feat,node-label}.csv.gz, and a split for each split/*/{train,valid,test}.csv.gz."""
    for file in files:
        sum(map(len, bounded_blocks(file)))  # refuses a file that unpacks beyond the limits
    x, labels, edges = ogbn.read_raw(folder / "raw", np.float64)
    arrays = {"x": x, "y": labels, "edges": edges}
    for number, split in enumerate(sorted(path for path in folder.glob("split/*") if path.is_dir())):
        for part in ogbn.PARTS:
            if part != "valid" or ogbn.holds(split, part):
                nodes = node_numbers(ogbn.table(split, part, np.int64), len(x), "the splits")
                arrays[f"{part}_idx_{number}"] = nodes.ravel()
    return arrays
