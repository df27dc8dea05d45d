"""The lean forms equal the plain code of models.py, and no edit to that code is swallowed."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import KINDS, a_hat, close, dense_of, same_with_gradients, shaken, toy

import models
import train_mowst
from baselines import MODELS
from baselines.settings import BaselineSettings
from common.errors import UserError
from engine import lean, ops, precision
from engine.inputs import Inputs

SOURCE = Path(models.__file__).read_text(encoding="utf-8")
SHAPE = {"hidden": 16, "layers": 3, "dropout": 0.0, "heads": 4, "output_heads": 2}
SERVED = [*models.MODELS, "moe-gcn", "moe-sage"]

PAGE = (Path(models.__file__).parent / "docs" / "models.md").read_text(encoding="utf-8")
# The page's edits, each as the text before and after it.
RESIDUAL, NEW_NETWORK = (
    ["".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in (" ", sign)) for sign in "-+"]
    for diff in re.findall(r"```diff\n--- models.py\n(.*?)```", PAGE, re.DOTALL)
)
# The network, some text of models.py, and what replaces it.
EDITS = {
    "residual": ("gcn", *RESIDUAL),
    "activation": ("sage", "F.relu(h)", "F.gelu(h)"),
    "activation of the MLP": ("mlp", "F.relu(h)", "h.tanh()"),
    "two hops": ("gcn", "return a @ (h @ self.weight)", "return (a @ (a @ h)) @ self.weight"),
    "features as a tensor": ("gcn", "dropout(g.x,", "dropout(F.normalize(2 * g.x[:, :] + (g.x != 0)),"),
    "epsilon": ("gin", "self.mlp(a @ h)", "self.mlp(a @ h + 0.5 * h)"),
    "slope": ("gat", ", 0.2)", ", 0.9)"),
    "SGC's order": ("sgc", 'h = g.operator("gcn") @ h', 'h = (g.operator("gcn") @ h).square()'),
    "another import": ("gcn", "Layer = ", "def dropout(h, p, training):\n    return h * h\n\n\nLayer = "),
    "the operator": ("gcn", 'operator="gcn"', 'operator="mean"'),
    "a bias that is no weight": ("gcn", "nn.Parameter(torch.zeros(outputs))", "1.0"),
    "a norm": ("gcn", "self.operator = ", "self.stack.norms[0] = nn.Tanh()\n        self.operator = "),
    "a layer's part": ("gin", "Stack(Linear, inputs, outputs, s)", "Linear(inputs, outputs)"),
    "a subclass": (
        "gcn",
        "class GCN(",
        "class GCNLayer(GCNLayer):\n    def forward(self, h, a):\n"
        "        return super().forward(h, a).square()\n\n\nclass GCN(",
    ),
}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a copy of models.py that has this text."""

    def load(text):
        path = tmp_path / f"models_{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(text, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def built(table, name, g, **changes):
    torch.manual_seed(0)
    return shaken(table[name](g, BaselineSettings(**SHAPE | changes)).to(g.device))


@pytest.mark.parametrize(
    "changes", [{}, {"batch_norm": True}, {"layer_norm": True, "residual": True}], ids=str
)
@pytest.mark.parametrize("kind", ["sparse", "dense-directed"])
@pytest.mark.parametrize("name", SERVED)
def test_each_form_equals_its_plain_forward(device, name, kind, changes):
    g = Inputs(toy(**KINDS[kind]), device)
    model = built(MODELS, name, g, **changes).train("moe" not in name)  # a mixture trains with noise
    assert lean.is_served(model), "a forward has changed: change its form too, and then its digest"
    plain = type(model).forward.__wrapped__
    for g.low_memory in (False, True):
        same_with_gradients(model(g, g.val), plain(model, g, g.val), model.parameters(), 1e-4)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_runs_in_every_mode_and_as_mowsts_expert(imported, monkeypatch, edit):
    monkeypatch.setattr(precision, "MIN_WIDTH", 8)
    monkeypatch.setattr(precision, "MIN_ENTRIES", 1)
    name, old, new = EDITS[edit]
    assert old in SOURCE
    edited = imported(SOURCE.replace(old, new)).MODELS
    never_lean = imported(SOURCE.replace(old, new).replace("lean.serve_unedited(__name__)", "")).MODELS

    for dense, low_memory, used in [
        (False, True, "float32"),
        (True, False, "float32"),
        (False, False, "bf16"),
    ]:
        g = Inputs(toy(dense=dense))
        g.low_memory = low_memory
        model, written, before = (built(table, name, g) for table in (edited, never_lean, MODELS))
        assert not torch.allclose(written(g), before(g), atol=1e-3)
        with precision.using(used, g.device):
            tolerance = 0.05 if used == "bf16" else 1e-4
            close(model(g, g.train), written(g, g.train), tolerance)
            model.loss(g).backward()
            close(model.eval()(g), written.eval()(g), tolerance)

    monkeypatch.setitem(models.MODELS, name, edited[name])
    s = train_mowst.Settings(**SHAPE, strong=name, variant="in-turn", frozen_dropout=True, epochs=2, rounds=1)
    expert = train_mowst.train(g, s)[0].experts[1].eval()
    written.load_state_dict(expert.state_dict())
    close(expert(g, g.val), written(g, g.val))


