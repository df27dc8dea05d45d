"""Estimate a run's memory before it starts, and choose the low-memory mode or refuse.

No network is known here. Each is run on two small likenesses of the graph, and the arrays that it holds are
scaled up. One that cannot be tried so defines `floats_needed(g, s)`, a static method.
"""

import gc
import resource
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import scipy.sparse as sp
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from common.errors import Unavailable, UserError, note
from data.graph import Graph, adjacency, listed_edges
from engine import devices, ops
from engine.inputs import Inputs
from engine.network import Builder

T = TypeVar("T")
MODES = ("auto", "fast", "low")
GIB = 2**30
SAMPLE = 251  # nodes of a likeness; a prime, so that no weight matrix has the size of its arrays
ROOMY = 4  # a network is not measured if this many times its ceiling is free
LARGE = 1 << 23  # entries of a hidden layer from which the low-memory mode is also the faster one on a CPU
GPU_MARGIN = 1.2  # for the gaps between the allocator's blocks, and what `estimate` does not count
GPU_WORKSPACE = GIB // 2  # of cuBLAS and cuSPARSE, and the low-memory mode's blocks


class OutOfMemory(UserError):
    """An allocation failed, whatever the estimate said."""


def estimate(g: Inputs, networks: Sequence[Builder], s: Any, low: bool) -> int:
    """Bytes beyond the loaded graph, in the low-memory mode or not. docs/speed.md has measured peaks."""
    return estimates(g, networks, s)[low]


def estimates(g: Inputs, networks: Sequence[Builder], s: Any) -> list[int]:
    """In the fast and the low-memory mode. A run that is far from the limit gets only a loose ceiling."""
    entries, x, free = g.graph.adj.nnz + g.nodes, g.graph.x, available(g.device)
    kept, passing = np.zeros(2), np.zeros(2)  # what waits for the backward pass, and what comes and goes
    kept += 4 * (3 * entries + 3 * x.size * sp.issparse(x))  # operators on the host, and transposes
    for network in networks:
        if hasattr(network, "floats_needed"):
            kept += 4 * (network.floats_needed(g, s) + x.size * (2 if sp.issparse(x) else 1))
            continue
        weights = 28 * s.hidden * (g.features + s.hidden * (s.layers - 2))  # with Adam's state, and the best
        ceiling = weights + 32 * g.nodes * g.features + 160 * s.layers * entries * s.hidden
        if weights > free or (ROOMY * ceiling < free and g.nodes * s.hidden < LARGE):
            kept += ceiling
            continue
        with suppress(Exception):  # it serves this graph alone, or has a fault that training will report
            own_kept, own_passing = measured(g, network, s)
            kept, passing = kept + own_kept, np.maximum(passing, own_passing)
    return [
        int(GPU_MARGIN * size + GPU_WORKSPACE if g.device.type == "cuda" else size) for size in kept + passing
    ]


def measured(g: Inputs, network: Builder, s: Any) -> tuple[np.ndarray, np.ndarray]:
    """(2,) each, fast and low: the bytes that a step holds, and those of the arrays that pass through it."""
    small, double = likeness(g, 1), likeness(g, 2)
    held, largest, calls = np.zeros(2), np.zeros(2), []
    for mode, low in enumerate((False, True)):
        less, freed_less = step(small, network, s, low, g.device)
        more, freed = step(double, network, s, low, g.device)
        held[mode] = less + max(more - less, 0) * (g.nodes / small.nodes - 1)
        largest[mode] = max(set(freed) - set(freed_less), default=0) * g.nodes / double.nodes
        calls.append(len(freed))
    has_low_mode = calls[0] != calls[1]
    return held, largest * [3, 2 if has_low_mode else 3]


