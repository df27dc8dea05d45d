"""The verdict rule and the ledger of claims, on invented records."""

import json
import math
from dataclasses import replace

import pytest
from invented import RISING, TABLE1, attacked, plus, record, rows, seeds, stand_in, store

import report
from common import published
from common.errors import UserError
from reports import cells, claims, ledger, table_files
from reports.stats import Difference
from reports.verdicts import Finding, Side, judge

CITATION = ("cora", "citeseer", "pubmed")
SEVEN = (*CITATION, "computers", "photo", "physics", "cs")


def as_published(method, graphs=SEVEN, gain=0.0):
    """About its published mean on each graph, plus `gain`."""
    means = {graph: published.mean_sd(published.accuracy(method, graph))[0] + gain for graph in graphs}
    return [
        run for graph, mean in means.items() for run in seeds(method, graph, [mean - 0.1, mean, mean + 0.1])
    ]


@pytest.fixture
def claim(tmp_path):
    return lambda number, records: claims.measure(number, cells.arrange(records), tmp_path)


def finding(low, high, published=math.nan, shortfalls=(0, 0)):
    sides = Side("method", shortfalls[0]), Side("baseline", shortfalls[1])
    return Finding(
        "", published=published, sides=sides, pooled=Difference(5, (low + high) / 2, (high - low) / 2)
    )


@pytest.mark.parametrize(
    ("low", "high", "theirs", "expected"),
    [(0.1, 3, 2, "holds"), (5, 6, 2, "holds"), (0.1, 1.9, 2, "holds, but smaller"),
     (-1, 1.9, 2, "does not hold"), (-1, 2, 2, "inconclusive"), (0, 3, 2, "inconclusive"),
     (-3, -1, 2, "does not hold, reversed"),
     (0, 0, math.nan, "does not hold"), (0.1, 0.2, math.nan, "holds"), (-1, 0.4, math.nan, "does not hold"),
     (-1, 0.6, math.nan, "inconclusive"), (-1, 0.4, -3, "does not hold")],
)  # fmt: skip
def test_the_rule_for_a_gain(low, high, theirs, expected):
    assert str(judge(finding(low, high, theirs))) == expected


def test_the_rule_for_a_range():
    words = [judge(finding(*ends), (-2, 2)).word for ends in ((-1, 0.2), (1, 3), (3, 4), (-4, -3))]
    assert words == ["holds", "inconclusive", "does not hold", "does not hold"]


@pytest.mark.parametrize(
    ("shortfalls", "gain", "loss"),
    [((0.4, 0.4), "holds", "does not hold"), ((0, 2), "inconclusive", "does not hold"),
     ((2, 0), "holds", "inconclusive"), ((2, 1), "holds", "inconclusive"),
     ((1, 2), "inconclusive", "does not hold")],
)  # fmt: skip
def test_no_verdict_goes_against_the_side_that_we_reproduce_worse(shortfalls, gain, loss):
    assert [judge(finding(*ends, shortfalls=shortfalls)).word for ends in ((1, 2), (-2, -1))] == [gain, loss]


def test_one_pair_decides_nothing():
    assert judge(Finding("", pooled=Difference(1, 9, math.inf))).word == "inconclusive"
    assert judge(Finding("", pooled=Difference(1, 0, math.inf)), (-math.inf, 25)).word == "inconclusive"


def test_without_runs_nothing_is_decided(tmp_path):
    store(tmp_path, seeds(dataset="mine"))
    (tmp_path / "missing.toml").write_text('format = 1\n[[missing]]\nreason = "no <b>time</b>"')
    report.main([str(tmp_path), "--claims"])
    text = (tmp_path / "claims.md").read_text(encoding="utf-8")
    assert {row["Verdict"] for part in ledger.ABOUT for row in rows(text, part)} == {"untested"}
    assert rows(text, "DaGCN")[0]["Graphs that differ"].startswith("no &lt;b&gt;time&lt;/b&gt; (Cora")
    assert not (tmp_path / "report.md").exists()


