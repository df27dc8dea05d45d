"""Which records are averaged together, and the statistics on them."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from invented import record, seeds
from scipy.stats import ttest_ind, ttest_rel

from common import fingerprint, published
from common.files import ROOT
from reports import cells, measures, names, stats


def only(records):
    (cell,) = cells.arrange(records).tested
    return cell


@pytest.mark.parametrize(
    "other",
    [{"method": "gat"}, {"dataset": "citeseer"}, {"graph": "ffff"}, {"split": "fractional"}, {"tag": "wide"},
     {"perturb": "prognn:0.2"}, {"preset": "tuned"}, {"changed": {"hidden": 4}}, {"own": True},
     {"tuned_file": "tuned/mine.json"}, {"settings": {"oversample": True}}],
)  # fmt: skip
def test_what_makes_another_cell(other):
    results = cells.arrange(seeds() + seeds(**other))
    assert [len(cell) for cell in results.tested] == [3, 3] and not results.superseded


@pytest.mark.parametrize("edit", [{"code": "edited"}, {"settings": {"tau": 4}}, {"task": "another file"}])
def test_newer_code_settings_or_split_are_never_averaged_with_older(edit):
    old = seeds(task="one split for all seeds")
    records = old + seeds(tests=[50.0], **{"task": "one split for all seeds"} | edit)
    random.Random(0).shuffle(records)
    results = cells.arrange(records)
    assert [cell.values() for cell in results.tested] == [[50]]
    assert [cell.values() for cell in results.superseded] == [[80, 81, 82]]


@pytest.mark.parametrize(("method", "script"), [("gcn", "train_baseline"), ("dagcn", "train_dagcn")])
def test_after_an_edit_is_undone_the_records_of_todays_code_are_current_again(method, script):
    today = fingerprint.of_run(ROOT / f"{script}.py", record()["settings"])
    results = cells.arrange(seeds(method, code=today) + seeds(method, tests=[9.0], code="edited"))
    assert [cell.values() for cell in (*results.tested, *results.superseded)] == [[80, 81, 82], [9]]


def test_a_setting_that_was_added_later_does_not_part_the_seeds_of_unchanged_code():
    later = record(seed=3, settings=record()["settings"] | {"new": 1})
    assert len(only([*seeds(), later])) == 4


def test_the_frame_has_a_row_a_run_and_a_column_a_path():
    frame = cells.arrange(seeds(groups=True) + seeds("gat", tests=[50.0])).frame
    assert frame.groupby("method")["test_acc"].mean().to_dict() == {"gat": 50, "gcn": 81}
    assert frame[measures.UC].dropna().tolist() == [84, 85, 86]


def test_a_seed_counts_once_and_keeps_its_groups():
    cell = only(seeds(groups=True) + seeds(tests=[80.0, 81.0, 82.0, 83.0]))
    assert cell.values() == [80, 81, 82, 83]
    assert cell.values("details.test.groups.uc.acc") == [85, 86, 87]


def test_design_runs_neither_join_nor_supersede_tested_ones():
    results = cells.arrange(seeds() + seeds(tests=[None], code="edited") + seeds("ooc", tests=[None]))
    assert results.frame.groupby("state").size().to_dict() == {"tested": 3, "design": 1, "ooc": 1}


def test_published_figures_belong_to_the_named_graph_under_its_usual_split():
    assert measures.published_figure(only(seeds())) == "81.5 ± 0.82"
    assert measures.published_figure(only(seeds("dagcn", changed={"rng": False}))) == "83.6 ± 0.46"
    assert measures.published_figure(only(seeds("dagcn", "photo", changed={"rng": False}))) is None
    assert measures.published_figure(only(seeds("gcn", "cora-lcc", perturb="prognn:0.2"))) == "59.56"
    for other in (
        {"own": True},
        {"split": "fractional"},
        {"perturb": "mine.csv"},
        {"settings": {"oversample": True}},
    ):
        assert measures.published_figure(only(seeds(**other))) is None


def test_every_published_row_fills_its_columns_with_figures():
    for table in published.tables().values():
        for row in table["rows"].values():
            assert len(row) == len(table["columns"])
            assert all(published.mean_sd(text)[0] > 0 or text in ("", "out of memory") for text in row)


def test_names_and_flags():
    cell = only(seeds("mowst-star-mlp+sgc+gcn", changed={"vng": False, "weight_decay": 0.1, "detach": True}))
    assert (cell.name, cell.flags) == ("Mowst* (MLP+SGC+GCN)", "--detach --no-vng --weight-decay 0.1")


@pytest.mark.parametrize(
    ("method", "name"),
    [("mowst-alone-sage", "GraphSAGE, trained as long"), ("mowst-average-gcn", "Mean of MLP and GCN"),
     ("mowst-average-mlp+sgc+gcn", "Mean of MLP, SGC and GCN"), ("mowst-moe-gcn", "Mowst (GraphMoE-GCN)"),
     ("mowst-held-out-dagcn", "Mowst, held-out gate (DaGCN)")],
)  # fmt: skip
def test_only_a_gated_method_is_called_mowst(method, name):
    assert names.method_name(method) == name


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 1000)), min_size=2, max_size=12))
def test_paired_interval_is_scipys(pairs):
    a, b = ([value / 10 for value in side] for side in zip(*pairs, strict=True))
    gap = stats.paired(only(seeds(tests=a)), only(seeds(tests=b)))
    if len({x - y for x, y in pairs}) > 1:
        expected = ttest_rel(a, b).confidence_interval(0.95)
        assert (gap.low, gap.high) == pytest.approx(tuple(expected), abs=1e-6)
        assert gap.p_value == pytest.approx(ttest_rel(a, b).pvalue, abs=1e-6)
    else:
        assert gap.margin == pytest.approx(0, abs=1e-6)


def test_only_the_same_graph_split_and_seed_are_paired():
    base = only(seeds())
    other = only([record(seed=1, test=84.0), record(seed=2, task="another split"), record(seed=7)])
    assert stats.paired(other, base).text() == "+3.00 [no interval]"
    assert stats.paired(only(seeds(graph="ffff")), base).pairs == 0


def test_one_seed_has_no_deviation():
    assert [stats.spread(values) for values in ([80], [80, 82])] == ["80.00", "81.00 ± 1.41"]


def test_an_average_has_welchs_interval():
    a, b = [1.0, 2.5, 2.0, 4.0, 0.5], [9.0, -3.0, 1.0]
    mean = stats.average(map(stats.difference, (a, b)))
    twice = ttest_ind(a, [-gap for gap in b], equal_var=False).confidence_interval(0.95)
    assert (2 * mean.low, 2 * mean.high) == pytest.approx(tuple(twice))


def test_holms_correction():
    # In order: 0.005 x 4, 0.01 x 3, 0.03 x 2, and 0.04 x 1, which may not fall below the one before.
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert stats.holm([0.9, 0.6]) == [1, 1]
