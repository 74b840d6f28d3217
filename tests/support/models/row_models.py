"""Models with large embedding tables, and a way to take steps on them with either backend.

As a script, it trains the `CASES` on the dataset in the folder given, and pickles their weights there.
"""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
from keras import layers, ops

from shardmill._trainer.neural.backends.choice import computing_in, open_devices
from shardmill._trainer.neural.checkpoints import values_of
from shardmill._trainer.neural.plan import Plan
from shardmill.dataset.columns import Column, pack
from shardmill.dataset.layouts import BlocksLayout
from shardmill.dataset.reader import Dataset
from shardmill.dataset.shards import MANIFEST, Manifest, Shard, Split, index_path, write_shard
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.registry import task_of
from shardmill.spec.training import TrainSpec

ROWS, BATCH, STEPS = 40, 16, 6  # two epochs, each with a short last batch
IDS, WIDTH = 2**13, 4
RATE = 0.05


def write_dataset(folder):
    """Write rows of three ids each, which repeat often. They run from -2 to 29."""
    random = np.random.default_rng(0)
    columns = [Column.plain("ids", "id", "int32", (3,)), Column.plain("label", "label", "int32")]
    arrays = {"ids": random.integers(-2, 30, (ROWS, 3)), "label": random.integers(0, 2, ROWS)}
    layout, path = BlocksLayout(columns), folder / "part.tfrecord"
    written = write_shard(path, layout, [pack(layout.groups, arrays)], 8)[path.name]
    shard = Shard(path=path.name, index=index_path(path).name, rows=ROWS, **written)
    splits = {"train": Split(rows=ROWS, class_rows=None, shards=[shard])}
    manifest = Manifest(layout="blocks", task="binary", classes=("0", "1"), columns=columns, splits=splits)
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    return Dataset.open(folder)


def table(**options):
    start = np.random.default_rng(1).normal(0, 0.3, (IDS, WIDTH))
    return layers.Embedding(IDS, WIDTH, weights=[start], **options)


def head(vectors):
    return layers.Dense(1, kernel_initializer="ones", dtype="float32")(vectors)


def alone(ids):
    """The table is the only weight, and the logit is the sum of a row's vectors."""
    return ops.sum(table()(ids), axis=(1, 2))


def twice(ids):
    """One table has two look-ups of different shapes, with ids that the graph computes, and a mask."""
    shared = table(mask_zero=True)
    pairs = ops.stack([ids + 100, ids * 2], axis=-1)
    return head(layers.GlobalAveragePooling1D()(shared(ops.abs(ids))) * ops.sum(shared(pairs), axis=(1, 2)))


def steep(ids):
    """In float16 the table's gradient overflows, and no other does."""
    vectors = ops.cast(table()(ids), "float32")
    return ops.sum(vectors, axis=(1, 2))[:, None] * 1e3 + head(ops.zeros_like(vectors[:, 0]))


class Tied(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = table()

    def call(self, ids):
        return ops.matmul(ops.mean(self.table(ids), axis=1), ops.transpose(self.table.embeddings))[:, 50:54]


def unsafe(ids):
    """Every row of each table changes, whichever are looked up."""
    tables = table(embeddings_regularizer="l2"), table(embeddings_constraint="non_neg")
    return head(layers.Add()([Tied()(ids), *(ops.mean(each(ids), axis=1) for each in tables)]))


def train(data, network, steps=STEPS, **settings):
    """Take steps. Return the stepper, the summed loss, and the model's weights before and after."""
    spec = TrainSpec(backend=keras.backend.backend(), **settings)
    task = task_of(FittedLabel(task="binary", classes=("0", "1")))
    plan = Plan(spec, task, ROWS, BATCH, data.steps("train", BATCH), STEPS, RATE, None, 1.0)
    devices = open_devices(spec)
    with devices.scope(), computing_in(spec.precision):
        ids = keras.Input((3,), dtype="int32", name="ids")
        model = keras.Model({"ids": ids}, network(ids))
    stepper, before = devices.stepper(model, plan), values_of(model.weights)
    with stepper.reading(data, 0):
        loss, _ = stepper.take(steps, 0.0)
    return SimpleNamespace(stepper=stepper, loss=loss, before=before, after=values_of(model.weights))


CASES = {
    "alone": (alone, {"optimizer": "adamw"}),
    "twice": (twice, {"optimizer": "sgd"}),
    "unsafe": (unsafe, {"optimizer": "adagrad"}),
    "half": (twice, {"optimizer": "sgd", "precision": "mixed_float16"}),
    "steep": (steep, {"steps": 1, "precision": "mixed_float16"}),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    runs = {name: train(Dataset.open(folder), network, **keys) for name, (network, keys) in CASES.items()}
    results = {name: (len(run.stepper._rows.tables), run.after) for name, run in runs.items()}
    (folder / "weights.pickle").write_bytes(pickle.dumps(results))
