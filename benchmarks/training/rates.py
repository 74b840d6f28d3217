"""Usage: python rates.py SPEC DATASET TRANSFORM STEPS

Time the spec's model in rows per second: from shards, from one batch in memory, and through Keras's `fit`
on arrays. The three take turns, and each one's best turn counts.
"""

import json
import sys
import time
from pathlib import Path

import keras
import tensorflow as tf

import shardmill
from shardmill._trainer.neural.backends.base import as_scores, make_optimizer
from shardmill._trainer.neural.backends.tf_steps import TensorFlowStepper
from shardmill._trainer.neural.models import build_model
from shardmill._trainer.neural.plan import make_plan
from shardmill.features.fitted import Fitted
from shardmill.labels.registry import task_of
from shardmill.spec.load import load_spec

_TURNS = 6


class _Clock(keras.callbacks.Callback):
    """Times the steps alone, not what `fit` does to get ready."""

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.last = time.perf_counter()
        if batch == 0:
            self.first = self.last


def main(spec_file: str, dataset: str, transform: str, steps: int) -> None:
    """Print the three rates as JSON."""
    spec, data = load_spec(spec_file), shardmill.Dataset.open(dataset)
    fitted = Fitted.load(Path(transform).parent)
    plan = make_plan(spec, task_of(fitted.label), data)
    streamed, held = (TensorFlowStepper(build_model(spec, fitted), plan) for _ in range(2))
    batch = next(iter(shardmill.input_fn(data, "train", plan.batch_size, shuffle=True)))
    held._batches = iter(tf.data.Dataset.from_tensors(batch).repeat())

    model = build_model(spec, fitted)
    model.compile(
        make_optimizer(plan, model.trainable_variables),
        lambda labels, output: plan.task.loss(
            keras.ops, keras.ops.reshape(labels, [-1]), as_scores(output, plan.task)
        ),
    )
    arrays, clock = next(data.batches("train", plan.batch_size * (steps + 1), shuffle=True)), _Clock()
    targets = arrays.pop("label")

    seconds: dict[str, list[float]] = {"shards": [], "memory": [], "fit": []}
    with streamed.reading(data, 0):
        for _ in range(_TURNS):
            for name, stepper in (("shards", streamed), ("memory", held)):
                stepper.take(1, 0.0)
                started = time.perf_counter()
                stepper.take(steps, 0.0)
                seconds[name].append(time.perf_counter() - started)
            model.fit(arrays, targets, batch_size=plan.batch_size, verbose=0, callbacks=[clock])
            seconds["fit"].append(clock.last - clock.first)
    print(json.dumps({name: steps * plan.batch_size / min(times) for name, times in seconds.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]))
