"""The format of a table file, and which records fill a cell."""

import pytest
from invented import record

from common.errors import UserError
from reports import table_files
from reports.table_files import Cell

CORA = '[columns]\nCora = { dataset = "cora" }\n'
GCN = '[rows]\nGCN = { method = "gcn" }\n'


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        return table_files.read(tmp_path / "mine.toml")

    return read_text


def test_a_column_overrides_the_top_and_a_row_overrides_both(read):
    table = read("""
        seeds = 4
        hidden = 1
        weight-decay = 0.5
        [columns]
        A = { dataset = "cora" }
        B = { dataset = "cora", hidden = 2, perturb = "dice:0.1", seeds = 2 }
        [rows]
        plain = { method = "gcn" }
        own = { method = "gcn", hidden = 3, perturb = "", B = { hidden = 4 } }
    """)
    assert {
        labels: (cell.flags["hidden"], cell.perturb, cell.seeds) for labels, cell in table.cells.items()
    } == {
        ("plain", "A"): (1, "", 4),
        ("plain", "B"): (2, "dice:0.1", 2),
        ("own", "A"): (3, "", 4),
        ("own", "B"): (4, "", 2),
    }
    assert table.cell("plain", "A").flags == {"hidden": 1, "weight_decay": 0.5}
    assert (table.title, table.against) == ("Node classification", "plain")


def test_only_and_except_leave_blanks(read):
    table = read("""
        dataset = "cora"
        method = "gcn"
        columns = { A = {}, B = {}, C = { only = ["y"] } }
        rows = { x = {}, y = { except = ["A"] } }
    """)
    assert list(table.cells) == [("x", "A"), ("x", "B"), ("y", "B"), ("y", "C")]


def test_a_row_added_to_one_of_ours_takes_its_columns_but_not_its_settings(read):
    table = read('extends = "mowst-table1"\nonly = ["GCN"]\nlr = 0.5\nrows.Mine = { method = "sgc" }')
    ours = table_files.ours("mowst-table1")
    assert (list(table.rows), table.columns, table.against) == (["GCN", "Mine"], ours.columns, "Mine")
    assert table.cell("GCN", "Photo") == ours.cell("GCN", "Photo")
    assert table.cell("Mine", "Photo") == Cell("sgc", "photo", {"lr": 0.5, "split": "fractional"}, 5)
    assert [cell.inherited for cell in table.cells.values()] == [True] * 6 + [False] * 6


def test_a_redefined_column_is_not_inherited(read):
    table = read('extends = "dagcn-accuracy"\ncolumns.Cora = { dataset = "cora", epochs = 5 }')
    assert not table.cell("GCN", "Cora").inherited and table.cell("GCN", "CS").inherited


def test_paths_are_relative_to_the_file(read, tmp_path):
    for name in ("cora", "graph", "flips.csv"):
        (tmp_path / name).touch()
    table = read("""
        columns = { named = { dataset = "cora" }, own = { dataset = "graph", perturb = "flips.csv" } }
        rows = { a = { method = "m.py:A", tag = "graph" }, b = { method = "mowst-star-mlp+sub/m.py:B" } }
    """)
    aimed = read(f'perturb = "adaptive-m.py:A:0.1"\n{CORA}{GCN}').cell("GCN", "Cora")
    assert aimed.perturb == f"adaptive-{tmp_path}/m.py:A:0.1"
    assert table.cell("a", "named") == Cell(f"{tmp_path}/m.py:A", "cora", {"tag": "graph"})
    assert table.cell("b", "own") == Cell(
        f"mowst-star-mlp+{tmp_path}/sub/m.py:B", f"{tmp_path}/graph", {"perturb": f"{tmp_path}/flips.csv"}
    )


