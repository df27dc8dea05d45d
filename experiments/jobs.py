"""Run scripts side by side, each in a process with one thread and a log: here, or through Slurm."""

import argparse
import itertools
import multiprocessing
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import connection, resource_tracker
from pathlib import Path
from queue import Empty, SimpleQueue
from unittest.mock import patch

import torch

from common.files import ROOT
from common.runs import safe
from engine import cli, devices, memory
from experiments import child
from experiments.slurm import Cluster

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
STARTING = ONE_THREAD | {"PYTHONSAFEPATH": "1"}  # or a random.py in the working directory would be imported
PROCESS_BYTES = memory.GIB  # PyTorch itself, or its context on a GPU
WORKER_BYTES = 3 * memory.GIB  # of the host's memory: about what DaGCN needs on Physics
SLURM_JOBS = 16  # in the queue at a time, unless --workers says otherwise
PRELOADED = ("torch", "scipy.sparse.csgraph", "filelock", "psutil", "tqdm")  # once a command, not once a job
SPAWN = multiprocessing.get_context("spawn")  # for macOS, whose libraries are not safe to fork
CONTEXT = multiprocessing.get_context("forkserver") if sys.platform == "linux" else SPAWN
PROCESSES = threading.Lock()  # starting a process polls all others, and two polls at once lose a status


@dataclass(eq=False)
class Job:
    name: str
    command: list[str]  # a script and its flags
    seconds: float = 0.0  # an estimate
    size: int = PROCESS_BYTES  # an estimate of the bytes that it needs on its device
    log: Path = Path()
    status: int = 0

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def error(self) -> str:
        """Why the job failed, in one line."""
        if self.status == -signal.SIGKILL:
            return "killed by signal 9, perhaps for want of memory: lower --workers"
        if self.status < 0:
            return f"killed by signal {-self.status}"
        return self.output().strip().splitlines()[-1].removeprefix("error: ")


OnEnd = Callable[[Job], Iterable[Job]]


def add_flags(parser: argparse.ArgumentParser, workers: str) -> None:
    add = parser.add_argument
    add("--workers", type=cli.positive, metavar="N", help=f"processes at a time (default: {workers})")
    add("--slurm", nargs="*", metavar="KEY=VALUE", help="run on a cluster, such as partition=gpu time=240")


def executor(out: Path, device: str, workers: int | None, slurm: list[str] | None) -> "Executor":
    """Where jobs are to run, given the flags --out, --device, --workers and --slurm."""
    logs = out.absolute() / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return Local(logs, device, workers) if slurm is None else Slurm(logs, device, workers, slurm)


class Executor:
    """A pool of threads, each of which sees one job through. Subclasses say where a job runs."""

    def __init__(self, logs: Path, workers: int, gpu: bool, where: str):
        self.logs, self.workers, self.gpu, self.where = logs, workers, gpu, where
        self.capacity = sys.maxsize  # the bytes that one job may need
        self.numbers = itertools.count(1)
        self.stopping = threading.Event()

    def run(self, jobs: Iterable[Job], on_end: OnEnd, meanwhile: Callable[[], object]) -> None:
        """Start the jobs in order. `on_end` hears of each as it ends, and returns any to follow it."""
        pool = ThreadPoolExecutor(self.workers)
        pending: dict[Future[int], Job] = {}
        done: SimpleQueue[Future[int]] = SimpleQueue()  # Ctrl-C in futures.wait can leave its lock held

        def start(some: Iterable[Job]) -> None:
            for job in some:
                pending[future := pool.submit(self.execute, job)] = job
                future.add_done_callback(done.put)

        try:
            start(jobs)
            while pending:
                with suppress(Empty):
                    ended = pending.pop(future := done.get(timeout=0.5))
                    ended.status = future.result()
                    start(on_end(ended))
                meanwhile()
        finally:  # records and checkpoints are renamed into place, so a script may be ended at any moment
            self.stopping.set()
            pool.shutdown(cancel_futures=True)

    def execute(self, job: Job) -> int:
        """Run a job to its end, or until `stopping` is set, and return its exit status."""
        raise NotImplementedError

    def begin_log(self, job: Job, device: str) -> list[str]:
        """Create the job's log, and return its whole command, which is also the log's first line."""
        command = [sys.executable, str(ROOT / job.command[0]), *job.command[1:], "--device", device]
        self.logs.mkdir(parents=True, exist_ok=True)
        job.log = self.logs / f"{next(self.numbers)}-{safe(job.name)}.log"
        job.log.write_text(f"$ {shlex.join(command)}\n", encoding="utf-8", errors="replace")
        return command


