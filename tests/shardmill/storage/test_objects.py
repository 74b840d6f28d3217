"""Paths and errors, against a real S3 server."""

import gzip
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from shardmill.errors import ShardmillError, SpecError, TransientError
from shardmill.spec.load import make_spec
from shardmill.storage.files import (
    as_path,
    atomically,
    describe_file,
    local_copy,
    read_json,
    remove,
    write_json,
)
from shardmill.storage.objects.services import S3
from shardmill.store.artifacts import Store
from tests.support.servers.s3_server import KEY, SECRET

SPEC = {"name": "t", "sources": [{"path": "a.csv"}], "features": {"x": "number"}}


def test_the_server_listens_only_on_loopback(s3):
    import psutil

    listening = [each for each in psutil.Process(s3.pid).net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hush@mill/a",
        "s3://me:hu/hush@mill/a",
        "s3://mill/a.csv?X-Amz-Signature=hush",
        "https://hush.example/a.csv",
        "s3://hush*/a",
    ],
)
@pytest.mark.parametrize("place", ["store", "path", "arrays"])
def test_a_bad_url_is_refused_and_not_shown(url, place, tmp_path):
    keys = (
        {"store": url} if place == "store" else {"sources": [{place: url if place == "path" else {"x": url}}]}
    )
    with pytest.raises(SpecError, match="URL|BUCKET") as caught:
        make_spec({**SPEC, **keys}, tmp_path)
    assert "hush" not in str(caught.value)


def test_a_url_never_passes_for_a_local_path():
    path = as_path("s3://mill/a//b/") / "../c.csv"
    assert str(pickle.loads(pickle.dumps(path))) == "s3://mill/a/c.csv"
    with pytest.raises(TypeError):
        os.fspath(path)


def test_no_folder_is_made_for_a_url_that_pathlib_has_mangled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecError, match="two slashes"):
        as_path(Path("s3://mill/a"))
    with pytest.raises(SpecError, match="two slashes"):
        make_spec({**SPEC, "store": "s3:/mill/store"}, tmp_path)
    for url in ("s3://mill/pipeline.yaml", "s3a://mill/pipeline.yaml"):
        with pytest.raises(SpecError, match="must be on a local disk"):
            write_json(Path(url), 1)
    assert not list(tmp_path.iterdir())


def test_local_work_loads_no_object_store_library():
    code = (
        "import sys, shardmill._flows.run.run, shardmill.dataset.reader;"
        "assert not {'fsspec', 's3fs', 'gcsfs', 'botocore'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_answer_is_stale(s3):
    folder = as_path(s3.new_folder())
    assert not folder.exists() and read_json(folder / "a.json") is None
    for value in (b"1", b"22"):
        s3.put(folder / "a.json", value)
        s3.put(folder / value.decode(), b"")
        assert (read_json(folder / "a.json"), (folder / "a.json").stat().st_size) == (int(value), len(value))
    assert [each.name for each in folder.iterdir()] == ["1", "22", "a.json"]
    s3.delete(folder / "a.json")
    assert not (folder / "a.json").is_file()


def test_a_folder_goes_up_and_down_whole_or_not_at_all(s3):
    root, big = as_path(s3.new_folder()), np.random.default_rng(0).bytes(33 * 2**20)  # in several parts
    s3.put(root / "model[1]x", b"a neighbour")
    with pytest.raises(KeyError), atomically(root / "model[1]") as scratch:
        scratch.write_text("half")
        raise KeyError
    with atomically(root / "model[1]", last="done") as scratch:
        (scratch / "in ner").mkdir(parents=True)
        for name, content in {"done": b"", "in ner/é+%20*": big, "z": b"z"}.items():
            (scratch / name).write_bytes(content)
        described = describe_file(scratch / "in ner/é+%20*")
    assert [line for line in s3.proxy.requests if line.startswith(("PUT", "POST"))][-1].endswith("/done")
    s3.proxy.reset()
    assert describe_file(root / "model[1]/in ner/é+%20*") == described and sum(s3.proxy.received) < 5000
    with local_copy(root / "model[1]") as local:
        assert local.name == "model[1]" and (local / "in ner/é+%20*").read_bytes() == big
    remove(root / "model[1]")
    assert list(s3.sizes(root)) == ["model[1]x"]


def test_a_passing_fault_is_retried_and_a_lasting_one_is_transient(s3):
    path = as_path(s3.new_folder()) / "a.json"
    s3.put(path, b" " * 9000 + b"7")
    for fault in ("cut", "503"):
        faults = iter([fault] * 2)
        s3.proxy.fault = lambda line, faults=faults: next(faults, None)
        assert read_json(path) == 7 and next(faults, None) is None
    for fault, ask in [("cut", read_json), ("503", read_json), ("503", type(path).is_file), ("503", remove)]:
        s3.proxy.fault = lambda line, fault=fault: fault
        with pytest.raises(TransientError, match="did not answer") as caught:
            ask(path)
        assert "127.0.0.1" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_bucket_and_wrong_keys_are_named(s3, tmp_path, monkeypatch):
    with pytest.raises(SpecError, match="there is no bucket 'absent'"):
        Store(make_spec({**SPEC, "store": "s3://absent/store"}, tmp_path)).create()
    assert [each["Name"] for each in s3.client.list_buckets()["Buckets"]] == ["mill"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}x")
    with pytest.raises(ShardmillError, match="access is denied") as caught:
        Store(make_spec({**SPEC, "store": s3.new_folder()}, tmp_path))
    shown = "".join(traceback.format_exception(caught.value))
    assert not caught.value.transient and KEY not in shown and SECRET not in shown


def test_a_missing_file_of_this_machine_is_not_a_missing_object(s3, tmp_path, monkeypatch):
    path = as_path(s3.new_folder()) / "a.json"
    s3.put(path, b"7")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {tmp_path}/absent\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(ShardmillError, match="absent on this machine"):
        read_json(path)


def test_an_upload_that_the_service_has_forgotten_starts_again(s3, tmp_path):
    path, aborted = as_path(s3.new_folder()) / "big", []

    def abort_once(line):
        if line.startswith("POST") and "uploadId=" in line and not aborted:
            aborted.append(unquote(line.partition("uploadId=")[2]))
            s3.client.abort_multipart_upload(Bucket="mill", Key="/".join(path.parts[1:]), UploadId=aborted[0])

    s3.proxy.fault = abort_once
    (tmp_path / "big").write_bytes(bytes(32 * 2**20))
    path.upload(tmp_path / "big")
    assert aborted and s3.sizes(path.parent) == {"big": 32 * 2**20}


def test_an_answer_that_ignores_the_range_is_refused(s3, monkeypatch):
    path = as_path(s3.new_folder()) / "t.csv"
    s3.put(path, gzip.compress(b"1\n" * 1000))
    monkeypatch.setattr(S3, "read", lambda *_: b"1\n" * 1000)  # as a service that unzips it does
    with pytest.raises(ShardmillError, match="Content-Encoding"), path.open("rb") as file:
        file.read(10**6)


def test_a_download_stays_in_its_folder(s3, tmp_path, monkeypatch):
    folder = as_path(s3.new_folder())
    s3.put(folder / "a", b"")
    # SeaweedFS tidies such keys, and Amazon keeps them.
    listed = dict.fromkeys(["a", f"{tmp_path}/out", "../out"], (folder / "a").entry())
    monkeypatch.setattr(type(folder), "listing", lambda _: listed)
    with local_copy(folder) as local:
        assert list(local.parent.rglob("*")) == [local, local / "a"] and not list(tmp_path.iterdir())
