"""The learner of `model.type: auto`: train a net, grow trees, and weigh the two."""

from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from shardmill import progress
from shardmill.dataset.reader import Dataset
from shardmill.store.artifacts import Artifact
from shardmill.store.records import BlendInfo, TrainInfo

from ..base import TrainJob
from ..inputs import Tensors
from ..neural.backends.choice import computing_in
from ..neural.checkpoints import assign, values_of
from ..neural.loop import Training
from ..neural.models import as_model, in_label_units
from ..neural.predictor import KerasPredictor
from ..survey import Source, Survey, take_survey
from ..trees.growing import Grown
from ..trees.learner import ForestPredictor, TreesLearner, tree_arrays
from ..weights import WEIGHTS, Named, read_named
from .bins import Bins
from .net import Design, Net
from .plan import net_plan
from .warm_start import leave_net, published_net, warm_start

# Trees cost one for each class and round, and with so many classes they add little to the net.
_MOST_CLASSES_FOR_TREES = 32
_SHARES = np.linspace(0, 1, 21)


@dataclass(frozen=True)
class _Trainee:
    """A net that is ready to be trained."""

    net: Net
    predictor: KerasPredictor  # of that net
    training: Training
    started_from: int | None


class BlendLearner(TreesLearner):
    """Trains the net on all workers and devices, and then grows the trees on the chief."""

    def fit(self, data: Dataset, job: TrainJob) -> TrainInfo:
        source = self._source(data, job)
        survey = take_survey(source)
        trainee = self._prepare(source, survey, job)
        has_trees = self.task.width <= _MOST_CLASSES_FOR_TREES or self.spec.model.trees is not None
        with progress.portion(0.7 if has_trees else 1.0):
            info = trainee.training.run()
        assign(trainee.predictor.model.variables, trainee.training.best)
        arrays, blend = trainee.net.arrays() | {"net_share": np.array(1.0)}, None
        if has_trees:
            self._tell_of_trees(job)
            with progress.portion(0.3):
                grown = self._grow(source, survey, job)
            blend = _blended(source, grown, trainee.predictor)
            arrays["net_share"] = np.array(blend.net_share)
            arrays |= tree_arrays(grown) if blend.net_share < 1 else {}
        else:
            text = f"With {self.task.width:,} classes, `auto` grows no trees. Set `model.trees` to have them."
            progress.emit(progress.Note(text))
        self._save(arrays, job)
        return info.model_copy(update={"started_from": trainee.started_from, "blend": blend})

    def follow(self, data: Dataset, job: TrainJob) -> None:
        source = self._source(data, job)
        self._prepare(source, take_survey(source), job).training.follow()

    def load(self, trained: Artifact) -> KerasPredictor:
        return _BlendPredictor(self, read_named(trained.folder / WEIGHTS))

    def _prepare(self, source: Source, survey: Survey, job: TrainJob) -> _Trainee:
        spec, devices, rows = self.spec, self.team, source.data.num_rows("train")
        bins = Bins.of(survey)
        design = Design.of(self.inputs, survey, self.fitted, job.analyzed.folder, rows)
        if old := published_net(self.fitted, job):
            design = old.continued_by(design, self.inputs)
        plan = net_plan(spec, self.task, source.data, job.class_weights, int(design.members))
        progress.emit(progress.Note(f"Training on the {devices.name}, in batches of {plan.batch_size:,}."))

        def build() -> tuple[Net, keras.Model, keras.Model]:
            keras.utils.set_random_seed(spec.train.seed)
            tensors = self.inputs.symbolic()
            net = Net(self.inputs, tensors, bins, design, spec.model, self.task.width)
            scores, members = (in_label_units(each, self.task) for each in (net.scores, net.members))
            return net, as_model(tensors, scores), as_model(tensors, members)

        net, model, members = build()
        net.start_from(survey.base_scores)
        if old:
            warm_start(net, old, survey, self.task)
        predictor = trained = KerasPredictor(self, model, plan.batch_size)
        # What is saved stays a float32 model on one device, so any other set-up trains a copy.
        if devices.replicas > 1 or spec.train.precision != "float32":
            with devices.scope(), computing_in(spec.train.precision):
                _, working, members = build()
            assign(working.variables, values_of(model.variables))
            trained = KerasPredictor(self, working, plan.batch_size)
        job.folder.mkdir(parents=True, exist_ok=True)
        training = Training(trained, source.data, plan, job.folder, devices, members)
        return _Trainee(net, predictor, training, old.version if old else None)

    def _tell_of_trees(self, job: TrainJob) -> None:
        """Say which of the spec's settings were for the net alone."""
        habits = ["start afresh"] * bool(job.warm_from)
        if self.team.name != "CPU" or self.spec.train.precision != "float32":
            habits.append("grow on this machine's CPU, in full precision")
        if habits:
            progress.emit(progress.Note(f"The trees {' and '.join(habits)}."))

    def _scores(self, tensors: Tensors, arrays: Named) -> keras.KerasTensor:
        share, parts = float(arrays["net_share"]), []
        if share > 0:
            parts.append(Net.restored(self.inputs, tensors, arrays, self.task.width).scores * share)
        if share < 1:
            parts.append(super()._scores(tensors, arrays) * (1 - share))
        return sum(parts[1:], parts[0])


def _blended(source: Source, grown: Grown, net: KerasPredictor) -> BlendInfo:
    """Find the net's share of the scores that has the lowest loss on the trees' sample of the eval rows."""
    task, parts = source.task, []
    for rows in source.rows("eval"):
        chosen = np.flatnonzero(rows.lots < grown.plan.rows)
        for start in range(0, len(chosen), net.batch_rows):
            some = chosen[start : start + net.batch_rows]
            parts.append(net.scores({name: each[some] for name, each in rows.arrays.items()}))
    of_net = (
        np.concatenate(parts).astype(np.float64).reshape(-1, task.width) - task.label.mean
    ) / task.label.std

    def losses(share: float) -> np.ndarray:
        return task.row_losses(
            grown.held_out.scored(task, share * of_net + (1 - share) * grown.held_out_scores)
        )

    labels, weights = grown.held_out.labels, grown.held_out.weights
    as_trained = source.train_weights(labels, weights)
    best = min(_SHARES.tolist(), key=lambda share: losses(share) @ as_trained)
    net_loss, trees_loss, loss = (
        float(np.average(losses(share), weights=weights)) for share in (1.0, 0.0, best)
    )
    return BlendInfo(
        net_share=best, rounds=grown.forest.rounds, net_loss=net_loss, trees_loss=trees_loss, loss=loss
    )


class _BlendPredictor(ForestPredictor):
    """The blend that `arrays` describe."""

    def __init__(self, learner: BlendLearner, arrays: Named) -> None:
        super().__init__(learner, learner._model(arrays), arrays)
        self._arrays = arrays

    def leave_for_warm_starts(self, folder: Path) -> None:
        leave_net(self._arrays, folder)
