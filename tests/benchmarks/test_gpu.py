"""`bash run_all.sh gpu`, with the CPU in the GPU's place. Each check is shown a fault to find."""

import itertools
import math
import os
import re
import resource
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from xml.etree import ElementTree

import gpu_checks
import pytest
import torch
from conftest import ROOT
from gpu_checks import CPU
from toys import toy

import attacks
import bench
import train_auto
from baselines import MODELS
from benchmarks import contenders, gpu
from common import methods
from common.errors import UserError
from engine import cuda_graphs, memory, ops, precision, runner, tensor_files, training
from extensions.auto.experts import Expert
from extensions.auto.networks import Link

needs_pyg = pytest.mark.skipif(not find_spec("torch_geometric"), reason="PyG is not installed")
NEEDED = ("torch", "numpy", "scipy", "filelock", "greenlet", "psutil", "tqdm")
OF_TORCH_AND_PYG = ("jinja2", "networkx", "requests")


def perform(step):
    kind, subject = step.split()
    getattr(gpu_checks, f"test_{kind}")(subject, CPU)


def fails(step, figure):
    with pytest.raises((AssertionError, UserError), match=figure):
        perform(step)


def rehearse(folder, prelude, *words):
    """Run the command, with `prelude` at the start of each process. Also gives each step's report."""
    (folder / "sitecustomize.py").write_text(prelude)
    command = ["bash", ROOT / "run_all.sh", "gpu", "--device", "cpu", "--out", "my out", *words]
    env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    cases = ElementTree.parse(folder / "my out" / "gpu-rehearsal.xml").iter("testcase")
    return done, {re.sub(r"test_(\w+)\[(.*)\]", r"\1 \2", case.get("name")): case for case in cases}


def test_a_rehearsal_passes_with_few_packages_and_is_no_gpu_record(tmp_path, capsys):
    listed = set(re.findall(r"^[\w-]+", (ROOT / "requirements.txt").read_text(), re.M))
    others = listed - {*NEEDED, *OF_TORCH_AND_PYG}
    hidden = [module for module, names in packages_distributions().items() if names[0].lower() in others]
    assert {"optuna", "sklearn", "bs4"} <= set(hidden)
    done, steps = rehearse(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (tmp_path / "cache").exists()

    assert list(steps) == [f"{kind} {subject}" for kind in gpu.STEPS for subject in gpu.STEPS[kind]]
    for name, case in steps.items():
        if (skipped := case.find("skipped")) is None:
            continue
        if name.startswith("method") and skipped.get("message").removesuffix(" is not installed") in hidden:
            perform(name)
            continue
        may_skip = name.startswith(("memory", "precision", "time tf32", "time bf16"))
        may_skip |= name.startswith(("time", "method pyg")) and not find_spec("torch_geometric")
        assert may_skip, name
    assert "Gradients differ by" in steps["method gcn"].findtext("system-out")
    assert all(path.name.startswith("gpu-rehearsal") for path in (tmp_path / "my out").iterdir())
    if find_spec("torch_geometric"):
        assert bench.main(["--tables", str(tmp_path / "my out")]) == 0
        assert "| 3 x 256 GCN step |" in capsys.readouterr().out


def test_every_model_and_every_script_has_a_step():
    names = gpu.STEPS["method"]
    assert set(MODELS) < set(names) and {methods.script_of(name)[0] for name in names} == set(methods.SCRIPTS)


def test_no_gpu_is_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="finds no GPU"):
        gpu.main(["--out", str(tmp_path)])
    with pytest.raises(UserError, match="--only gnc names no step"):
        gpu.main(["--device", "cpu", "--only", "gnc"])
    assert not list(tmp_path.iterdir())


def on_the_device(monkeypatch, owner, name, fault, every=2):
    """Of every so many calls, the first is the device's. `fault(function, *arguments)` takes its place."""
    function, calls = getattr(owner, name), itertools.count()
    monkeypatch.setattr(
        owner, name, lambda *given: function(*given) if next(calls) % every else fault(function, *given)
    )


def with_patch(owner, name, replacement):
    def fault(function, *given):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, replacement)
            return function(*given)

    return fault


@pytest.mark.parametrize("factor", [1.1, math.nan])
def test_a_wrong_product_is_found(monkeypatch, factor):
    multiply = ops.multiply
    wrong = with_patch(ops, "multiply", lambda matrix, dense: factor * multiply(matrix, dense))
    on_the_device(monkeypatch, gpu_checks, "probabilities", wrong)
    fails("method gcn", "Probabilities differ by")


def test_a_backward_pass_without_the_transpose_is_found(monkeypatch):
    transposed = ops.Sparse.T.func
    wrong = property(lambda matrix: matrix if matrix.shape[0] == matrix.shape[1] else transposed(matrix))
    on_the_device(monkeypatch, gpu_checks, "gradient", with_patch(ops.Sparse, "T", wrong))
    fails("method sage", "Gradients differ by")


def test_an_expert_that_fails_on_the_device_is_found(monkeypatch):
    monkeypatch.setattr(train_auto, "EXPERTS", [Expert("mlp", "mlp"), Expert("link", "link")])
    on_the_device(monkeypatch, gpu_checks, "train", with_patch(Link, "forward", None))
    fails("method auto", "An expert failed")