def test_a_claim_holds_so_far_until_all_its_graphs_are_run(claim):
    records = as_published("gcn") + as_published("dagcn", SEVEN[:-1], 1)
    partial = claim(
        "D1", records + seeds("dagcn", "cs", settings={"floor": 0.2}) + seeds("dagcn", "cs", tag="x")
    )
    assert (partial.overall.where, str(partial.verdict)) == ("6 graphs", "holds, so far")
    assert (partial.overall.published, partial.overall.ours.mean) == pytest.approx((2.5, 3.5))
    assert str(claim("D1", records + as_published("dagcn", ["cs"], 1)).verdict) == "holds"


def test_our_own_shortfall_decides_nothing_either_way(claim):
    def verdict(gcn, dagcn):
        return str(claim("D1", as_published("gcn", gain=gcn) + as_published("dagcn", gain=dagcn)).verdict)

    assert verdict(-5, 0) == "inconclusive, as our GCN is 5.0 below its published mean"
    assert verdict(0, -5) == "inconclusive, as our DaGCN is 5.0 below its published mean"
    assert verdict(5, 0) == "does not hold, reversed"  # a fair negative result stays


def test_an_average_never_hides_a_reversal(claim):
    records = as_published("dagcn") + as_published("gcn", SEVEN[1:]) + as_published("gcn", ["cora"], 4)
    mixed = claim("D1", records)
    assert mixed.overall.ours.low > 0 and mixed.verdict.word == "mixed"
    assert ledger.exceptions(mixed, []).startswith("reversed: Cora -0.7; holds: Citeseer +4.4")
    assert "- **Mixed:** DaGCN beats GCN." in ledger.summary([mixed])
    minor = replace(mixed, headline=False)  # a verdict without a main claim still names one
    assert "- **Mixed:** DaGCN beats GCN; 1 more." in ledger.summary([minor, minor])


def test_a_graph_with_one_pair_stays_out_of_the_average(claim):
    records = (
        seeds() + seeds("dagcn", tests=RISING) + seeds("gcn", "citeseer") + seeds("dagcn", "citeseer", [99.0])
    )
    overall = claim("D1", records).overall
    assert (overall.where, overall.ours.text(), round(overall.published, 2)) == (
        "Cora",
        "+2.00 [-0.48, +4.48]",
        3.3,
    )


@pytest.mark.parametrize(("collapsed", "gain"), [(1, 1), (2, (3 * 1 + 2 * 64) / 5)])
def test_no_verdict_rests_on_one_collapsed_seed(claim, collapsed, gain):
    without = seeds("dagcn", tests=[80.0] * 5, changed={"rng": False})
    for run in without[:collapsed]:
        run |= {"test_acc": 17.0, "val_acc": 21.0}
    cora = claim("D19", seeds("dagcn", tests=[81.0] * 5) + without).parts[0]
    assert cora.ours.mean == pytest.approx(gain)
    assert cora.note.startswith("with a collapsed seed, +13.60") == (collapsed == 1)


def test_the_best_baseline_is_chosen_on_test_on_both_sides(claim):
    records = seeds("dagcn", tests=plus(6)) + seeds("gat", tests=plus(8), val_acc=60)
    records += seeds("appnp", tests=plus(3)[:2], val_acc=61) + [record("appnp", seed=7, test=99.0)]
    cora = claim("D2", records + seeds("wgcn", tests=plus(9))).parts[0]
    assert (cora.ours.mean, cora.published, cora.note) == (-2, pytest.approx(84.8 - 84.4), "against GAT")


def test_the_controls_are_the_tuned_cells(claim):
    records = seeds() + seeds("dagcn", tests=plus(3)) + seeds("gcn-erl", preset="general")
    assert [claim(number, records).verdict.word for number in ("D3", "D4")] == ["untested"] * 2
    records += seeds(tests=plus(1), preset="tuned") + seeds("gcn-erl", tests=plus(4), preset="tuned")
    assert [claim(number, records).overall.ours.mean for number in ("D3", "D4")] == [2, -1]


