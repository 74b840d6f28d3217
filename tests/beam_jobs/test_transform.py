"""The real stages' statistics and shards, against stock tf.Transform analyzers and NumPy."""

from collections import Counter
from unittest import mock

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill import Dataset
from shardmill._beam_jobs import preprocessing
from shardmill.errors import DataError
from shardmill.features.fitted import FIRST_TOKEN_ID, MISSING_ID, UNSEEN_ID, Fitted, transform_folder
from tests.support.runs.building import build

ROWS = 600
FEATURES = {
    "x": "number",
    "unit": {"type": "number", "column": "x", "scale": "min_max"},
    "rank": {"type": "number", "column": "x", "scale": "quantiles"},
    "logged": {"type": "number", "column": "x", "log": True},
    "flat": "number",
    "flat_unit": {"type": "number", "column": "flat", "scale": "min_max"},
    "big": "number",
    "gappy": "number",
    "word": "category",
    "top": {"type": "category", "column": "word", "top_k": 25},
    "common": {"type": "category", "column": "word", "min_count": 4, "hash_buckets": 5},
    "odd": "category",
    "history": {"type": "number_list", "max_length": 2},
    "tags": "category_list",
    "when": {"type": "timestamp", "unit": "s"},
    "row": "keep",
}
ODD = ["line\nbreak", "line\nbreak", "line\nbreak", "\r", " ", "\r", "", None]
SPEC = {
    "sources": [{"path": "train-*.parquet", "split": "train"}, {"path": "eval.parquet", "split": "eval"}],
    "label": {"column": "y", "task": "multiclass", "weight": "w"},
    "features": FEATURES,
}


def make_table(rows, seed, shift):
    random = np.random.default_rng(seed)
    return pa.table(
        {
            "x": np.sort(random.normal(shift, 3, rows)).astype(np.float32),  # so partitions differ
            "flat": np.full(rows, 1.5 + shift),
            "big": 2**40 + np.arange(rows),
            "gappy": pa.array(([1, 2, 3, np.nan, None] * rows)[:rows], pa.float64()),
            "word": [f"{'wÉ'[n % 2]}{n + shift}" for n in random.geometric(0.05, rows)],
            "odd": (ODD * rows)[:rows],
            "history": [[float(n), 1.0, 7.0][: n % 4] for n in range(rows)],
            "tags": [["a", "b", "a"][: n % 4] for n in range(rows)],
            "when": (np.arange(rows) - 100) * 21_600,
            "row": np.arange(rows),
            "y": random.choice([2, 9, 10], rows),
            "w": random.integers(0, 5, rows) / 2,
        }
    )


TRAIN, EVAL = make_table(ROWS, 0, 0), make_table(40, 1, 20)


def shards_of(run, split="train"):
    (batch,) = Dataset.open(run.artifacts["materialize"].folder).batches(split, 10_000)
    return batch


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transform")
    for number, part in enumerate([TRAIN[:7], TRAIN[7:400], TRAIN[400:]]):
        pq.write_table(part, folder / f"train-{number}.parquet")
    pq.write_table(EVAL, folder / "eval.parquet")
    return build(folder, SPEC)


@pytest.fixture(scope="module")
def ours(run):
    return shards_of(run)


@pytest.fixture(scope="module")
def fitted(run):
    return Fitted.load(run.artifacts["analyze"].folder)


@pytest.fixture(scope="module")
def output(run):
    return tft.TFTransformOutput(str(transform_folder(run.artifacts["analyze"].folder)))


