"""Measure training speed from shards, against the same model fed one batch that is on the device already.

It writes its own shards, shaped like the click log's and MNIST's, so it needs neither Beam nor Prefect, and
with `--backend jax` no TensorFlow. Exits with 1 if a share is below the floor.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from shardmill import Dataset
from shardmill.dataset.columns import Column, narrowest, pack
from shardmill.dataset.layouts import BlocksLayout
from shardmill.dataset.shards import MANIFEST, Manifest, Shard, Split, index_path, rows_per_block, write_shard
from shardmill.features.fitted import Fitted
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.registry import task_of
from shardmill.spec.load import make_spec
from workloads.clicks import CARDINALITIES, CATEGORIES, NUMBERS, TOP_K

_FLOOR = 0.9
_TURNS = 3
_SHARDS = 4


def id_column(name: str, count: int) -> Column:
    """Describe a category of `count` ids."""
    return Column(name=name, role="id", dtype="int32", stored=narrowest(0, count - 1), ids=count)


_LABEL = Column(name="label", role="label", dtype="int32", stored="uint8")
# Each has its rows, its label, its features in the spec and its columns.
WORKLOADS = {
    "clicks": (
        2**21,
        FittedLabel(task="binary", classes=("0", "1")),
        dict.fromkeys(NUMBERS, "number") | dict.fromkeys(CATEGORIES, "category"),
        [
            *(Column.plain(name, "number", "float32") for name in NUMBERS),
            *map(id_column, CATEGORIES, (min(size, TOP_K) + 2 for size in CARDINALITIES)),
            _LABEL,
        ],
    ),
    "mnist": (
        61_440,
        FittedLabel(task="multiclass", classes=tuple("0123456789")),
        {"image": {"type": "image", "shape": [28, 28, 1]}},
        [Column.plain("image", "image", "uint8", (28, 28, 1)), _LABEL],
    ),
}


def _values(
    column: Column, rows: int, classes: int, even_ids: bool, random: np.random.Generator
) -> np.ndarray:
    if column.role == "id":
        return (
            random.integers(column.ids, size=rows) if even_ids else (random.zipf(1.2, rows) - 1) % column.ids
        )
    if column.role == "number":
        return random.standard_normal(rows, np.float32)
    return random.integers(classes if column.role == "label" else 256, size=(rows, *column.shape), dtype="u1")


def write_dataset(
    folder: Path, rows: int, label: FittedLabel, columns: list[Column], even_ids: bool = False
) -> Dataset:
    """Write a train split of random values, and open it. Ids follow Zipf's law unless they are even."""
    layout, random, shards = BlocksLayout(columns), np.random.default_rng(0), []
    block_rows = rows_per_block(sum(column.row_bytes for column in columns))
    for number, count in enumerate(map(len, np.array_split(range(rows), _SHARDS))):
        arrays = {each.name: _values(each, count, len(label.classes), even_ids, random) for each in columns}
        path = folder / f"part-{number}.tfrecord"
        written = write_shard(path, layout, [pack(layout.groups, arrays)], block_rows)[path.name]
        shards.append(Shard(path=path.name, index=index_path(path).name, rows=count, **written))
    splits = {"train": Split(rows=rows, class_rows=None, shards=shards)}
    manifest = Manifest(
        layout="blocks", task=label.task, classes=label.classes, columns=columns, splits=splits
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    return Dataset.open(folder)


class Repeated:
    """Stands in for either backend's iterator, and gives the same batch every time."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __next__(self) -> Any:
        return self._batch


class RepeatedTensors:
    """Does as `Repeated` on a GPU. TensorFlow would move int32 to the host, so it is held as floats."""

    def __init__(self, batch: Any) -> None:
        import tensorflow as tf

        self._batch = batch
        self._held = [
            tf.bitcast(each, tf.float32) if each.dtype == tf.int32 else each
            for each in tf.nest.flatten(batch)
        ]

    def __next__(self) -> Any:
        import tensorflow as tf

        tensors = [
            held if held.dtype == each.dtype else tf.bitcast(held, each.dtype)
            for held, each in zip(self._held, tf.nest.flatten(self._batch), strict=True)
        ]
        return tf.nest.pack_sequence_as(self._batch, tensors)


def measure(name: str, options: argparse.Namespace, folder: Path) -> tuple[str, float, float]:
    """Return the device's name, and the median rows per second from shards and from memory, in turns."""
    from shardmill._trainer.neural.backends.choice import computing_in, open_devices
    from shardmill._trainer.neural.models import build_model
    from shardmill._trainer.neural.plan import make_plan

    rows, label, features, columns = WORKLOADS[name]
    size, steps = options.batch_size, options.steps
    # Whole batches only, so that no turn meets a new shape and compiles again.
    data = write_dataset(folder, max((options.rows or rows) // size, 1) * size, label, columns)
    train = {key: getattr(options, key) for key in ("backend", "device", "precision", "batch_size")}
    document = {"name": name, "sources": [{"path": "unused.csv"}], "features": features}
    document["model"] = {"type": "cnn" if "image" in features else "mlp"}
    spec = make_spec(document | {"train": train | {"steps": _TURNS * 2 * steps}}, folder)
    devices, plan = open_devices(spec.train), make_plan(spec, task_of(label), data)

    def stepper() -> Any:
        with devices.scope(), computing_in(options.precision):
            model = build_model(spec, Fitted(features={}, label=label, columns=tuple(columns)))
        return devices.stepper(model, plan)

    def rate(each: Any) -> float:
        each.take(max(steps // 4, 1), 0.0)  # compiles, and uses up what was read during the other's turn
        started = time.perf_counter()
        each.take(steps, 0.0)
        return steps * size / (time.perf_counter() - started)

    streamed, held = stepper(), stepper()
    on_one_gpu = options.backend == "tensorflow" and options.device == "gpu" and devices.replicas == 1
    held._batches = (RepeatedTensors if on_one_gpu else Repeated)(next(held._open(data, 0)))
    with streamed.reading(data, 0):
        turns = [(rate(streamed), rate(held)) for _ in range(_TURNS)]
    return devices.name, *map(statistics.median, zip(*turns, strict=True))


def main() -> int:
    """Print a table of the workloads, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["tensorflow", "jax"], default="tensorflow")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=1000, help="in each timed turn")
    parser.add_argument("--rows", type=int, help="in each dataset; by default 2,097,152 and 61,440")
    parser.add_argument("--data", choices=WORKLOADS, help="only this workload")
    options, met = parser.parse_args(), True
    os.environ["KERAS_BACKEND"] = options.backend  # before Keras is imported
    print("| Data | Device | Backend | Batch | From shards, rows/s | From memory, rows/s | Share | Met |")
    print("|---" * 8 + "|")
    for name in [options.data] if options.data else WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            device, shards, memory = measure(name, options, Path(folder))
        setting = f"{name} | {device} | {options.backend}, {options.precision} | {options.batch_size}"
        verdict = "yes" if shards / memory >= _FLOOR else "NO"
        print(
            f"| {setting} | {shards:,.0f} | {memory:,.0f} | {shards / memory:.0%} | {verdict} |", flush=True
        )
        met &= verdict == "yes"
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
