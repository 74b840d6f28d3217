"""`shardmill serve` against a plain FastAPI handler, with one row in each request, and its memory over time.

As a script, `serving.py KIND SPEC` runs such a handler on a free port, and prints its address.
"""

import asyncio
import itertools
import json
import re
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import pyarrow.parquet as pq

from harness.bench import ENVIRONMENT, GIB, SHARDMILL, Row, clicks
from harness.measure import measure, summed_pss

TURNS, TURN_SECONDS, CLIENTS = 5, 3, 32
REQUESTS, CHANGES = 100_000, 10
HANDLERS = {"load": "a handler that calls `load`'s model", "graph": "one that parses nothing"}


def rows() -> Iterator[Row]:
    spec = (folder := clicks(100_000, 1)) / "parquet.yaml"
    shutil.rmtree(folder / ".shardmill", ignore_errors=True)
    for seed in (0, 1):  # two versions, to switch between
        settings = ["--set", "sources.0.split=null", "--set", f"train.seed={seed}", "--set", "gate=[]"]
        measure([SHARDMILL, "run", spec, *settings], env=ENVIRONMENT, memory=False)
    table = pq.read_table(next(folder.rglob("*.parquet"))).drop_columns("label")
    bodies = [json.dumps({"instances": [row]}).encode() for row in table.slice(0, 1000).to_pylist()]
    commands = {"ours": [SHARDMILL, "serve", spec, "--port", "0"]}
    commands |= {kind: [sys.executable, "-P", __file__, kind, spec] for kind in HANDLERS}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(_running(command)) for name, command in commands.items()}
        rates, medians = ({name: list[float]() for name in servers} for _ in range(2))
        for _, (name, (url, _)) in itertools.product(range(TURNS), servers.items()):
            many, one = (asyncio.run(_load(url, bodies, count, TURN_SECONDS)) for count in (CLIENTS, 1))
            rates[name].append(len(many) / TURN_SECONDS)
            medians[name].append(1000 * statistics.median(one))
        rate, median = (
            {name: statistics.median(each[name]) for name in servers} for each in (rates, medians)
        )
        for kind, peer in HANDLERS.items():
            ours, theirs = f"{rate['ours']:,.0f} requests/s", f"{peer}: {rate[kind]:,.0f}"
            yield Row(f"Serving {CLIENTS} clients", ours, theirs, rate["ours"] / rate[kind], 4)
        for kind, peer in HANDLERS.items():
            ours, theirs = f"{median['ours']:.2f} ms", f"{peer}: {median[kind]:.2f} ms"
            yield Row("One client's median", ours, theirs, median["ours"] / median[kind], 1, True)
        yield _memory(*servers["ours"], spec, bodies)


def _memory(url: str, server: psutil.Process, spec: Path, bodies: list[bytes]) -> Row:
    """Send a tenth of the requests to each of ten versions. `_load` fails on any answer but 200."""
    sizes, sent, first = [], 0, asyncio.run(_version(url, bodies[0]))
    for change in range(1, CHANGES + 1):
        measure([SHARDMILL, "rollback", spec, "--to", first + change - 2], env=ENVIRONMENT, memory=False)
        while sent < change * REQUESTS // CHANGES or asyncio.run(_version(url, bodies[0])) < first + change:
            sent += len(asyncio.run(_load(url, bodies, CLIENTS, 1)))
        sent += len(asyncio.run(_load(url, bodies, CLIENTS, 2)))
        sizes.append(summed_pss(server) / GIB)
    what = f"Memory after {sent:,} requests and {CHANGES} versions"
    return Row(
        what, f"{sizes[-1]:.2f} GiB", f"after the first: {sizes[0]:.2f} GiB", sizes[-1] / sizes[0], 1.1, True
    )


@contextmanager
def _running(command: list[Any]) -> Iterator[tuple[str, psutil.Process]]:
    """Run a server, and yield the first address that it prints."""
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            found = next(filter(None, (re.search(r"http://127\S+", line) for line in process.stderr)))
            yield found[0], psutil.Process(process.pid)
        finally:
            process.terminate()


async def _post(url: str, streams: Any, body: bytes) -> bytes:
    """Make one request by hand, because a real client would take more time than the servers do."""
    (reader, writer), path = streams, urlsplit(url).path
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    headers = await reader.readuntil(b"\r\n\r\n")
    if not headers.startswith(b"HTTP/1.1 200"):
        raise SystemExit(f"{url} answered {headers!r}")
    return await reader.readexactly(int(headers.split(b"content-length: ")[1].split()[0]))


async def _version(url: str, body: bytes) -> int:
    streams = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    try:
        return json.loads(await _post(url, streams, body))["version"]
    finally:
        streams[1].close()


async def _load(url: str, bodies: list[bytes], clients: int, seconds: float) -> list[float]:
    """Have each client send one request after another, and return the seconds of those that ended in time."""
    latencies, turns, end = [], itertools.cycle(bodies), time.perf_counter() + seconds

    async def client() -> None:
        streams = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        while (started := time.perf_counter()) < end:
            await _post(url, streams, next(turns))
            if (now := time.perf_counter()) < end:
                latencies.append(now - started)
        streams[1].close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return latencies


def _plain_handler(kind: str, spec: str) -> None:
    """Serve a handler that builds a DataFrame, and gives it to `load`'s model or to the SavedModel."""
    import fastapi
    import pandas as pd
    import tensorflow as tf
    import uvicorn

    import shardmill

    model, app = shardmill.load(spec), fastapi.FastAPI()
    graph = model._scorer.model.serve
    inputs = graph.structured_input_signature[1]

    # In FastAPI's threads, the same handler would serve fewer requests a second.
    @app.post("/predict")
    async def predict(request: dict[str, Any]) -> dict[str, Any]:
        frame = pd.DataFrame(request["instances"])
        if kind == "load":
            return {"predictions": model.predict(frame).drop(columns="error").to_dict("records")}
        tensors = {
            name: tf.constant(
                frame[name].to_numpy(object, na_value="")
                if each.dtype == tf.string
                else frame[name].to_numpy(float)
            )
            for name, each in inputs.items()
        }
        return {"predictions": graph(**tensors)["probability"].numpy().tolist()}

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/predict", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    _plain_handler(*sys.argv[1:])
