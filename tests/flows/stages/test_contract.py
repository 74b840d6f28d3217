"""What every stage promises. A stage that is added to the registry is tested here with no further change."""

import json
import shutil

import pytest

from shardmill._flows.stages.registry import STAGE_CLASSES
from shardmill.errors import TransientError
from shardmill.spec.load import make_spec
from shardmill.spec.pipeline import STAGES
from tests.support.runs.building import Build, build, status
from tests.support.runs.canned import canned
from tests.support.runs.commands import write_part

SPEC = {
    "name": "test",
    "sources": [{"path": "data"}],
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category"},
    "train": {"warm_start": True},
}


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """A copy of the project before each stage of its second night, when every stage has work to do."""
    folder = tmp_path_factory.mktemp("project")
    write_part(folder / "data/1.csv", 1, rows=100)
    build(folder, SPEC, "publish", execute=canned)
    write_part(folder / "data/2.csv", 2, rows=100)
    run, before = Build(make_spec(SPEC, folder), canned), {}
    for name in STAGES:
        before[name] = shutil.copytree(folder, tmp_path_factory.mktemp(name) / "project")
        run.run_stage(name)
    return before


@pytest.fixture(params=STAGE_CLASSES)
def name(request):
    return request.param


@pytest.fixture
def spec(nights, name, tmp_path):
    return make_spec(SPEC, shutil.copytree(nights[name], tmp_path / "project"))


def stage_of(spec, name, execute=canned, force=None):
    """Return the stage, in a run whose earlier stages have finished."""
    run = Build(spec, execute, force=force)
    for earlier in STAGES[: STAGES.index(name)]:
        run.run_stage(earlier)
    return STAGE_CLASSES[name](run.context)


def stored(spec):
    return {path: path.read_bytes() for path in spec.folder.rglob("*") if path.is_file()}


def artifacts(spec):
    return {path.parent for path in spec.folder.glob(".shardmill/*/*/artifact.json")}


def never(function, *arguments):
    raise AssertionError(f"{function} was called")


def test_the_registry_has_the_specs_stages_and_each_kind_has_one_owner():
    assert tuple(STAGE_CLASSES) == STAGES
    kinds = [kind for stage in STAGE_CLASSES.values() for kind in stage.kinds]
    assert len(kinds) == len(set(kinds))
    assert all(stage.done_word and stage.done_headline for stage in STAGE_CLASSES.values())


def test_status_foresees_the_work_and_writes_nothing(spec, name):
    before = stored(spec)
    forecast = status(spec)["stages"]
    assert stored(spec) == before
    assert next(each for each in forecast if forecast[each]["reasons"]) == name
    assert forecast[name]["status"] == "would_run"


def test_it_runs_once_and_is_then_cached_also_for_status(spec, name):
    before = artifacts(spec)
    first = stage_of(spec, name).run()
    made = {folder.parent.name for folder in artifacts(spec) - before}
    assert first.ran and first.detail and made and made <= set(STAGE_CLASSES[name].kinds)

    again = stage_of(spec, name, never)
    assert not again.run().ran
    assert status(spec)["stages"][name] == {"status": "cached", "reasons": []}
    for table in again.tables():
        assert table.name and json.loads(json.dumps(table.rows)) == table.rows


def test_forcing_runs_it_again(spec, name):
    stage_of(spec, name).run()
    assert stage_of(spec, name, force=name).run().ran


def test_its_settings_are_among_its_artifacts_inputs(spec, name):
    (stage := stage_of(spec, name)).run()
    latest = stage.context.artifacts.get(stage.kinds[0])
    settings = json.loads(json.dumps(stage.settings()))
    assert {key: latest.inputs[key] for key in settings} == settings
    assert stage.changed_settings() == []


def test_a_failed_job_finishes_nothing_and_can_be_retried(spec, name):
    def lose_connection(slots):
        raise TransientError("lost")

    stage, before = stage_of(spec, name), artifacts(spec)
    steps = stage.steps()
    step = next(steps)
    step.job = lose_connection
    with pytest.raises(TransientError):
        step.fill(stage.context)
    steps.close()
    assert artifacts(spec) == before
    assert type(stage)(stage.context).run().ran
