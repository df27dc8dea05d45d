"""Device placement without a GPU. Meta tensors have a device and no values, so they show two mistakes:
a tensor left on the host, and a value read back in the middle of a step. They say nothing about speed.

Where there is a GPU, the `device` fixture runs the tests of the models and the trainers on it.
"""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import seen, toy
from watch import Called

import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from baselines import MODELS
from engine import alignment, inputs, ops, precision, tensor_files
from engine.inputs import Inputs
from engine.scoring import METRICS
from extensions.auto import kernels
from extensions.auto.experts import Expert

META = torch.device("meta")
READS = ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")


class OneDevice(TorchDispatchMode):
    """As on CUDA, only a scalar may join an operation from the host. The meta device is more lenient."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        arrays = [
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()
        ]
        assert len({leaf.device for leaf in arrays}) <= 1, f"{operation} mixes devices"
        return operation(*args, **kwargs or {})


class Uploads(TorchFunctionMode):
    """Lets an uploaded array be read back, as building a receptive field does, and counts uploads."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.hosts, self.readable = {}, True
        for module in (ops, inputs):
            monkeypatch.setattr(module, "tensor", self.upload)

    def upload(self, array, device):
        there = torch.from_numpy(array).to(device)
        self.hosts[id(there)] = there, array
        return there

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu and self.readable:
            return torch.from_numpy(self.hosts[id(args[0])][1])
        return function(*args, **kwargs or {})


class ReadAsOnes(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return torch.ones(args[0].shape) if function is torch.Tensor.cpu else function(*args, **kwargs or {})


@pytest.fixture
def uploads(monkeypatch):
    with Uploads(monkeypatch) as mode, OneDevice():
        yield mode


def two_epochs(model, g, uploads, learner=None):
    """The first may prepare things. The second may move nothing between the host and the device."""
    for epoch in range(2):
        before, uploads.readable = len(uploads.hosts), epoch == 0
        model.train().loss(g).backward()
        with torch.no_grad():
            prediction = model.eval().predict(g, g.val)
            figures = [
                prediction.loss(g.y_val),
                *(METRICS[name](prediction, g.y_val) for name in METRICS if name != "roc-auc"),
            ]
    assert len(uploads.hosts) == before
    assert all(array.is_meta for array in [*figures, *prediction.columns.values(), *model.parameters()])
    assert all(array.grad.is_meta for array in (learner or model).parameters() if array.requires_grad)


def test_these_checks_can_fail(uploads):
    there = torch.ones(3, 3, device=META)
    with pytest.raises(AssertionError, match="mixes devices"):
        there.index_select(0, torch.tensor([1]))
    with pytest.raises(RuntimeError, match="meta"):
        there.sum().item()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_baselines(uploads, name, dense):
    g = Inputs(toy(dense=dense), META)
    g.low_memory = dense
    s = train_baseline.Settings(model=name, batch_norm=True, input_dropout=0.1, edge_dropout=0.1, hops=2)
    two_epochs(train_baseline.build(g, s), g, uploads)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("strong", ["gcn", "sage"])
def test_bf16(uploads, monkeypatch, strong, dense):
    """CUDA has a kernel for BatchNorm's statistics, and the meta device has none."""
    monkeypatch.setattr(torch, "batch_norm_update_stats", lambda z, mean, square, momentum: (mean, square))
    monkeypatch.setattr(precision, "MIN_ENTRIES", 1)
    g, s = Inputs(toy(dense=dense), META), train_mowst.Settings(strong=strong, layers=3, batch_norm=dense)
    model = train_mowst.build(g, s)
    with precision.using("bf16", META):
        two_epochs(model, g, uploads, model.experts[1].stack.layers[-1])


@pytest.mark.parametrize(
    "settings",
    [
        {"variant": "star", "gate": "network", "gate_features": True, "mix": "logits"},
        {"variant": "joint", "experts": "mlp,sgc,sage"},
        {"variant": "in-turn", "gate": "step"},
    ],
    ids=lambda settings: settings["variant"],
)
def test_mowst(uploads, settings):
    g = Inputs(toy(), META)
    two_epochs(train_mowst.build(g, train_mowst.Settings(**settings)), g, uploads)


@pytest.mark.parametrize(
    "settings", [{}, {"virtual": "dense", "draws": 0}, {"virtual": "dense"}, {"vng": False}]
)
def test_dagcn(uploads, monkeypatch, settings):
    """The cache and SciPy need values, so what passes through them is stood in for."""
    monkeypatch.setattr(tensor_files, "cached", lambda kind, key, device, seed, make: make())
    monkeypatch.setattr(train_dagcn, "dsknn_graph", lambda *_: toy(directed=True).adj)
    s = train_dagcn.Settings(**settings, agreement=1.0, floor=0.5, hops=2, fit_weight=True, binarise=True)
    g = Inputs(toy(), META)
    model = train_dagcn.build(g, s)
    if s.vng:
        monkeypatch.setattr(model.generator, "state_dict", dict)  # which would be hashed for the cache
        model.generator.bernoulli = torch.tensor(True)
    two_epochs(model, g, uploads)


@pytest.mark.parametrize("dense", [False, True])
def test_tutor(uploads, monkeypatch, dense):
    monkeypatch.setattr(train_tutor, "dsknn_graph", lambda *_: toy(directed=True).adj)
    g = Inputs(toy(dense=dense), META)
    model = train_tutor.build(g, train_tutor.Settings(hidden_hops=1, min_similarity=0.1, balance=1.0))
    two_epochs(model, g, uploads, model.pupil)


@pytest.mark.parametrize("dense", [False, True])
def test_autos_own_experts(uploads, dense):
    """The kernels' solver and LightGBM need values, so of those two only the products and the walk run."""
    for method in ("link", "labelled-gnn"):
        expert, uploads.readable = Expert("one", method), True
        g = seen(toy(dense=dense), expert.s, META)
        two_epochs(expert.build(g), g, uploads)

    values = torch.ones(len(g.train), 3, device=META)
    assert all(kernels.kernel_times(view, values, g.train, g).is_meta for view in kernels.VIEWS)
    assert Expert("one", "trees").build(g)(g, g.val).is_meta


@pytest.mark.parametrize("dense", [False, True])
def test_cvae_dsknn_and_label_propagation(uploads, dense):
    graph = toy(dense=dense)
    g, noise = Inputs(graph, META), torch.randn(60, 10, device=META)
    model = train_dagcn.CVAE(g, train_dagcn.CVAESettings()).to(META)
    model.negative_elbo(g.x, g.x, noise, "gaussian" if dense else "bernoulli").backward()
    with ReadAsOnes():  # the lengths of X̄'s rows go to the host, once
        nearest = train_dagcn.nearest_neighbours(graph.x, torch.ones(60, 4, device=META), 3, g)
    results = [*nearest.values(), alignment.propagate_labels(g, g.operator(), 2)]
    assert all(array.is_meta for array in [*results, *(array.grad for array in model.parameters())])


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (train_baseline, {}),
        (train_mowst, {"variant": "star", "pretrain": "none"}),
        (train_dagcn, {"cvae_steps": 2, "cvae_hidden": 8, "fit_weight": True}),
        (train_tutor, {"balance": 1.0}),
    ],
)
def test_the_loop_waits_for_the_device_once_a_validation(device, script, settings):
    def reads(epochs):
        with Called() as called:
            script.train(Inputs(toy(), device), script.Settings(**settings, epochs=epochs, validate_every=2))
        return sum(called.counts[name] for name in READS)

    reads(2)  # fills the cache
    assert reads(10) - reads(4) == 3
