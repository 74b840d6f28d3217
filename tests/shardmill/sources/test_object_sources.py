"""Sources on S3 read as the same files do from a disk."""

import bz2
import errno
import gzip
import io
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardmill
from shardmill.dataset.records import frame
from shardmill.errors import DataError, SpecError, TransientError
from shardmill.sources.paths import find_files, table_files
from shardmill.sources.registry import format_of
from shardmill.storage.fingerprints import Fingerprints, StampsOnly
from shardmill.storage.objects import ranged
from shardmill.storage.objects.services import service
from tests.support.data.reading import opened, read, readers, saved, shrink_pieces
from tests.support.data.source_files import (
    CSV_WRITERS,
    FEATURES,
    PARQUET_WRITERS,
    TABLE,
    as_text,
    write_jsonl,
    write_text,
)

WRITERS = {
    **CSV_WRITERS,
    **PARQUET_WRITERS,
    "jsonl": write_jsonl,
    "bz2": partial(write_text, name="t.csv.bz2", compress=bz2.compress),
}


@pytest.fixture
def small_pieces(monkeypatch):
    shrink_pieces(monkeypatch, 3000)
    monkeypatch.setattr(ranged, "SMALL_BYTES", 0)


@pytest.mark.parametrize("kind", WRITERS)
def test_tables(kind, s3, tmp_path, small_pieces):
    path = WRITERS[kind](TABLE, tmp_path)
    url = s3.upload(tmp_path, s3.new_folder())
    assert read({"path": f"{url}/{path.name}"}, FEATURES).columns == TABLE.to_pydict()


def test_hive_keys(s3, tmp_path):
    WRITERS["hive"](TABLE, tmp_path)
    url = s3.upload(tmp_path, s3.new_folder())
    assert read({"path": f"{url}/t/"}, {"day": "category"}).columns == {"day": ["0"] * 3 + ["1"] * 297}


def test_arrays(s3, tmp_path, small_pieces):
    values = np.arange(1200.0).reshape(400, 3)
    np.save(tmp_path / "c.npy", values)
    np.save(tmp_path / "f.npy", np.asfortranarray(values))
    np.savez_compressed(tmp_path / "z.npz", x=values)
    url = s3.upload(tmp_path, s3.new_folder())
    for name in ("c.npy", "f.npy", "z.npz:x"):
        result = read({"arrays": {"x": f"{url}/{name}"}}, {"x": {"type": "number_list", "shape": [3]}})
        assert result.columns == {"x": values.tolist()}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_tfrecords(compress, s3, small_pieces):
    from tensorflow.core.example.example_pb2 import Example

    examples = (Example(features={"feature": {"id": {"int64_list": {"value": [n]}}}}) for n in range(300))
    url = f"{s3.new_folder()}/a.tfrecord"
    s3.put(url, compress(b"".join(frame(each.SerializeToString()) for each in examples)))
    assert read({"path": url}, {"id": "number"}).columns == {"id": list(range(300))}
    assert next(shardmill.read_tfrecords(url))["id"].ravel().tolist() == list(range(300))


def test_image_folders_and_tables_of_paths(s3, tmp_path):
    for shade, name in enumerate(["cat/_1.png", "dog/2.png", "dog/.3.png", "__MACOSX/dog/2.png"]):
        Image.new("L", (2, 2), shade).save(content := io.BytesIO(), "png")
        saved(tmp_path, content.getvalue(), f"photos/{name}")
    url, image = s3.upload(tmp_path, s3.new_folder()), {"image": {"type": "image", "shape": [2, 2, 1]}}
    pixels = ["\0" * 4, "\1" * 4]
    for pattern in ("photos", "photos/*/*.png"):
        result = read({"path": f"{url}/{pattern}", "format": "images"}, {**image, "path": "category"})
        assert result.columns == {"image": pixels, "path": ["cat/_1.png", "dog/2.png"]}
    s3.put(f"{url}/t.csv", f"id,image\n1,photos/cat/_1.png\n2,{url}/photos/dog/2.png\n3,gone.png\n".encode())
    result = read({"path": f"{url}/t.csv"}, {**image, "id": "number"})
    assert result.columns["image"] == pixels and len(result.rejects) == 1


def test_patterns_name_the_same_files_as_on_a_disk(s3, tmp_path):
    names = "d/a.csv d/b.tsv d/.c.csv d/_SUCCESS d/_tmp/x.csv d/.git/y.csv d/k=1/e.csv d/o.csv/part d2/f.csv"
    for name in [*names.split(), "w[1]/g.csv", "d/k=1/deep/h.csv"]:
        saved(tmp_path, "x", name)
    url = s3.upload(tmp_path, s3.new_folder())
    s3.put(f"{url}/d/empty/", b"")
    for (
        pattern
    ) in "d d/ d/*.csv d/**/*.csv d* d/k=?/*.csv */[af].csv d/** w[1] d/_tmp d/_SUCCESS **/e.csv".split():  # noqa: SIM905
        local = sorted(str(each.relative_to(tmp_path)) for each in find_files(pattern, tmp_path))
        remote = [str(each).removeprefix(f"{url}/") for each in find_files(f"{url}/{pattern}", tmp_path)]
        assert sorted(remote) == local, pattern
    with pytest.raises(SpecError, match="No file matches.*Did you mean 'a.csv'"):
        find_files(f"{url}/d/a.cvs", tmp_path)
    with pytest.raises(SpecError, match="no bucket 'absent'"):
        find_files("s3://absent/*.csv", tmp_path)


