"""Commands of run_all.sh from start to end, with their scripts in this process."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
from conftest import ROOT
from processes import in_this_process

import search
import train_baseline
from common import runs
from common.errors import UserError
from common.files import cache_dir
from data.catalogue import GRAPHS
from engine import cli
from experiments import commands, jobs, reproduce, search_space
from reports import archive, plot_style

MINE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels, skip=0.5):
        super().__init__()
        self.linear, self.skip = torch.nn.Linear(in_channels, out_channels), skip

    def forward(self, x, edge_index):
        h = self.linear(x)
        return self.skip * h + torch.zeros_like(h).index_add(0, edge_index[1], h[edge_index[0]])
"""


@pytest.fixture
def real_runs(tmp_path, monkeypatch):
    """Run a command of run_all.sh. Returns its status."""
    monkeypatch.setattr(jobs.Local, "execute", in_this_process)
    monkeypatch.setattr(jobs, "stop_like_ctrl_c", lambda: None)
    return lambda *words: reproduce.main(
        [*map(str, words), f"--out={tmp_path}", "--device=cpu", "--workers=1"]
    )


@pytest.fixture
def left(real_runs, capsys):
    """The scripts that a command would still run."""

    def scripts(*words):
        capsys.readouterr()
        real_runs(*words, "--plan")
        return {line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("python")}

    return scripts


@pytest.fixture
def table(tmp_path):
    """Write study/mine.toml, beside a model and a graph of the user's."""
    shutil.copytree(ROOT / "example", tmp_path / "study" / "graph")
    (tmp_path / "study" / "mine.py").write_text(MINE)

    def write(text):
        (tmp_path / "study" / "mine.toml").write_text(text)
        return tmp_path / "study" / "mine.toml"

    return write


def table_in(out):
    with (out / "tables" / "mine.csv").open(encoding="utf-8-sig") as file:
        return {row["Method"]: row for row in csv.DictReader(file)}


# ---- A user's table ----


def test_a_users_table_makes_the_missing_runs_and_follows_an_edit(table, real_runs, left, tmp_path):
    file = table("""
        seeds = 2
        epochs = 3
        [columns]
        Ours = { dataset = "graph" }
        "Toy, 10 %" = { dataset = "synthetic", perturb = "dice:0.1" }
        [rows]
        GCN = { method = "gcn" }
        Mine = { method = "mine.py:Net", skip = 5.0 }
        "Mine, no skip" = { method = "mine.py:Net", skip = 0.0 }
    """)
    assert real_runs(file) == 0
    records = list(runs.read_all(tmp_path))
    assert len(records) == 12 and not (tmp_path / "report.md").exists()
    for row, skip in {"GCN": None, "Mine": 5, "Mine, no skip": 0}.items():
        for column, perturb in {"Ours": "", "Toy, 10 %": "dice:0.1"}.items():
            cell = [
                r["test_acc"] for r in records if (r["settings"].get("skip"), r["perturb"]) == (skip, perturb)
            ]
            assert float(table_in(tmp_path)[row][column]) == pytest.approx(np.mean(cell), abs=1e-3)
    written = {path.name for path in (*tmp_path.glob("tables/*"), *tmp_path.glob("figures/*"))}
    assert written == {"mine.tex", "mine.csv", "mine.md", "mine.png", "mine.pdf"}

    assert left(file) == set() and left(file, "--tag=other") == {"train_baseline.py"}
    file.with_name("edited.py").write_text(MINE.replace("self.skip * h", "self.skip * h.relu()"))
    table(file.read_text().replace("mine.py", "edited.py"))
    assert left(file, "--only", "GCN") == set() and left(file, "--only", "Mine") == {"train_baseline.py"}


def test_rows_are_searched_first_with_one_budget(table, real_runs, left, tmp_path, monkeypatch):
    (space := tmp_path / "space.toml").write_text("[baseline]\nlr = [0.01, 0.1, 0.2]\n")
    monkeypatch.setattr(search_space, "SPACES", space)
    monkeypatch.setattr(plot_style, "save", lambda figure, stem: None)
    text = """
        seeds = 1
        epochs = 3
        search = true
        columns.Toy = { dataset = "synthetic" }
        rows.Narrow = { method = "gcn", hidden = 4 }
        rows.Wide = { method = "gcn", hidden = 8 }
        rows.Mine = { method = "mine.py:Net" }
    """
    assert real_runs(file := table(f"trials = 2\n{text}")) == 0
    assert left(file) == set() and not (tmp_path / "tuned").exists()
    records = list(runs.read_all(tmp_path))
    winners = [json.loads((tmp_path / record["tuned_file"]).read_text()) for record in records]
    assert [winner["search"]["trials"] for winner in winners] == [2, 2, 2]
    assert [winner["settings"] for winner in winners] == [record["settings"] for record in records]
    assert {4, 8} < {record["settings"]["hidden"] for record in records}
    assert {row["Toy preset"] for row in table_in(tmp_path).values()} == {"searched, 2 trials"}
    assert left(table(f"trials = 3\n{text}")) == {"search.py", "train_baseline.py"}


