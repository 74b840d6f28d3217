"""`shardmill numpy` and `read_tfrecords`."""

import subprocess
import sys

import numpy as np
import pytest

from shardmill import Dataset, ShardmillError, progress, read_tfrecords
from shardmill.to_numpy import tfrecords
from shardmill.to_numpy.export import export_numpy
from tests.support.data.datasets import joined
from tests.support.data.reading import saved
from tests.support.data.tf_examples import write_examples
from tests.support.runs.building import build

HUGE = 9007199254740993
PIXELS = np.arange(18, dtype=np.uint16).reshape(3, 2, 3)
TENSORS = {"pixels": "uint16:2,3", "rare": "float16:1"}
ROWS = [
    {"n": 0, "id": HUGE, "pair": [1.0, 2.0], "name": "a", "tags": ["x", "yz"], "mixed": 2**24 + 1, "odd": 5},
    {
        "n": 1,
        "pair": [3.0, 4.0],
        "name": "Zürich",
        "blob": b"\xff\0",
        "mixed": 0.5,
        "odd": "five",
        "rare": 2.0,
    },
    {"n": 2, "id": 7, "pair": [5.0, 6.0], "name": "", "tags": ["w"], "blob": b"b", "mixed": 1, "odd": 0.5},
]
EXPECTED = {
    "n": [0, 1, 2],
    "id": [HUGE, 0, 7],
    "id.missing": [False, True, False],
    "pair": [[1, 2], [3, 4], [5, 6]],
    "name": ["a", "Zürich", ""],
    "tags.values": ["x", "yz", "w"],
    "tags.lengths": [2, 0, 1],
    "blob.bytes": list(b"\xff\0b"),
    "blob.sizes": [0, 2, 1],
    "blob.missing": [True, False, False],
    "mixed": [2**24 + 1, 0.5, 1],
    "odd": ["5", "five", "0.5"],
    "pixels": PIXELS.tolist(),
    "rare": [[0], [2], [0]],
    "rare.missing": [True, False, True],
}


@pytest.fixture
def records(tmp_path):
    rows = [row | {"pixels": pixels.tobytes()} for row, pixels in zip(ROWS, PIXELS, strict=True)]
    write_examples(tmp_path, rows[:1], "a.tfrecord")
    write_examples(tmp_path, rows[1:], "b.tfrecord", "GZIP")
    return str(tmp_path / "*.tfrecord")


def loaded(folder):
    return {path.stem: np.load(path, mmap_mode="r", allow_pickle=False) for path in folder.iterdir()}


def as_lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


@pytest.mark.parametrize("run_bytes", [1, 2**20])
def test_files_and_batches_have_the_same_documented_form(records, tmp_path, monkeypatch, run_bytes):
    monkeypatch.setattr(tfrecords, "RUN_BYTES", run_bytes)
    assert export_numpy(records, tmp_path / "out", None, TENSORS) == {str(tmp_path / "out"): 3}
    arrays = loaded(tmp_path / "out")
    assert as_lists(arrays) == EXPECTED
    for size, sizes in [(1, [1, 1, 1]), (2, [2, 1]), (9, [3])]:
        batches = list(read_tfrecords(records, size, TENSORS))
        assert [len(batch["n"]) for batch in batches] == sizes
        assert as_lists(joined(batches)) == EXPECTED
        assert all(batch[name].dtype == arrays[name].dtype for batch in batches for name in arrays)


@pytest.mark.parametrize("text", ["ends in\0", "x" * 257])
def test_text_that_numpy_would_alter_or_bloat_stays_bytes(tmp_path, text):
    (batch,) = read_tfrecords(write_examples(tmp_path, [{"t": "a"}, {"t": text}]))
    assert (batch["t.bytes"].tobytes().decode(), batch["t.sizes"].tolist()) == ("a" + text, [1, len(text)])


