"""Start a run from a command or from Python: bring up Prefect, and end with a summary whatever happens."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shardmill import progress
from shardmill.spec.load import GivenSpec

from ..run.run import Run, current_run
from ..workers.processes import keep_libraries_quiet
from .servers import temporary_server

_NOT_RECORDED = "(not recorded)"  # an override or a dictionary may hold a secret


def run(
    spec: GivenSpec,
    until: str | None,
    force: str | None,
    overrides: Mapping[str, Any] | None,
    trial: str | None = None,
) -> dict[str, Any]:
    """Do what `shardmill.run` documents."""
    return conduct(Run(), spec, until, force, overrides or {}, trial)


def conduct(
    this: Run,
    spec: GivenSpec,
    until: str | None,
    force: str | None,
    overrides: Mapping[str, Any],
    trial: str | None,
) -> dict[str, Any]:
    """Take a run from opening its spec to its summary, and raise its failure if it has one."""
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
    log = this.worker.log
    # Only Prefect knows whether a server is configured, and one can start in the time that its import takes.
    may_need_one = "prefect" not in sys.modules and not os.environ.get("PREFECT_API_URL")
    with ExitStack() as stack:
        spare = stack.enter_context(temporary_server(log)) if may_need_one else None
        from .flow import pipeline
        from .prefect_setup import logging_to, prefect_server, wait_until_recorded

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
