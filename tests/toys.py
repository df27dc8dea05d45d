"""Small graphs and comparisons for the tests of the models and the trainers."""

import numpy as np
import scipy.sparse as sp
import torch

from data.graph import Graph, adjacency, feature_matrix
from engine.inputs import Inputs
from extensions.auto.reader import ExpertInputs, Reader

KINDS = {
    "sparse": {},
    "dense": {"dense": True},
    "sparse-directed": {"directed": True},
    "dense-directed": {"dense": True, "directed": True},
}


def toy(nodes=60, features=12, classes=3, edges=70, dense=False, directed=False, seed=0):
    """Learnable labels. The last two nodes are isolated, and with sparse features the last has none."""
    rng = np.random.default_rng(seed)
    y = np.arange(nodes) % classes
    on_topic = np.arange(features) % classes == y[:, None]
    if dense:
        x = rng.normal(size=(nodes, features)) + on_topic
    else:
        x = (rng.random((nodes, features)) < np.where(on_topic, 0.5, 0.15)) * rng.uniform(
            0.2, 1.2, on_topic.shape
        )
        x[-1] = 0
    adj = adjacency(*rng.integers(nodes - 2, size=(2, edges)), nodes, directed)
    train, val, test = (
        np.sort(part) for part in np.split(rng.permutation(nodes), [nodes // 3, 2 * nodes // 3])
    )
    graph = Graph(
        "toy", feature_matrix(x), adj, y, classes, train, val, test, directed=directed, synthetic=True
    )
    assert sp.issparse(graph.x) != dense
    return graph


def seen(graph, s, device="cpu"):
    """The graph as one of Auto's experts gets it."""
    g = Inputs(graph)
    signals = Reader(g, words=False).fit(g.graph)
    signals.reader.fit_signals(signals)
    return ExpertInputs(signals, device, s)


def dense_of(matrix, device="cpu"):
    return torch.tensor(
        matrix.toarray() if sp.issparse(matrix) else matrix, dtype=torch.float32, device=device
    )


def a_hat(adj):
    """D^-1/2 (A + I) D^-1/2 of a dense A."""
    loops = adj + torch.eye(len(adj), device=adj.device)
    root = torch.diag(loops.sum(1) ** -0.5)
    return root @ loops @ root


def shaken(model):
    """Biases start at zero and BatchNorm's gains at one, where a mistake in their use would not show."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def close(ours, theirs, tolerance=2e-5):
    """Relative to the largest entry, since a float32 sum is no better than that."""
    assert ours.shape == theirs.shape
    scale = max(1.0, theirs.abs().max().item()) if theirs.numel() else 1.0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def same_with_gradients(ours, theirs, parameters, tolerance=2e-5):
    """Two results agree, and so do their gradients along one random direction."""
    close(ours, theirs, tolerance)
    parameters, direction = [one for one in parameters if one.requires_grad], torch.randn_like(theirs)
    gradients = (
        torch.autograd.grad(out, parameters, direction, materialize_grads=True) for out in (ours, theirs)
    )
    pairs = list(zip(*gradients, strict=True))
    assert any(expected.abs().sum() > 0 for _, expected in pairs)
    largest = max(1.0, *(expected.abs().max().item() for _, expected in pairs))
    for found, expected in pairs:
        close(found / largest, expected / largest, tolerance)
