"""Draw every figure that a folder's records allow, as PDF and PNG in FOLDER/figures. Nothing is trained.

python plots.py                         # your own runs/
python plots.py results                 # the committed runs
python plots.py --only mowst-figure1    # one figure
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.tri import Triangulation

from common import published
from common.errors import note, run_script
from common.files import runs_dir
from common.methods import mixture
from common.runs import grouped
from reports import (
    cells,
    compare,
    items,
    measures,
    plot_style,
    robustness,
    simplex,
    stats,
    tables_attack,
    tables_mowst,
)
from reports.cells import Grid, Results, Runs, by_condition, select
from reports.names import graph_name
from reports.plot_style import BLUE, GREEN, GREY, ORANGE, PUBLISHED, SERIES, SKY, Style, finish, panels
from reports.tables_beyond import expert_weights, score_of
from reports.tables_dagcn import sweeps

# A figure is a function from a folder's runs to a Figure, or to None if they hold nothing for it. Its
# docstring is its title and its caption in the report. To add one, enter it in FIGURES, at the end.

MOST_PANELS, MOST_ROWS = 6, 16  # so that a figure fits a page; the report's tables hold every cell


# ---- What several figures share ----


def title(runs: Runs) -> str:
    return f"{runs.condition.name}, shortened" if runs["tag"] == cells.QUICK else runs.condition.name


def holding(results: Results, path: str) -> list[Runs]:
    """The newest cell of each method on each clean graph that has this figure. Design runs count too."""
    having = [runs for runs in select(results.trained, perturb="") if runs.values(path)]
    alike = grouped(having, key=lambda runs: (runs.condition, runs["method"]))
    return [max(same, key=lambda runs: runs.made) for same in alike.values()]


def unchanged(results: Results, path: str, *methods: str) -> list[list[Runs]]:
    """For each clean graph, a cell of each of these methods that has this figure.

    It is one of a preset as it stands; on a graph with none, one of the quick run.
    """
    having = [runs for runs in select(results.tested, perturb="") if runs.values(path)]
    graphs = []
    for here in by_condition(runs for runs in having if runs["method"] in methods).values():
        if usable := [runs for runs in here if runs.plain] or select(here, tag=cells.QUICK):
            graphs.append([same[0] for same in grouped(usable, lambda runs: runs["method"]).values()])
    return graphs


def curves(runs: Runs, name: str) -> tuple[list[int], np.ndarray]:
    """The epochs as far as the shortest seed ran, and the (seeds, epochs) values of a column of the curve."""
    values = runs.series(f"details.curve.{name}")
    epochs = runs.series("details.curve.epoch")[values.index]
    shortest = min(epochs, key=max)
    return shortest, np.array([np.interp(shortest, *seed) for seed in zip(epochs, values, strict=True)])


def row_panels(
    shown: Mapping[str, Mapping[str, object]], across: int
) -> tuple[Figure, list[Axes], list[str]]:
    """The figure, a panel for each title, and the labels of the rows that they share."""
    labels = list(dict.fromkeys(label for rows in shown.values() for label in rows))[:MOST_ROWS]
    wide = max(map(len, labels)) > 24
    figure, axes = panels(list(shown), 0.45 + 0.16 * len(labels), across, wide, sharey=True)
    for ax in axes:
        plot_style.label_rows(ax, [plot_style.wrapped(label, 50, 1) for label in labels])
    return figure, axes, labels


def scores(shown: Grid, across: int) -> Figure | None:
    """A panel for each graph and a row for each method, with the published mean beside ours."""
    if not (shown := {graph: rows for graph, rows in shown.items() if rows}):
        return None
    figure, axes, labels = row_panels(shown, across)
    for ax, rows in zip(axes, shown.values(), strict=True):
        column = [rows.get(label, Runs()) for label in labels]
        key, metric = cells.measure(*column)
        ax.set_xlabel("" if metric == "accuracy" else f"({metric})")
        values = [runs.values(f"test_{key}") for runs in column]
        plot_style.dots(ax, values, label="ours, mean ± sd", **SERIES[0])
        if not np.isnan(theirs := [*map(measures.published_mean, column)]).all():
            ax.plot(theirs, range(len(labels)), label="published mean", markersize=4.5, **PUBLISHED)
    return finish(figure, "Test accuracy (%)", order=["ours, mean ± sd"])


def gains(shown: Mapping[str, Mapping[str, stats.Difference]], x: str) -> Figure | None:
    """A panel of paired differences for each title. Each has its own scale, so none hides another's."""
    made = {name: {row: gap for row, gap in gaps.items() if gap.pairs} for name, gaps in shown.items()}
    if not (made := {name: gaps for name, gaps in made.items() if gaps}):
        return None
    figure, axes, labels = row_panels(made, across=3)
    for ax, gaps in zip(axes, made.values(), strict=True):
        ax.axvline(0, color=GREY, linewidth=0.8)
        for row, label in enumerate(labels):
            if (gap := gaps.get(label)) and gap.pairs > 1:
                ax.errorbar(gap.mean, row, xerr=gap.margin, **SERIES[0])
            elif gap:
                ax.plot(gap.mean, row, "o", color=BLUE, fillstyle="none", label="one pair: no interval")
    return finish(figure, x)


