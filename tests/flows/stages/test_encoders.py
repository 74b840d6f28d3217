"""Features with an `encoder`, from the sources to the shards, the export, the gate and a warm start."""

import pickle
import shutil
import subprocess
import sys

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import shardmill
from shardmill._flows.cli.prediction import predict
from shardmill._flows.workers.worker import call_by_name
from shardmill._trainer.neural.warm_start.input_changes import feature_changes
from shardmill.encoders.vectors import BLOCK_ROWS
from shardmill.features.fitted import Fitted
from shardmill.spec.load import make_spec
from tests.support.data.samples import FILES, encoded, picture
from tests.support.models.encoders import RESNET, TINY_WIDTH, loaded, write_tiny_bert
from tests.support.runs.building import build, status
from tests.support.runs.nights import answers, make_rows, night, write_rows

REMARK = {"type": "text", "encoder": "tiny"}
SPEC = {
    "sources": [{"path": f"{split}*.parquet", "split": split} for split in ("train", "eval")],
    "label": {"column": "amount", "above": 55},
    "features": {"remark": REMARK, "price": "number"},
    "model": {"type": "linear"},
    "train": {"epochs": 1},
    "checks": {"drift": "off"},
    "gate": [],
}
TRAIN, EVAL = make_rows(60, 0), make_rows(len(FILES), 1)
SERVER = """
import pickle, sys
sys.modules.update(dict.fromkeys(["shardmill", "safetensors", "huggingface_hub", "tensorflow_transform"]))
import tensorflow as tf

folder, request = pickle.load(sys.stdin.buffer)
model = tf.saved_model.load(folder)
outputs = model.signatures["serving_default"](**{key: tf.constant(each) for key, each in request.items()})
pickle.dump(outputs["probability"].numpy(), sys.stdout.buffer)
"""


@pytest.fixture
def folder(tmp_path):
    write_tiny_bert(tmp_path / "tiny")
    write_rows(tmp_path / "train.parquet", TRAIN)
    write_rows(tmp_path / "eval.parquet", EVAL)
    return tmp_path


def columns(run, split):
    (batch,) = shardmill.Dataset.open(run.summary["dataset"]).batches(split, batch_size=10_000)
    return batch


def test_each_row_is_encoded_once_until_the_weights_change(folder):
    def encoded_partitions(spec):
        counts = []

        def execute(function, *arguments):
            if function.endswith(":encode"):
                counts.append(len(arguments[-1]))
            call_by_name(function, *arguments)

        return build(folder, spec, execute=execute), sum(counts)

    first, count = encoded_partitions(SPEC)
    vectors, expected = (
        columns(first, "eval")["remark"],
        loaded(folder, **REMARK)([each["remark"] for each in EVAL]),
    )
    assert count == 2 and (vectors.dtype, vectors.shape) == (np.float32, (len(EVAL), TINY_WIDTH))
    np.testing.assert_allclose(vectors, expected, atol=1e-5)

    shutil.move(folder / "tiny", folder / "moved")
    moved = SPEC | {"features": {"remark": REMARK | {"encoder": "moved"}, "price": "number"}}
    assert not any(each.ran for each in build(folder, moved).results.values())

    write_rows(folder / "train-2.parquet", make_rows(20, 2))
    refitted, count = encoded_partitions(moved)
    assert count == 1 and refitted.summary["dataset"] != first.summary["dataset"]

    write_tiny_bert(folder / "moved", seed=1)
    kept = moved | {"transform": {"refit": "never"}}
    assert (
        "encoders.remark changed"
        in status(make_spec({"name": "test", **kept}, folder))["stages"]["analyze"]["reasons"]
    )
    changed, count = encoded_partitions(kept)
    assert count == 3 and not np.allclose(columns(changed, "eval")["remark"], vectors, atol=0.01)

    def carried(old, new):
        before, after = (each.artifacts["analyze"].folder for each in (old, new))
        return feature_changes(Fitted.load(before), before, Fitted.load(after), after)

    assert not carried(first, refitted)["remark"].rescales
    assert set(carried(refitted, changed)) == {"price"}


