"""The command line of attacks.py: flags in; a list of flips, and the flags to train on it, out."""

import argparse
import shlex
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoints
import flips
import predict
from common.errors import Unavailable, UserError
from data import own
from data.graph import Graph
from engine import cli, devices
from engine.predictor import Predictor
from extensions.aimed import Aim
from flips import Attack


def parser(description: str | None = None) -> cli.Parser:
    parser = cli.Parser(description)
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--rate", type=float, help="the budget as a share of the edges, such as 0.05")
    budget.add_argument("--flips", type=cli.natural, metavar="N", help="the budget as a number of flips")
    add = parser.add_argument
    add("--method", choices=flips.METHODS, help="default: meta-self")
    add("--victim", metavar="METHOD", help="what --method adaptive or evasion aims at: gat, mine.py:Net, ...")
    add("--evasion", type=Path, metavar="CHECKPOINT", help="attack this trained model; needs --save")
    add("--model", nargs="+", default=[], metavar="FILE.py:CLASS", help="the checkpoint's own model, if any")
    add("--feature-flips", type=cli.natural, default=0, metavar="N", help="also flip so many binary features")
    add("--degree-test", action="store_true", help="keep the degree distribution plausible")
    add("--save", type=Path, metavar="CSV", help="write the flips here as well as to the cache")
    add("--seed", type=cli.natural, default=0, metavar="R", help="seed r also draws split r (default: 0)")
    cli.add_graph_flags(parser)
    cli.add_machine_flags(parser)
    return parser


def run_command(args: argparse.Namespace, generate: Callable[..., tuple[np.ndarray, dict[str, Any]]]) -> None:
    device = cli.set_up_machine(args)
    if args.save:
        check_destination(args.save)
    trained = from_checkpoint(args, device) if args.evasion else None
    graph = trained.graph if trained else cli.load_graph(args, args.seed)
    count = args.flips if args.rate is None else flips.budget(graph, args.rate)
    if args.rate and not count:
        raise UserError(f"--rate {args.rate:g} of {graph.edges:,} edges is less than one flip. Use --flips.")
    method = args.method or ("evasion" if trained else "meta-self")
    attack = Attack(method, args.degree_test, args.seed, args.victim, args.feature_flips)
    try:
        if trained:
            aim = Aim(graph, attack, count, (trained.trainer, trained.s))
            pairs, about = (
                aim.flips_against(trained.model, trained.g),
                {"attack": attack.name, "seed": args.seed},
            )
        else:
            pairs, about = generate(graph, attack, count, device, estimate=args.memory == "auto")
    except RuntimeError as error:
        if not devices.ran_out_of_memory(error):
            raise
        fix = "Use fewer training nodes" if device.type == "cpu" else "Use --device cpu to go on from here"
        raise Unavailable(f"{device} ran out of memory. {fix}.") from None
    print(f"{attack.name} on {graph.name}: {describe(graph, pairs)}")
    if args.save:
        flips.write(args.save, graph, pairs, about)
        print(f"saved {args.save}")
    if trained:
        words = ["--checkpoint", args.evasion, "--dataset", args.dataset, "--perturb", args.save]
        words += ["--model", *args.model] if args.model else []
        print(f"score the model with predict.py {shlex.join(map(str, words))}")
    else:
        print(advice(args, graph, attack, pairs))


def from_checkpoint(args: argparse.Namespace, device: torch.device) -> Predictor:
    """The model of --evasion, on the graph as its training read and split it."""
    if args.victim or args.method not in (None, "evasion") or args.split:
        raise UserError(
            "--evasion takes the victim and the split from the checkpoint. Leave the other flag out."
        )
    if not args.save:
        raise UserError("--evasion needs --save flips.csv, which predict.py --perturb then scores.")
    saved = checkpoints.read(args.evasion, args.model)
    return predict.restore(
        saved, predict.load_graph(saved, args.dataset, own.options(args)), device, args.memory
    )


def check_destination(path: Path) -> None:
    """Say now, not after the attack, that the list cannot be saved, or would replace some other file."""
    cli.check_writable(path, "--save")
    if not path.exists():
        return
    if path.is_file():
        with suppress(UserError):
            if not path.stat().st_size or flips.read_lines(path) is not None:
                return
    raise UserError(f"{path} exists and is not a list of flips. Give --save another name.")


def describe(graph: Graph, pairs: np.ndarray) -> str:
    done, edges = Counter(flips.actions(graph, pairs)), pairs[pairs[:, 1] < graph.nodes]
    training = int(np.isin(edges, graph.train).any(1).sum())
    kinds = f"{done['add']:,} added, {done['remove']:,} removed, {training:,} at a training node"
    features = f"; {done['set']:,} features set and {done['clear']:,} cleared" * (len(edges) < len(pairs))
    return f"{len(edges):,} flips of {graph.edges:,} edges: {kinds}{features}"


def advice(args: argparse.Namespace, graph: Graph, attack: Attack, pairs: np.ndarray) -> str:
    """The flags that give a trainer exactly these flips."""
    spec = str(args.save or f"{attack.name}:{args.rate}")
    if not args.save:
        if args.rate is None:
            return "the flips are cached: add --save flips.csv to have them in a file"
        if attack.features not in (0, len(pairs) / 2) or not gives(spec, graph, attack, pairs):
            return f"--perturb {spec} does not name this list: add --save flips.csv to train on it"
    words = ["--perturb", spec]
    one_split = flips.made_for(cli.load_graph(args, args.seed + 1)) != flips.made_for(graph)
    if one_split or (attack.method in flips.AIMED and not args.save):  # then each seed has other flips
        words += ["--first-seed", str(args.seed), "--seeds", "1"]
    return f"train on the attacked graph with {shlex.join(words)}"


def gives(spec: str, graph: Graph, attack: Attack, pairs: np.ndarray) -> bool:
    """Does `--perturb spec` give these flips? Not if a lower seed has a list, or a copy made these."""
    try:
        return (
            flips.perturb(graph, spec, attack.seed)[0].content_hash == flips.apply(graph, pairs).content_hash
        )
    except Unavailable:
        return False
