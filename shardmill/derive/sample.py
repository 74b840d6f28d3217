"""Choose SQL types for a source's columns, from the values in its first rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays, sql
from shardmill.reading.cells import Habits, Unreadable, decoded
from shardmill.reading.fields import Field, Reading
from shardmill.reading.numbers import spelt_numbers
from shardmill.reading.timestamps import has_zone, to_seconds
from shardmill.reading.typed_rows import PartitionReader
from shardmill.sources.base import Partition, Source

_ROWS = 20_000  # of a partition
_PARTITIONS = 8  # the most that are searched for a column's values
# Whole numbers above this are ids or times, which a later DOUBLE could round.
_SMALL = 2.0**40


@dataclass(frozen=True)
class Listed:
    """An open source, and its partitions."""

    source: Source
    partitions: list[Partition]


@dataclass(frozen=True)
class Guess:
    """The SQL types that a column could have, the likeliest first."""

    types: tuple[str, ...]
    may_get_fractions: bool = False  # its numbers are whole so far, and nothing says that they must be
    has_values: bool = True
    is_text: bool = False  # the source holds it as text, which another type would spell anew


_NO_VALUES = Guess(
    ("BIGINT", "TIMESTAMP", "TIMESTAMPTZ", "VARCHAR"), may_get_fractions=True, has_values=False, is_text=True
)


class Sample:
    """The first rows of some sources. Nothing is read until it is asked for, and then each column once."""

    def __init__(self, sources: Sequence[Listed]) -> None:
        self.sources = sources
        self._cells: dict[int, dict[str, pa.Array]] = {}
        self.guess = cache(self._guess)

    @cached_property
    def _partitions(self) -> list[tuple[Source, Partition]]:
        every = ((each.source, partition) for each in self.sources for partition in each.partitions)
        found = []
        for source, partition in every:
            if source.schema(partition).names:
                found.append((source, partition))
            if len(found) == _PARTITIONS:
                break
        return found

    def columns(self) -> Iterator[list[str]]:
        """Yield the names of each sampled partition's columns."""
        return ([*source.schema(each).names, *each.values] for source, each in self._partitions)

    def first_rows(self, fields: Sequence[Field], place: int = 0) -> pa.RecordBatch | None:
        """Return the first usable rows of one partition, or None if it has none. A field may be left out."""
        if place >= len(self._partitions):
            return None
        source, partition = self._partitions[place]
        reading = Reading(tuple(fields), "train", optional=tuple(each.name for each in fields))
        reader = PartitionReader(source, partition, reading)
        for piece in source.pieces(partition)[:1] if reader.fields else ():
            for typed in reader.read(piece):
                return typed.rows.slice(0, _ROWS).filter(typed.usable[:_ROWS])
        return None

    def _guess(self, column: str, time_format: str | None) -> Guess:
        """Return the types that suit the column in the first partition that has values in it."""
        for place, (source, _) in enumerate(self._partitions):
            known = self._cells.setdefault(place, {})
            if column not in known:
                names = [name for name in dict.fromkeys([column, *source.wanted]) if name not in known]
                rows = self.first_rows(
                    [Field(name, name, "cells").named_by_content() for name in names], place
                )
                found = {} if rows is None else dict(zip(rows.schema.names, rows.columns, strict=True))
                for name in names:
                    known[name] = found.get(Field(name, name, "cells").named_by_content().name, pa.nulls(0))
            habits = Habits(source.hand_typed, source.spec.missing, source.spec.trim)
            if (guess := _guess(known[column], habits, time_format)).has_values:
                return guess
        return _NO_VALUES


def _guess(cells: pa.Array, habits: Habits, time_format: str | None) -> Guess:
    if arrays.is_feature(cells.type) and arrays.lengths_of(cells).max(initial=0) <= 1:
        cells = arrays.first_values(cells)
    cells, kind, types = cells.drop_null(), cells.type, pa.types
    if arrays.is_text(kind) or arrays.is_bytes(kind):
        try:
            text = habits.as_quantities(decoded(cells)).drop_null()
            return replace(_guess_of_text(text, time_format), is_text=True)
        except Unreadable:
            return Guess(("BLOB",))
    if types.is_floating(kind) or types.is_decimal(kind):
        return _guess_of_numbers(arrays.floats(cells))
    if types.is_integer(kind):
        return Guess(("BIGINT", "VARCHAR"))
    if types.is_boolean(kind):
        return Guess(("BOOLEAN", "BIGINT", "VARCHAR"))
    if types.is_timestamp(kind) or types.is_date(kind):
        return _guess_of_times(has_hours=types.is_timestamp(kind), is_zoned=bool(getattr(kind, "tz", None)))
    if types.is_null(kind):
        return _NO_VALUES
    return Guess((str(sql.for_expressions().from_arrow(pa.table({"cell": cells[:0]})).types[0]),))


def _guess_of_numbers(numbers: np.ndarray) -> Guess:
    if not (numbers := numbers[np.isfinite(numbers)]).size:
        return _NO_VALUES
    largest = np.abs(numbers).max()
    if (numbers != np.floor(numbers)).any() or largest >= 2.0**63:
        return Guess(("DOUBLE", "BIGINT", "VARCHAR"))
    return Guess(("BIGINT", "VARCHAR"), may_get_fractions=largest < _SMALL)


def _guess_of_times(has_hours: bool, is_zoned: bool) -> Guess:
    return Guess((*([] if has_hours else ["DATE"]), "TIMESTAMPTZ" if is_zoned else "TIMESTAMP", "VARCHAR"))


def _guess_of_text(text: pa.Array, time_format: str | None) -> Guess:
    """Go by what most cells are, so that a few bad ones reject their rows and do not change the type."""
    if not len(text):
        return _NO_VALUES
    if arrays.matches(text, "(?i:true|false)").mean() > 0.5:
        return Guess(("BOOLEAN", "BIGINT", "VARCHAR"))
    numbers = spelt_numbers(text, ".")
    with_commas = spelt_numbers(text, ",")
    if np.isfinite(numbers := np.where(np.isnan(numbers), with_commas, numbers)).mean() > 0.5:
        if arrays.matches(text, r"0\d+|\d{20,}").any():  # codes, which would not survive as numbers
            return Guess(("VARCHAR", "BIGINT", "DOUBLE"))
        return _guess_of_numbers(np.where(with_commas % 1 > 0, with_commas, numbers))
    try:
        are_times = np.isfinite(to_seconds(text, Field("", "", "timestamp", format=time_format), Habits())[0])
    except Unreadable:  # the order of day and month is in doubt, which ingest will explain
        are_times = np.ones(len(text), bool)
    if are_times.mean() > 0.5:
        has_hours = bool(time_format) or pc.any(pc.match_substring_regex(text, r"\d[:T]\d|\d \d\d$")).as_py()
        return _guess_of_times(has_hours, is_zoned=has_zone(text).mean() > 0.5)
    return Guess(("VARCHAR", "DOUBLE") if np.isfinite(numbers).any() else ("VARCHAR",))
