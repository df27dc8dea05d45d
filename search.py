"""Tune methods on validation data, or sweep a few settings. The best are saved for --preset tuned.

    python search.py --dataset cora --method dagcn --vary tau=0.3,0.7 beta=1,2      # a table and a figure
    python search.py --dataset cora --method dagcn --trials 40
    python search.py --dataset amherst41 --method gcn mowst-star-gcn --trials 30    # an equal budget
    python search.py --dataset penn94 --method gcn mowst-star-gcn --grid            # Mowst's published grid

The graph loses its test labels before any trial sees it. The same command carries on after an interruption,
and a larger --trials adds to it. docs/searching.md has the details.
"""

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.trial import FrozenTrial, TrialState

import flips
from common import runs
from common.errors import Unavailable, UserError, note, run_script
from data.graph import Graph
from engine import cli, presets, runner
from engine.scoring import METRICS
from experiments import jobs, search_space, study
from experiments.study import Search
from reports import sweep

SWEPT = ("gcn", "mowst-gcn", "dagcn", "tutor")  # with no --method, the first that has every varied setting


def parse(argv: list[str]) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add, many = parser.add_argument, dict[str, Any](nargs="+", action="extend", default=[])
    add("--method", **many, metavar="NAME", help="such as gcn, mowst-gcn, mowst-star-sage, dagcn")
    cli.add_graph_flags(parser)
    cli.add_seed_flags(parser, study.SEEDS)
    add("--vary", **many, metavar="NAME=A,B", help="try every combination, and write a table and a figure")
    add("--trials", type=cli.positive, metavar="N", help=f"a method (default: {study.TRIALS}, or a grid)")
    add("--grid", action="store_true", help="try every point of Mowst's published grid, or of --space")
    add("--space", type=Path, metavar="TOML", help="what to vary (default: paper/spaces.toml)")
    add("--set", **many, metavar="NAME=VALUE", help="hold settings fixed, such as hidden=64")
    add("--final", **many, metavar="NAME=VALUE", help="lay these over the winner before it is saved")
    add("--metric", choices=METRICS, help="the score to tune for; short for --set metric=NAME")
    add("--preset", choices=("released", "paper", "general"), help="to start from (default: a run's own)")
    add("--perturb", default="", metavar="FLIPS", help="tune on an attacked graph, such as prognn:0.2")
    add("--no-prune", action="store_true", help="run every trial to its end")
    jobs.add_flags(parser, "1, which makes a search repeatable")
    add("--worker", type=int, help=argparse.SUPPRESS)
    cli.add_machine_flags(parser)
    args = parser.parse_args(argv)
    if args.vary and args.space:
        parser.error("--vary and --space both say what to vary: leave one out")
    if not (args.method or args.vary):
        parser.error("name a method, as in --method gcn")
    if not args.method:
        varied = {word.partition("=")[0].replace("-", "_") for word in args.vary}
        args.method = [max(SWEPT, key=lambda method: len(varied & search_space.defaults_of(method).keys()))]
    args.method = list(dict.fromkeys(args.method))
    args.set = [*args.set, *([f"metric={args.metric}"] if args.metric else [])]
    return args


def prepare(args: argparse.Namespace, graph: Graph, options: runner.Options) -> list[Search]:
    """A search for each method. All are checked before the first one trains."""
    helds = search_space.assigned("--set", args.set, args.method)
    sweeps = search_space.assigned("--vary", args.vary, args.method, lists=True)
    for name in helds[0].keys() & sweeps[0].keys():
        raise UserError(f"{name} is both held fixed and varied. Leave it out of --set or of --vary.")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    graphs = {seed: graph if seed == seeds[0] else cli.load_graph(args, seed) for seed in seeds}
    if options.perturb:
        graphs = {seed: flips.perturb(clean, options.perturb)[0] for seed, clean in graphs.items()}
    path = args.space or (search_space.GRID if args.grid else search_space.SPACES)
    return [
        study.define(
            method,
            graphs,
            options,
            varied or path,
            held=held,
            preset=args.preset,
            grid=args.grid or bool(varied),
            trials=args.trials,
            prune=not args.no_prune,
        )
        for method, held, varied in zip(args.method, helds, sweeps, strict=True)
    ]


def shown(params: dict[str, Any], space: search_space.Space) -> str:
    """A trial's settings in words, less those held fixed."""
    fixed = search_space.constants(space)
    words = (f"{name} {sweep.text(value)}" for name, value in params.items() if name not in fixed)
    return ", ".join(words) or "the starting settings"


def outcome(trial: FrozenTrial) -> str:
    if trial.state == TrialState.COMPLETE:
        return f"validation {trial.value:.2f}"
    return "pruned" if trial.state == TrialState.PRUNED else f"failed ({trial.user_attrs['error']})"


