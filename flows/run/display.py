"""The terminal display, on standard error. Users' text is printed as it is, never read as markup."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from shardmill import progress
from shardmill.wording import printable

from ..plan.summary import RunSummary, StageRecord

if TYPE_CHECKING:  # it imports all the stages, which a command may want to put off
    from .status import Forecast

_MARKS = {"ran": ("✓", "green"), "cached": ("•", "cyan"), "failed": ("✗", "red")}
_SHOWN_REASONS = 5
_PLAIN_PROGRESS_SECONDS = 30  # where a bar cannot be redrawn, as in a scheduler's log


class Display:
    """Shows a progress bar for the work in hand, and a line for each finished stage and each note."""

    def __init__(self, stderr: bool = True, is_quiet: bool = False) -> None:
        self._console = Console(stderr=stderr, highlight=False, soft_wrap=True, quiet=is_quiet)
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description:<12}", markup=False),
            bars.BarColumn(24),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[rate]}", markup=False),
            bars.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
            disable=is_quiet or not self._console.is_terminal,
        )
        self._bar: bars.TaskID | None = None
        self._started = time.monotonic()

    def title(self, name: str) -> None:
        """Print the first line of a run, with its spec's name."""
        self._print(("shardmill ", "bold"), (name, "bold cyan"))

    def begin(self, what: str) -> None:
        """Start a progress bar with this title."""
        self._clear()
        self._what, self._rows, self._share = what, 0, 0.0
        self._began = self._last_line = time.monotonic()
        self._bar = self._bars.add_task(what, total=None, rate="")
        self._bars.start()

    def show(self, event: progress.Event) -> None:
        """Print a note, or move the progress bar on."""
        now = time.monotonic()
        if isinstance(event, progress.Note):
            mark, style = ("! ", "yellow") if event.warning else ("  ", "dim")
            self._print((mark, "yellow"), (event.text, style))
        elif isinstance(event, progress.Advance) and self._bar is not None:
            if not (self._rows or self._share or event.rows or event.share):
                self._began = now  # the stage has finished loading its libraries
            self._rows, self._share = self._rows + event.rows, min(1.0, self._share + event.share)
            rate = f"{self._rows / max(now - self._began, 1e-3):,.0f} rows/s" if self._rows else ""
            self._bars.update(self._bar, total=1.0, completed=min(self._share, 0.99), rate=rate)
            if self._bars.disable and now - self._last_line > _PLAIN_PROGRESS_SECONDS:
                self._last_line = now
                self._print((f"  {self._what:<12} {self._share:.0%} {rate}", "dim"))

    def end(self, stage: str, record: StageRecord, detail: str = "") -> None:
        """Replace the progress bar by the stage's line."""
        self._clear()
        mark, colour = _MARKS[record.status]
        took = "cached" if record.status == "cached" else _duration(record.seconds)
        self._print((f"{mark} ", colour), (f"{stage:<12}", "bold"), (f"{took:>7}  ", "dim"), detail)

    def forecast(self, forecast: "Forecast") -> None:
        """Print what `status` has found."""
        for stage, each in forecast.stages.items():
            reasons = each.reasons[:_SHOWN_REASONS] + ["…"] * (len(each.reasons) > _SHOWN_REASONS)
            state = ("would run  ", "yellow") if reasons else ("cached", "cyan")
            self._print((f"{stage:<13}", "bold"), state, "; ".join(reasons))
        if live := forecast.published_model:
            why = ", since this spec's model was rolled back" if forecast.rolled_back else ""
            self._print(f"\nVersion {live.rpartition('/')[2]} is live{why}: {_short(live)}")

    def finish(self, text: str) -> None:
        """Print the last line of a command that has succeeded."""
        self._clear()
        self._print(("✓ ", "green"), text)

    def close(self, summary: RunSummary) -> None:
        """Print how a run ended, its metrics and the paths of what it made."""
        self._clear()
        for stage, record in summary.stages.items():
            if record.status == "failed":
                self.end(stage, record)
        if summary.stages:
            self._print()
        if summary.error:
            self._print((summary.error, "red"))
        else:
            self._print((f"{summary.verdict} in {_duration(time.monotonic() - self._started)}", "bold green"))
        stays = summary.error or summary.rolled_back
        for title, metrics in (
            ("eval", summary.metrics),
            ("still live" if stays else "live before", summary.published_metrics),
            ("test", summary.test_metrics),
        ):
            if metrics:
                self._entry(title, "  ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        has_rejects = summary.rows and summary.rows.rejected
        paths = {
            "model": summary.model if stays else summary.published_model or summary.model,
            "transform": summary.transform,
            "dataset": summary.dataset,
            "live model": summary.published_model if stays else None,
            "tensorboard": summary.training and f"{summary.training}/tensorboard",
            "rejected": summary.rejected if has_rejects and not summary.error else None,
            "report": summary.report,
            "log": summary.log if summary.outcome != "bad_spec" else None,
        }
        for title, path in paths.items():
            if path:
                self._entry(title, _short(path))

    def _entry(self, title: str, text: str) -> None:
        self._print((f"  {title:<12}", "dim"), text)

    def _print(self, *parts: str | tuple[str, str]) -> None:
        pairs = [(part, "") if isinstance(part, str) else part for part in parts]
        self._console.print(Text.assemble(*((printable(text), style) for text, style in pairs)))

    def _clear(self) -> None:
        if self._bar is not None:
            self._bars.remove_task(self._bar)
            self._bars.stop()
            self._bar = None


def _short(path: str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
