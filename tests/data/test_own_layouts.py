"""The layouts of public data and of Python objects, edges' weights and direction, and the split by time."""

import json
from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from own_files import assert_same, refusal, write
from planted import EDGES, MASKS, PART, N, X, Y, frame

import data
from common.errors import UserError
from data import own
from data.graph import adjacency

LINKS = pd.DataFrame(EDGES, columns=["source", "target"])
MATRIX = sp.csr_array((np.ones(len(EDGES)), EDGES.T))
SPLIT = {"train": PART == 0, "val": PART == 1, "test": PART == 2}
PLAIN, WITH_SPLIT = own.from_arrays(X, EDGES, Y), own.from_arrays(X, EDGES, Y, **SPLIT)
IDS = np.random.default_rng(2).permutation(N)  # which could be taken for rows' numbers


def test_coras_own_files(tmp_path):
    nodes = frame(id=IDS + 500)[["id", "f0", "f1", "f2", "label"]]
    nodes.to_csv(tmp_path / "papers.content", sep="\t", header=False, index=False)
    np.savetxt(tmp_path / "papers.cites", IDS[EDGES] + 500, "%d", "\t")
    assert data.load(tmp_path).task_hash == PLAIN.task_hash


def test_tables_are_joined_by_id(tmp_path):
    nodes = frame(**MASKS).rename(columns={"id": "node_id", "label": "category"}).set_index("node_id")
    nodes[["f0", "f1", "f2"]].to_csv(tmp_path / "features.csv")
    nodes[["category"]].iloc[IDS].to_csv(tmp_path / "targets.csv")
    nodes[list(MASKS)].iloc[::-1].to_csv(tmp_path / "split_masks_RL.csv")
    LINKS.to_csv(tmp_path / "edgelist.csv", index=False)
    assert_same(data.load(tmp_path), WITH_SPLIT)

    nodes[["category"]].iloc[10:].to_parquet(tmp_path / "some.parquet")
    flags = {"node_tables": ["features.csv", "some.parquet"], "label_column": "category"}
    assert data.load(tmp_path, **flags).y.tolist() == [-1] * 10 + Y[10:].tolist()
    assert tmp_path / "some.parquet" in own.files_of(tmp_path, **flags).values()
    flags["node_tables"].reverse()
    assert "'0' is not an id in some.parquet" in refusal(tmp_path, **flags)
    nodes[["category"]].to_csv(tmp_path / "targets.csv", index=False)
    assert "no column of ids joins it to features.csv" in refusal(tmp_path)


def test_graphsaints_folder(tmp_path):
    sp.save_npz(tmp_path / "adj_full.npz", MATRIX + MATRIX.T)
    np.save(tmp_path / "feats.npy", X)
    (tmp_path / "class_map.json").write_text(json.dumps(dict(enumerate(Y.tolist()))))
    roles = {name: np.flatnonzero(part == PART).tolist() for part, name in enumerate(("tr", "va", "te"))}
    (tmp_path / "role.json").write_text(json.dumps(roles))
    assert_same(data.load(tmp_path), WITH_SPLIT)


def test_matrix_market_and_matlab(tmp_path):
    scipy.io.mmwrite(tmp_path / "edges.mtx", MATRIX + MATRIX.T, field="pattern", symmetry="symmetric")
    frame().to_csv(tmp_path / "nodes.csv", index=False)
    assert_same(data.load(tmp_path), PLAIN)
    path = tmp_path / "g.mat"
    for edges in ({"homo": MATRIX, "net_rur": MATRIX.T}, {"edges": EDGES + 1}, {"edge_index": EDGES.T + 1.0}):
        scipy.io.savemat(path, {"features": sp.csc_array(X), "label": Y, **edges})
        assert data.load(path).task_hash == PLAIN.task_hash
    scipy.io.savemat(path, {"x": X, "y": Y, "edges": EDGES[(EDGES < N - 1).all(1)] + 1})
    assert "may count from 0 or 1" in refusal(path)


def network(kind=nx.Graph):
    graph = kind()
    graph.add_nodes_from((f"n{node}", row) for node, row in enumerate(frame(id=None).to_dict("records")))
    graph.add_edges_from((f"n{source}", f"n{target}") for source, target in EDGES)
    for attributes in graph.nodes.values():
        attributes["value"] = attributes.pop("label")
    return graph


