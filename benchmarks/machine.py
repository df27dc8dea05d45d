"""What a benchmark's record says of the machine that made it."""

import importlib.metadata
import os
import platform
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import torch

from common.runs import Record
from engine import ops

PACKAGES = ("torch", "numpy", "scipy", "torch_geometric", "torch_sparse", "torch_scatter", "deeprobust")


def machine(args: Namespace) -> Record:
    cpu, versions = platform.processor() or platform.machine(), {"python": platform.python_version()}
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(" \t:")
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = {
        "cpu": cpu,
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
        "gpu": torch.cuda.get_device_name(args.device) if args.device != "cpu" else None,
    }
    return {
        "hardware": hardware,
        "versions": versions,
        "threads": args.threads,
        "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "backend": ops.backend,
    }
