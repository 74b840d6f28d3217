"""The main program of a Prefect server that `servers` starts.

Its arguments are the number of a socket that the parent has bound, and "lasting" or "temporary". A temporary
server has no UI and no scheduler. Nothing touches the database until the first request arrives, so the parent
may start a server before it knows whether it needs one.
"""

import select
import socket
import sys

from ..workers.processes import collect_seldom, die_with_parent, importing


def main() -> None:
    """Serve Prefect's API until this process is stopped or its parent is gone."""
    die_with_parent()
    with importing():
        import uvicorn
        from prefect.server.api.server import create_app

        from .report_links import add_report_routes

        app = create_app(ephemeral=sys.argv[2] == "temporary")
        add_report_routes(app)
    collect_seldom()
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1)
    listener = socket.socket(fileno=int(sys.argv[1]))
    select.select([listener], [], [])
    # Once it has shut down, uvicorn raises the signal again. That spares the interpreter's slow exit.
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
