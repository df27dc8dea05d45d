"""The tables that take any run, on any graph: a quick run, a user's edits, and the lists of all cells."""

from collections.abc import Iterable

from reports import cells, selection, stats
from reports.cells import Cell, Results, select
from reports.robustness import Study
from reports.table import Entry, Row, Table, minus, number, score, theirs


def listing(title: str, about: str, found: Iterable[Cell], dated: bool = False) -> Table:
    """A row for each cell."""
    rows, found = [], list(found)
    on_gpu = "GPU" in cells.devices_of(*found)
    for cell in found:
        entries: list[Entry] = [cell["tag"], cell.preset, cell.flags, number(len(cell))]
        entries.append(cell.devices if on_gpu else None)
        entries += [score(cell, path, 2) or None for path in ("val_acc", "test_acc")]
        entries.append(theirs(cell.published) if cell.values() else None)
        if (metric := cells.measure(cell)[1]) != "accuracy":
            entries += [metric, *(score(cell, path, 2) or None for path in ("val_score", "test_score"))]
        else:
            entries += [None] * 3
        if dated:
            entries += [cell["code"][:8], cell.made[:16].replace("T", " ")]
        rows.append(Row(cell.name, entries, group=cell.place.name))
    header = ["Method", "Tag", "Preset", "Changed", "Seeds", "Device", "Validation", "Test", "Published"]
    header += ["Metric", "Metric on validation", "Metric on test", "Code", "Last run (UTC)"]
    return Table(title, about, header, rows, groups="Graph", listing=True)


def quick(results: Results) -> Table:
    found = select(results.tested, tag=cells.QUICK)
    about = "Accuracy in %. The runs are shortened, so they do not test the papers' claims."
    if any(cell.place.synthetic for cell in found):
        about += " A synthetic graph shows that the code runs, and says nothing of real graphs."
    if any(cell.published for cell in found):
        about += " The published figures are for full runs."
    return listing("Quick run", about, found)


def edits(results: Results) -> Table:
    rows = []
    for cell, base in selection.edits(results):
        key, metric = cells.measure(cell, base)
        means = [score(side, f"test_{key}", 2) or None for side in stats.shared(base, cell)]
        gaps = [minus(cell, base, f"{part}_{key}") or None for part in ("val", "test")]
        rows.append(
            Row(cell["tag"], [cell.recipe, base.recipe, metric, *means, *gaps], group=cell.place.name)
        )
    about = (
        "Each tagged cell beside the most similar untagged one of its method: its test score in % on the "
        "seeds that both have, then the edit minus its baseline, with a 95 % interval."
    )
    header = ["Tag", "Edit", "Baseline", "Metric", "Before", "After", "Validation gain", "Test gain"]
    return Table("Your edits against their baselines", about, header, rows, groups="Graph")


def tested(results: Results) -> Table:
    attacked = {cell for cell in Study(results).cells.values() if cell["perturb"]}
    found = [cell for cell in results.tested if cell["tag"] != cells.QUICK and cell not in attacked]
    about = (
        "Accuracy in %. A row averages only runs of the same code and settings. A published figure is for "
        "the paper's own settings, whatever a row has changed."
    )
    if attacked:
        about += " The attacked graphs of the robustness study are not repeated."
    return listing("All runs", about, found)


def design(results: Results) -> Table:
    return listing("Design runs", "Made with --no-test, and used in no paper's table.", results.design)


def superseded(results: Results) -> Table:
    about = "The same command has runs by other code, settings or splits, which take the place of these."
    found = [cell for cell in results.superseded if cell["method"] != "ooc"]
    return listing("Superseded runs", about, found, dated=True)


TABLES = {
    "quick": quick,
    "edits": edits,
    "runs": tested,
    "runs-design": design,
    "runs-superseded": superseded,
}
