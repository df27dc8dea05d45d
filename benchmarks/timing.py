"""How contenders are compared: check that they agree, then time them in turn."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch

from common.errors import UserError
from common.runs import Record

TOLERANCE = 1e-4  # of the largest output; float32 sums in another order differ by about 1e-6
ROUNDED = 0.05  # the tolerance for bf16 and TF32, whose every rounding is up to 0.4 %
ROUND = 0.3  # seconds: quicker work is repeated until a round lasts about this long

Rows = list[Record]  # what a case returns; tables.py describes a row
Timer = Callable[[int], float]  # does its work so many times, and returns the seconds for each


def difference(peer: np.ndarray, ours: np.ndarray, what: str, tolerance: float = TOLERANCE) -> float:
    """The largest gap, relative to our largest output. Beyond the tolerance, NaN or all zeros, it raises."""
    largest = float(np.abs(ours).max())
    gap = float(np.abs(peer - ours).max()) / largest if largest and peer.shape == ours.shape else np.inf
    if not gap <= tolerance:
        advice = "If you edited a layer, edit its peer in benchmarks/ to match"
        raise UserError(f"{what} differ by {gap:.1e}, so their times cannot be compared. {advice}.")
    return gap


def clock(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def summary(*seconds: float) -> Record:
    """The rounds' times and their median. The spread is their range, as a share of the median."""
    median = statistics.median(seconds)
    return {"seconds": list(seconds), "median": median, "spread": (max(seconds) - min(seconds)) / median}


def timer(work: Callable[[], object], device: torch.device) -> Timer:
    def seconds_each(count: int) -> float:
        start = clock(device)
        for _ in range(count):
            work()
        return (clock(device) - start) / count

    return seconds_each


def in_turn(timers: Mapping[str, Timer], rounds: int) -> dict[str, Record]:
    """Each contender's times. They take turns, so that a drifting machine slows all alike.

    An untimed call opens each turn. A virtual machine may give idle memory back to its host, and the
    contender that needs the most would pay the most to fetch it again, as an unbroken run never does.
    """
    repeats = dict.fromkeys(timers, 1)
    for name, seconds_each in timers.items():
        if seconds_each(1) < 3 * ROUND and rounds > 1:
            repeats[name] = math.ceil(ROUND / seconds_each(3))
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, seconds_each in timers.items():
            seconds_each(1)
            seconds[name].append(seconds_each(repeats[name]))
    return {name: summary(*seconds[name]) | {"repeats": repeats[name]} for name in timers}
