"""Every network against its dense formula and against PyG, and `model(g, rows)` against the full pass."""

import gc
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from toys import KINDS, a_hat, close, dense_of, same_with_gradients, shaken, toy
from watch import Largest

from baselines import MODELS
from baselines.settings import BaselineSettings
from common.errors import UserError
from data.graph import listed_edges
from engine.inputs import Inputs
from engine.network import require_weights_read

NAMES = ["mlp", "gcn", "sage", "sgc", "gat", "gin", "appnp"]
# Widths go 12, 20, 20, 3, so that both orders of P h W and both CPU kernels are used.
SHAPE = {"hidden": 20, "layers": 3, "dropout": 0.0, "heads": 4, "output_heads": 2, "hops": 3, "alpha": 0.2}


def built(name, graph, device, **changes):
    g = Inputs(graph, device)
    return g, shaken(MODELS[name](g, BaselineSettings(**SHAPE | changes)).to(device))


def stacked(stack, h, layer_of):
    for index, layer in enumerate(stack.layers):
        if index and isinstance(stack.norms[0], torch.nn.BatchNorm1d):
            norm = stack.norms[index - 1]
            h = (h - h.mean(0)) / (h.var(0, correction=0) + norm.eps).sqrt() * norm.weight + norm.bias
        h = layer_of(layer, h.relu() if index else h)
    return h


def linear(layer, h):
    return h @ layer.weight + (0 if layer.bias is None else layer.bias)


def by_formula(name, model, x, a):
    hat, loops = a_hat(a), a + torch.eye(len(a), device=a.device)
    mean = a / a.sum(1, keepdim=True).clamp_min(1e-9)
    if name == "sgc":
        return linear(model.linear, hat.matrix_power(SHAPE["layers"]) @ x)
    if name == "appnp":
        z = h = stacked(model.mlp.stack, x, linear)
        for _ in range(SHAPE["hops"]):
            z = (1 - SHAPE["alpha"]) * hat @ z + SHAPE["alpha"] * h
        return z
    if name == "gat":
        for layer in model.layers:
            heads, last = [], layer is model.layers[-1]
            for h, u, v in zip((x @ layer.weight).chunk(layer.heads, 1), layer.u, layer.v, strict=True):
                scores = F.leaky_relu((h @ u)[:, None] + (h @ v)[None], 0.2)
                heads.append(scores.masked_fill(loops == 0, -torch.inf).softmax(1) @ h)
            x = torch.stack(heads).mean(0) + layer.bias if last else F.elu(torch.cat(heads, 1) + layer.bias)
        return x
    layers = {
        "mlp": linear,
        "gcn": lambda layer, h: linear(layer, hat @ h),
        "sage": lambda layer, h: h @ layer.own + linear(layer, mean @ h),
        "gin": lambda layer, h: stacked(layer.mlp, loops @ h, linear),
    }
    return stacked(model.stack, x, layers[name])


def by_pyg(name, model, x, edges):
    """PyG's layers, run with our parameters, so that gradients arrive at the same tensors."""
    nn = pytest.importorskip("torch_geometric.nn", reason="PyG, the peer, is in requirements-dev.txt")

    def call(conv, h, parameters):
        assert parameters.keys() == dict(conv.named_parameters()).keys()
        return functional_call(conv.to(h.device), parameters, (h, edges))

    def gcn(layer, h):
        return call(nn.GCNConv(*layer.weight.shape), h, {"lin.weight": layer.weight.T, "bias": layer.bias})

    def sage(layer, h):
        parameters = {"lin_l.weight": layer.weight.T, "lin_l.bias": layer.bias, "lin_r.weight": layer.own.T}
        return call(nn.SAGEConv(*layer.weight.shape), h, parameters)

    def gin(layer, h):
        return call(nn.GINConv(lambda summed: stacked(layer.mlp, summed, linear)), h, {})

    def gat(layer, h, concat):
        conv = nn.GATConv(h.shape[1], layer.u.shape[1], layer.heads, concat)
        attention = {"att_dst": layer.u[None], "att_src": layer.v[None]}
        return call(conv, h, {"lin.weight": layer.weight.T, "bias": layer.bias, **attention})

    if name == "sgc":
        conv = nn.SGConv(*model.linear.weight.shape, K=SHAPE["layers"])
        return call(conv, x, {"lin.weight": model.linear.weight.T, "lin.bias": model.linear.bias})
    if name == "appnp":
        return call(nn.APPNP(SHAPE["hops"], SHAPE["alpha"]), stacked(model.mlp.stack, x, linear), {})
    if name == "gat":
        for layer in model.layers[:-1]:
            x = F.elu(gat(layer, x, True))
        return gat(model.layers[-1], x, False)
    return stacked(model.stack, x, {"gcn": gcn, "sage": sage, "gin": gin}[name])


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NAMES)
def test_dense_formula(device, name, kind, batch_norm):
    graph = toy(**KINDS[kind])
    g, model = built(name, graph, device, batch_norm=batch_norm)
    expected = by_formula(name, model, dense_of(graph.x, device), dense_of(graph.adj, device))
    same_with_gradients(model(g), expected, model.parameters(), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NAMES[1:])
def test_pyg(device, name, kind):
    graph = toy(**KINDS[kind])
    g, model = built(name, graph, device)
    edges = dense_of(graph.adj, device).nonzero().T.flip(0)  # a row hears from its columns
    same_with_gradients(model(g), by_pyg(name, model, dense_of(graph.x, device), edges), model.parameters())


