"""A dataset on S3 gives the batches that it gives from a disk."""

import numpy as np
import pytest

import shardmill
from shardmill import Dataset, ShardmillError
from shardmill.dataset import fetching, order
from shardmill.errors import SpecError, TransientError
from shardmill.to_numpy.export import export_numpy
from tests.support.data.datasets import joined, numbered, row_numbers

ROWS = 6000


@pytest.fixture
def uploaded(s3, tmp_path, monkeypatch):
    """Makes a dataset, and returns it as opened from a disk and as opened from S3."""
    monkeypatch.setattr(order, "_WINDOW_BLOCKS", 8)
    monkeypatch.setattr(fetching, "_GAP_BYTES", 3000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("SHARDMILL_CACHE_SIZE", raising=False)

    def make(rows=ROWS, layout="blocks"):
        local = numbered(tmp_path / str(rows), rows, layout=layout, block_rows=250)
        return local, Dataset.open(s3.upload(tmp_path / str(rows), s3.new_folder()))

    return make


def is_block_read(line):
    return line.startswith("GET") and line.endswith(".tfrecord")


@pytest.mark.parametrize("layout", ["blocks", "rows"])
def test_the_order_is_that_of_a_disk(uploaded, layout):
    local, remote = uploaded(layout=layout)
    for options in [{}, {"shuffle": True, "epochs": 2, "start_step": 7, "worker": 1, "workers": 2}]:
        expected = row_numbers(local.batches("train", 500, **options))
        assert row_numbers(remote.batches("train", 500, **options)) == expected
    assert row_numbers(shardmill.input_fn(remote, "train", 500, **options)) == expected


def test_numpy_takes_a_url_to_read_and_refuses_one_to_write(uploaded, tmp_path):
    url = str(uploaded()[1]._folder)
    export_numpy(url, tmp_path / "out", "train", {})
    assert np.load(tmp_path / "out/row.npy").tolist() == list(range(ROWS))
    with pytest.raises(SpecError, match="must be on a local disk"):
        export_numpy(url, type(tmp_path)("s3://mill/out"), "train", {})


def test_a_spec_is_not_opened_from_a_url(s3):
    with pytest.raises(SpecError, match="spec file must be on a local disk"):
        Dataset.open(f"{s3.new_folder()}/pipeline.yaml")


def test_connections_that_drop_mid_read_lose_no_row(uploaded, s3):
    local, remote = uploaded()
    cut = []

    def fault(line):
        if is_block_read(line) and cut.count(line) < 3:
            cut.append(line)
            return "cut"

    s3.proxy.fault = fault
    assert row_numbers(remote.batches(shuffle=True)) == row_numbers(local.batches(shuffle=True))
    assert len(cut) >= 9
    s3.proxy.fault = lambda line: "cut" if is_block_read(line) else None
    with pytest.raises(TransientError, match="connection was lost"):
        list(remote.batches())


@pytest.mark.parametrize("spoil", [lambda data: data[:99] + b"?" + data[100:], lambda data: data[:50], None])
def test_a_damaged_shard_is_named(uploaded, s3, spoil):
    remote = uploaded()[1]
    shard = remote._folder / "train-1.tfrecord"
    s3.put(shard, spoil(s3.get(shard))) if spoil else s3.delete(shard)
    with pytest.raises(ShardmillError, match=r"s3://mill/\w+/train-1.tfrecord .*--force materialize"):
        list(remote.batches(shuffle=True))


def test_the_cache_spares_reads_and_keeps_to_its_size(uploaded, s3, tmp_path, monkeypatch):
    first, second = uploaded()[1], uploaded(ROWS + 3)[1]

    def shards_fetched(data):
        s3.proxy.reset()
        assert np.sort(joined(data.batches(shuffle=True))["row"]).tolist() == list(range(data.num_rows()))
        return len(set(filter(is_block_read, s3.proxy.requests)))

    def cached():
        return list((tmp_path / "cache").rglob("*.shard"))

    assert shards_fetched(first) == 3 and not cached()
    limit = int(2.5 * first._manifest.splits["train"].shards[0].bytes)
    monkeypatch.setenv("SHARDMILL_CACHE_SIZE", str(limit))
    assert [shards_fetched(each) for each in (first, first, second, second)] == [3, 1, 3, 1]
    assert 0 < sum(path.stat().st_size for path in cached()) <= limit
    cached()[0].write_bytes(b"spoilt")
    assert [shards_fetched(second), shards_fetched(second)] == [2, 1]
    monkeypatch.setenv("SHARDMILL_CACHE_SIZE", str(limit // 2))
    assert shards_fetched(second) == 2 and len(cached()) == 1
    monkeypatch.setenv("SHARDMILL_CACHE_SIZE", "1,5GiB")
    with pytest.raises(SpecError, match="SHARDMILL_CACHE_SIZE must be a size"):
        first.batches()
