"""Users' graphs: encodings, splits, the summary, the cache, the limits, arrays and the scripts."""

import argparse
import gzip
import io
import json
import os
import re
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from own_files import EDGES, NODES, assert_same, dense, refusal, table, write

import data
from common.errors import UserError
from data import own, snapshot
from data.own import limits, tables

EXAMPLE = Path(__file__).resolve().parents[2] / "example"
X = np.arange(24, dtype=np.float32).reshape(12, 2)
Y = np.arange(12) % 2
ARCS = np.array([[0, 1, 2, 2, 5], [1, 0, 3, 3, 5]])


@pytest.fixture(autouse=True)
def fresh_process():
    own.recent.clear()
    own.summarised.clear()


@pytest.fixture
def parses(monkeypatch):
    calls, read = [], tables.build
    monkeypatch.setattr(tables, "build", lambda *arguments: calls.append(1) or read(*arguments))
    return calls


def stored(graph):
    return json.loads(json.dumps(graph.encoding, allow_nan=False))


def save_npz(path, **changes):
    arrays = {"node_features": X, "node_labels": Y, "edges": ARCS.T} | changes
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return path


# A checkpoint's encoding.


def test_new_nodes_leave_the_old_features_alone(tmp_path, capsys):
    trained = data.load(write(tmp_path / "old"))
    assert stored(trained) == trained.encoding
    nodes = NODES.replace("\n", "\nnew,ant,,9e6,,Aachen,2030-01-01,no\n", 1)
    later = data.load(write(tmp_path / "new", nodes), encoding=stored(trained), for_prediction=True)
    np.testing.assert_array_equal(dense(later.x)[1:], dense(trained.x))
    assert dense(later.x)[0, [0, 1, 2, 5, 6]].tolist() == [0] * 5 and 6 < later.x[0, 3] < 9
    assert later.y.tolist() == [-1, *trained.y] and later.label_names == trained.label_names
    assert later.encoding == trained.encoding
    assert re.search("never saw.*'Aachen'", capsys.readouterr().err)
    assert "line 2, column 'label': 'ant' is not one of" in refusal(
        tmp_path / "new", encoding=stored(trained)
    )


def test_ids_as_features_survive_new_nodes(tmp_path):
    trained = data.load(write(tmp_path, table()), missing=["NA"])
    later = data.load(write(tmp_path, table() + "new,\n"), encoding=stored(trained))
    np.testing.assert_array_equal(dense(later.x), [*dense(trained.x), [0] * 7])
    assert later.x.sum() == 7


def test_a_split_that_cannot_train_is_dropped_for_prediction(tmp_path):
    folder = write(tmp_path, re.sub("(cat|dog),test", ",test", NODES))
    assert "empty test set" in refusal(folder)
    assert not len(data.load(folder, for_prediction=True).test)
    assert data.load(write(tmp_path), drop=["split"]).split == "stratified"


def test_prediction_needs_no_labels_split_or_flags(tmp_path):
    options = {"id_column": "key", "drop": ["b"], "categorical": ["a"], "directed": True}
    nodes = table(a=[1, 2] * 3 + [1], b=range(7)).replace("id,", "key,")
    trained = data.load(write(tmp_path, nodes), **options)
    bare = re.sub(r"(?m)^(.*?),.*?,(.*?),.*$", r"\1,\2", nodes)
    later = data.load(write(tmp_path, bare), encoding=stored(trained), for_prediction=True)
    assert later.content_hash == trained.content_hash and later.label_names == ("a", "b")
    assert (later.y == -1).all() and not len(later.train)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("income", "wage", "differ from the checkpoint's, which also needs 'income'"),
        ("\n", ",more\n", "differ from the checkpoint's, which was trained without 'more'. Say --drop more"),
        ("income,score,city", "city,score,income", "line 2, column 'income': 'Zürich' is not a plain number"),
        ("false", "maybe", "line 3, column 'member': 'maybe' is neither true nor false"),
        (",(Zürich|Paris|New York)", ",Oslo", "column 'city' holds 'Oslo', but held 'New York'"),
    ],
)
def test_other_features_are_refused(tmp_path, old, new, message):
    encoding = stored(data.load(write(tmp_path)))
    assert message in refusal(
        write(tmp_path, re.sub(old, new, NODES)), encoding=encoding, for_prediction=True
    )


