"""Read cells as times, in seconds since 1970."""

import contextlib
import functools
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import sql
from shardmill.arrays import distinct, flags, floats, is_text, matches, plain
from shardmill.errors import shown
from shardmill.reading.cells import Habits, Unreadable, decoded
from shardmill.reading.fields import Field
from shardmill.reading.numbers import PER_SECOND, to_numbers

_FIRST_SECOND, _LAST_SECOND = -62_135_596_800, 253_402_300_800  # the years 1 to 9999
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d(?::?\d\d(?::?\d\d(?:\.\d+)?)?)?)?"
_OFFSET = r" ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)"
_OFFSET_OF_TIME = rf"(:\d+){_OFFSET}$"
_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *("%a, %d %b %Y", "%A, %B %d, %Y", "%A, %d %B %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z", "T%H:%M:%S")
_SCREENED_CELLS = 8  # a format is tried on a whole batch only if it fits one of so many cells
_PLAIN_NUMBER, _DATE_OF_DIGITS = r"-?[\d.]+(?:e\+\d+)?", r"(?:19|20)\d\d[01]\d[0-3]\d|\d+\.\d+\.\d+"
_SPELT_DATE = r"\d+[-/.]\d+[-/.]\d+|(?:\w+, )?(?:\d+[- ][A-Za-z]+[- ]|[A-Za-z]+ \d+,? )\d+"


def to_seconds(cells: pa.Array, field: Field, habits: Habits) -> tuple[np.ndarray, np.ndarray]:
    """Return cells as float64 seconds with NaN for missing, and which of them are not times.

    Raise Unreadable if the column's type cannot hold times, or its spelling is ambiguous.
    """
    cells = decoded(plain(cells))
    kind = cells.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        seconds = _seconds(cells if pa.types.is_timestamp(kind) else cells.cast(pa.timestamp("ms")), field)
        bad = np.zeros(len(cells), bool)
    elif field.unit:
        numbers, bad = to_numbers(cells, habits)
        seconds = numbers / PER_SECOND[field.unit]
    elif is_text(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind):
        values, positions = distinct(cells)
        text = habits.as_quantities(values.cast(pa.string()))
        try:
            parsed = _from_text(text, field, habits)
        except Unreadable as error:
            if error.row is not None:  # it counts the distinct values, and the message needs a cell
                error.row = int(np.argmax(positions == error.row))
            raise
        seconds, bad = parsed[positions], (np.isnan(parsed) & flags(text.is_valid()))[positions]
    else:
        raise Unreadable(f"it holds {kind}, not times")
    return seconds, bad | (seconds < _FIRST_SECOND) | (seconds >= _LAST_SECOND)


def has_zone(cells: pa.Array) -> np.ndarray:
    """Return which of these times name their zone, or their offset from UTC."""
    cells = decoded(plain(cells))
    if not is_text(cells.type):
        return np.full(len(cells), bool(getattr(cells.type, "tz", None)))
    return flags(pc.match_substring_regex(cells, rf"\d[T ]\d[\d:.]*{_OFFSET}\s*$"))


def _seconds(times: pa.Array, field: Field) -> np.ndarray:
    """Return Arrow timestamps as seconds. Those without a zone are taken to be in the field's."""
    if times.type.tz is None and field.timezone != "UTC":
        times = pc.assume_timezone(times, field.timezone, ambiguous="earliest", nonexistent="latest")
    return floats(times.cast(pa.int64())) / PER_SECOND[times.type.unit]


def _with_format(text: pa.Array, spelling: str, field: Field, zoned: bool = False) -> np.ndarray:
    """Parse text with one strptime format, giving NaN where it does not fit."""
    import pandas as pd  # slow to import; Arrow's own strptime takes 31 February for 2 March

    try:
        zoned = zoned or "%z" in spelling or "%Z" in spelling
        cells = text.to_pandas()
        cells = cells.mask(cells.isin(["now", "today"]))  # pandas reads these whatever the format
        times = pd.to_datetime(cells, format=spelling, errors="coerce", utc=zoned)
    except ValueError as error:
        raise Unreadable(f"its `format` is not valid ({error})") from None
    return _seconds(pa.array(times), field)


