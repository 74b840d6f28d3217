"""Read cells as numbers. Text may use a decimal comma, which is settled for a whole batch at once."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import distinct, flags, floats, is_text, matches, plain
from shardmill.errors import shown
from shardmill.reading.cells import EITHER_MARK, LIKELY_POINT, Habits, Unreadable, decoded

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SPACERS = " '’\u00a0\u202f"  # these may group thousands, whichever the decimal mark is
_OTHER_MARK = {".": ",", ",": "."}
_FULL_WIDTH = r"[\x{ff0b}-\x{ff19}]+"  # signs and digits as East Asian keyboards type them


def _pattern(mark: str) -> str:
    """Return the regular expression for a number whose decimal mark is `mark`."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]}{_SPACERS}]\d{{3}})+"
    unsigned = rf"(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)"
    return rf"[-+−]?{unsigned}(?:[eE][-+]?\d+)?|\({unsigned}\)|{unsigned}-"  # accounts write (5) or 5-


def without_unit(cells: pa.Array, unit: str) -> pa.Array:
    """Return text such as `$5`, `(5 €)` or `5%` without its `unit`. Other cells stay as they are."""
    if not is_text((cells := plain(cells)).type):
        return cells
    mark, space = "".join(f"\\x{{{ord(each):x}}}" for each in unit), r"[\s\x{a0}\x{202f}]*"
    zero = rf"^{space}(?:{mark}{space}-|-{space}{mark}){space}$"  # accounts write `$ -`
    text = pc.replace_substring_regex(cells, zero, "0")
    before, after = rf"^{space}([-+−(]?){mark}{space}(.+)$", rf"^(.*[\d.,)]){space}{mark}([-)]?){space}$"
    return pc.replace_substring_regex(text, f"{before}|{after}", r"\1\2\3\4")


def quick_numbers(text: pa.Array, habits: Habits) -> np.ndarray | None:
    """Return the numbers if every cell is missing or spelt as a program would spell it, and else None."""
    if habits.decimal in (",", EITHER_MARK):
        return None
    if habits.missing is None and (values := _cast(text)) is not None:
        return values
    return _cast(habits.as_quantities(text))


def _cast(text: pa.Array) -> np.ndarray | None:
    """Return the text as Arrow parses it, or None if any cell fails."""
    try:
        if len(text) > 1000:
            floats(text[:64])  # a failing cast is slow, so try a few first
        return floats(text)
    except pa.ArrowInvalid:
        return None


def settle_decimal(columns: Iterable[tuple[str, pa.Array]], habits: Habits) -> None:
    """Set `habits.decimal` by a vote of the cells that can be read only one way.

    A cell such as `1,234` can be read both ways. Raise Unreadable if there are such cells and neither the
    vote nor the usual mark settles them. If no cell has a mark, it stays unset.
    """
    votes: Counter[str] = Counter()
    example, row = "", None
    for name, cells in columns:
        values, positions = distinct(cells)
        text = habits.as_quantities(values)
        counts = np.bincount(positions, minlength=len(values))
        point, comma = (matches(text, _pattern(mark)) & (counts > 0) for mark in ".,")
        votes.update({".": int(counts[point & ~comma].sum()), ",": int(counts[comma & ~point].sum())})
        unclear = point & comma & flags(pc.match_substring_regex(text, "[.,]"))
        votes["unclear"] += int(counts[unclear].sum())
        if unclear.any() and not example:
            row = int(unclear[positions].argmax())
            example = f"{shown(text[int(positions[row])].as_py())} in column {name!r}"
    # One mistyped cell must not turn a column of 1.234s into thousands.
    if votes[","] > votes["."] and votes[","] * 20 >= votes["unclear"]:
        habits.decimal = ","
    elif votes["."] and votes["."] >= votes[","]:
        habits.decimal = "."
    elif votes["unclear"] and len(habits.usual.decimals) == 1:
        habits.decimal = habits.usual.decimals[0]
    elif votes["unclear"]:
        raise Unreadable(
            f"{example} may have decimals or a thousands separator. "
            'Say which mark is the decimal one: add `decimal: "."` or `decimal: ","` to the source',
            row,
        )


