"""Auto's mixer, on experts whose worth and whose true probabilities are known."""

import pytest
import torch
from toys import close, dense_of, toy

from confidence import variance
from engine.scoring import Prediction, roc_auc
from extensions.auto import far, leaderboard, mixing


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def drawn(logits):
    return torch.distributions.Categorical(logits=logits).sample()


def test_the_equation():
    z, mixer = torch.randn(3, 20, 4), mixing.Mixer(3)
    mixer.load_state_dict({name: torch.rand(3) for name in mixer.state_dict()})
    total = torch.zeros(20, 4)
    for m in range(3):
        p = (mixer.sharpness[m] * z[m]).softmax(1)
        weight = mixer.weights[m] * (mixer.slopes[m] * (variance(p) - mixer.usual[m])).exp()
        total += weight[:, None] * p.log()
    close(mixer(z), total.log_softmax(1))

    mixer.weights[1] = 0
    close(mixer.of(mixer.weights > 0)(z[[0, 2]]), mixer(z))


def test_the_informative_expert_is_found_and_the_misleading_one_dropped():
    truth, noise = 2 * torch.randn(2, 2000, 4)
    mixer = mixing.fit(torch.stack([noise, truth, -truth]), drawn(truth), gate=False)
    strength = mixer.weights * mixer.sharpness
    assert strength.min() >= 0 and strength[1] == pytest.approx(1, abs=0.1) and strength[[0, 2]].sum() < 0.03
    assert not mixer.slopes.any()


def test_overconfident_and_timid_experts_are_mixed_into_the_true_probabilities():
    first, second = torch.randn(2, 4000, 3)
    z, y = torch.stack([5 * first, 0.2 * second]), drawn(first + second)
    found = mixing.fit(z[:, :3000], y[:3000], gate=False)(z[:, 3000:]).exp()
    assert (found - (first + second)[3000:].softmax(1)).abs().mean() < 0.015


def test_a_few_nodes_that_are_all_right_prove_no_certainty():
    y = torch.arange(6) % 2
    z = 20 * torch.eye(2)[y][None]
    assert 0.85 < mixing.fit(z, y, gate=False)(z).exp().max() < 0.95


def test_if_every_expert_misleads_one_still_has_a_weight():
    y = torch.arange(3000) % 2
    mixer = mixing.fit(-60 * torch.eye(2)[y].repeat(2, 1, 1), y, gate=False)
    assert mixer.weights.max() > 0


def test_the_gate_gains_where_an_expert_is_right_only_when_it_is_sure():
    y, sure = torch.randint(3, (2000,)), torch.rand(2000, 1) < 0.5
    moody = torch.where(sure, 4 * torch.eye(3)[y], 2 * torch.eye(3)[torch.randint(3, (2000,))])
    z = torch.stack([moody, torch.eye(3)[y] + torch.randn(2000, 3)])
    plain, gated = (mixing.fit(z[:, :1000], y[:1000], gate) for gate in (False, True))
    before, after = (Prediction(mixer(z[:, 1000:]).exp()).loss(y[1000:]) for mixer in (plain, gated))
    assert gated.slopes[0] > 1 and gated.slopes.min() >= 0 and after < before - 0.03


@pytest.mark.parametrize("gate", [False, True])
def test_a_nodes_label_does_not_move_its_own_answer(gate, monkeypatch):
    z, val = torch.randn(2, 40, 3), torch.arange(5, 25)
    y = drawn(2 * z[0, val])
    other, folds = torch.cat([(y[:1] + 1) % 3, y[1:]]), mixing.folds(y)
    monkeypatch.setattr(mixing, "folds", lambda y: folds)
    (mixer, answers), (_, moved) = (mixing.with_ablations(z, val, labels, gate) for labels in (y, other))
    answer, after = answers[mixing.UNREFITTED], moved[mixing.UNREFITTED]
    unmoved = (answer[val] == after[val]).all(1)
    assert unmoved.equal(next(held for held in folds if held[0]))
    assert answer[25:].equal(mixer(z)[25:])
    assert answer.equal(answers[mixing.GATED if gate else mixing.UNGATED])


def test_a_rare_class_that_crowds_into_every_fifth_row_is_not_scored_below_chance():
    y = torch.zeros(250, dtype=torch.int64)
    y[0:60:5] = y[1:40:5] = 1
    z = torch.tensor([0.0, -2.5]) + 0.1 * torch.randn(1, 250, 2)  # an expert that knows only the shares
    _, answers = mixing.with_ablations(z, torch.arange(250), y, gate=False)
    assert roc_auc(Prediction(answers[mixing.UNREFITTED].exp()), y).item() == pytest.approx(
        roc_auc(Prediction(z[0].softmax(1)), y).item(), abs=0.01
    )


def test_the_far_equation_and_the_blend():
    graph, z = toy(edges=200), torch.randn(3, 60, 3)
    mixer = far.FarMixer(3, 3).fit(z, torch.tensor([True, False, True]), graph, graph.val)
    mixer.strengths = torch.tensor([0.7, 2.0])
    adj, labels = dense_of(graph.adj), torch.eye(3)[graph.y[graph.train]]
    links = labels.T @ adj[graph.train][:, graph.train] @ labels + 1
    affinity = links / links.sum(1, keepdim=True) / (links.sum(0) / links.sum())
    log_q, mean = mixer.mixer(z), torch.nn.functional.normalize(adj, 1)
    close(mixer(z, graph), (0.7 * log_q + 2 * mean @ (log_q.exp() @ affinity.T).log()).log_softmax(1))
    assert mixer.mixer.weights[1] == 0

    mixer.fit_farness(graph)
    density = (mean + mean @ mean)[:, graph.train].sum(1)
    farness = mixer.farness(graph)
    close(farness, (1 - density / mixer.usual_density).clamp_min(0))
    assert farness[-1] == 1 and (farness[graph.val] == 0).float().mean() > 0.8
    near, apart = z[:2].softmax(2)
    close(mixer.blended(near.log(), apart.log(), farness).exp(), near.lerp(apart, farness[:, None]))


@pytest.mark.parametrize(("share", "assumed"), [(0.02, 0.1), (0.1, 0.1), (0.3, 0.3), (0.9, 0.5)])
def test_a_regions_share_of_a_rare_class_is_estimated_up_to_equality(share, assumed):
    """The first 5,000 nodes are far. The others, all of the rare class, must not count."""
    farness = (torch.arange(7000) < 5000).float()
    y = ((torch.rand(7000) < share) | (farness == 0)).long()
    log_likelihoods = 2 * (2 * torch.eye(2)[y] + torch.randn(7000, 2))
    mixer = far.FarMixer(1, 2)
    mixer.usual_shares = torch.tensor([0.9, 0.1])
    shifted = mixer.with_own_shares((log_likelihoods + mixer.usual_shares.log()).log_softmax(1), farness)
    assert (shifted - log_likelihoods).softmax(1)[:, 1].tolist() == pytest.approx([assumed] * 7000, abs=0.02)


def test_the_calibration_error():
    top = torch.tensor([0.55, 0.55, 0.95, 0.95, 1.0])
    prediction, y = Prediction(torch.stack([top, 1 - top], 1)), torch.tensor([0, 0, 0, 1, 0])
    assert leaderboard.calibration_error(prediction, y) == pytest.approx(100 * (2 * 0.45 + 0.9) / 5)

    truth = 2 * torch.randn(20_000, 4)
    errors = [leaderboard.calibration_error(Prediction((t * truth).softmax(1)), drawn(truth)) for t in (1, 3)]
    assert errors[0] < 1.5 and errors[1] > 10
