"""Mowst's tables, on our six stand-in graphs and on the paper's."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import pandas as pd

from common import published
from data.catalogue import GRAPHS
from reports import stats, table_files
from reports.cells import Grid, Results
from reports.measures import CONFIDENCE
from reports.names import graph_name, method_name
from reports.table import Row, Table, averages, minus, number, quoted, score, score_rows, with_published

STAND_INS, OWN_GRAPHS = "mowst-table1", "mowst-table1-paper"
GNNS = {"GCN": "GraphMoE-GCN", "GraphSAGE": "GraphMoE-SAGE"}  # each with its mixture of experts
CONTROLS = [label for gnn in GNNS for label in (f"{gnn}, trained as long", f"Mean of MLP and {gnn}")]
BACKBONES = [(f"Mowst* ({gnn})", f"{gnn}, trained as long") for gnn in ("GIN", "GIN-Skip")]
DEFINITION_GATE = "Mowst* (GCN), gate of Definition 2.1"


def as_in_table1(results: Results, *names: str) -> Grid:
    """The grid with one row, Mowst(*), for both variants: on each graph, the better on validation."""
    grid = results.grid(*names)
    for gnn in GNNS:
        in_turn, star = grid[f"Mowst ({gnn})"], grid.pop(f"Mowst* ({gnn})")
        in_turn |= {graph: stats.best([in_turn[graph], star[graph]]) for graph in star}
    renamed = {f"Mowst ({gnn})": f"Mowst(*)-{gnn}" for gnn in GNNS}
    return {renamed.get(label, label): cells for label, cells in grid.items()}


def ranked_rows(grid: Grid, controls: bool = False) -> Grid:
    """The paper's eleven rows, and our controls if they are asked for."""
    others = [DEFINITION_GATE] if controls else [DEFINITION_GATE, *CONTROLS]
    return {label: cells for label, cells in grid.items() if label not in others}


def shared_means(grid: Grid, path: str = "test_acc") -> pd.DataFrame:
    """Rows by graphs, over the seeds that all rows have. A graph that lacks a row is left out."""
    means = {
        graph: [runs.mean(path) for runs in stats.shared(*(cells[graph] for cells in grid.values()))]
        for graph in grid["MLP"]
    }
    return pd.DataFrame(means, list(grid)).dropna(axis="columns")


def published_table1() -> pd.DataFrame:
    """The paper's figures as it prints them, with our labels for its rows and graphs."""
    table = published.tables()["mowst-main"]
    labels = [re.sub(r"Mowst \((.*)\)", r"Mowst(*)-\1", method_name(row)) for row in table["rows"]]
    return pd.DataFrame(table["rows"].values(), labels, [*map(graph_name, table["columns"])])


def published_means() -> pd.DataFrame:
    return published_table1().map(lambda figure: published.mean_sd(figure)[0])


def table1(results: Results, name: str) -> Table:
    grid = as_in_table1(results, name)
    means, with_controls = (shared_means(ranked_rows(grid, controls)) for controls in (False, True))
    printed = published_table1()
    ranks = [stats.mean_ranks(means), stats.mean_ranks(with_controls)]
    their_ranks = stats.mean_ranks(published_means().filter(means.columns))
    rows = []
    for label, cells in grid.items():
        entries = [score(runs, digits=2) for runs in cells.values()]
        entries += [number(rank.get(label), ".1f") for rank in ranks]
        shown = f"Control: {label}" if label in CONTROLS else label
        figures = [quoted(printed.get(graph, {}).get(label)) for graph in cells]
        figures.append(number(their_ranks.get(label), ".1f", published=True))
        rows += with_published(Row(shown, entries, rival=label != DEFINITION_GATE), figures)
    header = ["Method", *grid["MLP"], "Rank", "Rank with controls"]
    graphs = f"{means.shape[1]} graphs that have every row, or with the controls {with_controls.shape[1]}"
    return Table(header, rows, about=f"Ranks are on the {graphs}.", lowest=header[-2:])


def table2(results: Results, name: str) -> Table:
    grid, rows = results.grid(name), []
    for gnn in GNNS:
        labels = {variant: f"{variant} ({gnn})" for variant in ("Mowst joint", "Mowst", "Mowst*")}
        variants = {variant: grid[label] for variant, label in labels.items() if label in grid}
        rows += score_rows(variants, digits=2, group=gnn)
    return Table(["Variant", *grid["Mowst (GCN)"]], rows, groups="GNN")


