"""Mowst's two controls, and what is recorded for its figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import close

import data
import train_baseline
import train_mowst as mowst
from baselines import MODELS
from engine import presets, training
from engine.inputs import Inputs
from train_mowst import Settings

BRIEF = ["--epochs", 12, "--rounds", 2, "--json"]


@pytest.fixture
def g():
    return Inputs(data.load("synthetic", 0))


def apart(g, s, *names):
    """The experts as `pretrain` makes them, from the same random stream."""
    torch.manual_seed(0)
    mowst.build(g, s)
    networks = []
    for name in names:
        networks.append(MODELS[name](g, s))
        training.fit_network(networks[-1], g, s)
    return networks


def test_the_average_is_the_mean_of_experts_trained_apart(g):
    s = Settings(variant="average", experts="mlp,sgc,gcn", epochs=8, lr=0.01)
    torch.manual_seed(0)
    prediction = mowst.train(g, s)[0].eval().predict(g)
    own = [expert.predict(g).probabilities for expert in apart(g, s, "mlp", "sgc", "gcn")]
    assert prediction.chances is None
    close(prediction.probabilities, sum(own) / 3)


def test_alone_is_the_gnn_by_plain_cross_entropy(g):
    model = mowst.build(g, Settings(variant="alone")).eval()
    (gcn,) = model.experts
    assert type(gcn) is MODELS["gcn"] and len(list(model.parameters())) == len(list(gcn.parameters()))
    close(model.loss(g), gcn.loss(g))
    close(model.predict(g).probabilities, gcn.predict(g).probabilities)


def test_alone_gets_the_epochs_that_mowsts_gnn_gets(trainer):
    flags = [*BRIEF, "--patience", 0, "--round-patience", 9, "--pretrain", "strong"]
    alone, in_turn = (
        trainer(mowst, *flags, "--variant", variant).records[0] for variant in ("alone", "in-turn")
    )
    assert alone["method"] == "mowst-alone-gcn"
    assert alone["epochs"] == 12 * (1 + 2) and in_turn["epochs"] == 12 * (1 + 2 * 2)


@pytest.mark.parametrize(("module", "flags"), [(mowst, ["--variant", "star"]), (train_baseline, [])])
def test_the_test_curve_steers_nothing(trainer, module, flags):
    plain, drawn = (
        trainer(module, "--epochs", 12, "--json", *flags, *more).records[0] for more in ([], ["--test-curve"])
    )
    scores = drawn["details"]["curve"].pop("test_score")
    assert drawn["details"] == plain["details"] and drawn["id"] != plain["id"]
    assert scores[drawn["details"]["best_epoch"] - 1] == pytest.approx(drawn["test_acc"], abs=0.01)


def test_a_test_curve_that_was_not_recorded_is_pointed_out(trainer):
    for variant, warned in (("held-out", True), ("star", False)):
        assert (
            "no test curve" in trainer(mowst, "--epochs", 2, "--test-curve", "--variant", variant).err
        ) == warned


def test_traces_steer_nothing(trainer, monkeypatch):
    monkeypatch.setattr(mowst.traces, "SAMPLE", 40)
    for variant in ("star", "in-turn"):
        plain, traced = (
            trainer(mowst, *BRIEF, "--variant", variant, *more).records[0] for more in ([], ["--trace"])
        )
        assert traced["details"]["test"] == plain["details"]["test"]
        if variant == "star":
            assert {sum(counts) for counts in traced["details"]["curve"]["confidence"]} == {600}
    moves = traced["details"]["moves"]
    assert np.shape(moves["before"]) == np.shape(moves["after"]) == (10, 2) and len(moves["confident"]) == 10


def test_the_embedding_is_what_the_last_layer_reads(g):
    g.low_memory, gcn = True, MODELS["gcn"](g, Settings())
    last, h = gcn.stack.layers[-1], mowst.traces.embedding(gcn, g)
    close(g.operator() @ (h @ last.weight) + last.bias, gcn(g))
    assert g.low_memory


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--variant", "alone", "--trace"], "no gate"), (["--test-curve", "--no-test"], "--no-test forbids")],
)
def test_refusals(trainer, flags, said):
    assert said in trainer(mowst, *flags, status=1).err


def test_cornell_reads_amhersts_search_until_it_has_its_own(tmp_path):
    graph = replace(data.load("synthetic", 0), split="fractional")
    amherst, cornell = (replace(graph, name=name) for name in ("amherst41", "cornell5"))
    for owner, hidden in ((amherst, 5), (cornell, 7)):
        presets.write_tuned(tmp_path, owner, "gcn", train_baseline.Settings(hidden=hidden), {})
        assert presets.read_tuned(presets.find_tuned([tmp_path], cornell, "gcn"))["hidden"] == hidden
