"""Start a run: load the spec, take its lock, bring up Prefect, and end with a summary whatever happens."""

import contextlib
import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from shardmill import progress
from shardmill.errors import ShardmillError, SpecError, explain, suggest
from shardmill.files import remove
from shardmill.locks import holding
from shardmill.spec.load import load_spec
from shardmill.spec.pipeline import STAGES, Stage
from shardmill.store import Store

from .build import Build
from .data_stages import expects_new_data
from .display import Display
from .processes import QUIET_ENVIRONMENT
from .session import Session, current_session
from .worker import BEAM, Worker

SUMMARY_VERSION = 1


def run(
    spec: str | os.PathLike[str],
    *,
    until: str | None = None,
    force: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    display, summary = Display(), new_summary()
    progress.listen(display.show)
    try:
        _run(Path(spec), _stage(until), _stage(force), overrides or {}, display, summary)
    except Exception as error:
        failure = explain(error)
        failure.summary = summary
        summary |= {"outcome": failure.outcome, "error": str(failure)}
        raise failure from (error.__cause__ if failure is error else error)
    except BaseException as error:
        summary["error"] = "Interrupted. Finished work is kept; run again to carry on."
        error.summary = summary  # type: ignore[attr-defined]
        raise
    else:
        ran = any(record["status"] == "ran" for record in summary["stages"].values())
        summary["outcome"] = "done" if ran else "unchanged"
        return summary
    finally:
        progress.listen(None)
        display.close(summary)


def new_summary() -> dict[str, Any]:
    return {"version": SUMMARY_VERSION, "outcome": "failed", "error": None, "stages": {}}


def _stage(name: str | None) -> Stage | None:
    if name is not None and name not in STAGES:
        raise SpecError(f"There is no stage {name!r}. {suggest(name, STAGES)}")
    return name


def _run(
    path: Path,
    until: Stage | None,
    force: Stage | None,
    overrides: Mapping[str, Any],
    display: Display,
    summary: dict[str, Any],
) -> None:
    spec = load_spec(path, overrides)
    worker = Worker()
    build = Build(spec, worker, until, force)
    store = build.store
    display.title(spec.name)
    with (
        holding(
            store.home / "run.lock", f"Another run of {spec.name} is in progress. Waiting for it to end."
        ),
        holding(store.lock, "The store is being cleaned or checked. Waiting for that to end.", shared=True),
        open_log(store, build.cache.run_name) as log,
    ):
        remove(store.scratch)  # what a killed run left
        summary["log"], worker.log = log.name, log
        session = Session(build, worker, display)
        token = current_session.set(session)
        try:
            display.begin("starting")
            _warm_up(session.build, worker)
            _run_flow(session, log, str(path.absolute()), until, force, list(overrides))
        except Exception:
            traceback.print_exc(file=log)
            raise
        finally:
            worker.stop()
            current_session.reset(token)
            summary |= {"stages": session.stages, **session.build.summary}


def open_log(store: Store, name: str) -> IO[str]:
    path = store.home / "logs" / f"{name}.log"
    path.parent.mkdir(exist_ok=True)
    return path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")


def _warm_up(build: Build, worker: Worker) -> None:
    """Have the worker load its libraries while Prefect loads. Any error will come again inside the flow."""
    with contextlib.suppress(ShardmillError):
        if expects_new_data(build):
            worker.start(
                [f"{BEAM}.ingest", *([f"{BEAM}.preprocessing"] if "analyze" in build.stages else [])]
            )


def _run_flow(session: Session, log: IO[str], *parameters: Any) -> None:
    for name, value in QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from .pipeline import pipeline
    from .prefect_setup import logging_to, prefect_server, wait_until_recorded

    with logging_to(log), prefect_server(log) as temporary:
        try:
            pipeline.with_options(flow_run_name=session.build.spec.name)(*parameters)
        finally:
            if temporary and session.flow_run:
                wait_until_recorded(session.flow_run, len(session.stages))
