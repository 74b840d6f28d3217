"""Chunks come back whole, or not at all."""

import numpy as np
import pyarrow as pa
import pytest

from shardmill.errors import ShardmillError
from shardmill.reading.chunks import compacted, read_chunk, write_chunk


@pytest.mark.parametrize("kept", [0, 200, 4096])
@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut short", "ending in zeros"])
def test_a_chunk_that_has_lost_its_end_is_refused(tmp_path, kept, filler):
    path, rows = tmp_path / "rows.arrow", pa.record_batch({"x": np.arange(10_000.0)})
    write_chunk(path, rows)
    assert read_chunk(path).equals(rows)
    content = path.read_bytes()
    path.write_bytes(content[:kept] + filler * (len(content) - kept))
    with pytest.raises(ShardmillError, match="rows.arrow is damaged"):
        read_chunk(path)


@pytest.mark.parametrize(
    ("highest", "step", "bytes_a_row"), [(254, 1, 1), (255, 1, 2), (100, 0.5, 4), (100, 0.1, 8)]
)
def test_numbers_are_stored_as_narrowly_as_loses_nothing(tmp_path, highest, step, bytes_a_row):
    values = np.append(np.arange(20_000) % (highest + 1) * float(step), np.nan)
    entry = write_chunk(tmp_path / "rows", compacted(pa.record_batch({"x": values}), ["x"]))
    assert entry["bytes"] // len(values) == bytes_a_row
    np.testing.assert_array_equal(read_chunk(tmp_path / "rows")["x"].to_numpy(), values)
