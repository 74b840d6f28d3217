"""The main program of a Prefect server that `servers` starts.

Its arguments are the number of a socket that the parent has bound, and "lasting" or "temporary". A temporary
server has no UI and no scheduler.
"""

import gc
import socket
import sys

from ..workers.processes import die_with_parent


def main() -> None:
    """Serve Prefect's API until this process is stopped or its parent is gone."""
    die_with_parent()
    gc.disable()  # start-up makes many objects and little garbage
    import uvicorn
    from prefect.server.api.server import create_app

    from .report_links import add_report_routes

    app = create_app(ephemeral=sys.argv[2] == "temporary", final=True)
    add_report_routes(app)
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
