"""The claims and their verdicts: as claims.md, as a table for CSV, and as the report's opening screen."""

import math
from collections import defaultdict
from collections.abc import Sequence

from common.missing import Reason
from common.runs import grouped
from reports.markup import Markdown, blocks, escape, italic, section, table
from reports.table import Row, Table, explained, interval, number
from reports.verdicts import GAIN, REVERSED, RULE, UNTESTED, VERDICTS, Claim, judge

PARTS = {"D": "DaGCN", "M": "Mowst", "O": "Ours"}  # by the first letter of their claims' numbers
ABOUT = {
    "DaGCN": "Our source is the authors' talk and code, not the full paper. DaGCN has its released settings, "
    "with low-rank virtual neighbours, a weight on the entropy-reduction loss and binarised words.",
    "Mowst": "Our runs on six smaller stand-in graphs say whether a claim carries over to them, not whether "
    "the paper's figures are right. Mowst(*) is whichever of Mowst and Mowst* is better on validation.",
    "Ours": "Auto, Tutor, the cascade and the held-out gate are our designs, in neither paper.",
}


def by_part(claims: Sequence[Claim]) -> dict[str, list[Claim]]:
    return grouped(claims, lambda claim: PARTS[claim.number[0]])


def wording(claim: Claim) -> Markdown:
    """The claim with its range, what is measured, and how our test departs from the paper's."""
    ends = zip(("above", "below"), claim.within, strict=True)
    within = " and ".join(f"{side} {end:g}" for side, end in ends if math.isfinite(end))
    text = claim.text if claim.within == GAIN else f"{claim.text} ({within})"
    said = escape(". ".join(filter(None, [text, claim.effect])))
    return Markdown(f"{said}. {italic(claim.scope[0].upper() + claim.scope[1:])}" if claim.scope else said)


def exceptions(claim: Claim, reasons: Sequence[Reason]) -> str:
    """The graphs whose own verdict is not the claim's; or why the claim is untested."""
    if not (run := [part for part in claim.parts if part.ours.pairs]):
        return explained(claim.overall.missing, reasons).removeprefix("; ")
    if all(part.excluded_because for part in run):
        return "; ".join(f"{part.where}: {part.excluded_because}" for part in run)
    effects = defaultdict(list)
    for part in run if len(claim.parts) > 1 else ():
        verdict = judge(part, claim.within)
        word = verdict.remark if verdict == REVERSED and claim.within == GAIN else verdict.word
        if word != claim.verdict.word:
            effects[word].append(f"{part.where.replace(',', ' at')} {part.ours.mean:+z.1f}")
    return "; ".join(f"{word}: {', '.join(parts)}" for word, parts in effects.items()) or claim.overall.note


def page(claims: Sequence[Claim], reasons: Sequence[Reason] = (), remark: str = "") -> str:
    def row(claim: Claim) -> list[str]:
        overall = claim.overall
        theirs = italic("" if math.isnan(overall.published) else f"{overall.published:+z.2f}")
        ours = f"{overall.ours.text()} on {overall.where}" if overall.ours.pairs else ""
        return [claim.number, wording(claim), theirs, ours, str(claim.verdict), exceptions(claim, reasons)]

    header = ["No.", "Claim", "Published", "Ours [95 % interval]", "Verdict", "Graphs that differ"]
    parts = by_part(claims)
    return blocks(
        "# Claims",
        "Written by `report.py` from the records in this folder. Effects are in points of test accuracy, "
        "unless a claim says otherwise. A caveat on our test is in italics. [claims.csv](tables/claims.csv) "
        "has each graph's interval, and why a verdict is withheld or a graph left out.",
        remark,
        *(section(f"## {part}", escape(ABOUT[part]), table(header, map(row, parts[part]))) for part in parts),
        "## The rule",
        RULE,
    )


def findings(claims: Sequence[Claim]) -> Table:
    """Each claim's effect overall, and on each graph."""
    rows = []
    for claim in claims:
        judged = [("Overall", claim.overall, claim.verdict)]
        if len(claim.parts) > 1:
            judged += [(part.where, part, judge(part, claim.within)) for part in claim.parts]
        for where, part, verdict in judged:
            effect = interval(part.ours) if part.ours.pairs else None
            entries = [number(part.published, "+.2f", published=True), effect, verdict.word, verdict.remark]
            rows.append(Row(where, [claim.text, *entries, part.note], claim.number))
    header = ["On", "Claim", "Published", "Ours", "Verdict", "Remark", "Note"]
    return Table(header, rows, groups="No.", listing=True)


def summary(claims: Sequence[Claim]) -> str:
    """For each part with runs, its main claims by verdict."""
    parts = []
    for part, members in by_part(claims).items():
        verdicts, lines = grouped(members, key=lambda claim: claim.verdict.word), []
        for word in filter(verdicts.get, VERDICTS):
            headlines = [claim for claim in verdicts[word] if claim.headline] or verdicts[word][:1]
            main = [escape(claim.text) + "‡" * bool(claim.scope) for claim in headlines]
            if rest := len(verdicts[word]) - len(main):
                main.append(f"{rest} more")
            lines.append(f"- **{word.capitalize()}:** {'; '.join(main)}.")
        tested = [claim for claim in members if claim.verdict.word != UNTESTED]
        about: str = escape(ABOUT[part])
        if part == "Mowst" and all(claim.scope for claim in tested):
            about = f"**No claim is tested on the paper's own graphs.** {about}"
        if tested:
            parts += [f"**[{part}](claims.md#{part.lower()}):** {about}", "\n".join(lines)]
    key = "Mixed: true on some graphs, and reversed on others. ‡: with a caveat, which the ledger gives."
    return section("## In short", key, *parts)
