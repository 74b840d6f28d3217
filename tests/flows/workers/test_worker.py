"""The environment that each module gets, and calls in a real child process."""

import importlib.util

import pytest

from shardmill._flows.workers.worker import NEEDS, Worker, environment_for
from shardmill.errors import SpecError
from shardmill.spec.training import TrainSpec
from tests.support.runs.building import build
from tests.support.waiting import listening


@pytest.mark.parametrize("name", NEEDS)
def test_needs_are_those_of_a_module_that_exists(name):
    assert importlib.util.find_spec(f"shardmill.{name}")


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("_trainer.train_stage", {"KERAS_BACKEND": "jax"}),
        ("_trainer.evaluate_stage", {"KERAS_BACKEND": "tensorflow"}),
        (
            "_beam_jobs.ingest",
            {
                "KERAS_BACKEND": "tensorflow",
                "CUDA_VISIBLE_DEVICES": "",
                "OPENBLAS_NUM_THREADS": "1",
                "TF_USE_LEGACY_KERAS": "1",
            },
        ),
    ],
)
def test_only_training_follows_the_specs_backend(monkeypatch, module, expected):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "jax")
    assert environment_for(module, TrainSpec(backend="jax")) == expected
    on_cpu = environment_for(module, TrainSpec(backend="jax", device="cpu"))
    assert on_cpu == expected | {"CUDA_VISIBLE_DEVICES": ""}


def test_a_backend_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SpecError, match="jax is not installed"):
        environment_for("_trainer.train_stage", TrainSpec(backend="jax"))


def test_a_child_makes_calls_and_its_error_is_raised_here(tmp_path):
    with (tmp_path / "log").open("w") as log:
        worker = Worker(log)
        try:
            worker("storage.files:write_json", tmp_path / "made.json", [1])
            with pytest.raises(SpecError, match="absent.yaml"):
                worker("spec.load:load_spec", tmp_path / "absent.yaml")
        finally:
            left_running = worker.stop()
    assert (tmp_path / "made.json").is_file() and left_running is None


def test_a_warning_about_a_source_is_shown_once_however_many_processes_read_it(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.csv").write_text("a,b,c\n" + f"{number},2\n{number},2,3\n" * 20)
    spec = {"sources": {"path": "*.csv"}, "features": dict.fromkeys("abc", "number")}
    with (tmp_path / "log").open("w") as log, listening() as notes:
        try:
            build(tmp_path, spec, "ingest", execute=(worker := Worker(log)))
        finally:
            worker.stop()
    assert ["many rows end early" in each for each in notes] == [True]
