"""Cells as Python, NumPy and spreadsheets print them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import DataError
from tests.support.data.reading import read, saved
from tests.support.runs.building import build


def through_pandas(folder, cells, feature, **options):
    pd.DataFrame({"n": range(len(cells)), "x": cells}).to_csv(folder / "t.csv", index=False)
    return read(folder / "t.csv", {"x": feature}, **options)


@given(lists=st.lists(st.lists(st.integers(-9999, 9999), max_size=40), min_size=1, max_size=4))
@pytest.mark.parametrize("spell", [np.array, list, lambda values: list(np.array(values))])
@pytest.mark.parametrize("scale", [1, 0.25, 1e-9])
def test_lists_of_numbers(tmp_path, lists, spell, scale):
    lists = [[each * scale for each in values] for values in lists]
    found = through_pandas(tmp_path, list(map(spell, lists)), "number_list").columns["x"]
    assert found == [pytest.approx(each) for each in lists]


@given(lists=st.lists(st.lists(st.text("a é,'\"\\[]@", min_size=1), max_size=20), min_size=1, max_size=4))
@pytest.mark.parametrize("spell", [np.array, list, lambda values: list(np.array(values))])
def test_lists_of_words(tmp_path, lists, spell):
    found = through_pandas(tmp_path, list(map(spell, lists)), "category_list", trim=False)
    assert found.columns["x"] == lists


def test_a_matrix_and_a_gap(tmp_path):
    cells = [np.array([[1.0, np.nan], [3.0, -4.0]])]
    found = through_pandas(tmp_path, cells, {"type": "number_list", "shape": [2, 2]})
    assert found.columns["x"] == [[1, None, 3, -4]]


@pytest.mark.parametrize("kind", ["number_list", "category_list"])
@pytest.mark.parametrize("values", [np.arange(2000), np.arange(2000.0), np.array(["a"] * 2000)])
def test_an_array_that_numpy_shortened_is_rejected(tmp_path, kind, values):
    assert len(through_pandas(tmp_path, [values], kind).rejects) == 1


@pytest.mark.parametrize(
    ("unit", "cells", "values"),
    [
        ("$", ["$1,200.50", "-$3", "($4.00)", " $ -  ", "7", ""], [1200.5, -3, -4, 0, 7, None]),
        ("%", ["12%", "-0.5 %"], [12, -0.5]),
        ("€", ["1.200,50\u00a0€"], [1200.5]),
    ],
)
def test_numbers_with_their_unit(tmp_path, unit, cells, values):
    assert through_pandas(tmp_path, cells, "number", units={"x": unit}).columns["x"] == values


def test_full_width_digits(tmp_path):
    found = through_pandas(tmp_path, ["\uff0d\uff11\uff0e\uff15", "10²"], "number")
    assert (found.columns["x"], len(found.rejects)) == ([-1.5], 1)


def test_another_unit_is_rejected(tmp_path):
    found = through_pandas(tmp_path, ["$1", "€2"], "number", units={"x": "$"})
    assert [each.value for each in found.rejects] == ["€2"]


def test_a_column_that_no_row_can_parse_is_refused_at_its_first_batch(tmp_path):
    saved(tmp_path, "price\n" + "$12.50\n" * 10_000)
    with pytest.raises(DataError, match=r"add `units: \{'price': '\$'\}`.*The rest was not read"):
        build(tmp_path, {"sources": [{"path": "t.csv"}], "features": {"price": "number"}}, "ingest")
