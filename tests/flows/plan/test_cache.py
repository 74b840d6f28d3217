"""What is redone after a change, what `status` says beforehand, and `verify` and `gc`."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import shardmill
from shardmill._beam_jobs import materialize as materialize_job
from shardmill._beam_jobs import piece_writer
from shardmill._flows.cli import upkeep
from shardmill._flows.plan import keys
from shardmill._flows.workers.worker import call_by_name
from shardmill.errors import ShardmillError, TransientError
from shardmill.spec.load import make_spec
from shardmill.storage import fingerprints
from shardmill.storage.locks import holding
from tests.support.data.reading import shrink_pieces
from tests.support.runs import building
from tests.support.runs.building import status
from tests.support.runs.canned import canned
from tests.support.runs.commands import shardmill as command
from tests.support.runs.commands import write_part
from tests.support.waiting import listening

SPEC = {
    "name": "test",
    "sources": [{"path": "data"}],
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category", "month": "category"},
    "model": {"type": "linear"},
    "train": {"epochs": 1},
    "gate": [],
}


def build(folder, spec, until="materialize"):
    """Only a spec with a `build` hook really trains, because what the hook uses is known only then."""
    return building.build(folder, spec, until, execute=call_by_name if "build" in spec["model"] else canned)


def part(folder, month):
    return folder / f"data/month={month}/part.csv"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    for month in range(12):
        write_part(part(folder, month), month, rows=50)
    (folder / "pipeline.yaml").write_text(json.dumps(SPEC))
    build(folder, SPEC, until="publish")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """A copy in another place, with new times on every file."""
    return Path(shutil.copytree(original, tmp_path / "moved", copy_function=shutil.copy))


@pytest.fixture
def notes():
    with listening() as heard:
        yield heard


def redone(folder, until="publish", **changes):
    """The stages that ran, with how many partitions where they work by partition."""
    results = build(folder, SPEC | changes, until).results
    return {
        stage: result.counts.get("partitions_ran", True) for stage, result in results.items() if result.ran
    }


def forecast(folder, **changes):
    stages = status(make_spec(SPEC | changes, folder))["stages"]
    return {stage: record["reasons"] for stage, record in stages.items() if record["status"] == "would_run"}


def edit_in_place(path, old, new):
    """With the same size and the same modification time."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def shard_bytes(run):
    folder = Path(run.summary["dataset"])
    return {path.relative_to(folder): path.read_bytes() for path in sorted(folder.glob("*/part-*"))}


def test_copying_touching_and_renaming_redo_nothing(folder):
    part(folder, 3).rename(part(folder, 3).with_name("renamed.csv"))
    (folder / "data").rename(folder / "inputs")
    assert forecast(folder, sources=[{"path": "inputs"}]) == {}
    assert redone(folder, sources=[{"path": "inputs"}]) == {}


