"""Rankings and explanations, on planted graphs whose cause is known."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import api
from data import own
from data.graph import Graph, adjacency, feature_matrix, listed_edges
from predictions import causes

NODES = 400


def planted(folder, cause):
    """The class follows a node's own `income`, its `plan`, or a `flagged` neighbour. All else is noise."""
    rng, ids = np.random.default_rng(0), np.array([f"n{number}" for number in range(NODES)])
    source, target = rng.integers(NODES, size=(2, 2 * NODES))
    adj, flagged = adjacency(source, target, NODES), rng.random(NODES) < 0.15
    nodes = pd.DataFrame({"id": ids, "age": rng.normal(40, 9, NODES), "income": rng.normal(50, 9, NODES)})
    nodes = nodes.assign(flagged=flagged, plan=rng.choice(list("ABCD"), NODES))
    truth = {"income": nodes.income > 50, "plan": nodes.plan < "C", "flagged": adj @ flagged > 0}[cause]
    nodes["label"] = np.where(truth ^ (rng.random(NODES) < 0.05), "yes", "no")
    nodes.to_csv(folder / "nodes.csv", index=False)
    pd.DataFrame({"source": ids[source], "target": ids[target]}).to_csv(folder / "edges.csv", index=False)
    return nodes, adj


@pytest.mark.parametrize(("method", "cause"), [("mlp", "income"), ("sage", "plan")])
def test_a_nodes_own_column_is_found(method, cause, tmp_path):
    nodes, _ = planted(tmp_path, cause)
    model = api.fit(method, tmp_path, epochs=40, keep=[cause])
    ranking = model.importance().set_index("shuffled")["points lost"]
    assert set(ranking.index) == {"age", "income", "flagged", "plan", causes.EDGES}
    assert ranking.index[0] == cause and ranking[cause] > 25 and ranking.drop(cause).abs().max() < 8

    tables = model.explain(nodes.id[nodes.income.idxmax()])
    assert tables["columns"].column[0] == cause and tables["columns"]["log-odds added"][0] > 1
    assert ("neighbours" in tables) == (method == "sage") and "experts" not in tables


@pytest.mark.parametrize(
    ("method", "settings"), [("sage", {}), ("auto", {"experts": "mlp,trees", "refit": False})]
)
def test_the_one_flagged_neighbour_is_found(method, settings, tmp_path):
    nodes, adj = planted(tmp_path, "flagged")
    model = api.fit(method, tmp_path, epochs=60, **settings)
    ranking = model.importance().set_index("shuffled")["points lost"]
    assert set(ranking.index[:2]) == {"flagged", causes.EDGES} and ranking.iloc[1] > 25 > 8 > ranking.iloc[2]

    flagged = nodes.flagged.to_numpy()
    for node in np.flatnonzero((adj @ flagged == 1) & (adj.sum(1) == 4) & ~flagged)[:3]:
        (culprit,) = nodes.id[flagged & (adj[[node]].toarray()[0] > 0)]
        tables = model.explain(nodes.id[node])
        first = tables["neighbours"].iloc[0]
        assert first.neighbour == culprit and first["probability without it"] < 0.5
        assert tables["columns"].column[0] == "flagged"
    if method == "auto":
        leader = tables["experts"].sort_values("weight").iloc[-1]
        assert (leader.expert, leader["its answer"]) == ("trees", "yes")


def test_one_word_of_hundreds_is_found_in_few_passes():
    rng = np.random.default_rng(0)
    x = rng.random((NODES, 300)) < 0.03
    x[:, 217] = y = np.arange(NODES) % 2
    graph = Graph("words", feature_matrix(x), adjacency(*rng.integers(NODES, size=(2, 900)), NODES), y, 2)
    passes = []

    def reads_217(altered):
        passes.append(sp.issparse(altered.x))
        return altered.x[:, [217]].toarray()[:, 0]

    first, second, *_ = causes.importance(graph, lambda g: 100 * np.mean(reads_217(g) == y), 1000, True)
    assert first["shuffled"] == "217" and first["points lost"] > 40 and second["points lost"] == 0
    assert all(passes) and len(passes) <= causes.PASSES + 3
    (row,) = causes.of_answer(graph, 1, lambda g: 0.1 + 0.8 * reads_217(g)[1], True)["columns"]
    assert row["column"] == "217" and row["probability without it"] == pytest.approx(0.5)


def test_values_are_shown_as_the_user_wrote_them():
    nodes = pd.DataFrame({"id": list("abcdefgh"), "label": list("xyxyxyxy"), "plan": list("AABBCCAA")})
    nodes = nodes.assign(
        spend=[0, 27.89, None, 1500, 3, 4, 8, 9], since=[f"2021-0{m}-13" for m in range(1, 9)]
    )
    graph = own.from_python((nodes, pd.DataFrame({"source": ["a"], "target": ["b"]})))
    assert causes.values_of(graph, 1) == {"plan": "A", "since": "2021-02-13", "spend": "27.89"}
    assert [causes.values_of(graph, node)["spend"] for node in (0, 2)] == ["0", None]


def test_weights_and_direction_move_with_their_edges():
    source, target, weights = np.array([0, 1, 3]), np.array([1, 2, 1]), np.array([2.0, 3.0, 4.0])
    adj = adjacency(source, target, 4)
    graph = Graph("path", np.eye(4, dtype=np.float32), adj, np.zeros(4, int), 1)
    graph = replace(graph, listed_edges=listed_edges(source, target, adj, weights))
    order = np.array([2, 0, 3, 1])
    shuffled = causes.with_edges_shuffled(graph, order)
    np.testing.assert_array_equal(shuffled.arcs.toarray(), graph.arcs.toarray()[np.ix_(order, order)])
    cut = causes.without_edges(graph, 1, np.array([0, 2]))
    assert cut.edges == 1 and cut.adj.dtype == np.float32 and cut.arcs.data.tolist() == [4]


def test_a_model_tied_to_its_edges_is_explained_by_its_columns(tmp_path):
    planted(tmp_path, "income")
    model = api.fit("gcn-lpa", tmp_path, epochs=3)
    assert list(model.explain("n1")) == ["columns"] and causes.EDGES not in set(model.importance().shuffled)


def test_altered_graphs_leave_nothing_in_the_cache(tmp_path):
    planted(tmp_path, "income")
    model, cache = api.fit("tutor", tmp_path, epochs=2), os.environ["GRAPH_CACHE"]
    before = set(tmp_path.rglob("*.pt"))
    model.explain("n1")
    assert before and set(tmp_path.rglob("*.pt")) == before and os.environ["GRAPH_CACHE"] == cache
