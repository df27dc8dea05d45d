"""Train the first seed of stored cells again, and compare its accuracy with the record's.

    python recheck.py                              # the cells of results/ that took under 10 s a seed
    python recheck.py --quick                      # GCN, Mowst, DaGCN, Tutor and an attack, in about a minute
    python recheck.py --only dagcn cora released   # named ones, however long they took

Each run takes its settings, graph, split and attack from its record, and today's code. Nothing is stored.
The exit status is 1 if a run differs, and otherwise 3 if one could not be made here.
"""

import argparse
import math
import statistics
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import data
import flips
from common import own_code, settings
from common.errors import UNAVAILABLE, Unavailable, UserError, note, run_script
from common.files import ROOT
from common.runs import Record
from data.prognn import STEMS
from engine import cli, runner, training
from engine.inputs import Inputs
from engine.presets import Resolved
from experiments import search_space
from reports import cells, markup
from reports.cells import Runs, get_path

SECONDS = 10
# Other rounding flips a few close nodes, or moves the best epoch. docs/reproducing.md argues for these.
TOLERANCE = 1.0  # points
FEWEST = 500  # a smaller set of nodes may differ by as many nodes as one of this size
DEVIATIONS = 3  # of the cell's seeds, where other rounding can make another run altogether
NUDGES = 8  # runs with other rounding, before a run is said to differ
QUICK = ("gcn", "mowst-gcn", "dagcn", "tutor")
KINDS = ("dataset", "method", "preset", "split", "perturb")
PARTS = ("val", "test")
SAME, CLOSE, DIFFERS, SKIPPED = "same", "within tolerance", "DIFFERS", "skipped"


def amount(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=ROOT / "results", help="default: results/")
    words = "graphs, methods, presets, splits or attacks"
    add("--only", nargs="+", action="extend", default=[], metavar="WORD", help=words)
    add(
        "--under",
        type=amount,
        metavar="S",
        help=f"median seconds a seed (default: {SECONDS}; any with --only)",
    )
    add(
        "--tolerance", type=amount, default=TOLERANCE, metavar="X", help=f"in points (default: {TOLERANCE:g})"
    )
    add("--quick", action="store_true", help="one short run each of four methods and of an attacked graph")
    add("--list", action="store_true", help="show the cells and their seconds, and train nothing")
    cli.add_machine_flags(parser)
    for action in parser._actions:  # a record is repeated most closely as it was made
        if action.dest == "device":
            action.default, action.help = "cpu", "of the kind that made the records (default: cpu)"
        elif action.dest == "threads":
            action.help = "CPU threads (default: each record's)"
    args = parser.parse_args(argv)
    if not args.tolerance and args.device != "cpu":
        parser.error(
            "--tolerance 0 needs --device cpu: a GPU adds in no fixed order, and repeats no run exactly"
        )
    return args


def seconds(cell: Runs) -> float:
    return statistics.median(cell.values("seconds"))


def choose(tested: list[Runs], words: list[str], under: float | None) -> list[Runs]:
    """Cheapest first. Words of one kind add up; kinds narrow each other."""
    kinds = {kind: {cell[kind] for cell in tested} & set(words) for kind in KINDS}
    for word in set(words).difference(*kinds.values()):
        raise UserError(f"--only {word} is in no tested cell of this folder. --list --under inf shows them.")
    limit = (math.inf if words else SECONDS) if under is None else under
    named = (cell for cell in tested if all(cell[kind] in some for kind, some in kinds.items() if some))
    if chosen := sorted((cell for cell in named if seconds(cell) < limit), key=seconds):
        return chosen
    raise UserError("no tested cell is left to check. Raise --under, or give --only other words.")


def quick(tested: list[Runs]) -> list[Runs]:
    """The cheapest run of each method of QUICK, as its preset has it, and of an attacked graph of Pro-GNN."""
    plain = sorted((cell for cell in tested if not (cell["changed"] or cell.additions)), key=seconds)
    kinds = {name: cells.select(plain, method=name, perturb="") for name in QUICK}
    attacked = (cell for cell in plain if cell["perturb"].startswith(("meta", "prognn")))
    kinds["an attacked graph"] = [
        cell for cell in attacked if cell["dataset"] in STEMS and cell["split"] == "public"
    ]
    for name in (name for name, some in kinds.items() if not some):
        raise UserError(f"--quick needs a tested cell of {name}. Choose the cells with --only instead.")
    return [some[0] for some in kinds.values()]


