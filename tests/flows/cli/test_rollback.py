"""Versions, what they record, and going back."""

import json
import shutil
import threading
from importlib import metadata
from pathlib import Path

import pytest

from shardmill._flows.cli import upkeep
from shardmill._flows.cli.rollback import roll_back
from shardmill._flows.stages.publish import with_provenance
from shardmill.errors import ShardmillError, SpecError
from shardmill.serving import publishing
from shardmill.serving.publishing import VersionRecord
from shardmill.spec.load import load_spec, make_spec
from shardmill.storage.files import hash_file
from shardmill.storage.locks import holding
from tests.support.runs.building import status
from tests.support.runs.commands import shardmill as command
from tests.support.runs.commands import write_part
from tests.support.runs.nights import night
from tests.support.waiting import listening

SPEC = {
    "name": "test",
    "sources": [{"path": "data/*.csv"}],
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category"},
    "model": {"type": "linear"},
    "train": {"epochs": 1, "warm_start": True},
}

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def three_nights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollback")
    (folder / "pipeline.yaml").write_text(json.dumps(SPEC))
    for number in range(3):
        write_part(folder / f"data/{number}.csv", number)
        run = night(folder, SPEC)
        assert run.refusal is None
        assert (f"Continuing from version {number}." if number else "no model is published yet") in run.notes
    return folder


@pytest.fixture
def spec(three_nights, tmp_path):
    return load_spec(Path(shutil.copytree(three_nights, tmp_path / "project")) / "pipeline.yaml")


def home(spec):
    return spec.folder / ".shardmill/specs/test"


def graph(spec, number):
    return (home(spec) / f"models/{number}/variables/variables.data-00000-of-00001").read_bytes()


def live(spec):
    """The highest number, which the pointer must agree with, and the first version with the same weights."""
    number = max(int(each.name) for each in home(spec).glob("models/[0-9]*"))
    assert json.loads((home(spec) / "published.json").read_text())["version"] == number
    return number, next(each for each in range(1, number + 1) if graph(spec, each) == graph(spec, number))


def record(spec, number):
    return json.loads((home(spec) / f"models/{number}/assets.extra/version.json").read_text())


def to_redo(spec):
    return {name: each["reasons"] for name, each in status(spec)["stages"].items() if each["reasons"]}


def test_a_version_records_how_it_was_made(spec):
    made = record(spec, 2)
    assert made["inputs"] == [
        {"partition": name, "fingerprint": hash_file(spec.folder / name)}
        for name in ("data/0.csv", "data/1.csv")
    ]
    assert make_spec(made["spec"], spec.folder) == spec
    assert (made["code"]["shardmill"], made["libraries"]["keras"]) == tuple(
        map(metadata.version, ("shardmill", "keras"))
    )
    assert (made["previous"], made["started_from"], made["comparison"]["version"]) == (1, 1, 1)
    assert made["metrics"]["auc"] > 0.9


def test_a_record_has_hook_files_and_no_database_address(spec):
    run = night(spec.folder, SPEC)
    (spec.folder / "net.py").write_text("")
    sources = [{"database": "postgresql://me:hunter2@db/shop", "table": "sales"}]
    run.context.spec = make_spec(SPEC | {"sources": sources, "model": {"build": "net.py:build"}}, spec.folder)
    used = {"files": {"helper.py": "1a", ".env": "2b"}}
    (run.artifacts["train"].folder / "user_code.json").write_text(json.dumps(used))
    made = with_provenance(VersionRecord(), run.context).as_json()
    assert made["spec"]["sources"] == [{"table": "sales"}] and "hunter2" not in json.dumps(made)
    assert made["code"]["files"] == {
        "net.py": hash_file(spec.folder / "net.py"),
        "helper.py": "1a",
        ".env": None,
    }


def test_each_rollback_goes_one_further_back_under_a_higher_number(spec):
    done = command(spec.folder, "rollback", "pipeline.yaml")
    assert done.returncode == 0 and "from version 3 to the model of version 2" in " ".join(
        done.stderr.split()
    )
    assert live(spec) == (4, 2)
    roll_back(spec, None)
    assert live(spec) == (5, 1)
    with pytest.raises(ShardmillError, match="before the one in version 5, which is that of version 1"):
        roll_back(spec, None)
    with pytest.raises(SpecError, match="no version 9. There are: 5, 4, 3, 2, 1"):
        roll_back(spec, 9)
    assert "nothing was changed" in roll_back(spec, 1) and live(spec) == (5, 1)
    roll_back(spec, 3)
    run = night(spec.folder, SPEC)
    assert (live(spec), run.ran, "rolled_back" in run.summary) == ((6, 3), [], False)


