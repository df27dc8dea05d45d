"""Lists of edge flips: their file format, their checks, and applying them to a graph. No torch here.

A list is a CSV with the header `source,target,action`, in the graph's own node ids. Beside `flips.csv`,
`flips.csv.json` says what it was made for. In memory it is an int64 array (k, 2) of node numbers: whether
a pair is added or removed follows from the graph.
"""

import csv
import importlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import scipy.sparse as sp

import data
from common import csv_export, own_code, runs
from common.errors import Unavailable, UserError
from common.files import ROOT, cache_dir, digest, write_text
from data.graph import Graph, adjacency, hash_arrays

FORMAT = 1
HEADER = ["source", "target", "action"]
COMMITTED = ROOT / "results" / "flips"

PUBLISHED = ("prognn", "dagcn")
META = ("meta-self", "meta-train", "meta-both", "approx-self", "approx-train", "approx-both")
GREEDY = (*META, "dice", "random")  # made one flip at a time, so that a smaller budget is a prefix
METHODS = (*GREEDY, "adaptive")
VICTIMS = ("gcn", "mowst-star", "dagcn")
VICTIM_CHOICES = f"{', '.join(VICTIMS)}, or your own FILE.py:CLASS"

Pair = tuple[int, int]


@dataclass(frozen=True)
class Attack:
    method: str = "meta-self"
    degree_test: bool = False
    seed: int = 0
    victim: str | None = None  # of the adaptive attack

    @property
    def name(self) -> str:
        """As `--perturb name:rate` spells it."""
        name = f"{self.method}-{self.victim}" if self.victim else self.method
        return f"{name}+degree" if self.degree_test else name

    @property
    def flags(self) -> str:
        """Those of attacks.py that make it."""
        victim = f" --victim {self.victim}" if self.victim else ""
        return f"--method {self.method}{victim}{' --degree-test' * self.degree_test}"

    @property
    def is_known(self) -> bool:
        if self.method == "adaptive":
            return self.victim in VICTIMS or own_code.is_own(self.victim or "")
        return self.method in GREEDY and not self.victim


def attack_named(name: str, seed: int = 0) -> Attack:
    method = name.removesuffix("+degree")
    degree = method != name
    if method.startswith("adaptive-"):
        return Attack("adaptive", degree, seed, method.removeprefix("adaptive-"))
    return Attack(method, degree, seed)


NAMES = (*GREEDY, *(f"adaptive-{victim}" for victim in VICTIMS))
# The name of each of our attacks in a spec, and the flags of attacks.py that make it.
ATTACKS = {name + degree: attack_named(name + degree).flags for degree in ("", "+degree") for name in NAMES}


def require_known(attack: Attack) -> None:
    if attack.method not in METHODS:
        raise UserError(f"unknown method {attack.method!r}: choose from {', '.join(METHODS)}.")
    if not attack.is_known:
        raise UserError(
            f"--method adaptive and --victim go together. Give both; the victims are {VICTIM_CHOICES}."
        )


def perturb(graph: Graph, spec: str) -> tuple[Graph, str]:
    """The graph that `--perturb spec` asks for, and a label for records.

    `spec` is a CSV file, a published graph such as `prognn:0.2`, or our own list such as `meta-self:0.05`.
    """
    require_undirected(graph)
    named = re.fullmatch(r"([a-z][a-z+-]+|adaptive-.+):([^/\\]*)", spec)
    if not named or Path(spec).is_file():
        return apply(graph, read(Path(spec), graph)), Path(spec).name
    attack = named[1]
    if attack not in PUBLISHED and not attack_named(attack).is_known:
        known = ", ".join([*PUBLISHED, *NAMES])
        raise UserError(f"--perturb {spec}: no such file or attack. The attacks are {known}.")
    try:
        rate = float(named[2])
    except ValueError:
        raise UserError(f"--perturb {spec}: give the rate as a number, as in {attack}:0.05.") from None
    count = budget(graph, rate)
    if rate == 0:
        return graph, spec
    if count == 0:
        raise UserError(
            f"--perturb {spec} is less than one flip of {graph.name}'s {graph.edges:,} edges. Raise the "
            "rate, or leave --perturb out to train on the clean graph."
        )
    if attack in PUBLISHED:
        return published(graph, rate, attack), spec
    return apply(graph, find(graph, attack, rate)), spec


def published(graph: Graph, rate: float, source: str) -> Graph:
    adj = data.attacked(graph.name, rate, source)
    if made_for(graph) != made_for(data.load(graph.name, 0, "public")):
        raise UserError(
            f"the {source} graphs were made for {graph.name} with Pro-GNN's split. Use --split public, "
            "or attack this split with attacks.py."
        )
    return replace(graph, adj=adj)