def test_a_new_folder_goes_on_from_an_archive_without_searching_again(table, real_runs, left, tmp_path):
    rows = 'GCN = { method = "gcn", search = true }\nMLP = { method = "mlp" }'
    file = table(
        f'seeds = 1\ntrials = 1\nepochs = 2\n[columns]\nS = {{ dataset = "synthetic" }}\n[rows]\n{rows}'
    )
    assert real_runs(file) == 0
    (mlp,) = (record for record in runs.read_all(tmp_path) if record["method"] == "mlp")
    runs.write(tmp_path, mlp | {"code": "older"})
    archive.archive([tmp_path], kept := tmp_path / "study" / "kept")
    for folder in [tmp_path / "records", *tmp_path.glob("gcn-search*")]:
        shutil.rmtree(folder)

    assert "search.py" in left(file)
    assert left(file, "--from", kept) == {"train_baseline.py"}
    assert [record["method"] for record in runs.read_all(tmp_path)] == ["gcn"]

    (winner,) = tmp_path.glob("gcn-search*/tuned/*.json")
    winner.write_text("the folder's own")
    shutil.rmtree(tmp_path / "records")
    assert archive.unpack(kept, tmp_path) == 1 and winner.read_text() == "the folder's own"


def test_three_lines_add_a_method_to_one_of_our_tables(table, real_runs, capsys):
    file = table('extends = "dagcn-accuracy"\n[rows]\nMine = { method = "mine.py:Net" }')

    def planned(*flags):
        real_runs(file, "--plan", *flags)
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("python")]

    assert {line.split()[3] for line in planned()} == {f"{file.parent}/mine.py:Net"}
    assert len({line.split()[5] for line in planned()}) == 7
    assert any("train_dagcn.py" in line for line in planned("--afresh"))


