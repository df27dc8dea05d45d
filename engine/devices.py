"""Which device a run gets. A GPU that PyTorch can count is not always one that it can use."""

import warnings
from pathlib import Path

import torch

from common.errors import UserError, note

DRIVER = Path("/dev/nvidiactl")
OUT_OF_MEMORY = (
    "can't allocate memory",  # on a CPU
    "size calculation overflowed",
    "CUDA error: out of memory",  # outside PyTorch's allocator, which has a class of its own
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuSPARSE, cuSOLVER
)


def choose(name: str) -> torch.device:
    """For `--device`. `auto` is the GPU if a kernel runs on it, and else the CPU."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    here = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in ("auto", *here):
        raise UserError(f"there is no device {name!r} here. Use --device {' or '.join(here)}.")
    if name == "auto" and not torch.version.cuda and DRIVER.exists():
        advice = "Install a CUDA build (or delete .venv, for run_all.sh to do so), or pass --device cpu"
        note(f"warning: there is a GPU, but PyTorch {torch.__version__} is built without CUDA. {advice}.")
    if name == "cpu" or not gpus:
        return torch.device("cpu")
    gpu = torch.device("cuda" if name == "auto" else name)
    try:
        run_a_kernel(gpu)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        problem = f"PyTorch {torch.__version__} cannot use {gpu}: {cause}. {remedy(error)}"
        if name != "auto":
            raise UserError(f"{problem}, or use --device cpu.") from None
        note(f"warning: {problem}. This run uses the CPU.")
        return torch.device("cpu")
    return gpu


def run_a_kernel(device: torch.device) -> None:
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own are long, and ours follows
        torch.ones(1, device=device).add(1).item()


def remedy(error: Exception) -> str:
    if ran_out_of_memory(error) or "busy or unavailable" in str(error):
        return "Free the card, or name another with --device cuda:N"
    if (torch.version.cuda or "").startswith("12."):
        return "Install its CUDA 13.0 build (cu130), with a driver of series 580 or later"
    return "Install its CUDA 12.6 build (cu126), which serves older drivers and cards"


def ran_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in OUT_OF_MEMORY)
