"""The main program of a Prefect server that `servers` starts.

Its arguments are the number of a socket that the parent has bound, and "lasting" or "temporary". A temporary
server has no UI and no scheduler. Nothing touches the database until the first request arrives, so the parent
may start a server before it knows whether it needs one.
"""

import asyncio
import os
import signal
import socket
import sys
from multiprocessing import connection

import uvicorn

from ..workers.processes import collect_seldom, die_with_parent, importing


def main() -> None:
    """Serve Prefect's API until this process is stopped or its parent is gone."""
    die_with_parent()
    is_temporary = sys.argv[2] == "temporary"
    with importing():
        from prefect.server.api.server import create_app

        from .report_links import add_report_routes

        _spare_repeated_work()
        app = create_app(ephemeral=is_temporary)
        add_report_routes(app)
    collect_seldom()
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1)
    listener = socket.socket(fileno=int(sys.argv[1]))
    connection.wait([listener])
    (_TemporaryServer if is_temporary else uvicorn.Server)(config).run([listener])


class _TemporaryServer(uvicorn.Server):
    """Ends as soon as it is told to and Prefect has stored what it holds, since its one client is done."""

    async def main_loop(self) -> None:
        told = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
        if not self.should_exit:  # as it would after a signal that came while the server was starting
            await told.wait()
        await self.lifespan.shutdown()
        os._exit(0)


def _spare_repeated_work() -> None:
    """Shorten the server's start, without altering what it does."""
    from prefect.logging import configuration
    from prefect.server import api
    from prefect.settings import Settings

    # Prefect spells all its settings out to key its cache of applications. Here they never change.
    Settings.hash_key = lambda self: str(id(self))  # type: ignore[method-assign]
    # It would read its logging settings anew for each of its own clients.
    configuration.ensure_logging_setup()
    configuration.setup_logging = lambda incremental=None: configuration.PROCESS_LOGGING_CONFIG
    # FastAPI builds all the routes that it passes on its way to the one that a request wants.
    used = (api.csrf_token, api.admin, api.flows, api.flow_runs, api.logs, api.artifacts, api.events)
    first = [each.router for each in used]
    api.server.API_ROUTERS = (*first, *(each for each in api.server.API_ROUTERS if each not in first))  # type: ignore[assignment]


if __name__ == "__main__":
    main()
