"""The cases of benchmarks/dagcn.py, at a toy size. Nothing here asserts a time."""

import json

import numpy as np

import bench
from benchmarks import dagcn, tables

TINY = ["--scale", "0.0001", "--rounds", "2", "--dataset", "synthetic", "--device", "cpu", "--json"]


def test_recall_counts_misses_and_forgives_ties():
    x = np.repeat(np.eye(4, dtype=np.float32), 10, axis=0)  # four crowds of ten equal rows
    nodes = np.arange(40)[:, None]
    in_crowd = nodes // 10 * 10 + (nodes + np.array([3, 7])) % 10
    assert dagcn.recall(x, in_crowd) == 1
    assert dagcn.recall(x, (in_crowd + [0, 10]) % 40) == 0.5
    assert dagcn.recall(x, nodes) == 0


def test_the_searches_records_print(capsys, monkeypatch):
    monkeypatch.setattr(bench.os, "environ", dict(bench.os.environ))
    assert bench.main(["dsknn", "dsknn-scaling", "dsknn-accuracy", *TINY]) == 0
    made = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    beside, (_, large), (paired, _) = (record["rows"] for record in made)
    for row in beside:
        assert row["contenders"]["exact"]["recall"] == 1 and row["contenders"]["approximate"]["recall"] > 0.9
    assert list(large["contenders"]) == ["approximate"]
    assert [[run["seed"] for run in runs] for runs in paired["runs"].values()] == [[0, 1], [0, 1]]
    assert "".join(map(tables.markdown, made)).count("Gaussian of rank") == 4
