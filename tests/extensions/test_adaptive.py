"""The adaptive attack: its relaxed graph against the real one, its projection, and its lists."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attacks
import flips
import models
from attacks import CPU, Attack
from common import files
from common.errors import Unavailable
from data import splits, synthetic
from engine import presets, runner
from engine.inputs import Inputs
from extensions import adaptive_attack
from extensions.adaptive_attack import Candidates, Relaxed

GRAPH = splits.with_split(synthetic.small(120, 3, 40), "fractional", 0)
EDGE = np.argwhere(GRAPH.adj.toarray())[0]
PAIRS = np.array([EDGE, [1, 100], [2, 101], [3, 102]])
CODES = PAIRS[:, 0] * GRAPH.nodes + PAIRS[:, 1]
USUAL_VICTIM = adaptive_attack.victim_of
ON_GCN = Attack("adaptive", victim="gcn")


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    def victim_of(graph, attack):
        trainer, s = USUAL_VICTIM(graph, attack)
        small = {"cvae_steps": 3, "cvae_hidden": 8, "rank": 4} if attack.victim == "dagcn" else {}
        return trainer, replace(s, epochs=40, hidden=8, **small)

    monkeypatch.setattr(adaptive_attack, "victim_of", victim_of)


def trained(graph, victim, seed=0):
    trainer, s = adaptive_attack.victim_of(graph, Attack("adaptive", victim=victim))
    return runner.train(trainer, graph, s, seed, runner.Options())[:2]


@pytest.mark.parametrize("victim", flips.VICTIMS)
def test_the_relaxed_loss_is_the_victims_own_and_has_the_right_gradient(victim):
    (g, model), candidates = trained(GRAPH, victim), Candidates(GRAPH.adj, CODES, CPU)

    def loss(p):
        return model(Relaxed(g, candidates, p)).double().square().sum()

    assert torch.allclose(model.loss(Relaxed(g, candidates, torch.zeros(4))), model.loss(g))
    p = torch.full((4,), 0.5, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(p), p)
    slopes = torch.stack([(loss(p + step) - loss(p - step)) / 0.004 for step in 0.002 * torch.eye(4)])
    assert (gradient - slopes).norm() < 0.01 * slopes.norm()


def test_whole_flips_give_the_attacked_graphs_operator():
    relaxed = Candidates(GRAPH.adj, CODES, CPU).operator(torch.tensor([1.0, 1, 0, 1]))
    attacked = Inputs(flips.apply(GRAPH, PAIRS[[0, 1, 3]]))
    assert torch.allclose(relaxed.dense(), attacked.operator().dense())
    edges = Relaxed(Inputs(GRAPH), Candidates(GRAPH.adj, CODES, CPU), torch.tensor([1.0, 1, 0, 1]))
    adj = torch.zeros(GRAPH.nodes, GRAPH.nodes).index_put(tuple(edges.edge_index), edges.edge_weight)
    assert np.array_equal(adj, attacked.graph.adj.toarray())


@given(seed=st.integers(0, 99), budget=st.integers(1, 20))
def test_the_projection_is_the_nearest_point_within_the_budget(seed, budget):
    generator = torch.Generator().manual_seed(seed)
    p, others = torch.randn(30, generator=generator), torch.rand(200, 30, generator=generator) ** 8
    nearest = adaptive_attack.project(p, budget)
    assert 0 <= nearest.min() <= nearest.max() <= 1 and nearest.sum() <= budget + 1e-4
    assert nearest.sum() > min(budget, p.clamp(0, 1).sum()) - 1e-3
    others *= (budget / others.sum(1, keepdim=True)).clamp(max=1)
    assert ((others - nearest) @ (p - nearest)).max() < 1e-4  # no feasible point lies towards p


@pytest.mark.parametrize("victim", flips.VICTIMS)
def test_a_list_is_repeatable_blind_to_test_labels_and_for_its_own_budget_only(victim, monkeypatch):
    monkeypatch.setattr(adaptive_attack, "STEPS", 14)
    attack, y = Attack("adaptive", victim=victim), GRAPH.y.copy()
    y[GRAPH.test] = 0
    dense = replace(GRAPH, x=GRAPH.x.toarray())  # dense features take another path
    graph = dense if victim == "gcn" else GRAPH
    pairs, _ = attacks.generate(graph, attack, count := flips.budget(graph, 0.1))
    assert np.array_equal(pairs, attacks.generate(replace(graph, y=y), attack, count)[0])
    assert abs(flips.perturb(graph, f"adaptive-{victim}:0.1")[0].adj - graph.adj).nnz == 2 * count
    with pytest.raises(Unavailable, match=f"--method adaptive --victim {victim} --rate 0.05"):
        flips.perturb(graph, f"adaptive-{victim}:0.05")


def test_it_hurts_a_retrained_gcn_more_than_the_controls(monkeypatch):
    monkeypatch.setattr(adaptive_attack, "SAMPLE", 1000)
    monkeypatch.setattr(adaptive_attack, "STEPS", 100)

    def accuracy(attack):
        g, model = trained(flips.apply(GRAPH, attacks.generate(GRAPH, attack, 60)[0]), "gcn", seed=1)
        others = np.r_[GRAPH.val, GRAPH.test]
        return (model(g).argmax(1).numpy() == GRAPH.y)[others].mean()

    controls = min(accuracy(Attack(method)) for method in ("random", "dice"))
    assert accuracy(Attack("adaptive", victim="gcn")) < controls - 0.1


def test_a_users_own_search_never_sets_the_victim(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ROOT", tmp_path)
    monkeypatch.setattr(presets, "COMMITTED", tmp_path / "results")
    _, usual = USUAL_VICTIM(GRAPH, ON_GCN)
    presets.write_tuned(files.runs_dir(), GRAPH, "gcn", replace(usual, hidden=3), {})
    assert USUAL_VICTIM(GRAPH, ON_GCN)[1] == usual
    presets.write_tuned(presets.COMMITTED, GRAPH, "gcn", replace(usual, hidden=5), {})
    assert USUAL_VICTIM(GRAPH, ON_GCN)[1].hidden == 5


def test_a_list_for_another_victim_is_not_taken_for_todays(monkeypatch):
    monkeypatch.setattr(adaptive_attack, "STEPS", 11)
    pairs, about = attacks.generate(GRAPH, ON_GCN, flips.budget(GRAPH, 0.1))
    (path,) = flips.cache_folder(GRAPH).glob("*.csv")
    settings = about["victim_settings"]

    def found_with(stored):
        flips.write(path, GRAPH, pairs, about | {"victim_settings": stored})
        return flips.find(GRAPH, "adaptive-gcn", 0.1)

    with pytest.raises(Unavailable, match="other code, settings"):
        found_with(settings | {"lr": 0.5})
    del settings["oversample"]  # as if it had been added since
    assert np.array_equal(found_with(settings), pairs)


@pytest.mark.parametrize("edited", [None, "attack", "victim"])
def test_a_list_from_another_commit_counts_only_if_its_probe_is_todays(monkeypatch, edited):
    monkeypatch.setattr(adaptive_attack, "STEPS", 12)
    pairs, about = attacks.generate(GRAPH, ON_GCN, flips.budget(GRAPH, 0.1))
    (path,) = flips.cache_folder(GRAPH).glob("*.csv")
    flips.write(path, GRAPH, pairs, about | {"code": "other", "commit": "another"})
    if edited == "attack":
        monkeypatch.setattr(adaptive_attack, "NUDGE", 0.3)
    if edited == "victim":
        monkeypatch.setattr(models.GCN, "loss", lambda self, g: self(g, g.train).square().mean())
    with pytest.raises(Unavailable, match="other code") if edited else nullcontext():
        assert np.array_equal(flips.find(GRAPH, "adaptive-gcn", 0.1), pairs)
