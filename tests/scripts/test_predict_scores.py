"""predict.py on the graph as it grows: each row's role, later labels, thresholds, and what is stored."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT

import api
import predict
import train_auto
from common.errors import UserError
from engine import tensor_files

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A GCN, saved as model.pt, that knows the first 300 nodes of example/ and 250 of their rows' labels."""
    monkeypatch.chdir(tmp_path)
    nodes = pd.read_csv(ROOT / "example" / "nodes.csv")
    write(nodes.iloc[:300].assign(label=nodes.label[:250]))
    model = api.fit("gcn", "graph", epochs=25)
    model.save("model.pt")
    write(nodes)
    return model


def write(nodes):
    edges = pd.read_csv(ROOT / "example" / "edges.csv")
    Path("graph").mkdir(exist_ok=True)
    nodes.to_csv("graph/nodes.csv", index=False)
    edges[edges.isin(set(nodes.id)).all(axis=1)].to_csv("graph/edges.csv", index=False)


def predicted(flags="", checkpoint="model.pt", dataset="graph"):
    predict.main(
        ["--checkpoint", str(checkpoint), "--dataset", str(dataset), "--csv", "out.csv", *flags.split()]
    )
    return pd.read_csv("out.csv", dtype={"id": str}).set_index("id")


def figure(pattern, text):
    return float(re.search(pattern.replace("#", r"([\d.]+)"), text)[1])


def test_later_labels_are_scored_wherever_the_rows_stand(model, capsys):
    roles = model.predictions().set_index("id").role
    write(pd.read_csv("graph/nodes.csv").drop(index=7).sample(frac=1, random_state=0))
    table, out = predicted(), capsys.readouterr().out
    assert table.role.to_dict() == roles.reindex(table.index, fill_value="new").to_dict()
    assert set(table.role) == {"train", "validation", "test", "unused", "new"}
    assert table.label.equals(pd.read_csv("graph/nodes.csv", index_col="id").label)
    for title, marks in (("test nodes", ["test"]), ("labelled nodes outside the split", ["new", "unused"])):
        rows = table[table.role.isin(marks)].dropna()
        right, commonest = (rows.prediction == rows.label).mean(), rows.label.value_counts().max() / len(rows)
        assert f"on {len(rows)} {title}: accuracy {100 * right:.2f} (the commonest" in out
        assert f"class alone: {100 * commonest:.2f})" in out

    api.load("model.pt", "graph").save("copy.pt")
    scores = api.load("copy.pt", "graph").scores().set_index(["on", "class"]).loc[title]
    recalls = 100 * (rows.prediction == rows.label).groupby(rows.label).mean()
    assert scores.recall.to_dict() == pytest.approx(recalls.to_dict())


def test_without_its_ids_a_checkpoint_tells_added_rows_but_not_moved_ones(model, capsys):
    content = Path("model.pt").read_bytes()
    assert b"c001" not in content and b"c001" in Path("model.pt.ids.json").read_bytes()
    stored = tensor_files.load(Path("model.pt"), "checkpoint")["thresholds"]
    assert not {len(model.graph.val), model.graph.nodes} & {
        n for array in stored.values() for n in array.shape
    }

    Path("model.pt.ids.json").write_text(str(list(range(300))))  # as if another model's
    assert (predicted().role == "new").sum() == 100
    write(pd.read_csv("graph/nodes.csv")[::-1])
    capsys.readouterr()
    assert set(predicted().role) == {"unknown"}
    out, err = capsys.readouterr()
    assert "model.pt.ids.json is missing or another" in err and "too hopeful" in out and "test" not in out
    with pytest.raises(UserError, match="--recalibrate needs labels"):
        predicted("--coverage 0.9 --recalibrate")


def test_sets_and_abstention_in_the_csv_are_those_printed(model, capsys):
    table = predicted("--coverage 0.95 --abstain-below 0.7 --probabilities")
    out, sets = capsys.readouterr().out, table.classes.str.get_dummies(";").astype(bool)
    least = figure("the classes from probability #", out)
    np.testing.assert_array_equal(sets, table[[f"probability_{name}" for name in sets]] > least - 1e-4)
    assert sets.sum(axis=1).max() > 1 and table.prediction.isna().equals(table.probability < 0.7)
    test = table[table.role == "test"]
    covered = np.mean([sets.at[node, label] for node, label in test.label.items()])
    answered = test.dropna(subset="prediction")
    assert f"true class for {covered:.1%}" in out and f"{len(answered) / len(test):.1%} are answered" in out
    assert figure("with accuracy #", out) == pytest.approx(
        100 * (answered.prediction == answered.label).mean(), abs=0.051
    )
    same = api.load("model.pt", "graph").predictions(True, coverage=0.95, abstain_below=0.7)
    pd.testing.assert_frame_equal(same.set_index("id"), table, check_dtype=False)


def test_recalibrating_reads_only_labels_that_the_model_did_not_learn_from(model):
    table = predicted("--recall 0.9 --recalibrate")
    rare = table[(table.label == "business") & ~table.role.isin(["train", "validation"])]
    assert (rare.prediction == "business").sum() == np.ceil(0.9 * len(rare))


def test_an_older_checkpoint_says_what_it_lacks_and_can_be_recalibrated(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    old = {
        "checkpoint": FIXTURES / "checkpoint-1.pt",
        "dataset": shutil.copytree(FIXTURES / "graph", "graph"),
    }
    with pytest.raises(UserError, match="Add --recalibrate"):
        predicted("--coverage 0.8", **old)
    assert "from an earlier release" in capsys.readouterr().err
    assert "classes" in predicted("--coverage 0.8 --recalibrate --importance --explain c001", **old)
    out = capsys.readouterr().out
    assert "(the edges)" in out and re.search(r"why c001 is \w+:\n +expert .*\n +1-mlp .*\n +2-gcn ", out)


def test_a_rare_classs_threshold_is_stated_with_its_precision_and_recall(
    trainer, tmp_path, monkeypatch, capsys
):
    """The signal is too weak for any node to be more likely rare than not."""
    monkeypatch.chdir(tmp_path)
    rng, rare = np.random.default_rng(0), np.arange(600) % 12 == 0
    x, y = rng.normal(size=(600, 2)) + 0.5 * rare[:, None], np.where(rare, "rare", "usual")
    np.savez("weak.npz", x=x, y=y, edges=rng.integers(600, size=(900, 2)))
    flags = "--dataset weak.npz --experts mlp --epochs 20 --save model.pt"
    out = trainer(train_auto, *flags.split()).out
    table = predicted(dataset="weak.npz")
    assert "has changed" not in capsys.readouterr().err
    named, test = table[table.prediction == "rare"], table[table.role == "test"]
    (threshold,) = set(named.threshold)
    assert threshold <= named.probability.min() and named.probability.median() < 0.5
    assert (1 - table.probability[table.prediction == "usual"]).max() < threshold

    right = ((test.prediction == "rare") & (test.label == "rare")).sum()
    precision, recall = (100 * right / (column == "rare").sum() for column in (test.prediction, test.label))
    assert re.search(rf"rare +\d+ +\d+ +{precision:.1f} +{recall:.1f} +{threshold:.3f}\n", out)
    # The CSV's figures are those of the validation answers from before the refit, which the record scored.
    validation = torch.load("model.pt", weights_only=True)["record"]["val_score"]
    assert 100 * table.groupby("prediction").recall.first().mean() == pytest.approx(validation, abs=0.01)
    assert set(api.load("model.pt", "weak.npz").importance().on) == {f"{len(test)} held-out nodes"}
