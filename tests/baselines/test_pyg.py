"""pyg:LAYER, from the flag to a prediction."""

import sys

import numpy as np
import pytest
import torch
from toys import KINDS, a_hat, close, dense_of, shaken, toy

import api
import predict
import train_baseline
import train_mowst
from baselines import MODELS, pyg
from engine import memory
from engine.inputs import Inputs

pytest.importorskip("torch_geometric")
BRIEF = "--epochs", 12, "--hidden", 8


@pytest.mark.parametrize("layer", pyg.ordinary_layers())
def test_every_layer_on_offer_trains_and_reloads(layer):
    g, s = Inputs(toy()), train_baseline.Settings(model=f"pyg:{layer}", hidden=8, epochs=2)
    model, _ = train_baseline.train(g, s)
    twin = train_baseline.build(g, s).eval()
    twin.load_state_dict(model.state_dict())
    assert model(g).shape == (g.nodes, g.classes) and model.embeddings(g).shape == (g.nodes, 8)
    close(twin(g, g.val), model(g)[g.val])


def test_the_usual_layers_are_on_offer():
    usual = {
        "GCNConv",
        "SAGEConv",
        "GATConv",
        "GATv2Conv",
        "GINConv",
        "TransformerConv",
        "ChebConv",
        "SGConv",
    }
    assert usual <= pyg.ordinary_layers().keys()


@pytest.mark.parametrize("kind", KINDS)
def test_edges_point_the_way_that_our_own_layers_read_them(kind):
    graph = toy(**KINDS[kind])
    g, adj = Inputs(graph), dense_of(graph.adj)
    model = shaken(train_baseline.build(g, train_baseline.Settings(model="pyg:GCNConv", layers=1))).eval()
    (layer,) = model.stack.layers
    close(model(g), a_hat(adj) @ dense_of(graph.x) @ layer.lin.weight.T + layer.bias)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (train_baseline, "--model pyg:GATv2Conv"),
        (train_mowst, "--strong pyg:GATv2Conv --rounds 1"),
        (train_mowst, "--strong pyg:TransformerConv --variant star"),
        (train_mowst, "--strong pyg:GINConv --variant held-out --folds 2"),
    ],
)
def test_training_checkpoint_and_prediction(trainer, tmp_path, script, flags):
    path = tmp_path / "model.pt"
    (record,) = trainer(script, *flags.split(), *BRIEF, "--json", "--save", path).records
    assert record["method"].endswith(flags.split()[1]) and record["test_acc"] > 40  # of four classes
    assert "routing" not in record["details"]["test"]
    run = api.load(path, "synthetic")
    right = run.prediction().right(torch.tensor(run.graph.y, device=run.g.device)).cpu().numpy()
    assert 100 * np.mean(right[run.graph.test]) == pytest.approx(record["test_acc"], abs=1e-3)


def test_routing_does_not_claim_that_no_edge_was_read(trainer, tmp_path, capsys):
    path, table = str(tmp_path / "model.pt"), tmp_path / "out.csv"
    trainer(train_mowst, "--strong", "pyg:GATv2Conv", "--variant", "joint", "--epochs", 1, "--save", path)
    flags = ["--dataset", "synthetic", "--csv", str(table), "--routing", "threshold", "--threshold", "1"]
    predict.main(["--checkpoint", path, *flags])
    printed = "".join(capsys.readouterr())
    assert "not counted" in printed and " 0 edges" not in printed and table.is_file()


@pytest.mark.parametrize(("script", "flag"), [(train_baseline, "--model"), (train_mowst, "--strong")])
@pytest.mark.parametrize(
    ("name", "advice"),
    [("pyg:GATV2Conv", "Did you mean pyg:GATv2Conv?"), ("pyg:RGCNConv", "SAGEConv"), ("pyg:", "SAGEConv"),
     ("GATv2Conv", "pyg:LAYER")],
)  # fmt: skip
def test_a_wrong_layer_gets_one_line_with_the_choices(trainer, script, flag, name, advice):
    (line,) = trainer(script, flag, name, status=1).err.splitlines()
    assert advice in line


@pytest.mark.parametrize(("script", "flag"), [(train_baseline, "--model"), (train_mowst, "--strong")])
def test_without_pyg_there_is_one_line_and_the_rest_works(trainer, monkeypatch, script, flag):
    monkeypatch.setitem(sys.modules, "torch_geometric.nn", None)
    monkeypatch.setattr(pyg, "ordinary_layers", pyg.ordinary_layers.__wrapped__)
    (line,) = trainer(script, flag, "pyg:GATv2Conv", status=1).err.splitlines()
    assert "pip install torch_geometric" in line
    assert trainer(script, flag, "sage", "--epochs", 1, "--json").records


def test_the_estimate_of_memory_counts_the_dense_features(monkeypatch):
    monkeypatch.setattr(memory, "ROOMY", 10**9)
    g, s = Inputs(toy(nodes=1000, features=1000, edges=10)), train_baseline.Settings()
    theirs, ours = (memory.estimate(g, [MODELS[name]], s, low=False) for name in ("pyg:GCNConv", "gcn"))
    assert theirs > ours + 0.3 * g.dense_x.nbytes
