"""What a record of train_auto.py holds beyond any other's. engine/summary.py prints it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.scoring import METRICS, Prediction, accuracy
from extensions.auto.contest import Entry

BINS = 10


def rows(entries: Sequence[Entry], trained: Sequence[Entry], weights: Tensor) -> list[dict[str, Any]]:
    """One for each expert. `weights` are those of the `trained`, and are given as shares of their sum."""
    shares = (weights / weights.sum()).tolist()
    share_of = {entry.expert.name: share for entry, share in zip(trained, shares, strict=True)}
    return [
        {
            "name": entry.expert.name,
            "weight": round(share_of.get(entry.expert.name, 0.0), 4),
            "seconds": round(entry.seconds, 2),
            "best_epoch": entry.best_epoch,
            "refitted": entry.refitted,
            "remark": entry.remark,
            "provisional": entry.provisional,
        }
        for entry in entries
    ]


def calibration_error(prediction: Prediction, y: Tensor) -> Tensor:
    """The gap between the top probability and how often it is right, as a mean over bins of the former."""
    top, answer = prediction.probabilities.max(1)
    bins = (top * BINS).long().clamp(max=BINS - 1)
    gaps = torch.zeros(BINS, device=y.device).index_add_(0, bins, top - (answer == y).float())
    return gaps.abs().sum() / len(y)


def figures(prediction: Prediction, y: Tensor, metric: str) -> dict[str, Any]:
    """For some nodes: each expert's and each ablation's accuracy, score, log loss and calibration."""
    parts = {name: replace(prediction, probabilities=part) for name, part in prediction.parts.items()}
    return {
        "loss": round(prediction.loss(y).item(), 4),
        "calibration_error": round(100 * calibration_error(prediction, y).item(), 3),
        "parts": {name: round(100 * accuracy(one, y).item(), 4) for name, one in parts.items()},
        "scores": {name: round(100 * METRICS[metric](one, y).item(), 4) for name, one in parts.items()},
        "losses": {name: round(one.loss(y).item(), 4) for name, one in parts.items()},
        # Nodes on which both it and the mixture are right, so that a comparison can be paired by node
        "both_right": {name: int(one.right(y) @ prediction.right(y)) for name, one in parts.items()},
        "calibration_errors": {
            name: round(100 * calibration_error(one, y).item(), 3) for name, one in parts.items()
        },
    }
