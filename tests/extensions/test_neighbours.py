"""The approximate search for DSKNN's neighbours, against the exact one."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from toys import close, toy

import checkpoints
import train_dagcn
import train_tutor
from engine import checkpoint, presets, runner
from engine.inputs import Inputs
from extensions import neighbours
from extensions.neighbours import approximate_neighbours
from train_dagcn import dsknn_graph, nearest_neighbours

TRAINERS = pytest.mark.parametrize(
    "trainer", [train_dagcn.TRAINER, train_tutor.TRAINER], ids=["dagcn", "tutor"]
)


def recall(x, x_bar=None, k=20):
    """The share of the neighbours found that are as similar as a node's k-th, so that ties do not count."""
    g = Inputs(toy(nodes=x.shape[0]))
    least = nearest_neighbours(x, x_bar, k, g)["cosines"].amin(1, keepdim=True)
    return (approximate_neighbours(x, x_bar, k, g)["cosines"] >= least - 1e-6).float().mean().item()


@pytest.mark.parametrize("k", [1, 5, 500])
@pytest.mark.parametrize("virtual", [False, True])
@pytest.mark.parametrize(("dense", "features"), [(True, 10), (True, 90), (False, 90)])
def test_with_every_node_a_candidate_it_is_exact(device, monkeypatch, dense, features, virtual, k):
    monkeypatch.setattr(neighbours, "BLOCK", 700)
    graph = toy(nodes=60, features=features, dense=dense)
    g, x_bar = Inputs(graph, device), torch.randn(60, 6, device=device) if virtual else None
    approximate, exact = (
        dsknn_graph(graph.x, x_bar, k, g, search) for search in (approximate_neighbours, nearest_neighbours)
    )
    close(torch.tensor(approximate.toarray()), torch.tensor(exact.toarray()))


def test_recall_on_real_words(real):
    assert recall(real("citeseer").x) > 0.9


def test_recall_where_a_few_nodes_resemble_all_others():
    rng = np.random.default_rng(0)
    x = rng.random((2500, 300)) < rng.random((2500, 1)) ** 2
    assert recall(x.astype(np.float32)) > 0.9


def test_recall_among_crowds_of_equal_rows():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 16), dtype=np.float32)
    x[:2000] = x[rng.integers(4, size=2000)]
    x[-300:] = 0
    assert recall(x) > 0.99


def test_recall_beside_one_unscaled_column():
    x = np.random.default_rng(0).standard_normal((600, 70), dtype=np.float32)
    x[:, 0] = 1000
    assert recall(x) > 0.9


def test_equal_rows_each_get_k_neighbours_other_than_themselves():
    x = np.ones((300, 3), np.float32)
    graph = dsknn_graph(x, None, 4, Inputs(toy(nodes=300)), approximate_neighbours)
    assert (np.diff(graph.indptr) == 4).all() and not graph.diagonal().any()


def test_it_repeats_on_any_number_of_threads(monkeypatch):
    graph = toy(nodes=1500, features=100, dense=True)
    first = approximate_neighbours(graph.x, None, 10, Inputs(graph))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.testing.assert_close(
        approximate_neighbours(graph.x, None, 10, Inputs(graph)), first, rtol=0, atol=0
    )


def test_sparse_features_stay_sparse():
    nodes, features = 1000, 200_000
    x = sp.random_array((nodes, features), density=1e-4, format="csr", dtype=np.float32, rng=0)
    g = Inputs(toy(nodes=nodes))
    tracemalloc.start()
    approximate_neighbours(x, None, 10, g)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < nodes * features / 4


@TRAINERS
@pytest.mark.parametrize("preset", ["general", "released"])
def test_presets_approximate_only_above_the_papers_sizes(trainer, preset):
    graphs = [toy(nodes=nodes, features=2, dense=True) for nodes in (34_493, presets.MANY_NODES)]
    assert [presets.resolve(trainer, graph, preset, {}).settings.approximate for graph in graphs] == [
        False,
        True,
    ]


@TRAINERS
def test_a_checkpoint_keeps_the_search_that_it_was_trained_with(trainer, monkeypatch, tmp_path):
    """One that was stored before the setting existed had the exact graph, however large."""
    monkeypatch.setattr(presets, "MANY_NODES", 10)
    monkeypatch.setattr(neighbours, "WIDTH", 2)  # so that the index misses neighbours
    graph, path = toy(nodes=400), tmp_path / "model.pt"
    brief = {"epochs": 2} | ({"cvae_steps": 2, "rank": 2} if trainer is train_dagcn.TRAINER else {})
    chosen = presets.resolve(trainer, graph, None, brief)
    run = runner.Run(trainer, graph, chosen, 0, runner.Options(tmp_path))
    assert run.record(lambda trained: checkpoint.save(path, trainer, trained, {}))["settings"]["approximate"]

    def logits(saved, settings):
        saved = replace(saved, record=saved.record | {"settings": settings})
        g, model = checkpoints.rebuild(saved, trainer, graph, torch.device("cpu"))
        return model(g)

    saved = checkpoints.read(path)
    stored = saved.record["settings"]
    older = logits(saved, {name: value for name, value in stored.items() if name != "approximate"})
    assert torch.equal(older, logits(saved, stored | {"approximate": False}))
    assert not torch.equal(older, logits(saved, stored))
