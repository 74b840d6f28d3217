"""The `timestamp` feature type."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.arrays import floats
from shardmill.dataset.columns import Column
from shardmill.features.base import FeatureType, Lookup, Merged, Tensor
from shardmill.features.fitted import FittedFeature
from shardmill.features.number import fit_scaling, scaled, scaled_in_graph
from shardmill.features.vocabulary import Vocabulary
from shardmill.reading.fields import Field
from shardmill.spec.features import Timestamp
from shardmill.statistics import Merger, QuantileSketch

# A day, a week and a mean year, in seconds.
_CYCLES = np.array([86_400.0, 604_800.0, 31_556_952.0])


class TimestampType(FeatureType[Timestamp]):
    """A time, as its z-score and then the sine and cosine of its place in the day, the week and the year.

    All seven numbers are 0 for a missing time. The exported model takes seconds since 1970.
    """

    kind = "timestamp"
    raw_dtype = "float64"

    def field(self, name: str, options: Timestamp) -> Field:
        field = super().field(name, options)
        return replace(field, format=options.format, unit=options.unit, timezone=options.timezone)

    def merger(self, options: Timestamp, spill_folder: Path) -> Merger | None:
        return QuantileSketch()

    def fit(self, name: str, options: Timestamp, merged: Merged) -> FittedFeature:
        return fit_scaling(name, options.type, merged, log=False, scale="z_score")

    def columns(self, name: str, fit: FittedFeature) -> list[Column]:
        return [Column.plain(name, "number", "float32", (1 + 2 * len(_CYCLES),))]

    def encode(self, cells: pa.Array, fit: FittedFeature, vocabulary: Vocabulary | None) -> list[np.ndarray]:
        seconds = floats(cells)
        waves = [wave(angle) for angle in _angles(seconds) for wave in (np.sin, np.cos)]
        parts = np.stack([scaled(seconds, fit), *waves], axis=1, dtype=np.float32)
        parts[np.isnan(seconds)] = 0
        return [parts]

    def graph(self, raw: Tensor, fit: FittedFeature, lookup: Lookup | None) -> list[Tensor]:
        import tensorflow as tf

        waves = [tf.cast(wave(angle), tf.float32) for angle in _angles(raw) for wave in (tf.sin, tf.cos)]
        parts = tf.stack([scaled_in_graph(raw, fit), *waves], axis=1)
        return [tf.where(tf.math.is_nan(raw)[:, None], 0.0, parts)]


def _angles(seconds: np.ndarray | Tensor) -> list[np.ndarray | Tensor]:
    """Return how far each time is through each cycle, in radians."""
    return [seconds % cycle * np.float64(2 * np.pi) / cycle for cycle in _CYCLES]
