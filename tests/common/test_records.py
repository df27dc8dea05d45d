"""A run's identity: a rerun skips, an edited script never returns the old number, and prose is ignored."""

import json
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from methods import METHODS

import train_baseline
from common import files, fingerprint, runs
from common.errors import UserError
from common.files import ROOT
from engine import cli, runner, tensor_files

GCN = (*METHODS["gcn"], "--json")


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def test_a_rerun_skips_finished_seeds(trainer, monkeypatch, tmp_path):
    first, trained, train = trainer(*GCN).records, [], runner.train
    monkeypatch.setattr(runner, "train", lambda *given: trained.append(given[3]) or train(*given))
    both = trainer(*GCN, "--seeds", 2).records
    assert trained == [1] and both[:1] == first == trainer(*GCN, "--memory", "low", "--threads", 1).records
    assert list(runs.read_all(tmp_path / "out")) == both
    assert not any(path.is_dir() for path in (tmp_path / "out" / "unfinished").iterdir())


def test_whatever_defines_a_run_is_in_its_identity(trainer):
    changes = [[], ["--hidden", 5], ["--first-seed", 1], ["--split", "fractional"], ["--tag", "b"],
               ["--no-test"], ["--model", "sage"], ["--metric", "macro-f1"]]  # fmt: skip
    assert len({trainer(*GCN, *flags).records[0]["id"] for flags in changes}) == len(changes)


def test_an_edited_script_never_returns_the_old_number(trainer, tmp_path):
    path = tmp_path / "train_baseline.py"
    shutil.copy(ROOT / path.name, path)

    def record():
        fingerprint.PARSED.pop(path, None)  # as in a new process
        fingerprint.code_from.cache_clear()
        return trainer(SimpleNamespace(**runpy.run_path(str(path))), *GCN[1:]).records[0]

    first = record()
    edit(path, "def build(", "# A remark.\ndef build(")
    assert record() == first
    edit(path, "    network = build(g, s)\n", "    network = MODELS['mlp'](g, s).to(g.device)\n")
    edited = record()
    assert edited["code"] != first["code"] and edited["details"] != first["details"]
    assert len(list(runs.read_all(tmp_path / "out"))) == 2

    shutil.copy(ROOT / path.name, path)  # once the edit is undone, reports show the first record again
    undone = record()
    assert undone["made"] == first["made"]
    assert max(runs.read_all(tmp_path / "out"), key=runs.last_asked) == undone


def test_an_edit_while_the_graph_loads_is_not_credited_to_the_running_code(trainer, monkeypatch, tmp_path):
    path, load = tmp_path / "train_baseline.py", cli.load_graph
    shutil.copy(ROOT / path.name, path)
    module = SimpleNamespace(**runpy.run_path(str(path)))
    monkeypatch.setattr(cli, "load_graph", lambda *given: edit(path, ".to(g.device)", "") or load(*given))
    (record,) = trainer(module, *GCN[1:]).records
    assert record["code"] == fingerprint.of_run(train_baseline.__file__, record["settings"])


def test_records_read_from_lines_and_a_later_format_is_refused(trainer, tmp_path, capsys):
    records, path = trainer(*GCN, "--seeds", 2).records, tmp_path / "packed" / "records" / "all.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text(f"{runs.line(records[0])}\nnot a record\n{runs.line(records[1])}\n")
    assert list(runs.read_all(tmp_path / "packed")) == records and "line 2" in capsys.readouterr().err
    path.write_text(json.dumps(records[0] | {"format": runs.FORMAT + 1}))
    with pytest.raises(UserError, match="later release"):
        list(runs.read_all(tmp_path / "packed"))


@pytest.mark.parametrize("name", ["../../up", "..", "a/b\\c", "", "x" * 500, "grafo ñ"])
def test_a_graphs_name_stays_inside_the_records_folder(tmp_path, name):
    runs.write(tmp_path, {"dataset": name, "method": "gcn", "seed": 0, "id": "1"})
    assert len(list(tmp_path.glob("records/*/gcn-0-1.json"))) == 1


def test_a_checkpoint_holds_its_record(trainer, tmp_path):
    (record,) = trainer(*GCN, "--save", tmp_path / "model.pt").records
    assert torch.load(tmp_path / "model.pt", weights_only=True)["record"] == record


def test_tensor_files_refuse_another_kind_a_later_format_and_objects(monkeypatch, tmp_path):
    path = tmp_path / "file.pt"
    tensor_files.save(path, "cvae", {"w": torch.ones(2)})
    assert tensor_files.load(path, "cvae")["w"].tolist() == [1, 1]
    with pytest.raises(tensor_files.Unreadable, match="not a checkpoint"):
        tensor_files.load(path, "checkpoint")
    monkeypatch.setattr(tensor_files, "FORMAT", 0)
    with pytest.raises(tensor_files.Unreadable, match="has format 1"):
        tensor_files.load(path, "cvae")
    tensor_files.save(path, "cvae", {"w": SimpleNamespace()})
    with pytest.raises(tensor_files.Unreadable, match="damaged"):
        tensor_files.load(path, "cvae")


def test_the_cache_has_its_own_random_stream(device):
    def draws(outer_seed, seed=7):
        torch.manual_seed(outer_seed)
        made = tensor_files.cached("noise", "key", device, seed, lambda: {"x": torch.rand(3, device=device)})
        return made["x"].tolist(), torch.rand(3, device=device).tolist()

    assert draws(0) == draws(0)  # cold, then warm
    assert draws(1)[0] == draws(0)[0] != draws(0, seed=8)[0]


def test_a_record_names_the_commit_and_only_inside_this_checkout(tmp_path):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    def commit():
        program = "from common import runs; print(runs.commit())"
        return subprocess.check_output([sys.executable, "-B", "-c", program], cwd=tmp_path, text=True).strip()

    shutil.copytree(ROOT / "common", tmp_path / "common", ignore=shutil.ignore_patterns("__pycache__"))
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "Another project")
    assert commit() == "None"
    git("add", "common")
    git("commit", "--quiet", "--message", "Ours")
    assert commit() == git("rev-parse", "--short=10", "HEAD")
    edit(tmp_path / "common" / "files.py", "import json", "import json  # edited")
    assert commit() == git("rev-parse", "--short=10", "HEAD") + "+"


def test_records_go_beside_a_checkout_and_never_into_an_installed_copy(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert files.runs_dir() == ROOT / "runs" and (ROOT / "train_mowst.py").is_file()
    (installed := tmp_path / "mowst_dagcn").mkdir()
    (installed / "__init__.py").touch()
    monkeypatch.setattr(files, "ROOT", installed)
    assert files.runs_dir() == tmp_path / "runs"
