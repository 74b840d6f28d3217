"""Both layouts and both readers, on datasets written without the pipeline."""

import json
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import shardmill
from shardmill import Dataset, ShardmillError
from shardmill.dataset import order, stream
from shardmill.dataset.columns import Column, narrowest
from shardmill.dataset.shards import INDEX, MANIFEST
from tests.support.data.datasets import LAYOUTS, ROW, joined, numbered, row_numbers, write_dataset

LABEL = Column(name="label", role="label", dtype="int32", stored="uint8")
WEIGHT = Column.plain("weight", "weight", "float32")
TAGS = Column(name="tags", role="id", dtype="int32", stored="uint16", shape=(3,), ids=400)
WORDS = Column(name="words", role="id", dtype="int64", stored="int64", shape=(2,), sparse=True)
EVERY_KIND = [
    Column.plain("x", "number", "float32"),
    Column(name="small", role="id", dtype="int32", stored="uint8", ids=256),
    Column.plain("y", "number", "float32"),
    Column.plain("grid", "number", "float32", (2, 3)),
    TAGS,
    Column.mask_of(TAGS),
    WORDS,
    Column.mask_of(WORDS),
    LABEL,
    WEIGHT,
    Column.plain("exact", "keep", "float64"),
    Column.plain("serial", "keep", "int64"),
    Column.plain("flag", "keep", "bool"),
    Column.plain("name", "keep", "text"),
    Column.plain("blob", "keep", "bytes"),
]


def as_bytes(array):
    return [value.encode() if isinstance(value, str) else value for value in array.tolist()]


@pytest.fixture(scope="module", params=LAYOUTS)
def data(request, tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("numbered"), 103, layout=request.param)


@pytest.fixture
def small_windows(monkeypatch):
    """Makes 103 rows cross the window and run boundaries that otherwise take millions."""
    monkeypatch.setattr(order, "_WINDOW_BLOCKS", 3)
    monkeypatch.setattr(stream, "_RUN_BYTES", 600)


@st.composite
def every_kind(draw):
    rows, values = draw(st.integers(1, 12)), {}
    for column in EVERY_KIND:
        if column.is_string:
            cell = st.text().map(str.encode) if column.dtype == "text" else st.binary()
            values[column.name] = np.array(draw(st.lists(cell, min_size=rows, max_size=rows)), object)
        else:
            values[column.name] = draw(arrays.arrays(column.stored, (rows, *column.shape)))
    return padded(values)


def padded(values):
    """Make the sparse column's mask a prefix of each row, with zeros after it."""
    mask = np.arange(2) < values["words_mask"].sum(axis=1, keepdims=True)
    return {**values, "words": values["words"] * mask, "words_mask": mask}


def extremes(column, rows):
    """Return a column that holds the most awkward values of its type, in a seeded order."""
    if column.is_string:
        texts = [each.encode() for each in ("", "a", "\0", "a\0", "\r\n", "é漢😀", "x" * 300)]
        choices = np.array(texts if column.dtype == "text" else [*texts, b"\xff", b"\x80\0"], object)
    elif column.stored.startswith("float"):
        ends = np.finfo(column.stored)
        numbers = [0, -0.0, 0.1, np.nan, np.inf, -np.inf, ends.min, ends.max, ends.smallest_subnormal]
        choices = np.array(numbers, column.stored)
    elif column.stored == "bool":
        choices = np.array([False, True])
    else:
        ends = np.iinfo(column.stored)
        choices = np.array([ends.min, 0, 1, 127, 128, ends.max - 1, ends.max], column.stored)
    random = np.random.default_rng(list(column.name.encode()))
    return random.permuted(np.resize(choices, (rows, *column.shape)))


def as_tensors(data, batch_size):
    batches = shardmill.input_fn(data, "train", batch_size, keep=True)
    return joined({**features, "label": label, "weight": weight} for features, label, weight in batches)


def assert_same(read, written):
    for column in EVERY_KIND:
        if column.is_string:
            assert as_bytes(read[column.name]) == written[column.name].tolist()
        else:
            expected = written[column.name].astype(column.dtype)
            np.testing.assert_array_equal(read[column.name], expected, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=10)
@given(values=every_kind(), batch_size=st.integers(1, 7))
def test_every_kind_of_column_comes_back_from_both_readers(tmp_path_factory, layout, values, batch_size):
    data = write_dataset(tmp_path_factory.mktemp("kinds"), EVERY_KIND, values, layout)
    read = joined(data.batches("train", batch_size))
    assert list(read) == [column.name for column in EVERY_KIND]
    assert {type(value) for value in read["name"]} == {str}
    assert_same(read, values)
    assert_same(as_tensors(data, batch_size), values)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "batch_size"), [(1, 1), (23, 7)])
def test_extreme_values_of_every_kind_come_back_from_both_readers(tmp_path, layout, rows, batch_size):
    values = padded({column.name: extremes(column, rows) for column in EVERY_KIND})
    data = write_dataset(tmp_path, EVERY_KIND, values, layout)
    assert_same(as_tensors(data, batch_size), values)
    assert_same(joined(data.batches("train", batch_size)), values)


