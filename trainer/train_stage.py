"""The `train` stage: have the spec's learner fit a model, and commit it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardmill.dataset.centred import CentredDataset
from shardmill.dataset.reader import Dataset
from shardmill.errors import DataError, ShardmillError, SpecError, TransientError, suggest
from shardmill.features.fitted import Fitted
from shardmill.labels.base import Task
from shardmill.labels.registry import task_of
from shardmill.reading.tokens import class_names
from shardmill.serving.served import Served
from shardmill.spec.pipeline import Spec
from shardmill.spec.training import TrainSpec
from shardmill.storage.files import StorePath, remove
from shardmill.store.artifacts import Artifact, Slot, describe_folder
from shardmill.store.records import TrainInfo

from .base import CHECKPOINTS, Chunks, ClassWeights, Feeds, Team, TrainJob
from .learners import LEARNERS


def train(
    spec: Spec,
    slot: Slot,
    analyzed: Artifact,
    dataset: Artifact,
    warm_from: StorePath | None = None,
    feeds: Feeds | None = None,
    chunks: Chunks = (),
) -> None:
    """Train to the end, from the checkpoints of an interrupted attempt if the slot holds any.

    Every worker calls this, and only the chief writes. `TrainJob` explains the last three arguments.
    """
    if spec.train.backend == "jax" and spec.dataset.layout == "rows":
        raise SpecError("Reading `dataset.layout: rows` needs TensorFlow. With JAX, use `layout: blocks`.")
    fitted, task, data = open_inputs(analyzed, dataset)
    if warm_from:
        spec = spec.trained_by(Served.load(warm_from).learner)
    learner = LEARNERS[spec.learner](spec, fitted, task)
    team = learner.team
    _check_same_work(team, slot)
    weights = class_weights(spec.train, task.label.classes, data._manifest.splits["train"].class_rows or [])
    job = TrainJob(slot.folder, analyzed, weights, warm_from, chunks, feeds or {})
    if team.is_chief:
        _commit(slot, learner.fit(data, job).model_copy(update={"learner": spec.learner}))
    else:
        learner.follow(data, job)
    _wait_for_result(team, slot)


def _wait_for_result(team: Team, slot: Slot) -> None:
    """Return once the chief's result is in the store."""
    try:
        team.from_chief()
    except TransientError:  # a worker that has its answer may end before this one has its own
        if slot.find() is None:
            raise


def open_inputs(analyzed: Artifact, dataset: Artifact) -> tuple[Fitted, Task, Dataset]:
    """Open what training and evaluation start from. Refuse data with no label, train rows or eval rows.

    The dataset gives the label less its `offset`, if it has one.
    """
    fitted, data = Fitted.load(analyzed.folder), Dataset.open(dataset.folder)
    if fitted.label is None:
        raise SpecError("Training needs a `label`. Add one, or stop with `--until materialize`.")
    if offset := fitted.label.offset:
        data = CentredDataset(dataset.folder, offset)
    for split in ("train", "eval"):
        if not data.num_rows(split):
            raise DataError(
                f"The {split} split has no rows, so no model can be trained. Add data, or change `split`."
            )
    # The dataset's own list of columns also says how they are stored, which may be as float16.
    return fitted.model_copy(update={"columns": tuple(data._manifest.columns)}), task_of(fitted.label), data


def class_weights(train: TrainSpec, classes: Sequence[str], class_rows: list[int]) -> ClassWeights:
    """Return each class's weight from `train.class_weight`, or None if that is not set.

    `balanced` gives every class that has train rows the same total weight. An unnamed class weighs 1.
    """
    if not train.class_weight:
        return None
    if isinstance(train.class_weight, str):
        share = sum(class_rows) / np.count_nonzero(class_rows)
        return tuple(float(share / rows) if rows else 1.0 for rows in class_rows)
    names = class_names(pa.array(list(train.class_weight))).to_pylist()
    for written, name in zip(train.class_weight, names, strict=True):
        if name not in classes:
            raise SpecError(f"train.class_weight: there is no class {written!r}. {suggest(name, classes)}")
        if names.count(name) > 1:
            raise SpecError(f"train.class_weight: the class {name!r} is given twice. Give it one weight.")
    given = dict(zip(names, train.class_weight.values(), strict=True))
    weights = tuple(given.get(name, 1.0) for name in classes)
    if not np.dot(weights, class_rows):
        raise SpecError("train.class_weight: every train row would weigh 0. Give a class a weight above 0.")
    return weights


def _check_same_work(team: Team, slot: Slot) -> None:
    own = int(slot.key[:15], 16)
    if team.from_chief(own) != own:
        raise ShardmillError(
            "This worker has other settings, code or data than the chief. Give all workers the same spec, "
            "`--set` options and store."
        )


def _commit(slot: Slot, info: TrainInfo) -> None:
    """Commit the folder without its checkpoints, which go only afterwards so that a kill loses nothing."""
    for leftover in slot.folder.glob(".*"):
        remove(leftover)
    files = describe_folder(slot.folder)
    slot.commit(info, {name: each for name, each in files.items() if not name.startswith(f"{CHECKPOINTS}/")})
    remove(slot.folder / CHECKPOINTS)
