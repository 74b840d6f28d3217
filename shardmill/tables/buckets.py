"""Look rows up in a table, in three steps that each hold little in memory and pass their work on in files.

1. `deal` sorts one lot of rows, or of the table, into buckets by key.
2. `join` has DuckDB look up one bucket of all lots.
3. `with_found` gives one lot's rows their values from all buckets.

Each file has Arrow batches of its own for each task of the next step, so a task reads only its own part.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill import sql
from shardmill.reading.chunks import read_chunk
from shardmill.reading.fields import Reading, TableUse
from shardmill.storage.files import StorePath, atomically, open_arrow
from shardmill.tables import finding
from shardmill.tables.reach import Lot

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
    parts, buckets, first = [], [], task.number << _LOT_BITS
    for chunk in task.lot:
        side = (finding.table_side if task.is_table else finding.row_side)(read_chunk(chunk.path), task.use)
        positions, first = np.arange(first, first + len(side.columns)), first + len(side.columns)
        # Rows without a key are spread evenly. They find nothing, which for a count is still an answer.
        bucket = (np.where(side.is_void, positions.view(np.uint64), side.spread) % task.buckets).astype(
            np.uint16
        )
        if task.is_table:
            bucket[side.is_void] = task.buckets
        parts.append(side.columns.append_column("position", pa.array(positions)))
        buckets.append(bucket)
    dealt = pa.concat_batches(parts)
    _write_sorted(task.target, dealt.schema, [(dealt, np.concatenate(buckets))], task.buckets)


def join(task: JoinTask, spill: Path) -> None:
    """Write what the bucket's rows find, sorted into their lots. DuckDB spills to the folder `spill`."""
    use = task.use
    with sql.confined(spill) as connection:
        for name, files in (("rows", task.rows), ("events", task.table)):
            batches = _read_own(files, task.bucket, task.buckets)
            first = (
                next(batches)
                if files
                else finding.no_events(use).append_column("position", pa.nulls(0, pa.int64()))
            )
            connection.register(
                "dealt", pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], batches))
            )
            connection.execute(f"CREATE TABLE {name} AS FROM dealt")
        found = finding.find(connection, use).to_arrow_reader(_RESULT_ROWS)
        in_lots = ((rows, rows[0].to_numpy() >> _LOT_BITS) for rows in found)
        _write_sorted(task.target, found.schema, in_lots, len(task.rows))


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


def with_found(lot: Lot, found: Sequence[Found], readings: Iterable[Reading]) -> Iterator[finding.LookedUp]:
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
        places, start = slice(start, start + len(own)), start + len(own)
        yield finding.with_values(own, [values.take(order[places]) for values, order in tables], reading)
