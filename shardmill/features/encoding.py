"""Turn typed rows into the dataset's columns with Arrow and NumPy, which is how shards are written."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from shardmill.arrays import coded, flags, floats, is_bytes, is_coded, uncoded
from shardmill.dataset.columns import Column
from shardmill.features.fitted import Fitted, read_vocabulary
from shardmill.features.registry import transform_type
from shardmill.features.vocabulary import Vocabulary
from shardmill.labels.registry import task_of
from shardmill.storage.files import StorePath


class Encoder:
    """Applies a fitted transform, whose vocabularies are in `folder`, to batches of typed rows."""

    def __init__(self, fitted: Fitted, folder: StorePath) -> None:
        self._fitted = fitted
        self._names = {
            name: [each.name for each in transform_type(fit).columns(name, fit)]
            for name, fit in fitted.features.items()
        }
        self._vocabularies = {
            name: Vocabulary(read_vocabulary(folder, name)) for name in fitted.with_vocabulary
        }

    def __call__(self, rows: pa.RecordBatch) -> dict[str, np.ndarray]:
        """Return an array for each of the dataset's columns, by name."""
        cells = dict(zip(rows.schema.names, rows.columns, strict=True))
        return self.features(cells) | encode_others(self._fitted, cells)

    def features(self, cells: Mapping[str, pa.Array]) -> dict[str, np.ndarray]:
        """Return the arrays of the model's inputs alone."""
        outputs: dict[str, np.ndarray] = {}
        for name, fit in self._fitted.features.items():
            encode, vocabulary = transform_type(fit).encode, self._vocabularies.get(name)
            if is_coded(own := coded(cells[name])):
                places = own.indices.to_numpy()
                arrays = [each.take(places, axis=0) for each in encode(own.dictionary, fit, vocabulary)]
            else:
                arrays = encode(own, fit, vocabulary)
            outputs.update(zip(self._names[name], arrays, strict=True))
        return outputs


def encode_others(fitted: Fitted, cells: Mapping[str, pa.Array]) -> dict[str, np.ndarray]:
    """Return the arrays of the label, the weight, and those `keep` features that are among `cells`."""
    outputs = {}
    for column in fitted.columns:
        if column.role == "label" and fitted.label:
            outputs["label"] = task_of(fitted.label).encode(uncoded(cells["label"]))
        elif column.role == "weight":
            outputs["weight"] = floats(uncoded(cells["weight"]))
        elif column.role == "keep" and column.name in cells:
            outputs |= _kept(cells[column.name], column)
    return outputs


def _kept(cells: pa.Array, column: Column) -> dict[str, np.ndarray]:
    """Return a `keep` column's array, and `NAME_missing` where a missing value is stored as 0 or False."""
    if column.is_string:
        spelt = cells if is_bytes(cells.type) else cells.cast(pa.large_string())
        return {column.name: spelt.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)}
    values = cells.cast(pa.from_numpy_dtype(column.dtype))
    if pa.types.is_floating(values.type):
        return {column.name: values.to_numpy(zero_copy_only=False)}
    filled = values.fill_null(pa.scalar(0).cast(values.type)).to_numpy(zero_copy_only=False)
    return {column.name: filled, f"{column.name}_missing": flags(values.is_null())}
