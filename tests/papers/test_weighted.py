"""--weighted, on a graph whose classes show only in the weights of its edges."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import a_hat, close, dense_of, toy

import train_baseline
import train_dagcn
import train_mowst
from common.errors import UserError
from data.graph import adjacency, listed_edges
from engine import presets
from engine.inputs import Inputs
from engine.scoring import accuracy
from routing import Router


@pytest.fixture(scope="module")
def graph():
    """Features are weak, and edges random. Those within a class weigh a thousand times the others."""
    base, rng = toy(nodes=300, features=6, dense=True), np.random.default_rng(0)
    source, target = np.triu(rng.random((300, 300)) < 0.1, 1).nonzero()
    adj, weights = adjacency(source, target, 300), np.where(base.y[source] == base.y[target], 1, 0.001)
    x = base.x + rng.normal(size=base.x.shape).astype(np.float32)
    return replace(base, x=x, adj=adj, listed_edges=listed_edges(source, target, adj, weights))


def trained(script, graph, **flags):
    torch.manual_seed(0)
    s = presets.resolve(script.TRAINER, graph, None, {"epochs": 25, "hidden": 8, **flags}).settings
    return (g := Inputs(graph)), script.train(g, s)[0].eval()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (train_mowst, {"rounds": 1, "pretrain_lr": 0.05}),
        (train_dagcn, {"vng": False, "lr": 0.05}),
        (train_mowst, {"strong": "dagcn", "rounds": 1, "expert_settings": "dagcn.vng=false dagcn.lr=0.05"}),
    ],
)
def test_the_weights_reveal_the_classes(graph, script, flags):
    runs = (trained(script, graph, weighted=weighted, **flags) for weighted in (False, True))
    plain, weighted = (accuracy(model.predict(g, g.val), g.y_val) for g, model in runs)
    assert plain < 0.7 and weighted > 0.85


def test_dagcns_first_view_is_the_weighted_graph(graph):
    model = train_dagcn.build(g := Inputs(graph), train_dagcn.Settings(vng=False, weighted=True))
    close(model.fixed_views(g)[1][0].dense(), a_hat(dense_of(graph.weighted_adj)))


@pytest.mark.parametrize("serve", [False, True])
def test_routing_reads_the_weights(graph, serve):
    g, model = trained(train_mowst, graph, weighted=True, epochs=1, rounds=1)
    rows = torch.tensor([3, 64])
    routed, _ = Router(model, g, threshold=1, serve=serve)(rows)
    close(routed.probabilities, model.experts[1](g).softmax(1)[rows])


@pytest.mark.parametrize(
    ("script", "flags", "said"),
    [
        (train_mowst, {"strong": "gat"}, "gat cannot use"),
        (train_mowst, {"strong": "tutor"}, "tutor cannot use"),
        (train_baseline, {"model": "mlp"}, "mlp cannot use"),
        (train_mowst, {}, "those of toy have none"),
        (train_dagcn, {}, "those of toy have none"),
    ],
)
def test_weights_that_would_go_unused_are_refused_before_training(script, flags, said):
    with pytest.raises(UserError, match=said):
        presets.resolve(script.TRAINER, toy(), None, {"weighted": True, **flags})
