"""See a command through on a Slurm cluster, across time limits, pre-emption and a full queue.

submitit sends the job, and requeues it when Slurm warns that time is up. The job's state is read here from
squeue: submitit's own reading needs sacct, takes a suspended job for ended, and a pre-empted one for live.
"""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from common.errors import UserError, note

DEFAULTS = {"job_name": "mowst-dagcn", "time": 240, "gpus_per_node": 1, "cpus_per_task": 2, "mem": "32G"}
ALTERNATIVES = {  # a default gives way to another key that asks for the same resource
    "gpus_per_node": {"gres", "gpus", "gpus_per_task"},
    "cpus_per_task": {"cpus_per_gpu"},
    "mem": {"mem_per_cpu", "mem_per_gpu"},
}
RESTARTS = 20  # of a job that runs out of time; those after pre-emption are not counted
TICK = 1.0  # seconds between looks for a job's result
POLL_TICKS = 30  # between calls of squeue for a job, and between tries of a refused one
ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"}
UNLISTED = "no longer listed"


def sbatch_options(words: list[str], device: str) -> dict[str, object]:
    """The KEY=VALUE words of --slurm, laid over DEFAULTS. 0 or nothing drops a key; `true` is a switch."""
    given: dict[str, object] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not (key and equals):
            raise UserError(
                f"--slurm takes KEY=VALUE, such as partition=gpu or exclusive=true, not {word!r}. "
                "Name stages first."
            )
        given[key.lstrip("-").replace("-", "_")] = int(value) if value.isdecimal() else value
    options = {
        key: value for key, value in DEFAULTS.items() if ALTERNATIVES.get(key, set()).isdisjoint(given)
    }
    if device == "cpu":
        options.pop("gpus_per_node", None)
    options |= given
    if not (isinstance(options["time"], int) and options["time"] >= 2):
        raise UserError(f"--slurm time is in whole minutes, at least 2, not {options['time']!r}.")
    if options.get("cluster", "local") != "local":
        raise UserError(f"--slurm cluster can only be local, for a trial here, not {options['cluster']!r}.")
    return {key: True if value == "true" else value for key, value in options.items() if value}


def exit_status(sent: submitit.Job) -> int | None:
    """The command's exit status. None while it runs, and after SIGKILL, whose cause only Slurm can tell."""
    os.utime(sent.paths.folder)  # or a network file system would answer from its cache
    if not sent.paths.result_pickle.exists() or sent.exception():
        return None
    (status,) = sent.result()
    return None if status == -signal.SIGKILL else status


class Cluster:
    """Many threads may call `run` at once. When `stopping` is set, each cancels its job and returns."""

    def __init__(self, folder: Path, words: list[str], device: str, stopping: threading.Event):
        options = sbatch_options(words, device)
        self.stopping, self.submitting, self.accepted = stopping, threading.Lock(), False
        self.trial = options.pop("cluster", None) == "local"
        asks_for_gpu = any(key.startswith("gpus") for key in options) or "gpu" in str(options.get("gres"))
        self.gpu = asks_for_gpu and not self.trial and device != "cpu"
        minutes = options.pop("time")  # submitit tells a time-out from a pre-emption by it
        self.executor: submitit.Executor
        if self.trial:
            self.executor = submitit.LocalExecutor(folder, max_num_timeout=RESTARTS)
            self.executor.update_parameters(timeout_min=minutes)
        elif all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            self.executor = submitit.SlurmExecutor(folder, max_num_timeout=RESTARTS)
            self.executor.update_parameters(time=minutes, additional_parameters=options | {"requeue": True})
        else:
            raise UserError(
                "--slurm needs sbatch, srun and squeue on PATH. Run it on the cluster's login node."
            )

    def run(self, command: list[str], log: Path) -> int:
        """Returns the command's exit status. It may be started many times, so it must resume by itself."""
        # Slurm warns every process of a job. submitit answers by requeueing the job and ending the command,
        # which must not die of the warning first: that would count as a failed run.
        line = f"trap '' TERM USR2; exec {shlex.join(command)} </dev/null >>{shlex.quote(str(log))} 2>&1"
        while sent := self.submit(line):
            ending = self.wait(sent)
            if isinstance(ending, int):
                return ending
            if ending != "PREEMPTED":  # which is final where the cluster cancels rather than requeues
                with log.open("a", encoding="utf-8") as file:
                    advice = "If it ran out of memory, raise --slurm mem"
                    print(
                        f"job {sent.job_id} was ended ({ending}): see {sent.paths.stderr}. {advice}.",
                        file=file,
                    )
                break
        return 1

    def submit(self, line: str) -> submitit.Job | None:
        """Send a shell line as a job; None if stopped first. Only the first job's refusal is an error."""
        work = submitit.helpers.FunctionSequence()  # unlike a plain function, requeued when out of time
        work.add(subprocess.call, line, shell=True)
        with self.submitting:
            while not self.stopping.is_set():
                try:
                    sent = self.executor.submit(work)
                except FailedJobError:  # submitit has printed what sbatch said
                    if not self.accepted:
                        advice = "Change what --slurm asks for, or try again once your queue has room"
                        raise UserError(
                            f"Slurm refused the first job, for the reason above. {advice}."
                        ) from None
                    note("warning: that job will be sent again. If your queue has a limit, lower --workers.")
                    self.stopping.wait(TICK * POLL_TICKS)
                else:
                    self.accepted = True
                    return sent
        return None

    def wait(self, sent: submitit.Job) -> int | str:
        """Returns the command's exit status, or else the state in which Slurm ended the job."""
        ticks, previous = itertools.count(1), ""
        while not self.stopping.wait(TICK):
            if (status := exit_status(sent)) is not None:
                return status
            if next(ticks) % POLL_TICKS == 0:
                state = self.state(sent)
                # A state must be seen twice, since the result or a requeue may be on its way.
                if state == previous and state in (*ENDED, "PREEMPTED", UNLISTED):
                    return state
                previous = state
        sent.cancel(check=False)
        return "CANCELLED"

    def state(self, sent: submitit.Job) -> str:
        """The job's state in Slurm's words, such as PENDING or SUSPENDED."""
        if self.trial:
            return "FAILED" if sent.done() else "RUNNING"
        command = ["squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i %T"]
        listing = subprocess.run(command, capture_output=True, text=True)
        if listing.returncode:  # a busy controller says nothing about the job
            return "UNKNOWN"
        return dict(row.split() for row in listing.stdout.splitlines()).get(sent.job_id, UNLISTED)
