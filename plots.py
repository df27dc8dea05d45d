"""Draw every figure that a folder's records allow, as PDF and PNG in FOLDER/figures. Nothing is trained.

python plots.py                         # your own runs/
python plots.py results                 # the committed runs
python plots.py --only mowst-figure1    # one figure
"""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.tri import Triangulation

from common.errors import note, run_script
from common.files import runs_dir
from experiments.stages import (
    ADAPTIVE,
    AUTO_GRAPHS,
    BASELINES,
    OUR_GRAPHS,
    OWN_RATES,
    PAPER_GRAPHS,
    SEVEN,
    TIMED_GRAPHS,
    VICTIMS,
)
from reports import auto, cells, items, plot_style, robustness, selection, simplex, stats
from reports.cells import Cell, Results, graph_name, method_name, select
from reports.missing import Run
from reports.plot_style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PUBLISHED,
    SERIES,
    SKY,
    Style,
    finish,
    label_rows,
    log_x,
    panels,
    wrapped,
)
from reports.robustness import ALL_RATES, Study

# A figure is a function from a folder's cells to a Figure, or to None if they hold nothing for it. Its
# docstring is its title and its caption in the report. To add one, enter it in FIGURES, at the end.

MOST_PANELS, MOST_ROWS = 6, 16  # so that a figure fits a page; the report's tables hold every cell


# ---- What several figures share ----


def seeds(found: Iterable[Run | None]) -> str:
    counts = sorted({len(run) for run in found if run})
    span = f"{counts[0]} to {counts[-1]}" if counts[1:] else f"{counts[0]}"
    return "1 seed" if span == "1" else f"{span} seeds"


def title(cell: Cell) -> str:
    return f"{cell.place.name}, shortened" if cell["tag"] == cells.QUICK else cell.place.name


def means_sds(rows: Iterable[Sequence[float]]) -> np.ndarray:
    """(2, rows). A row with no values is NaN, which breaks a line."""
    return np.array([stats.mean_sd(values) if values else (math.nan, 0.0) for values in rows]).T


def tests(runs: Iterable[Run | None]) -> list[list[float]]:
    return [run.values() if run else [] for run in runs]


