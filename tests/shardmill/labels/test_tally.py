"""Each task's metrics against scikit-learn, and its verdict against luck."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference

from shardmill.labels.fitted import FittedLabel
from shardmill.labels.registry import task_of
from shardmill.labels.tally import Scored

BINARY = FittedLabel(task="binary", classes=("no", "yes"))
MULTICLASS = FittedLabel(task="multiclass", classes=("a", "b", "c"))
REGRESSION = FittedLabel(task="regression", mean=100.0, std=10.0)


def tallied(label, labels, scores, weights=None, batch=4096):
    tally, rows = task_of(label).tally(), Scored.of(labels, scores, weights)
    for start in range(0, len(labels), batch):
        tally.add(rows.take(slice(start, start + batch)))
    return tally


def test_binary_metrics_equal_scikit_learn_with_weights_and_ties():
    random = np.random.default_rng(0)
    scores = random.normal(size=5000).round(1)
    labels = (random.random(5000) < expit(scores)).astype(np.int32)
    weights = random.integers(0, 4, 5000).astype(np.float32)
    assert tallied(BINARY, labels, scores, weights).metrics() == pytest.approx(
        {
            "loss": reference.log_loss(labels, expit(scores), sample_weight=weights),
            "accuracy": reference.accuracy_score(labels, scores > 0, sample_weight=weights),
            "auc": reference.roc_auc_score(labels, scores, sample_weight=weights),
            "pr_auc": reference.average_precision_score(labels, scores, sample_weight=weights),
            "precision": reference.precision_score(labels, scores > 0, sample_weight=weights),
            "recall": reference.recall_score(labels, scores > 0, sample_weight=weights),
            "f1": reference.f1_score(labels, scores > 0, sample_weight=weights),
        }
    )


@pytest.mark.parametrize("case", ["rare", "narrow", "tied", "sorted by label"])
def test_areas_stay_close_in_bounded_memory(case):
    random, rows = np.random.default_rng(1), 1_200_000
    labels = (random.random(rows) < (1e-4 if case == "rare" else 0.2)).astype(np.int32)
    if case == "sorted by label":
        labels.sort()
    scores = random.normal(size=rows) + labels * (4 if case == "rare" else 1)
    if case == "narrow":
        scores = scores * 1e-4 - 9
    if case == "tied":
        scores[random.random(rows) < 0.6] = 0.25
    tally = tallied(BINARY, labels, scores)
    assert sum(part.shape[1] for part in tally._ranking._parts) < rows / 3
    found = tally.metrics()
    assert found["auc"] == pytest.approx(reference.roc_auc_score(labels, scores), abs=2e-4)
    assert found["pr_auc"] == pytest.approx(reference.average_precision_score(labels, scores), abs=2e-4)


def test_one_class_has_no_areas_and_shows_no_skill():
    tally = tallied(BINARY, np.ones(50, np.int32), np.linspace(1, 2, 50))
    assert set(tally.metrics()) == {"loss", "accuracy"}
    assert not tally.verdict().beats_constant


def test_multiclass_metrics_and_class_weighted_objective():
    random = np.random.default_rng(2)
    scores, labels, weights = random.normal(size=(900, 3)), random.integers(0, 3, 900), random.random(900)
    tally, chances = tallied(MULTICLASS, labels, scores, weights, batch=100), softmax(scores, axis=1)
    assert tally.metrics() == pytest.approx(
        {
            "loss": reference.log_loss(labels, chances, sample_weight=weights),
            "accuracy": reference.accuracy_score(labels, scores.argmax(1), sample_weight=weights),
        }
    )
    both = weights * np.array([1, 5, 2])[labels]
    assert tally.objective((1, 5, 2)) == pytest.approx(
        reference.log_loss(labels, chances, sample_weight=both)
    )


def test_regression_metrics():
    random = np.random.default_rng(3)
    labels, weights = random.normal(100, 10, 900), random.random(900)
    scores = labels + random.normal(size=900)
    assert tallied(REGRESSION, labels, scores, weights, batch=100).metrics() == pytest.approx(
        {
            "loss": reference.mean_squared_error(labels, scores, sample_weight=weights),
            "rmse": reference.root_mean_squared_error(labels, scores, sample_weight=weights),
            "mae": reference.mean_absolute_error(labels, scores, sample_weight=weights),
        }
    )


def draw(label, random, skill, noise=1.0, rows=400):
    if label.task == "regression":
        labels = random.normal(100, 10, rows)
        return labels, 100 + skill * (labels - 100) / 2 + noise * random.normal(size=rows)
    if label.task == "binary":
        labels = (random.random(rows) < 0.2).astype(np.int32)
        return labels, skill * labels + noise * random.normal(size=rows)
    labels = random.choice(3, rows, p=[0.7, 0.2, 0.1])
    return labels, skill * np.eye(3)[labels] + [0.5, 0, 0] + noise * random.normal(size=(rows, 3))


@pytest.mark.parametrize("label", [BINARY, MULTICLASS, REGRESSION], ids=lambda label: label.task)
def test_skill_beats_a_constant_and_luck_seldom_does(label):
    random = np.random.default_rng(4)

    def passes(**how):
        return (
            tallied(label, *draw(label, random, **how), random.exponential(size=400)).verdict().beats_constant
        )

    assert not passes(skill=0, noise=0)
    assert sum(passes(skill=0) for _ in range(400)) <= 8
    assert all(passes(skill=1.5) for _ in range(20))
