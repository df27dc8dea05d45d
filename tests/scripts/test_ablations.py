"""The worked edits of docs/editing.md, applied to a copy of the scripts and run."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

import train_mowst

PAGE = (ROOT / "docs" / "editing.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
BRIEF = ["--dataset", "synthetic", "--seeds", "1", "--epochs", "20", "--json"]
ONE_ROUND = ["--rounds", "1"]
RUNS = {  # a section, and flags beside those of its command
    "margin": ("A new dispersion", []),
    "link": ("A new expert", ONE_ROUND),
    "max-pool": ("A model in plain PyTorch", ONE_ROUND),
    "attention": ("Auto's experts", []),
    "free": ("A new loss term", ["--cvae-steps", "5", "--balance", "0"]),
    "pulled": ("A new loss term", ["--cvae-steps", "5", "--balance", "50"]),
}
# One process runs all the commands, which saves importing torch again.
IN_TURN = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
"""


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    copy = tmp_path_factory.mktemp("edited")
    for folder in ("baselines", "common", "data", "engine", "extensions", "paper"):
        shutil.copytree(ROOT / folder, copy / folder)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, copy)
    for name, body in re.findall(r"```diff\n--- (\S+)\n(.*?)```", PAGE, re.S):
        lines, text = body.splitlines(True), (copy / name).read_text(encoding="utf-8")
        old, new = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
        assert text.count(old) == 1
        (copy / name).write_text(text.replace(old, new), encoding="utf-8")

    commands = [
        [*re.search("```bash\npython (.*)", SECTIONS[title])[1].split(), *BRIEF, *flags]
        for title, flags in RUNS.values()
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPH_CACHE", str(copy / "cache"))
        printed = subprocess.check_output([sys.executable, "-c", IN_TURN, json.dumps(commands)], cwd=copy)
    assert len(list(copy.glob("cache/derived/cvae-*.pt"))) == 1
    return dict(zip(RUNS, map(json.loads, printed.splitlines()), strict=True))


def test_every_edit_on_the_page_is_run():
    edits = {title for title, text in SECTIONS.items() if "```diff" in text}
    assert edits == {title for title, _ in RUNS.values()}


def test_a_new_dispersion(records, trainer):
    (usual,), record = trainer(train_mowst, *BRIEF, "--variant", "star").records, records["margin"]
    assert record["changed"]["dispersion"] == "margin" and record["code"] != usual["code"]
    assert 0 < record["details"]["val"]["confidence"] != usual["details"]["val"]["confidence"]


def test_a_new_expert(records):
    assert records["link"]["details"]["test"]["parts"]["2-link"] > 35  # of four classes


def test_a_model_in_plain_pytorch(records):
    figures = records["max-pool"]["details"]["test"]
    assert figures["parts"]["2-max-pool"] > 45 and "routing" not in figures


def test_a_new_expert_of_auto(records):
    assert records["attention"]["details"]["val"]["parts"]["attention"] > 45


def test_a_new_loss_term(records):
    free, pulled = (
        abs(records[name]["details"]["val"]["graph_weight_2"] - 0.5) for name in ("free", "pulled")
    )
    assert pulled < free / 2


def test_the_lines_of_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = re.search("```python\n(.*?)```", SECTIONS["From Python"], re.S)[1], {}
    exec(code.replace('"cora"', '"synthetic"').replace("epochs=200", "epochs=2, rounds=1"), names)
    assert names["again"].probabilities() == pytest.approx(names["run"].probabilities(), abs=1e-6)
