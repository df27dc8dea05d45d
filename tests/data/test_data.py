"""The named graphs against their published counts and PyG's readers; splits; generated graphs."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import data
from common.errors import UserError
from common.files import ROOT
from data import fetch, splits, synthetic
from data.own import checks

COUNTS = {  # nodes, edges, features, classes, unlabelled nodes; then train, validation, test
    "cora": (2708, 5278, 1433, 7, 0, 140, 500, 1000),
    "citeseer": (3327, 4552, 3703, 6, 15, 120, 500, 1000),
    "pubmed": (19717, 44324, 500, 3, 0, 60, 500, 1000),
    "computers": (13752, 245861, 767, 10, 0, 200, 300, 13252),
    "photo": (7650, 119081, 745, 8, 0, 160, 240, 7250),
    "cs": (18333, 81894, 6805, 15, 0, 300, 450, 17583),
    "physics": (34493, 247962, 8415, 5, 0, 100, 150, 34243),
    "amherst41": (2235, 90954, 1193, 2, 203, 1016, 508, 508),
    "cornell5": (18660, 790777, 4735, 2, 1838, 8411, 4205, 4206),
    "johnshopkins55": (5180, 186586, 2406, 2, 418, 2381, 1190, 1191),
    "synthetic": (600, 1428, 200, 4, 0, 80, 120, 400),
    "twitch-de": (9498, 153138, 3170, 2, 0, 4749, 2374, 2375),
    "actor": (7600, 26659, 932, 5, 0, 3800, 1900, 1900),
    "tolokers": (11758, 519000, 10, 2, 0, 5879, 2939, 2940),
    "minesweeper": (10000, 39402, 7, 2, 0, 5000, 2500, 2500),
    "squirrel-filtered": (2223, 46998, 2089, 5, 0, 1053, 718, 452),
    "chameleon-filtered": (890, 8854, 2325, 5, 0, 409, 287, 194),
    "cora-lcc": (2485, 5069, 1433, 7, 0, 247, 249, 1988),
    "citeseer-lcc": (2110, 3668, 3703, 6, 0, 210, 211, 1688),
    "pubmed-prognn": (19717, 44324, 500, 3, 0, 1971, 1972, 15774),
}
FLIPS = {  # added and removed at 5, 10, 15, 20 and 25 %
    ("cora-lcc", "prognn"): [(253, 0), (502, 4), (750, 10), (992, 21), (1222, 45)],
    ("citeseer-lcc", "prognn"): [(183, 0), (365, 1), (539, 11), (720, 13), (899, 18)],
    ("citeseer-lcc", "dagcn"): [(183, 0), (365, 1), (539, 11), (731, 2), (914, 3)],
    ("pubmed-prognn", "prognn"): [(2216, 0), (4432, 0), (6648, 0), (8864, 0), (11076, 5)],
}


def check_adjacency(adj):
    assert (adj.dtype, adj.indices.dtype, adj.indptr.dtype) == (np.float32, np.int32, np.int32)
    assert (adj.data == 1).all() and adj.has_canonical_format
    assert not adj.diagonal().any() and not (adj != adj.T).nnz


def check_split(y, parts):
    nodes = np.concatenate(parts)
    assert len(np.unique(nodes)) == len(nodes) and (y[nodes] >= 0).all()
    assert all(part.dtype == np.int64 and (np.diff(part) > 0).all() for part in parts)


@pytest.mark.parametrize("name", [name for name in data.NAMES if data.describe(name).verified])
def test_counts(real, name):
    graph, facts = real(name), data.describe(name)
    parts = (graph.train, graph.val, graph.test)
    sizes = (graph.nodes, graph.edges, graph.features, graph.classes)
    assert (*sizes, (graph.y < 0).sum(), *map(len, parts)) == COUNTS[name]
    assert sizes == (facts.nodes, facts.edges, facts.features, facts.classes)
    assert (graph.name, graph.ids, graph.x.dtype) == (name, None, np.float32)
    assert graph.synthetic == (name in ("synthetic", "minesweeper"))
    check_adjacency(graph.adj)
    check_split(graph.y, parts)
    checks.check_edges(graph, name)  # no real graph looks misread
    checks.check_shift(graph)


def test_published_splits(real):
    graph = real("photo", split="tunedgnn")
    with np.load(fetch.get("tunedgnn/amazon-photo_split.npz")) as stored:
        assert graph.test.tolist() == sorted(stored["test"])
    assert (len(graph.train), len(graph.val), graph.split) == (4590, 1530, "tunedgnn")
    actors = [real("actor", seed=seed, split="public") for seed in range(11)]
    assert len({graph.task_hash for graph in actors}) == 10 and len(actors[0].train) == 3648


def check_equals_pyg(graph, theirs):
    np.testing.assert_array_equal(graph.x.toarray(), theirs.x)
    np.testing.assert_array_equal(graph.y.clip(min=0), theirs.y)  # PyG puts unlabelled nodes in class 0
    assert set(zip(*graph.adj.nonzero(), strict=True)) == set(map(tuple, theirs.edge_index.T.tolist()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["cora", "citeseer", "pubmed"])
def test_planetoid_equals_pyg(real, name):
    graph, pyg = real(name), pytest.importorskip("torch_geometric.io")
    folder = data.download(name)[0].parent
    (folder / f"ind.{name}.x").symlink_to(f"ind.{name}.allx")  # PyG opens this file, and never uses it
    theirs = pyg.read_planetoid_data(str(folder), name)
    check_equals_pyg(graph, theirs)
    for part in ("train", "val", "test"):
        np.testing.assert_array_equal(getattr(graph, part), np.flatnonzero(theirs[f"{part}_mask"]))


def test_amazon_equals_pyg(real):
    graph, pyg = real("photo"), pytest.importorskip("torch_geometric.io")
    check_equals_pyg(graph, pyg.read_npz(str(data.download("photo")[0])))


def test_coauthor_word_counts_become_binary(real):
    assert (real("cs").x.data == 1).all()


def test_facebook_features_equal_label_binarize(real):
    from scipy.io import loadmat

    graph, preprocessing = real("amherst41"), pytest.importorskip("sklearn.preprocessing")
    status, gender, *others = loadmat(data.download("amherst41")[0])["local_info"].astype(int).T
    x = [preprocessing.label_binarize(column, classes=np.unique(column)) for column in (status, *others)]
    np.testing.assert_array_equal(graph.x.toarray(), np.hstack(x))
    np.testing.assert_array_equal(graph.y, gender - 1)


def test_twitch_nodes_go_by_new_id(real):
    import pandas as pd

    graph = real("twitch-de")
    _, tags, users = data.download("twitch-de")
    users = pd.read_csv(users)
    np.testing.assert_array_equal(graph.y[users["new_id"]], users["mature"])
    tags = pd.read_json(tags, typ="series", convert_axes=False)
    assert all(set(graph.x[[node]].indices) == set(tags[str(node)]) for node in (0, 5079, 9497))
    assert len(np.unique(graph.x.indices)) == 2514


@pytest.mark.parametrize(("name", "nodes", "sizes"), [
    ("fb100-Penn94", 41554, [19407, 9703, 9705]), ("twitch-gamer", 168114, [84057, 42028, 42029])
])  # fmt: skip
def test_the_real_linkx_split_files(real, name, nodes, sizes):
    real("amherst41")  # skips without a mirror
    graph = data.Graph(name, np.empty((nodes, 0)), sp.csr_array((nodes, nodes)), np.zeros(nodes, int), 2)
    shipped = data.linkx.read_splits(fetch.get(f"linkx/splits/{name}-splits.npy"), graph)
    assert [list(map(len, split)) for split in shipped] == [sizes] * 5
    assert list(map(len, splits.fractional(np.zeros(sum(sizes), int), 0))) == sizes


@pytest.mark.parametrize(("name", "source"), FLIPS)
def test_published_attacks_differ_from_our_clean_graph_by_their_flips(real, name, source):
    clean = real(name).adj
    assert (data.attacked(name, 0, source) != clean).nnz == 0
    for rate, flips in zip((0.05, 0.1, 3 * 0.05, 0.2, 0.25), FLIPS[name, source], strict=True):
        attacked = data.attacked(name, rate, source)
        check_adjacency(attacked)
        assert ((attacked > clean).nnz // 2, (attacked < clean).nnz // 2) == flips


def test_per_class_split_is_dagcns(real):
    """DaGCN's draws, on plain lists: 20 of each class in turn, then 30 of each from what is left."""
    for seed in (0, 9):
        graph, rng = real("photo", seed=seed), np.random.RandomState(seed)
        left = [[node for node, y in enumerate(graph.y.tolist()) if y == label] for label in range(8)]
        for part, count in ((graph.train, 20), (graph.val, 30)):
            drawn = {int(node) for nodes in left for node in rng.choice(nodes, count, replace=False)}
            assert part.tolist() == sorted(drawn)
            left = [[node for node in nodes if node not in drawn] for nodes in left]
        assert graph.test.tolist() == sorted(sum(left, []))


