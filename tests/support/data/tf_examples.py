"""TFRecord files as stock TensorFlow writes them."""

import numpy as np
import tensorflow as tf


def feature(values):
    values = values if isinstance(values, list) else [] if values is None else [values]
    if not values:
        return {}
    kind = {int: "int64_list", float: "float_list"}.get(type(values[0]), "bytes_list")
    return {kind: {"value": [each.encode() if isinstance(each, str) else each for each in values]}}


def example(row):
    return tf.train.Example(features={"feature": {name: feature(each) for name, each in row.items()}})


def write_examples(folder, rows, name="t.tfrecord", compression=""):
    with tf.io.TFRecordWriter(str(folder / name), compression) as writer:
        for row in rows:
            writer.write((example(row) if isinstance(row, dict) else row).SerializeToString())
    return folder / name


def write_table(table, folder, **options):
    """An Example's floats are float32, so other numbers are spelt out."""

    def exact(value):
        return repr(value) if isinstance(value, float) and float(np.float32(value)) != value else value

    rows = [{name: exact(value) for name, value in row.items()} for row in table.to_pylist()]
    return write_examples(folder, rows, **options)
