"""FOLDER/claims.md: each empirical claim of both papers, and ours, with a verdict from its records."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.missing import Reason
from reports import claims_beyond, claims_dagcn, claims_mowst
from reports.cells import Results, grouped
from reports.claims_rule import GAIN, NOT_RUN, RULE, VERDICTS, Claim, Finding
from reports.markup import blocks, escape, folded, italic, section, table
from reports.missing import explained

ABOUT = {"DaGCN": claims_dagcn.ABOUT, "Mowst": claims_mowst.ABOUT, "Ours": claims_beyond.ABOUT}
FIGURES = ["Published", "Ours [95 % interval]", "Pairs", "Verdict"]

Ledger = dict[str, list[Claim]]  # by paper, then ours


def measure(results: Results, folder: Path) -> Ledger:
    return {
        "DaGCN": [*claims_dagcn.claims(results)],
        "Mowst": [*claims_mowst.claims(results, folder / "bench")],
        "Ours": [*claims_beyond.claims(results)],
    }


def title(claim: Claim) -> str:
    ends = zip(("above", "below"), claim.within, strict=True)
    within = " and ".join(f"{side} {end:g}" for side, end in ends if math.isfinite(end))
    return claim.text if claim.within == GAIN else f"{claim.text} ({within})"


def figures(claim: Claim, one: Finding) -> list[str]:
    theirs = italic("" if one.published is None else f"{one.published:+z.2f}")
    if not one.ours:
        return [theirs, "", "", str(claim.verdict(one))]
    ours = f"{one.ours.text()} †" if one.fixed else one.ours.text()
    return [theirs, ours, str(one.ours.pairs), str(claim.verdict(one))]


def by_graph(claim: Claim) -> str:
    """An average can hide a graph that goes the other way."""
    effects = [
        (claim.verdict(one).word, f"{one.where} {one.ours.mean:+z.1f}") for one in claim.parts if one.ours
    ]
    found = grouped(effects, key=lambda effect: effect[0])
    return "; ".join(
        f"{word}: {', '.join(text for _, text in found[word])}" for word in VERDICTS if word in found
    )


def not_run(parts: Sequence[Finding], reasons: Sequence[Reason]) -> str:
    if not (absent := [one for one in parts if not one.ours]):
        return ""
    said = f"Not run: {', '.join(one.where for one in absent)}."
    why = explained((one.absent for one in absent), reasons)
    return escape(f"{said} Known reasons: {why}." if why else said)


def counts(ledger: Ledger) -> str:
    words = {paper: Counter(c.verdict(c.overall).word for c in claims) for paper, claims in ledger.items()}
    rows = [[paper, found.total(), *(found[word] for word in VERDICTS)] for paper, found in words.items()]
    return table(["Paper", "Claims and tests", *(word.capitalize() for word in VERDICTS)], rows)


def paper_sections(paper: str, claims: list[Claim], reasons: Sequence[Reason]) -> Iterator[str]:
    rows, left, details = [], [], []
    for n, claim in enumerate(claims, 1):
        number, overall = f"{paper[0]}{n}", claim.overall
        if claim.verdict(overall).word == NOT_RUN:
            left.append([number, title(claim), explained((one.absent for one in claim.parts), reasons)])
            continue
        said = by_graph(claim) if claim.parts[1:] else overall.note
        rows.append([number, title(claim), overall.where, *figures(claim, overall), said])
        parts = [[one.where, *figures(claim, one), one.note] for one in claim.parts if one.ours]
        if not parts:
            rows[-1][-1] = claim.measure
        heading, effect = f"### {number}. {escape(title(claim))}", escape(f"The effect: {claim.measure}.")
        details.append(
            section(heading, effect, table(["On", *FIGURES, "Note"], parts), not_run(claim.parts, reasons))
        )
    yield section(
        f"## {paper}",
        ABOUT[paper],
        table(["No.", "Claim", "On", *FIGURES, "By graph, or the reason"], rows),
        folded(f"Not run: {len(left)} more", table(["No.", "Claim", "Why"], left)) if left else "",
    )
    yield section(f"## {paper}, claim by claim", "", *details)


def page(ledger: Ledger, reasons: Sequence[Reason], remark: str = "") -> str:
    return blocks(
        "# Claims",
        "Written by `report.py` from the records in this folder. Effects are in percentage points, of test "
        "accuracy unless said otherwise. Those in italics are computed from the papers' published figures.",
        remark,
        counts(ledger),
        "## The rule",
        RULE,
        "A claim on several graphs is judged on their average, which weighs them equally and holds for those "
        'graphs alone. A graph with a single pair stays out of it. A claim of "never" is judged on its '
        "worst graph. Intervals are not widened for the number of claims, so about one in twenty will miss "
        "its effect.",
        "† On a graph with one fixed split, the interval covers the seeds alone. Another choice of training "
        "and test nodes could give another verdict.",
        *(part for paper, claims in ledger.items() for part in paper_sections(paper, claims, reasons)),
    )
