"""Faults and signals, with real processes: what is retried, what is ended, and what the next run finds."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from tests.support.runs.commands import SHARDMILL, make_project, run_spec
from tests.support.runs.commands import SPEC as TRAINING_SPEC
from tests.support.waiting import is_running, wait_for

SPEC = """\
name: faults
sources: [{path: data/*.csv}]
transform: {preprocessing_fn: hook.py:preprocessing_fn}
until: analyze
"""
# Each attempt notes its process. `fault` may use `attempt`, which counts from 1.
HOOK = """
import os, pathlib, signal, subprocess, time

notes = pathlib.Path(os.environ["NOTES"])
attempt = len(list(notes.iterdir())) + 1
def hang():
    helper = subprocess.Popen(["sleep", "600"])
    (notes / f"{{attempt}}-{{os.getpid()}}-{{helper.pid}}").touch()
    time.sleep(600)
{fault}

def preprocessing_fn(inputs):
    return {{"price": inputs["price"]}}
"""


class Project:
    def __init__(self, folder, server, fault):
        self.folder, self.notes = make_project(folder, parts=1, spec=SPEC), folder / "notes"
        self.notes.mkdir()
        self.env = {**server, "NOTES": str(self.notes)}
        (folder / "hook.py").write_text(HOOK.format(fault=fault))

    def pids(self):
        return [int(pid) for note in self.notes.iterdir() for pid in note.name.split("-")[1:]]

    @contextlib.contextmanager
    def started(self):
        with (self.folder / "stderr").open("w") as errors:
            process = subprocess.Popen(
                # A job in a shell's background inherits an ignored SIGINT.
                ["env", "--default-signal=INT", SHARDMILL, "run", "pipeline.yaml", "--json"],
                cwd=self.folder,
                env=self.env,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def test_a_dead_worker_is_replaced(tmp_path, server):
    fault = (
        "(notes / f'{attempt}-{os.getpid()}').touch()\nif attempt == 1: os.kill(os.getpid(), signal.SIGKILL)"
    )
    project = Project(tmp_path, server, fault)
    done = run_spec(tmp_path, env=project.env)
    assert (done.returncode, len(set(project.pids()))) == (0, 2), done.stderr
    assert "was killed" in done.stderr and "Trying again" in done.stderr


def test_an_error_in_user_code_fails_at_once(tmp_path, server):
    project = Project(tmp_path, server, "(notes / f'{attempt}-0').touch(); raise ValueError('my own words')")
    done = run_spec(tmp_path, env=project.env)
    assert (done.returncode, done.summary["outcome"], len(project.pids())) == (1, "failed", 1)
    assert "hook.py, line 10: ValueError: my own words" in done.summary["error"]


def test_a_time_out_ends_every_process_and_is_retried_as_the_spec_says(tmp_path, server):
    project = Project(tmp_path, server, "hang()")
    done = run_spec(tmp_path, "--set", "stages.analyze={timeout: 3s, retries: 1}", env=project.env)
    assert (done.returncode, done.statuses["analyze"], done.stderr.count("Trying again")) == (1, "failed", 1)
    assert "timeout" in done.summary["error"]
    assert project.pids() and not any(map(is_running, project.pids()))


def test_a_time_out_also_ends_the_hashing_of_an_input_that_never_answers(tmp_path, server):
    make_project(tmp_path)
    os.mkfifo(tmp_path / "data/stuck.csv")
    done = run_spec(tmp_path, "--set", "stages.ingest={timeout: 1s, retries: 1}", env=server)
    assert (done.returncode, done.statuses, done.stderr.count("Trying again")) == (1, {"ingest": "failed"}, 1)
    assert "timeout" in done.summary["error"]


def test_a_loss_that_turns_nan_publishes_nothing(tmp_path, server):
    make_project(tmp_path)
    # A linear model's squared error overflows on any processor. On some, a ReLU turns NaN into 0.
    settings = (
        "label={column: price, task: regression}",
        "features={city: category}",
        "model.type=linear",
        "train={optimizer: sgd, learning_rate: 1e30}",
    )
    done = run_spec(tmp_path, *(f"--set={each}" for each in settings), env=server)
    assert (done.returncode, done.statuses["train"]) == (1, "failed") and "NaN" in done.summary["error"]
    assert "Trying again" not in done.stderr and not list(tmp_path.glob(".shardmill/specs/*/models/*"))


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_the_temporary_server_ends_with_the_run(tmp_path, prefect_home, server, how):
    project = Project(tmp_path, prefect_home, "hang()")
    with project.started() as process:
        wait_for(project.pids, process)
        family = psutil.Process(process.pid).children(recursive=True)
        assert any("server_main" in str(each.cmdline()) for each in family)
        process.send_signal(getattr(signal, how))
        process.communicate(timeout=120)
    wait_for(lambda: not any(is_running(each.pid) for each in family))
    assert "Traceback" not in (tmp_path / "stderr").read_text()


def cancel_in_prefect(server):
    with httpx.Client(base_url=server["PREFECT_API_URL"], trust_env=False) as api:
        (run,) = api.post("/flow_runs/filter", json={"sort": "START_TIME_DESC", "limit": 1}).json()
        api.post(
            f"/flow_runs/{run['id']}/set_state", json={"state": {"type": "CANCELLING"}}
        ).raise_for_status()
        return run["id"]


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "cancel"])
def test_stopping_a_run_ends_every_process_first(tmp_path, server, how):
    project = Project(tmp_path, server, "hang()")
    with project.started() as process:
        pids = wait_for(project.pids, process)
        run = cancel_in_prefect(server) if how == "cancel" else process.send_signal(getattr(signal, how))
        summary = json.loads(process.communicate(timeout=120)[0])
    assert not any(map(is_running, pids))
    assert (process.returncode, summary["outcome"], summary["stages"]["ingest"]["status"]) == (
        1,
        "failed",
        "ran",
    )
    assert "Traceback" not in (tmp_path / "stderr").read_text()
    if how == "cancel":
        assert (
            httpx.get(f"{server['PREFECT_API_URL']}/flow_runs/{run}", trust_env=False).json()["state_type"]
            == "CANCELLED"
        )


def test_a_second_run_waits_and_a_killed_one_leaves_no_orphan_or_lock(tmp_path, server):
    project = Project(tmp_path, server, "if attempt == 1: hang()")
    with project.started() as first:
        pids = wait_for(project.pids, first)
        with project.started() as second:
            wait_for(
                lambda: "Another run of faults is in progress" in (tmp_path / "stderr").read_text(), second
            )
            first.kill()
            wait_for(lambda: not any(map(is_running, pids)))
            stages = json.loads(second.communicate(timeout=300)[0])["stages"]
    assert (second.returncode, stages["ingest"]["status"], stages["analyze"]["status"]) == (
        0,
        "cached",
        "ran",
    )


def test_a_full_disk_is_named_and_the_next_run_carries_on(tmp_path, server):
    if subprocess.run(["unshare", "--mount", "--map-root-user", "true"], capture_output=True).returncode:
        pytest.skip("a small disk needs a mount namespace, which this machine does not allow")
    make_project(tmp_path, parts=12)
    (tmp_path / ".shardmill").mkdir()
    run = f"{SHARDMILL} run pipeline.yaml --until validate --json"
    script = (
        f"mount -t tmpfs -o size=160k tmpfs .shardmill; {run}; mount -o remount,size=64m .shardmill; {run}"
    )
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=server, capture_output=True, text=True)
    full, roomy = map(json.loads, done.stdout.splitlines())
    assert full["outcome"] == "failed" and "The disk is full" in full["error"]
    assert (roomy["outcome"], roomy["rows"]["read"]) == ("done", 7200)
    assert "Traceback" not in done.stderr


def test_training_killed_mid_epoch_ends_with_the_weights_of_an_unbroken_run(tmp_path, server):
    train = "train: {epochs: 2, batch_size: 4, checkpoint_every: 7}\nmodel: {dropout: 0.3}\nuntil: train\n"
    broken = make_project(tmp_path / "broken", spec=TRAINING_SPEC.partition("train:")[0] + train)
    process = subprocess.Popen(
        [SHARDMILL, "run", "pipeline.yaml"], cwd=broken, env=server, stderr=subprocess.DEVNULL
    )
    try:
        wait_for(lambda: list(broken.glob(".shardmill/train/*/checkpoints/[!.]*")), process)
        (worker,) = psutil.Process(process.pid).children()
        os.kill(worker.pid, signal.SIGKILL)
    finally:
        process.kill()
        process.wait()
    unbroken = shutil.copytree(
        broken, tmp_path / "unbroken", ignore=lambda folder, _: ["train"] * folder.endswith(".shardmill")
    )

    runs = [run_spec(folder, env=server) for folder in (broken, unbroken)]
    step = int(runs[0].stderr.split("Resuming at step ")[1].split()[0])
    assert 0 < step < 480 and step % 240 and "Resuming" not in runs[1].stderr
    resumed, clean = (np.load(Path(run.summary["training"], "variables.npz")) for run in runs)
    assert resumed.files and all(np.array_equal(resumed[name], clean[name]) for name in clean.files)
