"""What a record of train_auto.py holds beyond any other's, and the lines that show it."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from common.runs import Record
from engine.scoring import METRICS, Prediction, accuracy
from extensions.auto import far
from extensions.auto.mixing import UNREFITTED
from extensions.auto.model import Mixture
from extensions.auto.schedule import Outcome
from predictions import quality


def rows(outcomes: Sequence[Outcome], model: Mixture) -> list[dict[str, Any]]:
    """A row for each expert. Its weights, near the labels and far from them, are shares of their sums."""
    names = [expert.name for expert in model.members]
    near, apart = (dict(zip(names, shares.tolist(), strict=True)) for shares in model.shares())
    return [
        {
            "name": outcome.expert.name,
            "weight": round(near.get(outcome.expert.name, 0.0), 4),
            "far_weight": round(apart.get(outcome.expert.name, 0.0), 4),
            "seconds": round(outcome.seconds, 2),
            "best_epoch": outcome.best_epoch,
            "refitted": outcome.refitted,
            "remark": outcome.remark,
            "provisional": outcome.provisional,
        }
        for outcome in outcomes
    ]


def lines(records: list[Record]) -> list[str]:
    """Each expert's validation score, weights and time, best first, as means over the seeds."""
    details, metric = [record["details"] for record in records], records[0]["settings"]["metric"]
    table = []
    for by_seed in zip(*(seed["leaderboard"] for seed in details), strict=True):
        name = by_seed[0]["name"]
        scores = [seed["val"]["scores"][name] for seed in details if name in seed["val"]["scores"]]
        weight, seconds = (fmean(row[key] for row in by_seed) for key in ("weight", "seconds"))
        far_weight = fmean(row.get("far_weight", row["weight"]) for row in by_seed)
        remark = next((row["remark"] for row in by_seed if row["remark"]), "")
        table.append((fmean(scores) if scores else -1, name, weight, far_weight, seconds, remark))
    table.sort(key=lambda row: -row[0])
    score, seconds = (fmean(record[key] for record in records) for key in ("val_score", "seconds"))
    table.append((score, "mixture", 1.0, 1.0, seconds, "cross-fitted"))

    width = max(len(row[1]) for row in table)
    text = [f"{'expert':{width}}  validation {metric}  weight  if far  seconds"]
    for score, name, weight, far_weight, seconds, remark in table:
        shown = f"{'-' if score < 0 else f'{score:.2f}':>{11 + len(metric)}}"
        text.append(f"{name:{width}}  {shown}  {weight:6.2f}  {far_weight:6.2f}  {seconds:7.1f}  {remark}")
    if far_nodes := [seed["far"] for seed in details if seed.get("far")]:
        expected = [seed["accuracy"] for seed in far_nodes if seed["accuracy"] is not None]
        share = fmean(seed["share"] for seed in far_nodes)
        text.append(far.described(share, fmean(expected) if expected else None))
    if any(seed.get("provisional") for seed in details):
        text.append("An expert lacked memory or a library. The same command tries that one again.")
    if any(row["refitted"] for seed in details for row in seed["leaderboard"]):
        text.append(
            "The mixture's experts then learned from the validation labels too; --no-refit spares them."
        )
        if "test" in details[0]:
            before = fmean(seed["test"]["scores"][UNREFITTED] for seed in details)
            text.append(f"Before that, its test {metric} was {before:.2f}: compare other methods with this.")
    return [f"  {line}".rstrip() for line in text]


def calibration_error(prediction: Prediction, y: Tensor) -> float:
    top, answer = prediction.probabilities.max(1)
    return quality.calibration_error(quality.calibration(top.cpu().numpy(), (answer == y).cpu().numpy()))


def figures(prediction: Prediction, y: Tensor, metric: str) -> dict[str, Any]:
    """For some nodes: each expert's and each ablation's accuracy, score, log loss and calibration."""
    parts = {name: replace(prediction, probabilities=p) for name, p in prediction.parts.items()}
    return {
        "loss": round(prediction.loss(y).item(), 4),
        "calibration_error": round(calibration_error(prediction, y), 3),
        "parts": {name: round(100 * accuracy(part, y).item(), 4) for name, part in parts.items()},
        "scores": {name: round(100 * METRICS[metric](part, y).item(), 4) for name, part in parts.items()},
        "losses": {name: round(part.loss(y).item(), 4) for name, part in parts.items()},
        # Nodes on which both it and the mixture are right, so that a comparison can be paired by node
        "both_right": {name: int(part.right(y) @ prediction.right(y)) for name, part in parts.items()},
        "calibration_errors": {name: round(calibration_error(part, y), 3) for name, part in parts.items()},
    }
