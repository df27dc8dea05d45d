"""Which runs make each table and figure. `bash run_all.sh dagcn --plan` prints a stage as plain commands.

To add a stage, write a function that yields cells, and enter it in STAGES. Nothing here imports PyTorch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

import data
import flips
from common import methods
from common.settings import flag
from data.prognn import DAGCN_OWN, RATES
from experiments import timing

CITATION = ("cora", "citeseer", "pubmed")
SEVEN = (*CITATION, "computers", "photo", "physics", "cs")
BASELINES = ("gcn", "gat", "appnp", "gcn-lpa", "dagnn", "wgcn", "aero")

# Fixed before any was run, so that none is here for its result. All are split 50/25/25.
OUR_GRAPHS = ("pubmed", "photo", "amherst41", "cornell5", "twitch-de", "actor")
PAPER_GRAPHS = ("flickr", "ogbn-products", "ogbn-arxiv", "penn94", "pokec", "twitch-gamer")
FIVE_SPLITS = ("penn94", "pokec", "twitch-gamer")  # the other three have one split, and ten runs on it
DIRECTED = ("pokec", "twitch-gamer")  # the authors' loader does not symmetrise them
TABLE2_GRAPHS = ("flickr", "pokec", "twitch-gamer")
GRID_FOLDER = "paper-grid"  # in the output folder: the baselines' searches on the paper's graphs
FIGURE_GRAPHS = ("amherst41", "pubmed")  # of weak-strong against strong-strong
PLAIN = ("mlp", "gcn", "sage", "gat", "gin", "gpr", "adagcn", "moe-gcn", "moe-sage")
MIXED = ("mowst-gcn", "mowst-star-gcn", "mowst-joint-gcn", "mowst-alone-gcn", "mowst-average-gcn",
         "mowst-sage", "mowst-star-sage", "mowst-alone-sage", "mowst-average-sage")  # fmt: skip
DEFINITION_GATE = "--gate monotone --no-detach --no-gate-features --mix probabilities"  # Definition 2.1

ATTACKED = ("cora-lcc", "citeseer-lcc", "pubmed-prognn")
VICTIMS = ("mlp", "gcn", "gat", "jaccard", "mowst-gcn", "mowst-star-gcn", "dagcn")
OWN_ATTACKS = ("meta-self", "dice", "random")
OWN_RATES = (0.05, 0.2)
# The victims that have an attack which follows their own gradients.
ADAPTIVE = {"gcn": "adaptive-gcn", "mowst-star-gcn": "adaptive-mowst-star", "dagcn": "adaptive-dagcn"}

STRONGER = ("grand", "gcnii")
HELD_OUT = "mowst-held-out-gcn"
CASCADE = "mowst-held-out-dagcn"
TUTOR_PARTS = ("tutoring", "beta", "dsknn_share", "momentum", "balance")  # an ablation sets one to 0
# Each is treated as a new graph: every method gets its `general` preset. Fixed before any was scored on test.
NEW_GRAPHS = ("cora", "citeseer", "pubmed", "amherst41", "johnshopkins55", "twitch-de", "actor",
              "squirrel-filtered", "chameleon-filtered")  # fmt: skip
DEFAULTS = ("mlp", "gcn", "mowst-gcn", "mowst-star-gcn", HELD_OUT, "dagcn", "tutor")

AUTO_GRAPHS = ("cora", "citeseer", "pubmed", "amherst41", "johnshopkins55", "twitch-de", "actor", "photo",
               "squirrel-filtered", "chameleon-filtered", "minesweeper")  # fmt: skip
TIMED_GRAPHS = ("computers", "cs", "physics", "cornell5", "tolokers")  # one seed of Auto, for its time
BY_ROC_AUC = ("minesweeper", "tolokers")  # as their benchmark scores them
UNTUNED = ("gcn", "deep")  # Auto's rivals with the `general` preset
# Auto's rival with a search. The graphs were fixed before any search was made.
SEARCHED_GRAPHS = ("cora", "citeseer", "pubmed", "amherst41", "actor", "squirrel-filtered",
                   "chameleon-filtered")  # fmt: skip
SEARCH_FOLDER = "gcn-search"  # in the output folder, apart from a user's own searches
SEARCH_TRIALS = 40


@dataclass(frozen=True)
class FlipList:
    """One of our own attacks on a graph. attacks.py makes it, unless it is committed or cached."""

    graph: str
    attack: str
    rate: float

    @property
    def name(self) -> str:
        return f"{self.attack}:{self.rate:g} flips of {self.graph}"

    @property
    def count(self) -> int:
        return flips.budget(data.describe(self.graph), self.rate)  # type: ignore[arg-type]

    @property
    def seconds(self) -> float:
        return timing.of_flips(self.attack, self.graph, self.count)

    @property
    def command(self) -> list[str]:
        return f"attacks.py --dataset {self.graph} {flips.ATTACKS[self.attack]} --rate {self.rate:g}".split()

    def holds(self, other: "FlipList | None") -> bool:
        """A greedy attack's list starts with that of every smaller budget."""
        if other is None or (other.graph, other.attack) != (self.graph, self.attack):
            return False
        return other.rate <= self.rate if self.attack in flips.GREEDY else other.rate == self.rate


