"""The `train` and `evaluate` stages."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
import numpy as np

from shardmill import progress
from shardmill.dataset.reader import Dataset
from shardmill.errors import ShardmillError, SpecError
from shardmill.features.fitted import Fitted, FittedLabel, transform_folder
from shardmill.files import remove
from shardmill.hooks import running_user_code
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact, Slot, describe_folder
from shardmill.user_code import changes, record_use

from .checkpoints import assign, read_arrays, values_of, write_arrays
from .export import export
from .loop import CHECKPOINTS, Training
from .models import build_model, start_at_base_rates
from .plan import make_plan, require_rows
from .scoring import Scorer
from .steps import choose_device

KERAS_MODEL = "model.keras"
SAVED_MODEL = "model"
# `evaluate` builds the model again and fills it from these, since a user's layers may not deserialize.
_VARIABLES = "variables.npz"


def train(spec: Spec, slot: Slot, analyzed: Artifact, dataset: Artifact) -> None:
    """Train to the end, from the checkpoints of an interrupted attempt if the slot holds any."""
    device = choose_device()
    fitted, label, data = _open(analyzed, dataset)
    plan = make_plan(spec, data)
    progress.emit(progress.Note(f"Training on the {device}, in batches of {plan.batch_size:,}."))
    model = build_model(spec, fitted)
    class_rows = data._manifest.splits["train"].class_rows
    if class_rows and not spec.model.build:
        start_at_base_rates(model, np.multiply(class_rows, plan.class_weights or 1.0))

    slot.folder.mkdir(parents=True, exist_ok=True)
    _record_user_code(spec, slot)  # now too, so that no checkpoint outlives a change to the code
    with _blaming_the_model(spec):
        report = Training(model, label, data, spec.train, plan, slot.folder).run()
    _record_user_code(spec, slot)
    write_arrays(slot.folder / _VARIABLES, values_of(model.variables))
    _save_keras_model(model, slot.folder / KERAS_MODEL)

    # The checkpoints go only after the commit, so that a kill in between loses nothing.
    for leftover in slot.folder.glob(".*"):
        remove(leftover)
    files = describe_folder(slot.folder)
    kept = {name: each for name, each in files.items() if not name.startswith(f"{CHECKPOINTS}/")}
    slot.commit({"device": device, **report}, kept)
    remove(slot.folder / CHECKPOINTS)


def evaluate(spec: Spec, slot: Slot, analyzed: Artifact, dataset: Artifact, trained: Artifact) -> None:
    """Measure the trained model on the held-out splits, and export it with its transform."""
    choose_device()
    fitted, label, data = _open(analyzed, dataset)
    folder = slot.fresh_folder()
    model = build_model(spec, fitted)
    if changed := changes(spec, trained.folder):
        raise ShardmillError(
            f"{changed[0]} since training began, so the weights may not fit. Run again to retrain."
        )
    assign(model.variables, read_arrays(trained.folder / _VARIABLES))

    test_rows = data.num_rows("test") if "test" in data._manifest.splits else 0
    scorer, share_per_row = Scorer(model, label, data), 1 / (data.num_rows("eval") + test_rows)
    with _blaming_the_model(spec):
        tally = scorer.tally("eval", share_per_row)
        info: dict[str, Any] = {"metrics": tally.metrics(), **asdict(tally.verdict())}
        if test_rows:
            info["test_metrics"] = scorer.tally("test", share_per_row).metrics()
    export(model, fitted, transform_folder(analyzed.folder), folder / SAVED_MODEL)
    slot.commit(info)


def _open(analyzed: Artifact, dataset: Artifact) -> tuple[Fitted, FittedLabel, Dataset]:
    fitted, data = Fitted.load(analyzed.folder), Dataset.open(dataset.folder)
    if fitted.label is None:
        raise SpecError("Training needs a `label`. Add one, or stop with `--until materialize`.")
    require_rows(data)
    # The dataset has the last word on its columns.
    return fitted.model_copy(update={"columns": tuple(data._manifest.columns)}), fitted.label, data


def _record_user_code(spec: Spec, slot: Slot) -> None:
    if spec.model.build:
        record_use(spec, slot.folder)


def _blaming_the_model(spec: Spec) -> AbstractContextManager[None]:
    """A user's layers run, and may fail, long after their `build` has returned."""
    return running_user_code(spec, spec.model.build) if spec.model.build else nullcontext()


def _save_keras_model(model: keras.Model, path: Path) -> None:
    try:
        model.save(path)
    except (NotImplementedError, TypeError) as error:
        path.unlink(missing_ok=True)
        reason = " ".join(str(error).split()).partition(". ")[0]
        text = f"There is no {KERAS_MODEL}, because Keras cannot save a layer of the model: {reason}."
        progress.emit(progress.Note(text, warning=True))
