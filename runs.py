"""Records on disk, and the fingerprint of the code that made them. docs/records.md describes the format."""

import ast
import json
import re
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from errors import UserError, note
from storage import ROOT, digest, write_text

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
def fingerprint(script: str | Path) -> str:
    """A hash of a script and of every sibling that it imports, directly or not.

    Comments, docstrings and layout do not count. Nor does `data/`: what it produced is in the graph's hash.
    """
    code: dict[str, str] = {}
    waiting = [Path(script).resolve()]
    while waiting:
        if (path := waiting.pop()).name not in code:
            code[path.name], imported = essence(path)
            found = (folder / f"{name}.py" for name in imported for folder in (ROOT, path.parent))
            waiting += filter(Path.is_file, found)
    return digest(code)


@cache
def essence(path: Path) -> tuple[str, set[str]]:
    """A file's code without its prose, and the modules that it imports."""
    tree, imported = ast.parse(path.read_bytes()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module or "")
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree), imported


@cache
def commit() -> str | None:
    """The checkout's commit, with a + if tracked scripts or settings differ from it. None outside git."""

    def git(*words: str) -> str:
        return subprocess.run(
            ["git", *words], cwd=ROOT, capture_output=True, text=True, check=True
        ).stdout.strip()

    try:
        git("ls-files", "--error-unmatch", "runs.py")  # an installed copy may lie inside another repository
        return git("rev-parse", "--short=10", "HEAD") + (
            "+" if git("diff", "HEAD", "--", "*.py", "*.toml") else ""
        )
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
    """A record, or None and a note if it is damaged."""
    try:
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise UserError(
                f"{where} has record format {record['format']}, from a later release. Update this one."
            )
        if all(isinstance(record[key], kind) for key, kind in REQUIRED.items()):
            return record
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    if not quiet:
        note(f"{where} is damaged and does not count. Running its command again replaces it.")
    return None


def finished(out: Path, record: Record, quiet: bool = False) -> Record | None:
    """The stored record with this one's identity."""
    path = path_of(out, record)
    found = parse(path.read_bytes(), str(path), quiet) if path.is_file() else None
    return found if found and found["id"] == record["id"] else None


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
