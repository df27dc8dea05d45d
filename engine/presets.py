"""From a preset's name and a user's flags to the settings of a run. docs/editing.md gives the rules."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

import data
from common import methods, released, settings
from common.errors import UserError
from common.files import ROOT, digest, write_text
from common.runs import safe
from data.graph import Graph, hash_arrays
from engine.inputs import edge_weights
from engine.trainer import Trainer

PRESETS = ("released", "paper", "tuned", "committed", "general")
FORMAT = 1  # of a tuned-settings file
COMMITTED = ROOT / "results"
SIBLINGS = {"cornell5": "amherst41"}  # a graph with no search of its own takes its smaller sibling's result
MANY_LABELS = 250  # training nodes in the average class
MANY_NEIGHBOURS = 50  # of the average node
MANY_NODES = 100_000  # about where an index finds similar nodes sooner than comparing all pairs
RARE = 0.15  # a class is rare with fewer training nodes than this share of the commonest class's
FOR_RARE_CLASSES = {"oversample": True, "metric": "balanced-accuracy", "select": "score"}


@dataclass(frozen=True)
class Resolved:
    settings: Any
    preset: str
    changed: dict[str, Any]  # where the settings differ from the preset
    tuned_file: str = ""  # results/tuned/NAME if committed; tuned/NAME if from the user's own search
    replaced: dict[str, Any] = field(default_factory=dict)  # where the preset overrides a script's default

    def replacements(self) -> str:
        """A line for the user, who may have edited a default that this run does not use. Empty if none."""
        values = ", ".join(f"{name} {value}" for name, value in self.replaced.items())
        return values and f"preset {self.preset} replaces these defaults of the script: {values}"


def resolve(
    trainer: Trainer,
    graph: Graph,
    preset: str | None,
    given: Mapping[str, Any],
    out: Path | None = None,
    tuned_from: Path | None = None,
) -> Resolved:
    """The flags `given`, laid over a preset. Only `tuned` reads a user's own search, from `out`.

    `tuned_from` names the one folder to read tuned settings from, and implies that preset.
    """
    given = trainer.implied(given)
    trainer = trainer.with_own_models(given)
    usual = untuned_preset(trainer, graph, given)
    start = settings.create(trainer.settings_class, preset_values(trainer, graph, usual, given))
    method = trainer.method_name(start)
    folders = [out, COMMITTED] if out and preset == "tuned" else [COMMITTED]
    if tuned_from:
        preset, folders = "tuned", [tuned_from]
    path = find_tuned(folders, graph, method)

    if preset is None:
        fallback = "tuned" if path and usual == "general" else usual
        preset = published_values(trainer, graph, given).get("default", fallback)
    tuned_file = ""
    if preset not in ("tuned", "committed"):
        values = preset_values(trainer, graph, preset, given)
    elif path is None:
        raise UserError(
            f"{method} has no tuned settings for {graph.name} with a {graph.split} split in "
            f"{' or '.join(str(folder / 'tuned') for folder in folders)}. "
            "Run search.py on it with the same --out and give --preset tuned, or choose --preset released."
        )
    else:
        preset, values = "tuned", released.completed(method, read_tuned(path), trainer.settings_class)
        tuned_file = "/".join(path.parts[-2 if path.parent.parent == out != COMMITTED else -3 :])

    before = asdict(settings.create(trainer.settings_class, values))
    final = settings.create(trainer.settings_class, {**values, **given})
    if getattr(final, "weighted", False):
        edge_weights(graph)  # refuses a graph without them, before anything has trained
    changed = {
        name: value
        for name, value in asdict(final).items()
        if value != before[name] and name not in trainer.method_fields
    }
    defaults = {setting.name: setting.default for setting in fields(final) if setting.name not in given}
    replaced = {name: before[name] for name in defaults if name in values and before[name] != defaults[name]}
    return Resolved(trainer.finalise(final, graph, given), preset, changed, tuned_file, replaced)


def untuned_preset(trainer: Trainer, graph: Graph, given: Mapping[str, Any]) -> str:
    """`released` where the method's authors published settings for this graph, and else `general`."""
    published = published_values(trainer, graph, given).keys() - trainer.method_fields
    return "released" if published else "general"


def published_values(trainer: Trainer, graph: Graph, given: Mapping[str, Any]) -> dict[str, Any]:
    return from_tables(trainer, graph_level(graph), given)


