"""The real TensorFlow finds a GPU with CUDA's libraries laid out as the `gpu` extra installs them."""

import ctypes.util
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.models import cuda_stubs

WHEELS = {
    "cuda_runtime": ["libcudart.so.12"],
    "cublas": ["libcublas.so.12", "libcublasLt.so.12"],
    "cufft": ["libcufft.so.11"],
    "cusolver": ["libcusolver.so.11"],
    "cusparse": ["libcusparse.so.12"],
    "cudnn": ["libcudnn.so.9"],
}
# The stages are imported first, as in a worker, because TensorFlow would remember a search that they made.
FINDING = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])  # by its link, because the search for CUDA starts from the folder of this library
from shardmill._trainer import compare_stage, evaluate_stage, train_stage
from shardmill._trainer.gpus import choose_gpus
from shardmill._trainer.neural.backends.choice import open_devices
from shardmill.errors import ShardmillError
from shardmill.spec.training import TrainSpec

if gpus := choose_gpus():
    print([each.name for each in gpus])
else:
    try:
        open_devices(TrainSpec(device="gpu"))
    except ShardmillError as error:
        print(error)
"""


def found_in(packages, wheels):
    """Return what a process finds that has TensorFlow, these wheels and a driver in `packages`."""
    (packages / "tensorflow").mkdir()
    for each in Path(find_spec("tensorflow").origin).parent.iterdir():
        (packages / "tensorflow" / each.name).symlink_to(each)
    for wheel in wheels:
        for name in WHEELS[wheel]:
            cuda_stubs.library(packages / "nvidia" / wheel / "lib" / name)
    driver = cuda_stubs.driver(packages / "driver/libcuda.so.1")
    cuda_stubs.library(driver.with_name("libnvidia-ml.so.1"), "int nvmlInit_v2(void) { return 0; }")
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env |= {"PYTHONPATH": str(packages), "LD_LIBRARY_PATH": str(driver.parent), "KERAS_BACKEND": "tensorflow"}
    command = [sys.executable, "-c", FINDING, packages / "tensorflow/libtensorflow_framework.so.2"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_wheels_alone_are_enough(tmp_path):
    assert found_in(tmp_path, WHEELS) == "['/physical_device:GPU:0']"


def test_a_library_that_is_missing_is_named(tmp_path):
    if ctypes.util.find_library("cudnn"):
        pytest.skip("this machine has cuDNN outside any wheel")
    said = found_in(tmp_path, WHEELS.keys() - {"cudnn"})
    assert "GPU that TensorFlow cannot use: it cannot load libcudnn.so.9. Run `pip install" in said
