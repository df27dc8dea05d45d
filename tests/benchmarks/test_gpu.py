"""`bash run_all.sh gpu`, with the CPU in the GPU's place. Each check is shown a fault to find."""

import itertools
import json
import math
import os
import re
import resource
import subprocess
import sys
import time
from functools import cache, partial
from importlib.metadata import packages_distributions
from importlib.util import find_spec

import pytest
import torch
from conftest import ROOT
from toys import toy

import attacks
import bench
import train_auto
from baselines import MODELS
from benchmarks import contenders, gpu, gpu_steps, gpu_timing, tables
from benchmarks.gpu import FAILED, PASSED, SKIPPED
from benchmarks.gpu_steps import CPU, Figure
from common import methods
from common.errors import UserError
from engine import memory, ops, precision, runner, tensor_files, training
from extensions.auto.experts import Expert
from extensions.auto.networks import Link

needs_pyg = pytest.mark.skipif(not find_spec("torch_geometric"), reason="PyG is not installed")
NEEDED = ("torch", "numpy", "scipy", "filelock", "psutil", "tqdm")
OF_TORCH_AND_PYG = ("jinja2", "networkx", "requests")


def performed(name):
    return gpu.perform(gpu.steps()[name], CPU)


def fails(name, figure):
    result = performed(name)
    assert result["outcome"] == FAILED and figure in result["reason"], result


def test_a_rehearsal_passes_with_few_packages_and_is_no_gpu_record(tmp_path):
    listed = set(re.findall(r"^[\w-]+", (ROOT / "requirements.txt").read_text(), re.M))
    others = listed - {*NEEDED, *OF_TORCH_AND_PYG}
    hidden = [module for module, names in packages_distributions().items() if names[0].lower() in others]
    assert {"optuna", "sklearn", "bs4"} <= set(hidden)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    command = ["bash", ROOT / "run_all.sh", "gpu", "--device", "cpu", "--out", "my out"]
    env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "cache").exists()

    (path,) = (tmp_path / "my out").iterdir()
    record = json.loads(path.read_text())
    assert list(record["steps"]) == list(gpu.steps()) and done.stdout == tables.markdown(record) + "\n"
    for name, result in record["steps"].items():
        if name.startswith("method") and result["reason"].removesuffix(" is not installed") in hidden:
            result = performed(name)
        may_skip = name.startswith(("memory", "precision", "time tf32", "time bf16"))
        may_skip |= name.startswith(("time", "method pyg")) and not find_spec("torch_geometric")
        assert result["outcome"] == PASSED or (may_skip and result["outcome"] == SKIPPED), name
    assert done.stdout.startswith("## Rehearsal on a CPU") and path.name == "gpu-rehearsal.json"


def test_every_model_and_every_script_has_a_step():
    names = gpu_steps.every_method()
    assert set(MODELS) < set(names) and {methods.script_of(name)[0] for name in names} == set(methods.SCRIPTS)


def test_no_gpu_is_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="finds no GPU"):
        gpu.main(["--out", str(tmp_path)])
    with pytest.raises(UserError, match="--only gnc names no step"):
        gpu.main(["--device", "cpu", "--only", "gnc"])
    assert not list(tmp_path.iterdir())


