"""A GPU replays a step's kernels in one launch, since a small graph's epoch is bound by launches.

A replay runs none of the step's Python, so it would miss an edit such as a loss that starts at epoch 50. By
default only the code in replayable.txt is replayed; CUDA_GRAPHS=1 or 0 overrules that. Even then, a step is
captured only if two calls in a row ran the same operations on the same arrays, with nothing from the host,
and only while the model's attributes stay put.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from common import fingerprint
from common.errors import note_once
from engine import side_by_side

KNOWN = Path(__file__).with_name("replayable.txt")  # the fingerprints of the methods as we ship them
MOST_NODES = 50_000  # beyond these, launches cost little, and a capture's own pool of memory much
WARM_UP = 3  # ordinary calls: one that fills the caches, and two to compare

in_force = ContextVar("in_force", default=False)
last_graphs: dict[Any, Any] = {}  # by stream. The next capture there shares this one's memory
replays = 0  # so far, for a check to tell whether a step was captured


def serve(code: Callable[[], str], device: torch.device, nodes: int) -> bool:
    """Is a run to be replayed? `code()` is its fingerprint."""
    if device.type != "cuda" or nodes > MOST_NODES:
        return False
    if asked := os.environ.get("CUDA_GRAPHS"):
        return asked == "1"
    script = fingerprint.running_script()  # a notebook's patches cannot be seen
    is_unpatched = script.endswith(".py") and not fingerprint.patches_the_project(Path(script))
    if is_unpatched and code() in KNOWN.read_text(encoding="utf-8").split():
        return True
    note_once("this code may be edited, so it runs without CUDA graphs. See CUDA_GRAPHS=1 in docs/gpu.md.")
    return False


@contextmanager
def using(wanted: bool) -> Iterator[None]:
    token = in_force.set(wanted)
    try:
        yield
    finally:
        in_force.reset(token)


def replayed(step: Callable[[], Any], model: nn.Module, device: torch.device) -> Callable[[], Any]:
    """`step`, or the same by replay. Each call may overwrite the tensors that the last one returned."""
    return Replay(step, model, device) if in_force.get() else step


class Trace(TorchDispatchMode):
    """The operations of a block, backward pass included, with the origin of each argument."""

    def __init__(self, device: torch.device):
        super().__init__()
        self.device, self.fault = device, ""
        self.calls: list[Any] = []
        self.origins = WeakIdKeyDictionary()
        self.inputs: list[Tensor] = []  # kept alive, since a replay reads their addresses

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes longer than most runs

    def origin(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self.origins:
            self.origins[value] = ("input", id(value))
            self.inputs.append(value)
        return self.origins[value]

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs))
        self.calls.append((operation, *map(self.origin, given)))
        out = operation(*args, **kwargs or {})
        made = [leaf for leaf in tree_leaves(out) if isinstance(leaf, Tensor)]
        for place, tensor in enumerate(made):
            self.origins.setdefault(tensor, (len(self.calls), place))
        tensors = made + [leaf for leaf in given if isinstance(leaf, Tensor)]
        if any(tensor.device.type != self.device.type for tensor in tensors) or waits(operation, tensors):
            self.fault = self.fault or f"{operation} involves the host"
        return out


def waits(operation: Any, tensors: list[Tensor]) -> bool:
    """Must the host read a value, or the size of the result?"""
    if operation is torch.ops.aten.index.Tensor:  # its size is unknown only under a mask
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors)
    return (
        torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags
    )


class Replay:
    def __init__(self, step: Callable[[], Any], model: nn.Module, device: torch.device):
        self.step, self.modules, self.device = step, list(model.modules()), device
        self.stream = torch.cuda.current_stream(device)
        if self.stream == torch.cuda.default_stream(device):  # which cannot be captured
            self.stream = side_by_side.stream_of(device, 0)
        self.traces: list[Trace] = []
        self.held: list[Any] = []
        self.graph: Any = None
        self.out: Any = None
        self.refused = False

    def __call__(self) -> Any:
        global replays
        if not self.refused and (fault := self.prepare()):
            note_once(f"a step runs without a CUDA graph, because {fault}.")
            self.refused, self.graph, self.out = True, None, None
        if self.refused:
            return self.step()
        if self.graph is None:
            return self.warm_up()
        self.graph.replay()
        replays += 1
        return self.out

    def prepare(self) -> str:
        """Capture if it is time to. Returns what rules a replay out, if anything does."""
        tables = (table for part in self.modules for table in (vars(part), part._parameters, part._buffers))
        before, self.held = self.held, [value for table in tables for value in table.values()]
        if len(self.traces) > 1 and list(map(id, before)) != list(map(id, self.held)):
            return "an attribute of the model changes"
        if self.graph is not None or len(self.traces) < WARM_UP:
            return ""
        *_, earlier, last = self.traces
        if earlier.calls != last.calls and not last.fault:
            return "its operations or their arguments change"
        return last.fault or self.capture()

    def warm_up(self) -> Any:
        usual, trace = torch.cuda.current_stream(self.device), Trace(self.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream), trace if self.traces else nullcontext():
            out = self.step()
        usual.wait_stream(self.stream)
        self.traces.append(trace)
        self.out = tree_map_only(Tensor, torch.empty_like, out)  # where no other graph writes
        return out

    def capture(self) -> str:
        """Record the kernels and run none, so that a failure leaves the weights alone. Returns any fault."""
        generator = torch.cuda.default_generators[self.stream.device_index]
        spare, graph, last = (
            generator.clone_state(),
            torch.cuda.CUDAGraph(),
            last_graphs.pop(self.stream, None),
        )
        usual = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(usual)  # a capture begins by resetting the random offset, which replays read
        try:
            with torch.cuda.stream(self.stream), capturing(graph, last):
                for kept, new in zip(tree_leaves(self.out), tree_leaves(self.step()), strict=True):
                    if isinstance(kept, Tensor):
                        kept.copy_(new)
        except RuntimeError as error:
            generator.graphsafe_set_state(spare)  # the old state may believe that it is still captured
            return "its capture failed: " + str(error).partition("\n")[0].rstrip(".")
        usual.wait_stream(self.stream)
        self.graph = last_graphs[self.stream] = graph
        return ""


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, last: torch.cuda.CUDAGraph | None) -> Iterator[None]:
    """As `torch.cuda.graph`, which would wait for the other lanes and empty the allocator's cache."""
    gc.disable()  # destroying an old graph would spoil the capture
    # cuBLAS then takes a workspace from the pool. Any graph's end frees its usual one (PyTorch issue 193402).
    torch._C._cuda_clearCublasWorkspaces()
    try:
        graph.capture_begin(pool=last.pool() if last else None)
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        gc.enable()


class Keeper:
    """Keeps a phase's best weights without asking the host, which can then queue many epochs ahead."""

    def __init__(self, weights: list[Tensor], kept: list[Tensor], key: tuple[float, float], by_score: bool):
        self.weights, self.kept, self.by_score = weights, kept, by_score
        device = weights[0].device
        self.best_key = torch.stack([torch.full((), part, device=device) for part in key])
        self.figures = torch.empty(3, device=device)
        self.keep = replayed(self.keep_if_better, nn.Module(), device)

    def __call__(self, figures: Tensor) -> None:
        """`figures` are the training loss, and the validation loss and score."""
        self.figures.copy_(figures)
        self.keep()

    def keep_if_better(self) -> None:
        _, loss, score = self.figures
        key = torch.stack([score, -loss] if self.by_score else [-loss, score])
        above = key > self.best_key
        better = torch.where(key[0] == self.best_key[0], above[1], above[0])
        for kept, new in zip([self.best_key, *self.kept], [key, *self.weights], strict=True):
            torch.where(better, new, kept, out=kept)
