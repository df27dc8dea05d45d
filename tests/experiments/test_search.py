"""search.py: blind to the test set, exact in its budget, and unchanged by interruptions."""

import csv
import itertools
import json
import signal
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT
from optuna.trial import TrialState
from processes import finish, started, until

import attacks
import data
import flips
import search
import train_baseline
from baselines import MODELS
from common import fingerprint
from common.errors import Unavailable, UserError
from engine import cli, presets, runner, training
from experiments import jobs, search_space, study
from reports import sweep

SHORT = ["--dataset", "synthetic", "--device", "cpu", "--set", "epochs=3"]


@pytest.fixture
def tune(tmp_path, capsys, monkeypatch):
    """Run a search here. Returns a summary for each method."""
    monkeypatch.setattr(jobs, "stop_like_ctrl_c", lambda: None)

    def run(words, out="out", status=0):
        capsys.readouterr()
        assert search.main([*SHORT, "--json", "--out", str(tmp_path / out), *words.split()]) == status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def prepared(tmp_path):
    def prepare(words, out="out"):
        args = search.parse([*SHORT, "--out", str(tmp_path / out), *words.split()])
        return search.prepare(args, cli.load_graph(args, 0), runner.Options(args.out, perturb=args.perturb))

    return prepare


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "s.toml").write_text


def history(tuning):
    return [(trial.state, trial.params, trial.value) for trial in tuning.ended().values()]


def test_each_trainer_gets_the_same_budget_and_reads_its_winner_back(tune, tmp_path, capsys):
    result = tune("--method gcn mowst-star-sage dagcn tutor --trials 3 --seeds 1 --set cvae_steps=2")
    assert [summary["trials"] for summary in result] == [3] * 4 and not any(tmp_path.rglob("records"))
    for summary in result:
        trainer, selecting = search_space.trainer_named(summary["method"])
        naming = [f"--{name}={value}" for name, value in selecting.items()]
        words = ["--preset", "tuned", "--seeds", "1", "--json", "--out", str(tmp_path / "out"), *naming]
        cli.main(trainer, None, [*SHORT[:4], *words])
        record = json.loads(capsys.readouterr().out)
        assert (
            record["method"] == summary["method"] and summary["chosen"].items() <= record["settings"].items()
        )
        assert round(record["val_acc"], 3) == summary["val_score"] >= round(summary["start_val_score"], 3)


