"""On a user's graph with a rare class, every trainer learns it with no flag, and the summary is fair."""

from dataclasses import replace

import numpy as np
import pytest

import api
import data
import train_baseline
from data.graph import Graph, adjacency, feature_matrix
from engine import presets
from engine.inputs import Inputs, oversampled

CVAE = {"cvae_steps": 5, "cvae_hidden": 8}
METHODS = {
    "mlp": {},
    "gcn": {},
    "grand": {"views": 2, "hops": 2},
    "mowst": {"rounds": 1},
    "mowst-star": {},
    "mowst-held-out": {"folds": 2},
    "dagcn": CVAE,
    "tutor": {},
    "mowst-held-out-tutor": {"folds": 2},
}


def fraud(nodes=1200, every=25):
    """4 % of the nodes, which overlap with the rest so far that the likeliest class is seldom theirs."""
    rng = np.random.default_rng(0)
    y = (np.arange(nodes) % every == 0).astype(np.int64)
    x = rng.normal(size=(nodes, 4)) + 0.6 * y[:, None]
    source = np.arange(nodes)
    target = np.where(y, rng.choice(y.nonzero()[0], nodes), rng.choice((1 - y).nonzero()[0], nodes))
    target = np.where(rng.random(nodes) < 0.3, rng.integers(nodes, size=nodes), target)
    parts = (source[source // every % 3 == part] for part in range(3))
    return Graph("fraud", feature_matrix(x), adjacency(source, target, nodes), y, 2, *parts, synthetic=True)


def recalls(run):
    graph = run.graph
    answers, y = run.probabilities().argmax(1)[graph.test], graph.y[graph.test]
    return [np.mean(answers[y == label] == label) for label in (0, 1)]


@pytest.mark.parametrize("method", METHODS)
def test_every_trainer_finds_the_rare_class(method):
    run = api.fit(method, fraud(), epochs=40, **METHODS[method])
    assert min(recalls(run)) >= 0.5
    assert "the commonest class alone: 96.00" in repr(run) and "balanced-accuracy" in repr(run)


@pytest.mark.parametrize("method", ["gcn", "tutor"])
def test_without_the_default_it_is_lost(method):
    assert recalls(api.fit(method, fraud(), epochs=40, oversample=False, metric="accuracy"))[1] < 0.25


def test_only_a_users_training_labels_decide():
    def oversamples(graph):
        return presets.resolve(train_baseline.TRAINER, graph, None, {}).settings.oversample

    graph = fraud()
    even = graph.y.copy()
    even[graph.train] = np.arange(len(graph.train)) % 2
    named = replace(graph, name="cora", split=data.describe("cora").split)
    assert [oversamples(case) for case in (graph, replace(graph, y=even), named)] == [True, False, False]


def test_repeats_even_out_the_classes_and_touch_no_other_node():
    graph = fraud()
    g = Inputs(graph, oversample=True)
    assert g.y_train.bincount().tolist() == [384, 384] and set(g.train.tolist()) == set(graph.train)
    assert g.val.tolist() == graph.val.tolist()
    y = np.concatenate([np.zeros(1000, int), np.arange(1, 50)])
    assert len(oversampled(np.arange(len(y)), y)) <= 3 * len(y)