def iso_seconds(text: pa.Array, field: Field) -> np.ndarray:
    """Parse ISO 8601 times, giving NaN for all other text."""
    seconds = np.full(len(text), np.nan)
    shaped = np.flatnonzero(flags(pc.match_substring_regex(text, r"^\d{4}-\d\d-")))
    local = matches(text.take(shaped), _ISO)
    zoned = ~local & matches(text.take(shaped), _ISO + _OFFSET)
    for chosen, zone in ((shaped[local], None), (shaped[zoned], "UTC")):
        if chosen.size:
            cells = pc.replace_substring_regex(text.take(chosen), " ?UTC$", "Z")
            try:
                seconds[chosen] = _seconds(cells.cast(pa.timestamp("us", zone)), field)
            except pa.ArrowInvalid:
                seconds[chosen] = _with_format(cells, "ISO8601", field, zoned=bool(zone))
    return seconds


def seconds_in_either_order(text: pa.Array) -> np.ndarray:
    """Parse each cell by itself as a time in UTC, giving NaN where it is none.

    A cell's result never depends on its neighbours, as the split hash requires. In return, its day and month
    may come out swapped.
    """
    seconds = iso_seconds(text, Field("", "", "timestamp"))
    spelt = np.isnan(seconds) & matches(text, rf"(?:{_SPELT_DATE})(?:[ T]\d+:[\d:.]+(?: [AP]M)?)?")
    if spelt.any():
        # DuckDB's %Y takes two digits as well, so it is tried last.
        dates = sorted(_DATES, key=lambda date: ("%Y" in date, date.startswith("%Y")))
        times = [time[1:] for time in _TIMES if time and "%z" not in time]
        parts = pc.extract_regex(text.filter(spelt), f"^(?P<date>{_SPELT_DATE})[ T]?(?P<time>.*)")
        day = _once_each(f"epoch(try_strptime(cell, {dates}))", parts.field("date"))
        time = _once_each(f"coalesce(epoch(try_strptime(cell, {times})::TIME), 0)", parts.field("time"))
        seconds[spelt] = day + time
    return seconds


def _once_each(expression: str, text: pa.Array) -> np.ndarray:
    """Evaluate a DuckDB expression once for each distinct `cell`, and return every row's number."""
    values, positions = distinct(text)
    return floats(sql.evaluate(expression, values))[positions]


def _from_text(text: pa.Array, field: Field, habits: Habits) -> np.ndarray:
    """Parse text with the field's format, or else find the formats that it uses. NaN marks what is left.

    ISO 8601 comes first, then the formats that earlier batches settled, and then again and again whichever
    format fits the most of the remaining cells. Raise Unreadable if two fit equally well and disagree, or if
    most cells are plain numbers.
    """
    if field.format:
        return _with_format(text, field.format, field)
    seconds = iso_seconds(text, field)
    present = flags(text.is_valid())
    numeric = matches(text, _PLAIN_NUMBER) & ~matches(text, _DATE_OF_DIGITS)
    usual = habits.usual.date_formats.get(field.name, [])
    if habits.is_fixed:
        if (left := np.flatnonzero(np.isnan(seconds) & present & ~numeric)).size:
            seconds[left] = _each_alone(text.take(left), field, usual)
        return seconds
    if numeric.sum() * 2 > present.sum():
        row = int(numeric.argmax())
        raise Unreadable(
            f"{shown(text[row].as_py())} is a plain number. Give the feature a `unit` "
            "(s, ms, us or ns since 1970) or a `format`. Export a spreadsheet's day numbers as dates",
            row,
        )
    settled = habits.date_formats.setdefault(field.name, [])
    chosen = list(settled)
    for spelling in chosen:
        left = np.flatnonzero(np.isnan(seconds) & present & ~numeric)
        seconds[left] = _with_format(text.take(left), spelling, field)
    while (left := np.flatnonzero(np.isnan(seconds) & present & ~numeric)).size:
        cells = text.take(left)
        readings = {each: _with_format(cells, each, field) for each in _plausible(cells, chosen)}
        fits = {each: int(np.isfinite(reading).sum()) for each, reading in readings.items()}
        if not any(fits.values()):
            break
        merits = {each: (count, _keeps_order(each, usual)) for each, count in fits.items()}
        best = max(merits, key=merits.__getitem__)
        for rival, reading in readings.items():
            differs = np.abs(reading - readings[best]) > 0
            if merits[rival] == merits[best] and differs.any():
                row = int(differs.argmax())
                raise Unreadable(
                    f"{shown(cells[row].as_py())} can be read with the day or the month first, and the "
                    "rows around it do not settle which. " + _how_to_say(field, best, rival),
                    int(left[row]),
                )
        chosen.append(best)
        # 01/01/2024 reads the same in both orders, so it must not bind the batches to come.
        if all(_order(rival) == _order(best) for rival in fits if fits[rival] == fits[best]):
            settled.append(best)
        seconds[left] = readings[best]
    return seconds


