"""Have DuckDB find some rows' values among some of a table's rows, wherever the two are kept.

`row_side` and `table_side` give the relations that `Query` reads, apart from `position`. `find` runs it, and
`with_values` types what it has found.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import sql
from shardmill.arrays import flags, floats, is_bytes, is_list, lengths_of, nest, plain
from shardmill.reading.cells import Faults, Habits, decoded
from shardmill.reading.conversion import convert
from shardmill.reading.fields import Field, Lookup, Reading, TableUse
from shardmill.reading.formulas import microseconds
from shardmill.reading.typed_rows import Fault
from shardmill.spec.tables import AGGREGATE_OPTIONS
from shardmill.spellings import one_spelling
from shardmill.tables import keys
from shardmill.tables.aggregates import AGGREGATES, Covered
from shardmill.tables.query import Query
from shardmill.tables.reach import seen_after

_MATCHED = "@matched"
# Added to every time, so that the year 1 is positive and SQL's `//` rounds all times the same way.
_EPOCH_SHIFT = 2**56
_LONGEST_REACH_SECONDS = 1e12


@dataclass(frozen=True)
class Side:
    """Typed rows as one side of a join. A row `is_void` if it can meet no other, as without a key."""

    columns: pa.RecordBatch
    is_void: np.ndarray
    spread: np.ndarray  # a second hash of each key, by which the rows may be dealt out


def row_side(rows: pa.RecordBatch, use: TableUse) -> Side:
    """Return the keys and times of the rows that look something up."""
    time = use.join.row_time
    return _keyed(rows, use.join.row_key, {"t": _instants(floats(rows[time.name]))} if time else {})


def table_side(rows: pa.RecordBatch, use: TableUse) -> Side:
    """Return the keys, times and values of a table's rows."""
    side = _keyed(rows, use.join.table_key, _event_columns(rows, use))
    return (
        replace(side, is_void=side.is_void | np.isnan(seen_after(rows, use.join))) if use.join.time else side
    )


def no_events(use: TableUse) -> pa.RecordBatch:
    """Return the columns of a table that has no rows."""
    typed = {each.name: convert(pa.nulls(0), each, Habits())[0] for each in use.reading.fields}
    return table_side(pa.record_batch(typed), use).columns


def _keyed(rows: pa.RecordBatch, key: Sequence[Field], others: dict[str, Any]) -> Side:
    # DuckDB sorts a number much faster than text, so half of a hash stands for the key. Among ten million
    # keys, the odds that any two are confused are 1 in 400,000, and far less where the other half parts them.
    halves, missing = keys.hashed(rows, key)
    return Side(
        pa.record_batch({"key": pa.array(halves[:, 1], mask=missing), **others}), missing, halves[:, 0]
    )


def _instants(seconds: np.ndarray) -> np.ndarray:
    return microseconds(seconds) + _EPOCH_SHIFT


def _event_columns(rows: pa.RecordBatch, use: TableUse) -> dict[str, pa.Array | np.ndarray]:
    """Return a table's times and values as `Query` takes them."""
    columns = {f"value{number}": _with_nulls(rows[each.name]) for number, each in enumerate(use.values)}
    for lookup in (each for each in use.lookups.values() if each.value and _compares_cells(each)):
        columns[_value_of(use, lookup)] = one_spelling(columns[f"value{use.values.index(lookup.value)}"])
    if time := use.join.time:
        columns |= {"time": _instants(floats(rows[time.name])), "seen": _instants(seen_after(rows, use.join))}
    return columns


def _compares_cells(lookup: Lookup) -> bool:
    return lookup.aggregate is not None and AGGREGATE_OPTIONS[lookup.aggregate].takes_any_cell


def _value_of(use: TableUse, lookup: Lookup) -> str:
    """Return the column of `events` that a lookup reads. Cells that are compared have one spelling there."""
    assert lookup.value is not None
    return f"{'spelling' if _compares_cells(lookup) else 'value'}{use.values.index(lookup.value)}"


def _with_nulls(typed: pa.Array) -> pa.Array:
    """Return typed cells in a form that is the same for all chunks, with null for missing."""
    if is_list(typed.type):
        return nest(_with_nulls(typed.flatten()), lengths_of(typed))
    if pa.types.is_floating(typed.type):
        return pa.array(floats(typed) + 0.0, from_pandas=True)  # adding 0.0 turns -0.0 into 0.0
    cells = plain(typed).cast(pa.large_binary())
    return pc.if_else(pc.equal(pc.binary_length(cells), 0), None, cells)


def find(connection: Any, use: TableUse) -> Any:
    """Return the relation of each position in `rows` with what it finds in `events`, in any order."""
    query = Query(use.join, lambda text: connection.execute(text).fetchall()[0])
    columns = [f"{_expression(query, use, each)} AS {sql.quoted(name)}" for name, each in use.lookups.items()]
    columns.append(f"{query.has_match(in_microseconds(use.reach))} AS {sql.quoted(_MATCHED)}")
    return connection.sql(query.sql(columns))


def in_microseconds(seconds: float | None) -> int | None:
    """Return a reach as `Query` takes it, which is None for all the past."""
    return max(1, round(seconds * 1e6)) if seconds and seconds < _LONGEST_REACH_SECONDS else None


def _expression(query: Query, use: TableUse, lookup: Lookup) -> str:
    if lookup.aggregate is None:
        return query.latest(_value_of(use, lookup), in_microseconds(lookup.reach))
    value = _value_of(use, lookup) if lookup.value else None
    return AGGREGATES[lookup.aggregate](query, Covered(value, in_microseconds(lookup.reach), lookup.length))


@dataclass(frozen=True)
class LookedUp:
    """One chunk's rows with all the fields of its reading, and the faults of those that were looked up."""

    rows: pa.RecordBatch
    faults: list[Fault]
    own: pa.RecordBatch  # as they were read, with their keys
    matched: list[np.ndarray]  # for each table, which rows saw any row of it


def with_values(own: pa.RecordBatch, found: Sequence[pa.RecordBatch], reading: Reading) -> LookedUp:
    """Join rows to what they have found, which is one batch in their order for each of the reading's uses."""
    cells = {name: part[name] for use, part in zip(reading.uses, found, strict=True) for name in use.lookups}
    columns, faults = {}, []
    for field in reading.fields:
        if field.lookup:
            columns[field.name], wrong = _typed(cells[field.name], field)
            faults += [Fault(rows, reason, field.column, cells[field.name]) for rows, reason in wrong]
        elif field.name in own.schema.names:
            columns[field.name] = own[field.name]
    return LookedUp(pa.record_batch(columns), faults, own, [flags(part[_MATCHED]) for part in found])


def _typed(cells: pa.Array, field: Field) -> tuple[pa.Array, Faults]:
    """Type what DuckDB has found as the field asks. Ingest has dealt with the table's own spellings."""
    if field.kind == "keep" and is_bytes(cells.type):
        cells = decoded(cells)
    return convert(cells, replace(field, format=None, unit="s"), Habits())
