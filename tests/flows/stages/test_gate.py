"""The candidate against the published model, on the same rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from shardmill._flows.stages.gate import check_gate
from shardmill.errors import GateError
from shardmill.serving.publishing import Compared
from shardmill.serving.served import Served
from shardmill.spec.label import LabelSpec
from shardmill.spec.load import make_spec
from shardmill.store.records import EvaluationInfo
from tests.support.runs.building import status
from tests.support.runs.nights import CITIES, FEATURES, answers, make_rows, night, write_rows

SPEC = {
    "sources": [{"path": "*.parquet"}],
    "split": {"by": "when", "eval": "12h"},
    "label": {"column": "amount", "above": 55, "weight": "share"},
    "features": FEATURES,
    "model": {"type": "linear"},
    "train": {"epochs": 3},
    "checks": {"drift": "off"},
}
SMALL = {**SPEC, "features": {"price": "number", "city": "category"}}
TODAY = make_rows(600, 1, CITIES[::-1], ("so-so", "new", "bad", "猫"), level=54, day=1)
EVAL = [row for row in TODAY if row["when"] > max(each["when"] for each in TODAY) - 12 * 3600]


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    write_rows(folder / "0.parquet", make_rows(900, 0))
    run = night(folder, SPEC)
    assert run.refusal is None and "published_metrics" not in run.summary
    return folder


@pytest.fixture
def folder(yesterday, tmp_path):
    folder = Path(shutil.copytree(yesterday, tmp_path / "project"))
    write_rows(folder / "1.parquet", TODAY)
    return folder


def version(folder, number):
    return folder / f".shardmill/specs/test/models/{number}"


def measured(model, rows):
    labels, weights = [row["amount"] > 55 for row in rows], [row["share"] for row in rows]
    probability = answers(model, rows)["probability"].astype(np.float64)
    return {
        "loss": log_loss(labels, probability, sample_weight=weights),
        "auc": roc_auc_score(labels, probability, sample_weight=weights),
    }


def assert_measured(metrics, model, rows):
    expected = measured(model, rows)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.training
def test_the_live_model_is_scored_on_todays_rows_with_every_type_of_feature(folder):
    spec = SPEC | {"gate": [{"metric": "auc", "max_worse": 0.05}]}
    run = night(folder, spec)
    assert run.refusal is None and run.calls.count("ingest") == 1
    assert_measured(run.summary["published_metrics"], version(folder, 1), EVAL)
    record = json.loads((version(folder, 2) / "assets.extra/version.json").read_text())
    assert record["comparison"]["metrics"] == pytest.approx(run.summary["metrics"], rel=1e-5)
    assert record["comparison"]["rows"] == len(EVAL)
    right = [
        np.abs(answers(version(folder, number), EVAL)["probability"] - [row["amount"] <= 55 for row in EVAL])
        for number in (2, 1)
    ]
    extra, weights = np.log(right[1] / right[0]), np.array([row["share"] for row in EVAL])
    error = np.linalg.norm(weights * (extra - np.average(extra, weights=weights))) / weights.sum()
    assert record["comparison"]["loss_by_chance"] == pytest.approx(2.58 * error, rel=1e-3)

    again = night(folder, spec)
    assert (again.ran, again.calls) == ([], [])
    assert again.summary["published_metrics"] == run.summary["published_metrics"]


@pytest.mark.training
def test_shuffled_labels_are_refused_again_and_again_and_dropped_features_come_from_the_sources(folder):
    shuffled = make_rows(3000, 2)
    for row, amount in zip(shuffled, np.random.default_rng(0).permutation(3000), strict=True):
        row["amount"] = float(amount) / 27
    write_rows(folder / "0.parquet", shuffled)
    today = [{**row, "price": str(row["price"])} for row in TODAY]
    for row in today:
        row["amount"] = (
            row["amount"] if row["when"] >= min(each["when"] for each in EVAL) else row["share"] * 18
        )
    unreadable = next(row for row in today if row["when"] == EVAL[0]["when"])
    unreadable["price"] = "free"
    write_rows(folder / "1.parquet", today)
    spec = SPEC | {"features": {"price": {"type": "category", "top_k": 3}, "grid": FEATURES["grid"]}}
    pointer = (folder / ".shardmill/specs/test/published.json").read_bytes()

    run = night(folder, spec)
    ours, theirs = run.summary["metrics"]["loss"], run.summary["published_metrics"]["loss"]
    assert "does not beat a constant" in run.refusal and f"version 1 has {theirs:.5g}" in run.refusal
    assert ours > theirs and "cannot read 1 eval row" in run.notes
    assert_measured(run.summary["published_metrics"], version(folder, 1), EVAL[1:])
    assert run.summary["published_model"] == str(version(folder, 1)) and not version(folder, 2).exists()
    assert (folder / ".shardmill/specs/test/published.json").read_bytes() == pointer

    assert status(run.spec)["stages"]["publish"]["reasons"] == ["the model fails the gate"]
    again = night(folder, spec)
    assert (again.calls, again.refusal) == ([], run.refusal)


@pytest.mark.training
def test_a_column_that_is_gone_fails_max_worse_and_only_warns_by_default(folder):
    write_rows(folder / "1.parquet", [{key: row[key] for key in row if key != "tags"} for row in TODAY])
    run = night(folder, SMALL | {"gate": {"metric": "loss", "max_worse": 9}})
    assert "`max_worse` cannot be checked" in run.refusal and "1.parquet has no column 'tags'" in run.refusal
    run = night(folder, SMALL)
    assert run.ran == ["publish"] and "cannot be compared with version 1" in run.notes
    assert "published_metrics" not in run.summary
    assert night(folder, SMALL | {"gate": {"metric": "loss", "max_worse": 9}}).refusal is None


HOOK = """
import tensorflow_transform as tft

