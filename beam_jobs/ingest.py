"""The Beam jobs that make typed copies of partitions: `ingest` from the sources, and `cut` from those copies.

Workers ingest pieces, and leave a record of each in the partition's folder. The driver then joins the records
into the artifact. A cluster's task may therefore run twice, and an interrupted job loses little. On this
machine, a partition of one piece needs no record, and its worker commits it.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import progress
from shardmill.errors import TransientError
from shardmill.reading.chunks import read_chunk
from shardmill.reading.fields import TIME, Reading
from shardmill.reading.jobs import CutTask, IngestTask
from shardmill.reading.typed_rows import PartitionReader, TypedRows, refuse_if_hopeless
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SPLITS
from shardmill.storage.files import StorePath, for_each, hash_json, read_json, unlinking, write_json
from shardmill.store.artifacts import Store, damage_in
from shardmill.store.records import Chunk, IngestInfo

from .piece_writer import PieceWriter, Written, commit_pieces
from .runner.pipelines import map_in_beam, map_locally, run_in_beam

# One unreadable piece among so few holds more rejected rows than the default limit allows.
_FEW_PIECES = 50
# Opening a file of this size costs about as much as reading it.
_SMALL_BYTES = 64 * 1024


class PieceRecord(Written):
    """The content of a `.piece` file, which says that a piece is finished."""

    piece: str  # its `_Piece.identity`
    count: int  # of the partition's pieces
    # The same for pieces that were cut together. Only those are known to hold each row once between them.
    plan: str
    stamps: str  # of the partition's files, when it was listed


@dataclass(frozen=True)
class _Piece:
    """A worker's task. Until `_plan_pieces` has cut it up, it stands for a whole partition."""

    task: IngestTask
    share: float  # of the job's progress
    # A file's inode and times may look different from another machine, so there the driver checks them.
    on_cluster: bool
    max_rejected: float
    number: int = 0
    count: int = 1
    plan: str = ""
    descriptor: Any = None  # from `Source.pieces`; None stands in for the pieces of a partition that has none

    def check_unchanged(self) -> None:
        if not self.on_cluster:
            self.task.partition.check_unchanged()

    @property
    def identity(self) -> str:
        """Which rows the piece holds. For a table, it differs from one snapshot to the next."""
        if self.on_cluster:  # read unchecked, so it is good only while the driver sees the same stamps
            return hash_json([repr(self.descriptor), list(self.task.partition.stamps.values())])
        return hash_json(repr(self.descriptor))


def ingest(spec: Spec, tasks: Sequence[IngestTask]) -> None:
    """Fill each task's slot with its partition's typed rows by split, its rejects and its statistics."""
    root, on_cluster = tasks[0].slot.root, spec.runner.is_cluster
    # An earlier attempt may have finished partitions, though from another snapshot and so in other pieces.
    # The key vouches for their rows, and the checksums that no other attempt wrote over their files.
    if not (tasks := _commit_finished(spec, tasks, checksums=True)):
        return
    sizes = [1 + _stored_bytes(task) for task in tasks]
    total = sum(sizes)
    wholes = [
        _Piece(task, size / total, on_cluster, spec.checks.max_rejected)
        for task, size in zip(tasks, sizes, strict=True)
    ]
    shared = [each for task in tasks for each in (task.source, task.reading)]
    may_fork = not any(task.reading.needs_tensorflow for task in tasks)
    try:
        run_in_beam(spec, {"Cut": _plan_pieces, "Read": _ingest_piece}, wholes, shared, may_fork)
    finally:
        if on_cluster:
            for_each(root, lambda task: task.partition.check_unchanged(), tasks)
    is_open = for_each(root, lambda task: task.slot.find() is None, tasks)
    if left := _commit_finished(spec, list(itertools.compress(tasks, is_open))):
        raise TransientError(f"Something else changed the pieces of {left[0].partition.name}; run again.")


def _stored_bytes(task: IngestTask) -> int:
    """Return the size of the partition's files, which is 0 if it has none."""
    return sum(stamp[0] for stamp in task.partition.stamps.values())


def _plan_pieces(whole: _Piece) -> list[_Piece]:
    """Check a partition's columns, and cut it into its pieces. A small file is ingested at once.

    A partition without rows gets a single piece, so that it has a record.
    """
    task = whole.task
    task.slot.folder.mkdir(parents=True, exist_ok=True)
    try:
        reader = PartitionReader(task.source, task.partition, task.reading)
        descriptors = ([] if reader.is_empty else task.source.pieces(task.partition)) or [None]
    finally:
        whole.check_unchanged()
    count, plan = len(descriptors), hash_json([repr(descriptors), _stamps(task)])
    pieces = [
        replace(whole, share=whole.share / count, number=number, count=count, plan=plan, descriptor=each)
        for number, each in enumerate(descriptors)
    ]
    return (
        _ingest_piece(pieces[0], reader) if count == 1 and 0 < _stored_bytes(task) < _SMALL_BYTES else pieces
    )


