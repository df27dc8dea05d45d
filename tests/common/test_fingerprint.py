"""An edit never returns the old number, and discards only the runs that it can change."""

import importlib
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from types import SimpleNamespace

import pytest
from toys import toy

from baselines import BASELINE_MODELS
from common import fingerprint, settings
from common.errors import UserError
from common.files import ROOT
from engine.inputs import Inputs
from engine.trainer import trainer_for

METHODS = ("gcn", "sage", "grand", "mowst-gcn", "mowst-star-sage", "dagcn", "tutor")
MOWST = ("mowst-gcn", "mowst-star-sage")
FOLDERS = ("baselines", "common", "data", "engine", "extensions")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source").resolve()
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, copy)
    return copy


@pytest.fixture
def checkout(source, monkeypatch):
    """A copy of the source, which the fingerprint takes for the project."""
    monkeypatch.setattr(fingerprint, "ROOT", source)
    return source


def write(path, text):
    """And forget what was read, as a new process would."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    fingerprint.PARSED.pop(path.resolve(), None)
    fingerprint.code_from.cache_clear()


@contextmanager
def edited(path, old, new):
    """Fails if the file or the text is gone. With no `old`, it appends."""
    text = path.read_text(encoding="utf-8")
    assert old in text
    write(path, text.replace(old, new, 1) if old else f"{text}\n{new}\n")
    try:
        yield
    finally:
        write(path, text)


def code(root, method):
    trainer, selecting = trainer_for(method)
    s = settings.create(trainer.settings_class, selecting)
    return fingerprint.of_run(root / f"{trainer.name}.py", asdict(s))


unedited = cache(code)


def invalidated(root, file, old, new, methods=METHODS):
    before = {method: unedited(root, method) for method in methods}
    with edited(root / file, old, new):
        return tuple(method for method in methods if code(root, method) != before[method])


UNUSED_MODEL = """class Mine(MLP):
    width = 3


