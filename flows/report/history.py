"""Keep a small record of each run that changed something, and chart the trend through those records.

`gc` leaves the records alone, so the trend reaches further back than the artifacts do.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import Field

from shardmill.spec.label import Metric
from shardmill.storage.files import StorePath, hash_json, matching, read_json, write_json
from shardmill.store.records import Metrics, Record, RowCounts

from ..plan.context import Context
from ..plan.recordable import recordable
from .charts import BLUE, GREY, VERMILION, Chart, Series, Ticks, spaced
from .formatting import run_time
from .verdict import REFUSALS, Verdict

REPORTS, _HISTORY = "reports", "history"  # the folders, in the home of a spec or a trial
_VERSION = 1
_SHOWN_RUNS = 60
_FROM_SUMMARY = {"outcome", "rows", "metrics", "published_metrics", "test_metrics"}
_WIDE = (370, 150)


class PastRun(Record):
    """One file in a spec's `history` folder. Its figures are absent if the run ended too early."""

    version: int  # of this format
    run: str
    label: str  # a hash of the spec's `label`, since metrics can be compared only while that stays the same
    result: str  # a hash of how the run ended and of what it made
    word: str  # this and the next two are from the run's `Verdict`
    tone: str
    published: bool
    outcome: str
    rows: RowCounts | None = None
    metrics: Metrics = Field(default_factory=dict)
    published_metrics: Metrics = Field(default_factory=dict)  # of the model that was live, on the same rows
    test_metrics: Metrics = Field(default_factory=dict)
    # The first release recorded none of these.
    seconds: float | None = None  # of its stages
    settings: dict[str, Any] | None = None
    overridden: list[str] = Field(default_factory=list)

    @property
    def time(self) -> datetime:
        """When the run started."""
        return run_time(self.run)


def report_path(home: StorePath, run_name: str) -> StorePath:
    """Return where a run's report lies, or will lie. `home` is the spec's folder, or a trial's."""
    return home / REPORTS / f"{run_name}.html"


def past_runs(home: StorePath, most: int = 0) -> list[PastRun]:
    """Return the runs in a spec's or a trial's folder, oldest first: all, or only the last `most`."""
    found = map(read_json, matching(home / _HISTORY, "[0-9]*T*.json")[-most:])
    return [PastRun(**each) for each in found if each and each["version"] == _VERSION]


def is_remembered(context: Context) -> bool:
    """Tell whether `remember` has added this run to the history."""
    return _record_path(context).is_file()


def _record_path(context: Context) -> StorePath:
    return context.store.home / _HISTORY / f"{context.cache.run_name}.json"


def remember(context: Context, verdict: Verdict) -> list[PastRun]:
    """Add this run to the history unless it only repeats a result, and return the last runs, oldest first.

    Runs that had another label come back without their metrics, which cannot be compared with this run's.
    """
    summary, label = context.summary, context.spec.label
    runs = past_runs(context.store.home, _SHOWN_RUNS)
    # Stored records hash no partition's own shards, because the dataset's digest covers them all.
    digests = {kind: artifact.digest for kind, artifact in context.artifacts.items() if kind != "shards"}
    this = PastRun(
        version=_VERSION,
        run=context.cache.run_name,
        label=hash_json(label and label.model_dump(exclude_none=True, exclude={"threshold"})),
        result=hash_json([summary.outcome, verdict.word, digests]),
        word=verdict.word,
        tone=verdict.tone,
        published=verdict.is_live,
        seconds=round(sum(stage.seconds for stage in summary.stages.values()), 1),
        settings={key: value for key, value in recordable(context.spec).items() if key != "schedule"},
        overridden=context.overridden,
        **summary.model_dump(include=_FROM_SUMMARY, exclude_none=True),
    )
    worked = any(stage.status == "ran" for stage in summary.stages.values())
    # A refusal stands until somebody acts, so each night may meet the same one again from the cache.
    repeated = summary.outcome in REFUSALS and any(each.result == this.result for each in runs)
    # A trial may find all its work done by other runs, and is still news under its own name.
    is_new_trial = context.spec.trial and not any(
        (each.settings, each.rows, each.metrics) == (this.settings, this.rows, this.metrics)
        for each in runs[-1:]
    )
    if is_new_trial or (summary.outcome != "unchanged" and (worked or not repeated)):
        write_json(_record_path(context), this.as_json())
        runs = [*(each for each in runs if each.run != this.run), this][-_SHOWN_RUNS:]
    unscored: dict[str, Metrics] = {"metrics": {}, "published_metrics": {}}
    return [each if each.label == this.label else each.model_copy(update=unscored) for each in runs]


def score_trend(runs: Sequence[PastRun], metric: Metric) -> Chart | None:
    """Chart each run's score and that of the model which was live before it, if two or more have a score."""
    runs = [each for each in runs if metric.name in each.metrics]
    if len(runs) < 2:
        return None
    scores = [each.metrics[metric.name] for each in runs]
    rivalled = [at for at, each in enumerate(runs) if metric.name in each.published_metrics]
    rivals = Series("rings", GREY, rivalled, [runs[at].published_metrics[metric.name] for at in rivalled])
    series = [rivals, *_line_and_crosses(scores, [each.published for each in runs])]
    return Chart(series, y_label=metric.title, x_ticks=_dates(runs), points=_WIDE)


def size_trend(runs: Sequence[PastRun]) -> Chart | None:
    """Chart the rows that each run read, if two or more got as far as counting them."""
    runs, rows = [each for each in runs if each.rows], [each.rows.read for each in runs if each.rows]
    if len(runs) < 2:
        return None
    series = _line_and_crosses(rows, [each.outcome != "data_refused" for each in runs])
    shown = [each for each in series if each.x]
    return Chart(shown, y_label="Rows read", x_ticks=_dates(runs), y_scale="counts", points=_WIDE)


def _line_and_crosses(values: Sequence[float], accepted: Sequence[bool]) -> list[Series]:
    """Join the values of the accepted runs with a line, and mark each of the others with a cross."""
    taken = [at for at, is_accepted in enumerate(accepted) if is_accepted]
    refused = [at for at, is_accepted in enumerate(accepted) if not is_accepted]
    return [
        Series("line", BLUE, taken, [values[at] for at in taken]),
        Series("dots", BLUE, taken, [values[at] for at in taken]),
        Series("crosses", VERMILION, refused, [values[at] for at in refused]),
    ]


def _dates(runs: Sequence[PastRun]) -> Ticks:
    """Label a few of the runs with their day, their hour or both. Runs lie evenly, whenever they ran."""
    days = [each.time.date() for each in runs]
    form = "%d %b" if len(set(days)) == len(days) else "%H:%M" if len(set(days)) == 1 else "%d %b %H:%M"
    return [(at, runs[at].time.strftime(form)) for at in spaced(len(runs), 4 if len(form) > 5 else 6)]
