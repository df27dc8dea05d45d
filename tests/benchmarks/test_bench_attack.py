"""The benchmark's comparison with DeepRobust, on a graph small enough for a test."""

from dataclasses import replace

import numpy as np
import pytest

import bench
from benchmarks import attack as bench_attack
from data import synthetic

SMALL = replace(synthetic.small(60, 3, 30), train=np.arange(15))


def test_deeprobust_gives_the_same_gradient_and_flip():
    pytest.importorskip("deeprobust", reason="pip install --no-deps deeprobust==0.2.11")
    figures = bench_attack.compare(SMALL)
    assert 0 < figures["gradient_error"] < 1e-5 and figures["same_flip"]


def test_ours_alone_is_timed_with_its_memory():
    (ours,) = bench_attack.ours_alone("synthetic", 2)["contenders"].values()
    assert ours["median"] > 0 and ours["peak_mib"] > 0


def test_the_case_and_its_table(monkeypatch, capsys):
    pytest.importorskip("deeprobust", reason="pip install --no-deps deeprobust==0.2.11")
    monkeypatch.setattr(bench.os, "environ", dict(bench.os.environ))
    monkeypatch.setattr(bench_attack.data, "load", lambda name: SMALL)
    assert bench.main(["attack", "--scale", "0.04", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert "ours: mean of 2 |" in text and "| DeepRobust |" in text
