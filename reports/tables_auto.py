"""Auto beside its rivals, beside its own parts, and on the clock."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from common import published
from data.catalogue import GRAPHS
from experiments.stages import AUTO_GRAPHS, SEARCH_TRIALS, SEARCHED_GRAPHS, TIMED_GRAPHS, UNTUNED
from reports import auto
from reports.cells import Cell, Results
from reports.missing import Absent, Run
from reports.selection import auto_run, candidates, searched_run, untuned_run
from reports.table import NO_FIGURE, Entry, Number, Row, Table, minus, number, score, theirs


def bare(entry: Entry) -> Entry:
    """With no mark for its preset, which the column's name gives."""
    return replace(entry, preset="") if isinstance(entry, Number) else entry


def mean(run: Run, path: str, form: str = ".1f") -> Entry:
    if isinstance(run, Absent):
        return run
    return number(run.mean(path), form) if run.values(path) else Absent(why=NO_FIGURE)


def seconds(run: Run) -> Entry:
    if isinstance(run, Absent):
        return run
    timed = [auto.cpu_seconds(record) for record in run.records if "cpu_seconds" in record]
    return number(fmean(timed)) if timed else Absent(why=NO_FIGURE)


def means(rows: Sequence[Row], forms: Sequence[str]) -> list[Row]:
    """Of each column that has a format and a figure in all these rows. One row needs no mean."""
    entries: list[Entry] = []
    for form, column in zip(forms, zip(*(row.entries for row in rows), strict=True), strict=False):
        values = [one.parts[""] for one in column if isinstance(one, Number)]
        entries.append(number(fmean(values), form) if form and len(values) == len(rows) else None)
    return [Row(f"Mean of {len(rows)} graphs", entries)] if rows[1:] else []


def best_published(graph: str) -> list[Entry]:
    """The figure, and whose it is."""
    for name in published.tables()["best-tuned"]["rows"]:
        if figure := published.cell("best-tuned", name, graph):
            return [theirs(figure), name]
    return [None, None]


def better_gcns(results: Results) -> str:
    """A sentence on where the search is not the best that we know a GCN to do."""
    said = []
    for graph in SEARCHED_GRAPHS:
        others = [cell for cell in candidates(results.tested, "gcn", graph) if cell.plain]
        best, searched = max(others, key=Cell.mean, default=None), searched_run(results, graph)
        if best and searched and best.mean() > searched.mean():
            said.append(f"{best.mean():.1f} on {auto.label(graph)} ({best.preset})")
    return f" GCN does better than its search with other presets: {', '.join(said)}." if said else ""


def rivals(results: Results) -> Table:
    rows = {}
    for graph in AUTO_GRAPHS:
        run, searched = auto_run(results, graph), searched_run(results, graph)
        entries = [score(untuned_run(results, model, graph), "test_score") for model in UNTUNED]
        search = [score(searched, "test_score"), mean(searched, "search.cpu_seconds", ",.0f")]
        entries += search if searched or graph in SEARCHED_GRAPHS else [None, None]
        entries += [score(run, auto.SCORE), seconds(run)]
        rows[graph] = Row(auto.label(graph), [*map(bare, entries), *best_published(graph)])

    made = [row for graph, row in rows.items() if auto_run(results, graph)]
    compared = [row for graph, row in rows.items() if row in made and searched_run(results, graph)]
    forms = [".1f", ".1f", ".1f", ",.0f", ".1f", ",.0f"]
    last = means(compared, forms) + (means(made, forms) if made != compared else [])
    about = (
        "Test accuracy in % on each graph's usual split, or ROC AUC where it says so. GCN and the deep GNN "
        f"have their general preset. The searched GCN has the winner of {SEARCH_TRIALS} trials of search.py. "
        "Times are CPU seconds, of the whole search and of one run of Auto. Auto learns from the training "
        "labels only. Each published figure was tuned for its graph. "
        "Some of Auto's experts read the training labels as inputs, which those methods do not. "
        "A mean over graphs is given for the columns that all of those graphs have." + better_gcns(results)
    )
    header = ["Graph", "GCN", "Deep GNN", "Searched GCN", "Search time", "Auto", "Auto time"]
    header += ["Published, tuned", "By"]
    return Table("Auto beside untuned and searched GNNs", about, header, [*rows.values(), *last])


def parts(results: Results) -> Table:
    ways = {"No gate": auto.UNGATED, "Gate": auto.GATED, "Equal": auto.EQUAL}
    sets = {"validation": "val", "test": "test"}
    rows = []
    for graph in AUTO_GRAPHS:
        if not (run := auto_run(results, graph)):
            continue
        name = auto.best_expert(run)
        best = auto.score_of(name)
        entries = [name, bare(score(run, best)), minus(run, run, auto.SCORE, best)]
        entries += [
            mean(run, auto.score_of(way, part), ".2f") for part in sets.values() for way in ways.values()
        ]
        entries += [mean(run, f"details.test.calibration_errors.{auto.UNREFITTED}")]
        rows.append(Row(auto.label(graph), entries))
    about = (
        "All on training labels only. The best expert is picked by its mean on test, which no user could do, "
        "so it is a hard bar; Auto minus it is paired by seed, with a 95 % interval. Then the mean scores of "
        "the same experts with fitted weights, with Mowst's confidence as a gate for each node too, and with "
        "equal weights. Fitted weights are cross-fitted on validation. The calibration error is the gap in "
        "points between Auto's top probability and how often it is right, over ten bins of the test nodes."
    )
    header = ["Graph", "Best expert on test", "Its score", "Auto minus it"]
    header += [*(f"{way}, {name}" for name in sets for way in ways), "Calibration error"]
    last = means(rows, ["", ".1f", "+z.2f", *[".2f"] * 6, ".1f"])
    return Table("Auto's best expert and ablations", about, header, [*rows, *last])


def time(results: Results) -> Table:
    rows = []
    for graph in TIMED_GRAPHS:
        run, facts = auto_run(results, graph), GRAPHS[graph]
        sizes = [f"{size:,}" for size in (facts.nodes, facts.edges, facts.features)]
        figures = [seconds(run), mean(run, "peak_mib", ",.0f"), bare(score(run, auto.SCORE))]
        rows.append(Row(auto.label(graph), [*sizes, *figures]))
    about = "On training labels only. The test score is in %."
    header = ["Graph", "Nodes", "Edges", "Features", "CPU seconds", "Peak MiB", "Test"]
    return Table("Auto's time on larger graphs", about, header, rows)


TABLES = {"beyond-auto": rivals, "beyond-auto-parts": parts, "beyond-auto-time": time}
