"""The low-memory mode is exact, and the plan chooses it, or refuses, from the estimate."""

import itertools
import weakref
from copy import deepcopy

import pytest
import torch
from methods import METHODS
from toys import close, shaken, toy

import train_baseline
import train_mowst
from baselines import MODELS
from common.errors import Unavailable, UserError
from engine import low_memory, memory, runner, training
from engine.inputs import Inputs
from engine.network import Network
from engine.presets import Resolved
from models import GCN

SHAPE = {"hidden": 20, "layers": 3, "dropout": 0.3, "input_dropout": 0.2}
CASES = {name: (train_baseline, {"model": name}) for name in ("mlp", "gcn", "sage", "gin", "jaccard")} | {
    f"mowst-{variant}-{strong}": (
        train_mowst,
        {"variant": variant, "strong": strong, "gate": "network", "gate_features": True},
    )
    for variant, strong in [("star", "gcn"), ("joint", "sage")]
}


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_statistics_are_the_ordinary_ones(device, monkeypatch, case, dense, batch_norm):
    monkeypatch.setattr(
        low_memory, "BLOCK", 7 * 20 if device.type == "cpu" else 3
    )  # several blocks, one ragged
    script, naming = CASES[case]
    g = Inputs(toy(dense=dense, directed=True), device)
    first = shaken(script.build(g, script.Settings(**SHAPE, **naming, batch_norm=batch_norm)))
    results = []
    for g.low_memory in (False, True):
        torch.manual_seed(1)
        model = deepcopy(first)
        losses = [model.loss(g), model.loss(g)]
        sum(losses).backward()
        gradients = [weight.grad for weight in model.parameters()]
        results.append([*losses, *gradients, *model.buffers(), model.eval()(g)])
    for ordinary, low in zip(*results, strict=True):
        close(low, ordinary, 1e-4)


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_less_waits_for_the_backward_pass(device, name):
    g = Inputs(toy(dense=True), device)
    model = train_baseline.build(g, train_baseline.Settings(**SHAPE, model=name, batch_norm=True))

    def hidden_arrays_kept():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda array: saved.append(array) or array, lambda array: array
        ):
            model.loss(g)
        return len({array.data_ptr() for array in saved if array.shape == (g.nodes, 20)})

    ordinary = hidden_arrays_kept()
    g.low_memory = True
    assert hidden_arrays_kept() == 2 and ordinary >= 4


@pytest.fixture
def measuring(monkeypatch):
    """Toy graphs are measured, as large ones are."""
    monkeypatch.setattr(memory, "ROOMY", 10**9)


class Messages(Network):
    """A new model, which keeps a message for each edge."""

    def __init__(self, g, s):
        super().__init__()
        self.first, self.last = torch.nn.Linear(g.features, s.hidden), torch.nn.Linear(s.hidden, g.classes)

    def forward(self, g, rows=None):
        source, target = g.edge_index
        h = self.first(g.dense_x)
        h = h.index_add(0, target, h[source].tanh())
        return self.last(h if rows is None else h[rows])


@pytest.mark.parametrize("network", [Messages, GCN, MODELS["gat"], MODELS["tunedgnn-sage"]])
def test_any_network_gets_an_estimate_near_its_peak(measuring, network):
    g = Inputs(toy(nodes=3000, edges=20_000, features=100))
    s, state = train_baseline.Settings(layers=3, batch_norm=True), torch.get_rng_state()
    estimate = memory.estimate(g, [network], s, low=False)
    assert torch.equal(state, torch.get_rng_state())

    with torch.profiler.profile(profile_memory=True) as profile:
        network(g, s).loss(g).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert peak <= estimate < 2.5 * peak


def test_the_plan_chooses_and_refuses(measuring, monkeypatch, capsys):
    g, s = Inputs(toy(nodes=3000)), train_baseline.Settings(layers=3, batch_norm=True)
    fast, low = (memory.estimate(g, [GCN], s, low) for low in (False, True))
    assert 2 * 4 * g.nodes * s.hidden < low < 0.8 * fast

    def planned(free, mode="auto"):
        monkeypatch.setattr(memory, "available", lambda device: free)
        memory.plan(g, [GCN], s, mode)
        return g.low_memory

    assert not planned(2 * fast) and capsys.readouterr().err == ""
    assert planned(low) and "low-memory mode" in capsys.readouterr().err
    with pytest.raises(Unavailable, match=r"needs about .* GiB .* --memory low"):
        planned(low - 1)
    assert planned(0, "low") and not planned(0, "fast")


