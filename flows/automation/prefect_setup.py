"""Connect this process to a Prefect server, and keep Prefect's logging off the terminal."""

import importlib
import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import IO, Any
from urllib.parse import urlsplit
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogHandler, APILogWorker, PrefectConsoleHandler
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, PREFECT_UI_URL, temporary_settings

from shardmill.errors import ShardmillError

from .artifacts import unlinked
from .servers import Server, prefect_settings, running_server, temporary_server

IN_THE_FILE = "shardmill_in_the_file"  # marks a record that a child has written to the log file itself
_RECORDING_SECONDS = 15
_ENGINES = (
    "anyio._backends._asyncio",
    "fastapi",
    "prefect.flow_engine",
    "prefect.task_engine",
    "prefect.utilities.visualization",
)


def load_engines() -> None:
    """Import ahead of need what Prefect imports as a flow and its first task start."""
    for name in _ENGINES:
        importlib.import_module(name)


@contextmanager
def logging_to(log: IO[str]) -> Iterator[None]:
    """Send to `log`, during the block, all that Prefect would print on the terminal.

    Prefect has console handlers both on its own loggers and on the root logger.
    """
    loggers = [logging.getLogger(), *map(logging.getLogger, list(logging.root.manager.loggerDict))]
    to_file = logging.StreamHandler(log)
    to_file.addFilter(lambda record: not hasattr(record, IN_THE_FILE))
    to_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    with ExitStack() as undo:
        for logger in loggers:
            for console in [each for each in logger.handlers if isinstance(each, PrefectConsoleHandler)]:
                logger.removeHandler(console)
                undo.callback(logger.addHandler, console)
                logger.addHandler(to_file)
                undo.callback(logger.removeHandler, to_file)
        yield


class _Unlinking(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return unlinked(super().format(record))


def unlink_logs() -> None:
    """Keep links out of what runs log to the server. Prefect's own lines quote an error's message too."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, APILogHandler):
                handler.setFormatter(_Unlinking())


@contextmanager
def prefect_server(log: IO[str], spare: Server | None = None) -> Iterator[bool]:
    """Point Prefect at a server during the block, and yield whether that server is a temporary one.

    The server is the configured one, or else that of `shardmill ui`, or else a temporary one. That is
    `spare`, if the caller has started one in case it is needed.
    """
    with ExitStack() as stack:
        is_temporary = not _point_at_lasting_server(stack)
        if is_temporary:
            server = spare or stack.enter_context(temporary_server(log))
            stack.enter_context(pointed_at(server.url, server.auth))
            server.wait_until_ready(log)
            stack.callback(drain)  # also after an error, since the server is about to go
        elif spare:
            spare.child.end()
        yield is_temporary
        if not is_temporary:
            drain()


def _point_at_lasting_server(stack: ExitStack) -> bool:
    """Point Prefect at the configured server or the UI's until the stack closes, and tell if there is one."""
    if prefect_settings().api.url:
        check_server()
        return True
    if not (url := running_server()):
        return False
    with pointed_at(url):
        if server_fault():  # a password on the UI must not stop the runs of those who lack it
            return False
    stack.enter_context(pointed_at(url))
    return True


def pointed_at(url: str, auth: str | None = None) -> AbstractContextManager[Any]:
    """Point Prefect at a server on this machine during the block.

    The password is `auth`, or else the client's configured one, or else the server's.
    """
    settings = prefect_settings()
    secret = settings.api.auth_string or settings.server.api.auth_string
    password = auth or (secret and secret.get_secret_value())
    updates: dict[Any, str] = {PREFECT_API_URL: f"{url}/api"}
    if password:
        updates[PREFECT_API_AUTH_STRING] = password
    if "ui_url" not in settings.model_fields_set:  # without the suffix, a link opens Prefect's outgoing UI
        updates[PREFECT_UI_URL] = f"{url}/v2"
    return temporary_settings(updates)


def check_server() -> None:
    """Raise an error that says what to do if the current server cannot be used."""
    if fault := server_fault():
        address = urlsplit(prefect_settings().api.url or "").netloc.rpartition("@")[2]
        raise ShardmillError(f"The Prefect server at {address} {fault}")


def server_fault() -> str | None:
    """Return what is wrong with the current server, as the end of a sentence, or None if it can be used."""
    try:
        with get_client(sync_client=True) as client:
            client.hello()  # unlike the health check, this needs the password
    except httpx.HTTPError as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
            return "refuses this client. Set PREFECT_API_AUTH_STRING, or for Prefect Cloud PREFECT_API_KEY."
        return "does not answer. Start it, or unset PREFECT_API_URL to run without one."
    return None


def ui_address(page: str = "") -> str | None:
    """Return the address of a page of the Prefect UI, or None if there is no UI.

    A password in the configured address is left out.
    """
    if not (url := prefect_settings().ui_url):
        return None
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/{page}"


def drain() -> None:
    """Wait until the events and log lines that Prefect sends in the background have gone to the server."""
    EventsWorker.drain_all(timeout=_RECORDING_SECONDS)
    APILogWorker.drain_all(timeout=_RECORDING_SECONDS)


def wait_until_recorded(flow_run: UUID, tasks: int) -> None:
    """Wait, for a few seconds at most, until the server has recorded the end of this many of the run's tasks.

    Task states reach the database through events, which a server that is stopped too early would lose.
    """
    drain()
    deadline, mine = time.monotonic() + _RECORDING_SECONDS, FlowRunFilter(id=FlowRunFilterId(any_=[flow_run]))
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            states = [run.state for run in client.read_task_runs(flow_run_filter=mine)]
            if sum(state.is_final() for state in states if state) >= tasks:
                return
            time.sleep(0.05)
