"""The short cuts in `shardmill.arrays` give what the long ways do."""

import numpy as np
import pyarrow as pa
import pytest

from shardmill.arrays import distinct, floats, once_per_count
from shardmill.statistics import signed_log


@pytest.mark.parametrize(
    ("odd", "computed"),
    [
        (7.0, 101),
        (np.nan, 101),
        (0.5, 5000),
        (98.5, 5000),
        (-1.0, 5000),
        (-0.0, 5000),
        (1e9, 5000),
        (np.inf, 5000),
    ],
)
def test_counts_are_computed_once_each_and_to_the_same_bits(odd, computed):
    values, sizes = np.arange(5000.0) % 100, []
    values[[1, 2]] = odd, np.nan

    def function(each):
        sizes.append(each.size)
        return signed_log(each)

    assert once_per_count(function, values).tobytes() == signed_log(values).tobytes() and sizes == [computed]


def test_values_that_are_all_missing_stay_so():
    assert np.isnan(once_per_count(signed_log, np.full(5000, np.nan))).all()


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
