"""The benchmark's comparison with DeepRobust, on a graph small enough for a test."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import bench
import flips
from benchmarks import attack as bench_attack
from benchmarks import evasion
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


def test_both_evasions_spend_their_budget_and_do_harm():
    pytest.importorskip("torch_geometric")
    graph = replace(SMALL, val=np.arange(15, 30), test=np.arange(30, 60))
    victim, budget = evasion.Trained(graph, 0), flips.budget(graph, 0.2)
    clean = victim.measure(evasion.Trained.none, 0)["test_acc"]
    for attack in (evasion.Trained.ours, evasion.Trained.pyg):
        pairs = attack(victim, budget)
        assert 0.8 * budget <= len(pairs) <= budget
        assert victim.measure(lambda *_, pairs=pairs: pairs, 0.2)["test_acc"] < clean


def test_the_large_case_and_its_table(monkeypatch, capsys):
    monkeypatch.setattr(bench.os, "environ", dict(bench.os.environ))
    monkeypatch.setattr(evasion, "ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor(1))
    assert bench.main(["attack-large", "--scale", "0.001", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert "A Metattack flip with" in text and "| DICE |" in text and "| Test accuracy |" in text
