"""report.py as a command: the page, single items, comparisons and the archive, on invented records."""

import csv
import json
import re

import pytest
from invented import BASE, RISING, TWO, attacked, plus, record, rows, seeds, stand_in, store
from scipy.stats import ttest_rel

import plots
import report
from common import missing, runs
from common.errors import UserError
from reports import archive, cells, compare, costs, items, table_files
from reports.items import TABLES


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(plots, "FIGURES", {})


def page(records):
    return report.page(items.tables(cells.arrange(records)), [])


def headings(text):
    return re.findall("^### (.*)", text, re.MULTILINE)


def files(folder):
    return {f"{path.parent.name}/{path.name}" for path in folder.glob("[tf]*/*")}


def test_a_section_needs_records():
    assert headings(page(seeds(dataset="mine"))) == ["Other runs"]
    assert headings(page(seeds(tag="quick"))) == ["Quick run"]
    assert headings(page(seeds(tests=[None]))) == ["Design runs"]
    assert headings(page(seeds() + seeds(code="new"))) == ["Superseded runs", "Test accuracy", "More"]


def test_a_quick_run_on_a_synthetic_graph_stands_beside_no_published_figure():
    (row,) = rows(page(seeds(tag="quick", changed={"epochs": 9})), "Quick run")
    assert (row["Changed"], row["Test"], row["Published"]) == ("--epochs 9", "81.00 ± 1.00", "*81.5 ± 0.82*")
    (row,) = rows(page(seeds(dataset="synthetic", tag="quick")), "Quick run")
    assert "synthetic data" in row["Graph"] and "Published" not in row


def test_the_other_runs_are_those_that_fill_no_table():
    records = (
        attacked("gcn", "prognn:0.2") + attacked("gcn", "prognn:0.2", tag="x") + attacked("gcn", "a.csv")
    )
    assert [(row["Graph"], row["Tag"]) for row in rows(page(records), "Other runs")] == [
        ("Cora-LCC (under a.csv)", ""),
        ("Cora-LCC (under prognn:0.2)", "x"),
    ]


def test_the_outline_lists_every_table_and_figure_and_every_item_of_the_plan():
    assert table_files.items().keys() <= items.OUTLINE.keys() == TABLES.keys() | plots.FIGURES.keys()
    assert all({"title", "caption"} <= items.OUTLINE[name].keys() for name in TABLES)


def test_a_figure_of_the_users_goes_in_the_first_chapter(monkeypatch):
    monkeypatch.setitem(plots.FIGURES, "mine", lambda results: None)
    assert report.page({}, ["mine"]).startswith("## Your runs\n\n### mine\n\n![mine](figures/mine.png)")


def test_only_writes_one_item(tmp_path, capsys):
    store(tmp_path, seeds() + seeds("mowst-gcn", "penn94") + stand_in("gcn"))
    report.main([str(tmp_path), "--only", "dagcn-accuracy"])
    kinds = {"tables": ("tex", "csv", "md"), "figures": ("pdf", "png")}
    written = {f"{folder}/dagcn-accuracy.{kind}" for folder in kinds for kind in kinds[folder]}
    assert files(tmp_path) == written and not list(tmp_path.glob("*.md"))
    assert set(capsys.readouterr().out.splitlines()) == {str(tmp_path / name) for name in written}
    report.main([str(tmp_path), "--only", "mowst-table1"])
    assert {name.split(".")[0] for name in files(tmp_path) - written} == {
        "tables/mowst-table1", "tables/mowst-table1-paper"
    }  # fmt: skip


def test_an_item_that_reads_no_record_needs_none(tmp_path):
    report.main([str(tmp_path), "--only", "mowst-table3"])
    assert files(tmp_path) == {f"tables/mowst-table3.{kind}" for kind in ("tex", "csv", "md")}


@pytest.mark.parametrize(
    ("main", "words", "message"),
    [(report.main, "--only table9", "no table or figure called 'table9'. Choose from: .*mowst-table1, "),
     (plots.main, "--only mowst-table1", "no figure called 'mowst-table1'. Choose from: .*mowst-figure1, "),
     (report.main, "--only dagcn-attack", "`bash run_all.sh dagcn-attack` makes them"),
     (plots.main, "--only mowst-figure1", "`bash run_all.sh mowst-figure1` makes them"),
     (report.main, "--compare gcn dagnc", "'dagnc'. The methods here: gat, gcn. The tags: untagged"),
     (report.main, "--compare gcn", "two or more"),
     (report.main, "--compare gcn gat", "same graph, split and seed")],
)  # fmt: skip
def test_a_wrong_request_gets_its_cause_and_writes_nothing(tmp_path, main, words, message):
    store(tmp_path, [*seeds(), record("gat", seed=5)])
    with pytest.raises(UserError, match=message):
        main([str(tmp_path), *words.split()])
    assert not files(tmp_path)


