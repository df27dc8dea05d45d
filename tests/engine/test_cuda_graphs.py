"""CUDA graphs, on a GPU if there is one. Elsewhere a mock replays the captured operations, and no Python."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from toys import seen, toy

import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from engine import cuda_graphs, training
from engine.inputs import Inputs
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
def mock_capture(graph, stream):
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
        stream = SimpleNamespace(wait_stream=lambda other: None, device=SimpleNamespace(index=0))
        generator = SimpleNamespace(clone_state=lambda: None, graphsafe_set_state=lambda state: None)
        mocks = {"Stream": lambda device: stream, "current_stream": lambda device: stream}
        mocks |= {"stream": nullcontext, "CUDAGraph": MockGraph, "graph": mock_capture}
        for name, mock in (mocks | {"default_generators": [generator]}).items():
            monkeypatch.setattr(torch.cuda, name, mock)

    def run(train):
        weights, before = [], cuda_graphs.replays
        for graphs in "01":
            monkeypatch.setenv("CUDA_GRAPHS", graphs)
            if graphs == "1" and not on_gpu:
                monkeypatch.setattr(
                    training, "replayed", lambda step, model, g: cuda_graphs.Replay(step, model, g.device)
                )
            torch.manual_seed(0)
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
    assert both(lambda g: script.train(g, s)[0]) == 2 * phases * (6 - cuda_graphs.WARM_UP)


@pytest.mark.parametrize("method", ["link", "labelled-gnn"])
def test_autos_own_networks_are_replayed(both, method):
    expert = Expert("one", method, epochs=6, hidden=8, batch_norm=True, select="loss")
    assert both(lambda g: expert.train(seen(g.graph, expert.s, g.device))[0]) == 2 * (6 - cuda_graphs.WARM_UP)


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


def test_graphs_are_for_small_graphs_on_a_gpu_and_only_on_request(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "Replay", lambda *_: "replay")

    def chosen(asked, device, nodes):
        monkeypatch.setenv("CUDA_GRAPHS", asked)
        return cuda_graphs.replayed("step", None, SimpleNamespace(device=torch.device(device), nodes=nodes))

    assert chosen("1", "cuda", 9) == "replay"
    assert chosen("", "cuda", 9) == chosen("1", "cpu", 9) == chosen("1", "cuda", 10**6) == "step"