def on_the_device(monkeypatch, owner, name, fault):
    """Of each two calls, the first is the device's. `fault(function, *arguments)` takes its place."""
    function, calls = getattr(owner, name), itertools.count()
    monkeypatch.setattr(
        owner, name, lambda *given: function(*given) if next(calls) % 2 else fault(function, *given)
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
    on_the_device(monkeypatch, gpu_steps, "probabilities", wrong)
    fails("method gcn", "Probabilities differ by")


def test_a_backward_pass_without_the_transpose_is_found(monkeypatch):
    transposed = ops.Sparse.T.func
    wrong = property(lambda matrix: matrix if matrix.shape[0] == matrix.shape[1] else transposed(matrix))
    on_the_device(monkeypatch, gpu_steps, "gradient", with_patch(ops.Sparse, "T", wrong))
    fails("method sage", "Gradients differ by")


def test_an_expert_that_fails_on_the_device_is_found(monkeypatch):
    monkeypatch.setattr(train_auto, "EXPERTS", [Expert("mlp", "mlp"), Expert("link", "link")])
    on_the_device(monkeypatch, gpu_steps, "train", with_patch(Link, "forward", None))
    fails("method auto", "Experts that failed")


def test_an_optimiser_that_does_nothing_is_found(monkeypatch):
    monkeypatch.setitem(gpu_steps.SMALL, "epochs", 10)
    idle = with_patch(training, "optimiser_for", lambda groups, s: torch.optim.SGD(groups, lr=0))
    on_the_device(monkeypatch, gpu_steps, "train", idle)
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

    monkeypatch.setitem(gpu_steps.SMALL, "epochs", 20)
    monkeypatch.setattr(training, "replayed", stuck)
    fails("replay gcn", "Probabilities differ by")


def test_a_checkpoint_that_loses_its_weights_is_found(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *given: None)
    fails("checkpoint gcn", "Onto the CPU")


def test_a_wrong_attack_is_found(monkeypatch):
    with monkeypatch.context() as patch:
        on_the_device(patch, attacks, "metattack", lambda _, *given: attacks.random_flips(*given))
        fails("attack meta-self", "Share of flips")
    on_the_device(monkeypatch, attacks, "meta_gradient", with_patch(attacks, "MOMENTUM", 0.8))
    fails("attack meta-self", "Gradients differ by")


def test_a_precision_that_learns_nothing_is_found(monkeypatch):
    monkeypatch.setattr(precision, "lacking", lambda name, device: name == "tf32")
    on_the_device(
        monkeypatch,
        gpu_steps,
        "train",
        with_patch(ops, "multiply", lambda matrix, dense: dense.new_zeros(matrix.shape[0], dense.shape[1])),
    )
    fails("precision gcn", "Points from float32")


@needs_pyg
def test_a_peer_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setattr(resource, "setrlimit", lambda *given: None)
    monkeypatch.setattr(gpu_timing, "like_cora", toy)
    logits = contenders.Ours.val_logits
    monkeypatch.setattr(contenders.Ours, "val_logits", lambda ours: 1.01 * logits(ours))
    fails("time gcn", "cannot be compared")


@pytest.mark.parametrize(
    ("peak", "obeys", "reason"),
    [(100, True, ""), (100, False, "Retries missed"), (10**12, True, "Peak over estimate")],
)
def test_the_memory_step_on_a_mock_card(monkeypatch, peak, obeys, reason):
    shares, train, run = [1.0], gpu_steps.train, runner.train

    def limited(trainer, graph, s, seed, options):
        if obeys and shares[-1] < 1 and options.memory != "low":
            raise torch.OutOfMemoryError
        return run(trainer, graph, s, seed, options)

    monkeypatch.setattr(type(gpu_steps.ARXIV), "graph", lambda size: toy())
    monkeypatch.setattr(gpu_steps, "train", lambda *given: train(*given[:3], CPU, *given[4:]))
    monkeypatch.setattr(runner, "train", limited)
    monkeypatch.setattr(memory, "peak", lambda device: peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 2 * peak))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: shares.append(share))
    result = gpu.perform(gpu.steps()["memory gcn"], torch.device("cuda"))
    assert result["outcome"] == (FAILED if reason else PASSED) and reason in result["reason"]
    assert shares == pytest.approx([1, 0.475, 1])


def test_draws_for_another_device_come_from_the_hosts_stream():
    def next_after(device):
        torch.manual_seed(0)
        with gpu_steps.HostDraws():
            assert torch.randn(5, device=device).device.type == device
        return torch.rand(1)

    assert next_after("meta") == next_after("cpu")


def test_a_missing_package_skips_its_step(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    monkeypatch.setitem(sys.modules, "torch_geometric.nn", None)
    sys.modules["baselines.pyg"].ordinary_layers.cache_clear()
    for name in ("method pyg:GCNConv", "time gcn"):
        result = performed(name)
        assert result["outcome"] == SKIPPED and "is not installed" in result["reason"]


def scripted(how, device):
    if how == "dies":
        os._exit(9)
    if how == "hangs":
        time.sleep(600)
    return {
        "Process": Figure(os.getpid() % 1000),
        "Gap": Figure(1 / {"raises": 0, "beyond": 0.1}.get(how, 2), 1),
    }


def test_a_failing_step_loses_no_other_and_the_record_becomes_tables(monkeypatch, tmp_path, capsys):
    ways = ["fine", "beyond", "raises", "dies", "last"]
    monkeypatch.setattr(gpu, "steps", lambda: {f"method {how}": partial(scripted, how) for how in ways})
    assert gpu.main(["--device", "cpu", "--out", str(tmp_path)]) == 1
    record = json.loads((tmp_path / "gpu-rehearsal.json").read_text())
    assert [step["outcome"] for step in record["steps"].values()] == [PASSED, FAILED, FAILED, FAILED, PASSED]

    record["hardware"]["gpu"] = "An invented card"
    (tmp_path / "gpu.json").write_text(json.dumps(record))
    (tmp_path / "gpu-rehearsal.json").unlink()
    capsys.readouterr()
    assert bench.main(["--tables", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "2 passed, 3 FAILED, in" in text and "| FAILED: Gap 10, over 1 |" in text
    assert "ZeroDivisionError" in text and "its process died" in text and "Rehearsal" not in text


def test_a_step_that_hangs_is_stopped():
    process = gpu.Subprocess(gpu.parse(["--device", "cpu"]))
    assert "no time was left" in process.perform(partial(scripted, "fine"), 0)["reason"]
    assert "stopped" in process.perform(partial(scripted, "hangs"), 0.01)["reason"] and process.pool is None
