"""The summary of a run, which `shardmill run --json` prints and the report and the Prefect UI show."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from shardmill.spec.label import TASK_OPTIONS
from shardmill.store.records import Metrics, Record, ReportedFinding, RowCounts

VERDICTS = {
    "done": "Done",
    "unchanged": "Nothing changed",
    "failed": "Failed",
    "bad_spec": "Bad spec",
    "data_refused": "Data refused",
    "not_published": "Not published",
}


def headline_among(metrics: Metrics) -> str:
    """Name the one metric that best sums a model up: the first of the tasks' headlines that it has."""
    headlines = (options.metrics[0] for options in TASK_OPTIONS.values())
    return next((name for name in headlines if name in metrics), "loss")


class StageRecord(Record):
    """How a stage ended, and how long all its attempts took. A refusal counts as `failed`."""

    status: Literal["ran", "cached", "failed"]
    seconds: float
    partitions_ran: int | None = None
    partitions_cached: int | None = None


class TableSummary(Record):
    """A table's usable and rejected rows, and the share of the build's rows that saw any row of it."""

    rows: int
    rejected: int
    matched: float


class RunSummary(Record):
    """What a run has found and made so far. Each stage fills in its own fields, whose names are public."""

    model_config = ConfigDict(frozen=False)

    version: int = 1
    outcome: str = "failed"
    error: str | None = None
    stages: dict[str, StageRecord] = Field(default_factory=dict)
    log: str | None = None
    rows: RowCounts | None = None
    rows_outside_window: int | None = None
    rows_filtered: int | None = None
    tables: dict[str, TableSummary] | None = None
    rejected: str | None = None
    findings: list[ReportedFinding] | None = None
    transform: str | None = None
    dataset: str | None = None
    training: str | None = None
    device: str | None = None
    model: str | None = None
    metrics: Metrics | None = None
    test_metrics: Metrics | None = None
    threshold: float | None = None
    class_metrics: dict[str, Metrics] | None = None
    importance: dict[str, float] | None = None
    published_model: str | None = None
    published_metrics: Metrics | None = None
    rolled_back: bool | None = None
    report: str | None = None

    @property
    def verdict(self) -> str:
        """The outcome in words."""
        return VERDICTS[self.outcome]

    def as_json(self) -> dict[str, Any]:
        """Return the summary without the fields that the run did not reach."""
        stages = {name: each.as_json() for name, each in self.stages.items()}
        fields = self.model_dump(mode="json") | {"stages": stages}
        return {name: value for name, value in fields.items() if value is not None or name == "error"}
