"""A cached run's page, and `shardmill report`."""

import os

import pytest

from shardmill._flows.cli.main import main
from tests.support.runs.canned import canned
from tests.support.runs.commands import make_project
from tests.support.runs.reporting import SPEC, reported, write_day
from tests.support.waiting import wait_for


def test_a_cached_run_has_all_its_charts(tmp_path):
    for day in (1, 2):
        write_day(tmp_path, day)
        reported(tmp_path, SPEC, execute=canned)
    run = reported(tmp_path, SPEC)
    # There are two each of histograms, learning curves and trends.
    assert (run.summary["outcome"], run.page.read_text().count("<img")) == ("unchanged", 6)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A spec, and a `browser` that notes what it is given."""
    monkeypatch.chdir(make_project(tmp_path, parts=0))
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    monkeypatch.setattr(os, "environ", {"BROWSER": str(browser), "TERM": "xterm", "PATH": str(tmp_path)})
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return tmp_path


def write_reports(project):
    (folder := project / ".shardmill/specs/shop/reports").mkdir(parents=True)
    for name in ("2024-03-02T020000.000000", "2024-03-01T020000.000000", "notes"):
        (folder / f"{name}.html").touch()
    return folder / "2024-03-02T020000.000000.html"


def test_report_before_any_run(project, capsys):
    assert main(["report", "pipeline.yaml"]) == 1
    assert "shop has no report" in capsys.readouterr().err and not (project / ".shardmill").exists()


def test_report_without_a_desktop_only_prints_the_path(project, capsys, monkeypatch):
    latest = write_reports(project)
    monkeypatch.delattr("subprocess.Popen")
    assert main(["report", "pipeline.yaml"]) == 0 and capsys.readouterr().out == f"{latest}\n"


def test_report_on_a_desktop_opens_the_browser(project):
    latest, opened = write_reports(project), project / "opened"
    os.environ["WAYLAND_DISPLAY"] = "none"
    assert main(["report", "pipeline.yaml"]) == 0
    wait_for(lambda: opened.exists() and opened.read_text(), what="the browser", seconds=60)
    assert opened.read_text() == f"{latest.as_uri()}\n"
