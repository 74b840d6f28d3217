"""A regression label far from 0 is learnt and served as precisely as the same label near 0."""

import json
import pickle
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tensorflow_transform as tft

import shardmill
from shardmill._beam_jobs.predict import predict
from shardmill._flows.cli import prediction
from shardmill._trainer.evaluate_stage import evaluate
from shardmill._trainer.neural.models import build_model
from shardmill._trainer.train_stage import open_inputs
from shardmill.features.fitted import Fitted
from shardmill.labels.registry import fit_label
from shardmill.spec.load import make_spec
from shardmill.statistics import Moments
from tests.support import ROOT
from tests.support.runs.building import build
from tests.support.runs.nights import answers, night

OFFSET, NOISE = 1e12, 0.1
JAX_PYTHON = ROOT / ".venv-jax/bin/python"
SPEC = {
    "name": "test",
    "sources": [{"path": "train*.parquet", "split": "train"}, {"path": "eval.parquet", "split": "eval"}],
    "label": {"column": "y", "task": "regression"},
    "features": {"x": "number", "shop": "category", "cost": "keep"},
    "model": {"type": "linear"},
    "train": {"epochs": 8, "learning_rate": 0.03},
    "report": {"slices": ["shop"]},
    "checks": {"drift": "off"},
}


def make_table(rows, seed, centre=0.0):
    random = np.random.default_rng(seed)
    x, shop = random.normal(centre, 1, rows), random.choice(["a", "b"], rows)
    y = OFFSET + 3 * x + random.normal(0, NOISE, rows)
    return pa.table({"x": x, "shop": shop, "cost": random.random(rows), "y": y})


EVAL = make_table(300, 1)


def rmse(predicted):
    return np.sqrt(np.mean((np.ravel(predicted) - EVAL["y"].to_numpy()) ** 2))


def write_data(folder):
    pq.write_table(make_table(1000, 0), folder / "train.parquet")
    pq.write_table(EVAL, folder / "eval.parquet")
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_data(tmp_path_factory.mktemp("offset"))
    run = night(folder, SPEC)
    run.folder, run.upstream = folder, (run.artifacts["analyze"], run.artifacts["materialize"])
    return run


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (2000, 10), (-73.98, 0.03), (1.7e9, 3e7), (1.7e9, 0)])
def test_an_ordinary_label_is_fitted_without_an_offset(tmp_path, mean, std):
    label = fit_label(make_spec(SPEC, tmp_path).label, {}, Moments(1, mean, std**2))
    assert "offset" not in label.model_dump_json() and label.mean == mean