def test_an_optimiser_that_does_nothing_is_found(monkeypatch):
    monkeypatch.setitem(gpu_checks.REHEARSED, "epochs", 10)
    idle = with_patch(training, "optimiser_for", lambda groups, s: torch.optim.SGD(groups, lr=0))
    on_the_device(monkeypatch, gpu_checks, "train", idle)
    fails("method gcn", "Points from the CPU's")


def test_a_run_that_starts_again_or_loses_its_random_state_is_found(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "recall", lambda *given: None)
        fails("resume gcn", "Epochs repeated or lost 6")
    monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    fails("resume gcn", "Probabilities differ by")


def test_a_replay_that_does_nothing_is_found(monkeypatch):
    def stuck(step, model, g):
        return cache(step) if os.environ["CUDA_GRAPHS"] == "1" else step

    monkeypatch.setitem(gpu_checks.REHEARSED, "epochs", 20)
    monkeypatch.setattr(cuda_graphs, "replayed", stuck)
    fails("replay gcn", "Probabilities differ by")


def test_lanes_that_share_their_random_numbers_are_found(monkeypatch):
    monkeypatch.setitem(gpu_checks.REHEARSED, "epochs", 20)
    monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    fails("together gcn", "probabilities differ by")


def test_a_checkpoint_that_loses_its_weights_is_found(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *given: None)
    fails("checkpoint gcn", "Onto the CPU")


def test_a_wrong_attack_is_found(monkeypatch):
    with monkeypatch.context() as patch:
        on_the_device(patch, attacks, "metattack", lambda _, *given: attacks.random_flips(*given))
        fails("attack meta-self", "Share of flips")
    on_the_device(monkeypatch, attacks, "meta_gradient", with_patch(attacks, "MOMENTUM", 0.8), every=100)
    fails("attack meta-self", "Gradients differ by")


def test_a_precision_that_learns_nothing_is_found(monkeypatch):
    monkeypatch.setattr(precision, "lacking", lambda name, device: name == "tf32")
    on_the_device(
        monkeypatch,
        gpu_checks,
        "train",
        with_patch(ops, "multiply", lambda matrix, dense: dense.new_zeros(matrix.shape[0], dense.shape[1])),
    )
    fails("precision gcn", "Points from float32")


@needs_pyg
def test_a_peer_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setattr(resource, "setrlimit", lambda *given: None)
    monkeypatch.setattr(gpu_checks, "like_cora", toy)
    logits = contenders.Ours.val_logits
    monkeypatch.setattr(contenders.Ours, "val_logits", lambda ours: 1.01 * logits(ours))
    fails("time gcn", "cannot be compared")


@pytest.mark.parametrize(
    ("peak", "obeys", "reason"),
    [(100, True, ""), (100, False, "Not tried again"), (10**12, True, "Peak over estimate")],
)
def test_the_memory_step_on_a_mock_card(monkeypatch, peak, obeys, reason):
    shares, train, run = [1.0], gpu_checks.train, runner.train

    def limited(trainer, graph, s, seed, options):
        if obeys and shares[-1] < 1 and options.memory != "low":
            raise torch.OutOfMemoryError
        return run(trainer, graph, s, seed, options)

    monkeypatch.setattr(type(gpu_checks.ARXIV), "graph", lambda size: toy())
    monkeypatch.setattr(gpu_checks, "train", lambda *given: train(*given[:3], CPU, *given[4:]))
    monkeypatch.setattr(runner, "train", limited)
    monkeypatch.setattr(memory, "peak", lambda device: peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 2 * peak))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: shares.append(share))
    with pytest.raises(AssertionError, match=reason) if reason else nullcontext():
        gpu_checks.test_memory("gcn", torch.device("cuda"))
    assert shares == pytest.approx([1, 0.475, 1])


def test_draws_for_another_device_come_from_the_hosts_stream():
    def next_after(device):
        torch.manual_seed(0)
        with gpu_checks.HostDraws():
            assert torch.randn(5, device=device).device.type == device
        return torch.rand(1)

    assert next_after("meta") == next_after("cpu")


def test_a_missing_package_skips_its_step(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    monkeypatch.setitem(sys.modules, "torch_geometric.nn", None)
    sys.modules["baselines.pyg"].ordinary_layers.cache_clear()
    for name in ("method pyg:GCNConv", "time gcn"):
        with pytest.raises(pytest.skip.Exception, match="is not installed"):
            perform(name)


# Of the steps on Mowst*, `method` hangs, and `resume` leaves a device on which no kernel runs.
FAULTS = """
import time, pytest
from engine import devices

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.name.startswith("test_method"):
        item.module.STEP_SECONDS, item.module.graph_of = 0.01, lambda *given: time.sleep(600)
    if item.name.startswith("test_resume"):
        devices.why_unusable = lambda name: "an illegal memory access"
"""


def test_a_step_that_hangs_or_spoils_the_device_fails_and_loses_no_other(tmp_path, monkeypatch):
    (tmp_path / "faults.py").write_text(FAULTS)
    monkeypatch.setenv("PYTEST_PLUGINS", "faults")
    done, steps = rehearse(tmp_path, "", "--only", "mowst-star-gcn", "meta-self")
    failed = [name for name, case in steps.items() if case.find("error") is not None]
    assert done.returncode == 1 and failed == ["method mowst-star-gcn", "resume mowst-star-gcn"]
    assert "Share of flips that differ 0" in steps["attack meta-self"].findtext("system-out")


def test_the_status_says_if_nothing_was_checked(tmp_path):
    assert rehearse(tmp_path, "", "--only", "memory")[0].returncode == 3
