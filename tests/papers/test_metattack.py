"""The factored gradients and the pruned search, against plain dense autograd and brute force."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import attacks
import flips
from attacks import Gradient, Surrogate
from data import synthetic
from engine.constraints import FlipConstraints

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def toy(nodes=50, features=30, labelled=12, seed=0):
    return replace(synthetic.small(nodes, 3, features, seed), train=np.arange(labelled))


def set_up(graph, dtype=np.float64, device="cpu"):
    known = attacks.attacker_data(graph, torch.device(device), dtype)
    weights = attacks.initial_weights(known, np.random.default_rng(0))
    surrogate = Surrogate(known, graph.adj)
    return surrogate, weights, surrogate.pseudo_labels(np.random.default_rng(1))


def dense_gradient(graph, weights, labels, share):
    """G + Gᵀ by the first section of attacks.py, in double precision."""
    x, train = attacks.attacker_data(graph, dtype=np.float64).dense()
    adj, weights = torch.tensor(graph.adj.toarray()).double(), [w.cpu().double() for w in weights]
    g = attacks.dense_meta_gradient(adj, x, weights, labels.cpu(), train, share)
    return g + g.T


def dense_approximation(graph, weights, labels):
    """A-Meta's definition for λ = 0.5, with everything left to autograd and torch's Adam."""
    x, train = attacks.attacker_data(graph, dtype=np.float64).dense()
    adj = torch.tensor(graph.adj.toarray(), dtype=torch.float64, requires_grad=True)
    looped = adj + torch.eye(graph.nodes)
    scale = looped.sum(1) ** -0.5
    a = scale[:, None] * looped * scale
    w = [part.cpu().clone().requires_grad_() for part in weights]
    total, adam = 0, torch.optim.Adam(w, lr=0.01)
    for _ in range(100):
        losses = F.cross_entropy(a @ a @ x @ w[0] @ w[1], labels.cpu(), reduction="none")
        loss_train = losses[train].mean()
        total += torch.autograd.grad((loss_train + losses[~train].mean()) / 2, adj, retain_graph=True)[0]
        w[0].grad, w[1].grad = torch.autograd.grad(loss_train, w, retain_graph=True)
        adam.step()
    return total + total.T


def assert_same(gradient, expected, graph, tolerance):
    limit = tolerance * expected.abs().max()
    assert (gradient.dense().cpu() - expected).abs().max() < limit
    assert np.array_equal(gradient.edges, np.triu(graph.adj.toarray()).nonzero())
    assert np.abs(gradient.on_edges - expected.numpy()[gradient.edges]).max() < limit


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize(
    "shape", [(50, 30, 12), (60, 12, 40), (90, 40, 50)], ids=["kernel", "factored kernel", "thin factors"]
)
def test_meta_gradient_equals_dense_autograd(shape, share, device):
    graph = toy(*shape)
    for dtype, tolerance in ((np.float32, 1e-5), (np.float64, 1e-11)):
        surrogate, weights, labels = set_up(graph, dtype, device)
        expected = dense_gradient(graph, weights, labels, share)
        assert_same(attacks.meta_gradient(surrogate, weights, labels, share), expected, graph, tolerance)


def test_meta_gradient_with_dense_features_and_an_isolated_node():
    graph = toy()
    cut = np.array([(0, j) for j in graph.adj[[0]].indices])
    graph = replace(flips.apply(graph, cut), x=np.random.default_rng(0).normal(size=(50, 8)).astype("f"))
    surrogate, weights, labels = set_up(graph)
    expected = dense_gradient(graph, weights, labels, 0)
    assert_same(attacks.meta_gradient(surrogate, weights, labels, 0), expected, graph, 1e-11)


@pytest.mark.parametrize("device", DEVICES)
def test_approximate_gradient_equals_dense_autograd(device):
    graph = toy()
    surrogate, weights, labels = set_up(graph, device=device)
    expected = dense_approximation(graph, weights, labels)
    assert_same(attacks.approximate_gradient(surrogate, weights, labels, 0.5), expected, graph, 1e-9)


def test_adam_with_dropout_and_decay_equals_torch():
    surrogate, weights, _ = set_up(graph := toy())
    masks = torch.tensor(2.0 * np.random.default_rng(0).integers(2, size=(5, 16, 12)))
    w1, w2 = (part.clone().requires_grad_() for part in weights)
    adam = torch.optim.Adam([w1, w2], lr=0.01, weight_decay=0.1)
    for w, mask in zip(surrogate.adam_path(weights, masks, 0.1), masks, strict=True):
        assert torch.allclose(w, w1 @ w2, rtol=0, atol=1e-10)
        adam.zero_grad()
        F.cross_entropy((surrogate.z @ w1 * mask.T) @ w2, torch.tensor(graph.y[:12])).backward()
        adam.step()


@pytest.mark.parametrize("rank", [3, 50, 200])
def test_thin_factors_find_the_rank(rank):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(300, rank, generator=generator) @ torch.randn(rank, 200, generator=generator)
    left, right = attacks.thin_factors(matrix)
    assert rank <= left.shape[1] <= rank + 10
    assert (left @ right.T - matrix).norm() < 5e-6 * matrix.norm()


@pytest.mark.parametrize("method", ["meta-self", "approx-self"])
def test_no_label_outside_the_training_nodes_is_used(method):
    graph = toy()
    other = replace(graph, y=np.r_[graph.y[:12], np.full(38, -1)])
    differentiate = attacks.meta_gradient if method == "meta-self" else attacks.approximate_gradient
    first, second = (differentiate(*set_up(one), 0).dense() for one in (graph, other))
    assert torch.equal(first, second) and first.abs().max() > 0


def after(graph, done, degree_test):
    constraints = FlipConstraints(graph.adj, degree_test)
    for pair in done.tolist():
        constraints.flip(tuple(pair))
    return constraints


def passes_degree_test(clean, attacked):
    def likelihood(degrees):
        degrees = degrees[degrees >= 2]
        n, s = len(degrees), np.log(degrees).sum()
        alpha = 1 + n / (s - n * np.log(1.5))
        return n * np.log(alpha) + n * alpha * np.log(2) + (alpha + 1) * s

    return 2 * (likelihood(clean) + likelihood(attacked) - likelihood(np.r_[clean, attacked])) < 0.004


def allowed_by_brute_force(graph, done, degree_test):
    adj = flips.apply(graph, done).adj.toarray().astype(int)
    allowed = np.zeros(adj.shape, dtype=bool)
    for i, j in zip(*np.triu_indices(len(adj), 1), strict=True):
        degree = adj.sum(1)
        degree[[i, j]] += 1 - 2 * adj[i, j]
        fine = degree[[i, j]].min() > 0 and not any({i, j} == set(pair) for pair in done.tolist())
        allowed[i, j] = allowed[j, i] = fine and (not degree_test or passes_degree_test(graph.degree, degree))
    return allowed


@given(seed=st.integers(0, 999), degree_test=st.booleans(), lean=st.sampled_from([-1, 0, 1]))
def test_the_search_finds_the_best_allowed_pair(seed, degree_test, lean):
    rng, graph = np.random.default_rng(seed), toy(30, seed=seed)
    done = rng.permutation(30)[:6].reshape(3, 2)
    constraints = after(graph, done, degree_test)
    edges = np.triu(constraints.adj().toarray()).nonzero()
    left, right = torch.tensor(rng.standard_t(2, (2, 30, 3)))  # heavy tails, so that the bounds do prune
    gradient = Gradient(left, right, torch.tensor(rng.normal(20 * lean, 1, 30)), edges, np.empty(0))
    dense = gradient.dense().numpy()
    pair = attacks.best_flip(replace(gradient, on_edges=dense[edges]), constraints)

    allowed = allowed_by_brute_force(graph, done, degree_test)
    scores = np.where(allowed, dense * (1 - 2 * constraints.adj().toarray()), -np.inf)
    assert (pair is None and not allowed.any()) or (allowed[pair] and scores[pair] == scores.max())


def test_the_rules_equal_brute_force_and_each_one_bites():
    graph = toy(40, seed=3)
    node = np.flatnonzero(graph.degree == 2)[0]  # which keeps one neighbour, and must not lose it
    done = np.array([(node, graph.adj[[node]].indices[0]), (0, 20)])
    i, j = np.indices((40, 40)).reshape(2, -1)
    counts = []
    for degree_test in (False, True):
        constraints = after(graph, done, degree_test)
        allowed = constraints.may_remove(i, j) | constraints.may_add(i, j)
        assert (allowed == allowed_by_brute_force(graph, done, degree_test).ravel()).all()
        counts.append(allowed.sum())
    assert 0 < counts[1] < counts[0] < 40 * 39 - 2 * len(done)


def test_the_search_is_exact_on_cora(real):
    graph = real("cora-lcc")
    constraints = FlipConstraints(graph.adj)
    surrogate, weights, labels = set_up(graph, np.float32)
    for _ in range(3):
        gradient = attacks.meta_gradient(Surrogate(surrogate.known, constraints.adj()), weights, labels, 0)
        scores = gradient.dense().numpy() * (1 - 2 * constraints.adj().toarray())
        np.fill_diagonal(scores, 0)
        i, j = flips.as_array(constraints.history).T
        scores[i, j] = scores[j, i] = 0
        constraints.flip(pair := attacks.best_flip(gradient, constraints))
        assert scores[pair] == scores.max()
