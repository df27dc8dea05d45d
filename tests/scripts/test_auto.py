"""train_auto.py and its checkpoints, as a user meets them."""

import json
import re
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from toys import toy

import api
import checkpoints
import predict
import train_auto
from common import fingerprint
from common.errors import UserError
from data.graph import UNLABELLED, no_nodes
from engine import memory, precision, tensor_files, training
from engine.adam import Adam
from extensions.auto import experts, mixing
from extensions.auto.experts import Expert

FIXTURES = ROOT / "tests" / "fixtures"
SIX = "mlp,gcn,link,trees,kernels,deep"
SMALL = "deep.layers=2 deep.hidden=8"
SHORT = ["--dataset", "graph", "--device", "cpu", "--epochs", 6, "--validate-every", 2, "--no-refit"]


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    """A folder called graph, in the working directory."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(FIXTURES / "graph", "graph"))


@pytest.fixture(autouse=True)
def quicker(monkeypatch, all_experts_count):
    """Fingerprints and the groups' MLP would be most of a toy run."""
    monkeypatch.setattr(fingerprint, "of_run", lambda script, settings: "code")
    monkeypatch.setattr(
        train_auto, "TRAINER", replace(train_auto.TRAINER, adds_groups=lambda s, graph: False)
    )


@pytest.fixture
def auto(trainer):
    def run(names, *flags, status=0):
        return trainer(train_auto, *SHORT, "--experts", names, *flags, status=status)

    return run


@pytest.fixture
def trained(monkeypatch):
    """The names of the experts, as they start to train."""
    names, train = [], Expert.train
    monkeypatch.setattr(Expert, "train", lambda expert, g: names.append(expert.name) or train(expert, g))
    return names


def fit(graph, names=SIX, **settings):
    return api.fit("auto", graph, experts=names, expert_settings=SMALL, **{"epochs": 6} | settings)


def same_weights(one, other):
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)


def stored(path):
    return checkpoints.read(Path(path)).weights


@pytest.mark.parametrize("refit", [False, True])
def test_test_labels_steer_nothing(refit):
    graph = toy(edges=200)
    changed, removed = graph.y.copy(), graph.y.copy()
    changed[graph.test], removed[graph.test] = (graph.y[graph.test] + 1) % 3, UNLABELLED
    graphs = graph, replace(graph, y=changed), replace(graph, y=removed, test=no_nodes())
    first, *others = (fit(one, refit=refit, device="cpu") for one in graphs)
    assert others[0].record["test_acc"] != first.record["test_acc"]
    for other in others:
        assert same_weights(other.model.state_dict(), first.model.state_dict())
        np.testing.assert_array_equal(other.probabilities(), first.probabilities())
        assert other.record["details"]["val"] == first.record["details"]["val"]
    known = first.model.reader.labels.max(0).values.numpy() != UNLABELLED
    assert set(known.nonzero()[0]) == {*graph.train, *(graph.val if refit else ())}


def test_a_refit_leaves_the_figures_that_compare_with_other_methods():
    plain, refitted = (fit(toy(150), refit=refit, device="cpu") for refit in (False, True))
    before, after = plain.record["details"], refitted.record["details"]
    assert refitted.record["val_score"] == plain.record["val_score"] and after["val"] == before["val"]
    assert after["test"]["losses"][mixing.UNREFITTED] == before["test"]["loss"] != after["test"]["loss"]
    assert f"Before that, its test accuracy was {plain.record['test_acc']:.2f}" in repr(refitted)
    assert "validation labels" not in repr(plain)


def test_the_leaderboard_is_the_record_and_json_is_alone(auto, trained):
    done = auto("mlp,gcn,kernels", "--json")
    (record,), lines = done.records, auto("mlp,gcn,kernels").out.splitlines()
    assert sorted(trained) == ["gcn", "kernels", "mlp"]  # the second command found the record
    assert "expert 3 of 3" in done.err and lines[2] in done.err

    shown = {name: (float(score), float(weight)) for name, score, weight, *_ in map(str.split, lines[2:6])}
    assert shown.pop("mixture") == pytest.approx((record["val_score"], 1), abs=0.006)
    assert list(shown.values()) == sorted(shown.values(), key=lambda pair: -pair[0])
    for row in record["details"]["leaderboard"]:
        expected = record["details"]["val"]["scores"][row["name"]], row["weight"]
        assert shown[row["name"]] == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("steps", [15, 21], ids=["in the last expert", "in the refit"])
