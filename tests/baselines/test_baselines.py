"""GCN-LPA, DAGNN, ωGCN and AERO-GNN against their equations, written densely and in double precision."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import data
import train_baseline
from baselines import MODELS, aero
from baselines.settings import BaselineSettings
from data.graph import Graph, adjacency
from engine import presets
from engine.inputs import Inputs
from engine.training import fit_network

NAMES = ["gcn-lpa", "dagnn", "wgcn", "aero"]
SHAPE = BaselineSettings(hidden=6, layers=3, hops=4, dropout=0, lpa_weight=2, hop_scale=0.7)


def toy(directed=False, sparse=True):
    """Few enough edges that receptive fields are cut at some hops and whole at others. Node 0 is isolated."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 7)) * (rng.random((40, 7)) < 0.6)
    adj = adjacency(*rng.integers(1, 40, (2, 70)), 40, directed).astype(np.float64)
    x, y, nodes = sp.csr_array(x) if sparse else x, np.arange(40) % 3, np.array([17, 0, 4, 31, 8, 9])
    return Inputs(Graph("toy", x, adj, y, 3, nodes[:4], nodes[4:], directed=directed))


def shaken(name, g, s=SHAPE):
    """Away from the start, where ω = 1 or equal scores would hide a mistake."""
    torch.manual_seed(0)
    network = MODELS[name](g, s).double()
    for weight in network.parameters():
        weight.data += 0.4 * torch.randn_like(weight)
    return network


def normalised(a):
    scale = a.sum(1) ** -0.5
    return scale[:, None] * a * scale


def shares_of(net, loops):
    return torch.full_like(loops, -math.inf).masked_scatter(loops > 0, net.scores).softmax(1)


def dense_gcn_lpa(net, x, loops):
    for index, weight in enumerate(net.weights):
        x = shares_of(net, loops) @ (x.relu() if index else x) @ weight
    return x


def dense_dagnn(net, x, loops):
    for index, layer in enumerate(net.mlp.layers):
        x = (x.relu() if index else x) @ layer.weight + layer.bias
    hops = [normalised(loops).matrix_power(k) @ x for k in range(net.s.hops + 1)]
    return sum((h @ net.retain.weight + net.retain.bias).sigmoid() * h for h in hops)


def dense_wgcn(net, x, loops):
    h = (x @ net.opening).relu()
    for omega, weight in zip(net.omegas, net.weights, strict=True):
        h = ((h - (h - normalised(loops) @ h) @ omega.diag()) @ weight).relu()
    return h @ net.closing


def dense_aero(net, x, loops):
    h = x @ net.opening + net.opening_bias
    z = (F.elu(h) @ net.first_w.T + net.b[0]) * h
    for k in range(net.s.hops):
        s = math.log(net.s.hop_scale / (k + 1) + 1 + 1e-6) * z
        h = normalised(loops * (F.softplus(F.elu(s[:, None] + s) @ net.v[k]) + 1e-6)) @ h
        z = z + (F.elu(torch.cat([h, s], 1)) @ net.w[k] + net.b[k + 1])[:, None] * h
    return F.elu(z) @ net.closing + net.closing_bias


DENSE = dict(zip(NAMES, [dense_gcn_lpa, dense_dagnn, dense_wgcn, dense_aero], strict=True))


def dense_inputs(g):
    x = g.graph.x.toarray() if sp.issparse(g.graph.x) else g.graph.x
    return torch.from_numpy(x), torch.from_numpy(g.graph.adj.toarray() + np.eye(g.nodes))


def assert_same(ours, wanted, network):
    """Values, and the gradient of every parameter."""
    torch.testing.assert_close(ours, wanted)
    towards, parameters = torch.randn_like(ours), list(network.parameters())
    gradients = [torch.autograd.grad(out, parameters, towards) for out in (ours, wanted)]
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("directed", "sparse"), [(False, True), (True, True), (False, False)])
@pytest.mark.parametrize("rows", [None, [17, 0, 4], [5], [*range(39, 0, -1)], [8, 8, 2]])
def test_logits_and_gradients_equal_the_equations(name, directed, sparse, rows):
    g = toy(directed, sparse)
    network = shaken(name, g)
    wanted = DENSE[name](network, *dense_inputs(g))
    assert_same(network(g, rows and torch.tensor(rows)), wanted[rows] if rows else wanted, network)


