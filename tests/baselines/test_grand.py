"""GRAND with BatchNorm against dense equations. test_more_models.py has it without."""

import copy

import pytest
import torch
import torch.nn.functional as F
from toys import KINDS, a_hat, close, dense_of, same_with_gradients, shaken, toy

import train_baseline
from baselines import grand
from baselines.settings import BaselineSettings
from engine import ops
from engine.inputs import Inputs

SHAPE = {"hidden": 10, "hops": 3, "views": 3, "node_dropout": 0.4, "consistency": 2, "sharpening": 0.3}


def built(graph, device, **changes):
    """The inputs, the network, X and Ā."""
    g, a = Inputs(graph, device), a_hat(dense_of(graph.adj, device))
    net = grand.GRAND(g, BaselineSettings(**SHAPE | {"batch_norm": True, "dropout": 0} | changes))
    return g, shaken(net.to(device)), dense_of(graph.x, device), sum(map(a.matrix_power, range(4))) / 4


def drawn_masks(device, views=3):
    """The (N, 1) node masks that the network will draw next."""
    torch.manual_seed(1)
    masks = torch.full((60, views, 1), 0.6, device=device).bernoulli().unbind(1)
    torch.manual_seed(1)
    return masks


def normed(norm, h, moments=None):
    mean, variance = moments or (h.mean(0), h.var(0, correction=0))
    return (h - mean) / (variance + 1e-5).sqrt() * norm.weight + norm.bias


def authors_mlp(net, h, drop=lambda h, p: h):
    """Each layer is BatchNorm, dropout, linear, and a ReLU stands between two layers."""
    for index, (norm, layer) in enumerate(zip([net.input_norm, *net.mlp.norms], net.mlp.layers, strict=True)):
        moments = None if net.training else (norm.running_mean, norm.running_var)
        h = normed(norm, h.relu() if index else h, moments)
        h = drop(h, net.s.dropout if index else net.s.input_dropout) @ layer.weight + layer.bias
    return h


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_exact_order_has_the_authors_loss(device, monkeypatch, kind, layers):
    def drop(h, p, training=True):
        """Any fixed mask will do that follows the rate."""
        return h * (torch.arange(h.shape[-1], device=device) >= p * h.shape[-1]) / (1 - p)

    monkeypatch.setattr(ops, "dropout", drop)
    changes = {"propagate": "features", "layers": layers, "input_dropout": 0.25, "dropout": 0.5}
    g, net, x, a = built(toy(**KINDS[kind]), device, **changes)
    views = torch.stack([authors_mlp(net, a @ (mask * x), drop) for mask in drawn_masks(device)])
    own = sum(F.cross_entropy(view[g.train], g.y_train) for view in views) / 3
    target = F.normalize(views.softmax(2).mean(0).detach() ** (1 / 0.3), p=1)
    wanted = own + 2 * (views.softmax(2) - target).square().sum() / (3 * 60)
    same_with_gradients(net.loss(g), wanted, net.parameters(), 1e-4)


def test_training_on_some_rows_takes_the_statistics_of_all(device):
    g, net, x, a = built(toy(), device, propagate="features")
    wanted = authors_mlp(net, a @ (drawn_masks(device, 1)[0] * x))
    close(net(g, g.train), wanted[g.train])


@pytest.mark.parametrize("propagate", ["hidden", "features"])
@pytest.mark.parametrize("kind", KINDS)
def test_both_orders_predict_as_the_authors_network(device, kind, propagate):
    g, net, x, a = built(toy(**KINDS[kind]), device, propagate=propagate, input_dropout=0.5, dropout=0.5)
    net.loss(g)
    assert all(norm.running_mean.any() for norm in (net.input_norm, *net.mlp.norms))
    for rows in (None, g.val[:1], g.val):
        wanted = authors_mlp(net.eval(), a @ (0.6 * x))
        same_with_gradients(net(g, rows), wanted if rows is None else wanted[rows], net.parameters(), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_moments_are_those_of_training_views(device, monkeypatch, kind):
    monkeypatch.setattr(grand, "BLOCK", 5)
    g, net, x, a = built(toy(**KINDS[kind]), device)
    views = a @ (torch.full((2000, 60, 1), 0.6, device=device).bernoulli() * x)
    before = torch.get_rng_state()
    mean, variance = grand.moments(g, net.s)
    assert torch.equal(before, torch.get_rng_state())  # or a resumed run would differ
    close(mean, views.mean((0, 1)), 0.01)
    ratios = variance / views.var(1, correction=0).mean(0)
    assert 0.8 < ratios.mean() < 1.25 and ratios.min() > 0.5 and ratios.max() < 2  # one draw on 60 nodes


def test_the_fast_order_folds_those_moments_into_the_first_layer(device):
    g, net, x, a = built(toy(), device)
    first, moments = net.mlp.layers[0], grand.moments(g, net.s)
    z = torch.stack([normed(net.input_norm, a @ (mask * x), moments) for mask in drawn_masks(device)], 1)
    same_with_gradients(net.first_layer(g, 3), z @ first.weight + first.bias, net.parameters())


def test_its_noise_has_dropouts_mean_and_covariance(device):
    g, net, x, a = built(toy(), device, input_dropout=0.6, hidden=3)
    first, masks = net.mlp.layers[0], torch.stack(drawn_masks(device, 2), 1)
    with torch.no_grad():
        z = normed(
            net.input_norm, torch.einsum("ij,jv,jf->ivf", a, masks[..., 0], x), grand.moments(g, net.s)
        )
        noise = torch.stack([net.folded(g, masks / 4) for _ in range(1000)]) - (z @ first.weight + first.bias)
        blocks = 0.6 / 0.4 * torch.einsum("ivf,fj,fk->ivjk", z.square(), first.weight, first.weight)
    wanted = torch.block_diag(*blocks.flatten(0, 1))  # nothing between nodes, or between views
    noise, deviations = noise.flatten(1) / wanted.diag().sqrt(), wanted.diag().sqrt()
    assert noise.mean(0).abs().max() < 0.15 and abs(noise.square().mean() - 1) < 0.08
    close(noise.T @ noise / 1000, wanted / deviations / deviations[:, None], 0.25)


@pytest.mark.parametrize("propagate", ["hidden", "features"])
def test_weights_load_with_the_input_norm(device, propagate):
    g, net, x, a = built(toy(), device, propagate=propagate)
    holder = torch.nn.ModuleList([net])  # as in Mowst, where the names have a prefix
    fresh = copy.deepcopy(holder).eval()
    net.loss(g)
    weights = holder.eval().state_dict()
    fresh.load_state_dict(weights)
    close(fresh[0](g), net(g))
    with pytest.raises(RuntimeError, match="Missing"):
        fresh.load_state_dict(
            {name: weight for name, weight in weights.items() if "input_norm.bias" not in name}
        )


@pytest.mark.parametrize("propagate", ["hidden", "features"])
def test_it_stays_on_its_device(propagate):
    g = Inputs(toy(), "meta")
    s = BaselineSettings(batch_norm=True, input_dropout=0.5, propagate=propagate)
    net = grand.GRAND(g, s).to("meta")
    net.loss(g).backward()
    assert all(weight.grad.is_meta for weight in net.parameters())


@pytest.mark.parametrize("propagate", ["hidden", "features"])
def test_the_script_learns_the_synthetic_graph(trainer, propagate):
    flags = ["--model", "grand", "--batch-norm", "--propagate", propagate, "--epochs", 30, "--json"]
    assert trainer(train_baseline, *flags).records[0]["val_acc"] > 60  # of four classes
