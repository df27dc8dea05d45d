"""Section 2 of Mowst's paper, through the functions that train it.

A group of nodes has equal features, label shares α and mean GNN loss μ. L(p) is the MLP's mean loss there,
H the entropy, u the uniform distribution, and p° the minimiser of Eq. 1, found on a grid of the simplex.
"""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from test_confidence import CLASSES, LAWFUL, MEASURES, SEEDS, any_weights, distributions
from test_mowst import loss_of, random_outputs
from toys import close, shaken, toy

import plots
import train_mowst as mowst
from confidence import DISPERSIONS, mixing_weights
from data.graph import Graph, adjacency
from engine.inputs import Inputs
from engine.scoring import accuracy
from reports import cells, simplex
from train_mowst import ExpertOutput, Settings

GRIDS = {2: torch.tensor(simplex.grid(2, 1200)), 3: torch.tensor(simplex.grid(3, 120))}  # with α and u
BINARY = st.integers(6, 9).map(lambda first: (first, 10 - first))  # of ten nodes, how many have each label
COUNTS = BINARY | st.sampled_from([(6, 3, 1), (4, 3, 3), (1, 8, 1), (2, 4, 4), (2, 3, 5)])
GAPS, ONE_MEASURE = st.floats(0.05, 0.3), st.sampled_from(list(DISPERSIONS))


class Group:
    def __init__(self, counts, gap=0.0):
        """μ is H(α) + gap."""
        self.y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        self.alpha, self.grid = torch.tensor(counts).double() / sum(counts), GRIDS[len(counts)]
        self.u = torch.full_like(self.alpha, 1 / len(counts))
        self.entropy = torch.special.entr(self.alpha).sum().item()
        self.mu = self.entropy + gap
        right = math.exp(-self.mu)
        gnn = torch.full((len(self.y), len(counts)), (1 - right) / (len(counts) - 1), dtype=torch.float64)
        self.gnn = ExpertOutput(gnn.scatter(1, self.y[:, None], right).log(), torch.ones_like(gnn[:, 0]))

    def equation_1(self, p, c):
        """(points,) the trainer's loss, were the MLP to say each p with confidence c on the whole group."""

        def one(p, c):
            mlp = ExpertOutput(p.log().expand_as(self.gnn.log_p), c.expand(len(self.y)))
            return mowst.loss_eq1([mlp, self.gnn], self.y, Settings(variant="in-turn"))

        return torch.vmap(one)(p, c)

    def loss(self, p):
        return self.equation_1(p, torch.ones_like(p[:, 0]))

    def minimisers(self, c):
        """All of them, and the least J. `c` is the confidence at each point of the grid."""
        j = self.equation_1(self.grid, c) - self.mu
        return self.grid[j <= j.min() + 1e-13], j.min().item()

    def level_set(self, level):
        """Points with L = level, by bisection along rays from α. It does not use the trainer's loss."""
        rays = self.grid - self.alpha
        rays = rays[rays.abs().sum(1) > 0.1][::7]
        low, high = torch.zeros(len(rays), 1), (self.alpha / (-rays).clamp_min(1e-300)).amin(1, keepdim=True)
        for _ in range(30):
            middle = (low + high) / 2
            inside = (-(self.alpha + middle * rays).log() @ self.alpha < level)[:, None]
            low, high = middle.where(inside, low), high.where(inside, middle)
        return self.alpha + low * rays


def lawful(gate, dispersion, seed=0):
    """c(p) of a gate that obeys Definition 2.1."""
    confidence = any_weights(gate, dispersion, seed).double()
    return lambda p: confidence(p, None)


@pytest.mark.parametrize("gate", LAWFUL)
@given(MEASURES, CLASSES, SEEDS)
def test_proposition_2_2_confidence_is_quasiconvex(gate, dispersion, classes, seed):
    c = any_weights(gate, dispersion, seed)
    a, b, share = distributions(100, classes), distributions(100, classes), torch.rand(100, 1)
    assert (c(a.lerp(b, share), None) <= torch.maximum(c(a, None), c(b, None)) + 1e-5).all()


