"""What the top of the page says of a model besides its scores: what it rests on, and where it fails."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardmill.store.records import Metrics

_LEAK_SHARE = 0.95
# A slice is among the worst only if it has so many rows, and so many times the loss of all rows.
# Since many slices are looked at, it must also lie beyond more than one margin of chance.
_LEAST_ROWS, _LEAST_RATIO, _LEAST_MARGINS = 30, 1.2, 1.3
_NAMED = 3


@dataclass(frozen=True)
class Slice:
    """The eval rows in which a feature has one value. A metric that is undefined on them is left out."""

    value: str
    rows: int
    metrics: Metrics
    loss_by_chance: float = 0.0  # by how much its loss may be off


@dataclass(frozen=True)
class WeakSpot:
    """A feature's worst slice, whose loss is `ratio` times that of all rows."""

    feature: str
    slice: Slice
    ratio: float

    @property
    def is_real(self) -> bool:
        """Whether it is worse than the rest by much, and by more than chance."""
        excess = self.slice.metrics.get("loss", 0) * (1 - 1 / self.ratio) if self.ratio >= _LEAST_RATIO else 0
        return excess > _LEAST_MARGINS * self.slice.loss_by_chance

    @property
    def weight(self) -> float:
        """How surely it is worse than the rest, since few rows can be far off by chance."""
        return (self.ratio - 1) * math.sqrt(self.slice.rows)


def weak_spots(slices: Mapping[str, Sequence[Slice]], loss: float) -> list[WeakSpot]:
    """Return the worst slice of each of the few features that have the worst ones, in that order."""
    spots = []
    for feature, own in slices.items() if loss > 0 else ():
        large = (WeakSpot(feature, s, s.metrics.get("loss", 0) / loss) for s in own if s.rows >= _LEAST_ROWS)
        spots += sorted((each for each in large if each.is_real), key=lambda each: each.weight)[-1:]
    return sorted(spots, key=lambda each: -each.weight)[:_NAMED]


@dataclass(frozen=True)
class Input:
    """A feature, the rise in the loss when it is shuffled, and its share of all features' rises."""

    name: str
    rise: float
    share: float

    @property
    def is_idle(self) -> bool:
        """Whether the model does about as well without it."""
        return self.share < 0.01


def ranked_inputs(importance: Mapping[str, float]) -> list[Input]:
    """Return the features with their shares, the most important first."""
    total = sum(max(0.0, each) for each in importance.values()) or 1.0
    inputs = (Input(name, rise, max(0.0, rise) / total) for name, rise in importance.items())
    return sorted(inputs, key=lambda each: -each.rise)


def possible_leak(inputs: Sequence[Input]) -> Input | None:
    """Return the feature that has nearly all the importance, unless it is the only feature."""
    return inputs[0] if len(inputs) > 1 and inputs[0].share >= _LEAK_SHARE else None