@pytest.mark.parametrize("name", NAMES)
def test_one_layer_and_one_hop(name):
    g = toy()
    network = shaken(name, g, replace(SHAPE, layers=1, hops=1))
    assert_same(network(g, g.train), DENSE[name](network, *dense_inputs(g))[g.train], network)


@pytest.mark.parametrize("hops", [1, 2, 6])
@pytest.mark.parametrize("directed", [False, True])
def test_gcn_lpa_propagates_the_training_labels_only(hops, directed):
    g = toy(directed)
    network, (x, loops) = shaken("gcn-lpa", g, replace(SHAPE, hops=hops)), dense_inputs(g)
    spread = shares_of(network, loops).matrix_power(hops)[:, g.train] @ F.one_hot(g.y_train, 3).double()
    logits = dense_gcn_lpa(network, x, loops)
    wanted = F.cross_entropy(logits[g.train], g.y_train) + 2 * F.cross_entropy(spread[g.train], g.y_train)
    assert_same(network.loss(g), wanted, network)


def test_omega_starts_as_pygs_gcn():
    convolution = pytest.importorskip("torch_geometric.nn").GCNConv(6, 6, bias=False).double()
    g = toy()
    network = MODELS["wgcn"](g, replace(SHAPE, layers=1)).double()
    convolution.lin.weight.data = network.weights[0].data.T
    edges = torch.from_numpy(np.array(g.graph.adj.nonzero())).long()
    hidden = convolution((dense_inputs(g)[0] @ network.opening).relu(), edges)
    torch.testing.assert_close(network(g), hidden.relu() @ network.closing)


def test_aero_in_several_blocks_stores_nothing_of_edges_by_width(monkeypatch):
    monkeypatch.setattr(aero, "BLOCK", 1)
    g, sizes = toy(), []
    network = shaken("aero", g, replace(SHAPE, hidden=16))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        ours = network(g)
    pairs = aero.Pairs.of(g)
    assert len(pairs.blocks) == 3 and pairs.ends.shape[1] == g.graph.edges + g.nodes
    assert max(sizes) == g.nodes * 16
    assert_same(ours, dense_aero(network, *dense_inputs(g)), network)


def test_elu_dot_is_accurate_far_from_zero():
    x, v = torch.tensor([[-300.0, 200.0], [0.0, -1e-3]]), torch.tensor([0.5, -2.0])
    torch.testing.assert_close(aero.elu_dot(x, v), F.elu(x) @ v)


def test_aero_decays_its_attention_apart():
    network = shaken("aero", toy(), replace(SHAPE, attention_decay=0.25))
    linear, attention = network.parameter_groups()
    assert "weight_decay" not in linear and attention["weight_decay"] == 0.25
    assert {*linear["params"], *attention["params"]} == set(network.parameters())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rate", ["dropout", "input_dropout"])
def test_dropout_acts_in_training_only(name, rate):
    g = toy()
    plain, dropping = shaken(name, g), shaken(name, g, replace(SHAPE, **{rate: 0.5}))
    assert not torch.allclose(dropping(g), plain(g))
    torch.testing.assert_close(dropping.eval()(g), plain(g))


@pytest.mark.parametrize("name", NAMES)
def test_general_settings_learn_the_synthetic_graph(name, tmp_path):
    graph = data.load("synthetic")
    s = presets.resolve(
        train_baseline.TRAINER, graph, "general", {"model": name, "epochs": 40}, tmp_path
    ).settings
    torch.manual_seed(0)
    g = Inputs(graph, normalise=s.normalise)
    history = fit_network(train_baseline.build(g, s), g, s).history
    assert max(row["val_score"] for row in history) > 60  # of four classes
