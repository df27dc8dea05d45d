"""The shared loop, the scores, and what must hold for every trainer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from methods import METHODS, numbers
from sklearn import metrics
from toys import toy

import data
import train_baseline
from common.errors import UserError
from engine import cli, tensor_files, training
from engine.inputs import Inputs
from engine.scoring import METRICS, Prediction


@given(st.integers(2, 6), st.integers(0, 40), st.integers(0, 2**31))
def test_scores_are_scikit_learns(classes, extra, seed):
    torch.manual_seed(seed)
    y = torch.cat([torch.arange(classes), torch.randint(classes, (extra,))])
    p = torch.randn(len(y), classes).round().double().softmax(1)  # with ties
    prediction, answers = Prediction(p), p.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(y, answers),
        "balanced-accuracy": metrics.balanced_accuracy_score(y, answers),
        "macro-f1": metrics.f1_score(y, answers, average="macro"),
        "roc-auc": metrics.roc_auc_score(y, p[:, 1] if classes == 2 else p, multi_class="ovr"),
    }
    assert {name: score(prediction, y).item() for name, score in METRICS.items()} == pytest.approx(
        expected, abs=1e-6
    )
    assert prediction.loss(y).item() == pytest.approx(metrics.log_loss(y, p))


def test_scores_when_a_class_is_absent(device):
    p = torch.tensor([[0.6, 0.3, 0.1, 0], [0.2, 0.7, 0.1, 0], [0.3, 0.2, 0.5, 0]], device=device)
    prediction, y = Prediction(p), torch.tensor([0, 1, 1], device=device)
    expected = metrics.f1_score([0, 1, 1], [0, 1, 2], average="macro")
    assert METRICS["macro-f1"](prediction, y).item() == pytest.approx(expected)
    assert METRICS["balanced-accuracy"](prediction, y).item() == pytest.approx((1 + 0.5) / 2)
    assert METRICS["roc-auc"](prediction, y).item() == pytest.approx((1 + 0.5) / 2)
    with pytest.raises(UserError, match="two classes"):
        METRICS["roc-auc"](prediction, torch.ones_like(y))


def scripted(verdicts, **settings):
    """Fit one weight that counts the epochs, to validations that give these (loss, score) pairs."""
    model, g, verdicts, asked = torch.nn.Linear(1, 1, bias=False), Inputs(toy()), iter(verdicts), []
    torch.nn.init.zeros_(model.weight)

    def evaluate(rows, y):
        assert not model.training
        asked.append("val" if rows is g.val else "train")
        return torch.tensor(next(verdicts)).float().unbind()

    optimiser = torch.optim.SGD(model.parameters(), lr=1)
    result = training.fit(
        model,
        g,
        training.TrainSettings(**settings),
        optimiser,
        loss=lambda: -model.weight.sum(),
        evaluate=evaluate,
    )
    assert model.weight.item() == result.best_epoch
    return result, set(asked)


@pytest.mark.parametrize(
    ("select", "best", "rows"), [("score", 3, "val"), ("loss", 4, "val"), ("train-loss", 4, "train")]
)
def test_the_best_epoch_is_kept(select, best, rows):
    result, asked = scripted([(5, 0.1), (4, 0.5), (3, 0.5), (1, 0.2), (2, 0.3)], epochs=5, select=select)
    assert (result.best_epoch, result.epoch, asked) == (best, 5, {rows})


@pytest.mark.parametrize(
    ("patience", "every", "validated"),
    [(2, 1, [1, 2, 3]), (0, 1, range(1, 11)), (0, 4, [4, 8, 10]), (1, 4, [4, 8]), (4, 3, [3, 6, 9])],
)
def test_patience_and_the_epochs_that_are_validated(patience, every, validated):
    result, _ = scripted([(1, 0.5)] * 10, epochs=10, patience=patience, validate_every=every)
    assert training.curve([result])["epoch"] == list(validated) and result.epoch == validated[-1]


def test_no_trainer_is_handed_a_test_label():
    graph = toy()
    g = Inputs(graph)
    assert (g.y[graph.test] == -1).all() and (g.graph.y[graph.test] == -1).all() and not len(g.graph.test)
    assert (
        g.y_train.tolist() == graph.y[graph.train].tolist()
        and g.y_val.tolist() == graph.y[graph.val].tolist()
    )


@pytest.mark.parametrize("method", METHODS)
def test_test_labels_change_nothing_but_the_test_score(trainer, monkeypatch, tmp_path, method):
    graph = data.load("synthetic")
    y = graph.y.copy()
    y[graph.test] = np.random.default_rng(0).integers(graph.classes, size=len(graph.test))
    records, weights = [], []
    for number, case in enumerate([graph, replace(graph, y=y)]):
        monkeypatch.setenv("GRAPH_CACHE", str(tmp_path / f"cache {number}"))
        monkeypatch.setattr(cli, "load_graph", lambda args, seed, case=case: case)
        records += trainer(*METHODS[method], "--json", "--save", tmp_path / "model.pt").records
        weights.append(tensor_files.load(tmp_path / "model.pt", "checkpoint")["weights"])
    assert records[0]["test_acc"] != records[1]["test_acc"]
    for record in records:
        del record["test_acc"], record["test_score"], record["details"]["test"]
        del record["id"], record["graph"], record["task"]  # hashes, which cover all labels
    if records[0]["device"] == "cpu":  # a GPU adds in no fixed order
        assert numbers(records[0]) == numbers(records[1])
    torch.testing.assert_close(*weights, rtol=0, atol=0 if records[0]["device"] == "cpu" else 0.05)


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_repeats_alone_and_whether_or_not_the_cache_is_warm(trainer, tmp_path, method):
    flags = [*METHODS[method], "--json", "--device", "cpu"]
    cold, second = trainer(*flags, "--seeds", 2).records
    (alone,) = trainer(*flags, "--first-seed", 1, "--out", tmp_path / "again").records
    (warm,) = trainer(*flags, "--out", tmp_path / "again").records
    assert numbers(cold) == numbers(warm) and numbers(second) == numbers(alone)
    assert cold["made"] != warm["made"] and cold["details"] != second["details"]
    assert cold["method"] == method.split()[0]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(trainer, method):
    (record,) = trainer(
        *METHODS[method], "--json", "--epochs", 30, "--hidden", 16, "--split", "fractional"
    ).records
    assert record["test_acc"] > 55  # chance is 25


@pytest.mark.parametrize("metric", METRICS)
def test_the_record_scores_the_model_that_was_selected(trainer, metric):
    (record,) = trainer(train_baseline, "--json", "--epochs", 20, "--metric", metric).records
    scores = record["details"]["curve"]["val_score"]
    assert record["val_score"] == pytest.approx(max(scores), abs=0.002)
    assert scores[record["details"]["best_epoch"] - 1] == max(scores)
