"""The lines that a trainer prints at the end: what ran, and how it scored."""

import shlex
import statistics
from typing import Any

from common import methods, published, runs
from common.errors import printable
from common.runs import Record
from data import own
from data.graph import Graph
from engine import presets
from engine.trainer import Trainer
from predictions import quality


def with_details(records: list[Record], graph: Graph, trainer: Trainer) -> str:
    """All that ends a run: the scores, the trainer's own lines, and each class's figures."""
    return "\n".join(
        [of(records, presets.standard(graph)), *trainer.summary(records), *of_classes(records, graph)]
    )


def of(records: list[Record], standard: bool) -> str:
    """What ran, and its scores. `standard`: are published figures for this graph and split?"""
    first = records[0]
    ours = methods.additions(first["method"], first["settings"])
    graph = first["dataset"]
    if first["synthetic"]:
        graph += " (synthetic)"
    if first["perturb"]:
        graph += f" under {first['perturb']}"
    preset = f"preset {first['preset']}"
    if first.get("tuned_file"):
        preset += f" ({first['tuned_file']})"
    facts = [
        f"{' + '.join([first['method'], *ours])} on {graph}",
        f"{first['split']} split",
        preset,
        *(f"{name} {value}" for name, value in first["changed"].items()),
        "1 seed" if len(records) == 1 else f"{len(records)} seeds",
    ]
    line = f"{', '.join(facts)}: {scores(records)}"
    if (
        standard
        and not ours
        and (figure := published.accuracy(first["method"], first["dataset"], first["perturb"]))
    ):
        line += f"  (published: {figure})"
    return "\n".join([line, *leaderboard(records)])


def scores(records: list[Record]) -> str:
    def spread(key: str) -> str:
        values: list[Any] = [record[key] for record in records]
        if None in values:
            return "not scored"
        deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.2f}{deviation}"

    text = f"validation {spread('val_acc')}, test {spread('test_acc')}"
    if (metric := records[0]["settings"]["metric"]) != "accuracy":
        text += f"; {metric}: validation {spread('val_score')}, test {spread('test_score')}"
    return text


def of_classes(records: list[Record], graph: Graph) -> list[str]:
    """Each class's precision and recall, and what abstaining gains, if the records hold them."""
    part, title = ("val", "validation nodes") if records[0]["test_acc"] is None else ("test", "test nodes")
    seeds = [record["details"][part].get("quality") for record in records]
    if None in seeds:
        return []
    if "answered" in records[0]["details"][part]:  # the score above may be that of a drawn expert
        title += ", with predict.py's answers"
    lines = quality.lines(seeds, graph.label_names, title)
    if dates := own.dates_ignored_by_split(graph):
        lines.append(
            "The split is random, so these scores may be too hopeful for newer nodes. "
            f"--split-by {shlex.quote(printable(dates[0]))} tests on the newest."
        )
    return lines


def leaderboard(records: list[Record]) -> list[str]:
    """For train_auto.py: each expert's validation score, weight and time, best first, as means over seeds."""
    details = [record["details"] for record in records]
    if "leaderboard" not in details[0]:
        return []
    rows = []
    for same in zip(*(one["leaderboard"] for one in details), strict=True):
        name = same[0]["name"]
        scores = [one["val"]["scores"][name] for one in details if name in one["val"]["scores"]]
        weight, seconds = (statistics.mean(row[key] for row in same) for key in ("weight", "seconds"))
        remark = next((row["remark"] for row in same if row["remark"]), "")
        rows.append((statistics.mean(scores) if scores else None, name, weight, seconds, remark))
    rows.sort(key=lambda row: -1 if row[0] is None else row[0], reverse=True)
    score, seconds = (statistics.mean(record[key] for record in records) for key in ("val_score", "seconds"))
    rows.append((score, "mixture", 1.0, seconds, "cross-fitted"))

    width, metric = max(len(row[1]) for row in rows), records[0]["settings"]["metric"]
    lines = [f"  {'expert':{width}}  validation {metric}  weight  seconds"]
    for score, name, weight, seconds, remark in rows:
        shown = "-" if score is None else f"{score:.2f}"
        lines.append(
            f"  {name:{width}}  {shown:>{11 + len(metric)}}  {weight:6.2f}  {seconds:7.1f}  {remark}".rstrip()
        )
    if any(map(runs.is_provisional, records)):
        lines.append("  An expert lacked memory or a library. The same command tries that one again.")
    if any(row["refitted"] for one in details for row in one["leaderboard"]):
        lines.append(
            "  The mixture's experts then learned from the validation labels too; --no-refit spares them."
        )
        if "test" in details[0]:
            before = statistics.mean(one["test"]["scores"]["training labels only"] for one in details)
            lines.append(
                f"  Before that, its test {metric} was {before:.2f}: compare other methods with this."
            )
    return lines
