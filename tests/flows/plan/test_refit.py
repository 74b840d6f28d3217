"""When the transform is kept, and what a night then costs."""

import importlib.util
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill._flows.cli import upkeep
from shardmill._flows.plan import keys
from shardmill.errors import DataError
from shardmill.features.fitted import Fitted
from shardmill.spec.load import parse_yaml
from tests.support import ROOT
from tests.support.runs import building
from tests.support.runs.building import status
from tests.support.runs.canned import canned
from tests.support.runs.commands import write_part

build = partial(building.build, execute=canned)

SPEC = {
    "sources": [{"path": "data"}],
    "label": {"column": "bought", "task": "multiclass"},
    "features": {"price": "number", "city": "category"},
}


def refit(policy, **changes):
    return SPEC | {"transform": {"refit": policy}, **changes}


def ran(run):
    return {stage: each.counts.get("partitions_ran", True) for stage, each in run.results.items() if each.ran}


def mean_price(run):
    return Fitted.load(run.artifacts["analyze"].folder).features["price"].mean


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refit")
    for part in range(3):
        write_part(folder / f"data/{part}.csv", part)
    build(folder, SPEC)
    return folder


@pytest.fixture
def folder(yesterday, tmp_path):
    folder = Path(shutil.copytree(yesterday, tmp_path / "project"))
    write_part(folder / "data/3.csv", 3)
    return folder


def test_a_17th_file_of_clicks_costs_one_partition_and_leaves_the_old_shards(tmp_path):
    found = importlib.util.spec_from_file_location("clicks", ROOT / "benchmarks/workloads/clicks.py")
    found.loader.exec_module(clicks := importlib.util.module_from_spec(found))
    clicks.main(16 * 500, 16, tmp_path)
    spec = parse_yaml((tmp_path / "parquet.yaml").read_text(), "spec") | {"transform": {"refit": "never"}}

    def shards(run):
        paths = sorted(Path(run.summary["dataset"]).glob("train/*.tfrecord"))
        return [(path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes()) for path in paths]

    old = shards(build(tmp_path, spec))
    clicks.write_part(500, 16, tmp_path)
    run = build(tmp_path, spec)
    assert ran(run) == {"ingest": 1, "validate": True, "materialize": 1}
    assert (len(old), shards(run)[:-1]) == (16, old)
    assert shardmill.Dataset.open(run.summary["dataset"]).num_rows() == 17 * 500
    assert ran(build(tmp_path, spec)) == {}


@pytest.mark.parametrize("policy", ["never", "on_drift"])
def test_like_data_keeps_the_transform_through_gc(folder, policy):
    run = build(folder, refit(policy))
    assert ran(run) == {"ingest": 1, "validate": True, "materialize": 1}
    upkeep.collect_garbage(run.spec, 1, dry_run=False)
    assert ran(build(folder, refit(policy))) == {}
    write_part(folder / "data/4.csv", 4)
    if policy == "never":
        assert status(run.spec)["stages"]["analyze"]["status"] == "cached"
    assert ran(build(folder, refit(policy))) == {"ingest": 1, "validate": True, "materialize": 1}


def test_always_merges_the_cached_partials_to_the_statistics_of_a_cold_run(folder):
    run = build(folder, SPEC)
    assert ran(run) == {"ingest": 1, "validate": True, "analyze": True, "materialize": 4}
    assert mean_price(run) == mean_price(build(folder, SPEC | {"store": "cold"}))


def test_accepted_drift_refits_once_and_stays_accepted(folder):
    prices = np.random.default_rng(0).normal(5000, 1000, 600)
    lines = (folder / "data/3.csv").read_text().splitlines()
    rows = [f"{price:.2f},{line.partition(',')[2]}" for price, line in zip(prices, lines[1:], strict=True)]
    (folder / "data/3.csv").write_text("\n".join([lines[0], *rows]))
    with pytest.raises(DataError, match="price"):
        build(folder, refit("on_drift"))
    accepted = build(folder, refit("on_drift", checks={"drift": "warn"}))
    assert ran(accepted)["materialize"] == 4 and mean_price(accepted) > 1000
    assert ran(build(folder, refit("on_drift"))) == {"validate": True}
    assert ran(build(folder, refit("on_drift"))) == {}


def test_removing_refused_data_returns_to_the_accepted_build(folder):
    build(folder, refit("never"))
    (folder / "data/4.csv").write_text("price,city,bought\n" + ",Oslo,no\n,Lima,yes\n,Pune,no\n" * 200)
    with pytest.raises(DataError, match="price"):
        build(folder, refit("never"))
    (folder / "data/4.csv").unlink()
    assert ran(build(folder, refit("never"))) == {}


