"""The plan, what counts as done, and faults. Most runs here are a stand-in script without torch."""

import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from processes import finish, gone, started, until

import attacks
import data
import flips
import ooc
import train_baseline
from common import fingerprint, missing
from common.errors import Unavailable, UserError
from engine import cli, memory, runner
from experiments import commands, estimates, jobs, plan, reproduce
from experiments.commands import FlipList
from experiments.plan import Plan
from experiments.progress import Progress
from reports.table_files import Cell, items, stages

# A trainer does what its --tag says, and attacks.py what DEED says.
STAND_IN = """
import argparse, os, pathlib, sys, time
parser = argparse.ArgumentParser()
for flag, default in {"--tag": os.environ.get("DEED"), "--first-seed": 0, "--seeds": 1}.items():
    parser.add_argument(flag, default=default)
args = parser.parse_known_args()[0]
for seed in range(int(args.first_seed), int(args.first_seed) + int(args.seeds)):
    if args.tag == "skip":
        print("error: it does not fit", file=sys.stderr)
        sys.exit(3)
    if args.tag == "fail" and seed == 1:
        sys.exit("error: the loss is NaN")
    if args.tag == "die":
        os.kill(os.getpid(), 9)
    with pathlib.Path(__file__).with_name("made").open("a") as made:
        print(args.tag, seed, os.getpid(), file=made)
    if args.tag == "quick":
        time.sleep(300)
"""


@pytest.fixture(autouse=True)
def signals_left_alone(monkeypatch):
    monkeypatch.setattr(jobs, "stop_like_ctrl_c", lambda: None)


def seconds_in(cell):
    """The time of a cell from `doing`."""
    return cell.flags["epochs"]


def doing(deed, method="gcn", graph="synthetic", seeds=1, seconds=1, **flags):
    return Cell(method, graph, {"tag": str(deed), "epochs": seconds, **flags}, seeds)


