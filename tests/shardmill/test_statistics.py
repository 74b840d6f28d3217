"""Partial statistics, merged, against NumPy and plain counting."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import limits, statistics
from shardmill.errors import DataError
from shardmill.features.fitted import read_vocabulary
from shardmill.features.fitting import fit_features
from shardmill.labels.registry import fit_label
from shardmill.reading.cells import Habits
from shardmill.reading.tokens import to_tokens
from shardmill.spec.label import LabelSpec
from shardmill.spec.load import make_spec
from shardmill.statistics import Moments, TokenCounter, read_partials, summarize, write_partials


def fit(folder, feature, chunks):
    spec = make_spec({"name": "a", "sources": {"path": "a.csv"}, "features": {"x": feature}}, folder)
    paths = [folder / f"{number}.arrow" for number in range(len(chunks))]
    for path, chunk in zip(paths, chunks, strict=True):
        write_partials(path, {"x": summarize(pa.array(chunk))})
    return fit_features(spec.features, paths, folder, folder / "scratch")["x"]


def ranked(counts):
    return sorted(counts.items(), key=lambda item: (item[1], item[0]), reverse=True)


@given(
    chunks=st.lists(st.lists(st.floats(-1e6, 1e6) | st.just(np.nan), max_size=8), min_size=1, max_size=5),
    log=st.booleans(),
)
def test_moments_do_not_depend_on_how_rows_are_chunked(tmp_path_factory, chunks, log):
    chunks = [np.array(chunk) for chunk in [*chunks, [0.0]]]
    options = {"type": "number", "log": log, "scale": "none"}  # which never leaves an outlier out
    fitted = fit(tmp_path_factory.mktemp("moments"), options, chunks)
    values = np.concatenate(chunks)
    values = np.sign(values) * np.log1p(np.abs(values)) if log else values
    expected = [statistic(values) for statistic in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    assert [fitted.mean, fitted.std, fitted.low, fitted.high] == pytest.approx(expected, rel=1e-9, abs=1e-9)


def test_counts_are_summarized_to_the_same_bits_as_other_numbers(monkeypatch):
    rng = np.random.default_rng(0)
    column = pa.array(rng.geometric(0.02, 20_000).astype(float), mask=rng.random(20_000) < 0.1)
    by_codes = summarize(column)
    monkeypatch.setattr(statistics, "coded", lambda numbers: numbers)
    np.testing.assert_equal(summarize(column), by_codes)


@pytest.mark.parametrize(
    ("column", "items", "counts"),
    [
        (to_tokens(pa.array(["b", None, "a", "b"]), Habits()), [b"b", b"a"], [2, 1]),
        (to_tokens(pa.nulls(3), Habits()), [], []),
        (pa.array([], pa.dictionary(pa.int8(), pa.large_binary())), [], []),
        (pa.array([[0.1, -2.0], [np.nan]]), [-2.0, 0.1], [1, 1]),
        (pa.array([np.nan]), [], []),
    ],
)
def test_partials_come_back_as_they_were_written(tmp_path, column, items, counts):
    written = summarize(column)
    write_partials(tmp_path / "partials", {"other": summarize(pa.array([7.0])), "x": written})
    ((_, read),) = read_partials(tmp_path / "partials", ["x"])
    assert (read.summary, read.items.tolist(), read.counts.tolist()) == (written.summary, items, counts)


def test_a_small_spread_far_from_zero_is_kept(tmp_path):
    fitted = fit(tmp_path, "number", np.split(1e15 + np.arange(0.0, 18, 2), 3))
    assert (fitted.mean, fitted.std) == (1e15 + 8, pytest.approx(np.arange(0, 18, 2).std()))


def test_a_constant_column_has_exactly_no_spread(tmp_path):
    fitted = fit(tmp_path, "number", [np.full(size, 0.1) for size in (3, 7, 1000)])
    assert (fitted.mean, fitted.std) == (0.1, 0.0)


def test_quantiles_of_small_chunks_are_exact(tmp_path):
    values = np.random.default_rng(0).integers(0, 300, 2000).astype(float)
    fitted = fit(tmp_path, {"type": "number", "scale": "quantiles"}, np.split(values, [5, 1000]))
    assert fitted.boundaries == (values.min(), *np.sort(values)[19::20])


@pytest.mark.parametrize("arrange", [np.sort, np.asarray])
def test_quantiles_of_many_large_chunks_are_within_a_thousandth_in_rank(tmp_path, arrange):
    values = arrange(np.random.default_rng(0).lognormal(size=600 * 1500))
    fitted = fit(tmp_path, {"type": "number", "scale": "quantiles"}, np.split(values, 600))
    ranks = np.searchsorted(np.sort(values), fitted.boundaries) / len(values)
    np.testing.assert_allclose(ranks, np.linspace(0, 1, 101), atol=0.001)


# Counts are summed in another way once any token is too long for an exact key.
_TOKENS = st.text("ab\né\0", max_size=2) | st.sampled_from(["1234567", "12345678", "1234567\1", "123456789"])


@given(
    chunks=st.lists(st.lists(st.none() | _TOKENS, max_size=20), min_size=1, max_size=4),
    top_k=st.none() | st.integers(1, 5),
    min_count=st.none() | st.integers(1, 4),
)
def test_vocabularies_are_by_count_and_then_by_reverse_bytes(tmp_path_factory, chunks, top_k, min_count):
    folder = tmp_path_factory.mktemp("vocabulary")
    typed = [to_tokens(pa.array(chunk, pa.string()), Habits()) for chunk in chunks]
    fitted = fit(folder, {"type": "category", "top_k": top_k, "min_count": min_count}, typed)
    counts = Counter(token.encode() for chunk in chunks for token in chunk if token)
    expected = [token for token, count in ranked(counts) if count >= (min_count or 1)][:top_k]
    assert read_vocabulary(folder, "x").to_pylist() == expected
    assert fitted.vocabulary_size == len(expected)


@pytest.mark.parametrize(("top_k", "min_count"), [(None, None), (50, None), (None, 3)])
def test_counts_spill_to_files_and_stay_exact(tmp_path, monkeypatch, top_k, min_count):
    monkeypatch.setattr(statistics, "_SPILL_BUCKETS", 8)
    counter, expected = TokenCounter(tmp_path / "spill", capacity=100), Counter()
    for chunk in np.random.default_rng(0).zipf(1.1, (20, 300)):
        counts = Counter(b"%d" % number for number in chunk)
        expected += counts
        tokens = pa.array(counts.keys(), pa.large_binary())
        counter.add(tokens, np.array([*counts.values()]))
    assert any((tmp_path / "spill").iterdir())
    found = [(row["token"], row["count"]) for row in counter.vocabulary("x", top_k, min_count).to_pylist()]
    assert found == [item for item in ranked(expected) if item[1] >= (min_count or 1)][:top_k]
    assert any(path.is_dir() for path in (tmp_path / "spill").iterdir()), "no file had to spill in its turn"


def test_too_large_a_vocabulary_asks_for_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "VOCABULARY_TOKENS", 2)
    with pytest.raises(DataError, match=r"features\.x has more than 2 .*`top_k`"):
        fit(tmp_path, "category", [to_tokens(pa.array(["a", "b", "c"]), Habits())])


def test_lists_are_as_long_as_the_longest_unless_that_is_huge(tmp_path):
    fitted = fit(tmp_path, "number_list", [pa.array([[1.0], []]), pa.array([[2.0, np.nan, 6.0]])])
    assert (fitted.shape, fitted.mean) == ((3,), 3.0)
    with pytest.raises(DataError, match="5,000 values.*`max_length`"):
        fit(tmp_path, "number_list", [pa.array([[1.0] * 5000])])


def label_of(values, **options):
    return fit_label(LabelSpec(column="y", **options), {"train": dict.fromkeys(values, 1)}, Moments())


@pytest.mark.parametrize(
    "classes", [("-1", "2", "9", "10"), ("10", "9", "Z", "a"), ("1", "10", "2", "nan"), ("false", "true")]
)
def test_classes_sort_as_numbers_only_if_all_are(classes):
    assert label_of(classes[::-1], task="multiclass").classes == classes


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ("a", {"task": "binary"}, "'a' in every row"),
        ("abc", {"task": "binary"}, "`task: multiclass`"),
        ("ab", {"positive": "c"}, "no row has 'c' in 'y'. Its values are 'a', 'b'"),
    ],
)
def test_a_label_that_does_not_fit_its_task_is_refused(values, options, message):
    with pytest.raises(DataError, match=message):
        label_of(values, **options)
