"""Profiles against exact answers, however their rows were cut and added up."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from shardmill.checks import distances
from shardmill.checks.profiles import (
    POINTS,
    RANK_ERROR,
    TOKENS,
    ColumnProfile,
    ProfileSum,
    describe_rows,
    profile_of,
    read_profile,
    write_profile,
)
from shardmill.reading.cells import Habits
from shardmill.reading.fields import Field
from shardmill.reading.tokens import to_tokens
from shardmill.store.artifacts import open_artifact
from tests.support.runs.checking import Nights


def described(values, kind="number", chunks=1):
    total = ProfileSum()
    for chunk in np.array_split(values, chunks):
        cells = to_tokens(pa.array(chunk), Habits()) if kind == "token" else pa.array(chunk, pa.float64())
        total.add(describe_rows(pa.record_batch({"x": cells}), [Field("x", "x", kind)], {}))
    return total.total()["x"]


@pytest.mark.parametrize("chunks", [1, 70])
def test_the_distance_of_numbers_is_that_of_kolmogorov_and_smirnov(chunks):
    rng = np.random.default_rng(0)
    for old, new in [
        (rng.normal(1e9, 1, 50_000), rng.normal(1e9 + 0.5, 1, 9000)),
        (np.sort(rng.lognormal(0, 4, 50_000)), rng.lognormal(0, 2, 9000)),
        (rng.poisson(1, 50_000), rng.poisson(2, 9000)),
        (rng.random(50_000) * (rng.random(50_000) < 0.3), rng.random(9000) * (rng.random(9000) < 0.2)),
    ]:
        change = distances.distribution(described(old, chunks=chunks), described(new, chunks=chunks))
        assert change.size == pytest.approx(
            stats.ks_2samp(old, new, method="asymp").statistic, abs=RANK_ERROR
        )


def test_a_thousand_small_additions_are_not_lost():
    rng = np.random.default_rng(0)
    parts = [rng.normal(0, 1, 50_000), *(rng.normal(night / 100, 1, 50) for night in range(1000))]
    column = described(parts[0])
    for part in parts[1:]:
        column = ColumnProfile.merged([column, described(part)])
    values, numbers = np.sort(np.concatenate(parts)), column.numbers
    assert len(numbers.points) <= POINTS and (numbers.low, numbers.high) == (values[0], values[-1])
    assert np.abs(numbers.share_up_to(values) - np.linspace(0, 1, len(values))).max() < 2 * RANK_ERROR


@pytest.mark.parametrize("chunks", [1, 40])
def test_token_counts_are_bounded_and_within_their_slack(chunks):
    values = np.random.default_rng(0).zipf(1.2, 200_000)
    tokens = described(values, "token", chunks).tokens
    listed = dict(zip(tokens.tokens.to_pylist(), tokens.counts, strict=True))
    assert TOKENS / 2 < len(listed) <= TOKENS and tokens.slack < len(values) / 500
    for value, count in Counter(values.tolist()).items():
        assert 0 <= count - listed.get(str(value).encode(), 0) <= tokens.slack


@pytest.mark.parametrize("rows", [500, 50_000])
def test_the_predicted_share_of_unseen_values_comes_true(rows):
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(10):
        tokens = described(rng.zipf(1.3, rows), "token").tokens
        unseen = np.mean([str(each).encode() not in tokens.shares for each in rng.zipf(1.3, 5000)])
        errors.append(tokens.novelty - unseen)
    assert np.mean(errors) == pytest.approx(0, abs=0.02)


def test_a_profile_is_read_as_it_was_written(tmp_path):
    profile = {
        "numbers": described(np.array([3, np.nan, -1e150, 3])),
        "empty": described(np.array([np.nan])),
        "tokens": described(np.array(["b", "", "a" * 999, "b"]), "token"),
        "unique": described(np.arange(2000), "token"),
    }
    write_profile(tmp_path / "p", profile)
    found = read_profile(tmp_path / "p")
    assert [(each.rows, each.missing) for each in found.values()] == [(4, 1), (1, 1), (4, 1), (2000, 0)]
    numbers = found["numbers"].numbers
    assert (numbers.points.tolist(), numbers.counts.tolist()) == ([-1e150, 3], [1, 2])
    assert found["tokens"].tokens.shares == {b"b": 2 / 3, b"a" * 200: 1 / 3}
    assert found["unique"].tokens.novelty == 1


def test_a_file_in_pieces_has_one_profile_of_all_splits(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.sources.csv.source.PIECE_BYTES", 2000)
    Nights(tmp_path, {"x": "number"}, split={"eval": 0.3, "test": 0.3}).add({"x": np.arange(3000)}, "a.csv")
    (path,) = tmp_path.glob(".shardmill/ingest/*/*.profile")
    artifact = open_artifact(path.parent)
    column = profile_of(artifact)["x"]
    assert len(artifact.info["chunks"]) > 10 and not artifact.damage(checksums=True)
    assert (column.rows, column.numbers.low, column.numbers.high) == (3000, 0, 2999)
    assert column.numbers.moments.mean == pytest.approx(1499.5)
