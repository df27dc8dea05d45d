"""GPR-GNN, GCNII, GRAND, GraphMoE and GCN-Jaccard against dense equations and their peers."""

import math
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from toys import KINDS, a_hat, close, dense_of, same_with_gradients, shaken, toy

import data
import train_baseline
import train_mowst
from baselines import MODELS, jaccard
from baselines.moe import Mixture
from baselines.settings import BaselineSettings
from common.files import ROOT
from engine import presets
from engine.inputs import Inputs
from experiments import search_space

NAMES = ["gpr", "gcnii", "grand", "moe-gcn", "moe-sage", "jaccard"]
SHAPE = BaselineSettings(
    hidden=10,
    layers=3,
    hops=3,
    dropout=0,
    logit_dropout=0,
    alpha=0.2,
    hop_scale=0.7,
    moe_experts=4,
    moe_top=2,
    moe_balance=3,
    min_similarity=0.2,
    views=3,
    consistency=2,
    sharpening=0.3,
    node_dropout=0.4,
)


def built(name, graph, device, **changes):
    g = Inputs(graph, device)
    model = shaken(MODELS[name](g, replace(SHAPE, **changes)).to(device))
    return g, model, dense_of(graph.x, device), dense_of(graph.adj, device)


def linear(layer, h):
    return h @ layer.weight + layer.bias


def mlp(stack, h):
    for index, layer in enumerate(stack.layers):
        h = linear(layer, h.relu() if index else h)
    return h


def dense_gpr(net, x, a):
    return sum(gamma * a_hat(a).matrix_power(k) @ mlp(net.mlp.stack, x) for k, gamma in enumerate(net.gammas))


def dense_gcnii(net, x, a):
    h = start = linear(net.opening, x).relu()
    for number, weight in enumerate(net.weights, 1):
        beta, mixed = math.log(1 + 0.7 / number), 0.8 * a_hat(a) @ h + 0.2 * start
        h = ((1 - beta) * mixed + beta * mixed @ weight).relu()
    return linear(net.closing, h)


def dense_grand(net, x, a, kept=0.6):
    return mlp(net.mlp, sum(a_hat(a).matrix_power(k) for k in range(4)) / 4 @ (kept * x))


def convolution(layer, h, a):
    if hasattr(layer, "own"):
        return h @ layer.own + linear(layer, a / a.sum(1, keepdim=True).clamp_min(1) @ h)
    return linear(layer, a_hat(a) @ h)


def dense_mixture(layer, h, a, noise=0):
    """The output, and each node's gate and chance of being picked for each expert."""
    clean, raw = (h @ layer.router).chunk(2, 1)
    scale = F.softplus(raw) + 0.01
    scores = clean + noise * scale
    gates = torch.zeros_like(scores)
    # A node without features ties, and how a GPU breaks a tie depends on the layout and on k.
    top = scores.T.contiguous().topk(min(layer.k + 1, layer.n), 0).indices[: layer.k].T
    gates = gates.scatter(1, top, scores.gather(1, top).softmax(1))
    outputs = convolution(layer.experts, h, a).chunk(layer.n, 1)
    chances = torch.ones_like(scores)
    for e in range(layer.n if layer.k < layer.n else 0):
        others = scores[:, [other for other in range(layer.n) if other != e]]
        lead = (clean[:, e] - others.sort(1, descending=True).values[:, layer.k - 1]) / scale[:, e]
        chances[:, e] = 0.5 * (1 + (lead / 2**0.5).erf())
    return sum(gates[:, [e]] * outputs[e] for e in range(layer.n)), gates, chances


def dense_stack(net, h, a):
    for index, layer in enumerate(net.stack.layers):
        h = h.relu() if index else h
        h = dense_mixture(layer, h, a)[0] if isinstance(layer, Mixture) else convolution(layer, h, a)
    return h


def dense_jaccard(net, x, a):
    kept = a * (F.normalize(x) @ F.normalize(x).T >= 0.2)
    assert not a.any() or 0 < kept.sum() < a.sum()
    return dense_stack(net, x, kept)


DENSE = dict(
    zip(NAMES, [dense_gpr, dense_gcnii, dense_grand, dense_stack, dense_stack, dense_jaccard], strict=True)
)


