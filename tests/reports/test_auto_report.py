"""Auto's tables, figure and claims, on invented records and on one real run."""

import pytest
from invented import BASE, as_auto, attacked, plus, rows, seeds

import plots
import report
import train_auto
from extensions.auto import mixing
from reports import auto, cells, claims_beyond, compare, export
from reports.items import TABLES


def of_auto(dataset="cora", tests=BASE, changed=None, **figures):
    changed = {"refit": True} if changed is None else changed
    return [
        as_auto(one, **figures) for one in seeds("auto", dataset, tests, changed=changed, preset="general")
    ]


def searched(dataset="cora", tests=BASE, cpu_seconds=100.0):
    search, path = {"trials": 40, "cpu_seconds": cpu_seconds}, "gcn-search/tuned/any.json"
    return seeds("gcn", dataset, tests, tag="searched", preset="tuned", tuned_file=path, search=search)


def untuned(dataset="cora", tests=BASE):
    return seeds("gcn", dataset, tests, tag="untuned", preset="general")


def shown(name, records):
    return rows("# Table\n" + export.markdown(TABLES[name](cells.arrange(records))), "Table")


def verdicts(records):
    claims = claims_beyond.on_auto(cells.arrange(records))
    return [(one.verdict(one.overall).word, one.overall.ours and one.overall.ours.mean) for one in claims]


def test_the_report_reads_what_the_trainer_writes(trainer):
    flags = ["--epochs", 4, "--device", "cpu", "--json", "--experts", "mlp,gcn"]
    plain, refitted = (trainer(train_auto, *flags, *more).records[0] for more in ([], ["--refit"]))
    assert cells.get_path(refitted, auto.SCORE) == pytest.approx(plain["test_score"], abs=1e-3)
    assert (auto.GATED, auto.UNGATED, auto.EQUAL) == (mixing.GATED, mixing.UNGATED, mixing.EQUAL)
    assert auto.cpu_seconds(refitted) < refitted["cpu_seconds"]

    as_cora = [refitted | {"dataset": "cora", "split": "public", "changed": {"refit": True}}]
    (row,) = shown("beyond-auto-parts", as_cora)
    assert row["Calibration error"] == f"{plain['details']['test']['calibration_error']:.1f}"
    assert row["Best expert on test"] in ("mlp", "gcn") and "–" not in row.values()


def test_the_comparable_column_and_its_time_leave_the_refit_out():
    row = shown("beyond-auto", of_auto(tests=plus(5)) + searched(tests=plus(1)) + untuned())[0]
    assert [*row.values()][1:6] == ["81.0 ± 1.0", "82.0 ± 1.0", "100", "84.0 ± 1.0", "10"]


def test_no_comparison_uses_the_refitted_score():
    results = cells.arrange(seeds(dataset="mine") + of_auto("mine", plus(2)))  # level before the refit
    assert "test        3      81.00 ± 1.00  81.00 ± 1.00  +0.00" in compare.report(results, ["gcn", "auto"])


def test_a_mean_covers_the_same_graphs_in_every_column():
    records = (
        searched() + untuned() + searched("actor", plus(2)) + untuned("actor") + untuned("pubmed", plus(9))
    )
    for graph, gain in {"cora": 2, "actor": 4, "photo": 12}.items():
        records += of_auto(graph, plus(gain))
    *_, of_searched, of_all = shown("beyond-auto", records)
    columns = ("Graph", "GCN", "Searched GCN", "Auto")
    assert [of_searched[name] for name in columns] == ["Mean of 2 graphs", "81.0", "82.0", "82.0"]
    assert [of_all[name] for name in columns] == ["Mean of 3 graphs", "", "", "85.0"]


def test_the_caption_tells_of_a_gcn_that_beats_its_search():
    records = searched() + seeds(tests=plus(2)) + searched("actor") + seeds("gcn", "actor", plus(-1))
    assert TABLES["beyond-auto"](cells.arrange(records)).about.endswith(": 83.0 on Cora (released).")


def test_only_the_stages_runs_fill_the_table():
    changes = [{"gate": True}, {"time_limit": 5.0}, {"experts": "mlp"}, {"metric": "roc-auc"}]
    records = [one for changed in changes for one in of_auto(changed=changed)] + of_auto("minesweeper")
    records += seeds(tag="searched", preset="tuned", tuned_file="tuned/any.json")
    assert not TABLES["beyond-auto"](cells.arrange(records))
    (row,) = shown("beyond-auto", of_auto(changed={}))
    assert row["Auto"] == "81.0 ± 1.0" and "Refitted (not comparable)" not in row


def test_autos_rivals_fill_no_other_table():
    results = cells.arrange(searched() + untuned() + seeds("dagcn", "citeseer") + seeds("gcn", "citeseer"))
    assert TABLES["dagcn-accuracy"](results).columns == ["Citeseer"]
    assert not TABLES["edits"](cells.arrange(searched() + untuned() + seeds()))


def test_only_the_plain_auto_stands_among_the_victims():
    def victims(changed):
        ours = attacked("auto", "prognn:0.2", plus(3), changed=changed)
        return {row["Victim"]: row for row in shown("dagcn-attack", attacked("gcn", "prognn:0.2") + ours)}

    assert "84.0 ± 1.0" in victims({})["Auto (ours)"]["20 %"]
    assert "Auto (ours)" not in victims({"refit": True}) | victims({"gate": True})


def test_never_is_judged_on_the_worst_graph():
    good = of_auto(best=-5) + of_auto("actor", best=0.5)
    assert verdicts(good)[0] == ("seen", -0.5)
    assert verdicts(good + of_auto("photo", best=1.5))[0] == ("not seen", -1.5)


def test_the_claims_on_the_search_and_the_gate():
    ahead = of_auto(tests=plus(3), gate=1) + searched()
    assert verdicts(ahead)[1:] == [("seen", 1), ("seen", 10), ("seen", 1)]
    behind = of_auto(tests=plus(1)) + searched(cpu_seconds=40)  # ahead only once it is refitted
    assert verdicts(behind)[1:] == [("not seen", -1), ("not seen", 25), ("not seen", 0)]


def test_the_figure_has_the_weights_and_the_gaps_of_the_experts_that_ran():
    top, bottom = plots.FIGURES["beyond-auto"](cells.arrange(of_auto() + of_auto("actor", best=1))).axes
    assert [one.get_text() for one in top.get_xticklabels()] == ["mlp", "trees"]
    assert top.images[0].get_array().tolist() == [[25, 75], [25, 75]]
    assert bottom.images[0].get_array().tolist() == [[-20, -0.5], [-20, 1]]


def test_long_expert_settings_are_cut_and_still_tell_cells_apart():
    long = "trees.depth=4 " * 50
    records = [one for end in "12" for one in of_auto(changed={"expert_settings": long + end})] + seeds()
    results = cells.arrange(records)
    assert len({cell.description for cell in results.tested}) == 3
    assert max(map(len, compare.report(results, ["gcn", "auto"]).splitlines())) < 160
    assert long[:70] not in export.markdown(report.tables_of(results, ["runs"])["runs"])
