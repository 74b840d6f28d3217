"""Score a source's rows with the published model, and write them to one Parquet file in their order."""

import functools
import json
import threading
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill import progress
from shardmill.arrays import flags
from shardmill.checks.findings import percent
from shardmill.errors import DataError
from shardmill.reading.chunks import read_chunk, write_chunk
from shardmill.reading.jobs import PredictTask
from shardmill.reading.typed_rows import PartitionReader, set_aside
from shardmill.serving.bulk_model import BulkModel
from shardmill.serving.scoring import score_rows
from shardmill.sources.base import Partition, Reject, too_many_rejected
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import atomically
from shardmill.store.records import Matches
from shardmill.tables.buckets import Found, with_found
from shardmill.tables.reach import ChunkFile, Lot, in_lots, moments_of
from shardmill.wording import plural

from .runner.pipelines import map_in_beam, scratch_folder
from .table_search import searching

_USABLE = "@usable"
_LOADING = threading.Lock()  # so that the threads share one copy of the model
_load = functools.lru_cache(maxsize=1)(BulkModel)


@dataclass(frozen=True)
class _Scores:
    """A scratch file of predictions."""

    file: Path
    schema: pa.Schema


@dataclass(frozen=True)
class _Piece:
    """The scratch files that hold one piece's rows and its rejected rows, and how many rows it had."""

    partition: str
    scores: list[_Scores]
    waiting: list[ChunkFile]  # in place of `scores`, if the rows must be looked up first
    rejects: Path
    read: int
    rejected: int
    first_reject: Reject | None


@dataclass(frozen=True)
class _ScoredLot:
    """The scratch files that hold one lot's scores, and how its usable rows fared in each table."""

    scores: list[_Scores]
    matches: list[list[Matches]]  # by chunk, and then by table


def predict(spec: Spec, task: PredictTask) -> None:
    """Write the kept columns and the model's outputs for each row to `task.output`.

    Rows that cannot be read get nulls, and are listed in `task.rejects`. If a partition has more of them
    than `checks.max_rejected` allows, or there are no rows at all, a `DataError` is raised instead.
    """
    source, reading = task.source, task.reading
    readable = [each for each in task.partitions if not PartitionReader(source, each, reading).is_empty]
    pieces = list(enumerate((each, piece) for each in readable for piece in source.pieces(each)))
    with scratch_folder(spec) as scratch:
        small, share = replace(task, partitions=[], tables=()), 1 / max(1, len(pieces))
        work = functools.partial(_read_piece, small, scratch, share)
        read: list[_Piece] = map_in_beam(spec, "Predict", work, pieces)
        _report_rejects(spec, read, task.rejects)
        if not any(each.read for each in read):
            raise DataError("The data holds no rows to score.")
        scores = [each for piece in read for each in piece.scores]
        if waiting := [each for piece in read for each in piece.waiting]:
            with searching(spec, lots := in_lots(waiting), task.tables) as found:
                score = functools.partial(_score_lot, small)
                parts = map_in_beam(spec, "PredictFound", score, list(zip(lots, found, strict=True)))
            scores = [each for part in parts for each in part.scores]
            _report_matches(task, parts)
        schema = _common_schema([each.schema for each in scores])
        with atomically(task.output) as partial, pq.ParquetWriter(partial, schema) as writer:
            for each in scores:
                writer.write_batch(read_chunk(each.file).cast(schema))
                each.file.unlink()  # so that the disk never holds all the scores twice