@pytest.mark.parametrize("layers", [1, 2, 3, 9])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NAMES)
def test_logits_and_gradients_equal_the_equations(device, name, kind, layers):
    g, model, x, a = built(name, toy(**KINDS[kind]), device, layers=layers)
    model.eval()
    for rows in (None, [7], [59, 58], [59, 3, 30, 3], range(59, -1, -1)):
        wanted, rows = DENSE[name](model, x, a), rows and torch.tensor(rows, device=device)
        same_with_gradients(
            model(g, rows), wanted if rows is None else wanted[rows], model.parameters(), 1e-4
        )


@pytest.mark.parametrize("name", NAMES)
def test_a_graph_without_edges(device, name):
    g, model, x, a = built(name, toy(edges=0), device)
    close(model.eval()(g, g.train), DENSE[name](model, x, a)[g.train])


@pytest.mark.parametrize(
    ("name", "rate"),
    [(name, rate) for name in NAMES for rate in ("dropout", "input_dropout")] + [("gpr", "logit_dropout")],
)
def test_dropout_acts_in_training_only(device, name, rate):
    def logits(p, training):
        torch.manual_seed(0)
        g, model, *_ = built(name, toy(), device, node_dropout=0, **{rate: p})
        return model.train(training)(g)

    assert not torch.allclose(logits(0.5, True), logits(0.0, True))
    close(logits(0.5, False), logits(0.0, False))


def test_gpr_starts_as_appnp_and_spares_gamma_the_decay():
    propagation = pytest.importorskip("torch_geometric.nn").APPNP(3, 0.2)
    g = Inputs(toy())
    model = MODELS["gpr"](g, SHAPE)
    close(model(g), propagation(model.mlp(g), dense_of(g.graph.adj).nonzero().T))
    rest, gammas = model.parameter_groups()
    assert gammas == {"params": [model.gammas], "weight_decay": 0.0}
    assert {*rest["params"], model.gammas} == set(model.parameters())


def test_gcnii_equals_pygs_and_decays_its_layers_apart():
    nn = pytest.importorskip("torch_geometric.nn")
    g, model, x, a = built("gcnii", toy(), "cpu", layer_decay=0.25)
    h = start = linear(model.opening, x).relu()
    for number, weight in enumerate(model.weights, 1):
        layer = nn.GCN2Conv(10, alpha=0.2, theta=0.7, layer=number)
        layer.weight1.data = weight.data
        h = layer(h, start, a.nonzero().T).relu()
    close(model(g), linear(model.closing, h))
    ends, layers = model.parameter_groups()
    assert layers["weight_decay"] == 0.25 and {*ends["params"], *layers["params"]} == set(model.parameters())


@pytest.mark.parametrize("propagate", ["hidden", "features"])
@pytest.mark.parametrize("kind", KINDS)
def test_grands_loss_in_both_orders(device, kind, propagate):
    g, model, x, a = built("grand", toy(**KINDS[kind]), device, propagate=propagate)
    torch.manual_seed(1)
    masks = torch.full((60, 3, 1), 0.6, device=device).bernoulli().unbind(1)
    views = torch.stack([dense_grand(model, x, a, mask) for mask in masks])
    own = sum(F.cross_entropy(view[g.train], g.y_train) for view in views) / 3
    target = F.normalize(views.softmax(2).mean(0).detach() ** (1 / 0.3), p=1)
    wanted = own + 2 * (views.softmax(2) - target).square().sum() / (3 * 60)
    torch.manual_seed(1)
    same_with_gradients(model.loss(g), wanted, model.parameters())


@pytest.mark.parametrize("top", [1, 2, 4, 9])
@pytest.mark.parametrize("name", ["moe-gcn", "moe-sage"])
def test_graphmoes_noisy_gates_and_balance_loss(device, name, top):
    g, model, x, a = built(name, toy(), device, layers=2, moe_top=top)
    first, last = model.stack.layers
    torch.manual_seed(1)
    noise = torch.zeros(60, 4, device=device)
    noise[g.train] = torch.randn(4, len(g.train), device=device).T
    out, *totals = (
        array[g.train] for array in dense_mixture(last, convolution(first, x, a).relu(), a, noise)
    )
    balance = sum(array.sum(0).var() / array.sum(0).mean() ** 2 for array in totals)
    torch.manual_seed(1)
    same_with_gradients(model.loss(g), F.cross_entropy(out, g.y_train) + 3 * balance, model.parameters())


