"""Train / validation / test splits: sorted node numbers, never an unlabelled node.

They draw from `RandomState`, whose stream NumPy has frozen, so a seed names the same split on every version.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.errors import UserError
from data.graph import UNLABELLED, Graph

Split = tuple[np.ndarray, np.ndarray, np.ndarray]
KINDS = ("public", "tunedgnn", "per-class", "fractional", "nettack")


def random_state(seed: int) -> np.random.RandomState:
    if not 0 <= seed < 2**32:
        raise UserError(f"seed {seed} is out of range: use 0 to {2**32 - 1}.")
    return np.random.RandomState(seed)


def members(y: np.ndarray) -> list[np.ndarray]:
    """The nodes of each class that has any."""
    return [np.flatnonzero(y == label) for label in np.unique(y[y != UNLABELLED])]


def per_class(y: np.ndarray, seed: int, train: int = 20, val: int = 30) -> Split:
    """So many nodes of each class, the rest for testing. Drawn in DaGCN's order, so the nodes are DaGCN's."""
    rng, classes = random_state(seed), members(y)
    if (smallest := min(map(len, classes))) < train + val:
        raise UserError(
            f"a per-class split takes {train} + {val} nodes of each class, but one class has {smallest}. "
            "Use --split stratified or --split fractional."
        )
    first = np.concatenate([rng.choice(nodes, train, replace=False) for nodes in classes])
    second = np.concatenate([rng.choice(np.setdiff1d(nodes, first), val, replace=False) for nodes in classes])
    rest = np.setdiff1d(np.flatnonzero(y != UNLABELLED), np.concatenate([first, second]))
    return np.sort(first), np.sort(second), rest


def fractional(y: np.ndarray, seed: int, train: float = 0.5, val: float = 0.25) -> Split:
    """Shares of the labelled nodes, whatever their class, rounded down as in LINKX's splits."""
    nodes = random_state(seed).permutation(np.flatnonzero(y != UNLABELLED))
    first, second, rest = np.split(nodes, np.cumsum([int(train * len(nodes)), int(val * len(nodes))]))
    return np.sort(first), np.sort(second), np.sort(rest)


def stratified(y: np.ndarray, seed: int, train: float = 0.5, val: float = 0.25) -> Split:
    """Shares of each class. A rare class goes to training first, then validation, then test."""
    rng = random_state(seed)
    pieces = []
    for nodes in members(y):
        trained = max(1, int(train * len(nodes)))
        pieces.append(np.split(rng.permutation(nodes), [trained, trained + max(1, int(val * len(nodes)))]))
    first, second, rest = (np.sort(np.concatenate(part)) for part in zip(*pieces, strict=True))
    return first, second, rest


def nettack(y: np.ndarray, seed: int) -> Split:
    """A tenth of each class for training and a tenth for validation, as papers on attacks have it."""
    return stratified(y, seed, 0.1, 0.1)


DRAWN = {"per-class": per_class, "fractional": fractional, "stratified": stratified, "nettack": nettack}


def with_split(graph: Graph, kind: str, seed: int, shipped: Sequence[Split] = ()) -> Graph:
    """The graph under split number `seed` of this kind. One that is not drawn cycles through `shipped`."""
    if kind in DRAWN:
        train, val, test = DRAWN[kind](graph.y, seed)
    elif kind not in (*KINDS, "file", "time"):
        raise UserError(f"unknown split {kind!r}: choose from {', '.join(KINDS)}.")
    elif not shipped:
        raise UserError(f"{graph.name} has no {kind} split: leave --split out to have one drawn.")
    else:
        train, val, test = shipped[seed % len(shipped)]
    return replace(graph, train=train, val=val, test=test, split=kind)
