"""What runs inside a local job's process. Each job reads the scripts afresh, so an edit counts at once."""

import fcntl
import gc
import multiprocessing
import os
import runpy
import signal
import sys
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


def run_job(command: list[str], log: Path, environment: dict[str, str]) -> None:
    """Run a script and its flags as `python script.py ...` would, with all output going to the log."""
    die_with_parent()
    gc.freeze()  # or each collection would walk, and so copy, all objects of the preloaded libraries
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
