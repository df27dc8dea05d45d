"""The gate that is fitted on held-out nodes, and experts with a loss of their own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import close

import checkpoints
import data
import train_dagcn
import train_mowst as mowst
from baselines import MODELS
from common.errors import UserError
from engine.inputs import Inputs
from engine.network import Network
from extensions import folds, held_out_gate
from train_mowst import Settings

HELD_OUT = {"variant": "held-out", "gate": "logistic", "epochs": 15, "lr": 0.01}
SMALL = "dagcn.cvae_steps=5 dagcn.cvae_hidden=8 dagcn.normalise=true"


@pytest.fixture
def g():
    torch.manual_seed(0)
    return Inputs(data.load("synthetic", 0))


def test_each_training_label_is_hidden_once(g):
    shares = list(folds.folds(g, 3))
    assert sorted(torch.cat([rows for _, rows in shares]).tolist()) == sorted(g.train.tolist())
    for fewer, rows in shares:
        assert (fewer.y[rows] < 0).all() and len(fewer.train) + len(rows) == len(g.train)
        assert np.ptp(g.y[rows].bincount(minlength=g.classes).numpy()) <= 1


def test_the_gate_sees_through_an_expert_that_only_memorises(g, monkeypatch):
    class Memory(Network):
        """Right on the nodes that it trained on, and as sure but wrong everywhere else."""

        def __init__(self, g, s):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(9.0))

        def forward(self, g, rows=None):
            answers = torch.zeros(g.nodes, dtype=torch.long).index_copy(0, g.train, g.y_train)
            z = self.scale * torch.eye(g.classes)[answers]
            return z if rows is None else z[rows]

    monkeypatch.setitem(MODELS, "mlp", Memory)

    def trust(**settings):
        model = mowst.train(g, Settings(**HELD_OUT | {"epochs": 60} | settings))[0].eval()
        return model.predict(g, g.val).columns["confidence"].mean()

    assert trust() < 0.15 and trust(variant="star", lr=0.1, select="train-loss", pretrain="none") > 0.5


def test_the_fit_reaches_a_known_minimum():
    """mean (θ - 3)² + L2_TO_START (θ - 1)² / 2."""
    theta = torch.nn.Parameter(torch.tensor(1.0))
    folds.minimise(lambda: (theta - 3) ** 2, [theta], 2)
    assert theta.item() == pytest.approx((3 + folds.L2_TO_START / 2) / (1 + folds.L2_TO_START / 2), abs=1e-4)


def test_the_signals_by_hand(g):
    mlp = MODELS["mlp"](g, Settings())
    a, p, signals = g.operator().dense(), mlp.eval()(g).softmax(1), held_out_gate.ooc_signals(mlp, g)
    y = torch.zeros(g.nodes, g.classes)
    for _ in range(4):
        y = (0.9 * a @ y + 0.1 * y).clamp(max=1)
        y[g.train] = torch.eye(g.classes)[g.y_train]
    y = (y / y.sum(1, keepdim=True)).nan_to_num()
    close(signals[:3], torch.stack([(a @ a @ p * y).sum(1), (p * y).sum(1), (a > 0).sum(1).log() / 5]))
    assert torch.equal(signals[3] == 1, (a[:, g.train] > 0).any(1))


def test_signals_need_the_labels(g):
    with pytest.raises(UserError, match="reads the training labels"):
        held_out_gate.ooc_signals(
            MODELS["mlp"](g, Settings()), Inputs(replace(g.graph, train=g.graph.train[:0]))
        )


def test_it_brings_its_own_gate_and_pretrains_both_experts(trainer):
    shown = trainer(mowst, "--show", "--json", "--variant", "held-out").records[0]
    assert (shown["gate"], shown["pretrain"]) == ("logistic", "both")


@pytest.mark.parametrize(
    "flags",
    [
        ["--variant", "held-out", "--gate-signals"],
        ["--variant", "held-out", "--experts", "mlp,sgc,gcn", "--mix", "logits"],
        [
            "--variant",
            "held-out",
            "--strong",
            "dagcn",
            "--expert-settings",
            SMALL,
            "--gate-signals",
            "--folds",
            2,
        ],
        ["--strong", "dagcn", "--expert-settings", SMALL, "--variant", "in-turn", "--rounds", 2],
    ],
)
def test_a_saved_model_gives_its_recorded_accuracy(trainer, tmp_path, flags):
    record = trainer(mowst, "--epochs", 25, "--save", tmp_path / "m.pt", "--json", *flags).records[0]
    graph = data.load("synthetic", 0)
    g, model = checkpoints.rebuild(
        checkpoints.read(tmp_path / "m.pt"), mowst.TRAINER, graph, torch.device("cpu")
    )
    right = model.predict(g, g.val).right(g.y_val).mean().item()
    assert 100 * right == pytest.approx(record["val_acc"], abs=1e-3) and right > 0.4


def test_dagcn_is_trained_by_its_own_trainer_and_then_left_alone(g):
    s = Settings(strong="dagcn", expert_settings=f"{SMALL} dagcn.epochs=6", epochs=5, pretrain="none")
    torch.manual_seed(1)
    model = mowst.train(g, s)[0]
    torch.manual_seed(1)
    mowst.build(g, s)
    scaled = Inputs(g.graph, normalise=True)
    close(model.train().experts[1](g), train_dagcn.train(scaled, model.experts[1].s)[0](scaled))


def test_the_record_spells_out_the_experts_preset(trainer):
    shown = trainer(mowst, "--show", "--json", "--strong", "dagcn", "--epochs", 7).records[0]
    code = f'dagcn.code="{train_dagcn.TRAINER.code(train_dagcn.Settings())}"'
    assert {"dagcn.fit_weight=true", "dagcn.epochs=7", code} <= set(shown["expert_settings"].split())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--expert-settings", "gcn.hidden=3"], "EXPERT.SETTING=VALUE"),
        (["--strong", "dagcn", "--expert-settings", "dagcn.hop=3"], "Did you mean hops"),
        (["--variant", "star", "--gate-signals"], "needs --variant held-out"),
        (["--variant", "held-out", "--folds", 60, "--epochs", 1], "too few for --folds 60"),
    ],
)
def test_refusals(trainer, flags, said):
    assert said in trainer(mowst, *flags, status=1).err


def test_a_flag_of_the_papers_variants_is_not_dropped_in_silence(trainer):
    flags = ["--show", "--pretrain", "none", "--rounds", 3]
    assert "held-out ignores --pretrain," in trainer(mowst, *flags, "--variant", "held-out").err
    assert "ignores" not in trainer(mowst, *flags, "--variant", "star").err
