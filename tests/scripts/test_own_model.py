"""A class in a user's own file, as mine.py:Net, wherever a method is named."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT
from processes import in_this_process

import api
import predict
import search
import train_auto
import train_baseline
import train_mowst
from common import own_code, runs
from common.errors import UserError
from experiments import jobs, reproduce

MINE = """
from pathlib import Path

import torch
import torch.nn.functional as F
from my_layers import summed

from engine.inputs import pick
from engine.network import Network

Path("ran").touch()


class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels, hidden=5, skip: float = 1, bias=True, act="relu"):
        super().__init__()
        self.first = torch.nn.Linear(in_channels, hidden, bias)
        self.last = torch.nn.Linear(hidden, out_channels)
        self.skip, self.act = skip, getattr(F, act)

    def forward(self, x, edge_index):
        h = self.act(self.first(x))
        return self.last(self.skip * h + summed(h, edge_index))


class WithLoss(Net):
    def loss(self, logits, y):
        return 100 + F.cross_entropy(logits, y)


class Weighted(Net):
    def forward(self, x, edge_index, edge_weight=None):
        self.seen = edge_index, edge_weight
        return super().forward(x, edge_index)


class Lazy(torch.nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.linear = torch.nn.LazyLinear(classes)

    def forward(self, x, edge_index, batch=None):
        return self.linear(x)


class Ours(Network):
    def __init__(self, g, s, skip=1.0):
        super().__init__()
        self.first, self.last = torch.nn.Linear(g.features, s.hidden), torch.nn.Linear(s.hidden, g.classes)
        self.skip = skip

    def forward(self, g, rows=None):
        h = self.first(g.dense_x)
        return pick(self.last(self.skip * h + g.operator("gcn") @ h), rows)
"""
LAYERS = """
def summed(h, edge_index):
    return h.new_zeros(h.shape).index_add(0, edge_index[1], h[edge_index[0]])
"""
BRIEF = ["--dataset", "graph", "--epochs", "5"]
USES = {  # the script, and the flags that give it a class
    "alone": (train_baseline, "--model {}"),
    "mowst": (train_mowst, "--strong {} --rounds 1"),
    "auto": (train_auto, "--experts {}"),
}


def forget():
    """As a new process has."""
    own_code.module_at.cache_clear()
    sys.modules.pop("my_layers", None)
    importlib.invalidate_caches()
    Path("ran").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(jobs, "stop_like_ctrl_c", lambda: None)
    shutil.copytree(ROOT / "tests" / "fixtures" / "graph", "graph")
    Path("mine.py").write_text(MINE)
    Path("my_layers.py").write_text(LAYERS)
    yield
    forget()


@pytest.fixture
def record(trainer):
    def run(name, *flags, use="alone"):
        script, naming = USES[use]
        return trainer(script, *BRIEF, *naming.format(name).split(), *flags, "--json").records[0]

    return run


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    forget()


def losses(record):
    return record["details"]["curve"]["train_loss"]


def test_keyword_defaults_become_flags(record, trainer):
    usual = record("mine.py:Net")
    assert usual["settings"].items() >= {"hidden": 5, "skip": 1.0, "bias": True, "act": "relu"}.items()
    assert (usual["method"], usual["changed"]) == ("mine.py:Net", {"epochs": 5})
    for flags, changed in {
        "--hidden 3": {"hidden": 3},
        "--skip -0.5": {"skip": -0.5},
        "--no-bias": {"bias": False},
        "--act gelu": {"act": "gelu"},
    }.items():
        other = record("mine.py:Net", *flags.split())
        assert other["changed"] == usual["changed"] | changed and losses(other) != losses(usual)
    assert "--skip" in trainer(train_baseline, "--model", "mine.py:Net", "--help").out


def test_the_manuals_model_runs_by_the_manuals_commands(trainer):
    pytest.importorskip("torch_geometric")
    page = (ROOT / "docs" / "editing.md").read_text(encoding="utf-8")
    code, commands = re.search(r"```python\n(.*?)```\s+```bash\n(.*?)```", page, re.S).groups()
    Path("mine.py").write_text(code)
    for command in commands.replace("cora", "graph").splitlines():
        _, script, *flags = command.split()
        if script == "predict.py":
            predict.main(flags)
        else:
            assert "mine.py:Net" in trainer(sys.modules[Path(script).stem], *flags, *BRIEF, "--json").out


def test_a_loss_of_its_own_replaces_the_cross_entropy(record):
    plain, own = losses(record("mine.py:Net")), losses(record("mine.py:WithLoss"))
    assert own == pytest.approx([100 + loss for loss in plain], abs=0.01)


def test_one_of_our_networks_reads_our_settings_and_its_own():
    run = api.fit("mine.py:Ours", "graph", epochs=2, hidden=3, skip=0.25)
    assert (run.model.first.out_features, run.model.skip) == (3, 0.25)


def test_lazy_layers_get_their_widths(record):
    first, *_, last = losses(record("mine.py:Lazy"))
    assert last < first


@pytest.mark.parametrize("name", ["Net", "WithLoss", "Ours"])
def test_as_mowsts_strong_expert(name):
    run = api.fit("mowst", "graph", strong=f"mine.py:{name}", skip=0.25, epochs=3, rounds=1)
    (mine,) = (module for module in run.model.experts[1].modules() if hasattr(module, "skip"))
    assert run.record["method"] == f"mowst-mine.py:{name}" and mine.skip == 0.25
    assert "routing" not in run.record["details"]["test"] or name == "Ours"  # its work cannot be counted
    assert all(weight.requires_grad == (name != "WithLoss") for weight in mine.parameters())


def test_as_autos_expert(record):
    usual, other = (
        record("mlp,mine.py:Net", *flags, use="auto")["details"]["val"]["losses"]
        for flags in ([], ["--expert-settings", "Net.skip=9"])
    )
    assert usual["mlp"] == other["mlp"] and usual["Net"] != other["Net"]


def test_python_gives_the_command_lines_run_and_follows_an_edit(record):
    first = api.fit("mine.py:Net", "graph", epochs=5, skip=2).record
    stored = record("mine.py:Net", "--skip", 2)
    assert (first["id"], losses(first)) == (stored["id"], losses(stored))
    Path("mine.py").write_text(MINE.replace("self.skip * h + summed", "self.skip * h - summed"))
    second = api.fit("mine.py:Net", "graph", epochs=5, skip=2).record
    assert second["code"] != first["code"] and losses(second) != losses(first)


def test_a_sweep_varies_its_keywords_and_the_trainer_takes_the_winner(record, capsys):
    flags = "--dataset graph --method mine.py:Net --vary skip=0.5,4 --set epochs=5 --seeds 1 --out out --json"
    assert search.main(flags.split()) == 0
    chosen = json.loads(capsys.readouterr().out)["chosen"]["skip"]
    assert record("mine.py:Net", "--preset", "tuned")["settings"]["skip"] == chosen and chosen in (0.5, 4)


def test_a_table_names_it_alone_and_as_an_expert(monkeypatch):
    monkeypatch.setattr(jobs.Local, "execute", in_this_process)
    Path("mine.toml").write_text("""
        seeds = 1
        epochs = 3
        columns.Ours = { dataset = "graph" }
        rows.Alone = { method = "mine.py:Net", skip = 3.0 }
        rows.Mixed = { method = "mowst-star-mine.py:Net", skip = 2.0 }
    """)
    assert reproduce.main(["mine.toml", "--out=out", "--device=cpu", "--workers=1"]) == 0
    by_skip = {run["settings"]["skip"]: run["test_acc"] for run in runs.read_all(Path("out"))}
    table = pd.read_csv("out/tables/mine.csv", index_col="Method")["Ours"].to_dict()
    assert table == pytest.approx({"Alone": by_skip[3], "Mixed": by_skip[2]}, abs=1e-3)


@pytest.mark.parametrize(
    ("use", "name"), [("alone", "Net"), ("mowst", "Net"), ("mowst", "WithLoss"), ("auto", "Net")]
)
def test_an_edit_trains_again_unless_the_class_cannot_notice(record, use, name):
    def made():
        return record(f"mine.py:{name}", use=use)["made"]

    times = [made()]
    edit("mine.py", "LazyLinear(classes)", "LazyLinear(classes, False)")
    edit("mine.py", "class Net(", "# A remark.\nclass Net(")
    assert made() == times[0]
    edit("mine.py", "self.act(self.first(x))", "self.first(x)")
    times.append(made())
    edit("my_layers.py", "new_zeros", "new_ones")
    assert len({*times, made()}) == 3


def test_another_spelling_of_the_path_finds_the_finished_run(record):
    assert record("mine.py:Net")["made"] == record(Path("mine.py:Net").absolute())["made"]


def test_a_file_may_have_the_name_of_one_of_ours(record):
    Path("mine.py").rename("models.py")
    assert record("models.py:Net")["method"] == "models.py:Net"


@pytest.mark.parametrize(
    ("use", "name"), [("alone", "Net"), ("mowst", "Ours"), ("mowst", "WithLoss"), ("auto", "Net")]
)
def test_a_checkpoint_runs_the_file_only_when_it_is_named(record, capsys, use, name):
    trained = record(f"mine.py:{name}", "--save", "model.pt", use=use)
    flags = ["--checkpoint", "model.pt", "--dataset", "graph", "--csv", "out.csv"]
    forget()
    for unnamed in (
        lambda: predict.main(flags),
        lambda: predict.main([*flags, "--model", "other.py:Net"]),
        lambda: api.load("model.pt", "graph"),
    ):
        with pytest.raises(UserError, match=f"If you trust that file, give --model mine.py:{name}"):
            unnamed()
    assert not Path("ran").exists()

    Path("moved").mkdir()
    for file in ("mine.py", "my_layers.py"):
        Path(file).rename(f"moved/{file}")
    predict.main([*flags, "--model", f"moved/mine.py:{name}"])
    assert Path("ran").exists() and "has changed" not in capsys.readouterr().err
    table = api.load("model.pt", "graph", model=f"moved/mine.py:{name}").predictions()
    assert table["probability"].tolist() == pytest.approx(pd.read_csv("out.csv")["probability"].tolist())
    tested = table[table["role"] == "test"]
    if use != "mowst":  # whose record holds an expectation
        assert 100 * (tested["prediction"] == tested["label"]).mean() == pytest.approx(trained["test_acc"])


@pytest.fixture
def weights():
    """Give the graph's edges weights, and return them by the ids of their ends."""
    edges = pd.read_csv("graph/edges.csv", dtype=str)
    edges = edges[~edges.apply(frozenset, axis=1).duplicated()]
    edges.assign(weight=range(2, len(edges) + 2)).to_csv("graph/edges.csv", index=False)
    return {frozenset(ends): weight for weight, ends in enumerate(edges.to_numpy(), 2)}


@pytest.mark.parametrize("method", ["mine.py:Weighted", "mowst-star-mine.py:Weighted"])
def test_a_forward_that_takes_edge_weight_gets_it_under_weighted(weights, method):
    def seen(weighted):
        run = api.fit(method, "graph", epochs=1, weighted=weighted)
        (mine,) = (module for module in run.model.modules() if hasattr(module, "seen"))
        edge_index, edge_weight = mine.seen
        return run.graph.node_ids[edge_index.T.cpu().numpy()], edge_weight

    edges, edge_weight = seen(True)
    assert edge_weight.tolist() == [weights[frozenset(ends)] for ends in edges]
    assert seen(False)[1] is None


@pytest.mark.parametrize("name", ["Net", "Lazy"])
def test_a_forward_without_edge_weight_refuses_weighted(weights, name):
    with pytest.raises(UserError, match=f"mine.py:{name} cannot use the edges' weights"):
        api.fit(f"mine.py:{name}", "graph", weighted=True)


@pytest.mark.parametrize(
    ("flags", "old", "new", "said"),
    [
        ("mine.py", "", "", "names no class"),
        ("mine.py:", "", "", "names no class"),
        ("gone.py:Net", "", "", "there is no file"),
        ("mine.py:Nett", "", "", "It defines Net, WithLoss"),
        ("mine.py:Net", "Net(torch.nn.Module)", "Net", "Net is not a torch.nn.Module"),
        ("mine.py:Net --layers 3", "", "", "Its own flags are: --hidden, --skip, --bias, --act"),
        ("mine.py:Net", "import torch\n", "import torch(\n", "SyntaxError"),
        ("mine.py:Net", "import torch\n", "import absent\n", "mine.py, line 4, fails"),
        ("mine.py:Net", "import torch\n", "raise SystemExit(2)\n", '__name__ == "__main__"'),
        ("mine.py:Net", "hidden=5", "hidden", "give the others defaults"),
        ("mine.py:Net", "hidden=5", "hidden=5, seeds=1", "--seeds means something else"),
        ("mine.py:Net", "hidden=5", "hidden=5, patience=1", "--patience means something else"),
        ("mine.py:Net", "(self, x, edge_index):", "(self, data):", "must be forward(self, x, edge_index)"),
        ("mine.py:Net", "edge_index))\n", "edge_index)), h\n", "Net.forward returns a tuple"),
        ("mine.py:Net", "(hidden, out_channels)", "(hidden, 9)", "Net.forward returns shape"),
        ("mine.py:WithLoss", "(self, logits, y)", "(self, logits)", "must be loss(self, logits, y)"),
        ("mine.py:WithLoss", "(logits, y)\n", "(logits, y, reduction='none')\n", "WithLoss.loss returns"),
    ],
)
def test_a_bad_file_gets_one_line(trainer, flags, old, new, said):
    edit("mine.py", old, new)
    lines = trainer(train_baseline, *BRIEF, "--model", *flags.split(), status=1).err.splitlines()
    assert lines[-1].startswith("error: ") and said in lines[-1]
    assert not list(Path("out").glob("records/*/*"))
