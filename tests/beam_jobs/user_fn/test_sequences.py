"""A TFX module over SequenceExamples, from its records to its scores, in a folder with an awkward name."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import shardmill
from shardmill._beam_jobs.predict import predict
from shardmill._flows.cli import prediction
from shardmill.storage.files import plainly_named
from tests.support.data.tf_examples import feature, write_examples
from tests.support.runs.building import build
from tests.support.waiting import listening

pytestmark = pytest.mark.training

SCHEMA = """
feature { name: "bought" type: INT shape { dim { size: 1 } } not_in_environment: "SERVING" }
feature { name: "shelf" type: INT int_domain { min: 0 max: 9 } }
feature { name: "stay" type: FLOAT }
sparse_feature { name: "stays" index_feature { name: "shelf" } value_feature { name: "stay" } }
feature { name: "##SEQUENCE##" type: STRUCT struct_domain { feature { name: "seen" type: BYTES } } }
default_environment: ["TRAINING", "SERVING"]
"""
MODULE = """
import keras_tuner
import tensorflow as tf
import tensorflow_transform as tft
from tfx import v1 as tfx
from tfx.components.trainer.fn_args_utils import FnArgs

def _steps(seen: tfx.types.Ragged) -> tf.estimator.Tensor:
    return tf.cast(seen.row_lengths(), tf.float32)

def preprocessing_fn(inputs, custom_config):
    seen = inputs["##SEQUENCE##.seen"]
    return {
        "seen": tft.compute_and_apply_vocabulary(seen, top_k=custom_config.get("top_k", 9)),
        "steps": _steps(seen),
        "stays": inputs["stays"],
        "bought_xf": inputs["bought"],
    }

def tuner_fn(arguments: FnArgs) -> tfx.components.TunerFnResult:
    return keras_tuner.RandomSearch()
"""
SPEC = {
    "sources": [{"path": f"{split}.tfrecord", "split": split} for split in ("train", "eval")],
    "label": {"column": "bought_xf", "task": "binary"},
    "transform": {"preprocessing_fn": "shop.py:preprocessing_fn", "schema": "schema.pbtxt"},
    "model": {"type": "linear"},
    "train": {"epochs": 1, "warm_start": True},
    "gate": [],
}
VISITS = [[["pen", "ink"], [], ["pen"]], [], [["pen", "ink", "pad"]]]


def write_visits(folder, name, count):
    records = []
    for row in range(count):
        context = {"bought": row % 2, "shelf": [row % 10], "stay": [row / 8]}
        records.append(
            tf.train.SequenceExample(
                context={"feature": {key: feature(each) for key, each in context.items()}},
                feature_lists={"feature_list": {"seen": {"feature": list(map(feature, VISITS[row % 3]))}}},
            )
        )
    write_examples(folder, records, name)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("shop") / "año [2024] 100%s #1 'a' \"b\" *?\\").mkdir()
    (folder / "shop.py").write_text(MODULE)
    (folder / "schema.pbtxt").write_text(SCHEMA)
    write_visits(folder, "train.tfrecord", 30)
    write_visits(folder, "eval.tfrecord", 3)
    with listening() as notes:
        run = build(folder, SPEC, "publish")
    run.notes = "\n".join(notes)
    return run


def test_the_shards_hold_each_rows_steps_end_to_end_as_ids(run):
    data = shardmill.Dataset.open(run.summary["dataset"])
    (batch,) = data.batches("eval")
    seen = [row[mask].tolist() for row, mask in zip(batch["seen"], batch["seen_mask"], strict=True)]
    assert (seen, batch["steps"].tolist()) == ([[0, 1, 0], [], [0, 1, 2]], [3, 0, 1])
    assert {each.name: each.role for each in data._manifest.columns}["seen"] == "id"
    assert "without its imports from 'keras_tuner', 'tfx'" in run.notes
    assert "'stays' is stored as each row's values without their indices" in run.notes


def test_the_model_serves_the_steps_as_predict_reads_them(run, monkeypatch):
    monkeypatch.setattr(prediction.Worker, "__call__", lambda _, __, *arguments: predict(*arguments))
    folder = run.spec.folder
    prediction.predict(run.spec, str(folder / "eval.tfrecord"), folder / "scores.parquet")
    model = tf.saved_model.load(plainly_named(run.store.home / "models/1"))
    answer = model.signatures["serving_padded"](
        shelf=tf.constant([0, 1, 2], tf.float64),
        stay=tf.constant([0, 1 / 8, 2 / 8], tf.float64),
        sequence_seen_values=tf.constant([["pen", "ink", "pen"], ["", "", ""], ["pen", "ink", "pad"]]),
        sequence_seen_values_lengths=tf.constant([3, 0, 3], tf.int64),
        sequence_seen_sizes=tf.constant([[2, 0, 1], [0, 0, 0], [3, 0, 0]], tf.float64),
        sequence_seen_sizes_lengths=tf.constant([3, 0, 1], tf.int64),
    )
    scores = pq.read_table(folder / "scores.parquet")["probability"].to_numpy()
    np.testing.assert_allclose(answer["probability"], scores, atol=1e-6)
    assert len(set(scores)) == 3


def test_a_later_night_starts_from_the_model_and_is_compared_with_it(run):
    write_visits(run.spec.folder, "train.tfrecord", 36)
    with listening() as notes:
        later = build(run.spec.folder, SPEC, "publish")
    assert any(note.startswith("Continuing from version 1.") for note in notes)
    assert later.summary["published_metrics"]["loss"] == pytest.approx(
        run.summary["metrics"]["loss"], rel=1e-4
    )
