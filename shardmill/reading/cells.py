"""What all cell parsers share: how a source spells things, and the two ways to report a fault."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import is_bytes, is_text
from shardmill.storage.files import StorePath
from shardmill.store.records import Settled

# What a hand-typed source may write for a missing value, unless the spec lists its own spellings.
MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>", "\\N")
# Fair names for a category, but never a number or a time.
MISSING_QUANTITY = (*MISSING, "None", "none", "NaT", "-")
_PADDING = " \t\u00a0"
_PADDED_BYTES = r"^(?:[ \t]|\xc2\xa0)+|(?:[ \t]|\xc2\xa0)+$"

# In place of a decimal mark, these have each cell read by its own. One that fits both, as `1,234` and `1.234`
# do, is a fault, except that `LIKELY_POINT` takes the second as programs mean it.
EITHER_MARK, LIKELY_POINT = "either mark", "likely point"

# Reasons to reject rows: which cells have the fault, and a phrase for it, such as "is missing".
Faults = list[tuple[np.ndarray, str]]


class Unreadable(Exception):
    """A whole column cannot be read as asked. `row` is the position of an example, where there is one."""

    def __init__(self, reason: str, row: int | None = None) -> None:
        super().__init__(reason)
        self.row = row


@dataclass
class Habits:
    """How one piece of a source spells things: what the spec says, and what its rows have shown so far."""

    hand_typed: bool = False  # as a CSV may be: by default its cells are trimmed, and `MISSING` applies
    missing: list[str] | None = None
    trim: bool | None = None
    decimal: str | None = None  # None until the spec or the rows settle it
    has_points: bool = False  # its numbers have been as programs write them, so nothing had to be settled
    date_formats: dict[str, list[str]] = field(default_factory=dict)  # settled so far, by field
    folders: tuple[StorePath, ...] = ()  # what its paths to images may be relative to
    usual: Settled = field(default_factory=Settled)  # in a model's training data; it decides what is in doubt
    is_fixed: bool = False  # the rows settle nothing, so that each is read as it would be alone

    def trimmed(self, text: pa.Array) -> pa.Array:
        """Return text or bytes without the spaces and tabs around them, if this source is to be trimmed."""
        if not (self.hand_typed if self.trim is None else self.trim):
            return text
        if is_bytes(text.type):
            return pc.replace_substring_regex(text, _PADDED_BYTES, "")
        return pc.utf8_trim(text, _PADDING)

    def as_tokens(self, text: pa.Array) -> pa.Array:
        """Return text or bytes as a category takes them: trimmed if need be, with "" for missing."""
        text = self.trimmed(text)
        spellings = self.missing if self.missing is not None else MISSING if self.hand_typed else ()
        if spellings and (is_missing := pc.is_in(text, pa.array(spellings, text.type))).true_count:
            text = pc.if_else(is_missing, pa.scalar("", text.type), text)
        return text.fill_null("") if text.null_count else text

    def as_quantities(self, text: pa.Array) -> pa.Array:
        """Return text as a number or a time takes it: always trimmed, with null for missing."""
        text = pc.utf8_trim(text, _PADDING + "\r\n")
        spellings = pa.array(["", *(MISSING_QUANTITY if self.missing is None else self.missing)], text.type)
        return pc.if_else(pc.is_in(text, spellings), pa.scalar(None, text.type), text)


def decoded(cells: pa.Array) -> pa.Array:
    """Return bytes as text, and other cells as they are. Raise Unreadable if they are not valid UTF-8."""
    try:
        if is_text(cells.type) and not _is_ascii(cells):
            cells.validate(full=True)  # Parquet's reader does not
        return cells.cast(pa.large_binary()).cast(pa.large_string()) if is_bytes(cells.type) else cells
    except pa.ArrowInvalid:
        raise Unreadable("it holds bytes that are not text") from None


def _is_ascii(text: pa.Array) -> bool:
    """Tell whether all the bytes behind the cells are ASCII, which is far quicker than checking each cell.

    It trusts the cells' offsets, which only an Arrow file could have wrong, and its source checks.
    """
    is_plain = isinstance(text, pa.StringArray | pa.LargeStringArray)
    return is_plain and np.frombuffer(text.buffers()[2] or b"", np.uint8).max(initial=0) < 128
