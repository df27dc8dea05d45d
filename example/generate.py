"""Write the synthetic example again: 400 made-up customers, their plans, and who knows whom.

python example/generate.py
"""

import csv
from pathlib import Path

import numpy as np

NODES = 400
PLANS = np.array(["basic", "family", "business"])
REGIONS = ["north", "south", "east", "west"]
DEVICES = {"phone": [0.6, 0.3, 0.15], "tablet": [0.2, 0.5, 0.15], "desktop": [0.2, 0.2, 0.7]}  # share by plan


def tables() -> dict[str, list[list]]:
    rng = np.random.RandomState(0)
    plan = rng.choice(3, NODES, p=[0.45, 0.35, 0.2])
    ids = [f"c{number:03}" for number in range(1, NODES + 1)]
    nodes: list[list] = [["id", "label", "age", "monthly_spend", "visits", "device", "region", "newsletter"]]
    for name, own in zip(ids, plan, strict=True):
        age = max(18, round(rng.normal([31, 43, 41][own], 9)))
        nodes.append(
            [
                name,
                PLANS[own] if rng.rand() < 0.85 else "",
                age if rng.rand() < 0.97 else "",
                f"{rng.lognormal([3.0, 3.4, 3.9][own], 0.45):.2f}",
                rng.poisson([4, 6, 5][own]),
                rng.choice(list(DEVICES), p=[shares[own] for shares in DEVICES.values()]),
                rng.choice(REGIONS),
                "yes" if rng.rand() < [0.3, 0.6, 0.4][own] else "no",
            ]
        )
    # Most customers link within their plan. One in five links anywhere, which is where a GCN goes wrong.
    pairs = set()
    for source in range(NODES):
        loyalty = 0.85 if rng.rand() < 0.8 else 0.0
        for _ in range(rng.randint(1, 5)):
            target = rng.choice(np.flatnonzero(plan == plan[source]) if rng.rand() < loyalty else NODES)
            pairs.add((min(source, target), max(source, target)))
    edges = [[ids[source], ids[target]] for source, target in sorted(pairs) if source != target]
    return {"nodes.csv": nodes, "edges.csv": [["source", "target"], *edges]}


if __name__ == "__main__":
    for file_name, rows in tables().items():
        with Path(__file__).with_name(file_name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
