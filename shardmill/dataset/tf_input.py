"""Read a dataset as a `tf.data.Dataset`."""

import os
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from shardmill.dataset.columns import Column, Group, row_count
from shardmill.dataset.reader import Dataset
from shardmill.dataset.stream import Request, Run, pooled_copy


def input_fn(
    data: Dataset | str | os.PathLike[str],
    split: str = "train",
    batch_size: int = 1024,
    *,
    shuffle: bool = False,
    seed: int = 0,
    epochs: int | None = 1,
    start_step: int = 0,
    worker: int = 0,
    workers: int = 1,
    lanes: int | None = None,
    keep: bool = False,
) -> tf.data.Dataset:
    """Return a split's batches as a `tf.data.Dataset`, ready for Keras's `fit`.

        train = shardmill.input_fn("pipeline.yaml", "train", 1024, shuffle=True)
        model.fit(train, validation_data=shardmill.input_fn("pipeline.yaml", "eval"))

    An element is `(features, label)`, where `features` is a dict of tensors by name. It is `(features, label,
    weight)` if the spec has weights, and `features` alone if it has no label.

    - `data` is a `Dataset`, or anything that `Dataset.open` takes.
    - `keep` adds the `keep` columns, such as ids, to the features.
    - The other arguments are those of `Dataset.batches`, and give the same rows in the same order.

    Every pass over the result repeats that order. For a new shuffle in each epoch, set `epochs=None` and give
    `fit` a `steps_per_epoch` from `Dataset.steps`. The rows come from a Python generator, so the result
    cannot be sent to a `tf.data` service.
    """
    dataset = data if isinstance(data, Dataset) else Dataset.open(data)
    lanes = workers if lanes is None else lanes
    request = Request(batch_size, shuffle, seed, epochs, start_step, worker, workers, lanes)
    return read_tensors(dataset, split, request, keep)


def read_tensors(
    dataset: Dataset,
    split: str,
    request: Request,
    keep: bool = False,
    on_fault: Callable[[Exception], None] | None = None,
) -> tf.data.Dataset:
    """Do the work of `input_fn`.

    `on_fault` is given the reader's exception before TensorFlow is, which passes on at most its text.
    """
    stream, size = dataset._stream(split, request), request.worker_batch_size
    wanted = [column.name for column in dataset._manifest.columns if keep or column.role != "keep"]
    groups = [group for group in stream.groups if any(name in wanted for name in group.names)]

    def handed(run: Run) -> list[tuple[np.ndarray, ...]]:
        """Return the arrays of the run's whole batches, and then those of a short last one."""
        (whole, rest), elements = divmod(row_count(run.packed), size), []
        for steps, start, rows in ((whole, 0, size), (run.steps - whole, whole * size, rest)):
            if steps:
                parts = ((each, run.packed[each.name][:, start : start + steps * rows]) for each in groups)
                elements.append(tuple(_by_batch(group, part, steps, rows) for group, part in parts))
        return elements

    def runs() -> Iterator[tuple[np.ndarray, ...]]:
        try:
            for elements in stream.runs(handed):
                yield from elements
        except Exception as fault:
            if on_fault:
                on_fault(fault)
            raise

    def steps_of(*arrays: tf.Tensor) -> tf.data.Dataset:
        """Cut one run into its batches, which share its memory."""
        tensors: dict[str, tf.Tensor] = {}
        for group, array in zip(groups, arrays, strict=True):
            columns = tf.unstack(tf.cast(array, tensor_dtype(group.first)))
            tensors.update(zip(group.names, columns, strict=True))
        features = {name: tensors[name] for name in wanted}
        targets = tuple(features.pop(name) for name in ("label", "weight") if name in features)
        return tf.data.Dataset.from_tensor_slices((features, *targets) if targets else features)

    batches = tf.data.Dataset.from_generator(runs, output_signature=tuple(map(_packed_spec, groups)))
    # The stream works ahead by itself. A thread of `prefetch` that is in Python as that exits would hang it.
    batches = batches.flat_map(steps_of)
    length = tf.data.INFINITE_CARDINALITY if stream.total_steps is None else stream.total_steps
    options = tf.data.Options()
    # A batch is too small to split among threads, and there is no parallelism to tune.
    options.threading.max_intra_op_parallelism = 1
    options.autotune.enabled = False
    # Each worker's lanes are its shard already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return batches.apply(tf.data.experimental.assert_cardinality(length)).with_options(options)


def _by_batch(group: Group, array: np.ndarray, steps: int, rows: int) -> np.ndarray:
    """Return a group's rows by member and then by batch, as an array that TensorFlow takes without a copy."""
    batches = array.reshape(len(array), steps, rows, *group.first.shape)
    return pooled_copy(batches, _handed_dtype(group.first).as_numpy_dtype)


def _packed_spec(group: Group) -> tf.TensorSpec:
    """Describe what `_by_batch` gives."""
    return tf.TensorSpec((len(group.members), None, None, *group.first.shape), _handed_dtype(group.first))


def _handed_dtype(column: Column) -> tf.DType:
    return tf.float16 if column.stored == "float16" else tensor_dtype(column)  # NumPy is slow to widen these


def tensor_dtype(column: Column) -> tf.DType:
    """Return the type of a column's tensors."""
    return tf.string if column.is_string else tf.as_dtype(column.dtype)
