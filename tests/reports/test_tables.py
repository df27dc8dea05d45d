"""Which runs fill which rows, and the figures in them, on invented records."""

import pytest
from invented import BASE, RISING, TABLE1, TWO, as_auto, attacked, planned, plus, seeds, stand_in

import plots
from common.missing import Reason
from reports import cells, export, stats, table_files, tables_mowst
from reports.cells import Runs
from reports.items import TABLES


def table(name, records):
    return TABLES[name](cells.arrange(records))


def shown(name, records, group=None):
    """By label and column, the text with its marks. Of rows with one label, the first."""
    made, rows = table(name, records), {}
    for line, remarks in zip(made.lines, made.remarks(), strict=True):
        texts = (
            f"{export.text_of(entry)} {mark}".strip()
            for entry, mark in zip(line.entries, remarks, strict=True)
        )
        if group in (None, line.group):
            rows.setdefault(line.label, dict(zip(made.columns, texts, strict=True)))
    return rows


def test_the_runs_of_the_table_files_leave_no_gap_in_any_table():
    files = map(table_files.ours, table_files.our_names())
    wanted = {cell for file in files for cell in file.cells.values() if cell.method != "ooc"}
    records = [run for cell in wanted for run in planned(cell)]
    for run in records:
        parts = dict.fromkeys(("1-mlp", "2-gcn", "2-sage"), 9)
        run["details"]["test"] |= {"confidence": 0.5, "parts": parts} | run["details"]["test"]["groups"]["uc"]
        if run["method"] == "auto":
            as_auto(run)
    results = cells.arrange(records)
    assert not results.outside_tables()
    empty = {"dagcn-counts", "dagcn-theorem2", "edits", "accuracy", "runs-design", "runs-superseded"}
    for name in TABLES.keys() - empty:
        made = TABLES[name](results)
        assert made and "Missing" not in made.key(), name


def test_a_table_shows_what_was_run_and_counts_the_rest():
    records = seeds() + seeds("dagcn", tests=RISING[:2]) + seeds("gat", "photo", preset="general")
    assert shown("dagcn-accuracy", records) == {
        "GCN": {"Cora": "81.0 ± 1.0", "Photo": "–"},
        "GCN, published": {"Cora": "81.5 ± 0.82", "Photo": "91.2 ± 1.21"},
        "GAT": {"Cora": "–", "Photo": "81.0 ± 1.0 †"},
        "GAT, published": {"Cora": "83.0 ± 0.41", "Photo": "85.7 ± 20.3"},
        "DaGCN": {"Cora": "82.0 ± 1.4 (2)", "Photo": "–"},
        "DaGCN, published": {"Cora": "84.8 ± 0.53", "Photo": "92.9 ± 0.56"},
    }
    made = table("dagcn-accuracy", records)
    assert [entry.text for entry in made.numbers() if entry.best] == ["82.0 ± 1.4"]
    key = made.key([Reason("too slow", "aero", "cs"), Reason("older", "aero", "cs")])
    assert key.startswith("Seeds: 3, or as in brackets. Preset: released; † general.")
    assert key.endswith("Missing: 53 (–, or left out); too slow (CS).")
    assert "the furthest is GAT on Photo, by 4.7" in made.about


@pytest.mark.parametrize(
    "other",
    [{"tag": "x"}, {"changed": {"hidden": 2}}, {"split": "public-2"}, {"own": True}, {"perturb": "a.csv"},
     {"directed": True}, {"tests": [None]}, {"settings": {"oversample": True}},
     {"preset": "tuned", "tuned_file": "tuned/mine.json"},
     {"preset": "tuned", "tuned_file": "sweeps/tuned/mine.json"}],
)  # fmt: skip
def test_only_a_papers_protocol_fills_its_rows(other):
    assert not table("dagcn-accuracy", seeds("dagcn", **other))
    assert not table("mowst-table1", stand_in("mowst-gcn", **other))
    assert not table("dagcn-attack", attacked("gcn", **{"perturb": "prognn:0.2"} | other))


def test_a_run_with_our_option_has_its_own_name_and_leaves_the_papers_row_alone():
    records = seeds("dagcn") + seeds("dagcn", tests=plus(9), settings={"floor": 0.2})
    assert shown("dagcn-accuracy", records)["DaGCN"] == {"Cora": "81.0 ± 1.0"}
    listed = shown("accuracy", records)
    assert listed["DaGCN + floor"]["Test"] == "90.00 ± 1.00" and "Published" not in listed["DaGCN + floor"]


