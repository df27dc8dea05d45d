"""An attack's flips in the cache: stored as they come, so that the same command goes on from them."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import flips
from common import runs
from common.errors import Unavailable, UserError, note
from common.files import digest
from data.graph import Graph
from engine import memory
from flips import Attack, Pair

CHECKPOINT_SECONDS = 10.0


def first_flips(
    graph: Graph,
    attack: Attack,
    count: int,
    identity: dict[str, Any],
    go_on: Callable[[list[Pair]], Iterator[Pair]],
    device: torch.device,
) -> tuple[np.ndarray, dict[str, Any]]:
    """(count, 2) flips, and how they were made. `go_on` gives those that follow the cached ones."""
    identity = identity | {"seed": attack.seed}
    stored = flips.standing([flips.cache_folder(graph)], graph, identity, 1)
    done, about = next(stored, (flips.as_array([]), {}))
    about |= identity
    if len(done) >= count:
        return done[:count], about
    if len(done):
        note(f"going on from {len(done):,} cached flips")

    path = flips.cache_folder(graph) / f"{attack.name}-seed{attack.seed}-{digest(identity)}.csv"
    pairs: list[Pair] = [(i, j) for i, j in done.tolist()]
    started = time.perf_counter()

    def seconds_per_flip() -> float:
        return (time.perf_counter() - started) / (len(pairs) - len(done))

    def checkpoint() -> None:
        if len(pairs) > max(len(done), length(path, graph)):  # another process may be ahead
            about.update(seconds_per_flip=float(f"{seconds_per_flip():.3g}"), commit=runs.commit())
            about.update(device=device.type, threads=torch.get_num_threads())
            flips.write(path, graph, flips.as_array(pairs), about)

    more = go_on(pairs.copy())
    saved = time.perf_counter()
    try:
        for pair in islice(more, count - len(done)):
            pairs.append(pair)
            if time.perf_counter() - saved >= CHECKPOINT_SECONDS:
                checkpoint()
                saved = time.perf_counter()
                minutes = seconds_per_flip() * (count - len(pairs)) / 60
                note(f"{len(pairs):,} of {count:,} flips, about {minutes:.1f} min left")
    finally:
        checkpoint()
    if len(pairs) < count:
        fix = "Lower the budget, or leave out --degree-test" if attack.degree_test else "Lower the budget"
        raise UserError(f"after {len(pairs):,} of {count:,} flips the constraints allow no other. {fix}.")
    return flips.as_array(pairs), about


def length(path: Path, graph: Graph) -> int:
    """The flips in a stored list. One that is missing or damaged counts as empty, and so is replaced."""
    try:
        return len(flips.read(path, graph)) if flips.provenance(path) else 0
    except UserError:
        return 0


def require_memory(graph: Graph, attack: Attack, needed: int, device: torch.device) -> None:
    free = memory.available(device)
    if needed > free:
        raise Unavailable(
            f"{attack.method} on {graph.name} may need {needed / memory.GIB:,.1f} GiB on {device}, and "
            f"{free / memory.GIB:,.1f} GiB are free. Use a split with fewer training nodes, or pass "
            "--memory fast to try regardless."
        )
