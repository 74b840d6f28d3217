"""`shardmill.load`: finding a version, the forms that rows take, bad rows, and tables that change."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError, limits
from tests.support import ROOT
from tests.support.data.reading import saved
from tests.support.data.tables import write_csv
from tests.support.runs.building import build
from tests.support.runs.nights import answers

pytestmark = pytest.mark.training

SPEC = {
    "name": "test",
    "sources": {"path": "rows.csv"},
    "split": {"eval": 0.2},
    "label": {"column": "y", "task": "regression"},
    "tables": {"cities": {"sources": {"path": "cities/*.csv"}, "key": "city"}},
    "features": {
        "price": {"type": "number", "column": "Unit Price"},
        "city": "category",
        "when": "timestamp",
        "tags": {"type": "category_list", "column": "user.tags"},
        "size": {"type": "number", "from": "cities"},
    },
    "model": {"type": "linear"},
    "train": {"epochs": 2, "batch_size": 16, "learning_rate": 0.1},
    "gate": [],
}
ROW = {"Unit Price": 2.5, "city": "7", "when": "2024-01-02", "user.tags": ["true"]}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    rows = [
        {
            "Unit Price": n % 9,
            "city": n % 4 + 5,
            "when": f"2024-01-{1 + n % 28:02}",
            "user.tags": [n % 2 == 0, 1][n % 3 :],
            "y": n % 9 + n % 4,
        }
        for n in range(100)
    ]
    write_csv(folder / "rows.csv", rows)
    saved(folder, "city,size\n5,1\n7,3\n", "cities/1.csv")
    saved(folder, json.dumps(SPEC), "pipeline.yaml")
    build(folder, SPEC, until="publish")
    return folder


@pytest.fixture(scope="module")
def model(project):
    return shardmill.load(project / "pipeline.yaml")


@pytest.fixture
def copy(project, tmp_path):
    return shutil.copytree(project, tmp_path / "copy")


def by_hand(project, **changes):
    row = {"price": 2.5, "city": "7", "when": 1704153600, "tags": ["true"], "size": 3} | changes
    return pytest.approx(
        answers(project / ".shardmill/specs/test/models/1", [row])["prediction"][0], rel=1e-5
    )


def test_a_row_means_the_same_in_any_of_pythons_types_and_under_any_spelling_of_its_names(project, model):
    rows = [
        ROW,
        {
            "unit_price": "2.5",
            "CITY": 7.0,
            "when": date(2024, 1, 2),
            "user": {"tags": [True]},
            "other": object(),
        },
        ROW | {"Unit Price": Decimal("2.5"), "city": np.int8(7), "when": datetime(2024, 1, 2, tzinfo=UTC)},
        ROW | {"Unit Price": "2,5", "when": "2 Jan 2024", "user.tags": "['true']"},
        ROW
        | {
            "Unit Price": np.float32(2.5),
            "when": pd.Timestamp("2024-01-02 09:00+09:00"),
            "user.tags": np.array([True]),
        },
    ]
    assert list(model.predict(rows)["prediction"]) == [by_hand(project)] * 5
    nested = {"unit price": [2.5], "city": [7], "when": [datetime(2024, 1, 2)], "user": [{"tags": ["true"]}]}
    frame = pd.DataFrame(nested).astype({"city": "category"})
    for table in (pa.table(nested), frame, frame.set_index(["city", "when"])):
        assert list(model.predict(table)["prediction"]) == [by_hand(project)]
    empty = [dict.fromkeys(ROW, each) for each in (None, np.nan, pd.NA, pd.NaT, "", "NA")]
    nothing = by_hand(project, price=np.nan, city="", when=np.nan, tags=[], size=np.nan)
    assert list(model.predict(empty)["prediction"]) == [nothing] * 6
    no_user = {"unit price": [2.5], "city": [7], "when": ["2024-01-02"], "USER": [None]}
    for table in (pa.table(no_user), pd.DataFrame(no_user), pa.table(no_user).to_pylist()):
        assert list(model.predict(table)["prediction"]) == [by_hand(project, tags=[])]
    assert model.predict(frame[:0]).empty


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"Unit Price": "cheap"}, "column 'Unit Price' ('cheap') is not a finite number"),
        ({"Unit Price": "1,234"}, "leaves its decimal mark in doubt"),
        ({"Unit Price": [1]}, "column 'Unit Price' ('[1]') cannot be used, as it holds list"),
        ({"Unit Price": 10**400}, "is not a finite number"),
        (
            {"when": "03/04/2024"},
            "column 'when' ('03/04/2024') is not a time, or leaves its day and month in doubt",
        ),
        ({"when": 1704153600}, "is not a time"),
        ({"city": "\ud800"}, "column 'city' is no number, time, list or valid text"),
        ({"user.tags": 5}, "not lists"),
        ({"CITY": 1, "City": 2, "city": ...}, "has a column twice"),
        ({"city": ...}, "column 'city' is not among the row's columns"),
    ],
)
def test_a_bad_row_gets_an_error_and_spoils_no_other(project, model, change, said):
    bad = {name: value for name, value in (ROW | change).items() if value is not ...}
    scores = model.predict([ROW, bad, ROW | {"when": "13/04/2024"}, ROW])
    assert list(scores["error"].notna()) == list(scores["prediction"].isna()) == [False, True, False, False]
    assert said in scores["error"][1] and scores["prediction"][0] == scores["prediction"][3]


VALUES = st.recursive(
    st.sampled_from(
        [None, True, 7, 7.0, 2**63, -(2**70), 1e39, np.nan, "", "7", "1,5", "1.234", "x", b"\xff", b"7"]
    )
    | st.sampled_from(["2024-01-02", "13/01/2024", "01/13/2024", "01/02/2024", date(2024, 1, 2), "[1]"])
    | st.sampled_from(
        [Decimal(7), Decimal("1.25"), datetime(2024, 1, 2, 3), pd.Timestamp("2024-01-02 03:00+05:00")]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from(list(ROW)), VALUES, max_size=2), min_size=2, max_size=6))
def test_a_row_fares_in_any_company_as_it_does_alone(model, changes):
    rows = [ROW | each for each in changes]
    alone = pd.concat([model.predict([row]) for row in rows], ignore_index=True)
    for together in (model.predict(rows), model.predict(pd.DataFrame(rows, dtype=object))):
        np.testing.assert_allclose(together["prediction"], alone["prediction"], rtol=1e-5, atol=1e-5)
        assert list(together["error"].isna()) == list(together["prediction"].notna())


def test_rows_of_the_wrong_form_are_refused_whole(model):
    with pytest.raises(ShardmillError, match="The rows have no column 'city'. Did you mean 'citty'"):
        model.predict(pd.DataFrame([ROW]).rename(columns={"city": "citty"}))
    with pytest.raises(TypeError, match="a list of dicts, not a dict"):
        model.predict(ROW)
    assert "is not a mapping" in model.predict([[1, 2]])["error"][0]


def test_tables_count_as_they_are_at_each_call(project, copy, monkeypatch):
    model, row = shardmill.load(copy / "pipeline.yaml"), ROW | {"city": 8}
    assert model.predict([row])["prediction"][0] == by_hand(project, city="8", size=np.nan)
    saved(copy, "city,size\n8,9\n", "cities/2.csv")
    assert list(model.predict([row, ROW])["prediction"]) == [
        by_hand(project, city="8", size=9),
        by_hand(project),
    ]
    for lines, said in (
        ("7,9", "1 of its rows repeat the city"),
        ("8,big", "cities/2.csv: 1 of 1 rows cannot"),
    ):
        saved(copy, f"city,size\n{lines}\n", "cities/2.csv")
        with pytest.raises(ShardmillError, match=f"tables.cities: {said}"):
            model.predict([row])
    saved(copy, "", "cities/2.csv")
    with pytest.raises(ShardmillError, match="cities/2.csv has become empty"):
        model.predict([row])
    (copy / "cities/2.csv").unlink()
    assert model.predict([ROW])["prediction"][0] == by_hand(project)
    monkeypatch.setattr(limits, "HELD_TABLE_BYTES", 10)
    with pytest.raises(ShardmillError, match="above the limit of .* use `shardmill predict`"):
        shardmill.load(copy / "pipeline.yaml")


def test_a_version_is_found_by_a_dictionary_a_number_or_its_folder(project, copy, tmp_path, monkeypatch):
    monkeypatch.chdir(copy)
    moved = shutil.copytree(copy / ".shardmill/specs/test/models/1", tmp_path / "moved")
    for model, number in ((shardmill.load(SPEC, version=1), 1), (shardmill.load(moved), None)):
        assert model.version == number and model.predict([ROW])["prediction"][0] == by_hand(project)
    graph = moved / "saved_model.pb"
    graph.write_bytes(bytes(graph.stat().st_size))
    for given_spec, options, said in (
        (SPEC, {"version": 2}, "test has no version 2. It has 1"),
        (SPEC | {"name": "other"}, {}, "other has no published model yet"),
        (tmp_path, {}, "holds no model"),
        (moved, {"version": 1}, "`version` goes with a spec"),
        (moved, {}, "is damaged: .*saved_model.pb fails its checksum"),
    ):
        with pytest.raises(ShardmillError, match=said):
            shardmill.load(given_spec, **options)


def test_loading_and_scoring_import_no_beam_or_prefect_and_write_nothing(copy, tmp_path):
    code = f"""