def test_a_users_search_leaves_the_committed_row_alone():
    records = stand_in("mowst-gcn", tuned_file="results/tuned/a.json")
    records += stand_in("mowst-gcn", [56.5], tuned_file="tuned/a.json")
    assert shown("mowst-table1", records) == {"Mowst(*)-GCN": {"Actor": "81.00 ± 1.00"}}
    assert table("accuracy", records).lines[0].entries[0] == "tuned by your search"


def test_the_papers_ranks_and_gains_follow_from_its_means():
    means = tables_mowst.published_means()
    printed = [10.3, 7.8, 7.0, 5.8, 9.7, 4.3, 4.7, 2.0, 5.8, 5.8, 2.5]  # but for GraphMoE-GCN's 4.8
    assert stats.mean_ranks(means).round(1).tolist() == printed
    assert (means.loc["Mowst(*)-GCN"] - means.loc["GCN"]).mean() == pytest.approx(1.0)


@pytest.mark.parametrize(("val", "test"), [(61, 10), (60, 90), (58, 90)])
def test_validation_chooses_the_variant_on_shared_seeds(val, test):
    records = stand_in("mowst-gcn", [90.0], val_acc=60) + stand_in("mowst-star-gcn", [10.0], val_acc=val)
    records.append(records[0] | {"seed": 1, "val_acc": 99, "task": "1"})
    assert (
        tables_mowst.as_in_table1(cells.arrange(records), "mowst-table1")["Mowst(*)-GCN"]["Actor"].mean()
        == test
    )


def test_ranks_are_given_without_and_with_the_controls_on_complete_graphs():
    records = [run for n, row in enumerate(TABLE1) for run in stand_in(row, [50.0 + n])]
    for control in ("alone-gcn", "average-gcn", "alone-sage", "average-sage"):
        records += stand_in(f"mowst-{control}", [99.0])
    rows = shown("mowst-table1", records + stand_in("mlp", [99.0], "photo"))
    assert [[*rows[row].values()][-2:] for row in ("MLP", "Control: GCN, trained as long")] == [
        ["11.0", "15.0"], ["", "1.0"]
    ]  # fmt: skip


def test_the_gate_of_the_definition_has_its_row_whichever_settings_it_had_to_change():
    gate = table_files.ours("mowst-table1").cell(tables_mowst.DEFINITION_GATE, "Actor").settings
    records = stand_in("mowst-star-gcn")
    records += stand_in(
        "mowst-star-gcn", plus(-5), settings=gate, changed={"gate": "monotone", "detach": False}
    )
    records += stand_in("mowst-star-gcn", plus(9), settings=gate, changed={"gate": "monotone", "lr": 1})
    assert [row["Actor"][:2] for row in shown("mowst-table1", records).values()] == ["81", "76"]


def test_the_papers_own_graphs_stand_beside_its_figures():
    grid = {"preset": "tuned", "tuned_file": "paper-grid/tuned/any.json"}
    records = seeds("mlp", "pokec", directed=True, **grid) + seeds("gcn", "pokec", **grid)
    records += seeds("gat", "ogbn-products", **grid)
    rows = shown("mowst-table1-paper", records)
    assert (rows["MLP"]["pokec"], rows["MLP, published"]["pokec"]) == ("81.00 ± 1.00", "62.37 ± 0.02")
    assert "GCN" not in rows and rows["GAT, published"]["ogbn-products"] == "out of memory"


def test_gains_are_paired_on_common_seeds_and_averaged_over_the_graphs_that_have_them():
    records = stand_in("gcn") + stand_in("mowst-gcn", RISING) + stand_in("mowst-alone-gcn", [82, 84, 86])
    records += stand_in("gcn", [80, 81, 0], "photo") + stand_in("mowst-gcn", [84, 85], "photo")
    rows = shown("mowst-gains", records)
    assert [*rows["Actor"].values()] == ["Mowst", TWO, "-1.00 [-1.00, -1.00]"]
    assert rows["Photo"]["Its GNN"] == "+4.00 [+4.00, +4.00] (2)"
    assert rows["Average, interval over seeds"]["Its GNN"] == "+3.00 [+1.76, +4.24]"  # ± 4.303 / √3 / 2
    assert rows["Average, interval over graphs"]["Its GNN"] == "+3.00 [-9.71, +15.71]"  # ± 12.706


