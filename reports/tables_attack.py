"""The tables of the runs under attack. In their table files, a column's label is "graph, rate[, attack]"."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from common import published
from reports import measures, robustness
from reports.cells import Grid, Results, Runs
from reports.table import Row, Table, minus, quoted, score, score_rows, shortfalls, spread

PRO_GNN = "Pro-GNN's graph"
RATES = ("0 %", "5 %", "10 %", "15 %", "20 %", "25 %")  # of Pro-GNN's graphs
# How far a method relies on the part of it that no flip reaches directly: the victim, and DaGCN's layer.
SHARES = {
    "Mowst: the MLP's share": ("Mowst (GCN)", 0),
    "Mowst*: the MLP's share": ("Mowst* (GCN)", 0),
    "DaGCN: DSKNN's share, layer 1": ("DaGCN", 1),
    "DaGCN: DSKNN's share, layer 2": ("DaGCN", 2),
}


def by_graph(grid: Grid) -> dict[str, Grid]:
    """A grid for each graph, whose columns are the rest of the labels."""
    graphs: dict[str, Grid] = defaultdict(lambda: defaultdict(dict))
    for victim, cells in grid.items():
        for label, runs in cells.items():
            graph, _, rate = label.partition(", ")
            graphs[graph][victim][rate] = runs
    return graphs


def by_attack(results: Results) -> dict[str, Grid]:
    """For each graph and rate that has a run under an attack of ours, a grid of victims by attacks."""
    grid, ours = results.grid("dagcn-attack", "attack-own"), results.grid("attack-own")
    points: dict[str, Grid] = defaultdict(lambda: defaultdict(dict))
    for victim, cells in grid.items():
        for label, runs in cells.items():
            graph, rate, attack = [*label.split(", ", 2), PRO_GNN][:3]
            points[f"{graph}, {rate}"][victim]["DaGCN's graph" if attack == "DaGCN's" else attack] = runs
    labels = [label for cells in ours.values() for label, runs in cells.items() if runs]
    return {point: points[point] for point in points if any(label.startswith(point) for label in labels)}


def share(runs: Runs, layer: int) -> list[float]:
    """One of SHARES for each seed, as a mean over the test nodes."""
    if not layer:
        return runs.values(measures.CONFIDENCE)
    return measures.dsknn_share(runs.series, "details.test", layer).tolist()


def pro_gnn(gcn: dict[str, Runs], group: str = "") -> Row:
    """Pro-GNN's published figures, on the graphs of GCN's row."""
    cells = [runs.cell for runs in gcn.values()]
    figures = [published.accuracy("pro-gnn", cell.dataset, cell.perturb) if cell else None for cell in cells]
    return Row("Pro-GNN, published", [*map(quoted, figures)], group, published=True)


def published_attacks(results: Results, name: str) -> Table:
    grid = results.grid(name)
    graphs, rows = by_graph(grid), []
    rates = list(dict.fromkeys(rate for victims in graphs.values() for rate in victims["GCN"]))
    for graph, victims in graphs.items():
        padded = {victim: dict.fromkeys(rates, Runs()) | cells for victim, cells in victims.items()}
        rows += [*score_rows(padded, group=graph), pro_gnn(padded["GCN"], graph)]
    any_run = "Auto" not in grid or any(grid["Auto"].values())
    return Table(["Victim", *rates], rows if any_run else [], "Graph", about=shortfalls(grid))


def own(results: Results) -> Table:
    victims, rows = list(results.grid("attack-own")), []
    for point, grid in by_attack(results).items():
        for attack, gcn in grid["GCN"].items():
            entries = [score(grid[victim][attack]) for victim in victims]
            if attack == "our Meta-Self":
                entries.append(minus(gcn, grid["GCN"][PRO_GNN]))
            rows.append(Row(attack, entries, point))
    header = ["Attack", *victims, "Against Pro-GNN's"]
    return Table(header, rows, groups="Graph, rate")


def routing(results: Results) -> Table:
    rows = []
    for graph, grid in by_graph(results.grid("dagcn-attack")).items():
        for label, (victim, layer) in SHARES.items():
            cells = [grid[victim][rate] for rate in RATES]
            rows.append(Row(label, [spread(runs, share(runs, layer), 2) for runs in cells], graph))
    return Table(["Share", *RATES], rows, groups="Graph")


def of_ours(results: Results) -> Table:
    grid = results.grid("beyond-attack")
    auto = results.grid("beyond-auto-attack")["Auto"]
    grid["Auto"] = {column: auto[column] for column in grid["GCN"]}
    rows = [row for row in score_rows(grid) if not row.published] + [pro_gnn(grid["GCN"])]
    any_run = any([*grid["Tutor"].values(), *grid["Auto"].values()])
    return Table(["Victim", *grid["GCN"]], rows if any_run else [])


TABLES: dict[str, Callable[[Results], Table]] = {
    **{name: partial(published_attacks, name=name) for name in ("dagcn-attack", "beyond-auto-attack")},
    "attack-own": own,
    "attack-worst": lambda results: robustness.areas(results.grid("attack-worst")),
    "attack-worst-rates": lambda results: robustness.by_rate(results.grid("attack-worst")),
    "attack-routing": routing,
    "beyond-attack": of_ours,
}
