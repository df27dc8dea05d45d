"""Measure the claims of paper/claims.toml on a folder's runs.

Most claims are one row of a table file minus another, and need no code. The rest name one of FUNCTIONS.
"""

import json
import math
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import pandas as pd

from common import published
from common.errors import UserError
from common.files import ROOT
from data.catalogue import GRAPHS
from reports import measures, robustness, stats, table_files, tables_beyond, tables_dagcn, tables_mowst
from reports.cells import Results, Runs
from reports.names import graph_name
from reports.table import NO_FIGURE, ablated
from reports.verdicts import GAIN, Claim, Finding, Side, without_collapse

CLAIMS = tomllib.loads((ROOT / "paper" / "claims.toml").read_text(encoding="utf-8"))
EFFECTS: dict[str, Callable[[pd.Series, pd.Series], pd.Series]] = {
    "difference": lambda a, b: a - b,
    "share": lambda a, b: 100 * a / b,
    "saving": lambda a, b: 100 * (1 - a / b),
}
CHOICES = {
    f"{word} on {nodes}": (path, sign)
    for word, sign in (("best", 1), ("worst", -1))
    for nodes, path in (("validation", "val_acc"), ("test", "test_acc"))
}


@dataclass(frozen=True)
class Comparison:
    """How a claim is measured. paper/claims.toml describes the fields."""

    tables: Sequence[str] = ()
    rows: Sequence[str] = ()
    minus: Sequence[str] = ()
    columns: Sequence[str] = ()
    figure: str = "test_acc"
    minus_figure: str = ""
    choose: str = "best on validation"
    compare: str = "difference"
    condition: str = ""
    published: bool | str = False

    def effects(self, read: measures.Read, read_base: measures.Read) -> pd.Series:
        values = measures.measured(self.figure, read)
        if not (self.minus or self.minus_figure):
            return values
        return EFFECTS[self.compare](values, measures.measured(self.minus_figure or self.figure, read_base))

    def published_effect(self, *sides: list[Runs]) -> float:
        """The same effect, from the paper's figures. Among several rows, its test scores choose."""
        _, sign = CHOICES[self.choose]
        chosen = (max(side, key=lambda runs: sign * measures.published_mean(runs)) for side in sides)
        return float(self.effects(*(partial(published_series, runs) for runs in chosen)).iloc[0])

    def paired(self, runs: Runs, base: Runs) -> pd.Series:
        return self.effects(runs.series, base.series).reindex(stats.shared_seeds(runs, base)).dropna()

    def finding(self, where: str, candidates: list[Runs], bases: list[Runs]) -> Finding:
        """The effect in one column, on the runs that both chosen cells have."""
        runs, base = (stats.best(side, *CHOICES[self.choose]) for side in (candidates, bases))
        claimed = self.published_effect(candidates, bases) if self.published is True else math.nan
        missing = [cell for cell in (*candidates, *bases) if cell.missing]
        if (effects := self.paired(without_collapse(runs), without_collapse(base))).empty:
            return Finding(where, effects, claimed, missing=missing or [NO_FIGURE])
        notes = [f"against {base.name}"] * (len(self.minus) > 1)
        if len(whole := self.paired(runs, base)) > len(effects):
            notes.append(f"with a collapsed seed, {stats.difference(whole).text()}")
        sides = side_of(runs), side_of(base) if base is not runs else Side()
        why = CONDITIONS[self.condition](runs, base) if self.condition else ""
        return Finding(where, effects, claimed, sides, missing, why, "; ".join(notes))

    def findings(self, results: Results) -> list[Finding]:
        grid, findings = results.grid(*self.tables), []
        for column in self.columns or grid[self.rows[0]]:
            sides = [[grid[row][column] for row in rows] for rows in (self.rows, self.minus or self.rows)]
            if all(any(runs.cell for runs in side) for side in sides):  # else it is a blank in the table
                findings.append(self.finding(column, *sides))
        if isinstance(self.published, str):
            theirs = replace(self, tables=(self.published,), published=True).findings(results)
            claimed = fmean(finding.published for finding in theirs)
            return [replace(finding, published=claimed) for finding in findings]
        return findings


def published_series(runs: Runs, path: str) -> pd.Series:
    return pd.Series([measures.published_mean(runs, path)])


def side_of(runs: Runs) -> Side:
    shortfall = measures.shortfall(runs)
    return Side(f"{runs.name} {runs.flags}".strip(), 0.0 if math.isnan(shortfall) else shortfall)


# ---- Conditions: why a graph's runs do not count, or nothing if they do ----


def gnn_answers(mixture: Runs, _: Runs) -> str:
    """Mowst's paper claims denoising where the GNN answers almost all nodes, and shows it over ten rounds."""
    if (confidence := mixture.mean(measures.CONFIDENCE)) > 0.1:
        return f"the MLP gives {100 * confidence:.0f} % of the answer"
    return f"it took only {rounds:.1f} rounds" if (rounds := mixture.mean("details.rounds")) < 10 else ""


CONDITIONS: dict[str, Callable[[Runs, Runs], str]] = {
    "the GNN answers": gnn_answers,
    "same settings": lambda runs, base: ablated(runs, base).missing_because,
}


# ---- The claims that are no plain comparison ----


