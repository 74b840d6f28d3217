"""Score typed rows with an exported model, and give its outputs as Arrow columns."""

import json
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardmill.limits import MIB
from shardmill.serving.loaded_model import LoadedModel, row_bytes_of

# The model's outputs for one batch of scores.
_BATCH_BYTES = 16 * MIB
# A reader holds the names once for each row, so a longer list of classes is only in the file's metadata.
_LISTED_CLASSES = 100


def score_rows(
    model: LoadedModel, typed: pa.RecordBatch, is_usable: np.ndarray, kept: Collection[str]
) -> Iterator[pa.RecordBatch]:
    """Yield the rows' `kept` columns and their scores, in batches of a bounded size.

    The rows must have been read with the model's `fields`. One that is not usable keeps its place, with
    nulls. So does a kept column that the rows lack, as new data may lack the label.
    """
    classes = model.served.classes
    step = max(1, _BATCH_BYTES // row_bytes_of(model.serve.structured_outputs))
    for start in range(0, max(1, typed.num_rows), step):  # even no rows tell the columns' types
        rows, usable = typed.slice(start, step), is_usable[start : start + step]
        columns = {name: rows[name] if name in rows.schema.names else pa.nulls(len(rows)) for name in kept}
        outputs = _outputs(model, rows if usable.all() else rows.filter(usable))
        scores, metadata = {name: _as_cells(values) for name, values in outputs.items()}, None
        if "probability" in outputs and outputs["probability"].shape[1:] == (len(classes),):
            metadata = {"classes": json.dumps(classes, ensure_ascii=False)}
            for name, cells in _about_classes(classes, outputs["probability"]).items():
                scores[_unused(name, kept)] = cells
        if not usable.all():
            places = pa.array(np.cumsum(usable) - 1, mask=~usable)
            scores = {name: cells.take(places) for name, cells in scores.items()}
        yield pa.record_batch(columns | scores, metadata=metadata)


def _outputs(model: LoadedModel, rows: pa.RecordBatch) -> dict[str, np.ndarray]:
    """Return each output of the model's serving signature, in the order of their names."""
    results = list(model.outputs_in_calls(rows.select([field.name for field in model.fields.values()])))
    return {
        name: _joined([result[name] for result in results], spec)
        for name, spec in sorted(model.serve.structured_outputs.items())
    }


def _joined(parts: list[np.ndarray], spec: tf.TensorSpec) -> np.ndarray:
    """Join one output's values from any number of calls."""
    return np.concatenate([np.empty((0, *spec.shape[1:]), spec.dtype.as_numpy_dtype), *parts])


def _as_cells(values: np.ndarray) -> pa.Array:
    """Return an output as a column. Several values for a row become a list."""
    is_text = values.dtype == object
    cells = pa.array(values, pa.binary()).cast(pa.string()) if is_text else pa.array(values.ravel())
    if values.ndim == 1:
        return cells
    return pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32) * values.shape[1], cells)


def _about_classes(classes: tuple[str, ...], probability: np.ndarray) -> dict[str, pa.Array]:
    """Return the predicted class's probability, and the names of all classes unless they are too many."""
    columns = {"confidence": pa.array(probability.max(axis=1))}
    if len(classes) <= _LISTED_CLASSES:
        columns["classes"] = pa.array([classes], pa.list_(pa.string())).take(np.zeros(len(probability), int))
    return columns


def _unused(name: str, taken: Collection[str]) -> str:
    """Return the name with as many `_` as it needs to differ from all `taken`, even to SQL."""
    folded = {each.casefold() for each in taken}
    while name in folded:
        name += "_"
    return name
