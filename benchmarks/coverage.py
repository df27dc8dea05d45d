"""Do conformal sets hold the true class as often as asked, how large are they, and what does it all cost?

    python -m benchmarks.coverage            # makes the runs that results/predictions/coverage.jsonl lacks
    python -m benchmarks.coverage --graphs photo --seeds 1 --out photo.jsonl

Thresholds are set on the validation nodes, as for a checkpoint, and the sets are scored on the test nodes.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

import api
from benchmarks.machine import machine
from common.errors import run_script
from common.files import ROOT
from engine.scoring import Prediction
from extensions.auto.mixing import UNREFITTED
from predictions import quality
from predictions.thresholds import Rule, Thresholds

GRAPHS = ["chameleon-filtered", "squirrel-filtered", "citeseer", "cora", "amherst41", "actor"]
LEVELS = (0.8, 0.9, 0.95)


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return round(time.process_time() - start, 3)


def measure(name: str, seed: int) -> dict[str, Any]:
    """One Auto serves with and without its refit, since its run keeps the answers from before that."""
    auto, gcn = api.fit("auto", name, seed, refit=True), api.fit("gcn", name, seed)
    graph, assessed = auto.graph, auto.model.assess(auto.g)
    predictions: dict[str, tuple[api.Model, Prediction]] = {
        "GCN": (gcn, gcn.prediction()),
        "Auto": (auto, replace(assessed, probabilities=assessed.parts[UNREFITTED])),
        "Auto, refitted": (auto, auto.prediction()),
    }
    rows = []
    for title, (model, prediction) in predictions.items():
        for level in LEVELS:
            sets: Any = model.decide(prediction, Rule(coverage=level)).sets
            covered, size = sets[graph.test, graph.y[graph.test]].mean(), sets[graph.test].sum(1).mean()
            rows.append({"model": title, "level": level, "coverage": 100 * covered, "size": size})

    def added_to_training() -> None:
        for nodes in (graph.val, graph.test):
            quality.figures(assessed.on_host().at(nodes), graph.y[nodes])
        Thresholds.fit(assessed.on_host().at(graph.val), graph.y[graph.val])

    seconds = {"training": auto.record["cpu_seconds"], "added": cpu_seconds(added_to_training)}
    if seed == 0:
        seconds["ranking"] = cpu_seconds(auto.importance)
        seconds["explanation"] = cpu_seconds(lambda: auto.explain(graph.test[0]))
    return {
        "graph": name,
        "seed": seed,
        "sets": rows,
        "cpu_seconds": seconds,
        "commit": auto.record["commit"],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--graphs", nargs="+", default=GRAPHS, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "predictions" / "coverage.jsonl")
    args = parser.parse_args(argv)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()
    records = [json.loads(line) for line in args.out.read_text().splitlines()]
    done = {(record["graph"], record["seed"]) for record in records}
    for name, seed in ((name, seed) for seed in range(args.seeds) for name in args.graphs):
        if (name, seed) not in done:
            records.append(measure(name, seed) | machine(argparse.Namespace(device="cpu", threads=None)))
            with args.out.open("a") as file:
                print(json.dumps(records[-1]), file=file)

    sets = pd.json_normalize(records, "sets", "graph")
    by_graph = sets.pivot_table(["coverage", "size"], ["model", "graph"], "level")
    seconds = pd.DataFrame([{"graph": record["graph"], **record["cpu_seconds"]} for record in records])
    for table in (by_graph, by_graph.groupby("model").mean(), seconds.groupby("graph").mean()):
        print(table.round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    run_script(main)
