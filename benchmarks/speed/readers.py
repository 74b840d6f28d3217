"""The memory of reading one file of each format, at two sizes.

Run as a script, this reads the source at a path to its end, and prints its rows and the peak memory.
"""

import json
import re
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from harness.bench import WORK, Row, run_script
from shardmill.sources.registry import open_source
from shardmill.spec.sources import SourceSpec
from shardmill.storage.fingerprints import Fingerprints
from workloads.clicks import CATEGORIES, NUMBERS, make_chunk

_MILLION = 1_000_000
_COLUMNS = [*NUMBERS[:4], *CATEGORIES[:4]]
_BATCH_ROWS = 65_536


def _write_arrow(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, _BATCH_ROWS)


def _write_sqlite(table: pa.Table, path: Path) -> None:
    with closing(sqlite3.connect(path)) as database:
        for batch in table.to_batches(_BATCH_ROWS):
            batch.to_pandas().to_sql("clicks", database, if_exists="append", index=False)


def _write_avro(table: pa.Table, path: Path) -> None:
    import fastavro

    fields = [
        {"name": name, "type": ["null", "double" if name in NUMBERS else "string"]} for name in _COLUMNS
    ]
    rows = (row for batch in table.to_batches(_BATCH_ROWS) for row in batch.to_pylist())
    with path.open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "click", "fields": fields}, rows)


def _write_with_duckdb(table: pa.Table, path: Path) -> None:
    import duckdb

    options = "FORMAT json, ARRAY true" if path.suffix == ".json" else "FORMAT csv"
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.register("clicks", table).execute(f"COPY clicks TO $1 ({options})", [str(path)])


def _write_delta(table: pa.Table, path: Path) -> None:
    from deltalake import write_deltalake

    write_deltalake(path, table)


def _write_iceberg(table: pa.Table, path: Path) -> None:
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("local", uri=f"sqlite:///{path.parent}/catalog.db", warehouse=path.parent.as_uri())
    catalog.create_namespace("logs")
    catalog.create_table("logs.clicks", table.schema, location=path.as_uri()).append(table)


# The file's name, its writer, and the smaller size in millions of rows. That size must fill several of the
# reader's batches, or it would show less memory than the reader settles at.
_FORMATS: dict[str, tuple[str, Callable[[pa.Table, Path], None], int]] = {
    "SQLite": ("clicks.sqlite", _write_sqlite, 1),
    "Avro": ("clicks.avro", _write_avro, 1),
    "a JSON array": ("clicks.json", _write_with_duckdb, 1),
    "Arrow IPC": ("clicks.arrow", _write_arrow, 5),
    "CSV in zstd": ("clicks.csv.zst", _write_with_duckdb, 5),
    "Delta": ("clicks", _write_delta, 5),
    "Iceberg": ("clicks", _write_iceberg, 5),
}


def _peak_gib(table: pa.Table, name: str, write: Callable[[pa.Table, Path], None]) -> float:
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        write(table, Path(folder, name))
        result = run_script("speed/readers.py", Path(folder, name))
    assert result["rows"] == len(table)
    return result["peak_kib"] / 2**20


def rows() -> Iterator[Row]:
    """Yield, for each format, the peak memory at the larger size against that at the smaller."""
    parts = [make_chunk(_MILLION, (0, part)).select(_COLUMNS) for part in range(5)]
    for title, (name, write, millions) in _FORMATS.items():
        few = pa.concat_tables(parts[:millions])
        many = pa.concat_tables([few] * 10)
        small, large = _peak_gib(few, name, write), _peak_gib(many, name, write)
        yield Row(
            f"Reading {title}, {len(many) // _MILLION}M rows",
            f"{large:.2f} GiB",
            f"a tenth: {small:.2f} GiB",
            large / small,
            1.25,
            at_most=True,
        )


def _count_rows(path: Path) -> int:
    with closing(open_source(SourceSpec(path=path.name), path.parent)) as source:
        return sum(
            len(batch.rows)
            for partition in source.partitions(Fingerprints())
            for piece in source.pieces(partition)
            for batch in source.read(partition, piece, _COLUMNS)
        )


if __name__ == "__main__":
    count = _count_rows(Path(sys.argv[1]))
    # The kernel's own mark, because sampling would miss the peak of a read that takes under a second.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"rows": count, "peak_kib": int(peak)}))