def test_the_next_run_does_not_undo_a_rollback_unless_forced(spec):
    before = night(spec.folder, SPEC).summary["published_metrics"]
    roll_back(spec, None)
    upkeep.collect_garbage(spec, 1, dry_run=False)
    assert to_redo(spec) == {} and status(spec)["rolled_back"]
    shown = command(spec.folder, "status", "pipeline.yaml").stdout
    assert (
        "Version 4 is live, since this spec's model was rolled back: .shardmill/specs/test/models/4" in shown
    )
    run = night(spec.folder, SPEC)
    assert (run.ran, run.calls, run.refusal, live(spec)) == ([], [], None, (4, 2))
    assert "rolled back" in run.notes and run.summary["rolled_back"]
    assert night(spec.folder, SPEC | {"report": {"slices": "city"}}).ran == ["evaluate"]

    run = night(spec.folder, SPEC, force="publish")
    assert (run.ran, live(spec), run.summary["published_metrics"]) == (["publish"], (5, 3), before)
    assert night(spec.folder, SPEC).ran == []
    roll_back(spec, None)
    assert live(spec) == (6, 2)


def test_the_same_weights_under_another_spelling_stay_rolled_back(spec):
    cold = SPEC | {"train": {"epochs": 1}, "gate": []}
    night(spec.folder, cold)
    roll_back(spec, None)
    features = SPEC["features"] | {"city": {"type": "category", "column": "City"}}
    run = night(spec.folder, cold | {"features": features})
    assert "train" in run.ran and run.summary["rolled_back"] and live(spec) == (5, 3)


def test_new_data_starts_from_and_is_gated_against_the_restored_model(spec, monkeypatch):
    roll_back(spec, 1)
    (home(spec) / "reports").mkdir(exist_ok=True)
    for run in home(spec).glob("runs/*.json"):
        (home(spec) / f"reports/{run.stem}.html").touch()
    (home(spec) / "reports/2020-01-01T000000.000000.html").touch()  # of a run that found no files
    upkeep.collect_garbage(spec, 1, dry_run=False)
    assert [each.stem for each in home(spec).glob("reports/*")] == [
        each.stem for each in home(spec).glob("runs/*")
    ]
    assert len(list(spec.folder.glob(".shardmill/train/*"))) == 1
    write_part(spec.folder / "data/3.csv", 3)

    with monkeypatch.context() as patch:
        patch.setattr("shardmill._trainer.neural.learner.write_arrays", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            night(spec.folder, SPEC)
    run = night(spec.folder, SPEC)
    made = record(spec, 5)
    assert "Resuming at step" in run.notes
    assert (made["started_from"], made["comparison"]["version"], made["previous"]) == (4, 4, 4)
    assert (night(spec.folder, SPEC).calls, to_redo(spec)) == ([], {})


@pytest.mark.parametrize("written", ["version.json", "published.json"])
def test_a_kill_while_publishing_heals_without_a_duplicate(spec, monkeypatch, written):
    write_json = publishing.write_json

    def dying(path, *arguments, **options):
        if path.name == written:
            raise KeyboardInterrupt
        write_json(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(publishing, "write_json", dying)
        patch.setattr(
            "shardmill.storage.files.remove", lambda path: None
        )  # a killed process cleans nothing up
        with pytest.raises(KeyboardInterrupt):
            roll_back(spec, None)
    assert "match their checksums" in upkeep.verify(spec)
    run = night(spec.folder, SPEC)
    assert (run.ran, live(spec)) == ([], (3, 3) if written == "version.json" else (4, 2))
    roll_back(spec, 1)
    assert not list(home(spec).glob("models/.*"))


def test_damaged_versions_are_not_restored_and_a_damaged_copy_is_made_again(spec):
    def flip(number):
        path = home(spec) / f"models/{number}/saved_model.pb"
        path.write_bytes(path.read_bytes()[::-1])

    flip(1)
    with pytest.raises(ShardmillError, match="Version 1 is damaged"):
        roll_back(spec, 1)
    with listening() as notes:
        upkeep.verify(spec)
    assert "Version 1 cannot be rolled back to" in notes[0]
    roll_back(spec, None)
    flip(4)
    with pytest.raises(ShardmillError, match="models/4/saved_model.pb fails its checksum"):
        upkeep.verify(spec)
    assert list(to_redo(spec)) == ["publish"]
    run = night(spec.folder, SPEC)
    assert (run.ran, live(spec), run.summary["rolled_back"]) == (["publish"], (5, 2), True)
    assert "match their checksums" in upkeep.verify(spec)


def test_a_rollback_waits_for_a_run(spec):
    waiting, thread = threading.Event(), threading.Thread(target=roll_back, args=(spec, None))
    with holding(home(spec) / "run.lock", ""), pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.progress.emit", lambda note: waiting.set())
        thread.start()
        assert waiting.wait(60) and live(spec) == (3, 3)
    thread.join()
    assert live(spec) == (4, 2)


def test_a_version_that_lost_its_record_is_restored(spec):
    (home(spec) / "models/2/assets.extra/version.json").unlink()
    assert "the model of version 2, which is now live as version 4" in roll_back(spec, None)
    assert night(spec.folder, SPEC).summary["published_model"].endswith("models/4")
    assert "match their checksums" in upkeep.verify(spec)


def test_there_is_nothing_to_roll_back_in_a_new_project(tmp_path):
    with pytest.raises(ShardmillError, match="no published model"):
        roll_back(make_spec(SPEC, tmp_path), None)
    assert not list(tmp_path.iterdir())