def _ingest_piece(piece: _Piece, reader: PartitionReader | None = None) -> list[Any]:
    """Write the piece's files, and then its record or its partition's. A finished piece is not read again."""
    task, left = piece.task, _read_record(piece.task, piece.number)
    is_done = left and left.piece == piece.identity and _is_whole(task, left)
    written = left if left and is_done else _read_piece(piece, reader)
    if piece.count == 1 and not piece.on_cluster and not left:  # only the driver removes a record
        commit_pieces(task.slot, [written])
    else:
        origin = {"piece": piece.identity, "count": piece.count, "plan": piece.plan, "stamps": _stamps(task)}
        record = PieceRecord.model_validate(dict(written) | origin)
        write_json(_record_path(task, piece.number), record.as_json())
    progress.emit(progress.Advance(0, piece.share))
    return []


def _read_piece(piece: _Piece, reader: PartitionReader | None) -> Written:
    """Read the piece's rows from its source, and write its files."""
    task = piece.task
    writer = PieceWriter(task.slot.folder, task.reading)
    try:
        if piece.descriptor is not None:
            reader = reader or PartitionReader(task.source, task.partition, task.reading)
            for number, typed in enumerate(reader.read(piece.descriptor)):
                if not number and (not piece.number or piece.count <= _FEW_PIECES):
                    refuse_if_hopeless(task.partition.name, typed, piece.max_rejected)
                writer.write(f"{piece.number:05}-{number:05}", typed)
                progress.emit(progress.Advance(typed.read, 0.0))
    finally:
        # Also after a failure, which a half-written input would explain.
        piece.check_unchanged()
    return writer.finish()


def _commit_finished(spec: Spec, tasks: Sequence[IngestTask], checksums: bool = False) -> list[IngestTask]:
    """Make the artifacts of the tasks whose pieces are all finished, and return the other tasks.

    Only the driver calls this. It removes what it has merged, and so must not run twice.
    """
    root, commit = Store(spec).root, functools.partial(_commit, checksums)
    has_record = for_each(root, lambda task: _record_path(task, 0).is_file(), tasks)
    begun, made = list(itertools.compress(tasks, has_record)), set()
    with unlinking() as spare:
        for task, files in zip(begun, map_locally(spec, commit, begun), strict=True):
            if files:
                made.add(task.slot.key)
                spare += files
    return [task for task in tasks if task.slot.key not in made]


def _commit(checksums: bool, task: IngestTask) -> list[StorePath]:
    """Make the artifact if all pieces of one plan are finished, and return the files that are now spare.

    The list is empty if nothing was made.
    """
    first = _read_record(task, 0)
    if first is None or first.stamps != _stamps(task):
        return []
    others = (_read_record(task, number) for number in range(1, first.count))
    records = [first, *(each for each in others if each and each.plan == first.plan)]
    if len(records) < first.count or (checksums and not all(_is_whole(task, each) for each in records)):
        return []
    return commit_pieces(task.slot, records) + [_record_path(task, number) for number in range(first.count)]


def _is_whole(task: IngestTask, piece: Written) -> bool:
    """Tell whether a piece's files still pass their checksums. Another attempt may have written over them."""
    return not damage_in(task.slot.folder, piece.files, checksums=True)


def _stamps(task: IngestTask) -> str:
    return hash_json(list(task.partition.stamps.values()))


def _record_path(task: IngestTask, number: int) -> StorePath:
    return task.slot.folder / f"{number:05}.piece"


def _read_record(task: IngestTask, number: int) -> PieceRecord | None:
    stored = read_json(_record_path(task, number))
    return stored and PieceRecord.model_validate(stored)


@dataclass(frozen=True)
class _ChunkToCut:
    """A worker's task in `cut`. A `CutTask` would be too big, as it holds the records of all its chunks."""

    origin: StorePath  # the ingested partition's folder
    chunk: Chunk
    reading: Reading
    bounds: tuple[float, float, float]
    target: StorePath


def cut(spec: Spec, tasks: Sequence[CutTask]) -> None:
    """Fill each task's slot with an ingested partition's rows, dealt out anew by their times.

    This serves partitions that the edge of a window or of a time split crosses. No source is read.
    """
    chunks = []
    for task in tasks:
        origin, target = task.ingested.folder, task.slot.fresh_folder()
        stored = task.ingested.info_as(IngestInfo).chunks
        chunks.append([_ChunkToCut(origin, each, task.reading, task.bounds, target) for each in stored])
    written = iter(map_in_beam(spec, "CutByTime", _cut_chunk, list(itertools.chain(*chunks))))
    with unlinking() as spare:
        for task, own in zip(tasks, chunks, strict=True):
            spare += commit_pieces(task.slot, list(itertools.islice(written, len(own))))


def _cut_chunk(part: _ChunkToCut) -> Written:
    """Write the chunk's rows that lie within the bounds, each to its own split or a later one."""
    path = part.origin / part.chunk.file
    rows, writer = read_chunk(path), PieceWriter(part.target, part.reading, is_looked_up=True)
    # Numbers were narrowed to be stored; their statistics are to be those of an uncut partition.
    numbers = {field.name for field in part.reading.fields if field.kind == "number"}
    narrowed = numbers & {each.name for each in rows.schema if each.type == pa.float32()}
    wide = (each.with_type(pa.float64()) if each.name in narrowed else each for each in rows.schema)
    places = np.searchsorted(part.bounds, rows[TIME].to_numpy(), side="left") - 1
    inside, splits = places >= 0, np.maximum(places, SPLITS.index(part.chunk.split))
    writer.write(path.stem, TypedRows(rows.cast(pa.schema(wide)), inside, splits, [], int(inside.sum())))
    return writer.finish()
