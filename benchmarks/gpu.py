"""Check that everything works on this machine's GPU, and time it. It downloads nothing.

    bash run_all.sh gpu                    # writes runs/bench/gpu.xml, and a record of each timing
    bash run_all.sh gpu --only dagcn time
    bash run_all.sh gpu --device cpu       # a rehearsal: the same steps, small

pytest runs the steps, which are in tests/gpu_checks.py. The status is 1 if one fails.
"""

import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import train_mowst
from baselines import MODELS
from benchmarks.training import LARGE, SMALL
from common import methods
from common.errors import UNAVAILABLE, UserError, run_script
from common.files import ROOT, runs_dir
from engine import cli, devices

MIXTURES = [f"mowst-{variant}-gcn".replace("in-turn-", "") for variant in train_mowst.VARIANTS]
WITH_A_SCRIPT = [name.removeprefix("train_") for name in methods.SCRIPTS[2:]]  # after baselines and Mowst
STEPS = {  # each kind of step, with its subjects. The checks come before the timings
    "method": [*MODELS, "pyg:GCNConv", *MIXTURES, *WITH_A_SCRIPT],
    "resume": ["gcn", "mowst-star-gcn"],
    "checkpoint": ["gcn", "mowst-gcn"],
    "attack": ["meta-self", "approx-self"],
    "precision": ["gcn", "sage", "mowst-star-gcn"],
    "memory": ["gcn"],
    "time": [*SMALL, *(f"{kind}-{model}" for kind in ("step", "tf32", "bf16") for model in LARGE)],
    "replay": ["gcn", "gat", "mowst-gcn", "dagcn", "tutor"],
    "together": ["gcn", "mowst-gcn", "dagcn"],
}
# One worker runs the steps, and another takes over whenever it crashes.
PYTEST = "-v -raP -n 1 --max-worker-restart 999 --noconftest -p no:cacheprovider -o junit_logging=system-out"


def chosen_tests(words: list[str]) -> list[str]:
    """pytest's names of the steps that have one of these words as their kind or subject. No word: all."""
    steps = [(kind, subject) for kind, subjects in STEPS.items() for subject in subjects]
    known = dict.fromkeys(word for step in steps for word in step)
    for word in set(words) - known.keys():
        raise UserError(f"--only {word} names no step. Choose from {', '.join(known)}.")
    chosen = [step for step in steps if not words or set(words) & set(step)]
    return [f"{ROOT}/tests/gpu_checks.py::test_{kind}[{subject}]" for kind, subject in chosen]


def main(argv: list[str] | None = None) -> int:
    parser = cli.Parser(__doc__)
    parser.prog = "bash run_all.sh gpu"
    add = parser.add_argument
    add("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal (default: cuda)")
    add("--only", nargs="+", default=[], metavar="WORD", help="kinds of step, methods or cases")
    add("--out", type=Path, default=runs_dir() / "bench", metavar="DIR", help="default: runs/bench")
    args = parser.parse_args(argv)
    if args.device != "cpu" and not torch.cuda.device_count():
        raise UserError(f"PyTorch {torch.__version__} finds no GPU. --device cpu runs the same steps small.")
    device, tests = devices.choose(args.device.replace("auto", "cuda")), chosen_tests(args.only)
    # Neither a rehearsal nor a part takes the place of a whole report.
    ending = "-rehearsal" if args.device == "cpu" else "-part" if args.only else ""
    report = args.out.absolute() / f"gpu{ending}.xml"
    cli.check_writable(report, "--out")

    os.environ.update(GPU_CHECK_DEVICE=str(device), GPU_CHECK_OUT=str(report.parent))
    os.environ.setdefault("CUDA_GRAPHS", "1")  # as a script has it; pytest would count as edited code
    status = pytest.main([*PYTEST.split(), "--show-capture=stdout", f"--junitxml={report}", *tests])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status:
        return 1
    return UNAVAILABLE if len(ElementTree.parse(report).findall(".//skipped")) == len(tests) else 0


if __name__ == "__main__":
    run_script(main)