def test_an_empty_object_with_a_folders_name_is_no_file(s3, tmp_path, monkeypatch):
    url, to = s3.new_folder(), service("s3")
    for name, content in {"d~": b"", "d/k=1~": b"", "d/k=1.csv": b"", "d/k=1/a.csv": b"id\n7\n"}.items():
        s3.put(f"{url}/{name}", content)
    # Unlike Amazon, SeaweedFS cannot hold an object and a folder of one name, so the `~` is hidden here.
    find, head = to.files.find, to.head
    monkeypatch.setattr(to, "head", lambda name: head(name + "~" * name.endswith("/d")))
    monkeypatch.setattr(
        to.files,
        "find",
        lambda *where, **how: {name.rstrip("~"): info for name, info in find(*where, **how).items()},
    )
    for pattern in ("d/", "d/*"):
        assert [each.name for each in find_files(f"{url}/{pattern}", tmp_path)] == ["a.csv", "k=1.csv"]
    assert [each.name for each in find_files(f"{url}/d/k=1.csv", tmp_path)] == ["k=1.csv"]


def test_only_notes_are_taken_for_notes(s3, tmp_path):
    tables = ["license-2024.csv", "licensed.txt", "readmes.csv", "unlicensed.txt"]
    for name in ["README", "readme_first.txt", "LICENSE-MIT", "License.md", *tables]:
        saved(tmp_path, "x", name)
    for pattern in (".", s3.upload(tmp_path, s3.new_folder())):
        assert [each.name for each in table_files(pattern, tmp_path, format_of)] == tables


def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    for name in ("open/a.csv", "shut/b.csv"):
        saved(tmp_path, "x", name)

    def scandir(path, real=os.scandir):  # no permission would keep root out
        if str(path).endswith("shut"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(DataError, match="shut: Permission denied"):
        find_files(".", tmp_path)


def test_files_that_are_listed_without_a_fingerprint_each_have_their_own_columns(s3, tmp_path):
    for name, text in {"a": "", "b": '{"x": 1}', "c": '{"y": 2}'}.items():
        saved(tmp_path, text, f"{name}.jsonl")
    for path in (str(tmp_path), s3.upload(tmp_path, s3.new_folder())):
        source = opened({"path": path})
        assert [source.schema(each).names for each in source.partitions(StampsOnly())] == [[], ["x"], ["y"]]


def test_over_a_thousand_objects_are_fingerprinted_from_their_listing(s3):
    url = s3.new_folder()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: s3.put(f"{url}/{n:04}.csv", b"id\n%d\n" % n), range(1050)))

    def listed():
        partitions = opened({"path": f"{url}/*.csv"}).partitions(Fingerprints())
        return {each.name.removeprefix(url): each.fingerprint for each in partitions}

    before = listed()
    assert list(before) == [f"/{n:04}.csv" for n in range(1050)] and len(s3.proxy.requests) < 20
    s3.put(f"{url}/0001.csv", b"id\n1\n")
    s3.put(f"{url}/1049.csv", b"id\n9999\n")
    assert [name for name, digest in listed().items() if digest != before[name]] == ["/1049.csv"]


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_an_object_that_is_replaced_while_it_is_read(kind, s3, tmp_path, small_pieces):
    path = WRITERS[kind](TABLE, tmp_path)
    url = f"{s3.upload(tmp_path, s3.new_folder())}/{path.name}"
    ((reader, pieces),) = readers({"path": url}, FEATURES)
    assert len(pieces) > 1 and list(reader.read(pieces[0]))
    s3.put(url, WRITERS[kind](TABLE[::-1], tmp_path).read_bytes())
    with pytest.raises(TransientError, match="changed while it was being read"):
        list(reader.read(pieces[1]))


def test_a_damaged_object_is_told_from_a_lost_connection(s3):
    url, content = f"{s3.new_folder()}/t.csv.gz", gzip.compress(as_text(TABLE).encode(), 0)
    s3.put(url, content)
    s3.proxy.fault = lambda line: "cut"
    with pytest.raises(TransientError):
        read({"path": url}, FEATURES)
    s3.proxy.reset()
    s3.put(url, content[:-20])
    with pytest.raises(DataError, match="damaged or cut short"):
        read({"path": url}, FEATURES)


def test_big_objects_are_not_downloaded_for_each_piece(s3, tmp_path, monkeypatch):
    shrink_pieces(monkeypatch, 2**19)
    rng = np.random.default_rng(0)
    table = pa.table({"id": range(4000), "blob": [rng.bytes(600).hex() for _ in range(4000)]})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=1000, compression="none")
    write_text(table, tmp_path)
    url = s3.upload(tmp_path, s3.new_folder())
    for name, most in {"t.parquet": 0.25, "t.csv": 3}.items():
        s3.proxy.reset()
        # With a split of its own, no row is hashed, so only `id` is in use.
        result = read({"path": f"{url}/{name}"}, {"id": "number"}, split="train")
        assert result.columns == {"id": list(range(4000))}
        assert sum(s3.proxy.received) < most * (tmp_path / name).stat().st_size
