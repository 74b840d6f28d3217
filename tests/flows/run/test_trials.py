"""Trials, and `shardmill runs`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardmill._flows.cli import upkeep
from shardmill._flows.cli.main import main
from shardmill._flows.run.run import Run
from shardmill._flows.stages.train import TrainingData
from shardmill.errors import SpecError
from shardmill.hooks import user_code
from shardmill.spec.load import load_spec
from shardmill.storage.files import hash_file, read_json, write_json
from shardmill.store.artifacts import Store
from tests.support.runs.canned import canned
from tests.support.runs.commands import SPEC, make_project, run_spec, write_part

WARM = SPEC.replace("epochs: 2", "epochs: 2, warm_start: true") + "transform: {refit: on_drift}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill._flows.workers.worker.Worker.__call__", lambda _, *job: canned(*job))
    monkeypatch.setattr(Run, "_warm_up", lambda run: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return make_project(tmp_path, spec=WARM)


def run(project, trial=None, until=None, force=None, **overrides):
    """Run the spec with the real locks and records, and without Prefect. `__` in a key stands for a dot."""
    this, keys = Run(), {key.replace("__", "."): value for key, value in overrides.items()}
    with this.opened(project / "pipeline.yaml", until, force, keys, trial):
        for stage in this.context.stages:
            this.attempt(stage)
        this.settle(None)
    return this.summary


def builds_files(project):
    home = project / ".shardmill/specs/shop"
    files = (
        path for path in home.rglob("*") if path.is_file() and "trials" not in path.relative_to(home).parts
    )
    return {path: path.read_bytes() for path in files}


def listed(project, capsys):
    capsys.readouterr()
    assert main(["runs", str(project / "pipeline.yaml"), "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["version"] == 1
    return answer["runs"]


def test_twenty_trials_and_gc_change_nothing_that_a_build_looks_at(project, capsys):
    first, before = run(project), builds_files(project)
    for number in range(19):
        summary = run(project, f"t{number}", train__epochs=3 + number)
        assert list(summary.stages)[-1] == "evaluate" and summary.published_model is None
        assert (summary.stages["materialize"].status, summary.stages["train"].status) == ("cached", "ran")
    write_part(project / "more/1.csv", 9)
    run(project, "other-data", sources__0__path="more/*.csv", features__price__log=True)
    assert builds_files(project) == before

    upkeep.collect_garbage(load_spec(project / "pipeline.yaml"), keep=1, dry_run=False)
    assert len(list(project.glob(".shardmill/train/*"))) == 1
    again = run(project)
    assert (again.outcome, again.published_model) == ("unchanged", first.published_model)
    build, *trials = listed(project, capsys)
    assert (build["trial"], build["published"], build["changed"]) == (False, True, {}) and len(trials) == 20
    assert (trials[0]["name"], trials[0]["changed"], trials[0]["metrics"]) == (
        "t0",
        {"train.epochs": 3},
        first.metrics,
    )
    assert trials[-1]["changed"] == {"sources.0.path": "more/*.csv", "features.price.log": True}
    assert all(each["trial"] and each["report"] and not each["published"] for each in trials)


def test_a_build_takes_a_trials_work_and_says_that_overrides_publish(project, capsys):
    run(project, "early", train__warm_start=False)
    assert "--trial" not in capsys.readouterr().err
    assert run(project, "same", train__warm_start=False).outcome == "unchanged"
    summary = run(project, train__warm_start=False)
    assert "With `--trial NAME`, it would not" in " ".join(capsys.readouterr().err.split())
    assert [name for name, stage in summary.stages.items() if stage.status == "ran"] == ["publish"]
    assert [each["trial"] for each in listed(project, capsys)] == [True, True, False]
    run(project, "late", train__epochs=7)
    capsys.readouterr()
    assert main(["runs", str(project / "pipeline.yaml")]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[2:5] == ["trial", "late", "done"]


def test_a_trial_of_an_edited_helper_leaves_the_builds_model_alone(project):
    (project / "model.py").write_text("import helper")
    (helper := project / "helper.py").write_text("WIDTH = 1")
    hooked = {"model__build": "model.py:build", "train__warm_start": False}
    built = Path(run(project, **hooked).training)
    record = {"files": {"helper.py": hash_file(helper)}, "packages": {}}
    write_json(built / user_code.RECORD, record)  # as real training would
    helper.write_text("WIDTH = 2")
    tried = run(project, "wide", **hooked)
    assert tried.stages["train"].status == "ran" and Path(tried.training) != built
    helper.write_text("WIDTH = 1")
    assert read_json(built / user_code.RECORD) == record and run(project, **hooked).outcome == "unchanged"


def test_a_cached_trial_is_listed_again_only_when_its_data_is_new(project, capsys):
    for part in (2, 3):
        write_part(project / f"data/part-0{part}.csv", part)
        run(project)
        assert run(project, "same").outcome == run(project, "same").outcome == "unchanged"
    assert [each["rows"] for each in listed(project, capsys) if each["trial"]] == [1800, 2400]
    assert main(["report", str(project / "pipeline.yaml"), "--trial", "sane"]) == 1
    assert "Did you mean 'same'?" in " ".join(capsys.readouterr().err.split())


def test_a_threshold_needs_no_other_dataset(project):
    dataset, spec = run(project).dataset, load_spec(project / "pipeline.yaml", {"label.threshold": 0.3})
    assert str(TrainingData.load(spec, Store(spec)).dataset.folder) == dataset


def test_a_forced_run_is_compared_with_what_was_live(project):
    run(project, train__warm_start=False)
    run(project, train__warm_start=False, train__epochs=5)
    forced = run(project, force="publish", train__warm_start=False, train__epochs=5)
    record = json.loads((project / ".shardmill/specs/shop/models/3/assets.extra/version.json").read_text())
    assert record["comparison"]["version"] == 2 and forced.published_metrics == forced.metrics


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"trial": "../up"}, "--trial: use up to 100 letters"),
        ({"trial": "a", "until": "publish"}, "A trial never publishes"),
        ({"trial": "a", "force": "train"}, "A trial cannot force"),
    ],
)
def test_what_a_trial_cannot_do_is_refused(project, options, said):
    with pytest.raises(SpecError, match=said):
        run(project, **options)


@pytest.mark.training
def test_a_trial_runs_beside_a_build(server, tmp_path):
    project = make_project(tmp_path, spec=SPEC + "model: {type: linear}\ngate: []\n")
    with ThreadPoolExecutor(2) as pool:
        options = [(), ("--trial", "longer", "--set", "train.epochs=3")]
        build, trial = pool.map(lambda each: run_spec(project, *each, env=server), options)
    assert build.returncode == trial.returncode == 0 and "is in progress" not in build.stderr + trial.stderr
    assert "published_model" not in trial.summary and trial.summary["metrics"] != build.summary["metrics"]
    assert [each.name for each in project.glob(".shardmill/specs/shop/models/*")] == ["1"]
