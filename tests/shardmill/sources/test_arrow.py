"""Arrow IPC files, and what Hugging Face and Spark put into them and into Parquet."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from shardmill import limits
from shardmill.errors import DataError
from shardmill.reading import swelling
from shardmill.sources import parquet
from tests.support.data.reading import read, readers, saved, shrink_pieces


@pytest.fixture(params=["t.parquet", "t.arrow"])
def write(request, tmp_path):
    def write(table):
        (pq.write_table if "parquet" in request.param else feather.write_feather)(table, path)
        return path

    path = tmp_path / request.param
    return write


def test_a_class_label_of_minus_one_is_no_class(write):
    features = {"y": {"_type": "ClassLabel", "names": ["cat", "dog"]}, "x": {"_type": "Value"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    path = write(pa.table({"x": [0, -1, 1], "y": [0, -1, 1]}, metadata=about))
    assert read(path, {"x": "category", "y": "category"}).columns == {
        "x": ["0", "-1", "1"],
        "y": ["0", "", "1"],
    }


def test_sparks_vectors_get_their_zeros_back(write):
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
        {"type": 0, "size": 3, "indices": [2], "values": [5.0]},
        {"type": 0, "size": 3, "indices": [], "values": []},
        None,
    ]
    path, dense = write(pa.table({"v": vectors})), [[1, 2, 3], [0, 0, 5], [0, 0, 0], []]
    for column in ("v", "v.values"):
        assert read(path, {"x": {"type": "number_list", "column": column}}).columns == {"x": dense}
    vectors[1]["indices"] = [3]
    with pytest.raises(DataError, match=r"row 2.*an index beyond its size"):
        read(write(pa.table({"v": vectors})), {"v": "number_list"})


@pytest.mark.parametrize("cell", [[1] * 500, "word" * 1000], ids=["lists", "texts"])
def test_batches_go_by_decoded_size(write, cell, monkeypatch):
    shrink_pieces(monkeypatch, 50_000)
    monkeypatch.setattr(swelling, "PIECE_BYTES", 50_000)
    for module in (swelling, parquet):
        monkeypatch.setattr(module, "SWOLLEN_BYTES", 200_000)
    kind = "category" if isinstance(cell, str) else "number_list"
    ((reader, pieces),) = readers(write(pa.table({"x": [cell] * 1000})), {"x": kind})
    sizes = [typed.rows.num_rows for piece in pieces for typed in reader.read(piece)]
    assert sum(sizes) == 1000 and max(sizes) <= 200_000 / 4000


def test_a_saved_data_set_is_read_without_its_notes_and_caches(tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-0123456789abcdef.arrow"):
        feather.write_feather(pa.table({"x": [1, 2]}), tmp_path / name)
    for name in ("state.json", "dataset_info.json"):
        saved(tmp_path, "{}", name)
    assert read(tmp_path, {"x": "number"}).columns == {"x": [1, 2]}


def test_a_huge_or_cut_record_batch_is_refused(tmp_path, monkeypatch):
    feather.write_feather(pa.table({"x": np.arange(10_000)}), path := tmp_path / "t.arrow", "uncompressed")
    with pytest.raises(DataError, match="is not a readable Arrow file"):
        read(saved(tmp_path, path.read_bytes()[:-100], "cut.arrow"), {"x": "number"})
    monkeypatch.setattr(limits, "ARROW_BATCH_BYTES", 10_000)
    with pytest.raises(DataError, match="Write it in smaller batches"):
        read(path, {"x": "number"})
