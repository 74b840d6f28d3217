"""Small functions on Arrow and NumPy arrays that many modules share."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
# Many of Arrow's kernels lack these types, so each is cast to one that they have.
_PLAIN_TYPES = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.float16(): pa.float32(),
}
# A tf.Example has no single values, only lists of one. This name for the item marks such lists.
_FEATURE_ITEM = "feature_value"
_NUMPY_NUMBERS = (pa.float64(), pa.float32(), pa.int64())
_FEW_VALUES, _MOST_CODES = 4096, 2**20


def is_text(kind: pa.DataType) -> bool:
    """Return whether the type is any of Arrow's string types."""
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    """Return whether the type is any of Arrow's binary types."""
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    """Return whether the type is any of Arrow's list types. A map is not one."""
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def plain(cells: pa.Array) -> pa.Array:
    """Return the same values without dictionary, view or extension wrapping, and float16 as float32."""
    if isinstance(cells, pa.ExtensionArray):
        return plain(cells.storage)
    if pa.types.is_dictionary(cells.type):
        return plain(cells.dictionary).take(cells.indices)
    return cells.cast(_PLAIN_TYPES[cells.type]) if cells.type in _PLAIN_TYPES else cells


def plain_type(cells: pa.Array) -> pa.DataType:
    """Return the type that `plain` would give."""
    return plain_type(cells.dictionary) if isinstance(cells, pa.DictionaryArray) else plain(cells[:0]).type


def distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values followed by a null, and each cell's position among them.

    This lets work on text be done once for each value. A dictionary array keeps its own entries, which may
    repeat or go unused.
    """
    values, indices = entries_and_indices(cells)
    return pa.concat_arrays([values, pa.nulls(1, values.type)]), filled(indices, np.int32, len(values))


def entries_and_indices(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the two parts of cells as a dictionary array, which they may be already."""
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    encoded = cells if pa.types.is_dictionary(cells.type) else plain(cells).dictionary_encode()
    return plain(encoded.dictionary), encoded.indices


