"""What Auto's own experts read and compute, against dense calculations, networkx and LightGBM."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from toys import KINDS, a_hat, close, dense_of, seen, shaken, toy

from data.graph import adjacency
from engine.network import cross_entropy
from extensions.auto import kernels, networks, reader, signals, trees
from extensions.auto.experts import NetworkSettings


def with_edges(graph, peer):
    return replace(graph, adj=adjacency(*np.array(peer.edges).T, graph.nodes, peer.is_directed()))


def test_the_structure_is_what_networkx_finds():
    peer = nx.powerlaw_cluster_graph(60, 3, 0.5, seed=0)
    found = signals.structure(with_edges(toy(), peer))
    size = {node: np.log1p(degree) for node, degree in peer.degree}
    around = {node: [size[other] for other in peer[node]] for node in peer}
    rank = nx.pagerank(peer)
    for node in peer:
        expected = [
            size[node],
            size[node],
            *(of(around[node]) for of in (np.mean, np.std, max, min)),
            np.mean([np.mean(around[other]) for other in peer[node]]),
            np.log1p(sum(peer.degree[other] for other in peer[node])),
            np.log(60 * rank[node]),
            nx.clustering(peer, node),
        ]
        assert found[node] == pytest.approx(expected, abs=2e-3)


def test_a_directed_graph_has_two_degrees_and_an_isolated_node_none():
    peer = nx.gnm_random_graph(58, 200, seed=0, directed=True)
    found = signals.structure(with_edges(toy(directed=True), peer))
    degrees = [[peer.in_degree[node], peer.out_degree[node]] for node in range(58)]
    np.testing.assert_allclose(np.expm1(found[:58, :2]), degrees, atol=1e-4)
    np.testing.assert_allclose(found[-1], [0] * 8 + [np.log(0.15), 0], atol=1e-5)


def test_the_structure_holds_no_rounding_for_trees_to_split_on():
    stars = nx.disjoint_union_all(nx.star_graph(leaves) for leaves in range(2, 50))
    graph = with_edges(toy(len(stars)), stars)
    structure, order = signals.structure(graph), np.random.default_rng(0).permutation(graph.nodes)
    assert not structure[:, 3].any()  # all neighbours of a node have one degree, so their spread is 0
    shuffled = replace(graph, adj=graph.adj[order][:, order].sorted_indices())
    np.testing.assert_array_equal(signals.structure(shuffled), structure[order])


def test_triangles_are_counted_in_blocks_and_never_beyond_the_bound(monkeypatch):
    wheel, clique = (with_edges(toy(), peer).adj for peer in (nx.wheel_graph(60), nx.complete_graph(60)))
    whole = signals.clustering(wheel)
    monkeypatch.setattr(signals, "BLOCK", 100)
    np.testing.assert_array_equal(signals.clustering(wheel), whole)
    monkeypatch.setattr(signals, "MOST_WEDGES", 1000)
    assert signals.clustering(wheel) == pytest.approx([whole[0]] + [0.5] * 59)  # none through the hub
    assert not signals.clustering(clique).any()  # all degrees tie


@pytest.mark.parametrize("directed", [False, True])
def test_a_nodes_own_label_never_returns_to_it(directed):
    graph = toy(edges=200, directed=directed)
    found = signals.labels_around(graph)
    for node in graph.train[:8]:
        y = graph.y.copy()
        y[node] = (y[node] + 1) % 3
        moved = signals.labels_around(replace(graph, y=y))
        np.testing.assert_array_equal(moved[node], found[node])
        assert (moved != found).any() == bool(graph.adj[:, [node]].nnz)


def test_the_labels_around_a_node_that_is_not_trained_on():
    graph = toy(edges=200, directed=True)
    adj, labels = dense_of(graph.adj), torch.zeros(60, 3)
    labels[graph.train, graph.y[graph.train]] = 1
    mean = adj / adj.sum(1, keepdim=True).clamp_min(1)
    far = sum(a_hat(adj).matrix_power(hops) for hops in range(1, signals.FAR_HOPS + 1))
    columns = []
    for mass in (adj @ labels, mean @ mean @ labels, far @ labels):
        columns += [torch.nn.functional.normalize(mass, 1), mass.sum(1, keepdim=True).log1p()]
    close(torch.tensor(signals.labels_around(graph))[graph.val], torch.cat(columns, 1)[graph.val])


@pytest.mark.parametrize("dense", [False, True])
def test_the_main_axes_hold_nearly_what_an_exact_svd_does(dense):
    x = toy(200, 90, dense=dense).x
    axes, whole = reader.main_axes(x), dense_of(x)
    close(axes.T @ axes, torch.eye(reader.COMPONENTS))
    best = torch.linalg.svdvals(whole)[: reader.COMPONENTS].square().sum()
    assert (whole @ axes).square().sum() > 0.98 * best


def dense_views(g):
    """(V, N, N) each view's Φ Φᵀ."""
    adj = dense_of(g.graph.adj, g.device)
    smooth = a_hat(adj)
    matrices = {
        "features": dense_of(g.graph.x, g.device),
        "components": g.signal("components"),
        "waves of components": kernels.waves(g.signal("components")),
        "waves of structure": kernels.waves(g.signal("structure")),
        "nodes": torch.eye(g.nodes, device=g.device),
        "adjacency": adj,
        "unit adjacency": torch.nn.functional.normalize(adj),
        "mean": torch.nn.functional.normalize(adj, 1),
        "gcn": smooth,
        "far": torch.stack([smooth.matrix_power(hops) for hops in range(kernels.FAR_HOPS + 1)]).mean(0),
    }
    views = [
        torch.linalg.multi_dot([matrices[name] for name in ("nodes", *hops, x)]) for hops, x in kernels.VIEWS
    ]
    return torch.stack([view @ view.T for view in views])


