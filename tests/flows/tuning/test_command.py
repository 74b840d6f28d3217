"""How a search meets faults and changes, with canned training and without Prefect."""

import contextlib
from types import SimpleNamespace

import pytest

from shardmill._flows.run.display import Display
from shardmill._flows.run.run import Run, Stopped
from shardmill._flows.tuning import command
from shardmill.errors import ShardmillError, TransientError
from shardmill.spec.load import parse_yaml
from shardmill.store.records import EvaluationInfo
from tests.support.runs.canned import METRICS, canned
from tests.support.runs.commands import SPEC, make_project, write_part

RATES = "model: {type: linear}\ntune: {train.learning_rate: {min: 0.01, max: 0.1}}\n"


@pytest.fixture
def search(tmp_path, monkeypatch):
    """`tune(spec)` makes 4 trials, each better than the last. `on_try` precedes their training."""
    this = SimpleNamespace(trained=[], on_try=lambda: None)

    def execute(_, function, *arguments):
        if function.endswith(":train"):
            this.trained.append(arguments[0])
            if len(this.trained) > 1:
                this.on_try()
        canned(function, *arguments)
        if function.endswith(":evaluate"):
            metrics = METRICS | {"loss": 1 / len(this.trained)}
            arguments[1].commit(EvaluationInfo(metrics=metrics, beats_constant=True, against_constant=""))

    def run_stages(run, *_):
        for stage in run.context.stages:
            run.attempt(stage)
        run.settle(None)

    def tune(spec):
        path = make_project(tmp_path, spec=spec) / "pipeline.yaml"
        return parse_yaml(command.tune(str(path), {}, 4, Display()), "the output")

    monkeypatch.setattr("shardmill._flows.workers.worker.Worker.__call__", execute)
    monkeypatch.setattr("shardmill._flows.automation.entry._run_flow", run_stages)
    monkeypatch.setattr("shardmill._flows.automation.prefect_setup.prefect_server", contextlib.nullcontext)
    monkeypatch.setattr("shardmill._flows.report.page.write_report", lambda _: "")
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)
    this.tune = tune
    return this


def raising(error):
    def on_try():
        raise error

    return on_try


def test_trials_start_from_scratch_and_the_printed_settings_keep_the_warm_start(search):
    best = search.tune(SPEC.replace("epochs: 2", "epochs: 2, warm_start: true") + RATES)
    assert [each.train.warm_start for each in search.trained] == [False] * 5
    assert best["train"]["warm_start"] is True
    assert best["train"]["learning_rate"] == search.trained[-1].train.learning_rate


def test_keys_that_do_not_go_together_fail_only_their_trial(search, capsys):
    space = "tune: {model.type: [linear, mlp], model.dropout: {min: 0.1, max: 0.4}}\n"
    assert search.tune(SPEC + "model: {type: mlp}\n" + space)["model"]["type"] == "mlp"
    said = " ".join(capsys.readouterr().err.split())
    assert "a linear model has no" in said and "4 of 4" in said


def test_a_search_fails_if_all_its_trials_do(search):
    search.on_try = raising(ShardmillError("The loss became NaN."))
    with pytest.raises(ShardmillError, match="Every trial has failed"):
        search.tune(SPEC + RATES)
    assert len(search.trained) == 5


@pytest.mark.parametrize("error", [TransientError("Killed."), Stopped("Cancelled.")])
def test_a_passing_fault_or_a_cancel_ends_the_search_and_its_trial_is_made_again(search, error):
    search.on_try = raising(error)
    with pytest.raises(type(error)):
        search.tune(SPEC + RATES)
    search.on_try = lambda: None
    search.tune(SPEC + RATES)
    assert len(search.trained) == 6 and search.trained[1] == search.trained[2]


def test_a_change_in_the_middle_ends_the_search(search, tmp_path):
    search.on_try = lambda: write_part(tmp_path / "data/part-02.csv", 2)
    with pytest.raises(ShardmillError, match="The data has changed during the search"):
        search.tune(SPEC + RATES)
    search.on_try = lambda: (tmp_path / "pipeline.yaml").write_text(SPEC)
    with pytest.raises(ShardmillError, match="The spec has changed during the search"):
        search.tune(SPEC + RATES)