@pytest.mark.parametrize("mode", ["train", "eval", "batch-norm"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NAMES)
def test_some_rows_equal_the_full_pass(device, name, kind, mode):
    g, model = built(name, toy(**KINDS[kind]), device, batch_norm=mode != "train")
    # An MLP's batch is the rows that it is given, as the next test shows.
    model.train(mode == "train" or (mode == "batch-norm" and name != "mlp"))
    for rows in ([7], [59, 3, 30, 3], range(0, 60, 3), range(59, -1, -1)):
        rows = torch.tensor(rows, device=device)
        for _ in range(2):  # the second time from what `g` kept
            same_with_gradients(model(g, rows), model(g)[rows], model.parameters(), 1e-4)


def with_weights(graph, low=0.1):
    target, source = graph.adj.nonzero()
    weights = np.random.default_rng(0).uniform(low, 3, len(source))
    return replace(graph, listed_edges=listed_edges(source, target, graph.adj, weights))


@pytest.mark.parametrize("kind", ["sparse", "dense-directed"])
@pytest.mark.parametrize("name", ["gcn", "sage", "gin"])
def test_the_edges_weights_count_only_if_asked_for(device, name, kind):
    graph = with_weights(toy(**KINDS[kind]))
    for weighted, adj in ((True, graph.weighted_adj), (False, graph.adj)):
        g, model = built(name, graph, device, weighted=weighted)
        expected = by_formula(name, model, dense_of(graph.x, device), dense_of(adj, device))
        same_with_gradients(model(g), expected, model.parameters(), 1e-4)
        close(model(g, g.val), expected[g.val], 1e-4)
    close(dense_of(graph.weighted_adj, device)[tuple(g.edge_index.flip(0))], g.edge_weight)


def test_weights_that_are_missing_negative_or_unread_are_refused():
    for graph, message in ((toy(), "have none"), (with_weights(toy(), low=-3), "at least 0")):
        g, model = built("gcn", graph, "cpu", weighted=True)
        with pytest.raises(UserError, match=message):
            model(g)
    require_weights_read({name: MODELS[name] for name in ("mlp", "gcn")})
    for names in (["mlp"], ["gcn", "gat"]):
        with pytest.raises(UserError, match=f"{names[-1]} cannot use"):
            require_weights_read({name: MODELS[name] for name in names})


def test_an_mlp_normalises_over_its_own_rows(device):
    graph = toy()
    g, model = built("mlp", graph, device, batch_norm=True)
    close(model(g, g.train), stacked(model.stack, dense_of(graph.x, device)[g.train], linear))


def test_a_receptive_field_is_cut_out_and_then_forgotten():
    graph = toy(dense=True)
    g, rows = Inputs(graph), torch.tensor([7])
    x, hops = g.receptive_field("gcn", rows, 2)
    reached = a_hat(dense_of(graph.adj)).matrix_power(2)[7] > 0
    assert reached.sum() < 30 and torch.equal(x, g.x[reached]) and hops[-1].matrix.shape[0] == 1
    MODELS["gcn"](g, BaselineSettings())(g, rows)
    del x, hops, rows
    gc.collect()
    assert list(g.kept) == [id(None)]


@pytest.mark.parametrize("name", NAMES)
def test_models_sharing_a_graph_do_not_share_results(device, name):
    graph = toy(dense=True)
    g, model = built(name, graph, device)
    for other in NAMES:
        MODELS[other](g, BaselineSettings(layers=1)).to(device)(g)
    close(model(g), model(Inputs(graph, device)))


@pytest.mark.parametrize("name", NAMES)
def test_a_graph_without_edges(device, name):
    graph = toy(edges=0)
    g, model = built(name, graph, device)
    expected = by_formula(name, model, dense_of(graph.x, device), dense_of(graph.adj, device))
    same_with_gradients(model(g, g.train), expected[g.train], model.parameters())


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("name", "where"),
    [(name, where) for name in NAMES if name != "sgc" for where in ("dropout", "input_dropout")]
    + [("gat", "edge_dropout"), ("appnp", "edge_dropout")],
)
def test_dropout_acts_in_training_only(device, name, where, dense):
    g, model = built(name, toy(dense=dense), device, **{where: 0.5})
    before = deepcopy(model).eval()(g)
    assert not torch.allclose(model(g), model(g), atol=1e-5)
    close(model.eval()(g), before, 1e-6)  # a GPU adds in no fixed order


@pytest.mark.parametrize("name", NAMES[1:])
def test_no_array_of_edges_by_width(device, name):
    graph = toy(nodes=200, edges=5000, dense=True)
    g, model = built(name, graph, device, hidden=64, heads=2, dropout=0.5, edge_dropout=0.5)
    with Largest() as largest:
        model.loss(g).backward()
    assert 200 * 12 <= largest.entries <= 2 * (graph.adj.nnz + 200) + 8  # a number for each edge and head


@pytest.mark.parametrize("dense", [False, True])
def test_normalised_features(dense):
    graph = toy(dense=dense)
    x, ours = dense_of(graph.x), Inputs(graph, normalise=True).x
    close(ours if dense else ours.dense(), F.normalize(x, p=1))
    close(dense_of(graph.x), x)


def test_gat_refuses_a_width_that_its_heads_cannot_share():
    with pytest.raises(UserError, match="--heads 3"):
        built("gat", toy(), "cpu", heads=3)
