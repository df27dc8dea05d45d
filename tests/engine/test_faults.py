"""What goes wrong during a run. Finished work is never lost, and nothing partial is trusted."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from methods import METHODS, numbers
from processes import started, until
from toys import dense_of, toy

from common import runs
from common.files import ROOT
from engine import tensor_files, training

ON_CPU = ("--json", "--device", "cpu")  # where a seed gives the same numbers to the last digit

# A trainer that checkpoints at every validation, and signals itself just before its nth file is in place.
SIGNALLED = """
import os, pathlib, runpy, signal, sys
number, nth, root, script, *flags = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.insert(0, root)
from engine import training
training.SAVE_EVERY, replace, written = 0, pathlib.Path.replace, []
def replace_or_signal(self, target):
    written.append(target)
    if len(written) == int(nth):
        signal.raise_signal(int(number))
    return replace(self, target)
pathlib.Path.replace, sys.argv = replace_or_signal, [script, *flags]
runpy.run_path(script, run_name="__main__")
"""


@pytest.fixture
def finish(trainer, tmp_path):
    """Run a method to its end, and give all of its numbers: the record's, and the weights."""

    def run(method, out="out"):
        done = trainer(*METHODS[method], *ON_CPU, "--out", tmp_path / out, "--save", tmp_path / "model.pt")
        weights = tensor_files.load(tmp_path / "model.pt", "checkpoint")["weights"]
        run.err = done.err
        return numbers(done.records[0]), {name: value.tolist() for name, value in weights.items()}

    return run


@pytest.fixture
def steps(monkeypatch):
    """Counts the training steps, checkpoints at each validation, and presses Ctrl-C at `stop`."""

    class Steps:
        taken, stop = 0, None

    def backward(loss, **options):
        if sys._getframe(1).f_code.co_name == "step":  # of `fit`, or of a paper's own loop
            if Steps.taken == Steps.stop:
                raise KeyboardInterrupt
            Steps.taken += 1
        torch.autograd.backward(loss, **options)

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    monkeypatch.setattr(training, "SAVE_EVERY", 0)
    return Steps


def interrupt(trainer, steps, method, after):
    steps.taken, steps.stop = 0, after
    assert "the same command carries on" in trainer(*METHODS[method], *ON_CPU, status=130).err
    steps.taken, steps.stop = 0, None


def command(method, out):
    module, *flags = METHODS[method]
    return [
        module.__file__,
        *map(str, [*flags, *ON_CPU, "--dataset", "synthetic", "--seeds", 1, "--out", out]),
    ]


def damage(path, how):
    content = path.read_bytes()
    middle = len(content) // 2
    flipped = (
        content[:middle]
        + bytes(255 - byte for byte in content[middle : middle + 200])
        + content[middle + 200 :]
    )
    path.write_bytes(
        {"empty": b"", "cut": content[:middle], "flipped": flipped, "other": b'{"format": 1}'}[how]
    )


@pytest.mark.parametrize(
    ("method", "after"),
    [("gcn", 5), ("dagcn", 4), ("dagcn exact", 2), ("mowst-star-gcn", 10), ("mowst-sage", 13)]
    + [("mowst-held-out-gcn", 18), ("tutor", 4), ("dagcn held-out", 2), ("dagcn held-out", 6)]
    + [("mowst-gcn", after) for after in (2, 7, 12, 23)],  # two pretrainings and four turns, of 4 epochs
)
def test_an_interrupted_run_resumes_to_the_same_numbers(trainer, finish, steps, tmp_path, method, after):
    whole = finish(method, "undisturbed")
    interrupt(trainer, steps, method, after)
    assert list(runs.read_all(tmp_path / "out")) == []
    assert finish(method) == whole
    assert steps.taken == whole[0]["epochs"] - after
    assert list((tmp_path / "out").rglob("*.pt")) == []


