"""With CUDA_GRAPHS=1, a GPU replays a step's kernels in one launch. It is untried on a GPU, so opt-in.

A replay runs none of the step's Python. So a step is captured only if two calls in a row ran the same
operations on the same arrays, with nothing from the host, and only while the model's attributes stay put.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from common.errors import note_once
from engine.inputs import Inputs

MOST_NODES = 50_000  # beyond these, launches cost little, and a capture's own pool of memory much
WARM_UP = 3  # ordinary calls: one that fills the caches, and two to compare
replays = 0  # so far, for a benchmark to tell whether a step was captured


def replayed(step: Callable[[], Any], model: nn.Module, g: Inputs) -> Callable[[], Any]:
    """`step`, or the same by replay. Each call may overwrite the tensors that the last one returned."""
    if os.environ.get("CUDA_GRAPHS") != "1" or g.device.type != "cuda" or g.nodes > MOST_NODES:
        return step
    return Replay(step, model, g.device)


class Trace(TorchDispatchMode):
    """The operations of a block, backward pass included, with the origin of each argument."""

    def __init__(self, device: torch.device):
        super().__init__()
        self.device, self.fault = device, ""
        self.calls: list[Any] = []
        self.origins = WeakIdKeyDictionary()
        self.inputs: list[Tensor] = []  # kept alive, since a replay reads their addresses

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
        self.stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self.traces: list[Trace] = []
        self.held: list[Any] = []
        self.graph: Any = None
        self.out: Any = None
        self.refused = False

    def __call__(self) -> Any:
        global replays
        if not self.refused and (fault := self.prepare()):
            note_once(f"CUDA_GRAPHS: a step runs without a graph, because {fault}.")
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
        usual = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream), Trace(self.device) as trace:
            out = self.step()
        usual.wait_stream(self.stream)
        self.traces.append(trace)
        return out

    def capture(self) -> str:
        """Record the kernels and run none, so that a failure leaves the weights alone. Returns any fault."""
        generator = torch.cuda.default_generators[self.stream.device.index]
        spare, graph = generator.clone_state(), torch.cuda.CUDAGraph()
        try:  # torch.cuda.graph does not leave its stream if it fails
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, stream=self.stream):
                self.out = self.step()
        except RuntimeError as error:
            generator.graphsafe_set_state(spare)  # the old state may believe that it is still captured
            return "its capture failed: " + str(error).partition("\n")[0].rstrip(".")
        self.graph = graph
        return ""
