"""A warm `auto` model's net answers as the published one did, although the transform has moved."""

import numpy as np
import pytest

from shardmill._trainer.blend import learner
from shardmill.store.records import TrainInfo
from tests.support.runs.nights import CITIES, FEATURES, answers, make_rows, night, write_rows

pytestmark = pytest.mark.training

SPEC = {
    "sources": [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")],
    "label": {"column": "amount", "task": "regression"},
    "model": {"type": "auto", "hidden": [16], "trees": {"rounds": 10}},
    "checks": {"drift": "off"},
    "gate": [],
}
# One tiny step leaves the warm weights as they are.
STILL = {"warm_start": True, "steps": 1, "learning_rate": 1e-9}
HOOKS = """
import tensorflow_transform as tft

def fn(inputs):
    return {
        "price": tft.scale_to_z_score(inputs["price"]),
        "city": tft.compute_and_apply_vocabulary(inputs["city"]),
    }
"""
SCHEMA = """
feature { name: "price" type: FLOAT shape { dim { size: 1 } } presence { min_fraction: 1 } }
feature { name: "city" type: BYTES shape { dim { size: 1 } } presence { min_fraction: 1 } }
"""


@pytest.fixture(autouse=True)
def net_alone(monkeypatch):
    monkeypatch.setattr(learner, "_SHARES", np.array([1.0]))


def run_on(folder, spec, train, seed=0, **options):
    write_rows(folder / "train.parquet", make_rows(500, seed, **options))
    write_rows(folder / "eval.parquet", make_rows(100, 9))
    return night(folder, SPEC | spec | {"train": train})


def assert_same_answers(first, second):
    rows = make_rows(200, 5)
    before, after = (answers(each.summary["model"], rows)["prediction"].ravel() for each in (first, second))
    assert before.std() > 3 and np.std(after - before) < 0.05 * before.std()
    assert abs(np.mean(after - before)) < 0.02 * before.std()
    assert second.artifacts["train"].info_as(TrainInfo).started_from == 1


def test_built_in_features_with_moved_ids_and_scales_and_a_new_one(tmp_path):
    first = run_on(tmp_path, {"features": FEATURES}, {"steps": 150, "learning_rate": 0.01})
    today = {"cities": ("Bern", *CITIES[::-1]), "words": ("new", "so-so", "猫", "bad", "Good"), "level": 52}
    second = run_on(tmp_path, {"features": {"share": "number", **FEATURES}}, STILL, 2, **today)
    assert_same_answers(first, second)
    assert "Continuing from version 1. These start fresh: the weights of share." in second.notes
    assert "The trees start afresh." in second.notes


def test_a_users_transform_and_a_default_model_that_stays_what_is_live(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schema.pbtxt").write_text(SCHEMA)
    spec = {"transform": {"preprocessing_fn": "hooks.py:fn", "schema": "schema.pbtxt"}, "model": {}}
    spec["dataset"] = {"layout": "rows"}
    first = run_on(tmp_path, spec, {"steps": 100})
    second = run_on(tmp_path, spec, STILL, 2, cities=CITIES[::-1], level=52)
    assert_same_answers(first, second)

    third = run_on(tmp_path, spec | {"model": {"type": "mlp"}}, STILL | {"learning_rate": 0.01, "steps": 100})
    assert "version 2 does not fit, because it is another type of model" in third.notes
    fourth = run_on(tmp_path, spec, STILL, 3)
    info = fourth.artifacts["train"].info_as(TrainInfo)
    assert (info.learner, info.started_from) == ("neural", 3)
    assert fourth.summary["metrics"] == pytest.approx(third.summary["metrics"], rel=1e-3)
