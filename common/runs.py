"""Records on disk: one for each finished run. docs/formats.md describes them."""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from common import released
from common.errors import UserError, note
from common.files import ROOT, write_text

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
FORMAT = 1
Record = dict[str, Any]
REQUIRED: dict[str, Any] = {
    **dict.fromkeys(
        ("id", "method", "dataset", "split", "graph", "perturb", "preset", "tag", "code", "made"), str
    ),
    **dict.fromkeys(("settings", "changed", "details"), dict),
    **dict.fromkeys(("seed", "epochs"), int),
    **dict.fromkeys(("val_acc", "seconds"), int | float),
    "test_acc": int | float | None,
}


@cache
def commit() -> str | None:
    """The checkout's commit, with a + if tracked scripts or settings differ from it. None outside git."""

    def git(*words: str) -> str:
        return subprocess.run(
            ["git", *words], cwd=ROOT, capture_output=True, text=True, check=True
        ).stdout.strip()

    try:
        git("ls-files", "--error-unmatch", __file__)  # an installed copy may lie inside another repository
        edited = git("diff", "HEAD", "--", "*.py", "*.toml")
        return git("rev-parse", "--short=10", "HEAD") + ("+" if edited else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def safe(name: str) -> str:
    """A user's text as part of a file name."""
    return re.sub(r"[^\w.-]+", "_", name).strip(".")[:40] or "_"


def path_of(out: Path, record: Record) -> Path:
    return (
        out
        / "records"
        / safe(record["dataset"])
        / f"{safe(record['method'])}-{record['seed']}-{record['id']}.json"
    )


def line(record: Record) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False)


def write(out: Path, record: Record) -> None:
    write_text(path_of(out, record), line(record) + "\n")


def parse(text: bytes, where: str, quiet: bool = False) -> Record | None:
    """A record, with the old meaning of any setting that it lacks. None, and a note, if it is damaged."""
    try:
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise UserError(
                f"{where} has record format {record['format']}, from a later release. Update this one."
            )
        if all(isinstance(record[key], kind) for key, kind in REQUIRED.items()):
            return record | {"settings": released.completed(record["method"], record["settings"])}
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    if not quiet:
        note(f"{where} is damaged and does not count. Running its command again replaces it.")
    return None


def finished(out: Path, record: Record, quiet: bool = False) -> Record | None:
    """The stored record with this one's identity."""
    path = path_of(out, record)
    stored = parse(path.read_bytes(), str(path), quiet) if path.is_file() else None
    return stored if stored and stored["id"] == record["id"] and not is_provisional(stored) else None


def is_provisional(record: Record) -> bool:
    """Did part of the run lack memory or a library? Then the same command tries that part again."""
    return bool(record["details"].get("provisional"))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def last_asked(record: Record) -> str:
    """When a command last gave this record as its answer. Reports show the version asked for last."""
    return str(record.get("reused", record["made"]))


def reuse(out: Path, record: Record) -> Record:
    """Answer with a stored record. If an edit that is now undone has run since, this one is current again."""
    path = path_of(out, record)
    for other in path.parent.glob(path.name.replace(record["id"], "*")):
        rival = parse(other.read_bytes(), str(other), quiet=True)
        if rival and rival["tag"] == record["tag"] and last_asked(rival) > last_asked(record):
            write(out, record := record | {"reused": now()})
            break
    return record


def read_all(folder: Path) -> Iterator[Record]:
    """Every record in folder/records: one to a .json file, or one to a line in .jsonl files."""
    for path in sorted((folder / "records").rglob("*.json*")):
        if path.suffix == ".json":
            texts = {str(path): path.read_bytes()}
        elif path.suffix == ".jsonl":
            texts = {f"{path}, line {n}": text for n, text in enumerate(path.read_bytes().splitlines(), 1)}
        else:
            continue
        yield from filter(None, (parse(text, where) for where, text in texts.items()))


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