@given(COUNTS)
def test_proposition_2_3_the_loss_is_convex_and_least_only_at_alpha(counts):
    group = Group(counts)
    losses = group.loss(group.grid)
    close(group.grid[losses <= losses.min() + 1e-13], group.alpha[None])
    assert losses.min().item() == pytest.approx(group.entropy)
    assert (group.loss((group.grid + group.grid.flip(0)) / 2) <= (losses + losses.flip(0)) / 2 + 1e-13).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_proposition_2_3_the_least_loss_is_concave_and_greatest_only_at_u(classes):
    def least(counts):
        group = Group(counts, gap=0.5)  # with no gap, the GNN's loss would pass for the MLP's
        loss = group.loss(group.alpha[None]).item()
        assert loss == pytest.approx(group.entropy)
        return loss

    every = (6 * simplex.grid(classes, 6)).round().astype(int)
    assert [a.tolist() for a in every if least(a) > math.log(classes) - 1e-9] == [[6 // classes] * classes]
    assert all(2 * least(a + b) > least(a) + least(b) for i, a in enumerate(every) for b in every[:i])


@given(COUNTS, GAPS, st.sampled_from(LAWFUL), MEASURES, SEEDS)
def test_theorem_2_4_an_mlp_that_cannot_win_gives_up(counts, gap, gate, dispersion, seed):
    group, c = Group(counts, -gap), lawful(gate, dispersion, seed)
    best, _ = group.minimisers(c(group.grid))
    close(best, group.u[None])
    assert c(best).item() < 1e-12


@given(COUNTS, st.sampled_from(LAWFUL), MEASURES, SEEDS)
def test_theorem_2_4_in_a_tie_only_u_and_alpha_are_best(counts, gate, dispersion, seed):
    group = Group(counts)
    best, least = group.minimisers(lawful(gate, dispersion, seed)(group.grid))
    assert abs(least) < 1e-12
    close(best, torch.tensor(sorted([group.u.tolist(), group.alpha.tolist()]), dtype=torch.float64))


@given(COUNTS, GAPS, st.sampled_from(LAWFUL), MEASURES, SEEDS)
def test_theorem_2_4_an_mlp_that_can_win_does_within_bounds(counts, gap, gate, dispersion, seed):
    group, c = Group(counts, gap), lawful(gate, dispersion, seed)
    best, _ = group.minimisers(c(group.grid))
    assert (group.loss(best) < group.mu).all()
    assert (
        c(group.alpha[None]) - 1e-12 <= c(best).min() <= c(best).max() <= c(group.level_set(group.mu)).max()
    )


@given(COUNTS, GAPS, MEASURES)
def test_theorem_2_4_is_tight_at_alpha(counts, gap, dispersion):
    group = Group(counts, gap)
    close(group.minimisers(lawful("step", dispersion)(group.grid))[0], group.alpha[None])


@given(COUNTS, GAPS, st.floats(0.3, 0.8), ONE_MEASURE)
def test_theorem_2_4_is_tight_at_the_level_set(counts, gap, share, dispersion):
    """η is share x gap, so β may be anything under `share`. A small one makes up for the grid's steps."""
    group, eta, dispersed = Group(counts, gap), share * gap, DISPERSIONS[dispersion]
    d, everywhere = dispersed(group.level_set(group.mu - eta)).max(), dispersed(group.grid)
    best, _ = group.minimisers(torch.where(everywhere >= d, 1, share / 10 * (everywhere > 1e-12)).double())
    assert group.mu - eta - 1e-4 <= group.loss(best).min() <= group.loss(best).max() < group.mu


@given(BINARY, GAPS, st.sampled_from(["fixed", "monotone"]), MEASURES, SEEDS)
def test_corollary_2_4_1_two_classes(counts, gap, gate, dispersion, seed):
    group, c = Group(counts, gap), lawful(gate, dispersion, seed)
    first = group.alpha[0].item()
    root = brentq(lambda p: -first * math.log(p) - (1 - first) * math.log(1 - p) - group.mu, first, 1 - 1e-12)
    best, _ = group.minimisers(c(group.grid))
    assert first <= best[0, 0] < root and len(best) == 1
    assert c(group.alpha[None]) <= c(best) < c(best.new_tensor([[root, 1 - root]]))


@given(st.integers(2, 4), st.sampled_from(["probabilities", "logits"]), SEEDS)
def test_proposition_2_5_equation_3_is_below_equation_1_at_every_node(experts, mix, seed):
    torch.manual_seed(seed)
    outputs, y = random_outputs(experts, nodes=1), torch.randint(4, (1,))
    assert loss_of(outputs, y, variant="star", mix=mix) <= loss_of(outputs, y, variant="joint") + 1e-5


@pytest.mark.parametrize("variant", ["in-turn", "star"])
@pytest.mark.parametrize("experts", ["mlp,gcn", "mlp,sgc,gcn", "mlp,sgc,sage,gcn"])
def test_propositions_2_6_and_2_8_mowst_can_be_any_one_expert(experts, variant, device):
    g, s = Inputs(toy(), device), Settings(experts=experts, variant=variant, gate="step")
    for m in range(len(s.names)):
        model = shaken(mowst.build(g, s)).eval().requires_grad_(False)
        for other in set(model.experts) - {model.experts[m]}:
            for parameter in other.parameters():
                parameter.zero_()  # it then says u
        prediction, alone = model.predict(g), model.experts[m].predict(g)
        close(prediction.probabilities, alone.probabilities)
        close(prediction.answers(), alone.answers())


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6))
def test_equation_40_is_a_distribution_and_extends_equation_1(confidences):
    c = [torch.tensor([one]) for one in confidences]
    tau = mixing_weights([*c, torch.ones(1)])
    assert len(tau) == len(c) + 1 and (tau >= 0).all() and tau.sum().item() == pytest.approx(1)
    close(mixing_weights([c[0], torch.ones(1)]), torch.stack([c[0], 1 - c[0]]))


