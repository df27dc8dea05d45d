"""Auto on regions with no labels, and on the edges' weights and direction. docs/auto.md has the results.

    python -m benchmarks.regions          # regions, invented and cut from real graphs, beside GCN and MLP
    python -m benchmarks.regions edges    # invented graphs whose class is only in the weights or direction
    python -m benchmarks.regions usual    # what the far mixture and the edges' experts cost elsewhere

Each adds the rows that its file in results/regions/ lacks, and prints the means. Delete it to start afresh.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

import api
import data
from common.errors import run_script
from common.files import ROOT
from data.graph import UNLABELLED, Graph, adjacency, feature_matrix, listed_edges
from engine import cli
from engine.inputs import Inputs, normalised
from extensions.auto.mixing import NEAR

# There are four kinds of node. Most edges of kind k lead to kind k + shift.
INVENTED = {  # shift, mean degree, and each kind's class
    "synthetic-alike": (0, 12, [0, 1, 2, 3]),
    "synthetic-sparse": (0, 3, [0, 1, 2, 3]),
    "synthetic-unlike": (1, 12, [0, 1, 2, 3]),
    "synthetic-lopsided": (0, 12, [0, 0, 0, 1]),
}
CUT = ("cora", "citeseer", "amherst41", "squirrel-filtered", "chameleon-filtered")
USUAL = (*CUT, "pubmed", "johnshopkins55", "twitch-de", "actor", "photo", "minesweeper")


def invented(name: str, rng: np.random.Generator) -> tuple[Graph, np.ndarray]:
    """Two towns of 600 nodes with weak features and few edges between them, and a mask of the second."""
    (shift, degree, classes), town = INVENTED[name], 600
    kind, second = np.arange(2 * town) % 4, np.arange(2 * town) >= town
    x = rng.normal(size=(2 * town, 4)) + 0.5 * rng.normal(size=(4, 4))[kind]
    source, target = rng.integers(2 * town, size=(2, town * degree))
    of_its_kind = target - kind[target] + (kind[source] + shift) % 4
    target = np.where(rng.random(len(source)) < 0.6, of_its_kind, target)
    in_its_town = target % town + town * second[source]
    target = np.where(rng.random(len(source)) < 0.97, in_its_town, target)
    adj = adjacency(source, target, 2 * town)
    return Graph(name, feature_matrix(x), adj, np.array(classes)[kind], max(classes) + 1), second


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
    source, target = adj.nonzero()
    on_one_side = (source < old) == (target < old)
    apart = replace(joined, adj=adjacency(source[on_one_side], target[on_one_side], graph.nodes))
    before = replace(joined, x=x[:old], adj=adj[:old, :old], y=known[:old])

    @torch.no_grad()
    def accuracy_and_probability(run: Any, whole: Graph) -> tuple[float, float]:
        p = run.model.eval().predict(Inputs(whole, "cpu", run.g.normalise)).probabilities.numpy()[scored]
        return 100 * np.mean(p.argmax(1) == y[scored]), 100 * p.max(1).mean()

    same: dict[str, Any] = {"metric": "accuracy", "oversample": False, "device": "cpu", "test": False}
    for trained_on, wholes in ((before, (apart, joined)), (apart, (apart,)), (joined, (joined,))):
        auto: Any = api.fit("auto", trained_on, seed, refit=False, **same)
        rivals = {method: api.fit(method, trained_on, seed, **same) for method in ("gcn", "mlp")}
        for whole in wholes:
            row: dict[str, Any] = {"added": trained_on is before, "joined": whole is joined}
            row |= {method: accuracy_and_probability(run, whole)[0] for method, run in rivals.items()}
            row["auto"], row["probability"] = accuracy_and_probability(auto, whole)
            density, auto.model.far.usual_density = auto.model.far.usual_density, torch.zeros(())
            row["near_alone"] = accuracy_and_probability(auto, whole)[0]
            auto.model.far.usual_density = density
            yield row | {"lead": row["auto"] - max(row["gcn"], row["mlp"])}


def on_planted_edges(name: str, seed: int) -> Iterator[dict[str, Any]]:
    """With no flag, on random features and random edges: heavy within a class, or all from one class."""
    rng = np.random.default_rng(seed)
    nodes = pd.DataFrame({"id": range(1000), "x": rng.normal(size=1000), "label": rng.integers(2, size=1000)})
    y, (source, target) = nodes.label.to_numpy(), rng.integers(1000, size=(2, 6000))
    weight = rng.lognormal(sigma=0.5, size=6000)
    if name == "synthetic-weights":
        weight[y[source] == y[target]] *= 5
    else:
        source, target = np.where(y[source] > y[target], (target, source), (source, target))
    tables = nodes, pd.DataFrame({"source": source, "target": target, "weight": weight})
    yield {method: api.fit(method, tables, seed).record["test_acc"] for method in ("auto", "gcn")}


def on_usual_split(name: str, seed: int) -> Iterator[dict[str, Any]]:
    """Scores with and without the far mixture. The edges get weights and directions that mean nothing."""
    graph, rng = data.load(name, seed), np.random.default_rng(seed)
    source, target = rng.permuted(np.stack(sp.triu(graph.adj).nonzero()), axis=0)
    weights = rng.lognormal(size=graph.edges)
    graph = replace(graph, listed_edges=listed_edges(source, target, graph.adj, weights))
    record = api.fit("auto", graph, seed, metric="roc-auc" if name == "minesweeper" else "accuracy").record
    details = record["details"]
    row = {"far_share": 100 * details["far"].get("share", 0)}
    for part in ("val", "test"):
        row[part] = record[f"{part}_score"]
        row[f"{part}_near_alone"] = details[part]["scores"].get(NEAR, row[part])
    of_edges = pd.DataFrame(details["leaderboard"]).set_index("name").loc[["weights", "direction"]]
    row |= {"edge_experts_weight": of_edges.weight.sum(), "edge_experts_seconds": of_edges.seconds.sum()}
    yield row | {"seconds": record["seconds"]}


MEASURES = {  # the function, its graphs, and its seeds. The design used seeds from 100
    "regions": (on_region, (*INVENTED, *CUT), 3),
    "edges": (on_planted_edges, ("synthetic-weights", "synthetic-direction"), 3),
    "usual": (on_usual_split, USUAL, 1),
}


def completed(path: Path, measure: Callable, names: Sequence[str], seeds: int) -> pd.DataFrame:
    """The table in this CSV file, once the rows of each graph and seed that it lacks have been added."""
    path.parent.mkdir(exist_ok=True)
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for seed, name in product(range(seeds), names):
        if not any((row["graph"], row["seed"]) == (name, seed) for row in rows):
            rows += [{"graph": name, "seed": seed} | row for row in measure(name, seed)]
            pd.DataFrame(rows).to_csv(path, index=False, float_format="%.2f")
    return pd.read_csv(path)


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("measure", nargs="?", choices=MEASURES, default="regions")
    chosen = parser.parse_args().measure
    rows = completed(ROOT / "results" / "regions" / f"{chosen}.csv", *MEASURES[chosen])
    print(rows.drop(columns="seed").groupby("graph", sort=False).mean().round(1).to_string())


if __name__ == "__main__":
    run_script(main)