MODELS: dict[str, Callable[[Inputs, Any], Network]] = {
    "mine": Mine,"""


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("engine/training.py", "val_key > result.val_key", "val_key >= result.val_key", METHODS),
        ("engine/inputs.py", "adj.sum(1) ** -0.5", "adj.sum(1) ** -1", METHODS),
        ("engine/scoring.py", "TINY = 1e-30", "TINY = 1e-3", METHODS),
        ("engine/ops.py", "", "torch.set_default_dtype(torch.float64)", METHODS),
        ("engine/network.py", "", "Network.loss = None", METHODS),
        ("confidence.py", '"entropy": negative_entropy', '"entropy": variance', MOWST),
        ("train_mowst.py", "(tau * losses).sum(0).mean()", "(tau * losses).sum()", MOWST),
        ("extensions/folds.py", "max_iter=50", "max_iter=5", (*MOWST, "dagcn")),
        ("train_dagcn.py", "out.z.detach() / s.tau", "out.z / s.tau", ("dagcn",)),
        ("train_dagcn.py", "fill_(-torch.inf)", "fill_(1)", ("dagcn", "tutor")),
        ("train_tutor.py", "1 - s.momentum", "s.momentum", ("tutor",)),
        ("models.py", 'operator="mean"', 'operator="gcn"', ("sage", "mowst-star-sage")),
        ("models.py", '"sage": SAGE', '"sage": GIN', ("sage", "mowst-star-sage")),
        ("baselines/grand.py", "class GRAND(", "@register\nclass GRAND(", (*METHODS[:-2], "tutor")),
        ("baselines/jaccard.py", "< threshold", "<= threshold", ("tutor",)),
        ("models.py", "MODELS: dict[str, Callable[[Inputs, Any], Network]] = {", UNUSED_MODEL, ()),
        ("engine/training.py", '"learning rate"', '"the size of a step"', ()),
        ("engine/cli.py", "print the settings, and train nothing", "list the settings", ()),
        ("train_mowst.py", "a mixture of losses", "as printed", ()),
        ("engine/ops.py", "", "# A remark.\ndef unused():\n    return 3", ()),
        ("data/__init__.py", "def load(", "@cache\ndef load(", ()),
        ("plots.py", "", "print(3)", ()),
        ("report.py", "", "print(3)", ()),
    ],
)
def test_an_edit_invalidates_the_methods_that_run_it(checkout, file, old, new, expected):
    assert invalidated(checkout, file, old, new) == expected


@pytest.mark.parametrize(
    ("file", "old"),
    [
        ("train_auto.py", 'Expert("mlp", "mlp"'),
        ("extensions/auto/signals.py", "np.log(rank"),
        ("baselines/deep.py", "self.norm(update"),
    ],
)
def test_an_edit_to_a_part_of_auto_invalidates_auto_alone(checkout, file, old):
    assert invalidated(checkout, file, old, old + ", 0", ("auto", "gcn", "tutor")) == ("auto",)


def test_the_tests_above_fail_for_a_file_or_a_line_that_is_gone(checkout):
    with pytest.raises(FileNotFoundError):
        invalidated(checkout, "views.py", "", "LIMIT = 3")
    with pytest.raises(AssertionError):
        invalidated(checkout, "models.py", "no such line", "")


@pytest.mark.parametrize("name", BASELINE_MODELS)
def test_an_edit_to_a_baseline_keeps_the_papers_runs(checkout, name):
    model = BASELINE_MODELS[name]
    file, head = model.__module__.replace(".", "/") + ".py", f"class {model.__name__}("
    methods = (name, f"mowst-{name}", "mowst-gcn", "dagcn", "tutor")
    assert invalidated(checkout, file, head, head + "Mine, ", methods) == methods[:2]


def test_a_setting_counts_only_for_the_models_that_read_it(checkout):
    file, line = "baselines/settings.py", '    boosting: str = setting("samme",'
    new, methods = '    novelty: float = setting(0.5, "of a model to come")\n', ("gcn", "adagcn", "mowst-gcn")
    assert invalidated(checkout, file, line, new + line, methods) == ()
    assert invalidated(checkout, file, line, line.replace("samme", "released"), methods) == ("adagcn",)


@pytest.mark.parametrize("method", [*METHODS, "auto"])
def test_no_trainer_of_ours_depends_on_every_file(method):
    trainer, selecting = trainer_for(method)
    assert fingerprint.code_of_run(trainer.script, selecting).attributes is not None


def test_a_function_in_the_data_folder_counts_if_a_model_calls_it(checkout):
    write(checkout / "data" / "noise.py", "def jitter(x):\n    return x + 1")
    with edited(checkout / "train_tutor.py", "", "from data.noise import jitter\nunit_rows = jitter"):
        before = code(checkout, "tutor")
        with edited(checkout / "data" / "noise.py", "+ 1", "+ 2"):
            assert code(checkout, "tutor") != before


# Each case is a user's files, with an @@ where the edit falls. The script is mine.py.
F = "def f():\n    return @@"
USES = "import helper\ndef run():\n    return helper.f()"
CASES = {
    "a subfolder": {"mine.py": "from sub.layers import f\nf()", "sub/layers.py": F},
    "by its dotted name": {"mine.py": "import sub.deep.layers\nsub.deep.layers.f()", "sub/deep/layers.py": F},
    "under another name": {"mine.py": "import sub.layers as parts\ng = parts\ng.f()", "sub/layers.py": F},
    "through a package": {
        "mine.py": "import sub\nsub.f()",
        "sub/__init__.py": "from .layers import f",
        "sub/layers.py": F,
    },
    "a package's member by name": {
        "mine.py": "import sub\ngetattr(sub, 'f')()",
        "sub/__init__.py": "from .layers import f",
        "sub/layers.py": F,
    },
    "two levels up": {
        "mine.py": "from a.b.c import f\nf()",
        "a/b/c.py": "from ..layers import f",
        "a/layers.py": F,
    },
    "a late import": {"mine.py": "def run():\n    from helper import f\n    return f()", "helper.py": F},
    "a guarded import": {
        "mine.py": USES,
        "helper.py": "try:\n    from more import f\nexcept ImportError:\n    pass",
        "more.py": F,
    },
    "a star import": {"mine.py": "from helper import *\nf()", "helper.py": F},
    "an import by name": {
        "mine.py": "import importlib\nimportlib.import_module('helper').f()",
        "helper.py": F,
    },
    "an import by a computed name": {
        "mine.py": "import importlib\nimportlib.import_module('sub.' + input()).f()",
        "sub/layers.py": F,
    },
    "an import for its effect": {
        "mine.py": "import helper",
        "helper.py": "import torch\ntorch.manual_seed(@@)",
    },
    "a constant": {"mine.py": USES, "helper.py": "A = @@\nB, C = A + 1, 3\ndef f():\n    return B"},
    "a default": {"mine.py": USES, "helper.py": "def f(rate=@@):\n    return rate"},
    "a table": {"mine.py": USES, "helper.py": "T = {'a': lambda: @@}\ndef f():\n    return T"},
    "a later entry": {
        "mine.py": USES,
        "helper.py": "T = {}\ndef g():\n    return @@\nT['a'] = g\ndef f():\n    return T",
    },
    "an entry from elsewhere": {
        "mine.py": "import more\n" + USES,
        "helper.py": "T = {}\ndef f():\n    return T",
        "more.py": "from helper import T\nT.update(a=@@)",
    },
    "a decorator": {"mine.py": USES, "helper.py": "def twice(g):\n    return @@\n@twice\ndef f():\n    pass"},
    "a registered function": {
        "mine.py": USES,
        "helper.py": "T = []\n@T.append\ndef g():\n    return @@\ndef f():\n    return T",
    },
    "a base class": {"mine.py": USES, "helper.py": "class A:\n    rate = @@\nclass f(A):\n    pass"},
    "an override": {
        "mine.py": USES,
        "helper.py": "import models\nclass f(models.GCN):\n    def loss(self, g):\n        return @@",
    },
    "a class that registers itself": {
        "mine.py": USES,
        "helper.py": "class f:\n  def __init_subclass__(cls):\n    f.last = cls\nclass B(f):\n  rate = @@",
    },
    "a patch": {
        "mine.py": "import helper",
        "helper.py": "import models\ndef g(self):\n    return @@\nmodels.GCN.loss = g",
    },
    "a name from globals": {
        "mine.py": USES,
        "helper.py": "def g():\n    return @@\ndef f():\n    return globals()['g']",
    },
    "every model": {
        "mine.py": "from helper import MODELS\nfor name in MODELS:\n    MODELS[name]()",
        "helper.py": F + "\nMODELS = {'net': f}",
    },
    "a model of a computed name": {
        "mine.py": "from helper import MODELS\nMODELS[input().lower()]()",
        "helper.py": F + "\nMODELS = {'net': f}",
    },
    "a model by its stem": {
        "mine.py": "from helper import MODELS\nname = f'my-{input()}'\nMODELS[name]()",
        "helper.py": F + "\nMODELS = {'my-net': f}",
    },
}


def code_of(folder, files, value):
    for name, text in files.items():
        write(folder / name, text.replace("@@", value))
    return fingerprint.of_run(folder / "mine.py", {})


@pytest.mark.parametrize("case", CASES)
def test_a_users_edit_is_seen(tmp_path, case):
    first, changed, undone = (code_of(tmp_path, CASES[case], value) for value in "121")
    assert first == undone != changed


@pytest.mark.parametrize("entry", ["", "lib"])
def test_a_module_is_found_anywhere_on_the_path(tmp_path, monkeypatch, entry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry, *sys.path])
    files = {"mine.py": USES, str(tmp_path / entry / "helper.py"): F}
    assert code_of(tmp_path / "scripts", files, "1") != code_of(tmp_path / "scripts", files, "2")


def test_prose_and_layout_do_not_count(tmp_path):
    plain = "def f(x):\n    return [x, 'a']"
    dressed = '"""Mine."""\n\ndef f(\n  x,\n):\n  """Doc."""\n  return [x,\n  "a"]  # why\n'
    assert code_of(tmp_path / "a", {"mine.py": plain}, "") == code_of(
        tmp_path / "b", {"mine.py": dressed}, ""
    )


def test_an_f_string_counts_but_not_the_quotes_that_a_python_would_give_it(tmp_path):
    texts = []
    for source in ("{d['k']}", "{d['j']}", "{d['k']!r}", "{d['k']:.1f}", "{d['k']} "):
        write(tmp_path / "mine.py", f'text = f"{source}"')
        texts.append(fingerprint.statements_of(tmp_path / "mine.py")[0].text)
    assert len(set(texts)) == 5 and texts[0] == ": text = ((d['k'], -1, None),)"


def test_a_copied_trainer_sees_edits_beside_it_whatever_the_hash_seed(tmp_path):
    script = tmp_path / "my_mowst.py"
    shutil.copy(ROOT / "train_mowst.py", script)
    shutil.copy(ROOT / "confidence.py", tmp_path)
    code = fingerprint.of_run(script, {})
    assert code == fingerprint.of_run(ROOT / "train_mowst.py", {})
    with edited(tmp_path / "confidence.py", "d.mean(0)", "d.amax(0)"):
        changed = fingerprint.of_run(script, {})
        program = f"from common import fingerprint; print(fingerprint.of_run({str(script)!r}, {{}}))"
        for seed in "12":
            environment = os.environ | {"PYTHONHASHSEED": seed}
            printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment)
            assert printed.decode().strip() == changed != code


def test_a_file_that_was_saved_while_python_started_stops_the_script(tmp_path, monkeypatch):
    write(script := tmp_path / "mine.py", USES)
    write(tmp_path / "helper.py", "def f():\n    pass")
    os.utime(script, (1, 1))
    fingerprint.code_from.cache_clear()
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))
    with pytest.raises(UserError, match="helper.py was saved while"):
        fingerprint.pin(script)
    monkeypatch.setattr(fingerprint, "STARTED", time.time() + 1)
    fingerprint.pin(script)


@pytest.fixture
def cvaes_trained(tmp_path, monkeypatch):
    """Asks an edited copy of train_dagcn.py for its CVAE, and counts those that the cache then holds."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def count(*edits, graph=None, **given):
        text = (ROOT / "train_dagcn.py").read_text(encoding="utf-8")
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        write(tmp_path / "my_dagcn.py", text)
        sys.modules.pop("my_dagcn", None)
        importlib.invalidate_caches()
        mine = importlib.import_module("my_dagcn")
        mine.cvae_weights(
            Inputs(graph or toy()), mine.Settings(**{"cvae_steps": 2, "cvae_hidden": 4} | given)
        )
        return len(list(tmp_path.glob("cache/derived/cvae-*.pt")))

    yield count
    sys.modules.pop("my_dagcn", None)


def test_the_cvae_outlives_an_edit_to_the_loss_but_not_to_the_elbo(cvaes_trained):
    other_split = replace(toy(), train=toy().val, val=toy().train)
    assert cvaes_trained() == cvaes_trained(("out.z.detach() / s.tau", "out.z / s.tau")) == 1
    assert (
        cvaes_trained(graph=other_split, beta=3.0, tau=0.1, lr=0.5, hidden=3, dropout=0.1, neighbours=2) == 1
    )
    assert cvaes_trained(("error + kl_divergence", "error + 2 * kl_divergence")) == 2
    assert cvaes_trained(cvae_passes=True) == 3 and cvaes_trained(likelihood="squared") == 4


def test_an_edited_cvae_is_kept_for_the_settings_and_the_labels_that_it_reads(cvaes_trained):
    reads_beta = "loss.backward()", "(s.beta * loss).backward()"
    assert [cvaes_trained(reads_beta, beta=beta) for beta in (1.0, 2.0, 1.0)] == [1, 2, 2]
    reads_labels = "loss.backward()", "(g.y_train.sum() * loss).backward()"
    other_split = replace(toy(), train=toy().val, val=toy().train)
    assert [cvaes_trained(reads_labels, graph=graph) for graph in (toy(), other_split)] == [3, 4]


def test_none_of_our_scripts_counts_as_a_patch():
    """Such a script would refuse every list of flips, and every generator, that another has stored."""
    assert [script.name for script in ROOT.glob("*.py") if fingerprint.patches_the_project(script)] == []


def test_a_script_that_patches_the_cvae_does_not_get_the_stored_one(cvaes_trained, tmp_path, monkeypatch):
    def count_under(name, text):
        write(tmp_path / name, "import my_dagcn, numpy\n" + text)
        monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(tmp_path / name)))
        return cvaes_trained()

    assert cvaes_trained() == count_under("harmless.py", "numpy.mine = my_dagcn.Settings()") == 1
    assert count_under("patching.py", "my_dagcn.CVAE.negative_elbo = sum") == 2
