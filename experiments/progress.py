"""Which seeds of a cell are done, which lists of flips are stored, and why a cell is missing.

A seed is done if its script would not train it again, on the CPU or on a GPU.
"""

import io
import json
from collections.abc import Iterable
from contextlib import redirect_stderr, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import data
import flips
import ooc
from common import methods, missing, runs, settings
from common.errors import Unavailable, UserError
from common.files import cache_dir, write_text
from common.runs import Record
from data import prognn
from data.graph import Graph
from engine import cli, presets, runner
from experiments import commands, search_space, study
from experiments.commands import FlipList
from reports.table_files import Cell


class Progress:
    """The state of one output folder, at one moment."""

    def __init__(self, out: Path):
        self.out = out
        # By graph and tag. Only its files tell the name of a user's graph, so those all stand under "".
        self.stored = runs.grouped(
            runs.read_all(out), key=lambda record: ("" if record["own"] else record["dataset"], record["tag"])
        )
        self.graphs: dict[tuple[str, str, int], Graph] = {}
        self.searched: dict[tuple[str, ...], bool] = {}  # by command: many cells share a search

    def graph(self, cell: Cell, seed: int) -> Graph:
        key = cell.dataset, str(commands.graph_flags(cell)), seed
        if any(dataset != cell.dataset for dataset, *_ in self.graphs):
            self.graphs.clear()  # some are large
        if key not in self.graphs:
            self.graphs[key] = cli.load_graph(commands.parsed(cell, self.out), seed)
        return self.graphs[key]

    def chosen(self, cell: Cell) -> presets.Resolved:
        """The settings that the cell's script would choose."""
        trainer, args = commands.trainer_of(cell), commands.parsed(cell, self.out)
        given = settings.given(args, trainer.settings_class)
        graph = self.graph(cell, 0)
        with redirect_stderr(io.StringIO()):  # the script's remarks on its settings belong in its own log
            return presets.resolve(trainer, graph, args.preset, given, self.out, args.tuned_from)

    def check(self, cell: Cell) -> None:
        """Raise now whatever its commands would refuse on seeing the graph: a split, a preset, the flips."""
        if cell.search_folder:
            self.search(cell)
        else:
            self.chosen(cell)
        graph, run = self.graph(cell, 0), (commands.trainer_of(cell), None)
        if cell.perturb and not flips.aim(graph, cell.perturb, 0, run):
            flips.perturb(graph, cell.perturb)

    def done(self, cell: Cell) -> dict[int, Record]:
        """The cell's records, by seed. Its graph is read only if the folder has runs on it and its split."""
        named = cell.dataset if cell.dataset in data.NAMES else ""
        candidates = self.stored.get((named, cell.flags.get("tag", "")), [])
        if named and (split := cell.flags.get("split")):  # a split may be a download of its own
            candidates = [record for record in candidates if record["split"] in (split, "file")]
        try:
            if not candidates or (cell.search_folder and not self.is_searched(cell)):
                return {}
            chosen = self.chosen(cell)
            name = "ooc" if cell.method == "ooc" else commands.trainer_of(cell).method_name(chosen.settings)
            alike = [record for record in candidates if record["method"] == methods.recorded(name)]
            tried = {(record["seed"], record["device"]) for record in alike}
            stored = [self.run(cell, chosen, *key).stored() for key in sorted(tried) if key[0] < cell.seeds]
        except Unavailable:  # its graph or its flips are gone: the plan fetches them, or says why it cannot
            return {}
        return {record["seed"]: record for record in stored if record}

    def run(self, cell: Cell, chosen: presets.Resolved, seed: int, device: str) -> runner.Run:
        options = cli.run_options(commands.parsed(cell, self.out), torch.device(device))
        if cell.method == "ooc":
            return ooc.AlignmentRun(self.graph(cell, seed), chosen, seed, options)
        return runner.Run(commands.trainer_of(cell), self.graph(cell, seed), chosen, seed, options)

    def search(self, cell: Cell) -> study.Search:
        """The search that comes before the cell, as search.py would define it."""
        trainer, args = commands.trainer_of(cell), commands.parsed(cell, self.out)
        given = settings.given(args, trainer.settings_class)
        graphs = {seed: self.graph(cell, seed) for seed in commands.search_seeds(cell)}
        if "perturb" in cell.search_conditions:
            graphs = {seed: flips.perturb(clean, cell.perturb)[0] for seed, clean in graphs.items()}
        return study.define(
            cell.method,
            graphs,
            runner.Options(self.out / cell.search_folder),
            search_space.GRID if cell.grid else search_space.SPACES,
            held={name: value for name, value in given.items() if name in cell.flags},
            preset=cell.flags.get("preset"),
            grid=cell.grid,
        )

    def is_searched(self, cell: Cell) -> bool:
        """Is the stored winner from the search that would be made today?"""
        command = tuple(commands.searching(cell, self.out))
        if command not in self.searched:
            self.searched[command] = self.has_winner(self.search(cell), cell)
        return self.searched[command]

    def has_winner(self, search: study.Search, cell: Cell) -> bool:
        path = presets.tuned_path(search.options.out, self.graph(cell, 0), search.method)
        if not path.is_file():
            return False
        presets.read_tuned(path)  # refuses a damaged file
        made = json.loads(path.read_bytes()).get("search", {})
        return made.get("study") == search.folder.name and cell.trials in (0, made.get("trials"))

    def absent_list(self, cell: Cell, seed: int) -> FlipList | None:
        """The list of flips that must be made before this seed of the cell can run, if any."""
        if not FlipList.of(cell):
            return None
        graph = self.graph(cell, seed)
        with suppress(Unavailable):
            flips.perturb(graph, cell.perturb)
            return None
        splits = [flips.made_for(self.graph(cell, earlier)) for earlier in range(seed + 1)]
        return FlipList.of(cell, splits.index(splits[seed]))

    @cached_property
    def stored_lists(self) -> list[dict[str, Any]]:
        """What each committed or cached list of flips says of itself."""
        sidecars = []
        for path in (*flips.COMMITTED.glob("*.csv"), *cache_dir().glob("flips/*/*.csv")):
            with suppress(UserError):  # a damaged list must not hide the others
                sidecars.append(flips.provenance(path))
        return sidecars

    def probably_absent_list(self, cell: Cell, seed: int) -> FlipList | None:
        """As `absent_list`, for the plan: it fetches no named graph unless one of its lists may serve."""
        wanted = FlipList.of(cell)
        if wanted and cell.dataset in data.GRAPHS:
            has_one_split = cell.dataset in prognn.STEMS and "split" not in cell.flags
            count = flips.budget(data.describe(cell.dataset), wanted.rate)  # type: ignore[arg-type]
            name = cell.dataset, wanted.attack.name
            alike = (
                about for about in self.stored_lists if (about.get("dataset"), about.get("attack")) == name
            )
            if not any(about["flips"] >= count for about in alike):
                return FlipList.of(cell, 0 if has_one_split else seed)
            if has_one_split:
                return None
        with suppress(Unavailable):
            return self.absent_list(cell, seed)
        return wanted


def explain(out: Path, considered: Iterable[Cell], reasons: dict[Cell, str]) -> None:
    """Tell report.py why these cells are missing. What it was told of other cells stands."""

    def reason(cell: Cell, why: str = "") -> missing.Reason:
        return missing.Reason(why, cell.method, cell.dataset, perturb=cell.perturb or missing.CLEAN)

    def is_settled(old: missing.Reason) -> bool:
        return missing.Reason("", old.method, old.dataset, perturb=old.perturb or missing.CLEAN) in settled

    settled = set(map(reason, considered))
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".missing.lock"):
        old = missing.read(out)
        new = list(dict.fromkeys(reason(cell, why) for cell, why in reasons.items()))
        new += [kept for kept in old if not is_settled(kept)]
        if new != old:
            lines = [f"format = {missing.FORMAT}"]
            for entry in map(asdict, new):  # a JSON string is a TOML string
                texts = {key: json.dumps(text, ensure_ascii=False) for key, text in entry.items() if text}
                lines += ["", "[[missing]]", *(f"{key} = {text}" for key, text in texts.items())]
            write_text(out / "missing.toml", "\n".join(lines) + "\n")
