"""The native back end of engine/ops.py beside torch_sparse and torch_scatter: `python bench.py backend`."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.contenders import describe
from benchmarks.timing import Rows, difference, in_turn, timer
from benchmarks.training import ARXIV
from common.errors import Unavailable
from engine import ops
from engine.inputs import Inputs

BACKENDS = ("native", "torch_sparse")
WIDTHS = (8, 16, 64, 256)


def operations(matrix: ops.Sparse) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    device = matrix.values.device
    for width in WIDTHS:
        dense = torch.randn(matrix.shape[1], width, device=device)
        yield f"sparse product, width {width}", partial(ops.multiply, matrix, dense)
    scores = torch.randn_like(matrix.values)
    for reduce in ("sum", "max"):
        yield f"segment {reduce}", partial(ops.segment, scores, matrix.pattern, reduce)
    yield "segment softmax", partial(ops.segment_softmax, scores, matrix.pattern)


def on_backend(name: str, operation: Callable[[], Tensor]) -> Tensor:
    ops.use(name)
    return operation()


def run(args: Namespace) -> Rows:
    if ops.use("torch_sparse") != "torch_sparse":
        raise Unavailable("this case needs torch_sparse and torch_scatter: docs/install.md has the command.")
    torch.manual_seed(0)
    g, rows = Inputs(ARXIV.times(args.scale).graph(), args.device), []
    for title, operation in operations(g.operator()):
        work = {name: partial(on_backend, name, operation) for name in BACKENDS}
        native, other = (work[name]().cpu().numpy() for name in BACKENDS)
        gap = difference(other, native, f"the back ends' results for {title}")
        contenders = in_turn({name: timer(work[name], g.device) for name in BACKENDS}, args.rounds or 7)
        rows.append({"title": title, **describe(g.graph), "contenders": contenders, "difference": gap})
    ops.use(args.backend)
    return rows