@pytest.mark.parametrize("variant", ["in-turn", "star"])
@given(SEEDS)
def test_theorem_2_7_mowst_separates_nodes_that_no_gcn_can(variant, seed):
    """Two edges whose ends have features (1, -1) and (2, -2), so that Â X = 0."""
    torch.manual_seed(seed)
    x, y, nodes = np.float32([[1], [-1], [2], [-2]]), np.array([0, 0, 1, 1]), np.arange(4)
    g = Inputs(Graph("witness", x, adjacency(nodes[::2], nodes[1::2], 4), y, 2, nodes, nodes[:0]))
    s = Settings(variant=variant, gate="step", hidden=2)
    model = shaken(mowst.build(g, s)).eval().requires_grad_(False)
    assert not (g.operator() @ g.x).any()
    for gcn in (model.experts[1], shaken(mowst.MODELS["gcn"](g, Settings(layers=1 + seed % 4))).eval()):
        close(gcn(g), gcn(g)[:1].expand(4, -1))

    first, second = model.experts[0].stack.layers  # the second logit becomes |x| - 1.5
    first.weight[:], first.bias[:] = torch.tensor([[1, -1]]), 0
    second.weight[:], second.bias[:] = torch.tensor([[0, 1], [0, 1]]), torch.tensor([0, -1.5])
    assert accuracy(model.predict(g), g.y) == 1


@pytest.mark.parametrize("dispersion", DISPERSIONS)
def test_the_figure_marks_the_minimisers_of_the_trainers_loss(dispersion):
    for grid in GRIDS.values():
        close(
            torch.tensor(simplex.DISPERSIONS[dispersion](grid.numpy())), DISPERSIONS[dispersion](grid), 1e-12
        )
    for gap in simplex.CASES.values():
        group = Group((10 * simplex.ALPHA).round().astype(int), gap)
        mu = simplex.loss(simplex.ALPHA, simplex.ALPHA) + gap
        found = simplex.minimisers(group.grid.numpy(), simplex.ALPHA, mu, simplex.DISPERSIONS[dispersion])
        for name, gate in (("G(x) = x", "fixed"), ("a step G", "step")):
            close(torch.tensor(found[name]), group.minimisers(lawful(gate, dispersion)(group.grid))[0])
    assert mu - gap / 4 <= group.loss(torch.tensor(found["a two-level G"])) < mu


def test_the_figure_marks_the_minimisers():
    figure = plots.theorem_on_simplex(cells.arrange([]))
    marks = [{line.get_label(): line.get_xydata() for line in ax.lines} for ax in figure.axes]
    assert [len(one["p° for G(x) = x"]) for one in marks] == [1, 2, 1] * 2
    assert marks[2]["p° for a step G"] == pytest.approx(np.array([figure.axes[2].texts[0].xy]))
