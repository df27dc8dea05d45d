"""recheck.py, on real records of the built-in graph."""

from unittest.mock import Mock

import pytest
import torch
from invented import record, seeds, store

import recheck
import train_auto
import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from common import runs
from common.errors import UserError
from engine import presets
from reports import cells

SHORT = ["--epochs", 8, "--device", "cpu", "--json"]


@pytest.fixture
def made(trainer):
    return trainer(train_baseline, *SHORT, "--hidden", 5, "--first-seed", 3).records[0]


@pytest.fixture
def check(tmp_path, capsys):
    def run(records, *flags):
        status = recheck.main([str(store(tmp_path / "stored", records)), "--under", "inf", *flags])
        return status, capsys.readouterr().out

    return run


def test_every_trainer_repeats_its_record_and_nothing_is_stored(trainer, made, check, tmp_path):
    mowst = trainer(train_mowst, *SHORT, "--variant", "in-turn", "--rounds", 1, "--split", "fractional")
    dagcn = trainer(train_dagcn, *SHORT, "--cvae-steps", 2)
    del made["settings"]["omega_lr"]  # as if it were added since
    status, out = check([made, *mowst.records, *dagcn.records], "--tolerance", "0")
    assert (status, out.splitlines()[-1]) == (0, "same: 3")
    assert len([path for path in (tmp_path / "stored").rglob("*") if path.is_file()]) == 3


def test_tutor_a_cascade_and_held_out_assembling_repeat_their_records(trainer, check):
    cascade = ["--strong", "dagcn", "--variant", "held-out", "--gate-signals", "--folds", 2]
    records = [
        *trainer(train_tutor, *SHORT).records,
        *trainer(train_mowst, *SHORT, *cascade, "--expert-settings", "dagcn.vng=false").records,
        *trainer(train_dagcn, *SHORT, "--no-vng", "--assembling", "held-out").records,
    ]
    status, out = check(records, "--tolerance", "0")
    assert (status, out.splitlines()[-1]) == (0, "same: 3")


def test_auto_repeats_its_record_unless_it_had_a_time_limit(trainer, check):
    (auto,) = trainer(train_auto, *SHORT, "--experts", "gcn,link", "--refit").records
    status, out = check([auto], "--tolerance", "0")
    assert (status, out.splitlines()[-1]) == (0, "same: 1")
    status, out = check([auto | {"settings": auto["settings"] | {"time_limit": 5.0}}])
    assert (status, out.splitlines()[-1]) == (3, "skipped: 1") and "--time-limit" in out


def test_an_attack_is_repeated(real, trainer, check):
    real("cora-lcc")
    (attacked,) = trainer(train_baseline, *SHORT, "--dataset", "cora-lcc", "--perturb", "dice:0.2").records
    assert check([attacked], "--tolerance", "0")[0] == 0
    assert check([attacked | {"perturb": "dice:0.05"}])[0] == 1


@pytest.mark.parametrize("part", ["val", "test"])
def test_a_doctored_accuracy_fails(made, check, part):
    allowed = max(1, 500 / made["details"][part]["nodes"])
    status, out = check([made | {f"{part}_acc": made[f"{part}_acc"] - allowed}])
    assert status == 0 and "within tolerance" in out
    status, out = check([made | {f"{part}_acc": made[f"{part}_acc"] - allowed - 0.1}])
    assert status == 1 and f"DIFFERS: {part} by {allowed + 0.1:.2f}" in out


def test_batch_norm_and_several_phases_widen_the_tolerance_to_the_spread_of_the_seeds():
    def allowed(tolerance=1, details=None, **changed):
        details = {"test": {"nodes": 1000}} | ({"best_epoch": 9} if details is None else details)
        cell = cells.Runs.of(seeds(tests=[78, 80, 82], changed=changed, details=details))
        return recheck.allowance(cell, "test", tolerance)

    assert allowed() == allowed(pretrain="none") == 1
    assert allowed(batch_norm=True) == allowed(pretrain="both") == allowed(details={}) == 6
    assert allowed(0, batch_norm=True) == 0


def test_after_a_near_tie_the_records_own_epoch_is_compared(trainer, check):
    (early,), (late,) = (trainer(train_baseline, *SHORT, "--epochs", n).records for n in (3, 12))
    assert (early["details"]["best_epoch"], late["test_acc"] - early["test_acc"] > 5) == (3, True)
    # As if rounding had made epoch 3 the best of the longer run, on a validation set that allows much.
    tied = late | {key: early[key] for key in ("val_acc", "test_acc")}
    tied["details"] = early["details"] | {"val": {"nodes": 5}}
    status, out = check([tied])
    assert status == 0 and "within tolerance at the record's epoch 3" in out
    assert check([tied | {"test_acc": early["test_acc"] - 5}])[0] == 1
    assert check([tied | {"details": early["details"]}])[0] == 1  # the validation scores are no near tie
    assert check([tied], "--tolerance", "0")[0] == 1