def test_any_graph_takes_any_drawn_split(real):
    graph = real("pubmed", seed=1, split="fractional")
    assert (graph.split, len(graph.train), len(graph.val), len(graph.test)) == (
        "fractional",
        9858,
        4929,
        4930,
    )
    assert np.bincount(real("citeseer").y[real("citeseer", split="per-class").val]).tolist() == [30] * 6
    assert real("cora", seed=3).task_hash == real("cora").task_hash
    assert (
        real("tolokers", seed=13).task_hash
        == real("tolokers", seed=3).task_hash
        != real("tolokers").task_hash
    )


@given(st.lists(st.integers(50, 90), min_size=2, max_size=5), st.integers(0, 30), st.integers(0, 2**32 - 2))
def test_drawn_splits_partition_the_labelled_nodes(sizes, unlabelled, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(-1, len(sizes)), [unlabelled, *sizes]))
    for draw in splits.DRAWN.values():
        parts = draw(y, seed)
        check_split(y, parts)
        assert sum(map(len, parts)) == sum(sizes)
        assert parts[0].tolist() == draw(y, seed)[0].tolist() != draw(y, seed + 1)[0].tolist()
    assert np.bincount(y[splits.stratified(y, seed)[0]]).tolist() == [size // 2 for size in sizes]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.load("Cora"), "Did you mean cora"),
        (lambda: data.load("arxiv"), "Did you mean ogbn-arxiv"),
        (lambda: data.load(""), "The names are cora, citeseer"),
        (lambda: data.load("synthetic", split="public"), "has no public split: leave --split out"),
        (lambda: data.load("synthetic", split="random"), "unknown split 'random'"),
        (lambda: data.load("synthetic", seed=-1), "seed -1 is out of range"),
        (lambda: data.load("cora", directed=True), "--directed is for ogbn-arxiv"),
        (lambda: data.load("cora", drop=["a"]), "takes no --drop"),
        (lambda: data.load("synthetic", split="tunedgnn"), "is for computers, photo, cs, physics"),
        (lambda: data.attacked("cora", 0.05), "published for cora-lcc"),
        (lambda: data.attacked("cora-lcc", 0.3), "no attacked graph is published at rate 0.3"),
        (lambda: data.attacked("cora-lcc", 0.2, "other"), "choose prognn or dagcn"),
        (lambda: splits.per_class(np.arange(60) % 2, 0), "one class has 30. Use --split stratified"),
        (lambda: synthetic.skewed(10, 40, 2, 2), "at most half of all pairs"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_loading_imports_nothing_slow():
    code = "import sys, data; data.load('synthetic'); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True
    ).stdout.split()
    assert "data" in modules and not {"torch", "pandas", "requests", "sklearn", "ogb"} & set(modules)


@given(st.integers(8, 60), st.floats(0, 1), st.integers(2, 8), st.integers(0, 99))
def test_skewed_has_exactly_the_size_asked_for(nodes, fill, classes, seed):
    edges = int(fill * (nodes * (nodes - 1) // 4))
    graph = synthetic.skewed(nodes, edges, 3, classes, seed)
    assert (graph.nodes, graph.edges, graph.features, len(set(graph.y))) == (nodes, edges, 3, classes)
    check_adjacency(graph.adj)
    check_split(graph.y, (graph.train, graph.val, graph.test))
    assert graph.task_hash == synthetic.skewed(nodes, edges, 3, classes, seed).task_hash


def test_generated_graphs_have_something_to_learn():
    skewed = synthetic.skewed(3000, 30000, 16, 4)
    assert skewed.synthetic and skewed.degree.max() > 10 * np.median(skewed.degree)
    for graph in (skewed, data.load("synthetic")):
        x, (source, target) = sp.csr_array(graph.x).toarray(), graph.adj.nonzero()
        assert (graph.y[source] == graph.y[target]).mean() > 0.65
        centres = np.array([x[graph.train][graph.y[graph.train] == label].mean(0) for label in range(4)])
        nearest = ((x[graph.test, None] - centres) ** 2).sum(2).argmin(1)
        assert 0.4 < (nearest == graph.y[graph.test]).mean() < 0.95


def test_the_docs_give_the_catalogues_counts():
    rows = (ROOT / "docs" / "datasets.md").read_text("utf-8").replace(" (synthetic)", "")
    for name in set(data.NAMES) - {"synthetic"}:
        facts = data.describe(name)
        assert (
            f"| `{name}` | {facts.nodes:,} | {facts.edges:,} | {facts.features:,} | {facts.classes} |" in rows
        )
