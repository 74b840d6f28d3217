"""The `number` and `number_list` feature types."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill import progress
from shardmill.arrays import floats, lengths_of, pad
from shardmill.dataset.columns import Column
from shardmill.features.base import FeatureType, ListType, Lookup, Merged, Tensor, warn_of_no_values
from shardmill.features.fitted import FittedFeature
from shardmill.features.vocabulary import Vocabulary
from shardmill.reading.fields import Field
from shardmill.spec.features import NumberList, Scaled
from shardmill.statistics import Merger, QuantileSketch, inlier_range, signed_log

_QUANTILES = np.linspace(0, 1, 101)
_SAMPLE = (np.arange(1024) + 0.5) / 1024  # the quantiles that stand for a column's values
# Values are flattened if the stored type has fewer steps than this within one standard deviation of them.
_LEAST_STEPS = 32
_LARGEST = float(np.finfo(np.float32).max)
# The `own` of a fit that left far outliers out.
_DRAWN_IN = {"outliers": "drawn in"}


class NumberType(FeatureType[Scaled]):
    """A number, scaled by the train split's statistics. A missing one takes the mean."""

    kind = "number"
    raw_dtype = "float64"

    def merger(self, options: Scaled, spill_folder: Path) -> Merger | None:
        return QuantileSketch()

    def fit(self, name: str, options: Scaled, merged: Merged) -> FittedFeature:
        return fit_scaling(name, options.type, merged, options.log, options.scale)

    def columns(self, name: str, fit: FittedFeature) -> list[Column]:
        return [Column.plain(name, "number", "float32")]

    def encode(self, cells: pa.Array, fit: FittedFeature, vocabulary: Vocabulary | None) -> list[np.ndarray]:
        return [scaled(floats(cells), fit)]

    def graph(self, raw: Tensor, fit: FittedFeature, lookup: Lookup | None) -> list[Tensor]:
        return [scaled_in_graph(raw, fit)]

    def shared_form(self, fit: FittedFeature) -> Hashable | None:
        return fit.log if fit.origin_and_unit and fit.own != _DRAWN_IN else None

    def graph_of_many(self, raw: Tensor, fits: Sequence[FittedFeature], lookup: Lookup | None) -> Tensor:
        statistics = np.array([(fit.mean, *(fit.origin_and_unit or ())) for fit in fits])
        means, origins, units = statistics.T[..., None]
        return _finite_in_graph((_filled_in_graph(raw, fits[0].log, means) - origins) / units)


class NumberListType(ListType):
    """A list of numbers, which all share one scaling.

    With a `shape` it needs no mask, since every list is whole or missing. A missing one is all means.
    """

    kind = "number"
    item = NumberType()

    def field(self, name: str, options: NumberList) -> Field:
        shape = tuple(options.shape or ())
        return replace(super().field(name, options), size=math.prod(shape) if shape else None, shape=shape)

    def fit(self, name: str, options: NumberList, merged: Merged) -> FittedFeature:
        if not options.shape:
            return super().fit(name, options, merged)
        return self.item.fit(name, options, merged).model_copy(update={"shape": tuple(options.shape)})

    def encode(self, cells: pa.Array, fit: FittedFeature, vocabulary: Vocabulary | None) -> list[np.ndarray]:
        if fit.padded:
            return super().encode(cells, fit, vocabulary)
        values, _ = pad(floats(cells.flatten()), lengths_of(cells), fit.length, np.nan)
        return [scaled(values, fit).reshape(-1, *fit.shape)]

    def graph(self, raw: Tensor, fit: FittedFeature, lookup: Lookup | None) -> list[Tensor]:
        import tensorflow as tf

        if fit.padded:
            return super().graph(raw, fit, lookup)
        values = raw.to_tensor(np.float64("nan"), shape=[None, fit.length])
        return [tf.reshape(scaled_in_graph(values, fit), [-1, *fit.shape])]


