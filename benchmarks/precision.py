"""What `--precision bf16` gains in time, and what it costs in accuracy."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

import data
from benchmarks.timing import ROUNDED, Rows, difference, in_turn
from benchmarks.training import ARXIV, LARGE, require_pyg
from benchmarks.worker import Job, Remote
from common.errors import Unavailable, note
from data.graph import Graph
from engine import precision, presets, runner

GRAPHS = {"pubmed": 64, "photo": 80, "twitch-de": 128}  # each with a width at which bf16 is used
SEEDS, EPOCHS = 5, 81


def require_bf16(args: Namespace) -> None:
    if needed := precision.lacking("bf16", torch.device(args.device)):
        raise Unavailable(f"bf16 needs {needed}.")


def require_large(nodes: int, hidden: int, remedy: str) -> None:
    if not precision.is_large(nodes, hidden):
        raise Unavailable(f"{nodes:,} nodes are too few for bf16 to be used. {remedy}.")


def step(args: Namespace, model: str) -> Rows:
    """Ours and PyG at its best, each in both precisions."""
    require_bf16(args)
    require_pyg()
    title, script, settings = LARGE[model]
    plain = Job(ARXIV.times(args.scale).graph, script, settings)
    rounded = replace(plain, settings=settings | {"precision": "bf16"})
    with ExitStack() as stack:
        ours = Remote(stack, rounded, args)
        about = ours("describe")
        require_large(about["nodes"], settings["hidden"], "Raise --scale")
        note(f"{title} in bf16, {about['graph']}")
        ours("be_ours")
        ours("time", "steps")  # so that biases and BatchNorm's statistics are no longer trivial
        weights, expected = ours("weights"), ours("logits")
        remotes, gaps = {"ours-bf16": ours, "ours": Remote(stack, plain, args)}, {}
        remotes["ours"]("be_ours")
        for name, autocast in (("pyg-best", False), ("pyg-autocast", True)):
            remotes[name] = peer = Remote(stack, plain, args)
            peer("be_peer", weights, True, autocast)
            gaps[name] = difference(peer("logits"), expected, f"{name}'s {title} and ours", ROUNDED)
        timers = {name: partial(remote, "time", "steps") for name, remote in remotes.items()}
        times = in_turn(timers, args.rounds or 3)
        contenders = {name: times[name] | remote("memory") for name, remote in remotes.items()}
    del about["precision"]  # the row has both
    figures = {"contenders": contenders, "difference": gaps}
    return [{"title": f"{title} step", **about, "settings": settings, **figures}]


def accuracy(args: Namespace) -> Rows:
    """Whole runs in pairs. A seed gives both precisions the same split, first weights and dropout masks."""
    require_bf16(args)
    rows: Rows = []
    seeds = range(args.rounds or SEEDS)
    for name, hidden in ({args.dataset: 256} if args.dataset else GRAPHS).items():
        graphs = [data.load(name, seed, "fractional") for seed in seeds]
        require_large(graphs[0].nodes, hidden, "Name a larger --dataset")
        for title, script, settings in LARGE.values():
            title = title.replace("256", str(hidden))
            note(f"{title} in both precisions, {graphs[0].name}")
            epochs = max(2, round(EPOCHS * args.scale))
            settings = settings | {"hidden": hidden, "epochs": epochs, "validate_every": 3}
            runs: dict[str, list[dict[str, Any]]] = {"float32": [], "bf16": []}
            for seed in seeds:
                for used, made in runs.items():
                    made.append(one_run(script, graphs[seed], settings | {"precision": used}, seed, args))
            about = {"title": title, "graph": graphs[0].name, "synthetic": graphs[0].synthetic}
            rows.append(about | {"split": "fractional", "settings": settings, "runs": runs})
    return with_pooled(rows)


def with_pooled(rows: Rows) -> Rows:
    """Rows of paired runs, and a last one that holds them all."""
    pooled = {used: [run for row in rows for run in row["runs"][used]] for used in rows[0]["runs"]}
    return [*rows, {"title": "All of these", "graph": "", "synthetic": False, "runs": pooled}]


def one_run(
    script: str, graph: Graph, settings: dict[str, Any], seed: int, args: Namespace
) -> dict[str, Any]:
    trainer = import_module(script).TRAINER
    chosen = presets.Resolved(trainer.settings_class(**settings), "general", {})
    options = runner.Options(device=torch.device(args.device), memory=args.memory)
    record, _ = runner.planned(trainer, graph, chosen, seed, options)
    record = runner.train_and_score(trainer, graph, chosen.settings, record, options).record
    return {key: record[key] for key in ("seed", "val_acc", "test_acc", "epochs")}
