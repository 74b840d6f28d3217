"""A project whose model writes down the rows that each device trains on."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

# The last batch of an epoch has one row, so the second device's part of it is empty.
ROWS, BATCH, STEPS = 321, 32, 33
LAST_CHECKPOINT, FATAL_STEP = 15, 18

MODELS = f"""
import collections, os, pathlib, signal
import keras
import tensorflow as tf
from keras import layers

class Record(layers.Layer):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def call(self, values, rows, training=False):
        if training:
            context, calls = tf.distribute.get_replica_context(), collections.Counter()

            def write(replica, rows):
                calls[replica] += 1
                if self.fault and context.num_replicas_in_sync > 1 and calls[replica] == {FATAL_STEP}:
                    self.fault(replica)
                with pathlib.Path(__file__).with_name(f"seen-{{replica}}.log").open("a") as file:
                    print(*rows[rows > 0].astype(int), file=file)

            tf.numpy_function(write, [context.replica_id_in_sync_group, rows], [])
        return values

def whole(inputs, info, fault=None, records=True):
    shop = layers.Embedding(2**13, 4)(inputs["shop"])  # large enough to be updated by row
    small = layers.Embedding(info.ids["shop"], 2)(inputs["shop"])
    joined = layers.Concatenate()([shop, small, layers.Reshape((1,))(inputs["x"])])
    joined = Record(fault)(joined, inputs["row"]) if records else joined
    return layers.Dense(1)(layers.Dense(8, "tanh", kernel_regularizer="l2")(joined))

def compiled(inputs, info):
    return whole(inputs, info, records=False)

def killing(inputs, info):
    return whole(inputs, info, lambda replica: replica == 1 and os.kill(os.getpid(), signal.SIGKILL))

def failing(inputs, info):
    return whole(inputs, info, lambda replica: 1 / 0)

def normalized(inputs, info, **options):
    hidden = layers.Dense(16)(layers.Reshape((1,))(inputs["x"]))
    return layers.Dense(1)(layers.Dropout(0.2)(layers.BatchNormalization(momentum=0.5, **options)(hidden)))

def synchronized(inputs, info):
    return normalized(inputs, info, synchronized=True)
"""

_AUTO = {"type": "auto", "hidden": [8], "trees": {"rounds": 20}}


def write_project(folder):
    """Write the train rows, the eval rows and `models.py` into `folder`, and return it."""
    random = np.random.default_rng(0)
    for split, rows in (("train", ROWS), ("eval", 200)):
        x, shop = random.normal(size=rows), random.integers(0, 9, rows)
        y = random.random(rows) < expit(3 * x + shop % 2)
        table = pa.table({"row": np.arange(rows) + 1, "x": x, "shop": shop, "y": y, "w": shop + 1.0})
        table = table.append_column("big", [1e6 * (x + shop % 2 + random.normal(size=rows))])
        pq.write_table(table, folder / f"{split}.parquet")
    (folder / "models.py").write_text(MODELS)
    return folder


def spec_of(model, **train):
    """Return a spec that trains the function `model` of `models.py`, or `auto`, with these `train` keys."""
    settings = {"steps": STEPS, "batch_size": BATCH, "learning_rate": 0.03, "lanes": 2, "checkpoint_every": 5}
    return {
        "name": "test",
        "sources": [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")],
        "features": {"x": "number", "shop": "category", "row": {"type": "number", "scale": "none"}},
        "label": {"column": "y", "task": "binary", "weight": "w"},
        "model": _AUTO if model == "auto" else {"build": f"models.py:{model}"},
        "train": settings | train,
    }


def take_seen(folder):
    """Return, for each device, the rows of each of its steps since the last call."""
    seen = []
    for path in sorted(folder.glob("seen-*.log")):
        seen.append([list(map(int, line.split())) for line in path.read_text().splitlines()])
        path.unlink()
    return seen
