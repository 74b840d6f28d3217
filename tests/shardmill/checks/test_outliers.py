"""A far outlier is named, and an ordinary heavy tail is not."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.runs.checking import Nights, kinds

ORDINARY = {
    "normal": lambda random, rows: random.normal(10, 2, rows),
    "price": lambda random, rows: random.lognormal(4, 2, rows).round(2),
    "count": lambda random, rows: random.geometric(0.5, rows) - 1,
    "followers": lambda random, rows: random.zipf(2.2, rows),
    "returns": lambda random, rows: random.standard_t(2, rows),
    "flag": lambda random, rows: random.integers(2, size=rows),
    "rare_flag": lambda random, rows: 1.0 * (random.random(rows) < 0.001),
    "rating": lambda random, rows: random.integers(1, 6, rows),
    "claims": lambda random, rows: random.lognormal(8, 1.5, rows) * (random.random(rows) < 0.05),
    "rare_claims": lambda random, rows: random.lognormal(8, 1.5, rows) * (random.random(rows) < 0.004),
    "renovated": lambda random, rows: random.integers(1930, 2020, rows) * (random.random(rows) < 0.04),
    "constant": lambda random, rows: np.full(rows, 7.0),
}


def with_sentinel(values, sentinel, rows):
    return np.concatenate([values[rows:], np.full(rows, float(sentinel))])


@pytest.mark.parametrize("rows", [30, 1000, 100_000])
def test_ordinary_columns_get_no_warning(tmp_path, rows):
    random = np.random.default_rng(rows)
    columns = {f"{name}_{copy}": draw(random, rows) for name, draw in ORDINARY.items() for copy in range(3)}
    assert Nights(tmp_path, dict.fromkeys(columns, "number")).add(columns) == []


def test_adult_gets_no_warning(tmp_path, public_data):
    places = {"age": 0, "fnlwgt": 2, "years": 4, "gain": 10, "loss": 11, "hours": 12}
    values = np.loadtxt(public_data / "adult/adult.data", delimiter=",", usecols=list(places.values()))
    columns = dict(zip(places, values.T, strict=True))
    assert Nights(tmp_path, dict.fromkeys(columns, "number")).add(columns) == []


@pytest.mark.parametrize("sentinel", ["1e+30", "9999999999", "-999999"])
def test_a_sentinel_is_named_whatever_its_share(tmp_path, sentinel):
    random = np.random.default_rng(0)
    columns = {
        f"{name}_{rows}": with_sentinel(ORDINARY[name](random, 5000), sentinel, rows)
        for name in ("normal", "count", "flag", "rating", "constant")
        for rows in (1, 50, 400, 3000)
    }
    findings = Nights(tmp_path, dict.fromkeys(columns, "number")).add(columns)
    assert kinds(findings) == {("outlier", name, "warn") for name in columns}
    for each in findings:
        assert f"{each['column']!r} has the far outlier {sentinel}, " in each["text"]
        assert "`missing`" in each["text"] and "`log: true`" in each["text"]


def test_lists_times_and_the_label_are_watched_and_the_partition_is_named(tmp_path):
    values = np.random.default_rng(0).normal(10, 2, 500)
    clean = {"y": values, "list": values.reshape(-1, 1).tolist(), "time": 1.7e9 + 1e6 * values, "w": values}
    dirty = {
        "y": with_sentinel(values, -999, 9),
        "list": [[1e30, 9.0], *clean["list"][1:]],
        "time": with_sentinel(clean["time"], 253_402_214_400, 2),
        "w": with_sentinel(values, 1e9, 1),
    }
    features = {"list": {"type": "number_list", "log": True}, "time": {"type": "timestamp", "unit": "s"}}
    nights = Nights(tmp_path, features, label={"column": "y", "task": "regression", "weight": "w"})
    for name, columns in {"a": clean, "b": dirty, "c": clean}.items():
        nights.write(f"{name}.parquet", columns)
    texts = {each["column"]: each["text"] for each in nights.run()}
    assert texts.keys() == {"list", "time", "label"} and nights.refusal is None
    assert "b.parquet: the label 'y' has the far outlier -999, " in texts["label"]
    assert "b.parquet: 'time' has the far outlier 9999-12-31, " in texts["time"]
    assert not any("log" in text.partition(": ")[2] for text in texts.values())
    assert {each["column"] for each in nights.run(label={"column": "y", "above": 10})} == {"list", "time"}


def test_either_piece_of_advice_ends_the_warning(tmp_path):
    nights = Nights(tmp_path, {"x": "number"})
    values = with_sentinel(np.random.default_rng(0).normal(10, 2, 500), 9999999999, 20)
    (finding,) = nights.add({"x": pa.array(values)}, accept=False)
    assert finding["text"].endswith("allow it with `checks.rules.x.max`.")
    assert nights.run(accept=False, checks={"rules": {"x": {"min": 0}}}) == [finding]
    assert nights.run(accept=False, checks={"rules": {"x": {"max": 1e10}}}) == []
    assert nights.run(sources=[{"path": "data", "missing": ["9999999999"]}]) == []
