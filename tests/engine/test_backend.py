"""`--backend torch_sparse` against the native one, with the real packages, and the fallback without them.

The packages have no wheels. conda-forge builds them for an older torch, which these tests then cover too:

    micromamba create -y -p ./sparse-env -c conda-forge python=3.11 'pytorch=*=cpu*' \\
        pytorch_sparse pytorch_scatter scipy filelock tqdm psutil pytest hypothesis
    REQUIRE_TORCH_SPARSE=1 ./sparse-env/bin/python -m pytest tests/engine/test_backend.py

Without the packages the parity tests skip. With REQUIRE_TORCH_SPARSE=1 they fail instead.
"""

import os
import sys

import pytest
import torch
from toys import KINDS, close, shaken, toy
from watch import Called

import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from baselines import MODELS
from engine import ops, runner
from engine.inputs import Inputs
from engine.presets import Resolved

SHAPE = {"hidden": 24, "input_dropout": 0.2, "edge_dropout": 0.2, "heads": 3, "hops": 2}
CASES = {name: (train_baseline, {"model": name, **SHAPE}) for name in MODELS if name != "mlp"} | {
    "mowst": (train_mowst, {"strong": "sage", "gate": "network", "gate_features": True, **SHAPE}),
    "dagcn": (train_dagcn, {"agreement": 1.0, "fit_weight": True, "cvae_hidden": 8, "neighbours": 4}),
    "tutor": (train_tutor, {"hidden": 24, "hidden_hops": 1, "balance": 1.0}),
}


@pytest.fixture(autouse=True)
def native_afterwards():
    yield
    ops.use("native")


@pytest.fixture
def real_packages(capsys):
    if ops.use("torch_sparse") != "torch_sparse":
        stop = pytest.fail if os.environ.get("REQUIRE_TORCH_SPARSE") == "1" else pytest.skip
        stop(capsys.readouterr().err.split(": using")[0] + ": the top of this file says how to install it")


def on_both(compute):
    """Check that the back ends give the same tensors. Returns the operations that torch_sparse called."""
    results = []
    for backend in ("native", "torch_sparse"):
        ops.use(backend)
        torch.manual_seed(0)
        with Called() as called:
            results.append(compute())
        assert ("spmm_sum" in called.counts) == (backend == "torch_sparse")
    for native, other in zip(*results, strict=True):
        close(other, native, 1e-4)
    return called.counts.keys()


@pytest.mark.parametrize("width", [1, 8, 40])
def test_kernels(real_packages, device, width):
    def compute():
        pattern = Inputs(toy(directed=True), device).operator("mean").pattern  # it has empty rows
        scores = torch.randn(len(pattern.columns), device=device, requires_grad=True)
        dense = torch.randn(60, width, device=device, requires_grad=True)
        out = ops.Sparse(pattern, ops.segment_softmax(scores, pattern)) @ dense
        return [out, *torch.autograd.grad(out, [scores, dense], torch.randn_like(out))]

    assert {"segment_sum_csr", "segment_max_csr"} <= on_both(compute)


@pytest.mark.parametrize("kind", ["sparse", "dense-directed"])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_of_every_method(real_packages, device, case, kind):
    script, settings = CASES[case]

    def compute():
        g = Inputs(toy(**KINDS[kind]), device)
        model = shaken(script.build(g, script.Settings(**settings)))
        loss = model.loss(g)
        learnt = [weight for weight in model.parameters() if weight.requires_grad]
        return [loss, *torch.autograd.grad(loss, learnt, materialize_grads=True), model.eval()(g)]

    on_both(compute)


def test_the_record_names_the_back_end(real_packages, device, tmp_path):
    chosen, records = Resolved(train_baseline.Settings(epochs=5), "general", {}), []
    for backend in ("auto", "torch_sparse"):
        ops.use(backend)
        run = runner.Run(train_baseline.TRAINER, toy(), chosen, 0, runner.Options(tmp_path, device))
        records.append(run.record())
    assert [record["backend"] for record in records] == ["native", "torch_sparse"]
    assert records[0]["id"] != records[1]["id"] and records[0]["val_acc"] == records[1]["val_acc"]


@pytest.mark.parametrize("package", ["torch_sparse", "torch_scatter"])
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_module_that_is_not_there", "ModuleNotFoundError"),
        (
            "raise OSError('_version_cpu.so:\\nundefined symbol')",
            "OSError: _version_cpu.so: undefined symbol",
        ),
    ],
    ids=["missing", "broken"],
)
def test_fallback_in_one_line(monkeypatch, tmp_path, capsys, package, source, reason):
    for name in ("torch_sparse", "torch_scatter"):
        (tmp_path / f"{name}.py").write_text(source if name == package else "")
        monkeypatch.setitem(sys.modules, name, None)  # so that the stand-in is removed afterwards
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    assert ops.use("auto") == "native" and capsys.readouterr().err == ""
    assert ops.use("torch_sparse") == ops.backend == "native"
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line and "using the native back end" in line
