"""CSV syntax: quotes, pieces, rejects and damage."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill import limits
from shardmill.errors import DataError, SpecError
from tests.support.data.reading import read, readers, saved, shrink_pieces

NUMBERS = {"a": "number", "b": "number"}
_BARE = st.sampled_from(['5" disk', 'a""b', 'x"', "plain", "é", ""])
_QUOTED = st.text('a,"\n\r é', max_size=8).map(lambda text: '"' + text.replace('"', '""') + '"')


@settings(max_examples=120)
@given(
    rows=st.lists(st.tuples(_BARE | _QUOTED, _BARE | _QUOTED), min_size=1, max_size=8),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    piece_bytes=st.integers(1, 60),
    trailing=st.booleans(),
)
def test_quotes_survive_wherever_a_piece_ends(tmp_path, monkeypatch, rows, line_end, piece_bytes, trailing):
    shrink_pieces(monkeypatch, piece_bytes)
    lines = ["a,n,b", *(f"{a},{n},{b}" for n, (a, b) in enumerate(rows))]
    text = line_end.join(lines) + line_end * trailing
    expected = list(csv.DictReader(io.StringIO(text, newline="")))
    result = read(saved(tmp_path, text), dict.fromkeys("anb", "category"), trim=False, split="train")
    assert result.columns == {name: [row[name] for row in expected] for name in "anb"}


def test_a_big_file_is_cut_into_pieces(tmp_path, monkeypatch):
    shrink_pieces(monkeypatch, 100)
    ((_, pieces),) = readers(saved(tmp_path, "a,b\n" + "1234,6789\n" * 100), NUMBERS)
    assert len(pieces) == 10


def test_csv_spectrum(public_data):
    paths = sorted((public_data / "csv_spectrum" / "csvs").glob("*.csv"))
    assert len(paths) >= 10
    for path in paths:
        expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_text("utf-8"))
        names = list(expected[0])
        features = {f"c{n}": {"type": "category", "column": name} for n, name in enumerate(names)}
        columns = read(path, features).columns
        assert columns == {f"c{n}": [row[name] for row in expected] for n, name in enumerate(names)}, path


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("piece_bytes", [1, 16, 48, 2**20])
def test_rejects_carry_their_line_and_reason(tmp_path, monkeypatch, piece_bytes, line_end):
    shrink_pieces(monkeypatch, piece_bytes)
    lines = [
        "Report",
        "a,b,note",
        '1,2,"two',
        'lines"',
        "",
        "3,4",
        ",,",
        "x,5,",
        "6,7,8,9",
        "8,1e99,",
        "9,0,",
    ]
    result = read(saved(tmp_path, line_end.join(lines)), NUMBERS, split="train")
    assert result.columns == {"a": [1, 9], "b": [2, 0]}
    assert {each.place: (each.reason, each.column, each.value) for each in result.rejects} == {
        "line 6": ("has 2 cells, and the table has 3 columns", None, "3,4"),
        "line 8": ("is not a finite number", "a", "x"),
        "line 9": ("has 4 cells, and the table has 3 columns", None, "6,7,8,9"),
        "line 10": ("is not a finite number", "b", "1e99"),
    }


@pytest.mark.parametrize("piece_bytes", [8, 2**20])
@pytest.mark.parametrize("below", ["5,6\n", '5,6\n7,"8"\n9,10\n'])
def test_a_stray_quote_is_refused_at_its_line(tmp_path, monkeypatch, piece_bytes, below):
    shrink_pieces(monkeypatch, piece_bytes)
    with pytest.raises(DataError, match="t.csv, line 3: a quote opens a cell"):
        read(saved(tmp_path, 'a,b\n1,2\n3,"4\n' + below), NUMBERS)


def test_an_endless_row_is_refused(tmp_path, monkeypatch):
    shrink_pieces(monkeypatch, 50)
    monkeypatch.setattr(limits, "RECORD_BYTES", 100)
    with pytest.raises(DataError, match="line 3: the row is longer than the limit"):
        read(saved(tmp_path, 'a,b\n1,2\n3,"4\n' + "5,6\n" * 100), NUMBERS)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip"])
def test_a_file_that_is_not_the_archive_it_claims_is_refused(tmp_path, name):
    with pytest.raises(DataError, match=f"{name} is damaged or cut short"):
        read(saved(tmp_path, "a,b\n1,2\n" * 10, name), NUMBERS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:-8] + b"\0" * 8])
def test_damage_at_the_end_of_a_gzip_file_is_refused(tmp_path, damage, encoding):
    data = gzip.compress(("a,b\n" + "1234567,1234567\n" * 70_000).encode(encoding), 1)
    with pytest.raises(DataError, match="damaged or cut short"):
        read(saved(tmp_path, damage(data), "t.csv.gz"), NUMBERS)


def test_a_used_column_may_not_be_there_twice(tmp_path):
    path = saved(tmp_path, "a,b,c,c\n1,2,3,4\n")
    assert read(path, NUMBERS).columns == {"a": [1], "b": [2]}
    with pytest.raises(DataError, match="'c' is there more than once"):
        read(path, {"c": "number"})


@pytest.mark.parametrize("options", [{"split": "test"}, {}], ids=["one column read", "all read"])
def test_a_repeated_header_is_no_row_whichever_columns_are_read(tmp_path, options):
    joined = saved(tmp_path, "a,b\nx,1\na,b\na,2\n")
    assert read(joined, {"a": "category"}, **options).columns == {"a": ["x", "a"]}
    constant = read(joined, {"c": "category"}, constants={"c": "k"}, **options)
    assert constant.columns == {"c": ["k", "k"]}
    narrow = saved(tmp_path, "a\nx\na\n", "narrow.csv")
    assert read(narrow, {"a": "category"}, **options).columns == {"a": ["x", "a"]}


def test_a_file_without_a_header_names_the_option(tmp_path):
    path = saved(tmp_path, "1,2\n3,4\n")
    with pytest.raises(DataError, match="column_names"):
        read(path, NUMBERS)
    assert read(path, NUMBERS, column_names=["a", "b"]).columns == {"a": [1, 3], "b": [2, 4]}


def test_a_missing_file_suggests_the_near_name(tmp_path):
    saved(tmp_path, "a,b\n", "sales.csv")
    with pytest.raises(SpecError, match="Did you mean 'sales.csv'"):
        read(tmp_path / "sale.csv", NUMBERS)


@pytest.mark.parametrize(
    ("name", "skip_rows", "count"), [("adult.data", 0, 32_561), ("adult.test", 1, 16_281)]
)
def test_uci_adult_as_published(public_data, name, skip_rows, count):
    path = public_data / "adult" / name
    rows = [line.split(", ") for line in path.read_text().splitlines()[skip_rows:] if line]
    result = read(
        path,
        {"c0": "number", "c1": "category"},
        label={"column": "c14", "task": "binary"},
        format="csv",
        skip_rows=skip_rows,
        column_names=[f"c{n}" for n in range(15)],
        missing=["?"],
    )
    assert result.read == count
    assert result.columns == {
        "c0": [float(row[0]) for row in rows],
        "c1": [row[1].replace("?", "") for row in rows],
        "label": [row[14] for row in rows],
    }
