"""Aimed attacks: the relaxed graph against the real one, the projection, the lists, and the commands."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

import attacks
import flips
import predict
import train_auto
import train_baseline
import train_mowst
from attacks import CPU, Attack
from common import files, runs
from common.errors import UserError
from data import splits, synthetic
from engine import presets, runner
from engine.trainer import trainer_for
from extensions import adaptive_attack, aimed
from extensions.relaxed import Sample
from extensions.victims import Victim

GRAPH = splits.with_split(synthetic.small(120, 3, 40), "fractional", 0)
GRAPH = replace(GRAPH, x=sp.csr_array(GRAPH.x != 0).astype(np.float32))
EDGE, WORD = np.argwhere(GRAPH.adj.toarray())[0], np.argwhere(GRAPH.x.toarray())[-1]
EDGES = np.array([EDGE, [1, 100], [2, 101], [3, 102]])
PAIRS = np.concatenate([EDGES, np.array([WORD, [5, 7], [6, 30]]) + [0, GRAPH.nodes]])
SMALL = {"dagcn": {"cvae_steps": 3, "cvae_hidden": 8, "rank": 4}, "mowst-gcn": {"rounds": 1}}
# All that these derive from the graph is followed. DaGCN and Tutor keep their clean DSKNN graph, and so on.
EXACT = ("gcn", "sage", "gin", "sgc", "gat", "appnp", "gcnii", "grand", "mowst-gcn", "mowst-star-sage")
OF_PYG = ("pyg:GCNConv", "pyg:SAGEConv", "pyg:GATv2Conv")
MINE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.linear = torch.nn.Linear(in_channels, out_channels)

    def forward(self, x, edge_index, edge_weight=None):
        h = self.linear(x)
        messages = h[edge_index[0]] if edge_weight is None else edge_weight[:, None] * h[edge_index[0]]
        return h.index_add(0, edge_index[1], messages)

class Unweighted(Net):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index)
"""


@pytest.fixture(autouse=True)
def short(monkeypatch, tmp_path):
    """Few steps of each attack, and mine.py in the working directory."""
    for name in ("POISONING", "EVASION"):
        schedule = replace(getattr(adaptive_attack, name), steps=14, sample=1000)
        monkeypatch.setattr(adaptive_attack, name, schedule)
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)


def victim_run(method, graph=GRAPH, epochs=10):
    if method.startswith("pyg:"):
        pytest.importorskip("torch_geometric")
    trainer, selecting = trainer_for(method)
    given = selecting | SMALL.get(method, {}) | {"epochs": epochs}
    return trainer, presets.resolve(trainer, graph, "general", given).settings


def trained(method, graph=GRAPH, seed=0, epochs=10):
    trainer, s = victim_run(method, graph, epochs)
    return runner.train(trainer, graph, s, seed, runner.Options())[:2]


def logits_under(method, pairs):
    """The clean inputs, the model, and its logits as a function of p."""
    (g, model), sample = trained(method), Sample(GRAPH, *pairs.T, CPU)
    victim = Victim(method, model, g, sample, len(pairs))

    def logits(p):
        victim.move(sample, p)
        return victim.logits(learning=False)

    return g, model, logits


@pytest.mark.parametrize("method", [*EXACT, *OF_PYG, "mine.py:Net"])
def test_whole_flips_give_the_answers_on_the_attacked_graph(method):
    g, model, logits = logits_under(method, PAIRS)
    p = torch.tensor([1.0, 1, 0, 1, 1, 0, 1])
    expected = model(g.with_graph(flips.apply(GRAPH, PAIRS[p.numpy() == 1])))
    assert torch.allclose(logits(p), expected, atol=1e-4)
    assert not torch.allclose(model(g), expected, atol=1e-4)


@pytest.mark.parametrize("method", ["gcn", "sage", "gat", "dagcn", "tutor", "mowst-gcn", "pyg:GATv2Conv"])
def test_the_gradient_in_the_flips_is_the_slope(method):
    *_, logits = logits_under(method, PAIRS)

    def loss(p):
        return logits(p).double().square().sum()

    p = torch.full((len(PAIRS),), 0.5, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(p), p)
    slopes = torch.stack([(loss(p + step) - loss(p - step)) / 0.02 for step in 0.01 * torch.eye(len(p))])
    assert (gradient - slopes).norm() < 0.03 * slopes.norm()


@given(seed=st.integers(0, 99), budget=st.integers(1, 20))
def test_the_projection_is_the_nearest_point_within_the_budget(seed, budget):
    generator = torch.Generator().manual_seed(seed)
    p, others = torch.randn(30, generator=generator), torch.rand(200, 30, generator=generator) ** 8
    nearest = adaptive_attack.project(p, budget)
    assert 0 <= nearest.min() <= nearest.max() <= 1 and nearest.sum() <= budget + 1e-4
    assert nearest.sum() > min(budget, p.clamp(0, 1).sum()) - 1e-3
    others *= (budget / others.sum(1, keepdim=True)).clamp(max=1)
    assert ((others - nearest) @ (p - nearest)).max() < 1e-4  # no feasible point lies towards p


