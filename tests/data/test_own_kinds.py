"""The files that users really have, kind by kind and in every format: the right graph, or one line."""

import json
import os
import pickle
import re
import zipfile

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from own_files import assert_same, dense, refusal, write
from planted import EDGES, MASKS, PART, N, X, Y, frame
from sklearn.linear_model import LogisticRegression

import data
from common.errors import UserError
from data import own

RNG = np.random.default_rng(1)
TABLES = ["csv", "parquet", "graphml"]
ARRAYS = ["npz", "pt", "mat"]


@pytest.fixture
def saved(tmp_path):
    """The graph with these further columns, in one format. Arrays get them as columns 3, 4 and so on."""

    def save(form="csv", edges=EDGES, weight=None, **columns):
        nodes, links = frame(**columns), pd.DataFrame(edges, columns=["source", "target"])
        links = links if weight is None else links.assign(weight=weight)
        if form == "csv":
            return write(tmp_path / form, nodes.to_csv(index=False), links.to_csv(index=False))
        if form == "parquet":
            (tmp_path / form).mkdir(exist_ok=True)
            nodes.set_index("id").to_parquet(tmp_path / form / "nodes.parquet")
            links.to_parquet(tmp_path / form / "edges.parquet")
            return tmp_path / form
        path = tmp_path / f"graph.{form}"
        if form == "graphml":
            graph = nx.DiGraph()
            graph.add_nodes_from((row.pop("id"), row) for row in nodes.to_dict("records"))
            graph.add_edges_from(
                (row.pop("source"), row.pop("target"), row) for row in links.to_dict("records")
            )
            nx.write_graphml(graph, path)
            return path
        arrays = {name: np.array(nodes.pop(name)) for name in MASKS if name in nodes}
        arrays |= {"y": np.array(nodes.pop("label").tolist()), "edge_index": edges.T}
        arrays["x"] = nodes.drop(columns="id").to_numpy(float)
        arrays |= {} if weight is None else {"edge_weight": weight}
        if form == "pt":
            import torch

            torch.save({name: torch.tensor(array) for name, array in arrays.items()}, path)
        else:
            np.savez(path, **arrays) if form == "npz" else scipy.io.savemat(path, arrays)
        return path

    return save


@pytest.fixture
def plain():
    return own.from_arrays(X, EDGES, Y)


def accuracy(graph):
    model = LogisticRegression().fit(graph.x[graph.train], graph.y[graph.train])
    return model.score(graph.x[graph.test], graph.y[graph.test])


# Finding the graph.


@pytest.mark.parametrize("form", TABLES + ARRAYS)
def test_every_format_gives_the_same_graph(saved, plain, form):
    assert_same(data.load(saved(form)), plain)
    assert_same(data.load(saved(form), directed=True), own.from_arrays(X, EDGES, Y, directed=True))
    assert data.load(saved(form, edges=EDGES[:0])).edges == 0


@pytest.mark.parametrize("form", TABLES + ARRAYS)
def test_every_format_comes_back_from_the_cache_unparsed(saved, monkeypatch, form):
    monkeypatch.setattr(own, "WORTH_KEEPING", 0)
    rare = {f"w{n}": 90 * (np.arange(N) == n) for n in range(9)}  # so that the features are sparse
    path = saved(form, weight=np.arange(len(EDGES)) + 1.5, **MASKS, **rare)
    first = data.load(path)
    own.recent.clear()
    monkeypatch.setattr("data.own.tables.build", lambda *_: pytest.fail("parsed again"))
    assert_same(again := data.load(path), first)
    assert (again.arcs_hash, again.encoding) == (first.arcs_hash, first.encoding)


