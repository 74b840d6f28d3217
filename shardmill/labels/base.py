"""The Task seam: all that depends on what kind of thing a model predicts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardmill.dataset.columns import Column
from shardmill.dataset.shards import Split
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.tally import Scored, Tally
from shardmill.spec.label import LabelSpec, Threshold
from shardmill.statistics import Moments
from shardmill.store.records import Metrics

Tensor = Any  # of TensorFlow or JAX, which this package never imports
# The rows of each class, by split. A label that is read as a number has none.
ClassCounts = Mapping[str, Mapping[str, int]]
Chart = dict[str, list[Any]]  # its series, by name
Details = dict[str, Chart]  # by the chart's name, as `details.json` holds them


class Objective(Protocol):
    """What a network is trained for. A `Task` is one, and explains each member."""

    @property
    def scores_are_logits(self) -> bool: ...

    @property
    def score_shape(self) -> tuple[int, ...]: ...

    @property
    def loss_unit(self) -> float: ...

    def loss(self, ops: ModuleType, labels: Tensor, scores: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Task(ABC):
    """A kind of prediction, bound to a fitted label. `registry.task_of` gives the one for a label.

    A label goes from *cells*, as they were ingested, to *labels*, as the shards hold them. A model gives
    *scores*, which are logits or quantities in the label's own units. The exported model turns those into
    *predictions*. Inside the trainer, both labels and scores lack `label.offset`, so that float32 holds them.
    `Scored` rows and exported models have it.

    To add a task, subclass this in a module of its own, give its name and options in `spec/label.py`, and
    list it in `registry.TASKS`. Methods that work on tensors are handed their library, as `ops` or `tf`.
    """

    label: FittedLabel
    threshold: float = 0.5  # for a task that has one: the probability above which a row is positive

    # If so, a sigmoid or softmax at the end of a user's model is skipped. If not, a network learns standard
    # scores, which the label's `mean` and `std` turn into its own units.
    scores_are_logits = False

    @classmethod
    @abstractmethod
    def fit(cls, spec: LabelSpec, counts: ClassCounts, moments: Moments) -> FittedLabel:
        """Learn the label from its classes' counts, or from its train moments if it is read as a number.

        Raise DataError if nothing could be learnt from such a label.
        """

    @property
    def takes_numbers(self) -> bool:
        """Whether the cells are float64 numbers. If not, they are the names of classes, as bytes."""
        return not self.label.classes or self.label.above is not None

    @property
    @abstractmethod
    def column(self) -> Column:
        """The dataset's column `label`."""

    @abstractmethod
    def encode(self, cells: pa.Array) -> np.ndarray:
        """Turn cells into labels, which the caller casts to the column's type. Names come as a dictionary."""

    @abstractmethod
    def encode_in_graph(self, tf: ModuleType, cells: Tensor) -> Tensor:
        """Do as `encode` does in a TensorFlow graph, giving int64 or float32 as tf.Transform requires."""

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one row's scores: () for a single number."""
        return ()

    @property
    def width(self) -> int:
        """How many scores a model gives for each row."""
        return math.prod(self.score_shape)

    def base_scores(self, class_totals: np.ndarray) -> np.ndarray:
        """Return the `width` logits or standard scores to start from, given each class's total weight."""
        return np.zeros(self.width)

    @abstractmethod
    def loss(self, ops: ModuleType, labels: Tensor, scores: Tensor) -> Tensor:
        """Return each row's training loss, computed with `keras.ops` so that it suits every backend."""

    @property
    def loss_unit(self) -> float:
        """What to multiply the training loss by, to have it in the units of the metric `loss`."""
        return 1.0

    @abstractmethod
    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Return what a perfect model would expect of each row, as float64 of shape [rows, width].

        That is a probability of 0 or 1 for each logit, or else the label's standard score.
        """

    @abstractmethod
    def slopes(self, targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss's first and second derivatives by each logit or standard score, for boosting.

        All four arrays have the shape [rows, width].
        """

    @abstractmethod
    def row_losses(self, rows: Scored) -> np.ndarray:
        """Return each row's loss, before weighting. Their weighted mean is the metric `loss`."""

    @abstractmethod
    def tally(self) -> Tally:
        """Return an empty tally of the task's metrics."""

    @abstractmethod
    def details(self, batches: Iterable[Scored], split: Split, metrics: Metrics) -> Details:
        """Return what the report draws of a split, in one pass and in a size that does not grow with it.

        `batches` are the split's rows, and `metrics` are what an earlier pass over them gave.
        """

    def at_threshold(self, wanted: Threshold, batches: Iterable[Scored]) -> "Task":
        """Return the task with the threshold that gives what is wanted on these rows, if it has one."""
        return self

    @abstractmethod
    def predictions(self, tf: ModuleType, scores: Tensor) -> dict[str, Tensor]:
        """Return the exported model's outputs, by name. One of them is `prediction`."""
