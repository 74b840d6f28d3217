"""Fingerprint the image files that a table names by path, which are as much its content as its own bytes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import xxhash

from shardmill.arrays import is_text, plain
from shardmill.errors import DataError
from shardmill.reading.cells import Habits, Unreadable
from shardmill.reading.fields import Field, Reading
from shardmill.reading.image_files import locate
from shardmill.reading.images import image_folders, written_paths
from shardmill.reading.typed_rows import PartitionReader
from shardmill.sources.base import Partition, Source, match_columns
from shardmill.storage.fingerprints import Fingerprints


def with_linked_images(
    source: Source, partition: Partition, fields: Sequence[Field], fingerprints: Fingerprints
) -> Partition:
    """Return the partition with a fingerprint that also changes when such a file changes, appears or goes."""
    folders, digest, stamps = image_folders(source, partition), xxhash.xxh3_128(), {}
    images = [field for field in fields if field.kind == "image"]
    stored = _paths_in(source, partition, [field.column for field in images if not field.formula])
    for written in itertools.chain(stored, _derived_paths(source, partition, images)):
        content = "missing"
        if written and (path := locate(written, folders)):
            content, stamps[path] = fingerprints.of(path)
        digest.update(content.encode())
    if not stamps:
        return partition
    fingerprint = f"{partition.fingerprint}+{digest.hexdigest()}"
    return replace(partition, fingerprint=fingerprint, stamps={**partition.stamps, **stamps})


def _paths_in(source: Source, partition: Partition, columns: Sequence[str]) -> Iterator[str]:
    """Yield every path that the image columns hold, with "" for a missing one."""
    schema = source.schema(partition)
    for name in match_columns(columns, list(partition.values), partition.name).values():
        yield partition.values[name] or ""
    stored = set(match_columns(columns, schema.names, partition.name).values())
    names = [each.name for each in schema if each.name in stored and _may_hold_text(each.type)]
    habits = Habits(source.hand_typed, source.spec.missing, source.spec.trim)
    for piece in source.pieces(partition) if names else ():
        for batch in source.read(partition, piece, names):
            for name in names:
                cells = batch.rows[name]
                try:
                    yield from written_paths(cells, habits).to_pylist() if is_text(plain(cells).type) else ()
                except Unreadable as error:
                    raise DataError(f"{partition.name}: cannot use column {name!r}: {error}.") from None


def _derived_paths(source: Source, partition: Partition, images: Sequence[Field]) -> Iterator[str | None]:
    """Yield every path that the derived ones among the image fields give."""
    if not (fields := tuple(replace(each, kind="cells") for each in images if each.formula)):
        return
    reader = PartitionReader(source, partition, Reading(fields, "train"))
    for piece in () if reader.is_empty else source.pieces(partition):
        for typed in reader.read(piece):
            for cells in typed.rows.columns:
                yield from cells.to_pylist() if is_text(cells.type) else ()


def _may_hold_text(kind: pa.DataType) -> bool:
    """Return whether a column may hold text. A source that learns types by reading declares them null."""
    return pa.types.is_null(kind) or is_text(plain(pa.nulls(0, kind)).type)
