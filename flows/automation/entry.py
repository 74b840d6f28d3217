"""Start a run from a command or from Python: bring up Prefect, and end with a summary whatever happens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardmill import progress
from shardmill.spec.load import GivenSpec

from ..run.run import Run, current_run
from ..workers.processes import keep_libraries_quiet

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
    from .flow import pipeline
    from .prefect_setup import logging_to, prefect_server, wait_until_recorded

    with logging_to(this.worker.log), prefect_server(this.worker.log) as temporary:
        this.has_ui = not temporary
        try:
            state = pipeline(*parameters, return_state=True)
            if not this.is_settled:
                raise RuntimeError(f"Prefect ended the run early, in the state {state}.")
        finally:
            if temporary and this.flow_run:
                wait_until_recorded(this.flow_run, len(this.summary.stages))
