"""Boosted trees on a table of each node: its features, its neighbours', its structure, the labels around it.

LightGBM grows them. They are then kept as three arrays, so a checkpoint holds no pickle and no text for a
library to parse, and predicting needs no LightGBM. Shapes: R rounds, C classes, and trees of depth D.
"""

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from common.settings import setting
from engine import ops, training
from engine.inputs import pick
from engine.network import Network
from engine.training import TrainSettings
from extensions.auto import signals
from extensions.auto.reader import ExpertInputs

BLOCK = 1 << 18  # nodes x trees that are walked at a time
TO_STORE, TO_WALK = 3e-4, 1e-8  # seconds for a tree, and for a node's step through one


@dataclass(frozen=True)
class TreeSettings(TrainSettings):
    """`epochs` are rounds, and `lr` is the shrinkage."""

    depth: int = setting(6, "most splits on the way to a leaf", least=1, most=10)
    leaves: int = setting(16, "most leaves of a tree", least=2, most=1024)
    column_share: float = setting(0.3, "share of the columns that a tree may read", least=0.01, most=1)


def from_neighbours(g: ExpertInputs, adj: sp.csr_array) -> list[np.ndarray]:
    """The columns that these edges give: the components one and two hops away, and the labels around."""
    mean = signals.neighbours_mean(adj)
    around = mean @ g.signals.components
    return [around, mean @ around, signals.labels_around(replace(g.graph, adj=adj))]


def table(g: ExpertInputs) -> np.ndarray:
    own = [g.signals.columns, g.signals.components, g.signals.structure]
    return np.hstack([*own, *from_neighbours(g, g.graph.adj)], dtype=np.float32)


class Trees(Network):
    """A tree is stored as a full one: split i sends a node to 2 i + 1, or to 2 i + 2 if above its bound."""

    def __init__(self, g: ExpertInputs, s: TreeSettings):
        super().__init__()
        self.s, self.classes = s, g.classes
        self.resize(1)

    def resize(self, rounds: int) -> None:
        trees, splits = rounds * self.classes, 2**self.s.depth - 1
        self.columns = nn.Buffer(torch.zeros(trees, splits, dtype=torch.int32))
        self.bounds = nn.Buffer(torch.full((trees, splits), torch.inf, dtype=torch.float64))
        self.values = nn.Buffer(torch.zeros(trees, splits + 1))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        device = self.values.device
        self.resize(
            max(1, state.get(prefix + "values", self.values).numel() // (self.classes << self.s.depth))
        )
        self.to(device)
        super()._load_from_state_dict(state, prefix, *more)

    def table(self, g: ExpertInputs) -> np.ndarray:
        return g.cached("table", lambda: table(g))

    def own_schedule(self, g: ExpertInputs, s: TreeSettings) -> dict[str, Any]:
        booster = grow(self.table(g), g, s)
        trees = booster.dump_model()["tree_info"]  # up to the best round
        self.resize(len(trees) // self.classes)
        for number, tree in enumerate(trees):
            arrays = (array[number].numpy() for array in (self.columns, self.bounds, self.values))
            lay_out(tree["tree_structure"], 0, *arrays)
        self.to(g.device)
        run = training.run_state
        run.epochs += len(trees) // self.classes
        return {"best_epoch": len(trees) // self.classes}

    def forward(self, g: ExpertInputs, rows: Tensor | None = None) -> Tensor:
        x = pick(ops.tensor(self.table(g), g.device), rows)
        return torch.cat([self.walk(block) for block in x.split(1 + BLOCK // len(self.values))])

    def walk(self, x: Tensor) -> Tensor:
        """(n, C) the summed leaves of these rows of the table."""
        columns, x = self.columns.long() % x.shape[1], x.T.contiguous()
        at = torch.zeros(len(columns), x.shape[1], dtype=torch.int64, device=x.device)  # (R C, n)
        for _ in range(self.s.depth):
            above = x.gather(0, columns.gather(1, at)) > self.bounds.gather(1, at)
            at = at.mul_(2).add_(1).add_(above)
        return self.values.gather(1, at - columns.shape[1]).unflatten(0, (-1, self.classes)).sum(0).T


def lay_out(node: dict[str, Any], at: int, columns: Any, bounds: Any, values: Any) -> None:
    """Write one of LightGBM's nested nodes into a full tree. An early leaf's nodes go left to the end."""
    if "leaf_value" in node:
        while at < len(columns):
            at = 2 * at + 1
        values[at - len(columns)] = node["leaf_value"]
        return
    columns[at], bounds[at] = node["split_feature"], node["threshold"]
    lay_out(node["left_child"], 2 * at + 1, columns, bounds, values)
    lay_out(node["right_child"], 2 * at + 2, columns, bounds, values)


def grow(x: np.ndarray, g: ExpertInputs, s: TreeSettings) -> Any:
    """A LightGBM Booster, stopped early on the validation nodes if there are any."""
    import lightgbm  # slow to import

    train, val, y = g.train.cpu().numpy(), g.graph.val, g.graph.y
    parameters = {
        "objective": "multiclass",
        "num_class": g.classes,
        "learning_rate": s.lr,
        "max_depth": s.depth,
        "num_leaves": s.leaves,
        "min_data_in_leaf": min(20, max(2, len(train) // 50)),
        "lambda_l2": 1,
        "feature_fraction": s.column_share,
        "bagging_fraction": 0.8,
        "bagging_freq": int(len(train) >= 10),
        "max_bin": 63,
        "use_missing": False,
        "seed": int(torch.randint(2**31 - 1, ())),
        "deterministic": True,
        "force_col_wise": True,
        # On macOS LightGBM brings a second OpenMP beside PyTorch's, and crashes if it starts threads.
        "num_threads": 1 if sys.platform == "darwin" else torch.get_num_threads(),
        "verbose": -1,
    }

    losses: list[float] = []  # on the validation nodes, by round
    run = training.run_state

    def keep_time(state: Any) -> None:
        losses.extend(result[2] for result in state.evaluation_result_list)
        # Each round's trees have yet to be stored, and to answer for all nodes.
        run.deadline -= g.classes * (TO_STORE + TO_WALK * s.depth * g.nodes)
        if run.is_late():
            best = int(np.argmin(losses)) if losses else state.iteration
            raise lightgbm.EarlyStopException(best, state.evaluation_result_list)

    learned = lightgbm.Dataset(x[train], y[train])
    validated = [lightgbm.Dataset(x[val], y[val], reference=learned)] if len(val) else []
    stops = [lightgbm.early_stopping(s.patience, verbose=False)] if len(val) and s.patience else []
    return lightgbm.train(parameters, learned, s.epochs, validated, callbacks=[keep_time, *stops])