def likeness(g: Inputs, copies: int) -> Graph:
    """Copies of a small regular graph with g's mean degree, features, classes and share of training nodes."""
    reach = round(g.graph.adj.nnz / g.nodes / 2)  # node i is joined to i ± 1, ..., i ± reach
    nodes = max(SAMPLE, 2 * reach + 1)
    own = np.tile(np.arange(nodes), copies)  # each node's number within its copy
    source = np.arange(len(own)).repeat(reach)
    target = source - own[source] + (own[source] + np.tile(np.arange(1, reach + 1), len(own))) % nodes
    adj, x = adjacency(source, target, len(own)), g.graph.x[own * g.nodes // nodes]
    share = np.clip(len(g.train) / g.nodes, 0.02, 0.98)
    trains = np.diff(np.ceil(np.arange(nodes + 1) * share))[own] > 0  # evenly spread
    train, val = np.flatnonzero(trains), np.flatnonzero(~trains)
    edges = listed_edges(source, target, adj, 2.0 + source)
    return Graph("likeness", x, adj, own % g.classes, g.classes, train, val, listed_edges=edges)


def step(graph: Graph, network: Builder, s: Any, low: bool, device: torch.device) -> tuple[int, list[int]]:
    """The bytes held once the loss is known, and the size of each array that it and a full pass free."""
    g = Inputs(graph)
    g.low_memory = low
    with ops.seeded(0, device), torch.enable_grad():
        model, arrays = network(g, s), Arrays()
        with arrays, torch.autograd.graph.saved_tensors_hooks(lambda t: arrays.note(t.detach()), arrays.note):
            loss = model.loss(g)
            held = sum(storage.nbytes() for storage in arrays.alive.values())
            del loss
            model.eval()(g)
    return held + 6 * sum(weight.nbytes for weight in model.parameters()), list(arrays.freed)


class Arrays(TorchFunctionMode):
    """Follows the memory of each tensor that PyTorch returns."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self.freed: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.note(function(*args, **kwargs or {}))

    def note(self, result: Any) -> Any:
        for leaf in tree_leaves(result):
            is_array = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
            if is_array and id(storage := leaf.untyped_storage()) not in self.alive:
                self.alive[id(storage)] = storage
                weakref.finalize(storage, self.freed.append, storage.nbytes())
        return result


def available(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return min(psutil.virtual_memory().available, cgroup_limit() - psutil.Process().memory_info().rss)


def cgroup_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The lowest memory limit of this process's control group and those above: a container's, or Slurm's."""
    names = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: cgroup v2, and v1
    limits = [sys.maxsize]
    for line in membership.read_text().splitlines() if membership.is_file() else []:
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents) if controller in names else ():
            file = root / controller / folder / names[controller]
            if file.is_file() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def plan(g: Inputs, networks: Sequence[Builder], s: Any, mode: str = "auto") -> None:
    """Set `g.low_memory`. A named mode is obeyed whatever the estimate says."""
    g.low_memory = mode == "low"
    if mode != "auto":
        return
    (fast, low), free = estimates(g, networks, s), available(g.device)
    if low > free:
        raise Unavailable(
            f"this run needs about {low / GIB:,.1f} GiB on {g.device}, and {free / GIB:,.1f} GiB are free. "
            "Lower --hidden, or pass --memory low to try regardless."
        )
    if low < fast and fast > 0.8 * free:
        note(f"low-memory mode: about {low / GIB:.1f} GiB rather than {fast / GIB:.1f}.")
        g.low_memory = True
    elif low < fast and g.device.type == "cpu" and g.nodes * s.hidden >= LARGE:
        g.low_memory = True


@contextmanager
def advising(device: torch.device, mode: str) -> Iterator[None]:
    """Turn a failed allocation into a line that names the flag to use."""
    try:
        yield
    except RuntimeError as error:  # on a CPU, PyTorch has no class for it
        if not devices.ran_out_of_memory(error):
            raise
        advice = "Lower --hidden" if mode == "low" else "Use --memory low (GCN, SAGE), or lower --hidden"
        advice += "" if device.type == "cpu" else ", or use --device cpu"
        raise OutOfMemory(f"{device} ran out of memory. {advice}.") from None


def retrying(attempt: Callable[[str], T], networks: Sequence[Builder], device: torch.device, mode: str) -> T:
    """`attempt(mode)`. If `auto` runs out of memory, and a network may have that mode, `attempt("low")`."""
    try:
        with advising(device, mode):
            return attempt(mode)
    except OutOfMemory as error:
        line = str(error)
    release()  # only here, past the `except`, is the traceback gone, whose frames hold the attempt's tensors
    if mode != "auto" or all(hasattr(network, "floats_needed") for network in networks):
        raise OutOfMemory(line)
    note(f"{device} ran out of memory: trying again in low-memory mode.")
    return retrying(attempt, networks, device, "low")


def release() -> None:
    """Give a GPU back the memory of all tensors that can no longer be reached."""
    gc.collect()
    torch.cuda.empty_cache()


def peak(device: torch.device) -> int:
    """The most bytes that this process has held so far: on the GPU if it uses one."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if (status := Path("/proc/self/status")).is_file():  # unlike getrusage, this leaves out a parent's peak
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
