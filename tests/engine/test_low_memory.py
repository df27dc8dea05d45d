"""The low-memory mode is exact, and the plan chooses it, or refuses, from the estimate."""

import itertools
import weakref
from copy import deepcopy

import pytest
import torch
from methods import METHODS
from toys import close, shaken, toy

import train_baseline
import train_dagcn
import train_mowst
from common.errors import Unavailable, UserError
from engine import low_memory, memory, runner, training
from engine.inputs import Inputs
from engine.presets import Resolved

SHAPE = {"hidden": 20, "layers": 3, "dropout": 0.3, "input_dropout": 0.2}
CASES = {name: (train_baseline, {"model": name}) for name in memory.STACKS} | {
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
        gradients = [one.grad for one in model.parameters()]
        results.append([*losses, *gradients, *model.buffers(), model.eval()(g)])
    for ordinary, low in zip(*results, strict=True):
        close(low, ordinary, 1e-4)


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_less_waits_for_the_backward_pass(device, name):
    g = Inputs(toy(dense=True), device)
    model = train_baseline.build(g, train_baseline.Settings(**SHAPE, model=name, batch_norm=True))

    def hidden_arrays_kept():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            model.loss(g)
        return len({one.data_ptr() for one in saved if one.shape == (g.nodes, 20)})

    ordinary = hidden_arrays_kept()
    g.low_memory = True
    assert hidden_arrays_kept() == 2 and ordinary >= 4


def test_the_plan_chooses_and_refuses(monkeypatch, capsys):
    g, s = Inputs(toy(nodes=3000)), train_baseline.Settings(layers=3, batch_norm=True)
    fast, low = (memory.estimate(g, ["gcn"], s, low) for low in (False, True))
    assert 2 * 4 * g.nodes * s.hidden < low < 0.7 * fast

    def planned(free, mode="auto"):
        monkeypatch.setattr(memory, "available", lambda device: free)
        memory.plan(g, ["gcn"], s, mode)
        return g.low_memory

    assert not planned(2 * fast) and capsys.readouterr().err == ""
    assert planned(low) and "low-memory mode" in capsys.readouterr().err
    with pytest.raises(Unavailable, match=r"needs about .* GiB .* --memory low"):
        planned(low - 1)
    assert planned(0, "low") and not planned(0, "fast")


def test_a_cpu_takes_the_mode_for_speed_once_a_layer_is_large(monkeypatch):
    g, s = Inputs(toy()), train_baseline.Settings(batch_norm=True)
    monkeypatch.setattr(memory, "LARGE", g.nodes * s.hidden)
    memory.plan(g, ["gcn"], s)
    assert g.low_memory


def test_a_network_without_the_mode_is_not_put_in_it(monkeypatch):
    g, s = Inputs(toy()), train_dagcn.Settings()
    monkeypatch.setattr(memory, "available", lambda device: memory.estimate(g, ["dagcn"], s, False))
    memory.plan(g, ["dagcn"], s)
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
        runner.run(train_baseline.TRAINER, toy(), chosen, 0, runner.Options(tmp_path, device, mode))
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
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append([one() for one in failed]))
    done = trainer(*flags)
    (again,) = done.records
    assert emptied == [[None] * len(failed)] and "trying again in low-memory mode" in done.err
    assert next(validations) - 1 == whole["epochs"] + (1 if saved else at)
    assert again["low_memory"] and (again["id"], again["epochs"]) == (whole["id"], whole["epochs"])
    losses = (one["details"]["curve"]["val_loss"] for one in (again, whole))
    assert next(losses) == pytest.approx(next(losses), abs=0.002) and again["val_acc"] == whole["val_acc"]


@pytest.mark.parametrize(
    ("network", "mode", "tried"),
    [("gcn", "auto", ["auto", "low"]), ("gcn", "fast", ["fast"]), ("gat", "auto", ["auto"])],
)
def test_there_is_one_more_try_where_it_can_help(network, mode, tried):
    modes = []

    def attempt(mode):
        modes.append(mode)
        raise RuntimeError("CUDA error: out of memory")

    with pytest.raises(UserError, match="cuda ran out of memory.*--device cpu"):
        memory.retrying(attempt, [network], torch.device("cuda"), mode)
    assert modes == tried


def test_a_gpu_that_would_hold_the_arrays_alone_is_not_enough(monkeypatch):
    g, s = Inputs(toy()), train_baseline.Settings(hidden=30_000, layers=3)
    arrays = memory.estimate(g, ["gcn"], s, True)
    monkeypatch.setattr(memory, "available", lambda device: int(1.1 * arrays))
    memory.plan(g, ["gcn"], s)
    g.device = torch.device("cuda")
    with pytest.raises(Unavailable):
        memory.plan(g, ["gcn"], s)