def test_the_encoding_of_arrays(tmp_path):
    path = tmp_path / "graph.npz"
    encoding = stored(data.load(save_npz(path, node_labels=np.arange(12) % 3)))
    later = data.load(save_npz(path, node_labels=2 * Y), encoding=encoding)
    assert later.y.tolist() == (2 * Y).tolist() and later.classes == 3
    bare = data.load(save_npz(path, node_labels=None), encoding=encoding, for_prediction=True)
    assert bare.content_hash == later.content_hash and (bare.y == -1).all() and bare.classes == 3
    assert "has 1 a node, and the model takes 2" in refusal(
        save_npz(path, node_features=X[:, :1]), encoding=encoding
    )
    assert "came from arrays" in refusal(write(tmp_path), encoding=encoding)
    assert "version 99" in refusal(path, encoding=encoding | {"version": 99})


# Splits, names and the summary.


def test_the_drawn_split_is_stratified_and_seeded():
    graph = data.load(EXAMPLE, seed=1)
    assert graph.split == "stratified" and graph.synthetic
    assert np.bincount(graph.y[graph.train]).tolist() == (np.bincount(graph.y[graph.y >= 0]) // 2).tolist()
    assert sorted([*graph.train, *graph.val, *graph.test]) == np.flatnonzero(graph.y >= 0).tolist()
    assert graph.task_hash == data.load(EXAMPLE, seed=1).task_hash != data.load(EXAMPLE, seed=2).task_hash


def test_an_exported_split_is_safe_and_reads_back(tmp_path):
    nodes = table(id=["=1+1", "'=1+1", "007", "7", "-5", "@a", "g"])
    drawn = data.load(write(tmp_path / "graph", nodes, "source,target\n=1+1,7"), seed=3)
    own.export_split(drawn, path := tmp_path / "split.csv")
    assert path.read_text().startswith("id,split\n'=1+1,")
    assert_same(data.load(tmp_path / "graph", seed=4, split_file=str(path)), drawn)
    assert "--split-file: there is no file" in refusal(tmp_path / "graph", split_file=str(tmp_path))
    assert "Use one of them" in refusal(tmp_path / "graph", split="fractional", split_file=str(path))
    path.write_text("id,split\n7,train\n8,val\n")
    assert "split.csv, line 3, column 'id': '8' is not a node" in refusal(
        tmp_path / "graph", split_file=str(path)
    )


def test_many_seeds_parse_once_and_print_one_summary(tmp_path, parses, capsys):
    for seed in range(3):
        data.load(write(tmp_path / "pets"), seed)
    out, summary = capsys.readouterr()
    assert len(parses) == 1 and not out
    assert summary.splitlines() == [
        "pets: 7 nodes, 4 undirected edges, 7 features, 2 classes",
        "  isolated nodes: 1; unlabelled nodes: 1; edge homophily: 0.33",
        "  classes: 'cat' 3, 'dog' 3",
        "  edges: 7 listed, 1 self-loops dropped, 1 duplicates merged, 1 merged with their reverse, "
        "3 symmetrised (see --directed)",
        "  numbers: 'income', 'score'",
        "  true or false: 'member'",
        "  dates, as days: 'joined'",
        "  one-hot: 'city'",
        "  gaps filled (numbers by the mean, categories by 0): 2 in 'city', 'income'",
        "  split: 2 train, 2 val, 2 test (from nodes.csv, column 'split')",
    ]


def test_graphs_of_one_name_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(own, "WORTH_KEEPING", 0)
    first = data.load(folder := write(tmp_path / "a" / "g"))
    other = data.load(write(tmp_path / "b" / "g", edges=EDGES.replace("g,7", "f,7")))
    assert first.name == other.name == "g" and first.content_hash != other.content_hash
    data.load(folder)
    before = (folder / "edges.csv").stat()
    shutil.copy(tmp_path / "b/g/edges.csv", folder)  # the same path, size and date
    os.utime(folder / "edges.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert data.load(folder).content_hash == other.content_hash
    monkeypatch.chdir(write(tmp_path / "cora"))
    assert data.load(".").name == "cora-own"


def test_flags_become_keywords():
    own.add_flags(parser := argparse.ArgumentParser())
    assert own.options(parser.parse_args([])) == {}
    args = parser.parse_args(["--drop", "age", "--drop", "device", "--unlabelled", "-1", "--directed"])
    assert own.options(args) == {"drop": ["age", "device"], "unlabelled": ["-1"], "directed": True}
    assert data.load(EXAMPLE, **own.options(args)).features == 7


# The cache.


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Load as a new process would."""
    monkeypatch.setattr(own, "WORTH_KEEPING", 0)
    return lambda **options: own.recent.clear() or data.load(write(tmp_path / "graph"), **options)


def test_the_cache_is_keyed_by_options_and_all_the_reading_code(cached, parses, monkeypatch, tmp_path):
    first, again = cached(), cached()
    assert_same(first, again)
    assert first.encoding == again.encoding and len(parses) == 1
    assert cached(drop=["city"]).features == 4 and cached(directed=True).directed and len(parses) == 3
    for copy, edit, parsed in (("same", "", 3), ("edited", "# an edit\n", 4)):
        monkeypatch.setattr(snapshot, "READERS", shutil.copytree(snapshot.READERS, tmp_path / copy))
        with (snapshot.READERS / "own" / "features.py").open("a") as file:
            file.write(edit)
        cached()
        assert len(parses) == parsed


def test_a_damaged_entry_is_never_trusted(cached, parses, tmp_path):
    sound = cached()
    (path,) = tmp_path.glob("cache/own/*.npz")
    whole = path.read_bytes()
    spots = range(0, len(whole), len(whole) // 15)
    for content in [
        b"",
        whole[:-9],
        *(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in spots),
    ]:
        path.write_bytes(content)
        graph = cached()
        assert_same(graph, sound)
        assert graph.encoding == sound.encoding
    repaired = len(parses)
    cached()
    assert len(parses) == repaired > 8


def test_a_cache_that_cannot_be_written_only_costs_time(cached, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert cached().nodes == cached().nodes == 7


def test_old_entries_are_removed(cached, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "ENTRIES", 2)
    for name in ("city", "score", "income"):
        cached(drop=[name])
    assert len(list(tmp_path.glob("cache/own/*"))) == 2


def test_a_file_that_changes_during_the_load_is_not_kept(tmp_path, monkeypatch):
    read = tables.build
    monkeypatch.setattr(tables, "build", lambda *given: write(tmp_path, edges=EDGES + "f,g") and read(*given))
    assert "changed while it was being read" in refusal(write(tmp_path))


# Limits.


@pytest.mark.parametrize(
    "what, limit",
    {
        "nodes": 6,
        "edges": 6,
        "features": 6,
        "columns": 7,
        "classes": 1,
        "bytes": 99,
        "characters on a line": 30,
    }.items(),
)
def test_each_limit(tmp_path, monkeypatch, what, limit):
    monkeypatch.setitem(limits.LIMITS, what, limit)
    assert f"more than {limit} {what}, which is the limit" in refusal(write(tmp_path))


def test_compression_bombs(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ANY_RATIO_UP_TO", 1 << 20)
    bomb = gzip.compress(b"1,2\n" * (1 << 21)) * 12 + b"never reached"
    assert "compression bomb" in refusal(write(tmp_path / "csv", edges=bomb))
    (tmp_path / "ogb/raw").mkdir(parents=True)
    (tmp_path / "ogb/raw/edge.csv.gz").write_bytes(bomb)
    assert "compression bomb" in refusal(tmp_path / "ogb")
    np.savez_compressed(tmp_path / "zeros.npz", edges=np.zeros((1 << 19, 2)))
    assert "compression bomb" in refusal(tmp_path / "zeros.npz")


def test_an_array_cannot_claim_more_than_it_holds(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)}
    )
    with zipfile.ZipFile(save_npz(tmp_path / "graph.npz", node_features=None), "a") as archive:
        archive.writestr("node_features.npy", header.getvalue())
    assert "node_features.npy is too short for its shape" in refusal(tmp_path / "graph.npz")


# Arrays.


def test_every_form_gives_the_same_graph(tmp_path):
    graph = own.from_arrays(X, ARCS, Y, seed=2)
    assert graph.edges == 2 and len(graph.train) == 6
    np.testing.assert_allclose(graph.x, (X - X.mean(0)) / X.std(0), atol=1e-6)
    matrix = sp.csr_matrix((np.ones(5), tuple(ARCS)), (12, 12))
    for edges in (ARCS.T, ARCS.T.tolist(), tuple(ARCS), matrix, matrix.toarray()):
        assert_same(own.from_arrays(sp.coo_array(X), edges, Y.tolist(), seed=2), graph)

    assert_same(data.load(save_npz(tmp_path / "platonov.npz"), seed=2), graph)
    parts = {f"adj_{part}": getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
    np.savez(tmp_path / "shchur.npz", attr_matrix=X, labels=Y, **parts)
    assert_same(data.load(tmp_path / "shchur.npz", seed=2), graph)
    (tmp_path / "ogb/raw").mkdir(parents=True)
    for name, values in {"edge": ARCS.T, "node-feat": X, "node-label": Y}.items():
        np.savetxt(tmp_path / f"ogb/raw/{name}.csv.gz", values, "%d", ",")
    assert_same(data.load(tmp_path / "ogb", seed=2), graph)
    assert "--missing is for tables" in refusal(tmp_path / "ogb", missing=["a"])

    directed = own.from_arrays(X, matrix, Y, directed=True)
    assert directed.adj[3, 2] == 1 and directed.adj[2, 3] == 0
    assert_same(data.load(tmp_path / "ogb", directed=True), directed)


def test_arrays_with_text_labels_ids_and_a_split():
    labels = ["b", "a"] * 4 + ["b", None, float("nan"), ""]
    graph = own.from_arrays(
        X, ARCS, labels, train=np.arange(12) < 4, val=[4, 5], test=[7, 6, 9], ids=range(1, 13)
    )
    assert graph.y.tolist() == [1, 0] * 4 + [1, -1, -1, -1] and graph.label_names == ("a", "b")
    assert (graph.train.tolist(), graph.test.tolist(), graph.ids[0]) == ([0, 1, 2, 3], [6, 7], "1")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"edges": ARCS + 7}, "shifted by one"),
        ({"edges": ARCS[:, :2]}, "rows or columns"),
        ({"edges": np.zeros((3, 3))}, "shape"),
        ({"x": X[:5]}, "shape"),
        ({"x": X + np.inf}, "infinite"),
        ({"labels": Y * 0}, "two classes"),
        ({"labels": np.arange(12) / 7}, "measurements"),
        ({"labels": None}, "no column is called 'label'|no row has one"),
        ({"train": [0, 1], "val": [1], "test": [2]}, "second part"),
        ({"train": [0, 1], "val": [2], "test": []}, "empty test set"),
        ({"ids": [1] * 12}, "12 different values"),
    ],
)
def test_wrong_arrays(changes, message):
    with pytest.raises(UserError, match=message):
        own.from_arrays(**{"x": X, "edges": ARCS, "labels": Y} | changes)


@pytest.mark.filterwarnings("ignore")
def test_pyg():
    import torch

    geometric = pytest.importorskip("torch_geometric")
    part = np.stack([np.arange(12) // 4, np.arange(12) % 3], axis=1)
    masks = {f"{name}_mask": torch.tensor(part == n) for n, name in enumerate(("train", "val", "test"))}
    x = torch.tensor(X, requires_grad=True)
    source = geometric.data.Data(x, torch.tensor(ARCS), y=torch.tensor(Y)[:, None], **masks)
    graph = own.from_pyg(source, seed=1, directed=True)
    split = {"train": [0, 3, 6, 9], "val": [1, 4, 7, 10], "test": [2, 5, 8, 11]}
    assert_same(graph, own.from_arrays(X, ARCS, Y, directed=True, **split))
    assert_same(own.from_pyg(geometric.transforms.ToSparseTensor()(source), seed=1, directed=True), graph)
    with pytest.raises(UserError, match="Give a PyG Data with an edge_index"):
        own.from_pyg(geometric.data.Data())


# The example and the scripts.


def test_the_example_is_generated_and_learnable():
    for name, rows in runpy.run_path(str(EXAMPLE / "generate.py"))["tables"]().items():
        assert (EXAMPLE / name).read_text().splitlines() == [",".join(map(str, row)) for row in rows]
    graph = data.load(EXAMPLE)
    x = dense(graph.x)
    weights = np.linalg.lstsq(x[graph.train], np.eye(3)[graph.y[graph.train]])[0]
    truth = graph.y[graph.val]
    assert ((x[graph.val] @ weights).argmax(1) == truth).mean() > np.bincount(truth).max() / len(truth) + 0.15


def test_check_graph(tmp_path, monkeypatch, capsys):
    import check_graph

    monkeypatch.chdir(tmp_path)
    folder = write(tmp_path / "my graph")
    check_graph.main(["--dataset", "my graph", "--export-split", "split.csv"])
    out, err = capsys.readouterr()
    assert err.startswith("my graph: 7 nodes") and "--split-file" in out
    assert (tmp_path / "split.csv").read_text("utf-8").split()[:3] == ["id,split", "007,train", "NA,train"]
    with pytest.raises(UserError, match="would overwrite"):
        check_graph.main(["--dataset", str(folder), "--export-split", "my graph/nodes.csv"])
    assert (folder / "nodes.csv").read_text("utf-8") == NODES
    check_graph.main(["--dataset", "synthetic", "--export-split", "split.csv"])
    again = data.load("synthetic", seed=5, split_file="split.csv")
    assert again.task_hash == data.load("synthetic").task_hash and again.split == "file"