def test_blocks_are_tfrecords_of_examples_that_stock_tensorflow_reads(tmp_path):
    columns = [Column.plain("a", "number", "float32"), Column.plain("b", "number", "float32"), LABEL]
    values = {"a": np.arange(6.0), "b": -np.arange(6.0), "label": np.arange(6) % 2}
    write_dataset(tmp_path, columns, values, shards=1)
    records = list(tf.data.TFRecordDataset(str(tmp_path / "train-0.tfrecord")))
    features = dict.fromkeys(["float32/float32", "int32/uint8"], tf.io.FixedLenFeature((), tf.string))
    last = tf.io.parse_single_example(records[1], features)
    assert tf.io.decode_raw(last["float32/float32"], tf.float32).numpy().tolist() == [4, 5, -4, -5]
    assert tf.io.decode_raw(last["int32/uint8"], tf.uint8).numpy().tolist() == [0, 1]
    assert set(tf.train.Example.FromString(records[0].numpy()).features.feature) == set(features)
    index = np.fromfile(tmp_path / "train-0.index", INDEX)
    assert index["rows"].tolist() == [4, 2]
    assert index["bytes"].tolist() == [len(record.numpy()) + 16 for record in records]


def test_103_rows_at_batch_10_are_11_steps_with_each_row_once(data):
    assert (data.num_rows("train"), data.steps("train", batch_size=10)) == (103, 11)
    for shuffle in (False, True):
        batches = row_numbers(data.batches("train", 10, shuffle=shuffle))
        assert [len(batch) for batch in batches] == [10] * 10 + [3]
        rows = np.concatenate(batches).tolist()
        assert sorted(rows) == list(range(103))
        assert (rows != sorted(rows)) == shuffle


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "seed": 3, "epochs": 2, "start_step": 4}, {"worker": 4, "workers": 5}],
)
def test_input_fn_has_the_order_of_batches_and_a_known_length(data, options):
    expected = row_numbers(data.batches("train", 10, **options))
    batches = shardmill.input_fn(data, "train", 10, **options)
    assert len(batches) == len(expected)
    assert row_numbers(batches) == row_numbers(batches) == expected


def test_input_fn_repeats_for_ever(data):
    batches = shardmill.input_fn(data, "train", 10, shuffle=True, epochs=None)
    assert batches.cardinality() == tf.data.INFINITE_CARDINALITY
    assert row_numbers(batches.take(33)) == row_numbers(data.batches("train", 10, shuffle=True, epochs=3))


@pytest.mark.parametrize("targets", [[], [LABEL], [LABEL, WEIGHT]])
@pytest.mark.parametrize("keep", [False, True])
def test_elements_are_features_then_label_then_weight(tmp_path, targets, keep):
    columns = [ROW, TAGS, *targets, Column.plain("serial", "keep", "int64")]
    write_dataset(tmp_path, columns, {each.name: np.ones((5, *each.shape)) for each in columns})
    features = {"row": tf.TensorSpec([None], tf.int64), "tags": tf.TensorSpec([None, 3], tf.int32)}
    features |= {"serial": tf.TensorSpec([None], tf.int64)} if keep else {}
    rest = [tf.TensorSpec([None], each.dtype) for each in targets]
    assert shardmill.input_fn(tmp_path, keep=keep).element_spec == ((features, *rest) if rest else features)


def test_the_shuffle_depends_on_epoch_and_seed_and_nothing_else(data):
    first, second = row_numbers(data.batches("train", 103, shuffle=True, epochs=2))
    assert first != second
    assert row_numbers(data.batches("train", 103, shuffle=True)) == [first]
    assert row_numbers(data.batches("train", 103, shuffle=True, seed=1))[0] not in (first, second)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("lanes", [1, 5])
def test_start_step_gives_the_rest_of_the_same_batches(data, lanes):
    options = {"shuffle": True, "epochs": 2, "lanes": lanes}
    whole = row_numbers(data.batches("train", 10, **options))
    for step in range(25):
        assert row_numbers(data.batches("train", 10, start_step=step, **options)) == whole[step:]


@pytest.mark.usefixtures("small_windows")
def test_start_step_does_not_read_what_it_skips(tmp_path):
    data = numbered(tmp_path, 103)
    (tmp_path / "train-0.tfrecord").write_bytes(b"")
    assert row_numbers(data.batches("train", 10, start_step=10)) == [[100, 101, 102]]


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("rows", [0, 1, 5, 12, 13, 103])
@pytest.mark.parametrize("shuffle", [False, True])
def test_any_number_of_workers_gives_the_same_global_batches(tmp_path, rows, shuffle):
    data = numbered(tmp_path, rows)
    options = {"shuffle": shuffle, "epochs": 2, "lanes": 6}
    alone = row_numbers(data.batches("train", 12, **options))
    assert len(alone) == 2 * data.steps("train", 12)
    assert sorted(row for batch in alone for row in batch) == sorted(2 * list(range(rows)))
    for workers in (2, 3, 6):
        parts = [
            row_numbers(data.batches("train", 12, worker=n, workers=workers, **options))
            for n in range(workers)
        ]
        assert [np.concatenate(step).tolist() for step in zip(*parts, strict=True)] == alone


