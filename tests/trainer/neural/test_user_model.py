"""A `build` hook is named for the errors of its model, and for no others."""

import errno

import pytest

from shardmill.errors import ShardmillError, explain
from shardmill.hooks.loading import running_user_code
from shardmill.spec.load import make_spec
from tests.support.models.recorded_models import spec_of, write_project
from tests.support.runs.building import build

MODELS = """
import keras
import tensorflow as tf
from keras import layers

class Faulty(layers.Layer):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def compute_output_shape(self, shape):
        return shape

    def call(self, values, training=False):
        return self.fault(values, training)

def sound(inputs, info, fault=lambda values, training: values):
    return Faulty(fault)(layers.Dense(1)(inputs["x"][:, None]))

def when_traced(inputs, info):
    return sound(inputs, info, lambda values, training: values * (1 / 0 if training else 1))

def when_run(inputs, info):
    return sound(inputs, info, lambda values, training: tf.debugging.check_numerics(values / 0, "broken"))

def when_scored(inputs, info):
    return sound(inputs, info, lambda values, training: values if training else tf.reshape(values, [999]))

def too_few_rows(inputs, info):
    return sound(inputs, info, lambda values, training: values if training else values[:2])
"""
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("blame"))
    (folder / "models.py").write_text(MODELS)
    return folder


def two_steps(model):
    """Without row weights, whose mean would be read before any step."""
    return spec_of(model, steps=2) | {"label": {"column": "y", "task": "binary"}}


def failure(folder, model, stage):
    """The error as the user would be told it."""
    with pytest.raises(Exception) as caught:
        build(folder, two_steps(model), stage, force=stage)
    return explain(caught.value)


@pytest.mark.training
@pytest.mark.parametrize(
    ("stage", "place", "fault"),
    [
        ("train", "numpy.savez", FULL),
        ("train", "shardmill._trainer.neural.tensorboard_logs.Logs.write", ConnectionError("lost store")),
        ("train", "shardmill.dataset.stream.SplitStream.runs", OSError(errno.EIO, "bad disk")),
        ("train", "shardmill.labels.binary.Binary.chosen", IndexError("our tally")),
        ("train", "keras.ops.binary_crossentropy", IndexError("our loss")),
        ("evaluate", "shardmill.dataset.stream.SplitStream.runs", ConnectionError("lost store")),
        ("evaluate", "shardmill.labels.binary.Binary.details", IndexError("our details")),
    ],
)
def test_other_faults_do_not_name_the_hook(folder, monkeypatch, stage, place, fault):
    def fail(*_, **__):
        raise fault

    build(folder, two_steps("sound"), "train" if stage == "evaluate" else "materialize")
    monkeypatch.setattr(place, fail)
    error = failure(folder, "sound", stage)
    assert fault.args[-1] in str(error) and "models.py:sound" not in str(error)
    assert error.transient == isinstance(fault, ConnectionError)


@pytest.mark.training
@pytest.mark.parametrize("model", ["when_traced", "when_run", "when_scored", "too_few_rows"])
def test_the_models_faults_name_the_hook_in_train(folder, model):
    assert str(failure(folder, model, "train")).startswith(f"models.py:{model} failed")


@pytest.mark.training
def test_the_models_faults_name_the_hook_in_evaluate(folder, monkeypatch):
    build(folder, two_steps("sound"), "train")
    monkeypatch.setattr("keras.layers.Dense.call", lambda *_, **__: 1 / 0)
    assert str(failure(folder, "sound", "evaluate")).startswith("models.py:sound failed")


def test_a_hook_is_named_for_a_full_disk_only_if_its_own_code_met_it(folder):
    spec = make_spec(spec_of("sound"), folder)
    with pytest.raises(OSError), running_user_code(spec, spec.model.build):
        raise OSError(*FULL.args)
    own = compile(f"raise OSError{FULL.args}", folder / "models.py", "exec")
    with (
        pytest.raises(ShardmillError, match="failed at models.py, line 1: The disk is full"),
        running_user_code(spec, spec.model.build),
    ):
        exec(own)
