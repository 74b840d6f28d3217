"""Training steps on TensorFlow: the only part of the loop that knows the backend."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import tensorflow as tf

from shardmill.dataset.reader import Dataset
from shardmill.dataset.tf_input import input_fn
from shardmill.errors import ShardmillError
from shardmill.features.fitted import FittedLabel
from shardmill.spec.training import TrainSpec

from .outputs import row_losses, scores
from .plan import Plan

_SGD_MOMENTUM = 0.9
# Keras's 0.1 swamps the small gradients of a loss that is a mean over the batch.
_ADAGRAD_START = 1e-3
# XLA turns the optimizer's dozen passes over each weight into one, and takes seconds to compile.
_FUSED_FROM_WEIGHTS = 10**6


def choose_device() -> str:
    """TensorFlow takes the first GPU by itself; this stops it from reserving all of that GPU's memory."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return "CPU"
    with suppress(RuntimeError):  # the process has used its GPUs already, which fixes the setting
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    return f"GPU ({tf.config.experimental.get_device_details(gpus[0]).get('device_name', gpus[0].name)})"


def make_optimizer(train: TrainSpec, plan: Plan, model: keras.Model) -> keras.Optimizer:
    options = {"sgd": {"momentum": _SGD_MOMENTUM}, "adagrad": {"initial_accumulator_value": _ADAGRAD_START}}
    schedule = keras.optimizers.schedules.CosineDecay(plan.learning_rate, plan.steps)
    optimizer = type(keras.optimizers.get(train.optimizer))(schedule, **options.get(train.optimizer, {}))
    optimizer.build(model.trainable_variables)
    return optimizer


class Stepper:
    """Takes any number of steps in one call of one graph, so Python's cost for each step vanishes."""

    def __init__(self, model: keras.Model, label: FittedLabel, train: TrainSpec, plan: Plan) -> None:
        self._model, self._label, self._plan, self._seed = model, label, plan, train.seed
        self._optimizer = make_optimizer(train, plan, model)
        self._graph = tf.function(self._steps)
        fused = model.count_params() >= _FUSED_FROM_WEIGHTS
        self._update = tf.function(self._apply, jit_compile=True) if fused else self._apply
        self._batches: tf.data.Iterator | None = None

    @property
    def variables(self) -> list[keras.Variable]:
        """`model.variables` includes dropout's random state, which `model.weights` leaves out."""
        return [*self._model.variables, *self._optimizer.variables]

    @contextmanager
    def reading(self, data: Dataset, start_step: int) -> Iterator[None]:
        plan = self._plan
        batches = input_fn(
            data,
            "train",
            plan.batch_size,
            shuffle=True,
            seed=self._seed,
            epochs=plan.epochs,
            start_step=start_step,
        )
        self._batches = iter(batches)
        try:
            self.take(0, 0.0)  # traces the graph, which should not count as training time
            yield
        finally:
            self._batches = None  # ends the threads that read ahead

    def take(self, steps: int, loss: float) -> tuple[float, float]:
        """Returns `loss` plus that of every row taken, and the seconds spent waiting for input."""
        try:
            total, waited = self._graph(self._batches, tf.constant(steps), tf.constant(loss, tf.float64))
        except tf.errors.ResourceExhaustedError as error:
            raise ShardmillError(
                f"Training ran out of memory with batches of {self._plan.batch_size:,} rows. "
                "Lower `train.batch_size`, or make the model smaller."
            ) from error
        except tf.errors.UnknownError as error:
            # The reader's own errors come out of tf.data as text inside a traceback.
            if own := re.search(r"ShardmillError: (.+)", error.message):
                raise ShardmillError(own[1]) from error
            raise
        return float(total), float(waited)

    def _steps(self, batches: tf.data.Iterator, steps: tf.Tensor, loss: tf.Tensor) -> tuple[Any, Any]:
        waited = tf.constant(0.0, tf.float64)
        for _ in tf.range(steps):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            asked = tf.timestamp()
            with tf.control_dependencies([asked]):
                batch = next(batches)
            with tf.control_dependencies([batch[1]]):
                waited += tf.timestamp() - asked
            loss += tf.cast(self._step(*batch), tf.float64)
        return loss, waited

    def _step(
        self, features: dict[str, tf.Tensor], targets: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tf.Tensor:
        model, plan = self._model, self._plan
        with tf.GradientTape() as tape:
            losses = row_losses(self._label, targets, scores(model, self._label, features, training=True))
            if weights is not None:
                losses *= weights
            if plan.class_weights:
                losses *= tf.gather(plan.class_weights, targets)
            total = tf.reduce_sum(losses) / plan.mean_weight
            for penalty in model.losses:
                total += tf.cast(tf.reduce_sum(penalty), tf.float32) * tf.cast(tf.size(targets), tf.float32)
            # By the full batch size, so that the few rows of an epoch's last batch count no more than others.
            loss = total / min(plan.batch_size, plan.rows)
        variables = model.trainable_variables
        gradients = tape.gradient(loss, variables, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        # Keras squares a sparse gradient before it adds up repeated ids, and scatters it in no fixed order.
        self._update([tf.convert_to_tensor(each) for each in gradients])
        return total

    def _apply(self, gradients: list[tf.Tensor]) -> None:
        self._optimizer.apply(gradients, self._model.trainable_variables)
