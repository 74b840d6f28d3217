"""A Keras model as a `Predictor`."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import keras
import numpy as np

from shardmill.hooks.loading import running_user_code
from shardmill.labels.base import Tensor

from ..base import Learner, Predictor
from .backends.choice import outputs
from .warm_start.start import leave_for_warm_starts

_BATCH_VALUES = 2**18
_LARGEST_BATCH = 4096


class KerasPredictor(Predictor):
    """Scores with the weights that `model` has at the time, so it also serves while the model trains."""

    def __init__(self, learner: Learner, model: keras.Model, train_batch_size: int) -> None:
        self._learner, self.task, self.model = learner, learner.task, model
        self._scores = outputs().scoring(model, self.task)
        row_values = self.task.width + sum(math.prod(each.shape[1:]) for each in model.input.values())
        self.batch_rows = min(max(_BATCH_VALUES // row_values, 1), _LARGEST_BATCH)
        if learner.spec.model.build:  # all that is known of a user's model is that a training batch fits
            self.batch_rows = min(self.batch_rows, train_batch_size)

    def running(self) -> AbstractContextManager[None]:
        """Blame the user's `build` hook, if there is one, for an error inside.

        A user's layers run, and may fail, long after the hook has returned. Only calls that run the model
        belong inside: reading, writing and tallying have faults of their own.
        """
        spec = self._learner.spec
        return running_user_code(spec, spec.model.build) if spec.model.build else nullcontext()

    def scores(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        inputs = {name: batch[name] for name in self.model.input}
        shape = (len(next(iter(inputs.values()))), *self.task.score_shape)
        with self.running():
            return self._scores(inputs).reshape(shape)  # which fails if the model has lost or added rows

    def scores_in_graph(self, features: Mapping[str, Tensor]) -> Tensor:
        # Traced beside a GPU, an LSTM or a GRU would become an operation that no CPU can run.
        for layer in self.model._flatten_layers():
            if hasattr(layer, "use_cudnn"):
                layer.use_cudnn = False
        return outputs().scores(self.model, self.task, features)

    def trackables(self) -> dict[str, list[Tensor]]:
        # The Keras model itself stays out, so that loading needs neither Keras nor the user's code.
        weights = [each.value for each in self.model.variables]
        return {"weights": weights, "tables": outputs().tables(self.model)}

    def leave_for_warm_starts(self, folder: Path) -> None:
        leave_for_warm_starts(self.model, self._learner, folder)
