"""JSON Lines sources."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shardmill import limits
from shardmill.errors import DataError
from shardmill.sources import open_schema
from tests.support.data.reading import read, saved, shrink_pieces
from tests.support.data.source_files import as_lines


def read_rows(folder, rows, features, **options):
    return read(saved(folder, as_lines(rows), "t.jsonl"), features, **options)


def column(name, kind="number"):
    return {"type": kind, "column": name}


@pytest.mark.parametrize("piece_bytes", [64, 2**25])
def test_nested_missing_and_late_keys(tmp_path, monkeypatch, piece_bytes):
    shrink_pieces(monkeypatch, piece_bytes)
    monkeypatch.setattr(open_schema, "HEAD_BYTES", piece_bytes)
    rows = [{"a": {"b": {"c": 1}}}, {"a": None}, {}, {"a": 5}, {"a.b.c": 2}] * 5 + [{"late": "x", "": 1}]
    result = read_rows(tmp_path, rows, {"c": column("a.b.c"), "late": "category"})
    assert result.columns == {"c": [1, None, None, None, 2] * 5 + [None], "late": [""] * 25 + ["x"]}


@pytest.mark.parametrize("piece_bytes", [32, 2**25])
def test_types_may_vary_between_rows(tmp_path, monkeypatch, piece_bytes):
    shrink_pieces(monkeypatch, piece_bytes)
    rows = [{"x": x} for x in (7, 7.0, "7", 0.5, True, None, float("nan"), "seven", {"a": 1})]
    assert read_rows(tmp_path, rows, {"x": "category"}).columns == {
        "x": ["7", "7", "7", "0.5", "true", "", "", "seven", '{"a":1}']
    }
    result = read_rows(tmp_path, rows, {"x": "number"})
    assert result.columns == {"x": [7, 7, 7, 0.5, 1, None, None]}
    assert [each.place for each in result.rejects] == ["line 8", "line 9"]


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ([2**53 + 1, None], [2**53 + 1, None]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([10**30 + 1, 2**63], [str(10**30 + 1), str(2**63)]),
        ([0.1, 5e-324, 1.7976931348623157e308], None),
        (["2024-01-02T03:04:05Z", "2024-01-02", "007", "null", "NA"], None),
        (["a\u2028b", "\0", "\\", '"', "😀", ""], None),
    ],
)
def test_values_arrive_as_written(tmp_path, values, kept):
    result = read_rows(tmp_path, [{"x": x, "n": 1} for x in values], {"x": "keep", "n": "number"})
    assert result.columns["x"] == (kept or values)


def test_lists(tmp_path):
    rows = [{"x": x, "w": ["a", None, 1]} for x in ([1, 2], [], None, [3, None])]
    expected = {"x": [[1, 2], [], [], [3, None]], "w": [["a", "", "1"]] * 4}
    features = {"x": "number_list", "w": "category_list"}
    assert read_rows(tmp_path, rows, features).columns == expected
    result = read_rows(tmp_path, [*rows, {"x": 5}], features)
    assert (result.columns, [each.place for each in result.rejects]) == (expected, ["line 5"])
    grid = {"g": {"type": "number_list", "shape": [2, 2]}}
    assert read_rows(tmp_path, [{"g": [[1, 2], [3, 4.5]]}], grid).columns == {"g": [[1, 2, 3, 4.5]]}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("piece_bytes", [32, 37, 2**25])
def test_bad_lines_are_rejects_with_their_numbers(tmp_path, monkeypatch, end, piece_bytes):
    shrink_pieces(monkeypatch, piece_bytes)
    lines = ["title", '{"x": 1}', "", '{"x": 2}{"x": 3}', "[4]", '{"x": "?"}', '{"x": 0, "x": 5}', '{"x": 6']
    result = read(saved(tmp_path, end.join(lines), "t.jsonl"), {"x": "number"})
    assert result.columns == {"x": [1, 5]}
    assert sorted(each.place for each in result.rejects) == [f"line {n}" for n in (1, 4, 5, 6, 8)]


def test_files_that_are_not_json_lines_are_refused(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="line 1 is a JSON array"):
        read(saved(tmp_path, json.dumps([["x"], [1]]), "t.jsonl"), {"x": "number"})
    with pytest.raises(DataError, match="line 2, is not utf-8"):
        read(saved(tmp_path, b'{"x": 1}\n{"x": "\xe9"}', "t.jsonl"), {"x": "number"}, encoding="utf-8")
    monkeypatch.setattr(limits, "RECORD_BYTES", 100)
    shrink_pieces(monkeypatch, 64)
    with pytest.raises(DataError, match="line 2: the line is longer than the limit"):
        read_rows(tmp_path, [{"x": 1}, {"x": "a" * 100}], {"x": "number"})


def test_an_object_keyed_by_ids_does_not_swamp_the_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 300)
    rows = [{"seen": {f"u{n}": {"times": n}}} for n in range(400)]
    result = read_rows(tmp_path, rows, {"x": column("seen.u399.times")})
    assert result.columns == {"x": [None] * 399 + [399]}
    assert set(result.splits) == {"train", "eval"}


def test_rows_split_as_they_do_from_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(open_schema, "HEAD_BYTES", 100)
    late = [{"id": n, "at": {"x": n / 2}, "tags": ["a"], "note": "b"} for n in range(50)]
    rows = [{"id": n} for n in range(50)] + late
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "t.parquet")
    expected = read(tmp_path / "t.parquet", {"id": "number"}, shares={"eval": 0.5}).splits
    assert read_rows(tmp_path, rows, {"id": "number"}, shares={"eval": 0.5}).splits == expected


def halves(folder, rows, **features):
    """Each row's split. Eval takes half of the rows, so that any change in their hashes shows."""
    return read_rows(folder, rows, {"id": "number", **features}, shares={"eval": 0.5}).splits


