"""Which seeds of a cell are done, and why a cell is not.

A seed is done if it has a sound record of today's code, settings and graph.
"""

import importlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from filelock import FileLock

import cli
import data
import missing
import presets
import runs
import settings
from experiments import Cell
from storage import ROOT, write_text


class Progress:
    def __init__(self, out: Path):
        self.out = out
        self.records: dict[tuple[str, str], list[runs.Record]] = defaultdict(list)
        for record in runs.read_all(out):
            self.records[record["method"], record["dataset"]].append(record)

    def to_do(self, cell: Cell) -> list[int]:
        """The script itself has the last word on these: it skips a seed that turns out to be there."""
        records = self.records[cell.method, cell.graph]
        try:
            done = {record["seed"] for record in filter(self.belongs_to(cell), records)} if records else set()
        except Exception:  # a script that is broken or a graph that is gone: running the cell says which
            done = set()
        return [seed for seed in range(cell.seeds) if seed not in done]

    def belongs_to(self, cell: Cell) -> Callable[[runs.Record], bool]:
        """A test of records, whatever their seed and device. ooc.py keeps some of DaGCN's settings."""
        script, *words = cell.command
        trains = cell.method != "ooc"
        trainer = importlib.import_module(Path(script).stem if trains else "train_dagcn").TRAINER
        args = cli.parser_for(trainer, None).parse_args(words)
        graph, given = data.load(cell.graph, 0, args.split), settings.given(args, trainer.family.kind)
        chosen = presets.resolve(trainer.family, graph, args.preset, given, self.out)
        values = asdict(chosen.settings)
        wanted = {
            "code": runs.fingerprint(ROOT / script),
            "split": graph.split,
            "perturb": "",
            "tag": args.tag,
            "preset": chosen.preset,
            "changed": chosen.changed,
        }
        return lambda record: (
            wanted.items() <= record.items()
            and record["settings"].items() <= values.items()
            and (record["test_acc"] is not None or not trains)
            and (not args.groups or "groups" in record["details"]["test"])
            and record["task"] == task_hash(cell.graph, graph.split, record["seed"])
        )


@cache
def task_hash(graph: str, split: str, seed: int) -> str:
    return data.load(graph, seed, split).task_hash


def explain(out: Path, considered: Iterable[Cell], reasons: dict[Cell, str]) -> None:
    """Tell report.py why these cells are missing. What it was told of other methods and graphs stands."""
    settled = {(cell.method, cell.graph) for cell in considered}
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".missing.lock"):
        old = missing.read(out)
        new = [missing.Reason(why, cell.method, cell.graph) for cell, why in reasons.items()]
        new = [*dict.fromkeys(new), *(one for one in old if (one.method, one.dataset) not in settled)]
        if new != old:
            lines = [f"format = {missing.FORMAT}"]
            for one in new:  # a JSON string is a TOML string
                texts = {
                    key: json.dumps(text, ensure_ascii=False) for key, text in asdict(one).items() if text
                }
                lines += ["", "[[missing]]", *(f"{key} = {text}" for key, text in texts.items())]
            write_text(out / "missing.toml", "\n".join(lines) + "\n")