def test_an_interrupted_run_resumes_to_the_same_model(auto, monkeypatch, steps):
    flags = ["mlp,deep,kernels,trees,link", "--refit", "--json", "--expert-settings", SMALL]
    monkeypatch.setattr(training, "SAVE_EVERY", 0)
    taken, step = [], Adam.step

    def counted(optimiser):
        taken.append(training.run_state.title)
        if len(taken) == steps:
            raise KeyboardInterrupt
        step(optimiser)

    monkeypatch.setattr(Adam, "step", counted)
    auto(*flags, status=130)
    (resumed,) = auto(*flags, "--save", "resumed.pt").records
    in_both = len(taken)
    (whole,) = auto(*flags, "--save", "whole.pt").records
    assert in_both <= (len(taken) - in_both) + 3  # the steps since a validation are taken again
    assert same_weights(stored("resumed.pt"), stored("whole.pt")) and resumed["epochs"] == whole["epochs"]
    assert not list(Path("out/unfinished").glob("*/"))


def test_each_finished_expert_is_recalled_after_an_interruption(auto, trained, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(mixing, "with_ablations", interrupt)
        auto(SIX, status=130)
    assert "damaged" not in auto(SIX).err and sorted(trained) == sorted(SIX.split(","))


@pytest.mark.parametrize("lack", ["library", "memory"])
def test_an_expert_lost_to_the_machine_is_tried_again_and_no_other(auto, trained, lack):
    with pytest.MonkeyPatch.context() as patch:
        if lack == "library":
            patch.setitem(sys.modules, "lightgbm", None)
        else:
            patch.setattr(memory, "available", lambda device: 10**9 * (not trained))
        assert "The same command tries that one again" in auto("mlp,trees").out
    trained.clear()
    for _ in range(2):
        assert "again" not in auto("mlp,trees").out and trained == ["trees"]


def test_logs_groups_and_flips(auto):
    Path("flips.csv").write_text("source,target,action\nc001,c002,add\n")
    done = auto(
        "mlp,gcn,trees", "--refit", "--log-dir", "logs", "--groups", "--perturb", "flips.csv", "--json"
    )
    (record,), (curve,) = done.records, map(pd.read_csv, Path("logs").glob("*/curve.csv"))
    assert set(curve["name"]) == {"mlp", "gcn"} and len(curve) == 6 and curve["step"].is_monotonic_increasing
    assert "flips.csv" in record["perturb"]
    assert any("trees" in group.get("parts", ()) for group in record["details"]["val"]["groups"].values())


@pytest.mark.parametrize(
    "settings", [{"normalise": True, "directed": True, "gate": True}, {"oversample": True, "memory": "low"}]
)
def test_a_saved_model_answers_as_training_did(settings):
    run = fit("graph", **settings)
    run.save("model.pt")
    again, test = api.load("model.pt", "graph"), run.graph.test
    np.testing.assert_allclose(again.probabilities(), run.probabilities(), atol=1e-5)
    np.testing.assert_allclose(
        again.probabilities()[test], run.model.assessed.probabilities[test].cpu(), atol=1e-5
    )
    for expert in experts.read(run.record["settings"]["expert_settings"]):
        assert (expert.s.normalise, expert.s.oversample) == (
            "normalise" in settings,
            "oversample" in settings,
        )


def test_bf16_trains_the_experts_and_float32_answers(monkeypatch):
    monkeypatch.setattr(precision, "lacking", lambda name, device: "")
    monkeypatch.setattr(precision, "MIN_ENTRIES", 1)
    wide = {"experts": "gcn,deep,kernels", "expert_settings": "deep.hidden=64 deep.layers=2", "epochs": 4}
    plain, rounded = (api.fit("auto", toy(dense=True), **wide, precision=one) for one in ("float32", "bf16"))
    assert rounded.record["settings"]["precision"] == "bf16" and rounded.probabilities().dtype == np.float32
    assert 0 < abs(plain.probabilities() - rounded.probabilities()).mean() < 0.05


def test_flags_reach_every_expert_and_expert_settings_one(trainer, trained):
    flags = ["--show", "--lr", 0.5, "--expert-settings", "trees.lr=0.25 new.method=gat new.heads=2"]
    words = json.loads(trainer(train_auto, *flags).out)["expert_settings"]
    found = {expert.name: expert.s for expert in experts.read(words)}
    listed = [expert.name for expert in train_auto.EXPERTS if not expert.needs]
    assert list(found) == [*listed, "new"] and not trained
    assert found.pop("trees").lr == 0.25 and {s.lr for s in found.values()} == {0.5}
    assert (found["new"].model, found["new"].heads) == ("gat", 2)
    assert (
        json.loads(trainer(train_auto, "--show", "--expert-settings", words).out)["expert_settings"] == words
    )


def test_an_edited_list_is_a_new_run_and_old_checkpoints_still_open(auto, monkeypatch):
    monkeypatch.setattr(train_auto, "EXPERTS", [Expert("mine", "sgc"), Expert("mixed", "mowst-joint-gcn")])
    (first,) = auto("", "--json", "--save", "model.pt").records
    before = api.load("model.pt", "graph").probabilities()
    monkeypatch.setattr(train_auto, "EXPERTS", [Expert("mine", "sage", hidden=5)])
    (second,) = auto("", "--json").records
    assert second["id"] != first["id"] and len(second["details"]["leaderboard"]) == 1
    assert [row["remark"] for row in first["details"]["leaderboard"]] == ["", ""]
    np.testing.assert_array_equal(api.load("model.pt", "graph").probabilities(), before)

    train_auto.EXPERTS.append(Expert("mine", "gcn"))
    assert "the same name" in auto("", status=1).err


def test_a_model_in_the_users_own_file_joins_by_a_flag_and_keeps_its_defaults(auto, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, in_channels, out_channels, hidden=5, skip=0.5):\n"
        "        super().__init__(in_channels, out_channels)\n"
        "    def forward(self, x, edge_index):\n"
        "        return super().forward(x)\n"
    )
    (record,) = auto("mlp,mine.py:Net", "--expert-settings", "mine.py:Net.skip=0.25", "--json").records
    _, mine = experts.read(record["settings"]["expert_settings"])
    assert (mine.s.hidden, mine.s.skip) == (5, 0.25) and "Net" in record["details"]["val"]["scores"]
    assert "no keyword layers" in auto("mine.py:Net", "--expert-settings", "Net.layers=3", status=1).err
    assert "two experts are called Net" in auto("mine.py:Net,yours.py:Net", status=1).err


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--experts", "mlp,tres", "no expert 'tres'"),
        ("--expert-settings", "tres.depth=2", "no expert 'tres'"),
        ("--expert-settings", "trees.dept=2", "Did you mean depth?"),
        ("--expert-settings", "trees.depth=99", "the expert trees: --depth must be"),
        ("--expert-settings", "trees", "EXPERT.SETTING=VALUE"),
        ("--expert-settings", "new.method=gnc", "the expert new: --model must be one of"),
        ("--expert-settings", "new.method=3", "needs a method"),
        ("--expert-settings", "new.method=auto", "other than auto"),
        ("--expert-settings", "a,b.method=gcn", "cannot be called"),
        ("--expert-settings", "gcn.precision=bf16", "one precision"),
        ("--experts", "weights", "have no weights"),
        ("--time-limit", "nan", "--time-limit must be"),
    ],
)
def test_bad_experts_get_one_line(trainer, trained, flag, value, cause):
    (line,) = trainer(train_auto, flag, value, status=1).err.splitlines()
    assert line.startswith("error: ") and cause in line and not trained


