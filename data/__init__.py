"""Graphs by name or by path.

graph = data.load("cora")
graph = data.load("amherst41", seed=3)  # split number 3
graph = data.load("my/folder")
"""

import difflib
import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import scipy.sparse as sp

from common.errors import Unavailable, UserError, note
from common.files import cache_dir
from data import fetch, npz, own, prognn, snapshot, splits, synthetic
from data.catalogue import GRAPHS, TUNEDGNN_SPLITS, Facts
from data.graph import UNLABELLED, Graph
from data.ogbn import ogb_accuracy
from data.reading import Parsed

__all__ = [
    "NAMES",
    "UNLABELLED",
    "Graph",
    "attacked",
    "describe",
    "download",
    "load",
    "ogb_accuracy",
    "splits",
    "synthetic",
]

NAMES = tuple(GRAPHS)


def load(
    dataset: str, seed: int = 0, split: str | None = None, *, directed: bool = False, **given: Any
) -> Graph:
    """A graph under split number `seed`. `split` None is its default; `given` says how to read a path."""
    dataset = os.fspath(dataset)
    if dataset not in GRAPHS and os.path.exists(os.path.expanduser(dataset)):
        return own.load(Path(dataset).expanduser(), seed, split, directed=directed, **given)

    facts, split_file = describe(dataset), given.pop("split_file", None)
    if flags := [own.flag(option) for option, value in given.items() if value]:
        raise UserError(f"{dataset} is built in, and takes no {flags[0]}: that is for your own files.")
    if directed and facts.arcs is None:
        choices = ", ".join(name for name in NAMES if GRAPHS[name].arcs)
        raise UserError(f"{dataset} is undirected. --directed is for {choices} and your own files.")
    graph, shipped = parsed(dataset, directed, cache_dir())
    if split_file:
        return own.with_split_file(graph, split_file, seed, split)
    if split == "tunedgnn":
        if dataset not in TUNEDGNN_SPLITS:
            raise UserError(f"--split tunedgnn is for {', '.join(TUNEDGNN_SPLITS)}, not for {dataset}.")
        shipped = [npz.read_split(fetch.get(TUNEDGNN_SPLITS[dataset]), graph.y)]
    return splits.with_split(graph, split or facts.split, seed, shipped)


def describe(name: str) -> Facts:
    """What is known of a named graph without touching its files."""
    if name not in GRAPHS:
        near = difflib.get_close_matches(name.lower(), NAMES)
        near = near or [known for known in NAMES if name.lower() in known]
        hint = f"Did you mean {' or '.join(near)}?" if near and name else f"The names are {', '.join(NAMES)}."
        raise UserError(f"{name!r} is neither a graph's name nor an existing path. {hint}")
    return GRAPHS[name]


def download(name: str) -> list[Path]:
    """Bring a named graph's files into the cache, unparsed. `Unavailable` says why they cannot be had."""
    return [fetch.get(file) for file in describe(name).files]


def attacked(name: str, rate: float, source: str = "prognn") -> sp.csr_array:
    """`Graph.adj` after the published Metattack, valid under the public split only. Rate 0 is clean."""
    if name not in prognn.STEMS:
        raise UserError(f"attacked graphs are published for {', '.join(prognn.STEMS)}, not for {name}.")
    if source not in ("prognn", "dagcn"):
        raise UserError(f"unknown source {source!r} of attacked graphs: choose prognn or dagcn.")
    rate = round(float(rate), 6)
    if rate == 0:
        return load(name).adj
    if rate not in prognn.RATES:
        raise UserError(f"no attacked graph is published at rate {rate}: choose from {prognn.RATES}.")
    return prognn.read_attacked(fetch.get(prognn.attacked_file(name, rate, source)), GRAPHS[name].nodes)


@lru_cache(maxsize=3)
def parsed(name: str, directed: bool, cache: Path) -> Parsed:
    """A named graph, read once for all seeds. `cache` is in the key, as another may hold other files."""
    facts, files = GRAPHS[name], download(name)
    if facts.verified:  # small, and vouched for by checksums
        return parse(name, directed, files)

    path = cache / "parsed" / (f"{name}-directed.npz" if directed else f"{name}.npz")
    if cached := snapshot.read(path, snapshot.stamp(files)):
        return cached
    with ExitStack() as stack:
        with suppress(UserError):  # a read-only cache can still be read
            stack.enter_context(fetch.one_writer(path))
        if cached := snapshot.read(path, snapshot.stamp(files)):  # another process made it while we waited
            return cached
        files = [fetch.get(file, thorough=True) for file in facts.files]
        note(f"parsing {name}; later loads are quicker")
        graph, shipped = parse(name, directed, files)
        if wrong := facts.mismatch(graph):
            raise Unavailable(
                f"these files are not {name}: they hold {wrong}. "
                f"Delete or replace {', '.join(map(str, files))}."
            )
        snapshot.write(path, snapshot.stamp(files), (graph, shipped), name)
        return graph, shipped


def parse(name: str, directed: bool, files: list[Path]) -> Parsed:
    """Read a named graph. Its nodes go by their numbers, as in the papers."""
    facts = GRAPHS[name]
    graph, shipped = facts.read(*files, directed=True) if directed else facts.read(*files)
    return replace(graph, name=name, synthetic=facts.synthetic), shipped
