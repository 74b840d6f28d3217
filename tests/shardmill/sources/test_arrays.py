"""NumPy and IDX files as sources."""

import gzip
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shardmill.errors import DataError, SpecError
from shardmill.storage.fingerprints import Fingerprints
from tests.support.data.reading import opened, read, saved, shrink_pieces
from tests.support.data.source_files import as_idx


def stored(folder, array, kind):
    """The source, and its one file."""
    path = folder / f"x.{kind.partition('_')[0]}"
    if kind.startswith("idx"):
        path.write_bytes(gzip.compress(as_idx(array)) if kind.endswith(".gz") else as_idx(array))
    elif kind == "npy":
        np.save(path, array)
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(path, other=np.zeros(1), x=array)
    return {"arrays": {"x": f"{path}:x" if "npz" in kind else str(path)}}, path


KINDS = ["npy", "npz", "npz_compressed", "idx", "idx.gz"]
GRID = {"x": {"type": "number_list", "shape": [2, 3]}}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(data=st.data(), order=st.sampled_from("CF"), endian=st.sampled_from("<>"))
def test_random_arrays_round_trip_in_any_order(tmp_path, monkeypatch, kind, data, order, endian):
    shrink_pieces(monkeypatch, 200)
    dtype = np.dtype(endian + data.draw(st.sampled_from(["u1", "i1", "i2", "i4", "f4", "f8"])))
    shape = (data.draw(st.integers(1, 11)), 2, 3)
    array = data.draw(arrays.arrays(dtype, shape, elements=st.integers(0, 127), fill=st.nothing()))
    source, _ = stored(tmp_path, np.asarray(array, order=order), kind)
    assert read(source, GRID).columns["x"] == array.reshape(-1, 6).tolist()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_refused(tmp_path, kind, order):
    source, path = stored(tmp_path, np.arange(600.0).reshape((100, 2, 3), order=order), kind)
    content = path.read_bytes()
    for size in (0, 3, 20, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(DataError, match="cut short|not a readable"):
            read(source, GRID)


def test_a_flipped_byte_in_an_archive_is_refused(tmp_path):
    source, path = stored(tmp_path, np.zeros((1000, 2, 3)), "npz")
    content = bytearray(path.read_bytes())
    content[30_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match="damaged"):
        read(source, GRID)


def test_arrays_appended_to_one_file_are_refused(tmp_path):
    source, path = stored(tmp_path, np.zeros((4, 2, 3)), "npy")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DataError, match="holds more than the 4 rows"):
        read(source, GRID)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", KINDS)
def test_no_file_is_read_whole(tmp_path, monkeypatch, kind, order):
    shrink_pieces(monkeypatch, 2**18)
    array = np.zeros((2000, 1000), order=order)
    source = opened(stored(tmp_path, array, kind)[0])
    (partition,) = source.partitions(Fingerprints())
    tracemalloc.start()
    batches = (batch for piece in source.pieces(partition) for batch in source.read(partition, piece, ["x"]))
    rows = sum(batch.rows.num_rows for batch in batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == len(array) and peak < array.nbytes / 4


def test_column_vectors_times_and_exact_ids(tmp_path):
    ids, days = np.array([[2**53 + 1], [7]]), np.array(["1970-01-02", "NaT"], "datetime64[D]")
    np.savez(tmp_path / "t.npz", id=ids, day=days, flag=[True, False], code=[b"a\0b", b""])
    features = {"id": "keep", "day": "timestamp", "flag": "number", "code": "category"}
    assert read(tmp_path / "t.npz", features).columns == {
        "id": [2**53 + 1, 7],
        "day": [86_400, None],
        "flag": [1, 0],
        "code": ["a\0b", ""],
    }


def test_object_arrays_are_refused_only_where_used(tmp_path):
    np.savez(tmp_path / "t.npz", x=[1, 2], notes=np.array([{}, []], object))
    assert read(tmp_path / "t.npz", {"x": "number"}).columns == {"x": [1, 2]}
    with pytest.raises(DataError, match="t.npz:notes holds pickled Python objects"):
        read(tmp_path / "t.npz", {"notes": "category"})


def test_mistakes_in_naming_arrays(tmp_path):
    path = tmp_path / "t.npz"
    np.savez(path, x_train=[1, 2], y_test=[1])
    with pytest.raises(DataError, match="same number of rows.*x_train has 2.*y_test has 1"):
        read({"arrays": {"x": f"{path}:x_train", "y": f"{path}:y_test"}}, {"x": "number", "y": "number"})
    with pytest.raises(SpecError, match="Did you mean 'x_train'"):
        read({"arrays": {"x": f"{path}:xtrain"}}, {"x": "number"})
    with pytest.raises(SpecError, match="Name one"):
        read({"arrays": {"x": str(path)}}, {"x": "number"})
    with pytest.raises(DataError, match="not a readable .npy or IDX array"):
        read({"arrays": {"x": str(saved(tmp_path, "a,b\n1,2\n"))}}, {"x": "number"})
