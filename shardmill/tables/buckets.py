"""Look rows up in a table, in three steps that each hold little in memory and pass their work on in files.

1. `deal` sorts one lot of rows, or of the table, into buckets by key.
2. `join` has DuckDB look up one bucket of all lots.
3. `with_found` gives one lot's rows their values from all buckets.

Each file has Arrow batches of its own for each task of the next step, so a task reads only its own part.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import sql
from shardmill.arrays import flags, floats, is_bytes, is_list, lengths_of, nest, plain
from shardmill.reading.cells import Faults, Habits, decoded
from shardmill.reading.chunks import read_chunk
from shardmill.reading.conversion import convert
from shardmill.reading.fields import Field, Lookup, Reading, TableUse
from shardmill.reading.formulas import microseconds
from shardmill.reading.typed_rows import Fault
from shardmill.spec.tables import AGGREGATE_OPTIONS
from shardmill.spellings import one_spelling
from shardmill.storage.files import StorePath, atomically, open_arrow
from shardmill.tables import keys
from shardmill.tables.aggregates import AGGREGATES, Covered
from shardmill.tables.query import Query
from shardmill.tables.reach import Lot, seen_after

_MATCHED = "@matched"
# Added to every time, so that the year 1 is positive and SQL's `//` rounds all times the same way.
_EPOCH_SHIFT = 2**56
_LONGEST_REACH_SECONDS = 1e12
_LOT_BITS = 40  # a row's position is its lot's number, followed by so many bits for its place in the lot
_RESULT_ROWS = 250_000


@dataclass(frozen=True)
class DealTask:
    """Asks for the lot of this `number` to be dealt into `buckets`. Later lots win a tie."""

    use: TableUse
    lot: Lot
    number: int
    is_table: bool
    buckets: int
    target: StorePath


@dataclass(frozen=True)
class JoinTask:
    """Asks for one bucket of the files that `deal` has written to be joined."""

    use: TableUse
    rows: Sequence[StorePath]
    table: Sequence[StorePath]
    bucket: int
    buckets: int
    target: StorePath


@dataclass(frozen=True)
class Found:
    """Where one lot's values from one table are. The `files` hold those of so many `lots`."""

    use: TableUse
    files: Sequence[StorePath]
    lot: int
    lots: int


def deal(task: DealTask) -> None:
    """Write a lot's hashed keys, its times and any values, with one batch for each bucket."""
    join, parts, buckets, first = task.use.join, [], [], task.number << _LOT_BITS
    for chunk in task.lot:
        rows = read_chunk(chunk.path)
        halves, missing = keys.hashed(rows, join.table_key if task.is_table else join.row_key)
        positions, first = np.arange(first, first + len(rows)), first + len(rows)
        # DuckDB sorts a number much faster than text. Half of the hash picks the bucket, and the other half
        # stands for the key there. Among ten million keys, the odds that any two are confused are 1 in 10^7.
        columns = {"position": positions, "key": pa.array(halves[:, 1], mask=missing)}
        # Rows without a key are spread evenly. They find nothing, which for a count is still an answer.
        bucket = (np.where(missing, positions.view(np.uint64), halves[:, 0]) % task.buckets).astype(np.uint16)
        if task.is_table:
            columns |= _event_columns(rows, task.use)
            bucket[missing | np.isnan(seen_after(rows, join)) if join.time else missing] = task.buckets
        elif join.row_time:
            columns["t"] = _instants(floats(rows[join.row_time.name]))
        parts.append(pa.record_batch(columns))
        buckets.append(bucket)
    dealt = pa.concat_batches(parts)
    _write_sorted(task.target, dealt.schema, [(dealt, np.concatenate(buckets))], task.buckets)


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


def join(task: JoinTask, spill: Path) -> None:
    """Write what the bucket's rows find, sorted into their lots. DuckDB spills to the folder `spill`."""
    use = task.use
    with sql.confined(spill) as connection:
        for name, files in (("rows", task.rows), ("events", task.table)):
            batches = _read_own(files, task.bucket, task.buckets)
            first = next(batches) if files else _no_events(use)
            connection.register(
                "dealt", pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], batches))
            )
            connection.execute(f"CREATE TABLE {name} AS FROM dealt")
        query = Query(use.join, lambda text: connection.execute(text).fetchall()[0])
        columns = [
            f"{_expression(query, use, each)} AS {sql.quoted(name)}" for name, each in use.lookups.items()
        ]
        columns.append(f"{query.has_match(_reach(use.reach))} AS {sql.quoted(_MATCHED)}")
        found = connection.sql(query.sql(columns)).to_arrow_reader(_RESULT_ROWS)
        in_lots = ((rows, rows[0].to_numpy() >> _LOT_BITS) for rows in found)
        _write_sorted(task.target, found.schema, in_lots, len(task.rows))


