"""Make the runs that some tables lack, cheapest first, and then write those tables and their figures.

    bash run_all.sh dagcn --only cora citeseer
    bash run_all.sh mine.toml

docs/reproducing.md and docs/tables.md have the details.
"""

import argparse
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

import data
import flips
from common import methods, runs
from common.errors import UNAVAILABLE, Unavailable, UserError, note, printable
from common.files import ROOT, runs_dir
from engine import cli
from engine.memory import GIB
from experiments import commands, estimates, jobs
from experiments.plan import Plan, Task, is_long
from experiments.progress import Progress, explain
from reports import archive, table_files
from reports.items import OUTLINE, TABLES
from reports.markup import duration
from reports.table_files import FULL, Cell, items, stages
from reports.user_table import UserTable

TOO_LONG = "not run: it takes hours, and --long includes it"
SELECTORS = ("dataset", "method", "part", "row", "column")  # the fields of a cell that --only can name


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    parser.prog = "bash run_all.sh"
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"stages, items or .toml files (default: {', '.join(FULL)})")
    add("--list", action="store_true", help="show the stages, tables and figures, and what is done")
    add("--plan", action="store_true", help="print the plan and its commands, and run none")
    add("--only", nargs="+", action="extend", default=[], metavar="WORD", help="graphs, methods, rows...")
    add("--seeds", type=cli.positive, metavar="N", help="at most so many a cell")
    add("--tag", default="", metavar="NAME", help="label the runs of an edited variant")
    add("--long", action="store_true", help="include the cells that take hours")
    add("--afresh", action="store_true", help="train the cells that a table file would take from results/")
    add("--from", type=Path, dest="source", metavar="DIR", help="first copy in its runs that still count")
    add("--out", type=Path, default=runs_dir(), metavar="DIR", help="for all output (default: runs/)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: every GPU, else the CPU)")
    jobs.add_flags(parser, "one a core")
    args = parser.parse_intermixed_args(argv)
    known = [*stages(), *items()]
    for name in args.names:
        if name not in known and not name.endswith(".toml"):
            parser.error(f"{name!r} is no stage, item or .toml file: choose from {', '.join(known)}")
    if not re.fullmatch(r"\S*", args.tag):
        parser.error("--tag takes one word")
    args.names = args.names or (known if args.list else list(FULL))
    return args


# ---- Choosing the cells ----


@contextmanager
def naming(file: str, cell: Cell) -> Iterator[None]:
    """Say where in a table file a mistake is. Flips that are yet to be made are no mistake."""
    try:
        with suppress(Unavailable):
            yield
    except UserError as error:
        raise UserError(f"{file}: row {cell.row!r}, column {cell.column!r}: {error}") from None


def read_tables(args: argparse.Namespace) -> dict[str, UserTable]:
    """The user's table files, checked as far as they can be without their graphs."""
    tables: dict[str, UserTable] = {}
    for name in dict.fromkeys(name for name in args.names if name.endswith(".toml")):
        file = table_files.read(Path(name))
        if file.name in (*OUTLINE, *TABLES, *(table.file.name for table in tables.values())):
            raise UserError(f"{name} would overwrite the other table called {file.name}. Rename the file.")
        for cell in file.cells.values():
            with naming(name, cell):
                commands.parsed(cell, args.out)
        tables[name] = UserTable(file, args.afresh)
    return tables


def cells_of(name: str) -> list[Cell]:
    """The cells of one of our stages or items. A stage leaves those that its tables inherit to their own."""
    group = stages().get(name) or items()[name]
    cells = (cell for table in group.tables for cell in table_files.ours(table).cells.values())
    return [cell for cell in cells if name in items() or not cell.inherited]


