"""The split hash, `xxh3-sum-v1`. Changing anything here moves rows between users' splits.

A cell hashes by its meaning: 7, 7.0 and "7" agree, times agree with their seconds since 1970, and a missing
cell adds nothing. Each cell's hash is mixed with its column's plain name and the row's are summed, so column
order, file format and new empty columns make no difference.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardmill.reading.cells import Habits, distinct, flags, is_bytes, is_list, is_text, plain
from shardmill.reading.fields import Field
from shardmill.reading.lists import lengths_of, offsets_of, sum_by_row
from shardmill.reading.numbers import spelt_numbers, to_numbers
from shardmill.reading.timestamps import iso_seconds, to_seconds
from shardmill.sources.base import plain_name

_EXACT_INTEGERS = 2.0**53
_UTC = Field("", "", "timestamp")


def assign_splits(
    columns: Mapping[str, pa.Array], habits: Habits, eval_share: float, test_share: float
) -> np.ndarray:
    """Each row's position in `SPLITS`. Eval and test take opposite ends, so resizing one leaves the other."""
    total = sum(_salted(_hash(cells, habits), name) for name, cells in columns.items())
    position = (_mix(np.asarray(total, np.uint64)) >> np.uint64(11)) / 2.0**53
    return np.select([position < eval_share, position >= 1 - test_share], [1, 2], 0).astype(np.int8)


def hash_bytes(values: pa.Array) -> np.ndarray:
    """XXH3 of each value; `map` keeps the loop out of the interpreter."""
    objects = values.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, objects), np.uint64, len(values))


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _salted(hashes: np.ndarray, name: str) -> np.ndarray:
    salt = np.uint64(xxhash.xxh3_64_intdigest(plain_name(name).encode()))
    return _mix(hashes ^ salt) * (hashes != 0)


def _hash_numbers(numbers: np.ndarray) -> np.ndarray:
    # Adding 0.0 turns -0.0 into 0.0; inverting the bits keeps zero apart from missing.
    return ~(numbers + 0.0).view(np.uint64) * ~np.isnan(numbers)


def _hash(cells: pa.Array, habits: Habits) -> np.ndarray:
    """0 for a missing cell."""
    types = pa.types
    if types.is_dictionary(cells.type) or is_text(cells.type):
        values, positions = distinct(cells)
        return (_hash_text(values, habits) if is_text(values.type) else _hash(values, habits))[positions]
    cells = plain(cells)
    kind = cells.type
    if types.is_map(kind):
        return _hash(cells.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), habits)
    if is_list(kind):
        lengths = lengths_of(cells)
        places = np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)
        return sum_by_row(_mix(_hash(cells.flatten(), habits) + places.astype(np.uint64)), lengths)
    if types.is_struct(kind):
        parts = (
            _salted(_hash(child, habits), field.name)
            for field, child in zip(kind, cells.flatten(), strict=True)
        )
        return sum(parts, np.zeros(len(cells), np.uint64))
    if is_bytes(kind):
        return hash_bytes(cells) * flags(pc.greater(pc.binary_length(cells), 0))
    if types.is_timestamp(kind) or types.is_date(kind):
        return _hash_numbers(to_seconds(cells, _UTC, habits)[0])
    if types.is_time(kind) or types.is_decimal(kind) or is_text(kind):
        return _hash(cells.cast(pa.large_string()), habits)
    if types.is_union(kind) or types.is_interval(kind) or types.is_run_end_encoded(kind):
        return np.zeros(len(cells), np.uint64)
    numbers = to_numbers(cells, habits)[0]
    hashes = _hash_numbers(numbers)
    if types.is_integer(kind) and (inexact := np.abs(numbers) >= _EXACT_INTEGERS).any():
        hashes[inexact] = hash_bytes(cells.filter(inexact).cast(pa.string()))
    return hashes


def _hash_text(values: pa.Array, habits: Habits) -> np.ndarray:
    text = habits.as_quantities(values)
    numbers = spelt_numbers(text, habits.decimal or ".")
    if habits.decimal is None and (commas := np.isnan(numbers) & flags(pc.match_substring(text, ","))).any():
        numbers[commas] = spelt_numbers(text.filter(commas), ",")
    numbers = np.where(np.isnan(numbers), iso_seconds(text, _UTC), numbers)
    hashes = _hash_numbers(numbers)
    worded = ~(np.abs(numbers) < _EXACT_INTEGERS) & flags(text.is_valid())
    hashes[worded] = hash_bytes(text.filter(worded))
    return hashes
