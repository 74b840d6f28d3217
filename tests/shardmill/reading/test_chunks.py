"""Chunks come back whole, or not at all."""

import numpy as np
import pyarrow as pa
import pytest

from shardmill.errors import ShardmillError
from shardmill.reading.chunks import read_chunk, write_chunk


@pytest.mark.parametrize("kept", [0, 200, 4096])
@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut short", "ending in zeros"])
def test_a_chunk_that_has_lost_its_end_is_refused(tmp_path, kept, filler):
    path, rows = tmp_path / "rows.arrow", pa.record_batch({"x": np.arange(10_000.0)})
    write_chunk(path, rows, numbers=())
    assert read_chunk(path).equals(rows)
    content = path.read_bytes()
    path.write_bytes(content[:kept] + filler * (len(content) - kept))
    with pytest.raises(ShardmillError, match="rows.arrow is damaged"):
        read_chunk(path)