def _read_piece(
    task: PredictTask, scratch: Path, share: float, numbered: tuple[int, tuple[Partition, Any]]
) -> _Piece:
    """Read one piece, which is `share` of the whole job. Score its rows, unless they need lookups."""
    number, (partition, piece) = numbered
    scores, waiting = [], []
    read, rejected, first, rejects = 0, 0, None, scratch / f"{number}.rejected"
    with rejects.open("w", encoding="utf-8") as file:
        reader = PartitionReader(task.source, partition, task.reading)
        for batch, typed in enumerate(reader.read(piece, task.habits)):
            path = scratch / f"{number}-{batch}.arrow"
            if task.reading.uses:
                write_chunk(path, typed.rows.append_column(_USABLE, pa.array(typed.usable)))
                waiting.append(ChunkFile(path, len(typed.rows), moments_of(typed.rows, task.reading)))
            else:
                scores += _score(task, typed.rows, typed.usable, path)
            for reject in typed.rejects:
                print(json.dumps({"partition": partition.name, **asdict(reject)}), file=file)
            read, rejected = read + typed.read, rejected + len(typed.rejects)
            first = first or next(iter(typed.rejects), None)
            progress.emit(progress.Advance(typed.read, 0.0))
    partition.check_unchanged()
    progress.emit(progress.Advance(0, share))
    return _Piece(partition.name, scores, waiting, rejects, read, rejected, first)


def _score_lot(task: PredictTask, work: tuple[Lot, list[Found]]) -> _ScoredLot:
    """Score a lot of rows that have been looked up."""
    (lot, found), scored = work, _ScoredLot([], [])
    for chunk, looked_up in zip(lot, with_found(lot, found, [task.reading] * len(lot)), strict=True):
        usable = flags(looked_up.own[_USABLE])
        if unfit := set_aside(looked_up.faults, usable, str):
            why = f"the looked-up {unfit[0].column!r} {unfit[0].reason}"
            text = f"{plural(len(unfit), 'row')} cannot be scored: {why}."
            progress.emit(progress.Note(text, warning=True))
        scored.scores.extend(_score(task, looked_up.rows, usable, Path(str(chunk.path))))
        rows = int(usable.sum())
        scored.matches.append(
            [Matches(rows=rows, matched=int(each[usable].sum())) for each in looked_up.matched]
        )
    return scored


def _report_matches(task: PredictTask, lots: list[_ScoredLot]) -> None:
    """Say what share of the rows matched each table, as a warning where none did."""
    for place, table in enumerate(task.tables):
        total = Matches.total([chunk[place] for lot in lots for chunk in lot.matches])
        text = f"{percent(total.share)} of the rows match tables.{table.use.join.table}."
        progress.emit(progress.Note(text, warning=not total.matched))


def _score(task: PredictTask, rows: pa.RecordBatch, usable: np.ndarray, beside: Path) -> list[_Scores]:
    """Score typed rows into scratch files, whose names start as that of `beside`."""
    with _LOADING:
        model = _load(task.model)
    kept, scores = [field.name for field in task.reading.fields if field.kind == "keep"], []
    for number, scored in enumerate(score_rows(model, rows, usable, kept)):
        write_chunk(file := beside.with_suffix(f".{number}.scores"), scored)
        scores.append(_Scores(file, scored.schema))
    return scores


def _report_rejects(spec: Spec, scored: list[_Piece], path: Path) -> None:
    """Gather the rejected rows in `path` and warn of them, or refuse a partition that has too many."""
    path.unlink(missing_ok=True)
    if not (total := sum(each.rejected for each in scored)):
        return
    with atomically(path) as partial, partial.open("wb") as file:
        file.writelines(each.rejects.read_bytes() for each in scored)
    for name in dict.fromkeys(each.partition for each in scored if each.rejected):
        own = [each for each in scored if each.partition == name]
        rejected, read = sum(each.rejected for each in own), sum(each.read for each in own)
        first = next(each.first_reject for each in own if each.first_reject)
        if refusal := too_many_rejected(name, rejected, read, spec.checks.max_rejected, first):
            raise DataError(f"{refusal} All rejected rows are in {path}")
    text = f"{total:,} rows could not be read and have no prediction; see {path}"
    progress.emit(progress.Note(text, warning=True))


def _common_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """Return a schema to which all of these can be cast.

    A kept column whose type differs between files becomes int64 if all its types are signed integers, and
    otherwise text, which holds any of them exactly.
    """
    fields = []
    for name in schemas[0].names:
        kinds = {schema.field(name).type for schema in schemas} - {pa.null()}
        whole = all(pa.types.is_signed_integer(kind) for kind in kinds)
        fields.append((name, kinds.pop() if len(kinds) == 1 else pa.int64() if whole else pa.large_string()))
    return pa.schema(fields, schemas[0].metadata)
