"""The command line that the trainers share: flags in, one line for each seed and a mean out."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

import data
from common import fingerprint, runs, settings
from common.errors import UserError, note
from common.files import runs_dir
from data import own
from data.graph import Graph
from engine import (
    checkpoint,
    cuda_graphs,
    devices,
    low_memory,
    memory,
    onednn,
    ops,
    presets,
    runner,
    side_by_side,
    summary,
)
from engine.trainer import Trainer


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, add_help: bool = True):
        super().__init__(
            usage="%(prog)s [options]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=add_help,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def natural(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to {2**31 - 1}, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return natural(text)


def add_graph_flags(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(data.NAMES)
    parser.add_argument(
        "--dataset", default="cora", metavar="NAME|PATH", help=f"your own files, or one of {names}"
    )
    parser.add_argument(
        "--split", choices=(*data.splits.KINDS, "stratified"), help="default: the graph's usual one"
    )
    own.add_flags(parser)


def load_graph(args: argparse.Namespace, seed: int) -> Graph:
    return data.load(args.dataset, seed, args.split, **own.options(args))


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("machine")
    group.add_argument(
        "--device", default="auto", help="auto, cpu, cuda or cuda:N (default: a GPU if one works)"
    )
    group.add_argument(
        "--threads", type=positive, metavar="N", help="CPU threads (default: PyTorch's choice)"
    )
    group.add_argument(
        "--backend", choices=ops.BACKENDS, default="auto", help="for sparse products and attention"
    )
    group.add_argument("--memory", choices=memory.MODES, default="auto", help="low is exact, and recomputes")


def set_up_machine(args: argparse.Namespace) -> torch.device:
    low_memory.use_huge_pages()
    torch.set_flush_denormal(True)  # weight decay breeds denormals, which slow a CPU many times over
    if args.threads:
        torch.set_num_threads(min(args.threads, 4 * (os.cpu_count() or 1)))
    ops.use(args.backend)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "16")  # of 8, lanes would wait for each other
    device = devices.choose(args.device)
    onednn.use(device.type == "cpu" and onednn.pays())
    return device


def add_seed_flags(parser: argparse.ArgumentParser, seeds: int) -> None:
    parser.add_argument(
        "--seeds", type=positive, default=seeds, metavar="N", help=f"how many (default: {seeds})"
    )
    parser.add_argument(
        "--first-seed", type=natural, default=0, metavar="R", help="seed r also draws split r"
    )
    parser.add_argument(
        "--out", type=Path, default=runs_dir(), metavar="DIR", help="for records (default: runs/)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, and nothing else")


def parser_for(trainer: Trainer, description: str | None) -> Parser:
    parser = Parser(description)
    add_graph_flags(parser)
    add_seed_flags(parser, trainer.seeds)
    add = parser.add_argument
    add(
        "--preset",
        choices=presets.PRESETS,
        help="default: released if published, else committed, else general; tuned prefers your own search",
    )
    add("--tuned-from", type=Path, metavar="DIR", help="use the settings that search.py --out DIR chose")
    add("--tag", default="", metavar="NAME", help="label a variant, for report.py --compare")
    add("--no-test", action="store_true", help="leave the test set unscored, for design work")
    add("--test-curve", action="store_true", help="also record the test score by epoch; it steers nothing")
    add("--groups", action="store_true", help="also record accuracy on UC and OOC nodes")
    add("--perturb", default="", metavar="FLIPS", help="a CSV from attacks.py, or a name such as prognn:0.2")
    add("--save", type=Path, metavar="FILE", help="write the first seed's model, for predict.py")
    add(
        "--log-dir", type=Path, metavar="DIR", help="write every validation there, as CSV and for TensorBoard"
    )
    add("--show", action="store_true", help="print the settings, and train nothing")
    settings.add_flags(parser, trainer.settings_class)
    add_machine_flags(parser)
    return parser


def check_writable(path: Path, flag: str) -> None:
    """Refuse now what would otherwise fail after the work is done."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"{flag} {path} cannot be written. Name a file in a folder that you can write to.")


def check_output(path: Path, flag: str, args: argparse.Namespace, *others: Path | str | None) -> None:
    """As `check_writable`, and never over a file that the command reads: the graph's, or one of `others`."""
    check_writable(path, flag)
    if path.exists():
        source = Path(args.dataset).expanduser()
        files = (
            own.files_of(source, **own.options(args)).values()
            if args.dataset not in data.NAMES and source.exists()
            else []
        )
        read = [Path(file).expanduser() for file in (*files, args.split_file, *others) if file]
        if any(file.exists() and path.samefile(file) for file in read):
            raise UserError(
                f"{flag} {path} would overwrite a file that this command reads. Choose another name."
            )


