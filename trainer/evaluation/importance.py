"""Measure how much each feature matters: by how much the eval loss rises when it is shuffled among rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardmill.dataset.columns import Column
from shardmill.dataset.reader import Dataset
from shardmill.labels.tally import Scored

from ..base import Predictor

Batch = Mapping[str, np.ndarray]

# These fix the sample, so the result does not depend on the machine.
_SCORED_ROWS = 20_000  # over all features and shuffles
_LEAST_ROWS, _MOST_ROWS, _MOST_BYTES, _MOST_SHUFFLES = 200, 10_000, 8 * 2**20, 5


def importance(predictor: Predictor, data: Dataset) -> dict[str, float]:
    """Return each feature's rise in the loss on a sample of the eval rows, the largest first."""
    columns = data._manifest.columns
    features = _by_feature(columns)
    most = min(_MOST_ROWS, _SCORED_ROWS // len(features), _MOST_BYTES // sum(c.row_bytes for c in columns))
    rows = min(data.num_rows("eval"), max(_LEAST_ROWS, most))
    sample = next(data.batches("eval", rows, shuffle=True))
    if "weight" in sample and not sample["weight"].any():
        return {}
    random, shuffles = np.random.default_rng(0), _SCORED_ROWS // (rows * len(features))
    orders = [random.permutation(rows) for _ in range(np.clip(shuffles, 1, _MOST_SHUFFLES))]
    before, rises = _loss(predictor, sample), {}
    for feature, names in features.items():
        shuffled = (sample | {name: sample[name][order] for name in names} for order in orders)
        rises[feature] = float(np.mean([_loss(predictor, each) - before for each in shuffled]))
    return dict(
        sorted(((name, rise) for name, rise in rises.items() if np.isfinite(rise)), key=lambda each: -each[1])
    )


def _by_feature(columns: Sequence[Column]) -> dict[str, list[str]]:
    """Group the model's inputs, so that a list is shuffled together with its mask."""
    masks = {each.name for each in columns if each.role == "mask"}
    own = (each for each in columns if each.is_input and each.name not in masks)
    return {each.name: [each.name, *masks & {Column.mask_of(each).name}] for each in own}


def _loss(predictor: Predictor, batch: Batch) -> float:
    step, starts = predictor.batch_rows, range(0, len(batch["label"]), predictor.batch_rows)
    parts = ({name: each[start : start + step] for name, each in batch.items()} for start in starts)
    scored = Scored.of(
        batch["label"], np.concatenate(list(map(predictor.scores, parts))), batch.get("weight")
    )
    return float(np.average(predictor.task.row_losses(scored), weights=scored.weights))