def require_undirected(graph: Graph) -> None:
    if graph.directed:
        raise UserError(f"{graph.name} is directed, and flips are undirected pairs. Load it as undirected.")


def budget(graph: Graph, rate: float) -> int:
    """floor(rate x edges), in exact arithmetic: in floating point, 0.29 x 100 is below 29."""
    if not 0 <= rate <= 1:
        raise UserError(f"the rate is a share of the edges from 0 to 1, not {rate:g}: 5 % is 0.05.")
    return math.floor(Fraction(str(rate)) * graph.edges)


def as_array(pairs: list[Pair]) -> np.ndarray:
    return np.array(pairs, dtype=np.int64).reshape(-1, 2)


def is_edge(adj: sp.csr_array, pairs: np.ndarray) -> np.ndarray:
    return adj[pairs[:, 0], pairs[:, 1]] != 0 if len(pairs) else np.zeros(0, dtype=bool)


def toggled(adj: sp.csr_array, pairs: np.ndarray) -> sp.csr_array:
    """`adj` with each pair added if it was absent and removed if it was present."""
    return abs(adj - adjacency(pairs[:, 0], pairs[:, 1], adj.shape[0]))


def apply(graph: Graph, pairs: np.ndarray) -> Graph:
    return replace(graph, adj=toggled(graph.adj, pairs))


def made_for(graph: Graph) -> dict[str, str]:
    """Hashes of all that an attack sees: the features and edges, and the training nodes with their labels."""
    train = np.sort(graph.train)
    return {"graph_hash": graph.content_hash, "split_hash": hash_arrays(train, graph.y[train])}


