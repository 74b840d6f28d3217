"""What training says of a GPU that it cannot use, with stand-ins for the hardware and its driver."""

import os
import subprocess

import pytest

from shardmill._trainer.neural.backends import unused_gpu
from shardmill.errors import ShardmillError
from shardmill.spec.training import TrainSpec
from tests.support import ROOT
from tests.support.models import cuda_stubs
from tests.support.waiting import listening

JAX_PYTHON = ROOT / ".venv-jax/bin/python"
NVIDIA_GPU, NVIDIA_AUDIO, OTHER_GPU = ("0x10de", "0x030200"), ("0x10de", "0x040300"), ("0x1002", "0x030000")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that gives this machine PCI cards, and a driver with these options if any."""
    monkeypatch.setattr(unused_gpu, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(unused_gpu, "_DRIVER_DEVICE", tmp_path / "nvidiactl")
    monkeypatch.setattr(unused_gpu, "_DRIVER", str(tmp_path / "libcuda-stub.so"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def equip(cards, **driver):
        for slot, (vendor, kind) in enumerate(cards):
            (card := tmp_path / "pci" / str(slot)).mkdir(parents=True)
            (card / "vendor").write_text(f"{vendor}\n")
            (card / "class").write_text(f"{kind}\n")
        if driver:
            cuda_stubs.driver(tmp_path / "libcuda-stub.so", **driver)

    return equip


def said(device):
    with listening(events=True) as notes:
        unused_gpu.explain_lack_of_gpu(
            TrainSpec(device=device), "Library", "its extra", lambda: "its own fault"
        )
    assert all(note.warning for note in notes)
    return [note.text for note in notes]


@pytest.mark.parametrize(
    ("cards", "driver", "visible", "cause"),
    [
        ([OTHER_GPU, NVIDIA_GPU], {}, None, "cannot be loaded"),
        ([NVIDIA_GPU], {"status": 803}, "0", "does not start (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)"),
        ([NVIDIA_GPU], {"status": 100}, "", "CUDA_VISIBLE_DEVICES is '', which names no GPU"),
        ([NVIDIA_GPU], {"version": 11080}, None, "is for CUDA 11, and CUDA 12 is needed"),
        ([NVIDIA_GPU], {"status": 0}, "0", "its own fault"),
        ([], {"status": 0}, None, "its own fault"),
    ],
)
def test_the_cause_is_a_warning_under_auto_and_an_error_under_gpu(
    machine, monkeypatch, cards, driver, visible, cause
):
    machine(cards, **driver)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (warning,) = said("auto")
    assert warning.startswith("This machine has an NVIDIA GPU that Library cannot use: ") and cause in warning
    with pytest.raises(ShardmillError) as caught:
        said("gpu")
    assert cause in str(caught.value) and said("cpu") == []


@pytest.mark.parametrize("driver", [{}, {"status": 100}])
def test_a_machine_without_an_nvidia_gpu_is_not_warned(machine, driver):
    machine([NVIDIA_AUDIO, OTHER_GPU], **driver)
    assert said("auto") == []
    with pytest.raises(ShardmillError, match="Library finds no GPU on this machine"):
        said("gpu")


ON_JAX = """
from shardmill import progress
from shardmill._trainer.neural.backends.choice import open_devices
from shardmill.spec.training import TrainSpec

progress.listen(lambda note: print(note.text))
print(open_devices(TrainSpec(backend="jax")).name)
"""
# A plugin whose backend fails as the real one's does, in a JAX that believes that there is a GPU.
FAILING_PLUGIN = """
from jax._src import hardware_utils, xla_bridge

def start():
    raise RuntimeError("no supported devices found")

def initialize():
    hardware_utils.has_visible_nvidia_gpu = lambda: True
    xla_bridge.register_backend_factory("cuda", start, priority=500, fail_quietly=False)
"""


@pytest.mark.skipif(not JAX_PYTHON.exists(), reason="`make test` builds .venv-jax")
@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        (None, "its CUDA plugin is not installed"),
        (FAILING_PLUGIN, "'cuda': no supported devices found. Training"),
    ],
    ids=["absent", "failing"],
)
def test_jax_says_what_is_wrong_with_its_plugin_and_takes_the_cpu(tmp_path, plugin, cause):
    cuda_stubs.driver(tmp_path / "libcuda.so.1")
    if plugin:
        (tmp_path / "jax_plugins").mkdir()
        (tmp_path / "jax_plugins/stand_in.py").write_text(plugin)
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    env |= {"KERAS_BACKEND": "jax", "LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    warning, device = subprocess.check_output([JAX_PYTHON, "-c", ON_JAX], env=env, text=True).splitlines()
    assert "GPU that JAX cannot use: " in warning and cause in warning and device == "CPU"