import sys, shardmill
assert shardmill.load("pipeline.yaml").predict([{ROW}])["error"].isna().all()
assert not {{"apache_beam", "prefect", "tensorflow_transform"}} & set(sys.modules)
"""
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    subprocess.run([sys.executable, "-c", code], cwd=copy, check=True)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_version_of_the_first_release_reads_rows_as_its_sources_did():
    fixture = ROOT / "tests/fixtures/store-1"
    model = shardmill.load(fixture / "pipeline.yaml", version=1)
    parsed = [{"price": 0, "city": "Oslo"}, {"price": np.nan, "city": ""}]
    expected = answers(fixture / "store/specs/fixture/models/1", parsed)["probability"]
    scores = model.predict([{"price": " 0", "city": "Oslo "}, {"price": "NA", "city": "NA"}])
    np.testing.assert_allclose(scores["probability"], expected, atol=1e-6)


def test_a_model_in_a_bucket_works_once_its_download_is_gone(project, s3):
    url = s3.upload(project / ".shardmill/specs/test/models/1", s3.new_folder())
    assert shardmill.load(url).predict([ROW])["prediction"][0] == by_hand(project)


def test_a_row_may_leave_out_what_the_training_rows_left_out(tmp_path):
    rows = [{"y": n % 3, "a": n % 5, **({"b": n} if n % 2 else {})} for n in range(50)]
    saved(tmp_path, "\n".join(map(json.dumps, rows)), "rows.jsonl")
    spec = SPEC | {
        "sources": {"path": "rows.jsonl"},
        "tables": None,
        "features": dict.fromkeys("ab", "number"),
    }
    folder = build(tmp_path, spec, until="publish").summary["published_model"]
    expected = answers(folder, [{"a": 1, "b": np.nan}])["prediction"]
    np.testing.assert_allclose(shardmill.load(folder).predict([{"a": 1}])["prediction"], expected, rtol=1e-6)


def test_after_training_on_both_decimal_marks_a_number_in_doubt_is_an_error(tmp_path):
    for name, line in (("de", "{0},25;{0}"), ("us", "{0}.125,{0}")):
        header = "x;y" if name == "de" else "x,y"
        saved(tmp_path, "\n".join([header, *map(line.format, range(40))]), f"rows/{name}.csv")
    spec = SPEC | {"sources": {"path": "rows"}, "tables": None, "features": {"x": "number"}}
    model = shardmill.load(build(tmp_path, spec, until="publish").summary["published_model"])
    scores = model.predict([{"x": each} for each in (6.5, "6.5", "6,5", "6.125", "6,125")])
    assert scores["prediction"][:3].nunique() == 1 and list(scores["error"].notna()) == [0, 0, 0, 1, 1]
