"""What the tables, the figure and the claims read from the records of train_auto.py."""

from statistics import fmean

from common.runs import Record, grouped
from data.catalogue import GRAPHS
from experiments.stages import BY_ROC_AUC
from reports.cells import Cell, graph_name

# As in extensions/auto/mixing.py, which imports PyTorch. None of the four has learned from validation labels.
UNREFITTED, GATED, UNGATED, EQUAL = "training labels only", "with a gate", "without a gate", "equal weights"


def score_of(name: str, part: str = "test") -> str:
    """Where a record has the score of an expert, or of a way to mix them."""
    return f"details.{part}.scores.{name}"


SCORE = score_of(UNREFITTED)  # the one to compare with other methods


def label(graph: str) -> str:
    remarks = {"synthetic": GRAPHS[graph].synthetic, "ROC AUC": graph in BY_ROC_AUC}
    said = ", ".join(remark for remark, holds in remarks.items() if holds)
    return f"{graph_name(graph)} ({said})" if said else graph_name(graph)


def cpu_seconds(record: Record) -> float:
    """Of the run on training labels only."""
    return record["cpu_seconds"] - record["details"].get("refit_cpu_seconds", 0)


def weights(cell: Cell) -> dict[str, float]:
    """The mean share of each expert that ran with some seed, in the order of their list."""
    rows = (row for board in cell.values("details.leaderboard") for row in board)
    return {
        name: fmean(row["weight"] for row in same)
        for name, same in grouped(rows, key=lambda row: row["name"]).items()
        if cell.values(score_of(name))
    }


def best_expert(cell: Cell) -> str:
    """By its mean on test, which no user could know. One that missed some seeds comes last."""
    scores = {name: cell.values(score_of(name)) for name in weights(cell)}
    return max(scores, key=lambda name: (len(scores[name]), fmean(scores[name])))
