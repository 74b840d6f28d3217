"""The Prefect flow. Prefect retries the stages and shows hits and misses; the store decides them."""

import time
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import flow, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run, task_run
from prefect.states import Cancelled, Completed, State

from shardmill import progress
from shardmill.errors import ShardmillError
from shardmill.spec.pipeline import Stage

from .session import current_session

_CANCEL_POLL_SECONDS = 2
_FIRST_DELAY_SECONDS = 1
_LONGEST_DELAY_SECONDS = 300


class _Cancelled(ShardmillError):
    pass


class _CancelWatch:
    """The UI's Cancel only marks a run; with no Prefect worker above it, the run must notice by itself."""

    def __init__(self, run: UUID) -> None:
        self._run, self._due = run, time.monotonic() + _CANCEL_POLL_SECONDS

    def __call__(self) -> None:
        if time.monotonic() < self._due:
            return
        # A server that is briefly away must not end hours of work.
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            state = client.read_flow_run(self._run).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                raise _Cancelled("The run was cancelled in Prefect. Finished work is kept.")
        self._due = time.monotonic() + _CANCEL_POLL_SECONDS


def _is_transient(_task: Any, _run: Any, state: State) -> bool:
    return isinstance(state.data, ShardmillError) and state.data.transient


@task(cache_policy=NO_CACHE, persist_result=False, retry_condition_fn=_is_transient)
def _run_stage(stage: Stage, after: object) -> State:
    """`after` is the stage before's result, which links the two in Prefect's graph."""
    session, logger = current_session.get(), get_run_logger()

    def relay(event: progress.Event) -> None:
        session.display.show(event)
        if isinstance(event, progress.Note):
            (logger.warning if event.warning else logger.info)(event.text)

    progress.listen(relay)
    try:
        result = session.attempt(stage)
    except ShardmillError as error:
        if error.transient and task_run.run_count <= session.settings(stage).retries:
            relay(progress.Note(f"{stage}: {error} Trying again.", warning=True))
        raise
    finally:
        progress.listen(session.display.show)
    logger.info(result.detail)
    return Completed(name="Completed" if result.ran else "Cached", message=result.detail, data=result)


@flow(name="shardmill", persist_result=False)
def pipeline(spec: str, until: Stage | None, force: Stage | None, overrides: list[str]) -> State | None:
    """The parameters are the run's record in Prefect. `overrides` are keys only: a value may be a secret."""
    session, result = current_session.get(), None
    session.flow_run = UUID(flow_run.id)
    session.worker.check = _CancelWatch(session.flow_run)
    for stage in session.build.stages:
        retries = session.settings(stage).retries
        delays = [min(_FIRST_DELAY_SECONDS * 4.0**n, _LONGEST_DELAY_SECONDS) for n in range(min(retries, 8))]
        named = _run_stage.with_options(
            name=stage, task_run_name=stage, retries=retries, retry_delay_seconds=delays
        )
        try:
            session.worker.check()
            result = named(stage, result)
        except _Cancelled as error:
            return Cancelled(message=str(error), data=error)
    return None
