import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.errors import DataError, SpecError
from tests.support.data.reading import read, readers, saved, shrink_pieces


def written(folder, columns, name="t.parquet", **options):
    path = saved(folder, "", name)
    pq.write_table(pa.table(columns), path, **options)
    return path


def test_hive_folders_are_columns(tmp_path):
    for n, city in enumerate(["New%20York", "__HIVE_DEFAULT_PARTITION__"]):
        written(tmp_path, {"x": [n]}, f"t/year=202{n}/city={city}/part.parquet")
    features = {"x": "number", "year": "number", "city": "category", "origin": "keep"}
    assert read(tmp_path / "t", features, constants={"origin": "web"}).columns == {
        "x": [0, 1],
        "year": [2020, 2021],
        "city": ["New York", ""],
        "origin": ["web", "web"],
    }


def test_rejects_carry_their_row_across_pieces(tmp_path, monkeypatch):
    shrink_pieces(monkeypatch, 100)
    path = written(tmp_path, {"x": [float("inf") if n == 76 else n for n in range(100)]}, row_group_size=30)
    assert len(readers(path, {"x": "number"})[0][1]) == 4
    assert [(each.place, each.value) for each in read(path, {"x": "number"}).rejects] == [("row 77", "inf")]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:200] + b"!" + data[201:]]
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = written(tmp_path, {"x": range(1000)}, write_page_checksum=True)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match="t.parquet is not a readable Parquet file"):
        read(path, {"x": "number"})


def test_csv_options_are_refused(tmp_path):
    with pytest.raises(SpecError, match="`delimiter` does not apply"):
        read(written(tmp_path, {"x": [1]}), {"x": "number"}, delimiter=";")


def test_tokens_are_kept_as_they_are(tmp_path):
    tokens = ["a\nb", "a\r", " a", "a", "é", "NA"]
    assert read(written(tmp_path, {"x": tokens}), {"x": "category"}).columns == {"x": tokens}


ODD_COLUMNS = {
    "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
    "structs": pa.array([[{"p": 1, "q": ["x"]}], None]),
    "tensor": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
    "time": pa.array([datetime.time(1, 2), None]),
    "span": pa.array([datetime.timedelta(1), None]),
    "day": pa.array([datetime.date(1, 1, 1), None]),
    "far": pa.array([2**62, None], pa.timestamp("ms", "Asia/Tokyo")),
    "money": pa.array([decimal.Decimal("1.10"), None], pa.decimal256(50, 2)),
    "raw": pa.array([b"\xff", None]),
    "uuid": pa.array([b"0" * 16, None], pa.uuid()),
    "json": pa.array(["{}", None], pa.json_()),
    "half": pa.array([1.5, None], pa.float16()),
    "huge": pa.array([2**64 - 1, None], pa.uint64()),
    "view": pa.array(["a", None], pa.string_view()),
    "coded": pa.array(["a", None]).dictionary_encode(),
    "latin": pa.array([b"caf\xe9\xff", None]).view(pa.string()),
    "nothing": pa.nulls(2),
}


@pytest.mark.parametrize("name", ODD_COLUMNS)
def test_an_odd_column_is_harmless_unused_and_read_or_refused_by_name(tmp_path, name):
    path = written(tmp_path, {"x": [1, 2], name: ODD_COLUMNS[name]})
    assert read(path, {"x": "number"}).columns == {"x": [1, 2]}
    for kind in ("number", "category", "timestamp", "keep", "number_list", "category_list"):
        try:
            ((reader, (piece,)),) = readers(path, {"x": "number", name: kind})
            assert [typed.read for typed in reader.read(piece)] == [2]
        except DataError as error:
            assert f"cannot use column '{name}'" in str(error)


def _expected(column):
    """The feature type that suits a column, and the values that it should give."""
    kind, values, types = column.type, column.to_pylist, pa.types
    if types.is_timestamp(kind):
        per_second = {"ms": 1e3, "us": 1e6, "ns": 1e9}[kind.unit]
        seconds = [ticks / per_second for ticks in column.cast(pa.int64()).to_pylist()]
        return "timestamp", [each for each in seconds if each < 253_402_300_800]  # later years are rejected
    if types.is_list(kind) and types.is_string(kind.value_type):
        return "category_list", [[each or "" for each in row or []] for row in values()]
    if types.is_list(kind):
        return "number_list", [row or [] for row in values()]
    if types.is_binary(kind):
        return "category", [each.decode() for each in values()]
    return "number", [None if each is None or each != each else float(each) for each in values()]


def test_public_files_are_read_correctly_or_refused_by_name(public_data):
    paths = sorted((public_data / "parquet").glob("*.parquet"))
    assert len(paths) >= 10
    for path in paths:
        table = pq.read_table(path).flatten()
        if path.name.startswith("nested_lists"):
            with pytest.raises(DataError, match="cannot use column 'a'.*lists of lists"):
                readers(path, {"a": "category_list"})
            table = table.drop_columns("a")
        features, expected = {}, {}
        for n, name in enumerate(table.column_names):
            kind, values = _expected(table[name])
            feature = {f"c{n}": {"type": kind, "column": name}}
            if kind == "timestamp":
                assert read(path, feature, split="train").columns == {f"c{n}": values}, name
            else:
                features |= feature
                expected[f"c{n}"] = values
        assert read(path, features).columns == expected, path.name


def test_rows_are_counted_across_empty_row_groups_when_no_column_is_read(tmp_path):
    table = pa.table({"at": [{"x": 1}, None, {"x": 3}]})
    with pq.ParquetWriter(tmp_path / "t.parquet", table.schema) as writer:
        for part in (table[:0], table[:2], table[:0], table[2:], table[:0]):
            writer.write_table(part)
    constant = read(tmp_path / "t.parquet", {"c": "category"}, constants={"c": "k"}, split="train")
    assert constant.columns == {"c": ["k"] * 3}
    assert read(tmp_path / "t.parquet", {"x": {"type": "number", "column": "at.x"}}).columns == {
        "x": [1, None, 3]
    }
