"""Read cells as category tokens, or as `keep` values that are carried unchanged."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import entries_and_indices, filled, floats, is_bytes, is_text, plain, plain_type
from shardmill.reading.cells import Habits, Unreadable

# It is made from buffers, because `pa.array` would import pandas.
_EMPTY = pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(bytes(16)), pa.py_buffer(b"")])


def to_tokens(cells: pa.Array, habits: Habits, as_class: bool = False) -> pa.DictionaryArray:
    """Return cells as bytes in a dictionary, with the empty token for missing and no nulls.

    The dictionary's entries may repeat or go unused. `as_class` also applies `class_names`, for a label.
    """
    _refuse_nested(plain_type(cells))
    values, indices = entries_and_indices(cells)
    tokens = habits.as_tokens(values.cast(pa.large_binary()) if is_bytes(values.type) else _spelt(values))
    tokens = pa.concat_arrays([(class_names(tokens) if as_class else tokens).cast(pa.large_binary()), _EMPTY])
    index_type = np.int8 if len(tokens) <= 2**7 else np.int16 if len(tokens) <= 2**15 else np.int32
    return pa.DictionaryArray.from_arrays(filled(indices, index_type, len(values)), tokens, safe=False)


def class_names(text: pa.Array) -> pa.Array:
    """Give one name to a class that exports spell differently: `1.0` is `1`, and `TRUE` is `true`."""
    text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
    text = pc.replace_substring_regex(text, "^T(?:RUE|rue)$", "true")
    return pc.replace_substring_regex(text, "^F(?:ALSE|alse)$", "false")


def _spelt(values: pa.Array) -> pa.Array:
    """Return values of any single type as text."""
    if not pa.types.is_floating(values.type):
        return values if is_text(values.type) else values.cast(pa.string())
    # pandas turns integer codes into floats wherever one is missing; 7.0 must stay the token "7".
    numbers = floats(values)
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
    digits = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole).cast(pa.string())
    return pc.if_else(whole | np.isnan(numbers), digits, values.cast(pa.string()))


def _refuse_nested(kind: pa.DataType) -> None:
    if pa.types.is_nested(kind) or pa.types.is_interval(kind):
        raise Unreadable(f"it holds {kind}, not single values")


def to_kept(cells: pa.Array, habits: Habits) -> pa.Array:
    """Return a `keep` column in its own type, with text trimmed. Raise Unreadable if it is nested."""
    cells = plain(cells)
    _refuse_nested(cells.type)
    return habits.trimmed(cells) if is_text(cells.type) else cells


def kept_dtype(cells: pa.Array) -> str | None:
    """Return the dtype that holds these cells exactly in a shard, or None if they have Arrow's null type."""
    kind, types = cells.type, pa.types
    if types.is_null(kind):
        return None
    if types.is_boolean(kind):
        return "bool"
    if types.is_integer(kind) and kind != pa.uint64():
        return "int64"
    if types.is_floating(kind):
        return "float32" if kind == pa.float32() else "float64"
    return "bytes" if is_bytes(kind) else "text"
