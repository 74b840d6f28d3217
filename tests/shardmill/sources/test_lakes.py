"""Delta and Iceberg tables give exactly the rows that their own libraries read."""

import json
import shutil
import struct
import zlib
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder, write_deltalake
from pyiceberg.types import DoubleType
from pyroaring import BitMap

from shardmill.errors import DataError, SpecError
from shardmill.storage.fingerprints import Fingerprints
from tests.support.data.lake_tables import delete_positions, new_iceberg_table
from tests.support.data.reading import opened, read, shrink_pieces
from tests.support.runs.building import build

TOWNS = ["Oslo", "São Paulo", "a/b 100%", None]
FEATURES = {"id": "number", "town": "category", "size": "number"}


def rows(start, stop, **more):
    ids = range(start, stop)
    return pa.table({"id": ids, "town": [TOWNS[n % 4] for n in ids], "size": [n / 4 for n in ids], **more})


def ours(path, features=FEATURES, **options):
    columns = read(path, features, **options).columns
    return sorted(zip(*(columns[name] for name in features), strict=True))


def as_rows(table, features=FEATURES):
    """The rows of an Arrow table in order of id, with a missing category as an empty text."""
    cells = [table[name].to_pylist() for name in features]
    empties = ["" if kind == "category" else None for kind in features.values()]
    filled = ([empty if each is None else each for each in own] for own, empty in zip(cells, empties))  # noqa: B905
    return sorted(zip(*filled, strict=True))


def by_deltalake(path, features=FEATURES, version=None):
    query = QueryBuilder().register("t", DeltaTable(path, version=version))
    return as_rows(pa.table(query.execute("SELECT * FROM t").read_all()), features)


def fingerprints(path):
    return {each.fingerprint for each in opened(path).partitions(Fingerprints())}


@pytest.mark.parametrize("partition_by", [None, ["town"]])
def test_delta_after_each_kind_of_change(tmp_path, partition_by):
    path = tmp_path / "t 1"

    def write(table, mode="append", **options):
        write_deltalake(path, table, mode=mode, partition_by=partition_by, **options)

    changes = [
        lambda: write(rows(0, 40)),
        lambda: write(rows(100, 130), "overwrite"),
        lambda: write(rows(130, 160)),
        lambda: DeltaTable(path).delete("id % 3 = 0"),
        lambda: DeltaTable(path).update({"size": "size + 1"}, predicate="id > 150"),
        lambda: write(rows(160, 170)),
        lambda: DeltaTable(path).optimize.compact(),
        lambda: DeltaTable(path).create_checkpoint(),
    ]
    for change in changes:
        change()
        assert ours(path) == by_deltalake(path)
    write(rows(200, 204, depth=[1.5, 2.5, None, 4.5]), schema_mode="merge")
    wider = FEATURES | {"depth": "number"}
    assert ours(path, wider) == by_deltalake(path, wider)
    assert ours(path, snapshot=2) == by_deltalake(path, version=2) == as_rows(rows(100, 160))
    assert ours({"path": f"{tmp_path}/t*/**/*.parquet"}) == by_deltalake(path)


def test_delta_partitioned_by_typed_columns(tmp_path):
    days = [date(2024, 1, 1 + n % 2) for n in range(8)]
    times = [datetime(2024, 1, 1, n % 2, 30, tzinfo=UTC) for n in range(8)]
    table = rows(0, 8, day=days, at=times, shop=[7, 8] * 4, open=[True, False] * 4)
    write_deltalake(tmp_path / "t", table, partition_by=["day", "at", "shop", "open"])
    pq.write_table(table, tmp_path / "plain.parquet")
    features = {"id": "number", "day": "timestamp", "at": "timestamp", "shop": "category", "open": "category"}
    assert ours(tmp_path / "t", features) == ours(tmp_path / "plain.parquet", features)


def commit(path, *actions):
    """Add a version to a Delta log, for what Spark writes and delta-rs only reads."""
    log = path / "_delta_log"
    version = len(list(log.glob("*.json")))
    (log / f"{version:020}.json").write_text("".join(json.dumps(each) + "\n" for each in actions))


def test_deltas_deletion_vectors(tmp_path, monkeypatch):
    path, gone = tmp_path / "t", [0, 7, 8, 9, 150, 299]
    write_deltalake(path, rows(0, 300), configuration={"delta.enableDeletionVectors": "true"})
    before = fingerprints(path)
    first = map(json.loads, next((path / "_delta_log").glob("*.json")).read_text().splitlines())
    (added,) = [each["add"] for each in first if "add" in each]
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(gone).serialize()
    stored = b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (file := path / "vector.bin").write_bytes(stored)
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1, "sizeInBytes": len(bitmap)}
    removed = {"path": added["path"], "dataChange": True}
    commit(path, {"remove": removed}, {"add": added | {"deletionVector": vector | {"cardinality": 6}}})
    shrink_pieces(monkeypatch, 700)
    live = [row for row in as_rows(rows(0, 300)) if row[0] not in gone]
    assert ours(path) == by_deltalake(path) == live
    assert fingerprints(path) != before