def test_if_all_fail_the_error_is_one_line(trainer):
    flags = ["--experts", "mlp,link", "--lr", 1e6, "--weight-decay", 1e6, "--optimiser", "adamw"]
    *progress, line = trainer(train_auto, *flags, status=1).err.splitlines()
    assert len(progress) == 2 and line.startswith(
        "error: no expert could be trained: mlp failed: the loss is"
    )


def predicted(*flags, checkpoint="model.pt", dataset="graph"):
    predict.main(["--checkpoint", str(checkpoint), "--dataset", dataset, "--csv", "out.csv", *flags])
    return pd.read_csv("out.csv", index_col="id")


def test_a_rare_class_is_answered_in_the_csv_as_in_the_record():
    rng, fraud = np.random.default_rng(0), np.arange(800) % 20 == 0
    x, y = rng.normal(size=(800, 3)) + 1.2 * fraud[:, None], np.where(fraud, "fraud", "ok")
    np.savez("rare.npz", x=x, y=y, edges=[(n, (n + 7) % 800) for n in range(800)])
    run = fit("rare.npz", "mlp,kernels", epochs=30)
    run.save("model.pt")
    rows, test = predicted("--probabilities", dataset="rare.npz"), run.graph.test

    recalls = (rows["prediction"] == y).iloc[test].groupby(y[test]).mean()
    assert run.record["settings"]["metric"] == "balanced-accuracy" and recalls.mean() > 0.65
    assert 100 * recalls.mean() == pytest.approx(run.record["test_score"], abs=1e-3)
    of_answer = rows["probability_fraud"].where(rows["prediction"] == "fraud", rows["probability_ok"])
    assert rows["probability"].equals(of_answer) and rows["probability"].min() < 0.5
    assert rows["probability_fraud"].mean() == pytest.approx(0.05, abs=0.02)  # they stay probabilities


