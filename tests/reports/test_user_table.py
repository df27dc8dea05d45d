"""A user's table, from invented records: bold, ranks, tests, marks, curves, and names as text."""

import csv

import pytest
from invented import seeds, store
from scipy.stats import ttest_rel

from reports import plot_style, table_files, user_table
from reports.user_table import UserTable

GCN = {"Cora": (80.0, 81.0, 82.0, 81.0), "CS": (90.0, 91.0, 90.0, 92.0)}
TWO_GRAPHS = '[columns]\nCora = { dataset = "cora" }\nCS = { dataset = "cs" }\n'


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Write a table file's table, with `scores(cell)` as its runs. Returns it, and its CSV by row."""
    monkeypatch.setattr(plot_style, "save", lambda figure, stem: None)  # laying out is slow

    def write(text, scores, afresh=False):
        (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        table = UserTable(table_files.read(tmp_path / "mine.toml"), afresh)
        done = {
            cell: seeds(cell.method, cell.dataset, scores(cell), perturb=cell.perturb)
            for cell in table.to_train()
        }
        table.printed = table.write(done, tmp_path)
        with (tmp_path / "tables" / "mine.csv").open(encoding="utf-8-sig") as file:
            return table, {next(iter(row.values())): row for row in csv.DictReader(file)}

    return write


def line_of(table, label):
    (line,) = (line for line in table.printed.splitlines() if line.startswith(f"| {label} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_bold_ranks_and_tests_that_are_corrected_for_their_number(written):
    scores = {
        "GCN": GCN,
        "A": {"Cora": (85.0, 86.1, 87.0, 85.9), "CS": (91.0, 93.0, 91.0, 95.2)},
        "B": {"Cora": (70.0, 71.2, 72.0, 71.0), "CS": (92.0, 90.0, 91.0, 91.0)},
    }
    rows = '[rows]\nA = { method = "gat" }\nGCN = { method = "gcn" }\nB = { method = "sgc" }'
    table, lines = written(f'against = "GCN"\n{TWO_GRAPHS}{rows}', lambda cell: scores[cell.row][cell.column])

    raw = {(row, graph): ttest_rel(scores[row][graph], GCN[graph]).pvalue for row in "AB" for graph in GCN}
    assert sorted(raw, key=raw.get)[2] == ("A", "CS") and raw["A", "CS"] < 0.05 < 2 * raw["A", "CS"]
    assert float(lines["A"]["CS p"]) == pytest.approx(2 * raw["A", "CS"], abs=1e-4)
    assert float(lines["B"]["Cora difference"]) == pytest.approx(-9.95)
    assert line_of(table, "A") == [r"**86.0 ± 0.8** \*", "**92.5 ± 2.0**", "**1.0**"]
    assert line_of(table, "B") == [r"71.0 ± 0.8 \*", "91.0 ± 0.8", "2.5"]
    assert "correction for 4 tests" in table.printed


def test_a_missing_cell_is_a_gap_and_its_column_is_not_ranked(written):
    def scores(cell):
        return {"GCN": GCN, "A": {"Cora": (70.0,), "CS": ()}}[cell.row][cell.column]

    table, _ = written(f'{TWO_GRAPHS}[rows]\nGCN = {{ method = "gcn" }}\nA = {{ method = "gat" }}', scores)
    assert line_of(table, "A") == ["70.0 (1)", "–", "2.0"]
    assert "every row has: 1 of 2" in table.printed and "t-test" not in table.printed


def test_our_rows_come_from_results_and_are_marked_unless_asked_afresh(written, tmp_path, monkeypatch):
    monkeypatch.setattr(user_table, "ROOT", tmp_path)
    store(tmp_path / "results", seeds("gcn", "cora", GCN["Cora"]))
    text = (
        'extends = "dagcn-accuracy"\nonly = ["GCN", "Cora", "CS"]\nseeds = 2\nrows.Mine = { method = "sgc" }'
    )

    table, lines = written(text, lambda cell: (50.0, 53.0))
    assert [(cell.row, cell.column) for cell in table.to_train()] == [
        ("GCN", "CS"),
        ("Mine", "Cora"),
        ("Mine", "CS"),
    ]
    assert line_of(table, "GCN")[0] == r"**80.5 ± 0.7** \*°" and "°" not in line_of(table, "GCN")[1]
    assert lines["GCN"]["Cora mark"] == "*°" and "°: from the committed runs" in table.printed

    table, _ = written(text, lambda cell: (50.0, 53.0), afresh=True)
    assert len(table.to_train()) == 4 and "°" not in table.printed


def test_rates_of_one_attack_are_curves(written):
    def scores(cell):
        rate = float(cell.perturb.partition(":")[2] or 0)
        return [base - 100 * rate + (cell.row == "Mine") for base in (80, 82)]

    text = 'extends = "dagcn-attack"\nonly = ["MLP"]\nrows.Mine = { method = "sgc" }'
    table, _ = written(text, scores, afresh=True)
    axes = {ax.get_title(): ax for ax in table.figure().axes}
    assert list(axes) == [
        "Cora-LCC, prognn",
        "Citeseer-LCC, prognn",
        "Pubmed-ProGNN, prognn",
        "Citeseer-LCC, dagcn",
    ]
    points = {tuple(point) for line in axes["Cora-LCC, prognn"].lines for point in line.get_xydata().round(6)}
    assert points >= {(0, 82), (5, 77), (25, 57), (25, 81)}  # the MLP's clean run stands at every rate


def test_names_stay_text(written, tmp_path):
    names = ["=1+1", r"\input{x} & 50% $a_b$", "<b>|*x*|</b>", "_hidden 图"]
    rows = "\n".join(f"'{name}' = {{ method = 'gcn', hidden = {n} }}" for n, name in enumerate(names, 1))
    columns = "'$5 #' = { dataset = 'cora' }\nb = { dataset = 'cora', perturb = 'dice:0.1' }"
    table, lines = written(f"[columns]\n{columns}\n[rows]\n{rows}", lambda cell: (80.0, 81.0 + len(cell.row)))
    assert "=1+1" not in lines and list(lines)[1:] == names[1:]
    assert "<b>" not in (tmp_path / "tables" / "mine.md").read_text()
    assert [text.get_text().strip() for text in table.figure().legends[0].texts] == names
    assert r"\textbackslash{}input\{x\} \& 50\%" in (tmp_path / "tables" / "mine.tex").read_text()
