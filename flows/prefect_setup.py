"""Give the flow a Prefect server, and keep Prefect's logging off the terminal."""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO
from urllib.parse import urlsplit
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from shardmill.errors import ShardmillError

from .processes import Child

_START_SECONDS = 300  # a first start migrates the database
_RECORDING_SECONDS = 15
_SERVER_ENVIRONMENT = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
    "PREFECT_SERVER_UI_ENABLED": "false",
}


@contextmanager
def logging_to(log: IO[str]) -> Iterator[None]:
    """Prefect has console handlers on its own loggers and on the root; point them all at the log."""
    loggers = [logging.getLogger(), *map(logging.getLogger, list(logging.root.manager.loggerDict))]
    consoles = [
        (logger, handler)
        for logger in loggers
        for handler in logger.handlers
        if isinstance(handler, PrefectConsoleHandler)
    ]
    to_file = logging.StreamHandler(log)
    to_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    for logger, console in consoles:
        logger.removeHandler(console)
        logger.addHandler(to_file)
    try:
        yield
    finally:
        for logger, console in consoles:
            logger.removeHandler(to_file)
            logger.addHandler(console)


@contextmanager
def prefect_server(log: IO[str]) -> Iterator[bool]:
    """Use the configured server, or else one that lasts for the block. Yields whether it is temporary."""
    if url := get_current_settings().api.url:
        _check_reachable(url)
        yield False
        _drain()
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        server = Child("server_main", listener.fileno(), log, _SERVER_ENVIRONMENT)
    try:
        # The socket listens already, so the request simply waits for the server.
        try:
            httpx.get(
                f"{url}/health", timeout=_START_SECONDS, trust_env=False, verify=False
            ).raise_for_status()
        except httpx.HTTPError as error:
            raise ShardmillError(f"Prefect's temporary server did not start ({error}).") from error
        with temporary_settings({PREFECT_API_URL: url}):
            try:
                yield True
            finally:
                _drain()
    finally:
        server.end(grace_seconds=3)


def _check_reachable(url: str) -> None:
    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            address = urlsplit(url).netloc.rpartition("@")[2]
            raise ShardmillError(
                f"The Prefect server at {address} does not answer. Start it, "
                "or unset PREFECT_API_URL to run without one."
            )


def _drain() -> None:
    EventsWorker.drain_all(timeout=_RECORDING_SECONDS)
    APILogWorker.drain_all(timeout=_RECORDING_SECONDS)


def wait_until_recorded(flow_run: UUID, tasks: int) -> None:
    """Task states reach the database through events, which a server stopped too early would lose."""
    _drain()
    deadline, mine = time.monotonic() + _RECORDING_SECONDS, FlowRunFilter(id=FlowRunFilterId(any_=[flow_run]))
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            if (
                sum(
                    bool(run.state and run.state.is_final())
                    for run in client.read_task_runs(flow_run_filter=mine)
                )
                >= tasks
            ):
                return
            time.sleep(0.05)