@pytest.mark.parametrize(
    "row, message",
    [
        ('method = "gcnn"', "no method 'gcnn'"),
        ('method = "mine.py:Nett"', "Nett"),
        ('method = "gone.py:Net"', "gone.py"),
        ('method = "mine.py:Net", skipp = 1', "Did you mean 'skip'"),
        ('method = "gcn", out = "elsewhere"', "no setting of gcn called 'out'"),
        ('method = "gcn", hidden = 1.5', "--hidden: invalid int"),
        ('method = "gcn", dropout = 2', "--dropout must be"),
        ('method = "gcn", hidden = true', "--hidden"),
        ('method = "dagcn", erl = "no"', "true or false"),
        ('method = "gcn", dataset = "coraa"', "Did you mean cora"),
        ('method = "gcn", perturb = "dise:0.1"', "Did you mean 'dice'"),
        ('method = "gcn", perturb = "dice:20"', "from 0 to 1"),
        ('method = "gcn", perturb = "dice:0.00001"', "less than one flip"),
        ('method = "gcn", perturb = "prognn:0.2"', "synthetic"),
        ('method = "gcn", split = "public"', "no public split"),
        ('method = "gcn", preset = "committed"', "no tuned settings"),
        ('method = "gcn", dataset = "graph", label_column = "klass"', "klass"),
        ('method = "auto", search = true', "needs no search"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(table, real_runs, monkeypatch, row, message):
    monkeypatch.setattr(jobs.Local, "execute", None)
    file = table(
        f'columns.Toy = {{ dataset = "synthetic" }}\nrows.Fine = {{ method = "mlp" }}\nrows.Bad = {{ {row} }}'
    )
    with pytest.raises(UserError, match=f"mine.toml: row 'Bad', column 'Toy': .*{message}"):
        real_runs(file)


def test_a_file_cannot_overwrite_one_of_our_tables(real_runs, tmp_path):
    shutil.copy(ROOT / "paper" / "tables" / "dagcn-accuracy.toml", tmp_path)
    with pytest.raises(UserError, match="Rename the file"):
        real_runs(tmp_path / "dagcn-accuracy.toml")


# ---- Our own tables ----


def test_an_item_makes_just_its_runs_and_writes_just_its_files(real, real_runs, tmp_path):
    real("cora")
    assert real_runs("dagcn-accuracy", "mowst-table3", "--only", "cora", "gcn", "--seeds=1") == 0
    (record,) = runs.read_all(tmp_path)
    assert f"{record['test_acc']:.1f}" in (tmp_path / "tables" / "dagcn-accuracy.tex").read_text()
    written = [*tmp_path.glob("tables/*"), *tmp_path.glob("figures/*"), *tmp_path.glob("*.md")]
    assert all(path.stem.startswith(("dagcn-accuracy", "mowst-table3")) for path in written)


def test_an_item_that_needs_no_run_is_written_into_an_empty_folder(real_runs, tmp_path):
    assert real_runs("mowst-table3") == 0
    assert (tmp_path / "tables" / "mowst-table3.csv").is_file()


def test_a_search_changes_only_the_commands_that_ask_for_it(real_runs, tmp_path, monkeypatch, capsys):
    def shown(*flags):
        capsys.readouterr()
        cli.main(train_baseline.TRAINER, None, ["--dataset=synthetic", f"--out={tmp_path}", "--show", *flags])
        return capsys.readouterr().out

    monkeypatch.setattr(reproduce, "write_report", lambda out, names: True)
    before = shown()
    search.main(
        ["--dataset=synthetic", f"--out={tmp_path}", "--vary", "hidden=2,3", "--set", "epochs=2", "lr=0.25"]
    )
    assert shown() == before and '"lr": 0.25' in shown("--preset=tuned")
    assert real_runs("quick", "--only", "synthetic", "gcn", "--seeds=1") == 0
    (record,) = runs.read_all(tmp_path)
    assert (record["preset"], record["tuned_file"]) == ("general", "") and record["settings"]["lr"] != 0.25


# ---- Mowst's own graphs, on a small mock of pokec's files ----


@pytest.fixture
def pokec(monkeypatch):
    """A directed ring of 24 nodes with five splits, in the upstream formats."""
    rng, nodes, facts = np.random.default_rng(0), np.arange(24), GRAPHS["pokec"]
    graph_file, split_file = (cache_dir() / name for name in facts.files)
    split_file.parent.mkdir(parents=True)
    arrays = {
        "edge_index": [nodes, (nodes + 1) % 24],
        "node_feat": rng.normal(size=(24, 3)),
        "label": nodes % 2,
    }
    scipy.io.savemat(graph_file, arrays | {"num_nodes": 24})
    orders = (np.split(rng.permutation(nodes), [12, 18]) for _ in range(5))
    np.save(
        split_file,
        [dict(zip(("train", "valid", "test"), map(np.ndarray.tolist, o), strict=True)) for o in orders],
    )
    monkeypatch.setitem(GRAPHS, "pokec", replace(facts, nodes=24, edges=24, arcs=24, features=3))
    monkeypatch.delenv("GRAPH_MIRROR", raising=False)


def test_a_baseline_on_pokec_is_searched_and_then_run_on_five_directed_splits(
    pokec, real_runs, left, tmp_path, monkeypatch
):
    (grid := tmp_path / "grid.toml").write_text("[baseline]\nlr = [0.0, 0.1]\nepochs = [3]\n")
    monkeypatch.setattr(search_space, "GRID", grid)
    monkeypatch.setattr(reproduce, "write_report", lambda out, names: True)
    words = ["mowst-table1", "--only", "pokec", "gcn", "--long"]

    assert left(*words) == {"search.py", "train_baseline.py"}
    assert real_runs(*words) == 0
    (path,) = tmp_path.glob("paper-grid/tuned/*.json")
    winner, records = json.loads(path.read_text()), list(runs.read_all(tmp_path))
    assert (winner["search"]["trials"], winner["search"]["seeds"]) == (2, [0])
    assert len({record["task"] for record in records}) == len(records) == 5
    for record in records:
        assert (
            record["directed"]
            and record["settings"] == winner["settings"]
            and record["settings"]["batch_norm"]
        )
    assert records[0]["val_acc"] == pytest.approx(winner["search"]["val_score"], abs=1e-3)
    assert left(*words) == set() and not (tmp_path / "tuned").exists()

    grid.write_text("[baseline]\nlr = [0.0, 0.2]\nepochs = [3]\n")
    assert left(*words) == {"search.py", "train_baseline.py"}


def test_every_row_trains_on_a_directed_graph(pokec, tmp_path):
    cells = [cell for cell in reproduce.cells_of("mowst") if cell.dataset == "pokec"]
    for cell in cells:
        short = ["--epochs=2", "--seeds=1", "--device=cpu", f"--out={tmp_path}"]
        short += ["--rounds=1"] if cell.method.startswith("mowst") else []
        _, *words = commands.training(replace(cell, grid=False), tmp_path)
        cli.main(commands.trainer_of(cell), None, [*words, *short])
    made = {(record["method"], record["directed"]) for record in runs.read_all(tmp_path)}
    assert made == {(cell.method, True) for cell in cells} and len(made) == 20
