"""One run from its spec to its final summary, whether a command or a Prefect deployment started it."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID

import pyarrow as pa

from shardmill import progress
from shardmill.errors import ShardmillError, SpecError, explain, suggest
from shardmill.serving.publishing import Published
from shardmill.spec.load import GivenSpec, load_spec
from shardmill.spec.pipeline import STAGES, StageName, StageSpec
from shardmill.spec.variables import filled_in
from shardmill.storage.files import remove
from shardmill.storage.locks import holding
from shardmill.store.artifacts import Store

from ..plan.context import Context, Stop, start_context
from ..plan.summary import RunSummary, StageRecord
from ..stages.ingest import expects_new_data
from ..stages.registry import STAGE_CLASSES
from ..stages.stage import StageResult
from ..workers.threads import interruptibly, is_work_left_behind
from ..workers.worker import BEAM, Worker, timed_out
from .display import Display
from .log_file import log_path, open_log
from .tracking import track


class Stopped(ShardmillError):
    """A run was ended on purpose: cancelled in Prefect, or pruned by a search."""

    how: Stop = "cancelled"


class Run:
    """Makes the attempts at a spec's stages, and settles how the run ended.

    It exists before its spec is loaded, so that even a bad spec ends with a summary. `context` and `worker`
    are there once `is_opened` is true.
    """

    context: Context
    worker: Worker

    def __init__(self, display: Display | None = None) -> None:
        self.display, self.summary = display or Display(), RunSummary()
        self.is_opened = self.is_settled = False
        self.stopped: Stopped | None = None  # why a stage was ended on purpose
        self.failure: ShardmillError | None = None
        self._seconds_used = 0.0  # of the next attempt's time-out
        self.check: Callable[[], None] = lambda: None  # called often during a stage; raises to end it
        self.on_epoch: Callable[[progress.Epoch], None] | None = None  # raises to end the training
        self.flow_run: UUID | None = None
        self.has_ui = True  # not so on a temporary server

    @contextmanager
    def opened(
        self,
        given: GivenSpec,
        until: str | None,
        force: str | None,
        overrides: Mapping[str, Any],
        trial: str | None = None,
    ) -> Iterator[None]:
        """Load the spec, and hold its locks and its log for the block."""
        last, forced = _stage_name(until), _stage_name(force)
        spec = load_spec(given, overrides).as_trial(trial)
        worker = self.worker = Worker(train=spec.train)
        context = self.context = start_context(spec, worker, last, forced)
        store, name = context.store, context.cache.run_name
        context.overridden = list(overrides)
        self.display.title(f"{spec.name}, trial {trial}" if trial else spec.name)
        if overrides and "publish" in context.stages:
            text = "With these overrides, the run publishes its model if that passes the gate."
            self.display.show(progress.Note(f"{text} With `--trial NAME`, it would not."))
        with holding_spec(store, f"Another run of {spec.name}"), open_log(store, name) as worker.log:
            remove(store.scratch)  # what a killed run left
            self.summary, self.is_opened = context.summary, True
            self.summary.log = str(log_path(store, name))
            try:
                self.display.begin("starting")
                if context.is_build:
                    Published(store).clear_unfinished()
                self._warm_up()
                yield
            except BaseException as error:
                self.settle(error)  # while the locks still keep the store as the run left it
                raise
            finally:
                worker.stop()

    def _warm_up(self) -> None:
        """Have the worker load its libraries while Prefect loads, if there seems to be new data.

        Looking for it lists the sources, which can hang. So its time counts towards the time-out of ingest's
        first attempt.
        """
        context, started, is_new = self.context, time.monotonic(), False
        with suppress(Exception):  # it will come again in ingest
            limit = self._time_limit(self.settings("ingest").timeout)
            is_new = interruptibly(lambda: expects_new_data(context), limit)
        self._seconds_used = time.monotonic() - started
        if is_new:
            keeps_transform = context.spec.transform.refit != "always" and context.store.accepted.exists()
            fits = "analyze" in context.stages and not keeps_transform
            self.worker.start([f"{BEAM}.ingest", *[f"{BEAM}.preprocessing"] * fits])
            pa.array([])  # Arrow imports pandas on its first use, which would otherwise hold ingest up

    def settings(self, stage: StageName) -> StageSpec:
        """Return the stage's retries and time-out."""
        return self.context.spec.stages.get(stage, StageSpec())

    def attempt(self, stage: StageName) -> StageResult:
        """Run the stage once, within its time-out, and note in the summary how it went."""
        started, timeout = time.monotonic(), self.settings(stage).timeout
        limit, self._seconds_used = self._time_limit(timeout and timeout - self._seconds_used), 0.0
        records = self.summary.stages
        earlier = records[stage].seconds if stage in records else 0.0
        self.display.begin(stage)
        try:
            work = STAGE_CLASSES[stage](self.context).run
            # `check` asks a server, so it can hang as well.
            result = interruptibly(work, lambda: interruptibly(self.check, limit))
        except Exception as error:
            if is_work_left_behind():  # so it has not stopped its child
                self.worker.stop()
            if (explained := explain(error)) is error:
                raise
            raise explained from error
        finally:
            seconds = round(earlier + time.monotonic() - started, 1)
            records[stage] = StageRecord(status="failed", seconds=seconds)
        records[stage] = result.record(seconds)
        self.display.end(stage, records[stage], result.detail)
        return result

    def _time_limit(self, seconds: float | None) -> Callable[[], None]:
        """Return a check that raises once this many seconds have passed."""
        started = time.monotonic()

        def check() -> None:
            if seconds is not None and time.monotonic() - started >= seconds:
                raise timed_out()

        return check

    def settle(self, error: BaseException | None) -> None:
        """Fix the outcome and write the report. Only the first call that gets to its end has an effect."""
        if self.is_settled:
            return
        summary = self.summary
        if self.is_opened:
            self.worker.stop()
        if error is None:
            ran = any(record.status == "ran" for record in summary.stages.values())
            summary.outcome = "done" if ran else "unchanged"
        elif isinstance(error, Exception):
            failure = self.failure = explain(error)
            if failure is not error:
                failure.__cause__ = error
            summary.outcome, summary.error = failure.outcome, str(failure)
            self._log_traceback(error)
        else:
            summary.outcome = "failed"
            summary.error = "Interrupted. Finished work is kept; run again to carry on."
        if self.is_opened:
            self.context.stop = _stop_of(error)
            with self.only_warning("The report could not be written"):
                from ..report.page import write_report

                self.display.begin("report")
                summary.report = str(write_report(self.context))
            if summary.metrics and (address := self.context.spec.tracking.mlflow):
                with self.only_warning("The run is not recorded in MLflow"):
                    self.display.begin("tracking")
                    track(self.context, filled_in(address, "tracking.mlflow"))
        if self.failure:
            self.failure.summary = summary.as_json()
        self.is_settled = True

    @contextmanager
    def only_warning(self, what: str) -> Iterator[None]:
        """Turn an error into a warning, for work that only tells of the run and must not change its end."""
        try:
            yield
        except Exception as error:
            self._log_traceback(error)
            progress.emit(progress.Note(f"{what}: {explain(error)}", warning=True))

    def _log_traceback(self, error: BaseException) -> None:
        if self.is_opened and not self.worker.log.closed:
            with suppress(OSError):  # a full disk
                traceback.print_exception(error, file=self.worker.log)


# Prefect stores a flow's parameters, so the live run reaches the flow and its tasks beside them.
current_run: ContextVar[Run] = ContextVar("current_run")


@contextmanager
def holding_spec(store: Store, other: str) -> Iterator[None]:
    """Keep the spec's other runs, `gc` and `verify` out during the block. `other` names such a run."""
    with (
        holding(store.home / "run.lock", f"{other} is in progress. Waiting for it to end."),
        holding(store.lock, "The store is being cleaned or checked. Waiting for that to end.", shared=True),
    ):
        yield


def _stop_of(error: BaseException | None) -> Stop | None:
    if isinstance(error, Stopped):
        return error.how
    return None if error is None or isinstance(error, Exception) else "interrupted"


def _stage_name(name: str | None) -> StageName | None:
    if name is not None and name not in STAGES:
        raise SpecError(f"There is no stage {name!r}. {suggest(name, STAGES)}")
    return name
