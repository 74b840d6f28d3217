"""Score rows as they were ingested, with an exported model.

Slices, the gate and warm starts need raw values, and the shards hold only what one transform made of them.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from shardmill.arrays import floats, is_bytes, is_text, lengths_of, nest, plain
from shardmill.features.encoding import encode_others
from shardmill.features.fitted import Fitted, transform_folder
from shardmill.features.output_values import single_values
from shardmill.labels.registry import task_of
from shardmill.labels.tally import Scored
from shardmill.reading.chunks import read_chunk
from shardmill.reading.images import pixels_of
from shardmill.reading.tfx_schema import INPUT_PREFIX
from shardmill.serving.loaded_model import LoadedModel, in_calls
from shardmill.serving.served import signature_name
from shardmill.storage.files import StorePath

from ..base import Chunks, Feeds
from ..export.serving_inputs import UserFnTransform


def read_rows(chunks: Chunks, made_bytes: int = 1) -> Iterator[pa.RecordBatch]:
    """Yield the rows of ingested chunks, in batches that are small enough for a model.

    `made_bytes` is the size of what the model makes of each row.
    """
    for path in chunks:
        yield from in_calls(read_chunk(path), made_bytes)


class Exported(LoadedModel):
    """An exported model that takes ingested rows.

    Without `feeds`, each input is fed by the column that is named as its own field.
    """

    def __init__(self, folder: Path, feeds: Feeds | None = None) -> None:
        super().__init__(folder)
        self._feeds = feeds or {name: field.name for name, field in self.fields.items()}

    def scores(self, rows: pa.RecordBatch) -> np.ndarray:
        """Return the model's logits, or its quantities in the label's units."""
        return self.module._scores(self._request(rows)).numpy()

    def features(self, rows: pa.RecordBatch) -> dict[str, np.ndarray]:
        """Return what the model's own transform makes of the rows."""
        return {name: each.numpy() for name, each in self.module._features(self._request(rows)).items()}

    def _request(self, rows: pa.RecordBatch) -> dict[str, tf.Tensor]:
        return self.request({name: self._as_raw(name, rows[each]) for name, each in self._feeds.items()})

    def _as_raw(self, name: str, cells: pa.Array) -> pa.Array:
        """Return raw values that the model's transform reads as these ingested cells.

        Ingest has cut text into words and decoded images, so those are put together again. For an encoder, it
        has left them as they were.
        """
        field = self.fields[name]
        if is_text(cells.type) or cells.type == pa.large_binary():
            return cells
        if field.kind == "text":
            words = plain(cells.flatten()).cast(pa.large_binary())
            return pc.binary_join(nest(words, lengths_of(cells)), pa.scalar(b" ", words.type))
        if field.kind != "image":
            return cells
        pixels = pixels_of(cells, field.shape)
        if self.specs[signature_name(name)].dtype == tf.uint8:
            return pa.FixedSizeListArray.from_arrays(pa.array(pixels.ravel()), pixels[0].size)
        files = tf.io.encode_png(pixels.reshape(len(cells), *field.shape[:2], -1), compression=0)
        return pa.array(files.numpy(), pa.large_binary())


class Truth:
    """Gives ingested rows their labels and weights, as the transform in `analyzed` encodes them."""

    def __init__(self, analyzed: StorePath) -> None:
        self._folder, self.fitted = analyzed, Fitted.load(analyzed)
        assert self.fitted.label is not None
        self.task = task_of(self.fitted.label)

    def scored(self, rows: pa.RecordBatch, scores: np.ndarray) -> Scored:
        """Return a model's scores for `rows`, together with those rows' labels and weights."""
        user = self.fitted.user
        cells = {name: rows[name] for name in ("label", "weight") if name in rows.schema.names}
        if user and (user.label_output or user.weight_output):
            tensors = self.outputs(rows)
            if name := user.label_output:
                cells["label"] = single_values(tensors[name], name, self.task.takes_numbers)
            if name := user.weight_output:
                cells["weight"] = single_values(tensors[name], name, numeric=True)
        encoded = encode_others(self.fitted, cells)
        weights = encoded["weight"].astype(np.float32) if "weight" in encoded else None
        return Scored.of(encoded["label"].astype(self.task.column.dtype), scores, weights)

    def outputs(self, rows: pa.RecordBatch) -> dict[str, Any]:
        """Return all that the `preprocessing_fn` makes of the rows."""
        raw = {}
        for column in self._transform.inputs:
            lists = rows[INPUT_PREFIX + column]
            flat = plain(lists.flatten())
            values = flat.to_numpy(zero_copy_only=False) if is_bytes(flat.type) else floats(flat)
            tensor = tf.constant(values, tf.string if is_bytes(flat.type) else tf.float64)
            raw[column] = tf.RaggedTensor.from_row_lengths(tensor, lengths_of(lists))
        return self._transform(raw, tf.constant(rows.num_rows, tf.int64))

    @cached_property
    def _transform(self) -> UserFnTransform:
        """The transform with all its inputs, even those that only the label needs and serving leaves out."""
        assert self.fitted.user is not None
        return UserFnTransform(self.fitted.user, transform_folder(self._folder))
