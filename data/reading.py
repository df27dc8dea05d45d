"""What every reader shares: one-line failures, pickles behind an allow-list, and checks on arrays."""

import collections
import io
import pickle
import pickletools
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import scipy.sparse as sp

from common.errors import UserError
from data.graph import UNLABELLED, Graph, adjacency, feature_matrix
from data.splits import Split

Parsed = tuple[Graph, list[Split]]  # a graph with no split yet, and those shipped with it


@contextmanager
def reading(path: object, fix: str = "Correct the file, or get a fresh copy") -> Iterator[None]:
    """Report whatever goes wrong inside as a fault of this file. Parsers fail in too many ways to list."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
        cause = " ".join(cause.split())[:400].rstrip(".")
        raise UserError(f"cannot read {path}: {cause}. {fix}.") from None


def long_storage(saved: bytes) -> np.ndarray:
    """A pickled tensor's numbers. Before them come five small pickles, which are not run, and a length."""
    file = io.BytesIO(saved)
    if "torch LongStorage" not in [argument for _ in range(5) for _, argument, _ in pickletools.genops(file)]:
        raise pickle.UnpicklingError("it holds a tensor that is not of int64")
    return np.frombuffer(saved, "<i8", offset=file.tell() + 8)


def vector(storage: np.ndarray, offset: int, shape: tuple[int], strides: tuple[int], *_: Any) -> np.ndarray:
    (length,), (stride,) = shape, strides
    return storage[offset::stride][:length]


REBUILD_ARRAY = np.empty(0).__reduce__()[0]  # its module differs between NumPy 1 and 2
ALLOWED = {
    "__builtin__.list": list,
    "collections.defaultdict": collections.defaultdict,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    "numpy.core.multiarray._reconstruct": REBUILD_ARRAY,
    "numpy._core.multiarray._reconstruct": REBUILD_ARRAY,
    "scipy.sparse.csr.csr_matrix": sp.csr_matrix,
    # What a snapshot holds.
    "data.graph.Graph": Graph,
    "scipy.sparse._csr.csr_array": sp.csr_array,
    "numpy._core.numeric._frombuffer": np.empty(0).__reduce_ex__(5)[0],
    # LINKX's loader also accepts split files that hold tensors. They are read here without torch.
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v2": vector,
    "torch.storage._load_from_bytes": long_storage,
}


class Unread:
    """Stands for an object in a pickle, so that none of its code runs. It keeps only named attributes."""

    def __init__(self, *arguments: object):
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are unpickled")
        return ALLOWED[f"{module}.{name}"]


def unpickle(file: IO[bytes], buffers: Iterable[Any] = ()) -> Any:
    try:
        return ArraysOnly(file, encoding="latin1", buffers=buffers).load()
    except MemoryError:  # sound files are small: a length in this one is damaged
        raise pickle.UnpicklingError("it asks for more memory than there is") from None


def pickled_npy(path: Path) -> Any:
    """An object array saved by `numpy.save`: a header, then a pickle."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        return unpickle(file)


def load_mat(path: Path) -> dict[str, Any]:
    """Read a .mat file in a process of its own, since a damaged file can crash SciPy's reader."""
    from scipy.io import loadmat  # slow to import

    with ProcessPoolExecutor(1, get_context("fork")) as subprocess:
        try:
            return subprocess.submit(loadmat, path).result()
        except BrokenProcessPool:
            raise ValueError("it is damaged") from None


def member(bundle: zipfile.ZipFile, name: str) -> str:
    """The entry with this file name, in whichever folder."""
    wanted = PurePosixPath(name).name
    for entry in bundle.namelist():
        if PurePosixPath(entry).name == wanted:
            return entry
    raise ValueError(f"it holds no {wanted}")


def integers(values: Any, what: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind in "iu":
        return values
    if values.dtype.kind not in "bf" or not (np.abs(values) < 2.0**53).all() or (values % 1).any():
        raise ValueError(f"{what} must be whole numbers")
    return values.astype(np.int64)


def node_numbers(values: Any, nodes: int, what: str) -> np.ndarray:
    values = integers(values, what)
    if values.size and not 0 <= values.min() <= values.max() < nodes:
        wrong = values.min() if values.min() < 0 else values.max()
        raise ValueError(f"{what} name node {wrong}, but the nodes are numbered 0 to {nodes - 1}")
    return values


def edge_list(matrix: Any, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Entry (i, j) of a stored adjacency matrix is an edge from i to j. Weights are dropped."""
    if matrix.shape != (nodes, nodes):
        raise ValueError(f"the adjacency matrix has shape {matrix.shape}, but there are {nodes} labels")
    if sp.issparse(matrix):
        matrix.check_format(full_check=True)
    return matrix.nonzero()


def checked_labels(labels: Any) -> np.ndarray:
    """Classes 0..C-1, with negative and NaN labels unlabelled."""
    labels = np.squeeze(labels)
    y = integers(np.where(labels >= 0, labels, np.float64(UNLABELLED)), "labels")
    classes = np.unique(y[y != UNLABELLED])
    if y.ndim != 1 or len(classes) < 2 or classes[-1] != len(classes) - 1:
        raise ValueError("each node must have one label, of two or more classes that count from 0")
    return y


def checked_features(x: Any, nodes: int) -> np.ndarray | sp.csr_array:
    if x.ndim != 2 or x.shape[0] != nodes or x.shape[1] == 0:
        raise ValueError(f"the features have shape {x.shape}, but there are {nodes} labels")
    if x.dtype.kind not in "biuf":
        raise ValueError("the features must be numbers")
    with np.errstate(over="ignore"):
        x = feature_matrix(x)
    if not np.isfinite(x.data if sp.issparse(x) else x).all():
        raise ValueError("the features hold a missing or infinite value")
    return x


def checked_split(parts: Iterable[Any], y: np.ndarray) -> Split:
    """Three lists of node numbers as a split. Unlabelled nodes can be neither trained on nor scored."""
    lists = [np.sort(node_numbers(part, len(y), "the splits").astype(np.int64).ravel()) for part in parts]
    counts = np.bincount(np.concatenate(lists), minlength=1)
    if counts.max() > 1:
        raise ValueError(f"node {counts.argmax()} is listed twice in one train / validation / test split")
    train, val, test = (part[y[part] != UNLABELLED] for part in lists)
    if not len(train):
        raise ValueError("a split has no labelled training node")
    return train, val, test


def assemble(
    name: str, x: Any, edges: Any, labels: Any, shipped: Iterable[Any] = (), directed: bool = False
) -> Parsed:
    """Check raw arrays and make them a graph. `edges` is (sources, targets). Call it inside `reading`."""
    y = checked_labels(labels)
    source, target = (node_numbers(ends, len(y), "the edges") for ends in edges)
    adj = adjacency(source, target, len(y), directed)
    graph = Graph(name, checked_features(x, len(y)), adj, y, int(y.max()) + 1, directed=directed)
    return graph, [checked_split(parts, y) for parts in shipped]
