"""Score the candidate and the published model on the same eval rows, each through its own transform."""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from shardmill import progress
from shardmill.errors import listing
from shardmill.labels.registry import task_of
from shardmill.labels.tally import Differences
from shardmill.storage.files import StorePath, local_copy
from shardmill.store.artifacts import Artifact, Slot
from shardmill.store.records import Comparison, Obstacle

from .base import Chunks, Feeds
from .evaluation.ingested_rows import Exported, Truth, read_rows
from .gpus import choose_gpus

# The probability that stands in for a class that a model does not know. With 0, its loss would be infinite.
_UNKNOWN_CLASS = 1e-7


def compare(
    slot: Slot, analyzed: Artifact, new: StorePath, live: StorePath, feeds: Feeds, chunks: Chunks, rows: int
) -> None:
    """Commit a `Comparison` of two exported models, or an `Obstacle` if the live one cannot be scored.

    `chunks` hold the eval rows, `rows` is their number, and `feeds` says how they feed the live model.
    """
    choose_gpus()
    slot.fresh_folder()
    with local_copy(analyzed.folder) as fit, local_copy(new) as ours, local_copy(live) as theirs:
        slot.commit(_compared(Truth(fit), Exported(ours), Exported(theirs, feeds), chunks, rows))


def _compared(
    truth: Truth, candidate: Exported, live: Exported, chunks: Chunks, row_count: int
) -> Comparison | Obstacle:
    now, before = candidate.served.classes, live.served.classes
    classes = tuple(dict.fromkeys([*now, *before]))
    task = task_of(truth.task.label.model_copy(update={"classes": classes}))
    our_tally, their_tally = (
        replace(task, threshold=each.served.threshold).tally() for each in (candidate, live)
    )
    extra_loss = Differences()
    for rows in read_rows(chunks, max(candidate.made_bytes, live.made_bytes)):
        ours = truth.scored(rows, _in_classes(classes, now, candidate.scores(rows)))
        try:
            scores = live.scores(rows)
        except tf.errors.InvalidArgumentError as error:
            return Obstacle(obstacle=f"it refuses the eval rows ({_complaint(error)})")
        if not np.isfinite(scores).all():
            return Obstacle(obstacle="it gives NaN or infinity for some eval rows")
        theirs = replace(ours, scores=_in_classes(classes, before, scores))
        our_tally.add(ours)
        their_tally.add(theirs)
        extra_loss.add(task.row_losses(ours) - task.row_losses(theirs), ours.weights)
        progress.emit(progress.Advance(rows.num_rows, rows.num_rows / row_count))
    if not our_tally.weight:
        return Obstacle(obstacle="the eval rows that it can read all have the weight 0")
    if new := [name for name in now if name not in before]:
        text = f"The published model does not know the classes {listing(new)}, so it gets their rows wrong."
        progress.emit(progress.Note(text))
    return Comparison(
        rows=row_count,
        metrics=our_tally.metrics(),
        published_metrics=their_tally.metrics(),
        loss_by_chance=extra_loss.margin,
    )


def _in_classes(classes: tuple[str, ...], own: tuple[str, ...], scores: np.ndarray) -> np.ndarray:
    """Widen the scores of a model that knows only its `own` classes to float64 scores of all `classes`."""
    scores = scores.astype(np.float64)
    if own == classes:
        return scores
    places = {name: place for place, name in enumerate(classes)}
    wide = np.full((len(scores), len(places)), -np.inf)
    wide[:, [places[name] for name in own]] = scores
    floor = np.logaddexp.reduce(scores, axis=1, keepdims=True) + math.log(_UNKNOWN_CLASS)
    return np.where(np.isinf(wide), floor, wide)


def _complaint(error: tf.errors.OpError) -> str:
    """Return the line of TensorFlow's long message that says what the model objects to."""
    lines = [line.strip() for line in error.message.splitlines() if line.strip()]
    return next((line for line in lines if line.startswith("assertion failed")), lines[-1])
