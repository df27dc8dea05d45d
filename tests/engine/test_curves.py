"""--log-dir holds every validation of every phase, twice over, and steers nothing."""

import struct

import pandas as pd
import pytest
from methods import METHODS, numbers
from tensorboardX.proto.event_pb2 import Event

import train_baseline
import train_mowst
from engine import training

EXPERTS = ["val_acc_1-mlp", "val_acc_2-gcn"]


@pytest.fixture
def logged(trainer, tmp_path):
    def run(*command):
        (record,) = trainer(*command, "--json", "--device", "cpu", "--log-dir", tmp_path / "logs").records
        (folder,) = (tmp_path / "logs").iterdir()
        return record, pd.read_csv(folder / "curve.csv"), scalars(folder)

    return run


def scalars(folder):
    """{(name, step): value}. Each event lies between a header of 12 bytes and a checksum of 4."""
    (path,) = folder.glob("events.out.tfevents.*")
    content, scalars = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        scalars |= {(entry.tag, event.step): entry.simple_value for entry in event.summary.value}
    return scalars


@pytest.mark.parametrize("method", [*METHODS, "adagcn"])
def test_both_files_agree_and_the_run_is_the_same(logged, trainer, method):
    command = METHODS.get(method, (train_baseline, "--model", "adagcn", "--hops", 2, "--epochs", 3))
    (plain,) = trainer(*command, "--json", "--device", "cpu").records
    record, table, board = logged(*command)
    assert numbers(record) == numbers(plain)
    assert table.step.is_monotonic_increasing and table.step.iloc[-1] == record["epochs"]
    cells = table.drop(columns=["phase", "name", "epoch"]).set_index("step").unstack().dropna()
    assert board == pytest.approx(cells.to_dict(), rel=1e-5, abs=1e-7)


def test_turns_are_logged_with_the_confidence_and_each_expert(logged):
    record, table, _ = logged(train_mowst, "--epochs", 5, "--rounds", 1)
    phases = ["pretraining of mlp", "pretraining of gcn", "turn of mlp", "turn of gcn"]
    assert table.name.tolist() == [name for name in phases for _ in range(5)]
    assert table.epoch.tolist() == [1, 2, 3, 4, 5] * 4 and table.step.tolist() == list(range(1, 21))
    assert table.confidence.notna().tolist() == (table.phase > 2).tolist()
    assert table[table.phase == 3]["val_acc_2-gcn"].nunique() == 1  # frozen during the MLP's turn

    turns, figures = table[table.phase > 2], record["details"]["val"]
    best = turns.loc[turns.val_score.idxmax()]
    assert best[["val_score", "confidence", *EXPERTS]].tolist() == pytest.approx(
        [record["val_acc"], figures["confidence"], *figures["parts"].values()], abs=1e-3
    )


def test_an_interrupted_run_leaves_a_log_that_the_rerun_completes(logged, trainer, tmp_path, monkeypatch):
    def interrupt(phase, after):
        if (training.run_state.phases, training.run_state.log.rows[-1]["epoch"]) == (3, 2):
            raise KeyboardInterrupt
        return save(phase, after=0)

    command, save = METHODS["mowst-gcn"], training.Phase.save
    _, whole, board = logged(*command)
    with monkeypatch.context() as patch:
        patch.setattr(training.Phase, "save", interrupt)
        done = trainer(*command, "--device", "cpu", "--log-dir", tmp_path / "logs", status=130)
    assert len(done.err.splitlines()) == 1
    assert len(pd.read_csv(next(tmp_path.glob("logs/*/curve.csv")))) == 4 + 4 + 2
    _, resumed, resumed_board = logged(*command)
    assert resumed.equals(whole) and resumed_board == board
