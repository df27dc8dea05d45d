"""From cells to jobs: the seeds that are left, what must come first, and the time and memory to expect."""

import statistics
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import data
import flips
from common import settings
from common.errors import UserError
from common.files import cache_dir
from engine import memory, presets
from experiments import jobs, search_space, study
from experiments.progress import Progress, parsed
from experiments.stages import Cell, FlipList

LONG_SEED = 30 * 60  # seconds on one CPU thread from which a cell needs --long
LONG_SEARCH = 2 * 3600  # the same for the search that comes before a cell
BATCH = 120  # quick seeds share a process up to this many seconds; on a cluster, up to LONG_SEED
START = 1  # seconds for a warm worker to start a script and load a graph
PRIOR = 60  # seconds counted at the committed pace, since a few tiny runs time only PyTorch's warm-up
MARGIN = 1.25  # on the estimate of a run's memory


@dataclass(eq=False)
class Task(jobs.Job):
    """Some seeds of a cell; or a search or a list of flips, with the tasks that wait for it."""

    cell: Cell | None = None
    seeds: list[int] = field(default_factory=list)
    then: list["Task"] = field(default_factory=list)


def with_followers(tasks: Iterable[Task]) -> list[Task]:
    """Each after the one that it waits for."""
    return [one for task in tasks for one in (task, *with_followers(task.then))]


class Plan:
    def __init__(self, cells: Iterable[Cell], progress: Progress, executor: jobs.Executor):
        self.out, self.executor = progress.out, executor
        self.done = {cell: progress.done(cell) for cell in sorted(cells, key=lambda cell: cell.graph)}
        self.device = "cuda" if executor.gpu else "cpu"
        taken = sum(sum(self.timed(cell)) for cell in self.done)
        expected = sum(cell.seconds * len(self.timed(cell)) for cell in self.done)
        self.pace = (taken + PRIOR) / (expected + PRIOR)  # of this machine, against results/

    def to_do(self, cell: Cell) -> list[int]:
        return [seed for seed in range(cell.seeds) if seed not in self.done[cell]]

    def timed(self, cell: Cell) -> list[float]:
        return [record["seconds"] for record in self.done[cell].values() if record["device"] == self.device]

    def seconds(self, cell: Cell) -> float:
        """Of one seed here: by the cell's finished seeds, or else by the pace of the other cells'."""
        return statistics.median(self.timed(cell) or [cell.seconds * self.pace])

    def trials_left(self, cell: Cell) -> int:
        return 0 if self.done[cell] else trials(cell)

    def seconds_left(self, cells: Iterable[Cell]) -> float:
        return sum(self.seconds(cell) * (len(self.to_do(cell)) + self.trials_left(cell)) for cell in cells)

    def task(self, cell: Cell, seeds: list[int]) -> Task:
        """Of consecutive seeds."""
        which = f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]}-{seeds[-1]}"
        flags = ["--first-seed", str(seeds[0]), "--seeds", str(len(seeds)), "--out", str(self.out.absolute())]
        command = [*cell.command, *flags]
        seconds = START + self.seconds(cell) * len(seeds)
        return Task(f"{cell.name}, {which}", command, seconds, self.size(cell), cell=cell, seeds=seeds)

    def tasks_of(self, cell: Cell) -> list[Task]:
        most = LONG_SEED if isinstance(self.executor, jobs.Slurm) else BATCH
        batches: list[list[int]] = []
        for seed in self.to_do(cell):
            follows = batches and batches[-1][-1] == seed - 1
            if follows and (len(batches[-1]) + 1) * self.seconds(cell) <= most:
                batches[-1].append(seed)
            else:
                batches.append([seed])
        runs = [self.task(cell, seeds) for seeds in batches]
        if not (runs and self.trials_left(cell)):
            return runs
        seconds = START + self.seconds(cell) * trials(cell)
        return [Task(f"the search for {cell.name}", cell.search_command, seconds, self.size(cell), then=runs)]

    def tasks(self, cells: Iterable[Cell], is_stored: Callable[[FlipList], bool]) -> list[Task]:
        """Those that can start now: the fewest runs of attacks.py that do, then the cheapest seed first."""
        left = sorted(filter(self.to_do, cells), key=self.seconds)
        absent = [one for one in dict.fromkeys(cell.flip_list for cell in left) if one and not is_stored(one)]
        longest = [one for one in absent if not any(other != one and other.holds(one) for other in absent)]
        making = {one: Task(one.name, one.command, START + one.seconds, jobs.WORKER_BYTES) for one in longest}
        ready = sorted(making.values(), key=lambda task: task.seconds)
        for cell in left:
            if cell.flip_list in absent:
                attack = next(task for one, task in making.items() if one.holds(cell.flip_list))
                attack.then += self.tasks_of(cell)
            else:
                ready += self.tasks_of(cell)
        return ready

    def size(self, cell: Cell, low: bool = False) -> int:
        return jobs.PROCESS_BYTES + int(MARGIN * bytes_of(cell, torch.device(self.device), low))

    def estimate(self, tasks: list[Task]) -> float:
        """Seconds until the last ends, if each goes to the worker that is free first."""
        everything = with_followers(tasks)
        busy = [0.0] * min(self.executor.workers, len(everything))
        earliest = dict.fromkeys(tasks, 0.0)
        for task in sorted(everything, key=lambda task: task not in earliest):
            worker = busy.index(min(busy))
            busy[worker] = max(busy[worker], earliest[task]) + task.seconds
            earliest |= dict.fromkeys(task.then, busy[worker])
        return max(busy)