def stock_preprocessing_fn(inputs):
    x, word = inputs["x"], inputs["word"]
    statistics = [tft.mean(x), tf.sqrt(tft.var(x)), tft.min(x), tft.max(x)]
    quantiles = tf.reshape(tft.quantiles(x, 100, epsilon=0.0001), [-1])
    edges = tf.concat([statistics[2:3], quantiles, statistics[3:]], 0)
    return {
        "statistics": tf.zeros_like(x)[:, None] + tf.stack(statistics),
        "edges": tf.zeros_like(x)[:, None] + tf.ensure_shape(edges, [101]),
        "x": tft.scale_to_z_score(x),
        "unit": tft.scale_to_0_1(x),
        "rank": tft.apply_buckets_with_interpolation(x, edges[None]),
        "logged": tft.scale_to_z_score(tf.sign(x) * tf.math.log1p(tf.abs(x))),
        "flat": tft.scale_to_z_score(inputs["flat"]),
        "flat_unit": tft.scale_to_0_1(inputs["flat"]),
        "word": tft.compute_and_apply_vocabulary(word, vocab_filename="word"),
        "top": tft.compute_and_apply_vocabulary(word, top_k=25, vocab_filename="top"),
        "common": tft.compute_and_apply_vocabulary(
            word, frequency_threshold=4, num_oov_buckets=5, vocab_filename="common"
        ),
        "row": inputs["row"],
    }


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Stock analyzers' transformed train rows, and their output folder."""
    folder = tmp_path_factory.mktemp("stock")
    kinds = {"x": tf.float32, "flat": tf.float32, "word": tf.string, "row": tf.int64}
    metadata = tft.DatasetMetadata.from_feature_spec(
        {name: tf.io.FixedLenFeature([], kind) for name, kind in kinds.items()}
    )
    with beam.Pipeline(FnApiRunner()) as pipeline, tft_beam.Context(str(folder / "scratch")):
        raw = pipeline | beam.Create(TRAIN.select(list(kinds)).to_pylist())
        (rows, _), transform = (raw, metadata) | tft_beam.AnalyzeAndTransformDataset(stock_preprocessing_fn)
        transform | tft_beam.WriteTransformFn(str(folder / "output"))
        rows | beam.combiners.ToList() | beam.Map(save_rows, folder / "rows.npz")
    with np.load(folder / "rows.npz") as arrays:
        return dict(arrays), tft.TFTransformOutput(str(folder / "output"))


def save_rows(rows, path):
    rows = sorted(rows, key=lambda row: row["row"])
    np.savez(path, **{name: [row[name] for row in rows] for name in rows[0]})


