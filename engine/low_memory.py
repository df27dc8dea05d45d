"""The exact low-memory mode: a hidden layer's BatchNorm, ReLU and dropout are never stored.

Autograd would keep two more (N, width) arrays a layer. Here the activation is made a block of rows at a
time, inside the product with the next weights, and made again for the backward pass. On a CPU
this is also the faster way once the arrays outgrow its cache. Hidden layers in bf16 always go this way.
"""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engine import ops
from engine.precision import BF16

BLOCK = 1 << 17  # entries at a time on a CPU, where they should stay in its cache; a GPU takes more


def use_huge_pages() -> None:
    """Have PyTorch ask Linux for 2 MiB pages: a fresh large array otherwise costs a fault every 4 KiB.

    PyTorch reads the variable once, so this must come before the first tensor. Set it to 0 to opt out.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """Have glibc reuse freed arrays of up to 64 MiB. It would hand them back to Linux after each step.

    The next step would then fault every page in again, and have it zeroed.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)
        mallopt(mmap_threshold, 64 << 20)  # an older glibc refuses this, and keeps the line above


def blocks(z: Tensor) -> Iterator[slice]:
    entries = 256 * BLOCK if not z.is_cpu else 4 * BLOCK if z.dtype == BF16 else BLOCK
    rows = max(1, entries // z.shape[1])
    return (slice(start, start + rows) for start in range(0, len(z), rows))


def can_defer(norms: Iterable[nn.Module | None]) -> bool:
    return all(norm is None or type(norm) in (nn.Identity, nn.BatchNorm1d) for norm in norms)


def activate(z: Tensor, norm: Any, p: float, training: bool, low_memory: bool = False) -> Any:
    """dropout(ReLU(norm(z))). In low memory it is a `Deferred`, which the next layer's product makes."""
    if type(norm) is nn.Identity:
        norm = None
    if (low_memory or z.dtype == BF16) and can_defer([norm]):  # in bf16 that is the faster way
        return Deferred(z, norm, p, training)
    return ops.relu_dropout(z if norm is None else norm(z), p, training)


class Deferred:
    """Stands for dropout(ReLU(norm(z))), which can only be multiplied by weights."""

    def __init__(self, z: Tensor, norm: nn.BatchNorm1d | None, p: float, training: bool):
        self.z, self.norm, self.batch_statistics = z, norm, norm is not None and norm.training
        self.dtype = z.dtype
        self.keep: Tensor | None
        self.keep, self.scale = ops.keep_mask(z, p) if training and p > 0 else (None, 1.0)

    def times(self, *weights: Tensor) -> tuple[Tensor, ...]:
        norm: Any = self.norm
        z, self.z = self.z, self.z.new_empty(0)  # autograd alone holds z now, and frees it early
        mean = spread = gain = shift = None
        if norm is not None:
            mean, variance = (
                track(z, norm) if self.batch_statistics else (norm.running_mean, norm.running_var)
            )
            spread, gain, shift = (variance + norm.eps).sqrt(), norm.weight, norm.bias
        elif z.dtype != BF16:
            ones = z.new_ones(z.shape[1])
            mean, spread, gain, shift = 0 * ones, ones, ones, 0 * ones
        constants = mean, spread, self.keep, self.scale, self.batch_statistics
        product = RoundedProduct if z.dtype == BF16 else ActivatedProduct
        return product.apply(constants, z, gain, shift, *weights)

    def __matmul__(self, weight: Tensor) -> Tensor:
        return self.times(weight)[0]


@torch.no_grad()
def track(z: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The mean and variance of z's columns, from one pass. Updates the running ones as BatchNorm does."""
    parts = [z[rows] for rows in blocks(z)]
    means, squares = norm.running_mean.new_zeros(2, len(parts), z.shape[1])
    for part, mean, square in zip(parts, means, squares, strict=True):
        if z.dtype == BF16:  # BatchNorm's kernel adds up in float32, with no float32 copy
            own_mean, own_variance = torch.batch_norm_update_stats(part, mean, square, 0)
            mean[:], square[:] = own_mean, own_variance * len(part)
        else:
            torch.sum((part - torch.mean(part, 0, out=mean)).square_(), 0, out=square)
    sizes = means.new_full((len(parts), 1), len(parts[0]))
    sizes[-1] = len(parts[-1])
    mean = (sizes * means).sum(0) / len(z)
    variance = (squares + sizes * (means - mean).square()).sum(0) / len(z)  # within blocks, and between
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * len(z) / (len(z) - 1), norm.momentum)
    norm.num_batches_tracked += 1
    return mean, variance


def activations(z: Tensor, gain: Tensor, shift: Tensor, constants: Any) -> Iterator[tuple[slice, Tensor]]:
    """Each block's rows, and their activation without dropout's scale."""
    mean, spread, keep, _, _ = constants
    slope = gain / spread
    offset = shift - mean * slope
    for rows in blocks(z):
        active = torch.addcmul(offset, z[rows], slope).relu_()
        yield rows, active if keep is None else active.mul_(keep[rows].to(z.dtype))


class ActivatedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constants: Any, z: Tensor, gain: Tensor, shift: Tensor, *weights: Tensor) -> Any:
        ctx.constants = constants
        ctx.save_for_backward(z, gain, shift, *weights)
        scaled = [weight * constants[3] for weight in weights]
        outs = tuple(z.new_empty(len(z), weight.shape[1]) for weight in weights)
        for rows, active in activations(z, gain, shift, constants):
            for weight, out in zip(scaled, outs, strict=True):
                out[rows].addmm_(active, weight, beta=0)
        return outs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        z, gain, shift, *weights = ctx.saved_tensors
        mean, spread, _, scale, batch_statistics = ctx.constants
        d_z, d_gain, d_shift = z.new_empty(z.shape), torch.zeros_like(gain), torch.zeros_like(shift)
        d_weights = [torch.zeros_like(weight) for weight in weights]
        slope = gain / spread
        for rows, active in activations(z, gain, shift, ctx.constants):
            d = torch.empty_like(active)
            for n, (weight, grad, d_weight) in enumerate(zip(weights, grads, d_weights, strict=True)):
                d_weight.addmm_(active.T, grad[rows], alpha=scale)
                d.addmm_(grad[rows], weight.T, alpha=scale, beta=min(n, 1))
            d *= active.sign_()  # the gradient passes where the activation is positive
            d_shift += d.sum(0)
            d_gain += torch.sub(z[rows], mean, out=active).mul_(d).sum(0)
            torch.mul(d, slope, out=d_z[rows])
        d_gain /= spread
        if batch_statistics:  # the gradient through the mean and the variance
            along = slope * d_gain / spread / len(z)
            across = slope * d_shift / len(z) - mean * along
            for rows in blocks(z):
                d_z[rows].addcmul_(z[rows], along, value=-1).sub_(across)
        return None, d_z, d_gain, d_shift, *d_weights