def test_an_empty_split_has_no_batches_and_cannot_repeat(data):
    assert list(data.batches("eval")) == list(shardmill.input_fn(data, "eval")) == []
    with pytest.raises(ShardmillError, match="eval split has no rows"):
        data.batches("eval", epochs=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "evl"}, "no split 'evl'. Did you mean 'eval'"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1, not 0"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"worker": 2, "workers": 2}, "worker must be below workers"),
        ({"workers": 2, "lanes": 3}, r"workers \(2\) must divide lanes \(3\)"),
        ({"workers": 3}, r"lanes \(3\) must divide batch_size \(1024\)"),
    ],
)
def test_bad_arguments_fail_at_the_call(data, options, message):
    with pytest.raises(ValueError, match=message):
        data.batches(**options)
    with pytest.raises(ValueError, match=message):
        shardmill.input_fn(data, **options)


DAMAGE = {
    "flipped byte": ("tfrecord", lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:]),
    "short shard": ("tfrecord", lambda data: data[:-1]),
    "short index": ("index", lambda data: data[:-5]),
    "wrong offset": ("index", lambda data: data[:7] + b"\xff" + data[8:]),
    "wrong length": ("index", lambda data: data[:14] + b"\xff" + data[15:]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_names_the_file_and_the_fix(tmp_path, layout, damage):
    data = numbered(tmp_path, 103, layout=layout)
    suffix, change = DAMAGE[damage]
    path = tmp_path / f"train-1.{suffix}"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ShardmillError, match=f"{path.name} .* `--force materialize`"):
        list(data.batches())
    with pytest.raises((ShardmillError, tf.errors.OpError), match=f"{path.name} .* `--force materialize`"):
        list(shardmill.input_fn(data))


def test_a_missing_shard_is_named(tmp_path):
    data = numbered(tmp_path, 103)
    (tmp_path / "train-2.tfrecord").unlink()
    with pytest.raises(ShardmillError, match=r"train-2\.tfrecord .*missing"):
        data.batches()


def test_only_finished_datasets_of_a_known_version_open(tmp_path):
    with pytest.raises(ShardmillError, match="not a finished Shardmill dataset"):
        Dataset.open(tmp_path)
    (tmp_path / MANIFEST).write_text(json.dumps({"splits": {"train": 3}}))
    with pytest.raises(ShardmillError, match="not a finished Shardmill dataset"):
        Dataset.open(tmp_path)
    (tmp_path / MANIFEST).write_text(json.dumps({"version": 99, "splits": {}}))
    with pytest.raises(ShardmillError, match="format 99.*Upgrade"):
        Dataset.open(tmp_path)


def test_a_spec_that_has_not_run_says_what_to_run(tmp_path):
    (tmp_path / "spec.yaml").write_text("{name: a, sources: {path: a.csv}, features: {x: number}}")
    with pytest.raises(ShardmillError, match="no dataset yet. Run `shardmill run"):
        Dataset.open(tmp_path / "spec.yaml")


@pytest.mark.parametrize("reader", [Dataset.batches, shardmill.input_fn])
def test_an_abandoned_iterator_leaves_no_threads(data, reader):
    before = set(threading.enumerate())
    batches = iter(reader(data, "train", 10, shuffle=True, epochs=None))
    next(batches)
    started = [each for each in set(threading.enumerate()) - before if each.name.startswith("shardmill")]
    assert started
    del batches
    for thread in started:
        thread.join(60)
        assert not thread.is_alive()


def run_script(script, folder):
    command = [sys.executable, "-c", textwrap.dedent(script), str(folder)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_numpy_batches_need_no_tensorflow_and_do_not_hold_up_exit(tmp_path):
    for layout in LAYOUTS:
        numbered(tmp_path / layout, 103, layout=layout)
    script = """
        import pathlib, sys, shardmill
        folders = pathlib.Path(sys.argv[1]).iterdir()
        live = [shardmill.Dataset.open(folder).batches("train", 2, epochs=None) for folder in folders]
        for batches in live:
            print(next(batches)["row"], {"tensorflow", "apache_beam", "keras", "prefect"} & {*sys.modules})
    """
    result = run_script(script, tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[0 1] set()\n" * 2, "")


def test_a_live_input_fn_does_not_hold_up_exit(tmp_path):
    numbered(tmp_path, 103)
    script = """
        import sys, shardmill
        batches = iter(shardmill.input_fn(sys.argv[1], "train", 2, epochs=None))
        print(next(batches)["row"].numpy())
    """
    result = run_script(script, tmp_path)
    assert (result.returncode, result.stdout) == (0, "[0 1]\n")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [(0, 255, "uint8"), (0, 256, "uint16"), (0, 65536, "int32"), (-1, 128, "int16"), (0, 2**31, "int64")],
)
def test_ids_are_stored_in_the_narrowest_type(low, high, kind):
    assert narrowest(low, high) == kind
