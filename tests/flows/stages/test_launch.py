"""`shardmill train`, by hand and through `train.launch`, with a launcher that behaves like `ssh`."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shardmill._flows.workers.worker import call_by_name
from shardmill.errors import ShardmillError, SpecError, TransientError
from shardmill.spec.load import make_spec, parse_yaml
from tests.support.runs.building import Build, build
from tests.support.runs.commands import SHARDMILL, SPEC, make_project, run_spec, shardmill
from tests.support.waiting import is_running, wait_for

# It hands its words to a shell, labels the output, and leaves the command running when it is killed itself.
FAR_SHELL = """
import pathlib, subprocess, sys
tries = pathlib.Path("tries")
tries.write_text(tries.read_text() + "x" if tries.exists() else "x")
if sys.argv[1] == "flaky" and tries.read_text() == "x":
    sys.exit("connection refused")
with open("output", "w") as output:
    line = " ".join(sys.argv[2:])
    if sys.argv[1] == "flaky":  # and then two copies, as from `srun --ntasks 2`
        line = f"{line} & {line} && wait $!"
    far = subprocess.Popen(line, shell=True, start_new_session=True, stdout=output, stderr=output)
pathlib.Path("pid").write_text(str(far.pid))
subprocess.run(f"tail -n +1 -f output --pid {far.pid} | sed -u 's/^/0: /' &", shell=True)
sys.exit(far.wait())
"""

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = make_project(tmp_path_factory.mktemp("launch"))
    (folder / "far.py").write_text(FAR_SHELL)
    build(folder, parse_yaml(SPEC, "spec"))
    return folder


@pytest.fixture
def project(sharded, tmp_path):
    return Path(shutil.copytree(sharded, tmp_path / "it's my $(project); really"))


def launched_by(*launcher):
    return "--set", f"train.launch={json.dumps(launcher)}"


def test_training_alone_needs_no_sources_and_the_flow_goes_on_from_it(project):
    (project / "data").rename(project / "away")
    done = shardmill(project, "train", "pipeline.yaml", "--json")
    assert (done.returncode, json.loads(done.stdout)["stages"]["train"]["status"]) == (0, "ran"), done.stderr
    assert json.loads(shardmill(project, "train", "pipeline.yaml", "--json").stdout)["outcome"] == "unchanged"
    stale = shardmill(project, "train", "pipeline.yaml", "--set", "features.price.log=true")
    assert stale.returncode == 1 and "--until materialize" in stale.stderr
    (project / "away").rename(project / "data")
    run = build(project, parse_yaml(SPEC, "spec"), "train")
    assert not run.results["train"].ran and run.summary["training"] == json.loads(done.stdout)["training"]


def test_a_launched_job_gets_the_overrides_is_retried_and_is_heard(project, server):
    launcher = launched_by(sys.executable, "far.py", "flaky", "env", "TOKEN=hunter2")
    done = run_spec(project, *launcher, "--set", "train.batch_size=48", env=server)
    assert (done.returncode, (project / "tries").read_text()) == (0, "xx"), done.stderr
    assert "connection refused" in done.stderr and done.stderr.count("in batches of 48") == 1
    assert done.summary["metrics"]["auc"] > 0.9
    stored = [path.read_bytes() for path in (project / ".shardmill").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in each for each in stored)


def test_stopping_the_flow_ends_a_job_that_outlives_its_launcher(project, server):
    endless = "--set", "train={epochs: 100000, patience: null, checkpoint_every: 5}"
    command = [SHARDMILL, "run", "pipeline.yaml", *endless, *launched_by(sys.executable, "far.py", "steady")]
    flow = subprocess.Popen(command, cwd=project, env=server, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: list(project.glob(".shardmill/train/*/checkpoints/[!.]*")), flow)
        far = psutil.Process(int((project / "pid").read_text()))
        family = [far, *far.children(recursive=True)]
        flow.send_signal(signal.SIGTERM)
        assert flow.wait(120) == 1
    finally:
        flow.kill()
    wait_for(lambda: not any(is_running(each.pid) for each in family))
    assert "The flow has ended this job" in (project / "output").read_text()


@pytest.mark.parametrize(
    ("launcher", "kind", "words"),
    [
        (["no-such-launcher"], SpecError, "cannot run 'no-such-launcher'"),
        (["true"], ShardmillError, "ended without training"),
        (["false"], TransientError, "ended with status 1"),
        (
            ["sh", "-c", 'echo "# edited" >> net.py; exec "$@"', "sh"],
            ShardmillError,
            "another version of net.py",
        ),
        (["env"], ShardmillError, "net.py, line 1: ValueError: my own words"),
    ],
)
def test_a_failed_launch_keeps_its_kind_and_words(project, launcher, kind, words):
    (project / "net.py").write_text("raise ValueError('my own words')\n")
    spec = parse_yaml(SPEC, "spec") | {"model": {"build": "net.py:build"}, "train": {"launch": launcher}}
    with pytest.raises(ShardmillError, match=words) as caught:
        build(project, spec, "train")
    assert type(caught.value) is kind


def test_a_trial_with_tables_trains_elsewhere(tmp_path):
    (make_project(tmp_path) / "cities.csv").write_text("city,size\nLima,10\n")
    spec = parse_yaml(SPEC, "spec") | {
        "tables": {"cities": {"sources": {"path": "cities.csv"}, "key": "city"}}
    }
    spec["features"]["size"] = {"type": "number", "from": "cities"}
    spec |= {"model": {"type": "linear"}, "train": {"epochs": 1, "launch": ["env"]}}
    run = Build(make_spec(spec, tmp_path).as_trial("far"), call_by_name, "train")
    assert [run.run_stage(stage).ran for stage in run.stages] == [True] * 5
