"""Jobs here, on mock GPUs, through submitit's local executor, and with stand-ins for Slurm's commands."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from processes import gone, until

from common.errors import UserError
from engine import memory
from engine.memory import GIB
from experiments import jobs

# Notes its process, and waits to be stopped, but only the first time.
TWICE = """
import os, pathlib, sys, time
mark = pathlib.Path(sys.argv[1])
if not mark.exists():
    mark.write_text(str(os.getpid()))
    time.sleep(300)
print("second start")
"""


@pytest.fixture(autouse=True)
def nothing_preloaded(monkeypatch):
    monkeypatch.setattr(jobs, "PRELOADED", ())


@pytest.fixture
def waiting(tmp_path):
    (script := tmp_path / "twice.py").write_text(TWICE)
    return lambda name: jobs.Job(name, [str(script), str(tmp_path / name)])


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Put shell scripts in the place of Slurm's commands."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def write(**bodies):
        for name, body in {"srun": "", "sbatch": "echo Submitted batch job 7", **bodies}.items():
            (folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (folder / name).chmod(0o755)

    return write


@pytest.fixture
def cards(monkeypatch):
    """Eight cores, plenty of memory, and two GPUs of 16 and 8 GiB."""
    free = {"cpu": 100 * GIB, "cuda:0": 16 * GIB, "cuda:1": 8 * GIB}
    monkeypatch.setattr(
        jobs.cli, "set_up_machine", lambda args: torch.device(args.device.replace("auto", "cuda"))
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(memory, "available", lambda device: free[str(device)])
    monkeypatch.setattr(jobs, "cores", lambda: 8)


def run(executor, queue, meanwhile=lambda: None):
    executor.run(queue, on_end=lambda job: [], meanwhile=meanwhile)
    return queue


def pid_in(path):
    return int(path.exists() and path.read_text() or 0)


def sized(gib):
    return jobs.Job("job", [], size=gib * GIB)


@pytest.mark.parametrize("slurm", [None, ["cluster=local"]], ids=["here", "submitit"])
def test_statuses_and_output_come_back_from_a_folder_with_spaces(slurm, tmp_path):
    (script := tmp_path / "an exit.py").write_text(
        "import os, sys; print(sys.argv[1:], os.environ['MKL_NUM_THREADS']); sys.exit(int(sys.argv[1]))"
    )
    queue = [jobs.Job("exit", [str(script), status]) for status in "03"]
    run(jobs.executor(tmp_path / "my runs", "cpu", 2, slurm), queue)
    assert [(job.status, job.error()) for job in queue] == [
        (n, f"['{n}', '--device', 'cpu'] 1") for n in (0, 3)
    ]


def test_workers_run_side_by_side_and_none_outlives_an_interruption(waiting, cards, tmp_path):
    def interrupt():
        if pid_in(tmp_path / "a") and pid_in(tmp_path / "b"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(jobs.executor(tmp_path, "cpu", 2, None), list(map(waiting, "abc")), interrupt)
    until(lambda: gone(pid_in(tmp_path / "a")) and gone(pid_in(tmp_path / "b")))
    assert not (tmp_path / "c").exists()


def in_turn(folder, *texts):
    """Run these scripts on one worker. Returns each one's status and last line."""
    queue = []
    for number, text in enumerate(texts):
        (script := folder / f"script{number}.py").write_text(f"import os, sys\n{text}")
        queue.append(jobs.Job("job", [str(script)]))
    return [(job.status, job.error()) for job in run(jobs.executor(folder, "cpu", 1, None), queue)]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker runs one job")
def test_jobs_share_a_workers_imports_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "PRELOADED", ("numpy.random",))
    (tmp_path / "edited.py").write_text("word = 'old'")
    report = """
import edited
peak = open('/proc/self/status').read().split('VmHWM:')[1].split()[0]
print(os.getppid(), edited.word, int(peak) > 200_000, sys.modules['numpy.random'].rand())
"""
    edit = "open(edited.__file__, 'w').write('word = \"newer\"')"
    found = in_turn(tmp_path, f"held = b'1' * 2**28{report}{edit}", "os.abort()", "1 / 0", report)
    assert found[1:3] == [(-6, "killed by signal 6"), (1, "ZeroDivisionError: division by zero")]
    first, last = found[0][1].split(), found[3][1].split()
    assert first[0] == last[0] and gone(int(first[0]))
    assert (first[1:3], last[1:3]) == (["old", "True"], ["newer", "False"]) and first[3] != last[3]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker runs one job")
