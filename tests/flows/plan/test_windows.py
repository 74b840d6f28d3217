"""Windows and time splits roll with the newest data, and never read an old source again."""

from datetime import date, datetime, timedelta
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import shardmill
from shardmill._flows.cli import upkeep
from shardmill.errors import DataError, SpecError
from shardmill.features.fitted import Fitted
from shardmill.sources.csv.source import CsvSource
from shardmill.spec.load import make_spec
from tests.support.runs import building
from tests.support.runs.building import status
from tests.support.runs.canned import canned
from tests.support.waiting import listening

build = partial(building.build, execute=canned)

SPEC = {
    "name": "test",
    "sources": [{"path": "data", "window": "4d"}],
    "split": {"by": "day", "eval": "1d"},
    "features": {"x": "number", "id": "keep"},
    "transform": {"refit": "never"},
}
HOURS = np.arange(24)


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(pa.table(columns), path)


def write_day(folder, day):
    name = date(2026, 3, 1) + timedelta(day)
    write(folder / f"data/day={name}/part.csv", id=day * 24 + HOURS, x=HOURS % 7)


def write_hours(path, hours):
    times = [datetime(2026, 3, 1) + timedelta(hours=int(hour)) for hour in hours]
    write(path, id=hours, x=np.sqrt(hours % 24), at=[f"{time:%d.%m.%Y %H:%M}" for time in times])


def ids(run):
    data = shardmill.Dataset.open(run.summary["dataset"])
    return {
        split: sorted(int(each) for batch in data.batches(split) for each in batch["id"])
        for split in ("train", "eval", "test")
    }


def span(first, end):
    return list(range(first, end))


def test_each_night_reads_one_day_and_moves_both_edges(tmp_path, monkeypatch):
    for day in range(5):
        write_day(tmp_path, day)
    first = build(tmp_path, SPEC)
    assert ids(first) == {"train": span(24, 96), "eval": span(96, 120), "test": []}
    assert (first.summary["rows"]["read"], first.summary["rows_outside_window"]) == (96, 24)

    write_day(tmp_path, 5)
    upkeep.collect_garbage(first.spec, 1, dry_run=False)
    read, original = [], CsvSource.read
    monkeypatch.setattr(CsvSource, "read", lambda *a: read.append(a[1].name) or original(*a))
    second = build(tmp_path, SPEC)
    assert ids(second) == {"train": span(48, 120), "eval": span(120, 144), "test": []}
    # The new day, and yesterday, which has moved from eval to train.
    assert (second.results["materialize"].counts["partitions_ran"], second.results["analyze"].ran) == (
        2,
        False,
    )

    assert {each["status"] for each in status(second.spec)["stages"].values()} == {"cached"}
    assert not any(result.ran for result in build(tmp_path, SPEC).results.values())
    wider = SPEC | {"sources": [{"path": "data", "window": "30d"}], "split": {"by": "day", "eval": "3d"}}
    forecast = status(make_spec(wider, tmp_path))["stages"]
    assert forecast["ingest"]["reasons"] == ["a window or the time split has moved"]
    assert ids(build(tmp_path, wider)) == {"train": span(0, 72), "eval": span(72, 144), "test": []}
    assert read == ["data/day=2026-03-06/part.csv"]


def test_edges_cut_through_files_and_statistics_are_of_the_train_rows(tmp_path):
    hours = np.random.default_rng(0).permutation(200)
    write_hours(tmp_path / "data/a.csv", hours[:120])
    write_hours(tmp_path / "data/b.csv", hours[120:])
    features = SPEC["features"] | {"when": {"type": "timestamp", "column": "at", "format": "%d.%m.%Y %H:%M"}}
    run = build(tmp_path, SPEC | {"features": features, "split": {"by": "at", "eval": "10h", "test": "5h"}})
    assert ids(run) == {"train": span(104, 185), "eval": span(185, 195), "test": span(195, 200)}
    x, expected = (
        Fitted.load(run.artifacts["analyze"].folder).features["x"],
        np.sqrt(np.arange(104, 185) % 24),
    )
    assert (x.mean, x.std) == pytest.approx((expected.mean(), expected.std()))


