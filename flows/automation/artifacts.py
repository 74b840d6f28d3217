"""What a run shows as Prefect artifacts.

Users' text goes only into code fences, or through `unlinked`. Escapes would not do, because the UI's markdown
turns even an escaped address into a link.
"""

import re
import textwrap
import time
from collections import Counter
from contextlib import suppress
from typing import cast
from uuid import UUID

import httpx
from prefect import artifacts

from shardmill.storage.files import as_path
from shardmill.wording import printable

from ..plan.summary import RunSummary, headline_among
from ..stages.stage import Table
from .report_links import share_report

_MOST_ROWS = 500
_UPDATE_SECONDS = 2
_FENCE_COLUMNS = 70
_ACCEPTING_DRIFT = (
    "To accept the data from this UI, start a custom run of the deployment, and type `checks.drift=warn` "
    "into its field `set`."
)


def _key(spec_name: str, what: str) -> str:
    """Return an artifact's key, in the few characters that Prefect allows. Each key has its own history."""
    return re.sub(r"[^a-z0-9]+", "-", f"{spec_name}-{what}".lower()).strip("-")


def post_table(spec_name: str, table: Table) -> None:
    """Show the table's first rows in the Prefect UI."""
    description = table.description
    if len(table.rows) > _MOST_ROWS:
        description += f" (showing {_MOST_ROWS} of {len(table.rows):,} lines)"
    cells = [{title: _cell(value) for title, value in row.items()} for row in table.rows[:_MOST_ROWS]]
    artifacts.create_table_artifact(cells, key=_key(spec_name, table.name), description=description)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return unlinked(value)
    return float(f"{value:.5g}") if isinstance(value, float) else value


def unlinked(text: str) -> str:
    """Break with an invisible mark all that the older UI would make a link or a tag of."""
    return re.sub(r"(?i)(?:https?|ftp)(?=://)|www(?=\.)|\S(?=@)|\](?=[(:])|<(?=\S)", "\\g<0>\u2060", text)


def post_ending(spec_name: str, summary: RunSummary) -> None:
    """Show the metrics and the verdict of a run that has ended."""
    if metrics := summary.metrics:
        sets = {"eval": metrics, "eval, live before": summary.published_metrics, "test": summary.test_metrics}
        rows = [
            {"metric": name, **{title: values.get(name) for title, values in sets.items() if values}}
            for name in metrics
        ]
        headline = headline_among(metrics)
        scores = f"{headline} {metrics[headline]:.4g}"
        if headline in (before := summary.published_metrics or {}):
            scores += f", against {before[headline]:.4g} live before"
        post_table(spec_name, Table("metrics", rows, scores))

    parts = [f"## {summary.verdict}"]
    if summary.error:
        lines = printable(summary.error).splitlines()
        parts.append(_fenced("\n".join(textwrap.fill(line, _FENCE_COLUMNS) for line in lines)))
    if any(each.level == "fail" and each.check != "rule" for each in summary.findings or ()):
        parts.append(_ACCEPTING_DRIFT)
    if link := summary.report and share_report(as_path(summary.report).read_bytes()):
        parts.append(f"[Open the report]({link})")
    paths = {"Report": summary.report, "Live model": summary.published_model, "Full log": summary.log}
    for title, path in paths.items():
        if path:
            parts += [title, _fenced(printable(path))]
    statuses = Counter(record.status for record in summary.stages.values())
    stages = ", ".join(f"{count} {status}" for status, count in statuses.items())
    description = f"{summary.verdict}: {stages}" if stages else summary.verdict
    artifacts.create_markdown_artifact("\n\n".join(parts), _key(spec_name, "summary"), description)


def _fenced(text: str) -> str:
    """Put the text in a Markdown code fence that none of its own backticks can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


class ProgressBar:
    """A stage's progress in the Prefect UI. It appears with the first advance, so a cached stage has none."""

    def __init__(self, spec_name: str, title: str) -> None:
        self._key, self._title = _key(spec_name, title), title
        self._id: UUID | None = None
        self._share = self._due = 0.0

    def advance(self, share: float) -> None:
        """Add this share of the stage's work. The UI is told at most every few seconds."""
        self._share += share
        if time.monotonic() >= self._due:
            self._show(min(round(100 * self._share), 99))
            self._due = time.monotonic() + _UPDATE_SECONDS

    def finish(self) -> None:
        """Fill the bar, if it has appeared."""
        if self._id:
            self._show(100)

    def _show(self, percent: int) -> None:
        description = f"{self._title}: {percent}%"
        with suppress(httpx.HTTPError):  # a server that is briefly away must not end hours of work
            if self._id:
                artifacts.update_progress_artifact(self._id, percent, description)
            else:
                self._id = cast(UUID, artifacts.create_progress_artifact(percent, self._key, description))