def fn(inputs):
    return {
        "price": tft.scale_to_z_score(inputs["price"]),
        "tags": tft.compute_and_apply_vocabulary(inputs["tags"]),
        "grade": inputs["band"],
    }
"""
SCHEMA = """
feature { name: "price" type: FLOAT shape { dim { size: 1 } } presence { min_fraction: 1 } }
feature { name: "band" type: BYTES shape { dim { size: 1 } } presence { min_fraction: 1 } }
feature { name: "tags" type: BYTES value_count { max: 9 } }
"""


@pytest.mark.training
def test_a_preprocessing_fn_whose_label_gains_a_class(tmp_path):
    (tmp_path / "hook.py").write_text(HOOK)
    (tmp_path / "schema.pbtxt").write_text(SCHEMA)
    spec = SPEC | {
        "features": {},
        "transform": {"preprocessing_fn": "hook.py:fn", "schema": "schema.pbtxt"},
        "label": {"column": "grade", "task": "multiclass"},
        "gate": [],
    }
    write_rows(tmp_path / "0.parquet", make_rows(600, 0))
    night(tmp_path, spec)
    today = [{**row, "band": "extreme"} if row["amount"] > 78 else row for row in TODAY]
    write_rows(tmp_path / "1.parquet", today)
    run = night(tmp_path, spec | {"report": {"slices": ["grade", "tags", "nothing"]}})

    rows = [row for row in today if row["when"] >= min(each["when"] for each in EVAL)]
    answer, bands = answers(version(tmp_path, 1), rows), [row["band"] for row in rows]
    chances = [
        dict(zip(("high", "low", "middle"), each, strict=True)).get(band, 1e-7)
        for band, each in zip(bands, answer["probability"], strict=True)
    ]
    expected = {
        "loss": -np.log(chances).mean(),
        "accuracy": accuracy_score(bands, answer["prediction"].astype(str)),
    }
    assert "extreme" in bands and "does not know the classes 'extreme'" in run.notes
    assert run.summary["published_metrics"] == pytest.approx(expected, rel=1e-4)

    slices = json.loads((run.artifacts["evaluate"].folder / "details.json").read_text())["slices"]
    assert {each["value"]: each["rows"] for each in slices["grade"]} == {
        each: bands.count(each) for each in bands
    }
    assert list(slices) == ["grade", "tags"] and "no input or output 'nothing'" in run.notes


def refusal(gate, ours, theirs, by_chance=0.0):
    spec = make_spec({"name": "test", **SPEC, "gate": gate}, Path())
    evaluated = EvaluationInfo(metrics=ours, beats_constant=True, against_constant="")
    scores = {"metrics": ours, "published_metrics": theirs or {}, "loss_by_chance": by_chance}
    comparison = Compared(version=7, model="live", rows=100, **scores)
    try:
        check_gate(spec, evaluated, comparison if theirs else None)
    except GateError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("metric", "ours", "passes"),
    [
        ("auc", 0.95, True),
        ("auc", 0.79, True),
        ("auc", 0.78, False),
        ("loss", 0.1, True),
        ("loss", 0.82, False),
    ],
)
def test_max_worse_knows_each_metrics_direction(metric, ours, passes):
    gate = {"metric": metric, "max_worse": 0.01}
    text = refusal(gate, {metric: ours}, {metric: 0.8})
    assert text is None if passes else f"{metric} is {ours}, where the published version 7 has 0.8" in text
    assert refusal(gate, {metric: ours}, None) is None


@pytest.mark.parametrize(
    ("loss", "by_chance", "passes"), [(0.509, 0, True), (0.6, 0.11, True), (0.52, 0.015, False)]
)
def test_the_default_allows_chance_or_two_percent_and_rules_replace_it(loss, by_chance, passes):
    assert (refusal(None, {"loss": loss}, {"loss": 0.5}, by_chance) is None) == passes
    assert refusal([], {"loss": loss}, {"loss": 0.5}) is None
    assert refusal({"metric": "loss", "max": 1}, {"loss": loss}, {"loss": 0.5}) is None


@pytest.mark.parametrize(
    ("label", "classes", "words"),
    [
        ({"column": "y", "task": "binary", "weight": "w"}, "ab", None),
        ({"column": "z", "task": "binary"}, "ab", "the label is now 'z'"),
        ({"column": "y", "task": "multiclass"}, "abc", "the task is now multiclass"),
        ({"column": "y", "positive": "a"}, "ab", "`label.positive` has changed"),
        ({"column": "y", "above": 0}, "ab", "`label.above` has changed"),
        ({"column": "y", "task": "binary"}, "ac", "they are now 'a', 'c'"),
    ],
)
def test_a_model_of_another_label_is_not_compared(label, classes, words):
    served = Served(features={}, label=LabelSpec(column="y", task="binary"), classes=("a", "b"))
    reason = served.other_question(LabelSpec.model_validate(label), classes)
    assert words in reason if words else reason is None
