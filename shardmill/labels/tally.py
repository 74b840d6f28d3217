"""Metrics of a stream of scored rows, and whether they beat a constant prediction by more than chance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.store.records import Metrics

# One-sided: a model that has learnt nothing passes once in 200 times.
STANDARD_ERRORS = 2.58


@dataclass(frozen=True)
class Scored:
    """A batch of rows with a model's scores for them. Scores and weights are float64."""

    labels: np.ndarray
    scores: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> "Scored":
        """Make a batch from arrays of any precision. Without `weights`, every row weighs 1."""
        weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        return cls(labels, scores.astype(np.float64), weights)

    def plus(self, offset: float) -> "Scored":
        """Return the rows with a label's `offset` added, in float64, to their labels and their scores."""
        if not offset:
            return self
        return Scored(self.labels.astype(np.float64) + offset, self.scores + offset, self.weights)

    def take(self, rows: np.ndarray | slice) -> "Scored":
        """Return only the rows at these places."""
        return Scored(self.labels[rows], self.scores[rows], self.weights[rows])


@dataclass(frozen=True)
class Verdict:
    """Whether a model beats a constant prediction by more than chance, and the figures as a clause."""

    beats_constant: bool
    against_constant: str


class Tally(ABC):
    """Running sums over scored rows, in bounded memory. It has no results while its `weight` is 0."""

    weight = 0.0

    def add(self, rows: Scored) -> None:
        """Count a batch. A subclass extends this with its own sums."""
        self.weight += float(rows.weights.sum())

    @abstractmethod
    def metrics(self) -> Metrics:
        """Return the task's metrics, in the order of `METRICS`. Any that is undefined is left out."""

    @abstractmethod
    def verdict(self) -> Verdict:
        """Say whether the scores beat a constant prediction by more than chance."""

    def by_class(self) -> dict[str, Metrics] | None:
        """Return the metrics of each class, for a task whose own metrics do not tell them."""
        return None

    def objective(self, class_weights: Sequence[float] | None) -> float:
        """Return the loss as training weighs it, which is what early stopping watches."""
        return self.metrics()["loss"]


class Differences:
    """The weighted mean of the differences between two losses on the same rows, and its margin of error."""

    def __init__(self) -> None:
        self._weight = self._total = 0.0
        self._moments = np.zeros(3)  # sums of weight² times the difference to the powers 0, 1 and 2

    def add(self, differences: np.ndarray, weights: np.ndarray) -> None:
        """Count one difference for each row."""
        self._weight += float(weights.sum())
        self._total += float(weights @ differences)
        self._moments += [weights**2 @ differences**power for power in range(3)]

    @property
    def mean(self) -> float:
        """The weighted mean of the differences."""
        return self._total / self._weight

    @property
    def margin(self) -> float:
        """The largest mean that chance explains."""
        spread = float(self._moments @ [self.mean**2, -2 * self.mean, 1])
        return STANDARD_ERRORS * math.sqrt(max(spread, 0.0)) / self._weight
