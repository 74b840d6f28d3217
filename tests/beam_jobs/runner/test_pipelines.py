"""Tasks travel as parcels, and the stages bear an engine that runs a task more than once."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardmill._beam_jobs import ingest
from shardmill._beam_jobs.runner import pipelines
from shardmill._beam_jobs.runner.pipelines import Packer, read_parcels, write_parcels
from shardmill.errors import ShardmillError, TransientError
from shardmill.spec.load import make_spec
from shardmill.statistics import TokenCounter
from tests.support.runs.building import build
from tests.support.runs.commands import write_part

SPEC = {
    "name": "test",
    "sources": [{"path": "data/*.csv"}],
    "split": {"eval": 0.2},
    "features": {"price": "number", "city": "category"},
}


def each_task_thrice(_, steps, tasks, shared=(), may_fork=False):
    """Stands in for the engine at its worst: every task twice at once, and then once more."""
    packer = Packer(shared)
    with ThreadPoolExecutor(2) as pool:
        for work in steps.values():
            packed, tasks = list(map(packer.pack, tasks)), []
            for task in packed:
                start = threading.Barrier(2)

                def attempt(_, task=task, work=work, start=start):
                    start.wait()
                    return work(packer.unpack(task))

                list(pool.map(attempt, range(2)))
                tasks += work(packer.unpack(task))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.sources.csv.source.PIECE_BYTES", 4000)
    for part in range(2):
        write_part(tmp_path / "data" / f"{part}.csv", part)
    return tmp_path


def test_tasks_that_run_twice_do_no_harm(project, monkeypatch):
    def files(run):
        kinds = "ingest/*/*", "analyze/*/vocabularies/*", "analyze/*/fitted.json", "shards/*/*"
        paths = [path for kind in kinds for path in run.store.root.glob(kind)]
        return {path.relative_to(run.store.root): path.read_bytes() for path in paths}

    # Enough distinct prices that counting them spills to files.
    spec = SPEC | {"features": SPEC["features"] | {"tag": {"type": "category", "column": "price"}}}
    once = build(project, spec)
    for module in (pipelines, ingest):
        monkeypatch.setattr(module, "run_in_beam", each_task_thrice)
    monkeypatch.setattr(TokenCounter.__init__, "__defaults__", (1, 0))  # its capacity
    thrice = build(project, spec | {"store": "thrice", "runner": {"type": "flink"}})
    assert files(thrice) == files(once) and thrice.summary["rows"]["read"] == 1200


def test_on_a_cluster_the_driver_checks_that_files_stayed_the_same(project, monkeypatch):
    spec, path = SPEC | {"runner": {"type": "flink"}}, project / "data" / "0.csv"
    original = path.read_bytes()

    def changing(*arguments):
        path.write_bytes(original.replace(b"Oslo", b"Rome"))
        each_task_thrice(*arguments)

    monkeypatch.setattr(ingest, "run_in_beam", changing)
    with pytest.raises(TransientError, match="0.csv changed while it was being read"):
        build(project, spec, "ingest")
    path.write_bytes(original)

    def with_other_inodes(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("shardmill.sources.base.stamp", lambda path: (0, 0, 0, 0))
            each_task_thrice(*arguments)

    monkeypatch.setattr(ingest, "run_in_beam", with_other_inodes)
    chunks = list(build(project, spec, "ingest").store.root.glob("ingest/*/*.arrow"))
    assert chunks and not any(b"Rome" in each.read_bytes() for each in chunks)


def test_many_tasks_go_through_a_few_files_without_what_they_share(tmp_path):
    source = {"database": "hunter2", "columns": list(range(1000))}
    packer = Packer([source, source])
    names = write_parcels(tmp_path, (packer.pack((source, "x" * 100, n)) for n in range(20_000)))
    assert len(names) == 3 and not any(b"hunter2" in path.read_bytes() for path in tmp_path.iterdir())
    there = pickle.loads(pickle.dumps(packer))
    found = {name: there.unpack(task) for file in names for name, task in read_parcels(tmp_path, (file, b""))}
    assert all(found[str(n)][2] == n for n in range(20_000)) and found["19999"][0] == source


def test_many_tasks_travel_in_lots_and_their_results_keep_their_order(tmp_path, monkeypatch):
    parcels, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda packer, lot: parcels.append(lot) or pack(packer, lot))
    spec = make_spec(SPEC | {"runner": {"workers": 1}}, tmp_path)
    assert pipelines.map_in_beam(spec, "Spell", str, range(1000)) == [str(n) for n in range(1000)]
    assert 32 <= len(parcels) < 40


def test_a_task_that_raises_stop_iteration_fails_the_job(tmp_path):
    with pytest.raises(ShardmillError, match="StopIteration"):
        pipelines.map_in_beam(make_spec(SPEC, tmp_path), "Take", next, [iter([1]), iter([])])