@pytest.mark.parametrize("form", ["gml", "gexf", "graphml", "memory"])
def test_networkx_and_its_files(tmp_path, form):
    for kind, arcs in ((nx.Graph, None), (nx.DiGraph, PLAIN.arcs_hash)):
        if form == "memory":
            graph = own.from_python(network(kind), label_column="value")
        else:
            getattr(nx, f"write_{form}")(network(kind), tmp_path / "graph")
            graph = data.load(tmp_path / "graph", label_column="value")
        assert (graph.task_hash, graph.arcs_hash, graph.ids[5]) == (PLAIN.task_hash, arcs, "n5")


def test_graphml_with_an_unlisted_node_and_graph_tools_vectors(tmp_path):
    graph = nx.Graph(EDGES.tolist())
    for node in graph:
        graph.nodes[node].update(label=int(Y[node]), x=", ".join(map(float.hex, X[node])))
    text = "".join(nx.generate_graphml(graph)).replace('"string"', '"vector_float"')
    (path := tmp_path / "g.graphml").write_text(
        text.replace("</graph>", '<edge source="3" target="x"/></graph>')
    )
    assert "'x' is not an id" in refusal(path)
    read = data.load(path, unknown_nodes="drop", scaling="none")
    np.testing.assert_allclose(read.x, X[read.ids.astype(int)], rtol=1e-6)


def test_sparks_folders_and_ids_stored_as_floats(tmp_path):
    for name, table in {"nodes": frame(id=np.arange(N) + 1e10), "edges": LINKS + 10**10}.items():
        (folder := tmp_path / f"{name}.parquet").mkdir()
        (folder / "_SUCCESS").touch()
        table[:50].to_parquet(folder / "part-00000.snappy.parquet", index=False)
        table[50:].to_parquet(folder / "part-00001.snappy.parquet", index=False)
    assert data.load(tmp_path).task_hash == PLAIN.task_hash


def test_cytoscapes_edges_and_ends_of_one_name(tmp_path):
    nodes = frame(id=None, name=[f"G{node}" for node in range(N)]).to_csv(index=False)
    edges = "SUID,interaction,name\n" + "".join(f"{n},pp,G{a} (pp) G{b}\n" for n, (a, b) in enumerate(EDGES))
    assert data.load(write(tmp_path, nodes, edges)).task_hash == PLAIN.task_hash
    edges = LINKS.to_csv(index=False, sep="\t", header=["node_id", "node_id"])
    assert_same(data.load(write(tmp_path, frame().to_csv(index=False), edges)), PLAIN)


def test_ids_and_pandas_index_are_honoured(tmp_path):
    nodes, edges = frame(id=IDS).set_index("id"), pd.DataFrame(IDS[EDGES], columns=["source", "target"])
    x = nodes.drop(columns="label")
    np.savez(tmp_path / "g.npz", x=X, y=Y, edges=IDS[EDGES], node_ids=IDS)
    for graph in (
        own.from_python((nodes, edges)),
        own.from_arrays(x, edges, nodes.label),
        own.from_arrays(x, edges[["target", "source"]], nodes.label.sort_index()),
        own.from_arrays(X, (edges.source, edges.target), Y, ids=IDS),
        own.from_arrays(x, EDGES.T, Y),  # PyG's layout names rows
        data.load(tmp_path / "g.npz"),
    ):
        assert (graph.task_hash, graph.arcs_hash) == (PLAIN.task_hash, PLAIN.arcs_hash)
        assert graph.ids.tolist() == list(map(str, IDS))
    split = {
        "train": x.index[PART == 0],
        "val": pd.Series(PART == 1, x.index).sort_index(),
        "test": PART == 2,
    }
    assert own.from_arrays(x, edges, Y, **split).task_hash == WITH_SPLIT.task_hash
    assert own.from_arrays(x, edges, nodes.label[5:]).y.tolist() == [-1] * 5 + Y[5:].tolist()
    with pytest.raises(UserError, match="is not that of x"):
        own.from_arrays(x, edges, nodes.label.rename(str))
    assert PLAIN.ids is None


