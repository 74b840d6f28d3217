"""The `train` stage."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from shardmill import progress
from shardmill.files import remove
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact, Slot, describe_folder
from shardmill.user_code import record_use

from .checkpoints import values_of, write_arrays
from .loop import CHECKPOINTS, Training
from .models import build_model, start_at_base_rates
from .plan import make_plan
from .stage_inputs import VARIABLES, blaming_the_model, open_inputs
from .steps import choose_device
from .warm_start import layout_of, warm_start

KERAS_MODEL = "model.keras"


def train(
    spec: Spec,
    slot: Slot,
    analyzed: Artifact,
    dataset: Artifact,
    warm_from: Path | None = None,
    columns: Mapping[str, str] | None = None,
    chunks: Sequence[Path] = (),
) -> None:
    """Train to the end, from the checkpoints of an interrupted attempt if the slot holds any.

    The last three arguments are `warm_start`'s.
    """
    device = choose_device()
    fitted, label, data = open_inputs(analyzed, dataset)
    plan = make_plan(spec, data)
    progress.emit(progress.Note(f"Training on the {device}, in batches of {plan.batch_size:,}."))
    widths = layout_of(warm_from).embedding_widths() if warm_from else {}
    model = build_model(spec, fitted, widths)
    class_rows = data._manifest.splits["train"].class_rows
    if class_rows and not spec.model.build:
        start_at_base_rates(model, np.multiply(class_rows, plan.class_weights or 1.0))
    origin = {}
    if warm_from:
        is_warm = warm_start(model, fitted, analyzed, warm_from, columns or {}, chunks)
        origin = {"started_from": int(warm_from.name) if is_warm else None, "least_widths": widths}

    slot.folder.mkdir(parents=True, exist_ok=True)
    _record_user_code(spec, slot)  # now too, so that no checkpoint outlives a change to the code
    with blaming_the_model(spec):
        report = Training(model, label, data, spec.train, plan, slot.folder).run()
    _record_user_code(spec, slot)
    write_arrays(slot.folder / VARIABLES, values_of(model.variables))
    _save_keras_model(model, slot.folder / KERAS_MODEL)

    # The checkpoints go only after the commit, so that a kill in between loses nothing.
    for leftover in slot.folder.glob(".*"):
        remove(leftover)
    files = describe_folder(slot.folder)
    kept = {name: each for name, each in files.items() if not name.startswith(f"{CHECKPOINTS}/")}
    slot.commit({"device": device, **origin, **report}, kept)
    remove(slot.folder / CHECKPOINTS)


def _record_user_code(spec: Spec, slot: Slot) -> None:
    if spec.model.build:
        record_use(spec, slot.folder)


def _save_keras_model(model: keras.Model, path: Path) -> None:
    try:
        model.save(path)
    except (NotImplementedError, TypeError) as error:
        path.unlink(missing_ok=True)
        reason = " ".join(str(error).split()).partition(". ")[0]
        text = f"There is no {KERAS_MODEL}, because Keras cannot save a layer of the model: {reason}."
        progress.emit(progress.Note(text, warning=True))
