"""Usage: python two_devices.py FOLDER [half]

Trains on two logical devices, which only a new process can have.
"""

import json
import sys
from pathlib import Path

import tensorflow as tf
from building import build
from recorded_models import spec_of, take_seen

from shardmill.errors import ShardmillError


def main(folder, half):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    def run(model, **train):
        try:
            result = build(folder, spec_of(model, **train), "train").artifacts["train"].info
        except ShardmillError as error:
            result = {"error": str(error)}
        return result | {"seen": take_seen(folder)}

    if half:
        print(json.dumps(run("normalized", precision="mixed_float16", lanes=1)))
    else:
        print(json.dumps([run("whole"), run("failing")]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "half" in sys.argv[2:])
