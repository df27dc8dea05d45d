"""Auto's tables, figure and claims, on invented records and on one real run."""

import pytest
from invented import BASE, as_auto, attacked, plus, rows, seeds

import plots
import train_auto
from reports import cells, claims, compare, export, items
from reports.items import TABLES


def of_auto(dataset="cora", tests=BASE, changed=None, **figures):
    changed = {"refit": True} if changed is None else changed
    records = seeds("auto", dataset, tests, changed=changed, preset="general")
    return [as_auto(run, **figures) for run in records]


def searched(dataset="cora", tests=BASE, cpu_seconds=100.0):
    search, path = {"trials": 40, "cpu_seconds": cpu_seconds}, "gcn-search/tuned/any.json"
    return seeds("gcn", dataset, tests, tag="searched", preset="tuned", tuned_file=path, search=search)


def untuned(dataset="cora", tests=BASE):
    return seeds("gcn", dataset, tests, tag="untuned", preset="general")


def shown(name, records):
    return rows("# Table\n" + export.markdown(TABLES[name](cells.arrange(records))), "Table")


def judged(number, records):
    claim = claims.measure(number, cells.arrange(records), None)
    return claim.verdict.word, claim.overall.ours.mean


def test_the_report_reads_what_the_trainer_writes(trainer):
    flags = ["--epochs", 4, "--device", "cpu", "--json", "--experts", "mlp,gcn"]
    plain, refitted = (trainer(train_auto, *flags, *more).records[0] for more in ([], ["--refit"]))
    runs = cells.Runs.of([refitted])
    for figure in ("test_acc", "test_score"):
        assert runs.mean(figure) == pytest.approx(plain[figure], abs=1e-3)
    assert runs.mean("cpu_seconds") < refitted["cpu_seconds"]

    as_cora = [refitted | {"dataset": "cora", "split": "public", "changed": {"refit": True}}]
    (row,) = shown("beyond-auto-parts", as_cora)
    assert row["Calibration error"] == f"{plain['details']['test']['calibration_error']:.1f}"
    assert row["Best expert on test"] in ("mlp", "gcn") and "Auto minus equal weights" in row
    assert judged("O15", as_cora)[0] == "inconclusive"  # it found the scores with and without the gate


def test_no_comparison_uses_the_refitted_score():
    records = seeds(dataset="mine") + of_auto("mine", plus(2))  # level before the refit
    records += [run | {"tag": "edit"} for run in of_auto("mine", plus(2))]
    records += of_auto("mine", changed={}) + of_auto(tests=plus(2)) + searched()
    results = cells.arrange(records)
    compared = compare.report(cells.arrange(records[:6]), ["gcn", "auto"])
    assert "81.00 ± 1.00  81.00 ± 1.00  +0.00" in compared and "before its refit" in compared
    assert shown("edits", records)[0]["Test gain"].startswith("+0.00")
    assert shown("beyond-auto", records)[0]["Auto's lead"].startswith("+0.00")
    assert judged("O13", records)[1] == 0
    assert set(plots.accuracy(results).axes[0].lines[0].get_xdata()) == {81}
    assert shown("accuracy", records)[2]["Refitted (not comparable)"] == "83.00 ± 1.00"


def test_auto_stands_beside_its_best_rival_and_a_published_figure_on_the_same_split():
    records = (
        of_auto(tests=plus(5)) + searched(tests=plus(1)) + untuned() + seeds(tests=plus(2), preset="tuned")
    )
    records += of_auto("photo") + [run | {"split": "tunedgnn"} for run in of_auto("physics")]
    cora, photo, physics = shown("beyond-auto", records)
    assert [cora[name] for name in ("Auto", "Auto's lead", "By")] == [
        "84.0 ± 1.0",
        "+1.00 [+1.00, +1.00]",
        "GCNII",
    ]
    assert (photo["Published"], physics["Published"]) == ("", "*97.46 ± 0.10*")
    assert [row["By its design"] for row in (cora, photo, physics)] == ["Seen", "", "New"]


def test_only_the_table_files_runs_fill_the_table():
    changes = [{"gate": True}, {"time_limit": 5.0}, {"experts": "mlp"}, {"metric": "roc-auc"}]
    records = [run for changed in changes for run in of_auto(changed=changed)] + of_auto("minesweeper")
    assert not TABLES["beyond-auto"](cells.arrange(records))
    (row,) = shown("beyond-auto", of_auto(changed={}) + seeds(tag="searched", tuned_file="tuned/any.json"))
    assert row["Auto"] == "81.0 ± 1.0" and "Searched GCN" not in row


def test_autos_rivals_fill_no_other_table():
    results = cells.arrange(searched() + untuned() + seeds("dagcn", "citeseer") + seeds("gcn", "citeseer"))
    assert TABLES["dagcn-accuracy"](results).columns == ["Citeseer"]
    assert not TABLES["edits"](cells.arrange(searched() + untuned() + seeds()))


def test_auto_under_attack_stays_out_of_the_papers_table():
    records = attacked("gcn", "prognn:0.2") + attacked("auto", "prognn:0.2", plus(3))
    for name, holds_auto in {
        "dagcn-attack": False,
        "beyond-attack": True,
        "beyond-auto-attack": True,
    }.items():
        assert ("Auto" in [row["Victim"] for row in shown(name, records)]) == holds_auto


def test_never_is_judged_on_the_worst_graph():
    good = of_auto(best=-5) + of_auto("actor", best=0.5)
    assert judged("O12", good) == ("holds", -0.5)
    assert judged("O12", good + of_auto("photo", best=1.5)) == ("does not hold", -1.5)
    assert judged("O16", of_auto(tests=[90.0] * 3) + of_auto("pubmed", [82.7] * 3)) == ("does not hold", -2)


def test_the_claims_on_the_search_and_the_gate():
    ahead = of_auto(tests=plus(3), gate=1) + searched()
    assert [judged(f"O{n}", ahead) for n in (13, 14, 15)] == [("holds", 1), ("holds", 10), ("holds", 1)]
    behind = of_auto(tests=plus(1)) + searched(cpu_seconds=40)  # ahead only once it is refitted
    assert [judged(f"O{n}", behind) for n in (13, 14, 15)] == [("does not hold", n) for n in (-1, 25, 0)]


def test_the_figure_has_the_weights_and_the_gaps_of_the_experts_that_ran():
    top, bottom = plots.FIGURES["beyond-auto"](cells.arrange(of_auto() + of_auto("actor", best=1))).axes
    assert [text.get_text() for text in top.get_xticklabels()] == ["mlp", "trees"]
    assert top.images[0].get_array().tolist() == [[25, 75], [25, 75]]
    assert bottom.images[0].get_array().tolist() == [[-20, -0.5], [-20, 1]]


def test_long_expert_settings_are_cut_and_still_tell_cells_apart():
    long = "trees.depth=4 " * 50
    records = [run for end in "12" for run in of_auto(changed={"expert_settings": long + end})] + seeds()
    results = cells.arrange(records)
    assert len({runs.description for runs in results.tested}) == 3
    assert max(map(len, compare.report(results, ["gcn", "auto"]).splitlines())) < 160
    assert long[:70] not in export.markdown(items.tables(results, ["accuracy"])["accuracy"])


def test_a_later_run_without_the_refit_does_not_take_the_place_of_those_that_the_table_asks_for():
    later = [run | {"made": "2100-01-01T00:00:00"} for run in of_auto(changed={})[:1]]
    assert len(cells.arrange(of_auto() + later).grid("beyond-auto")["Auto"]["Cora"]) == len(BASE)
