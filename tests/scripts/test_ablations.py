"""The worked edits of the manual, applied to a copy of the scripts and run."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

import train_baseline
import train_dagcn
import train_mowst

PAGES = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("editing.md", "models.md"))
SECTIONS = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^#+ |\Z)", PAGES, re.M | re.S))
del SECTIONS["Editing a network"]  # it changes GCN, and tests/engine/test_lean.py applies it
# What the pages say in words.
SECTIONS["A dispersion"] = """```diff
--- confidence.py
-"entropy": negative_entropy}
+"entropy": negative_entropy, "margin": lambda p: -p.topk(2).values.diff()[:, 0]}
```
```bash
python train_mowst.py --variant star --dispersion margin
```"""
SECTIONS["A setting"] = """```diff
--- models.py
+    novelty: float = setting(0.5, "of a network to come")
     output_heads: int = setting(1, "attention heads in the last layer, averaged", least=1)
```
```bash
python train_baseline.py --model gcn
```"""
BRIEF = ["--dataset", "synthetic", "--seeds", "1", "--epochs", "20", "--json"]
BRIEF_CVAE = ["--cvae-steps", "5"]
RUNS = {  # a section, and flags beside those of its command
    "hard": ("A first edit", BRIEF_CVAE),
    "pulled": ("A new flag", [*BRIEF_CVAE, "--balance", "50"]),
    "margin": ("A dispersion", []),
    "link": ("A new network", ["--rounds", "1"]),
    "gcn": ("A setting", []),
    "attention": ("Auto's experts", []),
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
    for folder in ("baselines", "common", "data", "engine", "extensions", "paper", "predictions"):
        shutil.copytree(ROOT / folder, copy / folder)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, copy)
    for name, body in re.findall(r"```diff\n--- (\S+)\n(.*?)```", "".join(SECTIONS.values()), re.S):
        lines, text = body.splitlines(True), (copy / name).read_text(encoding="utf-8")
        old, new = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
        assert text.count(old) == 1
        (copy / name).write_text(text.replace(old, new), encoding="utf-8")

    commands = [
        [*re.search("```bash\npython ([^#\n]*)", SECTIONS[title])[1].split(), *BRIEF, *flags]
        for title, flags in RUNS.values()
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPH_CACHE", str(copy / "cache"))
        printed = subprocess.check_output([sys.executable, "-c", IN_TURN, json.dumps(commands)], cwd=copy)
    assert len(list(copy.glob("cache/derived/cvae-*.pt"))) == 1
    return dict(zip(RUNS, map(json.loads, printed.splitlines()), strict=True))


def test_every_edit_on_the_pages_is_run():
    edits = {title for title, text in SECTIONS.items() if "```diff" in text}
    assert edits == {title for title, _ in RUNS.values()}


def test_a_first_edit(records, trainer):
    (usual,), record = trainer(train_dagcn, *BRIEF, *BRIEF_CVAE, "--no-test").records, records["hard"]
    assert record["code"] != usual["code"]
    assert record["details"]["curve"]["train_loss"] != usual["details"]["curve"]["train_loss"]


def test_a_new_dispersion(records, trainer):
    (usual,), record = trainer(train_mowst, *BRIEF, "--variant", "star").records, records["margin"]
    assert record["changed"]["dispersion"] == "margin" and record["code"] != usual["code"]
    assert 0 < record["details"]["val"]["confidence"] != usual["details"]["val"]["confidence"]


def test_a_new_expert(records):
    assert records["link"]["details"]["test"]["parts"]["2-link"] > 35  # of four classes


def test_a_new_setting_and_a_new_network_keep_a_finished_run_of_gcn(records, trainer):
    (usual,) = trainer(train_baseline, *BRIEF).records
    assert records["gcn"]["id"] == usual["id"] and "novelty" in records["gcn"]["settings"]


def test_a_new_expert_of_auto(records):
    assert records["attention"]["details"]["val"]["parts"]["attention"] > 45


def test_a_new_loss_term(records):
    free, pulled = (
        abs(records[name]["details"]["val"]["graph_weight_2"] - 0.5) for name in ("hard", "pulled")
    )
    assert pulled < free / 2


def test_the_lines_of_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    code, names = re.search("```python\n(.*?)```", page, re.S)[1], {}
    exec(code.replace('"example"', '"synthetic"').replace("epochs=200", "epochs=2, rounds=1"), names)
    assert names["again"].probabilities() == pytest.approx(names["run"].probabilities(), abs=1e-6)
