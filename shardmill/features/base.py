"""`FeatureType`, which every type of model input implements, and `ListType`, which makes its list form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from shardmill import limits, progress
from shardmill.arrays import lengths_of, pad
from shardmill.dataset.columns import Column
from shardmill.errors import DataError
from shardmill.features.fitted import FittedFeature, RawInput
from shardmill.features.vocabulary import Vocabulary
from shardmill.reading.fields import Field, Kind
from shardmill.spec.features import FeatureSpec
from shardmill.statistics import Merger, Summary
from shardmill.storage.files import StorePath

Options = TypeVar("Options", bound=FeatureSpec)
Tensor = Any  # TensorFlow's, which is imported only when a graph is built
# Gives each token's position in the feature's vocabulary, or -1 for a token that is not there.
Lookup = Callable[[Tensor], Tensor]


@dataclass
class Merged:
    """What ingest saw of one feature, summed over the train split."""

    folder: StorePath  # the transform's, where a vocabulary is to be written
    forms: Sequence[str]  # of an image: "file", "array" or both
    merger: Merger | None  # the one that `FeatureType.merger` asked for, now filled
    summary: Summary  # empty for an image
    float_dtype: str = "float32"  # in which the shards will store the feature's floats


class FeatureType(ABC, Generic[Options]):
    """One value of a feature's `type` key: how its cells are read, and how they become a model's input.

    A feature takes these steps. Ingest types its cells as `field` says. Analyze calls `fit` on the train
    split's statistics, and asks which `columns` the shards will have. Materialize fills them by calling
    `encode`. The exported model takes a `raw_input` and runs `graph`, so `graph` and `encode` must agree.

    `Options` is the type's class in `spec/features.py`. A type holds no state: what `encode` and `graph` need
    of the options or the data, `fit` must put into the `FittedFeature`.
    """

    # How ingest parses the cells. It settles what `encode` is given, and what the drift checks compare.
    kind: Kind
    # What the exported model takes for one cell: "float64" for numbers and times, or else "string".
    raw_dtype: str

    def field(self, name: str, options: Options) -> Field:
        """Return what ingest must read for the feature. A change in it reads every source again."""
        return Field(name, options.column or name, self.kind)

    def merger(self, options: Options, spill_folder: Path) -> Merger | None:
        """Return a `TokenCounter` or a `QuantileSketch`, if `fit` needs more than `Merged.summary`."""
        return None

    def fit(self, name: str, options: Options, merged: Merged) -> FittedFeature:
        """Return what is learnt from the train split, which by default is nothing.

        The split may hold no value of the feature. Raise `DataError` if its data cannot be used.
        """
        return FittedFeature(type=options.type)

    @abstractmethod
    def columns(self, name: str, fit: FittedFeature) -> list[Column]:
        """Return the dataset's columns for the feature.

        The first is called `name`, and the names of any others must end in one of the options' `companions`.
        A column's role tells the built-in models how to take it.
        """

    @abstractmethod
    def encode(self, cells: pa.Array, fit: FittedFeature, vocabulary: Vocabulary | None) -> list[np.ndarray]:
        """Return one array for each of `columns`, with a row for each of the typed `cells`.

        Each row must depend on its own cell alone, because in place of many small counts `cells` may be all
        the counts up to the largest. Numbers may come as float32, so take them through `floats`.
        A missing cell is NaN, the empty token or an empty list, and must still give finite values.
        `vocabulary` finds the tokens that `fit` wrote, or is None if there are none.
        """

    def encodes_with_tensorflow(self, fit: FittedFeature) -> bool:
        """Tell whether `encode` imports TensorFlow. Its work then stays in one process, to save memory."""
        return False

    def raw_input(self, fit: FittedFeature) -> RawInput:
        """Return the form in which the exported model takes the feature, and `graph` gets it."""
        return RawInput(self.raw_dtype)

    @abstractmethod
    def graph(self, raw: Tensor, fit: FittedFeature, lookup: Lookup | None) -> list[Tensor]:
        """Return what `encode` does, as float32 or int64 tensors, which is all that tf.Transform allows.

        Import TensorFlow inside this method, because most commands do without it. `lookup` stands in for the
        vocabulary, and is None if there is none.
        """

    def shared_form(self, fit: FittedFeature) -> Hashable | None:
        """Return what features must have in common for `graph_of_many`, or None if this one cannot join any.

        Only a wide table needs this, where the operations of each column would take minutes to trace.
        """
        return None

    def graph_of_many(self, raw: Tensor, fits: Sequence[FittedFeature], lookup: Lookup | None) -> Tensor:
        """Do `graph` for features of one `shared_form`, of which each is a row of `raw` and of the result."""
        return self.graph(raw, fits[0], lookup)[0]


class ListType(FeatureType):
    """Lists whose values are each treated as `item` treats a cell, cut or padded with zeros at the end.

    `item` must give one number or id for each value, and the options must have a `max_length`. The column
    `NAME_mask` tells the real values from the padding. A missing list is an empty one.
    """

    item: FeatureType

    def field(self, name: str, options: Any) -> Field:
        return replace(self.item.field(name, options), is_list=True)

    def merger(self, options: Any, spill_folder: Path) -> Merger | None:
        return self.item.merger(options, spill_folder)

    def fit(self, name: str, options: Any, merged: Merged) -> FittedFeature:
        longest = merged.summary.longest
        if not options.max_length and longest > limits.IMPLIED_LIST_LENGTH:
            raise DataError(
                f"features.{name}: the longest list has {longest:,} values, and every row would be "
                "padded to that. Give the feature a `max_length`."
            )
        shape = (options.max_length or longest or 1,)
        return self.item.fit(name, options, merged).model_copy(update={"shape": shape, "padded": True})

    def columns(self, name: str, fit: FittedFeature) -> list[Column]:
        values = self.item.columns(name, fit)[0].model_copy(update={"shape": fit.shape})
        return [values, Column.mask_of(values)] if fit.padded else [values]

    def encode(self, cells: pa.Array, fit: FittedFeature, vocabulary: Vocabulary | None) -> list[np.ndarray]:
        (values,) = self.item.encode(cells.flatten(), fit, vocabulary)
        return list(pad(values, lengths_of(cells), fit.length))

    def encodes_with_tensorflow(self, fit: FittedFeature) -> bool:
        return self.item.encodes_with_tensorflow(fit)

    def raw_input(self, fit: FittedFeature) -> RawInput:
        return RawInput(self.item.raw_dtype, is_list=True, length=None if fit.padded else fit.length)

    def graph(self, raw: Tensor, fit: FittedFeature, lookup: Lookup | None) -> list[Tensor]:
        import tensorflow as tf

        (values,) = self.item.graph(raw.to_tensor(shape=[None, fit.length]), fit, lookup)
        mask = tf.range(fit.length, dtype=tf.int64) < raw.row_lengths()[:, None]
        return [tf.where(mask, values, tf.zeros((), values.dtype)), tf.cast(mask, tf.int64)]


def warn_of_no_values(name: str) -> None:
    """Warn that a feature will be constant, because the train split gives nothing to fit it on."""
    progress.emit(progress.Note(f"features.{name} has no usable value in the train split.", warning=True))
