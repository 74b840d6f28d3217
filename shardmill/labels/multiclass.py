"""The `multiclass` task: one of several classes, from one logit for each.

The `binary` task builds on how this one finds the classes, numbers them and counts mistakes.
"""

import math
from collections.abc import Iterable, Sequence
from types import ModuleType

import numpy as np
import pyarrow as pa

from shardmill import progress
from shardmill.dataset.columns import Column, narrowest
from shardmill.dataset.shards import Split
from shardmill.errors import DataError, listing, shown
from shardmill.labels.base import ClassCounts, Details, Task, Tensor
from shardmill.labels.fitted import FittedLabel, class_name
from shardmill.labels.tally import STANDARD_ERRORS, Scored, Tally, Verdict
from shardmill.spec.label import LabelSpec
from shardmill.statistics import Moments
from shardmill.store.records import Metrics

_SHOWN_CLASSES, _MEASURED_CLASSES = 30, 200
_ROUNDING = 1e-12


class Multiclass(Task):
    """Every distinct value of the label is a class. A label is a place in `label.classes`."""

    scores_are_logits = True

    @classmethod
    def fit(cls, spec: LabelSpec, counts: ClassCounts, moments: Moments) -> FittedLabel:
        """Take the classes from all splits, so that every row has one."""
        column, values = spec.column, seen_values(counts)
        if strangers := [value for value in values if value not in counts["train"]]:
            text = f"The label {column!r} has values that no train row has: {listing(strangers)}."
            progress.emit(progress.Note(text, warning=True))
        if len(values) < 2:
            text = f"The label {column!r} is {listing(values)} in every row; there is nothing to learn."
            raise DataError(text)
        return FittedLabel(task=spec.task, classes=tuple(values))

    @property
    def column(self) -> Column:
        stored = narrowest(0, len(self.label.classes) - 1)
        return Column(name="label", role="label", dtype="int32", stored=stored)

    def encode(self, cells: pa.Array) -> np.ndarray:
        ids = {name: place for place, name in enumerate(self.label.classes)}
        names, positions = names_in(cells)
        labels = np.array([ids.get(name, -1) for name in names], np.int32).take(positions)
        if labels.min(initial=0) < 0:
            raise DataError(
                f"The label has a new class, {shown(names[positions[labels.argmin()]])}, that the kept "
                "transform does not know. Refit it with `--force analyze`."
            )
        return labels

    def encode_in_graph(self, tf: ModuleType, cells: Tensor) -> Tensor:
        return tf.argmax(tf.equal(cells[:, None], tf.constant(self.label.classes)), axis=1)

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (len(self.label.classes),)

    def base_scores(self, class_totals: np.ndarray) -> np.ndarray:
        logs = log_shares(class_totals)
        return logs - logs.mean()

    def loss(self, ops: ModuleType, labels: Tensor, scores: Tensor) -> Tensor:
        return ops.sparse_categorical_crossentropy(labels, scores, from_logits=True)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(self.width)).astype(np.float64)

    def slopes(self, targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances = powers / powers.sum(axis=1, keepdims=True)
        # Doubled, because all of a row's logits move at once and would together overshoot.
        return chances - targets, 2 * chances * (1 - chances)

    def row_losses(self, rows: Scored) -> np.ndarray:
        shifted = rows.scores - rows.scores.max(axis=1, keepdims=True)
        return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(shifted)), rows.labels]

    def chosen(self, scores: np.ndarray) -> np.ndarray:
        """Return the id of each row's likeliest class."""
        return scores.argmax(axis=1)

    def tally(self) -> Tally:
        return ClassTally(self)

    def details(self, batches: Iterable[Scored], split: Split, metrics: Metrics) -> Details:
        """Return the confusion matrix."""
        confusion = Confusion(self, split)
        for batch in batches:
            confusion.add(batch)
        return confusion.details()

    def predictions(self, tf: ModuleType, scores: Tensor) -> dict[str, Tensor]:
        chosen, probability = tf.argmax(scores, axis=1), tf.nn.softmax(scores)
        return {"prediction": tf.gather(tf.constant(self.label.classes), chosen), "probability": probability}


def names_in(cells: pa.DictionaryArray) -> tuple[list[str], np.ndarray]:
    """Return the names in the cells' dictionary, and each cell's place among them."""
    return [class_name(token) for token in cells.dictionary.to_pylist()], cells.indices.to_numpy()


def seen_values(counts: ClassCounts) -> list[str]:
    """Return the values of all splits, sorted by code point, or by value if all are numbers (9 before 10)."""
    names = sorted({value for split in counts.values() for value in split})
    try:
        return names if any(math.isnan(float(name)) for name in names) else sorted(names, key=float)
    except ValueError:
        return names


