"""How the transform treats a feature that has an `encoder`."""

import numpy as np
import pyarrow as pa

from shardmill.dataset.columns import Column
from shardmill.features.base import FeatureType, Lookup, Tensor
from shardmill.features.fitted import FittedFeature, RawInput
from shardmill.features.vocabulary import Vocabulary


class VectorType(FeatureType):
    """An encoder's vector, which becomes one column of numbers as it is.

    No spec names this type. The encoder runs before the transform, both for the shards and in the exported
    model, so `encode` and `graph` get vectors in place of the feature's texts or images.
    """

    def columns(self, name: str, fit: FittedFeature) -> list[Column]:
        return [Column.plain(name, "number", "float32", self.raw_input(fit).shape)]

    def encode(self, cells: pa.Array, fit: FittedFeature, vocabulary: Vocabulary | None) -> list[np.ndarray]:
        return [cells.flatten().to_numpy().reshape(-1, cells.type.list_size)]

    def raw_input(self, fit: FittedFeature) -> RawInput:
        assert fit.encoder is not None
        return RawInput("float64", shape=(fit.encoder.width,))

    def graph(self, raw: Tensor, fit: FittedFeature, lookup: Lookup | None) -> list[Tensor]:
        import tensorflow as tf

        return [tf.cast(raw, tf.float32)]
