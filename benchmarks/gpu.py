"""Check that everything works on this machine's GPU, and time it. It downloads nothing.

    bash run_all.sh gpu                    # writes runs/bench/gpu.json, for bench.py --tables runs/bench
    bash run_all.sh gpu --only dagcn time
    bash run_all.sh gpu --device cpu       # a rehearsal: the same steps, small

The status is 1 if a step fails. docs/gpu.md gives the steps and their limits.
"""

import json
import math
import os
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from traceback import extract_tb
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import gpu_steps, gpu_timing, tables
from benchmarks.gpu_steps import Figures
from benchmarks.machine import machine
from common import runs
from common.errors import UNAVAILABLE, Unavailable, UserError, note, run_script
from common.files import runs_dir, write_text
from common.runs import Record
from engine import cli, memory

SECONDS = 450  # for all steps
STEP_SECONDS = 120
PASSED, SKIPPED, FAILED = "passed", "skipped", "FAILED"

Step = Callable[[torch.device], Figures]


def steps() -> dict[str, Step]:
    """All steps, each named by its kind and its subject. The checks come before the timings."""
    kinds: dict[str, tuple[Callable[..., Figures], Any]] = {
        "method": (gpu_steps.method, gpu_steps.every_method()),
        "resume": (gpu_steps.resume, ["gcn", "mowst-star-gcn"]),
        "checkpoint": (gpu_steps.moved_checkpoint, ["gcn", "mowst-gcn"]),
        "attack": (gpu_steps.attack, ["meta-self", "approx-self"]),
        "precision": (gpu_steps.lower_precision, ["gcn", "sage", "mowst-star-gcn"]),
        "memory": (gpu_steps.scarce_memory, ["gcn"]),
        "time": (gpu_timing.times, gpu_timing.CASES),
        "replay": (gpu_timing.replay, ["gcn", "gat", "mowst-gcn", "dagcn", "tutor"]),
    }
    return {f"{kind} {name}": partial(step, name) for kind, (step, names) in kinds.items() for name in names}


def set_up(args: Namespace) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this process
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which would outlive this process
    cli.set_up_machine(args)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def perform(step: Step, device: torch.device) -> Record:
    """A step's outcome, with its figures or the reason for having nfigure."""
    try:
        figures = step(device)
    except Exception as error:
        absent = [cause.name for cause in causes(error) if isinstance(cause, ModuleNotFoundError)]
        if absent and isinstance(error, UserError | ModuleNotFoundError):
            return {"outcome": SKIPPED, "reason": f"{absent[0]} is not installed"}
        if isinstance(error, Unavailable):
            return {"outcome": SKIPPED, "reason": str(error)}
        places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in extract_tb(error.__traceback__)]
        first_line = str(error).partition("\n")[0][:200]
        return {"outcome": FAILED, "reason": f"{type(error).__name__}: {first_line}", "where": places[-8:]}
    finally:
        if device.type == "cuda":
            memory.release()

    beyond = [
        f"{name} {figure.value:.3g}, over {figure.limit:g}"
        for name, figure in figures.items()
        if not figure.holds
    ]
    remarks = [figure.remark for figure in figures.values() if figure.remark]
    values = {
        name: float(f"{figure.value:.4g}") for name, figure in figures.items() if math.isfinite(figure.value)
    }
    return {"outcome": FAILED if beyond else PASSED, "reason": "; ".join(beyond + remarks), "figures": values}


class Subprocess:
    """Steps run in another process, which a crash replaces: after some CUDA errors, no kernel runs again."""

    def __init__(self, args: Namespace):
        self.args = args
        self.pool: ProcessPoolExecutor | None = None

    def perform(self, step: Step, seconds: float) -> Record:
        if seconds <= 0:
            return {"outcome": FAILED, "reason": f"no time was left of the {SECONDS} s. Run it with --only"}
        if not self.pool:
            self.pool = ProcessPoolExecutor(1, get_context("spawn"), set_up, (self.args,))
            self.pid = self.pool.submit(os.getpid)
        running = self.pool.submit(perform, step, torch.device(self.args.device))
        if not wait([running], seconds).done:
            result = {"outcome": FAILED, "reason": f"it was stopped after {seconds:.0f} s"}
        elif running.exception():
            result = {"outcome": FAILED, "reason": "its process died"}
        else:
            result = running.result()
        if result["outcome"] == FAILED and "figures" not in result:
            self.close()
        return result

    def close(self) -> None:
        if self.pool:
            with suppress(BrokenProcessPool, ProcessLookupError):
                os.kill(self.pid.result(), signal.SIGKILL)
            self.pool.shutdown()
            self.pool = None


def parse(argv: list[str] | None) -> Namespace:
    parser = cli.Parser(__doc__)
    parser.prog = "bash run_all.sh gpu"
    add = parser.add_argument
    add("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal (default: cuda)")
    add("--only", nargs="+", default=[], metavar="WORD", help="kinds of step, methods or cases")
    add("--out", type=Path, default=runs_dir() / "bench", metavar="DIR", help="default: runs/bench")
    parser.set_defaults(threads=1, backend="auto")
    return parser.parse_args(argv)


def chosen_steps(words: list[str]) -> dict[str, Step]:
    every = steps()
    known = dict.fromkeys(word for name in every for word in name.split())
    for word in set(words) - known.keys():
        raise UserError(f"--only {word} names no step. Choose from {', '.join(known)}.")
    return {name: step for name, step in every.items() if not words or set(words) & set(name.split())}


def main(argv: list[str] | None = None) -> int:
    start, args = time.perf_counter(), parse(argv)
    if args.device != "cpu" and not torch.cuda.device_count():
        raise UserError(f"PyTorch {torch.__version__} finds no GPU. --device cpu runs the same steps small.")
    args.device = args.device.replace("auto", "cuda")
    cli.set_up_machine(args)
    chosen = chosen_steps(args.only)
    # Neither a rehearsal nor a part takes the place of a whole record.
    ending = "-rehearsal" if args.device == "cpu" else "-part" if args.only else ""
    path = args.out / f"gpu{ending}.json"
    cli.check_writable(path, "--out")

    unreached: Record = {"outcome": FAILED, "reason": "the command was interrupted"}
    results = dict.fromkeys(chosen, unreached)
    about = {"format": 1, "commit": runs.commit(), "made": runs.now(), **machine(args)}
    with closing(Subprocess(args)) as process:
        for number, (name, step) in enumerate(chosen.items(), 1):
            before = time.perf_counter() - start
            result = process.perform(step, min(STEP_SECONDS, SECONDS - before))
            seconds = time.perf_counter() - start
            results[name] = result | {"seconds": round(seconds - before, 1)}
            record = about | {"seconds": round(seconds), "steps": results}
            write_text(path, json.dumps(record, indent=1) + "\n")
            note(f"[{number}/{len(chosen)}] {name}: {tables.outcome(result)}")

    print(tables.markdown(record))
    note(f"wrote {path}")
    outcomes = {result["outcome"] for result in results.values()}
    if FAILED in outcomes:
        return 1
    return 0 if PASSED in outcomes else UNAVAILABLE


if __name__ == "__main__":
    run_script(main)
