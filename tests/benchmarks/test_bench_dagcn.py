"""The cases of benchmarks/dagcn.py, at a toy size. Nothing here asserts a time."""

import json
from argparse import Namespace

import numpy as np
import pytest

import bench
from benchmarks import dagcn, tables
from common.errors import Unavailable, UserError

TINY = ["--scale", "0.0001", "--rounds", "2", "--dataset", "synthetic", "--device", "cpu", "--json"]
SCRIPT = """
import os
assert not os.listdir(os.environ["GRAPH_CACHE"])
open(os.environ["GRAPH_CACHE"] + "/used", "w").close()
sum(range(2_000_000))
print('{"epochs": 2, "preset": "released"}')
"""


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
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    beside, (_, large), (paired, _) = (record["rows"] for record in found)
    assert all(row["recall"] > 0.9 and row["exact_seconds"] is not None for row in beside)
    assert large["exact_seconds"] is None
    assert [[run["seed"] for run in runs] for runs in paired["runs"].values()] == [[0, 1], [0, 1]]
    assert tables.markdown(found).count("Gaussian of rank") == 3


def test_each_checkout_runs_its_own_script_from_an_empty_cache(tmp_path, monkeypatch):
    for side in ("before", "now"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "run_all.sh").touch()
        (tmp_path / side / "train_dagcn.py").write_text(SCRIPT)
    monkeypatch.setattr(dagcn, "ROOT", tmp_path / "now")
    args = Namespace(before=str(tmp_path / "before"), dataset="synthetic", device="cpu", scale=1, rounds=2)
    (row,) = dagcn.seed(args)
    assert len(row["before"]["seconds"]) == len(row["now"]["seconds"]) == 2
    assert "2 epochs" in next(tables.earlier(row))["Work"]

    (tmp_path / "before" / "train_dagcn.py").write_text("raise SystemExit('no room')")
    with pytest.raises(UserError, match="before/train_dagcn.py failed: no room"):
        dagcn.seed(args)
    with pytest.raises(Unavailable, match="--before"):
        dagcn.seed(Namespace(before=None))
