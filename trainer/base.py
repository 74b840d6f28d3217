"""The Learner seam: how a kind of model is trained, and what the other stages need of it afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardmill.dataset.reader import Dataset
from shardmill.features.fitted import Fitted
from shardmill.labels.base import Task, Tensor
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath
from shardmill.store.artifacts import Artifact
from shardmill.store.records import TrainInfo

# The subfolder of a job's folder that the stage leaves out of the artifact, and removes after the commit.
CHECKPOINTS = "checkpoints"

Chunks = Sequence[StorePath]  # files of rows as they were ingested
Feeds = Mapping[str, str]  # the column of those files that feeds each input of an exported model
ClassWeights = tuple[float, ...] | None  # `train.class_weight`, by class id


@dataclass(frozen=True)
class TrainJob:
    """Where to train, and what to start from."""

    folder: StorePath  # of the artifact to be; it is absent, or holds what an interrupted attempt left
    analyzed: Artifact
    class_weights: ClassWeights
    warm_from: StorePath | None  # the published version to continue from
    chunks: Chunks  # for a warm start, the train rows
    feeds: Feeds  # for a warm start, how `chunks` feed the published version


class Team:
    """The worker processes that train one model together. This base class is a process that works alone."""

    is_chief = True  # only the chief writes to the store

    def from_chief(self, number: int = 0) -> int:
        """Return the number that the chief gives. Every worker must make each call, and waits for all."""
        return number


class Predictor(ABC):
    """A trained model, as evaluation and export use it.

    It takes the dataset's columns by name, and ignores any that it has no use for. Its scores have the shape
    [rows, *task.score_shape].
    """

    task: Task
    batch_rows: int  # the most rows to score in one call

    @abstractmethod
    def scores(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        """Score a batch as `Dataset.batches` gives it."""

    @abstractmethod
    def scores_in_graph(self, features: Mapping[str, Tensor]) -> Tensor:
        """Give the same scores in a TensorFlow graph, which must run on any device and without Python."""

    @abstractmethod
    def trackables(self) -> dict[str, list[Tensor]]:
        """Return the graph's variables and tables, by the SavedModel's attribute that is to hold them."""

    @abstractmethod
    def leave_for_warm_starts(self, folder: Path) -> None:
        """Add to a SavedModel's `folder`, which has the transform, what a `fit` needs of `warm_from`."""


@dataclass(frozen=True)
class Learner(ABC):
    """A way to train the model of a spec, on the columns and for the task that were fitted.

    To add a learner, subclass this and `Predictor`, and list it in `learners.LEARNERS`. Its `model.type`s,
    libraries and weight files go in `spec/training.py`, since the flows need those without importing it.
    A learner's module must import without TensorFlow, which a machine that trains on JAX does not have.
    """

    spec: Spec
    fitted: Fitted
    task: Task

    @property
    @abstractmethod
    def team(self) -> Team:
        """This process's link to the other workers. The train stage asks for it before `fit` or `follow`."""

    @abstractmethod
    def fit(self, data: Dataset, job: TrainJob) -> TrainInfo:
        """Train on the chief, write the weight files into `job.folder`, and say how training went.

        A fit that is interrupted must go on from what it left in `CHECKPOINTS`, and end with the same weights
        as an unbroken one. The stage commits the folder afterwards.
        """

    @abstractmethod
    def follow(self, data: Dataset, job: TrainJob) -> None:
        """Do the share of `fit` that falls to a worker other than the chief, and write nothing."""

    @abstractmethod
    def load(self, trained: Artifact) -> Predictor:
        """Return the model that `fit` left in `trained`."""
