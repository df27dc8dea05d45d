"""`--precision`: training in bf16, or with a GPU's TF32. docs/speed.md has the rules and the timings.

Weights, the optimiser, logits, losses and gates stay float32, and so does every answer of a trained model.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.errors import note_once

PRECISIONS = ("float32", "tf32", "bf16")
BF16 = torch.bfloat16
MIN_WIDTH, MIN_ENTRIES = 64, 1 << 19  # of an array; on a smaller one, converting costs more than it saves

in_force = "float32"


def is_large(rows: int, width: int) -> bool:
    return width >= MIN_WIDTH and rows * width >= MIN_ENTRIES


def pays(rows: int, width: int) -> bool:
    """Is an array of this shape to be held in bf16 now?"""
    return in_force == "bf16" and is_large(rows, width)


def widened(h: Tensor) -> Tensor:
    return h.float() if h.dtype == BF16 else h


def lent(layer: nn.Module, dtype: torch.dtype, norm: nn.Module | None = None) -> Any:
    """The layer for an input of this type: for bf16, a twin with its weights in bf16. `norm` follows it."""
    if dtype != BF16:
        return layer
    weights: dict[str, Any] = {
        name: weight.to(BF16) for name, weight in layer.named_parameters(recurse=False)
    }
    if "bias" in weights and isinstance(norm, nn.BatchNorm1d) and norm.training:
        # BatchNorm cancels it. Adam would chase the rounding in its gradient, ahead of the running mean.
        weights["bias"] = weights["bias"].detach()
    twin = copy(layer)
    twin._parameters = weights
    return twin


def lacking(name: str, device: torch.device) -> str:
    """What this precision needs and the device has not. Emulated, bf16 is slower than float32."""
    if name == "float32":
        return ""
    gpu = "a GPU of compute capability 8.0 or later"
    if device.type == "cuda":
        return "" if torch.cuda.get_device_capability(device) >= (8, 0) else gpu
    if name == "tf32":
        return gpu
    return "" if torch.cpu._is_avx512_bf16_supported() else f"a CPU with AVX-512 BF16, or {gpu}"


def usable(s: Any, nodes: int, device: torch.device) -> str:
    """The precision that a run with these settings really gets."""
    if needed := lacking(s.precision, device):
        note_once(f"--precision {s.precision} needs {needed}: using float32.")
        return "float32"
    if s.precision == "bf16" and not is_large(nodes, s.hidden):
        least = max(MIN_WIDTH, -(-MIN_ENTRIES // nodes))
        note_once(
            f"on {nodes:,} nodes, --precision bf16 gains nothing below --hidden {least}: using float32."
        )
        return "float32"
    return s.precision


@contextmanager
def using(name: str, device: torch.device) -> Iterator[None]:
    """Compute in a `usable` precision. Inside another, "float32" suspends that."""
    global in_force
    if name == in_force:
        yield
        return
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(cublas(tf32=name != "float32"))
        elif name == "bf16":
            stack.enter_context(LargeProducts())
        before, in_force = in_force, name
        try:
            yield
        finally:
            in_force = before


@contextmanager
def cublas(tf32: bool) -> Iterator[None]:
    """A GPU multiplies float32 arrays in TF32 if asked, and adds up bf16 products in float32."""
    flags = torch.backends.cuda.matmul
    before = flags.fp32_precision, flags.allow_bf16_reduced_precision_reduction
    flags.fp32_precision, flags.allow_bf16_reduced_precision_reduction = "tf32" if tf32 else "ieee", False
    try:
        yield
    finally:
        flags.fp32_precision, flags.allow_bf16_reduced_precision_reduction = before


class LargeProducts(TorchFunctionMode):
    """A CPU has no TF32. For a network that holds float32 arrays, this takes each large product in bf16.

    `torch.autocast` would convert small products too, and leave their results in bf16.
    """

    PRODUCTS = (Tensor.matmul, Tensor.__matmul__, torch.matmul, torch.nn.functional.linear)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.PRODUCTS and not kwargs:
            h, weight = args[:2]
            plain = isinstance(weight, Tensor) and h.dtype == torch.float32 and h.layout == torch.strided
            if plain and h.dim() == weight.dim() == 2 and pays(len(h), min(weight.shape)):
                return func(*(arg if arg is None else arg.to(BF16) for arg in args)).float()
        return func(*args, **kwargs or {})
