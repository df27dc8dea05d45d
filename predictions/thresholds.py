"""How sure: conformal sets, abstention, and a class's precision or recall.

Each is a threshold on probabilities, set on labelled nodes that the model did not train on.
Shapes: n nodes, C classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from common.errors import UserError
from common.settings import flag
from predictions.quality import Answers, operating_points, top_shares

# A checkpoint keeps thresholds for these levels only, so that it needs no node's label.
COVERAGES = np.array([*range(500, 1000, 10), 995, 999])  # in thousandths
SHARES = [0.01, 0.02, *(twentieths / 20 for twentieths in range(1, 20)), 0.98, 0.99, 1.0]
FEWEST = 10  # nodes that an accuracy or a precision may rest on


@dataclass(frozen=True)
class Thresholds:
    """An operating point is a threshold, the nodes that reach it, and those of them that are right."""

    coverage: np.ndarray  # (levels, 2) a level, and the least probability of a class in its sets
    answered: np.ndarray  # (shares, 3) operating points of the answer's probability, the surest first
    by_class: np.ndarray  # (C, shares, 3) operating points of each class's probability, by rising recall
    counts: np.ndarray  # (C, 3) each class's nodes, those that the model names so, and those rightly named

    @classmethod
    def fit(cls, answers: Answers, y: np.ndarray) -> "Thresholds":
        # Split conformal prediction: the ⌈(n + 1) level⌉-th highest probability of a true class, or else 0.
        ranks = -(-(len(y) + 1) * COVERAGES // 1000)
        of_truth = np.append(np.sort(answers.probability_of(y))[::-1], 0)
        coverage = np.column_stack([COVERAGES / 1000, of_truth[ranks - 1]])

        sureness, right = answers.probability_of(answers.classes), answers.classes == y
        answered = operating_points(sureness, right, top_shares(sureness, SHARES))

        by_class = np.zeros((answers.probabilities.shape[1], len(SHARES), 3))
        for c in np.unique(y):
            scores = answers.probabilities[:, c]
            by_class[c] = operating_points(scores, y == c, top_shares(scores[y == c], SHARES))
        counts = [np.bincount(some, minlength=len(by_class)) for some in (y, answers.classes, y[right])]
        return cls(coverage, answered, by_class, np.column_stack(counts).astype(float))

    def fits(self, classes: int) -> bool:
        """Are these, read from a file, the thresholds of a model with so many classes?"""
        shapes = [(len(COVERAGES), 2), (len(SHARES), 3), (classes, len(SHARES), 3), (classes, 3)]
        return [array.shape for array in vars(self).values()] == shapes and self.counts.sum() > 0


@dataclass(frozen=True)
class Rule:
    """How probabilities become answers. Each field is a flag of predict.py, and a keyword in api.py."""

    coverage: float | None = None
    abstain_below: float | None = None
    target_accuracy: float | None = None
    precision: float | None = None
    recall: float | None = None
    of_class: str | None = None

    def __post_init__(self) -> None:
        levels = {
            name: value for name, value in vars(self).items() if value is not None and name != "of_class"
        }
        for name, value in levels.items():
            most = COVERAGES[-1] / 1000 if name == "coverage" else 1
            if not (isinstance(value, int | float) and 0 < value <= most):
                raise UserError(
                    f"{flag(name)} must be above 0 and at most {most}, such as 0.9, not {value!r}."
                )
        if len(rivals := [flag(name) for name in levels if name != "coverage"]) > 1:
            raise UserError(f"{rivals[0]} and {rivals[1]} each set a threshold. Leave one out.")
        if self.of_class is not None and not (self.precision or self.recall):
            raise UserError("--of-class names the class for --precision or --recall. Add one of them.")

    @property
    def needs_thresholds(self) -> bool:
        return bool(self.coverage or self.target_accuracy or self.precision or self.recall)


@dataclass
class Decision:
    """A `Rule`, applied to some nodes."""

    answers: Answers
    answered: np.ndarray  # (n,) False where the model abstains
    sets: np.ndarray | None = None  # (n, C) True for the classes in a node's set
    by_class: np.ndarray | None = None  # (C, 3) threshold, precision and recall, where a threshold decides
    notes: list[str] = field(default_factory=list)

    def checked(self, rows: np.ndarray, y: np.ndarray) -> list[str]:
        """What the sets and the abstention achieve on these rows, whose labels are `y`."""
        lines, answered = [], self.answered[rows]
        if self.sets is not None:
            covered, size = self.sets[rows, y].mean(), self.sets[rows].sum(1).mean()
            lines.append(
                f"  the sets hold the true class for {covered:.1%}, and {size:.2f} classes on average"
            )
        if answered.any() and not self.answered.all():
            accuracy = 100 * np.mean((self.answers.classes[rows] == y)[answered])
            lines.append(f"  {answered.mean():.1%} are answered, with accuracy {accuracy:.1f}")
        return lines


def decide(
    answers: Answers, rule: Rule, fitted: Thresholds | None, names: Sequence[str], on: str
) -> Decision:
    """Apply the rule. `on` names the nodes that the thresholds were fitted on, for the notes."""
    decision = Decision(answers, np.ones(len(answers.classes), bool))
    if rule.abstain_below:
        abstain(decision, rule.abstain_below)
    if fitted is None:
        return decision
    nodes, named, right = fitted.counts.T
    on = f"{nodes.sum():,.0f} {on}"
    if answers.thresholds is not None and not (rule.precision or rule.recall):
        decision.by_class = np.column_stack(
            [answers.thresholds, right / named.clip(1), right / nodes.clip(1)]
        )
        decision.notes.append(f"the columns precision and recall are those of each answer on {on}")
    if rule.coverage:
        add_sets(decision, rule.coverage, fitted, on)
    if rule.target_accuracy:
        least, reached, correct = widest(fitted.answered, rule.target_accuracy, "--target-accuracy", on)
        abstain(decision, least)
        share, accuracy = reached / nodes.sum(), 100 * correct / reached
        decision.notes.append(f"of {on}, that answers {share:.1%}, with accuracy {accuracy:.1f}")
    if rule.precision or rule.recall:
        move_threshold(decision, rule, fitted, names, on)
    return decision


def abstain(decision: Decision, least: float) -> None:
    decision.answered = decision.answers.probability_of(decision.answers.classes) >= least
    decision.notes.append(f"rows unanswered, below probability {least:.4g}: {np.sum(~decision.answered):,}")


def add_sets(decision: Decision, coverage: float, fitted: Thresholds, on: str) -> None:
    level, least = fitted.coverage[np.argmax(fitted.coverage[:, 0] >= coverage)]
    decision.sets = decision.answers.probabilities >= least
    none, single, several = np.bincount(decision.sets.sum(1).clip(max=2), minlength=3) / len(decision.sets)
    decision.notes.append(
        f"sets for coverage {level:g}, as set on {on}, hold the classes from probability {least:.4g}: "
        f"{single:.0%} hold one class, {several:.0%} several and {none:.0%} none"
    )


def widest(points: np.ndarray, target: float, option: str, on: str) -> np.ndarray:
    """The operating point with the most nodes among those where the share `target` of them are right."""
    points = points[points[:, 1] >= FEWEST]
    right = points[:, 2] / points[:, 1]
    if not (right >= target).any():
        best = f"at most {np.floor(100 * right.max()) / 100:g}" if len(points) else "too few to tell"
        raise UserError(
            f"no threshold reaches {option} {target:g} on {on}: {best}. Ask for less, or label more."
        )
    return points[right >= target][-1]


def move_threshold(decision: Decision, rule: Rule, fitted: Thresholds, names: Sequence[str], on: str) -> None:
    """One class is the answer wherever its probability reaches a threshold. The others share the rest."""
    nodes = fitted.counts[:, 0]
    present = [name for name, count in zip(names, nodes, strict=True) if count]
    if rule.of_class is not None and str(rule.of_class) not in present:
        raise UserError(
            f"the {on} have no class {rule.of_class!r}. Give --of-class one such as {present[0]!r}."
        )
    rarest = int(np.where(nodes, nodes, np.inf).argmin())
    c = rarest if rule.of_class is None else names.index(str(rule.of_class))
    points = fitted.by_class[c]
    if rule.precision:
        least, named, right = widest(points, rule.precision, "--precision", f"{on}, for {names[c]!r}")
    else:
        least, named, right = points[np.argmax(points[:, 2] / nodes[c] >= rule.recall)]

    probabilities, usual = decision.answers.probabilities, decision.answers.thresholds
    others = probabilities / (1 if usual is None else usual)
    others[:, c] = -1
    decision.answers = Answers(probabilities, np.where(probabilities[:, c] >= least, c, others.argmax(1)))
    decision.by_class = np.full((len(names), 3), np.nan)
    decision.by_class[c] = least, right / named, right / nodes[c]
    decision.notes.append(
        f"{names[c]!r} is the answer from probability {least:.4g}: on {on}, "
        f"precision {100 * right / named:.1f} and recall {100 * right / nodes[c]:.1f}"
    )