def test_a_nudge_changes_the_learning_rate_in_its_last_place_and_nothing_else(made):
    nudged = recheck.Rerun(made, torch.device("cpu"), recheck.parse([])).nudged(2)["settings"]
    assert nudged == made["settings"] | {"lr": made["settings"]["lr"] * (1 + 2 * 2**-23)}


@pytest.mark.parametrize(
    ("tolerance", "tests", "said"),
    [
        (1, [60, 78.5], "within tolerance with other rounding"),
        (1, [80] * recheck.NUDGES, "DIFFERS"),  # the spread of the seeds does not count for a nudged run
        (1, [70], "DIFFERS"),  # rounding changes nothing, so one nudge is enough
        (0, [], "DIFFERS"),
    ],
)
def test_a_run_that_differs_passes_only_if_other_rounding_gives_the_record(tolerance, tests, said):
    details = {part: {"nodes": 1000} for part in recheck.PARTS}
    cell = cells.Runs.of(seeds(tests=[78, 80, 82], details=details))
    rerun = Mock(**{"nudged.side_effect": [cell.records[0] | {"test_acc": test} for test in tests]})
    assert recheck.outcome(cell, rerun, cell.records[0] | {"test_acc": 70}, tolerance).startswith(said)
    assert rerun.nudged.call_count == len(tests)


def test_a_record_is_rerun_from_its_own_settings_whatever_the_preset_says_now(made, check, monkeypatch):
    monkeypatch.setattr(presets, "tables", lambda file: {"all": {"general": {"lr": 0.0}}})
    assert check([made], "--tolerance", "0")[0] == 0


def test_quick_takes_the_cheapest_plain_run_of_each_method_and_an_attack():
    records = [
        record(method, graph, seconds=s) for method in recheck.QUICK for graph, s in (("cora", 9), ("cs", 5))
    ]
    records += [record("dagcn", changed={"vng": False}, seconds=1), record("gat", seconds=1)]
    with pytest.raises(UserError, match="an attacked graph"):
        recheck.quick(cells.arrange(records).tested)
    records += [
        record("gcn", "cora-lcc", perturb=flips, seconds=s)
        for flips, s in (("dice:0.2", 1), ("prognn:0.2", 2))
    ]
    chosen = [
        (cell["method"], cell["dataset"], cell["perturb"])
        for cell in recheck.quick(cells.arrange(records).tested)
    ]
    assert chosen == [*((method, "cs", "") for method in recheck.QUICK), ("gcn", "cora-lcc", "prognn:0.2")]


def test_doctored_settings_or_another_split_fail(made, check):
    for change, said in [
        ({"settings": made["settings"] | {"lr": 0.0}}, "DIFFERS: val by"),
        ({"settings": made["settings"] | {"gone": 1}}, "no setting 'gone'"),
        ({"task": "another"}, "the graph, split or attack is another"),
    ]:
        status, out = check([made | change])
        assert status == 1 and said in out


def test_what_cannot_be_run_here_is_no_pass(made, check, monkeypatch):
    monkeypatch.delenv("GRAPH_MIRROR", raising=False)
    for change in ({"own": True}, {"perturb": "mine.csv"}, {"device": "cuda"}, {"dataset": "cora"}):
        status, out = check([made | change])
        assert (status, out.splitlines()[-1]) == (3, "skipped: 1")


def test_cells_are_chosen_by_time_or_by_name():
    tested = cells.arrange([*seeds(), record("gat", seconds=2), record("gat", "photo", seconds=1)]).tested

    def chosen(*words, under=None):
        return [f"{cell['method']} {cell['dataset']}" for cell in recheck.choose(tested, words, under)]

    assert chosen() == ["gat photo", "gat cora"]
    assert chosen("cora") == chosen("cora", "gat", "gcn") == ["gat cora", "gcn cora"]
    assert chosen("cora", under=5) == ["gat cora"]
    for words, said in ((["gnc"], "gnc is in no tested cell"), (["gcn", "photo"], "no tested cell is left")):
        with pytest.raises(UserError, match=said):
            chosen(*words)


def test_the_script_fails_on_a_doctored_record(made, script, tmp_path):
    runs.write(tmp_path / "stored", made | {"test_acc": made["test_acc"] - 20})
    assert "DIFFERS: test by 20.00" in script("recheck.py", "stored", "--only", "gcn", status=1).stdout


def test_a_cell_of_two_devices_is_checked_by_a_seed_of_this_one(made, check):
    status, out = check([made | {"seed": 0, "device": "cuda"}, made], "--tolerance", "0")
    assert (status, out.splitlines()[-1]) == (0, "same: 1")


def test_the_other_devices_cells_are_left_out_unless_they_are_named(made, check):
    records = [made, made | {"device": "cuda", "tag": "other", "id": "other"}]
    assert check(records)[0] == 0 and check(records, "--only", "gcn")[0] == 3


def test_a_gpu_is_not_asked_for_exact_results(capsys):
    with pytest.raises(SystemExit):
        recheck.parse(["--tolerance", "0", "--device", "cuda"])
    assert "needs --device cpu" in capsys.readouterr().err