def sidecar(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def write(path: Path, graph: Graph, pairs: np.ndarray, about: dict[str, Any]) -> None:
    """Save flips of the clean `graph`, with `about` (the attack, its seed, its cost) in the sidecar."""
    source, target = graph.node_ids[pairs.T]
    action = np.where(is_edge(graph.adj, pairs), "remove", "add")
    csv_export.write_csv(path, dict(zip(HEADER, (source, target, action), strict=True)))
    about = {**about, "format": FORMAT, "dataset": graph.name, **made_for(graph), "flips": len(pairs)}
    write_text(sidecar(path), json.dumps(about, indent=1, sort_keys=True) + "\n")


def provenance(path: Path) -> dict[str, Any]:
    """What the sidecar of a list says. A list written by hand has none."""
    try:
        about = json.loads(sidecar(path).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError:
        about = None
    if not isinstance(about, dict) or about.get("format") != FORMAT:
        raise UserError(
            f"{sidecar(path)} is damaged or from another version. Delete it to use {path.name} without it."
        )
    return about


def read(path: Path, graph: Graph) -> np.ndarray:
    """The pairs in a file, refused unless every line makes sense for `graph`."""
    lines = read_lines(path)
    about, here = provenance(path), made_for(graph)
    for key, what, fix in (
        ("graph_hash", "another graph", "the data options that made it"),
        ("split_hash", "another split", f"that --split with --first-seed {about.get('seed', 0)} --seeds 1"),
    ):
        if about and about.get(key) != here[key]:
            raise UserError(
                f"{path} was made for {what} ({about.get('dataset')}, seed {about.get('seed')}). Use {fix}, "
                f"run attacks.py again, or delete {sidecar(path).name} to insist."
            )
    number = {name: node for node, name in enumerate(graph.node_ids.tolist())}
    names = csv_export.unescape([name for row in lines.values() for name in row[:2]]).to_pylist()
    pairs = np.array([number.get(name, number.get(name.strip(), -1)) for name in names], dtype=np.int64)
    pairs = pairs.reshape(-1, 2)
    present = is_edge(graph.adj, pairs.clip(min=0))
    first_seen: dict[frozenset[int], int] = {}
    for (line, row), (i, j), edge in zip(lines.items(), pairs.tolist(), present, strict=True):
        action = row[2].strip().lower()
        if min(i, j) < 0:
            problem = f"{graph.name} has no node {row[0 if i < 0 else 1]!r}. Is the list for another graph?"
        elif action not in ("add", "remove"):
            problem = f"the action must be add or remove, not {row[2]!r}."
        elif i == j:
            problem = "a node cannot be joined to itself. Delete the line."
        elif (first := first_seen.setdefault(frozenset((i, j)), line)) != line:
            problem = (
                f"the pair is already flipped on line {first}. List each pair once, in either direction."
            )
        elif edge != (action == "remove"):
            has = "already has" if edge else "does not have"
            problem = f"{graph.name} {has} the edge to {action}. Is the list for another graph?"
        else:
            continue
        raise UserError(f"{path}, line {line}: {problem}")
    return pairs


def read_lines(path: Path) -> dict[int, list[str]]:
    """The three cells of each line under the header, by line number."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            header = [cell.strip().lower() for cell in next(reader, [])]
            lines = {reader.line_num: row for row in reader if row}  # noqa: B035
    except FileNotFoundError:
        raise UserError(
            f"{path}: no such file. Give a CSV of flips, or a name such as meta-self:0.05."
        ) from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Give the CSV of flips itself.") from None
    except (UnicodeDecodeError, csv.Error):
        raise UserError(f"{path} is not a CSV file in UTF-8. Give a list that attacks.py saved.") from None
    if header != HEADER:
        raise UserError(f"{path} is not a list of flips: its first line must be {','.join(HEADER)}.")
    for line, row in lines.items():
        if len(row) != len(HEADER):
            raise UserError(f"{path}, line {line}: expected {','.join(HEADER)} but found {len(row)} cells.")
    return lines


def cache_folder(graph: Graph) -> Path:
    return cache_dir() / "flips" / "-".join(made_for(graph).values())


def find(graph: Graph, attack: str, rate: float) -> np.ndarray:
    """A stored list that today's attack would make for this graph and split.

    The cache's come before the committed ones, and the lowest seed with enough flips wins.
    """
    count = budget(graph, rate)
    identity = attacks_script().identity(graph, attack_named(attack), count)
    folders = [cache_folder(graph), COMMITTED]
    for pairs, _ in standing(folders, graph, identity, count):
        return pairs[:count]

    problem = f"no {attack} list of {count} flips exists for this graph and split"
    alike = {key: identity[key] for key in ("attack", "budget") if key in identity}
    if any(about["flips"] >= count for folder in folders for _, about in stored(folder, graph, alike)):
        problem = f"the stored {attack} flips of this graph were made with other code, settings or labels"
    which = f"--dataset {graph.name}" if graph.ids is None else "<your graph's options>"
    raise Unavailable(
        f"{problem}. Give --perturb a list's file, or make one with the same split options and seed: "
        f"python attacks.py {which} {attack_named(attack).flags} --rate {rate:g}"
    )


def attacks_script() -> ModuleType:
    """Imported late, since it imports this module and PyTorch."""
    return importlib.import_module("attacks")


def standing(
    folders: list[Path], graph: Graph, identity: dict[str, Any], least: int
) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """The pairs and provenance of each stored list of at least so many flips that stands for this attack."""
    apart_from_code = {key: value for key, value in identity.items() if key != "code"}
    for folder in folders:
        for path, about in stored(folder, graph, apart_from_code):
            try:
                pairs = read(path, graph)
            except UserError:  # a damaged list must not hide the others
                continue
            if len(pairs) >= least and is_todays(pairs, about, graph, identity["code"]):
                yield pairs, about


def is_todays(pairs: np.ndarray, about: dict[str, Any], graph: Graph, code: str) -> bool:
    """Did this code make the list? One from another commit counts too if a replay agrees with it."""
    if about.get("code") == code:
        return True
    if str(about.get("commit")).rstrip("+") == str(runs.commit()).rstrip("+"):  # so the user has edited it
        return False
    verdict = cache_folder(graph) / "replays" / digest([code, about, hash_arrays(pairs)])
    if not verdict.is_file():
        attack = attack_named(about["attack"], about["seed"])
        write_text(verdict, str(attacks_script().replays(graph, attack, pairs, about)))
    return verdict.read_text(encoding="utf-8") == "True"


def stored(folder: Path, graph: Graph, wanted: dict[str, Any]) -> list[tuple[Path, dict[str, Any]]]:
    """The lists in a folder for this graph and split that agree with `wanted`: by seed, longest first."""
    lists = []
    for path in sorted(folder.glob("*.csv")):
        with suppress(UserError, KeyError, TypeError):
            about = provenance(path)
            if all(agrees(about[key], value) for key, value in (wanted | made_for(graph)).items()):
                lists.append((about["seed"], -about["flips"], path, about))
    return [(path, about) for *_, path, about in sorted(lists)]


def agrees(then: Any, now: Any) -> bool:
    """Is an entry of a list's provenance as it would be today? Settings that were added since are free."""
    if isinstance(now, dict) and isinstance(then, dict):
        return all(now.get(name, value) == value for name, value in then.items())
    return then == now
