"""Tutor against dense calculations, and as a user meets it. tests/methods.py gives it the shared tests."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from toys import KINDS, a_hat, close, dense_of, same_with_gradients, shaken, toy

import checkpoints
import data
import predict
import train_mowst
import train_tutor as tutor
from data.graph import Graph, adjacency
from engine.inputs import Inputs

# fmt: off
SMALL = {"hidden": 5, "dropout": 0, "input_dropout": 0, "hops": 2, "hidden_hops": 0, "dsknn_share": 0.25,
         "neighbours": 3, "min_similarity": 0, "beta": 0.7, "tutoring": 0.3, "tau": 0.5, "balance": 0,
         "momentum": 0.75, "warm_up": 4, "normalise": False, "lr": 0.05, "weight_decay": 1e-4, "epochs": 40,
         "patience": 0, "validate_every": 1, "select": "loss"}
# fmt: on


def settings(**changes):
    return tutor.Settings(**SMALL | changes)


def built(g, s):
    """With a teacher that differs from its pupil."""
    return shaken(tutor.build(g, s))


def operator_by_hand(graph, s):
    x, adj = dense_of(graph.x), dense_of(graph.adj)
    if sp.issparse(graph.x):
        x = x * ((len(x) + 1) / (x != 0).sum(0)).log()
    cosines = F.normalize(x) @ F.normalize(x).T
    if s.min_similarity:
        adj = adj * (cosines >= s.min_similarity)
    best, nodes = cosines.fill_diagonal_(-2).topk(s.neighbours)
    similar = torch.zeros_like(adj).scatter(1, nodes, best.clamp_min(0))
    return (1 - s.dsknn_share) * a_hat(adj) + s.dsknn_share * a_hat((similar + similar.T) / 2)


def mean_of_powers(p, hops):
    return sum(p.matrix_power(k) for k in range(hops + 1)) / (hops + 1)


def logits_by_hand(mlp, g, s):
    """Smoothed, and the MLP's own."""
    x, p = dense_of(g.graph.x, g.device), tutor.operator(g, s).dense()
    if s.normalise or s.unit_rows:
        x = F.normalize(x, 2 if s.unit_rows else 1)
    else:
        x = x / x.var(0, correction=0).sum().sqrt()
    h = mean_of_powers(p, s.hidden_hops) @ (x - x.mean(0)) @ mlp.w_in + mlp.b_in
    own = h.relu() @ mlp.w_out
    return mean_of_powers(p, s.hops) @ own + mlp.b_out, own + mlp.b_out


def target_by_hand(model, g, s):
    p = logits_by_hand(model.teacher, g, s)[0].softmax(1).detach()
    shares = g.y_train.bincount(minlength=g.classes) / len(g.train)
    return F.normalize((p * (shares / p.mean(0)) ** s.balance) ** (1 / s.tau), 1)


def test_the_operator_of_three_nodes():
    """The edge joins 0 and 1, the features join 1 and 2, and 0 is like no other node."""
    x, y, nodes = np.array([[-1, 0], [3, 0], [2, 0]], np.float32), np.array([0, 1, 1]), np.arange(3)
    graph = Graph("three", x, adjacency(nodes[:1], nodes[1:2], 3), y, 2, nodes[:2], nodes[2:])
    expected = torch.tensor([[5, 3, 0], [3, 4, 1], [0, 1, 7]]) / 8
    close(tutor.operator(Inputs(graph), settings(neighbours=1, dsknn_share=0.25)).dense(), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("changes", [{}, {"dsknn_share": 0}, {"dsknn_share": 1}, {"min_similarity": 0.3}])
def test_the_operator_and_its_transpose(device, kind, changes):
    graph, s = toy(features=30, **KINDS[kind]), settings(**changes)
    p, expected = tutor.operator(Inputs(graph, device), s), operator_by_hand(graph, s).to(device)
    close(p.dense(), expected)
    close(p.T.dense(), expected.T)


@pytest.mark.parametrize("hops", [0, 1, 3])
@pytest.mark.parametrize("width", [3, 20])  # each has its own kernel
def test_smoothed_is_the_mean_of_the_powers(device, hops, width):
    p = Inputs(toy(directed=True), device).operator()
    h = torch.randn(60, width, device=device, requires_grad=True)
    same_with_gradients(tutor.smoothed(p, h, hops), mean_of_powers(p.dense(), hops) @ h, [h])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"hidden_hops": 2, "normalise": True, "balance": 0.5},
        {"hops": 0, "beta": 0, "tutoring": 0, "unit_rows": True},
    ],
)
def test_answer_target_and_loss_against_dense_formulas(device, kind, changes):
    s = settings(**changes)
    g = Inputs(toy(**KINDS[kind]), device, s.normalise)
    model = built(g, s)
    close(model(g), logits_by_hand(model.teacher, g, s)[0])
    close(model(g, g.val), model(g)[g.val])
    close(model.target(g), target_by_hand(model, g, s))

    for ramp in (0.25, 0.5, 0.75, 1, 1):
        loss = model.loss(g)  # which first moves the teacher
        (z, own), t = logits_by_hand(model.pupil, g, s), target_by_hand(model, g, s)
        answer, alone = ((one.softmax(1) - t).square().sum(1).mean() for one in (z, own))
        expected = F.cross_entropy(z[g.train], g.y_train) + ramp * (s.beta * answer + s.tutoring * alone)
        same_with_gradients(loss, expected, model.parameters())