def narrowed(named: dict[str, list[Cell]], only: list[str]) -> dict[str, list[Cell]]:
    """The cells that --only selects. Words of one kind add up, and kinds narrow each other."""
    everything = [cell for cells in named.values() for cell in cells]
    known = {kind: list(dict.fromkeys(short(cell, kind) for cell in everything)) for kind in SELECTORS}
    wanted: dict[str, set[str]] = {}
    for given in only:
        for word in [given] if given in (*known["row"], *known["column"]) else given.split(","):
            kind = next((kind for kind in SELECTORS if word in known[kind]), None)
            if kind is None:
                choices = "; ".join(f"{kind}s {', '.join(known[kind])}" for kind in SELECTORS[:3])
                advice = f"Name a row, a column, or one of: {choices}." if everything else "It needs no runs."
                raise UserError(f"--only {word} is in no cell that {' or '.join(named)} trains. {advice}")
            wanted.setdefault(kind, set()).add(word)

    chosen = {
        name: [cell for cell in cells if all(short(cell, kind) in words for kind, words in wanted.items())]
        for name, cells in named.items()
    }
    if everything and not any(chosen.values()):
        raise UserError(f"no cell has all of --only {' '.join(only)}. --plan without it shows the cells.")
    return {name: cells for name, cells in chosen.items() if cells or not named[name]}


def short(cell: Cell, kind: str) -> str:
    """A cell's word of this kind, without the folders of a user's graph or model."""
    shortened = {"dataset": Path(cell.dataset).name, "method": methods.recorded(cell.method)}
    return shortened.get(kind) or getattr(cell, kind)


def tagged(cell: Cell, tag: str) -> Cell:
    return replace(cell, flags=cell.flags | {"tag": tag}) if tag and cell.method != "ooc" else cell


def distinct(cells: Iterable[Cell], most_seeds: int | None = None) -> list[Cell]:
    """Each once. Of cells that differ only in their number of seeds, the one with the most."""
    alike = runs.grouped(cells, key=lambda cell: replace(cell, seeds=1))
    longest = (max(same, key=lambda cell: cell.seeds) for same in alike.values())
    return [replace(cell, seeds=min(cell.seeds, most_seeds or cell.seeds)) for cell in longest]


def choose(args: argparse.Namespace, tables: dict[str, UserTable]) -> dict[str, list[Cell]]:
    """The cells to train for each name, under --only, --seeds and --tag."""
    named = {name: tables[name].to_train() if name in tables else cells_of(name) for name in args.names}
    return {
        name: distinct((tagged(cell, args.tag) for cell in cells), args.seeds)
        for name, cells in narrowed(named, args.only).items()
    }


# ---- Getting the graphs. This is done once and here, since a cluster's nodes may have no network. ----


def why_absent(graph: str, perturb: str = "") -> str:
    """Bring a graph's files, or a published attacked graph's, into the cache. Returns why not, or nothing."""
    try:
        if perturb:
            flips.perturb(data.load(graph), perturb)
        elif graph in data.NAMES:
            data.download(graph)
    except Unavailable as reason:
        return str(reason)
    return ""


def fetch(cells: list[Cell]) -> tuple[dict[Cell, str], list[str]]:
    """The reason of each cell whose files cannot be had, and the names of those graphs."""
    needs = runs.grouped(cells, key=lambda cell: (cell.dataset, ""))
    published = [cell for cell in cells if cell.perturb.partition(":")[0] in flips.PUBLISHED]
    needs |= runs.grouped(published, key=lambda cell: (cell.dataset, cell.perturb))
    reasons: dict[Cell, str] = {}
    lacking = []
    for (graph, perturb), needing in needs.items():
        if needing[0] not in reasons and (why := why_absent(graph, perturb)):
            reasons |= dict.fromkeys(needing, why)
            lacking.append(f"{graph} under {perturb}" if perturb else graph)
            note(f"skipped {lacking[-1]}: {why}")
    return reasons, lacking


def check(file: str, cells: list[Cell], progress: Progress) -> None:
    """Refuse those mistakes in a table file that show only on its graphs."""
    for graph, some in runs.grouped(cells, key=lambda cell: cell.dataset).items():
        for cell in [] if why_absent(graph) else some:
            with naming(file, cell):
                progress.check(cell)


