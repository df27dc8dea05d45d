"""The robustness study's figures, from invented records."""

from dataclasses import replace

import pytest
from invented import planned

from reports import cells, claims, robustness, table_files
from reports.user_table import UserTable

STUDY = table_files.ours("attack-worst")
ATTACKS = ("poisoning", "GCN's poisoning", "Metattack")


def victim(row, clean, at_5=(), at_20=(), file=STUDY):
    """Two seeds on Cora. Each attack has one accuracy, or one for each seed."""
    columns = {"Cora, clean": clean}
    for rate, accuracies in (("5 %", at_5), ("20 %", at_20)):
        columns |= {f"Cora, {rate}, {name}": value for name, value in zip(ATTACKS, accuracies, strict=False)}
    return [
        run | {"test_acc": value[seed] if isinstance(value, tuple) else value}
        for column, value in columns.items()
        for seed, run in enumerate(planned(file.cell(row, column)))
    ]


def study(*records):
    return cells.arrange([run for some in (victim("MLP", 60), *records) for run in some])


def areas(results):
    return {row.label: row.entries[0] for row in robustness.areas(results.grid("attack-worst")).lines}


def test_the_worst_case_is_taken_on_each_split_and_never_rises_with_the_budget():
    results = study(victim("GCN", 80, [(70, 76), 78, (75, 72)], [(74, 64), 79, 79]))
    (panel,) = robustness.panels(results.grid("attack-worst"))
    assert panel.victims["GCN"].worst.to_numpy().tolist() == [[80, 70, 70], [80, 72, 64]]


def test_the_area_counts_only_what_lies_above_the_mlp():
    # The lead is 20, 10 and -5 at 0, 5 and 20 %, so it ends at 15 %.
    area = areas(study(victim("GCN", 80, [70] * 3, [55] * 3)))["GCN"]
    assert area.parts[""] == pytest.approx((5 * 15 + 10 * 5) / 20, abs=0.01)


@pytest.mark.parametrize(("aimed", "mark"), [(69, ""), (70.5, ""), (70.6, "?")])
def test_an_aimed_attack_that_trails_a_transferred_one_proves_nothing(aimed, mark):
    results = study(victim("Tutor", 80, [aimed, 75, 70], [50, 60, 60]), victim("GCN", 80, [65] * 3, [55] * 3))
    assert areas(results)["Tutor"].mark == mark
    assert claims.measure("O18", results, None).parts[0].note == "robustness unproven" * len(mark)


def test_a_victim_that_missed_an_attack_has_no_figure():
    results = study(victim("GCN", 80, [70] * 3, [55] * 3), victim("Tutor", 80, [79] * 3, [79] * 2))
    assert list(areas(results)) == ["GCN"]


def test_a_reversal_at_one_rate_is_not_averaged_away():
    results = study(victim("GCN", 80, [75] * 3, [50] * 3), victim("DaGCN", 80, [72] * 3, [61] * 3))
    claim = claims.measure("D26", results, None)
    assert (claim.overall.ours.mean, claim.verdict.word) == ((-3 + 11) / 2, "mixed")


def test_a_users_row_joins_the_study(tmp_path):
    (tmp_path / "mine.toml").write_text(
        'extends = "attack-worst"\nonly = ["MLP"]\n[rows]\n_Mine = { method = "sage", search = "clean" }'
    )
    file = table_files.read(tmp_path / "mine.toml")
    assert len({replace(cell, dataset="").search_folder for cell in file.cells.values()}) == 2
    results = cells.arrange(victim("MLP", 60) + victim("_Mine", 80, [70] * 3, [70] * 3, file))
    done = {cell: results.find(cell).records for cell in file.cells.values()}
    text = UserTable(file, afresh=True).write(done, tmp_path)
    assert "11.3 ± 0.0" in text and "mine-rates.csv" in text and (tmp_path / "figures" / "mine.png").is_file()
