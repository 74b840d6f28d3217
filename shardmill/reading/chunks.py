"""Write and read chunks, the typed copy of a source: Arrow files that each hold one batch of one split."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from shardmill.storage.files import FileEntry, StorePath, read_arrow, writing


def write_chunk(path: StorePath, rows: pa.RecordBatch, numbers: Collection[str]) -> FileEntry:
    """Write rows atomically. The columns named in `numbers` become float32 where that loses nothing."""
    columns = zip(rows.schema.names, rows.columns, strict=True)
    rows = pa.record_batch({name: _narrowed(cells) if name in numbers else cells for name, cells in columns})
    with writing(path) as file, pa.ipc.new_file(file, rows.schema) as writer:
        writer.write_batch(rows)
    return file.entry


def read_chunk(path: StorePath) -> pa.RecordBatch:
    """Return the rows of a chunk."""
    (rows,) = read_arrow(path)
    return rows


def _narrowed(column: pa.Array) -> pa.Array:
    """Return a float64 column as float32 if that loses nothing, and any other as it is."""
    if column.type != pa.float64():
        return column
    values = column.to_numpy()
    narrow = values.astype(np.float32)
    return pa.array(narrow) if ((narrow == values) | np.isnan(values)).all() else column