@pytest.mark.parametrize(("phase", "how"), [(1, "cut"), (3, "missing"), (4, "flipped")])
def test_a_phase_without_a_sound_checkpoint_is_run_again(trainer, finish, steps, tmp_path, phase, how):
    whole = finish("mowst-gcn", "undisturbed")
    interrupt(trainer, steps, "mowst-gcn", 14)
    (path,) = (tmp_path / "out").rglob(f"{phase}.pt")
    path.unlink() if how == "missing" else damage(path, how)
    assert finish("mowst-gcn") == whole
    assert ("making it again" in finish.err) == (how != "missing")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_real_signal_in_the_middle_of_a_write(finish, steps, tmp_path, number, status):
    flags = [str(int(number)), "12", str(ROOT), *command("mowst-gcn", tmp_path / "out")]
    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED, *flags], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert "Traceback" not in done.stderr and list(runs.read_all(tmp_path / "out")) == []
    resumed = finish("mowst-gcn")
    assert steps.taken == 24 - 9  # each phase writes five times
    assert resumed == finish("mowst-gcn", "undisturbed")


def test_two_at_once_with_closed_input_and_spaces_in_every_path(trainer, tmp_path):
    home = tmp_path / "my work (2)"
    home.mkdir()
    closed = ["sh", "-c", 'exec "$@" <&-', "sh", sys.executable, *command("dagcn", "my runs"), "--seeds", "2"]
    options = {"cwd": home, "env": os.environ | {"GRAPH_CACHE": str(home / "my cache")}, "text": True}
    both = [
        subprocess.Popen(closed, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) for _ in range(2)
    ]
    (first, complaint), (second, other) = (process.communicate(timeout=300) for process in both)
    assert [process.returncode for process in both] == [0, 0], complaint + other
    assert first == second  # down to the time of writing: each seed was trained once
    records = list(runs.read_all(home / "my runs"))
    assert records == [json.loads(line) for line in first.splitlines()]
    alone = trainer(*METHODS["dagcn"], *ON_CPU, "--seeds", 2).records
    assert list(map(numbers, records)) == list(map(numbers, alone))


