"""The README's results, and the committed report, are held to the committed records."""

import json
import re

import pytest
from invented import rows

from common.files import ROOT
from reports import claims, measures, stats

README = (ROOT / "README.md").read_text(encoding="utf-8")
RESULTS = ROOT / "results"


@pytest.fixture(scope="module")
def claim(committed):
    return lambda number: claims.measure(number, committed, RESULTS)


def test_the_table_has_ten_seeds_of_both_methods_and_the_paired_lead(committed, claim):
    grid, leads = committed.grid("dagcn-accuracy"), {part.where: part.ours for part in claim("D2").parts}
    gcn_row, dagcn_row, published_row, lead_row = rows(README, "Results")
    for graph, ours in grid["DaGCN"].items():
        assert len(stats.shared_seeds(ours, grid["GCN"][graph])) == 10
        assert gcn_row[graph] == f"{grid['GCN'][graph].mean():.1f}"
        assert dagcn_row[graph] == f"{ours.mean():.1f}"
        assert published_row[graph] == f"*{measures.published_mean(ours):.1f}*"
        assert lead_row[graph] == f"{leads[graph].mean:+z.1f}"
        assert leads[graph].pairs == 10


def speed_up(case):
    times = json.loads((RESULTS / "bench" / f"{case}.json").read_bytes())["rows"][0]["contenders"]
    return times["pyg-best"]["median"] / times["ours"]["median"]


def test_every_figure_below_the_table_comes_from_the_records(claim):
    def effects(number):
        return [part.ours.mean for part in claim(number).parts if part.ours.pairs]

    over_gcn, shares, over_published = claim("D1").overall, effects("O17"), effects("O16")
    over_best = claim("D2").overall
    worst_for_auto = min(claim("O13").parts, key=lambda part: part.ours.mean)
    sentences = [
        f"gains {over_gcn.ours.mean:.1f} points over GCN (published: {over_gcn.published:.1f})",
        f"by {over_best.ours.mean:.1f} (published: {over_best.published:.1f})",
        "DaGCN averages {:.1f} above GCN, Tutor {:.1f} and Auto {:.1f}".format(
            *(claim(number).overall.ours.mean for number in ("D26", "O18", "O19"))
        ),
        f"it gains {claim('M1').overall.ours.mean:.1f} over GCN",
        f"and {claim('M4').overall.ours.mean:.1f} over a GCN with the same norm",
        f"on {sum(share < 10 for share in shares)} of {len(shares)} small graphs",
        f"averages {claim('O13').overall.ours.mean:.1f} above the best GNN",
        f"is {-worst_for_auto.ours.mean:.1f} below it on {worst_for_auto.where.removesuffix('-filtered')}",
        f"from {-min(over_published):.1f} below to {max(over_published):.1f} above",
        f"averages {-claim('O3').overall.ours.mean:.1f} below GRAND",
        f"Cora is {speed_up('gcn'):.1f} times faster",
        f"size {speed_up('step-gcn'):.1f} times",
    ]
    text = README[README.index("- **DaGCN** gains") : README.index("## Limits")]
    for sentence in sentences:
        assert sentence in text
        text = text.replace(sentence, "")
    assert not re.findall(r"\b\d", text)  # no figure is left unchecked
    verdicts = {"D2": "holds", "M5": "inconclusive", "M6": "inconclusive", "M2": "untested"}
    assert {number: claim(number).verdict.word for number in verdicts} == verdicts


def test_the_number_of_runs_and_their_hours_are_the_records(committed):
    assert committed.effort() in README


def test_the_report_and_the_ledger_are_short_and_their_links_lead_somewhere():
    text = "".join((RESULTS / name).read_text(encoding="utf-8") for name in ("report.md", "claims.md"))
    assert len(text.split()) < 12_000
    assert [link for link in re.findall(r"\]\(([^)#]*)", text) if not (RESULTS / link).is_file()] == []
