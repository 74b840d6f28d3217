"""Encode blocks of rows as TFRecord bytes, and decode them, in either of the two layouts."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardmill.arrays import lengths_of, nest, pad
from shardmill.dataset.columns import Column, Packed, group_columns, pack, row_count, unpack
from shardmill.dataset.records import FOOTER_BYTES, HEADER_BYTES, example_class, frame, payloads, set_footers
from shardmill.dataset.row_examples import encode_examples

# The `rows` layout encodes a column at a time, which pays off only over many rows.
_BLOCKS_AT_ONCE = 64
# In the `rows` layout, the feature that holds a float64 label. `label` itself is rounded to the float32 that
# tf.Transform's feature spec promises.
_EXACT_LABEL = "label/float64"


class BlocksLayout:
    """Stores a whole block as one Example, with one bytes feature for each group of columns."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.groups = group_columns(columns)

    def encode(self, packed: Packed, block_rows: int) -> Iterator[bytes | memoryview]:
        """Yield the bytes of each block of `block_rows` rows. The last block may have fewer."""
        whole, done = row_count(packed) // block_rows, 0
        if whole > 1 and (spans := self.spans(block_rows)):
            # Whole blocks differ only in their arrays, so all are filled in at once from the first.
            first = np.frombuffer(frame(self._example(packed, slice(block_rows))), np.uint8)
            blocks, done, end = np.empty((whole, len(first)), np.uint8), whole * block_rows, 0
            for array, span in zip(packed.values(), spans, strict=True):
                blocks[:, end : span.start], end = first[end : span.start], span.stop
                source = np.ascontiguousarray(array)[:, :done].reshape(len(array), whole, -1).view(np.uint8)
                blocks[:, span].reshape(whole, len(array), -1)[:] = source.swapaxes(0, 1)
            set_footers(blocks)
            yield from (each.data for each in blocks)
        for start in range(done, row_count(packed), block_rows):
            yield frame(self._example(packed, slice(start, start + block_rows)))

    def _example(self, packed: Packed, rows: slice) -> bytes:
        # Each block gets a new message, because protobuf's arena never frees what a message has held.
        block = example_class()()
        for name, array in packed.items():
            part = array[:, rows]
            values = part.ravel().tolist() if part.dtype == object else [part.tobytes()]
            block.features.feature.add(key=name).value.bytes_list.value.extend(values)
        return block.SerializeToString()

    def decode(self, block: bytes, rows: int) -> Packed:
        """Return the arrays in a block of `rows` rows, whose checksum the caller has verified."""
        entries = example_class().FromString(memoryview(block)[HEADER_BYTES:-FOOTER_BYTES]).features.feature
        packed = {}
        for group, entry in zip(self.groups, entries, strict=True):
            cells, dtype = entry.value.bytes_list.value, group.stored
            flat = np.array(cells[:], dtype) if group.first.is_string else np.frombuffer(cells[0], dtype)
            packed[group.name] = flat.reshape(group.shape(rows))
        return packed

    def spans(self, rows: int) -> list[slice] | None:
        """Return where each group's array lies in a block of so many rows, or None if that varies."""
        if any(group.first.is_string for group in self.groups):
            return None
        block, sizes, ends = example_class()(), [], []
        for group in self.groups:
            sizes.append(math.prod(group.shape(rows)) * group.stored.itemsize)
            block.features.feature.add(key=group.name).value.bytes_list.value.append(bytes(sizes[-1]))
            ends.append(block.features.ByteSize())  # an array is the last thing in its entry
        before = HEADER_BYTES + block.ByteSize() - ends[-1]
        return [slice(before + end - size, before + end) for size, end in zip(sizes, ends, strict=True)]


class RowsLayout:
    """Stores each row as one Example, as tf.Transform's own coder does. It has `BlocksLayout`'s methods."""

    def __init__(self, columns: Sequence[Column]) -> None:
        from tfx_bsl.coders import example_coder

        self.groups = group_columns(columns)
        self._coder = example_coder
        # A sparse column is stored unpadded, so its lengths give its mask.
        implied = {f"{column.name}_mask" for column in columns if column.sparse}
        self._columns = [column for column in columns if column.name not in implied]
        self._has_exact_label = any((each.role, each.stored) == ("label", "float64") for each in columns)

    def encode(self, packed: Packed, block_rows: int) -> Iterator[bytes]:
        arrays, step = unpack(self.groups, packed), block_rows * _BLOCKS_AT_ONCE
        for start in range(0, row_count(packed), step):
            part = {name: array[start : start + step] for name, array in arrays.items()}
            features = {column.name: _as_lists(column, part) for column in self._columns}
            if self._has_exact_label:
                features[_EXACT_LABEL] = features["label"]
                features["label"] = _as_lists(Column.plain("label", "label", "float32"), part)
            examples = encode_examples(features).to_pylist()
            for first in range(0, len(examples), block_rows):
                yield b"".join(map(frame, examples[first : first + block_rows]))

    def decode(self, block: bytes, rows: int) -> Packed:
        batch = self._coder.ExamplesToRecordBatchDecoder().DecodeBatch(list(payloads(block)))
        arrays = {}
        for column in self._columns:
            lists = batch[_EXACT_LABEL if self._has_exact_label and column.role == "label" else column.name]
            values = lists.flatten().to_numpy(zero_copy_only=False)
            if column.sparse:
                filler = b"" if column.is_string else 0
                values, mask = pad(values, lengths_of(lists), column.shape[0], filler)
                arrays[f"{column.name}_mask"] = mask
            elif column.stored == "float64":
                values = np.frombuffer(b"".join(values), "<f8")
            arrays[column.name] = values.reshape(rows, *column.shape)
        return pack(self.groups, arrays)

    def spans(self, rows: int) -> None:
        return None


def _as_lists(column: Column, arrays: dict[str, np.ndarray]) -> pa.Array:
    """Return a column as one list for each row, in a type that an Example can hold."""
    array = arrays[column.name]
    lengths = np.full(len(array), math.prod(column.shape))
    if column.sparse:
        mask = arrays[f"{column.name}_mask"]
        array, lengths = array[mask], mask.sum(axis=1)
    if column.stored == "float64":  # an Example has no such type, and rounding would change a kept value
        buffers = [None, pa.py_buffer(array.tobytes())]
        cells = pa.FixedSizeBinaryArray.from_buffers(pa.binary(column.row_bytes), len(array), buffers)
        return nest(cells.cast(pa.large_binary()), np.ones(len(array), np.int64))
    if column.is_string:
        return nest(pa.array(array.ravel(), pa.large_binary()), lengths)
    return nest(pa.array(array.ravel().astype(np.float32 if array.dtype.kind == "f" else np.int64)), lengths)


Layout = BlocksLayout | RowsLayout


def make_layout(name: str, columns: Sequence[Column]) -> Layout:
    """Return the layout named "blocks" or "rows", set up for these columns."""
    return BlocksLayout(columns) if name == "blocks" else RowsLayout(columns)