def spelt_numbers(text: pa.Array, mark: str) -> np.ndarray:
    """Parse numbers as people spell them, with `true` as 1 and `false` as 0. All other text gives NaN."""
    numeric = matches(text, _pattern(mark))
    values = np.full(len(text), np.nan)
    digits = pc.replace_substring_regex(text.filter(numeric), f"[{_OTHER_MARK[mark]}{_SPACERS}]", "")
    digits = pc.replace_substring_regex(digits, r"^[(−]([^)]*)\)?$|^(.*)-$", r"-\1\2")
    values[numeric] = floats(pc.replace_substring(digits, ",", "."))
    values[flags(pc.is_in(text, pa.array(["true", "True", "TRUE"], text.type)))] = 1
    values[flags(pc.is_in(text, pa.array(["false", "False", "FALSE"], text.type)))] = 0
    return values


def _with_mark(text: pa.Array, mark: str) -> np.ndarray:
    """Parse numbers with one decimal mark, or else each with its own."""
    if mark not in (EITHER_MARK, LIKELY_POINT):
        return spelt_numbers(text, mark)
    point, comma = spelt_numbers(text, "."), spelt_numbers(text, ",")
    doubtful = np.abs(point - comma) > 0
    if mark == LIKELY_POINT:
        doubtful &= flags(pc.match_substring(text, ","))
    return np.where(doubtful, np.nan, np.where(np.isnan(point), comma, point))


def to_numbers(cells: pa.Array, habits: Habits) -> tuple[np.ndarray, np.ndarray]:
    """Return cells as float64 with NaN for missing, and which of them are not usable numbers.

    A duration becomes seconds. Raise Unreadable if the column's type cannot hold numbers.
    """
    cells = decoded(plain(cells))
    kind, types = cells.type, pa.types
    if is_text(kind):
        if (values := quick_numbers(cells, habits)) is not None:
            return values, _out_of_range(values)
        spellings, positions = distinct(cells)
        text = habits.as_quantities(spellings)
        if (wide := matches(text, _FULL_WIDTH)).any():
            text = pc.replace_with_mask(text, wide, pc.utf8_normalize(text.filter(wide), "NFKC"))
        values = _with_mark(text, habits.decimal or ".")
        bad = (np.isnan(values) & flags(text.is_valid())) | _out_of_range(values)
        return values[positions], bad[positions]
    if types.is_duration(kind):
        values = floats(cells.cast(pa.int64())) / PER_SECOND[kind.unit]
    elif types.is_decimal(kind):
        values = floats(cells.cast(pa.string()))  # the direct cast is not correctly rounded
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_null(kind):
        values = floats(cells)
    else:
        raise Unreadable(f"it holds {kind}, not numbers")
    if habits.missing:
        # A code such as -99.9 must be rounded as the column's own values were.
        dtype = np.float32 if kind == pa.float32() else float
        codes = spelt_numbers(pa.array(habits.missing), ".").astype(dtype)
        values = np.where(np.isin(values, codes), np.nan, values)
    return values, np.zeros(len(values), bool) if types.is_integer(kind) else _out_of_range(values)


def _out_of_range(values: np.ndarray) -> np.ndarray:
    """Return which numbers are infinite, or would become so as float32."""
    return np.abs(values) > _FLOAT32_MAX


def to_integers(cells: pa.Array, habits: Habits) -> tuple[pa.Array, np.ndarray]:
    """Return cells as exact int64 with null for missing, and which of them are not whole numbers."""
    cells = decoded(plain(cells))
    values, bad = to_numbers(cells, habits)
    missing = np.isnan(values)
    bad = bad | (~missing & ((values != np.floor(values)) | (np.abs(values) >= 2.0**63)))
    whole = np.where(bad | missing, 0, values).astype(np.int64)
    # float64 rounds whole numbers this large, so they are read again from their digits.
    rounded = ~bad & (np.abs(values) >= 2.0**53)
    if rounded.any() and not pa.types.is_floating(cells.type):
        digits = pc.utf8_trim(cells.filter(rounded).cast(pa.string()), " +")
        exact = matches(digits, r"-?\d+")
        whole[np.flatnonzero(rounded)[exact]] = digits.filter(exact).cast(pa.int64()).to_numpy()
    return pa.array(whole, mask=missing), bad
