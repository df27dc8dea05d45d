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
from processes import finish, gone, in_this_process, started, until

import attacks
import data
import flips
import ooc
import search
import train_baseline
from common import fingerprint, missing, runs
from common.errors import Unavailable, UserError
from engine import cli, memory, runner
from experiments import jobs, plan, reproduce, stages, timing
from experiments.plan import Plan
from experiments.progress import Progress
from experiments.stages import ITEMS, STAGES, Cell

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


def seconds_in(method, graph, flags):
    """Of a cell from `doing`."""
    return float(flags.split()[-1])


def doing(deed, method="gcn", graph="synthetic", seeds=1, seconds=1):
    return Cell("main", method, graph, f"--tag {deed} --epochs {seconds}", seeds)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Run a stage of stand-ins. Returns the exit status and the (deed, seed) pairs made."""
    for name in ("train_baseline.py", "attacks.py"):
        (tmp_path / name).write_text(STAND_IN)
    monkeypatch.setattr(jobs, "ROOT", tmp_path)
    monkeypatch.setattr(jobs, "PRELOADED", ())
    monkeypatch.setattr(timing, "of_run", seconds_in)

    def run(cells, *flags):
        monkeypatch.setitem(STAGES, "trial", lambda out: iter(cells))
        (made := tmp_path / "made").write_text("")
        status = reproduce.main(["trial", f"--out={tmp_path}", "--device=cpu", "--workers=1", *flags])
        return status, [(words[0], int(words[1])) for words in map(str.split, made.read_text().splitlines())]

    return run


@pytest.fixture
def real_runs(tmp_path, monkeypatch):
    """Run a command of run_all.sh, with its trainers in this process."""
    monkeypatch.setattr(jobs.Local, "execute", in_this_process)
    return lambda *words: reproduce.main([*words, f"--out={tmp_path}", "--device=cpu", "--workers=1"])


def plan_of(cells, workers=1, done=lambda cell: {}):
    return Plan(cells, SimpleNamespace(out=Path(), done=done), jobs.Executor(Path(), workers, False, "here"))


def reasons_in(out):
    return {(one.method, one.dataset, one.perturb): one.reason for one in missing.read(out)}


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
    # One list for each greedy attack on each graph, and one a rate for an adaptive one.
    assert sum(line.startswith("attacks.py") for line in commands) == 3 * 3 + 2 * 3 * 2
    assert list(tmp_path.iterdir()) == []


def test_list_gives_each_item_its_time(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "of_run", lambda *cell: 60)
    assert reproduce.main(["--list", "--device", "cpu", "--out", str(tmp_path)]) == 0
    lines = {line.split()[0]: " ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {*STAGES, *ITEMS} <= lines.keys()
    assert lines["dagcn-ablation"].startswith("dagcn-ablation 0 of 120 2.0 h -")


def test_only_adds_within_a_kind_and_narrows_across_kinds():
    words = ["dagcn-accuracy", "--only", "cora,cs", "gcn", "gat", "--seeds", "2", "--tag", "mine"]
    cells = reproduce.choose(reproduce.parse(words))["dagcn-accuracy"]
    assert {(cell.graph, cell.method) for cell in cells} == {
        (g, m) for g in ("cora", "cs") for m in ("gcn", "gat")
    }
    assert all(cell.seeds == 2 and cell.command[-1] == "--tag=mine" for cell in cells)


@pytest.mark.parametrize(
    "words, message",
    [
        (["--only", "coraa"], "coraa is in no cell.*graphs pubmed"),
        (["dagcn-ablation", "--only", "gcn"], "gcn is in no cell.*methods dagcn;"),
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
    cells = reproduce.on_one_graph(list(stages.quick(tmp_path)), Progress(tmp_path), dry=False)
    assert [cell.graph for cell in cells] == [used] * 5
    assert used in capsys.readouterr().err.split("quick uses")[1]


# ---- Planning ----


@given(st.lists(st.tuples(st.integers(1, 200), st.sets(st.integers(0, 9))), max_size=6))
def test_a_plan_holds_each_missing_seed_once_cheapest_first(wanted):
    work = {doing(n, seeds=10, seconds=seconds): sorted(seeds) for n, (seconds, seeds) in enumerate(wanted)}
    planned, prices = {cell: [] for cell in work}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "of_run", seconds_in)
        done = {
            cell: {seed: {"device": "cuda"} for seed in range(10) if seed not in work[cell]} for cell in work
        }
        for task in plan_of(work, done=done.get).tasks(work, is_stored=bool):
            first, count = (
                int(task.command[task.command.index(flag) + 1]) for flag in ("--first-seed", "--seeds")
            )
            planned[task.cell] += range(first, first + count)
            prices.append(task.cell.seconds)
            assert count == 1 or count * task.cell.seconds <= plan.BATCH
    assert planned == work and prices == sorted(prices)


def test_the_estimate_cannot_split_one_job(monkeypatch):
    monkeypatch.setattr(timing, "of_run", seconds_in)
    cells = [doing("a", seconds=1000), doing("b", seeds=2, seconds=200)]
    alone, wide = plan_of(cells, 1), plan_of(cells, 8)
    assert alone.estimate(alone.tasks(cells, bool)) == 1400 + 3 * plan.START
    assert wide.estimate(wide.tasks(cells, bool)) == 1000 + plan.START


def test_finished_runs_set_the_estimates(monkeypatch):
    monkeypatch.setattr(timing, "of_run", seconds_in)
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
    assert "to fit" not in usual and "Unlikely to fit in 8.0 GiB on ogbn-products" in long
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
    assert [one.method for one in missing.read(tmp_path)] == ["gcn", "gcn"]


def test_an_absent_list_is_made_once_and_before_the_runs_on_it(stage, monkeypatch):
    monkeypatch.setenv("DEED", "list")
    under = [doing(f"{rate} --perturb dice:{rate}", seconds=int(10 * rate)) for rate in (0.2, 0.1)]
    assert stage(under) == (0, [("list", 0), ("0.1", 0), ("0.2", 0)])

    attacks.main(["--dataset", "synthetic", "--method", "dice", "--rate", "0.2"])
    assert stage(under) == (0, [("0.1", 0), ("0.2", 0)])


def test_a_list_that_fails_costs_only_its_own_runs_and_is_their_reason(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("DEED", "die")
    attacked, clean = replace(doing("no --perturb dice:0.1"), part="own"), doing("ok")
    assert stage([attacked, clean], "--workers", "2") == (1, [("ok", 0)])
    assert stage([attacked, clean], "--only", "main") == (0, [("ok", 0)])
    ((cell, reason),) = reasons_in(tmp_path).items()
    assert cell == ("gcn", "synthetic", "dice:0.1") and "FAILED dice:0.1 flips of synthetic" in reason


def test_a_published_graph_that_cannot_be_had_is_skipped(stage, tmp_path, monkeypatch, capsys):
    def attacked(*given):
        raise Unavailable("no network")

    monkeypatch.setattr(data, "attacked", attacked)
    assert stage([doing("no --perturb prognn:0.1"), doing("ok")]) == (0, [("ok", 0)])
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
        until(lambda: any("torch" in one.path for one in psutil.Process(process.pid).memory_maps()))
        os.killpg(process.pid, signal.SIGINT)
        (line,) = finish(process, 130).splitlines()
    assert line.startswith("interrupted")


# ---- What counts as done ----


def train(cell, out, *flags):
    cli.main(train_baseline.TRAINER, None, [*cell.command[1:], f"--out={out}", "--device=cpu", *flags])


def test_done_means_that_the_script_would_not_train_again(tmp_path, monkeypatch):
    cell = Cell("main", "gcn", "synthetic", "--epochs 2", 3)

    def done(flags=""):
        return sorted(Progress(tmp_path).done(replace(cell, flags=f"{cell.flags} {flags}")))

    train(cell, tmp_path, "--seeds=2")
    train(cell, tmp_path, "--first-seed=2", "--seeds=1", "--no-test")
    assert done() == [0, 1]
    for flag in ("--hidden 8", "--groups", "--test-curve", "--tag mine", "--split fractional"):
        assert done(flag) == []
    train(cell, tmp_path, "--first-seed=1", "--seeds=1", "--test-curve")
    assert done("--test-curve") == [1]
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "of_run", lambda *given: "edited")
        assert done() == []
    next(tmp_path.glob("records/*/gcn-0-*.json")).write_text('{"format": 1, "id"')
    assert done() == [1]


def test_a_fault_in_the_code_is_not_taken_for_nothing_done(tmp_path, monkeypatch):
    train(cell := Cell("main", "gcn", "synthetic", "--epochs 2", 1), tmp_path, "--seeds=1")
    monkeypatch.setattr(runner, "identity", lambda *given: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Progress(tmp_path).done(cell)


def test_a_run_under_attack_is_done_only_for_the_list_that_is_stored_now(tmp_path):
    cell = Cell("own", "gcn", "synthetic", "--epochs 2 --perturb dice:0.1", 2)
    wanted = cell.flip_list

    def done(flags=cell.flags):
        return list(Progress(tmp_path).done(replace(cell, flags=flags)))

    assert not plan.seems_stored(wanted)
    attacks.main(wanted.command[1:])
    assert plan.seems_stored(wanted) and plan.seems_stored(replace(wanted, rate=0.05))
    assert not any(
        plan.seems_stored(replace(wanted, **other)) for other in ({"rate": 0.2}, {"attack": "random"})
    )
    train(cell, tmp_path, "--seeds=1")
    assert done() == [0]
    assert done("--epochs 2") == done("--epochs 2 --perturb dice:0.05") == []

    graph = data.load("synthetic")
    (path,) = flips.cache_folder(graph).glob("*.csv")
    other, _ = attacks.generate(graph, attacks.Attack("random"), wanted.count)
    flips.write(path, graph, other, flips.provenance(path))
    assert done() == []
    shutil.rmtree(path.parent)
    assert done() == []


def test_the_runs_of_ooc_count_as_done(tmp_path):
    cell = Cell("groups", "ooc", "synthetic", "", 2)
    ooc.main([*cell.command[1:], "--first-seed=1", f"--out={tmp_path}"])
    assert list(Progress(tmp_path).done(cell)) == [1]


# ---- Whole commands ----


def test_a_stage_added_as_the_docs_say_runs_once(real_runs, tmp_path, monkeypatch, capsys):
    def linear(out):
        """SGC at two depths"""
        for graph, layers in (("synthetic", 1), (str(ROOT / "example"), 2)):
            yield Cell("main", "sgc", graph, f"--layers {layers} --epochs 3", seeds=2)

    monkeypatch.setitem(STAGES, "linear", linear)
    assert real_runs("linear", "--seeds=1") == 0
    assert "SGC" in (tmp_path / "report.md").read_text()
    monkeypatch.setattr(reproduce, "write_up", lambda out, names: True)
    capsys.readouterr()
    assert real_runs("linear") == 0
    assert "Runs to make: 2," in capsys.readouterr().out and len(list(runs.read_all(tmp_path))) == 4
    monkeypatch.setattr(jobs.Local, "execute", None)
    assert real_runs("linear") == 0 and "4 of 4" in capsys.readouterr().out


def test_an_item_makes_just_its_runs_and_writes_just_its_files(real, real_runs, tmp_path):
    real("cora")
    assert real_runs("dagcn-accuracy", "mowst-table3", "--only", "cora", "gcn", "--seeds=1") == 0
    (record,) = runs.read_all(tmp_path)
    assert f"{record['test_acc']:.1f}" in (tmp_path / "tables" / "dagcn-accuracy.tex").read_text()
    written = [*tmp_path.glob("tables/*"), *tmp_path.glob("figures/*"), *tmp_path.glob("*.md")]
    assert all(path.stem.startswith(("dagcn-accuracy", "mowst-table3")) for path in written)


def test_an_item_that_needs_no_run_is_written_into_an_empty_folder(real_runs, tmp_path):
    assert real_runs("mowst-table3") == 0
    assert (tmp_path / "tables" / "mowst-table3.csv").is_file()


def test_a_search_changes_only_the_commands_that_ask_for_it(real_runs, tmp_path, monkeypatch, capsys):
    def shown(*flags):
        capsys.readouterr()
        cli.main(train_baseline.TRAINER, None, ["--dataset=synthetic", f"--out={tmp_path}", "--show", *flags])
        return capsys.readouterr().out

    monkeypatch.setattr(reproduce, "write_up", lambda out, names: True)
    before = shown()
    search.main(
        ["--dataset=synthetic", f"--out={tmp_path}", "--vary", "hidden=2,3", "--set", "epochs=2", "lr=0.25"]
    )
    assert shown() == before and '"lr": 0.25' in shown("--preset=tuned")
    assert real_runs("quick", "--only", "synthetic", "gcn", "--seeds=1") == 0
    (record,) = runs.read_all(tmp_path)
    assert (record["preset"], record["tuned_file"]) == ("general", "") and record["settings"]["lr"] != 0.25
