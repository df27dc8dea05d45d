"""Auto on regions with no labels, beside GCN and MLP. docs/auto.md gives the method.

    python -m benchmarks.regions          # regions, invented and cut from real graphs
    python -m benchmarks.regions usual    # the graphs of Auto's table, with and without the far mixture

Each adds the rows that its file in results/regions/ lacks, and prints the means. Delete it to start afresh.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

import api
import data
from common.errors import run_script
from common.files import ROOT
from data.graph import UNLABELLED, Graph, adjacency, feature_matrix
from engine.inputs import Inputs, normalised
from extensions.auto.mixing import NEAR

# Most edges of class c lead to class c + shift, as (shift, mean degree).
INVENTED = {"synthetic-alike": (0, 12), "synthetic-sparse": (0, 3), "synthetic-unlike": (1, 12)}
CUT = ("cora", "citeseer", "amherst41", "squirrel-filtered", "chameleon-filtered")
USUAL = (*CUT, "pubmed", "johnshopkins55", "twitch-de", "actor", "photo", "minesweeper")
SEEDS = 3  # the design used 100 and 101


def invented(name: str, rng: np.random.Generator) -> tuple[Graph, np.ndarray]:
    """Two towns of 600 nodes with weak features and few edges between them, and a mask of the second."""
    (shift, degree), town, classes = INVENTED[name], 600, 4
    y, second = np.arange(2 * town) % classes, np.arange(2 * town) >= town
    x = rng.normal(size=(2 * town, 4)) + 0.5 * rng.normal(size=(classes, 4))[y]
    source, target = rng.integers(2 * town, size=(2, town * degree))
    target = np.where(
        rng.random(len(source)) < 0.6, target - y[target] + (y[source] + shift) % classes, target
    )
    target = np.where(rng.random(len(source)) < 0.97, target % town + town * second[source], target)
    return Graph(name, feature_matrix(x), adjacency(source, target, 2 * town), y, classes), second


def cut(name: str, rng: np.random.Generator) -> tuple[Graph, np.ndarray]:
    """A real graph, and a mask of the quarter closest to three drawn nodes by personalised PageRank."""
    graph = data.load(name)
    smooth, start = normalised(graph.adj), np.zeros(graph.nodes)
    start[rng.choice(graph.nodes, 3, p=graph.degree / graph.degree.sum())] = 1
    rank = start
    for _ in range(50):
        rank = 0.05 * start + 0.95 * (smooth @ rank)
    closeness = rank / np.sqrt(graph.degree + 1)
    return graph, closeness > np.quantile(closeness, 0.75)


def on_region(name: str, seed: int) -> Iterator[dict[str, Any]]:
    """Train without the region or with it, its edges to the rest removed or kept, and score its nodes."""
    graph, in_region = (invented if name in INVENTED else cut)(name, np.random.default_rng(seed))
    order, old = in_region.argsort(kind="stable"), np.count_nonzero(~in_region)  # the region comes last
    x, adj, y = graph.x[order], graph.adj[order][:, order].sorted_indices(), graph.y[order]
    known = np.where(in_region[order], UNLABELLED, y)
    scored = np.flatnonzero(known != y)
    joined = Graph("region", x, adj, known, graph.classes, *data.splits.stratified(known, seed))
    ends = np.stack(adj.nonzero())
    apart = replace(joined, adj=adjacency(*ends[:, (ends[0] < old) == (ends[1] < old)], graph.nodes))
    before = replace(joined, x=x[:old], adj=adj[:old, :old], y=known[:old])

    @torch.no_grad()
    def accuracy_and_probability(run: Any, whole: Graph) -> tuple[float, float]:
        p = run.model.eval().predict(Inputs(whole, "cpu", run.g.normalise)).probabilities.numpy()[scored]
        return 100 * np.mean(p.argmax(1) == y[scored]), 100 * p.max(1).mean()

    same: dict[str, Any] = {"metric": "accuracy", "oversample": False, "device": "cpu", "test": False}
    for trained_on, wholes in ((before, (apart, joined)), (apart, (apart,)), (joined, (joined,))):
        auto = api.fit("auto", trained_on, seed, refit=False, **same)
        rivals = {method: api.fit(method, trained_on, seed, **same) for method in ("gcn", "mlp")}
        for whole in wholes:
            row: dict[str, Any] = {"added": trained_on is before, "joined": whole is joined}
            row |= {method: accuracy_and_probability(run, whole)[0] for method, run in rivals.items()}
            row["auto"], row["probability"] = accuracy_and_probability(auto, whole)
            density, auto.model.far.usual_density = auto.model.far.usual_density, torch.zeros(())
            row["near_alone"] = accuracy_and_probability(auto, whole)[0]
            auto.model.far.usual_density = density
            yield row | {"lead": row["auto"] - max(row["gcn"], row["mlp"])}


def on_usual_split(name: str, seed: int) -> Iterator[dict[str, Any]]:
    """The scores of one set of trained experts, mixed with the far mixture and without it."""
    record = api.fit("auto", name, seed, metric="roc-auc" if name == "minesweeper" else "accuracy").record
    row = {"far_share": 100 * record["details"]["far"].get("share", 0)}
    for part in ("val", "test"):
        row[part] = record[f"{part}_score"]
        row[f"{part}_near_alone"] = record["details"][part]["scores"].get(NEAR, row[part])
    yield row


def main() -> None:
    usual = sys.argv[1:] == ["usual"]
    path = ROOT / "results" / "regions" / ("usual.csv" if usual else "regions.csv")
    measure, seeds, names = (on_usual_split, 1, USUAL) if usual else (on_region, SEEDS, (*INVENTED, *CUT))
    path.parent.mkdir(exist_ok=True)
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for seed, name in product(range(seeds), names):
        if not any((row["graph"], row["seed"]) == (name, seed) for row in rows):
            rows += [{"graph": name, "seed": seed} | row for row in measure(name, seed)]
            pd.DataFrame(rows).to_csv(path, index=False, float_format="%.2f")
    print(pd.read_csv(path).groupby("graph", sort=False).mean().round(1).to_string())


if __name__ == "__main__":
    run_script(main)
