"""A row's split depends on its values alone."""

from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.errors import DataError
from shardmill.reading.cells import Habits
from shardmill.reading.splits import row_hashes
from shardmill.sources.base import LOOSE_CELLS
from tests.support.data.reading import read, saved, shrink_pieces
from tests.support.data.source_files import write_parquet, write_text

SHARES = {"eval": 0.3, "test": 0.2}
_ROWS = range(400)
TABLE = pa.table(
    {
        "id": [2**53 + n if n % 3 else None for n in _ROWS],
        "price": [n * 1.001 for n in _ROWS],
        "ratio": pa.array([n / 7 for n in _ROWS], pa.float32()),
        "paid": [n % 2 == 0 for n in _ROWS],
        "city": [("Zürich", "Oslo", None)[n % 3] for n in _ROWS],
        "time": [datetime(2024, 1, 1) + timedelta(hours=19.01 * n) for n in _ROWS],
        "history": [[n, None, 0.5][: n % 4] for n in _ROWS],
        "user": [n // 10 for n in _ROWS],
    }
)


def splits(path, features=None, **shares):
    result = read(path, features or {"user": "number"}, shares=SHARES | shares)
    assert result.rejects == []
    return result.splits


def hashes(*cells):
    return [int(row_hashes({"x": pa.array([cell])}, Habits())[0]) for cell in cells]


def test_the_hash_never_changes():
    assert hashes(7, 0.1, "Zürich", "04.03.2024 05:06", [1, 2], 2**53 + 1) == [
        0x82A229FF5DC58B67,
        0xD4C7B28A8916279,
        0xBA64C85407EABC84,
        0x4C1A2E352960375A,
        0xB8B9AE85D09B06EA,
        0x9D1BE13C4BE9CA3E,
    ]


@pytest.mark.parametrize(
    "spellings",
    [
        (7, 7.0, "7", " 7.00", "7,0"),
        (0.1, np.float32(0.1), "0.1", "0,1", "1e-1"),
        (1234, "1,234", "1.234", "1 234"),
        (1234567, "1.234.567", "1,234,567.0"),
        (0, -0.0, False, "FALSE"),
        (None, "", "NA", float("nan")),
        ("é", "e\u0301"),
        (["a", "b"], '["a","b"]', "['a', 'b']"),
        (
            datetime(2024, 3, 4),
            "2024-03-04",
            "04/03/2024",
            "3/4/24",
            "2024/3/4",
            "4 Mar 2024",
            "March 4, 2024",
        ),
        (datetime(2024, 3, 25, 17, 6), "2024-03-25T18:06+01:00", "3/25/2024 5:06 PM", "25.03.24 17:06:00"),
    ],
)
def test_spellings_of_one_value_hash_alike(spellings):
    assert len(set(hashes(*spellings))) == 1


def test_other_values_hash_apart():
    cells = [None, 0, 1, -1, 1.0001, 2**24 + 1, 2**24, 2**53, 2**53 + 1, "a", "A", [1, 2], [2, 1]]
    cells += ["1970-01-01", "2024-03-04", "2024-03-05", "2024-03-04 00:00:01", "2023-03-04"]
    assert len(set(hashes(*cells))) == len(cells)


def test_shares_are_met_and_resizing_test_leaves_eval(tmp_path):
    pq.write_table(pa.table({"user": range(40_000)}), path := tmp_path / "t.parquet")
    before, after = splits(path), splits(path, test=0.4)
    shares = {split: count / 40_000 for split, count in Counter(before).items()}
    assert shares == pytest.approx({"train": 0.5, **SHARES}, abs=0.01)
    assert [each == "eval" for each in before] == [each == "eval" for each in after]


def test_format_order_and_pieces_make_no_difference(tmp_path, monkeypatch):
    expected = splits(write_parquet(TABLE, tmp_path))
    assert len(set(expected)) == 3
    assert splits(write_text(TABLE, tmp_path)) == expected
    assert splits(write_text(TABLE.select(TABLE.column_names[::-1]), tmp_path)) == expected
    assert splits(write_text(TABLE.append_column("new", pa.nulls(400)), tmp_path)) == expected
    shrink_pieces(monkeypatch, 5000)
    assert splits(write_text(TABLE[::-1], tmp_path)) == expected[::-1]


@pytest.mark.parametrize(
    "features",
    [
        {"price": "number"},
        {"price": "category", "day": "category"},
        {"day": "timestamp", "user": "keep"},
        {"day": {"type": "timestamp", "timezone": "Asia/Tokyo"}, "price": "number"},
    ],
)
def test_the_choice_of_features_makes_no_difference(tmp_path, features):
    rows = [f"{n};{n}.500{',5' * (n % 2)};{n % 28 + 1}/{n % 12 + 1}/2024\n" for n in range(1, 100)]
    path = saved(tmp_path, "user;price;day\n" + "".join(rows))
    assert splits(path, features) == splits(path)


def test_duplicates_stay_together(tmp_path):
    found = splits(write_parquet(pa.concat_tables([TABLE, TABLE]), tmp_path))
    assert found[:400] == found[400:]


def test_a_key_keeps_its_rows_together_in_any_format(tmp_path):
    found = splits(write_parquet(TABLE, tmp_path), key="user")
    assert len(set(found)) == 3
    assert len(set(zip(TABLE["user"].to_pylist(), found, strict=True))) == 40
    assert splits(write_text(TABLE.select(["user", "city"]), tmp_path), key="user") == found


def test_a_source_may_name_its_split(tmp_path):
    assert set(read(write_parquet(TABLE, tmp_path), {"user": "number"}, split="train").splits) == {"train"}


def test_a_users_column_named_like_the_reserved_one_is_hashed_as_any_other(tmp_path):
    paths = [tmp_path / "reserved.parquet", tmp_path / "upper.parquet"]
    for path, name in zip(paths, [LOOSE_CELLS, LOOSE_CELLS.upper()], strict=True):
        pq.write_table(TABLE.append_column(name, TABLE["city"]), path)
    assert splits(paths[0]) == splits(paths[1])


def test_no_feature_can_read_the_reserved_column(tmp_path):
    (path := tmp_path / "mixed.jsonl").write_text('{"user": 1, "a": 1}\n{"user": 2, "a": "x"}\n')
    with pytest.raises(DataError, match="has no column"):
        splits(path, {"x": {"type": "category", "column": LOOSE_CELLS}})
