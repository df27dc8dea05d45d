"""The command line of attacks.py: flags in; a list of flips, and the flags to train on it, out."""

import argparse
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import flips
from common.errors import Unavailable, UserError
from data.graph import Graph
from engine import cli, devices
from flips import Attack


def parser(description: str | None = None) -> cli.Parser:
    parser = cli.Parser(description)
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--rate", type=float, help="the budget as a share of the edges, such as 0.05")
    budget.add_argument("--flips", type=cli.natural, metavar="N", help="the budget as a number of flips")
    add = parser.add_argument
    add("--method", choices=flips.METHODS, default="meta-self", help="default: meta-self")
    add("--victim", metavar="METHOD", help=f"what --method adaptive aims at: {flips.VICTIM_CHOICES}")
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
    graph = cli.load_graph(args, args.seed)
    count = args.flips if args.rate is None else flips.budget(graph, args.rate)
    if args.rate and not count:
        raise UserError(f"--rate {args.rate:g} of {graph.edges:,} edges is less than one flip. Use --flips.")
    attack = Attack(args.method, args.degree_test, args.seed, args.victim)
    try:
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
    print(advice(args, graph, attack, pairs))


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
    removed = int(flips.is_edge(graph.adj, pairs).sum())
    training = int(np.isin(pairs, graph.train).any(1).sum())
    kinds = f"{len(pairs) - removed:,} added, {removed:,} removed, {training:,} at a training node"
    return f"{len(pairs):,} flips of {graph.edges:,} edges: {kinds}"


def advice(args: argparse.Namespace, graph: Graph, attack: Attack, pairs: np.ndarray) -> str:
    """The flags that give a trainer exactly these flips."""
    spec = str(args.save or f"{attack.name}:{args.rate}")
    if not args.save:
        if args.rate is None:
            return "the flips are cached: add --save flips.csv to have them in a file"
        if not gives(spec, graph, pairs):
            return f"--perturb {spec} does not name this list: add --save flips.csv to train on it"
    words = ["--perturb", spec]
    if flips.made_for(cli.load_graph(args, args.seed + 1)) != flips.made_for(graph):  # it is for one split
        words += ["--first-seed", str(args.seed), "--seeds", "1"]
    return f"train on the attacked graph with {shlex.join(words)}"


def gives(spec: str, graph: Graph, pairs: np.ndarray) -> bool:
    """Does `--perturb spec` give these flips? Not if a lower seed has a list, or a copy made these."""
    try:
        return flips.perturb(graph, spec)[0].content_hash == flips.apply(graph, pairs).content_hash
    except Unavailable:
        return False
