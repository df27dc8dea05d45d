"""A cell as the commands that make it: its script's, its search's, and that of its attack."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import data
import flips
from common import methods, settings
from common.errors import UserError
from common.settings import flag
from engine import cli, presets
from engine.trainer import Trainer
from experiments import search_space, study
from reports.table_files import Cell, require

# The flags of a script that a table cannot give, since run_all.sh decides them.
RESERVED = "first_seed out json save show log_dir no_test tuned_from device backend"


def words(flags: Mapping[str, Any]) -> list[str]:
    """{"hidden": 64, "erl": False} is --hidden 64 --no-erl."""
    line = []
    for name, value in flags.items():
        if isinstance(value, bool):
            line += [flag(name if value else f"no-{name}")]
        elif isinstance(value, list):
            line += [flag(name), *map(str, value)]
        else:
            line += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return line


def name_of(cell: Cell) -> str:
    flags = {name: value for name, value in cell.flags.items() if name != "groups"}
    return " ".join([methods.recorded(cell.method), "on", Path(cell.dataset).name, *words(flags)])


@cache
def trainer_of(cell: Cell) -> Trainer:
    method = "dagcn" if cell.method == "ooc" else cell.method  # ooc.py takes DaGCN's settings
    return search_space.trainer_named(method)[0].with_own_models(cell.flags)


def training(cell: Cell, out: Path) -> list[str]:
    """The command that trains it, apart from the seeds and --out."""
    script, selecting = ("ooc", {}) if cell.method == "ooc" else methods.script_of(cell.method)
    flags = selecting | {"dataset": cell.dataset} | cell.flags
    if cell.search_folder:  # the winner takes the place of the preset, from which the search started
        flags.pop("preset", None)
        flags["tuned_from"] = out.absolute() / cell.search_folder
    return [f"{script}.py", *words(flags)]


def searching(cell: Cell, out: Path) -> list[str]:
    """The command of its search, which holds fixed the settings that the cell names."""
    names = [field.name for field in fields(trainer_of(cell).settings_class)]
    held = [f"{name}={value}" for name, value in cell.flags.items() if name in names]
    flags = {"method": cell.method, **graph_flags(cell)}
    flags |= cell.search_conditions
    flags |= {"set": held} if held else {}
    flags |= {"grid": True} if cell.grid else {"trials": cell.trials}
    flags |= {"seeds": len(search_seeds(cell)), "out": out.absolute() / cell.search_folder}
    return ["search.py", *words(flags)]


def search_seeds(cell: Cell) -> range:
    """The seeds of each trial of its search. The published grid was tried on split 0."""
    return range(1 if cell.grid else study.SEEDS if cell.trials else 0)


@cache
def graph_flags(cell: Cell) -> dict[str, Any]:
    """The cell's flags that say which graph to read, and how."""
    cli.add_graph_flags(parser := cli.Parser(None))
    names = vars(parser.parse_args([]))
    return {"dataset": cell.dataset} | {name: value for name, value in cell.flags.items() if name in names}


@cache
def parsed(cell: Cell, out: Path) -> argparse.Namespace:
    """The cell's command, as its script reads it. A mistake that shows without the graph is a UserError."""
    trainer = trainer_of(cell)
    parser = cli.parser_for(trainer, None)
    parser.exit_on_error = False
    known = [name for name in vars(parser.parse_args([])) if name not in RESERVED.split()]
    for name in cell.flags:
        require(name, known, f"setting of {methods.recorded(cell.method)}")
    try:
        args, unread = parser.parse_known_args([*training(cell, out)[1:], "--out", str(out)])
    except argparse.ArgumentError as error:
        raise UserError(f"{error}.") from None
    if unread:
        raise UserError(f"a value is of the wrong kind: {' '.join(unread)}. A switch is true or false.")
    given = dict(trainer.implied(settings.given(args, trainer.settings_class)))
    settings.create(trainer.settings_class, presets.from_tables(trainer, ["general"], given) | given)
    if not Path(cell.dataset).is_absolute():  # the reader has made every existing path so
        data.describe(cell.dataset)
    if cell.perturb and not Path(cell.perturb).is_absolute():
        attack, _, rate = cell.perturb.rpartition(":")
        if not flips.attack_named(attack).is_known:
            require(attack or rate, [*flips.PUBLISHED, *flips.NAMES], "attack or file of flips")
        if not re.fullmatch(r"0?\.\d+|[01](\.0*)?", rate):
            raise UserError("the rate of an attack is a share of the edges from 0 to 1, as in dice:0.05.")
    return args


@dataclass(frozen=True)
class FlipList:
    """One of our own attacks on a graph. attacks.py makes it, unless it is committed or cached."""

    graph: tuple[str, ...]  # the flags that load it, --dataset first
    attack: flips.Attack  # with the lowest seed that draws the split under attack
    rate: float

    @classmethod
    def of(cls, cell: Cell, seed: int = 0) -> "FlipList | None":
        """The list that a cell needs. Only a greedy attack's is made apart from the run."""
        name, _, rate = cell.perturb.rpartition(":")
        attack = flips.attack_named(name, seed)
        return (
            cls(tuple(words(graph_flags(cell))), attack, float(rate))
            if name and attack.method in flips.GREEDY
            else None
        )

    @property
    def dataset(self) -> str:
        return self.graph[1]

    @property
    def name(self) -> str:
        split = f", split {self.attack.seed}" if self.attack.seed else ""
        return f"{self.attack.name}:{self.rate:g} flips of {Path(self.dataset).name}{split}"

    @property
    def command(self) -> list[str]:
        flags = {name: value for name, value in asdict(self.attack).items() if value}
        return ["attacks.py", *self.graph, *words(flags | {"rate": self.rate})]

    def contains(self, other: "FlipList") -> bool:
        """Does making this list make the other? A greedy list starts with that of every smaller budget."""
        return (other.graph, other.attack) == (self.graph, self.attack) and other.rate <= self.rate