def test_a_residual_connection_is_the_one_written(imported):
    graph = toy()
    g, a = Inputs(graph), a_hat(dense_of(graph.adj))
    g.low_memory = True
    model = built(imported(SOURCE.replace(*RESIDUAL)).MODELS, "gcn", g)
    first, second, last = (
        lambda h, part=part: a @ h @ part.weight + part.bias for part in model.stack.layers
    )
    h = first(dense_of(graph.x)).relu()
    same_with_gradients(model(g, g.val), last((second(h) + h).relu())[g.val], model.parameters())


def test_no_forward_is_unguarded(imported):
    g, lines = Inputs(toy()), SOURCE.splitlines(keepends=True)
    forwards = [node for node in ast.walk(ast.parse(SOURCE)) if getattr(node, "name", "") == "forward"]
    for statement in (forward.body[-1] for forward in forwards):
        at = statement.lineno - 1
        table = imported("".join([*lines[:at], " " * statement.col_offset + "1 / 0\n", *lines[at:]])).MODELS
        with pytest.raises(ZeroDivisionError):
            for name in table:
                built(table, name, g, residual=True)(g)
    assert len(forwards) >= 9


def test_prose_and_new_models_leave_the_forms_in_place(imported):
    text = SOURCE.replace("        return a @ (h", '        """Mine."""\n# Â h W\n        return   a @ (h')
    text = text.replace("h: Tensor, a: Sparse", "h, a").replace(*NEW_NETWORK)
    table, g = imported(text).MODELS, Inputs(toy())
    assert all(lean.is_served(built(table, name, g)) for name in models.MODELS)
    assert built(table, "link", g)(g, g.val).shape == (len(g.val), g.classes)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: model.stack.layers[0].register_forward_hook(lambda _, given, out: -out),
        lambda model, patch: model.stack.norms[0].register_forward_pre_hook(lambda _, given: -given[0]),
        lambda model, patch: setattr(model.stack.norms[0], "forward", torch.neg),
        lambda model, patch: model.stack.norms.__setitem__(0, nn.BatchNorm1d(16, affine=False)),
        lambda model, patch: model.stack.norms[0].eval(),
        lambda model, patch: patch.setattr(models.GCNLayer, "forward", lambda self, h, a: h @ self.weight),
        lambda model, patch: patch.setattr(models, "dropout", lambda h, p, training: F.normalize(h)),
    ],
)
def test_a_change_to_a_live_model_counts(monkeypatch, change):
    g = Inputs(toy())
    g.low_memory = True
    model = built(MODELS, "gcn", g, batch_norm=True)
    before = model(g, g.val)
    change(model, monkeypatch)
    close(after := model(g, g.val), models.GCN.forward.__wrapped__(model, g, g.val), 1e-4)
    assert not torch.allclose(after, before, atol=1e-3)


def test_a_sparse_matrix_is_not_made_dense_in_place_or_when_huge(monkeypatch):
    x = Inputs(toy()).x
    with pytest.raises(AttributeError, match="dense"):
        x.mul_(2)
    monkeypatch.setattr(ops, "MOST_DENSE", 100)
    with pytest.raises(UserError, match="sparse 60 x 12 matrix as a dense one"):
        x.sum()
