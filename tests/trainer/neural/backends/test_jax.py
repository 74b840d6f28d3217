"""Training on JAX, in the environment without TensorFlow that `make test` builds."""

import json
import os
import pickle
import subprocess

import numpy as np
import pytest

from shardmill._trainer.evaluate_stage import evaluate
from shardmill._trainer.neural.checkpoints import read_arrays
from shardmill.spec.load import make_spec
from tests.support import ROOT
from tests.support.models import row_models
from tests.support.models.recorded_models import spec_of, write_project
from tests.support.runs.building import build
from tests.support.runs.commands import shardmill
from tests.support.runs.nights import CITIES, FEATURES, answers, make_rows, night, write_rows
from tests.support.waiting import listening

BIN = ROOT / ".venv-jax/bin"
pytestmark = [
    pytest.mark.training,
    pytest.mark.skipif(not BIN.is_dir(), reason="`make test` builds .venv-jax"),
]

# They start from zeros and have no dropout, so both backends must take the very same steps.
MODELS = """
import keras
from keras import layers

def dense(inputs, info, activation=None, **options):
    x = layers.BatchNormalization(momentum=0.5)(inputs["x"][:, None])
    return layers.Dense(info.outputs, activation, kernel_initializer="zeros", **options)(x)

def sigmoid(inputs, info):
    return layers.Flatten()(dense(inputs, info, "sigmoid", kernel_regularizer="l2"))

def softmax(inputs, info):
    return layers.Softmax()(dense(inputs, info))

def relu(inputs, info):
    return dense(inputs, info, "relu", bias_initializer="ones")

def two_rows(inputs, info):
    return layers.Lambda(lambda each: each[:2], output_shape=(1,))(dense(inputs, info))

def huge(inputs, info):
    wide = keras.ops.tile(inputs["x"][:, None, None], [1, 2**16, 2**16])
    return layers.Dense(1)(keras.ops.sort(wide + keras.ops.arange(2**16, dtype="float32"))[:, 0, :1])
"""
LABELS = {
    "sigmoid": {"column": "y", "task": "binary", "weight": "w"},
    "softmax": {"column": "shop", "task": "multiclass"},
    "relu": {"column": "w", "task": "regression"},
}


