"""The benchmarks that train something. Each takes bench.py's arguments, and returns rows of figures."""

import importlib.util
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import data
from benchmarks.contenders import Contender, Floor, Ours, Remote, Workload, describe
from benchmarks.timing import ROUNDED, TOLERANCE, Rows, difference, in_turn, summary
from common.errors import Unavailable, note
from common.runs import Record
from data.graph import Graph
from engine import memory, precision, presets, runner


@dataclass(frozen=True)
class Size:
    """A synthetic graph with skewed degrees, at the size of a real one."""

    like: str  # the graph whose counts it takes
    train_share: float
    val_share: float
    scale: float = 1.0  # of the nodes and the edges

    @property
    def name(self) -> str:
        return f"size of {self.like}" + (f" x {self.scale:g}" if self.scale != 1 else "")

    @property
    def nodes(self) -> int:
        return max(400, round(data.describe(self.like).nodes * self.scale))

    def times(self, scale: float) -> "Size":
        return replace(self, scale=self.scale * scale)

    def graph(self) -> Graph:
        facts, nodes = data.describe(self.like), self.nodes
        edges = round(facts.edges * nodes / facts.nodes)
        graph = data.synthetic.skewed(nodes, edges, facts.features, facts.classes, 0, self.train_share)
        return replace(graph, name=self.name, val=graph.val[: round(self.val_share * nodes)])


# The shares are those of OGB's splits.
ARXIV = Size("ogbn-arxiv", 0.537, 0.176)
PRODUCTS = Size("ogbn-products", 0.08, 0.016)

PEERS = ["pyg-best", "pyg-example"]
BF16_GRAPHS = {"pubmed": 64, "photo": 80, "twitch-de": 128}  # each with a width at which bf16 is used
SEEDS = 5
KIPF = {"normalise": True, "hidden": 16, "input_dropout": 0.5}
GAT = {"normalise": True, "dropout": 0.6, "input_dropout": 0.6, "edge_dropout": 0.6, "lr": 0.005}
SMALL: dict[str, tuple[str, tuple[str, ...], Record]] = {  # title, graphs, settings
    "gcn": ("2 x 16 GCN", ("cora", "citeseer"), KIPF),
    "sage": ("2 x 16 SAGE", ("cora", "citeseer"), KIPF),
    "gat": ("8 x 8 GAT", ("cora",), GAT),
}
OGB = {"layers": 3, "hidden": 256, "batch_norm": True, "dropout": 0.5, "weight_decay": 0.0}
MOWST = OGB | {"variant": "star", "gate": "monotone", "pretrain": "none", "input_dropout": 0.0, "lr": 0.01}
LARGE: dict[str, tuple[str, str, Record]] = {  # title, trainer, settings
    "gcn": ("3 x 256 GCN", "train_baseline", OGB | {"model": "gcn"}),
    "sage": ("3 x 256 SAGE", "train_baseline", OGB | {"model": "sage"}),
    "mowst": ("3 x 256 Mowst*-GCN", "train_mowst", MOWST),
}


def race(
    work: Workload, args: Namespace, rounds: int, start: Callable[..., Any], floor: bool = True
) -> Record:
    """Time ours beside PyG, from the same weights and in the same precision.

    `start(kind, *arguments)` makes a contender. A peer that disagrees is an error, and one that does not fit
    is listed as such. In bf16 both sides run in float32 too.
    """
    if not importlib.util.find_spec("torch_geometric"):
        raise Unavailable("PyG is not installed: pip install -r requirements-dev.txt")
    from benchmarks.pyg import Peer

    ours = start(Ours, work, args)
    row = ours.describe() | {"settings": work.settings, "difference": {}}
    tolerance = TOLERANCE if row["precision"] == "float32" else ROUNDED
    ours.time(1, "steps")  # so that biases and BatchNorm's statistics are no longer trivial
    weights, expected = ours.weights(), ours.logits()
    contenders, peers = {"ours": ours}, PEERS
    if row["precision"] == "bf16":
        del row["precision"]  # the contenders' names tell it
        work = replace(work, settings=work.settings | {"precision": "float32"})
        contenders, peers = {"ours-bf16": ours, "ours": start(Ours, work, args)}, ["pyg-best", "pyg-autocast"]

    row["unfit"] = unfit = ours.too_large_for(peers)
    for name in (name for name in peers if name not in unfit):
        try:
            peer = start(Peer, work, args, weights, name)
            logits = peer.logits()
            peer.time(1)
        except (memory.OutOfMemory, MemoryError, Unavailable):
            unfit[name] = "ran out of memory"
        except RuntimeError as error:  # PyG lacks some kernels in bf16
            if name != "pyg-autocast":
                raise
            unfit[name] = str(error).partition(". ")[0][:100]
        else:
            row["difference"][name] = difference(logits, expected, f"{name}'s logits and ours", tolerance)
            contenders[name] = peer
    if floor and "ours-bf16" not in contenders:
        contenders["floor"] = start(Floor, work, args)
    times = in_turn({name: contender.time for name, contender in contenders.items()}, rounds)
    return row | {"contenders": {name: times[name] | contenders[name].memory() for name in contenders}}