@pytest.mark.parametrize("layout", ["blocks", "rows"])
def test_readers_give_the_exact_label_and_the_trainer_a_centred_one(tmp_path, layout):
    run = build(write_data(tmp_path), SPEC | {"dataset": {"layout": layout}})
    data, labels = shardmill.Dataset.open(run.summary["dataset"]), EVAL["y"].to_numpy()
    (stored,), ((_, tensor),) = data.batches("eval"), shardmill.input_fn(data, "eval")
    np.testing.assert_array_equal(stored["label"], labels, strict=True)
    np.testing.assert_array_equal(tensor.numpy(), labels, strict=True)

    _, task, centred = open_inputs(run.artifacts["analyze"], run.artifacts["materialize"])
    (batch,), ((_, tensor),) = centred.batches("eval"), shardmill.input_fn(centred, "eval")
    train = make_table(1000, 0)["y"].to_numpy() - OFFSET
    expected = (labels - OFFSET - train.mean()) / train.std()
    np.testing.assert_allclose((batch["label"] - task.label.mean) / task.label.std, expected, atol=1e-4)
    np.testing.assert_array_equal(tensor.numpy(), batch["label"], strict=True)
    assert all(np.array_equal(batch[name], stored[name]) for name in SPEC["features"])
    assert [
        len(each["label"]) for each in centred.batches("eval", 4, start_step=74, worker=1, workers=2)
    ] == [2]

    if layout == "rows":
        features = tft.TFTransformOutput(run.summary["transform"]).transformed_feature_spec()
        (records,) = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{data._folder}/eval/*.tfrecord")).batch(300)
        np.testing.assert_array_equal(tf.io.parse_example(records, features)["label"], labels.astype("f4"))


@pytest.mark.training
def test_the_metrics_the_slices_and_the_export_have_the_error_of_the_noise(run):
    served = answers(run.summary["published_model"], EVAL.to_pylist())["prediction"]
    assert rmse(served) == pytest.approx(NOISE, rel=0.2)
    assert run.summary["metrics"]["rmse"] == pytest.approx(rmse(served), rel=1e-3)
    details = json.loads((run.artifacts["evaluate"].folder / "details.json").read_text())
    assert [each["metrics"]["rmse"] for each in details["slices"]["shop"]] == pytest.approx([NOISE] * 2, 0.3)
    np.testing.assert_allclose(details["fit"]["actual"], EVAL["y"], rtol=0, atol=1e-3)
    assert run.artifacts["evaluate"].info["against_constant"].split("gives ")[1].startswith(("2.", "3."))


@pytest.mark.training
def test_predict_writes_precise_predictions(run, monkeypatch, tmp_path):
    monkeypatch.setattr(prediction.Worker, "__call__", lambda _, __, *arguments: predict(*arguments))
    prediction.predict(run.spec, str(run.folder / "eval.parquet"), tmp_path / "out.parquet")
    predicted = pq.read_table(tmp_path / "out.parquet")["prediction"].to_numpy()
    assert rmse(predicted) == pytest.approx(run.summary["metrics"]["rmse"], rel=1e-3)


@pytest.mark.training
def test_the_keras_model_gives_the_label_itself(run):
    *_, data = open_inputs(*run.upstream)
    model = keras.saving.load_model(run.artifacts["train"].folder / "model.keras")
    (batch,) = data.batches("eval")
    predicted = model.predict({name: batch[name] for name in model.input}, verbose=0)
    assert rmse(predicted) == pytest.approx(run.summary["metrics"]["rmse"], rel=1e-3)


@pytest.mark.training
def test_the_gate_compares_precise_losses(run, tmp_path):
    folder = Path(shutil.copytree(run.folder, tmp_path / "project"))
    pq.write_table(make_table(1000, 2, centre=4), folder / "train-2.parquet")
    later = night(folder, SPEC | {"train": {"steps": 1, "learning_rate": 1e-9}})
    assert "where the published version 1 has" in later.refusal
    assert later.summary["published_metrics"] == pytest.approx(run.summary["metrics"], rel=1e-3)


@pytest.mark.training
def test_a_users_output_that_cannot_be_negative_is_still_the_label_itself(run):
    (run.folder / "model.py").write_text(
        "import keras\n\ndef build(inputs, info):\n"
        "    return keras.layers.Dense(1, 'relu', kernel_initializer='ones')(inputs['x'][:, None])\n"
    )
    spec = make_spec(SPEC | {"model": {"build": "model.py:build"}}, run.folder)
    fitted = Fitted.load(run.upstream[0].folder)
    fitted = fitted.model_copy(update={"label": fitted.label.model_copy(update={"offset": 100.0})})
    assert build_model(spec, fitted)({"x": np.float32([103])}).numpy().tolist() == [[3]]


@pytest.mark.training
@pytest.mark.skipif(not JAX_PYTHON.exists(), reason="`make test` builds .venv-jax")
def test_jax_learns_it_as_well(run, tmp_path):
    spec = make_spec(SPEC | {"train": SPEC["train"] | {"backend": "jax"}, "report": {}}, run.folder)
    trained, evaluated = (run.store.slot(kind, {"backend": "jax"}) for kind in ("train", "evaluate"))
    (jobs := tmp_path / "jobs").write_bytes(pickle.dumps({"offset": [(spec, trained, *run.upstream)]}))
    script = ROOT / "tests/support/models/on_jax.py"
    subprocess.run(["env", "KERAS_BACKEND=jax", JAX_PYTHON, script, jobs], check=True)
    assert trained.find().info["history"][-1]["rmse"] == pytest.approx(NOISE, rel=0.2)
    evaluate(spec, evaluated, *run.upstream, trained.find(), ())
    served = answers(evaluated.folder / "model", EVAL.to_pylist())["prediction"]
    assert rmse(served) == pytest.approx(NOISE, rel=0.2)
