"""Run scripts side by side, each as a process with one thread and a log: here, or through Slurm."""

import argparse
import itertools
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import submitit
import torch

from common.errors import UserError
from common.files import ROOT
from common.runs import safe
from engine import cli, memory
from experiments import warm

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
PROCESS_BYTES = memory.GIB  # PyTorch itself, or its context on a GPU
WORKER_BYTES = 3 * memory.GIB  # of the host's memory: about what DaGCN needs on Physics
SLURM = {"job_name": "mowst-dagcn", "time": 240, "gpus_per_node": 1, "cpus_per_task": 2, "mem": "32G"}
SLURM_JOBS = 16  # in the queue at a time, unless --workers says otherwise
RESTARTS = 20  # of a Slurm job that runs out of time; those after pre-emption are not counted
PRELOADED = ("torch", "scipy.sparse.csgraph", "filelock", "psutil", "tqdm")  # once a worker, not once a job


@dataclass(eq=False)
class Job:
    name: str
    command: list[str]  # a script and its flags
    seconds: float = 0.0  # estimated, as is the next
    size: int = PROCESS_BYTES  # of its device's memory
    log: Path = Path()
    status: int = 0

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def error(self) -> str:
        """Of a job that failed."""
        if self.status == -signal.SIGKILL:
            return "killed by signal 9, perhaps for want of memory: lower --workers"
        if self.status < 0:
            return f"killed by signal {-self.status}"
        return self.output().strip().splitlines()[-1].removeprefix("error: ")


def add_flags(parser: argparse.ArgumentParser, workers: str) -> None:
    add = parser.add_argument
    add("--workers", type=cli.positive, metavar="N", help=f"processes at a time (default: {workers})")
    add("--slurm", nargs="*", metavar="KEY=VALUE", help="run on a cluster, such as partition=gpu time=240")


def executor(out: Path, device: str, workers: int | None, slurm: list[str] | None) -> "Executor":
    """The arguments are the flags of the same names."""
    logs = out.absolute() / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return Local(logs, device, workers) if slurm is None else Slurm(logs, device, workers, slurm)


class Executor:
    """A pool of threads, each of which sees one job through. Subclasses say where a job runs."""

    def __init__(self, logs: Path, workers: int, gpu: bool, where: str):
        self.logs, self.workers, self.gpu, self.where = logs, workers, gpu, where
        self.capacity = sys.maxsize  # the bytes that one job may need
        self.numbers = itertools.count(1)
        self.stopping = threading.Event()

    def run(
        self,
        jobs: Iterable[Job],
        on_end: Callable[[Job], Iterable[Job]],
        meanwhile: Callable[[], object],
    ) -> None:
        """Start the jobs in order. `on_end` hears of each as it ends, and returns any to follow it."""
        pool = ThreadPoolExecutor(self.workers)
        try:
            pending = {pool.submit(self.execute, job): job for job in jobs}
            while pending:
                for future in wait(pending, timeout=0.5, return_when=FIRST_COMPLETED).done:
                    ended = pending.pop(future)
                    ended.status = future.result()
                    pending |= {pool.submit(self.execute, job): job for job in on_end(ended)}
                meanwhile()
        finally:  # records and checkpoints are renamed into place, so a script may be ended at any moment
            self.stopping.set()
            pool.shutdown(cancel_futures=True)
            self.close()

    def execute(self, job: Job) -> int:
        raise NotImplementedError

    def close(self) -> None:
        """End whatever was kept between jobs."""

    def begin_log(self, job: Job, device: str) -> list[str]:
        """Returns the whole command, which is also the log's first line."""
        command = [sys.executable, str(ROOT / job.command[0]), *job.command[1:], "--device", device]
        self.logs.mkdir(parents=True, exist_ok=True)
        job.log = self.logs / f"{next(self.numbers)}-{safe(job.name)}.log"
        job.log.write_text(f"$ {shlex.join(command)}\n", encoding="utf-8", errors="replace")
        return command


class Worker:
    """A process of warm.py. Until its first job starts, it writes to that job's log."""

    def __init__(self, log: Path):
        with log.open("ab") as output:
            self.process: Any = subprocess.Popen(
                [sys.executable, "-P", warm.__file__, *PRELOADED],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | ONE_THREAD,
                preexec_fn=partial(warm.die_with, os.getpid()),
            )

    def run(self, command: list[str], log: Path, stopping: threading.Event) -> int:
        """The script's exit status, or the worker's own if it ends first."""
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps([str(log), *command]).encode() + b"\n")
        while not stopping.is_set() and self.process.poll() is None:
            if select.select([self.process.stdout], [], [], 0.05)[0]:
                if answer := self.process.stdout.readline():
                    return int(answer)
                stopping.wait(0.05)  # it has closed the pipe, and is ending or runs the job itself
        self.end()
        return self.process.returncode

    def end(self) -> None:
        with self.process:
            self.process.kill()