def no_list(cell, seed):
    return None


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Run a stage of stand-ins. Returns the exit status and the (deed, seed) pairs made."""
    for name in ("train_baseline.py", "attacks.py"):
        (tmp_path / name).write_text(STAND_IN)
    monkeypatch.setattr(jobs, "ROOT", tmp_path)
    monkeypatch.setattr(jobs, "PRELOADED", ())
    monkeypatch.setattr(estimates, "seconds", seconds_in)

    def run(cells, *flags):
        monkeypatch.setattr(reproduce, "cells_of", lambda name: cells)
        (made := tmp_path / "made").write_text("")
        status = reproduce.main(["claims", f"--out={tmp_path}", "--device=cpu", "--workers=1", *flags])
        return status, [(words[0], int(words[1])) for words in map(str.split, made.read_text().splitlines())]

    return run


def plan_of(cells, workers=1, done=lambda cell: {}):
    return Plan(cells, SimpleNamespace(out=Path(), done=done), jobs.Executor(Path(), workers, False, "here"))


def reasons_in(out):
    return {(gap.method, gap.dataset, gap.perturb): gap.reason for gap in missing.read(out)}


# ---- Choosing ----


def test_the_full_plan_needs_no_graph_and_leaves_out_long_cells(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(data, "download", None)
    monkeypatch.setattr(flips, "COMMITTED", tmp_path)
    assert reproduce.main(["--plan", "--device", "cpu", "--out", str(tmp_path)]) == 0
    summary, *commands = capsys.readouterr().out.split("\npython ")
    assert "Left out on ogbn-products" in summary and "Runs to make" in summary
    assert commands[0].startswith("attacks.py") and not any("ogbn-products" in line for line in commands)
    assert all(
        any(word in line for line in commands) for word in ("penn94", "actor", "physics", "prognn:0.1")
    )
    # One list for each greedy attack on each graph, and in the study one for each split.
    assert sum(line.startswith("attacks.py") for line in commands) == 3 * 3 + 3 * 5
    assert list(tmp_path.iterdir()) == []


def test_list_gives_each_item_its_time(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(estimates, "seconds", lambda cell: 60)
    assert reproduce.main(["--list", "--device", "cpu", "--out", str(tmp_path)]) == 0
    lines = {line.split()[0]: " ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {*stages(), *items()} <= lines.keys()
    assert lines["dagcn-ablation"].startswith("dagcn-ablation 0 of 150 2.5 h -")


def test_only_adds_within_a_kind_and_narrows_across_kinds():
    words = ["dagcn-accuracy", "--only", "cora,cs", "gcn", "gat", "--seeds", "2", "--tag", "mine"]
    cells = reproduce.choose(reproduce.parse(words), {})["dagcn-accuracy"]
    assert {(cell.dataset, cell.method) for cell in cells} == {
        (graph, method) for graph in ("cora", "cs") for method in ("gcn", "gat")
    }
    assert all(cell.seeds == 2 and cell.flags["tag"] == "mine" for cell in cells)

    (cell,) = reproduce.choose(reproduce.parse(["attack", "--only", "Cora, 5 %", "DaGCN"]), {})["attack"]
    assert (cell.method, cell.dataset, cell.perturb) == ("dagcn", "cora-lcc", "prognn:0.05")


@pytest.mark.parametrize(
    "words, message",
    [
        (["--only", "coraa"], "coraa is in no cell.*datasets pubmed"),
        (["dagcn-sensitivity", "--only", "gcn"], "gcn is in no cell.*methods dagcn;"),
        (["mowst-simplex", "--only", "gcn"], "needs no runs"),
        (["--only", "cs", "ablation"], "no cell has all"),
        (["--device", "tpu"], "no device 'tpu'"),
        (["--out", __file__], "cannot be written"),
    ],
)
def test_bad_flags(words, message, tmp_path):
    with pytest.raises(UserError, match=message):
        reproduce.main(["--out", str(tmp_path), *words])


def test_an_unknown_name(capsys):
    with pytest.raises(SystemExit, match="2"):
        reproduce.main(["mowst-table9"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "choose from quick" in line and "mowst-table1" in line


@pytest.mark.parametrize(
    "at_hand, used", [({"cora"}, "cora"), ({"citeseer"}, "citeseer"), (set(), "synthetic")]
)
def test_quick_takes_the_first_graph_that_can_be_had(at_hand, used, tmp_path, monkeypatch, capsys):
    def download(name):
        if name not in at_hand:
            raise Unavailable("no network")

    monkeypatch.setattr(data, "download", download)
    cells = reproduce.on_one_graph(reproduce.cells_of("quick"), Progress(tmp_path), dry=False)
    assert [cell.dataset for cell in cells] == [used] * 5
    assert used in capsys.readouterr().err.split("quick uses")[1]


# ---- Planning ----


@given(st.lists(st.tuples(st.integers(1, 200), st.sets(st.integers(0, 9))), max_size=6))
def test_a_plan_holds_each_missing_seed_once_cheapest_first(wanted):
    work = {doing(n, seeds=10, seconds=seconds): sorted(seeds) for n, (seconds, seeds) in enumerate(wanted)}
    planned, prices = {cell: [] for cell in work}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimates, "seconds", seconds_in)
        done = {
            cell: {seed: {"device": "cuda"} for seed in range(10) if seed not in work[cell]} for cell in work
        }
        for task in plan_of(work, done=done.get).tasks(work, no_list):
            first, count = (
                int(task.command[task.command.index(flag) + 1]) for flag in ("--first-seed", "--seeds")
            )
            planned[task.cell] += range(first, first + count)
            prices.append(seconds_in(task.cell))
            assert count == 1 or count * seconds_in(task.cell) <= plan.BATCH
    assert planned == work and prices == sorted(prices)


def test_the_estimate_cannot_split_one_job(monkeypatch):
    monkeypatch.setattr(estimates, "seconds", seconds_in)
    cells = [doing("a", seconds=1000), doing("b", seeds=2, seconds=200)]
    alone, wide = plan_of(cells, 1), plan_of(cells, 8)
    assert alone.estimate(alone.tasks(cells, no_list)) == 1400 + 3 * plan.START
    assert wide.estimate(wide.tasks(cells, no_list)) == 1000 + plan.START


def test_finished_runs_set_the_estimates(monkeypatch):
    monkeypatch.setattr(estimates, "seconds", seconds_in)
    begun, fresh, elsewhere = (
        doing(deed, seeds=3, seconds=s) for deed, s in (("a", 240), ("b", 100), ("c", 50))
    )
    done = {
        begun: {0: {"device": "cpu", "seconds": 840}},
        fresh: {},
        elsewhere: {0: {"device": "cuda", "seconds": 1}},
    }
    assert list(map(plan_of(done, done=done.get).seconds, done)) == [840, 300, 150]


def test_on_a_gpu_long_cells_still_need_long_and_the_plan_says_what_will_not_fit(
    tmp_path, monkeypatch, capsys
):
    card = jobs.Executor(tmp_path, 8, True, "the GPU")
    card.capacity = 8 * memory.GIB
    monkeypatch.setattr(jobs, "executor", lambda *flags: card)

    def planned(*flags):
        reproduce.main(
            ["mowst", "--only", "gcn", "ogbn-products", "actor", "--plan", f"--out={tmp_path}", *flags]
        )
        return capsys.readouterr().out

    usual, long = planned(), planned("--long")
    assert "--dataset ogbn-products" not in usual and "--dataset ogbn-products" in long
    assert "not fit" not in usual and "May not fit in 8.0 GiB on ogbn-products" in long
    assert "on actor" not in long


def test_the_plan_comes_first_and_then_the_cheapest_run(stage, capsys):
    cells = [doing("slow", seconds=50), doing("fast", seeds=2)]
    assert stage(cells, "--plan") == stage(cells, "--list") == (0, [])
    assert "Runs to make: 3, 1 at a time on the CPU, in about 54 s." in capsys.readouterr().out
    assert stage(cells) == (0, [("fast", 0), ("fast", 1), ("slow", 0)])


# ---- Faults ----


def test_a_failed_seed_stops_no_other_but_shows_in_the_status(stage, capsys):
    status, made = stage(
        [doing("fail", seeds=3), doing("die", "gat", seconds=2), doing("ok", "mlp", seconds=3)]
    )
    assert status == 1 and set(made) == {("fail", 0), ("fail", 2), ("ok", 0)}
    *_, killed, failed = capsys.readouterr().err.splitlines()
    assert "FAILED gcn" in failed and "seed 1: the loss is NaN" in failed and "killed by signal 9" in killed
    assert "NaN" in Path(failed.split("(log: ")[1][:-1]).read_text()


def test_what_cannot_run_is_skipped_with_its_reason_until_it_can(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPH_MIRROR", "")
    cells = [doing("skip"), doing("ok", graph="cora"), doing("long", "gat", seconds=2000), doing("ok", "mlp")]
    assert stage(cells) == (0, [("ok", 0)])
    reasons = reasons_in(tmp_path)
    assert (
        "it does not fit" in reasons["gcn", "synthetic", "clean"]
        and "cora" in reasons["gcn", "cora", "clean"]
    )
    assert "--long" in reasons["gat", "synthetic", "clean"] and len(reasons) == 3

    assert stage(cells, "--long", "--only", "gat") == (0, [("long", 0)])
    assert [gap.method for gap in missing.read(tmp_path)] == ["gcn", "gcn"]


def test_an_absent_list_is_made_once_and_before_the_runs_on_it(stage, monkeypatch):
    monkeypatch.setenv("DEED", "list")
    under = [doing(rate, seconds=int(10 * rate), perturb=f"dice:{rate}") for rate in (0.2, 0.1)]
    assert stage(under) == (0, [("list", 0), ("0.1", 0), ("0.2", 0)])

    attacks.main(["--dataset", "synthetic", "--method", "dice", "--rate", "0.2"])
    assert stage(under) == (0, [("0.1", 0), ("0.2", 0)])


@pytest.mark.parametrize(("clean", "shown"), [(False, " --perturb dice:0.1"), (True, "")])
def test_a_search_names_and_awaits_an_attack_only_if_it_meets_it(clean, shown):
    cell = Cell("gcn", "synthetic", {"perturb": "dice:0.1"}, seeds=1, trials=2, clean_search=clean)
    flip_list, search, run = plan_of([cell]).tasks([cell], lambda cell, seed: FlipList.of(cell))
    assert search.name == f"the search for gcn on synthetic{shown}"
    assert (flip_list in search.needs) != clean
    assert set(run.needs) == {flip_list, search}


def test_a_list_that_fails_costs_only_its_own_runs_and_is_their_reason(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("DEED", "die")
    attacked, clean = replace(doing("no", perturb="dice:0.1"), part="own"), doing("ok")
    assert stage([attacked, clean], "--workers", "2") == (1, [("ok", 0)])
    assert stage([attacked, clean], "--only", "main") == (0, [("ok", 0)])
    ((cell, reason),) = reasons_in(tmp_path).items()
    assert cell == ("gcn", "synthetic", "dice:0.1") and "FAILED dice:0.1 flips of synthetic" in reason


def test_a_published_graph_that_cannot_be_had_is_skipped(stage, tmp_path, monkeypatch, capsys):
    def attacked(*given):
        raise Unavailable("no network")

    monkeypatch.setattr(data, "attacked", attacked)
    assert stage([doing("no", perturb="prognn:0.1"), doing("ok")]) == (0, [("ok", 0)])
    assert reasons_in(tmp_path) == {("gcn", "synthetic", "prognn:0.1"): "no network"}
    assert capsys.readouterr().err.endswith("synthetic under prognn:0.1\n")


@pytest.mark.parametrize("how, status", [("ctrl-c twice", 130), ("kill", 130), ("kill -9", -9)])
def test_an_interruption_gives_one_line_and_leaves_no_worker_behind(how, status, tmp_path):
    if how == "kill -9" and sys.platform != "linux":
        pytest.skip("only Linux ends a child with its parent")
    (tmp_path / "train_baseline.py").write_text(STAND_IN)
    driver = (
        "import pathlib; from common import errors; from experiments import jobs, reproduce;"
        f"jobs.ROOT = pathlib.Path({str(tmp_path)!r}); jobs.PRELOADED = (); errors.run_script(reproduce.main)"
    )
    words, made = (
        ["quick", "--only", "synthetic", "gcn", "mlp", "--workers=1", f"--out={tmp_path}"],
        tmp_path / "made",
    )
    with started(sys.executable, "-c", driver, *words, cwd=ROOT) as process:
        worker = int(until(lambda: made.exists() and made.read_text().split())[-1])
        if how == "ctrl-c twice":
            os.killpg(process.pid, signal.SIGINT)
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.send_signal(signal.SIGTERM if how == "kill" else signal.SIGKILL)
        after_the_plan = finish(process, status).partition("Runs to make")[2].splitlines()[1:]
        until(lambda: gone(worker))
        assert all(gone(int(line.split()[-1])) for line in made.read_text().splitlines())
    assert [line.split(":")[0] for line in after_the_plan] == (["interrupted"] if status == 130 else [])


@pytest.mark.skipif(sys.platform != "linux", reason="it watches the process's memory maps")
def test_ctrl_c_while_pytorch_is_imported_gives_one_line(tmp_path):
    with started(sys.executable, ROOT / "experiments", "quick", f"--out={tmp_path}") as process:
        until(lambda: any("torch" in mapped.path for mapped in psutil.Process(process.pid).memory_maps()))
        os.killpg(process.pid, signal.SIGINT)
        (line,) = finish(process, 130).splitlines()
    assert line.startswith("interrupted")


# ---- What counts as done ----


def train(cell, out, *flags):
    cli.main(
        train_baseline.TRAINER,
        None,
        [*commands.training(cell, out)[1:], f"--out={out}", "--device=cpu", *flags],
    )


def test_done_means_that_the_script_would_not_train_again(tmp_path, monkeypatch):
    cell = Cell("gcn", "synthetic", {"epochs": 2}, 3)

    def done(**flags):
        return sorted(Progress(tmp_path).done(replace(cell, flags=cell.flags | flags)))

    train(cell, tmp_path, "--seeds=2")
    train(cell, tmp_path, "--first-seed=2", "--seeds=1", "--no-test")
    assert done() == [0, 1]
    for name, value in {
        "hidden": 8,
        "groups": True,
        "test_curve": True,
        "tag": "a",
        "split": "fractional",
    }.items():
        assert done(**{name: value}) == []
    train(cell, tmp_path, "--first-seed=1", "--seeds=1", "--test-curve")
    assert done(test_curve=True) == [1]
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "of_run", lambda *given: "edited")
        assert done() == []
    next(tmp_path.glob("records/*/gcn-0-*.json")).write_text('{"format": 1, "id"')
    assert done() == [1]


def test_a_split_without_runs_is_not_read_to_see_what_is_done(tmp_path, monkeypatch):
    train(cell := Cell("gcn", "synthetic", {"epochs": 2, "split": "fractional"}, 1), tmp_path, "--seeds=1")
    assert list(Progress(tmp_path).done(cell)) == [0]
    monkeypatch.setattr(data, "load", lambda *given, **named: pytest.fail("it read the graph"))
    assert not Progress(tmp_path).done(replace(cell, flags=cell.flags | {"split": "per-class"}))


def test_the_plan_leaves_a_scripts_remarks_to_its_log(tmp_path, capsys):
    cascade = Progress(tmp_path).chosen(Cell("mowst-held-out-dagcn", "synthetic"))
    assert "dagcn" in cascade.settings.expert_settings
    assert capsys.readouterr().err == ""


def test_a_fault_in_the_code_is_not_taken_for_nothing_done(tmp_path, monkeypatch):
    train(cell := Cell("gcn", "synthetic", {"epochs": 2}, 1), tmp_path, "--seeds=1")
    monkeypatch.setattr(runner.Run, "stored", lambda *given: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Progress(tmp_path).done(cell)


def test_a_run_under_attack_is_done_only_for_the_list_that_is_stored_now(tmp_path):
    cell = Cell("gcn", "synthetic", {"epochs": 2, "perturb": "dice:0.1"}, 2)

    def done(perturb="dice:0.1"):
        return list(Progress(tmp_path).done(replace(cell, flags={"epochs": 2, "perturb": perturb})))

    attacks.main(FlipList.of(cell).command[1:])
    absent = [Progress(tmp_path).absent_list(cell, seed) for seed in (0, 1)]
    assert absent == [None, FlipList.of(cell, 1)]  # seed 1 draws another split
    train(cell, tmp_path, "--seeds=1")
    assert done() == [0]
    assert done("") == done("dice:0.05") == []

    graph = data.load("synthetic")
    (path,) = flips.cache_folder(graph).glob("*.csv")
    other, _ = attacks.generate(graph, attacks.Attack("random"), flips.budget(graph, 0.1))
    flips.write(path, graph, other, flips.provenance(path))
    assert done() == []
    shutil.rmtree(path.parent)
    assert done() == []


def test_a_plan_knows_the_committed_lists_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "load", None)
    for perturb, is_stored in {
        "dice:0.2": True,
        "dice:0.1": True,
        "dice:0.3": False,
        "meta-train:0.1": False,
    }.items():
        cell = Cell("gcn", "cora-lcc", {"perturb": perturb})
        assert Progress(tmp_path).probably_absent_list(cell, 3) == (None if is_stored else FlipList.of(cell))


def test_the_runs_of_ooc_count_as_done(tmp_path):
    cell = Cell("ooc", "synthetic", seeds=2)
    ooc.main([*commands.training(cell, tmp_path)[1:], "--first-seed=1", f"--out={tmp_path}"])
    assert list(Progress(tmp_path).done(cell)) == [1]