@pytest.mark.parametrize("kind", KINDS)
def test_each_views_kernel(kind, device):
    g = seen(toy(edges=150, **KINDS[kind]), kernels.KernelSettings(), device)
    values = torch.randn(len(g.train), 3, device=device)
    for view, kernel in zip(kernels.VIEWS, dense_views(g), strict=True):
        close(kernels.kernel_times(view, values, g.train, g), kernel[:, g.train] @ values)


def test_the_waves_approach_a_gaussian_kernel():
    x = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
    found = kernels.waves(x) @ kernels.waves(x).T / kernels.WAVES
    assert (found - (-torch.cdist(x, x).square() / 12).exp()).abs().mean() < 0.07


@pytest.mark.parametrize("kind", ["sparse", "dense-directed"])
def test_the_posterior_mean_is_that_of_a_dense_solve(kind, device):
    s = kernels.KernelSettings(epochs=200)
    g = seen(toy(120, edges=300, **KINDS[kind]), s, device)
    model = kernels.Kernels(g, s).to(device)
    model.own_schedule(g, s)
    assert model.weights.min() >= 0 < model.weights.max()

    # A constant of very large variance stands for the unknown mean.
    kernel = torch.einsum("v,vij->ij", model.weights.double(), dense_views(g).double()) + 1e7
    system = kernel[g.train][:, g.train] + model.noise * torch.eye(len(g.train), device=device)
    expected = kernel[:, g.train] @ torch.linalg.solve(system, torch.eye(3).to(kernel)[g.y_train])
    close(model.posterior_mean(g), expected.float(), 5e-3)


