"""The base of sources whose files have no header, so that any row may bring a new column."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.errors import DataError, shown
from shardmill.limits import MIB
from shardmill.sources.base import LOOSE_CELLS, PIECE_BYTES, Batch, FileSource, Partition, plain_name
from shardmill.sources.memo import once_per_partition

# How much is read at a time to find the schema.
HEAD_BYTES = MIB
# Less than a piece, because parsed rows take several times the room of their bytes.
_BATCH_BYTES = 8 * MIB


@dataclass(frozen=True)
class Span:
    """A stretch of a file's bytes, with the number of rows or lines before it. No `size` means to the end."""

    start: int = 0
    size: int | None = None
    before: int = 0


class OpenSchemaSource(FileSource):
    """A source that finds its schema by reading rows. A subclass gives `pieces`, as spans, and `batches`."""

    omits_missing_cells = True

    @abstractmethod
    def batches(self, partition: Partition, span: Span, batch_bytes: int) -> Iterator[Batch]:
        """Yield the span's rows. Each batch has the columns, and the types, that its own rows show."""

    # Every piece asks for the schema, and finding a rare column can take a pass over the file.
    @once_per_partition(kept=1024)
    def schema(self, partition: Partition) -> pa.Schema:
        """Return the columns of the first rows, reading on until all that are in use have appeared."""
        awaited = set(map(plain_name, self.wanted)) - set(map(plain_name, partition.values))
        types: dict[str, pa.DataType] = {}
        fault = ""
        for batch in self.batches(partition, Span(), HEAD_BYTES):
            for field in batch.rows.schema:
                if field.name != LOOSE_CELLS and pa.types.is_null(types.get(field.name, pa.null())):
                    types[field.name] = field.type
                    awaited.discard(plain_name(field.name))
            if types and not awaited:
                break
            if batch.rejects and not fault:
                first = batch.rejects[0]
                quoted = f". It reads {shown(first.value)}" if first.value else ""
                fault = f"{first.place} {first.reason}{quoted}"
            elif batch.rows.num_rows and not fault:
                fault = f"{batch.place(0)} is empty"
        if fault and not types:
            raise DataError(f"{partition.name} has no row with a column: {fault}. Check its `format`.")
        return pa.schema(types)

    def read(self, partition: Partition, piece: Span, columns: Sequence[str]) -> Iterator[Batch]:
        if not (known := self.schema(partition).names):
            return
        # A caller that asks for every column also gets those that the schema lacks, for the split hash.
        everything = set(columns) >= set(known)
        for batch in self.batches(partition, piece, min(PIECE_BYTES, _BATCH_BYTES)):
            found = dict(zip(batch.rows.schema.names, batch.rows.columns, strict=True))
            absent = pa.nulls(batch.rows.num_rows)
            chosen = {name: found.get(name, absent) for name in columns} | (found if everything else {})
            yield replace(batch, rows=with_rows(chosen, batch.rows.num_rows))


def with_rows(columns: dict[str, pa.Array], count: int) -> pa.RecordBatch:
    """Return a batch of `count` rows, even if there are no columns to count them by."""
    return pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(count)}).select([])
