"""The kernels that every model stands on: sparse products, segment softmax and dropout.

Nothing here makes an array of edges x width. This is the only importer of torch_sparse and torch_scatter.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from common.errors import UserError, note
from engine.precision import BF16

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")

BACKENDS = ("auto", "native", "torch_sparse")
backend = "native"
MOST_DENSE = 1 << 29  # entries of a Sparse that is made dense unasked


def use(name: str) -> str:
    """Choose the back end, and return the one in force. `auto` is native, which is the faster."""
    global backend
    backend = "native"
    if name == "torch_sparse":
        try:
            import torch_scatter  # noqa: F401
            import torch_sparse  # noqa: F401
        except Exception as error:  # a build for another torch raises OSError, RuntimeError and more
            reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
            note(f"torch_sparse cannot be used ({reason}): using the native back end. See docs/install.md.")
        else:
            backend = name
    return backend


def tensor(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from a random stream of its own, and leave the run's where it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


class Pattern:
    """Where a CSR matrix has entries. What is derived from that is computed once, on the host."""

    weights: Tensor | None = None  # of the entries in a softmax, while an attack relaxes the edges

    def __init__(self, indptr: np.ndarray, indices: np.ndarray, shape: tuple[int, int], device: torch.device):
        self.host = indptr.astype(np.int32, copy=False), indices.astype(np.int32, copy=False)
        self.indptr, self.columns = (tensor(array, device) for array in self.host)
        self.shape, self.device = shape, device
        self.repeats: dict[int, Pattern] = {}

    @cached_property
    def rows(self) -> Tensor:
        """(entries,) the row of each entry."""
        return tensor(np.arange(self.shape[0], dtype=np.int32).repeat(np.diff(self.host[0])), self.device)

    @cached_property
    def transposed(self) -> tuple[Pattern, Tensor]:
        """The transpose's pattern, and the place here of each of its entries."""
        indptr, indices = self.host
        order = sp.csr_array((np.arange(len(indices), dtype=np.int32), indices, indptr), self.shape).tocsc()
        pattern = Pattern(order.indptr, order.indices, self.shape[::-1], self.device)
        return pattern, tensor(order.data, self.device)

    @cached_property
    def long(self) -> tuple[Tensor, Tensor]:
        return self.indptr.long(), self.columns.long()

    def repeated(self, copies: int) -> Pattern:
        """Copies along a diagonal, so that one product serves all of attention's heads."""
        if copies == 1:
            return self
        if copies not in self.repeats:
            (indptr, indices), shift = self.host, np.arange(copies)[:, None]
            starts = np.append(indptr[:-1] + shift * len(indices), copies * len(indices))
            shape = (copies * self.shape[0], copies * self.shape[1])
            self.repeats[copies] = Pattern(
                starts, (indices + shift * self.shape[1]).ravel(), shape, self.device
            )
        self.repeats[copies].weights = None if self.weights is None else self.weights.repeat(copies)
        return self.repeats[copies]


