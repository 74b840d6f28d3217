"""`tracking.mlflow`, against a real tracking server."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from shardmill._flows.run.run import Run
from tests.support.runs.canned import METRICS, canned
from tests.support.runs.commands import SPEC, make_project
from tests.support.waiting import listening, wait_for

pytestmark = pytest.mark.server


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function that runs a spec with stand-ins for training, and returns its summary and its notes."""
    monkeypatch.setattr("shardmill._flows.workers.worker.Worker.__call__", lambda _, *job: canned(*job))
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    path = (
        make_project(tmp_path / "shop", spec=SPEC + 'tracking: {mlflow: "${TRACKING}"}\n') / "pipeline.yaml"
    )

    def run_with(address, trial=None):
        os.environ["TRACKING"], this = address, Run()
        with listening() as notes, this.opened(path, None, None, {}, trial):
            for stage in this.context.stages:
                this.attempt(stage)
            this.settle(None)
        return this.summary, notes

    return run_with


@pytest.fixture
def tracking_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("mlflow"), "server", "--port", str(port), "--workers", "1"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    quiet |= {"MLFLOW_MODEL_CATALOG_URI": ""}
    url, options = f"http://127.0.0.1:{port}", {"env": {**os.environ, **quiet}, "start_new_session": True}

    def is_up():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.HTTPError:
            return False

    with subprocess.Popen(
        [*command, "--backend-store-uri", "sqlite:///runs.db"], cwd=tmp_path, **options
    ) as server:
        try:
            wait_for(is_up, server, pause=0.5)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_build_and_a_trial_are_recorded_and_a_cached_build_is_not(run, tracking_server, tmp_path, capsys):
    summary, notes = run(tracking_server)
    assert run(tracking_server)[0].outcome == "unchanged" and not notes
    run(tracking_server, "idea")
    assert capsys.readouterr().out == ""

    from mlflow import MlflowClient

    client = MlflowClient(tracking_server)
    trial, build = client.search_runs([client.get_experiment_by_name("shop").experiment_id])
    assert (trial.info.run_name, build.info.status, build.data.metrics) == ("idea", "FINISHED", METRICS)
    assert build.data.params["train.epochs"] == "2" and build.data.params["sources.0.path"] == "data/*.csv"
    assert build.data.tags["shardmill.published_model"] == summary.published_model
    copy = client.download_artifacts(build.info.run_id, Path(summary.report).name, tmp_path)
    assert Path(copy).read_bytes() == Path(summary.report).read_bytes()


def test_a_server_that_is_down_warns_and_loses_no_build(run, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        summary, notes = run(f"http://me:hunter2@127.0.0.1:{unheard.getsockname()[1]}")
    assert summary.outcome == "done" and summary.published_model.endswith("/1")
    assert notes[-1].startswith("The run is not recorded in MLflow: its server is down")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