def paired(row: dict[str, Runs], base: dict[str, Runs]) -> dict[str, stats.Difference]:
    return {graph: stats.paired(row[graph], base[graph]) for graph in row}


# ---- Mowst ----


def weak_strong(results: Results) -> Figure | None:
    """Figure 1: weak-strong against strong-strong.

    Mowst* with an MLP and a GCN, and with two GCNs: mean ± sd over seeds, after any pretraining. The paper
    claims that two GCNs are worse and less stable.
    """
    pairs = []
    for here in by_condition(select(results.trained, tag=cells.FIGURE, perturb="")).values():
        weak, strong = (select(here, method=method) for method in ("mowst-star-gcn", "mowst-star-gcn+gcn"))
        if weak and strong:
            pairs.append(max(product(weak, strong), key=lambda pair: (compare.likeness(*pair), pair[0].made)))
    if not (pairs := pairs[:MOST_PANELS]):
        return None
    drawn = [runs for pair in pairs for runs in pair]
    tested = all(len(runs.values("details.curve.test_score")) == len(runs) for runs in drawn)
    key, part = ("test_score", "Test") if tested else ("val_score", "Validation")
    styles = ("weak-strong", BLUE, "-"), ("strong-strong", ORANGE, "--")
    figure, axes = panels([f"{weak.condition.name}, seeds: {len(weak)}" for weak, _ in pairs])
    for ax, pair in zip(axes, pairs, strict=True):
        for runs, (name, colour, dash) in zip(pair, styles, strict=True):
            epochs, values = curves(runs, key)
            mean, sd = np.array([*map(stats.mean_sd, values.T.tolist())]).T
            ax.plot(epochs, mean, dash, color=colour, label=name)
            ax.fill_between(epochs, mean - sd, mean + sd, color=colour, alpha=0.18, linewidth=0)
    return finish(figure, "Epoch", f"{part} {cells.measure(*drawn)[1]} (%)")


