"""From cells to jobs: the seeds that are left, what must come first, and the time to expect."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from statistics import median

from common import settings
from experiments import commands, estimates, jobs, search_space
from experiments.commands import FlipList
from experiments.progress import Progress
from reports.table_files import Cell

LONG_SEED = 30 * 60  # seconds on one CPU thread from which a cell needs --long
LONG_SEARCH = 2 * 3600  # the same for the search that comes before a cell
BATCH = 120  # quick seeds share a process up to this many seconds; on a cluster, up to LONG_SEED
START = 1  # seconds for a warm worker to start a script and load a graph
PRIOR = 60  # seconds counted at the committed pace, since a few tiny runs time only PyTorch's warm-up


@dataclass(eq=False)
class Task(jobs.Job):
    """Some seeds of a cell, or a search or a list of flips that other tasks need."""

    cell: Cell | None = None
    seeds: list[int] = field(default_factory=list)
    needs: list["Task"] = field(default_factory=list)  # it starts when all of these have succeeded


class Plan:
    def __init__(self, cells: Iterable[Cell], progress: Progress, executor: jobs.Executor):
        self.out, self.executor = progress.out, executor
        by_graph = sorted(dict.fromkeys(cells), key=lambda cell: cell.dataset)
        self.done = {cell: progress.done(cell) for cell in by_graph}
        taken = sum(sum(self.timings(cell)) for cell in self.done)
        expected = sum(estimates.seconds(cell) * len(self.timings(cell)) for cell in self.done)
        self.searches: dict[tuple[str, ...], Task] = {}  # by command: cells may share one
        self.pace = (taken + PRIOR) / (expected + PRIOR)  # of this machine, against results/

    def to_do(self, cell: Cell) -> list[int]:
        return [seed for seed in range(cell.seeds) if seed not in self.done[cell]]

    def timings(self, cell: Cell) -> list[float]:
        device = "cuda" if self.executor.gpu else "cpu"
        return [record["seconds"] for record in self.done[cell].values() if record["device"] == device]

    def seconds(self, cell: Cell) -> float:
        """The time of one seed here, by the cell's finished seeds or else by the pace of other cells."""
        return median(self.timings(cell) or [estimates.seconds(cell) * self.pace])

    def lanes(self, cell: Cell) -> int:
        return estimates.lanes(cell) if self.executor.gpu else 1

    def search_left(self, cell: Cell) -> int:
        return 0 if self.done[cell] else search_runs(cell)

    def seconds_left(self, cells: list[Cell]) -> float:
        searched = {(cell.method, cell.dataset, cell.search_folder): cell for cell in cells}.values()
        searches = sum(self.seconds(cell) * self.search_left(cell) for cell in searched)
        return searches + sum(self.seconds(cell) * len(self.to_do(cell)) for cell in cells)

    def task(self, cell: Cell, seeds: list[int], needs: list[Task]) -> Task:
        """The task that trains these consecutive seeds."""
        which = f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]}-{seeds[-1]}"
        flags = {"first_seed": seeds[0], "seeds": len(seeds), "out": self.out.absolute()}
        command = [*commands.training(cell, self.out), *commands.words(flags)]
        name, seconds = f"{commands.name_of(cell)}, {which}", START + self.seconds(cell) * len(seeds)
        each, lanes = estimates.memory(cell) - jobs.PROCESS_BYTES, min(len(seeds), self.lanes(cell))
        size = jobs.PROCESS_BYTES + each * (2 * lanes - 1)  # a lane has a pool for its replays too
        return Task(name, command, seconds, size, cell=cell, seeds=seeds, needs=needs)

    def tasks_of(self, cell: Cell, attacks: dict[int, Task]) -> list[Task]:
        """The cell's search, if it is due, and its seeds in batches. `attacks` has what a seed waits for."""
        first = []  # the search, after what it needs
        if self.search_left(cell):
            needs = [attacks[seed] for seed in commands.search_seeds(cell) if seed in attacks]
            searched = cell
            if "perturb" not in cell.search_conditions:  # it is on the clean graph
                flags = {name: value for name, value in cell.flags.items() if name != "perturb"}
                needs, searched = [], replace(cell, flags=flags)
            name, command = f"the search for {commands.name_of(searched)}", commands.searching(cell, self.out)
            seconds = START + self.seconds(cell) * self.search_left(cell)
            search = Task(name, command, seconds, estimates.memory(cell), needs=needs)
            first = [*needs, self.searches.setdefault(tuple(command), search)]

        most = LONG_SEED if isinstance(self.executor, jobs.Slurm) else BATCH
        batches: list[list[int]] = []
        for seed in self.to_do(cell):
            follows = batches and batches[-1][-1] == seed - 1
            if follows and len(batches[-1]) < max(self.lanes(cell), most // self.seconds(cell)):
                batches[-1].append(seed)
            else:
                batches.append([seed])
        return first[-1:] + [
            self.task(cell, seeds, first + [attacks[seed] for seed in seeds if seed in attacks])
            for seeds in batches
        ]

    def tasks(self, cells: Iterable[Cell], absent_list: Callable[[Cell, int], FlipList | None]) -> list[Task]:
        """The fewest runs of attacks.py that serve, and then the cells, with the cheapest seed first."""
        absent = {
            cell: {
                seed: flip_list
                for seed in sorted({*self.to_do(cell), *commands.search_seeds(cell)})
                if (flip_list := absent_list(cell, seed))
            }
            for cell in cells
        }
        attacks: dict[FlipList, Task] = {}
        lists = dict.fromkeys(flip_list for by_seed in absent.values() for flip_list in by_seed.values())
        for wanted in sorted(lists, key=lambda flip_list: -flip_list.rate):
            new = Task(
                wanted.name, wanted.command, START + estimates.attack_seconds(wanted), jobs.WORKER_BYTES
            )
            attacks[wanted] = next((task for longer, task in attacks.items() if longer.contains(wanted)), new)

        tasks = sorted(dict.fromkeys(attacks.values()), key=lambda task: task.seconds)
        for cell in sorted(absent, key=self.seconds):
            tasks += self.tasks_of(cell, {seed: attacks[wanted] for seed, wanted in absent[cell].items()})
        return list(dict.fromkeys(tasks))

    def estimate(self, tasks: list[Task]) -> float:
        """The seconds until all have ended: their total over the workers, unless one alone takes longer."""
        seconds = [task.seconds for task in tasks]
        return max(sum(seconds) / self.executor.workers, *seconds)


def search_runs(cell: Cell) -> int:
    """How many models the search before this cell trains. Without a search, none."""
    trials = cell.trials
    if cell.grid:
        trainer, selecting = search_space.trainer_named(cell.method)
        start, kind = settings.create(trainer.settings_class, selecting), search_space.kind_of(cell.method)
        space = search_space.read(search_space.GRID, kind, cell.method, start, cell.settings)
        trials = len(search_space.grid(space))
    return trials * len(commands.search_seeds(cell))


def is_long(cell: Cell) -> bool:
    """Does it need --long? The committed times decide, so that a command makes the same cells anywhere."""
    return estimates.seconds(cell) > LONG_SEED or estimates.seconds(cell) * search_runs(cell) > LONG_SEARCH