class Rerun:
    """A record's run, by today's code."""

    def __init__(self, record: Record, device: torch.device, args: argparse.Namespace):
        if record.get("own") or (record["perturb"] and ":" not in record["perturb"]):
            raise Unavailable("it was made from files that a record does not locate")
        if record["device"] != device.type:
            raise Unavailable(f"it was made on {record['device']}, which draws other random numbers")
        if record["settings"].get("time_limit"):
            raise Unavailable("it had a --time-limit, so what it trained depended on the clock")
        trainer, _ = search_space.trainer_named(record["method"])
        s = settings.create(trainer.settings_class, record["settings"])  # never today's preset
        seed, directed = record["seed"], bool(record.get("directed"))
        clean = data.load(record["dataset"], seed, record["split"], directed=directed)
        torch.set_num_threads(args.threads or record["threads"])
        memory = "low" if record.get("low_memory") and args.memory == "auto" else args.memory
        options = runner.Options(device=device, memory=memory, perturb=record["perturb"])
        self.run = runner.Run(trainer, clean, Resolved(s, record["preset"], record["changed"]), seed, options)

    def at_epoch(self, wanted: int) -> Record:
        """Both accuracies after that epoch of the last phase. Empty if today's run stops before it."""
        state, run = training.RunState(), self.run
        latest: list[Any] = []
        by_phase: dict[int, Record] = {}

        def probe(model: Any, g: Inputs) -> dict[str, Any]:
            latest[:] = model, g
            return {}

        def watch(epochs: int, _: float) -> None:
            if epochs - state.epochs == wanted:
                model, g = latest
                with torch.no_grad():
                    prediction = model.predict(g)
                by_phase[state.phases] = {
                    f"{part}_acc": runner.score(prediction, run.graph.y, nodes, "accuracy", {})["acc"]
                    for part, nodes in zip(PARTS, (run.graph.val, run.graph.test), strict=True)
                }

        s = run.s
        if s.patience and not run.trainer.preliminary_phases(s):  # a near tie can end the patience too
            s = replace(s, patience=max(s.patience, wanted))
        state.probe, state.watch = probe, watch
        with training.tracking(state):
            runner.train(run.trainer, run.graph, s, run.seed, run.options)
        return by_phase.get(state.phases, {})

    def nudged(self, units: int) -> Record:
        """The run with other rounding: its learning rate is raised by units of float32's last place."""
        run = self.run
        s = replace(run.s, lr=run.s.lr * (1 + units * torch.finfo(torch.float32).eps))
        return replace(run, chosen=replace(run.chosen, settings=s)).train().record


def allowance(cell: Runs, part: str, tolerance: float, widen: bool = True) -> float:
    """In points. BatchNorm and aimed attacks amplify rounding, as does training on from a chosen epoch."""
    points = tolerance * max(1, FEWEST / get_path(cell.records[0], f"details.{part}.nodes"))
    in_phases = "best_epoch" not in cell["details"] or cell["settings"].get("pretrain", "none") != "none"
    is_chaotic = in_phases or cell["settings"].get("batch_norm") or cell["perturb"].startswith(flips.AIMED)
    if widen and tolerance and len(cell) > 1 and is_chaotic:
        return max(points, DEVIATIONS * statistics.stdev(cell.values(f"{part}_acc")))
    return points


def excesses(cell: Runs, new: Record, tolerance: float, widen: bool = True) -> dict[str, str]:
    """The parts whose accuracy differs by more than is allowed, and by how much."""
    beyond = {}
    for part in PARTS:
        gap, allowed = abs(new[f"{part}_acc"] - cell[f"{part}_acc"]), allowance(cell, part, tolerance, widen)
        if round(gap, 2) > round(allowed, 2):
            beyond[part] = f"{part} by {gap:.2f}, over {allowed:.2f}"
    return beyond


