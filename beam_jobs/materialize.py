"""The materialize job: transform each partition's typed rows, and write them as TFRecord shards."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill import progress
from shardmill.dataset.columns import Column, Packed, pack, stored_columns
from shardmill.dataset.layouts import make_layout
from shardmill.dataset.shards import rows_per_block, write_shard
from shardmill.encoders.vectors import read_vectors
from shardmill.errors import DataError
from shardmill.features.encoding import Encoder
from shardmill.features.fitted import Fitted
from shardmill.features.registry import transform_type
from shardmill.limits import MIB
from shardmill.reading.chunks import read_chunk
from shardmill.reading.jobs import MaterializeTask
from shardmill.spec.pipeline import DatasetSpec, Spec
from shardmill.spec.sources import SPLITS
from shardmill.storage.files import FileEntry, StorePath, read_json, unlinking, write_json
from shardmill.store.artifacts import Artifact, Slot, damage_in
from shardmill.store.records import IngestInfo, ShardsInfo, WrittenShard

from .runner.pipelines import map_in_beam

# Padding can make a chunk far larger than it was, so it is transformed in parts of this size at most.
_PART_BYTES = 32 * MIB
_Written = tuple[WrittenShard, dict[str, FileEntry]]


@dataclass(frozen=True)
class _Shard:
    """One shard to be written, which is one worker's unit of work."""

    path: StorePath
    split: str
    ranges: tuple[tuple[StorePath, range], ...]  # each chunk's file, and the rows to take from it
    rows: int
    row_bytes: float  # on average
    vectors: Mapping[str, StorePath]  # the folder of each encoded feature
    slot: Slot | None  # if the shard is all that its partition has, so that its worker can commit that

    @property
    def record_path(self) -> StorePath:
        """The file that marks the shard finished, until its whole partition is committed."""
        return self.path.with_suffix(".done")


def materialize(spec: Spec, analyzed: Artifact, tasks: Sequence[MaterializeTask]) -> None:
    """Write the shards of all the tasks' partitions in one Beam job, and commit each task's slot."""
    columns = stored_columns((fitted := Fitted.load(analyzed.folder)).columns, spec.dataset.float_dtype)
    plans = [list(_plan(task, spec, columns)) for task in tasks]
    shards = [shard for plan in plans for shard in plan]
    all_rows = sum(shard.rows for shard in shards)
    work = functools.partial(_write, analyzed.folder, analyzed.digest, spec.dataset, all_rows)
    needs_tensorflow = fitted.user or any(
        transform_type(fit).encodes_with_tensorflow(fit) for fit in fitted.features.values()
    )
    results = iter(map_in_beam(spec, "WriteShards", work, shards, may_fork=not needs_tensorflow))
    with unlinking() as spare:
        for task, plan in zip(tasks, plans, strict=True):
            written = list(itertools.islice(results, len(plan)))
            if task.slot.find() is None:
                _commit(task.slot, written)
                spare += (shard.record_path for shard in plan)


def _commit(slot: Slot, written: Sequence[_Written]) -> None:
    files = {name: entry for _, described in written for name, entry in described.items()}
    slot.commit(ShardsInfo(shards=[info for info, _ in written]), files)


def _plan(task: MaterializeTask, spec: Spec, columns: Sequence[Column]) -> Iterator[_Shard]:
    """Divide each split of a partition into shards of equal row counts. An empty split gets none."""
    folder, dataset, stored = task.slot.folder, spec.dataset, task.ingested.info_as(IngestInfo).chunks
    folder.mkdir(parents=True, exist_ok=True)
    fixed_bytes = sum(each.row_bytes for each in columns)
    # An Example spends a name and about ten bytes of framing on each column.
    framing = 16 + sum(len(each.name) + 10 for each in columns) if dataset.layout == "rows" else 0
    for split in SPLITS:
        chunks = [chunk for chunk in stored if chunk.split == split]
        edges = np.cumsum([0, *(chunk.rows for chunk in chunks)]).tolist()
        if not (rows := edges[-1]):
            continue
        row_bytes = fixed_bytes + sum(chunk.string_bytes for chunk in chunks) / rows
        by_size = math.ceil(rows * (row_bytes + framing) / dataset.shard_size)
        count = min(rows, dataset.shards_per_partition or by_size)
        is_alone = count == 1 and len(chunks) == len(stored) and not spec.runner.is_cluster
        for number in range(count):
            begin, end = rows * number // count, rows * (number + 1) // count
            ranges = tuple(
                (task.ingested.folder / chunk.file, range(max(begin, low) - low, min(end, high) - low))
                for chunk, low, high in zip(chunks, edges, edges[1:], strict=False)
                if low < end and high > begin
            )
            path = folder / f"{split}-{number:05}.tfrecord"
            yield _Shard(
                path, split, ranges, end - begin, row_bytes, task.vectors, task.slot if is_alone else None
            )


