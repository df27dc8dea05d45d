"""Our own claims, on the runs of the stage `beyond`. They are judged like the papers'."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from common.runs import Record
from experiments.stages import (
    ATTACKED,
    AUTO_GRAPHS,
    CASCADE,
    CITATION,
    HELD_OUT,
    NEW_GRAPHS,
    OUR_GRAPHS,
    SEARCH_TRIALS,
    SEARCHED_GRAPHS,
    SEVEN,
)
from reports import auto, selection, stats
from reports.cells import Cell, Results, graph_name
from reports.claims_rule import Claim, Finding, finding
from reports.missing import Run
from reports.selection import beyond_run, mowst_run

ABOUT = (
    "Neither paper makes these claims, so none has a published effect. Auto, Tutor, the cascade and the "
    "held-out gate are our designs, chosen on validation accuracy."
)


def against(graph: str, run: Run, base: Run) -> Finding:
    return finding(graph_name(graph), run, base, note=f"against {base.description}" if base else "")


def claims(results: Results) -> Iterator[Claim]:
    def over(method: str, base: str, graphs: Iterable[str], perturb: str = "") -> list[Finding]:
        return [against(g, *(beyond_run(results, one, g, perturb) for one in (method, base))) for g in graphs]

    yield Claim("Tutor beats GCN", "Tutor minus GCN", over("tutor", "gcn", SEVEN))
    yield Claim("Tutor beats DaGCN", "Tutor minus DaGCN", over("tutor", "dagcn", SEVEN))
    yield Claim("Tutor beats GRAND", "Tutor minus GRAND", over("tutor", "grand", CITATION))
    yield Claim(
        "The cascade beats DaGCN",
        "an MLP and DaGCN under a held-out gate with --gate-signals, minus DaGCN",
        over(CASCADE, "dagcn", CITATION),
    )
    yield Claim(
        "Under Metattack at 20 %, Tutor beats DaGCN",
        "Tutor minus DaGCN on Pro-GNN's attacked graphs",
        over("tutor", "dagcn", ATTACKED, "prognn:0.2"),
        scope="with only Tutor tuned under attack",
    )
    yield Claim(
        "Mowst with the held-out gate beats the better of its experts",
        "the mixture minus an MLP or a GCN trained alone, whichever is better on validation",
        [
            against(g, mowst_run(results, HELD_OUT, g), selection.better_expert(results, g))
            for g in OUR_GRAPHS
        ],
    )
    rivals = selection.default_runs(results)
    gcn = rivals.pop("GCN")
    del rivals["MLP"]
    for name, runs in rivals.items():
        yield Claim(
            f"With default settings, {name} beats a plain GCN",
            f"{name} minus GCN, both with the general preset, which may differ in BatchNorm",
            [finding(graph_name(graph), runs[graph], gcn[graph]) for graph in NEW_GRAPHS],
        )
    yield from on_auto(results)


def on_auto(results: Results) -> Iterator[Claim]:
    def over_best_expert(graph: str) -> Finding:
        run = selection.auto_run(results, graph)
        name = auto.best_expert(run) if run else ""
        effect = partial(stats.paired, path=auto.SCORE, base_path=auto.score_of(name))
        return finding(auto.label(graph), run, run, effect=effect, note=f"against {name}")

    def over_search(effect: Callable[..., stats.Difference]) -> list[Finding]:
        pairs = {
            g: (selection.auto_run(results, g), selection.searched_run(results, g)) for g in SEARCHED_GRAPHS
        }
        return [finding(auto.label(graph), *pair, effect=effect) for graph, pair in pairs.items()]

    def time_share(run: Record, searched: Record) -> float:
        return 100 * auto.cpu_seconds(run) / searched["search"]["cpu_seconds"]

    def gate_gain(graph: str) -> Finding:
        def gain(cell: Cell, part: str = "test") -> stats.Difference:
            return stats.paired(
                cell, cell, auto.score_of(auto.GATED, part), auto.score_of(auto.UNGATED, part)
            )

        run = selection.auto_run(results, graph)
        note = f"on validation, {gain(run, 'val').text()}" if run else ""
        return finding(auto.label(graph), run, effect=gain, note=note)

    yield Claim(
        "Auto is never more than 1 point below its own best expert",
        "Auto on training labels only, minus the expert of the same runs with the best mean on test",
        [*map(over_best_expert, AUTO_GRAPHS)],
        within=(-1, math.inf),
        everywhere=True,
    )
    yield Claim(
        f"Auto beats a {SEARCH_TRIALS}-trial search over GCN",
        "Auto on training labels only, minus GCN with the settings that search.py found",
        over_search(partial(stats.paired, path=auto.SCORE, base_path="test_score")),
    )
    yield Claim(
        "Auto takes under a fifth of that search's time",
        "the CPU time of one run of Auto on training labels only, in % of the search's",
        over_search(partial(stats.each, time_share)),
        within=(-math.inf, 20),
    )
    yield Claim(
        "Auto gains from a gate for each node",
        "the same experts mixed with Mowst's confidence, minus without it",
        [*map(gate_gain, AUTO_GRAPHS)],
    )