def log_shares(class_totals: np.ndarray) -> np.ndarray:
    """Return the logarithm of each class's weight, kept finite for a class that has none."""
    return np.log(class_totals + class_totals.mean() * 1e-4)


class ClassTally(Tally):
    """The loss and the accuracy, from sums that are kept for each class."""

    def __init__(self, task: Multiclass) -> None:
        self._task = task
        classes = len(task.label.classes)
        self._actual, self._squared_weights, self._losses, self._chosen, self._hits = np.zeros((5, classes))
        self._rows = np.zeros(classes, int)

    def add(self, rows: Scored) -> None:
        super().add(rows)
        labels, weights, classes = rows.labels, rows.weights, len(self._actual)
        chosen = self._task.chosen(rows.scores)
        self._actual += np.bincount(labels, weights, classes)
        self._squared_weights += np.bincount(labels, weights**2, classes)
        self._losses += np.bincount(labels, weights * self._task.row_losses(rows), classes)
        self._chosen += np.bincount(chosen, weights, classes)
        self._hits += np.bincount(labels, weights * (labels == chosen), classes)
        self._rows += np.bincount(labels, minlength=classes)

    @property
    def _right(self) -> float:
        return float(self._hits.sum())

    def by_class(self) -> dict[str, Metrics] | None:
        """Return the rows, precision, recall and F1 of the commonest classes, in the order of the classes."""
        commonest = np.sort(np.argsort(-self._rows, kind="stable")[:_MEASURED_CLASSES])
        names = self._task.label.classes
        return {names[each]: {"rows": int(self._rows[each]), **self._of_class(each)} for each in commonest}

    def _of_class(self, place: int) -> Metrics:
        """Return one class's precision, recall and F1. A share of no rows counts as 0."""
        hits, actual, chosen = (float(each[place]) for each in (self._hits, self._actual, self._chosen))
        shares = {"precision": chosen, "recall": actual, "f1": (actual + chosen) / 2}
        return {name: hits / whole if whole else 0.0 for name, whole in shares.items()}

    def metrics(self) -> Metrics:
        return {"loss": self.objective(None), "accuracy": self._right / self.weight}

    def objective(self, class_weights: Sequence[float] | None) -> float:
        if class_weights and (total := self._actual @ class_weights):
            return float(self._losses @ class_weights / total)
        return float(self._losses.sum() / self.weight)

    def verdict(self) -> Verdict:
        """Compare the accuracy with that of guessing each class as often as the model chooses it."""
        actual, chosen = self._actual / self.weight, self._chosen / self.weight
        chance = float(actual @ chosen)
        # The variance of agreement between independent choices, as for Cohen's kappa.
        per_row = chance + chance**2 - (actual * chosen) @ (actual + chosen)
        variance = per_row * self._squared_weights.sum() / self.weight**2
        return against_guessing("accuracy", self._right / self.weight, chance, variance)


def against_guessing(metric: str, value: float, chance: float, variance: float) -> Verdict:
    """Judge a metric's `value`, given the mean (`chance`) and the variance that it has when guessing."""
    needed = chance + STANDARD_ERRORS * math.sqrt(max(variance, 0.0))
    text = f"{metric} {value:.3f}, where guessing gives {chance:.3f} and luck up to {min(needed, 1):.3f}"
    return Verdict(value > needed + _ROUNDING, text)


class Confusion:
    """Counts of rows by actual and by predicted class. Of many classes, the rarest share the last place."""

    def __init__(self, task: Multiclass, split: Split) -> None:
        classes = task.label.classes
        self._task, self._names, self._places = task, list(classes), np.arange(len(classes))
        if len(classes) > _SHOWN_CLASSES:
            commonest_first = np.argsort(np.negative(split.class_rows or []), kind="stable")
            kept = np.sort(commonest_first[: _SHOWN_CLASSES - 1])
            self._names = [*(classes[each] for each in kept), f"({len(classes) - len(kept):,} others)"]
            self._places[:] = len(kept)
            self._places[kept] = np.arange(len(kept))
        self._counts = np.zeros((len(self._names), len(self._names)), np.int64)

    def add(self, rows: Scored) -> None:
        """Count a batch's rows, whatever their weights."""
        np.add.at(self._counts, (self._places[rows.labels], self._places[self._task.chosen(rows.scores)]), 1)

    def details(self) -> Details:
        """Return the chart `confusion`, with a row for each actual class."""
        return {"confusion": {"classes": self._names, "counts": self._counts.tolist()}}
