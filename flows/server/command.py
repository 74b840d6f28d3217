"""Run the server, from loading the first version to draining on a signal."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from shardmill import progress
from shardmill.spec.pipeline import Spec

from ..listening import listen, url_of
from ..run.display import Display
from .app import make_app
from .guard import Guard
from .live import Live

TOKEN = "SHARDMILL_SERVE_TOKEN"
_DRAIN_SECONDS = 25  # Kubernetes kills a container 30 seconds after its SIGTERM
_IDLE_SECONDS = (
    75  # longer than load balancers keep an idle connection, so that they are the ones to close it
)


def serve(read_spec: Callable[[], Spec], host: str, port: int, display: Display) -> None:
    """Do `shardmill serve`, until SIGTERM or Ctrl-C."""
    live, token = Live(read_spec(), read_spec), os.environ.get(TOKEN, "").strip()
    refusal = f"Anyone who can reach {host} could use the model. To listen beyond loopback, set {TOKEN}."

    def listener() -> socket.socket:
        return listen(host, port, None if token else refusal, "Take another with `--port N`.")

    listener().close()  # a bad address is refused at once, and yet the port opens only when it can answer
    display.begin("loading")
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(live, listener, token, display))


async def _serve(live: Live, listener: Callable[[], socket.socket], token: str, display: Display) -> None:
    await live.start()
    following = asyncio.create_task(live.follow())
    try:
        config = uvicorn.Config(
            Guard(make_app(live, bool(token)), token),
            lifespan="off",
            ws="none",
            access_log=False,
            log_level="error",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        with listener() as bound:
            url, number = url_of(bound), live.scorer.version.number
            display.finish(f"Version {number} is being served at {url}/v1/models/{live.name}:predict")
            display.show(progress.Note(f"Its inputs are described at {url}/docs. Press Ctrl-C to stop it."))
            await uvicorn.Server(config).serve([bound])
    finally:
        following.cancel()
        live.scorer.kill()
