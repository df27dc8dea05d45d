"""Several runs at once on one GPU, which a small graph's run is far from filling.

Each run is a lane: a coroutine with a CUDA stream and random streams of its own, so it computes what it would
alone. A lane queues an epoch's kernels, and then gives the next lane its turn. No script knows of this.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout
from greenlet import getcurrent, greenlet

from common.errors import Unavailable
from engine.memory import OutOfMemory

T = TypeVar("T")
NO_ROOM = object()  # in place of the result of a run that may yet fit alone
MOST_LANES = 10
MOST_NODES = 200_000  # of all lanes together. More would only take memory


def lanes_for(nodes: int) -> int:
    return max(1, min(MOST_LANES, MOST_NODES // nodes))


@cache
def stream_of(device: torch.device, lane: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Lane(greenlet):
    def __init__(self, task: Callable[[], Any], device: torch.device, number: int):
        super().__init__()
        self.task, self.state = task, process_state(device)
        if device.type == "cuda":
            self.state |= {"stream": stream_of(device, number), "device_random": torch.Generator(device)}
        self.result: Any = None
        self.ahead = time.perf_counter()  # of its own clock, which stands still in the other lanes' turns
        self.left = self.ahead

    def run(self) -> None:  # type: ignore[override]
        try:
            self.result = self.task()
        except Exception as error:  # the other lanes go on
            self.result = NO_ROOM if isinstance(error, OutOfMemory | Unavailable) else error

    def take_turn(self, device: torch.device) -> None:
        restore(self.state, device)
        self.ahead += time.perf_counter() - self.left
        self.switch()
        self.state, self.left = process_state(device), time.perf_counter()


def process_state(device: torch.device) -> dict[str, Any]:
    """All that a run takes to be its own, though the process has only one of each."""
    from engine import training  # which imports this file

    state = {"run": training.run_state, "grad": torch.is_grad_enabled(), "random": torch.get_rng_state()}
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        generator = torch.cuda.default_generators[stream.device_index]
        state |= {"stream": stream, "device_random": generator.graphsafe_get_state()}
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    from engine import training

    training.run_state = state["run"]
    torch.set_grad_enabled(state["grad"])
    torch.set_rng_state(state["random"])
    if device.type == "cuda":
        torch.cuda.set_stream(state["stream"])
        generator = torch.cuda.default_generators[state["stream"].device_index]
        generator.graphsafe_set_state(state["device_random"])


def run(tasks: Sequence[Callable[[], T]], device: torch.device, most: int) -> list[T]:
    """The results of all tasks, `most` at a time. If one fails, the others end before that is raised."""
    usual, lanes = process_state(device), [Lane(task, device, n % most) for n, task in enumerate(tasks)]
    queues = [lanes[number::most] for number in range(most)]
    try:
        while queues := [queue for queue in queues if queue]:
            for queue in queues:
                queue[0].take_turn(device)
                if queue[0].dead:
                    del queue[0]
    finally:
        for lane in lanes:  # after Ctrl-C, each frees its locks
            lane.throw()
        restore(usual, device)
    for lane in lanes:
        if isinstance(lane.result, Exception):
            raise lane.result
    return [lane.task() if lane.result is NO_ROOM else lane.result for lane in lanes]


# ---- What a run calls. Outside a lane, each does the ordinary thing. ----


def pause() -> bool:
    """Give the other lanes their turn. Returns whether this is a lane."""
    lane = getcurrent()
    if is_lane := isinstance(lane, Lane):
        lane.parent.switch()  # type: ignore[union-attr]
    return is_lane


def wait(device: torch.device) -> None:
    """Let the other lanes go on until the device has done all that this one queued."""
    while device.type == "cuda" and not torch.cuda.current_stream(device).query() and pause():
        pass


def clock() -> float:
    """Seconds, of which a lane counts only its own turns. So the lanes' times add up to the time taken."""
    return time.perf_counter() - getattr(getcurrent(), "ahead", 0.0)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock file. A lane must not block on one, since its holder may be waiting for its turn."""
    lock = FileLock(path)
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=0 if isinstance(getcurrent(), Lane) else -1)
        if not lock.is_locked:
            pause()
    try:
        yield
    finally:
        lock.release()
