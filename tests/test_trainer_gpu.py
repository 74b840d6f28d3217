"""What a GPU run does, as far as a CPU can do it too."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from building import build
from recorded_models import spec_of, write_project
from shardmill._trainer.checkpoints import read_arrays

from shardmill.errors import ShardmillError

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
    monkeypatch.setattr("shardmill._trainer.tf_devices.accelerators", lambda: ["CPU:0"])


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


def test_asking_for_a_gpu_that_is_not_there(folder):
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("this machine has a GPU")
    with pytest.raises(ShardmillError, match=r"finds no GPU .* 'shardmill\[gpu\]'"):
        build(folder, spec_of("excused", device="gpu", seed=1), "train")
    assert built_in(folder, device="cpu")["train"].info["device"] == "CPU"
