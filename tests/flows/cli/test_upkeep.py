"""`gc` leaves no small file to pile up, and keeps those that a repeated run needs."""

import pytest

from shardmill._flows.cli import upkeep
from tests.support.runs.building import build
from tests.support.runs.canned import canned
from tests.support.runs.commands import write_part

SPEC = {
    "sources": [{"path": "data"}],
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category"},
    "transform": {"refit": "never"},
    "train": {"warm_start": True},
}


def night(folder, number, until="publish", execute=canned):
    write_part(folder / f"data/{number}.csv", number, rows=100)
    return build(folder, SPEC, until, execute=execute)


def ran(run):
    return [stage for stage, result in run.results.items() if result.ran]


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_only_the_kept_nights_keep_their_pins_and_stay_cached(tmp_path):
    for number in range(4):
        run = night(tmp_path, number)
    assert len(names(run.store.home / "pins")) == 4 * 3
    upkeep.collect_garbage(run.spec, 2, dry_run=True)
    assert len(names(run.store.home / "pins")) == 4 * 3

    upkeep.collect_garbage(run.spec, 2, dry_run=False)
    # The first night's verdict stays too, because the transform was fitted on its data.
    assert len(names(run.store.home / "pins")) == 2 * 3 + 2
    assert ran(night(tmp_path, 3)) == []
    (tmp_path / "data/3.csv").unlink()
    assert ran(night(tmp_path, 2, "evaluate")) == []


def test_the_latest_model_keeps_its_pin_although_its_run_is_gone(tmp_path):
    for number, until in ((0, "publish"), (1, "publish"), (1, "materialize")):
        run = night(tmp_path, number, until)
    upkeep.collect_garbage(run.spec, 1, dry_run=False)
    assert ran(night(tmp_path, 1)) == []


def test_interrupted_training_keeps_its_pin(tmp_path):
    def interrupted(function, *arguments):
        if function.endswith(":train"):
            raise KeyboardInterrupt
        canned(function, *arguments)

    run = night(tmp_path, 0)
    with pytest.raises(KeyboardInterrupt):
        night(tmp_path, 1, execute=interrupted)
    pins = names(run.store.home / "pins")
    upkeep.collect_garbage(run.spec, 1, dry_run=False)
    assert len(pins) == 2 * 3 and names(run.store.home / "pins") == pins


def test_stale_locks_and_the_log_of_predictions_go(tmp_path):
    store = (run := night(tmp_path, 0, "ingest")).store
    claim = "1" * 32
    claims = [f"claims/{claim}.json", f"claims/{claim}.lock", f"claims/.{claim}.json.0a1b2c3d.partial"]
    stale = ["ingest", "shards", "0" * 32, *claims]
    for path in (
        *(store.root / "locks" / name for name in [*stale, "mine"]),
        store.home / "logs/predict.log",
    ):
        path.parent.mkdir(exist_ok=True)
        path.write_text("[]")
    upkeep.collect_garbage(run.spec, 1, dry_run=False)
    assert names(store.root / "locks") == ["mine", "store"] and names(store.home / "logs") == []
