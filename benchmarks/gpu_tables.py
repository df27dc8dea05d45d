"""The record of `bash run_all.sh gpu` as Markdown."""

import json
from collections import Counter
from pathlib import Path

from benchmarks import tables
from benchmarks.tables import Record
from common.errors import UserError, printable
from common.runs import grouped

FILE = "gpu.json"
PASSED, SKIPPED, FAILED = "passed", "skipped", "FAILED"
UNMEASURED = f"### On a GPU\n\n**Unmeasured.** There is no `{FILE}` yet: `bash run_all.sh gpu` writes it."
TITLES = {
    "time": "an epoch at Cora's size, or a step at ogbn-arxiv's",
    "replay": "an epoch at Cora's size, with and without CUDA graphs",
    "method": "each method beside the CPU",
    "resume": "resuming a run",
    "checkpoint": "moving a checkpoint",
    "attack": "an attack beside the CPU's",
    "precision": "accuracy in lower precision",
    "memory": "running out of memory",
}


def outcome(result: Record) -> str:
    return printable(": ".join(filter(None, [result["outcome"], result["reason"]])))


def lines(results: dict[str, Record]) -> list[dict[str, str]]:
    """Of steps of one kind, with a column for each figure that any of them has."""
    columns = dict.fromkeys(name for result in results.values() for name in result.get("figures", {}))
    found = []
    for name, result in results.items():
        figures = {
            column: f"{value:.3g}" if value < 100 else f"{value:,.0f}"
            for column, value in result.get("figures", {}).items()
        }
        cells = {column: figures.get(column, "") for column in columns}
        found.append({"Step": name, **cells, "Outcome": outcome(result).replace("|", "/")})
    return found


def markdown(record: Record) -> str:
    steps = record["steps"]
    where = "On a GPU" if record["hardware"]["gpu"] else "Rehearsal on a CPU, at small sizes"
    counts = Counter(result["outcome"] for result in steps.values())
    whole = {
        "Steps": ", ".join(f"{count} {word}" for word, count in counts.items()),
        "Time": f"{record['seconds']} s",
        "Graphs": "synthetic",
        **tables.origin(record),
    }
    parts = [tables.table(where, [whole])]
    kinds = grouped(steps, key=lambda name: name.split()[0])
    for kind in (kind for kind in TITLES if kind in kinds):
        parts.append(
            tables.table(f"{where}: {TITLES[kind]}", lines({name: steps[name] for name in kinds[kind]}))
        )
    return "\n\n".join(parts)


def section(folder: Path) -> str:
    """For `bench.py --tables`."""
    if not (path := folder / FILE).is_file():
        return UNMEASURED
    try:
        record = json.loads(path.read_bytes())
        if record["format"] == tables.FORMAT and record["hardware"]["gpu"]:
            return markdown(record)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise UserError(f"{path} is damaged, or is no record of a GPU. Run `bash run_all.sh gpu` again.")