@dataclass(frozen=True)
class Cell:
    """One entry of a table, or one point of a figure: a method on a graph, for seeds 0 to `seeds` - 1."""

    part: str  # of its stage
    method: str
    graph: str
    flags: str = ""
    seeds: int = 10
    tuned_in: Path | None = None  # first search, and keep the winner here
    trials: int = 0  # of that search, with search.py's defaults. With none: the published grid, on split 0

    @property
    def command(self) -> list[str]:
        script, selecting = ("ooc", {}) if self.method == "ooc" else methods.script_of(self.method)
        words = [word for name, value in selecting.items() for word in (flag(name), value)]
        tuned = ["--tuned-from", str(self.tuned_in.absolute())] if self.tuned_in else []
        return [f"{script}.py", *words, "--dataset", self.graph, *self.flags.split(), *tuned]

    @property
    def search_command(self) -> list[str]:
        """For `tuned_in`. Such a cell's flags may only say how to read the graph."""
        flags = [word for word in self.flags.split() if not word.startswith("--tag=")]
        flags += ["--trials", str(self.trials)] if self.trials else ["--grid", "--seeds", "1"]
        out = str(Path(self.tuned_in or "").absolute())
        return ["search.py", "--method", self.method, "--dataset", self.graph, *flags, "--out", out]

    @property
    def name(self) -> str:
        return " ".join([self.method, "on", self.graph, *self.flags.replace("--groups", "").split()])

    @property
    def seconds(self) -> float:
        """Of one seed, estimated."""
        return timing.of_run(self.method, self.graph, self.flags)

    @property
    def perturb(self) -> str:
        return dict(pairwise(self.flags.split())).get("--perturb", "")

    @property
    def flip_list(self) -> FlipList | None:
        """None on a clean graph, and on a published attacked one."""
        attack, _, rate = self.perturb.partition(":")
        return FlipList(self.graph, attack, float(rate)) if attack in flips.ATTACKS else None


def halves(graph: str, flags: str) -> str:
    """On 50/25/25 splits, which are the usual ones of all but Pubmed and Photo."""
    return flags if data.describe(graph).split == "fractional" else f"--split fractional {flags}"


def on_stand_in(part: str, method: str, graph: str, flags: str = "") -> Cell:
    """With the committed settings, on one of OUR_GRAPHS."""
    seeds = 3 if graph == "cornell5" else 5
    return Cell(part, method, graph, halves(graph, f"--preset committed {flags}".strip()), seeds)


def by_its_metric(part: str, method: str, graph: str, flags: str = "", seeds: int = 10) -> Cell:
    return Cell(
        part, method, graph, f"{flags} --metric roc-auc".strip() if graph in BY_ROC_AUC else flags, seeds
    )


def under(part: str, method: str, graph: str, name: str = "", rate: float = 0) -> Cell:
    """On one of ATTACKED, clean unless an attack is named."""
    flags = f"--perturb {name}:{rate:g}" if name else ""
    return Cell(part, method, graph, flags, seeds=3 if graph == "pubmed-prognn" else 5)


# ---- The stages. Each takes the output folder, and its docstring is its line in --list. ----


def quick(out: Path) -> Iterator[Cell]:
    """Five methods, shortened, on one small graph"""
    shortened = {
        "mlp": "--epochs 100",
        "gcn": "--epochs 100",
        "mowst-gcn": "--epochs 100 --rounds 3",
        "mowst-star-gcn": "--epochs 100",
        "dagcn": "--epochs 500 --cvae-steps 400",
    }
    for graph in ("cora", "citeseer", "synthetic"):  # only the first that can be had is run
        for method, flags in shortened.items():
            yield Cell("main", method, graph, f"{flags} --groups --tag quick", seeds=3)


