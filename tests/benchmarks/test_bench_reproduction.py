"""The case `reproduction`, between two checkouts whose run_all.sh only writes a record."""

import json
from argparse import Namespace

import pytest

from benchmarks import reproduction, tables
from common.errors import Unavailable, UserError
from common.files import ROOT
from experiments import reproduce

RECORD = json.loads((ROOT / "tests/fixtures/record-1.json").read_text())
SCRIPT = """
while [[ $1 != --out ]]; do shift; done
mkdir "$2/records" && cp "$(dirname "$0")/record.json" "$2/records/"
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr(reproduction.data, "download", lambda name: None)
    monkeypatch.setattr(reproduction, "whole", lambda: {"jobs": 2, "hours": {"dagcn": 9.9, "mlp": 0.1}})
    monkeypatch.setattr(reproduction, "ROOT", tmp_path / "now")

    def run(script=SCRIPT, **before):
        for side, changed in {"before": {"seconds": 8, **before}, "now": {"seconds": 2}}.items():
            (tmp_path / side).mkdir()
            (tmp_path / side / "run_all.sh").write_text(script)
            (tmp_path / side / "record.json").write_text(json.dumps(RECORD | changed))
        return reproduction.run(Namespace(before=str(tmp_path / "before"), device="cpu"))

    return run


def test_each_side_is_timed_by_its_own_records(compare):
    (row,) = compare()
    assert list(next(tables.sample(row)).values())[1:] == ["8.00 s", "2.00 s", "**0.25**"]
    assert [line["Share"] for line in tables.hours(row)] == ["99%", "1%", "100%"]


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ({"test_acc": 1.0}, "other results"),
        ({"seed": 77}, "other cells"),
        ({"script": "echo no room; exit 1"}, "failed: no room"),
    ],
)
def test_other_work_is_not_compared(compare, before, message):
    with pytest.raises(UserError, match=message):
        compare(**before)


def test_it_needs_an_earlier_checkout(tmp_path):
    with pytest.raises(Unavailable, match="--before"):
        reproduction.run(Namespace(before=None))
    with pytest.raises(UserError, match="neither a checkout nor a commit"):
        reproduction.checkout("no such commit", tmp_path / "checkout")


def test_the_sample_is_one_cell_of_each_method():
    words = [*reproduction.NAMES, "--only", *reproduction.GRAPHS, *reproduction.METHODS]
    cells = [cell for some in reproduce.choose(reproduce.parse(words)).values() for cell in some]
    assert sorted(cell.method for cell in cells) == sorted(reproduction.METHODS)