def test_a_settled_file_is_hashed_once_and_a_hidden_edit_is_still_seen(folder, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", 20_000_000)
    time.sleep(0.05)
    redone(folder, "ingest")
    hashed, hash_file = [], fingerprints.hash_file
    monkeypatch.setattr(fingerprints, "hash_file", lambda path: hashed.append(path) or hash_file(path))
    assert (redone(folder, "ingest"), hashed) == ({}, [])
    edit_in_place(part(folder, 5), b"Oslo", b"Lima")
    assert forecast(folder)["ingest"] == ["1 changed file"]
    assert redone(folder, "ingest") == {"ingest": 1}
    assert set(hashed) == {part(folder, 5)}


def test_new_moved_and_removed_files(folder):
    write_part(part(folder, 12), 12, rows=50)
    part(folder, 0).parent.rename(folder / "data/month=99")
    assert forecast(folder)["ingest"] == ["2 new files"]
    assert redone(folder, "ingest") == {"ingest": 2}
    part(folder, 7).unlink()
    assert forecast(folder)["analyze"] == ["1 removed file"]
    run = build(folder, SPEC)
    data = shardmill.Dataset.open(run.summary["dataset"])
    assert (run.results["ingest"].ran, data.num_rows("train") + data.num_rows("eval")) == (False, 600)


@pytest.mark.parametrize("split", [None, "train"], ids=["two shards each", "one shard each"])
@pytest.mark.parametrize("kind", ["ingest", "shards"])
def test_records_that_a_power_cut_has_emptied_are_written_again(tmp_path, monkeypatch, kind, split):
    shrink_pieces(monkeypatch, 1000)
    for month, rows in enumerate([20, 200]):  # of one piece, and of several
        write_part(part(tmp_path, month), month, rows=rows)
    spec = SPEC | {"sources": [{"path": "data", "split": split}], "label": None, "gate": []}
    before = shard_bytes(run := build(tmp_path, spec))
    for record in run.store.root.glob(f"{kind}/*/artifact.json"):
        record.write_bytes(b"")
    assert shard_bytes(build(tmp_path, spec)) == before
    assert not [*run.store.root.rglob("*.piece"), *run.store.root.rglob("*.done")]


def test_a_change_of_scaling_reads_no_source(folder):
    features = SPEC["features"] | {"price": {"type": "number", "log": True}}
    reasons = forecast(folder, features=features)
    assert (reasons["analyze"], reasons["train"]) == (["features.price.log changed"], ["follows analyze"])
    assert redone(folder, "materialize", features=features) == {"analyze": True, "materialize": 12}


def test_a_change_of_learning_rate_starts_at_train(folder):
    train = {"epochs": 1, "learning_rate": 0.5}
    assert forecast(folder, train=train)["train"] == ["train.learning_rate changed"]
    assert list(redone(folder, train=train)) == ["train", "evaluate", "publish"]


def test_another_library_version_is_a_miss(folder, monkeypatch):
    versions = keys.train_code()
    monkeypatch.setattr(keys, "train_code", lambda: versions | {"keras": "0"})
    assert forecast(folder)["train"] == ["the version of keras changed"]


def test_an_input_that_changes_while_it_is_read_is_not_recorded(folder, monkeypatch):
    write_part(part(folder, 12), 12, rows=50)
    write_chunk = piece_writer.write_chunk
    with monkeypatch.context() as patch:
        patch.setattr(
            piece_writer, "write_chunk", lambda *a: (write_chunk(*a), write_part(part(folder, 12), 13))[0]
        )
        with pytest.raises(TransientError, match="changed while it was being read"):
            redone(folder, "ingest")
    write_part(part(folder, 12), 12, rows=50)
    assert redone(folder, "ingest") == {"ingest": 1}


def test_finished_partitions_outlive_a_failed_attempt(folder, monkeypatch):
    for month in (12, 13, 14):
        write_part(part(folder, month), month, rows=50)
    read, write_chunk = [], piece_writer.write_chunk

    def failing_once(path, *arguments):
        read.append(path.parent)
        if len(read) == 5:  # each partition has a train and an eval chunk
            raise ConnectionError("the disk went away")
        return write_chunk(path, *arguments)

    monkeypatch.setattr(piece_writer, "write_chunk", failing_once)
    with pytest.raises(TransientError, match="the disk went away"):
        redone(folder, "ingest", runner={"workers": 1})
    assert build(folder, SPEC, "ingest").summary["rows"]["read"] == 750
    assert set(read[5:]) == {read[4]}


def test_missing_and_truncated_shards_are_reported_and_rebuilt(folder, notes):
    before = shard_bytes(run := build(folder, SPEC))
    Path(run.summary["dataset"], "eval/part-00000.tfrecord").unlink()
    os.truncate(next(run.store.root.glob("shards/*/train-*.tfrecord")), 10)
    assert list(forecast(folder)) == ["materialize"]
    assert redone(folder) == {"materialize": 1}
    assert any("has 10 bytes" in note for note in notes) and any("is missing" in note for note in notes)
    assert shard_bytes(build(folder, SPEC)) == before


def test_verify_finds_a_flipped_byte_and_the_next_run_mends_it(folder):
    assert command(folder, "verify", "pipeline.yaml").returncode == 0
    run = build(folder, SPEC, "publish")
    victims = (
        Path(run.summary["dataset"], "train/part-00003.tfrecord"),
        Path(run.summary["published_model"], "saved_model.pb"),
    )
    for path in victims:
        content = bytearray(path.read_bytes())
        content[50] ^= 1
        path.write_bytes(content)
    done = command(folder, "verify", "pipeline.yaml")
    assert done.returncode == 1 and all(f"{path} fails its checksum" in done.stderr for path in victims)
    assert list(redone(folder)) == ["materialize", "publish"]
    assert "match their checksums" in upkeep.verify(run.spec)


def test_status_command_builds_nothing(tmp_path, folder):
    shutil.rmtree(folder / ".shardmill")
    answer = json.loads(command(folder, "status", "pipeline.yaml", "--json").stdout)
    assert answer["stages"]["ingest"] == {"status": "would_run", "reasons": ["12 new files"]}
    assert "12 new files" in command(folder, "status", "pipeline.yaml").stdout
    assert not (folder / ".shardmill").exists()


def test_gc_frees_only_what_no_kept_run_needs(folder):
    old = build(folder, SPEC, "publish")
    foreign = [
        old.store.root / "notes.txt",
        old.store.root / "train/mine/x",
        old.artifacts["analyze"].folder / "notes",
    ]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    build(folder, SPEC | {"name": "other", "split": {"eval": 0.5}}, "validate")
    changes = {"features": SPEC["features"] | {"price": {"type": "number", "scale": "min_max"}}}
    build(folder, SPEC | changes)
    old.store.lock.touch()
    files = sorted(folder.rglob("*"))

    assert "Would free" in command(folder, "gc", "pipeline.yaml", "--dry-run", "--keep", "1").stderr
    with holding(old.store.lock, "", shared=True), pytest.raises(ShardmillError, match="nothing was removed"):
        upkeep.collect_garbage(old.spec, 1, dry_run=False)
    assert sorted(folder.rglob("*")) == files

    assert "from 14 artifacts" in command(folder, "gc", "pipeline.yaml", "--keep", "1").stderr
    assert not Path(old.summary["dataset"]).exists() and not Path(old.summary["transform"]).exists()
    assert all(path.read_text() == "mine" for path in foreign)
    assert (
        "match their checksums" in upkeep.verify(old.spec) and Path(old.summary["published_model"]).is_dir()
    )
    assert redone(folder, "materialize", **changes) == {}
    assert redone(folder, "validate", name="other", split={"eval": 0.5}) == {}


@pytest.mark.parametrize("layout", ["blocks", "rows"])
def test_shards_do_not_depend_on_workers_or_memory(folder, layout, monkeypatch):
    monkeypatch.setattr("shardmill.sources.csv.source.PIECE_BYTES", 500)
    spec = SPEC | {"dataset": {"layout": layout, "shards_per_partition": 2}}
    one = build(folder, spec | {"store": "one", "memory": "1GiB"})
    many = build(folder, spec | {"store": "many", "memory": "16GiB", "runner": {"workers": 5}})
    assert shard_bytes(one) == shard_bytes(many) != {}


@pytest.mark.training
def test_what_a_hook_imports_and_reads_is_part_of_the_key(folder):
    import keras

    (folder / "cache_helpers").mkdir()
    files = {
        "net.py": "import importlib, pathlib, keras\n"
        "def build(inputs, info):\n"
        "    width = importlib.import_module('cache_helpers.' + 'sizes').WIDTH\n"
        "    width += int(pathlib.Path(__file__).with_suffix('.txt').read_text())\n"
        "    width += len(list(pathlib.Path(__file__).with_name('cache_helpers').glob('*.txt')))\n"
        "    hidden = keras.layers.Dense(width)(keras.layers.Reshape((1,))(inputs['price']))\n"
        "    return keras.layers.Dense(1)(hidden)\n",
        "cache_helpers/sizes.py": "WIDTH = 3\n",
        "net.txt": "1",
        "unrelated.py": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    model = {"model": {"build": "net.py:build"}}
    first = build(folder, SPEC | model, "train").artifacts["train"]
    assert list(json.loads((first.folder / "user_code.json").read_text())["packages"]) == ["keras"]
    (folder / "unrelated.py").write_text("x = 1")
    assert redone(Path(shutil.copytree(folder, folder.with_name("again"))), "train", **model) == {}

    (folder / "cache_helpers/extra.txt").write_text("")
    assert forecast(folder, **model)["train"] == ["cache_helpers changed"]
    (folder / "cache_helpers/extra.txt").unlink()
    edit_in_place(folder / "net.txt", b"1", b"2")
    assert forecast(folder, **model)["train"] == ["net.txt changed"]
    edit_in_place(folder / "cache_helpers/sizes.py", b"3", b"7")
    run = build(folder, SPEC | model, "train")
    second = run.artifacts["train"]

    assert keras.saving.load_model(second.folder / "model.keras").layers[-2].units == 9
    assert second.digest != first.digest

    edit_in_place(folder / "net.py", b"Dense(1)", b"Dense(1 )")
    with pytest.raises(ShardmillError, match="net.py changed since training began"):
        run.run_stage("evaluate")


@pytest.mark.training
def test_a_variable_that_a_hook_reads_is_part_of_the_key_and_stays_secret(folder, monkeypatch):
    (folder / "net.py").write_text(
        "import os, keras\n"
        "def build(inputs, info):\n"
        "    os.getenv('NET_PASSWORD'), os.environ.get('NET_WIDTH'), os.environ.setdefault('NET_OWN', '1')\n"
        "    exec('os.environ.update(NET_LOADED=\"1\")'), os.environ.pop('NET_LOADED')\n"
        "    return keras.layers.Dense(1)(keras.layers.Reshape((1,))(inputs['price']))\n"
    )
    model = {"model": {"build": "net.py:build"}}
    monkeypatch.setenv("NET_PASSWORD", "hunter2")
    shutil.rmtree(folder / ".shardmill")  # whose transform has no graph to export
    trained = build(folder, SPEC | model, "evaluate").artifacts["train"]
    assert "hunter2" not in (trained.folder / "user_code.json").read_text()
    monkeypatch.setenv("NET_UNREAD", "1")
    assert redone(folder, "train", **model) == {}
    monkeypatch.setenv("NET_WIDTH", "3")
    assert forecast(folder, **model)["train"] == ["the environment variable NET_WIDTH changed"]


def test_finished_shards_outlive_a_failed_attempt(folder, monkeypatch):
    written, write_shard = [], materialize_job.write_shard

    def failing_once(path, *arguments):
        written.append(path)
        if len(written) == 5:
            raise ConnectionError("the disk went away")
        return write_shard(path, *arguments)

    monkeypatch.setattr(materialize_job, "write_shard", failing_once)
    spec = SPEC | {"dataset": {"shard_size": "1MiB"}, "runner": {"workers": 1}}
    with pytest.raises(TransientError):
        build(folder, spec)
    assert shard_bytes(build(folder, spec)) == shard_bytes(build(folder, SPEC))
    assert len(written) == len(set(written)) + 1


def test_failed_runs_do_not_cost_the_last_good_build_its_data(folder):
    with pytest.raises(ShardmillError, match="no column 'prize'"):
        build(folder, SPEC | {"features": {"prize": "number"}})
    upkeep.collect_garbage(make_spec(SPEC, folder), 1, dry_run=False)
    assert redone(folder) == {}


def test_status_tells_of_a_known_refusal(folder):
    part(folder, 1).write_text("price,city,bought\ncheap,Oslo,no\n")
    with pytest.raises(ShardmillError, match="cannot be read"):
        build(folder, SPEC)
    assert list(forecast(folder)) == ["validate"] and "refuses the data" in forecast(folder)["validate"][0]
