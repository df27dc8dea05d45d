"""Large float32 products by oneDNN, on an AMD CPU. Only rounding changes.

PyTorch multiplies with Intel's MKL, which takes twice as long there as the oneDNN that PyTorch also carries.
This replaces the kernels behind `@` and `nn.Linear`, so edited scripts and all backward passes gain too.
Smaller products go to the operators' `out=` forms, which are still MKL's.
"""

import warnings

import torch
from torch import Tensor

LEAST_WORK = 1 << 21  # multiplications; on fewer, calling oneDNN costs more than it saves

replacement: torch.library.Library | None = None  # PyTorch's own kernels return when this is dropped


def pays() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # an older PyTorch
        return False
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def use(wanted: bool) -> None:
    global replacement
    replacement = None
    if wanted:
        replacement = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            for kernel in (mm, addmm, addmm_):
                replacement.impl(kernel.__name__, kernel, "CPU")


def mm(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b) if is_large(a, b) else torch.mm(a, b, out=a.new_empty(0))


def addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if is_large(a, b) and beta == alpha == 1:
        return product(a, b).add_(c)
    return torch.addmm(c, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))


def addmm_(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if is_large(a, b) and beta in (0, 1):
        return c.add_(product(a, b), alpha=alpha) if beta else torch.mul(product(a, b), alpha, out=c)
    return torch.addmm(c, a, b, beta=beta, alpha=alpha, out=c)


def is_large(a: Tensor, b: Tensor) -> bool:
    """With a result of one or two rows or columns, or short sums, oneDNN is the slower."""
    plain = a.dtype == b.dtype == torch.float32 and a.dim() == b.dim() == 2 and a.shape[1] == len(b)
    return plain and a.numel() * b.shape[1] >= LEAST_WORK and min(len(a), b.shape[1]) > 2 and len(b) >= 8


def product(a: Tensor, b: Tensor) -> Tensor:
    """a b. oneDNN reads its left factor by rows, so of two transposed ones the smaller is copied."""
    if not a.is_contiguous() and b.numel() < a.numel() and b.shape[1] < a.shape[1]:  # a weight's gradient
        return by_rows(b.T, a.T).T.contiguous()
    return by_rows(a, b)


def by_rows(a: Tensor, b: Tensor) -> Tensor:
    weight = b.T if b.T.is_contiguous() else b.contiguous().T  # one with gaps gets the slowest kernel too
    return torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")