def run_on_jax(script, argument):
    done = subprocess.run(
        [BIN / "python", "-P", ROOT / "tests/support/models" / script, argument],
        env=os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def same_on_both(name):
    weights = {} if name == "relu" else {"class_weight": "balanced"}
    spec = spec_of(name, batch_size=64, steps=None, epochs=3, **weights)
    return spec | {"label": LABELS[name], "features": {"x": "number"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("jax"))
    (folder / "models.py").write_text(MODELS)
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    """By name, the notes of a run on JAX and the arguments that the stage had."""

    def job(spec, place, **train):
        run = build(folder, spec)
        spec = make_spec(spec | {"train": spec["train"] | {"backend": "jax", **train}}, folder)
        slot = run.store.slot("train", {"test": place})
        return spec, slot, run.artifacts["analyze"], run.artifacts["materialize"]

    binary = same_on_both("sigmoid")
    dropping = binary | {"model": {"hidden": [8], "dropout": 0.4}}
    jobs = {name: [job(same_on_both(name), name)] for name in LABELS} | {
        "unbroken": [job(dropping, "unbroken", profile=True)],
        "broken": [job(dropping, "broken"), 10],
        "resumed": [job(dropping, "broken")],
        "float16": [job(binary, "float16", precision="mixed_float16")],
        "huge": [job(binary | {"model": {"build": "models.py:huge"}}, "huge", batch_size=256)],
        "two_rows": [job(binary | {"model": {"build": "models.py:two_rows"}}, "two_rows")],
        "unread": [job(same_on_both("softmax"), "unread"), None, OSError("bad disk")],
        "gpu": [job(binary, "gpu", device="gpu")],
    }
    (path := folder / "jobs.pickle").write_bytes(pickle.dumps(jobs))
    run_on_jax("on_jax.py", path)
    return {name: (notes, jobs[name][0]) for name, notes in pickle.loads(path.read_bytes()).items()}


def trained(runs, name):
    notes, (_, slot, *_) = runs[name]
    assert slot.find(), notes
    return slot.find()


@pytest.mark.parametrize("name", LABELS)
def test_a_users_model_trains_as_on_tensorflow(folder, runs, name):
    expected = build(folder, same_on_both(name), "train").artifacts["train"].info["history"]
    for found, wanted in zip(trained(runs, name).info["history"], expected, strict=True):
        for key in ("step", "train_loss", "loss"):
            assert found[key] == pytest.approx(wanted[key], rel=1e-3)


def test_large_tables_are_updated_by_row_as_on_tensorflow(tmp_path):
    data = row_models.write_dataset(tmp_path)
    run_on_jax("row_models.py", tmp_path)
    results = pickle.loads((tmp_path / "weights.pickle").read_bytes())
    for name, (network, settings) in row_models.CASES.items():
        (tables, found), expected = results[name], row_models.train(data, network, **settings).after
        assert tables == (name != "unsafe"), name
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3 if name == "half" else 2e-5, err_msg=name)


def test_a_resumed_run_ends_with_the_same_weights(runs):
    assert "Resuming at step 10 of 18." in runs["resumed"][0]
    unbroken, resumed = trained(runs, "unbroken"), trained(runs, "resumed")
    assert resumed.info["history"] == unbroken.info["history"]
    np.testing.assert_equal(*(read_arrays(each.folder / "variables.npz") for each in (resumed, unbroken)))
    assert list(unbroken.folder.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_float16_is_near_float32(runs):
    half, full = (trained(runs, name).info["history"][-1]["loss"] for name in ("float16", "sigmoid"))
    assert half != full and half == pytest.approx(full, rel=0.1)


def test_failures_are_explained(runs):
    assert "Training ran out of memory with batches of 256 rows" in runs["huge"][0]
    assert "JAX finds no GPU" in runs["gpu"][0]


def test_the_hook_is_named_for_its_models_fault_and_not_for_the_readers(runs):
    assert "models.py:two_rows failed" in runs["two_rows"][0]
    assert runs["unread"][0].endswith("\nOSError: bad disk")


def test_evaluate_warns_of_a_model_that_differs_on_tensorflow(runs):
    spec, slot, analyzed, dataset = runs["sigmoid"][1]
    weights = trained(runs, "sigmoid")
    for epoch in weights.info["history"]:
        epoch["loss"] *= 2
    with listening() as notes:
        evaluate(spec, type(slot)(slot.root, "evaluate", {}), analyzed, dataset, weights, [])
    assert "may compute something else on TensorFlow" in notes[0]


def test_the_command_trains_cold_and_warm_and_the_flow_exports(tmp_path):
    for heavy in ("tensorflow", "apache_beam", "prefect"):
        assert not list(BIN.parent.glob(f"lib/*/site-packages/{heavy}"))
    spec = {
        "name": "test",
        "sources": [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")],
        "features": FEATURES,
        "label": {"column": "amount", "task": "regression"},
        "model": {"type": "mlp"},
        "train": {"backend": "jax", "warm_start": True, "epochs": 8},
        "checks": {"drift": "off"},
        "gate": [],
    }

    def train_there(spec):
        build(tmp_path, spec)
        (tmp_path / "spec.yaml").write_text(json.dumps(spec))
        done = shardmill(tmp_path, "train", "spec.yaml", program=BIN / "shardmill")
        assert done.returncode == 0, done.stderr
        run = night(tmp_path, spec)
        assert "train" not in run.ran and "something else" not in run.notes
        return run

    rows = make_rows(100, 1)
    write_rows(tmp_path / "train.parquet", make_rows(512, 0))
    write_rows(tmp_path / "eval.parquet", rows)
    first = train_there(spec)
    best = min(epoch["loss"] for epoch in first.artifacts["train"].info["history"])
    amounts, predicted = np.array([row["amount"] for row in rows]), answers(first.summary["model"], rows)
    assert np.mean((predicted["prediction"] - amounts) ** 2) == pytest.approx(best, rel=1e-3)
    assert best < 0.5 * amounts.var()

    # The cities' ids move, and one tiny step leaves the warm weights as they are.
    write_rows(tmp_path / "train.parquet", make_rows(512, 2, cities=CITIES[::-1]))
    second = train_there(
        spec | {"train": spec["train"] | {"epochs": None, "steps": 1, "learning_rate": 1e-9}}
    )
    assert second.artifacts["train"].info["started_from"] == 1
    assert second.summary["metrics"]["loss"] == pytest.approx(best, rel=1e-2)
