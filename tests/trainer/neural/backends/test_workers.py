"""Two worker processes, and two devices, against one."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import shardmill
from shardmill.errors import SpecError
from tests.support.models.recorded_models import (
    LAST_CHECKPOINT,
    ROWS,
    STEPS,
    spec_of,
    take_seen,
    write_project,
)
from tests.support.runs.building import build
from tests.support.runs.commands import SHARDMILL

pytestmark = pytest.mark.training

# TensorFlow's server listens on every interface, so the workers get a network with loopback alone.
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
LOOPBACK = "ip link set lo up"


def tf_config(index):
    cluster = {"worker": ["localhost:2222", "localhost:2223"]}
    return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})


def on_two_workers(folder, model):
    """Each worker's exit status and output."""
    if subprocess.run([*ISOLATED, "sh", "-c", LOOPBACK], capture_output=True).returncode:
        pytest.skip("this machine does not allow `unshare --net` and `ip`")
    build(folder, spec_of(model))
    (folder / "spec.yaml").write_text(json.dumps(spec_of(model)))
    command = f"timeout 240 {shlex.quote(SHARDMILL)} train spec.yaml"
    workers = "".join(
        f"(TF_CONFIG={shlex.quote(tf_config(n))} {command} >out-{n} 2>&1; echo $? >status-{n}) & "
        for n in range(2)
    )
    subprocess.run([*ISOLATED, "sh", "-c", f"{LOOPBACK}; {workers} wait"], cwd=folder, check=True)
    return [(int((folder / f"status-{n}").read_text()), (folder / f"out-{n}").read_text()) for n in range(2)]


def on_one(folder, model):
    """How training went, and the rows of each step that it took here."""
    info = build(folder, spec_of(model), "train").artifacts["train"].info
    return info, joined(take_seen(folder))


def joined(seen):
    return [[row for part in parts for row in part] for parts in zip(*seen, strict=False)]


def assert_same_losses(found, expected):
    for ours, theirs in zip(found["history"], expected["history"], strict=True):
        for name in ("step", "train_loss", "loss"):
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("one"))
    info, batches = on_one(folder, "whole")
    assert len(batches) == STEPS
    for epoch in np.split(np.concatenate(batches), 3):
        assert sorted(epoch) == list(range(1, ROWS + 1))
    assert info["history"][-1]["auc"] > 0.85
    return info, batches


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("several"))


def test_two_workers_match_one(folder, reference):
    results = on_two_workers(folder, "whole")
    assert [status for status, _ in results] == [0, 0], results
    seen = take_seen(folder)
    assert joined(seen) == reference[1]
    data = shardmill.Dataset.open(folder / "spec.yaml")
    lane = data.batches("train", 32, shuffle=True, epochs=3, worker=1, workers=2)
    assert seen[1] == [batch["row"].tolist() for batch in lane] and [] in seen[1]
    info, batches = on_one(folder, "whole")
    assert not batches and info["device"].endswith("of each of 2 workers")
    assert_same_losses(info, reference[0])


def test_two_workers_blend_what_one_does(folder):
    results = on_two_workers(folder, "auto")
    assert [status for status, _ in results] == [0, 0], results
    shared = on_one(folder, "auto")[0]
    alone = build(folder, spec_of("auto"), "train", "train").artifacts["train"].info
    assert shared["device"].endswith("of each of 2 workers") and alone["device"] == "CPU"
    assert shared["blend"]["trees_loss"] == alone["blend"]["trees_loss"]
    # Each worker draws for itself which rare ids to hide.
    assert shared["blend"]["net_loss"] == pytest.approx(alone["blend"]["net_loss"], rel=0.05)


def test_a_dead_worker_ends_the_other_and_one_resumes_the_run(folder, reference):
    results = on_two_workers(folder, "killing")
    assert [status for status, _ in results] == [1, 1], results
    assert "Another worker has stopped" in results[0][1], results
    before = joined(take_seen(folder))
    info, after = on_one(folder, "killing")
    assert before[:LAST_CHECKPOINT] + after == reference[1]
    assert_same_losses(info, reference[0])


def test_two_logical_devices_match_one_and_one_resumes_their_run(tmp_path, reference):
    build(write_project(tmp_path), spec_of("whole"))
    command = [sys.executable, "-m", "tests.support.models.two_devices", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])

    whole, failing = results["whole"], results["failing"]
    assert whole.get("device") == "CPU (2 logical devices)", whole
    assert len(whole["seen"]) == 2 and joined(whole["seen"]) == reference[1]
    assert_same_losses(whole, reference[0])

    assert "bad disk" in results["unread"]["error"] and "models.py" not in results["unread"]["error"]
    assert "ZeroDivisionError" in failing["error"] and failing["error"].startswith("models.py:failing failed")
    info, after = on_one(tmp_path, "failing")
    assert joined(failing["seen"])[:LAST_CHECKPOINT] + after == reference[1]
    assert_same_losses(info, reference[0])

    # As on GPUs. That the recording layer is refused shows that XLA is in use.
    assert results["recording"]["error"].startswith("XLA cannot compile the model")
    assert_same_losses(results["compiled"], reference[0])
    # Batch normalization and dropout, with an empty part in each epoch.
    for result in (results["half"], results["synchronized"], results["auto"]):
        assert "error" not in result and result["history"][-1]["auc"] > 0.85, result


def test_lanes_must_suit_the_workers_and_the_batch(folder, monkeypatch):
    with pytest.raises(SpecError, match=r"`batch_size` \(32\) must be a multiple of `lanes` \(3\)"):
        build(folder, spec_of("whole", lanes=3))
    run = build(folder, spec_of("normalized", lanes=3, batch_size=None, steps=2), "train")
    assert run.artifacts["train"].info["batch_size"] == 33
    monkeypatch.setenv("TF_CONFIG", tf_config(0))
    with pytest.raises(SpecError, match="2 workers, so `train.lanes` must be a multiple of 2; it is 1"):
        build(folder, spec_of("whole", lanes=1), "train")
