"""ROC AUC and average precision of a stream of scores, in bounded memory."""

from dataclasses import dataclass

import numpy as np

from shardmill.labels.tally import Scored

_BUFFERED_ROWS = 2**19
# Neighbours are merged only within 1 part in this many of each class's weight above them. The top of the
# ranking, which decides average precision when positives are rare, therefore stays exact.
_RESOLUTION = 8192


@dataclass(frozen=True)
class Cuts:
    """Scores from high to low, each with the precision and the recall of taking the rows above it."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray


class Ranking:
    """The weight of positives and of negatives at each score. Exact until the buffer first fills."""

    def __init__(self) -> None:
        self._parts = [np.empty((3, 0))]
        self._buffered = 0

    def add(self, rows: Scored) -> None:
        """Count a batch, whose labels are 1 for a positive and 0 for a negative."""
        positives, negatives = rows.weights * rows.labels, rows.weights * (1 - rows.labels)
        self._parts.append(np.stack([rows.scores, positives, negatives]))
        self._buffered += len(rows.scores)
        if self._buffered > _BUFFERED_ROWS:
            self._parts, self._buffered = [_thinned(self._levels())], 0

    def areas(self) -> tuple[float, float]:
        """Return the ROC AUC and the average precision. Both classes must have some weight."""
        _, positives, negatives = self._levels()
        found, mistaken = positives.cumsum(), negatives.cumsum()
        auc = negatives @ (found - positives / 2) / (found[-1] * mistaken[-1])
        return float(auc), float(positives @ (found / (found + mistaken)) / found[-1])

    def curve(self, points: int) -> tuple[list[float], list[float]] | None:
        """Return the false and true positive rates at about `points` even steps along the ROC curve.

        Return None if either class has no weight.
        """
        sums = np.pad(self._levels()[:0:-1].cumsum(axis=1), [(0, 0), (1, 0)])
        if not sums[:, -1].all():
            return None
        rates = sums / sums[:, -1:]
        after = np.searchsorted(rates.sum(axis=0), np.linspace(0, 2, points // 2))
        # With the corner before each, so that a long tie keeps both its ends.
        false, true = rates[:, np.union1d(after, np.maximum(after - 1, 0))]
        return false.tolist(), true.tolist()

    def cuts(self) -> Cuts | None:
        """Return a cut below each distinct score, or None if either class has no weight.

        A cut lies halfway to the next score, so that rounding moves no row across it.
        """
        scores, positives, negatives = self._levels()
        if not (positives.any() and negatives.any()):
            return None
        found, below = positives.cumsum(), np.append(scores[1:], scores[-1] - 1)
        return Cuts((scores + below) / 2, found / (found + negatives.cumsum()), found / found[-1])

    def untied_share(self) -> float:
        """Return the share of AUC's variance by chance that ties leave: 1 with none, 0 if all scores tie."""
        weights = self._levels()[1:].sum(axis=0)
        return float(1 - ((weights / weights.sum()) ** 3).sum())

    def _levels(self) -> np.ndarray:
        """Return three rows: the distinct scores from high to low, and each one's weight in either class."""
        entries = np.concatenate(self._parts, axis=1)
        entries = entries[:, entries[1] + entries[2] > 0]
        lowered, level = np.unique(-entries[0], return_inverse=True)
        sums = [np.bincount(level, weights, len(lowered)) for weights in entries[1:]]
        self._parts = [np.stack([-lowered, *sums])]
        return self._parts[0]


def _thinned(levels: np.ndarray) -> np.ndarray:
    """Merge neighbouring levels, as far as `_RESOLUTION` allows."""
    if not levels.size:
        return levels
    with np.errstate(divide="ignore"):
        bands = np.floor(np.log(levels[1:].cumsum(axis=1)) * _RESOLUTION)
    # A level that crosses into a new band stays alone, so a much repeated score keeps its exact value.
    crosses = np.concatenate([[True], (bands[:, 1:] != bands[:, :-1]).any(axis=0)])
    starts = np.flatnonzero(crosses | np.roll(crosses, 1))
    middles = (starts + np.append(starts[1:], len(crosses))) // 2
    return np.vstack([levels[0, middles], np.add.reduceat(levels[1:], starts, axis=1)])