def run_trials(searches: list[Search], args: argparse.Namespace, argv: list[str]) -> None:
    to_do = {(search.method, number) for search in searches for number in search.to_do()}
    earlier = {(search.method, trial.number) for search in searches for trial in search.ended().values()}
    total, workers = sum(search.budget for search in searches), args.workers or 1
    troubles = ["a script was edited meanwhile"]

    def show_new() -> None:
        for search in searches:
            for number, trial in search.ended().items():
                if (search.method, number) in to_do and (search.method, trial.number) not in earlier:
                    to_do.remove((search.method, number))
                    words = f"{outcome(trial)}; {shown(trial.params, search.space)}"
                    note(f"[{total - len(to_do)}/{total}] {search.method} trial {number}: {words}")

    def on_end(job: jobs.Job) -> list[jobs.Job]:
        if job.status:
            troubles.append(f"a worker failed: {job.error()} (log: {job.log})")
        return []

    if args.worker is not None or (args.slurm is None and workers == 1):
        for search in searches:
            search.work(show_new, args.worker or 0, workers)
        return

    jobs.stop_like_ctrl_c()
    needed = sorted({number % workers for _, number in to_do})
    queue = [jobs.Job(f"search {n}", ["search.py", *argv, "--worker", str(n)]) for n in needed]
    jobs.executor(args.out, args.device, workers, args.slurm).run(queue, on_end, meanwhile=show_new)
    if to_do:
        raise UserError(f"{len(to_do)} trials did not end: {troubles[-1]}. The same command carries on.")


def conclude(search: Search, final: dict[str, Any], graph: Graph, out: Path) -> dict[str, Any]:
    """Save the best trial's settings, with `final` laid over them; of equals, the earliest."""
    ended, unfit = search.ended(), search.to_do()
    scores = {n: trial.value or 0.0 for n, trial in ended.items() if trial.state == TrialState.COMPLETE}
    if not scores:
        error = Unavailable if len(unfit) == search.budget else UserError
        raise error(f"no trial of {search.method} gave a score. The first: {outcome(ended[0])}")
    best = max(scores, key=scores.__getitem__)
    pruned = sum(trial.state == TrialState.PRUNED for trial in ended.values())
    about = {
        "mode": "grid" if search.points else "tpe",
        "trials": len(ended),
        "pruned": pruned,
        "failed": len(ended) - len(scores) - pruned,
        "open": len(unfit),  # of those that failed, for want of memory
        "seconds": round(sum(trial.user_attrs["seconds"] for trial in ended.values()), 1),
        "cpu_seconds": round(sum(trial.user_attrs["cpu_seconds"] for trial in ended.values()), 1),
        "seeds": list(search.graphs),
        "perturb": Path(search.options.perturb).name,
        "metric": search.start.metric,
        "val_score": round(scores[best], 3),
        "start_val_score": None if search.points else scores.get(0),
        "best_trial": best,
        "chosen": ended[best].params,
        "final": final,
        "space": search.space,
        "study": search.folder.name,
        "code": search.trainer.code(search.start),
        "commit": runs.commit(),
    }
    path = presets.write_tuned(
        out, graph, search.method, search.settings_of(ended[best].params | final), about
    )
    return {"method": search.method, "dataset": graph.name, "split": graph.split, **about, "file": str(path)}


def summary(result: dict[str, Any]) -> str:
    start = "" if result["start_val_score"] is None else f" (from {result['start_val_score']:.2f})"
    words = shown(result["chosen"], result["space"])
    if result["final"]:
        words += f"; then {shown(result['final'], {})}"
    if result["open"]:
        words += f"\n  {result['open']} failed for want of memory, and the same command tries them again"
    return (
        "{method} on {dataset}: validation {metric} {val_score:.2f}{start}, the best of {trials} trials "
        "({pruned} pruned, {failed} failed, {seconds:.0f} s)\n"
        "  {words}\n"
        "  saved for --preset tuned in {file}"
    ).format(**result, start=start, words=words)


def swept(search: Search, graph: Graph) -> sweep.Sweep:
    trials = search.ended().values()
    points = [sweep.Point(trial.params, trial.user_attrs.get("scores", [])) for trial in trials]
    place = f"{graph.name} (synthetic)" if graph.synthetic else graph.name
    if search.options.perturb:
        place += f" under {Path(search.options.perturb).name}"
    return sweep.Sweep(f"{search.method} on {place}", search.start.metric, search.space, points)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = parse(argv)
    sent = args.slurm is not None and args.worker is None  # the login node need not have the jobs' device
    device = cli.set_up_machine(argparse.Namespace(**vars(args) | {"device": "cpu"}) if sent else args)
    cli.check_writable(args.out / "tuned" / "settings.json", "--out")
    graph = cli.load_graph(args, args.first_seed)
    searches = prepare(args, graph, runner.Options(args.out, device, args.memory, args.perturb))
    finals = search_space.assigned("--final", args.final, args.method)
    for search, final in zip(searches, finals, strict=True):
        search.settings_of(final)  # a wrong value shows now
    if args.worker is not None:
        run_trials(searches, args, argv)
        return 0

    with ExitStack() as stack:  # the same command in a second terminal waits, and then finds the trials done
        for folder in sorted({search.folder for search in searches}):
            stack.enter_context(FileLock(folder / "lock"))
        run_trials(searches, args, argv)

    status = 0
    for search, final in zip(searches, finals, strict=True):
        try:
            result = conclude(search, final, graph, args.out)
        except UserError as error:  # the other methods still get their settings
            note(f"error: {error}")
            status = min(status or error.status, error.status)  # a failure outranks a skip
            continue
        text = summary(result)
        if args.vary:
            points, stem = swept(search, graph), args.out / "sweeps" / search.folder.name
            result["sweep"] = list(map(str, sweep.write(points, stem)))
            text = f"{sweep.table(points)}\n\n{text}\n  the table and its figure: {stem}.csv, .png and .pdf"
        print(json.dumps(result) if args.json else text)
    return status


if __name__ == "__main__":
    run_script(main)
