"""Copy the current cells of run folders into results/records/, compactly, to be committed.

    python archive.py runs

They are merged with what is there, one file for each graph. Design runs and superseded ones are left out.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import cells
import runs
from errors import UserError, note, run_script
from runs import Record
from storage import runs_dir, write_text

LIMIT = 600_000  # bytes; a graph with more goes on in NAME.2.jsonl
CURVES = ("gcn", "dagcn")  # the methods whose loss plots.py draws


def compact(record: Record) -> Record:
    if record["method"] in CURVES and (not record["changed"] or record["tag"] == cells.QUICK):
        return record
    return record | {"details": {key: value for key, value in record["details"].items() if key != "curve"}}


def file_name(cell: cells.Cell) -> str:
    """Graphs whose names a file system might confuse share a file."""
    return runs.safe(cell["dataset"]).lower().replace(".", "_")


def parts(lines: list[str]) -> Iterator[str]:
    text = ""
    for line in lines:
        if text and len(text) + len(line) > LIMIT:
            yield text
            text = ""
        text += line
    yield text


def archive(folders: list[Path], to: Path) -> dict[Path, str]:
    """The files written, and their text."""
    before, old_files = list(runs.read_all(to)), sorted((to / "records").glob("*.jsonl"))
    if sum(len(path.read_bytes().splitlines()) for path in old_files) != len(before):
        raise UserError(
            f"{to / 'records'} holds damaged lines or a trainer's own output, and rewriting it could lose "
            "them. Repair those lines, or name another folder with --to."
        )
    shelf = cells.arrange([*before, *(record for folder in folders for record in cells.read(folder))])
    current, archived = [*shelf.tested, *shelf.ooc], {record["id"] for record in before}
    for cell in shelf.superseded:
        if lost := len(archived.intersection(cell.values("id"))):
            what = f"{cell.name} {cell.flags}".strip()
            note(f"{what} on {cell.place.name}, {cell['preset']}: newer runs replace {lost} archived.")

    files = {}
    for name, found in cells.grouped(current, file_name).items():
        lines = [runs.line(compact(record)) + "\n" for cell in found for record in cell.records]
        for number, text in enumerate(parts(lines), 1):
            files[to / "records" / f"{name}{f'.{number}' * (number > 1)}.jsonl"] = text
    for path, text in files.items():
        write_text(path, text)
    for path in set(old_files) - files.keys():
        path.unlink()
    return files


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="*", type=Path, default=[runs_dir()], help="default: runs/")
    parser.add_argument(
        "--to", type=Path, default=runs_dir().with_name("results"), metavar="DIR", help="default: results/"
    )
    args = parser.parse_args(argv)
    files = archive(args.folders, args.to)
    for path, text in files.items():
        print(f"{path}: {len(text.splitlines())} records, {len(text) / 1024:.0f} KiB")
    if not files:
        note("nothing to archive: these folders hold design runs alone.")


if __name__ == "__main__":
    run_script(main)