def mowst(out: Path) -> Iterator[Cell]:
    """Mowst's tables and figures, with controls: our six graphs and the paper's six"""
    for graph in OUR_GRAPHS:
        yield from (on_stand_in("main", method, graph) for method in (*PLAIN, *MIXED))
        yield on_stand_in("main", "mowst-star-gcn", graph, DEFINITION_GATE)

    # Figure 1. Both mixtures get the authors' settings for Penn94, cut to 300 epochs a phase.
    alike = (
        "--tag figure --preset released --hidden 32 --pretrain-lr 0.1 --pretrain-dropout 0.1 "
        "--epochs 300 --patience 0 --validate-every 5 --trace --test-curve"
    )
    for graph, method in product(FIGURE_GRAPHS, ("mowst-star-gcn", "mowst-star-gcn+gcn")):
        yield Cell("figures", method, graph, halves(graph, alike), seeds=3)
    turns = "--tag figure --preset committed --rounds 10 --round-patience 10 --trace"
    for graph in ("photo", "amherst41"):
        yield Cell("figures", "mowst-gcn", graph, halves(graph, turns), seeds=1)

    # The authors publish the winners of their mixtures' searches, which are the default preset, and for the
    # baselines only the grid.
    for graph in PAPER_GRAPHS:
        flags = "--directed" if graph in DIRECTED else ""
        seeds = 5 if graph in FIVE_SPLITS else 10
        yield from (Cell("paper", method, graph, flags, seeds, out / GRID_FOLDER) for method in PLAIN)
        yield from (Cell("paper", method, graph, flags, seeds) for method in MIXED)


def dagcn(out: Path) -> Iterator[Cell]:
    """DaGCN's tables and figures: seven graphs, seven baselines"""
    for graph in SEVEN:
        yield Cell("groups", "ooc", graph, seeds=5)
        yield from (Cell("main", method, graph, "--groups") for method in (*BASELINES, "dagcn"))

    for graph, without in product(CITATION, ("--no-vng", "--no-rng", "--no-erl")):
        yield Cell("ablation", "dagcn", graph, f"{without} --groups")

    for name, values in {"--tau": (0.1, 0.3, 0.7, 0.9), "--beta": (0.1, 0.5, 2, 4)}.items():
        for value in values:
            yield Cell("sensitivity", "dagcn", "cora", f"--preset released {name} {value} --groups", seeds=3)

    for graph in ("cora", "citeseer"):  # the authors' exact form, without our two departures
        yield Cell("exact", "dagcn", graph, "--virtual dense --draws 0 --no-fit-weight --groups", seeds=3)


def attack(out: Path) -> Iterator[Cell]:
    """Seven victims under Metattack, its controls and adaptive attacks"""
    for graph, method in product(ATTACKED, VICTIMS):
        yield under("published", method, graph)
        for rate in RATES if method != "mlp" else ():  # the MLP reads no edge
            yield under("published", method, graph, "prognn", rate)
            if (graph, rate) in DAGCN_OWN:
                yield under("published", method, graph, "dagcn", rate)

    for graph, rate, method in product(ATTACKED, OWN_RATES, VICTIMS[1:]):
        large = graph == "pubmed-prognn"
        if not large or (rate == OWN_RATES[0] and method in ADAPTIVE):
            yield from (under("own", method, graph, name, rate) for name in OWN_ATTACKS)
        if not large:
            names = dict.fromkeys([ADAPTIVE.get(method, ADAPTIVE["gcn"]), ADAPTIVE["gcn"]])
            yield from (under("adaptive", method, graph, name, rate) for name in names)


def claims(out: Path) -> Iterator[Cell]:
    """Two tuned controls for DaGCN, which only the ledger of claims needs"""
    for graph, model in product(CITATION, ("gcn", "gcn-erl")):
        yield Cell("controls", model, graph, "--preset committed --groups")


def beyond(out: Path) -> Iterator[Cell]:
    """Not in the papers: Auto, Tutor, GRAND, GCNII, the cascade, and the held-out gates"""
    for graph in SEVEN:
        yield Cell("combined", "tutor", graph, "--preset committed")
    for graph in CITATION:
        seeds = 3 if graph == "pubmed" else 10
        yield from (Cell("combined", model, graph, seeds=seeds) for model in STRONGER)
        yield Cell("combined", CASCADE, graph, "--gate-signals", seeds)
    for graph, name in product(CITATION, TUTOR_PARTS):
        yield Cell("parts", "tutor", graph, f"--preset committed {flag(name)} 0")
    for graph in ATTACKED:
        yield Cell("attacked", "tutor", graph, "--preset committed")
        yield Cell("attacked", "tutor", graph, "--preset committed --perturb prognn:0.2")
        yield under("attacked", "auto", graph)
        yield from (under("attacked", "auto", graph, "prognn", rate) for rate in RATES)

    for graph in OUR_GRAPHS:  # its two experts alone are in the stage `mowst`
        yield on_stand_in("gate", HELD_OUT, graph)
    for graph, method in product(NEW_GRAPHS, DEFAULTS):
        yield Cell("defaults", method, graph, "--preset general --tag defaults", seeds=3)

    for graph in AUTO_GRAPHS:  # a record made with --refit holds the score without it too
        yield by_its_metric("untuned", "auto", graph, "--refit")
        for model in UNTUNED:
            yield by_its_metric("untuned", model, graph, "--preset general --tag untuned")
    for graph in SEARCHED_GRAPHS:
        yield Cell("searched", "gcn", graph, "--tag=searched", 10, out / SEARCH_FOLDER, SEARCH_TRIALS)
    yield from (by_its_metric("timed", "auto", graph, seeds=1) for graph in TIMED_GRAPHS)


