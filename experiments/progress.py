"""Which seeds of a cell are done, and why a cell is not.

A seed is done if its script would not train it again, on the CPU or on a GPU.
"""

import argparse
import json
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import data
from common import fingerprint, missing, runs, settings
from common.errors import Unavailable
from common.files import ROOT, digest, write_text
from common.runs import Record
from data.graph import Graph
from engine import cli, presets, runner
from engine.trainer import Trainer, trainer_for
from experiments import search_space, study
from experiments.stages import Cell


@cache
def parser_of(trainer: Trainer) -> argparse.ArgumentParser:
    return cli.parser_for(trainer, None)


def parsed(cell: Cell) -> tuple[Trainer, argparse.Namespace]:
    """The cell's command, as its script reads it. ooc.py takes DaGCN's settings."""
    trainer, _ = trainer_for("dagcn" if cell.method == "ooc" else cell.method)
    return trainer, parser_of(trainer).parse_args(cell.command[1:])


@dataclass(frozen=True)
class RememberingTrainer(Trainer):
    """Taking a fingerprint is slow, and of the settings only the texts bear on it."""

    codes: dict[tuple[str, ...], str] = field(default_factory=dict)

    def code(self, s: Any) -> str:
        key = (self.script, *(value for value in astuple(s) if isinstance(value, str)))
        if key not in self.codes:
            self.codes[key] = super().code(s)
        return self.codes[key]


class Progress:
    """Of one output folder, at one moment."""

    def __init__(self, out: Path):
        self.out = out
        self.stored = runs.grouped(runs.read_all(out), key=lambda record: record["method"])
        self.graphs: dict[tuple[Any, ...], Graph] = {}
        self.codes: dict[tuple[str, ...], str] = {}

    def done(self, cell: Cell) -> dict[int, Record]:
        """By seed. A graph is read only if there are records that might be the cell's."""
        trainer, args = parsed(cell)
        candidates = [
            record
            for record in self.stored.get(cell.method, [])
            if (record["dataset"] == cell.graph or cell.graph not in data.NAMES)
            and (record["seed"] < cell.seeds and record["tag"] == args.tag)
            and (record["perturb"] in (args.perturb, Path(args.perturb).name))
        ]
        if not candidates:
            return {}
        trainer = RememberingTrainer(**vars(trainer), codes=self.codes)
        given = settings.given(args, trainer.settings_class)
        try:
            graph = self.graph(args, 0)
            if cell.tuned_in and not self.searched(cell, args, cell.tuned_in):
                return {}
            chosen = presets.resolve(trainer, graph, args.preset, given, self.out, args.tuned_from)
            alike = [record for record in candidates if record["changed"] == chosen.changed]
            found = [self.current(record, trainer, args, chosen) for record in alike]
        except Unavailable:  # its graph or its flips are gone: the plan fetches them, or says why it cannot
            return {}
        return {record["seed"]: record for record in found if record}

    def searched(self, cell: Cell, args: argparse.Namespace, folder: Path) -> bool:
        """Is the winner in `folder` from the search that would be made today?"""
        path = presets.tuned_path(folder, self.graph(args, 0), cell.method)
        if not path.is_file():
            return False
        presets.read_tuned(path)  # refuses a damaged file
        seeds, space = (study.SEEDS, search_space.SPACES) if cell.trials else (1, search_space.GRID)
        graphs = {seed: self.graph(args, seed) for seed in range(seeds)}
        search = study.define(cell.method, graphs, runner.Options(folder), space, grid=not cell.trials)
        made = json.loads(path.read_bytes()).get("search", {})
        return made.get("study") == search.folder.name and cell.trials in (0, made.get("trials"))

    def graph(self, args: argparse.Namespace, seed: int) -> Graph:
        key = (args.dataset, args.split, args.directed, seed)
        if self.graphs and next(iter(self.graphs))[0] != args.dataset:
            self.graphs.clear()  # some are large
        if key not in self.graphs:
            self.graphs[key] = cli.load_graph(args, seed)
        return self.graphs[key]

    def current(
        self, like: Record, trainer: Trainer, args: argparse.Namespace, chosen: presets.Resolved
    ) -> Record | None:
        """The stored record that the script would answer with, for this one's seed and device."""
        seed, device = like["seed"], torch.device(like["device"])
        graph = self.graph(args, seed)
        if like["method"] == "ooc":
            wanted = runner.identity(
                fingerprint.of_run(ROOT / "ooc.py", {}), "ooc", graph, chosen, seed, device
            )
            wanted["settings"] = {name: wanted["settings"].get(name) for name in like["settings"]}
            return runs.finished(self.out, wanted | {"id": digest(wanted)}, quiet=True)
        options = runner.Options(
            device=device,
            perturb=args.perturb,
            tag=args.tag,
            test=not args.no_test,
            groups=args.groups,
            test_curve=args.test_curve,
        )
        return runs.finished(self.out, runner.planned(trainer, graph, chosen, seed, options)[0], quiet=True)


def explain(out: Path, considered: Iterable[Cell], reasons: dict[Cell, str]) -> None:
    """Tell report.py why these cells are missing. What it was told of other cells stands."""

    def about(cell: Cell, why: str = "") -> missing.Reason:
        return missing.Reason(why, cell.method, cell.graph, perturb=cell.perturb or missing.CLEAN)

    def key(one: missing.Reason) -> tuple[str, ...]:
        return one.method, one.dataset, one.perturb or missing.CLEAN

    settled = {key(about(cell)) for cell in considered}
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".missing.lock"):
        old = missing.read(out)
        new = [about(cell, why) for cell, why in reasons.items()]
        new = [*dict.fromkeys(new), *(one for one in old if key(one) not in settled)]
        if new != old:
            lines = [f"format = {missing.FORMAT}"]
            for one in new:  # a JSON string is a TOML string
                texts = {
                    name: json.dumps(text, ensure_ascii=False) for name, text in asdict(one).items() if text
                }
                lines += ["", "[[missing]]", *(f"{name} = {text}" for name, text in texts.items())]
            write_text(out / "missing.toml", "\n".join(lines) + "\n")
