"""Mowst's equations by hand, and Algorithm 2's bookkeeping."""

import math
from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from toys import close, same_with_gradients, shaken, toy

import train_mowst as mowst
from baselines import MODELS
from common.errors import UserError
from confidence import variance
from engine import training
from engine.inputs import Inputs
from train_mowst import ExpertOutput, Settings

Y = torch.tensor([0, 1])
WEAK = ExpertOutput(torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log(), torch.tensor([0.75, 0.25]))
MIDDLE = ExpertOutput(torch.tensor([[0.5, 0.5], [0.7, 0.3]]).log(), torch.tensor([0.2, 0.4]))
STRONG = ExpertOutput(torch.tensor([[0.4, 0.6], [0.1, 0.9]]).log(), torch.ones(2))
ln = math.log


def loss_of(outputs, y=Y, **settings):
    s = Settings(**settings)
    return mowst.VARIANTS[s.variant].loss(outputs, y, s).item()


def answer_of(outputs, variant):
    return mowst.VARIANTS[variant].answer(outputs, Settings(variant=variant))


def random_outputs(experts, nodes=30, classes=4):
    return [
        ExpertOutput(
            (3 * torch.randn(nodes, classes)).log_softmax(1), torch.rand(nodes) if m else torch.ones(nodes)
        )
        for m in reversed(range(experts))
    ]


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


@pytest.mark.parametrize("variant", ["in-turn", "joint"])
def test_equation_1(variant):
    expected = -(0.75 * ln(0.8) + 0.25 * ln(0.4) + 0.25 * ln(0.4) + 0.75 * ln(0.9)) / 2
    assert loss_of([WEAK, STRONG], variant=variant, mix="logits") == pytest.approx(expected)


def test_equation_3():
    expected = -(ln(0.75 * 0.8 + 0.25 * 0.4) + ln(0.25 * 0.4 + 0.75 * 0.9)) / 2
    assert loss_of([WEAK, STRONG], variant="star") == pytest.approx(expected)


def test_equation_40():
    tau, right = [0.75, 0.05, 0.2, 0.25, 0.3, 0.45], [0.8, 0.5, 0.4, 0.4, 0.3, 0.9]
    pairs, three = list(zip(tau, right, strict=True)), [WEAK, MIDDLE, STRONG]
    assert loss_of(three, variant="joint") == pytest.approx(-sum(t * ln(p) for t, p in pairs) / 2)
    q = [sum(t * p for t, p in node) for node in (pairs[:3], pairs[3:])]
    assert loss_of(three, variant="star") == pytest.approx(-sum(map(ln, q)) / 2)


@pytest.mark.parametrize("experts", [2, 3])
def test_expected_accuracy_is_the_mean_of_algorithm_1(experts):
    torch.manual_seed(0)
    outputs, y, draws = random_outputs(experts), torch.randint(4, (30,)), 20_000
    answers = outputs[-1].log_p.argmax(1).expand(draws, -1)
    for one in reversed(outputs[:-1]):  # a weaker expert is asked first, so it overrides
        answers = torch.where(torch.rand(draws, 30) < one.c, one.log_p.argmax(1), answers)
    expected = answer_of(outputs, "in-turn").right(y)
    close(expected, (answers == y).float().mean(0), 4 * 0.5 / draws**0.5)


def test_mowst_star_answers_with_the_mixture():
    prediction = answer_of([WEAK, STRONG], "star")
    close(prediction.probabilities, torch.tensor([[0.7, 0.3], [0.225, 0.775]]))
    assert prediction.right(Y).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("variant", "mix"), [("joint", "probabilities"), ("star", "probabilities"), ("star", "logits")]
)
def test_the_whole_model_against_the_paper(device, variant, mix):
    g = Inputs(toy(), device)
    s = Settings(variant=variant, mix=mix, gate="fixed", dispersion="variance", dropout=0, input_dropout=0)
    model = shaken(mowst.build(g, s))
    z, strong_z = (expert(g)[g.train] for expert in model.experts)
    p, strong_p = z.softmax(1), strong_z.softmax(1)
    c = (3 * p.square().sum(1, keepdim=True) - 1) / 2
    if variant == "joint":
        log_q = c * p.log() + (1 - c) * strong_p.log()
    elif mix == "logits":
        log_q = (c * z + (1 - c) * strong_z).log_softmax(1)
    else:
        log_q = (c * p + (1 - c) * strong_p).log()
    same_with_gradients(model.loss(g), torch.nn.functional.nll_loss(log_q, g.y_train), model.parameters())
    close(model.predict(g, g.train).columns["confidence"], variance(p))


def one_turn(model, m, g, best_so_far=training.WORST):
    optimiser = training.optimiser_for(model.parameter_groups(m), model.s)
    return mowst.train_one_expert(model, m, g, model.s, optimiser, best_so_far).val_key


