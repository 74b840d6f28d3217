"""A store on S3, through every stage and command."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from shardmill import Dataset, ShardmillError
from shardmill._flows.cli import upkeep
from shardmill._flows.cli.rollback import roll_back
from shardmill._flows.plan.cache import Cache
from shardmill._flows.run.run import Run
from shardmill.drafting.draft import write_draft
from shardmill.errors import TransientError
from shardmill.serving.publishing import Published, VersionRecord
from shardmill.spec.load import load_spec, make_spec
from shardmill.storage.files import local_copy
from shardmill.store.artifacts import Store
from shardmill.store.records import Record
from tests.support import ROOT
from tests.support.data.flights import MONTHLY_SPEC, write_months
from tests.support.runs.building import build, status
from tests.support.runs.commands import run_spec, shardmill, write_part
from tests.support.runs.nights import night
from tests.support.servers import s3_server

SPEC = {
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category"},
    "checks": {"rules": {"price": {"min": -100}}},
    "model": {"type": "linear"},
    "train": {"epochs": 1, "batch_size": 64, "warm_start": True},
    "report": {"slices": ["city"]},
    "gate": [],
}


@pytest.fixture
def shop(s3, tmp_path):
    """A spec whose data and store are on S3. The data is also in `data/`."""
    for part in range(9):
        write_part(tmp_path / "data" / f"{part}.csv", part, rows=60)
    url = s3.new_folder()
    s3.upload(tmp_path / "data", f"{url}/data")
    return {**SPEC, "sources": [{"path": f"{url}/data"}], "store": f"{url}/store"}


def rows(run):
    batch = next(Dataset.open(run.summary["dataset"]).batches("train", 10_000, shuffle=True))
    return {name: values.tolist() for name, values in batch.items()}


def test_shards_equal_a_disks_and_are_stored_once(shop, s3, tmp_path):
    remote, store = build(tmp_path, shop), shop["store"]
    assert rows(remote) == rows(build(tmp_path, {**SPEC, "sources": [{"path": "data"}]}))
    assert sorted(s3.sizes(remote.summary["dataset"])) == ["artifact.json", "manifest.json"]

    s3.proxy.reset()
    assert not any(result.ran for result in build(tmp_path, shop).results.values())
    assert not [
        line for line in s3.proxy.requests if line.endswith((".csv", ".arrow", ".tfrecord", ".index"))
    ]

    shard, other, *_ = (
        f"{store}/{name}" for name in s3.sizes(store) if name.endswith("train-00000.tfrecord")
    )
    s3.delete(shard)
    s3.put(other, s3.get(other)[::-1])
    with pytest.raises(ShardmillError, match="2 faults"):
        upkeep.verify(remote.spec)
    assert build(tmp_path, shop).results["materialize"].counts["partitions_ran"] == 2

    # Only the dataset still refers to the shards.
    runs = [name for name in s3.sizes(store) if "/runs/" in name]
    for name in runs:
        s3.delete(f"{store}/{name}")
    expected = rows(remote)
    s3.put(f"{store}/ingest/{'0' * 32}/mine.txt", b"not Shardmill's")
    upkeep.collect_garbage(remote.spec, keep=1, dry_run=False)
    assert rows(remote) == expected and list(s3.sizes(f"{store}/ingest")) == [f"{'0' * 32}/mine.txt"]


def test_rows_shards_lie_in_the_dataset_folder_and_a_preprocessing_fn_runs(shop, s3, tmp_path):
    (tmp_path / "fn.py").write_text(
        "import tensorflow_transform as tft\n"
        "def fn(raw):\n"
        "    return {'id': tft.compute_and_apply_vocabulary(raw['city'])}\n"
    )
    shop["sources"][0]["path"] += "/0.csv"
    spec = {key: shop[key] for key in ("sources", "store", "label")}
    run = build(
        tmp_path, {**spec, "transform": {"preprocessing_fn": "fn.py:fn"}, "dataset": {"layout": "rows"}}
    )
    assert "train/part-00000.tfrecord" in s3.sizes(run.summary["dataset"])
    assert set(np.ravel(rows(run)["id"])) == {0, 1, 2}


def test_two_nights_a_rollback_and_upkeep(shop, s3, tmp_path):
    shop["sources"][0]["path"] += "/[01n]*.csv"
    first = night(tmp_path, shop)
    assert first.summary["published_model"] == f"{shop['store']}/specs/test/models/1"
    assert {each["status"] for each in status(first.spec)["stages"].values()} == {"cached"}
    s3.put(shop["sources"][0]["path"].replace("[01n]*", "new"), (tmp_path / "data/5.csv").read_bytes())
    assert status(first.spec)["stages"]["ingest"]["reasons"] == ["1 new file"]

    second = night(tmp_path, shop)
    assert second.artifacts["train"].info["started_from"] == 1 and "published_metrics" in second.summary
    assert any(name.startswith("tensorboard/") for name in s3.sizes(second.summary["training"]))
    assert "model.keras" in s3.sizes(second.summary["training"])
    assert "now live as version 3" in roll_back(first.spec, None)
    graphs = [s3.get(f"{shop['store']}/specs/test/models/{number}/saved_model.pb") for number in (1, 3)]
    assert graphs[0] == graphs[1]

    before = s3.sizes(shop["store"])
    forecast = upkeep.collect_garbage(first.spec, keep=1, dry_run=True)
    assert s3.sizes(shop["store"]) == before
    assert upkeep.collect_garbage(first.spec, keep=1, dry_run=False) == forecast.replace(
        "Would free", "Freed"
    )
    assert not s3.sizes(first.summary["training"]) and "match their checksums" in upkeep.verify(first.spec)
    assert night(tmp_path, shop).ran == []


def test_training_is_launched_and_runs_alone(shop, s3, tmp_path):
    shop["sources"][0]["path"] += "/0.csv"
    launched = build(tmp_path, {**shop, "train": {**shop["train"], "launch": ["env"]}}, "train")
    assert launched.results["train"].ran and "variables.npz" in s3.sizes(launched.summary["training"])
    assert not s3.sizes(launched.store.scratch)

    (tmp_path / "pipeline.yaml").write_text(json.dumps({"name": "test", **shop}))
    done = shardmill(tmp_path, "train", "pipeline.yaml", "--json")
    summary = json.loads(done.stdout)
    assert (summary["outcome"], summary["training"]) == ("unchanged", launched.summary["training"])
    assert [f"{launched.store.home}/logs/{name}" for name in s3.sizes(launched.store.home / "logs")] == [
        summary["log"]
    ]


def test_an_artifact_that_vanishes_is_not_left_out(shop, tmp_path):
    spec = make_spec({"name": "test", **shop}, tmp_path)
    slots = [Store(spec).slot("shards", {"part": part}) for part in range(2)]
    with pytest.raises(TransientError, match=slots[1].key):
        Cache(spec, Store(spec)).ensure(slots, lambda _: slots[0].commit(Record()), force=False)


def test_gc_finishes_what_a_killed_gc_began(s3):
    fixture = ROOT / "tests/fixtures/store-1"
    url = s3.upload(fixture / "store", s3.new_folder())
    for name in s3.sizes(url):
        if name.endswith(("/artifact.json", "/latest.json", "/accepted.json")) or "/runs/" in name:
            s3.delete(f"{url}/{name}")
    for name in ("snapshot.json", "merged.profile"):
        s3.put(f"{url}/validate/{'0' * 32}/{name}", b"")
    upkeep.collect_garbage(load_spec(fixture / "pipeline.yaml", {"store": url}), keep=1, dry_run=False)
    assert [name for name in s3.sizes(url) if not name.startswith("specs/")] == ["store.json"]


@pytest.fixture
def one_version(shop, s3, tmp_path):
    """A store with one published version, and a function that publishes another."""
    store, model = Store(make_spec({"name": "test", **shop}, tmp_path)), tmp_path / "model"
    (model / "variables").mkdir(parents=True)
    for name in ("saved_model.pb", "variables/variables.index"):
        (model / name).write_text(name)
    store.create()
    Published(store).publish(model, VersionRecord(model="a"))
    return store, lambda: Published(store).publish(model, VersionRecord(model="b"))


def numbers(s3, store):
    """The versions that TensorFlow Serving would see."""
    return sorted({int(name.partition("/")[0]) for name in s3.sizes(store.home / "models")})


@pytest.mark.parametrize(("failing", "next_number"), [("upload/variables", 2), ("models/2/variables", 3)])
def test_a_failed_upload_or_copy_leaves_no_number(one_version, s3, failing, next_number):
    store, publish = one_version
    s3.proxy.fault = lambda line: "503" if line.startswith("PUT") and failing in line else None
    with pytest.raises(TransientError):
        publish()
    assert numbers(s3, store) == [1]

    s3.proxy.reset()
    assert publish().number == next_number and numbers(s3, store) == [1, next_number]
    written = [line for line in s3.proxy.requests if line.startswith("PUT") and "/models/" in line]
    assert written[-1].endswith("/saved_model.pb") and not s3.sizes(store.scratch)
    assert not [line for line in s3.proxy.requests if line.startswith("GET") and "variables" in line]
    assert Published(store).damage(checksums=True) == []
    s3.delete(store.home / f"models/{next_number}/saved_model.pb")
    assert "saved_model.pb is missing" in Published(store).damage()[0]


def test_a_run_starts_by_clearing_the_number_of_a_killed_copy(one_version, shop, s3, tmp_path, monkeypatch):
    store, publish = one_version
    s3.put(store.home / "models/2/variables/variables.index", b"half")
    assert list(Published(store).versions) == [1]
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"name": "test", **shop}))
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)  # no job gets to run, so no child is needed
    with Run().opened(tmp_path / "pipeline.yaml", "ingest", None, {}):
        assert numbers(s3, store) == [1]
    assert publish().number == 3


def test_a_format_1_store_opens_from_a_bucket(s3, tmp_path):
    fixture = ROOT / "tests/fixtures/store-1"
    spec = load_spec(fixture / "pipeline.yaml", {"store": s3.upload(fixture / "store", s3.new_folder())})
    assert "match their checksums" in upkeep.verify(spec) and Published(Store(spec)).live.number == 2
    folder = Store(spec).latest("materialize")
    with local_copy(folder) as local:
        batches = [next(Dataset.open(each).batches())["price"].tolist() for each in (folder, local)]
    assert batches[0] == batches[1] != []


def test_init_keeps_the_url(shop, tmp_path):
    write_draft(url := shop["sources"][0]["path"], "bought", tmp_path / "pipeline.yaml")
    spec = load_spec(tmp_path / "pipeline.yaml")
    assert spec.sources[0].path == url and list(spec.features) == ["price", "city"]


def test_flights_run_on_s3_and_are_cached_from_another_folder(s3, server, tmp_path):
    write_months(tmp_path / "data")
    url = s3.upload(tmp_path / "data", s3.new_folder())
    spec = MONTHLY_SPEC.replace("data/*.csv", f"{url}/*.csv")
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "pipeline.yaml").write_text(f"{spec}store: {url}/store\n")
    env = {name: value for name, value in server.items() if not name.startswith("AWS_")}
    env |= {**s3_server.environment(s3.port), "DISPLAY": "", "WAYLAND_DISPLAY": ""}

    first, again = (run_spec(tmp_path / name, env=env) for name in ("here", "there"))
    assert first.summary["outcome"] == "done", first.stderr
    assert first.summary["rows"]["read"] == 336_776 and first.summary["metrics"]["auc"] > 0.75
    assert again.summary["outcome"] == "unchanged" and list(again.statuses.values()) == ["cached"] * 7
    for key in ("rejected", "transform", "dataset", "model", "published_model", "report", "log"):
        assert again.summary[key].startswith(f"{url}/store/")
    assert b"flights" in s3.get(again.summary["report"]) and s3.get(first.summary["log"])

    there = tmp_path / "there"
    assert shardmill(there, "report", "pipeline.yaml", env=env).stdout.strip() == again.summary["report"]
    done = shardmill(there, "predict", "pipeline.yaml", f"{url}/2013-02.csv", "-o", "out.parquet", env=env)
    assert done.returncode == 0, done.stderr
    assert pq.read_metadata(there / "out.parquet").num_rows == 24_951
    assert [path.name for path in (tmp_path / "here").iterdir()] == ["pipeline.yaml"]
    for name in s3.sizes(f"{url}/store"):
        if name.endswith((".log", ".html")) or (name.startswith("specs/") and name.endswith(".json")):
            text = s3.get(f"{url}/store/{name}").decode()
            assert not any(each in text for each in (s3_server.KEY, s3_server.SECRET, f"127.0.0.1:{s3.port}"))
