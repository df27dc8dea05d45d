"""What runs inside a local job's process. Each job reads the scripts afresh, so an edit counts at once."""

import fcntl
import gc
import importlib
import multiprocessing
import os
import pkgutil
import runpy
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path


def die_with_parent() -> None:
    """End this job when the command that started it ends, even by kill -9, which closes a pipe to here."""
    parent = multiprocessing.parent_process()
    assert parent

    def exit_if_orphaned(*_: object) -> None:
        if not parent.is_alive():
            os._exit(1)

    signal.signal(signal.SIGIO, exit_if_orphaned)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)  # the pipe now sends SIGIO when it closes
    exit_if_orphaned()


def serve(pipe: Connection, environment: dict[str, str], stays: bool) -> None:
    """Run the job that comes through the pipe. If it succeeds and the process `stays`, say so, and go on."""
    die_with_parent()
    gc.freeze()  # or each collection would walk, and so copy, all objects of the preloaded libraries
    path, (command, log) = list(sys.path), pipe.recv()
    while True:
        try:
            run_job(command, log, environment)
        except SystemExit as stop:
            if stop.code:
                raise
        if not stays:
            return
        sys.path[:] = path
        forget_job()
        pipe.send(0)
        try:
            command, log = pipe.recv()
        except EOFError:  # there is none left
            return
        importlib.import_module("common.fingerprint").STARTED = time.time()  # type: ignore[attr-defined]


def forget_job() -> None:
    """Keep only the libraries and the GPU's context, which takes longer to make than most runs do."""
    import torch

    sys.stdout.flush()
    ours = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent.parent)])}
    for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
        del sys.modules[name]
    gc.collect()
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def run_job(command: list[str], log: Path, environment: dict[str, str]) -> None:
    """Run a script and its flags as `python script.py ...` would, with all output going to the log."""
    with log.open("ab") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(environment)
    if "numpy.random" in sys.modules:  # unlike Python's own, its stream would repeat in every fork
        sys.modules["numpy.random"].seed()
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")
