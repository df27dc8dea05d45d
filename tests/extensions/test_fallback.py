"""Mowst's --fall-back."""

from dataclasses import replace

import pytest
import torch
from toys import close, toy

import train_mowst as mowst
from engine import cli, presets
from engine.inputs import Inputs
from extensions import fallback
from train_mowst import Settings

WRECKING = {"lr": 2.0, "epochs": 30, "rounds": 1}  # at this rate, training undoes the pretraining


def trained(g, s):
    torch.manual_seed(0)
    return mowst.train(g, s)


@pytest.mark.parametrize("variant", ["in-turn", "star"])
@pytest.mark.parametrize("m", range(3))
def test_an_expert_that_is_left_alone_gives_its_own_answer(variant, m):
    g = Inputs(toy())
    model = mowst.build(g, Settings(experts="mlp,sgc,gcn", variant=variant)).eval()
    fallback.leave_to(model, m)
    close(model.predict(g).probabilities, model.experts[m].predict(g).probabilities)


@pytest.mark.parametrize("gate", ["monotone", "fixed", "network"])
def test_a_wrecked_mixture_gives_way_to_the_best_pretrained_expert(gate):
    g, s = Inputs(toy(nodes=300, dense=True, edges=900)), Settings(variant="joint", gate=gate, **WRECKING)
    torch.manual_seed(0)
    mowst.pretrain(pretrained := mowst.build(g, s), g, s)
    mlp = pretrained.experts[0].eval()  # the edges are random, so it is the better

    model, details = trained(g, s)
    assert details["fell_back_to"] == "mlp"
    (restored := mowst.build(g, s).eval()).load_state_dict(model.state_dict())
    close(restored.predict(g).probabilities, mlp.predict(g).probabilities)

    plain, details = trained(g, replace(s, fall_back=False))
    assert "fell_back_to" not in details
    assert fallback.validation_score(plain, g, s) < fallback.validation_score(model, g, s)


def test_with_no_pretrained_expert_the_run_is_the_plain_one():
    g, s = Inputs(toy()), Settings(pretrain="none", **WRECKING)
    with_it, without = (trained(g, replace(s, fall_back=on))[0].predict(g) for on in (True, False))
    assert torch.equal(with_it.probabilities, without.probabilities)


@pytest.mark.parametrize(("preset", "on"), [("general", True), ("released", False), ("paper", False)])
def test_only_our_preset_falls_back(preset, on):
    assert presets.resolve(mowst.TRAINER, toy(), preset, {}).settings.fall_back is on


def test_a_run_says_that_it_fell_back(capsys, tmp_path):
    flags = "--dataset synthetic --variant joint --fall-back --lr 2 --epochs 30 --seeds 1 --out".split()  # noqa: SIM905
    cli.main(mowst.TRAINER, "", [*flags, str(tmp_path)])
    assert "In 1 of 1 seeds the pretrained" in capsys.readouterr().out
