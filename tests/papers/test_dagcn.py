"""DaGCN's parts against dense calculations: the CVAE, the DSKNN graph, the network and its loss."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal, kl_divergence
from toys import KINDS, a_hat, close, dense_of, same_with_gradients, shaken, toy
from watch import Largest

import train_dagcn as dagcn
import train_tutor
from common.errors import UserError
from data.graph import Graph, adjacency, feature_matrix
from engine import presets
from engine.inputs import Inputs

SMALL = {"hidden": 5, "cvae_hidden": 16, "cvae_steps": 5, "latent": 2, "rank": 6, "neighbours": 4}


def settings(**changes):
    return dagcn.Settings(**SMALL | {"fit_weight": False} | changes)


@given(st.integers(2, 9), st.floats(0, 1), st.floats(0.05, 1), st.integers(0, 2**31))
def test_lemma_1_and_the_sharpening_that_answers_it(classes, share, tau, seed):
    """Mixing two predictions raises entropy, and a step down the loss lowers it again."""
    torch.manual_seed(seed)
    h = [(2 * torch.randn(50, classes)).softmax(1) for _ in range(2)]
    with torch.no_grad():
        mixed, shares = shaken(dagcn.AssemblingWithOptions(classes, True, settings(floor=share)))(h)
    entropies = torch.stack([Categorical(one).entropy() for one in h])
    assert (Categorical(mixed).entropy() >= (shares * entropies).sum(0) - 1e-5).all()

    z = mixed.double().log().requires_grad_()
    dagcn.entropy_reduction(dagcn.Output(z, [], None, ()), settings(tau=tau)).backward()
    assert Categorical(logits=z - z.grad).entropy().mean() <= Categorical(logits=z).entropy().mean() + 1e-12


@pytest.mark.parametrize(
    ("likelihood", "error"),
    [
        ("bernoulli", math.log(1 + math.exp(-3)) + math.log(1 + math.exp(-1))),
        ("squared", (1 / (1 + math.exp(-3)) - 1) ** 2 + (1 / (1 + math.exp(1))) ** 2),
        ("gaussian", (2**2 + 1**2) / 2),
    ],
)
def test_elbo_by_hand(likelihood, error):
    """Two features and one of everything else: q = N(1, 4), so z = 2, and the decoder gives (3, -1)."""
    model = dagcn.CVAE(Inputs(toy(features=2, dense=True)), dagcn.CVAESettings(latent=1, cvae_hidden=1))
    weights = {
        "encode_u": [[1.5], [7]], "encode_v": [[7], [1]], "encode_bias": [-0.5],  # 2
        "posterior.weight": [[0.5, math.log(2)]], "posterior.bias": [0, 0],
        "decode_z": [[0.5]], "decode_v": [[7], [0.75]], "decode_bias": [0.25],  # 2
        "output.weight": [[1, -1]], "output.bias": [1, 1], "bernoulli": True,
    }  # fmt: skip
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    x_u, x_v, noise = (torch.tensor([row] * 3) for row in ([1.0, 0], [0.0, 1], [0.5]))
    divergence = (1 + 4 - 1 - math.log(4)) / 2
    assert model.negative_elbo(x_u, x_v, noise, likelihood).item() == pytest.approx(error + divergence)


@pytest.mark.parametrize("dense", [False, True])
def test_elbo_against_torch_distributions(device, dense):
    graph = toy(dense=dense)
    g, x = Inputs(graph, device), dense_of(graph.x, device)
    model, noise = dagcn.CVAE(g, settings()).to(device), torch.randn(30, 2, device=device)
    assert bool(model.bernoulli) != dense
    hidden = (
        torch.cat([x[:30], x[30:]], 1) @ torch.cat([model.encode_u, model.encode_v]) + model.encode_bias
    ).relu()
    mean, log_variance = model.posterior(hidden).chunk(2, 1)
    q = Normal(mean, log_variance.exp().sqrt())
    both = torch.cat([mean + q.scale * noise, x[30:]], 1)
    out = model.output((both @ torch.cat([model.decode_z, model.decode_v]) + model.decode_bias).relu())
    if dense:
        error = -Normal(out, 1).log_prob(x[:30]) - math.log(2 * math.pi) / 2
    else:
        error = F.binary_cross_entropy(out.sigmoid(), x[:30].clamp(max=1), reduction="none")
    expected = (error.sum(1) + kl_divergence(q, Normal(0, 1)).sum(1)).mean()
    likelihood = dagcn.likelihood_of(g, settings())
    found = model.negative_elbo(g.to_device(graph.x[:30]), g.to_device(graph.x[30:]), noise, likelihood)
    same_with_gradients(found, expected, model.parameters())


@pytest.mark.parametrize(
    ("likelihood", "passes"), [("bernoulli", False), ("gaussian", False), ("squared", False), ("auto", True)]
)
def test_a_virtual_neighbour_resembles_the_nodes_that_one_hears_from(device, likelihood, passes):
    y = np.arange(30) % 3  # a directed ring: a node hears from the class before its own
    adj = adjacency(np.arange(30), (np.arange(30) + 1) % 30, 30, directed=True)
    g = Inputs(Graph("ring", feature_matrix(np.eye(3)[y]), adj, y, 3, directed=True), device)
    model = dagcn.train_cvae(g, settings(cvae_steps=150, likelihood=likelihood, cvae_passes=passes))
    drawn = model.draw(g.x)
    assert drawn.argmax(1).tolist() == ((y - 1) % 3).tolist()
    assert bool(((drawn >= 0) & (drawn <= 1)).all()) == (likelihood != "gaussian")


@pytest.mark.parametrize("passes", [False, True])
def test_a_pass_takes_every_edge_once_and_sampling_does_not(passes):
    adj = toy(directed=True).adj
    edges, steps = sorted(zip(*adj.nonzero(), strict=True)), math.ceil(adj.nnz / 16)
    batches = list(dagcn.edge_batches(adj, settings(cvae_steps=2 * steps, cvae_batch=16, cvae_passes=passes)))
    first, second = (
        [pair for u, v in half for pair in zip(v, u, strict=True)]
        for half in (batches[:steps], batches[steps:])
    )
    assert len(batches) == 2 * steps and first != second and {*first, *second} <= set(edges)
    assert (sorted(first) == sorted(second) == edges) == passes


def test_the_cvae_refuses_a_graph_without_edges():
    with pytest.raises(UserError, match="--no-vng"):
        dagcn.train_cvae(Inputs(toy(edges=0)), settings())


@pytest.mark.parametrize("dense", [False, True])
def test_full_rank_factors_give_back_the_draws(device, monkeypatch, dense):
    monkeypatch.setattr(dagcn, "DECODED_BLOCK", 12 * 7)
    g = Inputs(toy(dense=dense), device)
    model = dagcn.CVAE(g, settings()).to(device).requires_grad_(False)
    model.decode_z.zero_()  # every draw is then the same
    drawn, found = model.draw(g.x), dagcn.low_rank(model, g, rank=64, draws=3)
    close(found["u"] @ found["v"].T, drawn if dense else F.normalize(drawn, p=1))
    close((found["u"] * found["scale"]) @ found["v"].T, drawn)


def brute_force_dsknn(vectors, k):
    unit = F.normalize(vectors)
    cosines, nodes = (unit @ unit.T).fill_diagonal_(-2).topk(min(k, len(unit) - 1))
    return unit.new_zeros(len(unit), len(unit)).scatter_(1, nodes, cosines.clamp_min(0))


@pytest.mark.parametrize("k", [1, 5, 500])
@pytest.mark.parametrize("virtual", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_blockwise_dsknn_is_brute_force(device, monkeypatch, dense, virtual, k):
    monkeypatch.setattr(dagcn, "BLOCK", 1)  # blocks of 32, 32, 32 and 4 nodes
    graph = toy(nodes=100, features=40, dense=dense)
    extra = torch.randn(100, 6 * virtual, device=device)
    expected = brute_force_dsknn(torch.cat([dense_of(graph.x, device), extra], 1), k)
    g = Inputs(graph, device, normalise=True)
    operator = dagcn.dsknn_operator(g, extra if virtual else None, settings(neighbours=k))
    close(operator.dense(), a_hat(expected))
    close(operator.T.dense(), a_hat(expected).T)


def test_binarised_dsknn_compares_which_features_are_present(device):
    graph = toy(nodes=40, features=40)
    g, x = Inputs(graph, device), dense_of(graph.x, device)
    for binarise, compared in [(True, (x != 0).float()), (False, x)]:  # with all as neighbours, ties are moot
        operator = dagcn.dsknn_operator(g, None, settings(neighbours=39, binarise=binarise))
        close(operator.dense(), a_hat(brute_force_dsknn(compared, 39)))
    found = dense_of(dagcn.dsknn_graph(dagcn.binarised(graph.x), None, 5, g), device)
    close(found.sort().values, brute_force_dsknn((x != 0).float(), 5).sort().values)
    assert torch.equal(dense_of(g.graph.x, device), x) and not torch.equal(x, (x != 0).float())


@pytest.mark.parametrize("preset", ["general", "released", "paper"])
@pytest.mark.parametrize("trainer", [dagcn.TRAINER, train_tutor.TRAINER], ids=["dagcn", "tutor"])
def test_presets_binarise_words_and_never_measurements(trainer, preset):
    words, rng = toy(features=40), np.random.default_rng(0)
    age = sp.csr_array(rng.uniform(18, 80, (60, 1)))
    others = [rng.normal(size=(60, 8)), rng.random((60, 8)), -words.x, sp.hstack([words.x, age], "csr")]
    graphs = [words, *(replace(words, x=feature_matrix(x)) for x in others)]
    chosen = [presets.resolve(trainer, graph, preset, {}).settings.binarise for graph in graphs]
    assert chosen == [True, False, False, False, False]


def test_pubmeds_similarities_are_the_authors(real):
    path = Path(os.environ.get("GRAPH_MIRROR", "")) / "dagcn" / "knn_graph" / "pubmed_sims_20.npz"
    if not path.is_file():
        pytest.skip("GRAPH_MIRROR does not hold the authors' similarity graph of Pubmed")
    graph, theirs = real("pubmed-prognn"), sp.csr_array(sp.load_npz(path))
    s = presets.resolve(dagcn.TRAINER, graph, "released", {}).settings
    assert (s.binarise, s.similarity, s.neighbours) == (True, "features", 20)

    # A subgraph that holds the sampled nodes' neighbours gives them the neighbours that the whole would.
    rng = np.random.default_rng(0)
    sample = rng.choice(graph.nodes, 40, replace=False)
    nodes = np.unique([*sample, *theirs[sample].indices, *rng.choice(graph.nodes, 1000)])
    part = Graph("part", graph.x[nodes], graph.adj[nodes][:, nodes], graph.y[nodes], graph.classes)
    expected = theirs[sample].toarray()
    expected[np.arange(40), sample] = 0
    expected = np.sort(expected)[:, -19:]

    def strongest(x):
        return np.sort(dagcn.dsknn_graph(x, None, 20, Inputs(part))[nodes.searchsorted(sample)].toarray())[
            :, -19:
        ]

    np.testing.assert_allclose(strongest(dagcn.binarised(part.x)), expected, atol=1e-5)
    assert np.abs(strongest(part.x) - expected).mean() > 0.02


@pytest.mark.parametrize(("p", "weight"), [(1 / 4, 0), (0.1, 0), (5 / 8, 0.5), (1 - 1e-7, 1)])
def test_the_entropy_loss_is_weighed_from_chance_to_a_perfect_fit(p, weight):
    logits = torch.tensor([[p, *[(1 - p) / 3] * 3]] * 2).log().requires_grad_()
    found = dagcn.fit_to_labels(logits, torch.zeros(2, dtype=torch.int64))
    assert found.item() == pytest.approx(weight, abs=1e-5) and not found.requires_grad


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("general", ("low-rank", 4, True, True)),
        ("released", ("low-rank", 4, True, True)),
        ("paper", ("dense", 0, False, False)),
    ],
)
def test_only_the_preset_paper_is_free_of_our_departures(monkeypatch, preset, expected):
    monkeypatch.setattr(presets, "MANY_NODES", 10)
    s = presets.resolve(dagcn.TRAINER, toy(), preset, {}).settings
    assert (s.virtual, s.draws, s.fit_weight, s.approximate) == expected
    assert type(dagcn.build(Inputs(toy()), s)) is dagcn.DaGCN


@pytest.mark.parametrize("fit_weight", [False, True])
def test_the_weighed_loss_against_the_dense_formula(device, fit_weight):
    g, s = (
        Inputs(toy(), device),
        settings(fit_weight=fit_weight, agreement=1.0, dropout=0, epochs=15, lr=0.05, validate_every=1),
    )
    model, _ = dagcn.train(g, s)
    out = model.output(g)
    assert 0.1 < dagcn.fit_to_labels(out.z[g.train], g.y_train) < 0.9
    same_with_gradients(model.loss(g), dense_loss(out.z, out.z_of_views, g, s), model.parameters())


def dense_dagcn(model, x, virtual, operators):
    """Z and each view's Z_P, with N x N operators."""
    s = model.s

    def assembled(module, h, normalised):
        graph, knn = (
            torch.sigmoid(one @ a + c)[:, None] for one, a, c in zip(h, module.a, module.c, strict=True)
        )
        if normalised:
            graph, knn = graph / (graph + knn), knn / (graph + knn)
        return s.floor * h[0] + (1 - s.floor) * (graph * h[0] + knn * h[1])

    hidden = [
        torch.cat([p @ bar @ model.w_virtual + model.b_virtual, p @ x @ model.w_own + model.b_own], 1).relu()
        for p, bar in zip(operators, virtual, strict=True)
    ]
    h = assembled(model.first, hidden, True)
    far = sum(operators[0].matrix_power(hop) for hop in range(1, s.hops + 1)) / s.hops
    logits = [p @ h @ model.w + model.b for p in (far, operators[1])]
    return assembled(model.second, logits, s.sum_to_one), logits


