"""TFRecord sources, against what stock TensorFlow writes and reads."""

import gzip
import io
import re

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from shardmill import limits, read_tfrecords
from shardmill.dataset.records import frame
from shardmill.errors import DataError, SpecError
from shardmill.sources import open_schema
from tests.support.data.datasets import joined
from tests.support.data.reading import read, readers, saved, shrink_pieces
from tests.support.data.tf_examples import example, feature, write_examples


def stock_records(folder):
    paths = sorted(map(str, folder.iterdir()))
    records = tf.data.TFRecordDataset(paths, "GZIP" if paths[0].endswith(".gz") else "")
    return next(iter(records.batch(10**5))).numpy()


def values_of(stock):
    kind = stock.WhichOneof("kind")
    values = list(getattr(stock, kind).value) if kind else []
    return [each.decode() for each in values] if kind == "bytes_list" else values


@pytest.mark.parametrize(("name", "rows"), [("taxi_gzip", 15_000), ("mnist_plain", 1000)])
def test_public_examples_equal_tensorflows_reading(public_data, name, rows):
    folder = public_data / "tfrecords" / name
    stock = [tf.train.Example.FromString(each).features.feature for each in stock_records(folder)]
    expected = {key: [values_of(row[key]) for row in stock] for key in {key for row in stock for key in row}}
    flat = {key: [value for row in lists for value in row] for key, lists in expected.items()}
    kinds = {key: "category_list" if str in map(type, flat[key]) else "number_list" for key in flat}
    result = read(folder, kinds)
    assert (result.read, result.columns) == (rows, expected)

    arrays = joined(read_tfrecords(folder))
    assert {key.removesuffix(".missing") for key in arrays} == set(expected)
    for key, lists in expected.items():
        missing = arrays.get(f"{key}.missing", np.zeros(rows, bool))
        assert missing.tolist() == [not row for row in lists]
        assert arrays[key][~missing].ravel().tolist() == flat[key]


def test_public_sequence_examples_equal_tensorflows_reading(public_data):
    folder = public_data / "tfrecords" / "tft_sequence_gzip"
    stock = list(map(tf.train.SequenceExample.FromString, stock_records(folder)))
    arrays = joined(read_tfrecords(folder, 2))
    for name in ("int_feature", "string_feature"):
        rows = [list(map(values_of, each.feature_lists.feature_list[name].feature)) for each in stock]
        steps = [step for row in rows for step in row]
        assert arrays[f"sequence.{name}.lengths"].tolist() == list(map(len, rows))
        assert arrays[f"sequence.{name}.step_lengths"].tolist() == list(map(len, steps))
        assert arrays[f"sequence.{name}.values"].tolist() == [value for step in steps for value in step]
    assert arrays["float_feature"].tolist() == [
        values_of(each.context.feature["float_feature"]) for each in stock
    ]

    grid = {"type": "number_list", "column": "sequence.int_feature", "shape": [2, 2]}
    assert read(folder, {"int_feature": "number", "grid": grid}).columns == {
        "int_feature": [0, 1, 2],
        "grid": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]],
    }
    with pytest.raises(DataError, match="row 1: .*'sequence.string_feature'.*several values"):
        read(folder, {"words": {"type": "category_list", "column": "sequence.string_feature"}})
    with pytest.raises(DataError, match="write `column: sequence.string_feature`"):
        read(folder, {"string_feature": "category_list"})


def test_a_feature_list_of_single_values_is_a_list(tmp_path):
    def sequence(*steps):
        return tf.train.SequenceExample(
            feature_lists={"feature_list": {"w": {"feature": map(feature, steps)}}}
        )

    path = write_examples(tmp_path, [sequence("a", "b"), sequence(), sequence(None), {"x": 1}, sequence(7)])
    result = read(path, {"w": {"type": "category_list", "column": "sequence.w"}})
    assert result.columns == {"w": [["a", "b"], [], [""], [], ["7"]]}
    assert joined(read_tfrecords(path))["sequence.w.step_lengths"].tolist() == [1, 1, 0, 1]


def test_single_values_serve_every_type_and_several_are_rejected(tmp_path):
    row = {"n": 1.5, "c": "é", "k": 2**53 + 1, "t": "1970-01-02", "y": 1, "l": [1, 2]}
    path = write_examples(tmp_path, [row, {"y": 0}, row | {"n": [1.0, 2.0]}])
    features = {"n": "number", "c": "category", "k": "keep", "t": "timestamp", "l": "number_list"}
    result = read(path, features, label={"column": "y", "task": "binary"})
    assert result.columns == {
        "n": [1.5, None],
        "c": ["é", ""],
        "k": [2**53 + 1, None],
        "t": [86_400, None],
        "l": [[1, 2], []],
        "label": ["1", "0"],
    }
    assert [(each.place, each.column, each.reason) for each in result.rejects] == [
        ("row 3", "n", "holds several values, not one")
    ]


