"""A trained model on a graph, and what predict.py, diagnose.py and api.py ask of it."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from common.errors import UserError
from common.files import cache_dir
from common.runs import Record
from data.graph import UNLABELLED, Graph
from engine import checkpoint
from engine.inputs import Inputs
from engine.network import Network
from engine.ops import tensor
from engine.runner import Trained
from engine.scoring import METRICS, Prediction
from engine.trainer import Trainer
from predictions import causes
from predictions.quality import Row
from predictions.thresholds import Decision, Rule, Thresholds, decide


@dataclass(frozen=True, repr=False)
class Predictor:
    record: Record  # of its training
    graph: Graph  # with the split of training
    g: Inputs
    model: Network
    trainer: Trainer
    s: Any
    thresholds: Thresholds | None  # an older checkpoint has none
    new: np.ndarray | None  # (N,) True for the nodes that training's graph lacked; None if unknown

    @classmethod
    def of(cls, trained: Trained, trainer: Trainer, s: Any) -> Self:
        """A model that was trained just now, on the graph of its training."""
        thresholds, new = checkpoint.thresholds_of(trained), np.zeros(trained.graph.nodes, bool)
        return cls(trained.record, trained.graph, trained.g, trained.model, trainer, s, thresholds, new)

    @torch.no_grad()
    def prediction(self, nodes: np.ndarray | None = None, altered: Graph | None = None) -> Prediction:
        """For these rows, or for all, of this graph or of an `altered` copy."""
        g = self.g if altered is None else self.g.with_graph(altered)
        return self.model.eval().predict(g, None if nodes is None else tensor(nodes, g.device))

    @torch.no_grad()
    def embeddings(self) -> np.ndarray:
        """(N, width) what the last layer reads."""
        return self.model.eval().embeddings(self.g).cpu().numpy()

    def rows_of(self, ids: Sequence[str]) -> np.ndarray:
        rows = {node: row for row, node in enumerate(self.graph.node_ids.tolist())}
        ids = [node if node in rows else node.strip() for node in ids]
        if unknown := [node for node in ids if node not in rows]:
            raise UserError(
                f"{self.graph.name} has no node {unknown[0][:60]!r} (unknown ids: {len(unknown):,}). "
                f"Give ids such as {next(iter(rows))[:60]!r}, separated by spaces or one a line in a file."
            )
        return np.array([rows[node] for node in ids])

    def roles(self) -> np.ndarray:
        """(N,) what each node was to the training."""
        if self.new is None:
            return np.full(self.graph.nodes, "unknown", object)
        roles = np.where(self.new, "new", "unused").astype(object)
        roles[self.graph.train], roles[self.graph.val], roles[self.graph.test] = "train", "validation", "test"
        return roles

    def held_out(self) -> dict[str, np.ndarray]:
        """Groups of labelled rows that training never used. A test set that it left unscored stays so."""
        roles, labelled = self.roles(), self.graph.y != UNLABELLED
        groups = {
            "test nodes": (roles == "test") & (self.record["test_acc"] is not None),
            "labelled nodes outside the split": (roles == "new") | (roles == "unused"),
        }
        return {
            title: np.flatnonzero(mask & labelled) for title, mask in groups.items() if mask[labelled].any()
        }

    def all_held_out(self, purpose: str) -> np.ndarray:
        if not (groups := self.held_out()):
            raise UserError(
                f"{purpose} needs labels that the model is known not to have learned from, and "
                f"{self.graph.name} has none. Give the graph of training, with its test or later labels."
            )
        return np.concatenate(list(groups.values()))

    def decide(self, prediction: Prediction, rule: Rule, recalibrate: bool = False) -> Decision:
        """Apply the rule, by the validation nodes' thresholds or by new ones from the held-out labels."""
        if not prediction.probabilities.isfinite().all():
            raise UserError(
                f"the model gives NaN on {self.graph.name}. Look for features far beyond those of training."
            )
        thresholds, on = self.thresholds, "validation nodes"
        if recalibrate:
            rows, on = self.all_held_out("--recalibrate"), "held-out nodes"
            thresholds = Thresholds.fit(self.prediction(rows).on_host(), self.graph.y[rows])
        if thresholds is None and rule.needs_thresholds:
            raise UserError(
                "this checkpoint is too old to hold thresholds. Add --recalibrate, or train again."
            )
        return decide(prediction.on_host(), rule, thresholds, self.graph.label_names, on)

    def table(
        self, prediction: Prediction, decision: Decision, nodes: np.ndarray | None, every_class: bool = False
    ) -> dict[str, np.ndarray]:
        """The CSV's columns (docs/predictions.md), for the `nodes` that the prediction is of."""
        rows, answers = slice(None) if nodes is None else nodes, decision.answers
        names = np.array([*self.graph.label_names, None], object)  # UNLABELLED is the last
        columns = {
            "id": self.graph.node_ids[rows],
            "prediction": names[np.where(decision.answered, answers.classes, UNLABELLED)],
            "probability": answers.probability_of(answers.classes).round(6),
        }
        for name, values in prediction.columns.items():
            if name == "expert":
                columns[name] = np.array(told_apart(self.s.names))[values.cpu().numpy()]
            else:
                columns[name] = values.cpu().double().numpy().round(6)
        if every_class:
            titles = [f"probability_{name}" for name in self.graph.label_names]
            columns |= zip(titles, answers.probabilities.round(6).T, strict=True)
        if self.thresholds is not None:  # an older checkpoint's table stays as it was
            columns |= {"role": self.roles()[rows], "label": names[self.graph.y[rows]]}
        if decision.sets is not None:
            distinct, which = np.unique(decision.sets, axis=0, return_inverse=True)
            columns["classes"] = np.array([";".join(names[:-1][held]) for held in distinct], object)[which]
        if decision.by_class is not None:
            figures = decision.by_class[answers.classes].round(6).T
            columns |= zip(("threshold", "precision", "recall"), figures, strict=True)
        return columns

    def ranking(self) -> tuple[str, list[Row]]:
        """The nodes scored, in words, and the permutation importance of the columns and the edges."""
        y, device = self.graph.y, self.g.device
        rows, title = self.graph.val[y[self.graph.val] != UNLABELLED], "validation nodes"
        if getattr(self.model, "learned_validation_labels", False) or not len(rows):
            rows, title = self.all_held_out("ranking the columns"), "held-out nodes"

        def score(altered: Graph) -> float:
            return (
                100 * METRICS[self.s.metric](self.prediction(rows, altered), tensor(y[rows], device)).item()
            )

        with scratch_cache():
            return f"{len(rows):,} {title}", causes.importance(
                self.graph, score, len(rows), self.takes_other_edges()
            )

    def explanation(self, node: int, answer: int) -> dict[str, list[Row]]:
        """Tables of the experts' votes, and of the columns and neighbours that move this answer most."""

        def probability(altered: Graph) -> float:
            return self.prediction(np.array([node]), altered).firm().probabilities[0, answer].item()

        with scratch_cache():
            tables = causes.of_answer(self.graph, node, probability, self.takes_other_edges())
        tables = {"experts": self.votes(node, answer), **tables}
        return {name: table for name, table in tables.items() if table}

    @torch.no_grad()
    def votes(self, node: int, answer: int) -> list[Row]:
        """Each expert's own answer, and its probability of the mixture's. A single network has no experts."""

        def vote(name: str, p: torch.Tensor) -> Row:
            own_answer = self.graph.label_names[int(p.argmax())]
            return {"expert": name, "its answer": own_answer, "probability of this one": p[answer].item()}

        if votes_on := getattr(self.model, "votes", None):
            votes = votes_on(self.g).items()
            return [vote(name, p[node]) | {"weight": w[node].item()} for name, (p, w) in votes if w[node]]
        parts = self.prediction(np.array([node])).parts
        return [vote(name, p[0]) for name, p in parts.items()]

    def takes_other_edges(self) -> bool:
        return self.graph.edges > 0 and not checkpoint.is_tied(self.trainer, self.g, self.s)


def told_apart(names: list[str]) -> list[str]:
    """Experts' names for a table: mlp and gcn, but 1-gcn and 2-gcn."""
    return names if len(set(names)) == len(names) else [f"{m + 1}-{name}" for m, name in enumerate(names)]


@contextmanager
def scratch_cache() -> Iterator[None]:
    """What a model derives from an altered graph is never needed again, so the user's cache is spared it."""
    usual = cache_dir()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRAPH_CACHE"] = folder
        try:
            yield
        finally:
            os.environ["GRAPH_CACHE"] = str(usual)