def test_a_worker_that_is_killed_fails_its_job_and_is_replaced(tmp_path):
    kill = "import time; os.kill(os.getppid(), 9); time.sleep(300)"
    (status, _), after = in_turn(tmp_path, kill, "print(repr(sys.stdin.read()))")
    assert status == -9 and after == (0, "''")


def test_a_library_that_cannot_be_imported_is_named_in_each_log(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "PRELOADED", ("absent_library",))
    assert in_turn(tmp_path, "", "") == [(1, "ModuleNotFoundError: No module named 'absent_library'")] * 2


def test_where_forking_is_unsafe_each_job_has_a_new_worker(tmp_path, monkeypatch):
    (tmp_path / "as_on_macos.py").write_text("import sys; sys.platform = 'darwin'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(jobs, "PRELOADED", ("as_on_macos",))
    texts = (f"print(os.getppid()); sys.exit({status})" for status in (3, 0))
    assert in_turn(tmp_path, *texts) == [(3, str(os.getpid())), (0, str(os.getpid()))]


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


@pytest.mark.parametrize("minutes", [240, 2], ids=["pre-empted", "out of time"])
def test_a_warned_job_starts_again(minutes, waiting, tmp_path):
    job = waiting("mark")
    sent = jobs.executor(tmp_path, "cpu", 1, ["cluster=local", f"time={minutes}"]).submit(job)
    try:
        command = psutil.Process(until(lambda: pid_in(tmp_path / "mark")))
        task = command.parent()
        for number in (signal.SIGTERM, signal.SIGUSR2):  # Slurm signals every process of the job
            command.send_signal(number)
            task.send_signal(number)
        until(sent.done)
    finally:
        sent.cancel()
    assert sent.result() == [0] and job.error() == "second start" and gone(command.pid)
    assert ("is preempted" if minutes == 240 else "is timed-out") in sent.stderr()


def test_a_job_asks_for_one_gpu_and_to_be_requeued(tmp_path, commands):
    commands()

    def asked(*words):
        cluster = jobs.executor(tmp_path / str(len(words)), "auto", None, list(words))
        return cluster.gpu, cluster.submit(jobs.Job("job", ["none.py"])).paths.submission_file.read_text()

    gpu, text = asked("partition=big", "time=90", "mail-type=END")
    flags = ("gpus-per-node=1", "requeue", "partition=big", "time=90", "mail-type=END", "signal=USR2@90")
    assert gpu and all(f"#SBATCH --{flag}\n" in text for flag in flags)
    gpu, text = asked("gpus_per_node=0")
    assert not gpu and "--gpus" not in text
    gpu, text = asked("gres=gpu:1", "mem=")
    assert gpu and "--gres=gpu:1" in text and "--gpus" not in text and "--mem" not in text


def test_a_job_that_is_cancelled_from_outside_has_failed(tmp_path, commands, monkeypatch):
    monkeypatch.setattr(jobs.submitit.Job, "_results_timeout_s", 0)
    commands(sbatch="echo Submitted batch job 8", sacct="echo 'JobID|State'; echo '8|CANCELLED'")
    (job,) = run(jobs.executor(tmp_path, "auto", None, []), [jobs.Job("job", ["none.py"])])
    assert job.status == 1 and "job 8 was cancelled" in job.error()


def test_an_interruption_cancels_the_jobs_on_the_cluster(tmp_path, commands):
    commands(sacct="echo 'JobID|State'; echo '7|PENDING'", scancel=f"echo $1 >'{tmp_path}/cancelled'")

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(jobs.executor(tmp_path, "auto", None, []), [jobs.Job("job", ["none.py"])], interrupt)
    assert (tmp_path / "cancelled").read_text() == "7\n"


def test_a_refusal_is_passed_on(tmp_path, commands):
    commands(sbatch="echo invalid partition >&2; exit 1")
    with pytest.raises(UserError, match="invalid partition"):
        run(jobs.executor(tmp_path, "auto", None, ["partition=none"]), [jobs.Job("job", ["none.py"])])


@pytest.mark.parametrize(
    "words, message",
    [
        (["dagcn"], "KEY=VALUE"),
        (["time=4:00:00"], "minutes"),
        (["cluster=moon"], "cluster"),
        ([], "needs sbatch"),
    ],
)
def test_bad_requests(words, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=message):
        jobs.executor(tmp_path, "auto", None, words)