def test_denoising_scores_the_expert_and_not_the_mixture():
    inside = {"rounds": 12, "test": {"confidence": 0.25, "parts": {"1-mlp": 60.0, "2-gcn": 83.0}}}
    records = stand_in("mowst-alone-gcn", [84.0] * 3) + stand_in("mowst-gcn", [99.0] * 3, details=inside)
    assert [*shown("mowst-experts", records)["Actor"].values()] == [
        "0.25 ± 0.00", "12", "60.0 ± 0.0", "83.0 ± 0.0", "-1.00 [-1.00, -1.00]"
    ]  # fmt: skip


def test_table3_marks_published_counts():
    nodes = {line.label: line.entries[0] for line in table("mowst-table3", []).lines}
    assert [(nodes[g].text, nodes[g].published) for g in ("Actor", "Penn94")] == [
        ("7,600", False), ("41,554", True)
    ]  # fmt: skip


def test_groups_of_nodes():
    records = seeds(groups=True) + seeds("dagcn", tests=RISING, groups=True) + seeds("gat")
    assert shown("dagcn-groups", records, "UC")["GCN"] == {"Cora": "85.0 ± 1.0"}
    ooc = shown("dagcn-groups", records, "OOC")
    assert (ooc["GCN"]["Cora"], ooc["GCN, published"]["Cora"]) == ("72.0 ± 1.0", "73.95 ± 1.1")
    assert "GAT" not in ooc and "--groups" in table("dagcn-groups", records).key([])
    assert [row["GCN on OOC nodes"] for row in shown("dagcn-gains", records).values()] == [TWO, "+5.31"]
    assert [row["Cora"][:2] for row in shown("dagcn-theorem1", records).values()] == ["96", "41"]


def test_variants_are_set_against_the_full_method_on_their_own_seeds():
    records = seeds("dagcn", tests=[10.0, 20.0, 90.0]) + seeds(
        "dagcn", tests=[9.0, 19.0], changed={"rng": False}
    )
    records += seeds(
        "dagcn", tests=[12.0, 22.0], changed={"virtual": "dense", "draws": 0, "fit_weight": False}
    )
    records += seeds("dagcn", tests=[30.0, 30.0], changed={"tau": 0.1})
    assert shown("dagcn-ablation", records, "Minus DaGCN")["w/o RNG"]["Cora"].startswith("-1.00 [-1.00")
    theirs = shown("dagcn-exact", records)["Authors' form"]
    assert (theirs["Test"], theirs["Minus our default"]) == ("17.0 ± 7.1", "+2.00 [+2.00, +2.00]")
    assert [row["Test"][:2] for row in shown("dagcn-sensitivity", records).values()] == ["30", "15"]


def test_an_ablation_under_other_settings_does_not_count():
    usual = {"erl": True, "vng": True, "rng": True, "beta": 1.3}
    records = seeds("dagcn", settings=usual) + seeds("dagcn", changed={"rng": False}, preset="tuned")
    records += seeds("dagcn", changed={"erl": False}, settings=usual | {"erl": False})
    records += seeds("dagcn", changed={"vng": False}, settings=usual | {"vng": False, "beta": 1})
    assert [*shown("dagcn-ablation", records, "Minus DaGCN")] == ["w/o ERL"]
    assert "other settings than the full method (Cora)" in table("dagcn-ablation", records).key()


def test_a_shared_gpus_time_is_not_set_beside_a_cpus():
    seconds = table("dagcn-cost", seeds() + seeds("gcn", "photo", device="cuda")).rows[0].entries
    assert [getattr(entry, "text", entry) for entry in seconds if entry] == ["13.0", "GPU"]


