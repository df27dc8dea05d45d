"""What the papers' scripts show is what runs, so an edit to them takes effect."""

import ast
import importlib.util
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from toys import toy

import confidence
import train_dagcn
import train_mowst
import train_tutor
from common import released
from engine import presets
from extensions import traces

BRIEF = {
    train_mowst: ["--epochs", 2, "--rounds", 1, "--hidden", 8],
    train_dagcn: ["--epochs", 2, "--cvae-steps", 2, "--cvae-hidden", 8, "--rank", 4],
}
NOT_IN_A_RUN = "A run does not call this."


def paper_functions(module):
    """{qualified name: its docstring, after its class's} for each function above the end of the paper."""
    source = Path(module.__file__).read_text(encoding="utf-8").partition("The paper ends here")[0]

    def within(parent, prefix, inherited):
        for node in parent.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                name, docstring = prefix + node.name, inherited + (ast.get_docstring(node) or "")
                if isinstance(node, ast.FunctionDef):
                    yield name, docstring
                    name += ".<locals>"
                yield from within(node, name + ".", docstring)

    return dict(within(ast.parse(source), "", ""))


def called_by(run):
    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
    try:
        run()
    finally:
        sys.setprofile(None)
    return {(code.co_filename, code.co_qualname) for code in called}


@pytest.mark.parametrize(("script", "files"), [(train_mowst, [confidence]), (train_dagcn, [])])
def test_every_function_runs_by_default_or_by_the_flag_that_its_docstring_names(
    trainer, monkeypatch, script, files
):
    monkeypatch.setattr(traces, "moves", lambda *_: {})  # t-SNE is slow under a profiler
    runs = {}

    def called_with(flags):
        if flags not in runs:
            runs[flags] = called_by(lambda: trainer(script, *BRIEF[script], *flags.split()))
        return runs[flags]

    by_default, for_other_programs = called_with(""), set()
    for module in (script, *files):
        for name, docstring in paper_functions(module).items():
            function = module.__file__, name
            if NOT_IN_A_RUN in docstring:
                assert function not in by_default
                for_other_programs.add(name.partition(".")[2])
            elif function not in by_default:
                named = re.findall("`(--[^`]+)`", docstring)
                assert named and all(function in called_with(flags) for flags in named), name
    assert len(runs) >= 4 and for_other_programs <= {"forward", "embeddings"}


def edited(script, folder, monkeypatch, old, new):
    text = Path(script.__file__).read_text(encoding="utf-8")
    assert old in text
    (folder / "mine.py").write_text(text.replace(old, new), encoding="utf-8")
    spec = importlib.util.spec_from_file_location("mine", folder / "mine.py")
    monkeypatch.setitem(sys.modules, "mine", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        (train_mowst, "(tau * losses).sum(0).mean()", "losses.mean()"),
        (train_mowst, '"in-turn": Variant(loss_eq1', '"in-turn": Variant(loss_eq3'),
        (train_mowst, "lr: float = 0.03", "lr: float = 1"),
        (train_mowst, "        optimiser.step()\n", ""),
        (train_dagcn, "beta: float = setting(0.5", "beta: float = setting(100"),
        (train_dagcn, "return self.u\n", "return 0 * self.u\n"),
        (train_dagcn, "loss = model.loss(g)", "loss = -model.loss(g)"),
    ],
)
def test_an_edit_changes_the_training_of_a_run_with_no_flag(trainer, tmp_path, monkeypatch, script, old, new):
    usual, mine = (
        trainer(version, *BRIEF[script], "--json").records[0]
        for version in (script, edited(script, tmp_path, monkeypatch, old, new))
    )
    assert usual["method"] == mine["method"] and usual["changed"] == mine["changed"]
    assert usual["details"]["curve"]["train_loss"] != mine["details"]["curve"]["train_loss"]


@pytest.mark.parametrize("script", [train_mowst, train_dagcn, train_tutor])
def test_the_defaults_in_a_script_are_those_of_a_run(script):
    chosen = presets.resolve(script.TRAINER, toy(dense=True), None, {})
    assert chosen.settings == script.Settings() and chosen.replacements() == ""


def test_a_run_names_the_defaults_that_its_preset_replaced(tmp_path):
    chosen = presets.resolve(train_dagcn.TRAINER, toy(), "released", {"epochs": 3})
    assert "preset released" in chosen.replacements() and "hidden 8," in chosen.replacements()
    assert not chosen.replaced.keys() & {"epochs", "lr"}  # a flag; a default that stands

    assert "lr" not in presets.resolve(train_mowst.TRAINER, toy(), None, {}).replaced
    assert presets.resolve(train_mowst.TRAINER, toy(), None, {"variant": "star"}).replaced["lr"] == 0.003


@pytest.mark.parametrize("script", [train_mowst, train_dagcn, train_tutor])
def test_a_tuned_file_keeps_the_released_meaning_of_what_it_lacks(tmp_path, script):
    method = script.TRAINER.method_name(script.Settings())
    path = presets.write_tuned(tmp_path, toy(), method, script.Settings(), {})
    path.write_text(json.dumps({"format": 1, "settings": {"hidden": 3}}))
    s = presets.resolve(script.TRAINER, toy(), "tuned", {}, tmp_path).settings
    assert asdict(s).items() >= (released.MEANINGS[script.__name__] | {"hidden": 3}).items()
    assert s.lr == 0.01 and s.validate_every == 1