def rank_lead(results: Results, _: Path, row: str) -> list[Finding]:
    """A rank has no value for each seed, so here the pairs are graphs."""
    grid = tables_mowst.ranked_rows(tables_mowst.as_in_table1(results, tables_mowst.STAND_INS))
    rivals = [label for label in grid if not label.startswith("Mowst")]
    theirs = stats.mean_ranks(tables_mowst.published_means())
    claimed = theirs[rivals].min() - theirs[row]
    missing = [runs for cells in grid.values() for runs in cells.values() if runs.missing]
    if (means := tables_mowst.shared_means(grid)).empty:
        return [Finding("", published=claimed, missing=missing)]
    rival = stats.mean_ranks(tables_mowst.shared_means(grid, "val_acc"))[rivals].idxmin()
    ranks = means.rank(ascending=False, method="min")
    lead = ranks.loc[rival] - ranks.loc[row]
    return [Finding(f"{len(lead)} graphs", lead, claimed, missing=missing, note=f"against {rival}")]


def extra_time(path: Path) -> Finding:
    """From a case of bench.py: all nodes at once, at the threshold that sends the most of them to the GCN."""
    try:
        rows = json.loads(path.read_bytes())["rows"] if path.is_file() else []
        if not (rows := [row for row in rows if row["query"] is None]):
            absent = Runs(missing_because=f"`bench.py {path.stem} --out` makes bench/{path.name}")
            return Finding(path.stem, missing=[absent])
        row = max(rows, key=lambda row: row["threshold"])
        full, routed = (pd.Series(row["contenders"][name]["seconds"]) for name in ("full", "routed"))
        where = f"{row['graph']} (synthetic)" if row["synthetic"] else graph_name(row["graph"])
        graphs = table_files.ours(tables_mowst.OWN_GRAPHS).columns.values()
        small = row["edges"] < min(GRAPHS[graph["dataset"]].edges for graph in graphs)
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path} is damaged. Run `bench.py {path.stem}` again.") from None
    why = "it is smaller than any of the paper's graphs" if small else ""
    return Finding(where, 100 * (routed / full - 1), excluded_because=why)


def inference_cost(_: Results, folder: Path) -> list[Finding]:
    return [extra_time(folder / "bench" / f"{case}.json") for case in ("query", "all-nodes")]


def best_tau(results: Results, _: Path) -> list[Finding]:
    sweep = tables_dagcn.sweeps(results).get("τ", {})
    accuracy = pd.DataFrame({tau: runs.series() for tau, runs in sweep.items()}).dropna()
    inside = [tau for tau in sweep if 0.4 <= tau <= 0.8]
    gaps = accuracy[inside].mean(axis="columns") - accuracy.drop(columns=inside).mean(axis="columns")
    planned = [cells["Cora"] for row, cells in results.grid("dagcn-sensitivity").items() if "β" not in row]
    return [Finding("Cora", gaps.dropna(), missing=[runs for runs in planned if runs.missing])]


def published_attacks(results: Results, _: Path, base: str) -> list[Finding]:
    """At the rates for which both published figures are on the same attacked graph."""
    findings = Comparison(("dagcn-attack",), ("DaGCN",), (base,), published=True).findings(results)
    return [part for part in findings if not (math.isnan(part.published) or part.where.endswith(", 0 %"))]


def worst_attacks(results: Results, _: Path, row: str) -> list[Finding]:
    """The victim minus GCN, each under its own worst poisoning, at each rate of the study."""
    findings = []
    for panel in robustness.panels(results.grid("attack-worst")):
        if panel.threat == robustness.POISONING:
            victim, gcn = panel.victims[row], panel.victims["GCN"]
            missing = [runs for runs in (*victim.cells, *gcn.cells) if runs.missing]
            for rate in victim.attacked:
                lead = (victim.worst[rate] - gcn.worst[rate]).dropna()
                note = "robustness unproven" * victim.is_unproven
                findings.append(Finding(f"{panel.graph}, {rate:g} %", lead, missing=missing, note=note))
    return findings


def over_best_expert(results: Results, _: Path) -> list[Finding]:
    findings = []
    for graph, auto in results.grid("beyond-auto")["Auto"].items():
        expert = tables_beyond.score_of(tables_beyond.best_expert(auto) if auto else "")
        findings.append(Comparison(figure="test_score", minus_figure=expert).finding(graph, [auto], [auto]))
    return findings


def over_published(results: Results, _: Path) -> list[Finding]:
    findings = []
    for graph, auto in results.grid("beyond-auto")["Auto"].items():
        figure, by = tables_beyond.best_published(auto)
        if figure:
            gaps = auto.series("test_score") - published.mean_sd(figure)[0]
            findings.append(Finding(graph, gaps, note=f"against {by}"))
    return findings


FUNCTIONS: dict[str, Callable[..., list[Finding]]] = {
    "rank_lead": rank_lead,
    "inference_cost": inference_cost,
    "best_tau": best_tau,
    "published_attacks": published_attacks,
    "worst_attacks": worst_attacks,
    "over_best_expert": over_best_expert,
    "over_published": over_published,
}


def measure(number: str, results: Results, folder: Path) -> Claim:
    """One of CLAIMS, on the runs of this folder."""
    given = dict(CLAIMS[number])
    comparison = {key.name: given.pop(key.name) for key in fields(Comparison) if key.name in given}
    parts = Comparison(**comparison).findings(results) if comparison else []
    if "function" in given:
        name, *arguments = given.pop("function")
        parts = FUNCTIONS[name](results, folder, *arguments)
    return Claim(number, parts=parts, within=tuple(given.pop("within", GAIN)), **given)