def _no_events(use: TableUse) -> pa.RecordBatch:
    """Return an empty table with the columns that `deal` would have written."""
    typed = {each.name: convert(pa.nulls(0), each, Habits())[0] for each in use.reading.fields}
    ids = {"position": pa.nulls(0, pa.int64()), "key": pa.nulls(0, pa.uint64())}
    return pa.record_batch(ids | _event_columns(pa.record_batch(typed), use))


def _reach(seconds: float | None) -> int | None:
    return max(1, round(seconds * 1e6)) if seconds and seconds < _LONGEST_REACH_SECONDS else None


def _expression(query: Query, use: TableUse, lookup: Lookup) -> str:
    if lookup.aggregate is None:
        return query.latest(_value_of(use, lookup), _reach(lookup.reach))
    value = _value_of(use, lookup) if lookup.value else None
    return AGGREGATES[lookup.aggregate](query, Covered(value, _reach(lookup.reach), lookup.length))


def _write_sorted(
    path: StorePath, schema: pa.Schema, batches: Iterable[tuple[pa.RecordBatch, np.ndarray]], tasks: int
) -> None:
    """Write each batch as one for each of `tasks`, by its rows' task numbers. A higher number drops a row."""
    with atomically(path) as scratch, pa.ipc.new_file(scratch, schema) as writer:
        for rows, numbers in batches:
            order = np.argsort(numbers.astype(np.min_scalar_type(tasks)), kind="stable")
            in_order, ends = rows.take(order), np.searchsorted(numbers[order], range(tasks + 1))
            for start, end in itertools.pairwise(ends):
                writer.write_batch(in_order[start:end])


def _read_own(files: Iterable[StorePath], task: int, tasks: int) -> Iterator[pa.RecordBatch]:
    """Yield one task's batches of the files that `_write_sorted` has written."""
    for path in files:
        with open_arrow(path) as file:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(task, reader.num_record_batches, tasks))


@dataclass(frozen=True)
class LookedUp:
    """One chunk's rows with all the fields of its reading, and the faults of those that were looked up."""

    rows: pa.RecordBatch
    faults: list[Fault]
    own: pa.RecordBatch  # as they were read, with their keys
    matched: list[np.ndarray]  # for each table, which rows saw any row of it


def with_found(lot: Lot, found: Sequence[Found], readings: Iterable[Reading]) -> Iterator[LookedUp]:
    """Yield each chunk of the lot with what its rows have found. `readings` has one for each chunk."""
    tables = []
    for each in found:
        values = pa.concat_batches(list(_read_own(each.files, each.lot, each.lots)))
        order = np.empty(len(values), np.int64)
        order[values["position"].to_numpy() & (2**_LOT_BITS - 1)] = np.arange(len(values))
        tables.append((values, order))
    start = 0
    for chunk, reading in zip(lot, readings, strict=True):
        own = read_chunk(chunk.path)
        parts, start = (
            [values.take(order[start : start + len(own)]) for values, order in tables],
            start + len(own),
        )
        cells = {
            name: part[name] for each, part in zip(found, parts, strict=True) for name in each.use.lookups
        }
        columns, faults = {}, []
        for field in reading.fields:
            if field.lookup:
                columns[field.name], wrong = _typed(cells[field.name], field)
                faults += [Fault(rows, reason, field.column, cells[field.name]) for rows, reason in wrong]
            elif field.name in own.schema.names:
                columns[field.name] = own[field.name]
        yield LookedUp(pa.record_batch(columns), faults, own, [flags(part[_MATCHED]) for part in parts])


def _typed(cells: pa.Array, field: Field) -> tuple[pa.Array, Faults]:
    """Type what DuckDB has found as the field asks. Ingest has dealt with the table's own spellings."""
    if field.kind == "keep" and is_bytes(cells.type):
        cells = decoded(cells)
    return convert(cells, replace(field, format=None, unit="s"), Habits())
