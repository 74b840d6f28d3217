"""The default checks say nothing of chance or the calendar, and pass real data that is sound."""

import runpy

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from shardmill.checks.drift import drift_since
from shardmill.spec.load import parse_yaml
from tests.support import ROOT
from tests.support.data.flights import MONTHLY_SPEC, write_months
from tests.support.runs.checking import Nights, kinds

# A profile covers all splits, so one split tests the same, without hashing and writing each column twice.
ONE_SPLIT = {"eval": 0}
AS_WRITTEN = pyarrow.csv.ConvertOptions(column_types={"time_hour": pa.string()}, strings_can_be_null=True)
NUMBERS = [
    lambda rng, n: rng.normal(0, 1, n),
    lambda rng, n: rng.lognormal(3, 3, n),
    lambda rng, n: rng.standard_cauchy(n),
    lambda rng, n: rng.poisson(0.7, n),
    lambda rng, n: rng.exponential(9, n) * (rng.random(n) < 0.03),
    lambda rng, n: pa.array(rng.random(n), mask=rng.random(n) < 0.97),
]
CATEGORIES = [
    lambda rng, n: rng.random(n) < 0.5,
    lambda rng, n: rng.integers(0, 12, n),
    lambda rng, n: rng.integers(0, 100, n),
    lambda rng, n: rng.integers(0, 2000, n),
    lambda rng, n: rng.integers(0, 10**12, n),
    lambda rng, n: pa.array(rng.zipf(1.2, n), mask=rng.random(n) < 0.4),
]


@pytest.mark.parametrize(("columns", "first"), [(1000, 20), (120, 300), (120, 6000)])
def test_fresh_samples_of_any_size(tmp_path, columns, first):
    """Each column is another seed."""
    rng, makers = np.random.default_rng(first), NUMBERS + CATEGORIES
    chosen = {f"x{n}": makers[n % len(makers)] for n in range(columns)}
    features = {name: "number" if each in NUMBERS else "category" for name, each in chosen.items()}
    nights = Nights(tmp_path, features, split=ONE_SPLIT)
    nights.add({name: each(rng, first) for name, each in chosen.items()})
    fitted = nights.accepted
    for rows in (20, 1500) if columns == 1000 else (1, 5, 20, 20, 100, 6000):
        assert nights.try_out({name: each(rng, rows) for name, each in chosen.items()}) == []
        assert drift_since(nights.spec, fitted, nights.verdict) is None


def dated(start, days, first_id, rng):
    """Columns that follow the calendar, under names that tell and names that do not."""
    rows = 400
    times = pd.Timestamp(start) + pd.to_timedelta(np.sort(rng.integers(0, days * 86400, rows)), "s")
    ids = first_id + np.arange(rows)
    both = {
        "year": times.year,
        "order_month": times.month,
        "day": times.day,
        "dayOfWeek": times.dayofweek,
        "week": times.isocalendar().week.to_numpy(int),
        "is_weekend": times.dayofweek >= 5,
        "a": times.month,
        "b": times.year,
        "c": times.strftime("%Y%m%d").astype(int),
        "d": rng.permutation(ids),
        "e": rng.permutation(ids // 5),
    }
    numbers = both | {"f": times.as_unit("s").astype(int), "g": ids * 2.5}
    words = {"h": times.day_name(), "i": times.month_name(), "j": times.strftime("%Y-%m-%d")}
    categories = both | words | {"k": [f"ORD-{each // 4:06}" for each in ids]}
    columns = {f"n_{name}": ("number", values) for name, values in numbers.items()}
    columns |= {f"c_{name}": ("category", values) for name, values in categories.items()}
    return columns | {"at": ("timestamp", times)}


@pytest.mark.parametrize(
    ("start", "days", "nights_run"),
    [("2023-12-31", 1, 3), ("2023-12-22", 1, 13), ("2023-12-14", 7, 8), ("2023-11-01", 30, 4)],
)
def test_columns_that_follow_the_calendar(tmp_path, start, days, nights_run):
    rng, nights, fitted = np.random.default_rng(0), None, None
    for night in range(nights_run):
        columns = dated(pd.Timestamp(start) + pd.Timedelta(days=night * days), days, 400 * night, rng)
        features = {name: kind for name, (kind, _) in columns.items()}
        nights = nights or Nights(tmp_path, features, split=ONE_SPLIT)
        assert nights.add({name: np.asarray(values) for name, (_, values) in columns.items()}) == []
        fitted = fitted or nights.accepted
        assert drift_since(nights.spec, fitted, nights.accepted) is None


def test_hive_keys_and_partitions_that_always_differed(tmp_path):
    rng, nights = np.random.default_rng(0), Nights(tmp_path, {"shop": "category", "size": "number"})
    for shop in range(4):
        nights.write(f"shop=s{shop}/a.parquet", {"size": rng.normal(100 * 2**shop, 5, 500)})
    nights.run()
    assert nights.add({"size": rng.normal(150, 5, 500)}, "shop=new/a.parquet") == []


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("amount", lambda rng: rng.integers(10, 100, 500), lambda rng: rng.integers(100, 1000, 500)),
        ("amount", lambda rng: rng.normal(50, 10, 500).round(), lambda rng: rng.normal(115, 10, 500).round()),
        ("sales_per_day", lambda rng: rng.poisson(9, 500), lambda rng: rng.poisson(90, 500)),
        ("month", lambda rng: rng.integers(1, 13, 500), lambda rng: rng.integers(100, 1300, 500)),
    ],
)
def test_the_calendar_excuses_no_other_change(tmp_path, name, old, new):
    rng, nights = np.random.default_rng(0), Nights(tmp_path, {name: "number"})
    nights.add({name: old(rng)})
    nights.add({name: new(rng)})
    assert repr(name) in nights.refusal


