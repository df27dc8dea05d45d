"""Which cell fills which row. Tables, figures and claims all choose here, so they agree.

A paper's row takes a run under the paper's protocol: a named graph and its split, no tag, a preset as it
stands, no option of ours, and no settings from a user's own search.
"""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from common import published
from data.catalogue import GRAPHS
from experiments import stages
from experiments.stages import CASCADE, DIRECTED, NEW_GRAPHS, OUR_GRAPHS, PAPER_GRAPHS
from reports import cells, stats
from reports.cells import ABLATIONS, Cell, Results, by_place, grouped, select
from reports.missing import Absent, Run

# The settings that make each variant of a method.
VARIANTS: dict[str, Mapping[str, Any]] = {
    "": {},
    **ABLATIONS,
    "exact": {"virtual": "dense", "draws": 0, "fit_weight": False},
    "definition-gate": {"gate": "monotone", "detach": False, "gate_features": False, "mix": "probabilities"},
    "gate-signals": {"gate_signals": True},
    **{part: {part: 0} for part in stages.TUTOR_PARTS},
}


def candidates(found: Iterable[Cell], method: str, dataset: str, split: str = "", **more: str) -> list[Cell]:
    """On a named graph as its paper reads it, with no settings from a user's own search."""
    wanted = {"split": split or GRAPHS[dataset].split, "tag": "", "perturb": ""} | more
    return [
        cell
        for cell in select(found, method=method, dataset=dataset, **wanted)
        if not (cell.place.own or cell.own_search) and cell.place.directed == (dataset in DIRECTED)
    ]


def is_variant(cell: Cell, variant: str) -> bool:
    wanted = VARIANTS[variant]
    has_them = wanted.items() <= ({"fit_weight": False} | cell["settings"]).items()  # older records lack it
    return has_them and cell["changed"].keys() <= wanted.keys()


def preferred(found: Iterable[Cell]) -> Cell | None:
    """In the first of cells.PRESETS, and of those the newest."""
    newest_first = sorted(found, key=lambda cell: cell.made, reverse=True)
    return min(newest_first, key=lambda cell: cells.rank(cell["preset"], cells.PRESETS), default=None)


def find(results: Results, method: str, dataset: str, variant: str = "", **wanted: str) -> Run:
    """The cell of a paper's row. `wanted` may name a preset, a split, a tag or a perturbation."""
    found = candidates(results.ooc if method == "ooc" else results.tested, method, dataset, **wanted)
    ours = variant == "gate-signals"  # the one row that is named for an option of ours
    cell = preferred(cell for cell in found if is_variant(cell, variant) and (ours or not cell.additions))
    return cell or Absent(method, dataset, wanted.get("preset", ""), variant, wanted.get("perturb", ""))


def confounded(cell: Cell, full: Cell) -> bool:
    """Do the two differ in more than `cell` changed? They can, if the preset was altered between the runs."""
    a, b = cell["settings"], full["settings"]
    names = (a.keys() & b.keys()) - cell["changed"].keys() - {"fit_weight"}
    return any(a[name] != b[name] for name in names) or (cell.unweighted and not full.unweighted)


def ablated(results: Results, method: str, dataset: str, variant: str, preset: str = "") -> tuple[Run, Run]:
    """A variant, and the full method under the same preset."""
    run = find(results, method, dataset, variant, **({"preset": preset} if preset else {}))
    preset = run["preset"] if run else preset
    full = find(results, method, dataset, **({"preset": preset} if preset else {}))
    if run and full and variant != "exact" and confounded(run, full):
        return Absent(method, dataset, why="it was run under other settings than the full method"), full
    return run, full


def better(*runs: Run) -> Run:
    """On validation, over the seeds that all have. A tie goes to the last."""
    made = [run for run in runs if run]
    return stats.ranked(made)[-1] if made else runs[-1]


def printed(table: str, row: str, column: str) -> float | None:
    """A published mean."""
    figure = stats.parse(published.cell(table, row, column))
    return figure[0] if figure else None


# ---- Mowst ----

BACKBONES = ("gcn", "sage")
# Table 1's rows. As in paper/published.toml, a mowst row stands for Mowst(*): either variant.
RANKED = ("mlp", "gat", "gin", "gpr", "adagcn", "gcn", "moe-gcn", "mowst-gcn", "sage", "moe-sage",
          "mowst-sage")  # fmt: skip


def either_name(backbone: str) -> str:
    return f"Mowst(*)-{cells.method_name(backbone)}"


def controls(backbone: str) -> tuple[str, str]:
    return f"mowst-alone-{backbone}", f"mowst-average-{backbone}"


