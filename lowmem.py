"""The exact low-memory mode: a hidden layer's BatchNorm, ReLU and dropout are never stored.

Autograd would keep two more (N, width) arrays a layer. Here the activation is made a block of rows at a
time, inside the product with the next weights, and made again for the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import ops

BLOCK = 1 << 19  # entries at a time on a CPU, where they should stay in its cache; a GPU takes more


def blocks(z: Tensor) -> Iterator[slice]:
    rows = max(1, (BLOCK if z.is_cpu else 64 * BLOCK) // z.shape[1])
    return (slice(start, start + rows) for start in range(0, len(z), rows))


class Deferred:
    """Stands for dropout(ReLU(norm(z))), which can only be multiplied by weights."""

    def __init__(self, z: Tensor, norm: nn.BatchNorm1d | None, p: float, training: bool):
        self.z, self.norm, self.batch_statistics = z, norm, norm is not None and training
        self.keep: Tensor | None
        self.keep, self.scale = ops.keep_mask(z, p) if training and p > 0 else (None, 1.0)

    def times(self, *weights: Tensor) -> tuple[Tensor, ...]:
        norm: Any = self.norm
        z, self.z = self.z, self.z.new_empty(0)  # autograd alone holds z now, and frees it early
        ones = z.new_ones(z.shape[1])
        mean, spread, gain, shift = 0 * ones, ones, ones, 0 * ones
        if norm is not None:
            mean, variance = (
                track(z, norm) if self.batch_statistics else (norm.running_mean, norm.running_var)
            )
            spread, gain, shift = (variance + norm.eps).sqrt(), norm.weight, norm.bias
        constants = mean, spread, self.keep, self.scale, self.batch_statistics
        return ActivatedProduct.apply(constants, z, gain, shift, *weights)

    def __matmul__(self, weight: Tensor) -> Tensor:
        return self.times(weight)[0]


@torch.no_grad()
def track(z: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The mean and variance of z's columns. Updates the running ones as BatchNorm does."""
    mean = z.mean(0)
    variance = torch.stack([(z[rows] - mean).square_().sum(0) for rows in blocks(z)]).sum(0) / len(z)
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * len(z) / (len(z) - 1), norm.momentum)
    norm.num_batches_tracked += 1
    return mean, variance


def activate(z: Tensor, gain: Tensor, shift: Tensor, constants: Any, rows: slice) -> tuple[Tensor, Tensor]:
    """These rows standardised, and their activation without dropout's scale."""
    mean, spread, keep, _, _ = constants
    standard = (z[rows] - mean).mul_(1 / spread)
    active = torch.addcmul(shift, standard, gain).relu_()
    return standard, active if keep is None else active.mul_(keep[rows].to(z.dtype))


class ActivatedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constants: Any, z: Tensor, gain: Tensor, shift: Tensor, *weights: Tensor) -> Any:
        ctx.constants = constants
        ctx.save_for_backward(z, gain, shift, *weights)
        scaled = [weight * constants[3] for weight in weights]
        outs = tuple(z.new_empty(len(z), weight.shape[1]) for weight in weights)
        for rows in blocks(z):
            _, active = activate(z, gain, shift, constants, rows)
            for weight, out in zip(scaled, outs, strict=True):
                torch.mm(active, weight, out=out[rows])
        return outs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        z, gain, shift, *weights = ctx.saved_tensors
        mean, spread, _, scale, batch_statistics = ctx.constants
        d_z, d_gain, d_shift = torch.empty_like(z), torch.zeros_like(gain), torch.zeros_like(shift)
        d_weights = [torch.zeros_like(weight) for weight in weights]
        for rows in blocks(z):
            standard, active = activate(z, gain, shift, ctx.constants, rows)
            d_active = torch.zeros_like(active)
            for weight, grad, d_weight in zip(weights, grads, d_weights, strict=True):
                d_weight.addmm_(active.T, grad[rows], alpha=scale)
                d_active.addmm_(grad[rows], weight.T, alpha=scale)
            d_normed = torch.ops.aten.threshold_backward(d_active, active, 0)
            d_gain += standard.mul_(d_normed).sum(0)
            d_shift += d_normed.sum(0)
            torch.mul(d_normed, gain / spread, out=d_z[rows])
        if batch_statistics:  # the gradient through the mean and the variance
            share = gain / spread / len(z)
            for rows in blocks(z):
                d_z[rows] -= torch.addcmul(share * d_shift, z[rows] - mean, share * d_gain / spread)
        return None, d_z, d_gain, d_shift, *d_weights
