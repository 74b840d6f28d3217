"""Avro files, with their unions, inner records and logical types."""

from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pytest

from shardmill.errors import DataError
from tests.support.data.reading import read

PLACE = {"type": "record", "name": "place", "fields": [{"name": "town", "type": "string"}]}
KINDS = {
    "start": ["null", PLACE],
    "end": "place",
    "at": {"type": "long", "logicalType": "timestamp-millis"},
    "price": {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 3},
    "code": ["null", "long", "string"],
    "tags": {"type": "array", "items": "string"},
}
AT = datetime(2024, 3, 4, 5, 6, tzinfo=UTC)
RECORDS = [
    {"start": {"town": "Oslo"}, "end": {"town": "Bodø"}, "code": 7, "tags": ["a", "b"]},
    {"start": None, "end": {"town": "Oslo"}, "code": "007", "tags": []},
]


def written(folder, codec="null"):
    schema = {"type": "record", "name": "t", "fields": [{"name": n, "type": k} for n, k in KINDS.items()]}
    with (folder / "t.avro").open("wb") as file:
        fastavro.writer(
            file, schema, [each | {"at": AT, "price": Decimal("1.234")} for each in RECORDS], codec
        )
    return folder / "t.avro"


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_records_become_columns(tmp_path, codec):
    features = {name: {"type": "category", "column": f"{name}.town"} for name in ("start", "end")}
    features |= {"at": "timestamp", "price": "number", "code": "category", "tags": "category_list"}
    assert read(written(tmp_path, codec), features).columns == {
        "start": ["Oslo", ""],
        "end": ["Bodø", "Oslo"],
        "at": [AT.timestamp()] * 2,
        "price": [1.234] * 2,
        "code": ["7", "007"],
        "tags": [["a", "b"], []],
    }


@pytest.mark.parametrize("lost", [1, 16, 30])
def test_a_file_that_is_cut_short_is_refused(tmp_path, lost):
    path = written(tmp_path)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(DataError, match="is not a readable Avro file"):
        read(path, {"price": "number"})
