"""Baseline: the clicks job written the usual way, with tf.Transform's own reader and analyzers.

Usage: python stock_tft.py FOLDER OUT
Prints the rate at which the usual batched tf.data pipeline then reads the result.
"""

import json
import sys
import time

STARTED = time.perf_counter()

import apache_beam as beam
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tfx_bsl.public import tfxio

from workloads.clicks import CATEGORIES, NUMBERS, TOP_K


def dense(column: tf.SparseTensor, default: int | str) -> tf.Tensor:
    shaped = tf.SparseTensor(column.indices, column.values, [column.dense_shape[0], 1])
    return tf.squeeze(tf.sparse.to_dense(shaped, default), 1)


def preprocessing_fn(inputs: dict) -> dict:
    outputs = {"label": inputs["label"]}
    for name in NUMBERS:
        counts = tf.cast(dense(inputs[name], 0), tf.float32)
        outputs[name] = tft.scale_to_z_score(tf.math.log1p(counts))
    for name in CATEGORIES:
        outputs[name] = tft.compute_and_apply_vocabulary(
            dense(inputs[name], ""), top_k=TOP_K, num_oov_buckets=1, vocab_filename=name
        )
    return outputs


def preprocess(folder: str, out: str) -> None:
    spec = {"label": tf.io.FixedLenFeature([], tf.int64)}
    spec |= {name: tf.io.VarLenFeature(tf.int64) for name in NUMBERS}
    spec |= {name: tf.io.VarLenFeature(tf.string) for name in CATEGORIES}
    source = tfxio.CsvTFXIO(
        f"{folder}/*.csv",
        list(spec),
        schema=tft.DatasetMetadata.from_feature_spec(spec).schema,
        skip_header_lines=1,
        telemetry_descriptors=["stock"],
    )
    with beam.Pipeline(FnApiRunner()) as pipeline, tft_beam.Context(temp_dir=f"{out}/tmp"):
        raw = (pipeline | source.BeamSource(), source.TensorAdapterConfig())
        data, transform_fn = raw | tft_beam.AnalyzeAndTransformDataset(
            preprocessing_fn, output_record_batches=True
        )
        data | tft_beam.EncodeTransformedDataset() | beam.io.WriteToTFRecord(f"{out}/train")
        transform_fn | tft_beam.WriteTransformFn(out)


def read_rows_per_second(out: str) -> float:
    spec = tft.TFTransformOutput(out).transformed_feature_spec()
    batches = (
        tf.data.TFRecordDataset(tf.io.gfile.glob(f"{out}/train*"))
        .shuffle(100_000)
        .batch(4096)
        .map(lambda records: tf.io.parse_example(records, spec), tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
    )
    started = time.perf_counter()
    rows = int(batches.reduce(0, lambda total, batch: total + tf.size(batch["label"])))
    return rows / (time.perf_counter() - started)


if __name__ == "__main__":
    preprocess(sys.argv[1], sys.argv[2])
    seconds = time.perf_counter() - STARTED
    print(json.dumps({"seconds": seconds, "read_rows_per_s": read_rows_per_second(sys.argv[2])}))