@pytest.mark.parametrize("frozen_dropout", [False, True])
@pytest.mark.parametrize("m", [0, 1, 2])
def test_a_turn_moves_one_expert_and_its_gate(device, m, frozen_dropout):
    g = Inputs(toy(), device)
    s = Settings(variant="in-turn", experts="mlp,sgc,gcn", epochs=3, frozen_dropout=frozen_dropout)
    model = mowst.build(g, s)
    before = deepcopy(model)
    val_key = one_turn(model, m, g)
    for part in ("experts", "confidences"):
        moved = [
            not same_weights(*pair) for pair in zip(getattr(model, part), getattr(before, part), strict=True)
        ]
        assert moved == [other == m for other in range(len(moved))]
    loss, score = model.loss_and_score(g, g.val, g.y_val, s.metric)
    assert val_key == pytest.approx((score.item(), -loss.item()))


@pytest.mark.parametrize("frozen_dropout", [False, True])
@pytest.mark.parametrize("m", [0, 1])
def test_a_turn_without_a_gain_is_undone_with_gate_and_statistics(device, m, frozen_dropout):
    g = Inputs(toy(), device)
    s = Settings(variant="in-turn", epochs=3, gate="network", batch_norm=True, frozen_dropout=frozen_dropout)
    model = mowst.build(g, s)
    before = deepcopy(model)
    assert one_turn(model, m, g, (2.0, 0.0)) == (2.0, 0.0)
    assert same_weights(model, before)


def test_rounds_end_after_their_patience(monkeypatch):
    scores, order = iter([0.1, 0.2, 0.2, 0.2, 0.2, 0.3, 0.3, 0.3, 0.3, 0.3]), []

    def turn(model, m, *rest):
        order.append(m)
        return training.FitResult((next(scores), 0.0), [], epoch=3, history=[{"epoch": 3}])

    monkeypatch.setattr(mowst, "train_one_expert", turn)
    _, details = mowst.train(Inputs(toy()), Settings(pretrain="none", round_patience=2))
    assert details == {"rounds": 5, "best_round": 3, "curve": {"epoch": list(range(3, 31, 3))}}
    assert order == [0, 1] * 5


@pytest.mark.parametrize(
    ("which", "trained"),
    [("none", [False, False]), ("weak", [True, False]), ("strong", [False, True]), ("both", [True, True])],
)
def test_pretraining_trains_the_named_experts(device, which, trained):
    g, s = Inputs(toy(), device), Settings(pretrain=which, epochs=30, select="loss")
    torch.manual_seed(0)
    before = mowst.build(g, s).eval()
    torch.manual_seed(0)
    mowst.pretrain(model := mowst.build(g, s), g, s)
    pairs = zip(model.eval().experts, before.experts, strict=True)
    assert [bool(new.loss(g) < old.loss(g)) for new, old in pairs] == trained


def test_method_names_and_refusals():
    assert mowst.TRAINER.method_name(Settings(variant="in-turn", strong="sage")) == "mowst-sage"
    assert mowst.TRAINER.method_name(Settings(variant="joint", experts="mlp, gcn")) == "mowst-joint-gcn"
    assert mowst.TRAINER.method_name(Settings(variant="star", experts="gcn,gcn")) == "mowst-star-gcn+gcn"
    for wrong in ({"experts": "gcn"}, {"experts": "mlp,nothing"}, {"gate_features": True}):
        with pytest.raises(UserError):
            Settings(**wrong)


def test_a_network_with_its_own_loss_is_a_frozen_expert(monkeypatch):
    class Regularised(MODELS["gcn"]):
        def loss(self, g):
            return 2 * super().loss(g)

    monkeypatch.setitem(MODELS, "gcn", Regularised)
    assert not mowst.build(Inputs(toy()), Settings()).experts[1].parameter_groups()


@pytest.mark.parametrize(
    ("confidence", "answered", "shut"),
    [(0.001, 1.0, True), (0.06, 0.94, True), (0.2, 1.0, False), (0, 0.5, False)],
)
def test_the_gate_is_shut_when_the_strong_expert_has_the_weight_and_the_nodes(confidence, answered, shut):
    figures = {"confidence": confidence, "answered": {"1-mlp": 1 - answered, "2-gcn": answered}}
    figures["parts"] = {"1-mlp": 50, "2-gcn": 80}
    record = {"details": {"val": figures}, "settings": {"variant": "in-turn"}}
    assert ("is shut" in mowst.TRAINER.summary([record] * 2)[-1]) == shut


def test_a_run_says_that_its_gate_is_shut_and_a_control_has_none(trainer):
    flags = ["--epochs", 2, "--gate", "fixed", "--pretrain", "none", "--lr", 0]  # an untrained MLP is near u
    assert "The gate is shut" in trainer(mowst, *flags).out
    assert "The gate is shut" not in trainer(mowst, *flags, "--variant", "alone").out


@pytest.mark.parametrize("strong", ["gcn", "sage", "gin"])
def test_sparing_a_frozen_experts_first_layer_changes_nothing(monkeypatch, strong):
    def weights():
        torch.manual_seed(0)
        s = Settings(strong=strong, frozen_dropout=True, pretrain="none", input_dropout=0, epochs=5, rounds=1)
        return mowst.train(Inputs(toy()), s)[0].state_dict()

    spared = weights()
    monkeypatch.setattr(mowst, "cached_first_layers", nullcontext)
    torch.testing.assert_close(spared, weights(), rtol=0, atol=0)
