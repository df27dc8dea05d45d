"""A sample of the reproduction through run_all.sh, here and in an earlier checkout at the same time."""

import math
import os
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import data
from benchmarks.timing import Rows
from common import runs
from common.errors import Unavailable, UserError, note
from common.files import ROOT, cache_dir
from experiments import plan, stages

# Quick cells that split their time roughly as the whole does: DaGCN, the baselines and Mowst.
NAMES = ("dagcn-accuracy", "mowst-table2")
GRAPHS = ("cora", "cornell5")
METHODS = ("dagcn", "appnp", "dagnn", "mowst-joint-gcn")
SEEDS = 2
COMPARED = ("val_acc", "test_acc", "epochs")


def require_before(args: Namespace) -> None:
    if not args.before:
        raise Unavailable("there is nothing to compare with. Name a commit or a checkout with --before.")


def children_seconds() -> float:
    """The CPU time of all the processes that this one has waited for."""
    times = os.times()
    return times.children_user + times.children_system


def checkout(name: str, folder: Path) -> Path:
    """A folder as it is, or a commit of this repository, unpacked."""
    if (Path(name) / "run_all.sh").is_file():
        return Path(name).absolute()
    archive = subprocess.run(["git", "archive", "--end-of-options", name], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise UserError(f"--before {name} is neither a checkout nor a commit of this repository.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def start(root: Path, folder: Path, words: list[str], stack: ExitStack) -> subprocess.Popen[bytes]:
    """With one worker, and a cache that has nothing derived in it."""
    folder.mkdir()
    env = {"PYTHON": sys.executable, "GRAPH_CACHE": str(folder / "cache"), "GRAPH_MIRROR": str(cache_dir())}
    command = ["bash", str(root / "run_all.sh"), *words, "--workers", "1", "--out", str(folder)]
    with (folder / "output").open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env)
    stack.enter_context(process)
    stack.callback(process.send_signal, signal.SIGTERM)  # if it is still running
    return process


def finish(process: subprocess.Popen[bytes], folder: Path) -> tuple[float, dict[Any, runs.Record]]:
    """The CPU seconds of the command and all that it started, and its records."""
    before = children_seconds()
    status = process.wait()
    seconds = children_seconds() - before
    if status:
        lines = (folder / "output").read_text(errors="replace").strip().splitlines()
        raise UserError(f"run_all.sh ({folder.name}) failed: {''.join(lines[-1:])}")
    return seconds, {(one["method"], one["dataset"], one["seed"]): one for one in runs.read_all(folder)}


def whole() -> dict[str, Any]:
    """The full reproduction's hours by method, at the pace of results/, without Mowst's own graphs."""
    every = (cell for name in stages.FULL for cell in stages.cells_of(name, Path()))
    cells = [cell for cell in dict.fromkeys(every) if cell.graph not in stages.PAPER_GRAPHS]
    hours: Any = Counter()
    for cell in cells:
        family = "mowst, all variants" if cell.method.startswith("mowst") else cell.method
        hours[family] += cell.seconds * cell.seeds / 3600
    jobs = sum(math.ceil(cell.seeds / max(1, plan.BATCH // max(cell.seconds, 1))) for cell in cells)
    return {"jobs": jobs, "hours": dict(hours.most_common())}


def run(args: Namespace) -> Rows:
    require_before(args)
    for graph in GRAPHS:
        data.download(graph)
    words = [*NAMES, "--only", *GRAPHS, *METHODS, "--seeds", str(SEEDS)]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        roots = {"before": checkout(args.before, scratch / "checkout"), "now": ROOT}
        note(f"bash run_all.sh {' '.join(words)}, in both checkouts")
        words += ["--device", args.device]
        started = {side: start(root, scratch / side, words, stack) for side, root in roots.items()}
        seconds, records = {}, {}
        for side, process in started.items():
            seconds[side], records[side] = finish(process, scratch / side)

    if not records["now"] or records["before"].keys() != records["now"].keys():
        raise UserError(f"--before {args.before} makes other cells than this checkout. Name a later one.")
    cells = []
    for (method, graph), keys in runs.grouped(sorted(records["now"]), key=lambda key: key[:2]).items():
        found = {side: [records[side][key] for key in keys] for side in roots}
        results = {side: [[one[name] for name in COMPARED] for one in found[side]] for side in roots}
        if results["before"] != results["now"] and args.device == "cpu":  # a GPU repeats nothing exactly
            raise UserError(
                f"{method} on {graph} has other results than before, so its times cannot be compared."
            )
        taken = {side: sum(one["seconds"] for one in found[side]) for side in roots}
        cells.append({"method": method, "graph": graph, "results": results, "seconds": taken})
    return [{"words": words, "cells": cells, "cpu_seconds": seconds, "whole": whole()}]
