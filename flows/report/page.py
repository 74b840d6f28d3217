"""Write a run's report, and open the latest one.

A report is one HTML file. It needs no network and may run no script, and its content security policy says so.
The templates are given the run's own records, and the other modules here work out what those do not hold.
"""

import base64
import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from shardmill.errors import ShardmillError, suggest
from shardmill.spec.label import metrics_of
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, atomically, matching
from shardmill.store.artifacts import Store
from shardmill.wording import plural

from ..plan.context import Context
from .columns import describe_data
from .drawing import as_image
from .formatting import clip, duration, number, percent, printable, run_time, score
from .history import REPORTS, remember, report_path, score_trend, size_trend
from .quality import describe_change, describe_model, find_comparison, headline_metric
from .rejects import choose_rejects
from .verdict import REFUSALS, judge

_TEMPLATES = Path(__file__).parent


def write_report(context: Context) -> StorePath:
    """Write the page of a run that has ended, however it ended, and add the run to the history.

    `context.summary` must hold the run's outcome by now.
    """
    page, path = _render(context), report_path(context.store.home, context.cache.run_name)
    with atomically(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return path


def load_templates() -> None:
    """Compile the templates ahead of need, which is most of the time that a page takes."""
    with suppress(jinja2.TemplateError):  # it comes again in `write_report`, where it is only a warning
        for path in _TEMPLATES.glob("*.html"):
            _environment().get_template(path.name)


def open_latest(spec: Spec) -> StorePath:
    """Return the path of the last run's report, and show it in a browser if there is a desktop."""
    store = Store(spec)
    path = max((store.home / REPORTS).glob("[0-9]*T*.html"), default=None)  # runs are named by their time
    if path is None and spec.trial:
        known = [each.name for each in matching(store.trials, "*") if each.is_dir()]
        raise ShardmillError(
            f"There is no report of a trial {spec.trial!r}. {suggest(spec.trial, known) * bool(known)}"
        )
    if path is None:
        advice = "Each `shardmill run` writes one."
        raise ShardmillError(f"{spec.name} has no report in {store.root} yet. {advice}")
    if sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        page = path if isinstance(path, Path) else Path(tempfile.mkdtemp(prefix="shardmill-"), path.name)
        if not isinstance(path, Path):  # the copy stays, because the browser reads it later
            path.download(page)
        # Detached, because `webbrowser` waits for some browsers. Without TERM it tries no text browser.
        subprocess.Popen(
            [sys.executable, "-I", "-m", "webbrowser", "-t", page.as_uri()],
            env={name: value for name, value in os.environ.items() if name != "TERM"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return path


def _render(context: Context) -> str:
    """Fill `page.html`, which includes a template for each section that the run got far enough for."""
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    label, verdict, headline = context.spec.label, judge(context), headline_metric(context)
    data = describe_data(context.artifacts["validate"]) if "validate" in context.artifacts else None
    runs, template = remember(context, verdict), _environment().get_template("page.html")
    return template.render(
        context=context,
        spec=context.spec,
        summary=context.summary,
        verdict=verdict,
        metrics=metrics_of(label.task) if label else (),
        headline=headline,
        comparison=find_comparison(context),
        rejects=choose_rejects(context.partitions, data.histograms.new_partitions if data else []),
        data=data,
        model=headline and describe_model(context, headline),
        runs=runs,
        score_trend=headline and score_trend(runs, headline),
        size_trend=size_trend(runs),
        has_report=lambda run_name: report_path(context.store.home, run_name).exists(),
        image=as_image,
        style=Markup(style),
        style_digest=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )


@cache
def _environment() -> jinja2.Environment:
    """Return Jinja's settings, under which all text is escaped and a misspelt name is an error."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a run renders one page, so optimizing costs more than it saves
    )
    formats = (clip, duration, number, percent, plural, run_time, score)
    environment.filters |= {each.__name__: each for each in formats}
    environment.filters |= {"commas": "{:,}".format, "css": "{:.1%}".format}
    environment.globals |= {"describe_change": describe_change, "REFUSALS": REFUSALS}
    return environment


def _as_text(value: object) -> object:
    """Make a text printable. Jinja calls this on all that a template prints, before it escapes it."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
