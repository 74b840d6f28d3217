"""The `evaluate` stage."""

from dataclasses import asdict
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.features.fitted import transform_folder
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact, Slot
from shardmill.user_code import changes

from .checkpoints import assign, read_arrays
from .export import export
from .models import build_model
from .scoring import Scorer
from .stage_inputs import VARIABLES, blaming_the_model, open_inputs
from .steps import choose_device

SAVED_MODEL = "model"


def evaluate(spec: Spec, slot: Slot, analyzed: Artifact, dataset: Artifact, trained: Artifact) -> None:
    """Measure the trained model on the held-out splits, and export it with its transform."""
    choose_device()
    fitted, label, data = open_inputs(analyzed, dataset)
    folder = slot.fresh_folder()
    model = build_model(spec, fitted)
    if changed := changes(spec, trained.folder):
        raise ShardmillError(
            f"{changed[0]} since training began, so the weights may not fit. Run again to retrain."
        )
    assign(model.variables, read_arrays(trained.folder / VARIABLES))

    test_rows = data.num_rows("test") if "test" in data._manifest.splits else 0
    scorer, share_per_row = Scorer(model, label, data), 1 / (data.num_rows("eval") + test_rows)
    with blaming_the_model(spec):
        tally = scorer.tally("eval", share_per_row)
        info: dict[str, Any] = {"metrics": tally.metrics(), **asdict(tally.verdict())}
        if test_rows:
            info["test_metrics"] = scorer.tally("test", share_per_row).metrics()
    export(model, fitted, transform_folder(analyzed.folder), folder / SAVED_MODEL)
    slot.commit(info)
