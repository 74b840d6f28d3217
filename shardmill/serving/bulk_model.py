"""Score many rows with an exported model, after transforming them as the shards' rows were."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.features.encoding import Encoder
from shardmill.features.fitted import Fitted
from shardmill.limits import MIB
from shardmill.reading.text import to_words
from shardmill.serving.loaded_model import LoadedModel, call_rows
from shardmill.serving.served import TRAINING

_PART_BYTES = 32 * MIB  # of the features that are made at once


class BulkModel(LoadedModel):
    """An exported model whose graph of the transform is passed over, where the model allows that.

    The graph takes each cell's token as a string of its own, which costs many times as much as a small
    network. For a few rows it is the quicker form, because NumPy's has a fixed cost for each column.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._encoder = None
        if hasattr(self.module, "_from_transformed"):
            fitted = Fitted.load(folder / TRAINING)
            self._encoder = Encoder(fitted, folder / TRAINING)
            self._groups = fitted.input_groups

    def outputs_in_calls(self, inputs: pa.RecordBatch) -> Iterator[dict[str, np.ndarray]]:
        if self._encoder is None:
            yield from super().outputs_in_calls(inputs)
            return
        (call,), step = self.module._from_transformed.concrete_functions, call_rows(self.made_bytes)
        part_rows = step * max(1, _PART_BYTES // (step * self.made_bytes))
        for first in range(0, inputs.num_rows, part_rows):
            part = inputs.slice(first, part_rows)
            named = zip(self.fields.items(), part.columns, strict=True)
            cells = {name: to_words(own) if field.kind == "text" else own for (name, field), own in named}
            arrays = self._encoder.features(cells)
            for start in range(0, part.num_rows, step):
                stacks = [
                    np.stack(
                        [arrays[name][start : start + step] for name in group.names],
                        dtype=group.first.dtype,
                        casting="unsafe",
                    )
                    for group in self._groups
                ]
                yield {name: each.numpy() for name, each in call(*stacks).items()}