def confidence(results: Results) -> Figure | None:
    """Figure 2: the confidence through training.

    The distribution of the MLP's confidence over all nodes, in one run, with the earliest epoch on top. The
    paper claims that the experts come to split the graph: on Penn94, into peaks near 0 and 0.8.
    """
    traced = holding(results, "details.curve.confidence")
    traced = [runs for runs in traced if mixture(runs["method"])[0] and "+" not in runs["method"]]
    if not (traced := traced[:MOST_PANELS]):
        return None
    figure, axes = panels([f"{runs.condition.name}: {runs.name}" for runs in traced], 2.1)
    for ax, runs in zip(axes, traced, strict=True):
        seed, histograms = next(runs.series("details.curve.confidence").items())
        epochs = runs.series("details.curve.epoch")[seed]
        kept = np.unique(np.linspace(0, len(epochs) - 1, 8).round().astype(int))
        counts = np.array(histograms)[kept]  # (snapshots, bins)
        edges, floors = np.linspace(0, 1, counts.shape[1] + 1), -np.arange(len(kept))
        for floor, heights in zip(floors, 0.92 * counts / counts.max(), strict=True):
            ax.stairs(floor + heights, edges, baseline=floor, fill=True, fc=SKY, ec=BLUE, linewidth=0.6)
        ax.set_yticks(floors, [str(epochs[n]) for n in kept])
        ax.set(xlim=(-0.02, 1.02), ylim=(floors[-1] - 0.2, 1.7))
        tallest = f"tallest bar: {100 * counts.max() / counts[0].sum():.0f} % of the nodes"
        ax.text(0.5, 1.65, tallest, ha="center", va="top", color=GREY, size=7)
    return finish(figure, "Confidence", "Epoch")


def denoising(results: Results) -> Figure | None:
    """Figure 3: how the GNN's embeddings move.

    One t-SNE of a sample of nodes, after pretraining and after the last round of one run. Only the quarter
    that moved farthest is drawn. The paper claims that nodes which the GNN cannot tell apart separate once
    the MLP takes some of them.
    """
    if not (traced := holding(results, "details.moves.before")[:MOST_PANELS]):
        return None
    figure, axes = panels([f"{runs.condition.name}: {runs.name}" for runs in traced], 2.5)
    for ax, runs in zip(axes, traced, strict=True):
        moves = next(record["details"]["moves"] for record in runs.records if "moves" in record["details"])
        start, end, sure = (np.array(moves[key]) for key in ("before", "after", "confident"))
        ax.add_collection(LineCollection(list(np.stack([start, end], 1)), colors="#DDDDDD", linewidths=0.3))
        for nodes, name, style in ((sure, "most confident", SERIES[1]), (~sure, "others", SERIES[0])):
            marks: Style = style | {"linestyle": "none", "markeredgewidth": 0.5}
            ax.plot(*start[nodes].T, fillstyle="none", markersize=4, label=f"{name}, start", **marks)
            ax.plot(*end[nodes].T, markersize=2, label=f"{name}, end", **marks)
        ax.set(xticks=[], yticks=[])
        if np.array_equal(start, end):  # as when every turn of the GNN was undone
            ax.set_title(ax.get_title() + "\nNo node moved")
    return finish(figure)


def theorem_on_simplex(results: Results) -> Figure:
    """Theorem 2.4 on the simplex.

    Where the MLP's best prediction p° lies among three classes, for nodes with equal features, label shares
    α and a mean GNN loss μ. u is the uniform distribution. It is computed on a grid, from no run.
    """
    corners = np.array([[0.5, 3**0.5 / 2], [0, 0], [1, 0]])
    marks = ({"markersize": 5} | SERIES[0], {"markersize": 8, "marker": "s", "color": GREEN}, PUBLISHED)
    shown = list(product(simplex.DISPERSIONS, simplex.CASES))
    figure, axes = panels([f"{case}, D by {name}" for name, case in shown], 1.8)
    p, alpha = simplex.grid(3, simplex.STEPS), simplex.ALPHA
    mesh = Triangulation(*(p @ corners).T)
    for ax, (name, case) in zip(axes, shown, strict=True):
        dispersion, mu = simplex.DISPERSIONS[name], float(simplex.loss(alpha, alpha)) + simplex.CASES[case]
        ax.fill(*corners.T, fill=False, edgecolor=GREY, linewidth=0.8)
        if simplex.CASES[case] > 0:
            below, beyond = mu - simplex.loss(alpha, p), dispersion(p) - dispersion(alpha)
            ax.tricontourf(mesh, np.minimum(below, beyond), [0, np.inf], colors=[SKY], alpha=0.35)
            ax.fill([], [], color=SKY, alpha=0.35, linewidth=0, label="L < μ and D ≥ D(α)")
            for height, dash, label in ((below, "-", "L = μ"), (beyond, "--", "D = D(α)")):
                ax.tricontour(mesh, height, [0], colors=GREY, linestyles=dash, linewidths=0.8)
                ax.plot([], [], dash, color=GREY, linewidth=0.8, label=label)
        for letter, point in (("α", alpha), ("u", np.full(3, 1 / 3))):
            ax.plot(*point @ corners, ".", color="black")
            ax.annotate(letter, point @ corners, (5, -9), textcoords="offset points")
        minimisers = simplex.minimisers(p, alpha, mu, dispersion)
        for (gate, best), mark in zip(minimisers.items(), marks, strict=False):
            ax.plot(*(best @ corners).T, label=f"p° for {gate}", **PUBLISHED | mark)
        ax.set_aspect("equal")
        ax.set_axis_off()
    return finish(figure, f"Label shares α = ({', '.join(map(str, alpha))})")