def table3(results: Results) -> Table:
    rows = []
    for name, group in {OWN_GRAPHS: "the paper's graphs", STAND_INS: "our stand-in graphs"}.items():
        for column in table_files.ours(name).columns.values():
            facts = GRAPHS[column["dataset"]]
            sizes = (facts.nodes, facts.edges, facts.classes, facts.features)
            entries = [number(size, published=not facts.verified) for size in sizes]
            rows.append(Row(graph_name(column["dataset"]), entries, group))
    header = ["Graph", "Nodes", "Edges", "Classes", "Features"]
    return Table(header, rows, groups="Among", listing=True)


def gains(results: Results, name: str) -> Table:
    grid, theirs, rows = as_in_table1(results, name), published_means(), []
    for gnn, moe in GNNS.items():
        mixture, bases = f"Mowst(*)-{gnn}", (gnn, moe, f"{gnn}, trained as long", f"Mean of MLP and {gnn}")
        graphs = []
        for graph, runs in grid[mixture].items():
            variant = runs.name.partition(" (")[0] if runs else None
            graphs.append(Row(graph, [variant, *(minus(runs, grid[base][graph]) for base in bases)], gnn))
        leads = [number((theirs.loc[mixture] - theirs.loc[base]).mean(), "+.2f", True) for base in (gnn, moe)]
        rows += [*graphs, *averages(graphs, gnn)]
        rows.append(Row("The paper's six graphs, published", [None, *leads], gnn, published=True))
    header = ["Graph", "Chosen", "Its GNN", "GraphMoE", "Its GNN, trained as long", "Mean of MLP and GNN"]
    return Table(header, rows, groups="GNN")


def with_leads(results: Results, name: str, pairs: Sequence[tuple[str, str]]) -> Table:
    """A table file's scores, then each pair's first row minus its second. Empty until such a row is run."""
    grid = results.grid(name)
    graphs = list(grid[pairs[0][0]])
    rows = score_rows(grid, digits=2, group="Accuracy")
    for row, base in pairs:
        leads = [minus(grid[row][graph], grid[base][graph]) for graph in graphs]
        rows.append(Row(f"{row} minus {base}", leads, "Lead"))
    any_run = any(any(grid[row].values()) for row, _ in pairs)
    return Table(["Method", *graphs], rows if any_run else [], groups="Figure")


def experts(results: Results) -> Table:
    grid, rows = results.grid(STAND_INS, OWN_GRAPHS), []
    for gnn, method in {"GCN": "gcn", "GraphSAGE": "sage"}.items():
        alone = f"details.test.parts.2-{method}"
        for mixture in (f"Mowst ({gnn})", f"Mowst* ({gnn})"):
            for graph, runs in grid[mixture].items():
                if runs.values(alone):
                    entries = [score(runs, CONFIDENCE, 2), number(runs.mean("details.rounds"))]
                    entries += [score(runs, "details.test.parts.1-mlp"), score(runs, alone)]
                    entries.append(minus(runs, grid[f"{gnn}, trained as long"][graph], alone, "test_acc"))
                    rows.append(Row(graph, entries, mixture))
    header = ["Graph", "Mean c", "Rounds", "Its MLP", "Its GNN", "That minus a GNN trained as long"]
    return Table(header, rows, groups="Mixture")


TABLES: dict[str, Callable[[Results], Table]] = {
    **{name: partial(table1, name=name) for name in (STAND_INS, OWN_GRAPHS)},
    **{name: partial(table2, name=name) for name in ("mowst-table2", "mowst-table2-paper")},
    "mowst-table3": table3,
    **{
        name: partial(with_leads, name=name, pairs=BACKBONES)
        for name in ("mowst-backbones", "mowst-backbones-paper")
    },
    "mowst-three": partial(with_leads, name="mowst-three", pairs=[("Mowst (MLP+SGC+GCN)", "Mowst (GCN)")]),
    "mowst-gains": partial(gains, name=STAND_INS),
    "mowst-gains-paper": partial(gains, name=OWN_GRAPHS),
    "mowst-experts": experts,
}
