"""The vocabularies of a transform's graph: a file for each, and one table that holds them all."""

import gzip
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardmill.arrays import offsets_of
from shardmill.dataset.records import frame_all
from shardmill.features.base import Lookup

_TOKENS_AT_ONCE = 2**16


@dataclass(frozen=True)
class VocabularyFile:
    """A feature's `size` tokens in tf.Transform's `tfrecord_gzip` format. Its text format would lose some."""

    feature: str
    path: Path
    size: int

    @classmethod
    def write(cls, folder: Path, feature: str, tokens: pa.Array) -> "VocabularyFile":
        """Write the tokens into the folder."""
        with gzip.open(path := folder / f"{feature}.tfrecord.gz", "wb", compresslevel=1) as file:
            for start in range(0, len(tokens), _TOKENS_AT_ONCE):
                file.write(frame_all(tokens.slice(start, _TOKENS_AT_ONCE)).data)
        return cls(feature, path, len(tokens))


class VocabularyTable:
    """Holds all vocabularies, with a prefix on each token that tells whose it is.

    A table for each would take most of the time of saving and loading the graph. This one works only once the
    graph has been saved and loaded, which is when it is filled.
    """

    def __init__(self, files: Sequence[VocabularyFile], assets: Sequence[Path]) -> None:
        """Make the table of `files`, whose tokens the `assets` hold in the same order."""
        self._prefixes = {each.feature: f"{number} " for number, each in enumerate(files)}
        if files:
            with tf.init_scope():
                filler = _FromFiles(assets, [each.size for each in files], self._prefixes.values())
                self._table = tf.lookup.StaticHashTable(filler, -1)

    def lookup(self, features: Sequence[str]) -> Lookup | None:
        """Return the lookup of one feature's tokens, or of a row of tokens for each of several features."""
        if features[0] not in self._prefixes:
            return None
        prefix = (
            [[self._prefixes[each]] for each in features] if features[1:] else self._prefixes[features[0]]
        )
        return lambda tokens: self._table.lookup(tf.raw_ops.Add(x=prefix, y=tokens))


class _FromFiles(tf.lookup.KeyValueTensorInitializer.__base__):
    """Fills the table in one step. tf.Transform's own initializer goes token by token, on each trace."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int], prefixes: Iterable[str]) -> None:
        super().__init__(tf.string, tf.int64)
        self._assets = [self._track_trackable(tf.saved_model.Asset(str(each)), each.name) for each in paths]
        self._sizes, self._prefixes = np.array(sizes), np.array([*prefixes], object)

    def initialize(self, table: tf.lookup.StaticHashTable) -> tf.Operation | None:
        if tf.executing_eagerly():
            return None
        paths, sizes = tf.stack([each.asset_path for each in self._assets]), self._sizes
        records = tf.raw_ops.TFRecordDataset(filenames=paths, compression_type="GZIP", buffer_size=2**18)
        element = {"output_types": [tf.string], "output_shapes": [[None]]}
        whole = tf.raw_ops.BatchDataset(input_dataset=records, batch_size=sizes.sum(), **element)
        (tokens,) = tf.raw_ops.DatasetToSingleElement(dataset=whole, **element)
        starts, places = tf.constant(offsets_of(sizes)[:-1]), tf.range(tf.size(tokens, tf.int64))
        owners = tf.searchsorted(starts, places, side="right") - 1
        keys, positions = tf.gather(self._prefixes, owners) + tokens, places - tf.gather(starts, owners)
        return tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=positions)
