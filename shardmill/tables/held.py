"""Hold a table in memory, so that a few rows at a time can be looked up in it without Beam or any file."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill import limits, sql
from shardmill.arrays import flags, offsets_of
from shardmill.errors import DataError, SpecError
from shardmill.reading.fields import TableUse
from shardmill.reading.typed_rows import PartitionReader
from shardmill.sources.base import Partition, Reject, Source, too_many_rejected
from shardmill.sources.registry import traits_of
from shardmill.spec.sources import SourceSpec
from shardmill.storage.fingerprints import Stamp, StampsOnly
from shardmill.storage.objects.names import is_url
from shardmill.tables import finding
from shardmill.tables.catalog import open_listed

# How long a listing holds for a table in a database or a bucket. Local files are cheap to list at any time.
_REMOTE_SECONDS = 60

Identity = tuple[str, str, tuple[Stamp, ...]]  # a partition's name, and what changes whenever it does


@dataclass(frozen=True)
class _Content:
    """A table's rows as `finding` takes them, and an index of them by key and time."""

    events: pa.RecordBatch  # in the order of the partitions
    parts: dict[Identity, slice]  # where each partition's are
    order: np.ndarray
    keys: np.ndarray  # in that order, as are the times
    times: np.ndarray

    @property
    def names_with_rows(self) -> set[str]:
        """The names of the partitions that have any rows."""
        return {identity[0] for identity, rows in self.parts.items() if rows.stop > rows.start}


class HeldTable:
    """The columns in use of one table. Any number of threads may use it at once."""

    def __init__(
        self, use: TableUse, sources: Sequence[SourceSpec], folder: Path, max_rejected: float
    ) -> None:
        self._use, self._sources, self._folder, self._max_rejected = use, sources, folder, max_rejected
        self.name, self._refreshing, self._due = use.join.table, threading.Lock(), 0.0
        self._is_local = all(
            traits_of(each).cheap_to_list and not is_url(each.path or "") for each in sources
        )
        self._content = self._indexed({})
        self.refresh()

    def refresh(self) -> None:
        """Read the partitions that are new or have changed. After an error, the table is as it was."""
        with self._refreshing, ExitStack() as stack:
            if time.monotonic() < self._due:
                return
            try:
                self._read_changes(stack)
            except (SpecError, DataError) as error:
                raise type(error)(f"tables.{self.name}: {error}") from None
            self._due = 0.0 if self._is_local else time.monotonic() + _REMOTE_SECONDS

    def _read_changes(self, stack: ExitStack) -> None:
        old, columns = self._content, self._use.reading.columns
        sources = [open_listed(each, self._folder, columns, StampsOnly(), stack) for each in self._sources]
        listed: dict[Identity, tuple[Source, Partition]] = {
            (part.name, part.fingerprint, tuple(part.stamps.values())): (each.source, part)
            for each in sources
            for part in each.partitions
        }
        if list(listed) == list(old.parts):
            return
        parts, size = dict[Identity, list[pa.RecordBatch]](), 0
        for identity, (source, partition) in listed.items():
            parts[identity] = []
            for events in (
                [old.events[old.parts[identity]]] if identity in old.parts else self._read(source, partition)
            ):
                parts[identity].append(events)
                if (size := size + events.nbytes) > limits.HELD_TABLE_BYTES:
                    raise DataError(
                        f"its columns in use are above the limit of {limits.HELD_TABLE_BYTES // 2**30} GiB "
                        "for a table in memory. Give it fewer files, or use `shardmill predict`."
                    )
        self._content = self._indexed(parts)

    def _read(self, source: Source, partition: Partition) -> Iterator[pa.RecordBatch]:
        """Yield those of a partition's rows that some row could see."""
        reader, read, rejects = PartitionReader(source, partition, self._use.reading), 0, list[Reject]()
        if reader.is_empty and partition.name in self._content.names_with_rows:
            raise DataError(f"{partition.name} has become empty, as a file is while it is rewritten.")
        for piece in () if reader.is_empty else source.pieces(partition):
            for typed in reader.read(piece):
                read, rejects = read + typed.read, rejects + typed.rejects
                side = finding.table_side(typed.rows, self._use)
                yield side.columns.filter(typed.usable & ~side.is_void)
        partition.check_unchanged()
        if rejects and (
            why := too_many_rejected(partition.name, len(rejects), read, self._max_rejected, rejects[0])
        ):
            raise DataError(why)

    def _indexed(self, parts: dict[Identity, list[pa.RecordBatch]]) -> _Content:
        join = self._use.join
        events = pa.concat_batches(
            [each for own in parts.values() for each in own] or [finding.no_events(self._use)]
        )
        ends = offsets_of(np.array([sum(map(len, own)) for own in parts.values()], int)).tolist()
        keys = events["key"].to_numpy()
        times = events["time"].to_numpy() if join.time else np.zeros(len(keys), np.int8)
        order = np.lexsort((times, keys))
        if not join.time and (repeats := int((np.diff(keys[order]) == 0).sum())):
            columns = ", ".join(each.column for each in join.table_key)
            raise DataError(f"{repeats:,} of its rows repeat the {columns} of another, and it has no `time`.")
        return _Content(
            events,
            dict(zip(parts, map(slice, ends, ends[1:]), strict=True)),
            order,
            keys[order],
            times[order],
        )

    def find(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return what each of the typed rows finds, in their order."""
        content, asking = self._content, finding.row_side(rows, self._use).columns
        chosen = self._reached(content, asking.filter(flags(asking["key"].is_valid())))
        connection = sql.for_held_tables()
        connection.register("rows", asking.append_column("position", pa.array(np.arange(len(asking)))))
        connection.register("events", content.events.take(chosen).append_column("position", pa.array(chosen)))
        found = finding.find(connection, self._use).to_arrow_table()
        return found.sort_by("position").combine_chunks().to_batches()[0]

    def _reached(self, content: _Content, asking: pa.RecordBatch) -> np.ndarray:
        """Return the places of the events that have one of the rows' keys, and that any row may reach."""
        keys = np.unique(asking["key"].to_numpy())
        starts, ends = content.keys.searchsorted(keys), content.keys.searchsorted(keys, "right")
        if self._use.join.time and len(keys):
            times, reach = asking["t"].to_numpy(), finding.in_microseconds(self._use.reach)
            span = [times.min() - reach if reach else 0, times.max()]
            for place in np.flatnonzero(ends - starts > 1):
                first = starts[place]
                starts[place], ends[place] = first + content.times[first : ends[place]].searchsorted(span)
        lengths = ends - starts
        return content.order[np.repeat(starts - offsets_of(lengths)[:-1], lengths) + np.arange(lengths.sum())]