def by_other_rounding(cell: Runs, rerun: Rerun, new: Record, tolerance: float) -> Record:
    """A nudged run within the plain tolerance of the record. Empty if none is, or if nudging does nothing."""
    for units in range(1, NUDGES + 1):
        other = rerun.nudged(units)
        if all(other[f"{part}_acc"] == new[f"{part}_acc"] for part in PARTS):
            break
        if not excesses(cell, other, tolerance, widen=False):
            return other
    return {}


def outcome(cell: Runs, rerun: Rerun, new: Record, tolerance: float) -> str:
    if new["task"] != cell["task"]:
        return f"{DIFFERS}: the graph, split or attack is another"
    if not (beyond := excesses(cell, new, tolerance)):
        return CLOSE if excesses(cell, new, 0) else SAME
    # One validation node can move the best epoch by hundreds. Then like must be compared with like.
    then, now = cell["details"].get("best_epoch"), new["details"].get("best_epoch")
    if tolerance and "val" not in beyond and then != now:
        alike = rerun.at_epoch(then)
        if alike and not excesses(cell, alike, tolerance):
            return (
                f"{CLOSE} at the record's epoch {then} (test {alike['test_acc']:.2f}); now {now} is the best"
            )
    if tolerance and (other := by_other_rounding(cell, rerun, new, tolerance)):
        return (
            f"{CLOSE} with other rounding (validation {other['val_acc']:.2f}, test {other['test_acc']:.2f})"
        )
    return f"{DIFFERS}: {', '.join(beyond.values())}"


def led_by(cell: Runs, device: torch.device) -> Runs:
    """With the seeds of this kind of device first, as no other can repeat them."""
    return Runs.of(sorted(cell.records, key=lambda record: record["device"] != device.type))


def check(cell: Runs, device: torch.device, args: argparse.Namespace) -> list[str]:
    """Both accuracies, stored and new, and the outcome."""
    try:
        with own_code.only(()):
            rerun = Rerun(cell.records[0], device, args)
            new = rerun.run.train().record
    except own_code.NotNamed:
        return ["", "", f"{SKIPPED}: it runs a user's own file"]
    except UserError as error:
        return ["", "", f"{SKIPPED if isinstance(error, Unavailable) else DIFFERS}: {error}"]
    scores = (f"{cell[f'{part}_acc']:.2f} -> {new[f'{part}_acc']:.2f}" for part in PARTS)
    return [*scores, outcome(cell, rerun, new, args.tolerance)]


def label(cell: Runs) -> str:
    tag = cell["tag"] and f"--tag {cell['tag']}"
    return cells.printable(" ".join(filter(None, [cell["method"], cell["preset"], cell.flags, tag])))


def show(rows: list[list[str]]) -> None:
    print("\n".join("  ".join(row).rstrip() for row in markup.aligned(rows)))


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    tested = cells.arrange(cells.read(args.folder)).tested
    if not args.only:  # the other kind of device draws other random numbers
        kind = cells.kind_of_device(args.device)
        tested = [cell for cell in tested if kind in cell.devices] or tested
    chosen = choose(tested, args.only, math.inf if args.quick else args.under)
    if args.quick:
        chosen = quick(chosen)
    if args.list:
        rows = [[cell.condition.name, label(cell), f"{seconds(cell):.1f}"] for cell in chosen]
        show([["graph", "cell", "seconds"], *rows])
        return 0

    device, rows = cli.set_up_machine(args), []
    note(f"cells to train again: {len(chosen)}, in about {sum(map(seconds, chosen)):.0f} s")
    for n, cell in enumerate((led_by(cell, device) for cell in chosen), 1):
        rows.append([cell.condition.name, label(cell), str(cell["seed"]), *check(cell, device, args)])
        note(f"[{n}/{len(chosen)}] {label(cell)} on {cell.condition.name}: {rows[-1][-1]}")
    show([["graph", "cell", "seed", "validation", "test", "stored -> now"], *rows])
    counts = {word: sum(row[-1].startswith(word) for row in rows) for word in (SAME, CLOSE, DIFFERS, SKIPPED)}
    print("; ".join(f"{word}: {count}" for word, count in counts.items() if count))
    if counts[DIFFERS]:
        return 1
    return UNAVAILABLE if counts[SKIPPED] else 0


if __name__ == "__main__":
    run_script(main)
