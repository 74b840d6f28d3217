"""Load an exported model, and turn typed cells into the tensors that it takes."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from shardmill.arrays import floats, is_list, lengths_of, pad, plain
from shardmill.reading.typed_rows import UnusableColumn
from shardmill.serving.served import Served, signature_name
from shardmill.storage.files import plainly_named

# The bytes are few, because a model's activations can be hundreds of times the size of an image that goes in.
_CALL_ROWS, _CALL_BYTES = 4096, 2**19
_MADE_BYTES, _LEAST_CALL_ROWS = 2**23, 32


def in_calls(rows: pa.RecordBatch, made_bytes: int = 1) -> Iterator[pa.RecordBatch]:
    """Cut rows into batches that are small enough for one call of a model.

    `made_bytes` is the size of what the model makes of each row, which the row's own size does not tell.
    """
    if 0 < rows.num_rows <= _LEAST_CALL_ROWS:
        return iter([rows])
    row_bytes = max(1, sum(map(_decoded_bytes, rows.columns)) // max(1, rows.num_rows))
    step = call_rows(made_bytes, row_bytes)
    return (rows.slice(start, step) for start in range(0, rows.num_rows, step))


def call_rows(made_bytes: int, raw_bytes: int = 1) -> int:
    """Return how many rows of these sizes go into one call of a model."""
    return max(_LEAST_CALL_ROWS, min(_CALL_ROWS, _CALL_BYTES // raw_bytes, _MADE_BYTES // made_bytes))


def _decoded_bytes(cells: pa.Array) -> int:
    """Return the size of typed cells as tensors, in which a token takes room each time that it occurs."""
    values = cells.flatten() if is_list(cells.type) else cells
    if not pa.types.is_dictionary(values.type):
        return cells.nbytes
    return cells.nbytes + (pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)


def _as_numpy(values: pa.Array, dtype: tf.DType) -> np.ndarray:
    if pa.types.is_dictionary(values.type) and len(values.dictionary) <= _CALL_ROWS:
        return values.dictionary.to_numpy(zero_copy_only=False)[values.indices.to_numpy()]
    if dtype == tf.float64 and values.type != pa.float64():
        return floats(plain(values))
    return plain(values).to_numpy(zero_copy_only=False)


def row_bytes_of(tensors: Mapping[str, tf.Tensor | tf.TensorSpec]) -> int:
    """Return the size of one row of dense tensors. A string counts as the 8 bytes that refer to it."""
    sizes = {name: 8 if each.dtype == tf.string else each.dtype.size for name, each in tensors.items()}
    return sum(sizes[name] * math.prod(n or 1 for n in each.shape[1:]) for name, each in tensors.items())


class LoadedModel:
    """An exported model in memory. `outputs_for(arrays(inputs))` gives its predictions."""

    def __init__(self, folder: Path) -> None:
        self.module = tf.saved_model.load(plainly_named(folder))
        self.serve = self.module.signatures["serving_default"]
        self.specs = self.serve.structured_input_signature[1]
        self.served = Served.load(folder)
        self.fields = self.served.fields()
        # Padded lists, decoded images and the probabilities of many classes can dwarf the raw row.
        features = self.module._features.concrete_functions[0].structured_outputs
        self.made_bytes = row_bytes_of(features) + row_bytes_of(self.serve.structured_outputs)

    def takes_pixels(self, image: str) -> bool:
        """Tell whether the model takes an image feature as arrays of pixels, and not as files."""
        return self.specs[signature_name(image)].dtype == tf.uint8

    def request(self, inputs: Mapping[str, pa.Array]) -> dict[str, tf.Tensor]:
        """Return the `arrays` of the inputs as the tensors that the model's functions take."""
        return {key: tf.constant(each, self.specs[key].dtype) for key, each in self.arrays(inputs).items()}

    def outputs_in_calls(self, inputs: pa.RecordBatch) -> Iterator[dict[str, np.ndarray]]:
        """Yield the outputs for any number of rows, call by call. They have a column for each of `fields`."""
        for part in in_calls(inputs, self.made_bytes):
            yield self.outputs_for(self.arrays(dict(zip(self.fields, part.columns, strict=True))))

    def outputs_for(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the outputs of the serving signature for its inputs."""
        groups, call = self._stacked
        stacks = (
            np.stack([arrays[key] for key in keys]) if len(keys) > 1 else arrays[keys[0]][None]
            for keys in groups
        )
        tensors = [
            tf.constant(each, self.specs[keys[0]].dtype) for keys, each in zip(groups, stacks, strict=True)
        ]
        return {name: each.numpy() for name, each in call(*tensors).items()}

    @cached_property
    def _stacked(self) -> tuple[list[list[str]], Callable[..., dict[str, tf.Tensor]]]:
        """The inputs in groups of one type and size, and a function that takes each group as one tensor.

        For a few rows, handing over each of many inputs takes several times as long as the model itself.
        """
        groups: dict[object, list[str]] = {}
        lists = {
            signature_name(name) for name in self.fields if signature_name(f"{name}_lengths") in self.specs
        }
        for key, spec in self.specs.items():
            is_by_row = spec.shape.rank == 1 and key not in lists
            groups.setdefault(spec.dtype if is_by_row else key, []).append(key)

        def call(*stacks: tf.Tensor) -> dict[str, tf.Tensor]:
            pairs = zip(groups.values(), stacks, strict=True)
            return self.serve(
                **{key: each for keys, own in pairs for key, each in zip(keys, tf.unstack(own), strict=True)}
            )

        firsts = ((len(keys), self.specs[keys[0]]) for keys in groups.values())
        specs = [tf.TensorSpec([count, *spec.shape], spec.dtype) for count, spec in firsts]
        return list(groups.values()), tf.function(call, autograph=False).get_concrete_function(*specs)

    def arrays(self, inputs: Mapping[str, pa.Array]) -> dict[str, np.ndarray]:
        """Return the signature's inputs for `inputs`, which has the typed cells of each of `fields`.

        Raise DataError if an image comes as files and the model takes arrays, or the other way round.
        """
        request = {}
        for name, field in self.fields.items():
            cells, key, lengths_key = inputs[name], signature_name(name), signature_name(f"{name}_lengths")
            spec, lengths = self.specs[key], lengths_of(cells) if is_list(cells.type) else None
            if field.kind == "image" and (lengths is None) == self.takes_pixels(name):
                why = f"was trained on {'arrays of pixels' if self.takes_pixels(name) else 'image files'}"
                error = UnusableColumn(f"The model {why}, so {field.column!r} must hold those.")
                raise error.about(field.column, f"the model {why}", is_of_type=True)
            values = _as_numpy(cells if lengths is None else cells.flatten(), spec.dtype)
            # A `preprocessing_fn` may have an input of its own that is called NAME_lengths.
            if lengths is not None and lengths_key in self.specs and lengths_key not in self.fields:
                request[lengths_key] = lengths
            elif lengths is not None and field.wrap:
                values = pad(values, lengths, 1, b"" if spec.dtype == tf.string else np.nan)[0]
            request[key] = values.ravel() if spec.shape.rank == 1 else values.reshape(-1, *spec.shape[1:])
        return request
