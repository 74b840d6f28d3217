"""Start a Prefect server: a temporary one for a single run, or the lasting one of `shardmill ui`.

All use Prefect's usual database, so they show the same runs. Importing this module does not import Prefect,
which is slow to import and reads its settings from the environment at that moment.
"""

import secrets
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit

from shardmill import progress
from shardmill.errors import ShardmillError
from shardmill.storage.files import read_json, write_json
from shardmill.storage.locks import holding

from ..listening import listen, url_of
from ..workers.processes import Child, keep_libraries_quiet

if TYPE_CHECKING:  # a server is to start before it is imported
    from ..run.display import Display

_START_SECONDS = 300  # a first start migrates the database
_ADDRESS_VERSION = 1
_AUTH = "PREFECT_SERVER_API_AUTH_STRING"
_USUAL_HOSTS = ("127.0.0.1", "localhost")
# Prefect would record task states and events in batches, seconds after they happen.
_RECORD_AT_ONCE = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
}


@dataclass(frozen=True)
class Server:
    """A server that this process has started. `auth` is the USER:PASSWORD that was made for it, if any."""

    url: str
    auth: str | None
    child: Child
    output: IO[str]

    def stop(self) -> None:
        """End the server, after a moment in which it may close its database."""
        self.child.end(grace_seconds=3)

    def wait_until_ready(self, log: IO[str]) -> None:
        """Make the first request, at which the server opens its database, and wait for the answer.

        `log` is where the user will find the server's output.
        """
        import httpx

        try:
            health = httpx.get(
                f"{self.url}/api/health", timeout=_START_SECONDS, trust_env=False, verify=False
            )
            health.raise_for_status()
        except httpx.HTTPError as error:
            raise ShardmillError(f"Prefect's server did not start ({error}). See {log.name}.") from error


def serve_ui(host: str, port: int, display: "Display") -> None:
    """Do `shardmill ui`: run the lasting server until Ctrl-C, or say where it is running already."""
    keep_libraries_quiet()
    display.begin("starting")
    # Two servers would each schedule runs and fire automations from the one database.
    if url := running_server():
        if host not in _USUAL_HOSTS or urlsplit(url).port != port:
            raise ShardmillError(f"The Prefect UI is already running, at {url}. Stop that one first.")
        display.finish(f"The Prefect UI is already running, at {url}")
        return
    with suppress(KeyboardInterrupt), lasting_server(host, port) as server:
        display.finish(f"The Prefect UI is at {server.url}")
        configured = prefect_settings().api.url
        if configured and urlsplit(configured).port != urlsplit(server.url).port:
            text = "PREFECT_API_URL names another server, so runs started with it will not show here."
            display.show(progress.Note(text, warning=True))
        display.show(progress.Note("Press Ctrl-C to stop it."))
        status = server.child.process.wait()
        raise ShardmillError(f"Prefect's server ended with status {status}. See {_file('log')}.")


def temporary_server(log: IO[str]) -> AbstractContextManager[Server]:
    """Run a server without the UI or the scheduler during the block, on a free port of loopback.

    It has a password of its own, because the database may hold secrets and any local user can connect. Until
    `wait_until_ready` is called, it only loads Prefect.
    """
    environment = {
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PY_KEY_VALUE_DISABLE_BEARTYPE": "true",  # a library of Prefect's would compile checks of its types
        _AUTH: f"shardmill:{secrets.token_urlsafe()}",
    }
    return _serving(socket.create_server(("127.0.0.1", 0)), "temporary", log, environment)


@contextmanager
def lasting_server(host: str, port: int) -> Iterator[Server]:
    """Run a server with the UI and the scheduler during the block. `running_server` gives its address."""
    with (
        _listener(host, port) as listener,
        holding(_file("lock"), "Another `shardmill ui` or `shardmill schedule` is starting.", wait=False),
        _file("log").open("w") as log,
    ):
        url = url_of(listener)
        write_json(_file("json"), {"version": _ADDRESS_VERSION, "url": url})
        with _serving(listener, "lasting", log, _ui_environment(url)) as server:
            server.wait_until_ready(log)
            yield server


def running_server() -> str | None:
    """Return the address of the lasting server, or None if none is running.

    A killed server leaves its address file behind, so the address counts only while the lock is held.
    """
    if not (address := read_json(_file("json"))):
        return None
    try:
        with holding(_file("lock"), "", shared=True, wait=False):
            return None
    except ShardmillError:
        return (read_json(_file("json")) or address)["url"]


def prefect_settings() -> Any:
    """Return Prefect's current settings, importing Prefect if that has not happened yet."""
    from prefect.settings import get_current_settings

    return get_current_settings()


def _file(suffix: str) -> Path:
    """Return the path of the lasting server's lock, log or address file, in Prefect's home folder."""
    home = prefect_settings().home
    home.mkdir(parents=True, exist_ok=True)
    return home / f"shardmill-server.{suffix}"


def _ui_environment(url: str) -> dict[str, str]:
    """Return our defaults, as environment variables, for the settings that the user has left alone."""
    settings = prefect_settings()
    defaults = [
        # It is relative, so that the UI works under any host name and through a tunnel.
        ("ui", "api_url", "/api"),
        # Prefect would copy its pages into its own package, which may be read-only.
        ("ui", "static_directory", str(settings.home / "ui")),
        ("ui", "show_promotional_content", "false"),
        # Prefect would let any web page that the user opens read from the API.
        ("api", "cors_allowed_origins", url),
        # Kept in memory, the slot of a run on a work pool would never be freed after a restart.
        ("concurrency", "lease_storage", "prefect.server.concurrency.lease_storage.filesystem"),
    ]
    return {
        f"PREFECT_SERVER_{part}_{name}".upper(): value
        for part, name, value in defaults
        if name not in getattr(settings.server, part).model_fields_set
    }


def _listener(host: str, port: int) -> socket.socket:
    """Bind the port. Listening beyond loopback needs a password."""
    refusal = (
        f"Anyone who can reach {host} could run code here through Prefect. To listen beyond loopback, "
        "set PREFECT_SERVER_API_AUTH_STRING=USER:PASSWORD."
    )
    if_taken = (
        "Take another with `shardmill ui --port N`; or, if that is a Prefect server already, set "
        "PREFECT_API_URL to it."
    )
    return listen(host, port, None if prefect_settings().server.api.auth_string else refusal, if_taken)


@contextmanager
def _serving(bound: socket.socket, kind: str, log: IO[str], variables: dict[str, str]) -> Iterator[Server]:
    """Hand the socket to a server of this kind in a child process, which lasts for the block."""
    url = url_of(bound)
    # After this only the child listens, so a request waits for the server, or fails if that dies.
    with bound:
        child = Child(f"{__package__}.server_main", bound.fileno(), log, _RECORD_AT_ONCE | variables, [kind])
    server = Server(url, variables.get(_AUTH), child, log)
    try:
        yield server
    finally:
        server.stop()