@pytest.mark.parametrize(("layers", "mixed"), [(1, [0]), (2, [1]), (3, [1]), (4, [1, 2])])
def test_which_layers_graphmoe_mixes(layers, mixed):
    model = MODELS["moe-gcn"](Inputs(toy()), replace(SHAPE, layers=layers, batch_norm=True))
    assert [n for n, layer in enumerate(model.stack.layers) if isinstance(layer, Mixture)] == mixed
    assert len(model.stack.norms) == layers - 1


@pytest.fixture
def peer(monkeypatch):
    """DeepRobust's preprocessing as plain Python: its loops need neither numba nor the other defences."""
    folder = Path(pytest.importorskip("deeprobust").__file__).parent
    monkeypatch.setitem(sys.modules, "numba", SimpleNamespace(njit=lambda function: function))
    monkeypatch.setitem(sys.modules, "deeprobust.graph.defense", SimpleNamespace(GCN=object))
    return runpy.run_path(str(folder / "graph" / "defense" / "gcn_preprocess.py"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("binary", [False, True])
def test_jaccard_deletes_deeprobusts_edges(peer, binary, dense, monkeypatch):
    monkeypatch.setattr(jaccard, "BLOCK", 50)
    graph = toy(edges=200, features=30)
    x = (graph.x > 0).astype(np.float32) if binary else graph.x
    upper = sp.triu(graph.adj, format="csr")
    drop = peer["dropedge_jaccard" if binary else "dropedge_cosine"]
    assert 20 < drop(upper.data, upper.indptr, upper.indices, x.toarray(), 0.25) < 180
    ours = jaccard.pruned(x.toarray() if dense else x, graph.adj, 0.25)
    assert (ours != upper + upper.T).nnz == 0 and ours.data.all()


def test_jaccard_judges_raw_features_and_each_graph_anew():
    binary = [replace(drawn, x=(drawn.x > 0).astype(np.float32)) for drawn in (toy(), toy(seed=1))]
    model, gcn = (MODELS[name](Inputs(binary[0]), SHAPE) for name in ("jaccard", "gcn"))
    gcn.load_state_dict(model.state_dict())
    for graph in binary:
        cleaned = replace(graph, adj=jaccard.pruned(graph.x, graph.adj, 0.2))
        close(model(Inputs(graph, normalise=True)), gcn(Inputs(cleaned, normalise=True)))


@pytest.mark.parametrize("name", [*NAMES, "adagcn"])
def test_general_settings_learn_the_synthetic_graph(name, tmp_path):
    graph = data.load("synthetic")
    given = {"model": name, "epochs": 30}
    s = presets.resolve(train_baseline.TRAINER, graph, "general", given, tmp_path).settings
    torch.manual_seed(0)
    g = Inputs(graph, normalise=s.normalise)
    model, _ = train_baseline.train(g, s)
    assert model.predict(g, g.val).right(g.y_val).mean() > 0.6  # of four classes


@pytest.mark.parametrize("name", ["gpr", "gcnii", "jaccard"])
def test_those_with_plain_cross_entropy_serve_mowst(name, trainer):
    flags = ["--strong", name, "--variant", "held-out", "--pretrain", "both", "--epochs", 20, "--json"]
    assert trainer(train_mowst, *flags).records[0]["val_acc"] > 50


@pytest.mark.parametrize("name", ["adagcn", "grand", "moe-gcn", "moe-sage"])
def test_the_others_serve_it_frozen(name, trainer):
    record = trainer(train_mowst, "--strong", name, "--variant", "star", "--epochs", 30, "--json").records[0]
    assert f'{name}.model="{name}"' in record["settings"]["expert_settings"] and record["val_acc"] > 50


@pytest.mark.parametrize(("name", "points"), [("gpr", 60), ("adagcn", 12), ("moe-gcn", 30), ("moe-sage", 30)])
def test_the_published_grids(name, points):
    start = train_baseline.Settings(model=name)
    assert (
        len(search_space.grid(search_space.read(ROOT / "paper" / "grid.toml", "baseline", name, start, {})))
        == points
    )