@pytest.fixture
def model():
    """Each of its experts has a weight. tests/fixtures/README.md has the command."""
    return Path(shutil.copy(FIXTURES / "auto-1.pt", "model.pt"))


def rewrite(path, change):
    change(pd.read_csv(path, dtype=str)).to_csv(path, index=False)


def test_the_stored_checkpoint_predicts_as_it_did_without_lightgbm(model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    then = pd.read_csv(FIXTURES / "auto-1.csv", index_col="id")
    # The file holds the error of a solve that had not converged, whose residual was 1e-3.
    pd.testing.assert_frame_equal(predicted("--probabilities")[then.columns], then, atol=1e-3)
    out, err = capsys.readouterr()
    record = checkpoints.read(model).record
    assert f"test accuracy {record['test_acc']:.2f} " in out and "warning" not in err
    assert f"cross-fitted: {record['val_acc']:.2f}" in out and stored(model)["used"].all()


@pytest.mark.parametrize(
    "change",
    [
        lambda nodes: nodes.sample(frac=1, random_state=0),
        lambda nodes: nodes.drop(columns="label"),
        lambda nodes: nodes.assign(label="basic"),
    ],
    ids=["rows reordered", "no labels", "other labels"],
)
def test_neither_the_order_of_the_rows_nor_the_labels_given_matter(model, graph, change):
    before = api.load(model, "graph")
    rewrite(graph / "nodes.csv", change)
    after = api.load(model, "graph")
    by_id = (run.probabilities()[run.graph.node_ids.argsort()] for run in (before, after))
    np.testing.assert_allclose(*by_id, atol=1e-5)


def test_new_nodes_are_answered_and_old_ones_may_go(model, graph):
    before, gone = predicted(), [f"c{number:03}" for number in range(30, 40)]
    rewrite(graph / "nodes.csv", lambda nodes: pd.concat([nodes[:2].assign(id=["lone", "twin"]), nodes]))
    rewrite(graph / "nodes.csv", lambda nodes: nodes[~nodes["id"].isin(gone)])
    rewrite(graph / "edges.csv", lambda edges: pd.concat([edges, edges.replace("c002", "twin")]))
    rewrite(graph / "edges.csv", lambda edges: edges[~edges.isin(gone).any(axis=1)])
    after = predicted()
    assert list(after.index) == ["lone", "twin", *before.index.drop(gone)]
    assert after["prediction"]["twin"] == before["prediction"]["c002"]
    assert (after["prediction"][2:] == before["prediction"].drop(gone)).mean() > 0.9


def test_a_graph_with_no_features_takes_new_nodes(graph):
    rewrite(graph / "nodes.csv", lambda nodes: nodes[["id", "label"]])
    run = fit("graph")
    run.save("model.pt")
    with (graph / "nodes.csv").open("a") as file:
        file.write("new,\n")
    grown = api.load("model.pt", "graph").probabilities()
    near = (run.model.far.farness(run.graph) == 0).numpy()
    np.testing.assert_allclose(grown[:-1][near], run.probabilities()[near], atol=1e-3)
    np.testing.assert_allclose(
        grown[:-1], run.probabilities(), atol=1e-2
    )  # it moves the far nodes' class shares
    assert grown[-1].sum() == pytest.approx(1)


def test_another_graph_is_refused_unless_no_expert_needs_the_old_one(model, graph):
    fit("graph", "mlp,gcn").save("free.pt")
    rewrite(graph / "edges.csv", lambda edges: edges.assign(target=np.roll(edges["target"], 7)))
    with pytest.raises(UserError, match=r"only \d+% of the nodes or edges.*--experts mlp,gcn\.$"):
        api.load(model, "graph")
    assert len(predicted(checkpoint="free.pt")) == 120


def test_corrected_labels_are_said_to_be_unused(model, graph, capsys):
    predicted()
    assert "not used" not in capsys.readouterr().err
    labelled = np.flatnonzero(stored(model)["reader.labels"][0] > 0)[:3]  # so none is "basic"
    rewrite(
        graph / "nodes.csv",
        lambda nodes: nodes.assign(label=nodes["label"].mask(nodes.index.isin(labelled), "basic")),
    )
    predicted()
    assert "3 labels in graph differ from those of training, and are not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("mlp,gcn", ""),
        ("mlp,link", "hashes of your node ids, but no labels"),
        ("mlp,kernels", "52 of your labels"),
    ],
)
def test_a_checkpoint_holds_ids_and_labels_only_for_an_expert_that_reads_them(auto, names, said):
    line = next(line for line in auto(names, "--save", "model.pt").err.splitlines() if "saved" in line)
    weights = stored("model.pt")
    assert said in line and ("It holds" in line) == bool(said)
    assert bool(len(weights["reader.keys"])) == weights["reader.edges"].any() == bool(said)
    assert (weights["reader.labels"] > 0).any() == ("kernels" in names)