class Local(Executor):
    """A process a core. With GPUs the processes share them, as far as their memory goes."""

    def __init__(self, logs: Path, device: str, workers: int | None):
        gpu = (
            cli.set_up_machine(argparse.Namespace(device=device, threads=None, backend="auto")).type == "cuda"
        )
        devices = [f"cuda:{number}" for number in range(torch.cuda.device_count())] if gpu else ["cpu"]
        room = max(1, memory.available(torch.device("cpu")) // WORKER_BYTES)
        super().__init__(logs, workers or min(cores(), room), gpu, "the GPU" if gpu else "the CPU")
        chosen = [device] if device in devices else devices
        self.budget = {one: memory.available(torch.device(one)) for one in chosen}
        self.capacity = max(self.budget.values())
        self.free = dict(self.budget)
        self.turn, self.freed = threading.Lock(), threading.Condition()
        self.started: dict[int, Worker] = {}  # by thread

    def close(self) -> None:
        for worker in self.started.values():
            worker.end()

    @contextmanager
    def device_for(self, job: Job) -> Iterator[str]:
        """Wait for room on a device. A job that needs over half of one gets it alone."""
        needs = {
            device: job.size if job.size <= budget / 2 else budget
            for device, budget in self.budget.items()
            if budget >= min(job.size, self.capacity)
        }

        def roomy() -> list[str]:
            return [device for device, need in needs.items() if need <= self.free[device]]

        with self.turn, self.freed:  # one waits at a time, so that small jobs cannot starve a large one
            device = max(self.freed.wait_for(roomy), key=self.free.__getitem__)
            self.free[device] -= needs[device]
        try:
            yield device
        finally:
            with self.freed:
                self.free[device] += needs[device]
                self.freed.notify()

    def execute(self, job: Job) -> int:
        with self.device_for(job) as device:
            command = self.begin_log(job, device)
            thread = threading.get_ident()
            if thread not in self.started or self.started[thread].process.poll() is not None:
                self.started[thread] = Worker(job.log)
            return self.started[thread].run(command[1:], job.log, self.stopping)


class Slurm(Executor):
    """A job that is pre-empted or out of time starts again: it skips finished seeds, and resumes the rest."""

    def __init__(self, logs: Path, device: str, workers: int | None, words: list[str]):
        self.device, self.asked = device, slurm_parameters(words)
        self.local = self.asked.pop("cluster", None) == "local"
        if not (self.local or shutil.which("sbatch") and shutil.which("srun")):
            raise UserError("--slurm needs sbatch and srun on PATH. Run this on the cluster's login node.")
        has_gpu = "gpus_per_node" in self.asked or "gpu" in str(self.asked.get("gres"))
        super().__init__(logs, workers or SLURM_JOBS, has_gpu and not self.local and device != "cpu", "Slurm")

    def submit(self, job: Job) -> Any:
        others = dict(self.asked)
        minutes = others.pop("time")  # submitit tells a time-out from a pre-emption by it
        cluster: Any
        if self.local:
            cluster = submitit.LocalExecutor(self.logs / "slurm", max_num_timeout=RESTARTS)
            cluster.update_parameters(timeout_min=minutes)
        else:  # the other keys go to sbatch as they are, and it judges them
            cluster = submitit.SlurmExecutor(self.logs / "slurm", max_num_timeout=RESTARTS)
            cluster.update_parameters(time=minutes, additional_parameters=others | {"requeue": True})

        # Slurm warns every process of a job. submitit answers by requeueing the job and ending the command,
        # which must not die of the warning first: that would count as a failed run.
        command = ["env", *(f"{name}=1" for name in ONE_THREAD), *self.begin_log(job, self.device)]
        line = f"trap '' TERM USR2; exec {shlex.join(command)} </dev/null >>{shlex.quote(str(job.log))} 2>&1"
        work = submitit.helpers.FunctionSequence()  # unlike a plain function, requeued when out of time
        work.add(subprocess.call, line, shell=True)
        try:
            return cluster.submit(work)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(
                f"Slurm refused a job ({str(error).strip()}). Change what --slurm asks for."
            ) from None

    def execute(self, job: Job) -> int:
        sent = self.submit(job)
        while not sent.done():
            if self.stopping.wait(1):
                sent.cancel(check=False)
                return 1
        if sent.exception() is None:
            return sent.result()[0]
        with job.log.open("a", encoding="utf-8") as log:
            print(f"job {sent.job_id} was cancelled or killed: see {sent.paths.stderr}", file=log)
        return 1


def slurm_parameters(words: list[str]) -> dict[str, Any]:
    """KEY=VALUE words laid over SLURM. A value of 0 or nothing leaves its key to the cluster."""
    chosen: dict[str, Any] = dict(SLURM)
    for word in words:
        key, equals, value = word.partition("=")
        if not (key and equals):
            raise UserError(
                f"--slurm takes KEY=VALUE, such as partition=gpu, not {word!r}. Name stages first."
            )
        chosen[key.replace("-", "_")] = int(value) if value.isdecimal() else value
    if not (isinstance(chosen["time"], int) and chosen["time"] >= 2):
        raise UserError(f"--slurm time is in whole minutes, at least 2, not {chosen['time']!r}.")
    if chosen.get("cluster", "local") != "local":
        raise UserError(f"--slurm cluster can only be local, for a trial here, not {chosen['cluster']!r}.")
    if "gres" in chosen:  # the older way to ask for a GPU
        del chosen["gpus_per_node"]
    return {key: value for key, value in chosen.items() if value}


def cores() -> int:
    """Those that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, max(1, quota // period))
    return count


def stop_like_ctrl_c() -> None:
    """`kill` and a closed terminal stop the jobs too, and a second Ctrl-C does not cut that short."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def stop(*_: object) -> None:
        for number in stops:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in stops:
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(number, stop)