def dense_loss(z, logits, g, s):
    y = z.softmax(1)
    target = F.normalize(y.detach() ** (1 / s.tau), p=1)
    first, second = (one.exp() if s.agreement_form == "exp" else one.softmax(1) for one in logits)
    if s.agreement_form == "distance":
        apart = (first - second).norm(dim=1).mean()
    else:
        apart = sum((one - target).square().sum(1).mean() for one in (first, second)) / 4
    extra = s.beta * (y - target).square().sum(1).mean() + s.agreement * apart
    if s.fit_weight:
        extra = extra * ((3 * y[g.train, g.y_train].mean().item() - 1) / 2)
    return F.cross_entropy(z[g.train], g.y_train) + (extra if s.erl else 0)


VARIANTS = {
    "released": {"agreement": 1.0, "agreement_form": "exp", "init": "released", "similarity": "features"},
    "citeseer": {"agreement": 1.0, "sum_to_one": False, "beta": 1.1},
    "talk": {"agreement": 0.7, "agreement_form": "distance", "tau": 0.3},
    "exact": {"virtual": "dense", "draws": 0},
    "pool": {"virtual": "dense", "draws": 2},
    "ours": {"floor": 0.6, "hops": 3, "hidden": 12},
    "no-vng": {"vng": False},
    "no-rng": {"rng": False},
    "no-erl": {"erl": False, "agreement": 1.0},
}


