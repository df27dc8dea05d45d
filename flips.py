"""Lists of edge flips: their file format, their checks, and applying them to a graph. No torch here.

A list is a CSV with the header `source,target,action`, in the graph's own node ids. Beside `flips.csv`,
`flips.csv.json` says what it was made for. In memory it is an int64 array (k, 2) of node numbers, in which
N + f stands for feature f. Whether a pair is added or removed follows from the graph.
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
from common import csv_export, runs
from common.errors import Unavailable, UserError
from common.files import ROOT, cache_dir, digest, write_text
from data.graph import Graph, adjacency, feature_matrix, hash_arrays

FORMAT = 1
HEADER = ["source", "target", "action"]
COMMITTED = ROOT / "results" / "flips"

PUBLISHED = ("prognn", "dagcn")
META = ("meta-self", "meta-train", "meta-both", "approx-self", "approx-train", "approx-both")
GREEDY = (*META, "dice", "random")  # made one flip at a time, so that a smaller budget is a prefix
AIMED = ("adaptive", "evasion")  # at one victim, before and after its training; made when they are asked for
METHODS = (*GREEDY, *AIMED)
NAMES = (*METHODS, *(f"{method}-METHOD" for method in AIMED))
ACTIONS = {"add": "edge", "remove": "edge", "set": "feature", "clear": "feature"}

Pair = tuple[int, int]


@dataclass(frozen=True)
class Attack:
    method: str = "meta-self"
    degree_test: bool = False
    seed: int = 0
    victim: str | None = None  # of an aimed attack. In a trainer's --perturb, none means the run's own model
    features: int = 0  # flips of binary features, beside those of edges

    @property
    def name(self) -> str:
        """As `--perturb name:rate` spells it."""
        name = f"{self.method}-{self.victim}" if self.victim else self.method
        return name + "+features" * bool(self.features) + "+degree" * self.degree_test

    @property
    def flags(self) -> str:
        """Those of attacks.py that make a greedy attack."""
        return f"--method {self.method}" + " --degree-test" * self.degree_test

    @property
    def is_known(self) -> bool:
        return self.method in AIMED or (self.method in GREEDY and not (self.victim or self.features))


def attack_named(name: str, seed: int = 0, count: int = 1) -> Attack:
    """With +features, it flips as many features as edges: `count`."""
    parts = re.fullmatch(r"(?:(adaptive|evasion)-(.+?)|(.*?))(\+features)?(\+degree)?", name, re.DOTALL)
    assert parts
    return Attack(parts[1] or parts[3], bool(parts[5]), seed, parts[2], count if parts[4] else 0)


def require_known(attack: Attack) -> None:
    if attack.method not in METHODS:
        raise UserError(f"unknown method {attack.method!r}: choose from {', '.join(METHODS)}.")
    if not attack.is_known:
        raise UserError(
            "--victim and flips of features are for --method adaptive or evasion. Give one of those."
        )


def named(graph: Graph, spec: str, seed: int = 0) -> tuple[Attack, float] | None:
    """The attack and the rate in a spec such as meta-self:0.05. None if it is a file."""
    require_undirected(graph)
    parts = re.fullmatch(r"([a-z][a-z+-]+|(?:adaptive|evasion)-.+):([^/\\]*)", spec)
    if not parts or Path(spec).is_file():
        return None
    if parts[1] not in PUBLISHED and not attack_named(parts[1]).is_known:
        known = ", ".join([*PUBLISHED, *NAMES])
        raise UserError(f"--perturb {spec}: no such file or attack. The attacks are {known}.")
    try:
        rate = float(parts[2])
    except ValueError:
        raise UserError(f"--perturb {spec}: give the rate as a number, as in {parts[1]}:0.05.") from None
    if not (count := budget(graph, rate)) and rate:
        raise UserError(
            f"--perturb {spec} is less than one flip of {graph.name}'s {graph.edges:,} edges. Raise the "
            "rate, or leave --perturb out to train on the clean graph."
        )
    return attack_named(parts[1], seed, count), rate


def aim(graph: Graph, spec: str, seed: int, run: Any) -> Any:
    """The `Aim` of a spec such as adaptive:0.05, for a `run` of some trainer and settings. Else None."""
    attack, rate = named(graph, spec, seed) or (Attack(), 0)
    if attack.method not in AIMED or not rate:
        return None
    return attacks_script().aimed.Aim(graph, attack, budget(graph, rate), run)


def perturb(graph: Graph, spec: str, seed: int = 0) -> tuple[Graph, str]:
    """The graph that `--perturb spec` asks for, and a label for records.

    `spec` is a CSV file, a published graph such as `prognn:0.2`, or an attack such as `meta-self:0.05`.
    """
    if not (request := named(graph, spec, seed)):
        return apply(graph, read(Path(spec), graph)), Path(spec).name
    attack, rate = request
    if rate == 0:
        return graph, spec
    if attack.method in PUBLISHED:
        return published(graph, rate, attack.method), spec
    if attack.method in AIMED:
        return apply(graph, attacks_script().generate(graph, attack, budget(graph, rate))[0]), spec
    return apply(graph, find(graph, attack.name, rate)), spec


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


def is_edge(adj: sp.csr_array | np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return adj[pairs[:, 0], pairs[:, 1]] != 0 if len(pairs) else np.zeros(0, dtype=bool)


def toggled(adj: sp.csr_array, pairs: np.ndarray) -> sp.csr_array:
    """`adj` with each pair added if it was absent and removed if it was present."""
    return abs(adj - adjacency(pairs[:, 0], pairs[:, 1], adj.shape[0]))


def apply(graph: Graph, pairs: np.ndarray) -> Graph:
    of_edges, (nodes, columns) = pairs[:, 1] < graph.nodes, feature_flips(graph, pairs).T
    x = graph.x
    if len(nodes):
        flipped = sp.csr_array((np.ones(len(nodes), np.float32), (nodes, columns)), x.shape)
        x = feature_matrix(abs(sp.csr_array(x) - flipped))
    return replace(graph, adj=toggled(graph.adj, pairs[of_edges]), x=x)


def feature_flips(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    """(k, 2) the node and the column of each pair that flips a feature."""
    return pairs[pairs[:, 1] >= graph.nodes] - [0, graph.nodes]


def is_binary(x: Any) -> bool:
    return bool(np.isin(x.data if sp.issparse(x) else x, (0, 1)).all())


def require_binary_features(graph: Graph) -> None:
    if not is_binary(graph.x):
        raise UserError(
            f"only features of 0 and 1 can be flipped, and {graph.name} has others. Flip edges alone."
        )


def actions(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    """(k,) what flipping each pair does: one of ACTIONS."""
    of_edges, words = pairs[:, 1] < graph.nodes, np.empty(len(pairs), dtype=object)
    words[of_edges] = np.where(is_edge(graph.adj, pairs[of_edges]), "remove", "add")
    words[~of_edges] = np.where(is_edge(graph.x, feature_flips(graph, pairs)), "clear", "set")
    return words


def made_for(graph: Graph) -> dict[str, str]:
    """Hashes of all that an attack sees: the features and edges, and the training nodes with their labels."""
    train = np.sort(graph.train)
    return {"graph_hash": graph.content_hash, "split_hash": hash_arrays(train, graph.y[train])}


def sidecar(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def write(path: Path, graph: Graph, pairs: np.ndarray, about: dict[str, Any]) -> None:
    """Save flips of the clean `graph`, with `about` (the attack, its seed, its cost) in the sidecar."""
    source, target = np.concatenate([graph.node_ids, np.arange(graph.features).astype(str)])[pairs.T]
    action = actions(graph, pairs).astype(str)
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
    columns = {str(column): graph.nodes + column for column in range(graph.features)}
    names = csv_export.unescape([name for row in lines.values() for name in row[:2]]).to_pylist()
    asked = [row[2].strip().lower() for row in lines.values()]
    tables = (
        table for word in asked for table in (number, columns if ACTIONS.get(word) == "feature" else number)
    )
    ends = [table.get(name, table.get(name.strip(), -1)) for name, table in zip(names, tables, strict=True)]
    pairs = np.array(ends, dtype=np.int64).reshape(-1, 2)
    if len(feature_flips(graph, pairs)):
        require_binary_features(graph)
    possible = actions(graph, pairs.clip(min=0))
    first_seen: dict[frozenset[int], int] = {}
    for (line, row), (i, j), action, fitting in zip(
        lines.items(), pairs.tolist(), asked, possible, strict=True
    ):
        if action not in ACTIONS:
            problem = f"the action must be add or remove, or for a feature set or clear, not {row[2]!r}."
        elif min(i, j) < 0:
            kind = "feature" if i >= 0 and ACTIONS[action] == "feature" else "node"
            problem = f"{graph.name} has no {kind} {row[0 if i < 0 else 1]!r}. Is the list for another graph?"
        elif i == j:
            problem = "a node cannot be joined to itself. Delete the line."
        elif (first := first_seen.setdefault(frozenset((i, j)), line)) != line:
            problem = (
                f"the pair is already flipped on line {first}. List each pair once, in either direction."
            )
        elif action != fitting:
            has = "already has" if action in ("add", "set") else "does not have"
            problem = f"{graph.name} {has} the {ACTIONS[action]} to {action}. Is the list for another graph?"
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
    """A stored list that today's greedy attack would make for this graph and split.

    The cache's come before the committed ones, and the lowest seed with enough flips wins.
    """
    count = budget(graph, rate)
    identity = attacks_script().identity(graph, attack_named(attack))
    folders = [cache_folder(graph), COMMITTED]
    for pairs, _ in standing(folders, graph, identity, count):
        return pairs[:count]

    problem = f"no {attack} list of {count} flips exists for this graph and split"
    alike = {"attack": attack}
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
        write_text(verdict, str(attacks_script().replays(graph, attack, pairs)))
    return verdict.read_text(encoding="utf-8") == "True"


def stored(folder: Path, graph: Graph, wanted: dict[str, Any]) -> list[tuple[Path, dict[str, Any]]]:
    """The lists in a folder for this graph and split that agree with `wanted`: by seed, longest first."""
    lists = []
    for path in sorted(folder.glob("*.csv")):
        with suppress(UserError, KeyError, TypeError):
            about = provenance(path)
            if all(about[key] == value for key, value in (wanted | made_for(graph)).items()):
                lists.append((about["seed"], -about["flips"], path, about))
    return [(path, about) for *_, path, about in sorted(lists)]