def mowst_run(results: Results, method: str, dataset: str, variant: str = "") -> Run:
    """On one of the paper's graphs, or on a stand-in, which is split 50/25/25 and tuned."""
    if dataset not in OUR_GRAPHS:
        return find(results, method, dataset, variant)
    tuned = find(results, method, dataset, variant, split="fractional", preset="tuned")
    return tuned or find(results, method, dataset, variant, split="fractional")


def variants(results: Results, backbone: str, dataset: str) -> list[Run]:
    """Mowst* and Mowst."""
    return [mowst_run(results, f"mowst-{kind}{backbone}", dataset) for kind in ("star-", "")]


def table1_run(results: Results, row: str, dataset: str) -> Run:
    """Mowst(*) is the variant that is better on validation, or the only one that was run."""
    if row in ("mowst-gcn", "mowst-sage"):
        return better(*variants(results, row.removeprefix("mowst-"), dataset))
    return mowst_run(results, row, dataset)


def table1_means(results: Results, dataset: str, path: str = "test_acc") -> dict[str, float]:
    """Over the seeds that all eleven rows have. Nothing, if a row is missing."""
    found = [run for row in RANKED if (run := table1_run(results, row, dataset))]
    cut = stats.shared(*found) if len(found) == len(RANKED) else []
    return {row: cell.mean(path) for row, cell in zip(RANKED, cut, strict=False) if cell}


def published_means(dataset: str) -> dict[str, float]:
    return {row: mean for row in RANKED if (mean := printed("mowst-main", row, dataset))}


def mean_ranks(graphs: list[dict[str, float]]) -> dict[str, float]:
    """Rank 1 is the best. A row with no mean shares the last place, which gives the paper's printed ranks."""

    def rank(row: str, scores: dict[str, float]) -> int:
        return 1 + sum(score > scores[row] for score in scores.values()) if row in scores else len(scores)

    return {row: fmean(rank(row, scores) for scores in graphs) for row in RANKED if graphs}


def published_lead(backbone: str, base: str, graphs: Iterable[str] = PAPER_GRAPHS) -> float:
    """Mowst(*) minus another row of the paper's Table 1, averaged over graphs."""
    return fmean(means[f"mowst-{backbone}"] - means[base] for means in map(published_means, graphs))


def holding(results: Results, path: str) -> list[Cell]:
    """Design runs count too: only a test curve needs test labels."""
    return [cell for cell in select([*results.tested, *results.design], perturb="") if cell.values(path)]


def weak_and_strong(results: Results) -> list[tuple[Cell, Cell]]:
    """On each graph, the newest weak-strong and strong-strong cells of Figure 1 that were trained alike."""
    found = []
    for here in by_place(select(holding(results, "details.curve"), tag=cells.FIGURE)).values():
        weak, strong = (select(here, method=method) for method in ("mowst-star-gcn", "mowst-star-gcn+gcn"))
        if both := [(a, b) for a in weak for b in strong]:
            found.append(max(both, key=lambda pair: (likeness(*pair), pair[0].made)))
    return found


def traced(results: Results, path: str) -> list[Cell]:
    """The newest traced cell of each method on each graph."""
    alike = grouped(holding(results, path), key=lambda cell: (cell.place, cell["method"]))
    return [max(here, key=lambda cell: cell.made) for here in alike.values()]


def routed(results: Results) -> list[list[Cell]]:
    """For each graph, a cell of each variant with a routing curve, on one GNN: GCN if there is one."""

    def experts(cell: Cell) -> tuple[bool, list[str]]:
        listed = cells.mixture(cell["method"])[1]
        return listed != ["gcn"], listed

    found = []
    for here in by_place(unchanged(results, "details.test.routing")).values():
        on_one_gnn = [cell for cell in here if experts(cell) == min(map(experts, here))]
        found.append([same[0] for same in grouped(on_one_gnn, key=lambda cell: cell.name).values()])
    stand_ins = [here for here in found if here[0]["dataset"] in OUR_GRAPHS and here[0]["split"] != "public"]
    return stand_ins or found


# ---- DaGCN ----

SWEPT = {"tau": "τ", "beta": "β"}


def unchanged(results: Results, path: str, **wanted: str) -> list[Cell]:
    """The clean cells under a preset as it stands that hold `path`; on a graph with none, its quick ones."""
    found = [cell for cell in select(results.tested, perturb="", **wanted) if cell.values(path)]
    return [
        cell
        for here in by_place(found).values()
        for cell in [cell for cell in here if cell.plain] or select(here, tag=cells.QUICK)
    ]


def first_of_each(results: Results, method: str, path: str) -> list[Cell]:
    """One a graph. Those with no option of ours and no search of a user's sort first."""
    return [here[0] for here in by_place(unchanged(results, path, method=method)).values()]


def alignments(results: Results) -> list[Cell]:
    """One cell of ooc.py for each graph: the newest, but an unchanged one before any other."""
    return [max(here, key=lambda cell: (cell.plain, cell.made)) for here in by_place(results.ooc).values()]