@pytest.mark.parametrize(("row", "added"), [(170, 0), (199, 0), (170, 5)])
def test_a_deleted_row_is_refused_where_rows_are_the_only_ids(row, added):
    graph = toy(200, dense=True, edges=800)
    np.savez("old.npz", x=graph.x, y=graph.y, edge_index=graph.adj.nonzero())
    fit("old.npz", "link", epochs=2).save("model.pt")

    def save(rows):
        x, edges = np.vstack([graph.x[rows], graph.x[:added] + 0.1]), graph.adj[rows][:, rows].nonzero()
        np.savez("new.npz", x=x, edge_index=edges)
        return "new.npz"

    assert len(api.load("model.pt", save(np.arange(200))).probabilities()) == 200 + added
    with pytest.raises(UserError, match="rows seem to have been deleted"):
        api.load("model.pt", save(np.delete(np.arange(200), row)))


def write_graph(folder, x, labels, **edges):
    Path(folder).mkdir()
    nodes = pd.DataFrame(x).add_prefix("f").assign(label=labels)
    nodes.to_csv(f"{folder}/nodes.csv", index_label="id")
    pd.DataFrame(edges).to_csv(f"{folder}/edges.csv", index=False)


@pytest.mark.parametrize("trained_on", ["old", "all"])
def test_a_region_with_no_labels_is_answered_as_well_as_gcn_does(trained_on, capsys):
    rng, y = np.random.default_rng(0), np.arange(1200) % 4
    x, labels = (
        rng.normal(size=(1200, 4)) + np.eye(4)[y],
        np.where(np.arange(1200) < 600, np.array([*"abcd"])[y], ""),
    )
    source, target = rng.integers(600, size=(2, 7200)) + 600 * (np.arange(7200) >= 3600)
    target = np.where(rng.random(7200) < 0.6, target - y[target] + y[source], target)
    write_graph("old", x[:600], labels[:600], source=source[:3600], target=target[:3600])
    write_graph("all", x, labels, source=source, target=target)
    run = fit(trained_on, "mlp,gcn,link,kernels", epochs=60)
    run.save("model.pt")
    loaded = api.load("model.pt", "all")
    p, votes = loaded.probabilities()[600:], loaded.model.votes(loaded.g)
    accuracy, expected = np.mean(p.argmax(1) == y[600:]), p.max(1).mean()

    assert accuracy > np.mean(votes["gcn"][0].argmax(1).numpy()[600:] == y[600:]) - 0.01 > 0.8
    assert expected == pytest.approx(accuracy, abs=0.05)
    assert votes["kernels"][1][:600].median() > 0.2 and not votes["kernels"][1][600:].any()
    assert re.search(
        rf"66\.\d% of the nodes outside training .* {100 * expected:.1f}", capsys.readouterr().err
    )
    assert run.record["details"]["far"]["share"] == pytest.approx(2 / 3 * (trained_on == "all"), abs=0.02)