def test_a_constant_that_changes_is_told(tmp_path):
    rng, nights = np.random.default_rng(0), Nights(tmp_path, {"currency": "category"})
    for currency in ("USD", "USD", "EUR"):
        findings = nights.add({"currency": [currency] * 300, "other": rng.random(300)})
    assert ("distribution", "currency", "fail") in kinds(findings)


def test_further_files_of_clicks(tmp_path):
    clicks = runpy.run_path(str(ROOT / "benchmarks/workloads/clicks.py"))
    features = dict.fromkeys(clicks["NUMBERS"], "number") | dict.fromkeys(clicks["CATEGORIES"], "category")
    nights = Nights(tmp_path, features, label={"column": "label", "task": "binary"}, split=ONE_SPLIT)
    for part in range(3):
        assert nights.add(clicks["make_chunk"](20_000, (part, 0))) == []


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flights")
    write_months(folder)
    return sorted(folder.iterdir())


def test_a_year_of_flights_passes_and_a_spoilt_month_does_not(tmp_path, months):
    """Columns are judged one by one, so the example's features are covered as a part of these."""
    example = parse_yaml(MONTHLY_SPEC, "example")
    features = example["features"] | {"year": "number", "tailnum": "category"}
    features |= dict.fromkeys(("dep_time", "dep_delay", "arr_time", "air_time", "minute"), "number")
    features |= {f"plain_{name}": {"type": "number", "column": name} for name in ("month", "day", "hour")}
    nights, warnings = Nights(tmp_path, features, label=example["label"], split=ONE_SPLIT), []
    (tmp_path / "data").mkdir()
    for number, month in enumerate(months, 1):
        if number > 1:
            table = pyarrow.csv.read_csv(month, convert_options=AS_WRITTEN)
            miles = table["distance"].to_numpy()
            faults = [("distance", miles * 1.609)]
            faults += [("distance", miles * 1609.344), ("carrier", pa.nulls(len(miles)))] * (number in (2, 7))
            for column, values in faults:
                spoilt = table.set_column(table.column_names.index(column), column, [values])
                failures = [each for each in nights.try_out(spoilt, month.name) if each["level"] == "fail"]
                assert [(each["partition"], each["column"]) for each in failures] == [
                    (f"data/{month.name}", column)
                ]
        (tmp_path / "data" / month.name).symlink_to(month)
        warnings += nights.run()
        assert nights.refusal is None
    assert len(warnings) <= 2
