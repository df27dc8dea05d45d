"""DaGCN's tables, in the order of its authors' talk, with ours beside the published figures."""

from dataclasses import replace

from reports import measures
from reports.cells import Results, Runs
from reports.measures import GROUPS, OOC, UC, published_mean, uc_count
from reports.table import (
    Entry,
    Row,
    Table,
    ablated,
    minus,
    number,
    score,
    score_rows,
    shortfalls,
    with_published,
)


def counts(results: Results) -> Table:
    grid, rows = results.grid("dagcn-counts"), []
    for rule, group in {"released": "The authors'", "strict": "Strict"}.items():
        for graph, label in {"original": "Original", "dsknn": "DSKNN", "combined": "Combined"}.items():
            rows += score_rows({label: grid["Counts"]}, uc_count(graph, rule), 0, group)
    rows = [replace(row, rival=False) for row in rows]
    return Table(["Graph", *grid["Counts"]], rows, "Rule")


def theorem1(results: Results) -> Table:
    gcn = results.grid("dagcn-accuracy")["GCN"]
    rows = [
        Row(label, [score(runs, f"{GROUPS}.lpa_{label}.{figure}", digits) for runs in gcn.values()], group)
        for group, figure, digits in (("GCN's accuracy", "acc", 1), ("Test nodes", "nodes", 0))
        for label in ("right", "wrong")
    ]
    return Table(["Label propagation", *gcn], rows, "Figure")


def theorem2(results: Results) -> Table:
    rows = []
    for runs in results.alignments():
        sizes = [number(runs["details"][key]) for key in ("nodes", "edges", "labels")]
        sources = ("formula", "random_graph", "real_graph")
        chances = [number(measures.out_of_reach(runs.series, source).mean(), ".3f") for source in sources]
        rows.append(Row(runs.condition.name, [*sizes, *chances, number(len(runs))]))
    header = ["Graph", "n", "m", "q", "Formula", "Random graph", "This graph, random labels", "Seeds"]
    return Table(header, rows)


def accuracy(results: Results) -> Table:
    grid = results.grid("dagcn-accuracy")
    return Table(["Method", *grid["GCN"]], score_rows(grid), about=shortfalls(grid))


def groups(results: Results) -> Table:
    grid = results.grid("dagcn-accuracy")
    rows = score_rows(grid, UC, group="UC") + score_rows(grid, OOC, group="OOC")
    return Table(["Method", *grid["GCN"]], rows, "Nodes")


def gains(results: Results) -> Table:
    grid, rows = results.grid("dagcn-accuracy", "dagcn-controls"), []
    paths, controls = ("test_acc", UC, OOC), ("Tuned GCN", "Tuned GCN + entropy loss")
    for graph, dagcn in grid["DaGCN"].items():
        gcn = grid["GCN"][graph]
        entries = [minus(dagcn, gcn, path) for path in paths]
        entries += [minus(dagcn, grid[control][graph]) for control in controls]
        leads = [number(published_mean(dagcn, p) - published_mean(gcn, p), "+.2f", True) for p in paths]
        rows += with_published(Row(graph, entries), leads)
    header = ["Graph", "GCN", "GCN on UC nodes", "GCN on OOC nodes", *controls]
    return Table(header, rows)


def ablation(results: Results) -> Table:
    grid = results.grid("dagcn-ablation")
    gcn, full = grid.pop("GCN"), grid.pop("DaGCN")
    parts = {label: {g: ablated(cells[g], full[g]) for g in full} for label, cells in grid.items()}
    rows = score_rows({"DaGCN": full, **parts, "GCN": gcn}, group="Accuracy")
    for label, cells in parts.items():
        rows.append(Row(label, [minus(cells[graph], full[graph]) for graph in full], "Minus DaGCN"))
    any_run = any(any(cells.values()) for cells in parts.values())
    return Table(["Variant", *full], rows if any_run else [], groups="Figure")


def sweeps(results: Results) -> dict[str, dict[float, Runs]]:
    """For τ and for β, the runs on Cora by rising value. The preset's are cut to the seeds of the others."""
    grid, swept = results.grid("dagcn-sensitivity"), {}
    full = grid.pop("DaGCN")["Cora"]
    variants = [runs for cells in grid.values() if (runs := ablated(cells["Cora"], full))]
    for setting, symbol in {"tau": "τ", "beta": "β"}.items():
        if full and (varied := [runs for runs in variants if setting in runs["changed"]]):
            preset = full.only({seed for runs in varied for seed in runs.values("seed")}) or full
            by_value = {runs["settings"][setting]: runs for runs in (*varied, preset)}
            swept[symbol] = dict(sorted(by_value.items()))
    return swept


def sensitivity(results: Results) -> Table:
    rows = [
        Row(f"{symbol} = {value:g}{' (the preset)' * runs.plain}", [score(runs, "val_acc"), score(runs)])
        for symbol, sweep in sweeps(results).items()
        for value, runs in sweep.items()
    ]
    return Table(["Setting", "Validation", "Test"], rows)


def on_cpu(runs: Runs, path: str, summary: str, form: str) -> Entry:
    """A time or a peak, if it is a CPU's. Runs that share a GPU, and a process, have none of their own."""
    return "GPU" if "GPU" in runs.devices else number(runs.series(path).agg(summary), form)


def exact(results: Results) -> Table:
    grid, rows = results.grid("dagcn-exact"), []
    gcn, default = grid.pop("GCN"), grid.pop("DaGCN")
    for graph, ours in default.items():
        for label, cells in grid.items():
            if runs := cells[graph]:
                seconds = [on_cpu(side, "seconds", "median", ",.1f") for side in (runs, ours)]
                rows.append(
                    Row(label, [score(runs), minus(runs, ours), minus(runs, gcn[graph]), *seconds], graph)
                )
    header = ["Form", "Test", "Minus our default", "Minus GCN", "Seconds", "Our default's"]
    return Table(header, rows, groups="Graph")


def cost(results: Results) -> Table:
    grid = results.grid("dagcn-accuracy")
    units = {"Seconds": ("seconds", "median", ",.1f"), "MiB": ("peak_mib", "max", ",.0f")}
    rows = [
        Row(label, [on_cpu(runs, *figure) for runs in cells.values()], unit)
        for unit, figure in units.items()
        for label, cells in grid.items()
    ]
    records = (record for cells in grid.values() for runs in cells.values() for record in runs.records)
    machines = ", ".join(sorted({f"{record.get('device')} x {record.get('threads')}" for record in records}))
    return Table(["Method", *grid["GCN"]], rows, "Unit", about=f"Device x threads: {machines}.")


TABLES = {
    "dagcn-counts": counts,
    "dagcn-theorem1": theorem1,
    "dagcn-theorem2": theorem2,
    "dagcn-accuracy": accuracy,
    "dagcn-groups": groups,
    "dagcn-gains": gains,
    "dagcn-ablation": ablation,
    "dagcn-sensitivity": sensitivity,
    "dagcn-exact": exact,
    "dagcn-cost": cost,
}