def test_a_search_starts_from_a_plain_runs_settings_and_stays_near_them_at_first(
    prepared, monkeypatch, tmp_path
):
    (plain,) = prepared("--method gcn")
    monkeypatch.setattr(presets, "COMMITTED", tmp_path / "committed")
    presets.write_tuned(
        presets.COMMITTED, plain.graphs[0], "gcn", replace(plain.start, hidden=16, lr=0.3), {}
    )
    (gcn,) = prepared("--method gcn --trials 3 --seeds 1")
    assert (gcn.start.hidden, prepared("--method gcn --preset general")[0].start.hidden) == (16, 64)

    gcn.work(lambda: None)
    first, *others = (trial.params for trial in gcn.ended().values())
    assert gcn.settings_of(first) == gcn.start and first.keys() == gcn.space.keys() - {"lr"}
    assert all(len(first) // 2 <= len(params.items() & first.items()) < len(first) for params in others)
    assert {"residual", "layer_norm", "input_dropout"} <= gcn.space.keys() and 512 in gcn.space["hidden"]


def test_a_users_model_is_searched_by_its_own_keywords(tune, space, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "mine.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def __init__(self, f, c, gain=1.0): super().__init__(f, c); self.gain = gain\n"
        "    def forward(self, x, edge_index): return self.gain * super().forward(x)\n"
    )
    (result,) = tune("--method code/mine.py:Net --trials 2 --seeds 1")
    assert result["space"].keys() == {"lr", "weight_decay", "normalise"}
    space('["code/mine.py:Net"]\ngain = [0.0, 2.0]\n')
    assert tune("--method code/mine.py:Net --grid --space s.toml --seeds 1")[0]["chosen"] == {"gain": 2.0}


def test_no_trial_sees_a_test_node_or_its_label(tune, monkeypatch):
    seen, train = [], runner.train
    monkeypatch.setattr(runner, "train", lambda *given: seen.append(given) or train(*given))
    tune("--method gcn --trials 2")
    assert len(seen) == 4
    for _, graph, _, seed, _ in seen:
        hidden = data.load("synthetic", seed).test
        assert len(hidden) and not len(graph.test) and (graph.y[hidden] == data.UNLABELLED).all()


def test_perturb_tunes_on_the_attacked_graph_for_the_clean_graphs_preset(tune, trainer, tmp_path):
    attacks.main(["--dataset", "synthetic", "--method", "dice", "--rate", "0.2"])
    words = "--method gcn --trials 2 --seeds 1 --set lr=0.1"
    (clean,), (attacked,) = tune(words), tune(f"{words} --perturb dice:0.2")
    assert (clean["perturb"], attacked["perturb"]) == ("", "dice:0.2") and clean["file"] == attacked["file"]
    assert clean["val_score"] != attacked["val_score"] and len(list(tmp_path.glob("out/search/*"))) == 2
    (record,) = trainer(
        train_baseline, "--preset", "tuned", "--perturb", "dice:0.2", *SHORT[2:4], "--json"
    ).records
    assert round(record["val_acc"], 3) == attacked["val_score"]


def test_perturb_takes_each_seeds_own_flips_and_hides_the_test_set_all_the_same(prepared):
    words = "--method gcn --seeds 2 --perturb random:0.1"
    for seed in "01":
        with pytest.raises(Unavailable, match="attacks.py"):
            prepared(words)
        attacks.main(["--dataset", "synthetic", "--method", "random", "--rate", "0.1", "--seed", seed])
    (tuning,) = prepared(words)
    assert list(tuning.graphs) == [0, 1]
    for seed, seen in tuning.graphs.items():
        clean = data.load("synthetic", seed)
        assert (seen.adj != clean.adj).nnz == 2 * flips.budget(clean, 0.1)
        assert not len(seen.test) and (seen.y[clean.test] == data.UNLABELLED).all()


def test_a_held_out_gate_varies_no_setting_that_it_ignores(prepared):
    star, held = prepared("--method mowst-star-gcn mowst-held-out-gcn --grid --set pretrain=both")
    assert star.space.keys() - held.space.keys() == {"pretrain_lr", "pretrain_dropout"}


def test_an_interrupted_search_ends_like_an_unbroken_one(tune, prepared, monkeypatch):
    words = "--method gcn --trials 10"  # past TPE's random start
    train, calls, unbroken = runner.train, itertools.count(), []
    monkeypatch.setattr(runner, "train", lambda *given: unbroken.append(given) or train(*given))
    tune(words, out="whole")

    def fragile(*given):
        if next(calls) in (3, 9):
            raise KeyboardInterrupt
        return train(*given)

    monkeypatch.setattr(runner, "train", fragile)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            tune(words)
    tune(words)
    assert (
        next(calls) == len(unbroken) + 2 * 2
    )  # each interruption costs its own trial's two seeds, and no more
    assert history(prepared(words)[0]) == history(prepared(words, "whole")[0])

    monkeypatch.setattr(runner, "train", None)
    assert tune(words)[0]["trials"] == 10
    assert tune("--method gcn --trials 1")[0]["best_trial"] == 0  # a smaller budget is kept to


def test_a_study_belongs_to_its_code_settings_and_graph_but_not_its_budget(prepared, monkeypatch):
    folder = prepared("--method gcn")[0].folder
    assert prepared("--method gcn --trials 99")[0].folder == folder
    for words in ("--set layers=3", "--seeds 3", "--split fractional", "--no-prune"):
        assert prepared(f"--method gcn {words}")[0].folder != folder
    monkeypatch.setattr(fingerprint, "of_run", lambda *given: "edited")
    assert prepared("--method gcn")[0].folder != folder


def test_a_hopeless_trial_is_pruned_in_the_middle_of_training(prepared, monkeypatch):
    monkeypatch.setattr(study, "RUNGS", [4, 8])
    (tuning,) = prepared("--method gcn --seeds 1 --set epochs=12")
    tuning = replace(tuning, space={"lr": [0.05, 0.0]}, points=[{"lr": 0.05}] * 5 + [{"lr": 0.0}], budget=6)
    tuning.work(lambda: None)
    *good, bad = tuning.ended().values()
    assert [trial.state for trial in good] == [TrialState.COMPLETE] * 5
    assert bad.state == TrialState.PRUNED and list(bad.intermediate_values) == [0]


def test_mowst_is_not_judged_by_its_pretraining(prepared, monkeypatch):
    phases = []
    monkeypatch.setattr(study, "RUNGS", [1, 3, 4])
    monkeypatch.setattr(study, "judge", lambda *given: phases.append(training.run_state.phases))
    prepared("--method mowst-star-gcn --trials 1 --seeds 1 --set pretrain=both")[0].work(lambda: None)
    assert phases == [3, 3]


def test_the_published_grid(prepared):
    gcn, mowst = prepared("--method gcn mowst-star-gcn --grid --set pretrain=strong")
    pairs = set(itertools.product((0.1, 0.01, 0.001), (0.1, 0.2, 0.3, 0.4, 0.5)))
    assert {(point["lr"], point["dropout"]) for point in gcn.points} == pairs and gcn.budget == 15
    assert len({tuple(point.values()) for point in mowst.points}) == mowst.budget == 225 and not mowst.prune
    assert prepared("--method mowst-gcn --grid --set pretrain=none")[0].budget == 15


def test_a_failed_trial_counts_and_stops_no_other(tune, space):
    space("[all]\nheads = [2, 4, 7]\n")
    (result,) = tune("--method gat --grid --space s.toml --seeds 1")
    assert (result["trials"], result["failed"]) == (3, 1) and result["chosen"]["heads"] in (2, 4)
    space("[all]\nheads = [7]\n")
    assert [summary["method"] for summary in tune("--method gat gcn --grid --space s.toml", status=1)] == [
        "gcn"
    ]


def test_a_machine_that_is_too_small_spends_no_budget(tune, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(runner.memory, "available", lambda device: 0)
        tune("--method gcn --trials 2")
    assert tune("--method gcn --trials 2")[0]["failed"] == 0


@pytest.fixture
def card(monkeypatch):
    """Layers wider than `card.fast` need the low-memory mode, and those wider than `card.low` never fit."""
    train, card = runner.train, SimpleNamespace(fast=64, low=64)

    def limited(trainer, graph, s, seed, options):
        if s.hidden > (card.low if options.memory == "low" else card.fast):
            raise RuntimeError("CUDA error: out of memory")
        return train(trainer, graph, s, seed, options)

    monkeypatch.setattr(runner, "train", limited)
    return card


def test_a_trial_that_does_not_fit_fails_and_is_tried_again_on_a_larger_card(tune, prepared, space, card):
    space("[all]\nhidden = [8, 100, 200]\n")
    card.low, words = 100, "--method gcn --trials 6 --seeds 1 --space s.toml --preset released"
    (result,), (gcn,) = tune(words), prepared(words)
    widths = [trial.params.get("hidden") for trial in gcn.ended().values()]
    assert {100, 200} <= set(widths) and result["trials"] == 6
    assert result["failed"] == result["open"] == widths.count(200)
    card.low = 200
    (result,) = tune(words)
    assert (result["trials"], result["failed"], result["open"]) == (6, 0, 0)

    card.fast = card.low = 0
    with pytest.raises(UserError, match="ran out of memory"):
        tune(words, out="not even the start")


def test_a_grids_point_waits_for_a_larger_card(tune, card):
    words = "--method gcn --seeds 1 --vary hidden=8,100"
    card.fast = card.low = 0
    assert tune(words, status=3) == []
    for card.low, counts in ((64, (2, 1, 1)), (100, (2, 0, 0))):
        (result,) = tune(words)
        assert (result["trials"], result["failed"], result["open"]) == counts


def test_a_grids_point_goes_on_from_its_checkpoint(tune, monkeypatch):
    words, epochs, record = "--method gcn --seeds 1 --vary lr=0.1 --set epochs=8", [], training.Phase.record
    (whole,) = tune(words, out="whole")

    def fragile(phase, *figures):
        epochs.append(phase.result.epoch)
        if len(epochs) == 5:
            raise KeyboardInterrupt
        record(phase, *figures)

    monkeypatch.setattr(training, "SAVE_EVERY", 0)
    monkeypatch.setattr(training.Phase, "record", fragile)
    with pytest.raises(KeyboardInterrupt):
        tune(words)
    assert tune(words)[0]["val_score"] == whole["val_score"] and epochs == [1, 2, 3, 4, 5, 5, 6, 7, 8]


def test_metric_is_a_flag_as_in_the_trainers(tune):
    (result,) = tune("--method gcn --trials 1 --metric roc-auc")
    assert result["metric"] == "roc-auc"
    assert result["val_score"] != tune("--method gcn --trials 1")[0]["val_score"]


def test_every_method_has_a_sound_space(prepared):
    names = [*MODELS, "mowst-gcn", "mowst-joint-sage", "mowst-star-mlp+sgc+gcn", "dagcn", "tutor"]
    names += ["mowst-held-out-gcn", "mowst-held-out-tutor"]
    assert [tuning.method for tuning in prepared("--method " + " ".join(names))] == names


@pytest.mark.parametrize(
    "words, toml, message",
    [
        ("--method gnc", "", "no method 'gnc'"),
        ("--method gcn --perturb dise:0.1", "", "no such file or attack"),
        ("--method dagcn --grid", "", "nothing to vary"),
        ("--method gcn --grid --trials 16", "", "only 15 points"),
        ("--method gcn --set hiden=3", "", "Did you mean hidden"),
        ("--method gcn --set hidden", "", "NAME=VALUE"),
        ("--method gcn --set model=gat", "", "change the method"),
        ("--method gcn --set dropout=2", "", "at most 0.99"),
        ("--vary hiden=1,2", "", "Did you mean hidden"),
        ("--vary hidden", "", "NAME=VALUE,VALUE"),
        ("--vary hidden=8,wide", "", "of type int, not 'wide'"),
        ("--vary optimiser=adam,sgd", "", "one of adam, adamw"),
        ("--vary model=gcn,gat", "", "change the method"),
        ("--method gcn dagcn --vary tau=0.3,0.7", "", "for gcn, there is no setting 'tau'"),
        ("--vary lr=0.1,0.2 --set lr=0.1", "", "both held fixed and varied"),
        ("--method mowst-held-out-gcn --vary rounds=1,2", "", "no effect"),
        ("--method gcn --space s.toml", '[all]\nmodel = ["gat"]', "change the method"),
        ("--method gcn --space s.toml", "[all", "not valid TOML"),
        ("--method gcn --space s.toml", "lr = [0.1]", "not a table"),
        ("--method gcn --space s.toml", "[gnc]\nlr = [0.1]", "gnc is not a table"),
        ("--method gcn --space s.toml", "[all]\nlr = 0.1", "list of choices"),
        ("--method gcn --space s.toml", "[all]\nhidden = [0]", "at least 1"),
        ("--method gcn --space s.toml", "[all]\nlr = {low = 0, high = 1, log = true}", "low > 0"),
        ("--method gcn --space s.toml --grid", "[all]\nlr = {low = 0, high = 1}", "lr is a range"),
    ],
)
def test_bad_input(words, toml, message, prepared, space):
    space(toml)
    with pytest.raises(UserError, match=message):
        prepared(words)


@pytest.mark.parametrize("damage", ["nonsense\n{}", '{}{{"op_code":8,"work'], ids=["garbled", "cut short"])
def test_a_damaged_study_is_named(damage, tune, prepared):
    tune("--method gcn --trials 1")
    path = prepared("--method gcn")[0].folder / "study.jsonl"
    path.write_text(damage.format(path.read_text()))
    with pytest.raises(UserError, match="study.jsonl is damaged"):
        tune("--method gcn --trials 1")


def test_workers_on_a_cluster_share_a_grid_and_take_over_from_a_killed_one(tune, prepared, tmp_path):
    words = "--method gcn --grid --seeds 1 --set epochs=10"
    (tuning,) = prepared(words)
    command = [sys.executable, ROOT / "search.py", *SHORT, "--out", tmp_path / "out", *words.split()]
    with started(*command) as process:
        lock = (
            tuning.folder / "study.jsonl.lock"
        )  # Optuna's, which it frees only 30 s after its holder's death
        until(lambda: (tuning.study.trials and not lock.is_symlink()) or process.poll() is not None)
        process.kill()
        finish(process, -signal.SIGKILL)
    assert tune(f"{words} --workers 2 --slurm cluster=local")[0]["trials"] == 15
    assert [trial.params for trial in tuning.ended().values()] == tuning.points
    assert len(list(tmp_path.glob("out/logs/*/*.log"))) == 2


def test_a_list_of_one_value_holds_any_setting_fixed(tune, space):
    space(
        '[all]\nhidden = [5]\n[mowst]\nvariant = ["star"]\n'
        'gate_features = [false, true]\ngate = ["network"]\n'
        'pretrain = ["none"]\npretrain_lr = [0.3]\npretrain_dropout = [0.1, 0.2]\n'
    )
    for flags in ("--trials 1", "--grid"):  # the first trial of TPE is the starting settings
        (result,) = tune(f"--method mowst-star-gcn --space s.toml --seeds 1 {flags}")
        saved = json.loads(Path(result["file"]).read_text())["settings"]
        assert (saved["hidden"], saved["gate"], saved["pretrain_lr"]) == (5, "network", 0.3)
    assert result["trials"] == 2


def test_final_is_laid_over_the_winner_and_noted_but_not_searched_with(tune, monkeypatch):
    words = f"--method mowst-gcn mlp --grid --space {ROOT}/paper/table1.toml --preset general"
    words += " --split fractional --seeds 1 --first-seed 100 --trials 2"
    words += " --set gate=network pretrain_lr=0.1 rounds=1"
    plain, _ = tune(words)
    monkeypatch.setattr(runner, "train", None)
    result, mlp = tune(f"{words} --final round_patience=11")
    saved = json.loads(Path(result["file"]).read_text())
    assert saved["search"]["final"] == {"round_patience": 11} and mlp["final"] == {}
    assert (saved["search"]["chosen"]["round_patience"], saved["settings"]["round_patience"]) == (1, 11)
    assert result["val_score"] == plain["val_score"]
    for wrong, message in (("round_patience=0", "at least 1"), ("patiense=3", "Did you mean patience")):
        with pytest.raises(UserError, match=message):
            tune(f"{words} --first-seed 5 --final {wrong}")


def test_a_sweep_gives_the_trainers_own_validation_scores(trainer, tmp_path, capsys):
    assert search.main([*SHORT, f"--out={tmp_path}", "--vary", "lr=0.1,.01", "batch-norm=true,false"]) == 0
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    (path,) = tmp_path.glob("sweeps/*.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [(row["lr"], row["batch_norm"]) for row in rows] == list(
        itertools.product(("0.1", "0.01"), ("true", "false"))
    )
    assert path.with_suffix(".png").is_file() and path.with_suffix(".pdf").is_file()

    records = trainer(
        train_baseline, "--epochs=3", "--lr=0.01", "--batch-norm", "--seeds=2", "--json", *SHORT[2:4]
    ).records
    scores = [record["val_acc"] for record in records]
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    assert [float(rows[2]["val_mean"]), float(rows[2]["val_deviation"])] == pytest.approx(
        [mean, deviation], abs=1e-3
    )
    assert printed[4] == ["0.01", "true", f"{mean:.2f}", f"{deviation:.2f}", "2"]


def test_a_sweep_finds_its_method_and_shows_a_point_that_failed(tune):
    assert search.parse(["--vary", "tau=0.3,0.7", "beta=1,2"]).method == ["dagcn"]
    assert search.parse(["--vary", "lr=0.1,0.2", "pretrain=none,both"]).method == ["mowst-gcn"]
    (result,) = tune("--method gat --vary heads=2,7 --seeds 1")
    good, bad = csv.DictReader(Path(result["sweep"][0]).read_text().splitlines())
    assert good["val_mean"] and not good["val_deviation"] and (bad["val_mean"], bad["seeds"]) == ("", "0")


def test_a_sweeps_figure_puts_each_mean_at_its_values():
    def drawn(**space):
        points = [sweep.Point(values, [sum(values.values())] * 2) for values in search_space.grid(space)]
        return sweep.figure(sweep.Sweep("title", "accuracy", space, points))

    (ax,) = drawn(a=[3, 1, 2], b=[10]).axes
    assert list(ax.lines[0].get_ydata()) == [11, 12, 13]
    first, second, _ = drawn(a=[2, 1], b=[10, 20, 30], c=[0, 100]).axes
    assert first.images[0].get_array().tolist() == [[11, 12], [21, 22], [31, 32]]
    assert second.images[0].get_array().tolist() == [[111, 112], [121, 122], [131, 132]]
    assert [label.get_text() for label in first.get_xticklabels()] == ["1", "2"] and first.get_xlabel() == "a"


def test_auto_is_refused_before_any_method_trains(tune, tmp_path):
    with pytest.raises(UserError, match="Auto needs no search"):
        tune("--method gcn auto --trials 1")
    assert not list(tmp_path.glob("out/search/*"))