class Worker:
    """A local process, which runs one job or, if it `stays`, one after another until one fails."""

    def __init__(self, environment: dict[str, str], stays: bool):
        self.pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=child.serve, args=(theirs, environment, stays))
        with PROCESSES, ctrl_c_blocked(), theirs:
            self.process.start()

    def survives(self, command: list[str], log: Path, stopping: threading.Event) -> bool:
        """Run a job to its end. Returns whether the process is there for another."""
        with suppress(EOFError, ConnectionError):
            self.pipe.send((command, log))
            while not connection.wait([self.pipe, self.process.sentinel], timeout=0.05):
                if stopping.is_set():
                    with PROCESSES:
                        self.process.kill()
            return self.pipe.poll() and self.pipe.recv() == 0
        return False

    def end(self) -> int:
        """The process's exit status. An idle one ends when its pipe closes."""
        self.pipe.close()
        connection.wait([self.process.sentinel])
        with PROCESSES, closing(self.process):
            self.process.join()
            return self.process.exitcode or 0


class Local(Executor):
    """A job for each core. Jobs share the GPUs, as far as their memory goes.

    On a CPU each job gets a new process. On a GPU one that has ended a job takes the next, with its context.
    """

    def __init__(self, logs: Path, device: str, workers: int | None):
        gpus, host_bytes = survey_gpus(device), memory.available(torch.device("cpu"))
        workers = workers or min(cores(), max(1, host_bytes // WORKER_BYTES))
        self.exclusive = {gpu.name for gpu in gpus if gpu.exclusive}
        if gpus and len(self.exclusive) == len(gpus):
            workers = min(workers, len(gpus))
        super().__init__(logs, workers, bool(gpus), "the GPU" if gpus else "the CPU")
        self.budget = {gpu.name: gpu.free_bytes for gpu in gpus} or {"cpu": host_bytes}
        self.capacity = max(self.budget.values())
        self.free = dict(self.budget)
        self.turn, self.freed = threading.Lock(), threading.Condition()
        self.environment = os.environ | ONE_THREAD
        self.idle: dict[str, list[Worker]] = {device: [] for device in self.budget}

    def run(self, jobs: Iterable[Job], on_end: OnEnd, meanwhile: Callable[[], object]) -> None:
        CONTEXT.set_forkserver_preload(list(PRELOADED))
        with patch.dict(os.environ, STARTING):  # multiprocessing takes no environment of its own
            try:
                super().run(jobs, on_end, meanwhile)
            finally:
                for device in self.idle:
                    self.dismiss(device)

    def dismiss(self, device: str) -> None:
        while self.idle[device]:
            self.idle[device].pop().end()

    @contextmanager
    def device_for(self, job: Job) -> Iterator[str]:
        """Wait for room on a device. A job gets it alone if it needs over half, or the card is exclusive."""
        needs = {
            device: budget if job.size > budget / 2 or device in self.exclusive else job.size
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
            _, *command = self.begin_log(job, device)
            stays = self.gpu and not any(".py:" in word for word in command)  # a user's modules would linger
            if job.size > self.budget[device] / 2 or (device in self.exclusive and not stays):
                self.dismiss(device)
            with self.freed:
                worker = self.idle[device].pop() if stays and self.idle[device] else None
            worker = worker or Worker(self.environment, stays)
            if not worker.survives(command, job.log, self.stopping):
                return worker.end()
            self.idle[device].append(worker)
            return 0


class Slurm(Executor):
    """A job that is pre-empted or out of time starts again: it skips finished seeds, and resumes the rest."""

    def __init__(self, logs: Path, device: str, workers: int | None, words: list[str]):
        super().__init__(logs, workers or SLURM_JOBS, False, "Slurm")
        self.cluster = Cluster(logs / "slurm", words, device, self.stopping)
        self.device, self.gpu = device, self.cluster.gpu

    def execute(self, job: Job) -> int:
        command = ["env", *(f"{name}=1" for name in ONE_THREAD), *self.begin_log(job, self.device)]
        return self.cluster.run(command, job.log)


@contextmanager
def ctrl_c_blocked() -> Iterator[None]:
    """A process that starts in this block never sees Ctrl-C, and so prints no traceback."""
    resource_tracker.ensure_running()  # first, since starting it unblocks the signal
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def survey_gpus(device: str) -> list[devices.Gpu]:
    """The cards for --device. A short-lived process probes them, so that this one keeps no context."""
    if device == "cpu" or not torch.cuda.device_count():
        devices.choose(device)  # refuses a device that is not here
        return []
    with patch.dict(os.environ, STARTING), ctrl_c_blocked(), ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(devices.usable_gpus, device).result()


def cores() -> int:
    """The number of cores that this process may use, within a container's quota."""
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
