"""Jobs through the real Slurm that .ci/with-slurm starts. Only states that it cannot produce are faked."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from conftest import ROOT
from filelock import FileLock
from processes import finish, gone, pid_in, run_jobs, started, until, waiting_job

from common import runs
from common.errors import UserError
from engine import memory
from experiments import jobs, slurm


@pytest.fixture
def cluster(monkeypatch):
    """The private Slurm, one test at a time. `cluster("squeue", ...)` runs one of its commands."""
    if not (configuration := os.environ.get("TEST_SLURM_CONF")):
        pytest.skip("there is no Slurm for tests: run them under .ci/with-slurm")
    monkeypatch.setenv("SLURM_CONF", configuration)
    monkeypatch.setattr(slurm, "TICK", 0.05)
    monkeypatch.setattr(slurm, "POLL_TICKS", 10)
    with FileLock(f"{configuration}.lock"):
        yield lambda *command: subprocess.check_output(command, text=True).strip()


@contextmanager
def running(job, folder, *words):
    """Send a job from another thread, wait until it has started, and yield its Slurm id and its future."""
    executor = jobs.executor(folder, "cpu", 1, list(words))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(executor.execute, job)
        try:
            until(lambda: future.done() or pid_in(folder / job.name))
            (script,) = folder.glob("logs/*/slurm/*_submission.sh")
            yield script.name.partition("_")[0], future
        finally:
            executor.stopping.set()


def states_seen(monkeypatch):
    """The list of all states that squeue gives from now on."""
    seen, state = [], slurm.Cluster.state
    monkeypatch.setattr(slurm.Cluster, "state", lambda *given: seen.append(state(*given)) or seen[-1])
    return seen


def test_a_stage_runs_on_a_partition_without_gpus(cluster, tmp_path):
    words = "quick --only synthetic gcn mlp --seeds 1 --device cpu --slurm partition=cpu mem_per_cpu=1G"
    options = {"env": os.environ | {"PYTHON": sys.executable}, "cwd": tmp_path}
    with started("bash", ROOT / "run_all.sh", *words.split(), "--out", "my runs", **options) as process:
        assert "on Slurm" in finish(process)
    out = tmp_path / "my runs"
    assert sorted(record["method"] for record in runs.read_all(out)) == ["gcn", "mlp"]
    assert "GCN" in (out / "report.md").read_text() and len([*out.glob("logs/*/slurm/*_submission.sh")]) == 2


def test_a_suspended_job_is_waited_for(cluster, tmp_path, monkeypatch):
    job, seen = waiting_job(tmp_path / "mark"), states_seen(monkeypatch)
    with running(job, tmp_path) as (number, future):
        cluster("scontrol", "suspend", number)
        until(lambda: future.done() or seen.count("SUSPENDED") >= 3)
        cluster("scontrol", "resume", number)
        (tmp_path / "mark").unlink()
        assert future.result(120) == 0 and job.error() == "first start"


def test_a_job_that_is_cancelled_for_a_more_urgent_one_is_sent_again(cluster, tmp_path, monkeypatch):
    cluster("scontrol", "create", "PartitionName=spare", "Nodes=ALL", "PriorityTier=1", "PreemptMode=CANCEL")
    job, seen = waiting_job(tmp_path / "mark"), states_seen(monkeypatch)
    with running(job, tmp_path, "partition=spare", "exclusive=true") as (_, future):
        cluster("sbatch", "--partition=cpu", "--output=/dev/null", "--wrap=true")
        assert future.result(120) == 0 and job.error() == "second start" and "PREEMPTED" in seen


def test_a_job_that_is_warned_of_its_time_limit_is_requeued(cluster, tmp_path, monkeypatch):
    job, seen = waiting_job(tmp_path / "mark"), states_seen(monkeypatch)
    with running(job, tmp_path, "time=2") as (number, future):
        first = pid_in(tmp_path / "mark")
        seen.clear()
        cluster("scancel", "--signal=USR2", number)
        until(lambda: future.done() or "PENDING" in seen)
        time.sleep(2)  # a node refuses a start in the second in which it revoked the job's credential
        cluster("scontrol", "update", f"JobId={number}", "StartTime=now")  # Slurm would hold it for 2 minutes
        assert future.result(120) == 0 and job.error() == "second start" and gone(first)


def test_a_job_that_is_cancelled_from_outside_has_failed(cluster, tmp_path):
    job = waiting_job(tmp_path / "mark")
    with running(job, tmp_path) as (number, future):
        cluster("scancel", number)
        assert future.result(120) == 1 and f"job {number} was ended (CANCELLED)" in job.error()


def test_an_interruption_cancels_the_job(cluster, tmp_path):
    with running(waiting_job(tmp_path / "mark"), tmp_path) as (number, _):
        pass
    until(lambda: cluster("squeue", "--states=all", "-h", "-j", number, "--format=%T") == "CANCELLED")


def test_a_later_refusal_is_waited_out_and_cancels_nothing(cluster, tmp_path, monkeypatch):
    first, second, warnings = waiting_job(tmp_path / "first"), waiting_job(tmp_path / "second"), []
    (tmp_path / "second").touch()
    executor = jobs.executor(tmp_path, "cpu", 2, ["partition=closing"])
    monkeypatch.setattr(slurm, "note", warnings.append)
    cluster("scontrol", "create", "PartitionName=closing", "Nodes=ALL")

    def queue():
        yield first
        until(lambda: pid_in(tmp_path / "first"))
        cluster("scontrol", "update", "PartitionName=closing", "State=DRAIN")
        yield second
        until(lambda: warnings)
        cluster("scontrol", "update", "PartitionName=closing", "State=UP")
        (tmp_path / "first").unlink()

    run_jobs(executor, queue())
    assert [(job.status, job.error()) for job in (first, second)] == [(0, "first start"), (0, "second start")]
    assert "lower --workers" in warnings[0]


def test_a_refusal_of_the_first_job_is_an_error(cluster, tmp_path, capsys):
    with pytest.raises(UserError, match="refused the first job"):
        run_jobs(jobs.executor(tmp_path, "auto", None, []), [jobs.Job("job", ["none.py"])])
    assert "Invalid generic resource" in capsys.readouterr().err  # this cluster has no GPU


def test_a_job_that_the_kernel_kills_is_told_to_ask_for_memory(cluster, tmp_path):
    job = waiting_job(tmp_path / "mark")
    with running(job, tmp_path) as (_, future):
        os.kill(pid_in(tmp_path / "mark"), signal.SIGKILL)
        assert future.result(120) == 1 and "raise --slurm mem" in job.error()


def test_a_busy_controller_ends_no_job_but_one_that_it_has_forgotten_is_over(cluster, tmp_path, monkeypatch):
    (fake := tmp_path / "squeue").write_text("#!/bin/sh\nexit 1")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    job, seen = waiting_job(tmp_path / "mark"), states_seen(monkeypatch)
    with running(job, tmp_path) as (_, future):
        until(lambda: future.done() or seen.count("UNKNOWN") >= 3)
        assert not future.done()
        (empty := tmp_path / "empty").write_text("#!/bin/sh\n")
        empty.chmod(0o755)
        empty.replace(fake)
        assert future.result(120) == 1 and "no longer listed" in job.error()
    (tmp_path / "mark").unlink()


@pytest.mark.parametrize(
    ("words", "device", "changes"),
    [
        ("partition=big time=90 mail-type=END", "auto", {"partition": "big", "time": 90, "mail_type": "END"}),
        ("", "cpu", {"gpus_per_node": None}),
        ("gpus_per_node=0 mem=", "auto", {"gpus_per_node": None, "mem": None}),
        ("gres=gpu:1", "auto", {"gpus_per_node": None, "gres": "gpu:1"}),
        ("mem-per-cpu=4G exclusive=true", "cuda", {"mem": None, "mem_per_cpu": "4G", "exclusive": True}),
    ],
)
def test_the_words_are_laid_over_the_defaults(words, device, changes):
    expected = {key: value for key, value in (slurm.DEFAULTS | changes).items() if value}
    assert slurm.sbatch_options(words.split(), device) == expected


@pytest.mark.parametrize(
    "words, message",
    [
        (["dagcn"], "KEY=VALUE"),
        (["time=4:00:00"], "minutes"),
        (["cluster=moon"], "local"),
        ([], "needs sbatch"),
    ],
)
def test_bad_requests(words, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=message):
        jobs.executor(tmp_path, "auto", None, words)


@pytest.mark.parametrize(
    ("line", "file", "unlimited"),
    [
        ("0::/slurm/job_7/step_0", "memory.max", "max"),
        ("4:memory:/slurm/job_7/step_0", "memory.limit_in_bytes", 2**62),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_step_sees_the_memory_limit_of_its_job(line, file, unlimited, tmp_path):
    (membership := tmp_path / "cgroup").write_text(f"3:cpuset:/other\n{line}\n")
    step = tmp_path / line.split(":")[1] / "slurm/job_7/step_0"
    step.mkdir(parents=True)
    for folder, limit in {
        step: unlimited,
        step.parent: 32 * memory.GIB,
        step.parent.parent: 99 * memory.GIB,
    }.items():
        (folder / file).write_text(f"{limit}\n")
    assert memory.cgroup_limit(tmp_path, membership) == 32 * memory.GIB
