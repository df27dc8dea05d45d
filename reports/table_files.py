"""A table file declares a table's runs: a row for each method, and a column for each graph.

The plan and the report both read these files. Ours are in paper/tables/, and docs/tables.md has the format.
"""

import difflib
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from common import methods
from common.errors import UserError
from common.files import ROOT, digest
from common.runs import Record, grouped, safe
from data.catalogue import GRAPHS
from flips import AIMED

Entry = dict[str, Any]  # a row or a column, as it is written

FOLDER = ROOT / "paper" / "tables"
FULL = ("mowst", "dagcn", "attack", "claims", "beyond")  # the stages of the full reproduction
SEEDS = 10  # of a cell, unless its file says otherwise
TRIALS = 40  # of each search, likewise
# The flags that say where and how a method is run. On a named graph, all others are its settings.
CONDITIONS = ("split", "directed", "perturb", "preset", "tag", "groups", "test_curve")
# The keys that are no flags, with their types.
TABLE_KEYS = {"title": str, "extends": str, "against": str, "trials": int, "rows": dict, "columns": dict}
CELL_KEYS = {"method": str, "dataset": str, "seeds": int, "part": str, "only": list, "except": list}


@dataclass(frozen=True)
class Cell:
    """A method on a graph, for seeds 0 to `seeds` - 1. Cells of equal runs are equal, wherever they stand."""

    method: str
    dataset: str
    flags: dict[str, Any] = field(default_factory=dict, hash=False)  # those of its script, by name
    seeds: int = SEEDS
    trials: int = 0  # of the search that comes first, if one does
    grid: bool = False  # first try Mowst's published grid
    clean_search: bool = False  # search on the graph without its flips
    part: str = field(default="main", compare=False)  # a word for --only
    row: str = field(default="", compare=False)
    column: str = field(default="", compare=False)
    inherited: bool = field(default=False, compare=False)  # it is a cell of the table that its own extends

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.flags.items() if name not in CONDITIONS}

    @property
    def perturb(self) -> str:
        return self.flags.get("perturb", "")

    @property
    def attack(self) -> tuple[str, float]:
        """The name and the rate in a `perturb` such as meta-self:0.05. A file of flips has the rate 0."""
        name, _, rate = self.perturb.rpartition(":")
        return (name, float(rate)) if re.fullmatch(r"\d*\.?\d+", rate) else (self.perturb, 0.0)

    @property
    def search_conditions(self) -> dict[str, Any]:
        """What its search shares with it, apart from the graph and the settings."""
        is_clean = self.clean_search or self.attack[0].startswith(AIMED)  # those flips follow the settings
        names = ("preset",) if is_clean else ("perturb", "preset")
        return {name: self.flags[name] for name in names if name in self.flags}

    @property
    def search_folder(self) -> str:
        """Where its search is kept, in the output folder. Searches that differ share no winner's file."""
        if not (self.grid or self.trials):
            return ""
        stem = "paper-grid" if self.grid else f"{safe(methods.recorded(self.method))}-search"
        unusual = self.settings | self.search_conditions
        if self.trials not in (0, TRIALS):
            unusual["trials"] = self.trials
        return f"{stem}-{digest(unusual)[:8]}" if unusual else stem

    def matches(self, record: Record) -> bool:
        """Is this a run of the cell, on a named graph, by whatever version of the code?

        A cell that names no preset takes any. Settings from a user's own search never fill it.
        """
        if (record["method"], record["dataset"]) != (self.method, self.dataset) or record.get("own"):
            return False
        usual = {"split": GRAPHS[self.dataset].split, "directed": False, "perturb": "", "tag": ""}
        if any(record.get(name, value) != self.flags.get(name, value) for name, value in usual.items()):
            return False

        preset = self.flags.get("preset", record["preset"])
        if self.search_folder or preset == "committed":
            preset = "tuned"
        tuned_in = (record.get("tuned_file") or "results/tuned/").rpartition("tuned/")[0].removesuffix("/")
        if (record["preset"], tuned_in) != (preset, self.search_folder or "results"):
            return False
        wanted = {name: value for name, value in self.settings.items() if name != "refit"}
        changed = record["changed"].keys() - {"refit"}  # a refitted run holds its scores from before, too
        return wanted.items() <= record["settings"].items() and changed <= wanted.keys()


