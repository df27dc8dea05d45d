"""bf16 computes what float32 does, up to its rounding; only where it pays; and a record says which ran."""

from copy import deepcopy

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from toys import shaken, toy

import api
import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from baselines import MODELS
from common import runs
from engine import low_memory, precision, tensor_files
from engine.inputs import Inputs
from engine.ops import Sparse
from engine.precision import BF16
from reports import cells

CPU = torch.device("cpu")
SHAPE = {"hidden": 16, "layers": 3, "dropout": 0.3, "input_dropout": 0.25}
IN_BF16 = {name: (train_baseline, {"model": name}) for name in ("mlp", "gcn", "sage", "gin")} | {
    "mowst": (train_mowst, {"variant": "star", "gate": "network", "gate_features": True})
}


class Products(TorchDispatchMode):
    """The types in which dense products are taken."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.dtypes.add(args[1].dtype)
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def said_afresh():
    precision.note_once.cache_clear()


@pytest.fixture
def always(monkeypatch):
    """Toy sizes count as large, and any CPU will do: PyTorch emulates bf16."""
    monkeypatch.setattr(precision, "MIN_WIDTH", 8)
    monkeypatch.setattr(precision, "MIN_ENTRIES", 1)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


def error(actual, wanted):
    actual, wanted = (
        torch.cat([array.detach().flatten().float() for array in some]) for some in (actual, wanted)
    )
    return float((actual - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("case", IN_BF16)
def test_outputs_gradients_and_statistics_are_near_float32s(always, device, case, dense, batch_norm):
    script, naming = IN_BF16[case]
    g = Inputs(toy(nodes=400, dense=dense, directed=True), device)
    first = shaken(script.build(g, script.Settings(**SHAPE, **naming, batch_norm=batch_norm)))
    results = {}
    for name in ("float32", "bf16"):
        torch.manual_seed(1)
        model = deepcopy(first)
        with precision.using(name, device), Products() as seen:
            (loss := model.loss(g)).backward()
            logits = model.eval()(g)
        assert (BF16 in seen.dtypes) == (name == "bf16") and logits.dtype == loss.dtype == torch.float32
        gradients = [0 * weight if weight.grad is None else weight.grad for weight in model.parameters()]
        results[name] = [loss, *model.buffers()], [logits], gradients
    state, logits, gradients = map(error, results["bf16"], results["float32"])
    assert state < 0.01 and 0 < logits < 0.05
    assert gradients < (0.4 if case == "gin" else 0.15)  # rounding flips a few ReLUs, and GIN has eight


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_blocks_in_bf16_against_autograd(device, monkeypatch, batch_norm, training):
    """From the same rounded inputs, each result differs by its own rounding alone."""
    monkeypatch.setattr(low_memory, "BLOCK", 7 * 5 if device.type == "cpu" else 1)  # one block is ragged
    shapes = [(100, 20), (20, 9), (20, 4), (100, 9), (100, 4)]
    drawn = [(torch.randn(shape, device=device) + 0.5).to(BF16) for shape in shapes]
    first = shaken(torch.nn.BatchNorm1d(20).to(device)).train(training)
    results = []
    for dtype in (BF16, torch.float32):
        z, *weights = (array.to(dtype, copy=True).requires_grad_() for array in drawn[:3])
        norm = deepcopy(first)
        torch.manual_seed(1)
        h = low_memory.Deferred(z, norm if batch_norm else None, 0.3, training)
        if dtype == BF16:
            outs = h.times(*weights)
        else:
            active = (norm(z) if batch_norm else z).relu() * (h.keep * h.scale if training else 1)
            outs = [active @ weight for weight in weights]
        torch.autograd.backward(outs, [array.to(dtype) for array in drawn[3:]])
        learnt = [z, *weights, *norm.parameters()] if batch_norm else [z, *weights]
        results.append([*outs, *(array.grad for array in learnt), norm.running_var])
    for actual, wanted in zip(*results, strict=True):
        assert error([actual], [wanted]) < 0.01


def test_a_bias_that_batch_norm_cancels_does_not_wander(always):
    s = train_baseline.Settings(**SHAPE, batch_norm=True, epochs=3)
    with precision.using("bf16", CPU):
        model, _ = train_baseline.train(Inputs(toy()), s)
    assert [bool(layer.bias.any()) for layer in model.stack.layers] == [False, False, True]


@pytest.mark.parametrize("width", [4, 64])
def test_the_sparse_product_adds_up_in_float32(device, width):
    """In bf16, a sum of ones stops at 256."""
    if device.type == "cuda":
        pytest.xfail("cuSPARSE rounds the partial sums of a long row: see docs/gpu.md")
    row = Sparse.of(sp.csr_array(np.ones((1, 4096), np.float32)), device)
    for matrix in (row, row.T):
        h = torch.ones(matrix.shape[1], width, dtype=BF16, device=device, requires_grad=True)
        (out := matrix @ h).sum().backward()
        assert (out == matrix.shape[1]).all() and (h.grad == matrix.shape[0]).all()


OTHERS = {name: (train_baseline, {"model": name, "layers": 3, "hops": 2}) for name in MODELS} | {
    "dagcn": (train_dagcn, {"cvae_steps": 2, "cvae_hidden": 8}),
    "tutor": (train_tutor, {}),
    "in-turn": (train_mowst, {"variant": "in-turn", "rounds": 1, "layers": 3, "trace": True}),
    "held-out": (train_mowst, {"variant": "held-out", "layers": 3, "pretrain": "both"}),
}


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("case", OTHERS)
def test_every_method_trains_in_bf16(always, case, dense):
    script, naming = OTHERS[case]
    g, s = Inputs(toy(dense=dense)), script.Settings(**naming, hidden=16, epochs=2)
    with precision.using("bf16", CPU), Products() as seen:
        model, _ = script.train(g, s)
    assert BF16 in seen.dtypes or case == "sgc" or not dense  # only features and hidden layers are wide
    assert model.predict(g).probabilities.isfinite().all()
    assert BF16 not in {weight.dtype for weight in model.state_dict().values()}


@pytest.mark.parametrize(
    "rows, inputs, outputs, lowered", [(8192, 64, 64, True), (8191, 64, 64, False), (16384, 64, 63, False)]
)
def test_only_large_products_are_converted(rows, inputs, outputs, lowered):
    h, layer = torch.randn(rows, inputs), torch.nn.Linear(inputs, outputs)
    with precision.using("bf16", CPU), Products() as seen:
        outs = layer(h), h @ layer.weight.T + layer.bias
    assert seen.dtypes == {BF16 if lowered else torch.float32}
    assert all(out.dtype == torch.float32 and error([out], [layer(h)]) < 0.01 for out in outs)


def test_what_is_kept_is_made_in_float32(always):
    """A later run in float32 finds it in the cache."""
    g, h = Inputs(toy()), torch.randn(16, 16)
    with precision.using("bf16", CPU):
        kept = g.cached("square", lambda: h @ h)
        stored = tensor_files.cached("square", "key", CPU, 0, lambda: {"it": h @ h})["it"]
        rounded = h @ h
    assert torch.equal(kept, h @ h) and torch.equal(stored, h @ h) and not torch.equal(rounded, h @ h)


def test_a_bf16_run_is_a_cell_of_its_own(always, trainer, tmp_path):
    flags = ["--epochs", 3, "--hidden", 16, "--json"]
    (plain,) = trainer(train_baseline, *flags).records
    rounded = trainer(train_baseline, *flags, "--precision", "bf16")
    (record,) = rounded.records
    assert record["id"] != plain["id"] and record["settings"]["precision"] == "bf16"
    assert "gcn + bf16 on" in rounded.err
    assert len(cells.arrange(runs.read_all(tmp_path / "out")).tested) == 2

    # Not even if it came from a preset does it fill a paper's row. A record without the setting does.
    as_published = {"dataset": "cora", "split": "public", "changed": {}}
    del plain["settings"]["precision"]
    assert not cells.arrange([record | as_published]).grid("dagcn-accuracy")["GCN"]["Cora"]
    assert cells.arrange([plain | as_published]).grid("dagcn-accuracy")["GCN"]["Cora"]


@pytest.mark.parametrize(
    "name, has_bf16, reason",
    [("bf16", False, "needs a CPU with"), ("tf32", True, "needs a GPU"), ("bf16", True, "gains nothing")],
)
def test_float32_stands_in_and_says_so_once(trainer, monkeypatch, name, has_bf16, reason):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    flags = ["--epochs", 2, "--device", "cpu", "--seeds", 2, "--json"]
    asked = trainer(train_baseline, *flags, "--precision", name)
    assert asked.err.count(reason) == 1
    assert asked.records == trainer(train_baseline, *flags).records


def test_a_model_trained_in_bf16_answers_in_float32(always, tmp_path):
    given = {"epochs": 3, "hidden": 16, "device": "cpu"}
    run = api.fit("mowst-star", "synthetic", precision="bf16", **given)
    assert not np.array_equal(
        run.probabilities(), api.fit("mowst-star", "synthetic", **given).probabilities()
    )
    run.save(tmp_path / "model.pt")
    again = api.load(tmp_path / "model.pt", "synthetic", device="cpu")
    assert np.array_equal(again.probabilities(), run.probabilities())


def test_one_precision_holds_for_all_experts(trainer):
    flags = ["--strong", "tutor", "--expert-settings", "tutor.precision=bf16"]
    assert "Give it with --precision" in trainer(train_mowst, *flags, status=1).err


@pytest.mark.parametrize("capability, used", [((7, 5), False), ((8, 0), True)])
@pytest.mark.parametrize("name", ["tf32", "bf16"])
def test_a_gpu_gets_tf32_for_the_run_alone(monkeypatch, name, capability, used):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    gpu, flags = torch.device("cuda"), torch.backends.cuda.matmul
    before = flags.fp32_precision, flags.allow_bf16_reduced_precision_reduction
    chosen = precision.usable(train_baseline.Settings(precision=name), 10**6, gpu)
    with pytest.raises(KeyboardInterrupt), precision.using(chosen, gpu):
        assert (chosen == name) == (flags.fp32_precision == "tf32") == used
        assert flags.allow_bf16_reduced_precision_reduction != used
        with precision.using("float32", gpu):
            assert flags.fp32_precision != "tf32"
        raise KeyboardInterrupt
    assert (flags.fp32_precision, flags.allow_bf16_reduced_precision_reduction) == before
    assert precision.in_force == "float32"
