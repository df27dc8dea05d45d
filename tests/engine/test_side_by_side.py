"""Lanes, which a CPU can run too. It gains nothing by them, but repeats a run exactly."""

import time
from functools import partial

import pytest
import torch
from filelock import FileLock

import train_dagcn
import train_mowst
from common.errors import Unavailable, UserError
from engine import cli, side_by_side, training

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("script", "flags"),
    [(train_mowst, ["--rounds", 2]), (train_dagcn, ["--cvae-steps", 2, "--virtual", "dense", "--draws", 0])],
)
def test_seeds_side_by_side_give_the_records_that_they_give_alone(
    trainer, monkeypatch, tmp_path, script, flags
):
    def records(lanes):
        monkeypatch.setattr(cli, "lanes_for", lambda *_: lanes)
        usual = ["--seeds", 3, "--epochs", 12, "--patience", 4, "--device", "cpu", "--json"]
        done = trainer(script, *usual, *flags, "--out", tmp_path / str(lanes))
        return [{key: record[key] for key in ("id", "epochs", "details")} for record in done.records]

    state = training.run_state
    assert records(2) == records(1)
    assert training.run_state is state


def test_lanes_take_turns_and_a_free_one_takes_the_next_task():
    order = []

    def task(name, turns):
        for _ in range(turns):
            order.append(name)
            side_by_side.pause()
        return name

    tasks = [partial(task, "a", 1), partial(task, "b", 4), partial(task, "c", 1)]
    assert side_by_side.run(tasks, CPU, 2) == ["a", "b", "c"]
    assert "".join(order) == "abbcbb"


def test_a_failed_run_costs_no_other_and_one_without_room_is_tried_alone():
    ended = []

    def fails():
        raise UserError("diverged")

    def crowded():
        if side_by_side.pause():
            raise Unavailable("no room")
        return "alone"

    with pytest.raises(UserError, match="diverged"):
        side_by_side.run([fails, lambda: ended.append(side_by_side.pause())], CPU, 2)
    assert ended == [True]
    assert side_by_side.run([crowded, lambda: 1], CPU, 2) == ["alone", 1]


def test_a_lane_waits_for_anothers_lock_and_ctrl_c_frees_it(tmp_path):
    order = []

    def holds(name):
        with side_by_side.locked(tmp_path / "lock"):
            order.append(name)
            side_by_side.pause()
            side_by_side.pause()
            order.append(name)

    def interrupted():
        raise KeyboardInterrupt

    side_by_side.run([partial(holds, "a"), partial(holds, "b")], CPU, 2)
    with pytest.raises(KeyboardInterrupt):
        side_by_side.run([partial(holds, "c"), interrupted], CPU, 2)
    assert "".join(order) == "aabbc"
    FileLock(tmp_path / "lock").acquire(timeout=0)


def test_a_lanes_clock_counts_its_own_turns(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def task(seconds):
        start = side_by_side.clock()
        for _ in range(2):
            now[0] += seconds
            side_by_side.pause()
        return side_by_side.clock() - start

    assert side_by_side.run([partial(task, 1), partial(task, 10)], CPU, 2) == [2, 20]
