"""Jobs on this machine, and on mock GPUs."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import forkserver

import pytest
import torch
from processes import gone, pid_in, run_jobs, until, waiting_job

from common.errors import UserError
from engine import devices, memory
from engine.memory import GIB
from experiments import jobs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is no fork server")


@pytest.fixture(autouse=True)
def new_fork_server(monkeypatch):
    """Each test starts its own, without PyTorch, and leaves none to the tests that want PyTorch preloaded."""
    monkeypatch.setattr(jobs, "PRELOADED", ())
    forkserver._forkserver._stop()
    yield
    forkserver._forkserver._stop()


@pytest.fixture
def cards(monkeypatch):
    """Eight cores, plenty of memory, and two GPUs of 16 and 8 GiB, which `cards(...)` may make exclusive."""
    monkeypatch.setattr(memory, "available", lambda device: 100 * GIB)
    monkeypatch.setattr(jobs, "cores", lambda: 8)

    def machine(*exclusive):
        sizes = {"cuda:0": 16 * GIB, "cuda:1": 8 * GIB}
        gpus = [devices.Gpu(name, size, name in exclusive) for name, size in sizes.items()]
        monkeypatch.setattr(
            jobs, "survey_gpus", lambda name: [gpu for gpu in gpus if name in ("auto", gpu.name)]
        )

    machine()
    return machine


def sized(gib):
    return jobs.Job("job", [], size=gib * GIB)


@pytest.mark.parametrize("slurm", [None, ["cluster=local"]], ids=["here", "submitit"])
def test_statuses_and_output_come_back_from_a_folder_with_spaces(slurm, tmp_path):
    (script := tmp_path / "an exit.py").write_text(
        "import os, sys; print(sys.argv[1:], os.environ['MKL_NUM_THREADS']); sys.exit(int(sys.argv[1]))"
    )
    queue = [jobs.Job("exit", [str(script), status]) for status in "03"]
    run_jobs(jobs.executor(tmp_path / "my runs", "cpu", 2, slurm), queue)
    assert [(job.status, job.error()) for job in queue] == [
        (n, f"['{n}', '--device', 'cpu'] 1") for n in (0, 3)
    ]


def test_workers_run_side_by_side_and_none_outlives_an_interruption(tmp_path):
    def interrupt():
        if pid_in(tmp_path / "a") and pid_in(tmp_path / "b"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_jobs(
            jobs.executor(tmp_path, "cpu", 2, None),
            [waiting_job(tmp_path / name) for name in "abc"],
            interrupt,
        )
    until(lambda: gone(pid_in(tmp_path / "a")) and gone(pid_in(tmp_path / "b")))
    assert not (tmp_path / "c").exists()


def in_turn(folder, *texts):
    """Run these scripts on one worker. Returns each one's status and last line."""
    queue = []
    for number, text in enumerate(texts):
        (script := folder / f"script{number}.py").write_text(f"import os, sys\n{text}")
        queue.append(jobs.Job("job", [str(script)]))
    return [(job.status, job.error()) for job in run_jobs(jobs.executor(folder, "cpu", 1, None), queue)]


@linux_only
def test_jobs_share_the_preloaded_libraries_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "PRELOADED", ("numpy.random",))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numpy.py").write_text("raise SystemExit('a file in the working directory was imported')")
    (scripts := tmp_path / "scripts").mkdir()
    (scripts / "edited.py").write_text("word = 'old'")
    report = """
import edited
peak = open('/proc/self/status').read().split('VmHWM:')[1].split()[0]
print(os.getppid(), edited.word, int(peak) > 200_000, sys.modules['numpy.random'].rand())
"""
    edit = "open(edited.__file__, 'w').write('word = \"newer\"')"
    endings = in_turn(scripts, f"held = b'1' * 2**28{report}{edit}", "os.abort()", "1 / 0", report)
    assert endings[1:3] == [(-6, "killed by signal 6"), (1, "ZeroDivisionError: division by zero")]
    first, last = endings[0][1].split(), endings[3][1].split()
    assert first[0] == last[0] != str(os.getpid())
    assert (first[1:3], last[1:3]) == (["old", "True"], ["newer", "False"]) and first[3] != last[3]


