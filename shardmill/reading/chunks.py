"""Write and read chunks, the typed copy of a source: Arrow files that each hold one batch of one split."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from shardmill.arrays import coded, is_coded, uncoded
from shardmill.storage.files import FileEntry, StorePath, read_arrow, writing


def compacted(rows: pa.RecordBatch, numbers: Collection[str]) -> pa.RecordBatch:
    """Return the rows with the columns named in `numbers` as codes or float32, where that loses nothing."""
    columns = zip(rows.schema.names, rows.columns, strict=True)
    return pa.record_batch(
        {name: _narrowed(coded(each)) if name in numbers else each for name, each in columns}
    )


def write_chunk(path: StorePath, rows: pa.RecordBatch) -> FileEntry:
    """Write rows, whole or not at all."""
    with writing(path) as file, file.for_arrow() as sink, pa.ipc.new_file(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return file.entry


def read_chunk(path: StorePath, as_stored: bool = False) -> pa.RecordBatch:
    """Return the rows of a chunk. Numbers that are stored as codes become float32, unless `as_stored`."""
    (rows,) = read_arrow(path)
    if as_stored or not any(map(is_coded, rows.columns)):
        return rows
    return pa.record_batch(list(map(uncoded, rows.columns)), rows.schema.names)


def _narrowed(column: pa.Array) -> pa.Array:
    """Return a float64 column as float32 if that loses nothing, and any other as it is."""
    if column.type != pa.float64():
        return column
    values = column.to_numpy()
    narrow = values.astype(np.float32)
    return pa.array(narrow) if ((narrow == values) | np.isnan(values)).all() else column
