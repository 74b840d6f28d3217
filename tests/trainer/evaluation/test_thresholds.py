"""`label.threshold` and the metrics of classes, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import shardmill
from shardmill.errors import SpecError
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.registry import task_of
from shardmill.labels.tally import Scored
from shardmill.spec.label import Target
from shardmill.spec.load import make_spec
from tests.support.runs.commands import write_part
from tests.support.runs.nights import night
from tests.support.waiting import listening

BINARY = task_of(FittedLabel(task="binary", classes=("no", "yes")))
SPEC = {
    "name": "test",
    "sources": [{"path": f"{split}.csv", "split": split} for split in ("train", "eval")],
    "features": {"price": "number"},
    "model": {"type": "linear"},
    "train": {"epochs": 3, "batch_size": 32, "learning_rate": 0.1},
}
LABEL = {"column": "bought", "task": "binary"}


def measured(task, rows):
    (tally := task.tally()).add(rows)
    return tally


@pytest.mark.parametrize("seed", range(3))
def test_the_chosen_threshold_is_the_best_that_meets_its_target(seed):
    random = np.random.default_rng(seed)
    labels, weights = (random.random(500) < 0.2).astype(int), random.uniform(0, 2, 500)
    rows = Scored.of(labels, (random.normal(size=500) + 2 * labels - 2).round(1), weights)
    precision, recall, _ = (
        each[:-1] for each in metrics.precision_recall_curve(labels, rows.scores, sample_weight=weights)
    )
    for wanted, name, best in (
        ("best_f1", "f1", np.nanmax(2 * precision * recall / (precision + recall))),
        (Target(precision=0.8), "recall", recall[precision >= 0.8].max()),
        (Target(recall=0.9), "precision", precision[recall >= 0.9].max()),
        (
            0.3,
            "recall",
            metrics.recall_score(labels, 1 / (1 + np.exp(-rows.scores)) > 0.3, sample_weight=weights),
        ),
    ):
        assert measured(BINARY.at_threshold(wanted, [rows]), rows).metrics()[name] == pytest.approx(best)


def test_a_target_out_of_reach_warns():
    rows = Scored.of(np.array([0, 1, 0, 0]), np.array([3, 2, 1, 0]))
    with listening() as notes:
        task = BINARY.at_threshold(Target(precision=0.9), [rows])
        assert BINARY.at_threshold("best_f1", [rows.take(slice(1))]).threshold == 0.5
    assert measured(task, rows).metrics()["precision"] == 0.5
    assert "The best one gives 0.5" in notes[0] and "all of one class" in notes[1]


def test_each_class_has_its_own_figures():
    random = np.random.default_rng(0)
    rows = Scored.of(random.integers(3, size=200), random.normal(size=(200, 4)), random.random(200))
    found = measured(task_of(FittedLabel(task="multiclass", classes=tuple("abcd"))), rows).by_class()
    options = {"sample_weight": rows.weights, "zero_division": 0}
    expected = metrics.precision_recall_fscore_support(rows.labels, rows.scores.argmax(axis=1), **options)[:3]
    np.testing.assert_allclose(pd.DataFrame(found).loc[["precision", "recall", "f1"]], expected)
    assert sum(each["rows"] for each in found.values()) == 200


@pytest.mark.parametrize(
    "keys", [{"threshold": 1}, {"threshold": {}}, {"threshold": 0.3, "task": "multiclass"}]
)
def test_a_threshold_that_means_nothing_is_refused(tmp_path, keys):
    with pytest.raises(SpecError, match="between 0 and 1|needs `task: binary`"):
        make_spec(SPEC | {"label": LABEL | keys}, tmp_path)


@pytest.mark.training
def test_a_new_threshold_is_exported_gated_and_published_without_training_again(tmp_path):
    write_part(tmp_path / "train.csv", 0)
    write_part(tmp_path / "eval.csv", 1)
    first = night(tmp_path, SPEC | {"label": LABEL})
    gate = [{"metric": "precision", "min": 0.97}]
    second = night(tmp_path, SPEC | {"label": LABEL | {"threshold": {"precision": 0.97}}, "gate": gate})
    summary, rows = second.summary, pd.read_csv(tmp_path / "eval.csv")
    assert second.ran == ["evaluate", "publish"] and summary["published_model"].endswith("/2")
    assert first.summary["threshold"] == 0.5 < summary["threshold"]
    assert summary["published_metrics"]["precision"] == pytest.approx(first.summary["metrics"]["precision"])
    scores = shardmill.load(summary["published_model"]).predict(rows)
    assert list(scores["prediction"] == "yes") == list(scores["probability"] > summary["threshold"])
    expected = metrics.precision_recall_fscore_support(rows["bought"], scores["prediction"], labels=["yes"])
    assert [summary["metrics"][name] for name in ("precision", "recall", "f1")] == pytest.approx(
        np.ravel(expected[:3])
    )
    assert "precision is" in night(tmp_path, SPEC | {"label": LABEL, "gate": gate}).refusal