@pytest.mark.parametrize(
    "head, row",
    [
        ("", "{},{}"),
        ("", "{}\t{}"),
        ("", "  {}   {} "),
        ("My edges\n\n", "{};{}"),
        ("# Edges from a to b\n# Nodes: 120\n# FromNodeId\tToNodeId\n", "{} {}"),
        ("# FromNodeId ToNodeId\n", "{}\t{}\n# and, then, more"),
        ("% sym unweighted\n% 1 2\n", "{} {} 1 1700000000"),
        ("", "{} {} {{}}"),
        ("", "{} {} {{'colour': 'dark red', 'weight': 2.5}}"),
        ("", "{},{},cites"),
        ("", "{:.18e} {:.18e}"),
        ("u,v,time\n", "{},{},5"),
        ("from,to\n", "{},{}"),
        ("dst_id,src_id,label\n", "{1},{0},7"),
        ("id_1,id_2\n", "{},{}"),
        ("paper,cites\n", "{},{}"),
        (",0,1\n", "9,{},{}"),
        ("Source,Target,Type,Id,Weight\n", "{},{},Directed,3,1.0"),
        (":START_ID(User),:TYPE,:END_ID(User)\n", "{},KNOWS,{}"),
    ],
)
def test_edge_lists(tmp_path, head, row):
    edges = head + "".join(row.format(*edge) + "\n" for edge in EDGES)
    graph = data.load(write(tmp_path, frame().to_csv(index=False), edges), directed=True)
    assert_same(graph, own.from_arrays(X, EDGES, Y, directed=True))


@pytest.mark.parametrize("names", [("node_id", "class"), ("userId:ID(User)", "y"), ("user_id", "ml_target")])
def test_the_usual_names_of_ids_and_labels(saved, plain, names):
    folder = saved(id=np.arange(N)[::-1], edges=N - 1 - EDGES)
    (folder / "nodes.csv").write_text((folder / "nodes.csv").read_text().replace("id,label", ",".join(names)))
    assert data.load(folder).task_hash == plain.task_hash


def test_nodes_numbered_by_row(saved, plain):
    assert_same(data.load(saved(id=None)), plain)
    assert data.load(saved(id=None, edges=EDGES + 1)).task_hash == plain.task_hash
    assert "--count-from 0 or" in refusal(folder := saved(id=None, edges=np.array([[3, 4]])))
    assert data.load(folder, count_from=1, trust_edges=True).adj[2, 3] == 1
    assert "may name 'rank' or the rows" in refusal(folder := saved(id=None, rank=RNG.permutation(N)))
    assert data.load(folder, count_from=0, drop="rank").task_hash == plain.task_hash
    assert "--id-column new_id" in refusal(saved(id=np.arange(N) + 500, new_id=range(N)))


