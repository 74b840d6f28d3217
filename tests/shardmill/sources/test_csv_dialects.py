"""CSV files whose quotes or rows follow another program's rules."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import DataError
from tests.support.data.reading import read, saved, shrink_pieces

FEATURES = {"n": "number", "note": "category"}


def notes_of(folder, text, name="t.csv", **options):
    result = read(saved(folder, text, name), FEATURES, **options)
    assert result.rejects == []
    return result.columns["note"]


def joined(notes, delimiter):
    return "".join(f"{n}{delimiter}{note}\n" for n, note in [("n", "note"), *enumerate(notes)])


def test_a_tsv_that_quotes_nothing(tmp_path):
    for notes in (['"Best glaze, he said', "plain", 'a "tall" jug'], ['"Best" glaze', "plain"], ["a", '"b']):
        assert notes_of(tmp_path, joined(notes, "\t"), "t.tsv") == notes


def test_quotes_that_may_or_may_not_swallow_rows_are_asked_about(tmp_path):
    notes = ['"Best glaze', "plain", 'rim of 12"']
    with pytest.raises(DataError, match=r"line 2: .*`quotes: none`"):
        notes_of(tmp_path, joined(notes, "\t"), "t.tsv")
    assert notes_of(tmp_path, joined(notes, "\t"), "t.tsv", quotes="none") == notes
    one = "Best glaze\n1\tplain\n2\trim of 12"
    assert notes_of(tmp_path, joined(notes, "\t"), "t.tsv", quotes="doubled") == [one]


def test_with_commas_only_several_such_lines_are_suspect(tmp_path):
    address = "12 Mill Lane\nOslo, Norway"
    assert notes_of(tmp_path, joined([f'"{address}"'] * 3, ",")) == [address] * 3
    with pytest.raises(DataError, match=r"line 2: .*`quotes: none`"):
        notes_of(tmp_path, joined(['"Best glaze', "plain", "plain", 'rim of 12"'], ","))


def test_sparks_backslashes(tmp_path):
    cells = [r'"the \"tall\", old jug"', r'"C:\\pots\\, too"', r"C:\pots"]
    assert notes_of(tmp_path, joined(cells, ",")) == ['the "tall", old jug', "C:\\pots\\, too", "C:\\pots"]


def test_a_windows_path_is_no_escape(tmp_path):
    assert notes_of(tmp_path, joined(['"C:\\a, b\\"', '"D:\\"'], ",")) == ["C:\\a, b\\", "D:\\"]


def test_backslashes_far_down_are_asked_about(tmp_path):
    cells = ["plain" * 200] * 1100 + [r'"a \"tall\" jug"']
    with pytest.raises(DataError, match=r"line 1102: .*`quotes: backslash`"):
        notes_of(tmp_path, joined(cells, ","))


@given(notes=st.lists(st.text('a,"\\\n', min_size=1, max_size=6), min_size=1, max_size=30))
def test_escaped_files_round_trip(tmp_path, monkeypatch, notes):
    shrink_pieces(monkeypatch, 40)
    text = io.StringIO()
    writer = csv.writer(text, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL)
    writer.writerows([FEATURES, *enumerate(notes)])
    assert notes_of(tmp_path, text.getvalue(), quotes="backslash") == notes


@pytest.mark.parametrize("delimiter", ["\t", ",", " "])
def test_rs_row_names(tmp_path, delimiter):
    text = '"n" "note"\n"1" 5 "a"\n"2" 6 "b"\n'.replace(" ", delimiter)
    result = read(saved(tmp_path, text), FEATURES, delimiter=delimiter)
    assert result.columns == {"n": [5, 6], "note": ["a", "b"]}


def test_rows_without_their_last_cells(tmp_path):
    habit, accident = "n,note\n0\n1,a\n2\n3\n4,b\n5", "n,note\n0,a\n1\n2,b\n"
    assert notes_of(tmp_path, habit) == ["", "a", "", "", "b", ""]
    assert len(read(saved(tmp_path, habit), FEATURES, pad_rows=False).rejects) == 4
    assert [each.place for each in read(saved(tmp_path, accident), FEATURES).rejects] == ["line 3"]
    assert notes_of(tmp_path, accident, pad_rows=True) == ["a", "", "b"]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize(("lines", "nuls"), [(0, 4096), (0, 2**21), (3, 4096), (100_000, 512)])
def test_nul_bytes_in_place_of_rows_are_refused(tmp_path, name, lines, nuls):
    line = b"n,note\n1,a\n" if name == "t.csv" else b'{"n": 1, "note": "a"}\n'
    with pytest.raises(DataError, match=r"is damaged.*NUL bytes"):
        notes_of(tmp_path, line * lines + bytes(nuls), name)
