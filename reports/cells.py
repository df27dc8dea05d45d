"""A folder's records as one pandas frame, cut into cells: the seeds that may be averaged.

results = arrange(read(Path("results")))
results.frame[["method", "dataset", "seed", "test_acc", "details.test.confidence"]]
results.grid("dagcn-accuracy")["DaGCN"]["Cora"].series("test_acc")

docs/reports.md gives the rules. Nothing here, or built on it, imports PyTorch or reads a graph.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from common import fingerprint, methods
from common.errors import UserError, printable
from common.files import ROOT, digest
from common.runs import Record, grouped, last_asked, read_all
from common.settings import flag
from reports import table_files
from reports.markup import duration
from reports.names import METHODS, Condition, known_first, method_name
from reports.table_files import Cell

PRESETS = ("released", "tuned", "general", "paper")  # in the order that a table prefers them
QUICK = "quick"  # the tag of `run_all.sh quick`
FIGURE = "figure"  # the tag of runs that are made for their curves
UNREFITTED = "training labels only"  # Auto's answers before a refit, as extensions/auto names them
REFIT = "validation labels"  # among a run's additions
LONGEST = 60  # letters of --expert-settings in a cell's name
BOTH_DEVICES = "These runs are from both a CPU and a GPU, on which one seed draws different random numbers."


def get_path(value: Any, path: str) -> Any:
    """A record's entry at a path such as details.test.nodes, or None."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def kind_of_device(device: str) -> str:
    return "CPU" if device == "cpu" else "GPU"


def comparable(record: Record) -> Record:
    """The record with figures that may stand beside other methods': Auto's are from before any refit."""
    if REFIT not in methods.additions(record["method"], record["settings"]):
        return record
    return record | {
        "test_acc": get_path(record, f"details.test.parts.{UNREFITTED}"),
        "test_score": get_path(record, f"details.test.scores.{UNREFITTED}"),
        "cpu_seconds": record["cpu_seconds"] - record["details"]["refit_cpu_seconds"],
        "refitted_score": record["test_score"],
    }


