"""The main program of a Prefect server that `servers` starts.

Its arguments are the number of a socket that the parent has bound, and "lasting" or "temporary". A temporary
server has no UI and no scheduler. Nothing touches the database until the first request arrives, so the parent
may start a server before it knows whether it needs one.
"""

import socket
import sys
from multiprocessing import connection

from ..workers.processes import collect_seldom, die_with_parent, importing


def main() -> None:
    """Serve Prefect's API until this process is stopped or its parent is gone."""
    die_with_parent()
    with importing():
        import uvicorn
        from prefect.server.api.server import create_app

        from .report_links import add_report_routes

        _spare_repeated_work()
        app = create_app(ephemeral=sys.argv[2] == "temporary")
        add_report_routes(app)
    collect_seldom()
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1)
    listener = socket.socket(fileno=int(sys.argv[1]))
    connection.wait([listener])
    uvicorn.Server(config).run([listener])


def _spare_repeated_work() -> None:
    """Take a second off the server's start. Neither change alters what it does."""
    from cachetools import LRUCache, cached
    from cachetools.keys import hashkey
    from prefect.server import api
    from prefect.settings import Settings

    # Starting spells the same settings out eight times. Each result holds its settings, so no id is reused.
    spell = Settings.to_environment_variables

    @cached(LRUCache(8), lambda settings, *flags, **named: hashkey(id(settings), *flags, **named))
    def spelt(settings: Settings, *flags: bool, **named: bool) -> tuple[dict[str, str], Settings]:
        return spell(settings, *flags, **named), settings

    Settings.to_environment_variables = lambda *given, **named: dict(spelt(*given, **named)[0])  # type: ignore[method-assign]
    # FastAPI builds all the routes that it passes on its way to the one that a request wants.
    used = (api.csrf_token, api.admin, api.flows, api.flow_runs, api.logs, api.artifacts, api.events)
    first = [each.router for each in used]
    api.server.API_ROUTERS = (*first, *(each for each in api.server.API_ROUTERS if each not in first))  # type: ignore[assignment]


if __name__ == "__main__":
    main()