class Sparse:
    """A CSR matrix. `matrix @ dense` is differentiable in `dense` and in `matrix.values`.

    It stays sparse through that and through `dropout`. Any other use, as of a tensor, gets its dense copy.
    """

    def __init__(self, pattern: Pattern, values: Tensor, symmetric: bool = False):
        self.pattern, self.values, self.shape, self.symmetric = pattern, values, pattern.shape, symmetric

    @staticmethod
    def of(matrix: sp.csr_array, device: torch.device, symmetric: bool = False) -> Sparse:
        pattern = Pattern(matrix.indptr, matrix.indices, matrix.shape, device)
        return Sparse(pattern, tensor(matrix.data, device), symmetric)

    def with_values(self, values: Tensor) -> Sparse:
        return Sparse(self.pattern, values)

    @cached_property
    def T(self) -> Sparse:
        """For the backward pass, which PyTorch would otherwise transpose for at every step."""
        if self.symmetric:
            return Sparse(self.pattern, self.values.detach())
        pattern, order = self.pattern.transposed
        return Sparse(pattern, self.values.detach().index_select(0, order))

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def rounded(self) -> Sparse:
        """In bf16, which is how it meets a bf16 array."""
        return Sparse(self.pattern, self.values.to(BF16), self.symmetric)

    @cached_property
    def csr(self) -> Tensor:
        parts = self.pattern.indptr, self.pattern.columns, self.values.detach()
        return torch.sparse_csr_tensor(*parts, self.shape, check_invariants=False)

    def dense(self) -> Tensor:
        place = self.pattern.rows.long(), self.pattern.columns.long()
        return self.values.new_zeros(self.shape).index_put_(place, self.values)

    def __matmul__(self, other: Matrix) -> Tensor:
        dense = as_tensor(other)
        if dense.dtype == BF16 != self.dtype:
            return self.rounded @ dense
        if torch.is_grad_enabled() and (dense.requires_grad or self.values.requires_grad):
            return Product.apply(self.values, dense, self)
        return multiply(self, dense)

    @cached_property
    def dense_copy(self) -> Tensor:
        if math.prod(self.shape) > MOST_DENSE:
            raise UserError(
                f"a model uses a sparse {self.shape[0]:,} x {self.shape[1]:,} matrix as a dense one. Only "
                "`matrix @ dense` and `dropout` keep it sparse: use those, or call its .dense() regardless."
            )
        return self.dense()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Sparse, as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") or not hasattr(Tensor, name):  # a change in place would reach the copy alone
            raise AttributeError(f"a sparse matrix has no {name}. Its .dense() is an ordinary tensor.")
        return getattr(self.dense_copy, name)


Matrix = Tensor | Sparse


def as_tensor(matrix: Matrix) -> Tensor:
    return matrix.dense_copy if isinstance(matrix, Sparse) else matrix


def on_dense_copy(method: str) -> Callable[..., Any]:
    return lambda matrix, *args: getattr(matrix.dense_copy, method)(*args)


for word in "add radd sub rsub mul rmul truediv rtruediv pow neg abs eq ne lt le gt ge getitem".split():  # noqa: SIM905
    setattr(Sparse, f"__{word}__", on_dense_copy(f"__{word}__"))


def multiply(matrix: Sparse, dense: Tensor) -> Tensor:
    pattern, values, dense = matrix.pattern, matrix.values.detach(), dense.detach().contiguous()
    in_bf16 = (
        dense.dtype == BF16
    )  # the embedding bag then adds up in float32; cuSPARSE rounds along a long row
    if backend == "torch_sparse" and not in_bf16:
        return torch.ops.torch_sparse.spmm_sum(None, *pattern.long, values, None, None, dense)
    if dense.is_cuda:
        return dense.new_empty(matrix.shape[0], dense.shape[1]).addmm_(matrix.csr, dense, beta=0)
    # A weighted sum of rows is what an embedding bag computes, and its CPU kernel is the faster.
    return torch.embedding_bag(
        dense, pattern.columns, pattern.indptr, per_sample_weights=values, include_last_offset=True
    )[0]


def entry_dots(matrix: Sparse, left: Tensor, right: Tensor) -> Tensor:
    """(entries,) left[i] . right[j] for each entry (i, j)."""
    if left.is_meta:
        return matrix.values.new_empty(matrix.values.shape)
    if left.is_cpu and left.shape[1] < 8:  # its kernel is ten times slower on less than one vector
        left, right = (F.pad(side, (0, 8 - side.shape[1])) for side in (left, right))
    return torch.sparse.sampled_addmm(matrix.csr, left.contiguous(), right.contiguous().T, beta=0).values()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dense: Tensor, matrix: Sparse) -> Tensor:
        ctx.matrix = matrix
        if values.requires_grad:
            ctx.save_for_backward(dense)
        return multiply(matrix, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        of_values, of_dense, _ = ctx.needs_input_grad
        return (
            entry_dots(ctx.matrix, grad, *ctx.saved_tensors) if of_values else None,
            multiply(ctx.matrix.T, grad) if of_dense else None,
            None,
        )


def segment(values: Tensor, pattern: Pattern, reduce: str) -> Tensor:
    """(rows,) the "sum" or "max" of each row's entries."""
    if backend == "torch_sparse":
        from torch_scatter import segment_csr

        return segment_csr(values, pattern.long[0], reduce=reduce)
    return torch.segment_reduce(values, reduce, offsets=pattern.indptr, unsafe=True)


class SegmentSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, pattern: Pattern) -> Tensor:
        shares = (scores - segment(scores, pattern, "max").index_select(0, pattern.rows)).exp_()
        shares /= segment(shares, pattern, "sum").index_select(0, pattern.rows)
        ctx.pattern = pattern
        ctx.save_for_backward(shares)
        return shares

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (shares,), pattern = ctx.saved_tensors, ctx.pattern
        return shares * (grad - segment(grad * shares, pattern, "sum").index_select(0, pattern.rows)), None


