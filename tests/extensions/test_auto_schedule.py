"""Auto under a time limit, with too little memory, with experts that fail, and on awkward graphs."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toys import toy

import train_auto
from common.errors import UserError
from data.graph import adjacency, feature_matrix
from engine import memory, training
from engine.adam import Adam
from engine.inputs import Inputs
from extensions.auto import costs, experts, networks, schedule, signals, trees
from extensions.auto.costs import Cost
from extensions.auto.model import Mixture

RECIPES = {
    "mlp": "mlp",
    "gcn": "gcn",
    "link": "link",
    "trees": "trees",
    "kernels": "kernels",
    "deep": "labelled-gnn",
    "tutor": "tutor",
}
SECONDS = {"deep": 4.0, "mlp": 1.0, "link": 2.0, "trees": 3.0, "kernels": 0.5}  # of an epoch, as foreseen

pytestmark = pytest.mark.usefixtures("all_experts_count")


def fit(names, graph=None, epochs=40, more="", device="cpu", **settings):
    """Trains these experts, and checks that the stored weights answer as training said."""
    shared = f"epochs={epochs} patience=0 validate_every=5 select=loss".split()
    words = [f"{name}.{word}" for name in names.split() for word in (f"method={RECIPES[name]}", *shared)]
    s = train_auto.Settings(expert_settings=" ".join([*words, more]), **{"budget": 1e6} | settings)
    g = Inputs(graph or toy(), device)
    torch.manual_seed(0)
    with training.tracking(training.RunState()):
        model, details = train_auto.train(g, s)

    loaded = Mixture(g, s)
    loaded.load_state_dict(model.state_dict())
    p, others = loaded.predict(g).probabilities, np.setdiff1d(np.arange(g.nodes), g.graph.val)
    torch.testing.assert_close(p[others], model.assess(g).probabilities[others], atol=1e-4, rtol=0)
    rows = {row["name"]: row for row in details["leaderboard"]}
    assert p.isfinite().all() and sum(row["weight"] for row in rows.values()) == pytest.approx(1, abs=1e-3)
    return SimpleNamespace(p=p, rows=rows, remarks={name: row["remark"] for name, row in rows.items()})


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in an optimiser's step, by `pace` times what was foreseen."""
    clock, step = SimpleNamespace(now=0.0, pace=1.0, turns={}), Adam.step

    def slow_step(optimiser):
        name = training.run_state.title
        clock.now += clock.pace * SECONDS[name]
        clock.turns[name] = clock.turns.get(name, 0) + 1
        step(optimiser)

    monkeypatch.setattr(Adam, "step", slow_step)
    monkeypatch.setattr(costs, "of", lambda expert, g: Cost(0.0, SECONDS[expert.name], 0))
    for module in (schedule, training):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_the_cheap_go_first_and_one_that_cannot_fit_is_skipped(clock):
    run = fit("deep link mlp", time_limit=200)
    assert list(clock.turns.items()) == [("mlp", 40), ("link", 40)]
    assert run.remarks["deep"] == "skipped: it needs about 120.0 s, and --time-limit leaves it 59.7"
    assert run.rows["deep"]["weight"] == 0 and run.rows["link"]["seconds"] == 80


def test_the_last_is_cut_short(clock):
    run = fit("mlp link", epochs=100, time_limit=230)
    assert run.remarks == {"mlp": "", "link": "cut short by --time-limit"}
    assert 30 < clock.turns["link"] < 100 and 0.8 * 230 < clock.now <= 230


def test_a_slow_machine_is_allowed_for(clock):
    clock.pace = 3.0
    run = fit("link deep", time_limit=500)  # in which deep would fit at the pace foreseen
    assert run.remarks["deep"].startswith("skipped: it needs about 357") and clock.now == 240


@pytest.mark.parametrize("limit", [0.001, 60], ids=["for any expert", "for more than an MLP"])
def test_a_limit_that_is_too_short_is_refused_and_the_one_advised_serves(clock, monkeypatch, limit):
    monkeypatch.setattr(signals, "structure", raising(KeyboardInterrupt))  # which only deep would read
    with pytest.raises(UserError, match="too short for a useful model: even link") as refusal:
        fit("link deep mlp", time_limit=limit)
    assert list(clock.turns) == ["mlp"]
    advised = int(re.search(r"Give --time-limit (\d+)", str(refusal.value))[1])
    assert fit("link deep mlp", time_limit=advised).remarks["link"] == ""


def test_an_expert_with_no_answer_until_it_is_done_gives_way(clock, monkeypatch):
    monkeypatch.setattr(training.RunState, "stop_if_late", raising(TimeoutError))
    run = fit("kernels link", time_limit=200)
    assert run.remarks["kernels"] == "skipped: --time-limit came before its answer"
    assert run.rows["link"]["weight"] == 1


def test_trees_leave_time_to_answer_and_keep_their_best_round(clock, monkeypatch):
    monkeypatch.setattr(trees, "TO_STORE", 1.0)  # so 3 seconds a round are owed
    cut = fit("mlp link trees", more="trees.lr=0.9 trees.epochs=100", time_limit=250).rows["trees"]
    whole = fit("trees", more="trees.lr=0.9 trees.patience=30").rows["trees"]
    assert cut["remark"] == "cut short by --time-limit" and cut["best_epoch"] == whole["best_epoch"] < 20