# ---- The same in bf16 ----
# A CPU converts to float32 and back for each operation on bf16. So BatchNorm's own kernels do the arithmetic,
# in one pass each, and ReLU and the masks work on the bits: read as an int16, a bf16 has the same sign.


def bits(h: Tensor) -> Tensor:
    return h.view(torch.int16)


def rounded_activations(z: Tensor, gain: Any, shift: Any, constants: Any) -> Iterator[tuple[slice, Tensor]]:
    mean, spread, keep, _, _ = constants
    statistics = () if gain is None else (mean, spread.square())
    for rows in blocks(z):
        if statistics:
            active = bits(torch.native_batch_norm(z[rows], gain, shift, *statistics, False, 0, 0)[0]).relu_()
        else:
            active = bits(z[rows]).relu()
        if keep is not None:
            active *= keep[rows].to(torch.int16)
        yield rows, active.view(BF16)


class RoundedProduct(torch.autograd.Function):
    """Without BatchNorm, its four arrays are None."""

    @staticmethod
    def forward(ctx: Any, constants: Any, z: Tensor, gain: Any, shift: Any, *weights: Tensor) -> Any:
        ctx.constants = constants
        ctx.save_for_backward(z, gain, shift, *weights)
        outs = tuple(z.new_empty(len(z), weight.shape[1]) for weight in weights)
        for rows, active in rounded_activations(z, gain, shift, constants):
            for weight, out in zip(weights, outs, strict=True):
                out[rows].addmm_(active, weight, alpha=constants[3], beta=0)
        return outs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        z, gain, shift, *weights = ctx.saved_tensors
        mean, spread, _, scale, batch_statistics = ctx.constants
        d = z.new_empty(z.shape)
        d_weights = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        for rows, active in rounded_activations(z, gain, shift, ctx.constants):
            for n, (weight, grad, d_weight) in enumerate(zip(weights, grads, d_weights, strict=True)):
                d_weight.add_((active.T @ grad[rows]).float(), alpha=scale)
                d[rows].addmm_(grad[rows], weight.T, alpha=scale, beta=min(n, 1))
            bits(d[rows]).mul_(bits(active).clamp_(max=1))  # it passes where the activation is positive
        if gain is None:
            return None, d, None, None, *d_weights
        statistics = mean, spread.square(), mean, 1 / spread  # as running ones, and as the batch's
        backward = torch.ops.aten.native_batch_norm_backward
        return None, *backward(d, z, gain, *statistics, batch_statistics, 0, [True] * 3), *d_weights