def test_frames_of_mixed_types():
    nodes = frame(id=None, city=np.array(["north", "south", "east"])[np.arange(N) % 3])
    assert own.from_arrays(pd.get_dummies(nodes.drop(columns="label")), LINKS, nodes.label).features == 6
    graph = own.from_python((nodes.astype({"city": "category"}), LINKS))
    columns = {name: places.tolist() for name, places in own.feature_columns(graph).items()}
    assert columns == {"city": [0, 1, 2], "f0": [3], "f1": [4], "f2": [5]}
    assert list(own.feature_columns(own.from_arrays(X, EDGES, Y, drop=[1]))) == ["0", "2"]


# Weights and direction.


def test_weights_add_up_survive_the_cache_and_follow_an_attack(tmp_path, monkeypatch):
    monkeypatch.setattr(own, "WORTH_KEEPING", 0)
    edges = "source,target,weight\n0,1,2\n0,1,3\n1,0,1\n2,1,\n3,3,9\n"
    folder = write(tmp_path, frame()[:20].to_csv(index=False), edges)
    first = data.load(folder)
    own.recent.clear()
    graph = data.load(folder)
    assert graph.arcs_hash == first.arcs_hash != data.load(folder, weight_column="none").arcs_hash
    assert graph.arcs[:3, :3].toarray().tolist() == [[0, 1, 0], [5, 0, 1], [0, 0, 0]]
    assert graph.weighted_adj[:3, :3].toarray().tolist() == [[0, 3, 0], [3, 0, 1], [0, 1, 0]]
    attacked = replace(graph, adj=adjacency(np.array([0, 0]), np.array([1, 2]), 20))
    assert attacked.arcs[:3, :3].toarray().tolist() == [[0, 1, 1], [5, 0, 0], [1, 0, 0]]


def test_a_direction_that_only_follows_the_rows_is_not_kept():
    """It would give away each node's row."""
    ordered = np.sort(EDGES)
    graph = own.from_arrays(X, ordered, Y)
    assert graph.arcs is None and PLAIN.arcs.nnz == len(EDGES)
    weighted = own.from_arrays(X, np.column_stack([ordered, np.arange(len(EDGES)) + 0.5]), Y)
    assert (weighted.arcs != weighted.arcs.T).nnz == 0 and weighted.arcs.max() == len(EDGES) - 0.5
    nodes, sorted_links = frame(), pd.DataFrame(ordered, columns=["source", "target"])
    for trained, later, arcs in ((sorted_links, LINKS, False), (LINKS, sorted_links, True)):
        encoding = own.from_python((nodes, trained)).encoding
        assert (own.from_memory((nodes, later), encoding, {}).arcs is not None) == arcs


# The split by time.


def test_the_oldest_nodes_train_and_the_newest_test():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(IDS, "D")
    nodes = frame(
        joined=days.strftime("%d %b %Y"), year=2000 + np.minimum(IDS // 35, 2), city=["a", "b"] * 60
    )
    assert own.dates_ignored_by_split(own.from_python((nodes, LINKS))) == ["joined"]

    graph = own.from_python((nodes, LINKS), seed=3, split_by="joined")
    assert [sorted(IDS[part]) for part in (graph.train, graph.test)] == [[*range(60)], [*range(90, N)]]
    assert graph.split == "time" and len(graph.val) == 30 and not own.dates_ignored_by_split(graph)
    by_year = own.from_python((nodes, LINKS), split_by="year", drop="year")
    assert [set(nodes.year[part]) for part in (by_year.train, by_year.val, by_year.test)] == [
        {2000},
        {2001},
        {2002},
    ]
    in_arrays = own.from_arrays(np.column_stack([X, IDS]), EDGES, Y, split_by=3, drop=[3])
    assert in_arrays.test.tolist() == graph.test.tolist()
    for flags, cause in [
        ({"split_by": "city"}, "not dates or numbers"),
        ({"split_by": "year", "split": "per-class"}, "Use one"),
    ]:
        with pytest.raises(UserError, match=cause):
            own.from_python((nodes, LINKS), **flags)