@pytest.mark.parametrize("target", ["records", "unfinished", "derived", "models"])
def test_a_full_disk(trainer, monkeypatch, tmp_path, target):
    monkeypatch.setattr(training, "SAVE_EVERY", 0)
    flags, model = [*METHODS["dagcn"], *ON_CPU], tmp_path / "models" / "model.pt"
    finished = trainer(*flags, "--save", model).records
    saved, again = model.read_bytes(), [*flags, "--save", model, "--cvae-seed", 1]

    def half_of(write):
        def failing(path, content, **options):
            if target not in path.parts:
                return write(path, content, **options)
            write(path, content[: len(content) // 2], **options)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return failing

    with monkeypatch.context() as full:
        for name in ("write_bytes", "write_text"):
            full.setattr(Path, name, half_of(getattr(Path, name)))
        (line,) = trainer(*again, status=1).err.splitlines()
    assert line.startswith("error: cannot write") and "No space left" in line
    assert model.read_bytes() == saved and list(tmp_path.rglob("*.part")) == []
    kept = list(runs.read_all(tmp_path / "out"))
    assert finished[0] in kept and len(kept) == 1 + (
        target == "models"
    )  # a record is written before its model
    recovered, fresh = trainer(*again).records, trainer(*again, "--out", tmp_path / "fresh").records
    assert numbers(recovered[0]) == numbers(fresh[0])


@pytest.mark.parametrize("how", ["empty", "cut", "flipped", "other"])
def test_a_damaged_record_does_not_count_and_is_replaced(trainer, tmp_path, how):
    flags = [*METHODS["gcn"], *ON_CPU, "--seeds", 2]
    before = trainer(*flags).records
    damage(runs.path_of(tmp_path / "out", before[0]), how)
    assert list(runs.read_all(tmp_path / "out")) == before[1:]
    done = trainer(*flags)
    assert "is damaged" in done.err
    assert numbers(done.records[0]) == numbers(before[0]) and done.records[1] == before[1]
    assert list(runs.read_all(tmp_path / "out")) == done.records


@pytest.mark.parametrize("how", ["empty", "cut", "flipped"])
def test_damaged_cache_entries_are_made_again(finish, tmp_path, how):
    whole, entries = finish("dagcn"), sorted((tmp_path / "cache" / "derived").glob("*.pt"))
    assert [path.name.split("-")[0] for path in entries] == ["cvae", "dsknn", "virtual"]
    for path in entries:
        damage(path, how)
    assert finish("dagcn") == whole and finish.err.count("making it again") == 3
    assert finish("dagcn") == whole and "making it again" not in finish.err


@pytest.mark.parametrize(
    ("method", "flags", "advice"),
    [
        ("gcn", ["--lr", 1e6, "--layers", 8], "Lower --lr"),
        ("gcn", ["--lr", 1e6, "--layers", 8, "--metric", "roc-auc"], "Lower --lr"),
        ("mowst-gcn", ["--lr", 1e6, "--layers", 8], "Lower --lr"),
        ("dagcn", ["--lr", 1e6, "--agreement", 1, "--agreement-form", "exp"], "Lower --lr"),
        ("dagcn", ["--cvae-lr", 1e6, "--likelihood", "gaussian"], "Lower --cvae-lr"),
    ],
)
def test_a_nan_loss_is_one_line_and_no_record(trainer, tmp_path, method, flags, advice):
    (line,) = trainer(*METHODS[method], *flags, status=1).err.splitlines()
    assert "NaN or infinite" in line and advice in line
    assert list(runs.read_all(tmp_path / "out")) == []


def write_tables(folder, graph):
    folder.mkdir(parents=True, exist_ok=True)
    rows = [["id", "label", *(f"x{column}" for column in range(graph.features))]]
    rows += [[node, graph.y[node], *x] for node, x in enumerate(dense_of(graph.x).tolist())]
    edges = [("source", "target"), *zip(*graph.adj.nonzero(), strict=True)]
    for name, table in {"nodes.csv": rows, "edges.csv": edges}.items():
        (folder / name).write_text("".join(",".join(map(str, row)) + "\n" for row in table))
    return folder


def test_two_graphs_with_one_name_share_nothing(trainer, monkeypatch, tmp_path):
    first, second = (
        write_tables(tmp_path / f"graph {n}" / "mine", toy(dense=True, seed=n)) for n in range(2)
    )
    flags = [*METHODS["dagcn"], *ON_CPU, "--dataset"]
    record, other = (trainer(*flags, folder).records[0] for folder in (first, second))
    assert record["dataset"] == other["dataset"] == "mine" and record["graph"] != other["graph"]
    assert record["own"] and record["preset"] == "general" and len(list(runs.read_all(tmp_path / "out"))) == 2

    write_tables(first, toy(dense=True, seed=1))  # the same path with other content
    assert trainer(*flags, first).records == [other]
    monkeypatch.setenv("GRAPH_CACHE", str(tmp_path / "empty cache"))
    assert numbers(trainer(*flags, second, "--out", tmp_path / "alone").records[0]) == numbers(other)


def test_ctrl_c_again_and_again_prints_one_line(tmp_path):
    logs = tmp_path / "logs"
    flags = [*command("mowst-gcn", tmp_path / "out"), "--epochs", 10**6, "--patience", 0, "--log-dir", logs]
    with started(sys.executable, *flags) as process:
        until(lambda: any(path.stat().st_size > 1000 for path in logs.glob("*/events*")))
        process.send_signal(signal.SIGINT)
        line = process.stdout.readline()
        until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        assert line.startswith("interrupted") and process.stdout.read() == ""
        assert process.returncode == 130 and list(logs.glob("*/curve.csv"))