@pytest.mark.parametrize("kind", ["sparse", "dense-directed"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_network_and_loss_against_dense_formulas(device, variant, kind):
    graph, s = (
        toy(features=30, **KINDS[kind]),
        settings(**VARIANTS[variant], dropout=0, rank=30, normalise=True),
    )
    g, raw = Inputs(graph, device, normalise=True), dense_of(graph.x, device)
    model = dagcn.build(g, s)
    x = virtual = F.normalize(raw, p=1)
    compared = raw
    if s.vng:
        model.generator.decode_z.zero_()  # every draw is then the same
        drawn = model.generator.draw(raw)
        virtual, compared = (
            F.normalize(drawn, p=1),
            torch.cat([raw, drawn], 1) if s.similarity == "both" else raw,
        )
    hat = a_hat(dense_of(graph.adj, device))
    operators = hat, a_hat(brute_force_dsknn(compared, s.neighbours)) if s.rng else hat

    z, logits = dense_dagcn(model, x, [virtual] * 2, operators)
    same_with_gradients(model(g, g.val), z[g.val], model.parameters())
    z, logits = dense_dagcn(model, x, [virtual] * 2, operators)
    same_with_gradients(model.loss(g), dense_loss(z, logits, g, s), model.parameters())
    close(model.predict(g).probabilities, z.softmax(1))


def test_the_released_start_is_normal_about_minus_sigma():
    torch.manual_seed(0)
    weights = dagcn.initial(settings(init="released"), 5000, 16)
    assert (weights.mean().item(), weights.std().item()) == pytest.approx((-0.25, 0.25), abs=0.005)
    assert 0.24 < dagcn.initial(settings(init="uniform"), 5000, 16).abs().max() <= 0.25


def test_the_exact_form_draws_afresh_in_training_only(device):
    g, s = Inputs(toy(), device), settings(virtual="dense", draws=0)
    draw = dagcn.build(g, s).fixed_views(g)[0].draw
    assert not torch.equal(draw(0, training=True), draw(0, training=True))
    assert torch.equal(draw(0, training=False), draw(0, training=False))


def test_an_unfrozen_cvae_is_refused_since_it_would_get_no_gradient():
    g = Inputs(toy(), "cpu")
    with pytest.raises(UserError, match="gets no gradient"):
        dagcn.build(g, settings()).requires_grad_().loss(g)


def test_training_leaves_the_cvae_as_it_was_trained(device):
    g, s = Inputs(toy(), device), settings(epochs=3)
    model, _ = dagcn.train(g, s)
    torch.testing.assert_close(dict(model.generator.state_dict()), dagcn.cvae_weights(g, s), rtol=0, atol=0)


def test_the_cvae_is_cached_by_what_it_depends_on(tmp_path):
    graph, s = toy(), settings()

    def entries_after(graph, s):
        dagcn.cvae_weights(Inputs(graph), s)
        return len(list((tmp_path / "cache" / "derived").glob("cvae-*.pt")))

    assert entries_after(graph, s) == 1
    assert entries_after(replace(graph, name="other", y=graph.y[::-1].copy()), replace(s, beta=2.0)) == 1
    assert entries_after(replace(graph, adj=toy(seed=1).adj), s) == 2
    assert entries_after(replace(graph, x=toy(seed=1).x), s) == 3
    assert entries_after(graph, replace(s, cvae_seed=1)) == 4
    assert entries_after(graph, replace(s, cvae_lr=0.1)) == 5
    assert entries_after(graph, replace(s, cvae_passes=True)) == 6
    assert entries_after(graph, replace(s, likelihood="squared")) == 7


def test_nothing_is_n_by_n_or_n_by_f(device, monkeypatch):
    monkeypatch.setattr(dagcn, "BLOCK", 1)
    monkeypatch.setattr(dagcn, "DECODED_BLOCK", 100 * 200)
    monkeypatch.setattr(dagcn, "BASIS_ROWS", 100)
    graph = toy(nodes=1500, features=200, edges=3000)
    with Largest() as largest:
        dagcn.train(Inputs(graph, device), settings(epochs=2))
    assert graph.x.nnz <= largest.entries < 1500 * 200 / 2
