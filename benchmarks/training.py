"""The benchmarks that train something. Each takes bench.py's arguments, and returns rows of figures."""

import importlib.util
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import data
from benchmarks.timing import ROUND, ROUNDED, TOLERANCE, Rows, difference, in_turn
from benchmarks.worker import Job, Remote
from common.errors import Unavailable, UserError, note
from data.graph import Graph
from engine.memory import GIB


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

    def times(self, scale: float) -> "Size":
        return replace(self, scale=self.scale * scale)

    def graph(self) -> Graph:
        facts = data.describe(self.like)
        nodes = max(400, round(facts.nodes * self.scale))
        edges = round(facts.edges * nodes / facts.nodes)
        graph = data.synthetic.skewed(nodes, edges, facts.features, facts.classes, 0, self.train_share)
        return replace(graph, name=self.name, val=graph.val[: round(self.val_share * nodes)])


# The shares are those of OGB's splits.
ARXIV = Size("ogbn-arxiv", 0.537, 0.176)
PRODUCTS = Size("ogbn-products", 0.08, 0.016)

PEERS = {"pyg-best": True, "pyg-example": False}  # is it PyG at its best?
KIPF = {"normalise": True, "hidden": 16, "input_dropout": 0.5}
SMALL: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {  # title, graphs, settings
    "gcn": ("2 x 16 GCN", ("cora", "citeseer"), KIPF),
    "sage": ("2 x 16 SAGE", ("cora", "citeseer"), KIPF),
    "gat": (
        "8 x 8 GAT",
        ("cora",),
        {"normalise": True, "dropout": 0.6, "input_dropout": 0.6, "edge_dropout": 0.6, "lr": 0.005},
    ),
    "appnp": ("64-wide APPNP", ("cora",), KIPF | {"hidden": 64}),
}
OGB = {"layers": 3, "hidden": 256, "batch_norm": True, "dropout": 0.5, "weight_decay": 0.0}
LARGE: dict[str, tuple[str, str, dict[str, Any]]] = {  # title, trainer, settings
    "gcn": ("3 x 256 GCN", "train_baseline", OGB | {"model": "gcn"}),
    "sage": ("3 x 256 SAGE", "train_baseline", OGB | {"model": "sage"}),
    "mowst": ("3 x 256 Mowst*-GCN", "train_mowst", OGB | {"variant": "star", "gate": "monotone"}),
}


def require_pyg() -> None:
    if not importlib.util.find_spec("torch_geometric"):
        raise Unavailable("PyG is not installed: pip install -r requirements-dev.txt")


def race(title: str, job: Job, args: Namespace, rounds: int) -> dict[str, Any]:
    """Ours, PyG twice, and the floor. A peer that does not fit is listed as such."""
    require_pyg()
    with ExitStack() as stack:
        ours = Remote(stack, job, args)
        about = ours("describe")
        note(f"{title}, {about['graph']}")
        ours("be_ours")
        ours("time", "steps")  # so that biases and BatchNorm's statistics are no longer trivial
        weights, expected = ours("weights"), ours("logits")
        remotes, gaps = {"ours": ours}, {}
        unfit: dict[str, str] = {}
        tolerance = TOLERANCE if about["precision"] == "float32" else ROUNDED

        def ask(name: str, *call: Any) -> Any:
            """None from a peer that has run out of memory."""
            try:
                return None if name in unfit else remotes[name](*call)
            except (UserError, MemoryError):  # `memory.advising` and `Remote` raise the first for that
                if name not in PEERS:
                    raise
                unfit[name] = "ran out of memory"

        def seconds_each(name: str, count: int) -> float:
            return ask(name, "time", job.work, count) or ROUND  # an unfit peer's times are dropped below

        for name, best in PEERS.items():
            unfit |= too_large(ours, name)
            if name not in unfit:
                remotes[name] = Remote(stack, job, args)
                ask(name, "be_peer", weights, best)
            if (logits := ask(name, "logits")) is not None:
                gaps[name] = difference(logits, expected, f"{name}'s {title} and ours", tolerance)
        remotes["floor"] = Remote(stack, job, args)
        remotes["floor"]("be_floor")
        times = in_turn({name: partial(seconds_each, name) for name in remotes}, rounds)
        contenders = {name: times[name] | remotes[name]("memory") for name in remotes if name not in unfit}
    figures = {"contenders": contenders, "difference": gaps, "unfit": unfit}
    return {"title": title, **about, "settings": job.settings, **figures}


