"""A throwaway PostgreSQL server on loopback, with password logins and awkward defaults."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pytest
from adbc_driver_postgresql import dbapi

from shardmill.sources.postgres.source import PostgresSource

USER = "miller"
# With every character that means something in a URL or a connection string.
PASSWORD = "Zq7hush@Xk9mum/Wv3shh: 'Yt5\\?#&%"
PASSWORD_PARTS = ("Zq7hush", "Xk9mum", "Wv3shh")
_SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
fsync = off
full_page_writes = off
timezone = 'Asia/Kathmandu'
datestyle = 'SQL, DMY'
intervalstyle = 'sql_standard'
extra_float_digits = -3
bytea_output = 'escape'
"""


@dataclass(frozen=True)
class Server:
    port: int

    @property
    def url(self):
        return f"postgresql://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/postgres"

    def connect(self):
        return dbapi.connect(self.url, autocommit=True)

    def execute(self, script):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.executescript(script)

    def rows(self, query):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchall()


def find_binaries():
    """Debian keeps the server's programs off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = found[-1] if found else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_server(binaries, primary=None, settings=""):
    """Run a new server, or a streaming replica of `primary`, with these further lines of configuration."""
    with tempfile.TemporaryDirectory(prefix="shardmill-postgres-") as name:
        folder, port, account = Path(name), free_port(), {}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)

        def call(program, *arguments):
            command = [binaries / program, "-D", folder / "data", *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **account)
            log = folder / "log"
            assert done.returncode == 0, done.stderr + (log.read_text() if log.exists() else "")

        if primary:
            call("pg_basebackup", "--dbname", primary.url, "-R", "--checkpoint=fast", "--no-sync")
        else:
            login = ("-U", USER, "--pwfile=password", "-A", "scram-sha-256")
            call("initdb", *login, "-E", "UTF8", "--no-locale", "-N")
        with (folder / "data" / "postgresql.conf").open("a") as file:
            file.write(f"{_SETTINGS}{settings}port = {port}\n")
        call("pg_ctl", "start", "--wait", "--log=log")
        try:
            yield Server(port)
        finally:
            call("pg_ctl", "stop", "--wait", "--mode=immediate")


@pytest.fixture(scope="module")
def postgres():
    """A server for one test module. Tests that use it must be marked `server`."""
    if not (binaries := find_binaries()):
        pytest.skip("no PostgreSQL server is installed; on Debian, install `postgresql`")
    with running_server(binaries) as server:
        yield server


@pytest.fixture
def database(postgres, monkeypatch):
    """The server, emptied. Snapshots stay open until the test ends, as they do until the ingest stage's."""
    listers, list_partitions = [], PostgresSource.partitions

    def remembering(source, fingerprints):
        listers.append(source)
        return list_partitions(source, fingerprints)

    monkeypatch.setattr(PostgresSource, "partitions", remembering)
    postgres.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    yield postgres
    for source in listers:
        source.close()
