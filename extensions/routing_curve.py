"""Accuracy against GNN work as the routing threshold moves: the curve in a Mowst record (docs/mowst.md).

Shapes: M experts, n nodes asked about, T thresholds.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.inputs import MAX_FIELD_SHARE, Inputs
from engine.network import Network
from engine.ops import tensor
from engine.scoring import best
from engine.trainer import Curve
from extensions.frozen_experts import FrozenExpert
from extensions.work import Counting, Read, work_of

STEPS = 10  # of a curve, between its two ends


def can_route(model: Network) -> bool:
    """Is this a Mowst whose gate can send a node to one expert, with no pass over the whole graph?"""
    s: Any = getattr(model, "s", None)
    if not hasattr(model, "confidences") or s.variant in ("alone", "average") or s.gate_signals:
        return False
    return not any(isinstance(module, FrozenExpert) for module in model.modules())


@torch.no_grad()
def sweep(model: Any, g: Inputs, nodes: np.ndarray) -> Curve | None:
    """Thresholded routing of `nodes`, as one query, from threshold 0 to 1: the work, and (T, n) answers.

    Each expert makes one full pass. What it would do for fewer nodes is counted, not run.
    """
    if not can_route(model):
        return None
    rows, answers, confidences, reads = tensor(nodes, g.device), [], [], []
    for m in range(len(model.experts)):
        counting = Counting(g)
        output = model.expert_output(m, counting, None)
        if not counting.saw_all_of(model.experts[m]):
            return None
        reads.append(counting.reads)
        answers.append(best(output.log_p[rows]))
        confidences.append(output.c.cpu().numpy())
    del confidences[-1]  # the last expert's is 1
    if not np.isfinite(confidences).all():
        return None

    # Confidences may crowd anywhere, so the thresholds are their quantiles on the validation nodes.
    inner = np.quantile(np.array(confidences)[:, g.graph.val], np.arange(1, STEPS) / STEPS)
    thresholds = sorted({0.0, 1.0, *(float(f"{quantile:.6g}") for quantile in inner)})
    # A node reaches expert m once the threshold is no less than every earlier confidence.
    hardest = np.maximum.accumulate([np.zeros(len(nodes)), *(c[nodes] for c in confidences)])  # (M, n)
    since = np.searchsorted(np.array(thresholds, np.float32), hardest).astype(np.int8)  # a threshold's number
    reached = since[1:] <= np.arange(len(thresholds))[:, None, None]  # (T, M - 1, n)

    work = np.zeros((2, len(thresholds)), np.int64)
    for first, asked in zip(since, reads, strict=True):
        for read in asked:
            work += counted(g, read, nodes, first, len(thresholds))
    figures = {
        "threshold": thresholds,
        "routed": reached[:, 0].mean(1).round(4).tolist(),
        "nodes": work[0].tolist(),
        "edges": work[1].tolist(),
        "full": dict(zip(("nodes", "edges"), work_of(reads[-1]), strict=True)),
    }
    chosen: Tensor = tensor(reached.sum(1), g.device)  # (T, n) the expert that answers
    return figures, torch.stack(answers).gather(0, chosen)


def counted(g: Inputs, read: Read, nodes: np.ndarray, first: np.ndarray, points: int) -> np.ndarray:
    """(2, T) `work_of` this read at each threshold, if each node is asked about from threshold `first` on.

    The fields are nested, so it is enough to pass each node's first threshold on to its neighbours.
    """
    operator = g.host_operator(read.kind)
    degrees, work = np.diff(operator.indptr), np.zeros((2, points), np.int64)
    since = np.full(g.nodes, points, np.int8)  # `points` is never
    since[nodes] = first
    for hop in range(len(read.hops)):
        if hop == read.cut:
            since[:] = since.min()
        elif hop:
            np.minimum.at(since, operator.indices, since.repeat(degrees))
            small = np.bincount(since, minlength=points).cumsum()[:points] <= MAX_FIELD_SHARE * g.nodes
            since = since.clip(max=np.int8(small.sum()))  # as `Inputs.receptive_field` gives up cutting
        for row, weights in zip(work, (None, degrees), strict=True):
            row += np.bincount(since, weights, points).cumsum()[:points].astype(np.int64)
    return work
