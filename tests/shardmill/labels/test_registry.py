"""The contract that every task keeps, against scikit-learn and NumPy. A new task adds a case to `CASES`."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from sklearn import metrics as reference

from shardmill.dataset.shards import Split
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.registry import TASKS, fit_label, task_of
from shardmill.labels.tally import Scored
from shardmill.spec.label import METRICS, TASK_OPTIONS, LabelSpec, TaskName, metrics_of
from shardmill.statistics import Moments

ROWS = 300
NAMES = np.random.default_rng(0).choice(["10", "9", "2"], ROWS, p=[0.5, 0.3, 0.2])
NUMBERS = np.random.default_rng(1).normal(100, 10, ROWS)
WEIGHTS = np.random.default_rng(2).uniform(0.5, 2, ROWS)


def binary_answers(labels, scores, classes):
    metrics = {
        "loss": reference.log_loss(labels, expit(scores), sample_weight=WEIGHTS),
        "accuracy": reference.accuracy_score(labels, scores > 0, sample_weight=WEIGHTS),
        "auc": reference.roc_auc_score(labels, scores, sample_weight=WEIGHTS),
        "pr_auc": reference.average_precision_score(labels, scores, sample_weight=WEIGHTS),
        "precision": reference.precision_score(labels, scores > 0, sample_weight=WEIGHTS),
        "recall": reference.recall_score(labels, scores > 0, sample_weight=WEIGHTS),
        "f1": reference.f1_score(labels, scores > 0, sample_weight=WEIGHTS),
    }
    return metrics, {"prediction": classes[(scores > 0) * 1], "probability": expit(scores)}


def multiclass_answers(labels, scores, classes):
    metrics = {
        "loss": reference.log_loss(labels, softmax(scores, axis=1), sample_weight=WEIGHTS),
        "accuracy": reference.accuracy_score(labels, scores.argmax(1), sample_weight=WEIGHTS),
    }
    return metrics, {"prediction": classes[scores.argmax(1)], "probability": softmax(scores, axis=1)}


def regression_answers(labels, scores, classes):
    metrics = {
        "loss": reference.mean_squared_error(labels, scores, sample_weight=WEIGHTS),
        "rmse": reference.root_mean_squared_error(labels, scores, sample_weight=WEIGHTS),
        "mae": reference.mean_absolute_error(labels, scores, sample_weight=WEIGHTS),
    }
    return metrics, {"prediction": scores}


@dataclass
class Case:
    options: dict
    cells: np.ndarray
    labels: np.ndarray
    answers: Callable

    def __post_init__(self):
        self.spec = LabelSpec(column="y", **self.options)

    @property
    def task(self):
        if self.spec.is_numeric:
            return task_of(fit_label(self.spec, {"train": {}}, Moments.of(self.cells)))
        return task_of(fit_label(self.spec, {"train": Counter(self.cells.tolist())}, Moments()))

    @property
    def rows(self):
        task = self.task
        noise = np.random.default_rng(3).normal(size=(ROWS, *task.score_shape))
        scores = (task.label.mean + task.label.std * noise).astype(np.float32)
        return Scored.of(self.labels.astype(task.column.dtype), scores, WEIGHTS)

    def expected(self):
        return self.answers(self.rows.labels, self.rows.scores, np.array(self.task.label.classes, "S"))


CASES = {
    "two values": Case({"task": "binary"}, np.where(NAMES == "9", "yes", "no"), NAMES == "9", binary_answers),
    "positive": Case({"positive": ["9", "2"]}, NAMES, NAMES != "10", binary_answers),
    "above": Case({"above": 103}, NUMBERS, NUMBERS > 103, binary_answers),
    "multiclass": Case(
        {"task": "multiclass"}, NAMES, np.searchsorted([2, 9, 10], NAMES.astype(int)), multiclass_answers
    ),
    "regression": Case({"task": "regression"}, NUMBERS, NUMBERS, regression_answers),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def test_the_spec_the_registry_and_the_cases_name_the_same_tasks():
    assert (
        set(TASKS)
        == set(TASK_OPTIONS)
        == set(get_args(TaskName))
        == {each.spec.task for each in CASES.values()}
    )


def test_the_fitted_label_is_stored_whole_and_agrees_with_the_spec(case):
    task = case.task
    assert FittedLabel.model_validate_json(task.label.model_dump_json()) == task.label
    assert (task.takes_numbers, bool(task.label.classes)) == (case.spec.is_numeric, case.spec.has_classes)


def test_numpy_and_the_graph_encode_alike_and_the_column_holds_the_result(case):
    task, cells = case.task, pa.array(case.cells)
    if not task.takes_numbers:
        cells = cells.cast(pa.large_binary()).dictionary_encode()
    assert (task.column.name, task.column.role) == ("label", "label")
    np.testing.assert_array_equal(task.encode(cells).astype(task.column.stored), case.rows.labels)
    in_graph = tf.function(lambda raw: task.encode_in_graph(tf, raw))(tf.constant(case.cells))
    assert in_graph.dtype in (tf.int64, tf.float32)
    np.testing.assert_array_equal(in_graph, case.rows.labels)


def test_the_tally_gives_the_declared_metrics_in_any_batches(case):
    tally, (expected, _) = case.task.tally(), case.expected()
    for places in np.array_split(np.arange(ROWS), 7):
        tally.add(case.rows.take(places))
    assert tally.metrics() == pytest.approx(expected)
    assert list(tally.metrics()) == [
        name for name, metric in METRICS.items() if metric in metrics_of(case.spec.task)
    ]
    assert tally.objective(None) == pytest.approx(expected["loss"])
    assert not tally.verdict().beats_constant


def test_the_training_loss_is_the_reported_loss(case):
    task, rows = case.task, case.rows
    trained = task.loss(keras.ops, tf.constant(rows.labels), tf.constant(rows.scores, tf.float32))
    np.testing.assert_allclose(trained * task.loss_unit, task.row_losses(rows), rtol=1e-4)
    assert np.average(task.row_losses(rows), weights=WEIGHTS) == pytest.approx(case.expected()[0]["loss"])


def test_no_constant_is_better_than_the_base_scores(case):
    task, labels = case.task, case.rows.labels
    base = task.base_scores(np.bincount(labels) if case.spec.has_classes else np.empty(0))
    assert base.shape == (task.width,)

    def loss(scores):
        scores = task.label.mean + task.label.std * scores.reshape(task.score_shape)
        return task.row_losses(Scored.of(labels, np.array([scores] * ROWS))).mean()

    assert all(loss(base) < loss(base + way * step) for step in np.eye(task.width) for way in (-0.05, 0.05))


def test_predictions(case):
    found, (_, expected) = case.task.predictions(tf, tf.constant(case.rows.scores)), case.expected()
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        flat = values.ravel().tolist()
        assert found[name].numpy().ravel().tolist() == pytest.approx(flat)


def test_details_are_json_and_take_one_pass(case):
    rows = case.rows
    class_rows = np.bincount(rows.labels).tolist() if case.spec.has_classes else None
    details = case.task.details(
        iter([rows]), Split(rows=ROWS, class_rows=class_rows, shards=[]), case.expected()[0]
    )
    assert details and json.loads(json.dumps(details, allow_nan=False)) == details


def test_the_slopes_for_boosting_lead_down_the_loss(case):
    task, rows = case.task, case.rows
    scores = (rows.scores.reshape(ROWS, task.width) - task.label.mean) / task.label.std

    def losses(scores):
        in_units = scores.reshape(rows.scores.shape) * task.label.std + task.label.mean
        return task.row_losses(Scored(rows.labels, in_units, WEIGHTS)) / task.loss_unit

    slopes, curvatures = task.slopes(task.targets(rows.labels), scores)
    steps = 1e-4 * np.eye(task.width)
    measured = np.stack([(losses(scores + each) - losses(scores - each)) / 2e-4 for each in steps], axis=1)
    factor = np.abs(measured).sum() / np.abs(slopes).sum()  # boosting needs the loss only up to a factor
    np.testing.assert_allclose(slopes * factor, measured, atol=1e-4)
    assert (curvatures > 0).all() and (losses(scores - 0.1 * slopes / curvatures) < losses(scores)).all()
