"""The Beam jobs on tables: `look_up` gives rows their values, and `check_keys` finds repeated keys."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardmill import progress
from shardmill.errors import DataError, shown
from shardmill.reading.fields import Field, Reading
from shardmill.reading.jobs import IngestedTable, LookupTask
from shardmill.reading.typed_rows import TypedRows, set_aside
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SPLITS
from shardmill.storage.files import StorePath, atomically, unlinking
from shardmill.store.artifacts import Slot
from shardmill.store.records import IngestInfo, Matches, Record, RowCounts
from shardmill.tables import keys
from shardmill.tables.buckets import Found, with_found
from shardmill.tables.finding import LookedUp
from shardmill.tables.reach import ChunkFile, Lot, chunk_files, in_lots

from .piece_writer import PieceWriter, Written, commit_pieces
from .runner.pipelines import local_folder, map_in_beam, shared_folder
from .table_search import searching

_UNLABELLED = "00000-unlabelled.profile"


def check_keys(spec: Spec, tables: Sequence[IngestedTable], slots: Sequence[Slot]) -> None:
    """Raise DataError if a key repeats in any of these tables. Otherwise commit their slots, as a record."""
    work = [(chunk_files(each.partitions), each.use.join.table_key) for each in tables]
    with shared_folder(spec) as scratch:
        repeats = map_in_beam(spec, "CheckKeys", partial(_repeated_key, scratch), work)
    for table, slot, repeat in zip(tables, slots, repeats, strict=True):
        if repeat:
            join, (key, count) = table.use.join, repeat
            columns = ", ".join(each.column for each in join.table_key)
            raise DataError(
                f"tables.{join.table}.key: {count:,} rows have the same {columns}, {shown(key)}, and a table "
                "without `time` has one row for each key. Remove the repeats, add a column to `key`, or give "
                "the table a `time`."
            )
        slot.fresh_folder()
        slot.commit(Record(), digest=slot.key)


def _repeated_key(
    scratch: StorePath, work: tuple[list[ChunkFile], Sequence[Field]]
) -> tuple[str, int] | None:
    with local_folder(scratch) as spill:
        return keys.repeated_key(*work, spill)


@dataclass(frozen=True)
class _Target:
    """Where one chunk goes once it is looked up."""

    folder: StorePath
    reading: Reading
    split: str


@dataclass(frozen=True)
class _LotToWrite:
    lot: Lot
    found: list[Found]
    targets: list[_Target]
    share: float  # of the job's progress


@dataclass(frozen=True)
class _WrittenLot:
    chunks: list[Written]
    unmatched: list[pa.RecordBatch]  # for each table, the keys of a few rows of the first chunk that has any


def look_up(spec: Spec, tasks: Sequence[LookupTask], tables: Sequence[IngestedTable]) -> None:
    """Fill each task's slot with its partition's rows and what they find, in the form that ingest writes."""
    chunks = [task.ingested.info_as(IngestInfo).chunks for task in tasks]
    folders = [task.slot.fresh_folder() for task in tasks]
    targets = (
        _Target(folder, task.reading, chunk.split)
        for task, folder, own in zip(tasks, folders, chunks, strict=True)
        for chunk in own
    )
    lots = in_lots(chunk_files(task.ingested for task in tasks))
    with searching(spec, lots, tables) as found:
        work = [
            _LotToWrite(lot, own, list(itertools.islice(targets, len(lot))), 1 / len(lots))
            for lot, own in zip(lots, found, strict=True)
        ]
        results: list[_WrittenLot] = map_in_beam(spec, "WriteFound", _write_lot, work)
    misses = {each.use.join.table: _near_miss(results, place, each) for place, each in enumerate(tables)}
    written = (chunk for each in results for chunk in each.chunks)
    with unlinking() as spare:
        for task, own in zip(tasks, chunks, strict=True):
            pieces = [_carried_over(task, misses), *itertools.islice(written, len(own))]
            spare += commit_pieces(task.slot, pieces)


def _write_lot(work: _LotToWrite) -> _WrittenLot:
    chunks, unmatched = [], dict[int, pa.RecordBatch]()
    looked_up = with_found(work.lot, work.found, (each.reading for each in work.targets))
    for chunk, target, rows in zip(work.lot, work.targets, looked_up, strict=True):
        chunks.append(_write_chunk(f"{chunk.path.stem}-found", target, rows))
        for place, (each, matched) in enumerate(zip(work.found, rows.matched, strict=True)):
            if not len(unmatched.get(place, ())):
                unmatched[place] = keys.some_of(rows.own, each.use.join.row_key, ~matched)
    progress.emit(progress.Advance(0, work.share))
    return _WrittenLot(chunks, list(unmatched.values()))


def _write_chunk(stem: str, target: _Target, looked_up: LookedUp) -> Written:
    count, uses = looked_up.rows.num_rows, target.reading.uses

    def place(row: int) -> str:
        return (
            f"the row with the key {shown(keys.spelt(looked_up.own.slice(row, 1), uses[0].join.row_key)[0])}"
        )

    usable, splits = np.ones(count, bool), np.full(count, SPLITS.index(target.split), np.int8)
    writer = PieceWriter(target.folder, target.reading, is_looked_up=True)
    writer.write(
        stem, TypedRows(looked_up.rows, usable, splits, set_aside(looked_up.faults, usable, place), count)
    )
    written = writer.finish()
    pairs = zip(uses, looked_up.matched, strict=True)
    matches = {use.join.table: Matches(rows=count, matched=int(matched.sum())) for use, matched in pairs}
    return written.model_copy(update={"info": written.info.model_copy(update={"matches": matches})})


def _near_miss(results: Sequence[_WrittenLot], place: int, table: IngestedTable) -> tuple[str, str] | None:
    """Look for a near miss among the newest rows that found nothing in the table."""
    join = table.use.join
    rows = next((each.unmatched[place] for each in reversed(results) if len(each.unmatched[place])), None)
    return (
        None
        if rows is None
        else keys.near_miss(rows, join.row_key, chunk_files(table.partitions), join.table_key)
    )


def _carried_over(task: LookupTask, misses: dict[str, tuple[str, str] | None]) -> Written:
    """Copy what ingest recorded of the rows that it left out, so that the new artifact accounts for all."""
    ingested, info = task.ingested, task.ingested.info_as(IngestInfo)
    copies = {name: name for name in info.rejects} | ({_UNLABELLED: info.profile} if info.profile else {})
    for copy, name in copies.items():
        with atomically(task.slot.folder / copy) as scratch:
            scratch.write_bytes((ingested.folder / name).read_bytes())
    rows = RowCounts(
        **dict(info.rows) | dict.fromkeys(SPLITS, 0) | {"read": info.rows.read - info.rows.usable}
    )
    matches = {name: Matches(rows=0, matched=0, near_miss=miss) for name, miss in misses.items()}
    left_out = info.model_copy(
        update={"rows": rows, "chunks": [], "matches": matches, "profile": info.profile and _UNLABELLED}
    )
    return Written(files={copy: ingested.files[name] for copy, name in copies.items()}, info=left_out)
