"""The figures and the thresholds, against scikit-learn and against answers whose truth is known."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from common.errors import UserError
from predictions import quality
from predictions.quality import Answers
from predictions.thresholds import Rule, Thresholds, decide

NAMES = ["a", "b", "rare"]


def drawn(nodes, seed=0, sharpness=1):
    """Answers and labels. They are calibrated at a sharpness of 1, and too sure above it."""
    rng = np.random.default_rng(seed)
    p = rng.dirichlet([1, 1, 0.2], nodes)
    y = (rng.random((nodes, 1)) > p.cumsum(1)).sum(1)
    said = p**sharpness / (p**sharpness).sum(1, keepdims=True)
    return Answers(said, said.argmax(1)), y


def decided(answers, fitted, **rule):
    return decide(answers, Rule(**rule), fitted, NAMES, "nodes")


def test_the_figures_are_scikit_learns():
    answers, y = drawn(500)
    figures, sureness = quality.figures(answers, y), answers.probabilities.max(1)
    matrix = quality.confusion([figures, figures], 3).toarray()
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(y, answers.classes))
    precision, recall, _, nodes = metrics.precision_recall_fscore_support(y, answers.classes)
    for row in quality.by_class([figures], NAMES):
        c = NAMES.index(row["class"])
        expected = [nodes[c], 100 * precision[c], 100 * recall[c]]
        assert [row["nodes"], row["precision"], row["recall"]] == pytest.approx(expected)
    counts, said, right = np.array([row for row in figures["calibration"] if row[0]]).T
    expected = calibration_curve(answers.classes == y, sureness, n_bins=10)
    np.testing.assert_allclose([right / counts, said / counts], expected, atol=1e-3)

    quarter, surest = quality.by_share_answered([figures])[3], np.argsort(-sureness)[:125]
    assert quarter["surest answered"] == "25%"
    assert quarter["accuracy"] == pytest.approx(100 * (answers.classes == y)[surest].mean())


def test_a_class_that_is_never_named_has_no_precision():
    y = np.repeat([0, 1], [9, 1])
    figures = quality.figures(Answers(np.tile([0.9, 0.1], (10, 1)), np.zeros(10, int)), y)
    head, _, _, fraud, *_ = quality.lines([figures], ["ok", "fraud\n"], "nodes")
    assert head == "on 10 nodes: accuracy 90.00 (the commonest class alone: 90.00)"
    assert fraud.split() == ["fraud", "1", "0", "-", "0.0"]


@pytest.mark.parametrize(("level", "covered"), [(0.5, 10), (0.8, 16), (0.81, 17), (0.95, 19), (0.96, 20)])
def test_of_twenty_exchangeable_nodes_the_sets_cover_just_as_many_as_promised(level, covered):
    """Each node in turn meets the threshold of the other 19, so the count is exactly ⌈20 level⌉."""
    answers, y = drawn(20, sharpness=3)
    others = [np.delete(np.arange(20), node) for node in range(20)]
    sets = [
        decided(answers, Thresholds.fit(answers.at(rows), y[rows]), coverage=level).sets for rows in others
    ]
    assert sum(sets[node][node, y[node]] for node in range(20)) == covered


def test_each_level_is_met_on_fresh_nodes_by_a_model_that_is_too_sure():
    fitted, (answers, y) = Thresholds.fit(*drawn(200_000, 1, 3)), drawn(200_000, 2, 3)
    sets = decided(answers, fitted, coverage=0.9).sets
    assert sets[np.arange(len(y)), y].mean() == pytest.approx(0.9, abs=0.01)
    answered = decided(answers, fitted, target_accuracy=0.85).answered
    assert 0.84 < (answers.classes == y)[answered].mean() < 0.87

    for measure, level in (("precision", 0.6), ("recall", 0.8)):
        decision = decided(answers, fitted, **{measure: level})
        named, (threshold, *promised) = decision.answers.classes == 2, decision.by_class[2]
        np.testing.assert_array_equal(named, answers.probabilities[:, 2] >= threshold)
        np.testing.assert_array_equal(
            decision.answers.classes[~named], answers.probabilities[~named, :2].argmax(1)
        )
        reached = {
            "precision": metrics.precision_score(y == 2, named),
            "recall": metrics.recall_score(y == 2, named),
        }
        assert list(reached.values()) == pytest.approx(promised, abs=0.015)
        assert reached[measure] == pytest.approx(level, abs=0.05)
    named = decided(answers, fitted, recall=0.95, of_class="a").answers.classes == 0
    assert metrics.recall_score(y == 0, named) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize(
    ("rule", "match"),
    [
        ({"coverage": 90}, "--coverage must be above 0 and at most 0.999"),
        ({"recall": float("nan")}, "--recall must be"),
        ({"precision": 0.5, "abstain_below": 0.5}, "each set a threshold"),
        ({"of_class": "a"}, "Add one of them"),
        ({"recall": 0.5, "of_class": "z"}, "no class 'z'"),
        ({"precision": 1}, r"no threshold reaches --precision 1 on 200 nodes, for 'rare': at most 0\.\d"),
    ],
)
def test_what_cannot_be_had_is_refused(rule, match):
    answers, y = drawn(200)
    with pytest.raises(UserError, match=match):
        decided(answers, Thresholds.fit(answers, y), **rule)
