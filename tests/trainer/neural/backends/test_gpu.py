"""What a GPU run does, as far as a CPU can do it too."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

from shardmill._trainer.export.saved_model import export
from shardmill._trainer.neural.checkpoints import read_arrays
from shardmill.errors import ShardmillError, TransientError
from tests.support.models.recorded_models import spec_of, write_project
from tests.support.runs.building import build
from tests.support.runs.nights import answers

pytestmark = pytest.mark.training

MODELS = """
import keras
import tensorflow as tf
from keras import layers

class InPython(layers.Layer):
    def call(self, values):
        return tf.ensure_shape(tf.numpy_function(lambda each: each, [values], tf.float32), values.shape)

def stubborn(inputs, info, supports_jit=True):
    layer = InPython()
    layer.supports_jit = supports_jit
    return layers.Dense(1)(layer(inputs["x"][:, None]))

def excused(inputs, info):
    return stubborn(inputs, info, False)

def huge(inputs, info):
    wide = keras.ops.tile(inputs["x"][:, None, None], [1, 2**22, 1])
    return layers.Dense(1)(keras.ops.max(keras.ops.tile(wide, [1, 1, 2**22]), axis=(1, 2))[:, None])

class Narrow(layers.Layer):
    def call(self, values):
        with tf.control_dependencies([tf.Assert(tf.shape(values)[0] <= 32, ["too many rows"])]):
            return tf.identity(values)

def recurrent(inputs, info):
    steps = layers.RepeatVector(2)(Narrow()(inputs["x"][:, None]))
    return layers.Dense(1)(layers.LSTM(2)(steps))

def faint(inputs, info):
    # The gradient that reaches this layer is below the smallest float16, unless the loss is scaled.
    output = layers.Dense(1, kernel_initializer="zeros")(inputs["x"][:, None])
    return layers.Rescaling(1e-7, dtype="float32")(output)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("gpu"))
    (folder / "models.py").write_text(MODELS)
    return folder


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("shardmill._trainer.neural.backends.tf_devices.accelerators", lambda: ["CPU:0"])


def built_in(folder, until="train", force=None, **train):
    """Of a label far beyond float16's range."""
    spec = spec_of("", **train) | {"model": {"hidden": [8], "dropout": 0}}
    spec |= {
        "features": {"x": "number", "shop": "category"},
        "label": {"column": "big", "task": "regression"},
    }
    return build(folder, spec, until, force).artifacts


def test_xla_and_prefetching_change_no_result(folder, request):
    plain = built_in(folder)["train"].info["history"]
    request.getfixturevalue("as_on_a_gpu")
    compiled = built_in(folder, force="train")["train"].info["history"]
    assert compiled[-1] == pytest.approx(plain[-1], rel=1e-3)


def test_a_model_that_xla_cannot_compile_has_a_way_out(folder, as_on_a_gpu):
    with pytest.raises(ShardmillError, match="^XLA cannot compile the model. Set `supports_jit = False`"):
        build(folder, spec_of("stubborn"), "train")
    assert build(folder, spec_of("excused"), "train").artifacts["train"].info["steps"] == 33


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_learns_as_float32_does_and_saves_float32(folder, precision):
    plain = built_in(folder)["train"].info["history"][-1]["loss"]
    artifacts = built_in(folder, precision=precision)
    mixed = artifacts["train"].info["history"][-1]["loss"]
    assert mixed != plain and mixed == pytest.approx(plain, rel=0.1)
    model = keras.saving.load_model(artifacts["train"].folder / "model.keras")
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}
    assert keras.config.dtype_policy().name == "float32"


def test_float16_scales_the_loss(folder):
    run = build(folder, spec_of("faint", precision="mixed_float16"), "train")
    kernel, _ = read_arrays(run.artifacts["train"].folder / "variables.npz")
    assert kernel.dtype == np.float32 and kernel.item() > 1e-3


def test_running_out_of_memory_names_the_batch_size(folder):
    with pytest.raises(ShardmillError, match="^Training ran out of memory with batches of 32 rows"):
        build(folder, spec_of("huge"), "train")


def test_a_users_model_is_scored_in_batches_that_fit_and_exported_for_any_device(folder, monkeypatch):
    def beside_a_gpu(*arguments):
        monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
        export(*arguments)

    monkeypatch.setattr("shardmill._trainer.evaluate_stage.export", beside_a_gpu)
    run = build(folder, spec_of("recurrent", steps=1), "evaluate")
    (probability,) = answers(run.summary["model"], [{"x": 1.0, "shop": "1", "row": 1.0}])["probability"]
    assert 0 < probability < 1


def test_asking_for_deterministic_operations_turns_xla_off(folder, as_on_a_gpu):
    tf.config.experimental.enable_op_determinism()
    try:
        info = build(folder, spec_of("stubborn", steps=2), "train").artifacts["train"].info
    finally:
        disable_op_determinism()
    assert info["steps"] == 2 and 0 < info["input_wait_share"] < 1


@pytest.mark.parametrize("kind", [TransientError, ConnectionError])
def test_a_connection_that_the_reader_loses_can_be_retried(folder, as_on_a_gpu, monkeypatch, kind):
    def lose(*_):
        raise kind("The store cannot be reached.")

    monkeypatch.setattr("shardmill.dataset.stream.SplitStream.runs", lose)
    with pytest.raises(TransientError, match=r"^(ConnectionError: )?The store cannot be reached\.$"):
        built_in(folder, seed=2)


def test_asking_for_a_gpu_that_is_not_there(folder):
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("this machine has a GPU")
    with pytest.raises(ShardmillError, match=r"finds no GPU .* '\.\[gpu\]'"):
        build(folder, spec_of("excused", device="gpu", seed=1), "train")
    assert not any(each.ran for each in build(folder, spec_of("excused", seed=1)).results.values())
    assert built_in(folder, device="cpu")["train"].info["device"] == "CPU"
