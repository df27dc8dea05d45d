"""A worker that imports the libraries once, and then forks for each script that it is sent.

    python -P experiments/warm.py torch scipy.sparse

It reads a JSON list a line: a log's path, a script and its flags. It answers with the exit status.
Each script still has a process of its own, so a crash, CUDA's context and the peak of memory are its own.
The worker imports nothing of the project's, so a script that is edited meanwhile is read afresh.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import sys

PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with(parent: int) -> None:
    """Even kill -9 then leaves no process behind."""
    if PRCTL:
        PRCTL(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    if os.getppid() != parent:  # it has died already
        os._exit(1)


def serve(libraries: list[str]) -> list[str]:
    """Returns only in a process that is to run a job, with that job."""
    worker = os.getpid()
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what a library prints is no answer
        for name in libraries:
            importlib.import_module(name)
        gc.freeze()  # or each job's collections would walk, and so copy, all their objects
        sys.stdout.flush()
        for line in sys.stdin:
            if sys.platform != "linux":  # macOS's libraries are not safe to fork: one job a worker
                return json.loads(line)
            if not (child := os.fork()):
                die_with(worker)
                return json.loads(line)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)
    sys.exit()


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # Ctrl-C is for the scripts to report
    log, *sys.argv = serve(sys.argv[1:])
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    if "numpy.random" in sys.modules:  # unlike Python's own, its stream would repeat in every fork
        sys.modules["numpy.random"].seed()
    sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
