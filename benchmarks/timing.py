"""How a comparison is run: check that the contenders agree, then time them in turn."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

TOLERANCE = 1e-4  # of the largest output; float32 sums in another order differ by about 1e-6
ROUNDED = 0.05  # in its place, for bf16 and TF32, whose every rounding is up to 0.4 %
ROUND = 0.3  # seconds: quicker work is repeated until a round lasts about this long

Rows = list[dict[str, Any]]  # what a case returns
Timer = Callable[[int], float]  # does its work so many times, and returns the seconds for each


class Disagreement(Exception):
    pass


def difference(theirs: np.ndarray, ours: np.ndarray, what: str, tolerance: float = TOLERANCE) -> float:
    """The largest gap, relative to our largest output. NaN, and outputs that are all zero, fail."""
    largest = float(np.abs(ours).max())
    gap = float(np.abs(theirs - ours).max()) / largest if largest and theirs.shape == ours.shape else np.inf
    if not gap <= tolerance:
        raise Disagreement(f"{what} differ by {gap:.1e}, so their times cannot be compared")
    return gap


def clock(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def summary(seconds: list[float]) -> dict[str, Any]:
    """The spread is from the quickest round to the slowest, as a share of the median."""
    median = statistics.median(seconds)
    return {"seconds": seconds, "median": median, "spread": (max(seconds) - min(seconds)) / median}


def timer(work: Callable[[], Any], device: torch.device) -> Timer:
    def seconds_each(count: int) -> float:
        start = clock(device)
        for _ in range(count):
            work()
        return (clock(device) - start) / count

    return seconds_each


def in_turn(timers: Mapping[str, Timer], rounds: int) -> dict[str, dict[str, Any]]:
    """Each contender's times. After a warm-up they take turns, so that a drifting machine slows all alike."""
    repeats = {}
    for name, seconds_each in timers.items():
        once = seconds_each(1)
        if once < 3 * ROUND:
            once = seconds_each(3)
        repeats[name] = math.ceil(ROUND / once) if rounds > 1 else 1
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, seconds_each in timers.items():
            seconds[name].append(seconds_each(repeats[name]))
    return {name: summary(seconds[name]) | {"repeats": repeats[name]} for name in timers}