def mowst_gains(results: Results) -> Figure | None:
    """The gain of Mowst(*) over its own GNN.

    Paired by split and seed, with a 95 % interval.
    """
    grid = tables_mowst.as_in_table1(results, tables_mowst.OWN_GRAPHS, tables_mowst.STAND_INS)
    shown = {f"Mowst(*) minus {gnn}": paired(grid[f"Mowst(*)-{gnn}"], grid[gnn]) for gnn in tables_mowst.GNNS}
    return gains(shown, "Gain in test accuracy (points)")


def routing(results: Results, by_edges: bool = False) -> Figure | None:
    """Accuracy against the nodes that go to the GNN.

    The test nodes are one query. Those whose confidence is at most a threshold are routed to the GNN, and
    the threshold runs from 0 to 1. Seeds are averaged at equal shares of nodes.
    """
    styles = dict(zip(("mowst-gcn", "mowst-star-gcn", "mowst-joint-gcn"), SERIES, strict=False))
    graphs = unchanged(results, "details.test.routing.acc", *styles)
    stand_ins = [here for here in graphs if here[0]["preset"] == "tuned" and here[0]["split"] == "fractional"]
    if not (graphs := (stand_ins or graphs)[:MOST_PANELS]):
        return None
    shares = np.linspace(0, 1, 11)
    figure, axes = panels([title(here[0]) for here in graphs], 1.5)
    for ax, here in zip(axes, graphs, strict=True):
        for runs in here:
            points = []
            for record in runs.records:
                if sweep := cells.get_path(record, "details.test.routing"):
                    figures = sweep["acc"], np.divide(sweep["edges"], max(sweep["full"]["edges"], 1))
                    # Even threshold 0 routes the nodes whose confidence is 0, so no less can be reached.
                    points.append([np.interp(shares, sweep["routed"], y, left=np.nan) for y in figures])
            accuracy, work = np.mean(points, 0)
            ax.plot(100 * (work if by_edges else shares), accuracy, label=runs.name, **styles[runs["method"]])
    x = "Edges read (% of a full pass)" if by_edges else "Test nodes routed to the GNN (%)"
    return finish(figure, x, "Test accuracy (%)")


def routing_work(results: Results) -> Figure | None:
    """Accuracy against the GNN's work.

    The same thresholds, by the edges that are read. That is not the share of nodes: neighbourhoods overlap.
    """
    return routing(results, by_edges=True)


# ---- DaGCN ----

FEWEST = 10  # nodes in a bin, below which its share is not drawn


