"""The search's draws, its pruning and its record, and the whole of `shardmill tune`."""

import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from shardmill._flows.tuning.search import Search, Try
from shardmill._flows.tuning.space import Space
from shardmill.errors import SpecError
from shardmill.spec.load import load_spec, make_spec, parse_yaml
from tests.support.runs.commands import SHARDMILL, SPEC, make_project, run_spec, shardmill
from tests.support.waiting import wait_for

TUNE = {"train.learning_rate": {"min": "1e-4", "max": 1, "log": True}, "model.hidden": [[8], [8, 4]]}


def space_of(folder, **keys):
    return Space(make_spec(parse_yaml(SPEC, "spec") | keys, folder))


def go_on(file, space, count):
    """Search a bowl whose lowest point is at a rate of 0.01 with two layers."""
    search = Search(file, space)
    while len(search.tries) < count:
        settings = space.settings((attempt := search.begin()).drawn)
        loss = (math.log10(settings["train.learning_rate"]) + 2) ** 2 + (settings["model.hidden"] == [8])
        is_pruned = any(attempt.is_hopeless(epoch, loss + 1 / epoch) for epoch in range(1, 6))
        ending = {"state": "pruned", "loss": None} if is_pruned else {"state": "complete", "loss": loss}
        search.end(Try(drawn=attempt.drawn, losses=attempt.losses, **ending))
    return search


def test_it_finds_the_bottom_prunes_and_resumes_to_the_same_tries(tmp_path):
    space = space_of(tmp_path, tune=TUNE)
    whole = go_on(tmp_path / "whole.json", space, 20)
    best = space.settings(whole.tries[whole.best].drawn)
    assert best["model.hidden"] == [8, 4] and 0.005 < best["train.learning_rate"] < 0.02
    assert {len(each.losses) for each in whole.tries if each.state == "pruned"} == {3}
    go_on(tmp_path / "broken.json", space, 9).begin()
    assert go_on(tmp_path / "broken.json", space, 20).tries == whole.tries


@pytest.mark.parametrize("kind", ["auto", "trees", "mlp", "linear"])
def test_every_default_space_suits_its_model(tmp_path, kind):
    path = make_project(tmp_path, parts=0, spec=SPEC + f"model: {{type: {kind}}}\n") / "pipeline.yaml"
    assert {load_spec(path, each).model_type for each in Space(load_spec(path)).extremes()} == {kind}


@pytest.mark.parametrize(
    ("tune", "said"),
    [
        ({"split.eval": [0.1]}, "only keys under `model` and `train`"),
        ({"train.seed": {"min": 2, "max": 1}}, "below"),
    ],
)
def test_a_space_that_cannot_work_is_refused(tmp_path, tune, said):
    with pytest.raises(SpecError, match=said):
        space_of(tmp_path, tune=tune)


@pytest.mark.training
def test_a_killed_search_resumes_and_prints_settings_that_a_build_finds_trained(server, tmp_path):
    slow = SPEC.replace("epochs: 2", "epochs: 2, learning_rate: 0.00001").replace("0.2}", "0.2, test: 0.2}")
    spec = slow + "model: {type: linear}\ngate: []\ntune: {train.learning_rate: {min: 0.05, max: 0.2}}\n"
    project, arguments = make_project(tmp_path, spec=spec), ["tune", "pipeline.yaml", "--trials", "2"]
    home, built = project / ".shardmill/specs/shop", run_spec(project, env=server).summary
    with subprocess.Popen(
        [SHARDMILL, *arguments], cwd=project, env=server, stderr=subprocess.DEVNULL
    ) as first:
        try:
            wait_for(lambda: list(home.glob("trials/tune-*-2/runs/*")), first)
        finally:
            first.send_signal(signal.SIGKILL)
    done = shardmill(project, *arguments, env=server)
    assert done.returncode == 0 and "1 of 2" not in done.stderr and "2 of 2" in done.stderr, done.stderr
    assert "Its test loss is" in done.stderr and "The gain is more than chance" in done.stderr
    again = run_spec(project, env=server).summary
    assert (again["outcome"], again["published_model"]) == ("unchanged", built["published_model"])
    assert len(list(project.glob(".shardmill/materialize/*"))) == 1
    pasted = parse_yaml(spec, "spec") | parse_yaml(done.stdout, "the output")
    assert 0.05 <= pasted["train"]["learning_rate"] <= 0.2 and pasted["train"]["epochs"] == 2
    (project / "pipeline.yaml").write_text(json.dumps(pasted))
    forecast = json.loads(shardmill(project, "status", "pipeline.yaml", "--json").stdout)["stages"]
    assert [name for name, each in forecast.items() if each["reasons"]] == ["publish"]


@pytest.mark.training
def test_a_pruned_trial_ends_its_training_and_is_cancelled_in_prefect(server, tmp_path):
    code = """
from shardmill._flows.automation import entry
from shardmill._flows.run.run import Run
from shardmill._flows.tuning.command import Pruned

def prune(epoch):
    raise Pruned(f"It was pruned after epoch {epoch.number}.")

(this := Run()).on_epoch = prune
try:
    overrides = {"train.epochs": 10**6, "train.patience": None}
    entry.conduct(this, "pipeline.yaml", None, None, overrides, "endless")
except Pruned as error:
    print(this.flow_run, error.summary["report"])
"""
    project = make_project(tmp_path, spec=SPEC + "model: {type: linear}\n")
    run, report = subprocess.check_output(
        [sys.executable, "-c", code], cwd=project, env=server, text=True, timeout=300
    ).split()
    found = httpx.get(f"{server['PREFECT_API_URL']}/flow_runs/{run}", trust_env=False).json()
    assert (found["name"], found["state_type"]) == ("shop, trial endless", "CANCELLED")
    assert "<title>shop: Pruned" in Path(report).read_text()
