"""Do conformal sets hold the true class as often as asked, and how large are they?

    python -m benchmarks.coverage    # makes the runs that results/coverage.csv lacks, and prints the means

Thresholds are set on the validation nodes, as for a checkpoint, and the sets are scored on the test nodes.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import api
from benchmarks.regions import CUT, completed
from common.errors import run_script
from common.files import ROOT
from engine import cli
from extensions.auto.mixing import UNREFITTED
from predictions.thresholds import Rule


def measure(name: str, seed: int) -> Iterator[dict[str, Any]]:
    """One Auto serves with and without its refit, since its run keeps the answers from before that."""
    auto, gcn = api.fit("auto", name, seed, refit=True), api.fit("gcn", name, seed)
    test, y, assessed = auto.graph.test, auto.graph.y, auto.model.assess(auto.g)
    predictions = {
        "GCN": (gcn, gcn.prediction()),
        "Auto": (auto, replace(assessed, probabilities=assessed.parts[UNREFITTED])),
        "Auto, refitted": (auto, auto.prediction()),
    }
    for title, level in product(predictions, (80, 90, 95)):
        model, prediction = predictions[title]
        sets: Any = model.decide(prediction, Rule(coverage=level / 100)).sets
        coverage, size = 100 * sets[test, y[test]].mean(), sets[test].sum(1).mean()
        yield {"model": title, "level": level, "coverage": coverage, "size": size}


def main() -> None:
    cli.Parser(__doc__).parse_args()
    rows = completed(ROOT / "results" / "coverage.csv", measure, (*CUT, "actor"), seeds=3)
    for by in (["model", "graph"], "model"):
        print(rows.pivot_table(["coverage", "size"], by, "level").round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    run_script(main)