def test_attacked_graphs_are_compared_like_with_like():
    records = attacked("dagcn", "prognn:0.2", dataset="citeseer-lcc") + attacked(
        "mlp", dataset="citeseer-lcc"
    )
    records += attacked("dagcn", "dagcn:0.2", plus(-9), "citeseer-lcc")
    rows = shown("dagcn-attack", records)
    columns = ("20 %", "20 %, DaGCN's")
    assert [rows["DaGCN"][at] for at in columns] == ["81.0 ± 1.0", "72.0 ± 1.0"]
    assert [rows["DaGCN, published"][at] for at in columns] == ["", "67.42"]
    assert [rows["Pro-GNN, published"][at] for at in columns] == ["70.02", ""]
    assert set(rows["MLP"].values()) == {"81.0 ± 1.0"}


def test_our_metattack_is_set_beside_pro_gnns():
    records = attacked("gcn", "prognn:0.2", plus(-20)) + attacked("gcn", "meta-self:0.2", plus(-25))
    assert shown("attack-own", records)["our Meta-Self"]["Against Pro-GNN's"].startswith("-5.00")


def test_runs_on_two_versions_of_a_list_of_flips_are_not_paired():
    gcn = Runs.of(attacked("gcn", "dice:0.2"))
    assert stats.paired(Runs.of(attacked("dagcn", "dice:0.2")), gcn).pairs == 3
    assert stats.paired(Runs.of(attacked("dagcn", "dice:0.2", task="a newer list")), gcn).pairs == 0


def test_weights_under_attack_are_shares():
    details = {"test": {"dsknn_weight_2": 0.9, "graph_weight_2": 0.6}}
    assert shown("attack-routing", attacked("dagcn", "prognn:0.25", details=details)) == {
        "DaGCN: DSKNN's share, layer 2": {"25 %": "0.60 ± 0.00"}
    }


def test_the_tables_beyond_the_papers_need_a_run_of_ours():
    records = seeds() + seeds("dagcn") + attacked("gcn", "prognn:0.2")
    assert not any(table(name, records) for name in TABLES if name.startswith("beyond"))
    records += seeds("mowst-held-out-dagcn", tests=RISING, changed={"gate_signals": True})
    assert shown("beyond-cascade", records)["Cascade"] == {"Cora": "83.0 ± 2.0"}


def test_tutors_ablations():
    full = {"beta": 0.5, "momentum": 0.9, "balance": 0.0}
    records = seeds("tutor", preset="tuned", settings=full)
    records += seeds(
        "tutor", tests=RISING, preset="tuned", changed={"beta": 0.0}, settings=full | {"beta": 0.0}
    )
    records += seeds(
        "tutor", preset="tuned", changed={"momentum": 0.0}, settings={"momentum": 0.0, "beta": 9}
    )
    assert shown("beyond-ablation", records) == {"beta = 0": {"Cora": TWO}}


def test_default_settings_show_whether_mowsts_gate_is_shut():
    default = {"preset": "general", "tag": "defaults"}
    records = seeds(**default) + seeds(
        "mowst-gcn", tests=RISING, details={"test": {"confidence": 0.001}}, **default
    )
    assert shown("beyond-defaults", records) == {
        "Cora": {"GCN": "81.0 ± 1.0", "Mowst (GCN)": TWO, "Mowst's confidence": "0.001"}
    }


def test_an_edit_is_set_against_the_nearest_untagged_run_on_their_common_seeds():
    records = seeds(tests=[*BASE, 0.0]) + seeds(changed={"lr": 1.0}) + seeds("gat") + seeds(tag="quick")
    (row,) = shown("edits", records + seeds(tests=RISING, tag="wide", changed={"hidden": 64})).values()
    assert (row["Edit"], row["Baseline"]) == ("GCN, released --hidden 64", "GCN, released")
    assert (row["Before"], row["After"]) == ("81.00 ± 1.00", "83.00 ± 2.00")
    assert row["Test gain"] == TWO


def test_with_a_rare_class_the_runs_own_metric_is_shown():
    def rare(score, **more):
        settings = {"metric": "balanced-accuracy"}
        return seeds("gcn", "mine", [98.8] * 3, settings=settings, val_score=score, test_score=score, **more)

    records = rare(50.0) + rare(70.0, tag="edit")
    assert shown("accuracy", records)["GCN"]["Metric on test"] == "50.00 ± 0.00"
    assert shown("edits", records)["edit"]["Test gain"].startswith("+20.00")
    (ax,) = plots.accuracy(cells.arrange(records)).axes
    assert list(ax.lines[0].get_xdata()) == [50] and "balanced" in ax.get_xlabel()