def on_one_graph(cells: list[Cell], progress: Progress, dry: bool) -> list[Cell]:
    """The quick stage keeps to the first graph that can be had or, if `dry`, that it has used."""
    graphs = list(dict.fromkeys(cell.dataset for cell in cells))
    if dry:
        graph = next((cell.dataset for cell in cells if progress.done(cell)), graphs[0])
    else:
        for graph in graphs:
            if not (why := why_absent(graph)) or graph == graphs[-1]:
                break
            note(f"skipped {graph}: {why}")
        name = "the built-in synthetic graph" if graph == "synthetic" else graph
        note(f"quick uses {name}. Its runs are shortened, so they are not the papers' results.")
    return [cell for cell in cells if cell.dataset == graph]


# ---- Saying what will be done ----


def overview(named: dict[str, list[Cell]], plan: Plan) -> str:
    """A line for each part of a stage, and for each table or figure. The times are one worker's."""
    layout = f"{{:<{max(map(len, named)) + 2}}}{{:<12}}{{:>12}}{{:>16}}{{:>13}}   {{}}"
    lines = [layout.format("", "part", "runs done", "left, one core", "--long adds", "")]
    for name, cells in named.items():
        group = (stages() | items()).get(name)
        about = group.about if group else ""
        parts = runs.grouped(cells, key=lambda cell: cell.part) if name in stages() else {"": cells}
        for part, some in parts.items():
            done = f"{sum(len(plan.done[cell]) for cell in some)} of {sum(cell.seeds for cell in some)}"
            usual = plan.seconds_left([cell for cell in some if not is_long(cell)])
            long = plan.seconds_left([cell for cell in some if is_long(cell)])
            lines.append(layout.format(name, part, done, duration(usual), duration(long), about))
            name = about = ""
    return "\n".join(map(str.rstrip, lines))


def methods_by_graph(cells: Iterable[Cell]) -> dict[str, str]:
    graphs = runs.grouped(cells, key=lambda cell: short(cell, "dataset"))
    return {
        graph: ", ".join(dict.fromkeys(short(cell, "method") for cell in some))
        for graph, some in graphs.items()
    }


def announce(plan: Plan, cells: list[Cell], long: list[Cell], tasks: list[Task]) -> None:
    executor = plan.executor
    for graph, names in methods_by_graph(long).items():
        print(f"Left out on {graph}, unless you add --long: {names}.")
    large = (
        cell for cell in cells if cell.dataset in data.NAMES and estimates.memory(cell) > executor.capacity
    )
    for graph, names in methods_by_graph(large).items():
        print(f"May not fit in {executor.capacity / GIB:.1f} GiB on {graph}, and skipped if so: {names}.")
    if first := [task for task in tasks if not task.cell]:
        print(f"Searches and lists of flips to make first: {len(first)}.")
    if tasks:
        count, time = sum(len(task.seeds) for task in tasks), duration(plan.estimate(tasks))
        if plan.pace != 1:
            time += ", judging by the runs made so far"
        elif executor.gpu:
            time += " at a CPU's pace"
        print(f"Runs to make: {count}, {executor.workers} at a time on {executor.where}, in about {time}.")
    sys.stdout.flush()


# ---- Doing it ----


def outcome(task: Task) -> str:
    if task.status:
        return f"{'skipped' if task.status == UNAVAILABLE else 'FAILED'} {task.name}: {task.error()}"
    scores = re.findall(r"^\S.*?: (validation .*)", task.output(), re.MULTILINE)
    return ": ".join([task.name, *scores[-1:]])


