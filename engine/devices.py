"""Which device a run gets. A GPU that PyTorch can count is not always one that it can use."""

import shutil
import subprocess
import warnings
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Gpu:
    name: str  # as --device takes it
    free_bytes: int
    exclusive: bool  # in exclusive-process mode, which admits one process at a time


def choose(name: str) -> torch.device:
    """The device for `--device NAME`. `auto` is the GPU if a kernel runs on it, and else the CPU."""
    gpus = gpu_names()
    here = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in ("auto", *here):
        raise UserError(f"there is no device {name!r} here. Use --device {' or '.join(here)}.")
    if name == "auto" and not torch.version.cuda and DRIVER.exists():
        advice = "Install a CUDA build (or delete .venv, for run_all.sh to do so), or pass --device cpu"
        note(f"warning: there is a GPU, but PyTorch {torch.__version__} is built without CUDA. {advice}.")
    if name == "cpu" or not gpus:
        return torch.device("cpu")
    gpu = "cuda" if name == "auto" else name
    if not (problem := why_unusable(gpu)):
        return torch.device(gpu)
    if name != "auto":
        raise UserError(f"{problem}, or use --device cpu.")
    note(f"warning: {problem}. This run uses the CPU.")
    return torch.device("cpu")


def usable_gpus(name: str) -> list[Gpu]:
    """The cards over which `--device NAME` spreads many jobs. This process is left with a context on each."""
    problems = {gpu: why_unusable(gpu) for gpu in gpu_names() if name in ("auto", "cuda", gpu)}
    if all(problems.values()):
        choose(name)  # says why, or refuses
        return []
    for problem in filter(None, problems.values()):
        note(f"warning: {problem}. The jobs go to the other cards.")
    working = [gpu for gpu, problem in problems.items() if not problem]
    return [Gpu(gpu, torch.cuda.mem_get_info(gpu)[0], is_exclusive(gpu)) for gpu in working]


def gpu_names() -> list[str]:
    return [f"cuda:{number}" for number in range(torch.cuda.device_count())]


def why_unusable(gpu: str) -> str:
    """The cause and the remedy if no kernel runs on this card, and else nothing."""
    try:
        run_a_kernel(torch.device(gpu))
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        return f"PyTorch {torch.__version__} cannot use {gpu}: {cause}. {remedy(error)}"
    return ""


def is_exclusive(gpu: str) -> bool:
    """Is the card in exclusive-process mode? We ask by UUID, as nvidia-smi numbers cards its own way."""
    if not shutil.which("nvidia-smi"):
        return False
    uuid = torch.cuda.get_device_properties(gpu).uuid
    query = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=compute_mode", "--format=csv,noheader"]
    return "Exclusive_Process" in subprocess.run(query, capture_output=True, text=True).stdout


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
