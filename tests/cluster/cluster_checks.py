"""`make test-cluster`: specs on a real Flink or Spark cluster give what they give on the DirectRunner."""

import json
import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import progress
from shardmill._beam_jobs.runner.cluster import leave_cluster
from shardmill._flows.workers.worker import Worker, timed_out
from shardmill.errors import DataError, ShardmillError, SpecError, TransientError
from shardmill.spec.load import make_spec, parse_yaml
from tests.cluster.flink_cluster import FlinkCluster
from tests.cluster.local_cluster import wait_for
from tests.cluster.spark_cluster import SparkCluster
from tests.support.data.flights import MONTHLY_SPEC, example_in, write_months
from tests.support.data.source_files import FEATURES, OTHER_WRITERS, TABLE
from tests.support.runs.building import Build, build
from tests.support.runs.commands import shardmill as command
from tests.support.waiting import listening

ENGINE = os.environ.get("SHARDMILL_TEST_ENGINE", "flink")
CLUSTER = {"flink": FlinkCluster, "spark": SparkCluster}[ENGINE]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """What a cluster would have mounted everywhere."""
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """The driver's own disk, with its specs and its temporary files."""
    folder = tmp_path_factory.mktemp("driver")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"TMPDIR": str(folder), **CLUSTER.environment}.items():
            patch.setenv(name, value)
        patch.setattr(tempfile, "tempdir", None)
        yield folder


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, private):
    with CLUSTER(tmp_path_factory.mktemp(ENGINE), [private]) as started:
        yield started
        leave_cluster()


@pytest.fixture(scope="module")
def flights(shared):
    write_months(shared / "flights")
    spec = parse_yaml(MONTHLY_SPEC, "flights")
    return spec | {"sources": [{"path": str(shared / "flights" / "*.csv")}]}


@pytest.fixture(scope="module")
def expected(flights, private):
    made = contents(build(private, flights).summary)
    assert sum(name.endswith(".tfrecord") for name in made) == 36 and "vocabularies/dest.arrow" in made
    return made


def contents(summary):
    """Return the bytes of every shard, index and vocabulary, and of the fitted statistics."""
    dataset, analyzed = Path(summary["dataset"]), Path(summary["transform"]).parent
    files = {
        dataset: dataset.glob("*/part-*"),
        analyzed: [*analyzed.glob("vocabularies/*.arrow"), analyzed / "fitted.json"],
    }
    found = {str(path.relative_to(top)): path.read_bytes() for top, paths in files.items() for path in paths}
    return found | {"rows": summary["rows"]}


def test_a_worker_killed_in_ingest_and_another_in_materialize(cluster, flights, expected, shared, private):
    store, kills, ended = shared / "killed", [], threading.Event()

    def kill_twice():
        for finished, busy in (
            ("ingest/*/*.piece", shared / "flights"),
            ("shards/*/*.done", store / "shards"),
        ):
            while not ((begun := any(store.glob(finished))) and cluster.kill_worker_using(busy)):
                if ended.wait(0.002 if begun else 0.05):
                    return
            kills.append(finished)
            cluster.restore_workers()

    killer = threading.Thread(target=kill_twice)
    killer.start()
    try:
        with listening(events=True) as events:
            run = build(private, flights | {"store": str(store), "runner": cluster.runner})
    finally:
        ended.set()
        killer.join()
    assert len(kills) == 2 and len(cluster.jobs_with_a_second_attempt()) == 2
    assert contents(run.summary) == expected
    shares = sum(each.share for each in events if isinstance(each, progress.Advance))
    assert shares == pytest.approx(2.5)  # each task once; the driver does the other half of analyze


def test_workers_read_the_other_formats(cluster, shared, private):
    sources = []
    for kind, write in OTHER_WRITERS.items():
        (shared / kind).mkdir()
        sources.append({"path": str(write(TABLE, shared / kind)), "split": "train"})
    spec = {"sources": sources, "features": FEATURES}
    there = build(private, spec | {"store": str(shared / "formats"), "runner": cluster.runner})
    assert there.summary["rows"]["train"] == len(TABLE) * len(sources)
    assert contents(there.summary) == contents(build(private, spec | {"store": "formats"}).summary)


def test_workers_derive_columns_and_look_rows_up(cluster, shared, private):
    spec = example_in(shared / "tables")
    there = build(private, spec | {"store": str(shared / "looked-up"), "runner": cluster.runner})
    here = build(private, spec | {"store": "looked-up"})
    assert (
        there.summary["tables"] == here.summary["tables"]
        and here.summary["tables"]["weather"]["matched"] > 0.99
    )
    assert contents(there.summary) == contents(here.summary)


HOOK = """
import os
from pathlib import Path

import apache_beam as beam
import numpy as np
import tensorflow as tf
import tensorflow_transform as tft
from tools import tuning

class Largest(beam.PTransform):
    def expand(self, batches):
        return [batches | beam.Map(tuning.largest) | beam.CombineGlobally(max) | beam.Map(np.array)]

def preprocessing_fn(inputs):
    import late

    factor = float((Path(__file__).parent / "factor.txt").read_text())
    factor *= float(os.environ.get("FARE_FACTOR", 1))
    (largest,) = tft.experimental.ptransform_analyzer([inputs["fare"]], Largest(), [tf.float32], [[]])
    return {
        "share": inputs["fare"] / largest * factor + late.OFFSET,
        "company_id": tft.compute_and_apply_vocabulary(inputs["company"]),
    }
"""
SCHEMA = "".join(
    f'feature {{ name: "{name}" type: {kind} presence {{min_fraction: 1}} shape {{ dim {{ size: 1 }} }} }}\n'
    for name, kind in (("fare", "FLOAT"), ("company", "BYTES"))
)