def flattened(entries: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A record's values by path, but for its settings. Text is made printable, as Arrow refuses some."""
    for key, value in entries.items():
        if not isinstance(value, dict):
            yield prefix + key, printable(value) if isinstance(value, str) else value
        elif key != "settings":
            yield from flattened(value, f"{prefix}{key}.")


def to_frame(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run, indexed by seed. Columns are paths into the record, and `record` is all of it."""
    rows = [dict(flattened(comparable(record)), record=record) for record in records]
    return pd.DataFrame(rows, index=[record["seed"] for record in records])


@dataclass(frozen=True, eq=False)
class Runs:
    """The runs of one cell: one a seed, all by the same code and settings. It is false if there are none."""

    frame: pd.DataFrame = field(default_factory=pd.DataFrame)
    cell: Cell | None = None  # that asked for them
    missing_because: str = ""  # a cause that the records themselves show

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Runs":
        return cls(to_frame(records))

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, key: str) -> Any:
        """What the records share, such as runs["method"]."""
        return self.records[0][key]

    def series(self, path: str = "test_acc") -> pd.Series:
        """By seed, from each run that has this figure."""
        return self.frame[path].dropna() if path in self.frame else pd.Series(dtype=float)

    def values(self, path: str = "test_acc") -> list[Any]:
        return self.series(path).tolist()

    def mean(self, path: str = "test_acc") -> float:
        return float(self.series(path).mean())

    def only(self, seeds: Iterable[int]) -> "Runs":
        return replace(self, frame=self.frame[self.frame.index.isin(seeds)])

    @cached_property
    def records(self) -> list[Record]:
        return self.values("record")

    @cached_property
    def condition(self) -> Condition:
        return Condition.of(self.records[0])

    @property
    def missing(self) -> bool:
        """Are runs wanted here, and absent? A blank in a table wants none."""
        return not self and bool(self.cell or self.missing_because)

    @property
    def additions(self) -> list[str]:
        return methods.additions(self["method"], self["settings"])

    @property
    def name(self) -> str:
        """The method, with any option of ours that its figures show: DaGCN + floor."""
        return " + ".join([method_name(self["method"]), *(name for name in self.additions if name != REFIT)])

    @property
    def preset(self) -> str:
        """The preset's name, with the search that chose its settings."""
        if self.cell and self.cell.trials:
            return f"searched, {self.cell.trials} trials"
        if search := own_search(self.records[0]):
            return f"{self['preset']} by {search}"
        return self["preset"]

    @property
    def flags(self) -> str:
        """What was changed from the preset, as it would be typed."""
        return printable(" ".join(typed(name, value) for name, value in sorted(self["changed"].items())))

    @property
    def recipe(self) -> str:
        return f"{self.name}, {self.preset} {self.flags}".strip()

    @property
    def description(self) -> str:
        """All that tells this cell from the others on its graph."""
        return f"{self.recipe}, tag {printable(self['tag'])}" if self["tag"] else self.recipe

    @property
    def plain(self) -> bool:
        """Is it a preset as it stands?"""
        return not (self["tag"] or self["changed"])

    @property
    def devices(self) -> frozenset[str]:
        return frozenset(map(kind_of_device, self.values("device")))

    @property
    def made(self) -> str:
        """When its last run ended."""
        return max(self.values("made"))


Grid = dict[str, dict[str, Runs]]  # by row, then by column


def typed(name: str, value: object) -> str:
    """A setting as a flag. Auto's would fill a table, so they are cut, and a hash tells two apart."""
    if isinstance(value, bool):
        return flag(name if value else f"no-{name}")
    text = str(value)
    if name == "expert_settings" and len(text) > LONGEST:
        text = f"{text[: LONGEST - 10]}... {digest(text)[:6]}"
    return f"{flag(name)} {text}"


def own_search(record: Record) -> str:
    """Whose search chose a run's settings. Nobody's, if they are committed or from the paper's own grid."""
    folder = (record.get("tuned_file") or "results/tuned/").rpartition("tuned/")[0].removesuffix("/")
    if folder in ("results", "paper-grid"):
        return ""
    return f"the search in {printable(folder)}" if folder else "your search"


def select(cells: Iterable[Runs], **wanted: object) -> list[Runs]:
    """The cells whose records have these entries: select(cells, method="gcn", changed={})."""
    return [runs for runs in cells if all(runs[key] == value for key, value in wanted.items())]


def by_condition(cells: Iterable[Runs]) -> dict[Condition, list[Runs]]:
    return grouped(cells, lambda runs: runs.condition)


def measure(*cells: Runs) -> tuple[str, str]:
    """What to compare these cells by: "score" and its name if all share another metric, and else "acc"."""
    metrics = {runs["settings"].get("metric", "accuracy") for runs in cells if runs}
    return ("score", metrics.pop()) if len(metrics) == 1 and metrics != {"accuracy"} else ("acc", "accuracy")


class Results:
    """The frame of a folder, and its cells. Each list is sorted by condition, tag, method and preset."""

    def __init__(self, cells: Sequence[tuple[str, list[Record]]]):
        """`cells` has the state and the records of each."""
        self.frame = to_frame([record for _, records in cells for record in records])
        self.frame["cell"] = [number for number, (_, records) in enumerate(cells) for _ in records]
        self.frame["state"] = [state for state, records in cells for _ in records]
        states = grouped(self.frame.groupby("cell"), key=lambda group: cells[group[0]][0])
        self.tested, self.design, self.ooc, self.superseded = (
            [Runs(rows) for _, rows in states.get(state, [])]
            for state in ("tested", "design", "ooc", "superseded")
        )
        self.candidates = grouped([*self.tested, *self.ooc], lambda runs: (runs["method"], runs["dataset"]))

    @property
    def trained(self) -> list[Runs]:
        """The current cells of the trainers, with a test score or without."""
        return [*self.tested, *self.design]

    def find(self, cell: Cell | None) -> Runs:
        """The runs that fill a cell of a table file: by PRESETS, then refitted as asked, then the newest."""
        if cell is None:
            return Runs()
        asked = set(methods.additions(cell.method, cell.settings))
        fitting = [
            runs
            for runs in self.candidates.get((cell.method, cell.dataset), [])
            if cell.matches(runs.records[0]) and set(runs.additions) <= asked | {REFIT}
        ]
        fitting.sort(key=lambda runs: runs.made, reverse=True)
        fitting.sort(key=lambda runs: (REFIT in runs.additions) != (REFIT in asked))
        fitting.sort(key=lambda runs: known_first(runs["preset"], PRESETS))
        return Runs(fitting[0].frame, cell) if fitting else Runs(cell=cell)

    def grid(self, *names: str) -> Grid:
        """The runs of one or more of our table files. Where two share a cell's labels, the first counts."""
        files = [table_files.ours(name) for name in names]
        cells = {labels: cell for file in reversed(files) for labels, cell in file.cells.items()}
        rows = dict.fromkeys(row for file in files for row in file.rows)
        columns = dict.fromkeys(column for file in files for column in file.columns)
        return {row: {column: self.find(cells.get((row, column))) for column in columns} for row in rows}

    def alignments(self) -> list[Runs]:
        """ooc.py's runs, one cell for each graph: the newest, but an unchanged one before any other."""
        graphs = by_condition(self.ooc).values()
        return [max(cells, key=lambda runs: (runs.plain, runs.made)) for cells in graphs]

    def outside_tables(self) -> list[Runs]:
        """The tested cells that fill none of our table files."""
        grids = map(self.grid, table_files.our_names())
        tabled = {runs["id"] for grid in grids for row in grid.values() for runs in row.values() if runs}
        return [runs for runs in self.tested if runs["id"] not in tabled]

    def on_devices(self) -> str:
        """A remark, if the runs are not all from one kind of device."""
        devices = [runs.devices for runs in (*self.trained, *self.ooc)]
        if len(frozenset().union(*devices)) < 2:
            return ""
        mixed = sum(len(some) > 1 for some in devices)
        return f"{BOTH_DEVICES} Cells with seeds of both: {mixed} of {len(devices)}."

    def effort(self) -> str:
        """How long the current runs took."""
        runs = self.frame.query("state != 'superseded'")
        seconds = runs.groupby(runs["device"].map(kind_of_device))["seconds"].sum()
        times = " and ".join(f"{duration(total)} on a {kind}" for kind, total in seconds.items())
        return f"Runs: {len(runs):,}, which took {times} in all, without searches."


def identity(record: Record) -> tuple[Any, ...]:
    """What names a run's cell, in the order that tables list cells."""
    return (
        Condition.of(record),
        record["tag"],
        known_first(record["method"], METHODS),
        tuple(methods.additions(record["method"], record["settings"])),
        own_search(record),
        known_first(record["preset"], PRESETS),
        len(record["changed"]),
        json.dumps(record["changed"], sort_keys=True),
        record["test_acc"] is None,
    )


def age(record: Record) -> tuple[str, str]:
    """A key that sorts the oldest run first."""
    return last_asked(record), record["id"]


def by_todays_code(record: Record) -> bool:
    script, settings = methods.script_of(record["method"])[0], record["settings"]
    if record["method"] == "ooc":
        script, settings = "ooc", {}
    try:
        return record["code"] == fingerprint.of_run(ROOT / f"{script}.py", settings)
    except SyntaxError:  # an edit is under way
        return False


def by_settings(records: list[Record]) -> list[list[Record]]:
    """One code's records by their settings. One that only some have was added later, and is not read."""
    names = sorted(set.intersection(*(set(record["settings"]) for record in records)))
    return list(grouped(records, lambda record: json.dumps([record["settings"][n] for n in names])).values())


def versions(history: list[Record]) -> list[list[Record]]:
    """One command's records by code and settings. The last is current: today's code's, or else the newest."""
    by_code = grouped(history, lambda record: record["code"])
    groups = [group for records in by_code.values() for group in by_settings(records)]
    return sorted(groups, key=lambda group: (len(by_code) > 1 and by_todays_code(group[-1]), age(group[-1])))


def by_split(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """One version's records, oldest first, parted into those on a split since replaced and the rest."""
    latest = {record["seed"]: record["task"] for record in records}
    replaced = {record["task"] for record in records if record["task"] != latest[record["seed"]]}
    parts = grouped(records, lambda record: record["task"] in replaced - {records[-1]["task"]})
    return parts.get(True, []), parts[False]


def one_a_seed(records: list[Record]) -> list[Record]:
    """The newest run of each seed. One made with --groups comes first: it has the same scores, and more."""
    ranked = sorted(records, key=lambda record: get_path(record, "details.val.groups") is not None)
    return [record for _, record in sorted({record["seed"]: record for record in ranked}.items())]


def arrange(records: Iterable[Record]) -> Results:
    cells = []
    for _, history in sorted(grouped(sorted(records, key=age), key=identity).items()):
        *older, newest = versions(history)
        replaced, current = by_split(newest)
        cells += [("superseded", one_a_seed(version)) for version in (*older, replaced) if version]
        state = "design" if current[0]["test_acc"] is None else "tested"  # design runs had --no-test
        cells.append(("ooc" if current[0]["method"] == "ooc" else state, one_a_seed(current)))
    return Results(cells)


def with_search(record: Record, folder: Path) -> Record:
    """A run whose settings a table's search chose gains the cost of that search, which an archive keeps."""
    path = record.get("tuned_file") or ""
    if "-search" in path and "search" not in record:
        with suppress(OSError, ValueError, LookupError, TypeError):  # the table then shows a gap
            tuned = json.loads((folder / path).read_bytes())
            if tuned["settings"].items() <= record["settings"].items():  # else a later search replaced it
                return record | {"search": {key: tuned["search"][key] for key in ("trials", "cpu_seconds")}}
    return record


def read(folder: Path) -> list[Record]:
    """A folder's records. No other folder stands in for an empty one."""
    if records := [with_search(record, folder) for record in read_all(folder)]:
        return records
    raise UserError(
        f"there are no records in {folder / 'records'}. Run `bash run_all.sh quick` or a trainer first, "
        "or name another folder, such as results for the committed runs."
    )