def test_a_report_removes_its_own_stale_files_and_no_others(tmp_path):
    for name in (
        "tables/dagcn-attack.tex",
        "tables/runs.tex",
        "tables/mine.tex",
        "figures/edits.png",
        "figures/mine.png",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    report.main([str(store(tmp_path, seeds(tests=[None])))])
    assert {name for name in files(tmp_path) if "runs-design" not in name} == {
        "tables/mine.tex", "figures/mine.png", "tables/runs.csv", "tables/claims.csv"
    }  # fmt: skip


@pytest.mark.parametrize(
    "text", ["format = 2", "[", "format = 1\nmissing = 3", "format = 1\n[[missing]]\nwhy = 1"]
)
def test_bad_reasons_are_refused(tmp_path, text):
    (tmp_path / "missing.toml").write_text(text)
    with pytest.raises(UserError, match="missing.toml"):
        missing.read(tmp_path)


def test_the_committed_results_never_stand_in(tmp_path, monkeypatch):
    store(tmp_path / "results", seeds())
    monkeypatch.setattr("common.files.ROOT", tmp_path)
    with pytest.raises(UserError, match="there are no records"):
        report.main([])
    assert not (tmp_path / "runs").exists()


def compared(records, *names):
    blocks = compare.report(cells.arrange(records), names).split("\n\n")[:-1]
    return [[" ".join(line.split()) for line in block.splitlines()] for block in blocks]


def test_compare_pairs_the_nearest_cell_and_averages_the_pairs_alone():
    records = seeds(tests=[*BASE, 0.0]) + seeds("gat") + seeds(changed={"lr": 1.0})
    records += seeds(dataset="citeseer") + seeds(tests=RISING, tag="wide", changed={"hidden": 64})
    ((title, header, _, test),) = compared(records, "untagged", "wide")
    assert title == "Cora: GCN, released --hidden 64, tag wide against GCN, released"
    assert header == "pairs untagged wide wide - untagged [95 % interval] p"
    assert test == f"test 3 81.00 ± 1.00 83.00 ± 2.00 {TWO} {ttest_rel(RISING, BASE).pvalue:.4f}"
    assert "-2.00 [-4.48, +0.48]" in compared(records, "wide", "")[0][-1]
    assert compared(records, "gcn", "wide")[0][-1] == test


def test_compare_takes_each_method_as_it_comes():
    records = seeds() + seeds(tests=plus(9), preset="tuned") + seeds(tests=plus(9), tag="x")
    records += seeds("dagcn", tests=RISING, preset="general") + seeds("dagcn", changed={"rng": False})
    records += seeds("dagcn", tests=plus(9), settings={"floor": 0.1}) + seeds("dagcn", tests=[None])
    ((title, *_, test),) = compared(records, "gcn", "dagcn")
    assert title == "Cora: DaGCN, general against GCN, released" and TWO in test


def test_compare_corrects_several_comparisons():
    records = seeds() + seeds("dagcn", tests=RISING) + seeds("gat", tests=[90.0, 91.5, 92.0])
    records += seeds(dataset="photo") + seeds("gat", "photo", [85.0])
    dagcn, gat, one_pair = (block[-1] for block in compared(records, "gcn", "dagcn", "gat"))
    (p, holm), (least, least_holm) = ([*map(float, line.split()[-2:])] for line in (dagcn, gat))
    assert holm == p and least_holm == pytest.approx(2 * least, abs=2e-4) and least < p / 2
    assert one_pair.endswith("+5.00 [no interval]")


def test_compare_design_runs():
    ((_, _, *lines),) = compared(seeds() + seeds("dagcn", tests=[None, None], tag="wide"), "untagged", "wide")
    assert [line[:12] for line in lines] == ["validation 2"]


def test_one_command_archives_the_current_cells_and_writes_everything(tmp_path, capsys, no_figures):
    first = seeds() + seeds("gat") + seeds("gat", "photo")
    second = seeds("gat", code="new") + seeds("appnp", tests=[None]) + seeds("dagcn", "citeseer", groups=True)
    to, folders = tmp_path / "results", [store(tmp_path / "a", first), store(tmp_path / "b", second)]
    for folder in folders:
        report.main(["--archive", str(folder), "--to", str(to)])
    assert "replaced GAT, released on Cora: 3 seeds by 3" in capsys.readouterr().err
    stored = {path.name: path.read_bytes() for path in (to / "records").iterdir()}
    assert stored.keys() == {"cora.jsonl", "citeseer.jsonl", "photo.jsonl"}
    text = (to / "report.md").read_text(encoding="utf-8")
    assert "Design runs" not in text and "Superseded" not in text and "Test accuracy" in headings(text)
    assert all((to / link.partition("#")[0]).is_file() for link in re.findall(r"\]\((.*?)\)", text))
    archive.archive(folders, to)
    assert stored == {path.name: path.read_bytes() for path in (to / "records").iterdir()}


def test_fewer_seeds_replace_an_archived_cell_only_on_request(tmp_path, no_figures):
    to = tmp_path / "results"
    archive.archive([store(tmp_path / "a", seeds())], to)
    command = ["--archive", str(store(tmp_path / "b", seeds(tests=[9.0], code="new"))), "--to", str(to)]
    with pytest.raises(UserError, match="3 seeds by 1.*--replace"):
        report.main(command)
    assert [run["test_acc"] for run in runs.read_all(to)] == [*BASE]
    report.main([*command, "--replace"])
    assert [run["test_acc"] for run in runs.read_all(to)] == [9]


def test_a_cpus_cost_outlasts_its_records(tmp_path):
    to = tmp_path / "results"
    archive.archive([store(tmp_path / "a", seeds())], to)
    archive.archive([store(tmp_path / "b", seeds(code="new", device="cuda", seconds=0.1))], to)
    assert {run["device"] for run in runs.read_all(to)} == {"cuda"}
    assert {(cost.method, cost.dataset, *cost[3:]) for cost in costs.read(to)} == {("gcn", "cora", 13, 301)}


def test_the_archive_keeps_only_what_a_figure_draws():
    def kept(method, **more):
        curve = dict.fromkeys(("epoch", "train_loss", "val_loss", "val_score", "test_score"), [1])
        details = {"curve": curve, "moves": {}, **{part: {"routing": {}} for part in ("val", "test")}}
        (cell,) = cells.arrange(seeds(method, details=details, **more)).tested
        return [run["details"] for run in archive.compact(cell)]

    assert [*kept("gcn")[1]["curve"]] == ["epoch", "train_loss", "val_loss"]
    assert [*kept("mowst-star-gcn", tag="figure")[1]["curve"]] == ["epoch", "val_score", "test_score"]
    first, second, _ = kept("mowst-gcn")
    assert second == {"val": {}, "test": {"routing": {}}} and first == second | {"moves": {}}
    assert kept("mowst-gcn", perturb="dice:0.1")[1] == {"val": {}, "test": {}}


def test_archive_splits_a_large_graph_and_joins_it_again(tmp_path, monkeypatch):
    to, folder = tmp_path / "results", store(tmp_path / "runs", seeds())
    with monkeypatch.context() as patch:
        patch.setattr(archive, "LIMIT", 2.5 * len(runs.line(next(runs.read_all(folder)))))
        assert [path.name for path in archive.archive([folder], to)] == ["cora.jsonl", "cora.2.jsonl"]
    archive.archive([folder], to)
    assert [run["seed"] for run in runs.read_all(to)] == [0, 1, 2]


def test_archive_rewrites_nothing_that_it_cannot_read(tmp_path):
    to = store(tmp_path / "results", [])
    (path := to / "records" / "cora.jsonl").write_text(text := json.dumps(record()) + "\n<<<<<<< HEAD\n")
    with pytest.raises(UserError, match="damaged"):
        archive.archive([store(tmp_path / "runs", seeds())], to)
    assert path.read_text() == text


def test_the_report_adds_up_the_time_of_current_runs_by_device(no_figures, tmp_path):
    superseded, current = seeds(seconds=999.0, code="01d"), seeds(seconds=3000.0)
    report.write(store(tmp_path, [*superseded, *current, *seeds("dagcn", seconds=100.0, device="cuda")]))
    assert "Runs: 6, which took 2.5 h on a CPU and 5 min on a GPU" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(("on_gpu", "shown"), [(0, None), (1, "CPU and GPU")])
def test_seeds_of_two_devices_are_never_merged_without_a_word(no_figures, tmp_path, on_gpu, shown):
    ours = [run | {"device": "cuda"} if run["seed"] < on_gpu else run for run in seeds("dagcn")]
    records = [*seeds(), *ours]
    report.write(store(tmp_path, records))
    for file in ("report.md", "claims.md", "tables/dagcn-accuracy.tex"):
        assert (cells.BOTH_DEVICES in (tmp_path / file).read_text()) == bool(on_gpu)
    with open(tmp_path / "tables/runs.csv", encoding="utf-8-sig") as file:
        assert [row.get("Device") for row in csv.DictReader(file)] == [shown and "CPU", shown]
    compared = compare.report(cells.arrange(records), ["gcn", "dagcn"])
    assert ("both a CPU and a GPU" in compared) == bool(on_gpu)
