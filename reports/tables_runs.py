"""The tables that take any run, on any graph: a quick run, a user's edits, and lists of cells."""

from collections.abc import Callable, Sequence

from reports import compare, stats
from reports.cells import QUICK, Results, Runs, measure, select
from reports.measures import published_figure
from reports.table import Entry, Row, Table, minus, number, quoted, score


def listing(cells: Sequence[Runs], about: str = "", dated: bool = False) -> Table:
    """A row for each cell."""
    on_gpu, rows = any("GPU" in runs.devices for runs in cells), []
    for runs in cells:
        entries: list[Entry] = [runs["tag"], runs.preset, runs.flags, number(len(runs))]
        entries.append(" and ".join(sorted(runs.devices)) if on_gpu else None)
        entries += [score(runs, path, 2) or None for path in ("val_acc", "test_acc")]
        entries.append(quoted(published_figure(runs)) if runs.values() else None)
        key, metric = measure(runs)
        scores = [score(runs, path, 2) or None for path in ("val_score", "test_score")]
        entries += [metric, *scores] if key == "score" else [None] * 3
        entries.append(score(runs, "refitted_score", 2) or None)
        if dated:
            entries += [runs["code"][:8], runs.made[:16].replace("T", " ")]
        rows.append(Row(runs.name, entries, runs.condition.name))
    header = ["Method", "Tag", "Preset", "Changed", "Seeds", "Device", "Validation", "Test", "Published"]
    header += ["Metric", "Metric on validation", "Metric on test", "Refitted (not comparable)"]
    header += ["Code", "Last run (UTC)"]
    return Table(header, rows, "Graph", about=about, listing=True)


def quick(results: Results) -> Table:
    cells = select(results.tested, tag=QUICK)
    if any(runs.condition.synthetic for runs in cells):
        return listing(cells, "A synthetic graph shows that the code runs, and says nothing of real graphs.")
    return listing(cells, "The published figures are for full runs.")


def edits(results: Results) -> Table:
    rows = []
    for runs, base in compare.edits(results):
        key, metric = measure(runs, base)
        means = [score(side, f"test_{key}", 2) or None for side in stats.shared(base, runs)]
        gaps = [minus(runs, base, f"{part}_{key}") or None for part in ("val", "test")]
        rows.append(Row(runs["tag"], [runs.recipe, base.recipe, metric, *means, *gaps], runs.condition.name))
    header = ["Tag", "Edit", "Baseline", "Metric", "Before", "After", "Validation gain", "Test gain"]
    return Table(header, rows, groups="Graph")


TABLES: dict[str, Callable[[Results], Table]] = {
    "quick": quick,
    "edits": edits,
    "accuracy": lambda results: listing([runs for runs in results.outside_tables() if runs["tag"] != QUICK]),
    "runs-design": lambda results: listing(results.design),
    "runs-superseded": lambda results: listing(results.superseded, dated=True),
}