@pytest.mark.parametrize("piece_bytes", [300, 2**25])
def test_late_features_and_changed_kinds_are_kept(tmp_path, monkeypatch, piece_bytes):
    rows = [{"x": n, "junk": [1, "a", 0.5][n % 3]} for n in range(50)]
    rows += [{"x": 0.5, "late": "here"}, {"x": "12"}, {"x": "twelve"}]
    path, features = write_examples(tmp_path, rows), {"x": "number", "late": "category"}
    monkeypatch.setattr(open_schema, "HEAD_BYTES", piece_bytes)
    splits = read(path, {"x": "number"}, shares={"eval": 0.5}).splits
    shrink_pieces(monkeypatch, piece_bytes)
    result = read(path, features, shares={"eval": 0.5})
    assert result.columns == {"x": [*range(50), 0.5, 12], "late": [""] * 50 + ["here", ""]}
    assert [each.place for each in result.rejects] == ["row 53"]
    assert result.splits[:51] == splits[:51]


def test_tensors_are_decoded_and_misfits_rejected(tmp_path):
    grid = np.arange(6, dtype=np.float32) / 2
    path = write_examples(
        tmp_path, [{"g": b"short", "n": 0}, {"g": grid.tobytes(), "n": 1}, {"n": 2}, {"n": "x"}]
    )
    features = {"g": {"type": "number_list", "shape": [2, 3]}, "n": "number"}
    result = read(path, features, tensors={"g": "float32:2,3"})
    assert result.columns == {"g": [grid.tolist(), []], "n": [1, 2]}
    assert [(each.place, each.column) for each in result.rejects] == [("row 1", "g"), ("row 4", "n")]
    with pytest.raises(SpecError, match="DTYPE:SHAPE"):
        read(path, features, tensors={"g": "float32"})
    with pytest.raises(DataError, match="no feature 'gg', which `tensors` names"):
        read(path, features, tensors={"gg": "float32:6"})


def test_images_may_be_files_tensors_or_numbers(tmp_path):
    pixels, png = np.arange(24, dtype=np.uint8).reshape(2, 4, 3), io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    row = {"file": png.getvalue(), "raw": pixels.tobytes(), "numbers": pixels.ravel().tolist()}
    path = write_examples(tmp_path, [row, {}])
    features = {name: {"type": "image", "shape": [2, 4, 3]} for name in row}
    result = read(path, features, tensors={"raw": "uint8:2,4,3"})
    assert result.columns == {
        "file": [pixels.tobytes().decode()],
        "raw": [row["numbers"]],
        "numbers": [row["numbers"]],
    }
    assert [(each.place, each.reason) for each in result.rejects] == [("row 2", "is missing")]
    with pytest.raises(DataError, match=r"shape \[3, 2, 4\]"):
        read(path, features, tensors={"raw": "uint8:3,2,4"})


RECORD = frame(example({"x": 1}).SerializeToString())


def test_any_flipped_byte_or_cut_names_the_file_and_offset(tmp_path):
    whole = RECORD * 3
    for position in range(len(whole)):
        row, inside = divmod(position, len(RECORD))
        flipped = whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for content, fault in [(flipped, "checksum"), *[(whole[:position], "cut short")] * bool(inside)]:
            with pytest.raises(
                DataError, match=rf"t.tfrecord, offset {row * len(RECORD)} \(row {row + 1}\).*{fault}"
            ):
                read(saved(tmp_path, content, "t.tfrecord"), {"x": "number"})


def test_damaged_gzip_names_the_file_and_offset(tmp_path):
    whole = gzip.compress(RECORD * 3)
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in (0, 2, *range(10, len(whole)))]
    for content in [*flipped, *(whole[:n] for n in range(1, len(whole)))]:
        with pytest.raises(DataError, match=r"t.tfrecord, offset \d+"):
            read_tfrecords(saved(tmp_path, content, "t.tfrecord"))


def test_a_record_that_is_no_example_or_too_large_is_refused(tmp_path, monkeypatch):
    path = saved(tmp_path, RECORD + frame(b"plain text" * 10), "t.tfrecord")
    where = re.escape(f"offset {len(RECORD)} (row 2)")
    with pytest.raises(DataError, match=f"{where}.*not a tf.train.Example"):
        read(path, {"x": "number"})
    monkeypatch.setattr(limits, "RECORD_BYTES", 99)
    with pytest.raises(DataError, match=f"{where}.*100 bytes, and the limit"):
        read(path, {"x": "number"})


def test_a_plain_file_that_starts_like_gzip_is_plain(tmp_path):
    size = 0x8B1F - (example({"x": "a" * 30_000}).ByteSize() - 30_000)
    path = write_examples(tmp_path, [{"x": "a" * size}])
    assert path.read_bytes()[:2] == b"\x1f\x8b"
    assert read(path, {"x": "category"}).columns == {"x": ["a" * size]}


@pytest.mark.parametrize("name", ["x.tfrecord-00000-of-00010", "a.tfrecords", "b.tfrec", "c.tfrecord.gz"])
def test_usual_names_need_no_format_and_big_files_have_pieces(tmp_path, monkeypatch, name):
    shrink_pieces(monkeypatch, len(RECORD) * 10)
    ((_, pieces),) = readers(saved(tmp_path, RECORD * 35, name), {"x": "number"})
    assert len(pieces) == 4
