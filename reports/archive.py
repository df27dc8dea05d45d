"""The current cells of run folders, merged compactly into results/records/: `report.py --archive`.

Each graph has one file. Design runs and superseded ones are left out. `run_all.sh --from` goes the other way.
"""

from collections.abc import Iterator
from pathlib import Path

from common import runs
from common.errors import UserError, note
from common.files import write_text
from common.runs import Record
from reports import cells, costs

LIMIT = 600_000  # bytes; a graph with more goes on in NAME.2.jsonl
CURVES = ("gcn", "dagcn")  # the methods whose loss plots.py draws


def drawn(cell: cells.Runs, first: bool) -> set[str]:
    """The columns of a run's curve that a figure draws. Traces are drawn for a cell's first seed alone."""
    columns = {"confidence"} if first and cell["settings"].get("variant") != "in-turn" else set()
    if cell["method"] in CURVES and (not cell["changed"] or cell["tag"] == cells.QUICK):
        columns |= {"train_loss", "val_loss"}
    if cell["tag"] == cells.FIGURE:
        columns |= {"val_score", "test_score"}
    return set() if cell["perturb"] else columns


def compact(cell: cells.Runs) -> Iterator[Record]:
    """A cell's records, without the curves and traces that no figure draws."""
    for number, record in enumerate(cell.records):
        details, columns = dict(record["details"]), drawn(cell, first=number == 0)
        if columns & (curve := details.get("curve", {})).keys():
            details["curve"] = {name: curve[name] for name in curve if name in ("epoch", *columns)}
        else:
            details.pop("curve", None)
        for part in {"val", "test"} & details.keys():
            if part == "val" or cell["perturb"] or not (cell.plain or cell["tag"] == cells.QUICK):
                details[part] = {key: value for key, value in details[part].items() if key != "routing"}
        if number:
            details.pop("moves", None)
        yield record | {"details": details}


def file_name(cell: cells.Runs) -> str:
    """The stem of a cell's file. Graphs whose names a file system might confuse share one."""
    return runs.safe(cell["dataset"]).lower().replace(".", "_")


def parts(lines: list[str]) -> Iterator[str]:
    text = ""
    for line in lines:
        if text and len(text) + len(line) > LIMIT:
            yield text
            text = ""
        text += line
    yield text


def check_replaced(results: cells.Results, archived: set[str], replace: bool) -> None:
    """Tell of each archived cell that a newer version takes the place of. Fewer seeds need `replace`."""
    current = {cells.identity(cell.records[0]): cell for cell in [*results.tested, *results.ooc]}
    replaced, shrunk = [], []
    for old in results.superseded:
        new = current.get(cells.identity(old.records[0]))
        if new and (lost := len(archived.intersection(old.values("id")))):
            what = f"{old.description} on {old.condition.name}: {lost} seeds by {len(new)}"
            replaced.append(what)
            if len(new) < lost:
                shrunk.append(what)
    if shrunk and not replace:
        raise UserError(
            f"nothing was archived, as newer runs with fewer seeds would replace {'; '.join(shrunk)}. "
            "Run the other seeds first, or give --replace."
        )
    for what in replaced:
        note(f"replaced {what}")


def archive(folders: list[Path], to: Path, replace: bool = False) -> list[Path]:
    """Merge the folders' current cells into `to`, and return the files written."""
    before, old_files = list(runs.read_all(to)), sorted((to / "records").glob("*.jsonl"))
    if sum(len(path.read_bytes().splitlines()) for path in old_files) != len(before):
        raise UserError(
            f"{to / 'records'} holds damaged lines or a trainer's own output, and rewriting it could lose "
            "them. Repair those lines, or name another folder with --to."
        )
    results = cells.arrange([*before, *(record for folder in folders for record in cells.read(folder))])
    check_replaced(results, {record["id"] for record in before}, replace)

    files = {}
    for name, same_file in runs.grouped([*results.tested, *results.ooc], key=file_name).items():
        lines = [runs.line(record) + "\n" for cell in same_file for record in compact(cell)]
        for number, text in enumerate(parts(lines), 1):
            files[to / "records" / (f"{name}.{number}.jsonl" if number > 1 else f"{name}.jsonl")] = text
    for path, text in files.items():
        write_text(path, text)
    for path in set(old_files) - files.keys():
        path.unlink()
    costs.update(results, to)
    for folder in folders:
        copy_winners(cells.read(folder), folder, to)
    return list(files)


def copy_winners(records: list[Record], source: Path, to: Path) -> None:
    """The settings that tables' searches chose for these runs. Without them, the tables search again."""
    wanted = {record.get("tuned_file") for record in records}
    for path in source.glob("*/tuned/*.json"):
        if (name := path.relative_to(source).as_posix()) in wanted:
            write_text(to / name, path.read_text(encoding="utf-8"))


def unpack(source: Path, to: Path) -> int:
    """Copy an archive's runs by today's code into a folder that lacks them, and count them."""
    absent = (record for record in cells.read(source) if not runs.path_of(to, record).exists())
    records = list(filter(cells.by_todays_code, absent))
    unsearched = [record for record in records if not (to / (record.get("tuned_file") or "")).is_file()]
    copy_winners(unsearched, source, to)  # a winner of the folder's own search stays
    for record in records:
        runs.write(to, record)
    return len(records)