@linux_only
def test_a_fork_server_that_is_killed_fails_its_job_and_ends_it(tmp_path):
    kill = "import time; print(os.getpid(), flush=True); os.kill(os.getppid(), 9); time.sleep(300)"
    ((status, pid),) = in_turn(tmp_path, kill)
    assert status != 0
    until(lambda: gone(int(pid)))


def test_without_a_fork_server_as_on_macos(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "CONTEXT", jobs.SPAWN)
    texts = (f"print(os.getppid()); sys.exit({status})" for status in (3, 0))
    assert in_turn(tmp_path, *texts) == [(3, str(os.getpid())), (0, str(os.getpid()))]


def test_a_job_reads_no_input(tmp_path):
    assert in_turn(tmp_path, "print(repr(sys.stdin.read()))") == [(0, "''")]


def test_no_status_is_lost_among_many_short_jobs(tmp_path):
    (script := tmp_path / "exit.py").write_text("import sys; sys.exit(int(sys.argv[1]))")
    queue = [jobs.Job("exit", [str(script), str(status)]) for status in range(16)]
    assert [job.status for job in run_jobs(jobs.executor(tmp_path, "cpu", 8, None), queue)] == [*range(16)]


def test_the_cards_are_probed_in_a_process_that_ends_before_the_jobs_start(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "choose", None)  # this process may not call it
    with pytest.raises(UserError, match="no device 'cuda:99' here"):
        jobs.executor(tmp_path, "cuda:99", None, None)
    assert multiprocessing.active_children() == []


def test_on_a_gpu_a_process_takes_the_next_job_and_reads_our_modules_afresh(cards, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os, sys; from common import errors\n"
        "print(os.getpid(), hasattr(errors, 'seen')); errors.seen = True; sys.exit(sys.argv[1] == 'fails')"
    )
    words = ["first", "fails", "third", "mine.py:Net"]
    queue = [jobs.Job("job", [str(script), word]) for word in words]
    run_jobs(jobs.executor(tmp_path, "cuda:0", 1, None), queue)
    pids, seen = zip(*(job.error().split() for job in queue), strict=True)
    assert [job.status for job in queue] == [0, 1, 0, 0] and set(seen) == {"False"}
    assert pids[0] == pids[1] and len(set(pids)) == 3
    assert multiprocessing.active_children() == []


def test_an_exclusive_card_takes_one_job_at_a_time(cards, tmp_path):
    cards("cuda:0")
    mixed = jobs.executor(tmp_path, "auto", None, None)
    places = [mixed.device_for(sized(1)) for _ in range(3)]
    assert [place.__enter__() for place in places] == ["cuda:0", "cuda:1", "cuda:1"]
    cards("cuda:0", "cuda:1")
    assert (mixed.workers, jobs.executor(tmp_path, "auto", 8, None).workers) == (8, 2)


def test_small_jobs_share_the_gpus_and_the_cores(cards, tmp_path):
    both = jobs.executor(tmp_path, "auto", None, None)
    assert (both.gpu, both.workers, both.capacity) == (True, 8, 16 * GIB)
    places = [both.device_for(sized(4)) for _ in range(6)]
    assert sorted(place.__enter__() for place in places) == ["cuda:0"] * 4 + ["cuda:1"] * 2
    assert list(jobs.executor(tmp_path, "cuda:1", None, None).budget) == ["cuda:1"]
    assert not jobs.executor(tmp_path, "cpu", None, None).gpu


def test_a_large_job_gets_the_card_alone_and_is_not_starved(cards, tmp_path):
    card, order, release = jobs.executor(tmp_path, "cuda:1", None, None), [], threading.Event()

    def use(gib):
        with card.device_for(sized(gib)):
            order.append((gib, card.free["cuda:1"] // GIB))
            release.wait(60)

    with ThreadPoolExecutor(2) as pool:
        with card.device_for(sized(1)):
            pool.submit(use, 5)
            until(card.turn.locked)
            pool.submit(use, 1)  # there is room for it, but the large one came first
        until(lambda: order)
        release.set()
    assert order == [(5, 0), (1, 7)]


def test_a_job_goes_to_a_card_that_holds_it_or_else_to_the_largest(cards, tmp_path):
    both = jobs.executor(tmp_path, "auto", None, None)
    for gib in (12, 99):
        with both.device_for(sized(gib)) as device:
            assert (device, both.free[device]) == ("cuda:0", 0)
