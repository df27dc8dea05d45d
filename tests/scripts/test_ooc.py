"""ooc.py and Theorem 2, and the tables and figures that are made of its records."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from invented import seeds
from scipy.sparse.csgraph import shortest_path

import data
import ooc
import plots
import train_dagcn
from common import runs
from common.errors import UserError
from data.graph import adjacency
from engine import alignment, presets, runner
from engine.inputs import Inputs
from reports import cells, export, items

CPU = torch.device("cpu")


@pytest.fixture
def brief(monkeypatch):
    """A short MLP and CVAE."""
    monkeypatch.setattr(alignment, "MLP_SCHEDULE", replace(alignment.MLP_SCHEDULE, epochs=10))
    resolve = presets.resolve

    def shortened(trainer, graph, preset, given, out):
        return resolve(trainer, graph, preset, {"cvae_steps": 3, "cvae_hidden": 8, **given}, out)

    monkeypatch.setattr(presets, "resolve", shortened)


def test_lines_table_record_and_figures_agree(brief, tmp_path, capsys):
    command = ["--dataset", "synthetic", "--out", str(tmp_path), "--json", "--seeds", "2"]
    ooc.main([*command, "--csv", str(tmp_path / "nodes.csv")])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["seed"], line["graph"]) for line in lines] == [(r, g) for r in (0, 1) for g in ooc.GRAPHS]

    graph, nodes = data.load("synthetic"), list(csv.DictReader((tmp_path / "nodes.csv").open()))
    for line, column in zip(lines, ("group", "group_dsknn", "group_combined"), strict=False):
        groups = [node[column] for node in nodes if node["split"] == "test"]
        assert (line["uc_test"], line["ooc_test"]) == (groups.count("UC"), groups.count("OOC"))
    hops = shortest_path(graph.adj, indices=graph.train, unweighted=True).min(0)
    assert [float(node["label_distance"] or "inf") for node in nodes] == hops.tolist()
    assert [int(node["degree"]) for node in nodes] == graph.adj.sum(1).tolist()
    for node in nodes:
        assert (node["group"] == "UC") == (node["class_by_features"] == node["class_by_labels"])
        assert (node["group_combined"] == "UC") == ("UC" in (node["group"], node["group_dsknn"]))

    shelf = cells.arrange(runs.read_all(tmp_path))
    (cell,) = shelf.ooc
    leaves = [node["group"] for node in nodes if node["degree"] == "1" and node["split"] != "train"]
    bins = cell["details"]["by_degree"]
    assert (bins["bins"][1], bins["nodes"][1], bins["ooc"][1]) == ("1", len(leaves), leaves.count("OOC"))
    share = np.mean([100 * line["ooc_unlabelled"] / (600 - len(graph.train)) for line in lines[::3]])
    assert plots.ooc(shelf).axes[0].patches[0].get_height() == pytest.approx(share)
    formula = ooc.theorem2_formula(graph.nodes, graph.edges, len(graph.train))
    assert formula == pytest.approx(plots.theorem2(shelf).axes[0].lines[0].get_ydata()[2], abs=1e-4)

    as_cora = [
        seeds()[0] | stored | {"dataset": "cora", "split": "public", "changed": {}} for stored in cell.records
    ]
    text = "".join(map(export.markdown, items.tables(cells.arrange(as_cora)).values()))
    assert f"| {np.mean([line['uc_test'] for line in lines[::3]]):.0f} ±" in text and "*633*" in text
    assert f"| {formula:.3f} " in text


def test_a_rerun_under_either_rule_computes_nothing(brief, tmp_path, capsys, monkeypatch):
    command = ["--dataset", "synthetic", "--out", str(tmp_path)]
    ooc.main(command)
    first = capsys.readouterr().out
    monkeypatch.setattr(ooc, "align_both", None)
    ooc.main(command)
    assert capsys.readouterr().out == first and "synthetic (synthetic)" in first and "published" not in first
    ooc.main([*command, "--rule", "released", "--json"])
    (record,) = runs.read_all(tmp_path)
    line = json.loads(capsys.readouterr().out.splitlines()[0])
    assert line["uc_test"] == record["details"]["counts"]["released"]["original"]["uc_test"]


def counted(graph, out):
    chosen = presets.resolve(train_dagcn.TRAINER, graph, None, {}, out)
    return ooc.AlignmentRun(graph, chosen, 0, runner.Options(out)).record()["details"]


def test_unreached_nodes_are_ooc_unless_the_authors_rule_is_chosen(brief, tmp_path):
    graph = data.load("synthetic")
    alone = replace(graph, adj=adjacency(graph.train[:-1], graph.train[1:], graph.nodes))
    details = counted(alone, tmp_path)
    assert details["unreached_test"] == len(graph.test)
    assert details["counts"]["strict"]["original"]["uc_test"] == 0
    said_zero = alignment.mlp_probabilities(Inputs(alone), 0)[graph.test].argmax(1) == 0
    assert details["counts"]["released"]["original"]["uc_test"] == said_zero.sum() > 0
    assert details["by_distance"]["nodes"] == [0] * 6 + [graph.nodes - len(graph.train)]


def test_test_labels_change_nothing(brief, tmp_path):
    graph = data.load("synthetic")
    y = graph.y.copy()
    y[graph.test] = (y[graph.test] + 1) % graph.classes
    assert counted(replace(graph, y=y), tmp_path) == counted(graph, tmp_path)


def test_the_dsknn_graph_is_the_one_that_dagcn_trains_on(brief, tmp_path):
    graph = data.load("synthetic")
    s = presets.resolve(
        train_dagcn.TRAINER, graph, None, {"epochs": 1, "similarity": "both"}, tmp_path
    ).settings
    model, _ = train_dagcn.train(g := Inputs(graph, CPU, s.normalise), s)
    theirs = alignment.align(g, 0, g.cached(model, None)[1][1])
    ours = ooc.align_both(Inputs(graph, CPU, s.normalise), s, 0)[1]
    assert (ours.by_labels == theirs.by_labels).all() and (ours.by_features == theirs.by_features).all()


def test_a_users_own_graph_keeps_its_ids(brief, tmp_path):
    rows = (f"={n},{n % 2 + n / 99},{n % 5},{'ab'[n % 2]}" for n in range(40))
    (tmp_path / "nodes.csv").write_text("\n".join(["id,x,z,label", *rows]))
    (tmp_path / "edges.csv").write_text("\n".join(["source,target", *(f"={n},={n + 2}" for n in range(38))]))
    ooc.main(
        ["--dataset", str(tmp_path), "--out", str(tmp_path / "runs"), "--csv", str(tmp_path / "out.csv")]
    )
    nodes = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [node["node"] for node in nodes] == [f"'={n}" for n in range(40)]
    assert {node["class_by_features"] for node in nodes} <= {"a", "b"}
    with pytest.raises(UserError, match="--csv"):
        ooc.main(["--dataset", str(tmp_path), "--csv", str(tmp_path / "nodes.csv")])


def test_cora_is_near_the_published_count(real, script, tmp_path):
    real("cora")
    done = script("ooc.py", "--dataset", "cora", "--rule", "released", "--json", "--out", tmp_path)
    original = json.loads(done.stdout.splitlines()[0])
    assert (
        original["uc_test"] == pytest.approx(633, rel=0.05)
        and original["ooc_test"] == 1000 - original["uc_test"]
    )
    assert "published UC test: 633" in done.stderr


def test_formula_by_hand():
    by_hand = (1 - 1 / 6) * (1 - 1 / 5) * (1 - 8 / 28) * (1 - 6 / 28) * (1 - 6 / 26)
    assert ooc.theorem2_formula(6, 4, 1) == pytest.approx(by_hand)
    assert ooc.theorem2_formula(4, 6, 4) == 0


@pytest.mark.parametrize("n", [6, 7])
def test_a_random_graph_can_hold_every_pair_once(n):
    graph = ooc.random_graph(n, n * (n - 1) // 2, np.random.default_rng(0))
    assert (graph.toarray() == 1 - np.eye(n)).all()


def test_unreached_on_a_path():
    assert ooc.unreached(adjacency(np.arange(9), np.arange(1, 10), 10), np.array([0, 8])) == 0.3


def test_simulation_follows_the_poisson_limit_and_the_formula_does_not():
    n, m, q = 20_000, 40_000, 1_000
    sweep = ooc.theorem2_sweep(ooc.random_graph(n, m, np.random.default_rng(1)), m, q, 0)
    s, d, at = q / n, 2 * m / n, sweep["labels"].index(q)
    limit = (1 - s) * np.exp(-d * (1 - (1 - s) * np.exp(-d * s)))
    assert [sweep["random_graph"][at], sweep["real_graph"][at]] == pytest.approx([limit] * 2, abs=0.01)
    assert sweep["formula"][at] > limit + 0.15
