"""The short cuts in `shardmill.arrays` give what the long ways do."""

import numpy as np
import pyarrow as pa
import pytest

from shardmill.arrays import coded, distinct, filled, floats, is_coded, uncoded


def counts_with(odd, dtype):
    values = np.arange(5000, dtype=dtype) % 100
    values[[1, 2]] = odd, np.nan
    return pa.array(values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("odd", [7.0, np.nan])
def test_counts_become_codes_that_give_them_back(odd, dtype):
    codes = coded(values := counts_with(odd, dtype))
    assert len(codes.dictionary) == 101
    np.testing.assert_array_equal(uncoded(codes).to_numpy(), values.to_numpy())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("odd", [0.5, 98.5, 99.5, -1.0, -0.0, 1e9, np.inf])
def test_one_value_that_is_no_small_count_rules_codes_out(odd, dtype):
    assert not is_coded(coded(counts_with(odd, dtype)))


def test_values_that_are_all_missing_are_no_codes():
    assert not is_coded(coded(pa.array(np.full(5000, np.nan))))


@pytest.mark.parametrize("nulls", [[], [None]])
def test_floats_round_as_arrow_does(nulls):
    for cells in (
        pa.array([2**53 + 1, -(2**63), 2**62 + 513, *nulls]),
        pa.array([0.1, *nulls], pa.float32()),
    ):
        expected = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        np.testing.assert_array_equal(floats(cells), expected, strict=True)


@pytest.mark.parametrize("start", [0, 3, 8, 13])
def test_nulls_are_found_in_a_slice_that_starts_at_any_bit(start):
    cells = [None if n % 3 == 0 or n % 7 == 0 else n % 5 for n in range(40)]
    wanted = cells[start : start + 21]
    numbers = floats(pa.array(cells).slice(start, 21))
    np.testing.assert_array_equal(numbers, [np.nan if each is None else each for each in wanted])
    tokens = pa.DictionaryArray.from_arrays(pa.array(cells, pa.int8()), list("abcde")).slice(start, 21)
    assert distinct(tokens)[1].tolist() == [5 if each is None else each for each in wanted]
    for narrow in (np.int8, np.int16):
        assert filled(tokens.indices, narrow, 127).tolist() == [127 if n is None else n for n in wanted]