STAGES: dict[str, Callable[[Path], Iterator[Cell]]] = {
    stage.__name__: stage for stage in (quick, mowst, dagcn, attack, claims, beyond)
}
FULL = ("mowst", "dagcn", "attack", "claims", "beyond")  # what `bash run_all.sh` runs with no stage named


# ---- Tables and figures, by the names that `report.py --only` takes too ----


@dataclass(frozen=True)
class Item:
    """It needs the cells of `stage` that pass any one of the `selections`, which are words as for --only."""

    about: str
    stage: str = ""
    selections: tuple[str, ...] = ()


def cells_of(name: str, out: Path) -> list[Cell]:
    """Of a stage or an item."""
    if name in STAGES:
        return list(STAGES[name](out))
    item = ITEMS[name]
    cells = list(STAGES[item.stage](out)) if item.stage else []
    needed = {cell for words in item.selections for cell in narrowed(cells, set(words.split()))}
    return [cell for cell in cells if cell in needed]


def names_in(cells: list[Cell]) -> dict[str, list[str]]:
    """The words that select among these cells, by kind."""
    kinds = ("graph", "method", "part")
    return {kind: list(dict.fromkeys(getattr(cell, kind) for cell in cells)) for kind in kinds}


def narrowed(cells: list[Cell], words: set[str]) -> list[Cell]:
    """Words of one kind add up, and kinds narrow each other."""
    kinds = [kind for kind, names in names_in(cells).items() if words.intersection(names)]
    return [cell for cell in cells if all(getattr(cell, kind) in words for kind in kinds)]


TABLE1_METHODS = " ".join(method for method in (*PLAIN, *MIXED) if method != "mowst-joint-gcn")
TABLE2_METHODS = "mowst-joint-gcn mowst-gcn mowst-star-gcn"
ITEMS = {
    "mowst-table1": Item("Mowst(*) beside the baselines", "mowst", (f"main paper {TABLE1_METHODS}",)),
    "mowst-table2": Item(
        "Joint training, turns and Mowst*",
        "mowst",
        (f"main {TABLE2_METHODS}", f"paper {TABLE2_METHODS} {' '.join(TABLE2_GRAPHS)}"),
    ),
    "mowst-table3": Item("The graphs"),
    "mowst-figure1": Item(
        "Weak-strong against strong-strong", "mowst", ("figures mowst-star-gcn mowst-star-gcn+gcn",)
    ),
    "mowst-figure2": Item("The confidence through training", "mowst", ("figures mowst-star-gcn",)),
    "mowst-figure3": Item("Denoising, by t-SNE", "mowst", ("figures mowst-gcn",)),
    "mowst-simplex": Item("The theory's picture"),
    "dagcn-counts": Item("UC and OOC nodes, counted", "dagcn", ("groups",)),
    "dagcn-ooc": Item("The share of OOC nodes, by degree and by distance", "dagcn", ("groups",)),
    "dagcn-theorem2": Item("Theorem 2 beside simulation", "dagcn", ("groups",)),
    "dagcn-groups": Item("Accuracy on UC and OOC nodes", "dagcn", ("main",)),
    "dagcn-accuracy": Item("DaGCN beside seven baselines", "dagcn", ("main",)),
    "dagcn-ablation": Item(
        "DaGCN without each of its parts", "dagcn", (f"main ablation dagcn {' '.join(CITATION)}",)
    ),
    "dagcn-sensitivity": Item("Varying τ and β", "dagcn", ("main sensitivity dagcn cora",)),
    "dagcn-attack": Item("Accuracy on the published Metattack graphs", "attack", ("published",)),
    "beyond-auto": Item("Auto beside untuned and searched GNNs", "beyond", ("untuned searched timed",)),
}
