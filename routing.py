"""Mowst's Algorithm 1 with the work really skipped: a later expert runs only on the nodes routed to it.

    prediction, work = Router(model, g, "threshold", 0.5)(torch.tensor([3, 141, 59]))

Each network cuts its own receptive field (`Inputs.receptive_field`). docs/mowst.md is the manual.
Shapes: M experts, n nodes asked about, C classes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from engine.inputs import Inputs
from engine.ops import tensor
from engine.scoring import Prediction, best, one_hot_best
from extensions.routing_curve import can_route
from extensions.serving import served
from extensions.work import Counting, work_of

RULES = ("threshold", "sampled", "expected")
THRESHOLD = 0.5  # of two experts, the likelier one then answers


@dataclass
class Work:
    asked: list[int]  # how many of the query's nodes each expert was asked about
    nodes: int = 0  # rows that graph layers computed, summed over the layers
    edges: int = 0  # entries of the operators that they were given, self-loops included
    counted: bool = True  # False if an expert reads edges in a way of its own, which the two above miss


class Router:
    """Answers queries with a trained Mowst. Each expert is asked only about the nodes that are still open.

    threshold  an expert keeps the nodes with c > `threshold`
    sampled    it keeps each with chance c: Algorithm 1 as written. `seed` starts the draws.
    expected   it keeps the share c of each, which gives the mean of those draws; only c = 1 closes a node

    `serve` prepares for many queries: see extensions/serving.py.
    """

    def __init__(
        self,
        model: Any,
        g: Inputs,
        rule: str = "threshold",
        threshold: float = THRESHOLD,
        seed: int = 0,
        serve: bool = False,
    ):
        if not can_route(model):
            raise UserError(
                "only a Mowst with a gate can route, and not with --gate-signals or an expert with a loss of "
                "its own. Leave --routing out."
            )
        if rule not in RULES:
            raise UserError(f"there is no routing rule {rule!r}. Choose from {', '.join(RULES)}.")
        if not 0 <= threshold <= 1:
            raise UserError(f"--threshold must be from 0 to 1, not {threshold:g}.")
        self.model, self.rule, self.threshold = model.eval(), rule, threshold
        self.inputs = [served(g, expert) if serve else g for expert in model.experts]
        self.draws = np.random.default_rng(seed)  # on the host, so that every device routes alike

    @torch.no_grad()
    def __call__(self, rows: Tensor | None = None) -> tuple[Prediction, Work]:
        """`rows` are node numbers in any order, or None for all nodes."""
        work = Work([0] * len(self.inputs))
        if rows is not None and not len(rows):
            raise UserError("the query is empty. Name at least one node.")
        answer, confidence = self.ask(0, rows, work)
        if self.rule != "expected":
            return Prediction(answer[0], columns={"confidence": confidence, "expert": answer[1]}), work
        return Prediction(answer[0], answer[1], {"confidence": confidence, "expert": best(answer[2])}), work

    def ask(self, m: int, rows: Tensor | None, work: Work) -> tuple[list[Tensor], Tensor]:
        """What experts m and above say, and expert m's confidence.

        They say (n, C) probabilities and (n,) who answers; or, if expected, the probabilities, (n, C) the
        chance of each answer, and (n, M) the chance of each expert.
        """
        g = Counting(self.inputs[m])
        output = self.model.expert_output(m, g, rows)
        p, c = output.log_p.exp(), output.c
        nodes, edges = work_of(g.reads)
        work.asked[m] = p.shape[0]
        work.nodes += nodes
        work.edges += edges
        work.counted &= g.saw_all_of(self.model.experts[m])
        answer = [p, torch.full(p.shape[:1], m, device=g.device)]
        if self.rule == "expected":
            answer = [p, one_hot_best(p), F.one_hot(answer[1], len(self.inputs)).to(p.dtype)]
        if m == len(self.inputs) - 1 or not len(places := self.passed_on(c.cpu().numpy())):
            return answer, c

        still = tensor(places, g.device)
        if len(places) < p.shape[0]:
            rows = still if rows is None else rows.index_select(0, still)
        for own, later in zip(answer, self.ask(m + 1, rows, work)[0], strict=True):
            if self.rule == "expected":  # Eq. 40, one expert at a time: c own + (1 - c) later
                later = later.lerp(own[still], c[still, None])
            own.index_copy_(0, still, later)
        return answer, c

    def passed_on(self, c: np.ndarray) -> np.ndarray:
        """The places of the nodes that the next expert must be asked about."""
        if self.rule == "expected":
            return (c < 1).nonzero()[0]
        return (c <= (self.draws.random(len(c)) if self.rule == "sampled" else self.threshold)).nonzero()[0]
