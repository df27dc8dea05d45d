"""The names of the tables and figures, and which of them a command writes."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from common import runs
from common.errors import UserError, note
from experiments.stages import ITEMS
from reports import cells, tables_attack, tables_auto, tables_beyond, tables_dagcn, tables_mowst, tables_runs
from reports.cells import Results
from reports.table import Table

TABLES: dict[str, Callable[[Results], Table]] = {
    **tables_mowst.TABLES,
    **tables_dagcn.TABLES,
    **tables_attack.TABLES,
    **tables_auto.TABLES,
    **tables_beyond.TABLES,
    **tables_runs.TABLES,
}
NEED_NO_RECORDS = ("mowst-table3", "mowst-simplex")


def check(only: Sequence[str], known: Iterable[str], kind: str) -> None:
    names = sorted(set(known))
    if unknown := [name for name in only if name not in names]:
        raise UserError(f"there is no {kind} called {unknown[0]!r}. Choose from: {', '.join(names)}.")


def read(folder: Path, only: Sequence[str]) -> Results:
    """A folder with no records will do for the items that need none."""
    no_records_needed = only and set(only) <= set(NEED_NO_RECORDS)
    results = cells.arrange(runs.read_all(folder) if no_records_needed else cells.read(folder))
    if remark := results.on_devices():  # a figure has no other place to say so
        note(remark)
    return results


def belongs(name: str, item: str) -> bool:
    """mowst-table1 brings mowst-table1-paper with it."""
    return name == item or name.startswith(f"{item}-")


def position(name: str) -> int:
    """The papers' own items come first, in their order."""
    return next((n for n, item in enumerate(ITEMS) if belongs(name, item)), len(ITEMS))


def chosen(names: Iterable[str], only: Sequence[str], results: Results) -> list[str]:
    """Without `only`, all; but what reads no record belongs only in a report on Mowst."""
    if only:
        return [name for name in names if any(belongs(name, item) for item in only)]
    on_mowst = any(
        cell["method"].startswith("mowst") and cell["tag"] != cells.QUICK for cell in results.tested
    )
    return [name for name in names if on_mowst or name not in NEED_NO_RECORDS]


def require(only: Sequence[str], made: Iterable[str], folder: Path) -> None:
    """An item that was asked for by name must not stay away in silence."""
    names = list(made)
    for item in only:
        if not any(belongs(name, item) for name in names):
            how = f"`bash run_all.sh {item}` makes them" if item in ITEMS else "docs/reports.md says which"
            raise UserError(
                f"{folder} has none of the runs that {item} needs: {how}. "
                "A run with a tag or a changed setting fills no row of a paper's table."
            )


def remove_stale(folder: Path, names: Iterable[str], suffixes: Sequence[str]) -> None:
    """Our own files of items that the records no longer fill. Other files there are the user's."""
    for name in names:
        for suffix in suffixes:
            (folder / f"{name}{suffix}").unlink(missing_ok=True)