def test_names_never_leave_the_folder(tmp_path):
    path = write_examples(tmp_path, [{"../up": 1, "image/encoded": 2, "image%2Fencoded": 3}])
    export_numpy(str(path), tmp_path / "out", None, {})
    assert as_lists(loaded(tmp_path / "out")) == {
        "%2E.%2Fup": [1],
        "image%2Fencoded": [2],
        "image%252Fencoded": [3],
    }


@pytest.mark.parametrize(
    ("split", "tensors", "message"),
    [
        ("train", {}, "--split applies to a dataset"),
        (None, {"pixel": "uint16:6"}, "Did you mean 'pixels'"),
        (None, {"pixels": "uint8:6"}, "a.tfrecord, row 1: 'pixels' is not a uint8 tensor"),
        (None, {"id": "int8:1"}, "int8 cannot"),
    ],
)
def test_mistakes_are_named_and_write_nothing(records, tmp_path, split, tensors, message):
    with pytest.raises(ShardmillError, match=message):
        export_numpy(records, tmp_path / "out", split, tensors)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_folder_in_use_is_refused(records, tmp_path):
    mine = saved(tmp_path, "mine", "out/n.npy")
    with pytest.raises(ShardmillError, match="not an empty folder"):
        export_numpy(records, mine.parent, None, {})
    assert mine.read_text() == "mine"
    mine.unlink()
    export_numpy(records, mine.parent, None, {})
    assert np.load(mine).tolist() == [0, 1, 2]


def test_an_interrupted_export_leaves_nothing_that_loads(records, tmp_path, monkeypatch):
    def interrupt(_event):
        with pytest.raises(ValueError, match="pickle"):  # what a kill at this moment would leave
            np.load(next(tmp_path.glob(".out*/n.npy")))
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "_listener", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_numpy(records, tmp_path / "out", None, {})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tfrecord", "b.tfrecord"]


def test_neither_the_command_nor_the_reader_needs_tensorflow(records, tmp_path):
    script = f"""
import sys, shardmill
from shardmill._flows.cli.main import main
assert next(shardmill.read_tfrecords({records!r}))["n"].tolist() == [0, 1, 2]
assert main(["numpy", {records!r}, "out", "--tensor", "pixels=uint16:2,3"]) == 0
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/pixels.npy"), PIXELS)


def test_a_dataset_exports_by_split_with_exact_ids(tmp_path):
    write_examples(tmp_path, [{"x": 1, "id": HUGE, "code": "007"}, {"x": 2, "code": "é"}])
    saved(tmp_path, f'{{"x": 3, "id": null, "code": "{HUGE}"}}\n{{"x": 4, "id": {HUGE}}}', "t.jsonl")
    sources = [{"path": "t.tfrecord", "split": "train"}, {"path": "t.jsonl", "split": "eval"}]
    run = build(tmp_path, {"sources": sources, "features": {"x": "number", "id": "keep", "code": "keep"}})
    folder, out = str(run.artifacts["materialize"].folder), tmp_path / "out"
    assert export_numpy(folder, out, None, {}) == {str(out / "train"): 2, str(out / "eval"): 2}
    train = as_lists(loaded(out / "train"))
    assert train.pop("x") == next(Dataset.open(folder).batches("train"))["x"].tolist()
    assert train == {"id": [HUGE, 0], "id_missing": [False, True], "code": ["007", "é"]}

    spec = saved(tmp_path, "{name: test, sources: [{path: t.jsonl}], features: {x: number}}", "spec.yaml")
    export_numpy(str(spec), tmp_path / "one", "eval", {})
    one = as_lists(loaded(tmp_path / "one"))
    assert one == as_lists(loaded(out / "eval"))
    assert (one["id"], one["code"]) == ([0, HUGE], [str(HUGE), ""])
    for split, message in [("test", "has no rows"), ("evl", "Did you mean 'eval'")]:
        with pytest.raises(ShardmillError, match=message):
            export_numpy(folder, tmp_path / "none", split, {})