@pytest.mark.parametrize("is_partitioned", [False, True])
def test_iceberg_after_each_kind_of_change(tmp_path, is_partitioned):
    table, path = new_iceberg_table(rows(0, 1).schema, tmp_path), tmp_path / "stock" / "t"
    if is_partitioned:
        with table.update_spec() as update:
            update.add_identity("town")
    changes = [
        lambda: table.append(rows(0, 40)),
        lambda: table.overwrite(rows(100, 130)),
        lambda: table.append(rows(130, 160)),
        lambda: table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "march").commit(),
        lambda: table.delete("id < 110"),
        lambda: table.overwrite(table.scan().to_arrow()),  # a compaction
    ]
    for change in changes:
        change()
        assert ours(path) == as_rows(table.scan().to_arrow())
    with table.update_schema() as update:
        update.add_column("depth", DoubleType())
    table.append(rows(200, 204, depth=[1.5, 2.5, None, 4.5]))
    # Old files have a column `size`, which is no longer the one of that name.
    with table.update_schema() as update:
        update.rename_column("size", "area")
    with table.update_schema() as update:
        update.add_column("size", DoubleType())
    wider = FEATURES | {"depth": "number", "area": "number"}
    assert ours(path, wider) == as_rows(table.scan().to_arrow(), wider)
    assert ours(path, snapshot="march") == as_rows(rows(100, 160))
    assert ours(path, snapshot=table.snapshots()[0].snapshot_id) == as_rows(rows(0, 40))
    shutil.move(path, tmp_path / "moved")
    assert len(ours({"path": f"{tmp_path}/moved/**/*.parquet"})) == 54


def test_icebergs_position_deletes(tmp_path, monkeypatch):
    table, gone = new_iceberg_table(rows(0, 1).schema, tmp_path), [0, 7, 8, 150, 299]
    table.append(rows(0, 300))
    delete_positions(table, gone)
    shrink_pieces(monkeypatch, 700)
    live = [row for row in as_rows(rows(0, 300)) if row[0] not in gone]
    assert ours(tmp_path / "stock" / "t") == as_rows(table.scan().to_arrow()) == live


@pytest.fixture(params=["delta", "iceberg"])
def lake(request, tmp_path):
    """A table's folder, and a function that appends to the table."""
    if request.param == "delta":
        return tmp_path / "t", lambda table: write_deltalake(tmp_path / "t", table, mode="append")
    return tmp_path / "stock" / "t", new_iceberg_table(rows(0, 1).schema, tmp_path).append


def test_an_append_redoes_only_itself(lake, tmp_path):
    path, append = lake
    spec = {"sources": [{"path": str(path)}], "features": FEATURES}
    for start in (0, 50):
        append(rows(start, start + 50))
    build(tmp_path, spec, "ingest")
    append(rows(100, 150))
    ingest = build(tmp_path, spec, "ingest").results["ingest"]
    assert "150 rows from 3 partitions, 2 cached" in ingest.detail


def test_faults_are_named(lake):
    path, append = lake
    append(rows(0, 10))
    with pytest.raises(SpecError, match="has no `snapshot` '77'"):
        ours(path, snapshot=77)
    with pytest.raises(SpecError, match="has no `snapshot` '1999-01-01'"):
        ours(path, snapshot="1999-01-01")
    assert len(ours(path, snapshot="2999-01-01")) == 10
    next(path.rglob("*.parquet")).unlink()
    with pytest.raises(DataError, match="is in the table's log, but is gone"):
        ours(path)


def test_a_table_in_a_bucket(lake, s3):
    path, append = lake
    append(rows(0, 10))
    append(rows(10, 20))
    shutil.copy(data := next(path.rglob("*.parquet")), data.with_name("orphan.parquet"))
    assert ours({"path": s3.upload(path, s3.new_folder())}) == as_rows(rows(0, 20))


def test_a_hudi_table_is_refused(tmp_path):
    (tmp_path / "t" / ".hoodie").mkdir(parents=True)
    pq.write_table(rows(0, 4), tmp_path / "t" / "a.parquet")
    with pytest.raises(DataError, match="is a Hudi table"):
        ours(tmp_path / "t")
