"""Estimate a run's memory before it starts, and choose the low-memory mode or refuse."""

import gc
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import psutil
import scipy.sparse as sp
import torch

from common.errors import Unavailable, UserError, note
from engine import devices
from engine.inputs import Inputs

T = TypeVar("T")
MODES = ("auto", "fast", "low")
GIB = 2**30
STACKS = ("mlp", "gcn", "sage", "gin", "jaccard")  # the networks that have a low-memory mode
LARGE = 1 << 23  # entries of a hidden layer from which that mode is also the faster one on a CPU
GPU_MARGIN = 1.2  # for the gaps between the allocator's blocks, and what `estimate` does not count
GPU_WORKSPACE = GIB // 2  # of cuBLAS and cuSPARSE, and the low-memory mode's blocks


class OutOfMemory(UserError):
    """An allocation failed, whatever the estimate said."""


def estimate(g: Inputs, networks: Sequence[str], s: Any, low: bool) -> int:
    """Bytes beyond the loaded graph, counted in float32 arrays. docs/speed.md has measured peaks."""
    entries, x = g.graph.adj.nnz + g.nodes, g.graph.x
    hidden, logits = g.nodes * s.hidden, g.nodes * g.classes
    floats = 3 * entries  # Â, and the slices that receptive fields take of it
    floats += x.size * (5 if sp.issparse(x) else 1 + (g.device.type != "cpu"))  # sparse: its non-zeros
    kept, passing = 0.0, 0.0  # activations that wait for the backward pass; those that come and go
    for name in networks:
        floats += 7 * s.hidden * (g.features + s.hidden * getattr(s, "layers", 2))  # weights, Adam, the best
        if name == "dagcn":
            floats += g.nodes * (8 * s.neighbours + 4 * s.rank) + 7 * 3 * g.features * s.cvae_hidden
            floats += x.shape[0] * x.shape[1] * (s.draws + 6) * (s.vng and s.virtual == "dense")
            stored, temporary = 12 * hidden + 16 * logits, 8.0 * hidden
        elif name == "tutor":  # P, and the features scaled twice more while it is built
            floats += 4 * entries + 16 * g.nodes * s.neighbours + 2 * x.size + 2 * g.features * s.hidden
            stored, temporary = 3 * hidden + 12 * logits, 5.0 * hidden
        elif name in STACKS:
            depth = s.layers**2 - 1 if name == "gin" else s.layers - 1
            stored = depth * hidden * (1.25 if low else 1 + s.batch_norm) + 2 * logits
            temporary = hidden * ((1 if low else 3) + (name == "sage"))
            floats += 3 * entries * (name == "sage")  # D^-1 A is not its own transpose
            if name == "mlp":  # trains on its own rows; all nodes pass through it only at the end
                stored, temporary = stored * len(g.train) / g.nodes, hidden * (2 if low else 3)
            floats += (5 * entries + 2 * x.size) * (name == "jaccard")  # the pruned graph and its inputs
        elif name.startswith("moe-"):  # a mixture's output is n times as wide until the gates have summed it
            wide = s.moe_experts * ((s.layers - 2) * hidden if s.layers > 2 else logits)
            floats += 7 * s.moe_experts * s.hidden * (s.layers * s.hidden + g.features * (s.layers == 1))
            floats += 3 * entries * (name == "moe-sage")
            stored = (3 + s.batch_norm) * (s.layers - 1) * hidden + wide + 12 * s.moe_experts * g.nodes
            temporary = 2 * hidden + 2 * s.moe_experts * (hidden if s.layers > 2 else logits)
        elif name == "adagcn":  # one stage trains at a time, perhaps on its rows of the dense Â^l X
            floats += s.hops * s.hidden * (2 * g.features + s.hidden * s.layers)
            dense = (len(g.train) * (2 if s.input_dropout else 1) + len(g.val)) * g.features
            stored = s.layers * hidden + 2 * (s.hops + 1) * logits
            temporary = 3 * hidden + (
                dense if s.input_dropout else min(dense, 16 * (x.size + s.hops * entries))
            )
        elif name == "grand":  # all views at once
            dense = g.nodes * g.features * (s.propagate == "features")
            dropped = x.size * (1 + sp.issparse(x)) * bool(s.input_dropout)
            first = max(dense * (1 + 2 * s.batch_norm), dropped)
            stored = s.views * ((s.layers + s.batch_norm) * hidden + 4 * logits + first) + dense
            temporary = 3 * s.views * max(hidden, dense)
        elif name.startswith("pyg:"):  # dense features, and a message as wide as a layer for every edge
            floats += g.nodes * g.features * (sp.issparse(x) + bool(s.input_dropout))
            stored, temporary = 3 * s.layers * hidden, 2 * entries * s.hidden
        elif name == "deep":  # a block keeps its input, Â h, and what its norm and its dropout give
            stored, temporary = (4 * s.layers + 2) * hidden + 2 * logits, 3 * hidden
        elif name == "aero":  # H and S of every hop, and a few numbers for each edge
            stored, temporary = (s.hops + 2) * (2 * hidden + 5 * entries), 8 * hidden + 16 * entries
        else:
            stored = 3 * s.layers * hidden + (s.hops + 4) * logits * (1 + 2 * (name in ("dagnn", "gpr")))
            stored += (14 + 3 * (s.layers + s.hops)) * entries * (name == "gcn-lpa")
            stored += 10 * s.layers * s.heads * entries * (name == "gat")
            temporary = 3 * hidden
        kept, passing = kept + stored, max(passing, temporary)
    counted = 4 * (floats + kept + passing)
    return int(GPU_MARGIN * counted + GPU_WORKSPACE if g.device.type == "cuda" else counted)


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


def plan(g: Inputs, networks: Sequence[str], s: Any, mode: str = "auto") -> None:
    """Set `g.low_memory`. A named mode is obeyed whatever the estimate says."""
    g.low_memory = mode == "low"
    if mode != "auto":
        return
    fast, low, free = estimate(g, networks, s, False), estimate(g, networks, s, True), available(g.device)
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


def retrying(attempt: Callable[[str], T], networks: Sequence[str], device: torch.device, mode: str) -> T:
    """`attempt(mode)`. If `auto` runs out of memory, and a network has the mode, then `attempt("low")`."""
    try:
        with advising(device, mode):
            return attempt(mode)
    except OutOfMemory as error:
        line = str(error)
    release()  # only here, past the `except`, is the traceback gone, whose frames hold the attempt's tensors
    if mode != "auto" or not set(networks) & set(STACKS):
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
