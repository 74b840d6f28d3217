"""A stock Prefect server on loopback, with settings and a database of its own."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.waiting import wait_for


def isolated_environment(home):
    """Return this process's environment without the user's Prefect settings, and with `home` as its home."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    quiet = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
    return {**others, **quiet, "PREFECT_HOME": str(home)}


@contextlib.contextmanager
def serving(environment):
    """Run a server in the environment's PREFECT_HOME, and yield the environment pointed at that server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
    settings = {
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    }
    (home := Path(environment["PREFECT_HOME"])).mkdir(parents=True, exist_ok=True)
    with (home / "server.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment | settings,
            stdout=log,
            stderr=log,
        )
    try:
        wait_for(lambda: _is_healthy(url), process, what="the Prefect server", pause=0.2)
        yield {**environment, "PREFECT_API_URL": url}
    finally:
        process.kill()
        process.wait()


def _is_healthy(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).raise_for_status()
