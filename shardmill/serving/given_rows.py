"""Turn rows that a caller holds in memory into Arrow batches, without letting one row affect another.

Arrow gives a column one type, so it would turn the `true` of one row into 1.0 beside the 2.5 of another. Rows
whose cells differ in kind are therefore put into batches of their own.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from shardmill.errors import DataError, suggest
from shardmill.reading.spark_vectors import parts_of
from shardmill.sources.arrow_columns import flat_rows, leaves
from shardmill.sources.base import Reject, match_columns, plain_name

Cells: TypeAlias = pa.Array | list[Any]

_DEEPEST = 16
_NULLS = {type(None), type(pd.NA), type(pd.NaT)}
_SEQUENCES = (list, tuple, np.ndarray)
_ARROW_FAULTS = (pa.ArrowException, OverflowError, ValueError, TypeError)


@dataclass(frozen=True)
class Wanted:
    """The columns that rows must have. `defaults` has the value of each that they may leave out.

    `numbers` are the columns that are read only as numbers, so that it is all one whether they are whole.
    """

    columns: tuple[str, ...]
    numbers: frozenset[str] = frozenset()
    defaults: Mapping[str, str | None] = field(default_factory=dict)


@dataclass
class GivenRows:
    """The cells of so many rows by column, and why any of the rows cannot be used, by position."""

    count: int
    cells: dict[str, Cells]
    faults: dict[int, Reject] = field(default_factory=dict)

    def batches(self, wanted: Wanted) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
        """Yield the rows without a fault, as batches with their rows' positions."""
        kinds = [each for cells in self.cells.values() if (each := _kinds_if_mixed(cells))]
        groups: dict[object, list[int]] = {}
        if kinds or self.faults:
            for row, signature in enumerate(zip(*kinds, [0] * self.count, strict=True)):
                if row not in self.faults:
                    groups.setdefault(signature, []).append(row)
        elif self.count:
            groups[()] = [*range(self.count)]
        for rows in groups.values():
            yield from self._as_arrow(rows, wanted)

    def _as_arrow(self, rows: list[int], wanted: Wanted) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
        """Yield the rows as one batch, or in halves if Arrow cannot take some cell beside the others."""
        columns, is_all = {}, len(rows) == self.count
        for name, cells in self.cells.items():
            if not isinstance(cells, list):
                columns[name] = cells if is_all else cells.take(rows)
                continue
            values = cells if is_all else [cells[row] for row in rows]
            try:
                columns[name] = _from_list(values, name, wanted)
            except _ARROW_FAULTS:
                if len(rows) > 1:
                    yield from self._as_arrow(rows[: len(rows) // 2], wanted)
                    yield from self._as_arrow(rows[len(rows) // 2 :], wanted)
                    return
                if (text := _as_json(values[0])) is None:
                    self.faults[rows[0]] = Reject("", "is no number, time, list or valid text", name)
                    return
                columns[name] = pa.array([text])
        yield np.array(rows), pa.record_batch(columns or {"": pa.nulls(len(rows))})


def from_records(records: Sequence[Any], wanted: Wanted) -> GivenRows:
    """Take the wanted columns of some dictionaries. One that lacks a column has a fault."""
    rows = GivenRows(len(records), {})
    try:
        rows.cells = {name: [each[name] for each in records] for name in wanted.columns}
        if {*map(type, records)} <= {dict}:
            return rows
    except (LookupError, TypeError):
        pass
    found = []
    for position, record in enumerate(records):
        cells = _cells_of(record, wanted)
        if isinstance(cells, Reject):
            rows.faults[position] = cells
        found.append({} if isinstance(cells, Reject) else cells)
    names = dict.fromkeys(name for each in found for name in each)
    rows.cells = {name: [each.get(name) for each in found] for name in names}
    return rows


def _cells_of(record: Any, wanted: Wanted) -> dict[str, Any] | Reject:
    """Return a record's wanted cells, however it spells or nests their names."""
    if not isinstance(record, Mapping):
        return Reject("", "is not a mapping of columns to values")
    flat = dict(_flattened(record, "", 0))
    try:
        names = _matched(wanted.columns, tuple(flat))
    except DataError as error:
        return Reject("", f"has a column twice ({error})")
    cells = {name: flat[own] for name, own in names.items()}
    for name in _lacking(wanted.columns, names):
        in_null = (
            _is_within(name, outer) and _kind(value, _DEEPEST) is None for outer, value in flat.items()
        )
        if name not in wanted.defaults and not any(in_null):
            return Reject("", "is not among the row's columns. For a missing value, give null", name)
        cells[name] = wanted.defaults.get(name)
    return cells


def _is_within(column: str, outer: str) -> bool:
    return plain_name(column).startswith(f"{plain_name(outer)}.")


def _holds_records(name: str, first: list[Any], wanted: Wanted) -> bool:
    """Tell whether a table's column must be taken apart. `first` has its first value, if it has any."""
    if not first:
        return any(_is_within(each, name) for each in wanted.columns)
    return isinstance(first[0], Mapping) and any(_is_within(f"{each}.", name) for each in wanted.columns)


def _flattened(record: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield a record's cells, and those of its inner records under dotted names."""
    for key, value in record.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping) and depth < _DEEPEST:
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)


@lru_cache(16)
def _matched(columns: tuple[str, ...], present: tuple[str, ...]) -> dict[str, str]:
    """Return the given name of each column that is there. A Spark vector is there as its parts."""
    parts = match_columns((part for name in columns for part in parts_of(name)), present, "it")
    whole = match_columns(columns, present, "it")
    return {name: own for name, own in whole.items() if not parts.keys() >= {*parts_of(name)}} | parts


def _lacking(columns: Sequence[str], names: Mapping[str, str]) -> list[str]:
    return [name for name in columns if name not in names and not names.keys() >= {*parts_of(name)}]


def from_frame(frame: pd.DataFrame, wanted: Wanted) -> GivenRows:
    """Take the wanted columns of a DataFrame, or of its index. Raise DataError if it lacks one."""
    given: list[tuple[str, Any]] = [(str(name), column) for name, column in frame.items()]
    levels = (name for name in frame.index.names if name is not None and name not in frame.columns)
    given += [(str(name), frame.index.get_level_values(name).to_series()) for name in levels]
    objects = (
        (name, column)
        for name, column in given
        if column.dtype == object or isinstance(column.dtype, pd.ArrowDtype)
    )
    if any(_holds_records(name, column.dropna().head(1).tolist(), wanted) for name, column in objects):
        names_and_cells = zip(*([(name, cell) for cell in column] for name, column in given), strict=True)
        return from_records(list(map(dict, names_and_cells)), wanted)
    names, columns = _names_in_table([name for name, _ in given], wanted), dict(given)
    cells: dict[str, Cells] = {}
    for name, own in names.items():
        try:
            cells[name] = columns[own].tolist() if columns[own].dtype == object else _array(columns[own])
        except _ARROW_FAULTS:  # such as a sparse column, or categories of several types
            cells[name] = columns[own].tolist()
    return GivenRows(len(frame), _with_defaults(cells, wanted, len(frame)))


def from_arrow(batch: pa.RecordBatch, wanted: Wanted) -> GivenRows:
    """Take the wanted columns of Arrow's rows. Raise DataError if they lack one."""
    fields = list(leaves(batch.schema))
    if any(each.type == pa.null() and _holds_records(each.name, [], wanted) for each in fields):
        return from_records(batch.to_pylist(), wanted)
    names = _names_in_table([each.name for each in fields], wanted)
    flat = flat_rows(batch, names.values())
    return GivenRows(
        len(batch), _with_defaults({name: flat[own] for name, own in names.items()}, wanted, len(batch))
    )


def _names_in_table(present: list[str], wanted: Wanted) -> dict[str, str]:
    match_columns(wanted.columns, present, "The rows")  # for its message, if a column is there twice
    names = _matched(wanted.columns, tuple(present))
    for name in _lacking(wanted.columns, names):
        if wanted.defaults.get(name) is None:
            raise DataError(f"The rows have no column {name!r}. {suggest(name, present)}")
    return names


def _with_defaults(cells: dict[str, Cells], wanted: Wanted, count: int) -> dict[str, Cells]:
    lacking = _lacking(wanted.columns, dict.fromkeys(cells, ""))
    return cells | {name: pa.repeat(wanted.defaults[name], count) for name in lacking}


def _kinds_if_mixed(cells: Cells) -> list[object] | None:
    """Return the kind of each cell, or None if all that have a value are of one kind."""
    if not isinstance(cells, list):
        return None
    types = {*map(type, cells)} - _NULLS
    if types <= {int, float} or types in ({str}, {bool}, {bytes}):
        return None
    kinds = [_kind(each, 0) for each in cells]
    if len(known := {*kinds} - {None}) <= 1:
        return None
    # A missing cell may stand in a batch of any kind, so it need not make one of its own.
    usual = min(known, key=str)
    return [each or usual for each in kinds]


def _kind(value: Any, depth: int) -> object:
    """Return what two values have in common if Arrow takes each beside the other as it would alone."""
    if type(value) in _NULLS or (isinstance(value, float) and value != value):
        return None
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype, value.ndim
    if isinstance(value, _SEQUENCES) and depth < _DEEPEST:
        is_plain = (types := {*map(type, value)}) <= {int, float} or types == {str}
        return list, frozenset(
            {_kind(each, depth + 1) for each in (value[:1] if is_plain else value)} - {None}
        )
    if isinstance(value, Decimal):
        return Decimal, value.as_tuple().exponent
    if isinstance(value, datetime):
        return datetime, value.tzinfo
    return float if type(value) is int else type(value)


def _from_list(values: list[Any], column: str, wanted: Wanted) -> pa.Array:
    """Return values of one kind as an array. The usual kinds get the same type in every batch."""
    types = {*map(type, values)} - _NULLS
    if column in wanted.numbers and types <= {int, float}:
        return pa.array(values, pa.float64(), from_pandas=True)
    if np.ndarray in types:  # Arrow takes none that has several axes
        values = [each.tolist() if getattr(each, "ndim", 0) > 1 else each for each in values]
    return _array(values, pa.string() if types <= {str} and column in wanted.columns else None)


def _array(values: Any, kind: pa.DataType | None = None) -> pa.Array:
    """Return values as one Arrow array, in which pandas' marks for a missing value are null."""
    cells = pa.array(values, kind, from_pandas=True)
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def _as_json(value: Any) -> str | None:
    """Spell a value that Arrow has no type for, such as `[1, "2"]`, as a CSV cell would hold it."""
    try:
        return json.dumps(value, ensure_ascii=False).encode().decode()
    except (TypeError, ValueError, RecursionError):
        return None