def trials(cell: Cell) -> int:
    """The runs of the search that comes before it, if there is one."""
    if cell.trials or not cell.tuned_in:
        return cell.trials * study.SEEDS
    start = rough_settings(cell)
    space = search_space.read(search_space.GRID, search_space.kind_of(cell.method), cell.method, start, {})
    return len(search_space.grid(space))


def is_long(cell: Cell) -> bool:
    """By the committed times, so that a command makes the same cells on any machine."""
    return cell.seconds > LONG_SEED or cell.seconds * trials(cell) > LONG_SEARCH


def rough_settings(cell: Cell) -> Any:
    """The method and its sizes, as far as the flags and the presets tell them without the graph."""
    trainer, args = parsed(cell)
    given = settings.given(args, trainer.settings_class)
    values = presets.from_tables(trainer, ["general", "released", cell.graph], given) | given
    sizes = {name: value for name, value in values.items() if type(value) is int}
    kinds = {
        name: values[name] for name in (*trainer.method_fields, "batch_norm", "virtual") if name in values
    }
    return settings.create(trainer.settings_class, sizes | kinds)


def bytes_of(cell: Cell, device: torch.device, low: bool) -> int:
    """The trainer's own estimate, for a graph of this size with dense features."""
    if cell.graph not in data.NAMES:
        return jobs.WORKER_BYTES
    facts, s = data.describe(cell.graph), rough_settings(cell)
    x = np.broadcast_to(0, (facts.nodes, facts.features))
    graph = SimpleNamespace(x=x, adj=SimpleNamespace(nnz=2 * facts.edges))
    half = range(facts.nodes // 2)
    g: Any = SimpleNamespace(**vars(facts), graph=graph, device=device, train=half, val=half)
    return memory.estimate(g, parsed(cell)[0].networks(s), s, low)


def seems_stored(wanted: FlipList) -> bool:
    """By the graph's name alone, for a plan that reads no graph. `flips.find` has the last word."""
    for path in (*flips.COMMITTED.glob("*.csv"), *cache_dir().glob("flips/*/*.csv")):
        with suppress(UserError):  # as there, a damaged list must not hide the others
            about = flips.provenance(path)
            if (about.get("dataset"), about.get("attack")) != (wanted.graph, wanted.attack):
                continue
            if about.get("flips", 0) >= wanted.count == about.get("budget", wanted.count):
                return True
    return False
