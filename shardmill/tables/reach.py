"""Tell from the times of chunks which of a table's rows some rows can see, and share out the work on them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.arrays import floats
from shardmill.reading.fields import Join, Reading, TableUse
from shardmill.storage.files import StorePath
from shardmill.store.artifacts import Artifact
from shardmill.store.records import IngestInfo

Moments = tuple[float, float] | None  # as `Chunk.moments`

# These sizes set only how the work is cut up. None of them changes a result.
_LOT_ROWS = 250_000
_GROUP_ROWS = 16_000_000
_BUCKET_ROWS = 500_000  # of both sides together. DuckDB joins so many without spilling.
_MOST_BUCKETS = 256
# Times are compared as whole microseconds, so a span in seconds is taken as a little wider than it is.
_SLACK_SECONDS = 1e-4


def seen_after(rows: pa.RecordBatch, join: Join) -> np.ndarray:
    """Return the moment after which each of a table's rows is visible, or NaN for one that never is."""
    return np.max([floats(rows[each.name]) for each in (join.time, join.known) if each], axis=0)


def moments_of(rows: pa.RecordBatch, reading: Reading) -> Moments:
    """Return the `Chunk.moments` of some rows, which are None if the rows have no times."""
    if (join := reading.of_table) and join.time:
        first, last = seen_after(rows, join), floats(rows[join.time.name])
    else:
        times = [floats(rows[use.join.row_time.name]) for use in reading.uses if use.join.row_time]
        first = last = np.concatenate([[], *times])
    known = np.isfinite(first)
    return (float(first[known].min()), float(last[known].max())) if known.any() else None


def _joined(parts: Iterable[Moments]) -> Moments:
    known = [each for each in parts if each]
    return (min(each[0] for each in known), max(each[1] for each in known)) if known else None


def moments_in(partition: Artifact) -> Moments:
    """Return the moments of all a partition's chunks together."""
    return _joined(each.moments for each in partition.info_as(IngestInfo).chunks)


class Horizon:
    """The moments of some parts of a table, such as its partitions."""

    def __init__(self, use: TableUse, parts: Iterable[Moments]) -> None:
        self._is_timed, self._reach = bool(use.join.time), use.reach + _SLACK_SECONDS
        self._first, self._last = np.array([each or (math.nan, math.nan) for each in parts]).reshape(-1, 2).T

    def reached_from(self, rows: Moments) -> np.ndarray:
        """Return which parts may hold a row that rows of these moments can see."""
        if not self._is_timed or rows is None:
            return np.full(len(self._first), not self._is_timed)
        return (self._first < rows[1]) & (self._last >= rows[0] - self._reach)


@dataclass(frozen=True)
class ChunkFile:
    """One file of typed rows."""

    path: StorePath
    rows: int
    moments: Moments


Lot = tuple[ChunkFile, ...]  # consecutive chunks that one task takes, so that small files make few tasks


def chunk_files(partitions: Iterable[Artifact]) -> list[ChunkFile]:
    """List all chunks of the partitions, in order."""
    chunks = ((each.folder, chunk) for each in partitions for chunk in each.info_as(IngestInfo).chunks)
    return [ChunkFile(folder / chunk.file, chunk.rows, chunk.moments) for folder, chunk in chunks]


def in_lots(chunks: Iterable[ChunkFile]) -> list[Lot]:
    """Gather chunks into lots, keeping their order."""
    lots: list[list[ChunkFile]] = []
    rows = math.inf
    for chunk in chunks:
        if rows + chunk.rows > _LOT_ROWS:
            lots.append([])
            rows = 0
        lots[-1].append(chunk)
        rows += chunk.rows
    return list(map(tuple, lots))


@dataclass(frozen=True)
class Group:
    """Lots of rows that are looked up together, by their numbers, and the part of the table that they reach.

    Both sides are dealt into so many `buckets` by their keys, and each bucket is joined by itself.
    """

    lots: list[int]
    table: list[Lot]
    buckets: int


def in_groups(use: TableUse, lots: Sequence[Lot], table: Sequence[ChunkFile]) -> Iterator[Group]:
    """Group the lots by time. A group ends once it is large, and outweighs what the next must read again."""
    horizon, sizes = (
        Horizon(use, (each.moments for each in table)),
        np.array([each.rows for each in table], int),
    )
    moments = [_joined(chunk.moments for chunk in lot) for lot in lots]
    order = sorted(range(len(lots)), key=lambda number: moments[number] or (0.0, 0.0))
    members, rows, reached = [], 0, np.zeros(len(table), bool)
    for place, number in enumerate(order, 1):
        members.append(number)
        rows += sum(chunk.rows for chunk in lots[number])
        reached |= horizon.reached_from(moments[number])
        if place < len(order):
            shared = reached & horizon.reached_from(moments[order[place]])
            if rows < max(_GROUP_ROWS, 4 * sizes[shared].sum()):
                continue
        buckets = min(_MOST_BUCKETS, 1 + int(rows + sizes[reached].sum()) // _BUCKET_ROWS)
        chunks = in_lots(itertools.compress(table, reached))
        yield Group(members, chunks, buckets)
        members, rows, reached = [], 0, np.zeros(len(table), bool)
