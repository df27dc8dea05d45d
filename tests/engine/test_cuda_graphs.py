"""CUDA graphs, on a GPU if there is one. Elsewhere a mock replays the captured operations, and no Python."""

import os
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from toys import seen, toy

import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from common import fingerprint
from engine import cuda_graphs, training
from engine.inputs import Inputs
from experiments import replayable
from extensions.auto.experts import Expert
from models import GCN


def dense_tensors(tree):
    return [
        leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    ]


class MockGraph(TorchDispatchMode):
    """A capture runs the operations and undoes them. A replay writes their results to the same places."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs or {})
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))  # in today's shapes
        if operation._schema.is_mutable or "batch_norm" in str(operation):
            self.undo += [(array, array.clone()) for array in dense_tensors(given)]
        out = operation(*args, **kwargs or {})
        self.calls.append((operation, *given, tree_map_only(torch.Tensor, torch.Tensor.detach, out)))
        return out

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, out in self.calls:
            again = operation(*args, **kwargs)
            for old, new in zip(dense_tensors(out), dense_tensors(again), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def mock_capture(graph, last):
    try:
        with torch.random.fork_rng([]), graph:
            yield
    finally:
        for array, before in reversed(graph.undo):
            if 0 not in array.stride():
                array.detach().copy_(before)


@pytest.fixture
def both(device, monkeypatch):
    """Train without graphs and with them. Checks that the weights agree, and returns the count of replays."""
    cuda_graphs.note_once.cache_clear()
    on_gpu = torch.device(device).type == "cuda"
    if not on_gpu:
        stream = Mock(device_index=0)
        mocks = {"current_stream": lambda device: stream, "default_stream": lambda device: None}
        mocks |= {"stream": nullcontext, "CUDAGraph": MockGraph, "default_generators": [Mock()]}
        for name, mock in mocks.items():
            monkeypatch.setattr(torch.cuda, name, mock)
        monkeypatch.setattr(cuda_graphs, "capturing", mock_capture)

    def run(train):
        weights, before = [], cuda_graphs.replays
        for wanted in (False, True):
            torch.manual_seed(0)
            with cuda_graphs.using(wanted):
                weights.append(train(Inputs(toy(dense=True), device)).state_dict())
        torch.testing.assert_close(*weights, rtol=0, atol=0.01 if on_gpu else 0)
        return cuda_graphs.replays - before

    return run


@pytest.mark.parametrize(
    ("script", "settings", "phases"),
    [
        (train_baseline, {"model": "gcn", "batch_norm": True, "input_dropout": 0.2}, 1),
        (train_baseline, {"model": "deep"}, 1),
        (train_mowst, {"variant": "star", "pretrain": "none"}, 1),
        (train_mowst, {"rounds": 1, "pretrain": "none", "frozen_dropout": True, "input_dropout": 0}, 2),
        (train_mowst, {"rounds": 1, "pretrain": "strong"}, 3),
        (train_dagcn, {"cvae_steps": 2, "cvae_hidden": 8, "rank": 4, "fit_weight": True}, 1),
        (train_tutor, {}, 1),
    ],
)
def test_steps_and_validations_are_replayed_to_the_same_weights(both, script, settings, phases):
    s = script.Settings(**settings, epochs=6, hidden=8, select="loss", validate_every=1)
    assert both(lambda g: script.train(g, s)[0]) == 3 * phases * (6 - cuda_graphs.WARM_UP)


@pytest.mark.parametrize("method", ["link", "labelled-gnn"])
def test_autos_own_networks_are_replayed(both, method):
    expert = Expert("one", method, epochs=6, hidden=8, batch_norm=True, select="loss")
    assert both(lambda g: expert.train(seen(g.graph, expert.s, g.device))[0]) == 3 * (6 - cuda_graphs.WARM_UP)


def counted(model, loss):
    model.steps += 1
    return loss * (2 if model.steps > 4 else 1)  # no trace of the warm-up shows this


def scheduled(model, loss):
    model.history.append(0)
    return loss / len(model.history)


def remembered(model, loss):
    model.history.append(loss.detach())
    return loss * model.history[-2:][0]


def failing(model, loss):
    mocked = isinstance(_get_current_dispatch_mode(), MockGraph)
    if mocked or (loss.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise RuntimeError("operation not permitted when stream is capturing")
    return loss


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (counted, "an attribute of the model changes"),
        (scheduled, "arguments change"),
        (remembered, "arguments change"),
        (lambda model, loss: loss * (1 + int(torch.randint(9, ()))), "involves the host"),
        (lambda model, loss: loss[None][loss[None] > 0].sum(), "involves the host"),
        (failing, "capture failed: operation not permitted"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_as_usual(both, capsys, edit, reason):
    class Edited(GCN):
        def loss(self, g):
            return edit(self, super().loss(g))

    def train(g):
        s = train_baseline.Settings(epochs=7, hidden=8, validate_every=7)
        model = Edited(g, s).to(g.device)
        model.steps, model.history = 0, []
        training.fit_network(model, g, s)
        return model

    assert both(train) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line


@pytest.mark.parametrize("select", ["score", "loss"])
@pytest.mark.parametrize(("patience", "every"), [(3, 1), (5, 2), (0, 3)])
def test_reading_the_validations_late_changes_nothing(both, monkeypatch, select, patience, every):
    s = train_baseline.Settings(
        epochs=70, hidden=8, lr=0.1, select=select, patience=patience, validate_every=every
    )
    results, reads = [], []
    monkeypatch.setattr(training.side_by_side, "wait", reads.append)

    def train(g):
        model = GCN(g, s).to(g.device)
        results.append(training.fit_network(model, g, s))
        return model

    both(train)
    at_once, late = ((result.epoch, result.best_epoch, len(result.history)) for result in results)
    assert late == at_once and 0 < len(reads) < len(results[1].history)


def test_by_default_only_the_code_that_we_ship_is_replayed(monkeypatch, tmp_path):
    ours = cuda_graphs.KNOWN.read_text().split()[0]
    (tmp_path / "patch.py").write_text("import models\nmodels.GCN = None\n")

    def served(code, asked="", device="cuda", nodes=9, script=train_baseline.__file__):
        monkeypatch.setenv("CUDA_GRAPHS", asked)
        monkeypatch.setattr(fingerprint, "running_script", lambda: str(script))
        return cuda_graphs.serve(lambda: code, torch.device(device), nodes)

    assert served(ours) and served("edited", "1")
    assert not (served("edited") or served(ours, "0") or served(ours, script=""))
    assert not served(ours, script=tmp_path / "patch.py")
    assert not (served(ours, "1", device="cpu") or served(ours, "1", nodes=10**6))


@pytest.mark.skipif(not os.environ.get("CI"), reason="your own edits need not be listed")
def test_the_list_of_that_code_is_current():
    assert cuda_graphs.KNOWN.read_text() == replayable.listing(), "Run python -m experiments.replayable"
