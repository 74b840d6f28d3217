"""Usage: python -m tests.support.models.two_devices FOLDER

Trains on two logical devices, which only a new process can have.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import tensorflow as tf

from shardmill._trainer.neural.backends import tf_devices
from shardmill.errors import ShardmillError
from tests.support.models.recorded_models import spec_of, take_seen
from tests.support.runs.building import build


def main(folder):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    def run(model, force=None, **train):
        try:
            result = build(folder, spec_of(model, **train), "train", force).artifacts["train"].info
        except ShardmillError as error:
            result = {"error": str(error)}
        return result | {"seen": take_seen(folder)}

    results = {"whole": run("whole"), "failing": run("failing")}
    with (
        mock.patch("shardmill._trainer.neural.plan._mean_row_weight", return_value=1.0),  # which reads first
        mock.patch("shardmill.dataset.stream.SplitStream.runs", side_effect=OSError("bad disk")),
    ):
        results["unread"] = run("compiled")
    tf_devices.accelerators = lambda: [each.name for each in tf.config.list_logical_devices()]  # as on GPUs
    results["half"] = run("normalized", precision="mixed_float16", lanes=1)
    results |= {model: run(model) for model in ("compiled", "synchronized")}
    results["auto"] = run("auto", precision="mixed_float16")
    results["recording"] = run("whole", force="train")
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
