"""AdaGCN: boosting over hops (Sun, Zhu and Lin 2021).

    python train_baseline.py --dataset cora --model adagcn --hops 4

Stage l = 0..K trains a bias-free MLP on Â^l X, starting from the weights of the stage before, with each
training node weighted by how the earlier stages fared on it. The stages then vote.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor, nn

from baselines.settings import BaselineSettings
from engine import ops
from engine.inputs import Inputs, propagate
from engine.network import Linear, Network, Stack
from engine.scoring import METRICS, Prediction
from engine.training import FitResult, fit, optimiser_for

SPARSE_COST = 8  # of one multiplication in a sparse product, counted in those of a dense one
BLOCK = 128  # columns of X that are propagated at a time

FirstMap = Callable[[Tensor, bool], Tensor]  # (W, training) -> Â^l X W on some rows


class AdaGCN(Network):
    def __init__(self, g: Inputs, s: BaselineSettings):
        super().__init__()
        self.stages: Any = nn.ModuleList(
            Stack(partial(Linear, bias=False), g.features, g.classes, s) for _ in range(s.hops + 1)
        )
        self.s = s

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        """A stage votes (C - 1)(log q - its mean over classes). The mean of log q ranks the classes alike."""
        votes = []
        for power, stage in enumerate(self.stages):
            x, hops = g.receptive_field("gcn", rows, power)
            if isinstance(x, Tensor) and g.features < stage.layers[0].weight.shape[1]:  # the narrower side
                votes.append(log_q(stage, propagated_first(propagate(hops, x), 0.0)))
            else:
                votes.append(log_q(stage, mapped_first(g, rows, power, 0.0)))
        return torch.stack(votes).mean(0)

    def loss(self, g: Inputs, log_p: Tensor | None = None, shares: Tensor | None = None) -> Tensor:
        """Σ_i w_i ℓ_i of one stage's (train, C) `log_p`. By default, of the vote with equal weights."""
        losses = node_losses(ops.log_softmax(self(g, g.train)) if log_p is None else log_p, g.y_train)
        return losses.mean() if shares is None else losses @ shares

    @staticmethod
    def floats_needed(g: Inputs, s: BaselineSettings) -> float:
        """One stage trains at a time, perhaps on its rows of the dense Â^l X."""
        weights = (7 + 2 * s.hops) * s.hidden * (g.features + s.hidden * s.layers)
        dense = (len(g.train) * (2 if s.input_dropout else 1) + len(g.val)) * g.features
        if not s.input_dropout:
            dense = min(dense, 16 * (g.graph.x.size + s.hops * (g.graph.adj.nnz + g.nodes)))
        return weights + dense + g.nodes * ((s.layers + 3) * s.hidden + 2 * (s.hops + 1) * g.classes)

    def own_schedule(self, g: Inputs, s: Any) -> dict[str, Any]:
        log_w, results = torch.zeros(len(g.train), device=g.device), []
        for power, stage in enumerate(self.stages):
            if power:
                stage.load_state_dict(self.stages[power - 1].state_dict())
            result, losses = self.fit_stage(g, s, power, log_w.softmax(0))
            log_w = log_w + exponent(s.boosting, g.classes) * losses
            results.append(result)
        return {"best_epochs": [result.best_epoch for result in results]}

    def fit_stage(self, g: Inputs, s: Any, power: int, shares: Tensor) -> tuple[FitResult, Tensor]:
        """Train a stage, selected on its own answers. Also gives its (train,) losses."""
        stage, (on_train, on_val) = self.stages[power], first_maps(g, s, power)

        def evaluate(rows: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            prediction = Prediction(log_q(stage, on_train if rows is g.train else on_val).exp())
            return prediction.loss(y), METRICS[s.metric](prediction, y)

        def loss() -> Tensor:
            return self.loss(g, log_q(stage, on_train), shares)

        optimiser = optimiser_for(stage.parameters(), s)
        result = fit(stage, g, s, optimiser, loss=loss, evaluate=evaluate, name=f"stage {power}")
        with torch.no_grad():
            return result, node_losses(log_q(stage, on_train), g.y_train)


def exponent(rule: str, classes: int) -> float:
    """a in w_i <- w_i exp(a ℓ_i). SAMME.R raises the hard nodes; the authors' code lowers them if C > 2."""
    return (classes - 1) / classes if rule == "samme" else (2 - classes) / max(classes - 1, 1)


def log_q(stage: Stack, first: FirstMap) -> Tensor:
    return ops.log_softmax(stage.after_first(first(stage.layers[0].weight, stage.training)))


def node_losses(log_p: Tensor, y: Tensor) -> Tensor:
    return -log_p.gather(1, y[:, None])[:, 0]


def first_maps(g: Inputs, s: Any, power: int) -> tuple[FirstMap, FirstMap]:
    """For the training and the validation nodes, in the cheaper order. Both orders give the same numbers.

    Â^l X is dense, but is made once and for those rows only. Â^l (X W) keeps X sparse, but propagates at
    every epoch. Dropout on the entries of Â^l X needs the first.
    """
    x, hops = g.receptive_field("gcn", g.train, power)
    width = s.hidden if s.layers > 1 else g.classes
    entries = SPARSE_COST * sum(len(hop.matrix.values) for hop in hops)
    of_x = x.numel() if isinstance(x, Tensor) else SPARSE_COST * len(x.values)
    once = (len(g.train) * width + entries / s.epochs) * g.features
    if power == 0 or (not s.input_dropout and (of_x + entries) * width < once):
        return mapped_first(g, g.train, power, s.input_dropout), mapped_first(g, g.val, power, 0.0)
    train, val = power_of(g, torch.cat([g.train, g.val]), power).split([len(g.train), len(g.val)])
    return propagated_first(train, s.input_dropout), propagated_first(val, 0.0)


def mapped_first(g: Inputs, rows: Tensor | None, power: int, p: float) -> FirstMap:
    """Â^l (X W)."""
    x, hops = g.receptive_field("gcn", rows, power)
    return lambda weight, training: propagate(hops, ops.dropout(x, p, training) @ weight)


def propagated_first(x: Tensor, p: float) -> FirstMap:
    """(Â^l X) W."""
    return lambda weight, training: ops.dropout(x, p, training) @ weight


def power_of(g: Inputs, rows: Tensor | None, power: int) -> Tensor:
    """(rows, f) of Â^l X, for l > 0. X is never dense as a whole."""
    _, hops = g.receptive_field("gcn", rows, power, cut=power)  # the first hop reads all nodes
    source: Any = sp.csc_array(g.host_x) if sp.issparse(g.host_x) else g.host_x
    out = hops[-1].matrix.values.new_empty(hops[-1].matrix.shape[0], g.features)
    for start in range(0, g.features, BLOCK):
        block = source[:, start : start + BLOCK]
        block = ops.tensor(block.toarray("C") if sp.issparse(block) else block, g.device)
        out[:, start : start + BLOCK] = propagate(hops, block)
    return out