def segment_softmax(scores: Tensor, pattern: Pattern) -> Tensor:
    """(entries,) a softmax within each row."""
    if pattern.weights is not None:
        scores = scores + (pattern.weights + 1e-7).log()
    return SegmentSoftmax.apply(scores, pattern)


def times(h: Any, weight: Tensor) -> Tensor:
    """h W. A CPU is five times faster at a tall product of few columns, and at its gradient, as (Wᵀ hᵀ)ᵀ."""
    if isinstance(h, Tensor) and h.is_cpu and len(h) > 1000 and weight.shape[1] <= 8:
        return (weight.T.contiguous() @ h.T).T
    return h @ weight


def by_column(h: Tensor) -> Tensor:
    """The same matrix. A narrow one is stored by columns, so that a CPU can vectorise over the nodes."""
    return h if h.shape[1] > 32 else h.T.contiguous().T


def propagated(p: Sparse, *products: tuple[Matrix, Tensor]) -> Tensor:
    """[P h W, P h' W', ...] side by side, in the order and the memory layout that are fastest on a CPU."""
    if len(products) == 1:
        return by_column(p @ times(*products[0]))
    if all(weight.shape[1] <= 32 for _, weight in products):  # one pass over P serves all
        return by_column(p @ torch.cat([times(h, weight) for h, weight in products], 1))
    # (P h) W passes no gradient through P if h is constant, so it pays until h is twice as wide as h W.
    parts = [
        (p @ h) @ weight if isinstance(h, Tensor) and len(weight) < 2 * weight.shape[1] else p @ (h @ weight)
        for h, weight in products
    ]
    return torch.cat(parts, 1)


def log_softmax(logits: Tensor) -> Tensor:
    """Over the classes of (N, C). Stored class by class, it is ten times faster on a CPU when C is small."""
    return logits.T.contiguous().log_softmax(0).T


def softmax(logits: Tensor) -> Tensor:
    return logits.T.contiguous().softmax(0).T


def keep_mask(like: Tensor, p: float) -> tuple[Tensor, float]:
    """Dropout's mask as bytes, and its scale.

    One random byte decides each entry, at a twentieth of the cost of `F.dropout` on a CPU. So p is rounded
    to a multiple of 1/256; the scale uses the rounded value, and the mean is kept exactly.
    """
    level, size = min(round(256 * p), 255), like.numel()
    words = torch.empty(math.ceil(size / 8), dtype=torch.int64, device=like.device).random_(-(2**63), None)
    keep, by_columns = words.view(torch.uint8)[:size].ge_(level), like.dim() == 2 and not like.is_contiguous()
    return keep.view(like.shape[::-1]).T if by_columns else keep.view(like.shape), 256 / (256 - level)


def dropout(x: Any, p: float, training: bool) -> Any:
    """Of a Tensor or a Sparse. Dropping a zero changes nothing, so a Sparse draws for its entries only."""
    if not training or p == 0:
        return x
    if isinstance(x, Sparse):
        return x.with_values(dropout(x.values, p, training))
    keep, scale = keep_mask(x, p)
    mask = keep.to(x.dtype).mul_(scale)
    return x * mask if x.requires_grad else mask.mul_(x)


class ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        keep, ctx.scale = keep_mask(x, p)
        out = keep.to(x.dtype).mul_(x).relu_().mul_(ctx.scale)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, ctx.saved_tensors[0], 0).mul_(ctx.scale), None


def relu_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """dropout(ReLU(x)) with no stored mask: the output is positive exactly where the gradient passes."""
    return ReluDropout.apply(x, p) if training and p > 0 else x.relu()
