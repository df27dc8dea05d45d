"""What a benchmark's record says of its making: the command, the commit and the machine."""

import importlib.metadata
import os
import platform
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.tables import FORMAT
from common import runs
from engine import ops

PACKAGES = ("torch", "numpy", "scipy", "torch_geometric", "torch_sparse", "torch_scatter", "deeprobust")


def about(case: str, command: str, args: Namespace) -> runs.Record:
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
        "format": FORMAT,
        "case": case,
        "command": command,
        "commit": runs.commit(),
        "made": runs.now(),
        "load_before": round(os.getloadavg()[0], 2),  # tells whether the machine was idle
        "hardware": hardware,
        "versions": versions,
        "threads": args.threads,
        "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "backend": ops.backend,
    }