def run_options(args: argparse.Namespace, device: torch.device) -> runner.Options:
    return runner.Options(
        out=args.out,
        device=device,
        memory=args.memory,
        perturb=args.perturb,
        tag=args.tag,
        test=not args.no_test,
        groups=args.groups,
        test_curve=args.test_curve,
        log_dir=args.log_dir,
    )


def parse(
    trainer: Trainer, description: str | None, argv: list[str] | None
) -> tuple[Trainer, argparse.Namespace]:
    """The flags, and the trainer that has them all: a user's own model brings more."""
    first = Parser(None, add_help=False)
    for name in trainer.method_fields:
        first.add_argument(settings.flag(name), default="")
    trainer = trainer.with_own_models(vars(first.parse_known_args(argv)[0]))
    try:
        return trainer, parser_for(trainer, description).parse_args(argv)
    except argparse.ArgumentError as error:
        raise UserError(
            f"{error.argument_name} means something else here. Rename your model's keyword."
        ) from None


def lanes_for(trainer: Trainer, s: Any, graph: Graph, device: torch.device) -> int:
    """How many seeds train at once. Lanes share the precision, the clock, and any state of edited code."""
    if s.precision != "float32" or getattr(s, "time_limit", 0):
        return 1
    replays = cuda_graphs.serve(partial(trainer.code, s), device, graph.nodes)
    return side_by_side.lanes_for(graph.nodes) if replays else 1


def main(trainer: Trainer, description: str | None, argv: list[str] | None = None) -> None:
    trainer, args = parse(trainer, description, argv)
    if args.tuned_from and args.preset not in (None, "tuned"):
        raise UserError(f"--tuned-from replaces --preset {args.preset}. Leave one of them out.")
    if args.test_curve and args.no_test:
        raise UserError("--test-curve scores the test set, which --no-test forbids. Leave one of them out.")
    fingerprint.pin(trainer.script)
    device = set_up_machine(args)
    if args.save:
        check_output(args.save, "--save", args, args.perturb)
    if args.log_dir:
        check_writable(args.log_dir / "curve.csv", "--log-dir")
    options = run_options(args, device)
    graph, given = load_graph(args, args.first_seed), settings.given(args, trainer.settings_class)
    chosen = presets.resolve(trainer, graph, args.preset, given, args.out, args.tuned_from)
    if args.show:
        print(
            json.dumps({"preset": chosen.preset, **asdict(chosen.settings)}, indent=None if args.json else 1)
        )
        return

    def save(trained: runner.Trained) -> None:
        remarks = checkpoint.save(args.save, trainer, trained, own.options(args))
        note(f"saved the model of seed {args.first_seed} to {args.save}{remarks and '. ' + remarks}")

    def record_of(seed: int) -> runs.Record:
        is_first = seed == args.first_seed
        run = runner.Run(trainer, graph if is_first else load_graph(args, seed), chosen, seed, options)
        return run.record(save if args.save and is_first else None)

    seeds, asked = range(args.first_seed, args.first_seed + args.seeds), runs.now()
    lanes = lanes_for(trainer, chosen.settings, graph, device) if args.seeds > 1 else 1
    tasks = [partial(record_of, seed) for seed in seeds]
    records: list[runs.Record] = []
    for record in side_by_side.run(tasks, device, lanes) if lanes > 1 else (task() for task in tasks):
        records.append(record)
        if args.json:
            print(runs.line(record), flush=True)
        else:
            cost = f"{record['epochs']} epochs, {record['seconds']:.1f} s"
            if record["made"] < asked:
                cost = f"stored earlier; {cost}"
            note(f"seed {record['seed']}: {summary.scores([record])}  ({cost})")
        if args.test_curve and len(records) == 1 and "test_score" not in record["details"].get("curve", {}):
            note(
                f"warning: {record['method']} recorded no test curve. That needs test nodes, and a last "
                "phase that validates the whole model, which a mixture of experts trained apart lacks."
            )
    if replacements := chosen.replacements():
        note(replacements)
    print(summary.with_details(records, graph, trainer), file=sys.stderr if args.json else sys.stdout)
