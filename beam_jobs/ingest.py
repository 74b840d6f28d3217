"""Ingest: each partition to a typed copy by split, its rejected rows and its partial statistics."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from shardmill import progress
from shardmill.features.encoding import class_name
from shardmill.features.fitting import check_class_count
from shardmill.features.partials import token_counts, write_partials
from shardmill.files import atomically, describe_file, hash_json, read_json, write_json
from shardmill.reading.fields import Reading
from shardmill.reading.images import image_form
from shardmill.reading.tokens import kept_dtype
from shardmill.reading.typed_rows import PartitionReader, TypedRows, is_missing
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SPLITS
from shardmill.store import Artifact
from shardmill.tasks import IngestTask

from .chunks import write_chunk
from .runner import Spread, beam_job

_COUNTED = ("read", *SPLITS, "rejected", "unlabelled")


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
        writer = _PieceWriter(task.slot.folder, task.reading)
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


class _PieceWriter:
    def __init__(self, folder: Path, reading: Reading) -> None:
        self._folder, self._reading = folder, reading
        self._files: dict[str, Any] = {}
        self._rows = Counter(dict.fromkeys(_COUNTED, 0))
        self._chunks: list[dict[str, Any]] = []
        self._rejects: list[str] = []
        self._labels: dict[str, Counter[str]] = {split: Counter() for split in SPLITS}
        # The dtypes of each `keep` column, and the forms of each image.
        self._kept: dict[str, list[str]] = {}

    def write(self, stem: str, typed: TypedRows) -> None:
        usable = typed.usable
        self._rows.update(read=typed.read, rejected=len(typed.rejects))
        if typed.rejects:
            with atomically(self._folder / f"{stem}.rejected") as scratch:
                scratch.write_text("".join(json.dumps(asdict(reject)) + "\n" for reject in typed.rejects))
            self._rejects.append(self._finished(f"{stem}.rejected"))
        if "label" in typed.rows.schema.names:
            unlabelled = usable & is_missing(typed.rows["label"])
            self._rows["unlabelled"] += int(unlabelled.sum())
            usable = usable & ~unlabelled
        for position, split in enumerate(SPLITS):
            chosen = usable & (typed.splits == position)
            if chosen.any():
                self._write_split(
                    f"{stem}-{split}", split, typed.rows if chosen.all() else typed.rows.filter(chosen)
                )

    def _write_split(self, stem: str, split: str, rows: pa.RecordBatch) -> None:
        fields = [field for field in self._reading.fields if field.name in rows.schema.names]
        write_chunk(
            self._folder / f"{stem}.arrow", rows, {field.name for field in fields if field.kind == "number"}
        )
        chunk = {
            "split": split,
            "file": self._finished(f"{stem}.arrow"),
            "rows": rows.num_rows,
            "string_bytes": 0,
        }
        for field in fields:
            cells = rows[field.name]
            if field.kind == "keep" and (dtype := kept_dtype(cells)):
                self._kept[field.name] = sorted({dtype, *self._kept.get(field.name, ())})
                chunk["string_bytes"] += cells.nbytes if dtype in ("text", "bytes") else 0
            elif field.kind == "image":
                self._kept[field.name] = sorted({image_form(cells), *self._kept.get(field.name, ())})
            # A `preprocessing_fn` may replace the label, so its classes are counted after the transform.
            elif field.name == "label" and field.kind == "token" and not self._reading.optional:
                self._labels[split] += count_classes(cells)
                check_class_count(len(self._labels[split]), field.column)
        if split == "train":
            summarized = [
                each.name for each in fields if each.kind not in ("keep", "image") and not each.wrap
            ]
            with atomically(self._folder / f"{stem}.partials") as scratch:
                write_partials(scratch, rows, summarized)
            chunk["partials"] = self._finished(f"{stem}.partials")
        self._chunks.append(chunk)
        self._rows[split] += rows.num_rows

    def _finished(self, name: str) -> str:
        self._files[name] = describe_file(self._folder / name)
        return name

    def record(self) -> dict[str, Any]:
        info = {"rows": self._rows, "chunks": self._chunks, "rejects": self._rejects}
        return {"files": self._files, "info": {**info, "labels": self._labels, "kept": self._kept}}


def count_classes(labels: pa.DictionaryArray) -> Counter[str]:
    tokens, counts = token_counts(labels)
    totals: Counter[str] = Counter()
    for token, count in zip(tokens.to_pylist(), np.asarray(counts).tolist(), strict=True):
        totals[class_name(token)] += count
    return totals


def sum_counts(parts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def merge_kept(parts: Iterable[dict[str, list[str]]]) -> dict[str, list[str]]:
    dtypes: dict[str, list[str]] = {}
    for part in parts:
        for name, seen in part.items():
            dtypes[name] = sorted({*seen, *dtypes.get(name, ())})
    return dtypes


def _commit(piece: _Piece) -> None:
    paths = [piece.record_path(number) for number in range(piece.count)]
    records = [read_json(path) for path in paths]
    infos = [record["info"] for record in records]
    info = {
        "rows": sum_counts(each["rows"] for each in infos),
        "chunks": [chunk for each in infos for chunk in each["chunks"]],
        "rejects": [name for each in infos for name in each["rejects"]],
        "labels": {split: sum_counts(each["labels"][split] for each in infos) for split in SPLITS},
        "kept": merge_kept(each["kept"] for each in infos),
    }
    files = {name: entry for record in records for name, entry in record["files"].items()}
    # The key alone stands for the content: the same inputs always give the same rows.
    piece.task.slot.commit(info, files, digest=piece.task.slot.key)
    for path in paths:
        path.unlink()
