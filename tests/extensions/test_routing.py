"""Routing gives the full pass's outputs, does only the work that it counts, and its curve counts the same."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import KINDS, close, shaken, toy

import train_baseline
import train_mowst
from baselines import MODELS
from common.errors import UserError
from confidence import mixing_weights
from engine import inputs
from engine.inputs import Inputs
from engine.network import Linear, Network
from extensions import routing_curve, serving
from routing import RULES, Router

PLAIN = Inputs(toy())
EXPERTS = [
    name
    for name, make in MODELS.items()
    if getattr(type(make(PLAIN, train_baseline.Settings())), "loss", None) is Network.loss
]
UNCOUNTED = ("jaccard", "tunedgnn-gcn", "tunedgnn-sage")  # a graph of its own; no lean form
COUNTED = [name for name in EXPERTS if name not in UNCOUNTED]
QUERY = [7, 199, 3, 120, 7, 64, 31, 198, 90, 12]  # unsorted, with a repeat and both isolated nodes


def mowst(experts="mlp,gcn", device="cpu", kind="sparse", **settings):
    torch.manual_seed(0)
    graph = toy(200, edges=260, **KINDS[kind])
    g = Inputs(graph, device)
    usual = {"variant": "joint", "hidden": 8, "hops": 3, "batch_norm": True, "gate": "fixed"}
    s = train_mowst.Settings(experts=experts, **usual | settings)
    return graph, g, shaken(train_mowst.build(g, s)).eval().requires_grad_(False)


def check_against_full_pass(g, model, serve):
    outputs, rows = model.outputs(g, None), torch.tensor(QUERY, device=g.device)
    threshold = outputs[0].c[rows].sort().values[3:6].mean().item()
    keeps = torch.stack(
        [*(output.c > threshold for output in outputs[:-1]), torch.ones_like(outputs[0].c) > 0]
    )
    for query in (rows, None):
        nodes = torch.arange(g.nodes, device=g.device) if query is None else query
        prediction, work = Router(model, g, threshold=threshold, serve=serve)(query)
        expert = keeps.int().argmax(0)[nodes]
        assert torch.equal(prediction.columns["expert"], expert)
        close(
            prediction.probabilities, torch.stack([output.log_p.exp() for output in outputs])[expert, nodes]
        )
        close(prediction.columns["confidence"], outputs[0].c[nodes])
        assert work.asked == [(expert >= m).sum().item() for m in range(len(outputs))]
        assert 0 < work.asked[1] < len(nodes)


@pytest.mark.parametrize("strong", EXPERTS)
def test_every_expert_answers_as_in_a_full_pass(strong, device):
    _, g, model = mowst(f"mlp,{strong}", device)
    for serve in (False, True):
        check_against_full_pass(g, model, serve)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("experts", ["mlp,sgc,gcn", "mlp,sage", "gcn,gin"])
@pytest.mark.parametrize("layers", [1, 3])
def test_many_experts_at_any_depth(experts, layers, kind, device, monkeypatch):
    monkeypatch.setattr(serving, "DENSE", layers // 3)  # P X is kept dense, then sparse
    _, g, model = mowst(experts, device, kind, layers=layers)
    for g.low_memory, serve in ((False, False), (False, True), (True, True)):
        check_against_full_pass(g, model, serve)


@pytest.mark.parametrize("experts", ["mlp,gcn", "mlp,sgc,gcn"])
def test_expected_routing_is_what_records_score_and_the_mean_of_sampling(experts):
    _, g, model = mowst(experts, gate="network", gate_features=True)
    full, (prediction, _) = model.predict(g), Router(model, g, "expected")()
    close(prediction.probabilities, full.probabilities)
    close(prediction.chances, full.chances)
    assert torch.equal(prediction.columns["expert"], full.columns["expert"])

    rows = torch.tensor(QUERY).repeat(2000)
    drawn, again, other = (Router(model, g, "sampled", seed=seed)(rows)[0] for seed in (1, 1, 2))
    shares = torch.nn.functional.one_hot(drawn.columns["expert"]).view(2000, len(QUERY), -1).float().mean(0)
    close(shares.T, mixing_weights([output.c for output in model.outputs(g, torch.tensor(QUERY))]), 0.04)
    assert torch.equal(drawn.probabilities, again.probabilities)
    assert not torch.equal(drawn.columns["expert"], other.columns["expert"])


@pytest.mark.parametrize("rule", RULES)
def test_the_gnn_is_not_called_for_nodes_that_the_mlp_keeps(rule):
    _, g, model = mowst(gate="step")
    model.experts[1].register_forward_pre_hook(lambda *_: pytest.fail("the GNN ran"))
    _, work = Router(model, g, rule)(torch.tensor(QUERY))
    assert (work.asked, work.nodes, work.edges) == ([len(QUERY), 0], 0, 0)
    assert ("host", "gcn") not in g.kept.get(id(None), {})  # not even its operator was built


def test_the_work_is_that_of_the_receptive_field():
    graph, g, model = mowst()
    reads = graph.adj.toarray() + np.eye(g.nodes) > 0
    near = reads[[3, 64]].any(0)
    plain, quick = (
        Router(model, g, threshold=1, serve=serve)(torch.tensor([3, 64]))[1] for serve in (False, True)
    )
    assert plain.nodes == quick.nodes == near.sum() + 2
    assert quick.edges == reads[[3, 64]].sum() and plain.edges == quick.edges + reads[near].sum()

    model.experts[1].stack.layers[0].register_forward_hook(lambda *_: None)  # it then runs as written
    assert plain.counted and not Router(model, g, threshold=1)(torch.tensor([3, 64]))[1].counted


@pytest.mark.parametrize("serve", [False, True])
def test_queries_leave_nothing_behind(serve):
    _, g, model = mowst(kind="dense")
    router = Router(model, g, threshold=1, serve=serve)
    for node in range(20):
        router(torch.tensor([node]))
    assert list(g.kept) == [id(None)]


@given(st.lists(st.integers(0, 59), max_size=30), st.sampled_from([0, 10**6]), st.sampled_from([60, 10**6]))
def test_both_ways_of_slicing_and_of_renumbering_agree_with_the_plain_one(nodes, few, total):
    matrix, nodes = PLAIN.host_operator("mean"), np.array(nodes, dtype=np.int64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inputs, "SMALL_SLICE", few)
        patch.setattr(inputs, "MAX_FIELD_SHARE", 1)
        values, columns, starts = inputs.rows_of(matrix, nodes)
        union, places, renamed = inputs.renumbered(nodes, columns, total)
    part = matrix[nodes]
    assert all(map(np.array_equal, (values, columns, starts), (part.data, part.indices, part.indptr)))
    assert union.tolist() == sorted({*nodes, *columns})
    assert np.array_equal(union[places], nodes) and np.array_equal(union[renamed], columns)


@pytest.mark.parametrize("experts", ["mlp,sgc,gcn", "sage,gcn", *(f"mlp,{name}" for name in COUNTED)])
def test_the_curve_is_what_routing_does_at_each_threshold(experts):
    graph, g, model = mowst(experts, kind="sparse-directed" if "sage" in experts else "sparse", layers=3)
    figures, answers = routing_curve.sweep(model, g, graph.test)
    assert figures["threshold"][::10] == [0, 1] and figures["routed"][-1] == 1
    for point, threshold in enumerate(figures["threshold"]):
        prediction, work = Router(model, g, threshold=threshold)(torch.tensor(graph.test))
        assert work.counted and (work.nodes, work.edges) == (figures["nodes"][point], figures["edges"][point])
        assert work.asked[1] / len(graph.test) == pytest.approx(figures["routed"][point], abs=1e-4)
        assert torch.equal(answers[point], prediction.probabilities.argmax(1))


class ByHand(Network):
    """Builds its operator from the host's arrays, which no counter sees."""

    def __init__(self, g, s):
        super().__init__()
        self.linear = Linear(g.features, g.classes)

    def forward(self, g, rows=None):
        return inputs.pick(g.to_device(g.graph.adj) @ self.linear(g.x), rows)