def test_a_trial_of_other_settings_does_not_cost_the_kept_transform(folder):
    kept = build(folder, refit("never")).summary["transform"]
    build(folder, refit("never", features=SPEC["features"] | {"price": {"type": "number", "log": True}}))
    again = build(folder, refit("never"))
    assert (again.summary["transform"], ran(again)) == (kept, {})


def test_a_new_class_is_never_stored_as_an_old_one(folder):
    with (folder / "data/3.csv").open("a") as file:
        file.write('50,"Oslo","maybe"\n')
    quiet = {"checks": {"drift": "warn"}}
    with pytest.raises(DataError, match="new class, 'maybe'.*--force analyze"):
        build(folder, refit("never", **quiet))
    run = build(folder, refit("on_drift", **quiet))
    assert Fitted.load(run.artifacts["analyze"].folder).label.classes == ("maybe", "no", "yes")


def test_forcing_or_a_changed_feature_refits_even_under_never(folder):
    kept = mean_price(build(folder, refit("never")))
    forced = mean_price(build(folder, refit("never"), force="analyze"))
    assert forced != kept and mean_price(build(folder, refit("never"))) == forced
    for path in folder.glob("data/*.csv"):
        header, *lines = path.read_text().splitlines()
        path.write_text("\n".join([f"{header},tax", *(f"{line},7" for line in lines)]))
    features = SPEC["features"] | {"price": {"type": "number", "column": "tax"}}
    assert mean_price(build(folder, refit("never", features=features, checks={"drift": "warn"}))) == 7


@pytest.mark.parametrize("policy", ["never", "on_drift"])
@pytest.mark.parametrize(
    ("cells", "before", "after", "mean"),
    [
        (["10", "20", "-1", "-1"], {}, {"missing": ["-1"]}, 15),
        (["10", "20", "-1", "-1"], {"missing": ["-1"]}, {}, 7),
        (["1.000", "3.000"], {"decimal": "."}, {"decimal": ","}, 2000),
    ],
)
def test_reading_a_source_another_way_refits(tmp_path, policy, cells, before, after, mean):
    (tmp_path / "a.csv").write_text("price;city\n" + "".join(f"{cell};Oslo\n" for cell in cells))
    spec = {"features": {"price": "number"}, "transform": {"refit": policy}, "checks": {"drift": "off"}}
    runs = [
        build(tmp_path, spec | {"sources": [{"path": "a.csv", "split": "train", **options}]})
        for options in (before, after)
    ]
    assert mean_price(runs[0]) != mean_price(runs[1]) == mean


def test_only_a_source_that_is_read_another_way_refits_among_several(tmp_path):
    for name, price in (("a", 10), ("b", 20), ("c", -1)):
        (tmp_path / f"{name}.csv").write_text(f"price,city\n{price},Oslo\n")

    def mean_of(**options):
        sources = [{"path": f"{name}.csv", "split": "train", **each} for name, each in options.items()]
        policy = {"transform": {"refit": "never"}, "checks": {"drift": "off"}}
        return mean_price(build(tmp_path, {"sources": sources, "features": {"price": "number"}, **policy}))

    marked = {"missing": ["-1"]}
    assert mean_of(a=marked) == mean_of(a=marked, b=marked) == 10
    assert mean_of(a=marked, b=marked, c={}) == pytest.approx(29 / 3)
    assert mean_of(a=marked, b=marked, c={"missing": ["-1", "?"]}) == 15


@pytest.mark.parametrize(
    ("before", "after", "mean"),
    [
        ({"missing": ["-1"]}, {"missing": ["-1"]}, 10),
        ({}, {"missing": ["-1"]}, 20),
        ({"missing": ["-1"]}, {}, 13),
    ],
)
def test_a_baseline_that_ignored_the_options_is_kept_only_if_they_are_the_same(
    tmp_path, monkeypatch, before, after, mean
):
    def night(options):
        sources = [{"path": "*.csv", "split": "train", **options}]
        policy = {"transform": {"refit": "never"}, "checks": {"drift": "off"}}
        keys.code.cache_clear()
        return mean_price(build(tmp_path, {"sources": sources, "features": {"price": "number"}, **policy}))

    (tmp_path / "a.csv").write_text("price,city\n10,Oslo\n-1,Oslo\n")
    with monkeypatch.context() as older:
        older.setitem(keys.VERSIONS, "ingest", 3)
        older.setattr(keys, "cell_options", lambda spec: [])
        night(before)
    (tmp_path / "b.csv").write_text("price,city\n30,Oslo\n")
    assert night(after) == night(after) == pytest.approx(mean)