def test_a_window_keeps_the_hash_split_and_finds_its_column(tmp_path):
    for day in range(6):
        write_day(tmp_path, day)
    by_hash = SPEC | {"split": {"eval": 0.3}, "sources": [{"path": "data", "window": "2d"}]}
    whole = ids(build(tmp_path, by_hash | {"sources": [{"path": "data"}]}))
    assert ids(build(tmp_path, by_hash)) == {
        split: [n for n in each if n >= 96] for split, each in whole.items()
    }

    write_hours(tmp_path / "log.csv", np.arange(100))
    features = SPEC["features"] | {"at": "timestamp"}
    cut = ids(
        build(tmp_path, by_hash | {"sources": [{"path": "log.csv", "window": "2d"}], "features": features})
    )
    assert cut["eval"] and sorted(cut["train"] + cut["eval"]) == span(52, 100)


def test_a_named_split_is_left_alone_and_a_row_without_a_time_is_rejected(tmp_path):
    write(tmp_path / "log.csv", id=[0, 1, 2], x=[1, 2, 3], day=["2026-03-01", None, "2026-03-02"])
    write(tmp_path / "held.csv", id=[3], x=[4])
    sources = [{"path": "log.csv"}, {"path": "held.csv", "split": "test"}]
    run = build(tmp_path, SPEC | {"sources": sources, "checks": {"max_rejected": 0.5}})
    assert (ids(run), run.summary["rows"]["rejected"]) == ({"train": [0], "eval": [2], "test": [3]}, 1)


def test_a_date_far_in_the_future_is_named(tmp_path):
    write(tmp_path / "data/a.csv", id=[0, 1], x=[1, 2], day=["2026-03-01", "2026-03-02"])
    write(tmp_path / "data/b.csv", id=[2], x=[3], day=["2062-03-03"])
    with pytest.raises(DataError, match="the newest, in data/b.csv, is of 2062-03-03"):
        build(tmp_path, SPEC)


def test_one_mistyped_year_does_not_empty_a_window(tmp_path):
    days = ["2026-03-01"] * 300 + ["2062-03-01"]
    write(tmp_path / "data/a.csv", id=range(301), x=range(301), day=days)
    sources = [{"path": "data", "window": "30d", "window_by": "day"}]
    with pytest.raises(DataError, match="only 1 of 301 rows.*data/a.csv, which is of 2062-03-01"):
        build(tmp_path, SPEC | {"sources": sources, "split": {"eval": 0}})


def test_one_date_ahead_does_not_become_the_eval_split(tmp_path):
    days = ["2026-03-01"] * 200 + ["2026-03-02"] * 200 + ["2026-03-04"]
    write(tmp_path / "data/a.csv", id=range(401), x=range(401), day=days)
    with pytest.raises(DataError, match="eval split holds only 1 row,.*data/a.csv, which is of 2026-03-04"):
        build(tmp_path, SPEC)


def test_a_new_file_with_wrong_dates_does_not_vanish_behind_the_window(tmp_path):
    write(tmp_path / "data/a.csv", id=[0, 1], x=[1, 2], day=["2026-03-01", "2026-03-02"])
    build(tmp_path, SPEC)
    write(tmp_path / "data/b.csv", id=[2], x=[3], day=["1970-01-01"])
    with listening() as notes:
        assert ids(build(tmp_path, SPEC)) == {"train": [0], "eval": [1], "test": []}
    assert notes == ["New, but wholly before the window: 'data/b.csv'."]
    write(tmp_path / "data/b.csv", id=[2, 3, 4], x=[3, 4, 5], day=["1970-01-01", None, None])
    with pytest.raises(DataError, match="data/b.csv: 2 of 3 rows cannot be read"):
        build(tmp_path, SPEC)
    lenient = build(tmp_path, SPEC | {"checks": {"max_rejected": 1, "drift": "warn"}})
    assert (ids(lenient)["train"], lenient.summary["rows"]["rejected"]) == ([0], 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"split": {"eval": "1d"}}, "needs `by`"),
        ({"split": {"by": "day"}}, "takes `eval`"),
        ({"split": {"by": "day", "eval": 0.1}}, "with its unit"),
        ({"sources": [{"path": "log.csv", "window": 30}]}, "with its unit"),
        ({"sources": [{"path": "log.csv", "window": "30d"}], "split": {}}, "needs `window_by`"),
        ({"sources": [{"path": "log.csv", "window": "30d", "window_by": "at"}]}, "the same column"),
        ({"sources": [{"path": "log.csv"}], "split": {"by": "dya", "eval": "1d"}}, "no column 'dya'"),
    ],
)
def test_an_unclear_time_setting_is_refused(tmp_path, changes, words):
    write(tmp_path / "log.csv", id=[0], x=[1], day=["2026-03-01"])
    with pytest.raises(SpecError, match=words):
        build(tmp_path, SPEC | changes)