def test_a_class_may_lie_in_the_size_of_a_feature():
    graph = toy()
    g = Inputs(replace(graph, x=1000 * (1 + graph.y[:, None]).astype(np.float32)))
    model, _ = tutor.train(g, settings(hidden=16, hops=0, epochs=80, beta=0, tutoring=0))
    assert (model(g, g.val).argmax(1) == g.y_val).all()


def test_a_part_of_the_graph_is_scaled_as_the_whole_was():
    graph, s = toy(), settings(hops=0, dsknn_share=0)
    model, kept = built(whole := Inputs(graph), s), np.flatnonzero(graph.y == 0)
    part = Graph("part", graph.x[kept], graph.adj[kept][:, kept], graph.y[kept], graph.classes)
    again = tutor.build(g := Inputs(part), s)
    again.load_state_dict(model.state_dict())
    close(again(g), model(whole)[kept])


def test_only_the_pupil_meets_dropout(device):
    g = Inputs(toy(), device)
    for rate in ("dropout", "input_dropout"):
        model = built(g, settings(momentum=0, beta=0, tutoring=0, **{rate: 0.5})).train()
        assert model.loss(g) != model.loss(g)
        close(model.target(g), target_by_hand(model, g, model.s))


@pytest.mark.parametrize("momentum", [0, 0.75])
def test_the_teacher_is_a_running_mean_of_the_pupil(device, monkeypatch, momentum):
    """Of the pupils that met the loss up to the best epoch, and with no weight decay of its own."""
    seen, loss = [], tutor.Tutor.loss

    def watched(model, g):
        seen.append(torch.nn.utils.parameters_to_vector(model.pupil.parameters()).detach())
        return loss(model, g)

    monkeypatch.setattr(tutor.Tutor, "loss", watched)
    graph = toy()
    y = graph.y.copy()
    y[graph.val[::2]] = 0  # so that the validation loss soon rises
    model, details = tutor.train(Inputs(replace(graph, y=y), device), settings(momentum=momentum))
    assert 1 < details["best_epoch"] < len(seen) and model.steps == details["best_epoch"]
    mean = seen[0]
    for pupil in seen[: details["best_epoch"]]:
        mean = momentum * mean + (1 - momentum) * pupil
    close(torch.nn.utils.parameters_to_vector(model.teacher.parameters()), mean)


def test_only_training_labels_reach_the_loss():
    graph, s = toy(), settings(balance=1, min_similarity=0.1, epochs=5, select="train-loss")

    def answers(changed):
        y = graph.y.copy()
        y[changed] = 0
        torch.manual_seed(0)
        g = Inputs(replace(graph, y=y))
        return tutor.train(g, s)[0](g)

    plain = answers([])
    assert torch.equal(plain, answers([*graph.val, *graph.test]))
    assert not torch.equal(plain, answers(graph.train[:9]))


@pytest.mark.parametrize(
    "graph",
    [
        toy(edges=0),
        toy(nodes=6, features=3, edges=2, dense=True),
        toy(classes=30, features=60),
        replace(toy(), x=sp.csr_array((60, 12), dtype=np.float32)),
        replace(toy(), x=-toy().x),
    ],
    ids=["no edges", "fewer nodes than k", "classes without a label", "no features", "negative features"],
)
def test_odd_graphs_give_finite_answers(device, graph):
    g, s = Inputs(graph, device), settings(neighbours=10, balance=1, min_similarity=0.1, epochs=3)
    z = tutor.train(g, s)[0](g)
    assert z.shape == (graph.nodes, graph.classes) and z.isfinite().all()


def test_it_learns_and_the_graphs_help(device):
    graph = data.load("synthetic")
    g = Inputs(graph, device)

    def accuracy(**changes):
        model = tutor.train(g, settings(hidden=16, dropout=0.5, input_dropout=0.2, **changes))[0]
        return np.mean(model(g).argmax(1).cpu().numpy()[graph.test] == graph.y[graph.test])

    assert accuracy() > max(0.6, accuracy(hops=0, beta=0, tutoring=0) + 0.05)  # chance is 0.25


def test_the_script_saves_what_predict_reads(script, tmp_path, monkeypatch, capsys):
    flags = "--dataset synthetic --seeds 1 --epochs 20 --hidden 8 --save model.pt"
    assert "tutor" in script("train_tutor.py", *flags.split()).stdout
    monkeypatch.chdir(tmp_path)
    predict.main(["--checkpoint", "model.pt", "--dataset", "synthetic", "--csv", "out.csv"])
    out, err = capsys.readouterr()
    recorded, graph = checkpoints.read(tmp_path / "model.pt").record["test_acc"], data.load("synthetic")
    assert f"test accuracy {recorded:.2f} " in out and "warning" not in err
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    right = [rows[node]["prediction"] == graph.label_names[graph.y[node]] for node in graph.test]
    assert 100 * np.mean(right) == pytest.approx(recorded, abs=1e-3)


def test_as_mowsts_expert_it_is_trained_by_its_own_trainer_and_then_left_alone():
    g = Inputs(toy())
    words = "tutor.epochs=6 tutor.hidden=5 tutor.normalise=true"
    s = train_mowst.Settings(strong="tutor", expert_settings=words, variant="star", pretrain="none", epochs=3)
    torch.manual_seed(1)
    model = train_mowst.train(g, s)[0]
    torch.manual_seed(1)
    train_mowst.build(g, s)
    scaled = Inputs(g.graph, normalise=True)
    close(model.train().experts[1](g), tutor.train(scaled, model.experts[1].s)[0](scaled))
