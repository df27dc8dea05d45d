"""What a model says about some nodes, and how that is scored against their labels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch
from torch import Tensor

from common.errors import UserError
from predictions.quality import Answers

TINY = 1e-30  # keeps the logarithm of an underflowed probability finite


@dataclass(frozen=True)
class Prediction:
    probabilities: Tensor  # (n, C)
    chances: Tensor | None = None  # (n, C) of giving each answer, if the model draws one (Mowst's Alg. 1)
    columns: dict[str, Tensor] = field(default_factory=dict)  # (n,) each: a confidence, a view's weight
    parts: dict[str, Tensor] = field(default_factory=dict)  # (n, C) each: an expert's own probabilities
    class_weights: Tensor | None = None  # (C,) if the answer is the class with the most weighted probability

    def at(self, rows: Tensor) -> "Prediction":
        return Prediction(
            self.probabilities[rows],
            None if self.chances is None else self.chances[rows],
            {name: column[rows] for name, column in self.columns.items()},
            {name: part[rows] for name, part in self.parts.items()},
            self.class_weights,
        )

    def choices(self) -> Tensor:
        """(n,) each node's class."""
        return best(
            self.probabilities if self.class_weights is None else self.probabilities * self.class_weights
        )

    def answers(self) -> Tensor:
        """(n, C) the chance of each answer: one-hot, unless the model draws."""
        if self.chances is None:
            return torch.zeros_like(self.probabilities).scatter_(1, self.choices()[:, None], 1.0)
        return self.chances

    def firm(self) -> "Prediction":
        """With one answer a node. Where the model draws an expert to answer, the likeliest one does."""
        if self.chances is None or not self.parts:
            return replace(self, chances=None)
        experts, chosen = torch.stack(list(self.parts.values())), self.columns["expert"]  # (M, n, C), (n,)
        answers = experts[chosen, torch.arange(len(chosen), device=chosen.device)]
        return replace(self, probabilities=answers, chances=None)

    def on_host(self) -> Answers:
        """The firm answers, in NumPy arrays."""
        firm, weights = self.firm(), self.class_weights
        thresholds = None if weights is None else (1 / weights / (1 / weights).sum()).cpu().double().numpy()
        return Answers(firm.probabilities.cpu().double().numpy(), firm.choices().cpu().numpy(), thresholds)

    def right(self, y: Tensor) -> Tensor:
        """(n,) the chance that each node's answer is right."""
        if self.chances is None:
            return (self.choices() == y).float()
        return self.chances.gather(1, y[:, None])[:, 0]

    def loss(self, y: Tensor) -> Tensor:
        return -self.probabilities.gather(1, y[:, None]).clamp_min(TINY).log().mean()


def best(probabilities: Tensor) -> Tensor:
    return probabilities.max(1).indices  # argmax is several times slower on a CPU


def one_hot_best(probabilities: Tensor) -> Tensor:
    return torch.zeros_like(probabilities).scatter_(1, best(probabilities)[:, None], 1.0)


def accuracy(prediction: Prediction, y: Tensor) -> Tensor:
    return prediction.right(y).mean()


def macro_f1(prediction: Prediction, y: Tensor) -> Tensor:
    """Over the classes that occur among the labels or the answers. Drawn answers enter as expected counts."""
    answers = prediction.answers()
    truth = torch.zeros_like(answers).scatter_(1, y[:, None], 1.0)
    return (2 * (answers * truth).sum(0) / (answers + truth).sum(0)).nanmean()


def balanced_accuracy(prediction: Prediction, y: Tensor) -> Tensor:
    """The mean of each class's own accuracy, over the classes that occur among the labels."""
    truth = torch.zeros_like(prediction.probabilities).scatter_(1, y[:, None], 1.0)
    return (prediction.right(y).to(truth) @ truth / truth.sum(0)).nanmean()


def roc_auc(prediction: Prediction, y: Tensor) -> Tensor:
    """The mean over the classes present of one class against the rest. By ranks, so a GPU need not wait."""
    require_two_classes(y)
    classes = prediction.probabilities.shape[1]
    first = 1 if classes == 2 else 0
    scores = prediction.probabilities.T[first:].contiguous()  # (C, n)
    positive = y == torch.arange(first, classes, device=y.device)[:, None]
    ordered = scores.sort().values
    below, up_to = (torch.searchsorted(ordered, scores, right=right) for right in (False, True))
    count = positive.sum(1).double()
    wins = (((below + up_to) * positive).sum(1) - count**2) / 2  # Mann and Whitney's U, with half for a tie
    return (wins / (count * (len(y) - count))).nanmean().float() + 0 * scores.sum()  # NaN if it diverged


@lru_cache(maxsize=32)  # a validation's labels are read once, not in each epoch
def require_two_classes(y: Tensor) -> None:
    if len(y.unique()) < 2:
        raise UserError(
            "ROC-AUC needs two classes among the validation and the test nodes. Use another --metric."
        )


METRICS: dict[str, Callable[[Prediction, Tensor], Tensor]] = {
    "accuracy": accuracy,
    "balanced-accuracy": balanced_accuracy,
    "macro-f1": macro_f1,
    "roc-auc": roc_auc,
}