def filled(numbers: pa.Array, dtype: type, filler: float) -> np.ndarray:
    """Return numbers as `dtype`, with `filler` for null. Arrow's own ways test the cells one by one."""
    if isinstance(numbers, pa.ChunkedArray):
        numbers = numbers.combine_chunks()
    if not numbers.null_count:
        return numbers.to_numpy().astype(dtype, copy=False)
    (bitmap, data), count, start = numbers.buffers(), len(numbers), numbers.offset
    with np.errstate(invalid="ignore"):  # a null's place may hold any bits
        values = pa.Array.from_buffers(numbers.type, count, [None, data], 0, start).to_numpy().astype(dtype)
    nulls = np.unpackbits(~np.frombuffer(bitmap, np.uint8)[start // 8 :], bitorder="little").view(bool)
    nulls = nulls[start % 8 :][:count]
    if values.itemsize <= 2:  # so narrow that arithmetic on all costs less than finding the nulls
        values += (values.dtype.type(filler) - values) * nulls
    else:
        values[nulls.nonzero()] = filler
    return values


def bytes_and_offsets(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of values without nulls end to end, and the `offsets_of` the values among them."""
    large = values if values.type == pa.large_binary() else values.cast(pa.large_binary())
    if not len(large):  # and so may lack its buffers
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, stored, data = large.buffers()
    offsets = np.frombuffer(stored, np.int64, len(large) + 1, 8 * large.offset)
    first = int(offsets[0])
    return np.frombuffer(data or b"", np.uint8)[first : offsets[-1]], offsets - first if first else offsets


def flags(mask: pa.Array) -> np.ndarray:
    """Return Arrow booleans as NumPy's, with False for null."""
    return (mask.fill_null(False) if mask.null_count else mask).to_numpy(zero_copy_only=False)


def is_missing(values: pa.Array) -> np.ndarray:
    """Return which cells of a typed column are missing: null, NaN or the empty token."""
    if pa.types.is_dictionary(values.type):
        return is_empty(values.dictionary)[values.indices.to_numpy()]
    return flags(pc.is_null(values, nan_is_null=True))


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Return which cells match a regular expression from start to end. A null does not."""
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def floats(numbers: pa.Array) -> np.ndarray:
    """Return numbers as float64, with NaN for null."""
    if numbers.type in _NUMPY_NUMBERS:  # for which NumPy's cast is the same, and quicker
        return filled(numbers, np.float64, np.nan)
    return numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def is_empty(tokens: pa.Array) -> np.ndarray:
    """Return which values have no bytes. There must be no null among them."""
    offsets = bytes_and_offsets(tokens)[1]
    return offsets[1:] == offsets[:-1]


def coded(numbers: pa.Array) -> pa.Array:
    """Return many floats as a dictionary array if all are small counts or NaN, and any others as they are.

    Its entries are 0, 1, 2 and so on, and last NaN. It is smaller, and work can be done once for each entry.
    """
    if len(numbers) < _FEW_VALUES or not pa.types.is_floating(numbers.type):
        return numbers
    values = numbers.to_numpy() if not numbers.null_count else floats(numbers)
    if (np.floor(sample := values[:: 1 + len(values) // 64]) < sample).any():
        return numbers
    highest = np.fmax.reduce(values)
    if not highest < min(len(values) // 4, _MOST_CODES) or np.signbit(values).any():
        return numbers
    places = np.fmin(values, missing := int(highest) + 1)
    if not ((indices := places.astype(np.min_scalar_type(missing))) == places).all():
        return numbers
    entries = np.append(np.arange(missing), np.nan).astype(np.float32)
    return pa.DictionaryArray.from_arrays(indices, entries, safe=False)


def is_coded(cells: pa.Array) -> bool:
    """Tell whether typed cells are numbers that `coded` has made a dictionary of."""
    return isinstance(cells, pa.DictionaryArray) and pa.types.is_floating(cells.type.value_type)


def uncoded(cells: pa.Array) -> pa.Array:
    """Return coded numbers as floats, and any other typed cells as they are."""
    return cells.dictionary_decode() if is_coded(cells) else cells


def lengths_of(lists: pa.Array) -> np.ndarray:
    """Return the length of each list, with 0 for null."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each list starts among the flat values, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)])


def nest(values: pa.Array, lengths: np.ndarray) -> pa.LargeListArray:
    """Group flat values into lists of the given lengths."""
    return pa.LargeListArray.from_arrays(offsets_of(lengths), values)


def sum_by_row(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Sum flat values over lists of the given lengths. An empty list gives 0."""
    running = np.cumsum(values)
    return np.diff(np.concatenate([np.zeros(1, running.dtype), running])[offsets_of(lengths)])


def feature_type(kind: pa.DataType, depth: int = 1) -> pa.DataType:
    """Return the Arrow type for a tf.Example's feature of `kind`, or at depth 2 for a feature list."""
    return pa.large_list(pa.field(_FEATURE_ITEM, kind if depth == 1 else feature_type(kind, depth - 1)))


def is_feature(kind: pa.DataType) -> bool:
    """Return whether the type is a tf.Example's feature, whose lists of one may stand for single values."""
    return pa.types.is_large_list(kind) and kind.value_field.name == _FEATURE_ITEM


def first_values(features: pa.Array) -> pa.Array:
    """Return the first value of each list, or null for a list without values."""
    lengths = lengths_of(features)
    return features.flatten().take(pa.array(offsets_of(lengths)[:-1], mask=lengths == 0))


def pad(
    values: np.ndarray, lengths: np.ndarray, width: int, filler: object = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return flat values as rows of exactly `width`, and the mask of the places that hold a real value.

    A longer list is cut at the end, and a shorter one is filled with `filler`.
    """
    mask = np.arange(width) < lengths[:, None]
    if (lengths == width).all():
        return values.reshape(-1, width), mask
    dense = np.full(mask.shape, filler, values.dtype)
    dense[mask] = values[(offsets_of(lengths)[:-1, None] + np.arange(width))[mask]]
    return dense, mask


def hash_bytes(values: pa.Array) -> np.ndarray:
    """Return the XXH3 hash of each value. A null is hashed as the empty string."""
    objects = values.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    # `map` keeps the loop out of the interpreter.
    return np.fromiter(map(xxhash.xxh3_64_intdigest, objects), np.uint64, len(values))
