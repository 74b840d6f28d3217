"""The `binary` task: one of two classes, from one logit, which is that of the second class."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np
import pyarrow as pa

from shardmill import progress
from shardmill.arrays import floats
from shardmill.dataset.shards import Split
from shardmill.errors import DataError, listing
from shardmill.labels import multiclass
from shardmill.labels.base import Chart, ClassCounts, Details, Tensor
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.ranking import Cuts, Ranking
from shardmill.labels.tally import Scored, Tally, Verdict
from shardmill.reading.tokens import class_names
from shardmill.spec.label import LabelSpec, Target, Threshold
from shardmill.statistics import Moments
from shardmill.store.records import Metrics

_BY_RULE = ("false", "true")  # the classes that `above` or `positive` makes
_ROC_POINTS = 200
_CALIBRATION_POINTS = 10
_LOGIT_EDGES = np.linspace(-20, 20, 4001)


class Binary(multiclass.Multiclass):
    """The label has two values, or the spec's `above` or `positive` divides its values in two."""

    score_shape = ()

    @classmethod
    def fit(cls, spec: LabelSpec, counts: ClassCounts, moments: Moments) -> FittedLabel:
        if spec.above is not None:
            return FittedLabel(task=spec.task, classes=_BY_RULE, above=spec.above)
        if spec.positive:
            positive = tuple(class_names(pa.array(spec.positive)).to_pylist())
            _check_positive(positive, spec.column, counts)
            return FittedLabel(task=spec.task, classes=_BY_RULE, positive=positive)
        label = super().fit(spec, counts, moments)
        if len(values := label.classes) > 2:
            raise DataError(
                f"The label {spec.column!r} has {len(values)} values ({listing(values)}), and a binary "
                "label needs two. Name the `positive` ones, give a threshold as `above`, "
                "or use `task: multiclass`."
            )
        return label

    def encode(self, cells: pa.Array) -> np.ndarray:
        if self.label.above is not None:
            return floats(cells) > self.label.above
        if positive := self.label.positive:
            names, positions = multiclass.names_in(cells)
            return np.array([name in positive for name in names], np.int32).take(positions)
        return super().encode(cells)

    def encode_in_graph(self, tf: ModuleType, cells: Tensor) -> Tensor:
        if self.label.above is not None:
            return tf.cast(cells > tf.constant(self.label.above, tf.float64), tf.int64)
        if positive := self.label.positive:
            return tf.cast(tf.reduce_any(tf.equal(cells[:, None], tf.constant(positive)), axis=1), tf.int64)
        return super().encode_in_graph(tf, cells)

    def base_scores(self, class_totals: np.ndarray) -> np.ndarray:
        return np.diff(multiclass.log_shares(class_totals))

    def loss(self, ops: ModuleType, labels: Tensor, scores: Tensor) -> Tensor:
        return ops.binary_crossentropy(ops.cast(labels, "float32"), scores, from_logits=True)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.float64)[:, None]

    def slopes(self, targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances = 0.5 + 0.5 * np.tanh(scores / 2)
        return chances - targets, chances * (1 - chances)

    def row_losses(self, rows: Scored) -> np.ndarray:
        return np.logaddexp(0, np.where(rows.labels == 1, -rows.scores, rows.scores))

    def chosen(self, scores: np.ndarray) -> np.ndarray:
        return (scores > self._logit).astype(int)

    @property
    def _logit(self) -> float:
        """The threshold as a score."""
        return math.log(self.threshold / (1 - self.threshold))

    def at_threshold(self, wanted: Threshold, batches: Iterable[Scored]) -> "Binary":
        if isinstance(wanted, float):
            return replace(self, threshold=wanted)
        ranking = Ranking()
        for batch in batches:
            ranking.add(batch)
        if (cuts := ranking.cuts()) is None:
            text = "label.threshold: the eval rows are all of one class, so it stays at 0.5."
            progress.emit(progress.Note(text, warning=True))
            return self
        return replace(self, threshold=float(_probabilities(cuts.scores[_best_cut(cuts, wanted)])))

    def tally(self) -> Tally:
        return _BinaryTally(self)

    def details(self, batches: Iterable[Scored], split: Split, metrics: Metrics) -> Details:
        """Return the confusion matrix, the calibration curve and, with rows of both classes, two more."""
        confusion, ranking = multiclass.Confusion(self, split), Ranking()
        bins = np.zeros((4, len(_LOGIT_EDGES) + 1))
        for batch in batches:
            confusion.add(batch)
            ranking.add(batch)
            bins += _binned_by_logit(batch)
        details = confusion.details() | {"calibration": _calibration(bins)}
        if curve := ranking.curve(_ROC_POINTS):
            details["roc"] = dict(zip(("fpr", "tpr"), curve, strict=True))
        if cuts := ranking.cuts():
            probabilities = _probabilities(cuts.scores)
            # Evenly in rank and in probability, since a rare label has nearly all its rows at one end.
            even = np.searchsorted(-probabilities, np.linspace(-1, 0, _ROC_POINTS // 2))
            ranked = np.linspace(0, len(probabilities), _ROC_POINTS // 4).astype(int)
            kept = np.unique(np.union1d(even, ranked).clip(0, len(probabilities) - 1))[::-1]
            series = {"threshold": probabilities, "precision": cuts.precision, "recall": cuts.recall}
            details["thresholds"] = {name: each[kept].tolist() for name, each in series.items()}
        return details

    def predictions(self, tf: ModuleType, scores: Tensor) -> dict[str, Tensor]:
        chosen, probability = tf.cast(scores > self._logit, tf.int32), tf.sigmoid(scores)
        return {"prediction": tf.gather(tf.constant(self.label.classes), chosen), "probability": probability}


def _probabilities(logits: np.ndarray) -> np.ndarray:
    """Return logits as probabilities that are never quite 0 or 1, so that they can be turned back."""
    return 1 / (1 + np.exp(-np.clip(logits, -36, 36)))


def _best_cut(cuts: Cuts, wanted: Target | str) -> int:
    """Return the place of the cut with the best F1, or else of the best one that meets the target."""
    precision, recall = cuts.precision, cuts.recall
    if not isinstance(wanted, Target):
        return int(np.argmax(precision * recall / np.maximum(precision + recall, 1e-300)))
    if wanted.recall:  # the last cut has every row, and so meets any such target
        return int(np.argmax(np.where(recall >= wanted.recall, precision, -1)))
    least = min(wanted.precision or 1, precision.max())
    if least != wanted.precision:
        text = f"label.threshold: no threshold gives a precision of {wanted.precision:g} on the eval rows."
        progress.emit(progress.Note(f"{text} The best one gives {least:.3g}.", warning=True))
    return int(np.argmax(np.where(precision >= least, recall, -1)))


def _check_positive(positive: Sequence[str], column: str, counts: ClassCounts) -> None:
    """Refuse `positive` values that no row has, and warn of each split that has none of them."""
    if set(positive).isdisjoint(values := multiclass.seen_values(counts)):
        raise DataError(
            f"label.positive: no row has {listing(positive)} in {column!r}. Its values are {listing(values)}."
        )
    for split, seen in counts.items():
        if seen and set(positive).isdisjoint(seen):
            text = f"No {split} row is positive: its labels are {listing(seen)}. Check `label.positive`."
            progress.emit(progress.Note(text, warning=True))


class _BinaryTally(multiclass.ClassTally):
    """Adds two areas under curves, and the positive class's own metrics. All need rows of both classes."""

    def __init__(self, task: Binary) -> None:
        super().__init__(task)
        self._ranking = Ranking()

    def add(self, rows: Scored) -> None:
        super().add(rows)
        self._ranking.add(rows)

    def metrics(self) -> Metrics:
        if not self._actual.all():
            return super().metrics()
        auc, average_precision = self._ranking.areas()
        return {**super().metrics(), "auc": auc, "pr_auc": average_precision, **self._of_class(1)}

    def by_class(self) -> None:
        return None

    def verdict(self) -> Verdict:
        if not self._actual.all():
            return Verdict(False, "the eval rows are all of one class, so they cannot show any skill")
        auc, _ = self._ranking.areas()
        # Mann and Whitney's variance, with each class's effective number of rows.
        variance = self._ranking.untied_share() / 12 * (self._squared_weights / self._actual**2).sum()
        return multiclass.against_guessing("AUC", auc, 0.5, variance)


def _binned_by_logit(rows: Scored) -> list[np.ndarray]:
    """Sum the rows, their weight, their weighted probabilities and their weighted labels in narrow bins."""
    probabilities, where = 0.5 + 0.5 * np.tanh(rows.scores / 2), np.searchsorted(_LOGIT_EDGES, rows.scores)
    terms = (None, rows.weights, rows.weights * probabilities, rows.weights * rows.labels)
    return [np.bincount(where, each, len(_LOGIT_EDGES) + 1) for each in terms]


def _calibration(bins: np.ndarray) -> Chart:
    """Join the bins into groups, and return each group's predicted and observed share of positives.

    Groups have about equal rows, since equal widths would put all of a rare label's rows in the first.
    """
    middles = (bins[0].cumsum() - bins[0] / 2) / bins[0].sum()
    groups = np.stack([np.bincount((middles * _CALIBRATION_POINTS).astype(int), each) for each in bins])
    rows, weight, predicted, observed = groups[:, groups[1] > 0]
    series = {"predicted": predicted / weight, "observed": observed / weight, "rows": rows.astype(int)}
    return {name: each.tolist() for name, each in series.items()}
