"""The learner of `model.type: trees`."""

from functools import cached_property
from pathlib import Path

import keras
import numpy as np

from shardmill import progress
from shardmill.dataset.reader import Dataset
from shardmill.spec.training import TreesSpec
from shardmill.store.artifacts import Artifact
from shardmill.store.records import TrainInfo

from ..base import CHECKPOINTS, Learner, TrainJob
from ..inputs import Inputs, Tensors
from ..neural.backends.base import Devices
from ..neural.backends.choice import open_devices
from ..neural.learner import KERAS_MODEL, save_keras_model
from ..neural.models import as_model, in_label_units, with_label_offset
from ..neural.predictor import KerasPredictor
from ..neural.tensorboard_logs import Logs
from ..survey import Source, Survey, take_survey
from ..weights import WEIGHTS, Named, named, read_named, record_of, write_named
from .features import Encoding
from .forest import Forest
from .growing import Grown, grow

# The keys of `train` that only a net has a use for.
_OF_NETS = (
    *("epochs", "steps", "batch_size", "optimizer", "learning_rate", "patience"),
    *("warm_start", "profile", "precision"),
)
# A batch's nodes, one for each row and tree, should fit in a processor's cache.
_BATCH_NODES = 2**19


class TreesLearner(Learner):
    """Grows boosted trees on the chief's CPU, and saves them as a Keras model."""

    @cached_property
    def team(self) -> Devices:
        return open_devices(self.spec.train)

    @cached_property
    def inputs(self) -> Inputs:
        """The dataset's input columns, sorted by how the model takes them."""
        return Inputs(self.fitted.columns)

    def fit(self, data: Dataset, job: TrainJob) -> TrainInfo:
        progress.emit(progress.Note("Growing trees on the CPU of this machine."))
        train = self.spec.train
        if idle := [key for key in _OF_NETS if getattr(train, key) != type(train).model_fields[key].default]:
            keys = ", ".join(f"`train.{key}`" for key in idle)
            progress.emit(progress.Note(f"Trees have no use for {keys}. Their settings are `model.trees`."))
        source = self._source(data, job)
        grown = self._grow(source, take_survey(source), job)
        Logs(job.folder / "tensorboard").write(grown.state.history)
        self._save(tree_arrays(grown), job)
        state, plan = grown.state, grown.plan
        return TrainInfo(
            device="CPU",
            unit="round",
            epochs=state.step,
            steps=state.step,
            batch_size=grown.train_rows,
            learning_rate=plan.learning_rate,
            best_epoch=state.best_epoch,
            stopped_early=state.step < plan.rounds,
            rows_per_second=grown.train_rows * state.step / state.seconds,
            input_wait_share=0.0,
            history=state.history,
        )

    def follow(self, data: Dataset, job: TrainJob) -> None:
        progress.emit(progress.Note("The chief grows the trees alone, and this worker waits for it."))

    def load(self, trained: Artifact) -> KerasPredictor:
        arrays = read_named(trained.folder / WEIGHTS)
        return ForestPredictor(self, self._model(arrays), arrays)

    def _source(self, data: Dataset, job: TrainJob) -> Source:
        return Source(data, self.fitted, self.inputs, self.task, job.class_weights, self.spec.train.seed)

    def _grow(self, source: Source, survey: Survey, job: TrainJob) -> Grown:
        options, folder = self.spec.model.trees or TreesSpec(), job.folder / CHECKPOINTS / "trees"
        return grow(source, survey, options, folder, self.spec.train.checkpoint_every)

    def _save(self, arrays: Named, job: TrainJob) -> None:
        write_named(job.folder / WEIGHTS, arrays)
        save_keras_model(with_label_offset(self._model(arrays), self.task), job.folder / KERAS_MODEL)

    def _model(self, arrays: Named) -> keras.Model:
        tensors = self.inputs.symbolic()
        return as_model(tensors, in_label_units(self._scores(tensors, arrays), self.task))

    def _scores(self, tensors: Tensors, arrays: Named) -> keras.KerasTensor:
        """Return the logits or standard scores of the model that `arrays` describe."""
        features = record_of(Encoding, "encoding", arrays).symbolic_features(self.inputs, tensors)
        return record_of(Forest, "forest", arrays).scores(features)


def tree_arrays(grown: Grown) -> dict[str, np.ndarray]:
    """Return all that makes up the grown trees, by name."""
    return named("encoding", grown.encoding) | named("forest", grown.forest)


class ForestPredictor(KerasPredictor):
    """A Keras model that may hold trees, made from `arrays`."""

    def __init__(self, learner: Learner, model: keras.Model, arrays: Named) -> None:
        super().__init__(learner, model, train_batch_size=1)
        if "forest/roots" in arrays:
            self.batch_rows = min(self.batch_rows, max(_BATCH_NODES // arrays["forest/roots"].size, 1))

    def leave_for_warm_starts(self, folder: Path) -> None:
        """Leave nothing, since trees always start afresh."""
