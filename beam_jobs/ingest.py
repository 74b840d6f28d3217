"""Ingest: each partition to a typed copy by split, its rejected rows and its partial statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apache_beam as beam

from shardmill import progress
from shardmill.files import hash_json, read_json, write_json
from shardmill.reading.typed_rows import PartitionReader
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact
from shardmill.tasks import IngestTask

from .piece_writer import PieceWriter, commit_pieces
from .runner import Spread, beam_job


@dataclass(frozen=True)
class _Piece:
    task: IngestTask
    number: int
    count: int
    descriptor: Any  # None stands in for the pieces of a partition that has none
    share: float

    def record_path(self, number: int) -> Path:
        return self.task.slot.folder / f"{number:05}.piece"


def ingest(spec: Spec, tasks: Sequence[IngestTask]) -> None:
    sizes = [1 + sum(stamp[0] for stamp in task.partition.stamps.values()) for task in tasks]
    total = sum(sizes)
    planned = [(n, (task, size / total)) for n, (task, size) in enumerate(zip(tasks, sizes, strict=True))]
    with beam_job(spec) as job:
        (
            job.pipeline
            | beam.Create(planned, reshuffle=False).with_output_types(tuple[int, Any])
            | "SpreadPartitions" >> Spread()
            | "Cut" >> beam.FlatMap(job.guarded(_cut)).with_output_types(tuple[str, Any])
            | "SpreadPieces" >> Spread()
            | "Read" >> beam.Map(job.guarded(_ingest_piece)).with_output_types(tuple[str, Any])
            | beam.GroupByKey()
            | "Commit" >> beam.Map(job.guarded(lambda pair: _commit(next(iter(pair[1])))))
        )


def _cut(planned: tuple[IngestTask, float]) -> list[tuple[str, _Piece]]:
    task, share = planned
    task.slot.folder.mkdir(parents=True, exist_ok=True)
    try:
        empty = PartitionReader(task.source, task.partition, task.reading).is_empty
        descriptors = ([] if empty else task.source.pieces(task.partition)) or [None]
    finally:
        task.partition.check_unchanged()
    count = len(descriptors)
    return [
        (f"{task.slot.key}/{n}", _Piece(task, n, count, each, share / count))
        for n, each in enumerate(descriptors)
    ]


def _ingest_piece(piece: _Piece) -> tuple[str, _Piece]:
    """A piece that an interrupted run finished is not read again."""
    task, path = piece.task, piece.record_path(piece.number)
    record = read_json(path)
    # A table's pieces differ from one snapshot to the next, even where its rows do not.
    identity = hash_json(repr(piece.descriptor))
    if record is None or record["piece"] != identity or Artifact(task.slot.folder, record).damage():
        writer = PieceWriter(task.slot.folder, task.reading)
        try:
            if piece.descriptor is not None:
                reader = PartitionReader(task.source, task.partition, task.reading)
                for number, typed in enumerate(reader.read(piece.descriptor)):
                    writer.write(f"{piece.number:05}-{number:05}", typed)
                    progress.emit(progress.Advance(typed.read, 0.0))
        finally:
            # Also after a failure, which a half-written input would explain.
            task.partition.check_unchanged()
        write_json(path, {"piece": identity, **writer.record()})
    progress.emit(progress.Advance(0, piece.share))
    return task.slot.key, piece


def _commit(piece: _Piece) -> None:
    paths = [piece.record_path(number) for number in range(piece.count)]
    commit_pieces(piece.task.slot, [read_json(path) for path in paths])
    for path in paths:
        path.unlink()
