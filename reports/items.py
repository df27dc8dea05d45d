"""The report's tables and figures by name, their outline, and which of them a command writes."""

import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from common import runs
from common.errors import UserError, note
from common.files import ROOT
from reports import cells, table_files, tables_attack, tables_beyond, tables_dagcn, tables_mowst, tables_runs
from reports.cells import Results
from reports.table import Table

TABLES: dict[str, Callable[[Results], Table]] = {
    **tables_mowst.TABLES,
    **tables_dagcn.TABLES,
    **tables_beyond.TABLES,
    **tables_attack.TABLES,
    **tables_runs.TABLES,
}
NEED_NO_RECORDS = ("mowst-table3", "mowst-simplex")
EVERY_CELL = "runs"  # too long to read, so it is written as a CSV alone
CHAPTERS = tomllib.loads((ROOT / "paper" / "report.toml").read_text(encoding="utf-8"))
OUTLINE = {name: item for chapter in CHAPTERS.values() for name, item in chapter.items() if name != "about"}


def check(only: Sequence[str], known: Iterable[str], kind: str) -> None:
    names = sorted(set(known))
    if unknown := [name for name in only if name not in names]:
        raise UserError(f"there is no {kind} called {unknown[0]!r}. Choose from: {', '.join(names)}.")


def read(folder: Path, only: Sequence[str] = ()) -> Results:
    """A folder's runs. One with no records will do for the items that need none."""
    no_records_needed = only and set(only) <= set(NEED_NO_RECORDS)
    results = cells.arrange(runs.read_all(folder) if no_records_needed else cells.read(folder))
    if remark := results.on_devices():  # a figure has no other place to say so
        note(remark)
    return results


def belongs(name: str, item: str) -> bool:
    """An item brings those named after it: mowst-table1 brings mowst-table1-paper."""
    return name == item or name.startswith(f"{item}-")


def chosen(names: Iterable[str], only: Sequence[str], results: Results) -> list[str]:
    """The names that `only` asks for, or else all. What reads no record belongs only in a report on Mowst."""
    if only:
        return [name for name in names if any(belongs(name, item) for item in only)]
    on_mowst = any(runs["method"].startswith("mowst") for runs in cells.select(results.tested, tag=""))
    return [name for name in names if on_mowst or name not in NEED_NO_RECORDS]


def tables(results: Results, only: Sequence[str] = ()) -> dict[str, Table]:
    """The tables that there are records for, with their titles and captions."""
    captioned = {}
    for name in chosen(TABLES, only, results):
        if table := TABLES[name](results):
            item = OUTLINE.get(name, {})
            about = f"{item.get('caption', '')} {table.about}".strip()
            captioned[name] = replace(table, title=item.get("title", name), about=about)
    return captioned


def require(only: Sequence[str], made: Sequence[str], folder: Path) -> None:
    """An item that was asked for by name must not stay away in silence."""
    for item in only:
        if not any(belongs(name, item) for name in made):
            is_item = item in table_files.items()
            how = f"`bash run_all.sh {item}` makes them" if is_item else "docs/reports.md says which"
            raise UserError(
                f"{folder} has none of the runs that {item} needs: {how}. "
                "A run with a tag or a changed setting fills no row of a paper's table."
            )


def remove_stale(folder: Path, names: Iterable[str], suffixes: Sequence[str]) -> None:
    """Delete our own files of items that the records no longer fill. Other files there are the user's."""
    for name in names:
        for suffix in suffixes:
            (folder / f"{name}{suffix}").unlink(missing_ok=True)
