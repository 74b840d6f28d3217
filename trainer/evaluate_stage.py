"""The `evaluate` stage: measure the trained model, and export it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace

from shardmill import progress
from shardmill.features.fitted import Fitted, transform_folder
from shardmill.reading.fields import Field
from shardmill.serving.dialect import Dialect
from shardmill.serving.served import Served
from shardmill.spec.label import TASK_OPTIONS
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import filling, local_copy, write_json
from shardmill.store.artifacts import Artifact, Slot
from shardmill.store.records import EvaluationInfo, TrainInfo

from .base import Chunks
from .evaluation.importance import importance
from .evaluation.ingested_rows import Truth
from .evaluation.scoring import Scorer
from .evaluation.slices import SlicedRows, slice_metrics
from .export.saved_model import export, leave_transform
from .export.user_inputs import UserInputs
from .gpus import choose_gpus
from .learners import LEARNERS
from .train_stage import open_inputs

SAVED_MODEL = "model"
DETAILS = "details.json"
# How far a loss on JAX may be from that on TensorFlow. It is wide enough for mixed precision.
_BACKEND_TOLERANCE = 0.05


def evaluate(
    spec: Spec,
    slot: Slot,
    analyzed: Artifact,
    dataset: Artifact,
    trained: Artifact,
    chunks: Chunks,
    computed: Mapping[str, Field] | None = None,
    dialect: Dialect | None = None,
) -> None:
    """Measure the trained model on the held-out splits, and export it with its transform.

    `chunks` hold the eval rows as they were ingested. `computed` are the derived and looked-up fields, and
    `dialect` is how the sources spelt their cells.
    """
    choose_gpus(spec.train.device)
    fitted, task, data = open_inputs(analyzed, dataset)
    folder = slot.fresh_folder()
    spec = spec.trained_by(trained.info_as(TrainInfo).learner)
    predictor = LEARNERS[spec.learner](spec, fitted, task).load(trained)
    scorer, splits = Scorer(predictor, data), data._manifest.splits
    rows, test_rows = splits["eval"].rows, splits["test"].rows if "test" in splits else 0
    share_per_row = 1 / (rows + test_rows)

    assert spec.label is not None
    if wanted := spec.label.threshold:
        task = predictor.task = task.at_threshold(wanted, scorer.scored("eval"))
    tally = scorer.tally("eval", share_per_row)
    info = EvaluationInfo(
        metrics=tally.metrics(),
        threshold=task.threshold if TASK_OPTIONS[spec.label.task].has_threshold else None,
        class_metrics=tally.by_class(),
        importance=importance(predictor, data),
        **asdict(tally.verdict()),
    )
    if spec.train.backend == "jax":
        _check_same_loss(trained.info_as(TrainInfo), info.metrics["loss"])
    if test_rows:
        info = info.model_copy(update={"test_metrics": scorer.tally("test", share_per_row).metrics()})
    details = task.details(scorer.scored("eval"), splits["eval"], info.metrics)

    with local_copy(analyzed.folder) as fit, filling(folder) as local:
        saved = local / SAVED_MODEL
        export(predictor, fitted, transform_folder(fit), saved)
        _served(spec, fitted, computed or {}, dialect).model_copy(update={"threshold": task.threshold}).save(
            saved
        )
        predictor.leave_for_warm_starts(leave_transform(fitted, replace(analyzed, folder=fit), saved))
        sliced = SlicedRows(task, Truth(fit), chunks, rows, scorer.scored("eval"))
        details["slices"] = slice_metrics(spec, sliced, list(info.importance or ())) if chunks else {}
    write_json(folder / DETAILS, {"version": 1, **details})
    slot.commit(info)


def _check_same_loss(trained: TrainInfo, loss: float) -> None:
    """Warn if the eval loss on TensorFlow is not the one that training saw on JAX."""
    before = trained.eval_loss
    if not math.isclose(loss, before, rel_tol=_BACKEND_TOLERANCE, abs_tol=1e-4):
        text = (
            f"The eval loss was {before:.4g} on JAX and is {loss:.4g} in the exported model, so a layer may "
            "compute something else on TensorFlow."
        )
        progress.emit(progress.Note(text, warning=True))


def _served(spec: Spec, fitted: Fitted, computed: Mapping[str, Field], dialect: Dialect | None) -> Served:
    """Return the record of its inputs and its label that an exported model carries."""
    user = fitted.user
    assert spec.label is not None
    in_computed = dict.fromkeys(["table", "aggregate", "over"])
    return Served(
        features={
            name: each.model_copy(update=in_computed) for name, each in spec.features.items() if each.is_input
        },
        computed=dict(computed),
        dialect=dialect,
        raw_schema=user.raw_schema if user else None,
        schema_inputs=tuple(sorted(UserInputs(user.raw_schema, user.serving_inputs).dtypes)) if user else (),
        label=spec.label.model_copy(update={"table": None}),
        learner=spec.learner,
        classes=fitted.label.classes if fitted.label else (),
    )
