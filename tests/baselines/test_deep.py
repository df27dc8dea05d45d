"""The deep residual GNN, against its equation with dense matrices."""

import pytest
import torch
import torch.nn.functional as F
from toys import KINDS, a_hat, close, dense_of, same_with_gradients, shaken, toy

import train_baseline
from engine.inputs import Inputs


def built(graph, device, **settings):
    g = Inputs(graph, device)
    return g, train_baseline.build(g, train_baseline.Settings(model="deep", hidden=8, **settings))


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_equation_and_its_gradients(kind, batch_norm, device):
    graph = toy(**KINDS[kind])
    g, model = built(graph, device, layers=3, dropout=0.0, batch_norm=batch_norm)
    shaken(model).train()

    h = (dense_of(graph.x, device) @ model.opening.weight + model.opening.bias).relu()
    for block in model.blocks:
        update = h @ block.own.weight + a_hat(dense_of(graph.adj, device)) @ h @ block.others.weight
        variance, mean = torch.var_mean(update + block.own.bias, 1 - batch_norm, correction=0, keepdim=True)
        standard = (update + block.own.bias - mean) / (variance + 1e-5).sqrt()
        h = h + F.relu(standard * block.norm.weight + block.norm.bias)
    expected = h @ model.closing.weight + model.closing.bias

    assert len(model.blocks) == 3
    close(model.embeddings(g), h, 1e-4)
    same_with_gradients(model(g, g.val), expected[g.val], model.parameters(), 1e-4)


def test_dropout_spares_the_skip(device):
    g, model = built(toy(), device, dropout=0.5)
    block, h = model.blocks[0], torch.rand(g.nodes, 8, device=device)
    whole, dropped = (block.train(mode)(h, g.operator()) - h for mode in (False, True))
    kept = dropped != 0
    close(dropped[kept], 2 * whole[kept])
    assert 0.35 < kept.sum() / (whole != 0).sum() < 0.65


def test_sixteen_layers_still_learn(device):
    g = Inputs(toy(300, edges=400, dense=True), device)
    s = train_baseline.Settings(model="deep", hidden=16, layers=16, epochs=30, dropout=0.2)
    model, _ = train_baseline.train(g, s)
    assert (model(g, g.val).argmax(1) == g.y_val).float().mean() > 0.7