@dataclass(frozen=True)
class TableFile:
    name: str
    title: str
    rows: dict[str, Entry]
    columns: dict[str, Entry]
    cells: dict[tuple[str, str], Cell]  # by row and column; a blank has none
    against: str  # the row that the others are tested against
    defaults: dict[str, Entry]  # by row: the keys at the top of the file that declared it
    seeds: int
    trials: int

    def cell(self, row: str, column: str) -> Cell | None:
        return self.cells.get((row, column))


NO_TABLE = TableFile("", "Node classification", {}, {}, {}, "", {}, SEEDS, TRIALS)


@dataclass(frozen=True)
class Group:
    """The table files of a stage, or of an item of the report."""

    about: str
    tables: list[str]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from None


@cache
def groups(kind: str) -> dict[str, Group]:
    return {name: Group(**group) for name, group in read_toml(FOLDER.parent / "stages.toml")[kind].items()}


def stages() -> dict[str, Group]:
    return groups("stages")


def items() -> dict[str, Group]:
    return groups("items")


def our_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


@cache
def ours(name: str) -> TableFile:
    return read(FOLDER / f"{name}.toml")


def read(path: Path) -> TableFile:
    """Checks the file's form. Only a method's script can check its flags, so experiments/ does that."""
    content = read_toml(path)
    try:
        return parse(content, path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def parse(content: Entry, path: Path) -> TableFile:
    check_types(content, TABLE_KEYS | CELL_KEYS, "at the top")
    parent = NO_TABLE
    if "extends" in content:
        parent = ours(require(Path(content["extends"]).stem, our_names(), "table of ours"))
    own_rows, own_columns = (entries(content, kind, path.parent) for kind in ("rows", "columns"))
    for name in [*content.get("only", []), *content.get("except", [])]:
        require(name, [*parent.rows, *parent.columns], "row or column to take by `extends`")
    rows = kept(parent.rows, content) | own_rows
    columns = kept(parent.columns, content) | own_columns
    for name, entry in own_rows.items():
        overrides = [key for key, value in entry.items() if isinstance(value, dict)]
        for other in [*entry.get("only", []), *entry.get("except", []), *overrides]:
            require(other, columns, f"column for the row {name!r}")
    for name, entry in own_columns.items():
        for other in [*entry.get("only", []), *entry.get("except", [])]:
            require(other, rows, f"row for the column {name!r}")

    shared = {key: value for key, value in content.items() if key not in (*TABLE_KEYS, "seeds")}
    defaults = parent.defaults | dict.fromkeys(own_rows, checked(shared, "at the top", path.parent))
    seeds, trials = content.get("seeds", parent.seeds), content.get("trials", parent.trials)
    cells = {}
    for row, row_entry in rows.items():
        for column, column_entry in columns.items():
            if allows(row_entry, column) and allows(column_entry, row):
                entry = (
                    {"seeds": seeds} | defaults[row] | column_entry | row_entry | row_entry.get(column, {})
                )
                inherited = row not in own_rows and column not in own_columns
                cells[row, column] = cell_of(entry, trials, row, column, inherited)
    if not cells:
        raise UserError("it has no cell. It needs [columns] and [rows], as in docs/tables.md.")
    for name, alike in grouped({cell.method for cell in cells.values()}, methods.recorded).items():
        if len(alike) > 1:
            raise UserError(f"two files give {name}, and their records would have one name. Rename one.")
    against = require(content.get("against", next(iter(own_rows or rows))), rows, "row to test against")
    title = content.get("title", parent.title)
    return TableFile(path.stem, title, rows, columns, cells, against, defaults, seeds, trials)


def cell_of(entry: Entry, trials: int, row: str, column: str, inherited: bool) -> Cell:
    for key, example in {"method": "gcn", "dataset": "cora"}.items():
        if key not in entry:
            raise UserError(
                f'row {row!r}, column {column!r} has no {key}. Add one, as in {key} = "{example}".'
            )
    search = entry.get("search", False)
    flags = {
        name: value
        for name, value in entry.items()
        if name not in (*CELL_KEYS, "search") and not isinstance(value, dict)
        if name not in CONDITIONS or value  # perturb = "" undoes a column's
    }
    return Cell(
        entry["method"],
        entry["dataset"],
        flags,
        entry["seeds"],
        trials=trials if search in (True, "clean") else 0,
        grid=search == "grid",
        clean_search=search == "clean" and "perturb" in flags,
        part=entry.get("part", "main"),
        row=row,
        column=column,
        inherited=inherited,
    )


def allows(entry: Entry, name: str) -> bool:
    return name in entry.get("only", [name]) and name not in entry.get("except", [])


def kept(inherited: dict[str, Entry], content: Entry) -> dict[str, Entry]:
    """The rows, or the columns, that a file takes from the one it extends. If `only` names none, all stay."""
    named = [name for name in inherited if name in content.get("only", [])] or inherited
    return {name: inherited[name] for name in named if name not in content.get("except", [])}


def entries(content: Entry, kind: str, folder: Path) -> dict[str, Entry]:
    """A file's own rows, or its own columns."""
    own = {}
    for name, entry in content.get(kind, {}).items():
        if not isinstance(entry, dict):
            raise UserError(
                f'{name!r} in [{kind}] needs braces, as in GCN = {{ method = "gcn" }}. A key for the whole '
                "table goes above [columns] and [rows]."
            )
        where = f"in {name!r} of [{kind}]"
        nested = {key: value for key, value in entry.items() if kind == "rows" and isinstance(value, dict)}
        own[name] = checked({key: entry[key] for key in entry if key not in nested}, where, folder)
        own[name] |= {column: checked(override, where, folder) for column, override in nested.items()}
    return own


def checked(entry: Entry, where: str, folder: Path) -> Entry:
    """The entry with its keys spelled as settings are, and its paths made absolute."""
    entry = {key.replace("-", "_"): value for key, value in entry.items()}
    check_types(entry, CELL_KEYS | dict.fromkeys(("split", "perturb", "preset", "tag"), str), where)
    for key, value in entry.items():
        if isinstance(value, dict):
            raise UserError(
                f"{key!r} {where} is a table, where a value belongs. Quote a name that has a dot."
            )
    if "trials" in entry:
        raise UserError(f"trials {where} belongs at the top: all searches of a table get the same budget.")
    search = entry.get("search", False)
    if not (isinstance(search, bool) or search in ("clean", "grid")):
        raise UserError(
            f'search {where} is true, false, "clean" or "grid". Set its budget by trials, at the top.'
        )
    return {key: located(key, value, folder) for key, value in entry.items()}


def check_types(entry: Entry, types: dict[str, type], where: str) -> None:
    described = {
        str: "text in quotes",
        int: "a whole number from 1",
        list: "a list of names",
        dict: "a table",
    }
    for key, value in entry.items():
        if key in types and (type(value) is not types[key] or (isinstance(value, int) and value < 1)):
            raise UserError(f"{key} {where} must be {described[types[key]]}, not {value!r}.")


def require(name: str, known: Collection[str], kind: str) -> str:
    if name not in list(known):
        near = difflib.get_close_matches(str(name), known, 1)
        advice = f"Did you mean {near[0]!r}?" if near else f"Choose from: {'; '.join(known) or 'none'}."
        raise UserError(f"there is no {kind} called {name!r}. {advice}")
    return name


def located(key: str, value: Any, folder: Path) -> Any:
    """A path in a table file is relative to that file. That includes the mine.py of mowst-mine.py:Net."""
    if not isinstance(value, str) or (key == "dataset" and value in GRAPHS):
        return value

    def absolute(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    if ".py:" in value:
        variant = methods.mixture(value)[0] if key == "method" else None
        prefix = "" if variant is None else f"mowst-{variant}"
        if key == "perturb" and value.startswith(AIMED):
            prefix = value[: value.index("-") + 1]
        return prefix + re.sub(r"[^,+]+\.py(?=:)", lambda file: absolute(file[0]), value.removeprefix(prefix))
    is_path = key == "split_file" or (
        key in ("dataset", "perturb") and value and Path(absolute(value)).exists()
    )
    return absolute(value) if is_path else value