def assert_effects(records, wanted):
    """`wanted` has our effect and the published one, by claim."""
    results = cells.arrange(records)
    for number, figures in wanted.items():
        overall = claims.measure(number, results, None).overall
        assert (overall.ours.mean, overall.published) == pytest.approx(figures, abs=0.005, nan_ok=True), (
            number
        )


def test_claims_on_groups_of_nodes(claim):
    dagcn = seeds("dagcn", tests=plus(1), groups=True)
    for run in dagcn:
        run["details"]["test"]["groups"]["ooc_released"] |= {"acc": run["test_acc"], "dsknn_weight_2": 0.9}
        run["details"]["curve"]["val_loss"] = [2, 0.35, 0.5]
    wanted = {"D6": (13, 87.01 - 73.95), "D14": (9, (79.26 - 73.95) - (87.70 - 87.01)),
              "D15": (1, 87.70 - 87.01), "D16": (50 - 40, math.nan), "D17": (50, math.nan),
              "D12": (55, math.nan)}  # fmt: skip
    assert_effects(seeds(groups=True) + dagcn, wanted)
    assert "--groups" in ledger.exceptions(claim("D14", seeds() + dagcn), [])


def test_claims_on_counts_and_theorem_2():
    counts = {"original": 600, "dsknn": 550, "combined": 900}
    details = {
        "labels": 20,
        "counts": {"released": {graph: {"uc_test": count} for graph, count in counts.items()}},
        "by_degree": {"nodes": [2, 4, 4, 10], "ooc": [2, 3, 1, 1]},
        "by_distance": {"nodes": [10, 10, 10, 10], "ooc": [1, 3, 5, 10]},
        "theorem2": {"labels": [10, 20], "formula": [0.9, 0.6], "random_graph": [0.1, 0.59]},
    }
    wanted = {"D5": (40, 36.7), "D9": (-5, 2.7), "D10": (30, 20), "D7": (50, math.nan), "D8": (30, math.nan),
              "D13": (1, math.nan)}  # fmt: skip
    assert_effects(seeds("ooc", "cora", [None] * 2, details=details), wanted)


def test_ablations_and_sweeps():
    records = seeds("dagcn")
    for part, drop, val in (("vng", 1, 60), ("rng", 5, 50), ("erl", 2, 70)):
        records += seeds("dagcn", tests=plus(-drop), changed={part: False}, val_acc=val)
    for name, drops in {"tau": {0.1: 6, 0.7: 2}, "beta": {4: 40, 2: 0.5, 0.5: 7}}.items():
        for value, drop in drops.items():
            records += seeds("dagcn", tests=plus(-drop), changed={name: value}, val_acc=60 - value)
    wanted = {
        "D18": (1, 0.6),
        "D19": (5, 1.2),
        "D21": (4, 0.4),
        "D22": (5, math.nan),
        "D23": (-0.5, math.nan),
    }
    assert_effects(records, wanted)


def test_a_seed_counts_once_over_the_rates_of_attack(claim):
    def under(perturb, **gains):
        return [run for m in gains for run in attacked(m, perturb, plus(gains[m]), "citeseer-lcc")]

    records = under("prognn:0.05", gcn=-4, dagcn=0) + under("prognn:0.1", gcn=-8, dagcn=0)
    records += under("prognn:0.2", gcn=-20, dagcn=-9)  # the published figures there are on different graphs
    overall = claim("D24", records).overall
    assert (overall.ours.mean, overall.ours.pairs) == (6, 3)
    assert overall.published == pytest.approx((74.80 - 70.88 + 72.96 - 67.55) / 2)


@pytest.mark.parametrize(
    ("confidence", "rounds", "word"),
    [(0.05, 12, "does not hold"), (0.3, 12, "untested"), (0.05, 3, "untested")],
)
def test_denoising_is_judged_only_where_the_paper_claims_it(claim, confidence, rounds, word):
    inside = {"rounds": rounds, "test": {"confidence": confidence, "parts": {"2-gcn": 70.0}}}
    denoising = claim("M17", stand_in("mowst-gcn", plus(9), details=inside) + stand_in("mowst-alone-gcn"))
    assert (denoising.parts[-1].ours.mean, denoising.verdict.word) == (-11, word)
    assert ("the MLP gives 30 % of the answer" in ledger.exceptions(denoising, [])) == (confidence == 0.3)


