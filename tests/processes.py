"""Start real processes for the tests of faults, and wait for what they do rather than for a time."""

import importlib
import os
import signal
import subprocess
import time
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import psutil

# Notes its process in a file and waits until that file is gone, but only the first time.
WAITING = """
import os, pathlib, sys, time
mark = pathlib.Path(sys.argv[1])
if mark.exists():
    print("second start")
else:
    mark.write_text(str(os.getpid()))
    while mark.exists():
        time.sleep(0.05)
    print("first start")
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def started(*command, **options):
    """In a process group of its own, as a terminal's job is, and with Ctrl-C working."""
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == status, text
    assert "Traceback" not in text
    return text


def waiting_job(mark):
    """A job that runs WAITING on this file."""
    from experiments.jobs import Job

    mark.with_suffix(".py").write_text(WAITING)
    return Job(mark.name, [str(mark.with_suffix(".py")), str(mark)])


def pid_in(mark):
    return int(mark.exists() and mark.read_text() or 0)


def run_jobs(executor, queue, meanwhile=lambda: None):
    executor.run(queue, on_end=lambda job: [], meanwhile=meanwhile)
    return queue


def in_this_process(executor, job):
    """In place of `jobs.Local.execute`: it saves importing PyTorch again, and sees a test's patches."""
    from common.errors import UserError
    from engine import cli

    _, script, *words = executor.begin_log(job, "cpu")
    module = importlib.import_module(Path(script).stem)
    with job.log.open("a") as log, redirect_stdout(log):
        try:
            return (
                cli.main(module.TRAINER, None, words) if hasattr(module, "TRAINER") else module.main(words)
            ) or 0
        except UserError as error:
            print(f"error: {error}")
            return error.status