def too_large(ours: Remote, *peers: str) -> dict[str, str]:
    """Those peers whose arrays alone exceed the free memory, each with the figures."""
    reasons = {}
    for peer in peers:
        needed, free = ours("peer_needs", PEERS[peer])
        if needed > free:
            reasons[peer] = f"needs about {needed / GIB:.0f} GiB, with {free / GIB:.0f} free"
    return reasons


def epoch(args: Namespace, model: str) -> Rows:
    title, graphs, settings = SMALL[model]
    graphs = (args.dataset,) if args.dataset else graphs
    settings = settings | {"model": model}
    jobs = [Job(partial(data.load, name), "train_baseline", settings, "epochs") for name in graphs]
    return [race(f"{title} epoch", job, args, args.rounds or 7) for job in jobs]


def step(args: Namespace, model: str) -> Rows:
    title, script, settings = LARGE[model]
    job = Job(ARXIV.times(args.scale).graph, script, settings)
    return [race(f"{title} step", job, args, args.rounds or 3)]


def products(args: Namespace) -> Rows:
    """Ours alone. The validation comes first, so that the step's peak includes what that keeps."""
    title, script, settings = LARGE["mowst"]
    note(f"{title}, {PRODUCTS.times(args.scale).name}")
    with ExitStack() as stack:
        ours = Remote(stack, Job(PRODUCTS.times(args.scale).graph, script, settings), args)
        unfit = too_large(ours, *PEERS)
        ours("be_ours")
        validation, one_step = ours("time", "validations"), ours("time", "steps")
        times = {"seconds": validation + one_step, "validation_seconds": validation, "step_seconds": one_step}
        about = {"title": f"{title}, first validation and step", **ours("describe"), "settings": settings}
        return [about | times | ours("memory") | {"unfit": unfit}]


def dagcn(args: Namespace, large: bool = False) -> Rows:
    """A whole seed on Cora; or, on the large graph, all that comes before training and four epochs."""
    settings = {}
    if args.scale < 1:
        settings["epochs"] = settings["cvae_steps"] = max(2, round(500 * args.scale))
    if large:
        job = Job(ARXIV.times(args.scale).graph, "train_dagcn", settings | {"epochs": 4})
    else:
        job = Job(partial(data.load, args.dataset or "cora"), "train_dagcn", settings)
    with ExitStack() as stack:
        ours = Remote(stack, job, args)
        about = ours("describe")
        note(f"DaGCN, {about['graph']}")
        run = ours("seed")
        title = f"DaGCN, CVAE, DSKNN and {run['epochs']:,} epochs (preset {run['preset']})"
        return [{"title": title, **about, **run, **ours("memory")}]


def auto(args: Namespace) -> Rows:
    """As on a user's own graph. A --scale below 1 shortens the experts too."""
    settings = {"epochs": max(2, round(200 * args.scale))} if args.scale < 1 else {}
    with ExitStack() as stack:
        ours = Remote(stack, Job(ARXIV.times(args.scale).graph, "train_auto", settings), args)
        about = ours("describe")
        note(f"Auto, {about['graph']}")
        run = ours("seed")
        return [{"title": "Auto, all experts and the refit", **about, **run, **ours("memory")}]


def scaling(args: Namespace) -> Rows:
    rows = []
    for title, script, settings in (LARGE["gcn"], LARGE["mowst"]):
        note(f"{title}, at two sizes")
        with ExitStack() as stack:
            sizes = {"small": ARXIV.times(args.scale / 10), "large": ARXIV.times(args.scale)}
            remotes = {name: Remote(stack, Job(sizes[name].graph, script, settings), args) for name in sizes}
            for remote in remotes.values():
                remote("be_ours")
            timers = {name: partial(remote, "time", "steps") for name, remote in remotes.items()}
            times = in_turn(timers, args.rounds or 3)
            both = {name: one("describe") | times[name] | one("memory") for name, one in remotes.items()}
        rows.append({"title": f"{title} step", "settings": settings, **both})
    return rows