def test_mowsts_claims(claim):
    records = stand_in("mowst-gcn", plus(9), val_acc=60) + stand_in("mowst-star-gcn", plus(8), val_acc=61)
    for gain, method in enumerate(
        ["gcn", "moe-gcn", "mowst-alone-gcn", "mowst-average-gcn", "mowst-joint-gcn"]
    ):
        records += stand_in(method, plus(gain))
    assert claim("M2", records).verdict.word == "untested"  # stand-in graphs never decide it
    settings = table_files.ours("mowst-figure1").cell("Weak-strong", "Pubmed").settings
    figure = {"preset": "released", "tag": "figure", "changed": settings}
    for method, gain, scores in (
        ("mowst-star-gcn", 3, [50, 60, 59]),
        ("mowst-star-gcn+gcn", 0, [50, 40, 70]),
    ):
        records += stand_in(method, plus(gain), "pubmed", details={"curve": {"val_score": scores}}, **figure)
    records += seeds("gcn", "penn94", preset="tuned", tuned_file="paper-grid/tuned/any.json")
    records += seeds("mowst-gcn", "penn94", plus(2))
    wanted = {"M1": (8, 1.0), "M2": (2, 1.02), "M3": (7, 1.28), "M4": (6, math.nan), "M5": (5, math.nan),
              "M13": (5, 0.65), "M15": (3, math.nan), "M16": (9, math.nan)}  # fmt: skip
    assert_effects(records, wanted)


def test_the_rank_is_set_against_the_baseline_that_validates_best(claim):

    records = [
        run
        for graph in ("pubmed", "photo")
        for n, method in enumerate(TABLE1)
        for run in stand_in(method, [50.0 + n], graph, val_acc=70 + (method == "gat"))
    ]
    overall = claim("M6", records).overall
    assert (overall.where, overall.ours.mean, overall.note) == ("2 graphs", 6, "against GAT")
    assert overall.published == pytest.approx(4.33 - 2, abs=0.01)


def test_the_cost_of_inference_is_the_worst_row_for_all_nodes_of_a_large_graph(claim, tmp_path):
    def row(query, threshold, seconds, edges):
        timed = {"full": {"seconds": [1.0] * 3}, "routed": {"seconds": [seconds] * 3}}
        about = {"graph": "g", "synthetic": True, "edges": edges}
        return about | {"query": query, "threshold": threshold, "contenders": timed}

    cases = {
        "query": [row(None, 1, 9.0, 40_000)],
        "all-nodes": [row(*case, 2_000_000) for case in ((1, 1, 9.0), (None, 0, 0.2), (None, 1, 1.1))],
    }
    (tmp_path / "bench").mkdir()
    for case, timings in cases.items():
        (tmp_path / "bench" / f"{case}.json").write_text(json.dumps({"rows": timings}))
    cost = claim("M20", [])
    assert (cost.overall.ours.mean, cost.verdict.word) == (pytest.approx(10), "holds")
    (tmp_path / "bench" / "query.json").write_text('{"rows": [{}]}')
    with pytest.raises(UserError, match="query.json is damaged"):
        claim("M20", [])


def test_a_default_is_credited_neither_for_batch_norm_nor_for_what_an_mlp_does_alone(claim):
    default = {"preset": "general", "tag": "defaults"}
    records = seeds("gcn", "actor", val_acc=60, **default) + seeds(
        "mlp", "actor", plus(5), val_acc=61, **default
    )
    records += seeds("mowst-gcn", "actor", plus(5), **default) + seeds("gcn", "amherst41", **default)
    records += seeds("mowst-gcn", "amherst41", plus(13), settings={"batch_norm": True}, **default)
    records += seeds("mowst-alone-gcn", "amherst41", plus(13), val_acc=99, **default)
    defaults = claim("O7", records)
    assert (defaults.overall.ours.mean, defaults.verdict.word) == (0, "does not hold")
