"""The runs under attack, and what can be concluded from them. Its tables, figures and claims all start here.

study = Study(results)
study.run("gcn", "cora-lcc", "meta-self", 0.2)
study.worst_case("dagcn", "cora-lcc", 0.2)
"""

from functools import cache
from pathlib import Path

import flips
from common import published
from data.prognn import DAGCN_OWN, RATES
from experiments import stages
from experiments.stages import VICTIMS
from reports import cells, stats
from reports.cells import Cell, Results, grouped
from reports.missing import Absent, Run

GRAPHS = {"cora-lcc": "Cora", "citeseer-lcc": "Citeseer", "pubmed-prognn": "Pubmed"}
AUTO = "Auto (ours)"  # among the victims
ALL_RATES = (0.0, *RATES)
ATTACKS = {
    "prognn": "Pro-GNN's graph",
    "dagcn": "DaGCN's graph",
    "meta-self": "our Meta-Self",
    "dice": "DICE",
    "random": "random flips",
    "adaptive-gcn": "adaptive, at GCN",
    "adaptive-mowst-star": "adaptive, at Mowst*",
    "adaptive-dagcn": "adaptive, at DaGCN",
}
# How far a method relies on the part of it that no flip reaches directly: the method, and DaGCN's layer.
LEANS = {
    "Mowst: the MLP's share": ("mowst-gcn", 0),
    "Mowst*: the MLP's share": ("mowst-star-gcn", 0),
    "DaGCN: DSKNN's share, layer 1": ("dagcn", 1),
    "DaGCN: DSKNN's share, layer 2": ("dagcn", 2),
}

Key = tuple[str, str, str, float]  # method, graph, attack, rate


def percent(rate: float) -> str:
    return f"{100 * rate:g} %"


def spec(attack: str, rate: float) -> str:
    """As --perturb spells it."""
    return f"{attack}:{rate:g}" if rate else ""


def key(method: str, graph: str, attack: str = "", rate: float = 0) -> Key:
    """One name for each run. The MLP reads no edge, and most of DaGCN's attacked graphs are Pro-GNN's."""
    if method == "mlp" or not rate:
        return method, graph, "", 0
    return method, graph, "prognn" if attack == "dagcn" and (graph, rate) not in DAGCN_OWN else attack, rate


def key_of(method: str, graph: str, perturb: str) -> Key | None:
    """None under a user's file of flips, and for an MLP that was run on an attacked graph regardless."""
    if not perturb:
        return key(method, graph)
    attack, _, rate = perturb.partition(":")
    try:
        known = attack in (*flips.PUBLISHED, *flips.ATTACKS) and method != "mlp"
        return key(method, graph, attack, float(rate)) if known else None
    except ValueError:
        return None


@cache
def planned() -> set[Key]:
    """The runs of `bash run_all.sh attack`."""
    return {at for cell in stages.attack(Path()) if (at := key_of(cell.method, cell.graph, cell.perturb))}


def published_mean(method: str, graph: str, rate: float) -> float | None:
    """On Pro-GNN's attacked graph."""
    figure = stats.parse(published.accuracy(method, graph, spec("prognn", rate)))
    return figure[0] if figure else None


def dsknn_share(figures: dict[str, float], layer: int) -> float:
    """Of a set of nodes' mean weights λ, which need not sum to 1 in the last layer."""
    dsknn, graph = figures[f"dsknn_weight_{layer}"], figures[f"graph_weight_{layer}"]
    return dsknn / max(dsknn + graph, 1e-12)


def lean(cell: Cell, layer: int) -> list[float]:
    """One of LEANS for each seed, as a mean over the test nodes."""
    if not layer:
        return cell.values("details.test.confidence")
    return [dsknn_share(one, layer) for one in cell.values("details.test") if f"dsknn_weight_{layer}" in one]


class Study:
    """The cells of the VICTIMS and Auto on Pro-GNN's graphs and split, each with its most run preset."""

    def __init__(self, results: Results):
        self.cells: dict[Key, Cell] = {}
        victims = [c for c in results.tested if c["method"] in (*VICTIMS, "auto") and c["dataset"] in GRAPHS]
        usual = [c for c in victims if c.plain and not (c.additions or c.own_search)]
        usual = [c for c in usual if not (c.place.unusual or c.place.directed)]
        for here in grouped(usual, key=lambda cell: (cell["method"], cell["dataset"])).values():
            for cell in max(grouped(here, key=lambda cell: cell["preset"]).values(), key=len):
                if found := key_of(cell["method"], cell["dataset"], cell["perturb"]):
                    self.cells.setdefault(found, cell)
        if not any(rate for *_, rate in self.cells):  # clean runs alone are no study
            self.cells.clear()

    def run(self, method: str, graph: str, attack: str = "", rate: float = 0) -> Run:
        at = key(method, graph, attack, rate)
        return self.cells.get(at) or Absent(method, graph, perturb=spec(*at[2:]))

    def due(self, method: str, graph: str, attack: str = "", rate: float = 0) -> Run | None:
        """None for a run that is neither made nor in the stage."""
        run = self.run(method, graph, attack, rate)
        return run if run or key(method, graph, attack, rate) in planned() else None

    def attacks(self, graph: str, rate: float) -> list[str]:
        """All that some victim has met on this graph at this rate, or meets in the stage."""
        met = {attack for _, where, attack, at in [*self.cells, *planned()] if (where, at) == (graph, rate)}
        return sorted(met, key=lambda attack: cells.rank(attack, ATTACKS))

    def met(self, method: str, graph: str, rate: float) -> dict[str, Run]:
        """A victim's runs that are made or due, by attack."""
        runs = {attack: self.due(method, graph, attack, rate) for attack in self.attacks(graph, rate)}
        return {attack: run for attack, run in runs.items() if run is not None}

    def worst_case(self, method: str, graph: str, rate: float) -> Run:
        """Under the attack that leaves the lowest mean, over the seeds that all have."""
        made = [run for run in self.met(method, graph, rate).values() if run]
        return stats.ranked(made, "test_acc")[0] if made else self.run(method, graph, "prognn", rate)