@functools.lru_cache(maxsize=1)
def _load(folder: StorePath, digest: str) -> tuple[Fitted, Callable[[pa.RecordBatch], dict[str, np.ndarray]]]:
    """Return the fitted transform and its encoder, loading them once for all of a process's shards.

    `digest` only keys the cache: it tells a refit in the same folder from the fit before it.
    """
    fitted = Fitted.load(folder)
    if fitted.user is None:
        return fitted, Encoder(fitted, folder)
    from .user_fn.outputs import UserEncoder  # imports TensorFlow

    return fitted, UserEncoder(fitted, folder)


def _write(folder: StorePath, digest: str, dataset: DatasetSpec, all_rows: int, shard: _Shard) -> _Written:
    """Write one shard and its index, and return its record and the entries of both files.

    A shard that is all of its partition is committed at once. One that an interrupted run finished is not
    written again. `all_rows` is the job's total, for progress.
    """
    if (record := read_json(shard.record_path)) and not damage_in(shard.path.parent, record["files"]):
        progress.emit(progress.Advance(0, shard.rows / all_rows))
        return WrittenShard(**record["info"]), record["files"]
    fitted, encode = _load(folder, digest)
    columns = stored_columns(fitted.columns, dataset.float_dtype)
    layout, block_rows = make_layout(dataset.layout, columns), rows_per_block(shard.row_bytes)
    part_rows = block_rows * max(1, int(_PART_BYTES / shard.row_bytes / block_rows))
    class_rows = np.zeros(len(fitted.label.classes) if fitted.label else 0, np.int64)
    widths = {name: fit.encoder.width for name, fit in fitted.features.items() if fit.encoder}

    def parts() -> Iterator[Packed]:
        for path, taken in shard.ranges:
            chunk = read_chunk(path, as_stored=fitted.user is None)[taken.start : taken.stop]
            for start in range(0, len(taken), part_rows):
                rows = chunk.slice(start, part_rows)
                for name, stored in shard.vectors.items():
                    vectors = read_vectors(stored, path.name, taken[start : start + part_rows], widths[name])
                    rows = rows.drop_columns(name).append_column(name, vectors)
                arrays = encode(rows)
                _check_finite(arrays, columns)
                if class_rows.size:
                    class_rows[:] += np.bincount(arrays["label"], minlength=class_rows.size)
                yield pack(layout.groups, arrays)
                progress.emit(progress.Advance(rows.num_rows, rows.num_rows / all_rows))

    files, name = write_shard(shard.path, layout, parts(), block_rows), shard.path.name
    info = WrittenShard(split=shard.split, file=name, rows=shard.rows, class_rows=class_rows.tolist())
    if shard.slot and not record:  # only the driver removes a record
        _commit(shard.slot, [(info, files)])
    else:
        write_json(shard.record_path, {"info": info.as_json(), "files": files})
    return info, files


def _check_finite(arrays: dict[str, np.ndarray], columns: Sequence[Column]) -> None:
    """Raise DataError if a model's input is NaN, or too large for the type in which it is stored."""
    for column in columns:
        if column.role == "number" and column.dtype == "float32":
            values = arrays[column.name]
            largest = float(np.maximum(values.max(), -values.min()))
            if not largest <= float(np.finfo(column.stored).max):
                fix = "Check its values and its transform"
                if column.stored == "float16" and np.isfinite(largest):
                    fix = "Scale it, or use `dataset.float_dtype: float32`"
                raise DataError(
                    f"{column.name} reaches {largest:g} after the transform, which {column.stored} "
                    f"cannot hold as a finite number. {fix}."
                )