def keyed(keys):
    return {f"u{key}": key or {"times": 1} for key in keys}


WIDE = [{"id": n, "seen": keyed(range(257))} for n in range(24)]
ODD_ROWS = {
    "wide objects": WIDE,
    "objects keyed by ids": [{"id": n, "seen": keyed([0, *range(n * 20, n * 20 + 20)])} for n in range(24)],
    "narrow beside wide objects": [WIDE[0], *({"id": n, "seen": keyed([0])} for n in range(1, 24))],
    "mixed types": [{"id": n, "seen": (keyed([0]), [[n], [1]], 1e300, "a")[n % 4]} for n in range(24)],
}


@pytest.mark.parametrize("rows", ODD_ROWS.values(), ids=ODD_ROWS)
@pytest.mark.parametrize("used", ["seen.u0.times", "seen.u0", "seen"])
def test_features_have_no_say_in_a_split(tmp_path, rows, used):
    assert halves(tmp_path, rows, x=column(used, "category")) == halves(tmp_path, rows)


@pytest.mark.parametrize("rows", ODD_ROWS.values(), ids=ODD_ROWS)
def test_neighbours_have_no_say_in_a_split(tmp_path, rows):
    alone = [split for row in rows[:12] for split in halves(tmp_path, [row])]
    assert halves(tmp_path, rows)[:12] == alone


def test_wide_objects_keep_their_splits(tmp_path):
    assert "".join(split[0] for split in halves(tmp_path, WIDE)) == "eeteeeetteetteteeeeteett"


KEYS = st.sampled_from(["a", "b", "A", "a.b", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "7", "é", "[1]"])
VALUES = st.recursive(
    SCALARS | st.lists(SCALARS, max_size=3), lambda inner: st.dictionaries(KEYS, inner), max_leaves=8
)


@settings(max_examples=12, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=4))
def test_any_row_splits_as_it_does_alone(tmp_path, objects):
    rows = [{"id": n, **each} for n, each in enumerate(objects)]
    shares = {"shares": {"eval": 0.33, "test": 0.33}, "constants": {"shop": "north"}}
    alone = [split for row in rows for split in read_rows(tmp_path, [row], {"id": "number"}, **shares).splits]
    assert read_rows(tmp_path, [*rows, WIDE[0]], {"id": "number"}, **shares).splits[:-1] == alone


@pytest.mark.parametrize(
    "text",
    [
        '[{"x": 1}, {"x": 2}]',
        '\n[\n  {\n    "x": 1\n  },\r\n  {"x": 2}\n]\n',
        '{\n  "x": 1\n}\n{\n  "x": 2\n}\n',
        '{"x": 1}\n{"x": 2}',
    ],
)
def test_each_form_of_a_json_file(tmp_path, text):
    assert read(saved(tmp_path, text, "t.json"), {"x": "number"}).columns == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"x": 1}, {"x": 2}', "is not readable JSON"),
        ('[{"x": 1},]', "a comma in its array has no value after it"),
        ('[{"x": 1}, {"x": 2', "is not readable JSON"),
        ('[{"x": 1}]\n[{"x": 2}]', "is not readable JSON"),
        ('{"x": {"0": 1, "1": 2}}', "orient='records'"),
        ('{"data": [{"x": 1}]}', "take the rows out of a key"),
        ('```json\n[\n{\n"x": 1\n}\n]\n```', "line 1 is not one whole JSON object. It reads '```json'"),
        ('// exported\n[\n{\n"x": 1\n}\n]', "It reads '// exported'"),
    ],
)
def test_a_json_file_that_is_no_list_of_rows_is_refused(tmp_path, text, words):
    with pytest.raises(DataError, match=words):
        read(saved(tmp_path, text, "t.json"), {"x": "number"})
