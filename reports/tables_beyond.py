"""The tables of our own methods, which neither paper has: Auto, Tutor, and the defaults on a new graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pandas as pd

from common import published
from data.catalogue import GRAPHS
from reports import stats, table, table_files
from reports.cells import UNREFITTED, Results, Runs
from reports.measures import CONFIDENCE
from reports.table import Entry, Number, Row, Table, minus, number, quoted, score, score_rows

# Auto's experts and mixing rule were chosen on these graphs, or start from settings that were tuned on them.
SEEN_BY_AUTO = ("cora", "citeseer", "pubmed", "photo", "computers", "amherst41", "johnshopkins55", "actor",
                "twitch-de", "squirrel-filtered", "chameleon-filtered", "minesweeper",
                "tolokers")  # fmt: skip


def score_of(name: str) -> str:
    """Where a record of Auto has the test score of an expert, or of a way to mix them."""
    return f"details.test.scores.{name}"


def expert_weights(auto: Runs) -> pd.Series:
    """The mean share of each of Auto's experts that ran with some seed, in the order of their list."""
    rows = pd.DataFrame([row for board in auto.values("details.leaderboard") for row in board])
    weights = rows.groupby("name", sort=False)["weight"].mean()
    return weights[[name for name in weights.index if auto.values(score_of(name))]]


def best_expert(auto: Runs) -> str:
    """The expert with the best mean on test, which no user could know. One that missed a seed comes last."""
    names = expert_weights(auto).index
    return max(names, key=lambda name: (len(auto.series(score_of(name))), auto.mean(score_of(name))))


def best_published(runs: Runs) -> tuple[str | None, str | None]:
    """The best figure in paper/published.toml of a tuned rival on this graph and split, and whose it is."""
    if not runs:
        return None, None
    figures = {name: published.cell("stronger", name.lower(), runs["dataset"]) for name in ("GRAND", "GCNII")}
    for name in published.tables()["tunedgnn"]["rows"]:
        figures[name] = published.cell("tunedgnn", name, f"{runs['dataset']} {runs['split']}")
    known = [(figure, name) for name, figure in figures.items() if figure]
    return max(known, key=lambda pair: published.mean_sd(pair[0])[0], default=(None, None))


def graph_row(label: str, auto: Runs, entries: list[Entry]) -> Row:
    """A graph's row in a table of Auto, without marks for presets: a column's name says what it is."""
    dataset, metric = auto["dataset"], auto["settings"]["metric"]
    remarks = ["synthetic"] * GRAPHS[dataset].synthetic + ["ROC AUC"] * (metric == "roc-auc")
    bare = [replace(entry, preset="") if isinstance(entry, Number) else entry for entry in entries]
    group = "Seen" if dataset in SEEN_BY_AUTO else "New"
    return Row(f"{label} ({', '.join(remarks)})" if remarks else label, bare, group)


def auto_table(header: list[str], rows: list[Row]) -> Table:
    rows = sorted(rows, key=lambda row: row.group, reverse=True)
    return Table(["Graph", *header], rows, groups="By its design")


def auto_rivals(results: Results) -> Table:
    grid = results.grid("beyond-auto")
    auto, controls, rows = grid.pop("Auto"), results.grid("dagcn-controls")["Tuned GCN"], []
    for graph in filter(auto.get, auto):
        rivals = [*(cells[graph] for cells in grid.values()), controls.get(graph, Runs())]
        best = stats.best(rivals, "test_score")
        entries = [score(runs, "test_score") for runs in (*rivals, auto[graph])]
        figure, by = best_published(auto[graph])
        entries += [minus(auto[graph], best, "test_score"), quoted(figure), by]
        rows.append(graph_row(graph, auto[graph], entries))
    header = [*grid, "Tuned GCN", "Auto", "Auto's lead", "Published", "By"]
    return auto_table(header, rows)


def auto_parts(results: Results) -> Table:
    rows = []
    for graph, runs in results.grid("beyond-auto")["Auto"].items():
        if runs:
            expert = best_expert(runs)
            entries = [expert, score(runs, score_of(expert))]
            entries += [minus(runs, runs, "test_score", score_of(name)) for name in (expert, "equal weights")]
            entries.append(number(runs.mean(f"details.test.calibration_errors.{UNREFITTED}"), ".1f"))
            entries.append(minus(runs, runs, "refitted_score", "test_score"))
            rows.append(graph_row(graph, runs, entries))
    header = ["Best expert on test", "Its score", "Auto minus it", "Auto minus equal weights"]
    return auto_table([*header, "Calibration error", "Refit's gain"], rows)


def auto_time(results: Results) -> Table:
    grid, rows = results.grid("beyond-auto", "beyond-auto-time"), []
    for graph, runs in grid["Auto"].items():
        if runs:
            facts = GRAPHS[runs["dataset"]]
            search = grid["Searched GCN"][graph].mean("search.cpu_seconds")
            costs = runs.mean("cpu_seconds"), runs.mean("peak_mib"), search
            figures = facts.nodes, facts.edges, facts.features, *costs
            rows.append(graph_row(graph, runs, [*map(number, figures), score(runs, "test_score")]))
    header = ["Nodes", "Edges", "Features", "CPU seconds", "Peak MiB", "The search's CPU seconds", "Test"]
    return auto_table(header, rows)


def beside_rivals(results: Results, name: str) -> Table:
    """A table file as it stands. It is empty until a row that it adds to another file has been run."""
    grid, file = results.grid(name), table_files.ours(name)
    any_run = any(grid[row][column] for (row, column), cell in file.cells.items() if not cell.inherited)
    rows = score_rows(grid, group="Test")
    rows += score_rows(grid, "val_acc", group="Validation")
    return Table(["Method", *file.columns], rows if any_run else [], groups="Nodes")


def tutor_ablation(results: Results) -> Table:
    def loss(runs: Runs, full: Runs) -> Entry:
        if full and runs.cell and runs.cell.settings.items() <= full["settings"].items():
            return "off already"
        return minus(table.ablated(runs, full), full)

    grid = results.grid("beyond-ablation")
    full = grid.pop("Tutor")
    rows = [Row(label, [loss(cells[graph], full[graph]) for graph in full]) for label, cells in grid.items()]
    return Table(["Setting", *full], rows)


def defaults(results: Results) -> Table:
    grid, rows = results.grid("beyond-defaults"), []
    for graph, gcn in grid.pop("GCN").items():
        gaps = [minus(cells[graph], gcn) for cells in grid.values()]
        confidence = number(grid["Mowst (GCN)"][graph].mean(CONFIDENCE), ".3f")
        rows.append(Row(graph, [score(gcn), *gaps, confidence]))
    header = ["Graph", "GCN", *grid, "Mowst's confidence"]
    return Table(header, [*rows, *table.averages(rows)])


TABLES: dict[str, Callable[[Results], Table]] = {
    "beyond-auto": auto_rivals,
    "beyond-auto-parts": auto_parts,
    "beyond-auto-time": auto_time,
    "beyond-accuracy": partial(beside_rivals, name="beyond-accuracy"),
    "beyond-ablation": tutor_ablation,
    "beyond-defaults": defaults,
    **{name: partial(beside_rivals, name=name) for name in table_files.stages()["extras"].tables},
}
