"""Commands that read sources obey SIGTERM and Ctrl-C while they are blocked in a library."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support import ROOT
from tests.support.runs.commands import SHARDMILL, make_project
from tests.support.waiting import wait_for

# The command, with a listing that waits for SQLite's lock in a thread pool. No signal ends that wait, and
# Python joins the pool before it exits.
BLOCKED_IN_A_POOL = """
import pathlib, sqlite3, sys
from concurrent.futures import ThreadPoolExecutor
from shardmill._flows.cli.main import main
from shardmill.sources.csv.source import CsvSource

def wait():
    holder, reader = (sqlite3.connect("locked.db", timeout=600) for _ in range(2))
    holder.execute("BEGIN EXCLUSIVE")
    pathlib.Path("waiting").touch()
    reader.execute("SELECT * FROM sqlite_master")

CsvSource.partitions = lambda *_: ThreadPoolExecutor().submit(wait).result()
sys.exit(main())
"""


@contextmanager
def started(folder, *command):
    # A job in a shell's background inherits an ignored SIGINT.
    line = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(
        line, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def stopped(process, how):
    """Send the signal, check that the command ends cleanly, and return its standard output."""
    process.send_signal(how)
    out, errors = process.communicate(timeout=20)
    assert (process.returncode, errors.strip()) == (1, "Interrupted.")
    return out


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
@pytest.mark.parametrize("command", ["status", "predict"])
def test_a_database_that_never_answers(tmp_path, command, how):
    project = shutil.copytree(ROOT / "tests/fixtures/store-1", tmp_path / "project")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        address = f"host=127.0.0.1 port={silent.getsockname()[1]} connect_timeout=600"
        source = json.dumps({"database": address, "table": "trips"})
        rest = (
            ["--json", f"--set=sources=[{source}]"] if command == "status" else [source, "-o", "out.parquet"]
        )
        with started(project, SHARDMILL, command, "pipeline.yaml", *rest) as process, silent.accept()[0]:
            out = stopped(process, how)
    assert command != "status" or json.loads(out)["outcome"] == "failed"


def test_init_blocked_in_a_librarys_thread_pool(tmp_path):
    make_project(tmp_path, parts=1)
    with started(
        tmp_path, sys.executable, "-c", BLOCKED_IN_A_POOL, "init", "data", "-o", "new.yaml"
    ) as process:
        wait_for((tmp_path / "waiting").exists, process)
        stopped(process, signal.SIGTERM)
    assert not (tmp_path / "new.yaml").exists()