def _each_alone(text: pa.Array, field: Field, usual: list[str]) -> np.ndarray:
    """Parse each cell by the `usual` formats of its shape, or else by all that keep their order of the day.

    A cell on which those formats disagree gives NaN.
    """
    seconds, shapes = np.full(len(text), np.nan), _shapes(text)
    for shape in _formats_by_shape().keys() & pc.unique(shapes).to_pylist():
        rows, formats = np.flatnonzero(flags(pc.equal(shapes, shape))), _formats_by_shape()[shape]
        known = [each for each in usual if each in formats]
        for tried in (
            known,
            [each for each in formats if each not in known and _keeps_order(each, known or usual)],
        ):
            if tried and rows.size:
                readings = np.array([_with_format(text.take(rows), each, field) for each in tried])
                first, last = np.fmin.reduce(readings), np.fmax.reduce(readings)
                seconds[rows] = np.where(first == last, first, np.nan)
                rows = rows[np.isnan(first)]
    return seconds


def _shapes(text: pa.Array) -> pa.Array:
    """Return what is left of times without their values: `0/0/0 0:0` of `31/01/2024 9:30`."""
    for pattern, mark in ((_OFFSET_OF_TIME, r"\1 z"), (r"\d+", "0"), (r"[A-Za-z]+", "a"), (r"\s+", " ")):
        text = pc.replace_substring_regex(text, pattern, mark)
    return text


@functools.cache
def _formats_by_shape() -> dict[str, list[str]]:
    formats, by_shape = [date + time for date in _DATES for time in _TIMES], dict[str, list[str]]()
    examples = pa.array([datetime(2024, 1, 31, tzinfo=UTC).strftime(each) for each in formats])
    for shape, spelling in zip(_shapes(examples).to_pylist(), formats, strict=True):
        by_shape.setdefault(shape, []).append(spelling)
    return by_shape


def _keeps_order(spelling: str, others: list[str]) -> bool:
    """Tell whether a format has the day and the month in an order of the others, if they have any."""
    orders = {_order(each) for each in others} - {None}
    return not orders or _order(spelling) in (None, *orders)


def _how_to_say(field: Field, spelling: str, rival: str) -> str:
    """Return how a spec chooses between two formats. Only an operand or a table's time has `zoned`."""
    if field.zoned is None:
        return f"Give the feature `format: '{spelling}'` or `format: '{rival}'`"
    return f"Under `derive`, read it with strptime(\"{field.column}\", '{spelling}') or with '{rival}'"


def _plausible(cells: pa.Array, chosen: list[str]) -> list[str]:
    """Return the new formats that fit any of a few cells, and keep the `chosen` order of day and month."""
    sample = cells.take(np.unique(np.linspace(0, len(cells) - 1, _SCREENED_CELLS).astype(int))).to_pylist()
    spellings = [date + time for date in _DATES if _keeps_order(date, chosen) for time in _TIMES]
    return [spelling for spelling in spellings if spelling not in chosen and _fits(spelling, sample)]


def _order(spelling: str) -> str | None:
    """Return the code that comes first in a date of digits whose order can be mistaken, or else None."""
    return spelling[:2] if spelling[:2] in ("%d", "%m", "%y") and "%m" in spelling else None


def _fits(spelling: str, sample: list[str]) -> bool:
    """Return whether a format parses any cell of the sample."""
    for cell in sample:
        with contextlib.suppress(ValueError):
            return bool(datetime.strptime(cell, spelling))
    return False
