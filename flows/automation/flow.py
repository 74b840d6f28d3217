"""The Prefect flow, which is also the entrypoint of deployments, and its task for each stage.

Prefect retries a stage and shows whether it was cached. The store, and not Prefect, decides what is cached.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import flow, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run, task_run
from prefect.states import Cancelled, Completed, Failed, State

from shardmill import progress
from shardmill.errors import ShardmillError
from shardmill.spec.load import parse_overrides
from shardmill.spec.pipeline import StageName
from shardmill.wording import plural, printable

from ..plan.summary import VERDICTS
from ..run.run import Run, Stopped, current_run
from ..stages.registry import STAGE_CLASSES
from .artifacts import ProgressBar, post_ending, post_table, unlinked
from .notifying import notify
from .prefect_setup import IN_THE_FILE, logging_to, ui_address, unlink_logs
from .scheduled_runs import Identity, all_overrides, identify, is_made_up, skip_missed

_CANCEL_POLL_SECONDS = 2
_FIRST_DELAY_SECONDS = 1
_LONGEST_DELAY_SECONDS = 300
_CANCELLED = "The run was cancelled in Prefect. Finished work is kept."


def _is_cancelled(run: UUID | None) -> bool:
    # A server that is briefly away must not end hours of work.
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        state = client.read_flow_run(run).state if run else None
        return bool(state and (state.is_cancelling() or state.is_cancelled()))
    return False


class _CancelWatch:
    """Raises once the run is cancelled in the UI. Without a Prefect worker, nothing else would end it."""

    def __init__(self, run: UUID) -> None:
        self._run, self._due = run, time.monotonic() + _CANCEL_POLL_SECONDS

    def __call__(self) -> None:
        if time.monotonic() < self._due:
            return
        if _is_cancelled(self._run):
            raise Stopped(_CANCELLED)
        self._due = time.monotonic() + _CANCEL_POLL_SECONDS


def _identity() -> Identity:
    """Return the identity of this flow run's spec, even if the spec could not be loaded."""
    if (run := current_run.get(None)) and run.is_opened:
        return Identity(run.context.spec.name, run.context.spec.schedule.notify)
    return identify(flow_run.parameters)


def _on_crash(flow: Any, flow_run: FlowRun, state: State) -> None:
    """Send the spec's notification. Prefect's runner or worker calls this when the run's process has died."""
    is_build = flow_run.deployment_id and not flow_run.parameters.get("trial")
    if is_build and (spec := identify(flow_run.parameters)).notify:
        places = {"Prefect": ui_address(f"runs/flow-run/{flow_run.id}")}
        notify(spec.notify, f"Shardmill {spec.name}: crashed", state.message or "", places)


def _run_name() -> str:
    """Return the name that someone has typed for the run, or else the spec's."""
    this, trial = _this_flow_run(), flow_run.parameters.get("trial")
    if this.deployment_id and not is_made_up(this.name):
        return this.name
    return f"{_identity().name}, trial {trial}" if trial else _identity().name


@flow(name="shardmill", flow_run_name=_run_name, persist_result=False, on_crashed=[_on_crash])
def pipeline(
    spec: str,
    until: StageName | None = None,
    force: StageName | None = None,
    overrides: dict[str, Any] | None = None,
    trial: str | None = None,
    set: str = "",
) -> State:
    """Run a Shardmill spec, reusing what is cached.

    Args:
        spec: The spec file, as a path on the machine that does the work.
        until: Stop after this stage.
        force: Redo this stage and all after it, cached or not.
        overrides: Dotted spec keys and their values, as in {"train.epochs": 5}. Prefect stores these,
            so give no secrets here.
        trial: A name under which to try the settings. A trial never publishes, and moves no baseline.
        set: More overrides, as KEY=VALUE with semicolons between them, such as checks.drift=warn.
            Prefect stores these too.
    """
    unlink_logs()
    if run := current_run.get(None):  # a command has opened the run already, with the real overrides
        with _relaying(run):
            return _conduct(run)
    run = Run()
    token = current_run.set(run)
    try:
        with _relaying(run):
            return _open_and_conduct(run, spec, until, force, all_overrides(spec, overrides), trial, set)
    except BaseException as error:
        run.settle(error)
        raise
    finally:
        current_run.reset(token)
        run.display.close(run.summary)


def _open_and_conduct(
    run: Run,
    spec: str,
    until: StageName | None,
    force: StageName | None,
    overrides: dict[str, Any],
    trial: str | None,
    settings: str,
) -> State:
    """Do a run that a deployment has started, and which no command has therefore opened."""
    # The engine would follow a failed state with a traceback of its own, below the message that matters.
    logging.getLogger("prefect.flow_runs").addFilter(
        lambda record: not (run.failure and str(record.msg).startswith("Engine execution exited"))
    )
    with run.only_warning("Missed runs were not skipped"):
        if missed := not trial and skip_missed(_this_flow_run()):
            progress.emit(progress.Note(f"This run also stands for {plural(missed, 'missed run')}."))
    state = None
    try:
        overrides = overrides | parse_overrides(
            [each.strip() for each in settings.split(";") if each.strip()]
        )
        with run.opened(Path(spec), until, force, overrides, trial), logging_to(run.worker.log):
            state = _conduct(run)
    except Exception as error:
        return state or _end(run, error)
    return state