def test_each_step_raises_the_marginal_likelihood_and_the_true_view_wins():
    torch.manual_seed(0)
    views = torch.randn(3, 150, 10, dtype=torch.float64)
    views -= views.mean(1, keepdim=True)
    each, y = views @ views.mT / 10, views[1] @ torch.randn(10, 4).double() / 10**0.5
    y += 0.5 * torch.randn_like(y)
    y -= y.mean(0)

    def likelihood(w):
        covariance = torch.einsum("v,vij->ij", w[:-1], each) + w[-1] * torch.eye(150) + 1 / 150
        return torch.distributions.MultivariateNormal(y.new_zeros(150), covariance).log_prob(y.T).sum()

    path = torch.stack([likelihood(kernels.variances(each, y, steps)) for steps in range(6)])
    assert (path.diff() > 0).all()
    w = kernels.variances(each, y)
    assert w[1] > 0.5 and max(w[0], w[2]) < 0.03 and w[3] == pytest.approx(0.25, abs=0.05)
    assert likelihood(w) >= likelihood(torch.tensor([0, 1, 0, 0.25]).double())


def test_a_solve_that_is_cut_short_does_not_follow_rounding():
    torch.manual_seed(0)
    axes = torch.linalg.qr(torch.randn(80, 80)).Q
    matrix, y, order = axes * torch.logspace(0, 3, 80) ** 1.2 @ axes.T, torch.randn(80, 3), torch.randperm(80)
    y[:, 2] = 0  # a class that training lacks
    reordered = kernels.solve(matrix[order][:, order].matmul, y[order], 40)
    close(reordered, kernels.solve(matrix.matmul, y, 40)[order], 2e-4)


@pytest.mark.parametrize(("classes", "depth", "patience"), [(2, 6, 0), (3, 2, 0), (5, 4, 3)])
def test_the_stored_trees_answer_as_lightgbm_does(classes, depth, patience, device, monkeypatch):
    boosters, grow = [], trees.grow
    monkeypatch.setattr(trees, "grow", lambda *given: boosters.append(grow(*given)) or boosters[0])
    monkeypatch.setattr(trees, "BLOCK", 2000)
    s = trees.TreeSettings(epochs=40, lr=0.3, depth=depth, patience=patience)
    g = seen(toy(300, classes=classes, edges=600), s, device)
    model, loaded = (trees.Trees(g, s).to(device) for _ in range(2))
    rounds = model.own_schedule(g, s)["best_epoch"]
    assert (rounds < 40) == bool(patience)

    loaded.load_state_dict(model.state_dict())
    expected = torch.tensor(boosters[0].predict(trees.table(g), raw_score=True), device=device).float()
    close(loaded(g), expected)
    close(loaded(g, g.val), expected[g.val])


def test_link_reads_a_nodes_row_of_the_adjacency_matrix(device):
    s = NetworkSettings(hidden=8)
    g = seen(toy(directed=True), s, device)
    model = shaken(networks.Link(g, s)).to(device).eval()
    rows = torch.nn.functional.normalize(dense_of(g.graph.adj, device))
    h = rows @ model.of_row.weight + model.of_row.bias + g.dense_x @ model.of_features.weight
    close(model(g, g.val), model.closing(h.relu())[g.val])


def test_the_labelled_gnn_is_never_shown_the_labels_that_it_is_asked_for(monkeypatch):
    s = NetworkSettings(hidden=8, dropout=0.0)
    g = seen(toy(), s)
    model, shown, asked = networks.LabelledGNN(g, s), [], []
    model.of_labels.register_forward_pre_hook(lambda _, given: shown.append(given[0]))
    monkeypatch.setattr(networks, "pick", lambda h, rows: asked.append(rows) or h[rows])
    loss = model.loss(g)
    model.eval()(g)

    assert sorted(shown[0].nonzero()[:, 0].tolist() + asked[0].tolist()) == g.train.tolist()
    assert shown[1].nonzero().T.tolist() == [g.train.tolist(), g.y_train.tolist()]
    logits = model.closing(model.through_blocks(model.opened(g, asked[0]), g))
    close(loss, cross_entropy(logits[asked[0]], g.y[asked[0]]))