def curves(cell: Cell, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The epochs as far as the shortest seed ran, and (seeds, epochs) values."""
    found = cell.values("details.curve")
    epochs = np.array(min((curve["epoch"] for curve in found), key=max))
    return epochs, np.array([np.interp(epochs, curve["epoch"], curve[name]) for curve in found])


def row_panels(shown: Mapping[str, Mapping[str, Any]], row_height: float, across: int) -> tuple[Any, ...]:
    """The figure, a panel for each title, and the labels of the rows that they share."""
    labels = list(dict.fromkeys(label for found in shown.values() for label in found))[:MOST_ROWS]
    wide = max(map(len, labels)) > 24
    return *panels(list(shown), 0.45 + row_height * len(labels), across, wide, sharey=True), labels


def scores(shown: Mapping[str, Mapping[str, Cell]], across: int) -> Figure | None:
    """A panel for each graph and a row for each method, with the published mean beside ours."""
    if not (shown := {graph: found for graph, found in shown.items() if found}):
        return None
    figure, axes, labels = row_panels(shown, 0.15, across)
    for ax, found in zip(axes, shown.values(), strict=True):
        runs, rows = [found.get(label) for label in labels], range(len(labels))
        key, metric = cells.measure(*found.values())
        means, sds = means_sds(run.values(f"test_{key}") if run else [] for run in runs)
        ax.set_xlabel("" if metric == "accuracy" else f"({metric})")
        ax.errorbar(means, rows, xerr=sds, linestyle="none", label="ours, mean ± sd", **SERIES[0])
        theirs = [(run and stats.parse(run.published) or [math.nan])[0] for run in runs]
        if not np.isnan(theirs).all():
            ax.plot(theirs, rows, label="published mean", markersize=4.5, **PUBLISHED)
        label_rows(ax, [wrapped(label, 40, 1) for label in labels])
    return finish(figure, "Test accuracy (%)", order=["ours, mean ± sd"])


def gains(shown: Mapping[str, Mapping[str, stats.Difference]], x: str, across: int = 3) -> Figure | None:
    """A panel of paired differences for each title. Each has its own scale, so none hides another's."""
    made = {name: {row: gap for row, gap in found.items() if gap.pairs} for name, found in shown.items()}
    if not (made := {name: found for name, found in made.items() if found}):
        return None
    figure, axes, labels = row_panels(made, 0.17, across)
    for ax, found in zip(axes, made.values(), strict=True):
        ax.axvline(0, color=GREY, linewidth=0.8)
        for row, label in enumerate(labels):
            if (gap := found.get(label)) and gap.pairs > 1:
                ax.errorbar(gap.mean, row, xerr=gap.margin, **SERIES[0])
            elif gap:
                ax.plot(gap.mean, row, "o", color=BLUE, fillstyle="none", label="one pair: no interval")
        label_rows(ax, [wrapped(label, 60, 1) for label in labels])
    return finish(figure, x)


def paired(pairs: Mapping[str, tuple[Run, Run]]) -> dict[str, stats.Difference]:
    return {
        graph_name(graph): stats.paired(run, base) for graph, (run, base) in pairs.items() if run and base
    }


# ---- Mowst ----


def weak_strong(results: Results) -> Figure | None:
    """Figure 1: weak-strong against strong-strong.

    Mowst* with an MLP and a GCN, and with two GCNs: mean ± sd over seeds, after any pretraining. The paper
    claims that two GCNs are worse and less stable.
    """
    if not (found := selection.weak_and_strong(results)[:MOST_PANELS]):
        return None
    drawn = [cell for pair in found for cell in pair]
    tested = all(len(cell.values("details.curve.test_score")) == len(cell) for cell in drawn)
    key, part = ("test_score", "Test") if tested else ("val_score", "Validation")
    figure, axes = panels([f"{pair[0].place.name}, {seeds(pair)}" for pair in found])
    for ax, pair in zip(axes, found, strict=True):
        for cell, name, colour, dash in zip(
            pair, ("weak", "strong"), (BLUE, ORANGE), ("-", "--"), strict=True
        ):
            epochs, values = curves(cell, key)
            mean, sd = means_sds(values.T.tolist())
            ax.plot(epochs, mean, dash, color=colour, label=f"{name}-strong")
            ax.fill_between(epochs, mean - sd, mean + sd, color=colour, alpha=0.18, linewidth=0)
    metrics = " or ".join(sorted({cell["settings"].get("metric", "accuracy") for cell in drawn}))
    return finish(figure, "Epoch", f"{part} {metrics} (%)")


def confidence(results: Results) -> Figure | None:
    """Figure 2: the confidence through training.

    The distribution of the MLP's confidence over all nodes, in one run, with the earliest epoch on top. The
    paper claims that the experts come to split the graph: on Penn94, into peaks near 0 and 0.8.
    """
    traced = selection.traced(results, "details.curve.confidence")
    found = [c for c in traced if c["settings"].get("variant") != "in-turn" and "+" not in c["method"]]
    if not (found := found[:MOST_PANELS]):
        return None
    figure, axes = panels([f"{cell.place.name}: {cell.name}" for cell in found], 2.1)
    for ax, cell in zip(axes, found, strict=True):
        curve = next(one for one in cell.values("details.curve") if "confidence" in one)
        kept = np.unique(np.linspace(0, len(curve["epoch"]) - 1, 8).round().astype(int))
        counts = np.array(curve["confidence"])[kept]  # (snapshots, bins)
        edges, floors = np.linspace(0, 1, counts.shape[1] + 1), -np.arange(len(kept))
        for floor, heights in zip(floors, 0.92 * counts / counts.max(), strict=True):
            ax.stairs(floor + heights, edges, baseline=floor, fill=True, fc=SKY, ec=BLUE, linewidth=0.6)
        ax.set_yticks(floors, [str(curve["epoch"][n]) for n in kept])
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
    if not (found := selection.traced(results, "details.moves")[:MOST_PANELS]):
        return None
    figure, axes = panels([f"{cell.place.name}: {cell.name}" for cell in found], 2.5)
    for ax, cell in zip(axes, found, strict=True):
        moves = cell.values("details.moves")[0]
        start, end, confident = (np.array(moves[key]) for key in ("before", "after", "confident"))
        ax.add_collection(LineCollection(list(np.stack([start, end], 1)), colors="#DDDDDD", linewidths=0.3))
        for nodes, name, style in (
            (confident, "most confident", SERIES[1]),
            (~confident, "others", SERIES[0]),
        ):
            dots: Style = style | {"linestyle": "none", "markeredgewidth": 0.5}
            ax.plot(*start[nodes].T, fillstyle="none", markersize=4, label=f"{name}, start", **dots)
            ax.plot(*end[nodes].T, markersize=2, label=f"{name}, end", **dots)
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
        for (gate, best), mark in zip(
            simplex.minimisers(p, alpha, mu, dispersion).items(), marks, strict=False
        ):
            ax.plot(*(best @ corners).T, label=f"p° for {gate}", **PUBLISHED | mark)
        ax.set_aspect("equal")
        ax.set_axis_off()
    return finish(figure, f"Label shares α = ({', '.join(map(str, alpha))})")


def mowst_gains(results: Results) -> Figure | None:
    """The gain of Mowst(*) over its own GNN.

    Paired by split and seed, with a 95 % interval.
    """
    shown = {}
    for gnn in selection.BACKBONES:
        rows, graphs = (f"mowst-{gnn}", gnn), (*PAPER_GRAPHS, *OUR_GRAPHS)
        pairs: Any = {graph: [selection.table1_run(results, row, graph) for row in rows] for graph in graphs}
        shown[f"Mowst(*) minus {method_name(gnn)}"] = paired(pairs)
    return gains(shown, "Gain in test accuracy (points)")


def routing(results: Results, by_edges: bool = False) -> Figure | None:
    """Accuracy against the nodes that go to the GNN.

    The test nodes are one query. Those whose confidence is at most a threshold are routed to the GNN, and
    the threshold runs from 0 to 1. Seeds are averaged at equal shares of nodes.
    """
    if not (found := selection.routed(results)[:MOST_PANELS]):
        return None
    shares = np.linspace(0, 1, 11)
    styles = dict(zip(("", "star-", "joint-", "held-out-"), SERIES, strict=False))
    figure, axes = panels([title(here[0]) for here in found], 1.5)
    for ax, here in zip(axes, found, strict=True):
        for cell in here:
            points = []
            for one in cell.values("details.test.routing"):
                edges = np.array(one["edges"]) / max(one["full"]["edges"], 1)
                # Even threshold 0 routes the nodes whose confidence is 0, so no less can be reached.
                points.append([np.interp(shares, one["routed"], y, left=np.nan) for y in (one["acc"], edges)])
            accuracy, edges = np.mean(points, 0)
            style = styles[cells.mixture(cell["method"])[0] or ""]
            ax.plot(100 * (edges if by_edges else shares), accuracy, label=cell.name, **style)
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
    if not (found := selection.alignments(results)[: len(SERIES)]):
        return None
    figure = Figure((plot_style.TEXT, 4.1), layout="constrained")
    top, left, right = figure.subplot_mosaic("aa;bc").values()
    graphs = {"original": "original graph", "dsknn": "DSKNN graph", "combined": "UC on either"}
    for shift, graph, colour in zip((-0.27, 0, 0.27), graphs, (GREY, "#AAAAAA", "#DDDDDD"), strict=True):
        counts = [cell.values(f"details.counts.strict.{graph}") for cell in found]
        means, sds = means_sds(
            [100 * one["ooc_unlabelled"] / (one["ooc_unlabelled"] + one["uc_unlabelled"]) for one in some]
            for some in counts
        )
        bars = top.bar(
            np.arange(len(found)) + shift, means, 0.25, yerr=sds, color=colour, label=graphs[graph]
        )
        top.bar_label(bars, fmt="%.0f", padding=2, size=7)
    top.set_xticks(range(len(found)), [wrapped(cell.place.name, 80 // len(found)) for cell in found])
    top.set(xlim=(-0.7, len(found) - 0.3), ymargin=0.15)
    top.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)

    for ax, key, x in ((left, "by_degree", "Degree"), (right, "by_distance", "Hops to the nearest label")):
        for cell, style in zip(found, SERIES, strict=False):
            nodes, in_ooc = (np.sum(cell.values(f"details.{key}.{count}"), 0) for count in ("nodes", "ooc"))
            share = np.where(nodes >= FEWEST * len(cell), 100 * in_ooc / nodes.clip(1), np.nan)
            ax.plot(
                cell.values(f"details.{key}.bins")[0], share, label=wrapped(cell.place.name, 28, 1), **style
            )
        ax.set(xlabel=x, ylim=(0, 104))
        ax.tick_params("x", labelsize=7, labelrotation=40 if key == "by_degree" else 0)
    figure.align_xlabels()
    figure.legend(handles=left.lines, loc="outside lower center", ncols=len(found))
    figure.supylabel("OOC share of unlabelled nodes (%)")
    return figure


def theorem2(results: Results) -> Figure | None:
    """Theorem 2.

    The talk's formula beside simulation, by the number of labels.
    """
    if not (found := selection.alignments(results)[:3]):
        return None
    figure, axes = panels([cell.place.name for cell in found], sharey=True)
    series: dict[str, Style] = {
        "formula": {"color": ORANGE, "label": "the talk's formula"},
        "random_graph": SERIES[0] | {"linestyle": "--", "label": "a random graph"},
        "real_graph": SERIES[2] | {"linestyle": ":", "label": "this graph"},
    }
    for ax, cell in zip(axes, found, strict=True):
        labels = cell.values("details.theorem2.labels")[0]
        alike = [one for one in cell.values("details.theorem2") if one["labels"] == labels]
        for key, style in series.items():
            ax.plot(labels, np.mean([one[key] for one in alike], 0), **style)
        ax.axvline(cell["details"]["labels"], color=GREY, linewidth=0.7, label="the split's labels")
        log_x(ax, labels)
        ax.set_ylim(-0.03, 1.03)
    return finish(figure, "Labelled nodes", "P(no label within two hops)")


def dagcn_accuracy(results: Results) -> Figure | None:
    """Test accuracy on DaGCN's graphs."""
    shown = {}
    for graph in SEVEN:
        runs = [selection.find(results, method, graph) for method in (*BASELINES, "dagcn")]
        shown[graph_name(graph)] = {run.name: run for run in runs if run}
    return scores(shown, across=4)


VICTIM_STYLES = dict(
    zip(("dagcn", "gcn", "mowst-star-gcn", "mowst-gcn", "gat", "jaccard", "pro-gnn"), SERIES, strict=True)
)
PERCENTS = [100 * rate for rate in ALL_RATES]


def attack(results: Results) -> Figure | None:
    """Accuracy under Metattack.

    On Pro-GNN's attacked graphs, mean ± sd. A published point is drawn only if it is for the same graph.
    """
    study = Study(results)
    shown = {
        graph: {
            method: [study.run(method, graph, "prognn", rate) for rate in ALL_RATES] for method in VICTIMS
        }
        for graph in robustness.GRAPHS
        if any(study.run(method, graph, "prognn", rate) for method in VICTIMS[1:] for rate in ALL_RATES[1:])
    }
    if not shown:
        return None
    figure, axes = panels([robustness.GRAPHS[graph] for graph in shown], 2.2, wide=True)
    for ax, (graph, rows) in zip(axes, shown.items(), strict=True):
        if mlp := rows.pop("mlp")[0]:
            ax.axhline(mlp.mean(), color=GREY, linestyle="-.", linewidth=0.9, label="MLP")
        for method, row in rows.items():
            if any(row):
                style = VICTIM_STYLES[method]
                ax.errorbar(
                    PERCENTS, *means_sds(tests(row)), elinewidth=0.6, label=method_name(method), **style
                )
        if any(row := [study.run("auto", graph, "prognn", rate) for rate in ALL_RATES]):
            star: Style = {"color": "black", "marker": "*", "markersize": 5, "elinewidth": 0.6}
            ax.errorbar(PERCENTS, *means_sds(tests(row)), label=robustness.AUTO, **star)
        for method, name in {"gcn": "GCN", "dagcn": "DaGCN", "pro-gnn": "Pro-GNN"}.items():
            theirs = [robustness.published_mean(method, graph, rate) or math.nan for rate in ALL_RATES]
            hollow: Style = VICTIM_STYLES[method] | {"linestyle": ":", "fillstyle": "none", "markersize": 4.5}
            ax.plot(PERCENTS, theirs, label=f"{name}, published", **hollow)
        ax.set_xticks(PERCENTS)
    return finish(
        figure, "Perturbation rate (%)", "Test accuracy (%)", [*map(method_name, VICTIMS), robustness.AUTO]
    )


def loss(results: Results) -> Figure | None:
    """Training and validation loss.

    Means over seeds, as far as the shortest ran. The training loss is all that is minimised, under dropout:
    DaGCN's has its entropy-reduction terms. The validation loss is cross-entropy for both.
    """
    gcn, dagcn = (
        {cell.place: cell for cell in selection.first_of_each(results, method, "details.curve.train_loss")}
        for method in ("gcn", "dagcn")
    )
    pairs = [(gcn[at], cell) for at, cell in dagcn.items() if at in gcn and gcn[at]["tag"] == cell["tag"]]
    if not (pairs := pairs[:3]):
        return None
    figure, axes = panels([title(cell) for _, cell in pairs])
    for ax, pair in zip(axes, pairs, strict=True):
        for cell, colour in zip(pair, (ORANGE, GREEN if pair[1].additions else BLUE), strict=True):
            for key, part, dash in (("train_loss", "training", "--"), ("val_loss", "validation", "-")):
                epochs, values = curves(cell, key)
                ax.plot(epochs, values.mean(0), dash, color=colour, label=f"{cell.name}, {part}")
        ax.set_ylim(0, 1.15 * max(curves(cell, "val_loss")[1].mean(0).max() for cell in pair))
        log_x(ax)
    return finish(figure, "Epoch", "Loss")


def assembling(results: Results) -> Figure | None:
    """Assembling weights.

    The talk claims that in the second layer OOC nodes lean on the DSKNN view more than UC nodes.
    """
    if not (found := selection.first_of_each(results, "dagcn", "details.test.groups.uc.dsknn_weight_1")[:3]):
        return None
    figure, axes = panels([f"{title(cell)}: {cell.name}" for cell in found], 1.5, sharey=True)
    for ax, cell in zip(axes, found, strict=True):
        for group, colour, shift in (("uc", SKY, -0.19), ("ooc", ORANGE, 0.19)):
            some = [one for one in cell.values(f"details.test.groups.{group}") if one["nodes"]]
            means, sds = means_sds([robustness.dsknn_share(one, layer) for one in some] for layer in (1, 2))
            label = f"{group.upper()} test nodes"
            bars = ax.bar(
                [1 + shift, 2 + shift], means, 0.36, yerr=sds, color=colour, ecolor=GREY, label=label
            )
            ax.bar_label(bars, fmt="%.2f", padding=2, size=7)
        ax.set_xticks([1, 2], ["Layer 1", "Layer 2"])
        ax.margins(y=0.15)
    return finish(figure, y="DSKNN's share of λ")


def sensitivity(results: Results) -> Figure | None:
    """Sensitivity to τ and β.

    Mean ± sd. The values are evenly spaced, and each panel has its own scale.
    """
    sweeps = {at: swept for at in product(SEVEN, selection.SWEPT) if (swept := selection.sweep(results, *at))}
    if not (shown := list(sweeps.items())[:MOST_PANELS]):
        return None
    figure, axes = panels([f"{graph_name(at[0])}, {seeds(swept.values())}" for at, swept in shown], across=2)
    for ax, ((_, setting), swept) in zip(axes, shown, strict=True):
        for path, name, style in (("test_acc", "test", SERIES[0]), ("val_acc", "validation", SERIES[2])):
            means, sds = means_sds(cell.values(path) for cell in swept.values())
            ax.errorbar(range(len(swept)), means, sds, elinewidth=0.6, label=name, **style)
        preset = [cell.plain for cell in swept.values()].index(True)
        ax.axvline(preset, color=GREY, linestyle=":", label="the preset")
        ax.set_xticks(range(len(swept)), [f"{value:g}" for value in swept])
        ax.set_xlabel(selection.SWEPT[setting])
    return finish(figure, y="Accuracy (%)", order=["test", "validation"])


# ---- Our own experiments ----


def own_attacks(results: Results) -> Figure | None:
    """Our own attacks and the controls.

    Mean ± sd, for the three victims that have an attack aimed at them.
    """
    study, shown = Study(results), {}
    for graph, rate in product(robustness.GRAPHS, OWN_RATES):
        met = [a for a in study.attacks(graph, rate) if any(study.run(m, graph, a, rate) for m in ADAPTIVE)]
        if set(met) - {"prognn", "dagcn"}:
            shown[graph, rate] = [attack for attack in met if attack != "dagcn"]
    if not shown:
        return None
    attacks = list(dict.fromkeys(attack for met in shown.values() for attack in met))
    titles = [f"{robustness.GRAPHS[graph]} at {robustness.percent(rate)}" for graph, rate in shown]
    figure, axes = panels(titles, 0.5 + 0.2 * len(attacks), wide=True, sharey=True)
    for ax, (graph, rate) in zip(axes, shown, strict=True):
        if mlp := study.run("mlp", graph):
            ax.axvline(mlp.mean(), color=GREY, linestyle="-.", linewidth=0.9, label="MLP")
        for shift, method in zip((-0.22, 0, 0.22), ADAPTIVE, strict=True):
            runs = [study.run(method, graph), *(study.run(method, graph, one, rate) for one in attacks)]
            if any(runs):
                means, sds = means_sds(tests(runs))
                style: Style = VICTIM_STYLES[method] | {"linestyle": "none", "elinewidth": 0.6}
                ax.errorbar(means, np.arange(len(runs)) + shift, xerr=sds, label=method_name(method), **style)
        label_rows(ax, ["no attack", *(robustness.ATTACKS.get(attack, attack) for attack in attacks)])
    return finish(figure, "Test accuracy (%)")


def attack_routing(results: Results) -> Figure | None:
    """Routing and assembling weights under attack."""
    study, shown = Study(results), {}
    for graph, name in robustness.GRAPHS.items():
        rows = {}
        for label, (method, layer) in robustness.LEANS.items():
            runs = [study.run(method, graph, "prognn", rate) for rate in ALL_RATES]
            if any((shares := [robustness.lean(run, layer) if run else [] for run in runs])[1:]):
                rows[label] = shares
        if rows:
            shown[name] = rows
    if not shown:
        return None
    figure, axes = panels(list(shown), wide=True, sharey=True)
    for ax, rows in zip(axes, shown.values(), strict=True):
        for label, shares in rows.items():
            method, layer = robustness.LEANS[label]
            style: Style = VICTIM_STYLES[method] | ({"linestyle": "--", "mfc": "white"} if layer == 2 else {})
            ax.errorbar(PERCENTS, *means_sds(shares), elinewidth=0.6, label=label, **style)
        ax.set(xticks=PERCENTS, ylim=(-0.03, 1.03))
    return finish(figure, "Perturbation rate (%)", "Mean share")


def defaults(results: Results) -> Figure | None:
    """Default settings on a new graph."""
    runs = selection.default_runs(results)
    gcn = runs.pop("GCN")
    shown = {
        name: paired({graph: (run, gcn[graph]) for graph, run in some.items()}) for name, some in runs.items()
    }
    return gains(shown, "Test accuracy minus GCN's (points), with a 95 % interval")


def auto_experts(results: Results) -> Figure | None:
    """Auto's experts.

    Above, each expert's share of the mixture's weight. Below, its test score alone minus the mixture's, on
    training labels only; the colours end at 10 points. Both are means over seeds, and a dash marks an expert
    that did not run.
    """
    if not (found := {graph: run for graph in AUTO_GRAPHS if (run := selection.auto_run(results, graph))}):
        return None
    weights = [auto.weights(run) for run in found.values()]
    names = list(dict.fromkeys(name for some in weights for name in some))[:MOST_ROWS]
    shares = [[100 * some.get(name, math.nan) for name in names] for some in weights]
    gaps = [
        [stats.paired(run, run, auto.score_of(name), auto.SCORE).mean for name in names]
        for run in found.values()
    ]
    titles = ["Share of the weight (%)", "The expert alone minus the mixture (points on test)"]
    figure, (top, bottom) = panels(titles, 0.5 + 0.17 * len(found), across=1, wide=True)
    rows, columns = [*map(auto.label, found)], [wrapped(name, 8) for name in names]
    plot_style.heat_map(top, shares, rows, columns, ".0f", cmap="Blues", vmin=0, vmax=100)
    plot_style.heat_map(bottom, gaps, rows, columns, "+z.1f", cmap="RdBu", vmin=-10, vmax=10)
    return figure


# ---- Any runs, on any graph ----


def by_graph(found: list[Cell]) -> Figure | None:
    """The first cell of each method on each graph: its preferred preset."""
    places = list(cells.by_place(found).values())[:MOST_PANELS]
    firsts = {title(here[0]): cells.grouped(here, key=lambda cell: cell.name) for here in places}
    return scores({graph: {n: same[0] for n, same in named.items()} for graph, named in firsts.items()}, 3)


def quick(results: Results) -> Figure | None:
    """Quick run."""
    return by_graph(select(results.tested, tag=cells.QUICK))


def accuracy(results: Results) -> Figure | None:
    """Test accuracy on other graphs and splits.

    Untagged runs, each method with its preferred preset and the fewest changes. All runs are listed below.
    """
    in_papers = {(graph, False) for graph in (*SEVEN, *PAPER_GRAPHS, *robustness.GRAPHS)}
    untagged = select(results.tested, tag="", perturb="")
    others = [cell for cell in untagged if (cell["dataset"], cell.place.unusual) not in in_papers]
    stand_ins = {cell for cell in others if cell["dataset"] in OUR_GRAPHS and cell["split"] == "fractional"}
    of_auto = {
        cell for cell in others if cell["method"] == "auto" and cell["dataset"] in AUTO_GRAPHS + TIMED_GRAPHS
    }
    elsewhere = stand_ins | {cell for cell in of_auto if not cell.place.unusual}
    return by_graph([cell for cell in others if cell.place.own or cell not in elsewhere])


def edits(results: Results) -> Figure | None:
    """Your edits against their baselines."""
    shown: dict[str, dict[str, stats.Difference]] = {"Validation": {}, "Test": {}}
    for cell, base in selection.edits(results):
        key, metric = cells.measure(cell, base)
        label = f"{cell['tag']}: {cell.name}, {graph_name(cell['dataset'])}"
        if metric != "accuracy":
            label += f", {metric}"
        if label in shown["Test"]:  # one tag on several settings
            label += f", row {len(shown['Test']) + 1}"
        for part, path in zip(shown, (f"val_{key}", f"test_{key}"), strict=True):
            shown[part][label] = stats.paired(cell, base, path)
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
    "attack-own": own_attacks,
    "attack-routing": attack_routing,
    "beyond-auto": auto_experts,
    "beyond-defaults": defaults,
    "quick": quick,
    "accuracy": accuracy,
    "edits": edits,
}


def draw(results: Results, folder: Path, only: Sequence[str] = ()) -> list[str]:
    """The names of the figures that there were records for."""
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
