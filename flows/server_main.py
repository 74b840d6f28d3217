"""The temporary Prefect server, on a socket that the parent has bound to loopback."""

import gc
import socket
import sys

from .processes import die_with_parent


def main() -> None:
    die_with_parent()
    gc.disable()  # start-up makes many objects and little garbage
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=True, final=True)
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