@pytest.mark.parametrize(("limit", "refitted"), [(0, ["mlp", "deep"]), (350, ["mlp"])])
def test_a_refit_that_does_not_fit_leaves_the_expert_as_it_was(clock, limit, refitted):
    slow = "mlp.lr=0.001 deep.lr=0.0005"  # so that the last epoch is the best
    run = fit("mlp deep", toy(dense=True), more=slow, time_limit=limit, refit=True)
    assert [name for name, row in run.rows.items() if row["refitted"]] == refitted
    assert run.remarks["deep"].startswith("refit skipped: it needs about 160") == bool(limit)
    assert clock.now == (240 if limit else 400)


def test_a_refit_that_is_cut_short_is_not_used(clock, monkeypatch):
    plain, refit = fit("mlp", more="mlp.lr=0.001"), schedule.Scheduler.refit

    def slower(*given):
        clock.pace = 5.0
        return refit(*given)

    monkeypatch.setattr(schedule.Scheduler, "refit", slower)
    clock.now = 0.0
    run = fit("mlp", more="mlp.lr=0.001", time_limit=150, refit=True)
    assert run.remarks["mlp"] == "refit cut short by --time-limit" and run.p.equal(plain.p)
    assert clock.now <= 150


def test_the_budget_cuts_epochs_or_skips(clock):
    run = fit("kernels mlp deep", epochs=200, budget=50.0)
    assert run.remarks["mlp"] == "cut to 50 epochs by --budget" and clock.turns == {"mlp": 50}
    assert run.remarks["deep"] == "skipped: it needs a --budget of 60"


def test_an_expert_too_large_for_the_memory_is_skipped(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: memory.GIB)
    run = fit("mlp gcn", epochs=3, more="gcn.hidden=20000000", budget=1e12)
    assert run.remarks["gcn"].endswith("GiB, and 1.0 are free") and run.rows["gcn"]["provisional"]


def raising(error):
    def forward(*_):
        raise error

    return forward


@pytest.mark.parametrize(
    ("forward", "remark", "provisional"),
    [
        (raising(ValueError("a\nbug")), "failed: ValueError: a bug", False),
        (raising(MemoryError()), "failed: MemoryError", True),
        (raising(torch.OutOfMemoryError("CUDA out of memory")), "failed: OutOfMemoryError: CUDA", True),
        (
            lambda link, g, rows: link.closing.bias.expand(len(rows), 3) * torch.nan,
            "failed: the loss is",
            False,
        ),
    ],
)
def test_an_expert_that_fails_changes_no_other(monkeypatch, forward, remark, provisional):
    alone = fit("gcn", epochs=5)
    monkeypatch.setattr(networks.Link, "forward", forward)
    run = fit("link gcn", epochs=5)
    assert run.remarks["link"].startswith(remark) and run.rows["link"]["provisional"] == provisional
    assert run.p.equal(alone.p)


def test_experts_that_lack_their_library(monkeypatch):
    for library in ("lightgbm", "usearch.index"):
        monkeypatch.setitem(sys.modules, library, None)
    run = fit("trees tutor mlp", epochs=3, more="tutor.approximate=true")
    assert "lightgbm" in run.remarks["trees"] and "usearch" in run.remarks["tutor"]
    assert [row["provisional"] for row in run.rows.values()] == [True, True, False]
    with pytest.raises(UserError, match="no expert could be trained: trees failed: .*lightgbm"):
        fit("trees")


def test_a_metric_that_the_labels_do_not_allow_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(experts.Expert, "train", raising(KeyboardInterrupt))
    with pytest.raises(UserError, match="ROC-AUC needs two classes"):
        fit("mlp", replace(toy(), val=toy().val[:1]), metric="roc-auc")


def features(make):
    graph = toy(dense=True)
    return replace(graph, x=feature_matrix(make(graph.x)))


def without_class_0(part):
    nodes = getattr(toy(), part)
    return replace(toy(), **{part: nodes[nodes % 3 > 0]})


AWKWARD = {
    "no edges": lambda: toy(edges=0),
    "a hub": lambda: replace(toy(), adj=adjacency(np.zeros(59, int), np.arange(1, 60), 60)),
    "directed": lambda: toy(directed=True),
    "one feature": lambda: features(lambda x: x[:, :1]),
    "constant features": lambda: features(lambda x: np.ones((60, 70))),
    "all features zero": lambda: features(lambda x: np.zeros((60, 70))),
    "huge features": lambda: features(lambda x: 1e12 * x),
    "more features than nodes": lambda: toy(30, 200),
    "nothing to learn from": lambda: replace(toy(edges=0), x=np.ones((60, 1), np.float32)),
    "a class absent from training": lambda: without_class_0("train"),
    "a class absent from validation": lambda: without_class_0("val"),
    "one class in training": lambda: replace(toy(), train=toy().train[toy().train % 3 == 0]),
    "one validation node": lambda: replace(toy(), val=toy().val[:1]),
    "two training nodes": lambda: replace(toy(), train=toy().train[:2]),
    "training nodes in no order": lambda: replace(toy(edges=300), train=toy(edges=300).train[::-1].copy()),
    "100 classes": lambda: toy(300, classes=100),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", AWKWARD)
def test_every_expert_trains_on_an_awkward_graph(kind, device):
    run = fit(" ".join(RECIPES), AWKWARD[kind](), epochs=3, refit=True, device=device)
    assert run.remarks == dict.fromkeys(RECIPES, "")


@pytest.mark.parametrize("graph", [toy(features=12), toy(features=100), toy(features=100, dense=True)])
def test_features_as_words_whatever_their_scale(graph):
    plain, scaled = (
        fit("mlp kernels", replace(graph, x=graph.x * scale), epochs=5, words=True) for scale in (1, 64)
    )
    torch.testing.assert_close(plain.p, scaled.p)