@pytest.mark.parametrize("threat", flips.AIMED)
@pytest.mark.parametrize(
    "method", ["gcn", "jaccard", "adagcn", "mowst-gcn", "dagcn", "tutor", "pyg:GATv2Conv", "mine.py:Net"]
)
def test_a_list_keeps_both_budgets_and_is_blind_to_test_labels(method, threat):
    def aimed_at(graph):
        run = victim_run(method, graph)
        return aimed.Aim(graph, Attack(threat, features=5), 20, run).stored_flips(CPU)[0]

    y = GRAPH.y.copy()
    y[GRAPH.test] = 0
    attacked = flips.apply(GRAPH, pairs := aimed_at(GRAPH))
    assert (abs(attacked.adj - GRAPH.adj).nnz, abs(attacked.x - GRAPH.x).sum()) == (2 * 20, 5)
    assert attacked.degree[GRAPH.degree > 0].all() and not attacked.adj.diagonal().any()
    for path in flips.cache_folder(GRAPH).glob("aimed/*.csv"):
        path.unlink()
    assert np.array_equal(pairs, aimed_at(replace(GRAPH, y=y)))


@pytest.mark.parametrize("threat", flips.AIMED)
def test_it_hurts_a_gcn_more_than_the_controls(threat, monkeypatch):
    monkeypatch.setattr(adaptive_attack, "POISONING", replace(adaptive_attack.POISONING, steps=100))
    others = np.r_[GRAPH.val, GRAPH.test]

    def accuracy(pairs):
        attacked = flips.apply(GRAPH, pairs)
        g, model = trained("gcn", attacked if threat == "adaptive" else GRAPH, seed=1, epochs=60)
        return (model(g.with_graph(attacked)).argmax(1).numpy() == GRAPH.y)[others].mean()

    controls = min(accuracy(attacks.generate(GRAPH, Attack(name), 60)[0]) for name in ("random", "dice"))
    ours, _ = aimed.Aim(GRAPH, Attack(threat), 60, victim_run("gcn", epochs=60)).stored_flips(CPU)
    assert accuracy(ours) < controls - 0.1


def test_a_users_own_search_never_sets_a_named_victim(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ROOT", tmp_path)
    monkeypatch.setattr(presets, "COMMITTED", tmp_path / "results")
    _, usual = aimed.default_victim(GRAPH, "gcn")
    presets.write_tuned(files.runs_dir(), GRAPH, "gcn", replace(usual, hidden=3), {})
    assert aimed.default_victim(GRAPH, "gcn")[1] == usual
    presets.write_tuned(presets.COMMITTED, GRAPH, "gcn", replace(usual, hidden=5), {})
    assert aimed.default_victim(GRAPH, "gcn")[1].hidden == 5


def test_a_cached_list_serves_only_its_own_victim_budget_and_seed():
    trainer, s = victim_run("gcn")

    def key(attack=Attack("adaptive"), edges=20, s=s):  # noqa: B008
        return aimed.Aim(GRAPH, attack, edges, (trainer, s)).key

    others = key(edges=10), key(Attack("adaptive", seed=1)), key(Attack("evasion")), key(s=replace(s, lr=0.5))
    assert len({key(), key(), *others}) == 5


@pytest.mark.parametrize("method", ["mlp", "gcn-lpa", "mine.py:Unweighted"])
def test_a_victim_with_no_gradient_in_the_edges_is_refused(method):
    with pytest.raises(UserError, match="no gradient in the flips.*meta-self"):
        aimed.Aim(GRAPH, Attack("evasion"), 5, victim_run(method)).stored_flips(CPU)


def test_features_that_are_not_binary_are_refused():
    with pytest.raises(UserError, match="only features of 0 and 1"):
        attacks.generate(replace(GRAPH, x=GRAPH.x * 0.5), Attack("adaptive", victim="gcn", features=1), 1)


def test_a_trainer_aims_at_its_own_run_and_keeps_the_record(trainer, tmp_path):
    def run(*flags):
        return trainer(train_mowst, "--epochs", 20, "--variant", "star", "--json", *flags).records[0]

    clean, evaded, poisoned = run(), run("--perturb", "evasion:0.2"), run("--perturb", "adaptive:0.2")
    assert evaded["details"]["curve"] == clean["details"]["curve"] != poisoned["details"]["curve"]
    assert evaded["test_acc"] < clean["test_acc"] - 5
    assert run("--perturb", "adaptive:0.2")["made"] == poisoned["made"]
    assert len(list(runs.read_all(tmp_path / "out"))) == 3


def test_autos_trees_are_named_and_its_networks_attacked(trainer, all_experts_count):
    flags = "--experts gcn,trees --epochs 20 --json".split()  # noqa: SIM905
    clean, evaded = trainer(train_auto, *flags), trainer(train_auto, *flags, "--perturb", "evasion:0.2")
    assert "no gradient passes through trees" in evaded.err
    assert evaded.records[0]["test_acc"] < clean.records[0]["test_acc"] - 5


@pytest.mark.parametrize("model", ["gcn", "mine.py:Net"])
def test_a_checkpoint_is_evaded_and_scored_by_the_command_that_is_printed(model, trainer, capsys):
    clean = trainer(train_baseline, "--model", model, "--epochs", 30, "--save", "model.pt", "--json")
    own = ["--model", model] if ".py" in model else []
    attacks.main(
        ["--dataset", "synthetic", "--rate", "0.2", "--evasion", "model.pt", "--save", "f.csv", *own]
    )
    predict.main(capsys.readouterr().out.partition("predict.py ")[2].split())
    evaded = re.search(r"test nodes: accuracy ([\d.]+)", capsys.readouterr().out)[1]
    assert float(evaded) < clean.records[0]["test_acc"] - 5
