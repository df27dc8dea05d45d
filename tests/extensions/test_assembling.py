"""`train_dagcn.py --assembling held-out`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import toy

import data
import train_dagcn as dagcn
from data.graph import adjacency
from engine import presets
from engine.inputs import Inputs
from extensions import dagcn as ours

# fmt: off
SMALL = {"assembling": "held-out", "hidden": 8, "vng": False, "neighbours": 4, "floor": 0, "hops": 1,
         "sum_to_one": True, "dropout": 0.2, "erl": False, "lr": 0.03, "epochs": 6, "patience": 0,
         "validate_every": 1}
# fmt: on


def settings(**changes):
    return dagcn.Settings(**SMALL | changes)


def gates(model):
    return torch.cat(
        [weight.detach().flatten() for weight in (*model.first.parameters(), *model.second.parameters())]
    )


@pytest.fixture
def phases(monkeypatch):
    """For each call of `train_network`: its graph, and λ's weights before and after it."""
    seen, fit = [], dagcn.train_network

    def watched(model, g, s, **named):
        before, result = gates(model), fit(model, g, s, **named)
        seen.append((g, before, gates(model)))
        return result

    monkeypatch.setattr(dagcn, "train_network", watched)
    return seen


def with_one_useful_view(useful):
    """Either the edges join a class and the features only name each node, or the edges are random."""
    graph, rng = toy(nodes=180, features=30, edges=900, dense=True), np.random.default_rng(0)
    if useful == "graph":
        ends = rng.integers(60, size=(2, 900)) * 3 + rng.integers(3, size=900)
        graph = replace(graph, x=rng.normal(size=(180, 90)).astype(np.float32), adj=adjacency(*ends, 180))
    return graph


def test_the_weights_move_only_between_the_trials_and_the_last_phase(device, phases):
    g = Inputs(toy(), device)
    dagcn.train(g, settings())
    (_, start, halves), (_, shut, still_shut), (whole, fitted, end) = phases
    assert not start.any() and not halves.any() and torch.equal(shut, still_shut)
    assert fitted.any() and torch.equal(fitted, end) and whole is g


def test_joint_weights_are_trained_with_the_rest(device, phases):
    dagcn.train(Inputs(toy(), device), settings(assembling="joint"))
    ((_, start, end),) = phases
    assert (start != end).all()


def test_the_hidden_labels_reach_the_fit_but_not_the_trials(monkeypatch, phases):
    graph, folds, s = with_one_useful_view("dsknn"), ours.folds, settings(epochs=40)
    monkeypatch.setattr(ours, "folds", lambda g, count: folds(Inputs(graph), count))  # the same for any y

    trials, losses = [], ours.hidden_losses

    def watched(model, *args, **named):
        trials.append(torch.cat([model.w_own.flatten(), model.w.flatten()]).detach())
        return losses(model, *args, **named)

    monkeypatch.setattr(ours, "hidden_losses", watched)

    def trained(y):
        torch.manual_seed(0)
        trials.clear()
        g = Inputs(replace(graph, y=y))
        ours.fit_assembling(model := dagcn.build(g, s), g, s, dagcn.train_network)
        return gates(model), torch.stack(trials[:2])

    (fitted, weights), fewer = trained(graph.y), phases[0][0]
    hidden, y = np.setdiff1d(graph.train, fewer.graph.train), graph.y.copy()
    assert len(hidden) == len(graph.train[:: ours.FOLDS]) and (fewer.y[hidden] == data.UNLABELLED).all()
    y[hidden] = 0
    refitted, same_weights = trained(y)
    assert torch.equal(weights, same_weights) and not torch.equal(fitted, refitted)


@pytest.mark.parametrize(("useful", "least"), [("graph", 0.999), ("dsknn", 0.55)])
def test_the_fit_prefers_the_view_that_generalises(device, useful, least):
    g = Inputs(with_one_useful_view(useful), device)
    columns = dagcn.train(g, settings(epochs=40))[0].predict(g, g.val).columns
    assert columns[f"{useful}_weight_1"].mean() > least  # after this layer, both views hold the class


def test_without_the_second_graph_there_is_no_trial(device, phases):
    dagcn.train(Inputs(toy(), device), settings(rng=False))
    assert len(phases) == 1


@pytest.mark.parametrize("labels", [2 * ours.FOLDS - 1, 2 * ours.FOLDS])
def test_with_too_few_labels_the_views_count_alike(device, phases, labels):
    g = Inputs(replace(toy(), train=toy().train[:labels]), device)
    shares = torch.cat(dagcn.train(g, settings())[0].output(g).shares)
    too_few = labels < 2 * ours.FOLDS
    assert bool((shares == 0.5).all()) == too_few and len(phases) == (1 if too_few else 3)


@pytest.mark.parametrize("preset", [None, "general", "released", "paper"])
def test_every_preset_stays_joint(tmp_path, preset):
    assert presets.resolve(dagcn.TRAINER, toy(), preset, {}, tmp_path).settings.assembling == "joint"
