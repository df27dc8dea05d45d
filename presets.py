"""From a preset's name and a user's flags to the settings of a run. docs/settings.md gives the rules."""

import json
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import data
import settings
from data.graph import Graph, hash_arrays
from errors import UserError
from runs import safe
from storage import ROOT, digest, write_text

PRESETS = ("released", "paper", "tuned", "general")
FORMAT = 1  # of a tuned-settings file
SIBLINGS = {"cornell5": "amherst41"}  # a graph with no search of its own takes its smaller sibling's result


@dataclass(frozen=True)
class Family:
    """One trainer's settings."""

    kind: type  # the dataclass
    file: str  # in paper/
    naming: tuple[str, ...]  # the settings that choose the method, rather than adjust it
    method: Callable[[Any], str]  # its name in records
    sections: Callable[[Any], list[str]]  # those of the file that apply, weakest first
    # (settings, graph, the flags given, --out) -> the settings, with any that follow from other presets
    complete: Callable[[Any, Graph, Mapping[str, Any], Path], Any] = lambda s, graph, given, out: s


@dataclass(frozen=True)
class Resolved:
    settings: Any
    preset: str
    changed: dict[str, Any]  # where the settings differ from the preset


@cache
def tables(file: str) -> dict[str, Any]:
    path = ROOT / "paper" / file
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def built_in(graph: Graph) -> bool:
    """A user's folder may be called cora too."""
    return graph.name in data.NAMES and graph.ids is None and graph.encoding is None


def standard(graph: Graph) -> bool:
    """Is this a named graph under its usual split, the one that published settings and figures are for?"""
    return built_in(graph) and graph.split == data.describe(graph.name).split


def graph_hash(graph: Graph) -> str:
    """Features, edges and labels, whatever the split."""
    return digest([graph.content_hash, hash_arrays(graph.y)])


def from_tables(family: Family, levels: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The tables [section.level] laid over each other. A table's name may list several levels."""
    values: dict[str, Any] = {}
    for _ in range(2):  # the first pass can choose a variant, which has a section of its own
        chosen = {name: value for name, value in {**values, **given}.items() if name in family.naming}
        sections, values = family.sections(settings.create(family.kind, chosen)), {}
        for level in levels:
            for section in sections:
                for names, table in tables(family.file).get(section, {}).items():
                    values |= table if level in names.split() else {}
        values |= chosen
    return values


def resolve(
    family: Family, graph: Graph, preset: str | None, given: Mapping[str, Any], out: Path
) -> Resolved:
    here = [graph.name] if standard(graph) else []
    published = from_tables(family, here, given)
    usual = "released" if published.keys() - family.naming else None

    def values_of(name: str) -> dict[str, Any]:
        levels = {"released": ["released", *here], "paper": ["released", *here, "paper"]}.get(name, [])
        values = from_tables(family, ["general", *levels], given)
        values.pop("default", None)
        return values

    method = family.method(settings.create(family.kind, values_of(usual or "general")))
    preset = preset or published.get("default") or usual
    tuned = read_tuned(out, graph, method) if preset in (None, "tuned") else None
    preset = preset or ("general" if tuned is None else "tuned")
    if preset == "tuned" and tuned is None:
        raise UserError(
            f"{method} has no tuned settings for {graph.name} with a {graph.split} split. "
            "Run search.py on it with the same --out, or choose --preset released."
        )
    base = values_of(preset) if tuned is None else tuned
    before, final = (
        asdict(settings.create(family.kind, base)),
        settings.create(family.kind, {**base, **given}),
    )
    changed = {name: value for name, value in asdict(final).items() if value != before[name]}
    changed = {name: changed[name] for name in changed if name not in family.naming}
    return Resolved(family.complete(final, graph, given, out), preset, changed)


def tuned_path(folder: Path, graph: Graph, method: str) -> Path:
    name = graph.name if built_in(graph) else f"{safe(graph.name)}-{graph_hash(graph)}"
    return folder / "tuned" / f"{name}-{graph.split}-{safe(method)}.json"


def write_tuned(folder: Path, graph: Graph, method: str, chosen: Any, search: Mapping[str, Any]) -> Path:
    """Save the settings that a search chose. `search` says how: trials, seeds, validation score."""
    path = tuned_path(folder, graph, method)
    write_text(
        path, json.dumps({"format": FORMAT, "search": search, "settings": asdict(chosen)}, indent=1) + "\n"
    )
    return path


def read_tuned(out: Path, graph: Graph, method: str) -> dict[str, Any] | None:
    """A user's own search comes before the committed one."""
    graphs = [graph, replace(graph, name=SIBLINGS[graph.name])] if graph.name in SIBLINGS else [graph]
    for path in (tuned_path(folder, one, method) for one in graphs for folder in (out, ROOT / "results")):
        if path.is_file():
            try:
                found = json.loads(path.read_bytes())
                if found["format"] == FORMAT:
                    return dict(found["settings"])
            except (ValueError, KeyError, TypeError):
                pass
            raise UserError(f"{path} is damaged or from a later release. Delete it, and run search.py again.")
    return None
