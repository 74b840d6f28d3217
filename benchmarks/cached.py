"""A fully cached run against a Prefect server that is already up."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

import httpx
from bench import ENVIRONMENT, SHARDMILL, Row, clicks
from measure import measure

_REPEATS = 5


@contextlib.contextmanager
def _server() -> Iterator[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "prefect",
        "server",
        "start",
        "--no-ui",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    url = f"http://127.0.0.1:{port}/api"
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                httpx.get(f"{url}/health", trust_env=False)
                break
            time.sleep(0.2)
        yield {**ENVIRONMENT, "PREFECT_API_URL": url}
    finally:
        process.terminate()
        process.wait()


def rows() -> Iterator[Row]:
    command = [SHARDMILL, "run", clicks(1_000_000, 4) / "csv.yaml", "--until", "materialize", "--json"]
    with _server() as environment:
        measure(command, env=environment, memory=False)
        pairs = [
            [
                measure(each, env=environment, memory=False)
                for each in (command, [sys.executable, "-c", "from prefect import flow"])
            ]
            for _ in range(_REPEATS)
        ]
    assert all(json.loads(run.stdout)["outcome"] == "unchanged" for run, _ in pairs)
    ours, imported = (min(pair[side].seconds for pair in pairs) for side in (0, 1))
    yield Row(
        "Fully cached run",
        f"{ours:.2f} s",
        f"importing Prefect {imported:.2f} s",
        ours / imported,
        3,
        at_most=True,
    )