def test_a_preprocessing_fn_takes_its_files_along(cluster, shared, private, monkeypatch):
    monkeypatch.setenv("FARE_FACTOR", "5")
    (private / "tools").mkdir()
    files = {"taxi.py": HOOK, "late.py": "OFFSET = 100.0", "factor.txt": "2", "schema.pbtxt": SCHEMA}
    files |= {"tools/__init__.py": "", "tools/tuning.py": "def largest(batch):\n    return batch[0].max()"}
    for name, text in files.items():
        (private / name).write_text(text)
    (shared / "taxi-1.csv").write_text("fare,company\n10,b\n20,a\n")
    (shared / "taxi-2.csv").write_text("fare,company\n40,b\n")
    runner = cluster.runner | {"temp_dir": str(shared / "tft")}
    spec = {
        "store": str(shared / "taxi"),
        "sources": [{"path": str(shared / "taxi-*.csv"), "split": "train"}],
        "transform": {"preprocessing_fn": "taxi.py:preprocessing_fn", "schema": "schema.pbtxt"},
    }
    build(private, spec, "ingest")
    run = build(private, spec | {"runner": runner})
    (rows,) = shardmill.Dataset.open(run.summary["dataset"]).batches("train")
    np.testing.assert_allclose(rows["share"].ravel(), [102.5, 105, 110])
    assert rows["company_id"].ravel().tolist() == [0, 1, 0]
    assert not any((shared / "tft").iterdir())


def test_a_workers_error_keeps_its_kind_and_words(cluster, shared, private):
    (shared / "huge.csv").write_text("size\n1\n1e9\n")
    spec = {
        "store": str(shared / "huge"),
        "sources": [{"path": str(shared / "huge.csv"), "split": "train"}],
        "features": {"size": {"type": "number", "scale": "none"}},
        "dataset": {"float_dtype": "float16"},
    }
    with pytest.raises(DataError, match="size reaches") as here:
        build(private, spec)
    with pytest.raises(DataError) as there:
        build(private, spec | {"runner": cluster.impatient_runner})
    assert str(there.value) == str(here.value)


def test_a_misspelt_option_is_refused(cluster, flights, shared, private):
    runner = cluster.runner
    meant = cluster.server_option
    runner["options"][meant[:-1]] = 1
    with pytest.raises(SpecError, match=f"no option '{meant[:-1]}' for {ENGINE}. Did you mean '{meant}'"):
        build(private, flights | {"store": str(shared / "misspelt"), "runner": runner})
    assert not cluster.job_servers()


def test_ending_the_stage_cancels_the_job(cluster, flights, shared, private):
    leave_cluster()
    spec = make_spec(flights | {"store": str(shared / "ended"), "runner": cluster.runner}, private)

    def end_once_running():
        if cluster.running_jobs():
            assert cluster.job_servers()
            raise timed_out()

    with (private / "ended.log").open("w") as log, cluster.stalled():
        worker = Worker(log)
        worker.check = end_once_running
        with pytest.raises(TransientError, match="timeout"):
            Build(spec, worker, "ingest").run_stage("ingest")
        wait_for(lambda: not cluster.running_jobs() and not cluster.job_servers(), what="the job to end")
    assert not any((shared / "ended").glob("ingest/*/*"))
    assert "did not confirm" not in (private / "ended.log").read_text()


def test_a_store_that_workers_cannot_see_is_explained(cluster, flights, private):
    with pytest.raises(ShardmillError, match=f"^The {ENGINE} job failed: .*cannot see the job's") as caught:
        build(private, flights | {"store": "unshared", "runner": cluster.impatient_runner})
    assert not caught.value.transient and "\n" not in str(caught.value)


def test_the_command_runs_on_a_bucket_hides_secrets_and_its_work_is_reused_here(
    cluster, s3, flights, private, prefect_home
):
    url, runner = s3.new_folder(), cluster.runner
    months = Path(flights["sources"][0]["path"]).parent
    for path in sorted(months.glob("*.csv"))[:2]:
        s3.put(f"{url}/data/{path.name}", path.read_bytes())
    runner["options"][cluster.name_option] = "${JOB_TITLE}"  # which the job server logs
    spec = flights | {"sources": [{"path": f"{url}/data/*.csv"}], "store": f"{url}/store"}
    (private / "flights.yaml").write_text(json.dumps(spec | {"runner": runner}))
    login = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    environment = prefect_home | cluster.environment | login | {"JOB_TITLE": "hunter2-nightly"}
    with cluster.python_workers_given(login):
        done = command(private, "run", "flights.yaml", "--until", "materialize", "--json", env=environment)
    assert done.returncode == 0, done.stderr
    assert sum(name.startswith("hunter2-nightly") for name in cluster.ended_jobs()) >= 3
    log = s3.get(json.loads(done.stdout)["log"]).decode()
    assert "(hidden)" in log and "hunter2" not in log + done.stdout + done.stderr
    wait_for(lambda: not cluster.job_servers(), what="the job server to stop")

    there, here = build(private, spec), build(private, spec | {"store": "here"})
    assert not any(result.ran for result in there.results.values())
    for ours, theirs in zip(*(batches(each) for each in (here, there)), strict=True):
        np.testing.assert_equal(theirs, ours)


def batches(run):
    return shardmill.Dataset.open(run.summary["dataset"]).batches("train", 10_000, shuffle=True)