def test_searches_share_a_budget_and_never_a_folder(read):
    table = read("""
        trials = 7
        search = true
        method = "gcn"
        columns = { clean = { dataset = "cora" }, attacked = { dataset = "cora", perturb = "dice:0.1" } }
        rows = { free = {}, held = { hidden = 8 }, stock = { search = false } }
    """)
    assert [cell.trials for cell in table.cells.values()] == [7, 7, 7, 7, 0, 0]
    assert len({cell.search_folder for cell in table.cells.values()} - {"", "gcn-search"}) == 4


@pytest.mark.parametrize(
    "text, message",
    [
        ("seeds = ", "not valid TOML"),
        ("", "has no cell"),
        (f"seeds = 0\n{CORA}{GCN}", "seeds at the top must be a whole number"),
        (f"{CORA}{GCN}seeds = 3", "'seeds' in .rows. needs braces.*goes above"),
        (f"{CORA}[row]\nGCN = {{}}", "'row' at the top is a table"),
        (f"{CORA}[rows]\nGCN = {{ model = 'gcn' }}", "row 'GCN', column 'Cora' has no method"),
        (f"{CORA}[rows]\nGCN = {{ method = 3 }}", "method in 'GCN' of .rows. must be text"),
        (f"{CORA}[rows]\nv1.2 = {{ method = 'gcn' }}", "no column for the row 'v1' called '2'"),
        (f"{CORA}[rows]\nA = {{ method = 'gcn', only = ['cora'] }}", "Did you mean 'Cora'"),
        (f"{CORA}[rows]\nA = {{ method = 'gcn', only = [[]] }}", "no column for the row 'A'"),
        (f"{CORA}[rows]\nA = {{ method = 'gcn', search = 30 }}", "Set its budget by trials"),
        (f"{CORA}[rows]\nA = {{ method = 'gcn', trials = 30 }}", "same budget"),
        (f"against = 'gcn'\n{CORA}{GCN}", "no row to test against called 'gcn'"),
        (f"{CORA}[rows]\nA.method = 'm.py:A'\nB.method = 'b/m.py:A'", "two files give m.py:A"),
        ("extends = 'dagcn-acuracy'", "Did you mean 'dagcn-accuracy'"),
        ("extends = 'dagcn-accuracy'\nonly = ['Corra']", "Did you mean 'Cora'"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(read, text, message):
    with pytest.raises(UserError, match=f"mine.toml.*{message}"):
        read(text)


TUNED = {"preset": "tuned", "tuned_file": "results/tuned/cora-public-gcn.json"}
SEARCHED = {"preset": "tuned", "tuned_file": "gcn-search/tuned/cora-public-gcn.json"}
OWN_SEARCH = {"preset": "tuned", "tuned_file": "tuned/cora-public-gcn.json"}


@pytest.mark.parametrize(
    "cell, fills, others",
    [
        (
            Cell("gcn", "cora"),
            [{}, {"preset": "general"}, TUNED],
            [
                {"tag": "x"},
                {"own": True},
                {"split": "fractional"},
                {"directed": True},
                {"perturb": "dice:0.1"},
            ]
            + [{"method": "gat"}, {"dataset": "cs"}, {"changed": {"tau": 0.1}}, SEARCHED, OWN_SEARCH],
        ),
        (Cell("gcn", "cora", {"preset": "committed"}), [TUNED], [{}, OWN_SEARCH]),
        (Cell("gcn", "cora", trials=40), [SEARCHED], [{}, TUNED, OWN_SEARCH]),
        (Cell("gcn", "cora", trials=5), [], [SEARCHED]),
        (Cell("gcn", "cora", {"tau": 0.5}), [{}], [{"changed": {"tau": 0.1}}]),  # the preset's own value
        (
            Cell("gcn", "cora", {"tau": 0.1, "groups": True}),
            [{"changed": {"tau": 0.1}}],
            [{}, {"changed": {"tau": 0.1, "beta": 2}}],
        ),
        (Cell("gcn", "cora", {"refit": True}), [{}, {"changed": {"refit": True}}], []),
    ],
)
def test_which_records_fill_a_cell(cell, fills, others):
    assert [entries for entries in fills + others if cell.matches(record(**entries))] == fills