@pytest.mark.parametrize("form", ["csv", "parquet", "npz"])
def test_edges_to_unknown_nodes(saved, plain, form):
    path = saved(form, edges=np.vstack([[999, 1], EDGES]))
    assert "--unknown-nodes drop" in refusal(path)
    assert_same(data.load(path, unknown_nodes="drop"), plain)
    if form in TABLES:
        added = data.load(path, unknown_nodes="add")
        assert (added.ids[-1], added.y[-1], added.adj[N, 1], added.edges) == ("999", -1, 1, plain.edges + 1)
        np.testing.assert_allclose(added.x, [*plain.x, [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("form", [*TABLES, *ARRAYS, "matrix", "headless"])
def test_weights(saved, tmp_path, form):
    weight = np.tile([5, -1, 0, 0.01], len(EDGES) // 4)
    if form == "matrix":
        matrix = sp.csr_array((weight, EDGES.T))
        parts = {f"adj_{part}": getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
        np.savez(path := tmp_path / "graph.npz", attr_matrix=X, labels=Y, **parts)
    elif form == "headless":
        path = saved(weight=weight)
        (path / "edges.csv").write_text((path / "edges.csv").read_text().partition("\n")[2])
    else:
        path = saved(form, weight=weight)
    named = {"weight_column": "3"} if form == "headless" else {}
    assert re.search("60 of the 240 edges have a negative weight.*--negative-edges", refusal(path, **named))
    for choice, kept in {"drop": weight > 0, "keep": weight != 0}.items():
        graph = data.load(path, negative_edges=choice, **named)
        assert_same(graph, own.from_arrays(X, EDGES[kept], Y))
        listed = sp.csr_array((weight[kept], EDGES[kept].T), (N, N)).toarray()
        np.testing.assert_allclose(graph.arcs.toarray(), listed.T, rtol=1e-6)
        np.testing.assert_allclose(graph.weighted_adj.toarray(), listed + listed.T, rtol=1e-6)
    unweighted = data.load(path, weight_column="none")
    assert unweighted.edges == unweighted.arcs.sum() == len(EDGES)


@pytest.mark.parametrize("form", TABLES + ARRAYS)
def test_masks_are_the_split_and_no_features(saved, form):
    graph = data.load(saved(form, **MASKS))
    assert graph.features == 3
    for number, nodes in enumerate((graph.train, graph.val, graph.test)):
        assert nodes.tolist() == np.flatnonzero(number == PART).tolist()
    assert re.search("second part|listed twice", refusal(saved(form, **MASKS | {"val_mask": PART < 2})))


@pytest.mark.parametrize(
    "form, columns",
    [
        ("csv", {"split": np.where(PART < 2, "train", "test")}),
        ("csv", {"subset": np.where(PART < 2, "Train", "Test")}),
        ("csv", {"is_test": PART // 2}),
        ("csv", {"train": PART < 2, "test": PART == 2}),
        ("npz", {"train_mask": PART < 2, "test_mask": PART == 2}),
    ],
)
def test_validation_nodes_are_drawn_from_the_training_nodes(saved, form, columns):
    graph, other = (data.load(saved(form, **columns), seed) for seed in (0, 1))
    assert (
        graph.features == 3
        and graph.test.tolist() == other.test.tolist() == np.flatnonzero(PART == 2).tolist()
    )
    assert sorted([*graph.train, *graph.val]) == np.flatnonzero(PART < 2).tolist()
    assert 14 <= len(graph.val) <= 18 and set(Y[graph.val]) == {0, 1, 2} and set(graph.val) != set(other.val)


@pytest.mark.filterwarnings("ignore")
def test_what_pyg_saves(tmp_path):
    import torch

    geometric = pytest.importorskip("torch_geometric")
    masks = {name: torch.tensor(np.stack([np.roll(mask, 1), mask], 1)) for name, mask in MASKS.items()}
    source = geometric.data.Data(torch.tensor(X), torch.tensor(EDGES.T), y=torch.tensor(Y), **masks)
    expected = own.from_arrays(X, EDGES, Y, train=PART == 0, val=PART == 1, test=PART == 2)
    path = tmp_path / "data.pt"
    undirected = geometric.transforms.ToUndirected()(source)  # which leaves a cache of PyG's in it
    undirected.count, undirected.sizes = np.int64(3), np.arange(3)
    for content in (source, [source], (source, None), undirected, undirected.sort(), undirected.to_dict()):
        torch.save(content, path)
        assert_same(data.load(path, seed=1), expected)
    geometric.data.InMemoryDataset.save([source], str(path))
    assert_same(data.load(path, seed=1), expected)
    geometric.data.InMemoryDataset.save([source, source], str(path))
    assert "several graphs" in refusal(path)
    torch.save(source.to_dict() | {"x": X}, path)
    assert "x is pickled" in refusal(path)
    del source.x
    torch.save(source, path)
    assert_same(own.from_pyg(source), data.load(path))
    torch.save(geometric.data.HeteroData(), path)
    assert re.search("only tensors are unpickled|it has no edges", refusal(path))


def test_no_pickled_code_runs(tmp_path):
    import torch

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Payload()}, tmp_path / "graph.pt")
    np.savez(tmp_path / "graph.npz", x=np.array([Payload()]), y=Y, edges=EDGES)
    (tmp_path / "graph.pkl").write_bytes(pickle.dumps(Payload()))
    for ending in ("pt", "npz", "pkl"):
        assert "pickle" in refusal(tmp_path / f"graph.{ending}").removeprefix(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_sparsegraph(tmp_path, plain):
    matrices = {"adj": sp.csr_array((np.ones(len(EDGES)), EDGES.T)), "attr": sp.csr_array(X)}
    parts = {
        f"{name}_matrix.{part}": getattr(matrix, part)
        for name, matrix in matrices.items()
        for part in ("data", "indices", "indptr", "shape")
    }
    np.savez(tmp_path / "g.npz", labels=Y, class_names=list("abc"), metadata={"pickled": 1}, **parts)
    graph = data.load(tmp_path / "g.npz")
    assert graph.task_hash == plain.task_hash and graph.label_names == ("a", "b", "c")


def test_facebook100(tmp_path):
    info = RNG.integers(3, size=(N, 7)).astype(np.uint16)
    adj = sp.csc_matrix((np.ones(len(EDGES)), EDGES.T))
    scipy.io.savemat(tmp_path / "g.mat", {"A": adj + adj.T, "local_info": info})
    graph = data.load(tmp_path / "g.mat")
    assert graph.y.tolist() == (info[:, 1].astype(int) - 1).tolist() and graph.edges == len(EDGES)
    np.testing.assert_array_equal(dense(graph.x), np.eye(3)[np.delete(info, 1, axis=1)].reshape(N, 18))


def test_any_other_file_is_named_for_what_it_is(tmp_path):
    np.save(tmp_path / "a.npy", X)
    (tmp_path / "a.json").write_text(json.dumps({"nodes": []}))
    (tmp_path / "a.html").write_text("<html>")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("nodes.csv", "id")
    for ending, kind in {
        "npy": "single NumPy array",
        "json": "begins .{.nodes",
        "html": "begins .<html>",
        "zip": "'nodes.csv'",
    }.items():
        assert re.search(f"seems to be .*{kind}.*GraphML", refusal(tmp_path / f"a.{ending}"))
    np.savez(tmp_path / "a.npz", edges=EDGES, y=Y, embedding=X)
    assert "no features: it holds 'edges', 'y', 'embedding'" in refusal(tmp_path / "a.npz")


# Columns to features.


@pytest.mark.parametrize("form", ["csv", "npz"])
@pytest.mark.parametrize("cells", [1, 12, 70])
def test_scaling_ignores_sentinels_and_units(saved, form, cells):
    x = dense(
        data.load(saved(form, f0=np.where(np.arange(N) < cells, -9999, X[:, 0]), f1=X[:, 1] * 1e4 + 5e4)).x
    )
    np.testing.assert_allclose(
        x[cells:, 0], (X[cells:, 0] - X[cells:, 0].mean()) / X[cells:, 0].std(), atol=1e-5
    )
    np.testing.assert_allclose(x[:, 1], (X[:, 1] - X[:, 1].mean()) / X[:, 1].std(), atol=1e-5)
    assert -9 < x[0, 0] < -6


@pytest.mark.parametrize("form", ["csv", "npz"])
def test_scaling_none_keeps_the_stored_values(saved, form):
    x = X * [1, 1e4, 1]
    np.testing.assert_allclose(data.load(saved(form, f1=x[:, 1]), scaling="none").x, x, rtol=1e-6)


def test_a_bag_of_words_stays_as_stored_beside_a_measurement():
    words = RNG.poisson(0.1, (N, 50)).astype(float)
    income, rare = RNG.normal(5e4, 1e4, N), np.where(np.arange(N) < 5, 4000.0, 0)
    x = own.from_arrays(sp.csr_array(np.column_stack([words, income, rare])), EDGES, Y).x
    assert sp.issparse(x)
    expected = np.column_stack([words, (income - income.mean()) / income.std(), rare > 0])
    np.testing.assert_allclose(x.toarray(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "cell",
    [
        "{}, {}, {}",
        "{},{},{}",
        "[{},{},{}]",
        "[ {}  {}\n {}]",
        "({}, {}, {})",
        "{} {} {}",
        "tensor([{}, {}, {}])",
        "[np.float64({}), np.float64({}), np.float64({})]",
        "{};{};{}",
    ],
)
def test_a_vector_in_a_cell(saved, plain, cell):
    vectors = [cell.format(*row) for row in X]
    assert_same(data.load(saved(f0=vectors, f1=None, f2=None)), plain)
    assert data.load(saved(f0=["", *vectors[1:]], f1=None, f2=None)).x[0].tolist() == pytest.approx([0] * 3)
    assert "column 'f0': '1.5' is not a vector of 3" in refusal(saved(f0=["1.5", *vectors[1:]]))


def test_vectors_of_whole_numbers_and_parquet_lists(saved, plain):
    for cell in ("[{}, {}]", "{}, {}", "{}.5,{}.25", "{} {}"):
        assert data.load(saved(f0=[cell.format(n % 7, n % 5) for n in range(N)])).features == 4
    assert_same(data.load(saved("parquet", f0=X.tolist(), f1=None, f2=None)), plain)


@pytest.mark.parametrize("written", [";".join, ",".join, "|".join, ", ".join, str, json.dumps])
@pytest.mark.parametrize("tags", [["blue", "dark red", "green", "pink"], ["3", "17", "250", "1024"]])
def test_lists_become_multi_hot(saved, written, tags):
    hot = np.random.default_rng(0).random((N, 4)) < 0.5
    cells = [written(np.array(tags)[row].tolist()) for row in hot]
    np.testing.assert_array_equal(dense(data.load(saved(f0=cells, f1=None, f2=None)).x), hot)


def test_a_gap_among_lists_is_read_in_prediction_as_in_training(saved):
    trained = data.load(path := saved(f0=["NA;EU", "EU;AS", "NA"] * 40))
    assert_same(data.load(path, encoding=trained.encoding), trained)


def test_free_text_becomes_a_bag_of_words_and_names_do_not(saved):
    topics = [[f"{topic}{n}" for n in range(12)] for topic in ("Sport", "art", "café")]
    texts = [f"{' '.join(RNG.choice(topics[label], 5))}, said user{n}." for n, label in enumerate(Y)]
    graph = data.load(saved(f0=texts, f1=None, f2=None, name=[f"Ann{n % 11} Lee{n % 13}" for n in range(N)]))
    words = graph.encoding["columns"][0]["categories"]
    assert set(words) == {"said", *(word.lower() for topic in topics for word in topic)}
    assert graph.features == len(words) and sp.issparse(graph.x) and accuracy(graph) > 0.9


@pytest.mark.parametrize(
    "form", ["%m/%d/%Y", "%d.%m.%Y", "%d/%m/%y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y", "%B %d, %Y"]
)
def test_dates_in_any_order_that_the_column_settles(saved, form):
    moments = pd.Timestamp("2015-01-01") + pd.to_timedelta(RNG.integers(30_000, size=N), "h")
    moments = moments if "%M" in form else moments.normalize()
    x = data.load(saved(f0=moments.strftime(form))).x
    np.testing.assert_allclose(x, data.load(saved("parquet", f0=moments)).x, atol=1e-5)


def test_dates_that_nothing_settles(saved):
    unsettled = [f"{n % 12 + 1}/{n % 5 + 1}/1970" for n in range(N)]
    assert "no day above 12" in refusal(saved(f0=unsettled))
    assert data.load(saved(f0=unsettled), date_order="day-first", scaling="none").x[2, 0] == 61
    trained = data.load(saved(f0=["1/31/1970", *unsettled[1:]]), scaling="none")
    assert data.load(saved(f0=unsettled), encoding=trained.encoding).x[5, 0] == 151  # 1 June, as in training


IDS = {
    "a row number of the file sorted by label": np.argsort(np.argsort(Y)),
    "the same in tens, with holes": 10 * np.argsort(np.argsort(Y)) + 500 * Y,
}


@pytest.mark.parametrize("form", ["csv", "npz"])
@pytest.mark.parametrize("kind", IDS)
def test_numbers_that_could_be_ids_are_asked_about(saved, plain, form, kind):
    path, name = saved(form, f3=IDS[kind]), "f3" if form in TABLES else "3"
    assert f"--drop {name} for ids, or --keep {name}" in refusal(path)
    assert_same(data.load(path, drop=name), plain)
    assert data.load(path, keep=name).features == 4


def test_no_measurement_is_dropped_as_an_id(saved):
    whole = {
        "house_value": RNG.integers(10**5, 10**6, N),
        "net_worth": RNG.integers(10**7, 10**8, N),
        "seen": RNG.integers(15e8, 17e8, N),
        "age": 18 + RNG.permutation(N) // 2,
    }
    assert data.load(saved(**whole)).features == 7
    path = saved(**whole, sales_rank=RNG.permutation(N), price_index=whole["house_value"])
    assert "--keep price_index sales_rank" in refusal(path)
    assert data.load(path, keep=["price_index", "sales_rank"]).features == 9


COPIES = {
    "exact": Y * 10,
    "with a gap": np.where(np.arange(N) == np.flatnonzero(PART == 0)[0], np.nan, Y),
    "half empty": np.where(np.arange(N) % 5 < 2, np.nan, Y),
    "renamed": np.array(["x", "y", "z"])[Y],
    "finer": [f"c{label}-{n % 2}" for n, label in enumerate(Y)],
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_of_the_labels_is_refused(saved, plain, kind):
    path = saved(code=COPIES[kind], **MASKS)
    assert "Say --drop code, or --keep code" in refusal(path)
    assert data.load(path, drop="code").features == 3 < data.load(path, keep="code").features


@pytest.mark.parametrize("form", ARRAYS)
def test_a_copy_of_the_labels_in_arrays(saved, plain, form):
    assert "Say --drop 3, or" in refusal(path := saved(form, code=Y))
    assert_same(data.load(path, drop=[3]), plain)
    assert "Say --drop 3 4 5, or" in refusal(saved(form, a=Y == 0, b=Y == 1, c=Y == 2))


def test_the_search_for_copies_reads_only_training_labels(saved):
    noise = RNG.integers(3, size=N)
    assert "--drop code" in refusal(saved(code=np.where(PART == 0, Y, noise), **MASKS))
    assert data.load(saved(code=np.where(PART == 0, noise, Y), **MASKS)).features == 4


def test_the_summary_names_each_column_that_gives_the_class_alone(saved, capsys):
    data.load(saved(score=Y + RNG.normal(0, 0.01, N), sub=Y + 3 * (np.arange(N) % 3), noise=RNG.random(N)))
    assert re.search("give the class alone .*: 'score', 'sub'\n", capsys.readouterr().err)


def test_honest_features_are_no_copies(saved):
    assert (
        data.load(saved(separating=Y * 10 + RNG.random(N), hint=np.where(np.arange(N) % 4, Y, 0))).features
        == 5
    )
    rare = np.arange(2000) % 50 == 0
    x = np.column_stack([RNG.normal(size=2000), RNG.random(2000) < 0.99, RNG.random(2000) < 0.01])
    assert own.from_arrays(x, [], rare).features == 3


# The task.


@pytest.mark.parametrize("form", ["csv", "npz"])
@pytest.mark.parametrize(
    "labels, cause",
    [
        (np.array(["a", "b", "a;b"])[Y], "several labels"),
        (np.array(["a, b", "b, c", "d"])[Y], "several labels"),
        (np.array(["[1]", "[1, 2]", "[3]"])[Y], "several labels"),
        (np.array(["a", "b", "a b"])[Y], "several labels"),
        (np.concatenate([np.arange(N - 4) % 20, [40, 77, 300, 950]]), "measurements"),
        (20 + np.arange(N) % 24, "measurements"),
        (np.arange(N) % 15 / 4, "measurements"),
    ],
)
def test_labels_that_are_no_classes(saved, form, labels, cause):
    assert re.search(f"{cause}.*--categorical label", refusal(path := saved(form, label=labels)))
    assert data.load(path, categorical="label").classes == len(set(labels))


@pytest.mark.parametrize(
    "names",
    [
        range(30),
        range(100, 3100, 100),
        range(101, 116),
        ["Arts, crafts", "New York", "AC/DC"],
        ["(0, 5]", "(5, 9]"],
        ["$0-$10,000", "$10,000-$50,000", "$50,000+"],
        ["Europe, Western", "Europe, Eastern", "Asia, Western"],
    ],
)
def test_labels_that_are_classes(saved, names):
    assert data.load(saved(label=np.resize(names, N))).classes == len(names)


def test_a_matrix_of_labels(plain):
    assert_same(own.from_arrays(X, EDGES, np.eye(3)[Y]), plain)
    with pytest.raises(UserError, match="several labels"):
        own.from_arrays(X, EDGES, X > 0)


# Prediction.


def fresh(seed, nodes=N):
    rng = np.random.default_rng(seed)
    return {
        "f0": rng.normal(38, 10, nodes).round(),
        "f1": rng.lognormal(3.3, 0.55, nodes).round(2),
        "f2": rng.normal(size=nodes),
        "f3": rng.normal(size=nodes),
        "f4": rng.poisson(0.3, nodes),
        "f5": rng.lognormal(0, 2, nodes),
    }


OLD, NEW = fresh(0), fresh(1)


@pytest.mark.parametrize("form", ["csv", "npz"])
@pytest.mark.parametrize(
    "columns, message",
    [
        (NEW | {"f1": NEW["f1"] * 100}, r"1'? is mostly \d{4}.* to .*, but was mostly 1\d\.\d+ to"),
        (NEW | {"f1": NEW["f1"] / 100}, "1'? is mostly 0.1"),
        (NEW | {"f2": NEW["f2"] / 100}, "2'? is mostly -0.01"),
        (NEW | {"f0": NEW["f0"] * 1.8 + 32}, "0'? is mostly"),
        (NEW | {"f0": NEW["f2"], "f2": NEW["f0"]}, "0'? is mostly"),
        (OLD | {"f2": OLD["f3"], "f3": OLD["f2"]}, "2'? holds the values that column '?f?3"),
        (NEW | {"f2": np.zeros(N)}, "2'? is all zeros"),
    ],
)
def test_other_columns_than_in_training(saved, form, columns, message):
    given = {"encoding": data.load(saved(form, **OLD)).encoding, "for_prediction": True}
    assert re.search(f"{message}.*--trust-columns", refusal(saved(form, **columns), **given))
    assert data.load(saved(form, **columns), trust_columns=True, **given).features == 6


def test_swapped_columns_of_like_range_among_other_nodes(tmp_path):
    def graph(columns):
        x = np.column_stack(list(columns.values()))
        np.savez(tmp_path / "g.npz", x=x, y=np.arange(len(x)) % 2, edges=[])
        return tmp_path / "g.npz"

    encoding, new = data.load(graph(fresh(0, 1000))).encoding, fresh(1, 1000)
    assert "looks like column 1" in refusal(
        graph(new | {"f0": new["f1"], "f1": new["f0"]}), encoding=encoding
    )


@pytest.mark.parametrize(
    "cells", [X[:, 0], list("abcd") * 30, [[1.5, n % 7] for n in range(N)], ["a;b", "b"] * 60]
)
def test_an_empty_column_is_refused(saved, cells):
    encoding = data.load(saved(f0=cells)).encoding
    assert "'f0' has 0 values on 120 nodes" in refusal(saved(f0=[""] * N), encoding=encoding)


def test_other_nodes_of_the_same_population_and_a_few_outliers_are_fine():
    def stored(seed, nodes):
        return np.column_stack(list(fresh(seed, nodes).values()))

    for seed in range(40):
        trained = own.from_arrays(stored(seed, [40, 400][seed % 2]), [], np.arange([40, 400][seed % 2]) % 2)
        x = stored(100 + seed, [5, 12, 60, 900, 30][seed % 5])
        x[:2] *= 1000
        new = own.from_arrays(x, [], np.arange(len(x)) % 2, scaling="none")
        assert np.abs(own.from_memory(new, trained.encoding, {}).x).max() < 9


@pytest.mark.parametrize("order", ["last", "first", "mixed"])
def test_new_rows_are_checked_on_their_own(order):
    def nodes(start, count, **changes):
        rng = np.random.default_rng(start)
        usual = {"year": rng.integers(2022, 2024, count), "tenure": rng.uniform(0, 9, count)}
        columns = fresh(start, count) | usual | {"label": np.arange(count) % 2}
        return pd.DataFrame(columns, pd.RangeIndex(start, start + count, name="id")).assign(**changes)

    def predict(**changes):
        both = pd.concat([old, nodes(400, 100, **changes)][:: -1 if order == "first" else 1])
        both = both.sample(frac=1, random_state=0) if order == "mixed" else both
        return own.from_memory((both, edges), encoding, {})

    old, edges = nodes(0, 400), pd.DataFrame({"source": [], "target": []})
    encoding = own.from_python((old, edges)).encoding
    assert predict(year=2031, tenure=lambda new: new.tenure / 100, f4=0).nodes == 500  # they have moved on
    wrong = {"f1": lambda new: new.f1 * 100, "f0": lambda new: 2026 - new.f0, "year": 24}
    for name, change in [*wrong.items(), *([] if order == "mixed" else [("f2", lambda new: new.f2 / 100)])]:
        with pytest.raises(UserError, match=f"'{name}' of the new rows is mostly"):
            predict(**{name: change})


def test_version_2_of_the_encoding_is_asked_nothing_new(saved, tmp_path):
    """A third column held weights, a first line 0,1 was an edge, and the edges of arrays named rows."""

    def as_version_2(path):
        return data.load(path).encoding | {"version": 2, "options": {}}

    encoding = as_version_2(folder := saved())
    (folder / "edges.csv").write_text("0,1,2\n1,2,0\n2,3,1\n")
    assert data.load(folder, encoding=encoding).adj.nonzero()[0].tolist() == [0, 1, 2, 3]
    np.savez(path := tmp_path / "g.npz", x=X, y=Y, edges=EDGES, node_ids=RNG.permutation(N))
    assert (
        data.load(path, encoding=as_version_2(path)).content_hash == own.from_arrays(X, EDGES, Y).content_hash
    )


def test_version_1_of_the_encoding_reads_as_it_did(saved):
    """It took masks and ids for features, ignored weights, and let values grow without bound."""
    unscaled = {"shift": 0.0, "scale": 1.0, "fill": 0.0}
    recipes = [{"name": "f0", "kind": "number", **unscaled}]
    recipes += [{"name": name, "kind": "yes/no", **unscaled} for name in MASKS]
    options = {f"{role}_column": role for role in ("id", "label", "split", "source", "target")}
    encoding = {"version": 1, "layout": "csv", "columns": recipes, "options": options, "features": 4}
    encoding |= {"classes": ["0", "1", "2"], "directed": False}
    path = saved(f0=range(N), f1=None, f2=None, weight=np.tile([0, -1], N), **MASKS)
    graph = data.load(path, encoding=encoding, for_prediction=True)
    np.testing.assert_array_equal(dense(graph.x), np.column_stack([range(N), *MASKS.values()]))
    assert graph.edges == len(EDGES)
