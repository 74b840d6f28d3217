"""TensorFlow pieces of the transform that need no tf.Transform: strings, hashing and vocabulary tables."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardmill.reading.text import ALONE, SEPARATOR, character_rules


def string_tensor(values: pa.Array) -> tf.Tensor:
    return tf.constant(values.to_numpy(zero_copy_only=False), tf.string)


def hash_buckets(tokens: pa.Array, buckets: int) -> np.ndarray:
    return tf.strings.to_hash_bucket_fast(string_tensor(tokens), buckets).numpy()


def split_words(text: tf.Tensor) -> tf.RaggedTensor:
    """The words that `reading.text.to_words` gives. Bytes that are not UTF-8 separate words."""
    starts, kinds, shifts = map(tf.constant, character_rules())
    characters = tf.strings.unicode_decode(text, "UTF-8")
    points = characters.flat_values
    runs = tf.searchsorted(starts, points, side="right") - 1
    kind, space = tf.gather(kinds, runs), tf.fill(tf.shape(points), ord(" "))
    lower = tf.where(kind == SEPARATOR, space, points + tf.gather(shifts, runs))
    # Every character gets a space on each side, and only those that stand alone keep them.
    alone = kind == ALONE
    kept = tf.reshape(tf.stack([alone, tf.ones_like(alone), alone], axis=1), [-1])
    spaced = tf.boolean_mask(tf.reshape(tf.stack([space, lower, space], axis=1), [-1]), kept)
    kept_before = tf.pad(tf.cumsum(tf.cast(kept, tf.int64)), [[1, 0]])
    splits = tf.gather(kept_before, 3 * characters.row_splits)
    joined = tf.raw_ops.UnicodeEncode(input_values=spaced, input_splits=splits, output_encoding="UTF-8")
    return tf.strings.split(joined)


def write_vocabulary_file(path: Path, tokens: pa.Array) -> None:
    """In tf.Transform's `tfrecord_gzip` format, which unlike its text format keeps every token as it is."""
    records = tf.data.Dataset.from_tensor_slices(string_tensor(tokens))
    options = tf.data.Options()
    options.autotune.enabled = False
    tf.raw_ops.DatasetToTFRecord(
        input_dataset=tf.data.experimental.to_variant(records.with_options(options)),
        filename=str(path),
        compression_type="GZIP",
    )


class _VocabularyFile(tf.lookup.KeyValueTensorInitializer.__base__):
    """Fills a table when the saved graph is loaded, in one step.

    tf.Transform's own initializer goes token by token, and does so on each of its five traces.
    """

    def __init__(self, path: str, size: int) -> None:
        super().__init__(tf.string, tf.int64)
        self._file = self._track_trackable(tf.saved_model.Asset(path), "file")
        self._size = size

    def initialize(self, table: tf.lookup.StaticHashTable) -> tf.Operation | None:
        if tf.executing_eagerly():
            return None
        records = tf.raw_ops.TFRecordDataset(
            filenames=self._file.asset_path, compression_type="GZIP", buffer_size=2**18
        )
        element = {"output_types": [tf.string], "output_shapes": [[None]]}
        whole = tf.raw_ops.BatchDataset(input_dataset=records, batch_size=self._size, **element)
        (tokens,) = tf.raw_ops.DatasetToSingleElement(dataset=whole, **element)
        ids = tf.range(tf.size(tokens, tf.int64))
        return tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=tokens, values=ids)


def vocabulary_table(path: str, size: int) -> tf.lookup.StaticHashTable:
    """Token to position, or -1. It works only in a graph that has been saved and loaded."""
    with tf.init_scope():
        return tf.lookup.StaticHashTable(_VocabularyFile(path, size), -1)