def race_in_processes(title: str, work: Workload, args: Namespace, rounds: int) -> Record:
    with ExitStack() as stack:
        return {"title": title} | race(work, args, args.rounds or rounds, partial(Remote, stack))


def epoch(args: Namespace, model: str) -> Rows:
    title, graphs, settings = SMALL[model]
    loaders = [partial(data.load, name) for name in ([args.dataset] if args.dataset else graphs)]
    works = [Workload(load, "train_baseline", settings | {"model": model}, "epochs") for load in loaders]
    return [race_in_processes(f"{title} epoch", work, args, 7) for work in works]


def step(args: Namespace, model: str, bf16: bool = False) -> Rows:
    (title, script, settings), size = LARGE[model], ARXIV.times(args.scale)
    if bf16:
        require_bf16(args, size.nodes, settings["hidden"], "Raise --scale")
        settings = settings | {"precision": "bf16"}
    return [race_in_processes(f"{title} step", Workload(size.graph, script, settings), args, 3)]


def products(args: Namespace) -> Rows:
    """Ours alone. The validation comes first, so that the step's peak includes what that keeps."""
    title, script, settings = LARGE["mowst"]
    with ExitStack() as stack:
        ours = Remote(stack, Ours, Workload(PRODUCTS.times(args.scale).graph, script, settings), args)
        row = ours.describe() | {
            "title": f"{title}, first validation and step",
            "unfit": ours.too_large_for(PEERS),
        }
        seconds = ours.time(1, "validations") + ours.time(1)
        return [row | {"settings": settings, "contenders": {"ours": summary(seconds) | ours.memory()}}]


def whole_run(title: str, work: Workload, args: Namespace) -> Rows:
    """One seed from an empty cache. The title may name its {epochs} and its {preset}."""
    with ExitStack() as stack:
        ours = Remote(stack, Contender, work, args)
        run = ours.whole_run()
        return [ours.describe() | {"title": title.format(**run), "contenders": {"ours": run}}]


def shortened(args: Namespace, *settings: str) -> Record:
    """Under a --scale below 1, that share of 500 for these counts of epochs or steps."""
    return dict.fromkeys(settings, max(2, round(500 * args.scale))) if args.scale < 1 else {}


def dagcn(args: Namespace, large: bool = False) -> Rows:
    """A whole seed on Cora; or, on the large graph, all that comes before training and four epochs."""
    graph = ARXIV.times(args.scale).graph if large else partial(data.load, args.dataset or "cora")
    settings = shortened(args, "epochs", "cvae_steps") | ({"epochs": 4} if large else {})
    title = "DaGCN, CVAE, DSKNN and {epochs:,} epochs (preset {preset})"
    return whole_run(title, Workload(graph, "train_dagcn", settings), args)


def auto(args: Namespace) -> Rows:
    work = Workload(ARXIV.times(args.scale).graph, "train_auto", shortened(args, "epochs"))
    return whole_run("Auto, all experts and the refit", work, args)


def require_bf16(args: Namespace, nodes: int, hidden: int, remedy: str) -> None:
    if needed := precision.lacking("bf16", torch.device(args.device)):
        raise Unavailable(f"bf16 needs {needed}.")
    if not precision.is_large(nodes, hidden):
        raise Unavailable(f"{nodes:,} nodes are too few for bf16 to be used. {remedy}.")


def bf16_accuracy(args: Namespace) -> Rows:
    """Whole runs in pairs. A seed gives both precisions the same split, first weights and dropout masks."""
    rows = []
    for name, hidden in ({args.dataset: 256} if args.dataset else BF16_GRAPHS).items():
        graphs = [data.load(name, seed, "fractional") for seed in range(args.rounds or SEEDS)]
        require_bf16(args, graphs[0].nodes, hidden, "Name a larger --dataset")
        for title, script, settings in LARGE.values():
            settings = settings | {
                "hidden": hidden,
                "epochs": max(2, round(81 * args.scale)),
                "validate_every": 3,
            }
            variants = {used: settings | {"precision": used} for used in ("float32", "bf16")}
            rows.append(paired_runs(title.replace("256", str(hidden)), script, graphs, variants, args))
    return with_pooled(rows)


def paired_runs(
    title: str, script: str, graphs: list[Graph], variants: dict[str, Record], args: Namespace
) -> Record:
    """Train each variant's settings with seed r on graph r."""
    note(f"{title}, {graphs[0].name}: {' and '.join(variants)}")
    trainer = importlib.import_module(script).TRAINER
    options = runner.Options(device=torch.device(args.device), memory=args.memory)
    runs: dict[str, Rows] = {name: [] for name in variants}
    for name, settings in variants.items():
        chosen = presets.Resolved(trainer.settings_class(**settings), "general", {})
        for seed, graph in enumerate(graphs):
            record = runner.Run(trainer, graph, chosen, seed, options).train().record
            runs[name].append({key: record[key] for key in ("seed", "val_acc", "test_acc", "epochs")})
    return {"title": title, **describe(graphs[0]), "settings": variants, "runs": runs}


def with_pooled(rows: Rows) -> Rows:
    """Rows of paired runs, and a last one that holds them all."""
    pooled = {name: [run for row in rows for run in row["runs"][name]] for name in rows[0]["runs"]}
    return [*rows, {"title": "All of these", "runs": pooled}]
