"""How cells become numbers, tokens, lists and kept values."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.errors import DataError, SpecError
from tests.support.data.cells import from_csv, from_parquet
from tests.support.data.reading import read, readers, saved

BIG_ID = 9007199254740993


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "0.0", "false", "TRUE", "-0"], [0, 0, 0, 1, 0]),
        (["", "NA", "n/a", "null", "NaN", "None", "#N/A", "-", " 1 "], [None] * 8 + [1]),
        (["1e3", "+2", ".5", "−3", "1.5E-02"], [1000, 2, 0.5, -3, 0.015]),
        (["(20.25)", "3-", "(1,000.5)", "−1e-2"], [-20.25, -3, -1000.5, -0.01]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1,5", "1,234", "1.234", "1.234,5"], [1.5, 1.234, 1234, 1234.5]),
        (["1.5", "1,234", "1,234,567.5"], [1.5, 1234, 1234567.5]),
        (["1 234,5", "1\u202f234", "1'234"], [1234.5, 1234, 1234]),
    ],
)
def test_numbers_as_people_spell_them(tmp_path, cells, expected):
    assert from_csv(tmp_path, cells, "number").columns["x"] == expected


@pytest.mark.parametrize("cell", ["abc", "12 kg", "inf", "1e39", "1,5", "1.2.3", "#DIV/0!", "0x10", "1_0"])
def test_what_is_not_a_number_is_rejected(tmp_path, cell):
    result = from_csv(tmp_path, ["0.5", cell, "2.5"], "number")
    assert result.columns["x"] == [0.5, 2.5]
    assert [(each.place, each.value) for each in result.rejects] == [("line 3", cell)]


@pytest.mark.parametrize(
    ("cell", "delimiter", "point", "comma"), [("1,234", ",", 1234, 1.234), ("1.234", ";", 1.234, 1234)]
)
def test_an_ambiguous_mark_names_the_option(tmp_path, cell, delimiter, point, comma):
    with pytest.raises(DataError, match=f"line 3.*'{cell}' in column 'x'.*`decimal:"):
        from_csv(tmp_path, ["7", cell], "number", delimiter)
    for mark, expected in {".": point, ",": comma}.items():
        assert from_csv(tmp_path, ["7", cell], "number", delimiter, decimal=mark).columns["x"] == [
            7,
            expected,
        ]


def test_missing_replaces_the_default_spellings(tmp_path):
    assert from_csv(tmp_path, ["NA", "?", ""], "category", missing=["?"]).columns["x"] == ["NA", "", ""]
    assert from_csv(tmp_path, ["-999", "-999.0", "1"], "number", missing=["-999"]).columns["x"] == [
        None,
        None,
        1,
    ]
    assert from_parquet(tmp_path, [-999, 1], "number", missing=["-999"]).columns["x"] == [None, 1]


@pytest.mark.parametrize(("cells", "token"), [([0, None], "0"), ([0.0, None], "0"), ([False, None], "false")])
def test_zero_and_false_are_values(tmp_path, cells, token):
    assert from_parquet(tmp_path, cells, "number").columns["x"] == [0, None]
    assert from_parquet(tmp_path, cells, "category").columns["x"] == [token, ""]
    assert from_csv(tmp_path, [token, ""], "category").columns["x"] == [token, ""]


def test_codes_keep_their_leading_zeros(tmp_path):
    for feature in ("category", "keep"):
        assert from_csv(tmp_path, ["007", "7"], feature).columns["x"] == ["007", "7"]


def test_a_big_id_among_nulls_stays_exact(tmp_path):
    assert from_parquet(tmp_path, [BIG_ID, None], "keep").columns["x"] == [BIG_ID, None]
    assert from_parquet(tmp_path, [BIG_ID, None], "category").columns["x"] == [str(BIG_ID), ""]
    assert from_csv(tmp_path, [str(BIG_ID), ""], "keep").columns["x"] == [str(BIG_ID), None]
    assert from_csv(tmp_path, [str(BIG_ID), ""], "category").columns["x"] == [str(BIG_ID), ""]


@pytest.mark.parametrize(
    ("feature", "expected"),
    [("number_list", [[1, 2], [], [], [3, None]]), ("category_list", [["1", "2"], [], [], ["3", ""]])],
)
def test_lists_follow_one_rule_in_parquet_and_csv(tmp_path, feature, expected):
    assert from_parquet(tmp_path, [[1, 2], [], None, [3, None]], feature).columns["x"] == expected
    for spelling in (["[1,2]", "[]", "", "[3,null]"], ["[1, 2]", "[]", "null", "[3, None]"]):
        assert from_csv(tmp_path, spelling, feature).columns["x"] == expected


def test_lists_of_text_in_json_or_python_spelling(tmp_path):
    cells = ['["a, b", "\\u00e9"]', "['a, b', \"it's\"]", "['x, None']"]
    expected = [["a, b", "é"], ["a, b", "it's"], ["x, None"]]
    assert from_csv(tmp_path, cells, "category_list").columns["x"] == expected


@pytest.mark.parametrize("cell", ["1,2", "[1, x]", "[1, 2", "[1 x]", "[1, 2 3]", "[[1], [2]]"])
def test_what_is_not_a_list_of_numbers_is_rejected(tmp_path, cell):
    result = from_csv(tmp_path, ["[5]", cell], "number_list")
    assert result.columns["x"] == [[5]]
    assert [(each.place, each.value) for each in result.rejects] == [("line 3", cell)]


def test_a_shape_flattens_nested_lists_and_rejects_other_sizes(tmp_path):
    feature, cells = {"type": "number_list", "shape": [2, 2]}, [[[1, 2], [3, 4]], [[1], [2]], []]
    for result in (from_parquet(tmp_path, cells, feature), from_csv(tmp_path, map(str, cells), feature)):
        assert result.columns["x"] == [[1, 2, 3, 4], []]
        assert [each.reason for each in result.rejects] == ["does not have the 4 values of its shape"]


def test_axes_in_another_order_are_rejected_and_not_scrambled(tmp_path):
    feature, right = {"type": "number_list", "shape": [3, 2]}, np.arange(6.0).reshape(3, 2)
    cells = [right.tolist(), right.T.tolist(), []]
    for result in (from_parquet(tmp_path, cells, feature), from_csv(tmp_path, map(str, cells), feature)):
        assert result.columns["x"] == [[0, 1, 2, 3, 4, 5], []]
        assert [each.reason[:38] for each in result.rejects] == ["has other axes than its shape, [3, 2];"]
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([right.T], order="C"))
    assert len(from_parquet(tmp_path, tensors, feature).rejects) == 1
    assert from_parquet(tmp_path, tensors, feature | {"shape": [2, 3]}).columns["x"] == [[0, 2, 4, 1, 3, 5]]
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((2, 3, 3)).transpose(0, 2, 1))
    with pytest.raises(DataError, match="stored transposed"):
        from_parquet(tmp_path, permuted, feature | {"shape": [3, 3]})
    for shape in ([6], [2, 3], [2, 3, 1]):
        assert not from_parquet(tmp_path, cells[1:], feature | {"shape": shape}).rejects


def test_bytes_are_spelt_as_text_is(tmp_path):
    cells = [b"True", b"1.0", b" FALSE\xc2\xa0", b"?", b"\xff ", None]
    pq.write_table(pa.table({"x": range(6), "y": cells}), tmp_path / "t.parquet")
    label = {"column": "y", "task": "multiclass"}
    result = read(tmp_path / "t.parquet", {"x": "number"}, label=label, trim=True, missing="?")
    assert result.columns["label"] == ["true", "1", "false", "", "\udcff", ""]


def test_the_label_under_another_spelling_is_no_feature(tmp_path):
    label = {"column": "Arr Delay", "above": 15}
    with pytest.raises(SpecError, match="features.arr_delay is the label column"):
        read(saved(tmp_path, "Arr Delay\n20\n"), {"arr_delay": "number"}, label=label)
    both = read(saved(tmp_path, "Arr Delay,arr_delay\n20,3\n"), {"arr_delay": "number"}, label=label)
    assert both.columns == {"arr_delay": [3], "label": [20]}


@pytest.mark.parametrize(("cells", "feature"), [([[1]], "number"), ([[1]], "category"), ([1], "number_list")])
def test_a_column_of_the_wrong_type_is_refused_before_reading(tmp_path, cells, feature):
    pq.write_table(pa.table({"x": cells}), tmp_path / "t.parquet")
    with pytest.raises(DataError, match="t.parquet: cannot use column 'x': it holds"):
        readers(tmp_path / "t.parquet", {"x": feature})


def test_labels_have_one_name_and_weights_must_be_usable(tmp_path):
    path = saved(tmp_path, "x,y,w\n1,1.0,0\n2,TRUE,2\n3,,1\n4,1,-1\n5,1,\n")
    result = read(path, {"x": "number"}, label={"column": "y", "task": "multiclass", "weight": "w"})
    assert result.columns == {"x": [1, 2, 3], "label": ["1", "true", ""], "weight": [0, 2, 1]}
    assert {each.place: each.reason for each in result.rejects} == {
        "line 5": "is negative",
        "line 6": "is missing",
    }
