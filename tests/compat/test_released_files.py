"""What commits 9ec2f3b and 83a9ce6 stored must open, and give the same answers, in every later release."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT

import attacks
import checkpoints
import data
import flips
import predict
import report
from common import runs
from engine import presets, runner
from engine.trainer import trainer_for

FIXTURES = ROOT / "tests" / "fixtures"
STORED = FIXTURES / "9ec2f3b"
MODELS = sorted(f"{path.parent.name}/{path.stem}" for path in FIXTURES.glob("*/*.pt"))
# Adam magnifies the rounding in a bias before BatchNorm, and over several turns another CPU then keeps other
# epochs, with 9ec2f3b's own code too. mowst-in-turn-plain is the same run without BatchNorm.
# Auto's way of mixing may improve, so only its stored models must stay.
REPEATABLE = [name for name in MODELS if name != "9ec2f3b/mowst-in-turn" and "auto" not in name]


def dataset_of(record):
    return str(STORED / "words.npz" if record["dataset"] == "words.npz" else STORED.parent / "graph")


def columns(path):
    with path.open(encoding="utf-8", newline="") as file:
        return {name: values for name, *values in zip(*csv.reader(file), strict=True)}


def test_there_is_a_checkpoint_of_each_kind():
    assert len(MODELS) == 24


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_predicts_as_it_did(name, tmp_path):
    checkpoint = FIXTURES / f"{name}.pt"
    dataset = dataset_of(checkpoints.read(checkpoint).record)
    flags = ["--csv", str(tmp_path / "now.csv"), *["--probabilities"] * name.startswith("83a9ce6")]
    predict.main(["--checkpoint", str(checkpoint), "--dataset", dataset, *flags])
    then, now = columns(FIXTURES / f"{name}.csv"), columns(tmp_path / "now.csv")
    assert list(now) == list(then)
    rounding = 2e-3 if "auto" in name else 1e-4  # 83a9ce6 solved the kernels' system in float32
    for column in then:
        if column in ("id", "prediction", "expert"):
            assert now[column] == then[column]
        else:
            np.testing.assert_allclose(
                np.array(now[column], float), np.array(then[column], float), atol=rounding
            )


@pytest.mark.parametrize("name", REPEATABLE)
def test_stored_settings_train_the_same_model(name):
    """A setting added since must keep its old meaning, and the random draws keep their order."""
    saved = checkpoints.read(FIXTURES / f"{name}.pt")
    trainer = checkpoints.trainer_of(saved)
    graph = predict.with_saved_split(saved, predict.load_graph(saved, dataset_of(saved.record), {}))
    g, model, _ = runner.train(trainer, graph, checkpoints.settings_of(saved, trainer), 0, runner.Options())
    old_g, old = checkpoints.rebuild(saved, trainer, graph, g.device)
    with torch.no_grad():
        now, then = model.eval().predict(g).probabilities, old.predict(old_g).probabilities
    torch.testing.assert_close(now, then, atol=0.02, rtol=0)  # BatchNorm magnifies another CPU's rounding


@pytest.mark.parametrize(("commit", "count"), [("9ec2f3b", 13), ("83a9ce6", 10)])
def test_records_open_and_make_a_report(tmp_path, commit, count):
    shutil.copytree(FIXTURES / commit / "records", tmp_path / "records")
    records = list(runs.read_all(tmp_path))
    assert len(records) == count
    report.main([str(tmp_path)])
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    text += "".join(path.read_text(encoding="utf-8") for path in tmp_path.glob("tables/*.csv"))
    unrefitted = [record for record in records if not record["settings"].get("refit")]
    assert [record["method"] for record in unrefitted if f"{record['test_acc']:.2f}" not in text] == []


def test_a_tuned_file_of_83a9ce6_gives_each_of_its_settings():
    trainer, selecting = trainer_for("mowst-gcn")
    folder = FIXTURES / "83a9ce6"
    stored = json.loads((folder / "tuned" / "synthetic-per-class-mowst-gcn.json").read_bytes())["settings"]
    s = presets.resolve(trainer, data.load("synthetic"), "tuned", selecting, folder).settings
    assert stored.items() <= vars(s).items()


@pytest.mark.parametrize("method", ["gcn", "dagcn"])
def test_a_tuned_file_keeps_its_meaning(method):
    trainer, selecting = trainer_for(method)
    stored = json.loads((STORED / "tuned" / f"synthetic-per-class-{method}.json").read_bytes())["settings"]
    s = presets.resolve(trainer, data.load("synthetic"), "tuned", selecting, STORED).settings
    assert stored.items() <= vars(s).items()
    assert not any(
        getattr(s, name, False) for name in ("binarise", "fit_weight", "oversample", "cvae_passes")
    )


def test_flips_open_and_are_made_again():
    graph = data.load("synthetic")
    stored = flips.read(STORED / "flips.csv", graph)
    assert len(stored) == 20
    made = attacks.generate(graph, attacks.Attack(), 20)[0]
    # (i, j) and (j, i) are one flip with one score, so the CPU's rounding decides which end comes first.
    np.testing.assert_array_equal(np.sort(made, axis=1), np.sort(stored, axis=1))