@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.server)])
def test_vectors_stay_with_their_rows_across_blocks_and_shards(folder, request, in_bucket):
    texts = [f"Row {number}" for number in range(2 * BLOCK_ROWS + 7)]
    pq.write_table(pa.table({"remark": texts}), folder / "many.parquet")
    spec = {
        "store": request.getfixturevalue("s3").new_folder() if in_bucket else "store",
        "sources": {"path": "many.parquet", "split": "eval"},
        "features": {"remark": REMARK, "text": {"type": "keep", "column": "remark"}},
        "dataset": {"shards_per_partition": 3},
    }
    spec["sources"] = [spec["sources"], {"path": "train.parquet", "split": "train"}]
    rows = columns(build(folder, spec), "eval")
    assert list(rows["text"]) == texts
    np.testing.assert_allclose(rows["remark"], loaded(folder, **REMARK)(texts), atol=1e-5)


@pytest.mark.training
def test_the_export_and_predict_give_the_trained_models_answers_from_raw_text_and_images(folder, published):
    pixels = np.array(picture(32, 32))
    rows = [
        row
        | {
            "photo": file,
            "pixels": np.roll(pixels, n, axis=0).ravel().tolist(),
            "remark": row["remark"] + "É!\n",
        }
        for n, (row, file) in enumerate(zip(EVAL, FILES.values(), strict=True))
    ]
    for split in ("train", "eval"):
        write_rows(folder / f"{split}.parquet", rows)
    image = {"type": "image", "shape": [32, 32, 3], "encoder": published(RESNET)}
    features = {"remark": REMARK, "photo": image, "pixels": image}
    run = night(folder, SPEC | {"features": features, "report": {"slices": ["remark"]}})
    stored = columns(run, "eval")
    from_file = loaded(folder, **image)([encoded(picture(32, 32))])
    np.testing.assert_allclose(stored["pixels"][:1], from_file, atol=1e-4)
    model = keras.saving.load_model(run.artifacts["train"].folder / "model.keras")
    expected = expit(np.array(model({name: stored[name] for name in features}))[:, 0])
    assert expected.std() > 0.01

    shutil.rmtree(folder / "tiny")
    request = {name: [row[name] for row in rows] for name in features}
    request["pixels"] = np.array(request["pixels"], np.uint8).reshape(-1, 32, 32, 3)
    sent = pickle.dumps((run.summary["published_model"], request))
    served = subprocess.run([sys.executable, "-c", SERVER], input=sent, stdout=subprocess.PIPE, check=True)
    np.testing.assert_allclose(pickle.loads(served.stdout), expected, atol=1e-4)
    predict(run.spec, str(folder / "eval.parquet"), folder / "scores.parquet")
    np.testing.assert_allclose(pq.read_table(folder / "scores.parquet")["probability"], expected, atol=1e-4)


@pytest.mark.training
def test_the_gate_compares_models_with_and_without_an_encoder_and_a_warm_start_tells_them_apart(folder):
    warm = SPEC | {"train": {"epochs": 1, "warm_start": True}}
    plain = warm | {"features": {"remark": "text", "price": "number"}}
    live = night(folder, plain).summary["published_model"]
    for spec in (warm, plain):
        run = night(folder, spec | {"gate": [{"metric": "loss", "max_worse": 100}]})
        scores = answers(live, EVAL)["probability"].astype(np.float64)
        expected = log_loss([row["amount"] > 55 for row in EVAL], scores)
        assert run.summary["published_metrics"]["loss"] == pytest.approx(expected, rel=1e-4)
        assert run.summary["published_model"] != live
        if spec is warm:
            assert "start fresh: the weights of remark" in run.notes
        live = run.summary["published_model"]