def _this_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def _link(run: Run) -> str | None:
    return ui_address(f"runs/flow-run/{_this_flow_run().id}") if run.has_ui else None


def _conduct(run: Run) -> State:
    """Run each stage as a task, and return the flow's final state."""
    run.flow_run, result = _this_flow_run().id, None
    run.check = _CancelWatch(run.flow_run)
    if link := _link(run):
        run.display.show(progress.Note(f"In Prefect: {link}"))
    try:
        for stage in run.context.stages:
            run.check()
            result = _run_stage(run, stage, result)
    except Exception as error:
        return _end(run, error)
    return _end(run, None)


def _end(run: Run, error: Exception | None) -> State:
    """Settle the run, tell Prefect and the spec's `notify` how it ended, and return the final state."""
    run.settle(error)
    summary, spec, this = run.summary, _identity(), _this_flow_run()
    if isinstance(run.failure, Stopped):
        return Cancelled(message=str(run.failure), data=run.failure)
    if run.failure:
        if not summary.stages:  # otherwise the failed task has logged it
            progress.emit(progress.Log(str(run.failure), logging.ERROR))
        if spec.notify and not flow_run.parameters.get("trial"):
            subject = f"Shardmill {spec.name}: {summary.verdict.lower()}"
            places = {"Report": summary.report, "Prefect": _link(run)}
            with run.only_warning("No notification was sent"):
                notify(spec.notify, subject, str(run.failure), places)
    with run.only_warning("Prefect did not get the run's summary"), get_client(sync_client=True) as client:
        post_ending(spec.name, summary)
        # A tag, because automations and the UI's filters know only the standard names of states.
        tags = [tag for tag in this.tags if tag not in VERDICTS]
        client.update_flow_run(this.id, tags=[*tags, summary.outcome])
    if run.failure:
        return Failed(message=_as_text(f"{summary.verdict}. {run.failure}"), data=run.failure)
    return Completed(message=f"{summary.verdict}.")


@contextmanager
def _relaying(run: Run, advance: Callable[[float], None] | None = None) -> Iterator[None]:
    """Pass the block's progress events on to the terminal and to Prefect's logs."""
    logger = get_run_logger()

    def relay(event: progress.Event) -> None:
        run.display.show(event)
        if isinstance(event, progress.Note):
            logger.log(logging.WARNING if event.warning else logging.INFO, printable(event.text))
        elif isinstance(event, progress.Log):
            logger.log(event.level, printable(event.text), extra={IN_THE_FILE: True})
        elif isinstance(event, progress.Epoch):
            if run.on_epoch:
                run.on_epoch(event)
        elif advance:
            advance(event.share)

    before = progress.listen(relay)
    try:
        yield
    finally:
        progress.listen(before)


def _as_text(text: str) -> str:
    return unlinked(printable(text))


def _is_transient(_task: Any, _run: Any, state: State) -> bool:
    return isinstance(state.data, ShardmillError) and state.data.transient


@task(task_run_name="{stage}", cache_policy=NO_CACHE, persist_result=False, retry_condition_fn=_is_transient)
def _stage_task(stage: StageName, after: object) -> State:
    """Make one attempt at the stage. `after` is the last stage's result, which links them in the graph."""
    run, title = current_run.get(), STAGE_CLASSES[stage].progress_bar
    bar = ProgressBar(run.context.spec.name, title) if title else None
    with _relaying(run, bar.advance if bar else None):
        try:
            result = run.attempt(stage)
        except TerminationSignal:  # which is how Prefect's runner cancels a run
            if not _is_cancelled(run.flow_run):
                raise
            run.stopped = Stopped(_CANCELLED)
            return Cancelled(message=_CANCELLED)
        except Stopped as error:
            run.stopped = error
            return Cancelled(message=str(error))
        except ShardmillError as error:
            if error.transient and task_run.run_count <= run.settings(stage).retries:
                progress.emit(progress.Note(f"{stage}: {error} Trying again.", warning=True))
            elif not error.transient:
                _post_tables(run, stage)  # a refusal's findings are what its reader wants most
            raise
        if bar:
            bar.finish()
        _post_tables(run, stage)
    name = "Retried" if task_run.run_count > 1 else "Completed" if result.ran else "Cached"
    return Completed(name=name, message=_as_text(f"{stage}: {result.detail}"), data=result)


def _post_tables(run: Run, stage: StageName) -> None:
    with run.only_warning(f"Prefect did not get the artifacts of {stage}"):
        for table in STAGE_CLASSES[stage](run.context).tables():
            post_table(run.context.spec.name, table)


def _run_stage(run: Run, stage: StageName, after: object) -> object:
    """Run the stage as a task of its own name, with the spec's retries and ever longer pauses."""
    retries = run.settings(stage).retries
    delays = [min(_FIRST_DELAY_SECONDS * 4.0**n, _LONGEST_DELAY_SECONDS) for n in range(min(retries, 8))]
    named = _stage_task.with_options(name=stage, retries=retries, retry_delay_seconds=delays)
    try:
        return named(stage, after)
    finally:
        if run.stopped:
            raise run.stopped
