"""Start a run from a command or from Python: bring up Prefect, and end with a summary whatever happens."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from shardmill import progress

from ..workers.processes import keep_libraries_quiet
from .servers import Server, temporary_server

if TYPE_CHECKING:  # a server is to start before these are imported
    from shardmill.spec.load import GivenSpec

    from ..run.run import Run

_NOT_RECORDED = "(not recorded)"  # an override or a dictionary may hold a secret
_spare: ContextVar[Server | None] = ContextVar("spare", default=None)


def run(
    spec: GivenSpec,
    until: str | None,
    force: str | None,
    overrides: Mapping[str, Any] | None,
    trial: str | None = None,
) -> dict[str, Any]:
    """Do what `shardmill.run` documents."""
    with spare_server():
        from ..run.run import Run

        return conduct(Run(), spec, until, force, overrides or {}, trial)


@contextmanager
def spare_server() -> Iterator[Server | None]:
    """Start a temporary server in case one is needed, since its start is most of a short run.

    Only Prefect knows whether another is configured, and importing it takes about as long. The run's log is
    not open yet, so the server has one of its own. A block inside another gets the same server.
    """
    with ExitStack() as stack:
        if not _spare.get() and "prefect" not in sys.modules and not os.environ.get("PREFECT_API_URL"):
            with suppress(OSError):  # the run tries again if it needs one, and reports a failure as its own
                output = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
                server = stack.enter_context(temporary_server(output))
                stack.callback(_spare.reset, _spare.set(server))
        yield _spare.get()


def conduct(
    this: Run,
    spec: GivenSpec,
    until: str | None,
    force: str | None,
    overrides: Mapping[str, Any],
    trial: str | None,
) -> dict[str, Any]:
    """Take a run from opening its spec to its summary, and raise its failure if it has one."""
    from ..run.run import current_run

    progress.listen(this.display.show)
    token = current_run.set(this)
    try:
        with this.opened(spec, until, force, overrides, trial):
            recorded = dict.fromkeys(overrides, _NOT_RECORDED)
            path = _NOT_RECORDED if isinstance(spec, Mapping) else str(Path(spec).absolute())
            _run_flow(this, path, until, force, recorded, trial)
    except Exception as error:
        if this.is_settled and this.failure is None:
            progress.emit(progress.Note(f"The run's end was not recorded: {type(error).__name__}.", True))
        this.settle(error)
    except BaseException as error:
        try:
            this.settle(error)
        finally:  # also after a second interrupt
            error.summary = this.summary.as_json()  # type: ignore[attr-defined]
        raise
    finally:
        current_run.reset(token)
        progress.listen(None)
        this.display.close(this.summary)
    if this.failure:
        raise this.failure
    return this.summary.as_json()


def _run_flow(this: Run, *parameters: Any) -> None:
    """Import Prefect, find or start a server, and call the flow with these parameters."""
    keep_libraries_quiet()
    log, spare = this.worker.log, _spare.get()
    with ExitStack() as stack:
        if spare:
            stack.callback(_retire, spare, log)
        from ..report.page import load_templates
        from .flow import pipeline
        from .prefect_setup import load_engines, logging_to, prefect_server, wait_until_recorded

        # Now, while there is only the server to wait for.
        load_engines()
        load_templates()
        stack.enter_context(logging_to(log))
        temporary = stack.enter_context(prefect_server(log, spare))
        this.has_ui = not temporary
        try:
            state = pipeline(*parameters, return_state=True)
            if not this.is_settled:
                raise RuntimeError(f"Prefect ended the run early, in the state {state}.")
        finally:
            if temporary and this.flow_run:
                wait_until_recorded(this.flow_run, len(this.summary.stages))


def _retire(server: Server, log: IO[str]) -> None:
    """Stop the server, and add its output to the run's log."""
    server.stop()
    with suppress(OSError):  # a full disk
        server.output.seek(0)
        shutil.copyfileobj(server.output, log)
