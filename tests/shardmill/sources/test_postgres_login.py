"""Connection strings, failed logins, and the password's absence from all that a run leaves."""

import pickle
import re
import traceback
from pathlib import Path

import httpx
import pytest

from shardmill.errors import SpecError, TransientError
from shardmill.sources.postgres.address import parse_address
from shardmill.sources.registry import open_source
from shardmill.spec.sources import SourceSpec
from shardmill.storage.fingerprints import Fingerprints
from tests.support.runs.commands import run_spec
from tests.support.servers import postgres_server
from tests.support.servers.postgres_server import PASSWORD, PASSWORD_PARTS, USER, free_port

postgres, database = postgres_server.postgres, postgres_server.database

SPEC = """\
name: shop
sources:
  - {database: "${SHOP_URL}", table: sizes}
  - {database: "LITERAL_URL", query: "TABLE sizes LIMIT 1"}
features: {n: number, size: number}
"""


def listed(address):
    source = open_source(SourceSpec(database=address, query="SELECT 1 AS id"), Path.cwd())
    return source, source.partitions(Fingerprints())


def leaks(content):
    return [part for part in PASSWORD_PARTS if part.encode() in content]


def paired(port, password):
    escaped = re.sub(r"['\\]", r"\\\g<0>", password)
    return f"host=127.0.0.1 port = {port} dbname=postgres user={USER} password='{escaped}'"


@pytest.mark.server
def test_each_spelling_logs_in_and_pickles_without_the_password(database, monkeypatch):
    encoded = database.url.split(":")[2].split("@")[0]
    spellings = [
        database.url,
        f"postgresql+psycopg://{USER}:{PASSWORD}@127.0.0.1:{database.port}/postgres",
        f"postgres://127.0.0.1:{database.port}/postgres?user={USER}&password={encoded}",
        paired(database.port, PASSWORD),
    ]
    for spelling in spellings:
        monkeypatch.setenv("SHOP_URL", spelling)
        source, (partition,) = listed("${SHOP_URL}")
        assert partition.name.startswith(f"127.0.0.1:{database.port}/postgres/query ")
        assert leaks(pickle.dumps((source, partition, source.pieces(partition)))) == []


def test_several_hosts_and_socket_folders_are_taken_apart():
    several = parse_address("postgresql://u@[::1]:1,localhost:2/d?sslmode=require").settings
    assert several == {
        "user": "u",
        "host": "::1,localhost",
        "port": "1,2",
        "dbname": "d",
        "sslmode": "require",
    }
    assert parse_address("postgresql:///d?host=/tmp").settings == {"host": "/tmp", "dbname": "d"}


def test_an_unset_variable_is_named(monkeypatch):
    monkeypatch.delenv("SHOP_URL", raising=False)
    with pytest.raises(SpecError, match="variable SHOP_URL, which is unset"):
        listed("${SHOP_URL}")


@pytest.mark.server
def test_failed_logins_say_why_and_never_show_the_password(database):
    wrong, port = f"{PASSWORD}x", database.port
    failures = [
        (
            f"postgresql://{USER}:{wrong}@127.0.0.1:{port}/postgres",
            SpecError,
            "password authentication failed",
        ),
        (paired(port, wrong), SpecError, "password authentication failed"),
        (database.url + "x", SpecError, 'database "postgresx" does not exist'),
        (paired(free_port(), PASSWORD), TransientError, "Connection refused"),
        (f"host=127.0.0.1 port={port} password=Zq7hush Xk9mum", SpecError, "neither a URL"),
        (f"host=127.0.0.1 port={port} password=Zq7hush Xk9mum=1", SpecError, "neither a URL"),
        (f"postgresql://{USER}:Zq7hush@127.0.0.1:port/postgres", SpecError, "neither a URL"),
        (database.url.replace("postgresql", "mysql"), SpecError, "neither a URL"),
    ]
    for address, kind, message in failures:
        with pytest.raises(kind, match=message) as caught:
            listed(address)
        assert caught.value.__context__ is None
        assert leaks("".join(traceback.format_exception_only(caught.value)).encode()) == []


def test_runs_leave_the_password_nowhere(database, server, tmp_path):
    database.execute("CREATE TABLE sizes AS SELECT n, 'large' AS size FROM generate_series(1, 9) n")
    spec = tmp_path / "pipeline.yaml"
    spec.write_text(SPEC.replace("LITERAL_URL", database.url))
    wrong = f"sources.0.database={database.url.replace('@', 'x@')}"
    refused = run_spec(tmp_path, "--until", "ingest", "--set", wrong, env=server)
    assert refused.summary["outcome"] == "bad_spec"
    assert "password authentication failed" in refused.stderr
    # Its rejected rows put the partitions' names into the store and the message.
    read = run_spec(tmp_path, "--until", "validate", env={**server, "SHOP_URL": database.url})
    assert (read.summary["outcome"], read.summary["rows"]["rejected"]) == ("data_refused", 10)

    traces = {f"run {n}": (run.stdout + run.stderr).encode() for n, run in enumerate([refused, read])}
    for kind in ("flow_runs", "task_runs", "logs", "artifacts"):
        answer = httpx.post(f"{server['PREFECT_API_URL']}/{kind}/filter", trust_env=False)
        traces[kind] = answer.raise_for_status().content
    assert str(spec).encode() in traces["flow_runs"]
    files = [*(tmp_path / ".shardmill").rglob("*"), *Path(server["PREFECT_HOME"]).rglob("*")]
    traces |= {str(path): bytes(path) + path.read_bytes() for path in files if path.is_file()}
    assert [name for name, content in traces.items() if leaks(content)] == []
