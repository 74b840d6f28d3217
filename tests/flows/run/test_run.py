"""A run's attempts and their time limits, in this process and without a Prefect server."""

import sqlite3
import threading
from contextlib import closing
from unittest import mock

import pytest

from shardmill._flows.run.run import Run
from shardmill._flows.workers.threads import is_work_left_behind
from shardmill.errors import ShardmillError, TransientError
from shardmill.sources.csv.source import CsvSource
from tests.support.runs.commands import make_project
from tests.support.waiting import wait_for


@pytest.fixture
def hung_listing(monkeypatch):
    """Make listing the sources hang. The list gets an entry if anything waits for that to end."""
    released, waited_out = threading.Event(), []

    def hang(*_):
        if not released.wait(30):
            waited_out.append(threading.current_thread().name)
        return []

    monkeypatch.setattr(CsvSource, "partitions", hang)
    yield waited_out
    released.set()


def test_ingests_timeout_covers_the_first_listing_and_each_retry(tmp_path, hung_listing):
    run, spec = Run(), make_project(tmp_path) / "pipeline.yaml"
    with run.opened(spec, "ingest", None, {"stages.ingest.timeout": "0.2s"}):
        for _ in range(2):
            with pytest.raises(TransientError, match="ran past its `timeout`"):
                run.attempt("ingest")
    assert not hung_listing
    assert run.summary.stages["ingest"].status == "failed"


def test_a_time_out_ends_a_native_call_that_inspects_a_source(tmp_path, monkeypatch):
    def blocked(*_):
        with closing(sqlite3.connect(tmp_path / "db", timeout=30)) as reader:
            reader.execute("SELECT * FROM sqlite_master")

    monkeypatch.setattr(CsvSource, "schema", blocked)
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)  # no job gets to run, so no child is needed
    run, spec = Run(), make_project(tmp_path) / "pipeline.yaml"
    with closing(sqlite3.connect(tmp_path / "db")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with run.opened(spec, "ingest", None, {"stages.ingest.timeout": "2s"}):
            with pytest.raises(TransientError, match="ran past its `timeout`"):
                run.attempt("ingest")
            assert is_work_left_behind()
    wait_for(lambda: not is_work_left_behind(), seconds=10)
    assert not list(tmp_path.glob(".shardmill/ingest/*")) and not list(tmp_path.glob(".shardmill/locks/*/*"))


def test_a_cancellation_ends_a_hung_listing(tmp_path, hung_listing, monkeypatch):
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)
    run, spec = Run(), make_project(tmp_path) / "pipeline.yaml"
    run.check = mock.Mock(side_effect=[None, None, ShardmillError("cancelled")])
    with run.opened(spec, "ingest", None, {}), pytest.raises(ShardmillError, match="cancelled"):
        run.attempt("ingest")
    assert not hung_listing


def test_a_time_out_holds_while_the_check_for_cancellation_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)
    run, spec, released = Run(), make_project(tmp_path) / "pipeline.yaml", threading.Event()
    run.check = lambda: released.wait(30)
    with run.opened(spec, "ingest", None, {"stages.ingest.timeout": "0.2s"}):
        with pytest.raises(TransientError, match="ran past its `timeout`"):
            run.attempt("ingest")
        assert run.summary.stages["ingest"].seconds < 10
    released.set()
