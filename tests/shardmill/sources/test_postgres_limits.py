"""A server's time limits, locks and replicas, and connections that fall silent."""

import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from shardmill._flows.run.run import Run
from shardmill.errors import TransientError
from shardmill.sources.postgres.session import Session
from shardmill.sources.registry import open_source
from shardmill.spec.sources import SourceSpec
from shardmill.storage.fingerprints import Fingerprints
from tests.support.runs.commands import SHARDMILL
from tests.support.servers import postgres_server
from tests.support.servers.postgres_server import USER, find_binaries, running_server
from tests.support.waiting import wait_for

pytestmark = pytest.mark.server
postgres, database = postgres_server.postgres, postgres_server.database

OUR_CONNECTIONS = "SELECT wait_event_type FROM pg_stat_activity WHERE application_name = 'shardmill'"
REPLAYED = "SELECT 1 FROM pg_stat_replication WHERE replay_lsn = pg_current_wal_flush_lsn()"


def listed(server, **keys):
    source = open_source(SourceSpec(database=server.url, **keys), Path.cwd())
    return source, source.partitions(Fingerprints())


def ids(source, partition):
    batches = (each for piece in source.pieces(partition) for each in source.read(partition, piece, ["id"]))
    return [value for batch in batches for value in batch.rows[0].to_pylist()]


@pytest.mark.parametrize("limit", ["statement_timeout", "transaction_timeout"])
def test_a_roles_time_limit_ends_neither_the_scan_nor_the_fetch(database, limit):
    if not database.rows(f"SELECT 1 FROM pg_settings WHERE name = '{limit}'"):
        pytest.skip(f"this server has no {limit}")
    with database.connect() as connection, connection.cursor() as cursor:
        cursor.executescript(f"ALTER ROLE {USER} SET {limit} = '300ms'")
        try:
            source, (partition,) = listed(database, query="SELECT 7 AS id FROM pg_sleep(0.5)")
            assert ids(source, partition) == [7]
        finally:
            cursor.executescript(f"ALTER ROLE {USER} RESET {limit}")


@pytest.mark.parametrize(
    ("option", "timer"), [("", r"(1min|\d\dsec)"), ("?keepalives_idle=600", r"(9|10)min\w*")]
)
def test_an_idle_connection_is_probed_after_a_minute_unless_the_address_says_otherwise(
    database, option, timer
):
    if not shutil.which("ss"):
        pytest.skip("`ss` is not installed; on Debian, install `iproute2`")
    with closing(Session(database.url + option, "nothing")) as session:
        ((port,),) = session.rows("SELECT inet_client_port()")
        shown = subprocess.check_output(["ss", "-tno", f"sport = :{port}"], text=True)
    assert re.search(rf"timer:\(keepalive,{timer},", shown)


@pytest.mark.parametrize("feedback", ["off", "on"])
def test_a_replica_needs_feedback_to_keep_the_snapshot_and_the_error_says_so(database, feedback):
    database.execute("CREATE TABLE t AS SELECT 1 AS id; CREATE TABLE other AS SELECT 1 AS n")
    settings = f"max_standby_streaming_delay = 100ms\nhot_standby_feedback = {feedback}\n"
    with running_server(
        find_binaries(), database, f"{settings}wal_receiver_status_interval = 1s\n"
    ) as replica:
        source, (partition,) = listed(replica, table="t")
        if feedback == "on":
            wait_for(
                lambda: database.rows("SELECT 1 FROM pg_stat_replication WHERE backend_xmin IS NOT NULL")
            )
        for statement in ("UPDATE other SET n = 2", "VACUUM other", "INSERT INTO other VALUES (3)"):
            database.execute(statement)
        wait_for(lambda: database.rows(REPLAYED))
        if feedback == "on":
            assert ids(source, partition) == [1]
        else:
            with pytest.raises(TransientError, match="snapshot.* a replica with `hot_standby_feedback` off"):
                ids(source, partition)


def test_the_query_of_a_killed_process_ends(database):
    script = (
        "import sys; from shardmill.sources.postgres import session\n"
        "session._SETTINGS['client_connection_check_interval'] = '100ms'\n"
        "session.Session(sys.stdin.read(), 'nothing').rows('SELECT 1 FROM pg_sleep(60)')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, text=True) as process:
        try:
            with process.stdin:
                process.stdin.write(database.url)
            wait_for(lambda: ("Timeout",) in database.rows(OUR_CONNECTIONS), process)
        finally:
            process.kill()
    wait_for(lambda: not database.rows(OUR_CONNECTIONS), seconds=10)


@contextmanager
def locked_table(server, folder):
    """Yield the spec of a table that another transaction keeps locked."""
    server.execute("CREATE TABLE t AS SELECT 1 AS id")
    spec = {"name": "t", "sources": [{"database": server.url, "table": "t"}], "features": {"id": "number"}}
    (folder / "pipeline.yaml").write_text(json.dumps(spec))
    with server.connect() as connection, connection.cursor() as cursor:
        cursor.executescript("BEGIN; LOCK TABLE t")
        yield folder / "pipeline.yaml"


def test_a_time_out_ends_the_wait_for_a_lock_on_the_server_too(database, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)  # no job gets to run, so no child is needed
    run = Run()
    with (
        locked_table(database, tmp_path) as spec,
        run.opened(spec, "ingest", None, {"stages.ingest.timeout": 1}),
    ):
        for _ in range(2):
            started = time.monotonic()
            with pytest.raises(TransientError, match="ran past its `timeout`"):
                run.attempt("ingest")
            assert time.monotonic() - started < 5
            wait_for(lambda: not database.rows(OUR_CONNECTIONS), seconds=10)


def test_a_run_behind_a_lock_obeys_sigterm(database, server, tmp_path):
    with locked_table(database, tmp_path) as spec:
        command = [SHARDMILL, "run", spec, "--json"]
        with subprocess.Popen(command, env=server, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                wait_for(lambda: ("Lock",) in database.rows(OUR_CONNECTIONS), process)
                process.terminate()
                out, errors = process.communicate(timeout=25)
            finally:
                process.kill()
    assert (process.returncode, json.loads(out)["stages"]["ingest"]["status"]) == (1, "failed")
    assert b"Interrupted" in errors and b"Traceback" not in errors
