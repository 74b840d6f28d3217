"""The training loop: what it learns, when it stops, and how it resumes."""

import shutil

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import shardmill
from shardmill import progress
from shardmill._trainer.neural.checkpoints import read_arrays
from shardmill.errors import ShardmillError
from tests.support.runs.building import build

pytestmark = pytest.mark.training

SPEC = {
    "sources": [{"path": "rows.parquet"}],
    "split": {"eval": 0.2, "test": 0.1},
    "features": {"x": "number", "z": "number", "shop": "category"},
    "label": {"column": "y", "task": "binary"},
    "model": {"type": "mlp"},
}

MODELS = """
import keras
from keras import layers

def logits(inputs, info):
    shop = layers.Embedding(info.ids["shop"], 2)(inputs["shop"])
    joined = layers.Concatenate()([shop, layers.Reshape((1,))(inputs["x"])])
    return layers.Dense(info.outputs)(joined)

def sigmoid(inputs, info):
    output = layers.Flatten()(layers.Activation("sigmoid")(logits(inputs, info)))
    return keras.Model([inputs["shop"], inputs["x"]], output)

def penalised(inputs, info):
    dense = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(100.0))
    return dense(keras.ops.expand_dims(inputs["x"], -1))

class Custom(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, inputs):
        return self.dense(inputs["x"][:, None])

def subclass(inputs, info):
    return Custom()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("training"), np.random.default_rng(0)
    x, z, shop = random.normal(size=2000), random.normal(size=2000), random.integers(0, 40, 2000)
    y = random.random(2000) < expit(2 * x - z - 2)
    table = pa.table({"x": x, "z": z, "shop": shop, "y": y, "w": np.where(y, 3e5, 1e5)})
    pq.write_table(table, folder / "rows.parquet")
    (folder / "models.py").write_text(MODELS)
    yield folder
    progress.listen(None)


def trained(folder, until="train", force=None, **changes):
    return build(folder, SPEC | changes, until, force).artifacts


def whole(artifacts, split):
    return next(shardmill.Dataset.open(artifacts["materialize"].folder).batches(split, 10_000))


def logits_of(artifacts, batch):
    model = keras.saving.load_model(artifacts["train"].folder / "model.keras")
    return np.array(model({name: batch[name] for name in model.input}), np.float64)[:, 0]


@pytest.mark.parametrize("weighting", ["rows", "classes"])
def test_a_linear_model_finds_the_logistic_regression(folder, weighting):
    artifacts = trained(
        folder,
        features={"x": "number", "z": "number"},
        label=SPEC["label"] | ({"weight": "w"} if weighting == "rows" else {}),
        model={"type": "linear"},
        train={"steps": 150, "batch_size": 4096, "learning_rate": 0.3, "patience": None}
        | ({"class_weight": {"true": 3}} if weighting == "classes" else {}),
    )
    rows, held = whole(artifacts, "train"), whole(artifacts, "eval")
    weights = np.where(rows["label"], 3, 1)
    inputs = np.c_[rows["x"], rows["z"]]
    fit = LogisticRegression(C=1e9).fit(inputs, rows["label"], weights)
    last = artifacts["train"].info["history"][-1]
    expected = log_loss(rows["label"], fit.predict_proba(inputs), sample_weight=weights)
    assert last["train_loss"] == pytest.approx(expected, rel=1e-3)
    chances = fit.predict_proba(np.c_[held["x"], held["z"]])
    expected = log_loss(held["label"], chances, sample_weight=held.get("weight"))
    assert last["loss"] == pytest.approx(expected, rel=1e-2)


def test_early_stopping_keeps_the_best_epoch_and_logs_every_one(folder):
    artifacts = trained(folder, "evaluate", train={"epochs": 60, "learning_rate": 0.02, "patience": 2})
    info, place = artifacts["train"].info, artifacts["train"].folder
    losses = [epoch["loss"] for epoch in info["history"]]
    assert info["stopped_early"]
    assert info["best_epoch"] == np.argmin(losses) + 1 == info["epochs"] - 2
    for split, key in (("eval", "metrics"), ("test", "test_metrics")):
        rows = whole(artifacts, split)
        loss = log_loss(rows["label"], expit(logits_of(artifacts, rows)))
        assert artifacts["evaluate"].info[key]["loss"] == pytest.approx(loss, rel=1e-5)
    assert artifacts["evaluate"].info["metrics"]["loss"] == pytest.approx(min(losses))
    logged = [
        float(tf.make_ndarray(value.tensor))
        for path in (place / "tensorboard").iterdir()
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag == "eval/loss"
    ]
    assert logged == pytest.approx(losses)
    assert not (place / "checkpoints").exists()
    assert not artifacts["train"].damage(checksums=True)


def test_a_resumed_run_ends_with_the_same_weights_even_past_a_torn_checkpoint(folder):
    changes = {"model": {"dropout": 0.4}, "train": {"steps": 110, "checkpoint_every": 10}}
    unbroken = trained(folder, **changes)["train"]
    expected, checkpoints = read_arrays(unbroken.folder / "variables.npz"), unbroken.folder / "checkpoints"

    def interrupt(event):
        if (checkpoints / "000000000070.npz").exists():
            raise KeyboardInterrupt

    progress.listen(interrupt)
    with pytest.raises(KeyboardInterrupt):
        trained(folder, force="train", **changes)
    _, newest = sorted(checkpoints.iterdir())
    newest.write_bytes(newest.read_bytes()[:5000])

    events = []
    progress.listen(events.append)
    resumed = trained(folder, **changes)["train"]
    assert progress.Note("Resuming at step 60 of 110.") in events
    advances = [event for event in events if isinstance(event, progress.Advance)]
    assert 49 * 32 < sum(event.rows for event in advances) <= 50 * 32
    assert sum(event.share for event in advances) == pytest.approx(1)
    assert resumed.info["history"] == unbroken.info["history"]
    for found, wanted in zip(read_arrays(resumed.folder / "variables.npz"), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_diverging_loss_stops_the_run(folder):
    with pytest.raises(ShardmillError, match="NaN or infinite by step .* Lower `train.learning_rate`"):
        trained(folder, train={"optimizer": "sgd", "learning_rate": 1e20})


def test_a_damaged_shard_is_named(folder, tmp_path):
    shutil.copy(folder / "rows.parquet", tmp_path)
    dataset = trained(tmp_path, "materialize")["materialize"].folder
    shard = dataset / shardmill.Dataset.open(dataset)._manifest.splits["train"].shards[0].path
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(ShardmillError, match=f"^The shard file .*{shard.name} is damaged"):
        trained(tmp_path)


def test_a_final_sigmoid_trains_as_its_logits_do(folder):
    plain, squashed = (
        trained(folder, model={"build": f"models.py:{name}"}, train={"epochs": 2})["train"].info["history"]
        for name in ("logits", "sigmoid")
    )
    assert squashed[-1] == pytest.approx(plain[-1])


def test_regularisation_counts(folder):
    artifacts = trained(folder, model={"build": "models.py:penalised"}, train={"learning_rate": 0.05})
    kernel, _ = read_arrays(artifacts["train"].folder / "variables.npz")
    assert abs(kernel.item()) < 0.02


def test_a_subclassed_model_trains_and_exports(folder):
    changes = {"model": {"build": "models.py:subclass"}, "train": {"epochs": 2, "learning_rate": 0.1}}
    assert trained(folder, "evaluate", **changes)["evaluate"].info["beats_constant"]


def test_profile_captures_a_trace_of_training_steps(folder):
    run = trained(folder, train={"epochs": 1, "profile": True})["train"]
    (trace,) = run.folder.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"IteratorGetNext" in trace.read_bytes()


def test_a_streamed_eval_split_scores_like_a_held_one(folder, monkeypatch):
    held = trained(folder, train={"epochs": 2})["train"].info["history"]
    monkeypatch.setattr("shardmill._trainer.evaluation.scoring._HELD_BYTES", 0)
    assert trained(folder, force="train", train={"epochs": 2})["train"].info["history"] == held
