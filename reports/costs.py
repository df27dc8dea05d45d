"""costs.csv: what a seed of each of our cells takes on a CPU. Plans are estimated from it.

An archive keeps it apart from the records, since those of a shared GPU say nothing of a CPU's time.
"""

import csv
import io
from pathlib import Path
from statistics import median
from typing import NamedTuple

from common.files import write_text
from reports import table_files
from reports.cells import Results
from reports.table_files import Cell


class Cost(NamedTuple):
    method: str
    dataset: str
    flags: str
    seconds: float
    peak_mib: float


def key_of(cell: Cell) -> tuple[str, str, str]:
    flags = cell.flags | ({"search": True} if cell.search_folder else {})
    return cell.method, cell.dataset, " ".join(f"{name}={flags[name]}" for name in sorted(flags))


def read(folder: Path) -> list[Cost]:
    path = folder / "costs.csv"
    _, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines() if path.is_file() else [""])
    return [
        Cost(method, dataset, flags, float(seconds), float(mib))
        for method, dataset, flags, seconds, mib in rows
    ]


def update(results: Results, folder: Path) -> None:
    """Enter the medians of the cells that have runs on a CPU. The other entries stand."""
    costs = {cost[:3]: cost for cost in read(folder)}
    for name in table_files.our_names():
        for cell in table_files.ours(name).cells.values():
            runs = results.find(cell)
            if on_cpu := [record for record in (runs.records if runs else []) if record["device"] == "cpu"]:
                seconds, mib = (
                    round(median(record[name] for record in on_cpu), 2) for name in Cost._fields[3:]
                )
                costs[key_of(cell)] = Cost(*key_of(cell), seconds, mib)
    if costs:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([Cost._fields, *sorted(costs.values())])
        write_text(folder / "costs.csv", text.getvalue())
