"""The one table that holds all the vocabularies of a transform's graph."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from shardmill.arrays import offsets_of
from shardmill.features.base import Lookup


class VocabularyTable:
    """Holds all vocabularies, with a prefix on each token that tells whose it is.

    A table for each would take most of the time of saving and loading the graph. This one works only once the
    graph has been saved and loaded, which is when it is filled.
    """

    def __init__(self, sizes: Mapping[str, int], assets: Sequence[Path]) -> None:
        """Make the table of the features in `sizes`, whose tokens the `assets` hold in that order."""
        self._prefixes = {name: f"{number} " for number, name in enumerate(sizes)}
        if sizes:
            with tf.init_scope():
                filler = _FromFiles(assets, [*sizes.values()], self._prefixes.values())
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
