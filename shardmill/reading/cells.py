"""What all cell parsers share: a file's habits of spelling, and work done once per distinct value."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>", "\\N")
# Fair names for a category, but never a number or a time.
_MISSING_QUANTITY = (*MISSING, "None", "none", "NaT", "-")
_PADDING = " \t\u00a0"
_PADDED_BYTES = r"^(?:[ \t]|\xc2\xa0)+|(?:[ \t]|\xc2\xa0)+$"


class Unreadable(Exception):
    """A whole column cannot be read as asked. `row` is an example, where there is one."""

    def __init__(self, reason: str, row: int | None = None) -> None:
        super().__init__(reason)
        self.row = row


@dataclass
class Habits:
    """How one piece of a source spells things: what the spec says, and what its rows have shown so far."""

    hand_typed: bool = False
    missing: list[str] | None = None
    trim: bool | None = None
    decimal: str | None = None
    date_formats: dict[str, list[str]] = field(default_factory=dict)
    folders: tuple[Path, ...] = ()  # that its paths to images may be relative to

    def trimmed(self, text: pa.Array) -> pa.Array:
        if not (self.hand_typed if self.trim is None else self.trim):
            return text
        if is_bytes(text.type):
            return pc.replace_substring_regex(text, _PADDED_BYTES, "")
        return pc.utf8_trim(text, _PADDING)

    def as_tokens(self, text: pa.Array) -> pa.Array:
        """Text or bytes, trimmed if need be, with "" for missing."""
        text = self.trimmed(text)
        spellings = self.missing if self.missing is not None else MISSING if self.hand_typed else ()
        if spellings:
            text = pc.if_else(pc.is_in(text, pa.array(spellings, text.type)), pa.scalar("", text.type), text)
        return text.fill_null("")

    def as_quantities(self, text: pa.Array) -> pa.Array:
        """Trimmed, with null for missing."""
        text = pc.utf8_trim(text, _PADDING + "\r\n")
        spellings = pa.array(["", *(_MISSING_QUANTITY if self.missing is None else self.missing)], text.type)
        return pc.if_else(pc.is_in(text, spellings), pa.scalar(None, text.type), text)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    tests = (
        types.is_list,
        types.is_large_list,
        types.is_fixed_size_list,
        types.is_list_view,
        types.is_large_list_view,
    )
    return any(test(kind) for test in tests)


def plain(cells: pa.Array) -> pa.Array:
    """Without dictionary, view or extension wrapping."""
    if isinstance(cells, pa.ExtensionArray):
        return plain(cells.storage)
    if pa.types.is_dictionary(cells.type):
        return plain(cells.dictionary).take(cells.indices)
    views = {
        pa.string_view(): pa.large_string(),
        pa.binary_view(): pa.large_binary(),
        pa.float16(): pa.float32(),
    }
    return cells.cast(views[cells.type]) if cells.type in views else cells


def distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Values, the last of them null, and each cell's position among them."""
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    encoded = cells if pa.types.is_dictionary(cells.type) else plain(cells).dictionary_encode()
    values, positions = plain(encoded.dictionary), encoded.indices.cast(pa.int32())
    if positions.null_count:
        positions = positions.fill_null(pa.scalar(len(values), pa.int32()))
    return pa.concat_arrays([values, pa.nulls(1, values.type)]), positions.to_numpy()


def flags(mask: pa.Array) -> np.ndarray:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def is_missing(values: pa.Array) -> np.ndarray:
    """Of a typed column's cells."""
    if pa.types.is_dictionary(values.type):
        return flags(pc.equal(pc.binary_length(values.dictionary), 0))[values.indices.to_numpy()]
    return flags(pc.is_null(values, nan_is_null=True))


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def floats(numbers: pa.Array) -> np.ndarray:
    """float64, with NaN for null."""
    return numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def decoded(cells: pa.Array) -> pa.Array:
    """Bytes as text, where numbers or times are expected of them."""
    try:
        if is_text(cells.type):
            cells.validate(full=True)  # Parquet's reader does not
        return cells.cast(pa.large_binary()).cast(pa.large_string()) if is_bytes(cells.type) else cells
    except pa.ArrowInvalid:
        raise Unreadable("it holds bytes that are not text") from None