def test_a_cpu_takes_the_mode_for_speed_once_a_layer_is_large(monkeypatch):
    g, s = Inputs(toy()), train_baseline.Settings(batch_norm=True)
    monkeypatch.setattr(memory, "LARGE", g.nodes * s.hidden)
    memory.plan(g, [GCN], s)
    assert g.low_memory


@pytest.mark.parametrize("name", ["gat", "adagcn", "tunedgnn-gcn"])
def test_a_network_without_the_mode_is_not_put_in_it(monkeypatch, name):
    g, s = Inputs(toy()), train_baseline.Settings()
    monkeypatch.setattr(memory, "LARGE", 1)
    memory.plan(g, [MODELS[name]], s)
    assert not g.low_memory


def test_this_machine_reports_its_memory(device):
    held = torch.ones(1 << 20, device=device)
    assert memory.available(device) > 0 and memory.peak(device) >= held.nbytes


@pytest.mark.parametrize(("mode", "advice"), [("fast", "Use --memory low"), ("auto", "Lower --hidden")])
@pytest.mark.parametrize("when", ["training", "scoring"])
def test_running_out_of_memory_names_the_flag(device, monkeypatch, tmp_path, when, mode, advice):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(*((train_baseline, "build") if when == "training" else (runner, "score")), exhausted)
    chosen = Resolved(train_baseline.Settings(epochs=1), "general", {})
    with pytest.raises(UserError, match=f"ran out of memory. {advice}"):
        runner.Run(train_baseline.TRAINER, toy(), chosen, 0, runner.Options(tmp_path, device, mode)).record()
    assert not (tmp_path / "records").exists()


def test_a_cpu_that_cannot_allocate_says_so_and_other_errors_stay_bugs():
    cpu = torch.device("cpu")
    with pytest.raises(UserError, match="cpu ran out of memory"), memory.advising(cpu, "fast"):
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), memory.advising(cpu, "fast"):
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize(
    ("method", "at", "saved"), [("gcn", 5, False), ("gcn", 5, True), ("mowst-gcn", 14, True)]
)
def test_a_run_that_runs_out_is_freed_and_ends_the_same_in_low_memory_mode(
    trainer, monkeypatch, tmp_path, method, at, saved
):
    flags = [*METHODS[method], "--json", "--device", "cpu"]
    (whole,) = trainer(*flags, "--memory", "low", "--out", tmp_path / "whole").records
    record, validations, failed, emptied = training.Phase.record, itertools.count(1), [], []

    def scarce(phase, *figures):
        if next(validations) == at:
            phase.model.cycle = [phase]  # which counting references alone would never free
            failed.extend(map(weakref.ref, [phase.g, *phase.model.parameters()]))
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return record(phase, *figures)

    monkeypatch.setattr(training.Phase, "record", scarce)
    monkeypatch.setattr(training, "SAVE_EVERY", 0 if saved else 1e9)
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: emptied.append([attempted() for attempted in failed])
    )
    done = trainer(*flags)
    (again,) = done.records
    assert emptied == [[None] * len(failed)] and "trying again in low-memory mode" in done.err
    assert next(validations) - 1 == whole["epochs"] + (1 if saved else at)
    assert again["low_memory"] and (again["id"], again["epochs"]) == (whole["id"], whole["epochs"])
    losses = (attempted["details"]["curve"]["val_loss"] for attempted in (again, whole))
    assert next(losses) == pytest.approx(next(losses), abs=0.002) and again["val_acc"] == whole["val_acc"]


@pytest.mark.parametrize(
    ("network", "mode", "tried"),
    [("gcn", "auto", ["auto", "low"]), ("gcn", "fast", ["fast"]), ("adagcn", "auto", ["auto"])],
)
def test_there_is_one_more_try_where_it_can_help(network, mode, tried):
    modes = []

    def attempt(mode):
        modes.append(mode)
        raise RuntimeError("CUDA error: out of memory")

    with pytest.raises(UserError, match="cuda ran out of memory.*--device cpu"):
        memory.retrying(attempt, [MODELS[network]], torch.device("cuda"), mode)
    assert modes == tried


def test_a_gpu_that_would_hold_the_arrays_alone_is_not_enough(measuring, monkeypatch):
    g, s = Inputs(toy()), train_baseline.Settings(layers=3)
    arrays = memory.estimate(g, [GCN], s, True)
    monkeypatch.setattr(memory, "available", lambda device: int(1.1 * arrays))
    memory.plan(g, [GCN], s)
    g.device = torch.device("cuda")
    with pytest.raises(Unavailable):
        memory.plan(g, [GCN], s)
