"""The `category` and `category_list` feature types."""

from collections.abc import Hashable
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.arrays import is_empty
from shardmill.dataset.columns import Column, narrowest
from shardmill.features.base import FeatureType, ListType, Lookup, Merged, Tensor, warn_of_no_values
from shardmill.features.fitted import FIRST_TOKEN_ID, MISSING_ID, UNSEEN_ID, FittedFeature, write_vocabulary
from shardmill.features.vocabulary import Vocabulary
from shardmill.reading.fields import Kind
from shardmill.spec.features import Counted
from shardmill.spellings import one_spelling, one_spelling_in_graph
from shardmill.statistics import Merger, TokenCounter


class CategoryType(FeatureType[Counted]):
    """A token, as an id.

    The ids are `MISSING_ID`, `UNSEEN_ID`, one for each token of the vocabulary with the commonest first, and
    one for each hash bucket. Where there are buckets, a token outside the vocabulary goes to one of those.
    """

    kind = "token"
    raw_dtype = "string"

    def merger(self, options: Counted, spill_folder: Path) -> Merger | None:
        return TokenCounter(spill_folder) if options.has_vocabulary else None

    def fit(self, name: str, options: Counted, merged: Merged) -> FittedFeature:
        size = 0
        if isinstance(merged.merger, TokenCounter):
            vocabulary = merged.merger.vocabulary(name, options.top_k, options.min_count)
            write_vocabulary(merged.folder, name, vocabulary)
            if not (size := vocabulary.num_rows):
                warn_of_no_values(name)
        buckets = options.hash_buckets or 0
        return FittedFeature(
            type=options.type, vocabulary_size=size, hash_buckets=buckets, merges_spellings=True
        )

    def columns(self, name: str, fit: FittedFeature) -> list[Column]:
        return [id_column(name, 0, fit.first_bucket_id + fit.hash_buckets - 1)]

    def encode(self, cells: pa.Array, fit: FittedFeature, vocabulary: Vocabulary | None) -> list[np.ndarray]:
        return [token_ids(cells, vocabulary, fit)]

    def encodes_with_tensorflow(self, fit: FittedFeature) -> bool:
        return bool(fit.hash_buckets)

    def graph(self, raw: Tensor, fit: FittedFeature, lookup: Lookup | None) -> list[Tensor]:
        import tensorflow as tf

        raw = one_spelling_in_graph(raw) if fit.merges_spellings else raw
        ids = _bucket_ids(raw, fit) if fit.hash_buckets else np.int64(UNSEEN_ID)
        if lookup:
            positions = lookup(raw)
            ids = tf.where(positions < 0, ids, positions + FIRST_TOKEN_ID)
        return [tf.where(tf.equal(raw, ""), np.int64(MISSING_ID), ids)]

    def shared_form(self, fit: FittedFeature) -> Hashable | None:
        return fit.merges_spellings if fit.vocabulary_size and not fit.hash_buckets else None


class CategoryListType(ListType):
    """A list of tokens, which all share one vocabulary."""

    kind: Kind = "token"
    item = CategoryType()


def id_column(name: str, first: int, last: int, shape: tuple[int, ...] = ()) -> Column:
    """Return a column of the ids from `first` to `last`, stored in the smallest type that holds them."""
    stored, ids = narrowest(first, last), last - first + 1
    return Column(name=name, role="id", dtype="int32", stored=stored, shape=shape, ids=ids, first_id=first)


def token_ids(tokens: pa.DictionaryArray, vocabulary: Vocabulary | None, fit: FittedFeature) -> np.ndarray:
    """Return each token's id. Each distinct token is looked up only once."""
    entries = one_spelling(tokens.dictionary) if fit.merges_spellings else tokens.dictionary
    positions = vocabulary.positions(entries) if vocabulary else np.full(len(entries), -1, np.int32)
    ids = positions + FIRST_TOKEN_ID  # which makes -1 into `UNSEEN_ID`
    if fit.hash_buckets:
        unseen = ids == UNSEEN_ID
        ids[unseen] = _bucket_ids(entries.filter(unseen).to_numpy(zero_copy_only=False), fit).numpy()
    ids[is_empty(entries)] = MISSING_ID
    return ids.take(tokens.indices.to_numpy())


def _bucket_ids(tokens: np.ndarray | Tensor, fit: FittedFeature) -> Tensor:
    """Return the id of each token's hash bucket. `encode` needs TensorFlow too, which alone has this hash."""
    import tensorflow as tf

    return tf.strings.to_hash_bucket_fast(tokens, fit.hash_buckets) + fit.first_bucket_id