@pytest.mark.parametrize(("signal", "idle"), [("weights", "direction"), ("direction", "weights")])
def test_a_class_that_is_only_in_the_edges_weights_or_direction_is_found(signal, idle):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 2)), rng.integers(2, size=400)
    source, target = rng.integers(400, size=(2, 3000))
    weight = rng.lognormal(size=3000, sigma=0.5)
    if signal == "weights":
        weight *= np.where(y[source] == y[target], 5, 1)
    else:
        source, target = np.where(y[source] > y[target], (target, source), (source, target))
    write_graph("edges", x, y, source=source, target=target, weight=weight)
    run = fit("edges", "gcn,weights,direction", epochs=20)
    rows = {row["name"]: row for row in run.record["details"]["leaderboard"]}
    assert run.record["test_acc"] > 90 and rows[idle]["remark"] == f"skipped: no gain from the edges' {idle}"

    run.save("model.pt")
    np.testing.assert_allclose(api.load("model.pt", "edges").probabilities(), run.probabilities(), atol=1e-5)
    write_graph("plain", x, y, source=[*source, *target], target=[*target, *source])
    with pytest.raises(UserError, match=f"have no {signal}, which the expert {signal} found useful"):
        api.load("model.pt", "plain")


def test_some_nodes_embeddings_and_routing(model):
    whole = predicted("--probabilities")
    some = predicted("--probabilities", "--nodes", "c050", "c003", "--embeddings", "rows.npy")
    pd.testing.assert_frame_equal(some, whole.loc[["c050", "c003"]])
    np.testing.assert_allclose(np.exp(np.load("rows.npy")), some.filter(like="probability_"), atol=1e-5)
    with pytest.raises(UserError, match="Mowst"):
        predicted("--routing", "threshold")


def refusal(saved):
    """Why a checkpoint with this content cannot predict, if it cannot. Any other error fails the test."""
    try:
        g, model = checkpoints.rebuild(saved, train_auto.TRAINER, stored_graph(), torch.device("cpu"))
        model.predict(g)
    except UserError as error:
        assert "\n" not in str(error)
        return str(error)
    return ""


@cache
def stored_graph():
    return predict.load_graph(checkpoints.read(FIXTURES / "auto-1.pt"), str(FIXTURES / "graph"), {})


RECIPES = [
    "deep.layers=100000000",
    "deep.layers=1000",
    "deep.hidden=1000000",
    "link.hidden=3",
    "trees.depth=10",
    "trees.depth=60",
    "gcn.method=auto",
    "gcn.method=os",
    "gcn.method=[]",
    "gcn.method=mowst-auto",
    "extra.method=gcn",
    "extra.lr=1",
    "word",
]


def test_edited_recipes_are_refused(model):
    saved = checkpoints.read(model)
    settings = saved.record["settings"]
    for recipes in ["", *(f"{settings['expert_settings']} {one}" for one in RECIPES)]:
        settings["expert_settings"], before = recipes, settings["expert_settings"]
        assert re.search("does not fit|is damaged", refusal(saved)), recipes[-30:]
        settings["expert_settings"] = before
    assert not refusal(saved)


DAMAGE = {
    "missing": None,
    "empty": lambda one: one.new_zeros(0, 1),
    "huge": lambda one: one.new_zeros(()).expand(2**40),
    "negative": lambda one: torch.full_like(one, -7),
    "NaN or large": lambda one: torch.full_like(one, torch.nan if one.is_floating_point() else 2**30),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_damaged_arrays_never_crash_or_hang(model, how):
    saved = checkpoints.read(model)
    _, rebuilt = checkpoints.rebuild(saved, train_auto.TRAINER, stored_graph(), torch.device("cpu"))
    saved = replace(saved, weights=rebuilt.state_dict() | {"far.usual_density": torch.tensor(0.3)})
    of_layers = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    for name in [name for name in saved.weights if name.rpartition(".")[2] not in of_layers]:
        weights = {key: one for key, one in saved.weights.items() if key != name}
        weights |= {name: DAMAGE[how](saved.weights[name])} if DAMAGE[how] else {}
        assert refusal(replace(saved, weights=weights)) or how in ("negative", "NaN or large"), name


def test_answers_that_are_nan_are_not_written(model):
    content = tensor_files.load(model, "checkpoint")
    content["weights"]["reader.moments"].fill_(torch.nan)
    tensor_files.save(model, "checkpoint", content)
    with pytest.raises(UserError, match="gives NaN"):
        predicted()
    assert not Path("out.csv").exists()