def graph_level(graph: Graph) -> list[str]:
    """The level that holds a named graph's published settings: photo, or photo/SPLIT under another split."""
    if not built_in(graph):
        return []
    return [graph.name if standard(graph) else f"{graph.name}/{graph.split}"]


def preset_values(trainer: Trainer, graph: Graph, preset: str, given: Mapping[str, Any]) -> dict[str, Any]:
    levels = ["general", *traits(graph)]
    if preset != "general":
        levels += ["released", *graph_level(graph)]
    if preset == "paper":
        levels += ["paper"]
    values = from_tables(trainer, levels, given)
    values.pop("default", None)
    values |= getattr(trainer.settings_class, "own_defaults", {})  # the keywords of a user's model
    return values | FOR_RARE_CLASSES if has_rare_class(graph) else values


def from_tables(trainer: Trainer, levels: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The tables [section.level] laid over each other. A table's name may list several levels."""
    values: dict[str, Any] = {}
    for _ in range(2):  # the first pass can choose a variant, which has a section of its own
        chosen = {name: value for name, value in {**values, **given}.items() if name in trainer.method_fields}
        sections = trainer.preset_sections(settings.create(trainer.settings_class, chosen))
        values = {}
        for level in levels:
            for section in sections:
                for names, table in tables(trainer.preset_file).get(section, {}).items():
                    if level in names.split():
                        values |= table
        values |= chosen
    return values


@cache
def tables(file: str) -> dict[str, Any]:
    path = ROOT / "paper" / file
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def traits(graph: Graph) -> list[str]:
    """The levels of a preset file that apply to a kind of graph."""
    many_labels = len(graph.train) >= MANY_LABELS * graph.classes
    many_neighbours = graph.adj.nnz >= MANY_NEIGHBOURS * graph.nodes
    holds = {
        "words": has_words(graph),
        "dense": many_labels and many_neighbours,
        "own": not built_in(graph),
        "large": graph.nodes >= MANY_NODES,
    }
    return [name for name in holds if holds[name]]


def has_words(graph: Graph) -> bool:
    """Are the features like a bag of words: sparse and positive, with no measurement that all nodes have?"""
    x: Any = graph.x
    if not sp.issparse(x) or not x.nnz or x.data.min() < 0:
        return False
    return np.bincount(x.indices[x.data != 1], minlength=1).max() < 0.9 * graph.nodes


def has_rare_class(graph: Graph) -> bool:
    """Is a class rare among the training labels of a user's graph? Named graphs keep their protocol."""
    counts = np.bincount(graph.y[graph.train], minlength=1)
    return not built_in(graph) and bool(((counts > 0) & (counts < RARE * counts.max())).any())


def built_in(graph: Graph) -> bool:
    """Is this one of the named graphs? The name alone does not tell: a user's folder may be called cora."""
    return graph.name in data.NAMES and graph.ids is None and graph.encoding is None


def standard(graph: Graph) -> bool:
    """Is this a named graph under its usual split, the one that published settings and figures are for?"""
    return built_in(graph) and graph.split == data.describe(graph.name).split


def graph_hash(graph: Graph) -> str:
    """A hash of the features, edges and labels, whatever the split."""
    return digest([graph.content_hash, hash_arrays(graph.y)])


def tuned_path(folder: Path, graph: Graph, method: str) -> Path:
    name = graph.name if built_in(graph) else f"{safe(graph.name)}-{graph_hash(graph)}"
    return folder / "tuned" / f"{name}-{graph.split}-{safe(methods.recorded(method))}.json"


def find_tuned(folders: list[Path], graph: Graph, method: str) -> Path | None:
    graphs = [graph, replace(graph, name=SIBLINGS[graph.name])] if graph.name in SIBLINGS else [graph]
    paths = (tuned_path(folder, searched, method) for searched in graphs for folder in folders)
    return next(filter(Path.is_file, paths), None)


def write_tuned(folder: Path, graph: Graph, method: str, chosen: Any, search: Mapping[str, Any]) -> Path:
    """Save the settings that a search chose. `search` says how: trials, seeds, validation score."""
    path = tuned_path(folder, graph, method)
    content = {"format": FORMAT, "search": search, "settings": asdict(chosen)}
    write_text(path, json.dumps(content, indent=1) + "\n")
    return path


def read_tuned(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] == FORMAT:
            return dict(content["settings"])
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is damaged or from a later release. Delete it, and run search.py again.")