def test_statistics_equal_stock_analyzers_and_numpy(fitted, stock):
    x, values = fitted.features["x"], TRAIN["x"].to_numpy().astype(float)
    found = [x.mean, x.std, x.low, x.high]
    np.testing.assert_allclose(found, stock[0]["statistics"][0], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(found, [values.mean(), values.std(), values.min(), values.max()], rtol=1e-12)


def test_quantiles_are_numpys_and_within_one_row_of_stock(fitted, stock):
    edges, values = fitted.features["rank"].boundaries, TRAIN["x"].to_numpy()
    assert edges == (values[0], *values[5::6])
    assert np.abs(np.searchsorted(values, edges) - np.searchsorted(values, stock[0]["edges"][0])).max() <= 1


@pytest.mark.parametrize("name", ["x", "unit", "logged", "flat", "flat_unit"])
def test_scaled_values_equal_stock(ours, stock, name):
    np.testing.assert_allclose(ours[name], stock[0][name], atol=1e-5)


def test_ranks_equal_stock_interpolation(ours, stock, fitted):
    edges = tf.constant([fitted.features["rank"].boundaries], tf.float32)
    expected = tft.apply_buckets_with_interpolation(tf.constant(TRAIN["x"].to_numpy()), edges)
    np.testing.assert_allclose(ours["rank"], expected, atol=1e-5)
    np.testing.assert_allclose(ours["rank"], stock[0]["rank"], atol=0.01)


@pytest.mark.parametrize("name", ["word", "top", "common"])
def test_vocabularies_and_ids_equal_stock(ours, output, stock, name):
    vocabulary = output.vocabulary_by_name(name)
    assert vocabulary == stock[1].vocabulary_by_name(name)
    assert output.vocabulary_size_by_name(name) == len(vocabulary)
    counts = Counter(word.encode() for word in TRAIN["word"].to_pylist())
    assert len({counts[token] for token in vocabulary}) < len(vocabulary), "the data should have ties"
    assert (len(vocabulary) == len(counts)) == (name == "word")
    ids = stock[0][name]
    np.testing.assert_array_equal(ours[name], np.where(ids < 0, UNSEEN_ID, ids + FIRST_TOKEN_ID))


def test_eval_rows_are_transformed_with_train_statistics(run, output):
    held_out, x = shards_of(run, "eval"), TRAIN["x"].to_numpy().astype(float)
    np.testing.assert_allclose(held_out["x"], (EVAL["x"].to_numpy() - x.mean()) / x.std(), rtol=1e-6)
    ids = {token.decode(): n for n, token in enumerate(output.vocabulary_by_name("word"), FIRST_TOKEN_ID)}
    assert ids.keys() == set(TRAIN["word"].to_pylist())
    assert held_out["word"].tolist() == [ids.get(word, UNSEEN_ID) for word in EVAL["word"].to_pylist()]
    assert UNSEEN_ID in held_out["word"]


def test_what_stock_would_lose_is_kept(ours, output):
    assert output.vocabulary_by_name("odd") == [b"line\nbreak", b"\r", b" "]
    assert ours["odd"][:8].tolist() == [2, 2, 2, 3, 4, 3, MISSING_ID, MISSING_ID]
    steps = np.arange(ROWS)
    np.testing.assert_allclose(ours["big"], (steps - steps.mean()) / steps.std(), atol=1e-6)


def test_missing_numbers_are_left_out_of_the_mean_and_scale_to_zero(ours, fitted):
    assert fitted.features["gappy"].mean == pytest.approx(2, abs=1e-12)
    np.testing.assert_allclose(ours["gappy"][:3], [-(1.5**0.5), 0, 1.5**0.5], atol=1e-6)
    assert ours["gappy"][3:5].tolist() == [0, 0]


def test_lists_are_padded_cut_and_masked(ours):
    values = np.concatenate(TRAIN["history"].to_pylist())
    one, two, three = (np.array([1, 2, 3]) - values.mean()) / values.std()
    np.testing.assert_allclose(ours["history"][:4], [[0, 0], [one, 0], [two, one], [three, one]], rtol=1e-6)
    assert ours["history_mask"][:4].tolist() == [[0, 0], [1, 0], [1, 1], [1, 1]]
    assert ours["tags"][:4].tolist() == [[0, 0, 0], [2, 0, 0], [2, 3, 0], [2, 3, 2]]
    assert ours["tags_mask"][:4].sum(axis=1).tolist() == [0, 1, 2, 3]


def test_a_timestamp_is_a_trend_and_three_cycles(ours):
    seconds = TRAIN["when"].to_numpy()
    angles = 2 * np.pi * seconds[:, None] / (86_400 * np.array([1, 7, 365.2425]))
    np.testing.assert_allclose(ours["when"][:, 0], (seconds - seconds.mean()) / seconds.std(), atol=1e-6)
    np.testing.assert_allclose(ours["when"][:, 1::2], np.sin(angles), atol=1e-6)
    np.testing.assert_allclose(ours["when"][:, 2::2], np.cos(angles), atol=1e-6)


def test_classes_weights_and_kept_columns(ours, fitted):
    assert fitted.label.classes == ("2", "9", "10")
    assert np.array([2, 9, 10])[ours["label"]].tolist() == TRAIN["y"].to_pylist()
    assert ours["weight"].tolist() == TRAIN["w"].to_pylist()
    assert ours["row"].tolist() == list(range(ROWS))


def test_row_shards_parse_with_stock_tensorflow_and_equal_the_blocks(run, ours, output):
    rows = build(run.spec.folder, SPEC | {"dataset": {"layout": "rows"}})
    files = sorted(map(str, rows.artifacts["materialize"].folder.glob("train/*.tfrecord")))
    (records,) = tf.data.TFRecordDataset(files).batch(10_000)
    feature_spec = output.transformed_feature_spec()
    assert feature_spec.keys() == ours.keys() - {"row", "row_missing"}
    parsed = tf.io.parse_example(records, feature_spec | {"row": tf.io.FixedLenFeature([], tf.int64)})
    for name, values in parsed.items():
        np.testing.assert_array_equal(values, ours[name], err_msg=name)
    for name, values in shards_of(rows).items():
        np.testing.assert_array_equal(values, ours[name], err_msg=name, strict=True)


def build_small(folder, table, **spec):
    """Only the shards are looked at, so the graph, which is the slow part, is not written."""
    pq.write_table(pa.table(table), folder / "data.parquet")
    with mock.patch.object(preprocessing, "write_transform"):
        return build(folder, {"sources": {"path": "data.parquet", "split": "train"}, **spec})


def test_zero_and_false_are_values(tmp_path):
    table = {"whole": [0, 0, 3, None], "real": [0.0, 0.0, 3.0, None], "flag": [False, False, True, None]}
    features = {name: {"type": "number", "scale": "none"} for name in table}
    features |= {f"{name}_id": {"type": "category", "column": name} for name in table}
    batch = shards_of(build_small(tmp_path, table, features=features))
    assert batch.keys() == features.keys()
    assert batch["whole"].tolist() == batch["real"].tolist() == [0, 0, 3, 1]
    assert batch["flag"].tolist() == pytest.approx([0, 0, 1, 1 / 3])
    assert [batch[f"{name}_id"].tolist() for name in table] == [[2, 2, 3, MISSING_ID]] * 3


@pytest.mark.parametrize(
    ("label", "cells", "expected"),
    [
        ({"task": "binary"}, [True, False, None, False], [1, 0, 0]),
        ({"positive": [">50K", ">50K."]}, [">50K", "<=50K", "", ">50K."], [1, 0, 1]),
        ({"above": 0}, [0.5, 0.0, None, -1.0], [1, 0, 0]),
        ({"task": "regression"}, [0.0, -2.5, np.nan, 1e6], [0, -2.5, 1e6]),
    ],
)
def test_each_kind_of_label_leaves_out_unlabelled_rows(tmp_path, label, cells, expected):
    table, features = {"x": [0, 1, 100, 2], "y": cells}, {"x": {"type": "number", "scale": "min_max"}}
    batch = shards_of(build_small(tmp_path, table, features=features, label={"column": "y", **label}))
    assert batch["label"].tolist() == expected
    assert batch["x"].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("column", ["y", "w"])
def test_a_label_or_weight_beyond_float32_is_refused(tmp_path, column):
    table = {"x": [1, 2], "y": [1.0, 2.0], "w": [1.0, 2.0], column: [1.0, 1e39]}
    label = {"column": "y", "task": "regression", "weight": "w"}
    with pytest.raises(DataError, match=rf"row 2, column '{column}' \('1e\+39'\)"):
        build_small(tmp_path, table, features={"x": "number"}, label=label)


def test_float16_halves_the_shards(tmp_path):
    table = {"x": np.random.default_rng(0).normal(size=(500, 64)).tolist()}
    sizes, values = [], []
    for dtype in ("float32", "float16"):
        run = build_small(
            tmp_path,
            table,
            features={"x": {"type": "number_list", "shape": [64]}},
            dataset={"float_dtype": dtype},
        )
        sizes.append(
            sum(path.stat().st_size for path in run.artifacts["materialize"].folder.rglob("*.tfrecord"))
        )
        values.append(shards_of(run)["x"])
    assert sizes[1] / sizes[0] == pytest.approx(0.5, abs=0.01)
    np.testing.assert_array_equal(values[1], values[0].astype(np.float16).astype(np.float32), strict=True)


def test_float16_refuses_what_would_overflow(tmp_path):
    features = {"x": {"type": "number", "scale": "none"}}
    with pytest.raises(DataError, match="x reaches 70000 .*float16.*float_dtype: float32"):
        build_small(tmp_path, {"x": [1, -70_000]}, features=features, dataset={"float_dtype": "float16"})
