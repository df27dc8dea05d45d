"""Start real processes for the tests of faults, and wait for what they do rather than for a time."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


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