def ooc(results: Results) -> Figure | None:
    """Which nodes are OOC.

    Of all nodes outside the training set, by the strict rule: a node that no label reaches is OOC. Labels
    spread for 3 steps (5 on Citeseer and Pubmed), so a node further than that from every label is OOC by
    definition. Bins of under 10 nodes are not drawn.
    """
    if not (graphs := results.alignments()[: len(SERIES)]):
        return None
    figure = Figure((plot_style.TEXT, 4.1), layout="constrained")
    top, left, right = figure.subplot_mosaic("aa;bc").values()
    views = {"original": "original graph", "dsknn": "DSKNN graph", "combined": "UC on either"}
    for shift, view, colour in zip((-0.27, 0, 0.27), views, (GREY, "#AAAAAA", "#DDDDDD"), strict=True):
        paths = [f"details.counts.strict.{view}.{group}_unlabelled" for group in ("ooc", "uc")]
        shares = [100 * out / (out + under) for out, under in (map(runs.series, paths) for runs in graphs)]
        means, sds = zip(*(stats.mean_sd(share.tolist()) for share in shares), strict=True)
        bars = top.bar(np.arange(len(graphs)) + shift, means, 0.25, yerr=sds, color=colour, label=views[view])
        top.bar_label(bars, fmt="%.0f", padding=2, size=7)
    names = [runs.condition.name for runs in graphs]
    top.set_xticks(range(len(graphs)), [plot_style.wrapped(name, 80 // len(graphs)) for name in names])
    top.set(xlim=(-0.7, len(graphs) - 0.3), ymargin=0.15)
    top.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)

    for ax, key, x in ((left, "by_degree", "Degree"), (right, "by_distance", "Hops to the nearest label")):
        for runs, name, style in zip(graphs, names, SERIES, strict=False):
            nodes, in_ooc = (np.sum(runs.values(f"details.{key}.{count}"), 0) for count in ("nodes", "ooc"))
            share = np.where(nodes >= FEWEST * len(runs), 100 * in_ooc / nodes.clip(1), np.nan)
            ax.plot(runs["details"][key]["bins"], share, label=plot_style.wrapped(name, 28, 1), **style)
        ax.set(xlabel=x, ylim=(0, 104))
        ax.tick_params("x", labelsize=7, labelrotation=40 if key == "by_degree" else 0)
    figure.align_xlabels()
    figure.legend(handles=left.lines, loc="outside lower center", ncols=len(graphs))
    figure.supylabel("OOC share of unlabelled nodes (%)")
    return figure


def theorem2(results: Results) -> Figure | None:
    """Theorem 2.

    The formula as the talk's slide prints it, beside simulation. If it held, it would match a random graph.
    """
    if not (graphs := results.alignments()[:3]):
        return None
    figure, axes = panels([runs.condition.name for runs in graphs], sharey=True)
    series: dict[str, Style] = {
        "formula": {"color": ORANGE, "label": "the talk's formula"},
        "random_graph": SERIES[0] | {"linestyle": "--", "label": "a random graph"},
        "real_graph": SERIES[2] | {"linestyle": ":", "label": "this graph"},
    }
    for ax, runs in zip(axes, graphs, strict=True):
        labels = runs["details"]["theorem2"]["labels"]
        by_seed = runs.series("details.theorem2.labels")
        alike = runs.only(seed for seed in by_seed.index if by_seed[seed] == labels)
        for key, style in series.items():
            ax.plot(labels, np.mean(alike.values(f"details.theorem2.{key}"), 0), **style)
        ax.axvline(runs["details"]["labels"], color=GREY, linewidth=0.7, label="the split's labels")
        plot_style.log_x(ax, labels)
        ax.set_ylim(-0.03, 1.03)
    return finish(figure, "Labelled nodes", "P(no label within two hops)")


def dagcn_accuracy(results: Results) -> Figure | None:
    """Test accuracy on DaGCN's graphs."""
    grid = results.grid("dagcn-accuracy")
    shown = {graph: {row: grid[row][graph] for row in grid if grid[row][graph]} for graph in grid["GCN"]}
    return scores(shown, across=4)


VICTIMS = ("DaGCN", "GCN", "Mowst* (GCN)", "Mowst (GCN)", "GAT", "GCN-Jaccard", "Pro-GNN")
STYLES = dict(zip(VICTIMS, SERIES, strict=True))
PERCENTS = [float(rate.removesuffix(" %")) for rate in tables_attack.RATES]


def attacked_graphs(results: Results) -> dict[str, dict[str, list[Runs]]]:
    """For each graph with a run under Pro-GNN's attacks, each victim's runs by rising rate."""
    graphs = tables_attack.by_graph(results.grid("dagcn-attack"))
    return {
        graph: {victim: [row[rate] for rate in tables_attack.RATES] for victim, row in grid.items()}
        for graph, grid in graphs.items()
        if any(runs and runs["perturb"] for row in grid.values() for runs in row.values())
    }


def attack(results: Results) -> Figure | None:
    """Accuracy under Metattack.

    On Pro-GNN's attacked graphs, mean ± sd. A published point is drawn only if it is for the same graph.
    """
    if not (graphs := attacked_graphs(results)):
        return None
    figure, axes = panels(list(graphs), 2.2, wide=True)
    for ax, rows in zip(axes, graphs.values(), strict=True):
        if mlp := rows.pop("MLP")[0]:
            ax.axhline(mlp.mean(), **plot_style.MLP_LINE)
        for victim, row in rows.items():
            if any(points := [runs.values() for runs in row]):
                plot_style.curve(ax, PERCENTS, points, label=victim, **STYLES.get(victim, {}))
        planned = [runs.cell for runs in rows["GCN"] if runs.cell]
        for name in ("GCN", "DaGCN", "Pro-GNN"):
            figures = [published.accuracy(name.lower(), cell.dataset, cell.perturb) for cell in planned]
            means = [published.mean_sd(text)[0] for text in figures]
            hollow: Style = STYLES[name] | {"linestyle": ":", "fillstyle": "none", "markersize": 4.5}
            ax.plot(PERCENTS, means, label=f"{name}, published", **hollow)
        ax.set_xticks(PERCENTS)
    return finish(figure, "Perturbation rate (%)", "Test accuracy (%)", order=["MLP", *rows])


def loss(results: Results) -> Figure | None:
    """Training and validation loss.

    Means over seeds, as far as the shortest ran. The training loss is all that is minimised, under dropout:
    DaGCN's has its entropy-reduction terms. The validation loss is cross-entropy for both.
    """
    graphs = unchanged(results, "details.curve.train_loss", "gcn", "dagcn")
    if not (pairs := [here for here in graphs if len(here) == 2][:3]):
        return None
    figure, axes = panels([title(gcn) for gcn, _ in pairs])
    for ax, pair in zip(axes, pairs, strict=True):
        for runs, colour in zip(pair, (ORANGE, BLUE), strict=True):
            for key, part, dash in (("train_loss", "training", "--"), ("val_loss", "validation", "-")):
                epochs, values = curves(runs, key)
                ax.plot(epochs, values.mean(0), dash, color=colour, label=f"{runs.name}, {part}")
        ax.set_ylim(0, 1.15 * max(curves(runs, "val_loss")[1].mean(0).max() for runs in pair))
        plot_style.log_x(ax)
    return finish(figure, "Epoch", "Loss")


def assembling(results: Results) -> Figure | None:
    """Assembling weights.

    The talk claims that in the second layer OOC nodes lean on the DSKNN view more than UC nodes.
    """
    if not (graphs := unchanged(results, f"{measures.GROUPS}.uc.dsknn_weight_1", "dagcn")[:3]):
        return None
    figure, axes = panels([f"{title(runs)}: {runs.name}" for (runs,) in graphs], 1.5, sharey=True)
    for ax, (runs,) in zip(axes, graphs, strict=True):
        for group, colour, shift in (("uc", SKY, -0.19), ("ooc", ORANGE, 0.19)):
            nodes, label = f"{measures.GROUPS}.{group}", f"{group.upper()} test nodes"
            shares = [measures.dsknn_share(runs.series, nodes, layer).tolist() for layer in (1, 2)]
            means, sds = zip(*map(stats.mean_sd, shares), strict=True)
            places = [1 + shift, 2 + shift]
            bars = ax.bar(places, means, 0.36, yerr=sds, color=colour, ecolor=GREY, label=label)
            ax.bar_label(bars, fmt="%.2f", padding=2, size=7)
        ax.set_xticks([1, 2], ["Layer 1", "Layer 2"])
        ax.margins(y=0.15)
    return finish(figure, y="DSKNN's share of λ")


def sensitivity(results: Results) -> Figure | None:
    """Sensitivity to τ and β.

    On Cora, mean ± sd. The values are evenly spaced, and each panel has its own scale.
    """
    if not (swept := sweeps(results)):
        return None
    figure, axes = panels([f"Cora, seeds: {min(map(len, sweep.values()))}" for sweep in swept.values()])
    for ax, (symbol, sweep) in zip(axes, swept.items(), strict=True):
        for path, name, style in (("test_acc", "test", SERIES[0]), ("val_acc", "validation", SERIES[2])):
            points = [runs.values(path) for runs in sweep.values()]
            plot_style.curve(ax, range(len(sweep)), points, label=name, **style)
        preset = [runs.plain for runs in sweep.values()].index(True)
        ax.axvline(preset, color=GREY, linestyle=":", label="the preset")
        ax.set_xticks(range(len(sweep)), [f"{value:g}" for value in sweep])
        ax.set_xlabel(symbol)
    return finish(figure, y="Accuracy (%)", order=["test", "validation"])


# ---- Our own experiments ----


def worst_case(results: Results) -> Figure | None:
    """The worst case over all attacks.

    On each split, the lowest accuracy that any attack within the budget leaves. Mean ± sd over the splits.
    """
    return robustness.figure(results.grid("attack-worst"))


def attack_routing(results: Results) -> Figure | None:
    """Routing and assembling weights under attack."""
    if not (graphs := attacked_graphs(results)):
        return None
    figure, axes = panels(list(graphs), wide=True, sharey=True)
    for ax, rows in zip(axes, graphs.values(), strict=True):
        for label, (victim, layer) in tables_attack.SHARES.items():
            if any(shares := [tables_attack.share(runs, layer) for runs in rows[victim]]):
                style: Style = STYLES[victim] | ({"linestyle": "--", "mfc": "white"} if layer == 2 else {})
                plot_style.curve(ax, PERCENTS, shares, label=label, **style)
        ax.set(xticks=PERCENTS, ylim=(-0.03, 1.03))
    return finish(figure, "Perturbation rate (%)", "Mean share") if any(ax.lines for ax in axes) else None


def defaults(results: Results) -> Figure | None:
    """Default settings on a new graph."""
    grid = results.grid("beyond-defaults")
    gcn = grid.pop("GCN")
    shown = {method: paired(row, gcn) for method, row in grid.items()}
    return gains(shown, "Test accuracy minus GCN's (points), with a 95 % interval")


def auto_experts(results: Results) -> Figure | None:
    """Auto's experts.

    Above, each expert's share of the mixture's weight. Below, its test score alone minus the mixture's; the
    colours end at 10 points. Both are means over seeds, and a dash marks an expert that did not run.
    """
    if not (graphs := {graph: runs for graph, runs in results.grid("beyond-auto")["Auto"].items() if runs}):
        return None
    weights = [expert_weights(runs) for runs in graphs.values()]
    experts = list(dict.fromkeys(name for shares in weights for name in shares.index))[:MOST_ROWS]
    shares = [(100 * row.reindex(experts)).tolist() for row in weights]
    paths = [*map(score_of, experts)]
    gaps = [[stats.paired(runs, runs, path, "test_score").mean for path in paths] for runs in graphs.values()]
    titles = ["Share of the weight (%)", "The expert alone minus the mixture (points on test)"]
    figure, (top, bottom) = panels(titles, 0.5 + 0.17 * len(graphs), across=1, wide=True)
    columns = [plot_style.wrapped(name, 8) for name in experts]
    plot_style.heat_map(top, shares, list(graphs), columns, ".0f", cmap="Blues", vmin=0, vmax=100)
    plot_style.heat_map(bottom, gaps, list(graphs), columns, "+z.1f", cmap="RdBu", vmin=-10, vmax=10)
    return figure


# ---- Any runs, on any graph ----


def by_graph(shown: list[Runs]) -> Figure | None:
    """The scores of the first cell of each method on each graph, which has its preferred preset."""
    graphs = {}
    for here in list(by_condition(shown).values())[:MOST_PANELS]:
        graphs[title(here[0])] = {
            name: same[0] for name, same in grouped(here, lambda runs: runs.name).items()
        }
    return scores(graphs, across=3)


def quick(results: Results) -> Figure | None:
    """Quick run."""
    return by_graph(select(results.tested, tag=cells.QUICK))


def accuracy(results: Results) -> Figure | None:
    """Other runs.

    The untagged runs on clean graphs, each method with its preferred preset and the fewest changes.
    """
    return by_graph(select(results.outside_tables(), tag="", perturb=""))


def edits(results: Results) -> Figure | None:
    """Your edits against their baselines."""
    shown: dict[str, dict[str, stats.Difference]] = {"Validation": {}, "Test": {}}
    for runs, base in compare.edits(results):
        key, metric = cells.measure(runs, base)
        label = f"{runs['tag']}: {runs.name}, {graph_name(runs['dataset'])}"
        if metric != "accuracy":
            label += f", {metric}"
        if label in shown["Test"]:  # one tag on several settings
            label += f", row {len(shown['Test']) + 1}"
        for part, path in zip(shown, (f"val_{key}", f"test_{key}"), strict=True):
            shown[part][label] = stats.paired(runs, base, path)
    return gains(shown, "Minus the baseline (points, 95 % interval)")


FIGURES: dict[str, Callable[[Results], Figure | None]] = {
    "mowst-figure1": weak_strong,
    "mowst-figure2": confidence,
    "mowst-figure3": denoising,
    "mowst-simplex": theorem_on_simplex,
    "mowst-gains": mowst_gains,
    "mowst-routing": routing,
    "mowst-routing-work": routing_work,
    "dagcn-ooc": ooc,
    "dagcn-theorem2": theorem2,
    "dagcn-accuracy": dagcn_accuracy,
    "dagcn-attack": attack,
    "dagcn-loss": loss,
    "dagcn-assembling": assembling,
    "dagcn-sensitivity": sensitivity,
    "attack-routing": attack_routing,
    "attack-worst": worst_case,
    "beyond-auto": auto_experts,
    "beyond-defaults": defaults,
    "quick": quick,
    "accuracy": accuracy,
    "edits": edits,
}


def draw(results: Results, folder: Path, only: Sequence[str] = ()) -> list[str]:
    """Draw the figures that there are records for, and return their names."""
    drawn = []
    with plot_style.styled():
        for name in items.chosen(FIGURES, only, results):
            if figure := FIGURES[name](results):
                plot_style.save(figure, folder / "figures" / name)
                drawn.append(name)
    if not only:
        items.remove_stale(folder / "figures", FIGURES.keys() - drawn, (".pdf", ".png"))
    return drawn


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=runs_dir(), help="default: runs/")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help=", ".join(FIGURES))
    args = parser.parse_args(argv)
    items.check(args.only, FIGURES, "figure")
    drawn = draw(items.read(args.folder, args.only), args.folder, args.only)
    for name in drawn:
        print(args.folder / "figures" / f"{name}.png")
    items.require(args.only, drawn, args.folder)
    if not drawn:
        note(f"nothing to draw: no figure uses the runs in {args.folder}. report.py lists them.")


if __name__ == "__main__":
    run_script(main)
