"""The lines that a trainer prints at the end: what ran, and how it scored."""

import shlex
import statistics
from typing import Any

from common import methods, published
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
    return line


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