def sweep(results: Results, dataset: str, setting: str) -> dict[float, Cell]:
    """By rising value, DaGCN's preset and the cells that differ from it in this one setting."""
    if not (full := find(results, "dagcn", dataset)):
        return {}
    here = select(candidates(results.tested, "dagcn", dataset), preset=full["preset"])
    varied = [cell for cell in here if cell["changed"].keys() == {setting} and not confounded(cell, full)]
    if not varied:
        return {}
    seeds = {seed for cell in varied for seed in cell.values("seed")}  # the preset often has more
    cut = Cell(tuple(record for record in full.records if record["seed"] in seeds)) or full
    return dict(sorted((cell["settings"][setting], cell) for cell in [cut, *varied]))


# ---- Beyond the papers ----


def beyond_name(method: str) -> str:
    return {CASCADE: "Cascade", stages.HELD_OUT: "Held-out Mowst"}.get(method) or cells.method_name(method)


def beyond_run(results: Results, method: str, dataset: str, perturb: str = "") -> Run:
    if method == "tutor":
        return find(results, method, dataset, preset="tuned", perturb=perturb)
    return find(results, method, dataset, "gate-signals" if method == CASCADE else "", perturb=perturb)


def better_expert(results: Results, dataset: str) -> Run:
    mlp, gcn = (mowst_run(results, method, dataset) for method in ("mlp", "gcn"))
    return mlp and gcn and better(mlp, gcn)


def default_runs(results: Results) -> dict[str, dict[str, Run]]:
    """By the method's name, with any option of ours, and then by graph. The stage's methods come first."""
    table: dict[str, dict[str, Run]] = {}

    def row(name: str, method: str) -> dict[str, Run]:
        return table.setdefault(name, {g: Absent(method, g, "general", cells.DEFAULTS) for g in NEW_GRAPHS})

    for method in stages.DEFAULTS:
        row(beyond_name(method), method)
    for cell in select(results.tested, tag=cells.DEFAULTS, preset="general", changed={}, perturb=""):
        if cell["dataset"] in NEW_GRAPHS and not cell.place.unusual:
            name = " + ".join([beyond_name(cell["method"]), *cell.additions])
            row(name, cell["method"])[cell["dataset"]] = cell
    return table


def by_its_metric(found: Iterable[Cell], dataset: str, *free: str) -> list[Cell]:
    """Those that are scored as the graph's benchmark is, and changed in nothing else but `free`."""
    metric = "roc-auc" if dataset in stages.BY_ROC_AUC else "accuracy"
    return [
        c for c in found if c["settings"].get("metric") == metric and c["changed"].keys() <= {"metric", *free}
    ]


def auto_run(results: Results, dataset: str, refitted: bool = False) -> Run:
    """A refitted run holds the plain one's figures too, so unless `refitted`, whichever has more seeds."""
    found = by_its_metric(candidates(results.tested, "auto", dataset), dataset, "refit")
    allowed = [["validation labels"]] if refitted else [["validation labels"], []]
    found = [cell for cell in found if cell.additions in allowed]
    return max(found, key=lambda cell: (len(cell), cell.made), default=Absent("auto", dataset))


def untuned_run(results: Results, method: str, dataset: str) -> Run:
    found = candidates(results.tested, method, dataset, tag=cells.UNTUNED, preset="general")
    return next(iter(by_its_metric(found, dataset)), Absent(method, dataset, "general", cells.UNTUNED))


def searched_run(results: Results, dataset: str) -> Run:
    """GCN after the stage's own search, and never a user's."""
    wanted = {"dataset": dataset, "tag": cells.SEARCHED, "perturb": "", "changed": {}}
    for cell in select(results.tested, method="gcn", **wanted):
        if not cell.place.unusual and set(cell.values("search.trials")) == {stages.SEARCH_TRIALS}:
            return cell
    return Absent("gcn", dataset, variant=cells.SEARCHED)


# ---- A user's edits ----


def likeness(a: Cell, b: Cell) -> tuple[int, ...]:
    differ = sum(a["changed"].get(name) != b["changed"].get(name) for name in a["changed"] | b["changed"])
    both_tested = bool(a.values()) == bool(b.values())
    return a["method"] == b["method"], a.preset == b.preset, -differ, both_tested


def edits(results: Results) -> list[tuple[Cell, Cell]]:
    """Each cell with a user's tag, and its baseline: the most similar untagged cell of its method."""
    found = []
    for here in by_place([*results.tested, *results.design]).values():
        for cell in here:
            bases = [
                base for base in select(here, tag="", method=cell["method"]) if stats.shared(cell, base)[0]
            ]
            if bases and cell["tag"] not in ("", *cells.STAGE_TAGS):
                found.append((cell, max(bases, key=lambda base: likeness(cell, base))))
    return found
