"""Save an Arrow table in each file format that a source reads.

A writer returns a path, or a dict of source keys whose paths are absolute.
"""

import csv
import gzip
import io
import json
import sqlite3
import struct
import zipfile
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.data import lake_tables
from tests.support.data.reading import saved

FEATURES = {"id": "number", "size": "number", "city": "category"}
TABLE = pa.table(
    {
        "id": range(300),
        "size": [None if n % 7 == 0 else n / 4 for n in range(300)],
        "city": [("Zürich", "a,b", 'say "hi"', "two\nlines", "")[n % 5] for n in range(300)],
    }
)


def as_text(table, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [table.column_names, *(row.values() for row in table.to_pylist())]
    )
    return text.getvalue()


def write_text(table, folder, name="t.csv", delimiter=",", encoding="utf-8", compress=bytes):
    return saved(folder, compress(as_text(table, delimiter).encode(encoding)), name)


def write_zip(table, folder):
    with zipfile.ZipFile(folder / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/t.csv", as_text(table))
        archive.writestr("__MACOSX/._t.csv", "junk")
    return folder / "t.zip"


def write_parquet(table, folder):
    pq.write_table(table, folder / "t.parquet", row_group_size=37)
    return folder / "t.parquet"


def write_parquet_glob(table, folder):
    half = len(table) // 2
    pq.write_table(table[:half], folder / "a.parquet")
    pq.write_table(table[half:].select(table.column_names[::-1]), folder / "b.parquet")
    return folder / "*.parquet"


def write_hive(table, folder):
    for day, part in enumerate([table[:3], table[3:]]):
        saved(folder, "", f"t/day={day}/_SUCCESS")
        pq.write_table(part, folder / f"t/day={day}/part.parquet", row_group_size=50)
    return folder / "t"


def as_lines(rows, end="\n", escaped=False):
    return "".join(json.dumps(row, ensure_ascii=escaped) + end for row in rows)


def write_jsonl(table, folder, name="t.jsonl", end="\n", encoding="utf-8"):
    return saved(folder, as_lines(table.to_pylist(), end).encode(encoding), name)


def write_json_array(table, folder):
    return saved(folder, json.dumps(table.to_pylist(), indent=2).encode("utf-8-sig"), "t.json")


def write_sqlite(table, folder):
    (path := folder / "t.sqlite").unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"CREATE TABLE t ({', '.join(table.column_names)})")
        rows = zip(*table.to_pydict().values(), strict=True)
        database.executemany(f"INSERT INTO t VALUES ({', '.join('?' * table.num_columns)})", rows)
    return path


def write_excel(table, folder):
    import openpyxl

    book = openpyxl.Workbook()
    for row in [table.column_names, *zip(*table.to_pydict().values(), strict=True)]:
        book.active.append(row)
        for cell in book.active[book.active.max_row]:
            if isinstance(cell.value, float):  # openpyxl would round it to 16 digits, and Excel writes 17
                cell.value, cell.data_type = repr(cell.value), "n"
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


def write_avro(table, folder):
    import fastavro

    kinds = {pa.int64(): "long", pa.float64(): "double", pa.string(): "string"}
    fields = [{"name": each.name, "type": ["null", kinds[each.type]]} for each in table.schema]
    with (folder / "t.avro").open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "t", "fields": fields}, table.to_pylist(), "snappy")
    return folder / "t.avro"


def write_feather(table, folder):
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(folder / "t.feather", table.schema, options=options) as writer:
        writer.write_table(table)
    return folder / "t.feather"


def write_arrow_stream(table, folder):
    with pa.ipc.new_stream(folder / "t.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return folder / "t.arrow"


def as_arrays(table):
    columns = {name: table[name].to_numpy() for name in table.column_names}
    return {name: each.astype(str) if each.dtype == object else each for name, each in columns.items()}


def write_npy(table, folder):
    for name, array in as_arrays(table).items():
        np.save(folder / f"{name}.npy", array)
    return {"arrays": {name: str(folder / f"{name}.npy") for name in table.column_names}}


def write_npz(table, folder):
    np.savez_compressed(folder / "t.npz", **as_arrays(table))
    return folder / "t.npz"


def as_idx(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


CSV_WRITERS = {
    "csv": write_text,
    "tsv": partial(write_text, name="t.tsv", delimiter="\t"),
    "utf16": partial(write_text, encoding="utf-16"),
    "gzip": partial(write_text, name="t.csv.gz", compress=gzip.compress),
    "zstd": partial(write_text, name="t.csv.zst", compress=partial(pa.compress, codec="zstd", asbytes=True)),
    "zip": write_zip,
}
PARQUET_WRITERS = {"parquet": write_parquet, "parquet_glob": write_parquet_glob, "hive": write_hive}
# The formats that `predict` and the cluster are tried on, beside plain CSV and Parquet.
OTHER_WRITERS = {
    "delta": lake_tables.write_delta,
    "iceberg": lake_tables.write_iceberg,
    "sqlite": write_sqlite,
    "excel": write_excel,
    "avro": write_avro,
    "arrow": write_feather,
    "json": write_json_array,
    "zstd": CSV_WRITERS["zstd"],
}
