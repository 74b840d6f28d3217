"""`shardmill runs`: list a spec's builds and trials, with what differed in each."""

import json
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardmill.spec.pipeline import Spec
from shardmill.store.artifacts import Store
from shardmill.store.records import Metrics, Record
from shardmill.wording import printable

from ..plan.recordable import dotted
from ..plan.summary import headline_among
from ..report.formatting import clip, duration, score
from ..report.history import PastRun, past_runs, report_path

_SHOWN_CHANGES = 6


class ListedRun(Record):
    """One entry of `shardmill runs --json`, whose keys are public."""

    name: str  # a trial's own, or a build's start time
    trial: bool
    started: str
    seconds: float | None
    outcome: str
    changed: dict[str, Any]  # the keys that differ from the build before it, with null for a default
    rows: int | None
    metrics: Metrics
    test_metrics: Metrics
    published: bool
    report: str | None


def list_runs(spec: Spec) -> list[ListedRun]:
    """Return the spec's builds and trials, oldest first."""
    store = Store(spec)
    homes = [(store.home, None), *((home, home.name) for home in store.trials.glob("*"))]
    found = [(run, home, trial) for home, trial in homes for run in past_runs(home)]
    listed, build = [], None
    for run, home, trial in sorted(found, key=lambda each: each[0].run):
        report = report_path(home, run.run)
        entry = ListedRun(
            name=trial or run.run,
            trial=trial is not None,
            started=f"{run.time:%Y-%m-%dT%H:%M:%SZ}",
            seconds=run.seconds,
            outcome=run.outcome,
            changed=_changed(build, run),
            rows=run.rows.read if run.rows else None,
            metrics=run.metrics,
            test_metrics=run.test_metrics,
            published=run.published,
            report=str(report) if report.exists() else None,
        )
        listed.append(entry)
        build = build if trial else run
    return listed


def _changed(build: PastRun | None, run: PastRun) -> dict[str, Any]:
    """Compare a run's settings with a build's. Where those are not known, give the run's overrides."""
    now = dict(dotted(run.settings or {}))
    if build is None or build.settings is None or run.settings is None:
        prefixes = tuple(f"{key}." for key in run.overridden)
        return {key: value for key, value in now.items() if f"{key}.".startswith(prefixes)}
    before = dict(dotted(build.settings))
    return {
        key: now.get(key)
        for key in now | before
        if (key in now, now.get(key)) != (key in before, before.get(key))
    }


def print_runs(runs: Sequence[ListedRun]) -> None:
    """Print the runs as a table, with the metric that best sums up the latest of them."""
    headline = next((headline_among(each.metrics) for each in reversed(runs) if each.metrics), "loss")
    metrics = list(dict.fromkeys([headline, "loss"]))
    table = Table("started (UTC)", "run", "outcome", *metrics, "time", box=None, pad_edge=False)
    table.add_column("changed", overflow="fold")
    for run in runs:
        changes = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in run.changed.items()]
        cells = [
            run.started[:16].replace("T", " "),
            f"trial {run.name}" if run.trial else "build",
            "published" if run.published else run.outcome,
            *(score(run.metrics.get(name)) for name in metrics),
            "" if run.seconds is None else duration(run.seconds),
            " ".join([*map(clip, changes[:_SHOWN_CHANGES]), *"…" * (len(changes) > _SHOWN_CHANGES)]),
        ]
        table.add_row(*(Text(printable(each)) for each in cells))
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 1000
    console.print(table if runs else "There are no runs yet.")