class HalfSeen(ByHand):
    def forward(self, g, rows=None):
        source, target = g.edge_index
        h = g.operator() @ self.linear(g.x)
        return inputs.pick(h.index_add(0, target, h[source]), rows)


@pytest.mark.parametrize("strong", [*UNCOUNTED, "by-hand", "half-seen"])
def test_work_that_cannot_be_seen_is_not_reported_as_none(strong, monkeypatch):
    monkeypatch.setitem(MODELS, "by-hand", ByHand)
    monkeypatch.setitem(MODELS, "half-seen", HalfSeen)
    graph, g, model = mowst(f"mlp,{strong}")
    assert routing_curve.sweep(model, g, graph.test) is None
    assert not Router(model, g, threshold=1)(torch.tensor(QUERY))[1].counted
    assert Router(model, g, threshold=0)(torch.tensor(QUERY))[1].counted  # the MLP answers all
    check_against_full_pass(g, model, serve=False)


def test_a_record_holds_the_curve_of_each_scored_part(trainer):
    flags = "--epochs", 6, "--hidden", 8, "--pretrain", "both", "--json"
    (made,) = trainer(train_mowst, *flags, "--gate", "fixed").records
    for part in ("val", "test"):
        figures = made["details"][part]
        curve = figures["routing"]
        assert [curve["acc"][0], curve["acc"][-1]] == pytest.approx(list(figures["parts"].values()), abs=2e-3)
        assert curve["edges"][0] == 0 < curve["edges"][-1] <= curve["full"]["edges"]
    assert "test" not in trainer(train_mowst, *flags, "--no-test").records[0]["details"]
    assert "routing" not in trainer(train_mowst, *flags, "--variant", "average").records[0]["details"]["val"]


@pytest.mark.parametrize(
    "settings, arguments, message",
    [
        ({"variant": "alone"}, {}, "only a Mowst with a gate"),
        ({}, {"rule": "best"}, "no routing rule 'best'"),
        ({}, {"threshold": 1.5}, "from 0 to 1"),
        ({}, {"threshold": float("nan")}, "from 0 to 1"),
        ({}, {}, "the query is empty"),
    ],
)
def test_bad_input(settings, arguments, message):
    _, g, model = mowst(**settings)
    with pytest.raises(UserError, match=message):
        Router(model, g, **arguments)(torch.zeros(0, dtype=torch.int64))