def fit_scaling(name: str, type_name: str, merged: Merged, log: bool, scale: str) -> FittedFeature:
    """Return the statistics that `scaled` uses. They are all 0 if the train split has no value.

    Far outliers are left out of them only if they would flatten the other values in the stored type.
    """
    summary, sketch = merged.summary, merged.merger
    moments = summary.logged if log else summary.plain
    if not moments.count:
        warn_of_no_values(name)
        return FittedFeature(type=type_name, log=log, scale=scale, boundaries=(0, 0) * (scale == "quantiles"))
    assert isinstance(sketch, QuantileSketch)
    points = np.array([summary.low, *sketch.quantiles(_QUANTILES[1:-1]), summary.high])
    points = signed_log(points) if log else points
    statistics = {"mean": moments.mean, "std": moments.std, "low": points[0], "high": points[-1]}
    boundaries = tuple(points) if scale == "quantiles" else ()
    fit = FittedFeature(type=type_name, log=log, scale=scale, boundaries=boundaries, **statistics)
    return _kept_apart(name, fit, sketch.quantiles(_SAMPLE), merged) if fit.origin_and_unit else fit


def _kept_apart(name: str, fit: FittedFeature, sample: np.ndarray, merged: Merged) -> FittedFeature:
    """Return a fit under which the usual values stay distinct when stored, or warn if none is allowed.

    That is `fit` itself, unless its far outliers flatten them. `sample` holds even quantiles of the values.
    """
    summary, stored = merged.summary, merged.float_dtype
    counts = np.full(len(sample), summary.plain.count / len(sample))
    ends = np.array(inlier_range(sample, counts, summary.low, summary.high))
    outliers = [each for each in (summary.low, summary.high) if each not in ends]
    usual = sample[(ends[0] <= sample) & (sample <= ends[1])]
    usual, ends = (signed_log(usual), signed_log(ends)) if fit.log else (usual, ends)
    if not usual.size or usual[0] == usual[-1]:
        return fit
    if fit.scale == "none":
        _warn_of_rounding(name, usual, stored)
        return fit
    if not (outliers and _is_flattened(usual, fit, stored)):
        return fit
    text = (
        f"features.{name} is scaled without its far outliers, such as {max(outliers, key=abs):.15g}, which "
        f"would flatten its other values in {stored}. If they stand for unknown values, list them under the "
        "source's `missing`."
    )
    progress.emit(progress.Note(text, warning=True))
    mean = usual.mean()
    if mean in usual[usual < usual[-1]]:  # a missing value takes the mean, and must not look like a real one
        mean = (mean + usual[usual > mean][0]) / 2
    statistics = {"mean": mean, "std": usual.std(), "low": ends[0], "high": ends[1]}
    return fit.model_copy(update={key: float(each) for key, each in statistics.items()} | {"own": _DRAWN_IN})


def _is_flattened(usual: np.ndarray, fit: FittedFeature, stored: str) -> bool:
    """Return whether the scaled values have too few steps between them, or all lie within one step of 1."""
    assert fit.origin_and_unit is not None
    origin, unit = fit.origin_and_unit
    return usual.std() < float(np.finfo(stored).eps) * max(_LEAST_STEPS * abs(usual.mean() - origin), unit)


def _warn_of_rounding(name: str, usual: np.ndarray, stored: str) -> None:
    """Warn if unscaled values lie so far from 0 that storing them rounds their differences away."""
    largest = float(np.finfo(stored).max)
    held = usual[np.abs(usual) <= largest]  # materialize refuses the others
    if (error := np.abs(held.astype(stored) - held).max(initial=0)) > usual.std() / _LEAST_STEPS:
        text = (
            f"features.{name} has `scale: none`, and {stored} rounds its values by up to {error:.3g}, where "
            f"their standard deviation is {usual.std():.3g}. Remove `scale: none` to keep them apart."
        )
        progress.emit(progress.Note(text, warning=True))


