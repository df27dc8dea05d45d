"""api.py against the command line, and the notebook that is built on it."""

import os
import sys

import networkx
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from methods import numbers

import api
import data
import predict
import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from common import runs

EXAMPLE = ROOT / "example"
CASES = {
    "gcn": (train_baseline, {}),
    "mowst": (train_mowst, {"rounds": 2}),
    "dagcn": (train_dagcn, {"cvae_steps": 3, "cvae_hidden": 8}),
    "tutor": (train_tutor, {}),
}


def pyg_data(graph):
    Data = pytest.importorskip("torch_geometric.data").Data
    masks = {
        f"{part}_mask": torch.from_numpy(np.isin(np.arange(graph.nodes), getattr(graph, part)))
        for part in ("train", "val", "test")
    }
    edges = torch.tensor(np.stack(graph.adj.nonzero())).long()
    return Data(x=torch.tensor(graph.x.toarray()), edge_index=edges, y=torch.tensor(graph.y), **masks)


@pytest.mark.parametrize("method", CASES)
def test_a_run_equals_the_command_lines(method, trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)  # only a CPU repeats a run to the last digit
    script, settings = CASES[method]
    flags = [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]
    typed = ["--dataset", EXAMPLE, "--first-seed", 1, "--epochs", 6, "--json", "--save", tmp_path / "cli.pt"]
    (record,) = trainer(script, *typed, *flags).records
    predict.main(f"--checkpoint {tmp_path}/cli.pt --dataset {EXAMPLE} --csv {tmp_path}/cli.csv".split())

    run = api.fit(method, EXAMPLE, seed=1, epochs=6, **settings)
    assert numbers(run.record) == numbers(record)
    pd.testing.assert_frame_equal(run.predictions(), pd.read_csv(tmp_path / "cli.csv"), check_dtype=False)
    p = run.probabilities()
    np.testing.assert_allclose(p.sum(1), 1, atol=1e-5)
    assert [run.graph.label_names[c] for c in p.argmax(1)] == list(run.predictions().prediction)
    assert len(run.embeddings()) == run.graph.nodes and run.embeddings().shape[1] > run.graph.classes

    run.save(tmp_path / "api.pt")
    api.load(tmp_path / "api.pt", EXAMPLE).save(tmp_path / "again.pt")
    for file in ("cli.pt", "again.pt"):
        np.testing.assert_allclose(api.load(tmp_path / file, EXAMPLE).probabilities(), p, atol=1e-6)


def test_a_name_a_graph_and_a_pyg_data_give_one_model(tmp_path):
    graph = data.load("synthetic", 2)
    sources = ["synthetic", graph, pyg_data(graph)]
    fitted = [api.fit("sage", source, seed=2, epochs=5) for source in sources]
    for source, run in zip(sources, fitted, strict=True):
        np.testing.assert_allclose(run.probabilities(), fitted[0].probabilities(), atol=1e-5)
        run.save(tmp_path / "model.pt")
        np.testing.assert_allclose(
            api.load(tmp_path / "model.pt", source).probabilities(), run.probabilities(), atol=1e-6
        )


def test_dataframes_and_networkx_give_the_model_of_the_files():
    nodes, edges = (pd.read_csv(EXAMPLE / f"{name}.csv") for name in ("nodes", "edges"))
    network = networkx.Graph()
    network.add_nodes_from((node, row.dropna().to_dict()) for node, row in nodes.set_index("id").iterrows())
    network.add_edges_from(edges.to_numpy())
    expected, *others = (api.fit("gcn", graph, epochs=3) for graph in (EXAMPLE, (nodes, edges), network))
    for run in others:
        pd.testing.assert_frame_equal(run.predictions(), expected.predictions())


def test_flags_for_reading_are_keywords_too():
    whole, fewer = (api.fit("mlp", EXAMPLE, epochs=1, **given) for given in ({}, {"drop": ["region"]}))
    assert fewer.graph.features == data.load(EXAMPLE, drop=["region"]).features < whole.graph.features
    with pytest.raises(api.UserError, match="read already"):
        api.fit("mlp", whole.graph, drop=["region"])


def test_only_out_stores_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr("common.files.runs_dir", lambda: tmp_path / "usual")
    api.fit("mlp", "synthetic", epochs=2)
    assert not (tmp_path / "usual").exists()
    run = api.fit("mowst-star", "synthetic", strong="sage", epochs=np.int64(2), test=False, out=tmp_path)
    assert list(runs.read_all(tmp_path)) == [run.record]
    assert run.record["method"] == "mowst-star-sage" and run.record["test_acc"] is None
    assert "mean confidence" in repr(run)


@pytest.mark.parametrize(
    ("method", "graph", "given", "match"),
    [
        ("mwost", "synthetic", {}, "no method 'mwost'. Choose from mowst, .*gcn"),
        ("gcn", "synthetic", {"epoch": 2}, "Did you mean epochs"),
        ("gcn", "synthetic", {"optimiser": "sgd"}, "one of adam, adamw"),
        ("gcn", "synthetic", {"preset": "best"}, "Choose from released"),
        ("gcn", "synthetic", {"model": "mlp"}, "already sets model"),
        ("gcn", "synthetic", {"seed": -1}, "whole number"),
        ("gcn", "synthetic", {"device": "tpu"}, "no device"),
        ("gcn", "corra", {}, "Did you mean cora"),
        ("gcn", 7, {}, "cannot make a graph"),
    ],
)
def test_mistakes_name_the_cause(method, graph, given, match):
    with pytest.raises(api.UserError, match=match):
        api.fit(method, graph, **given)


def test_the_notebook_runs(monkeypatch):
    pytest.importorskip("torch_geometric")
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "notebooks" / "tour.ipynb", 4)
    nbclient.execute(notebook, cwd=str(ROOT / "notebooks"), timeout=300)
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output for output in outputs)
    assert "'dagcn'" in outputs[-1]["text/plain"]