def execute(tasks: list[Task], plan: Plan) -> list[Task]:
    """Run the tasks, each after those that it needs. Returns those that were skipped or failed."""
    left, ended = list(tasks), []
    layout = "{percentage:3.0f}% |{bar:20}| {elapsed} gone, about {remaining} to go"
    bar = tqdm(
        total=sum(task.seconds for task in left), bar_format=layout, smoothing=0, leave=False, disable=None
    )

    def on_end(task: jobs.Job) -> list[Task]:
        assert isinstance(task, Task)
        left.remove(task)
        if task.cell and task.status not in (0, UNAVAILABLE) and len(task.seeds) > 1:
            singles = [plan.task(task.cell, [seed], []) for seed in task.seeds]  # a bad seed costs no other
            left.extend(singles)
            return singles
        waiting = [other for other in left if task in other.needs]
        for dropped in waiting if task.status else []:
            left.remove(dropped)
        ended.append(task)
        bar.total = bar.n + task.seconds + sum(other.seconds for other in left)
        bar.update(task.seconds)
        bar.write(f"[{len(ended)}/{len(ended) + len(left)}] {printable(outcome(task))}", sys.stderr)
        return [other for other in waiting if other in left and set(other.needs) <= set(ended)]

    with bar:
        plan.executor.run([task for task in tasks if not task.needs], on_end, meanwhile=bar.refresh)
    return [task for task in ended if task.status]


def write_report(out: Path, only: list[str]) -> bool:
    """The whole report, or `only` these items. Returns whether nothing went wrong."""
    needs_runs = not only or any(items()[name].tables for name in only)
    if needs_runs and not any(out.glob("records/*")):
        note("there is no report, since no run has finished.")
        return True
    command = [
        sys.executable,
        str(ROOT / "report.py"),
        str(out.absolute()),
        *(["--only", *only] if only else []),
    ]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)  # held back, as Ctrl-C reaches it too
    sys.stderr.write(done.stderr)
    return done.returncode == 0


def write_up(names: list[str], tables: dict[str, UserTable], args: argparse.Namespace) -> bool:
    """The user's tables from their finished runs, and the report's part for our names."""
    progress = Progress(args.out)
    for table in tables.values():
        done = {cell: list(progress.done(tagged(cell, args.tag)).values()) for cell in table.to_train()}
        print(table.write(done, args.out), flush=True)
    ours = [name for name in names if name not in tables]
    whole = args.tag or any(name in stages() for name in ours)  # a tagged run fills no table of the papers
    return not ours or write_report(args.out, [] if whole else ours)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    out, dry, tables = args.out, args.list or args.plan, read_tables(args)
    if args.source:
        note(f"runs by today's code that were copied from {args.source}: {archive.unpack(args.source, out)}")
    named, progress = choose(args, tables), Progress(out)
    executor = jobs.executor(out, args.device, args.workers, args.slurm)
    if not dry:
        cli.check_writable(out / "report.md", "--out")
        jobs.stop_like_ctrl_c()
        for name in tables:
            check(name, [cell for cell in named.get(name, []) if args.long or not is_long(cell)], progress)
    if "quick" in named:
        named["quick"] = on_one_graph(named["quick"], progress, dry)
    plan = Plan([cell for cells in named.values() for cell in cells], progress, executor)
    print(overview(named, plan), flush=True)
    if args.list:
        return 0

    unfinished = [cell for cell in distinct(plan.done) if plan.to_do(cell)]
    long = [cell for cell in unfinished if is_long(cell) and not args.long]
    cells = [cell for cell in unfinished if cell not in long]
    tasks = plan.tasks(cells, progress.probably_absent_list)
    announce(plan, cells, long, tasks)
    if args.plan:
        for task in tasks:
            print(f"python {shlex.join(task.command)}  # {duration(task.seconds)}")
        return 0

    reasons, lacking = fetch(cells)
    for done in plan.done.values():  # as its script would, in case an edit has run and been undone since
        for record in done.values():
            runs.reuse(out, record)
    tasks = plan.tasks((cell for cell in cells if cell not in reasons), progress.absent_list)
    trouble = execute(tasks, plan)
    for failed in trouble:
        affected = [failed, *(task for task in tasks if failed in task.needs)]
        reasons |= {task.cell: outcome(failed) for task in affected if task.cell}
    explain(out, plan.done, dict.fromkeys(long, TOO_LONG) | reasons)
    written = write_up(list(named), tables, args)

    if lacking:
        note(f"skipped for want of their files, as said above: {', '.join(lacking)}")
    for task in trouble:
        note(f"{outcome(task)} (log: {task.log})")
    return 0 if written and all(task.status == UNAVAILABLE for task in trouble) else 1