def scaled(values: np.ndarray, fit: FittedFeature) -> np.ndarray:
    """Return float64 `values` as the finite float32 that the model takes, with the mean in place of NaN.

    If the fit left far outliers out, a value beyond `low` or `high` goes on from there by the logarithm of
    its distance, and so keeps its order.
    """
    values = signed_log(values) if fit.log else values.copy()
    np.copyto(values, fit.mean, where=np.isnan(values))
    if line := fit.origin_and_unit:
        values -= line[0]
        values /= line[1]
        if fit.own == _DRAWN_IN:
            within = values.clip(*_scaled_ends(fit, *line))
            values = within + signed_log(values - within)
    elif fit.scale == "quantiles":
        values = np.interp(values, *_rank_knots(fit.boundaries))
    else:
        values = 0.5 + 0.5 * np.tanh(values / 2)  # the sigmoid, as tft.scale_to_0_1 treats a constant column
    return values.clip(-_LARGEST, _LARGEST, out=values).astype(np.float32)


def scaled_in_graph(values: Tensor, fit: FittedFeature) -> Tensor:
    """Do in TensorFlow what `scaled` does."""
    import tensorflow as tf

    values = _filled_in_graph(values, fit.log, np.float64(fit.mean))
    if line := fit.origin_and_unit:
        values = (values - np.float64(line[0])) / np.float64(line[1])
        if fit.own == _DRAWN_IN:
            within = tf.clip_by_value(values, *_scaled_ends(fit, *line))
            values = within + _signed_log_in_graph(values - within)
    elif fit.scale == "quantiles":
        values = _ranks_in_graph(values, fit.boundaries)
    else:
        values = tf.sigmoid(values)
    return _finite_in_graph(values)


def _filled_in_graph(values: Tensor, log: bool, mean: np.float64 | np.ndarray) -> Tensor:
    import tensorflow as tf

    values = _signed_log_in_graph(values) if log else values
    return tf.where(tf.math.is_nan(values), mean, values)


def _finite_in_graph(values: Tensor) -> Tensor:
    import tensorflow as tf

    return tf.cast(tf.clip_by_value(values, np.float64(-_LARGEST), np.float64(_LARGEST)), tf.float32)


def _scaled_ends(fit: FittedFeature, origin: float, unit: float) -> np.ndarray:
    return (np.array([fit.low, fit.high]) - origin) / unit


def _signed_log_in_graph(values: Tensor) -> Tensor:
    import tensorflow as tf

    return tf.sign(values) * tf.math.log1p(tf.abs(values))


def _rank_knots(boundaries: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct quantile boundaries, and for each the highest of its ranks.

    Interpolating between repeats would make the rank jump at a column's commonest values, where a rounding
    error at serving time would then change the model's input.
    """
    edges, repeats = np.unique(boundaries, return_counts=True)
    return edges, (np.cumsum(repeats) - 1) / (len(boundaries) - 1)


def _ranks_in_graph(values: Tensor, boundaries: tuple[float, ...]) -> Tensor:
    """Return each value's rank from 0 to 1, interpolated between the boundaries.

    Unlike tft.apply_buckets_with_interpolation, it works in float64 and has no jump at a repeated boundary.
    """
    import tensorflow as tf

    edges, ranks = map(tf.constant, _rank_knots(boundaries))
    above = tf.reshape(tf.searchsorted(edges, tf.reshape(values, [-1]), side="right"), tf.shape(values))
    lower, upper = tf.maximum(above - 1, 0), tf.minimum(above, edges.shape[0] - 1)
    start, end = tf.gather(edges, lower), tf.gather(edges, upper)
    least, most = tf.gather(ranks, lower), tf.gather(ranks, upper)
    share = tf.math.divide_no_nan(values - start, end - start)
    return tf.ensure_shape(least + share * (most - least), values.shape)
