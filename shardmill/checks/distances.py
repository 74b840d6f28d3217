"""Measure how far a column has moved, and how unlikely it is that chance explains the move."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardmill.checks.findings import figure, percent, spelt
from shardmill.checks.profiles import RANK_ERROR, ColumnProfile, Numbers
from shardmill.errors import listing, shown

# The quantiles at which `scale` compares two columns.
_LADDER = (np.arange(64) + 0.5) / 64
# A factor means little where values span so many powers of ten that it hardly moves their ranks.
_LEAST_RESCALED_RANKS = 0.15
# How far the share of negative values may move, beyond chance, in a change of unit.
_SIGN_SHIFT = 0.1


@dataclass(frozen=True)
class Change:
    """What a measure found between two profiles of a column."""

    size: float  # a share, or for `scale` a factor
    surprise: float  # chance alone gives such a change with a probability of about exp(-surprise) at most
    words: Callable[[], str]  # makes the clause that follows the column's name


# Compares a column's old profile with its new one. Gives None if they lack the values that it compares.
Measure = Callable[[ColumnProfile, ColumnProfile], Change | None]


def _joint_size(first: float, second: float) -> float:
    """Return the size of one sample that varies as much as the difference between two samples does."""
    return first * second / (first + second)


def share_surprise(share: float, rows: float, other_share: float, other_rows: float) -> float:
    """Return the surprise at two samples having different shares.

    It is the log-likelihood ratio of two shares against one, which unlike a z-score holds near 0 and 1.
    """
    pooled = (share * rows + other_share * other_rows) / (rows + other_rows)
    return sum(
        count * part * math.log(part / expected)
        for each, count in ((share, rows), (other_share, other_rows))
        for part, expected in ((each, pooled), (1 - each, 1 - pooled))
        if part > 0 and expected > 0
    )


def _rank_distance(old: Numbers, new: Numbers) -> float:
    """Return the Kolmogorov-Smirnov distance: the largest gap between the shares up to any number."""
    points = np.concatenate([old.points, new.points])
    return float(np.abs(old.share_up_to(points) - new.share_up_to(points)).max())


def _rank_surprise(distance: float, old_rows: float, new_rows: float) -> float:
    """Return the surprise at a rank distance, by the inequality of Dvoretzky, Kiefer and Wolfowitz."""
    return 2 * _joint_size(old_rows, new_rows) * max(distance, 0) ** 2 - 1


def missing(old: ColumnProfile, new: ColumnProfile) -> Change | None:
    """Measure the change in the share of missing values.

    A column that has gone empty counts in full, however sparse it was.
    """
    before, now = old.missing / old.rows, new.missing / new.rows

    def words() -> str:
        state = "is missing" if new.present else "is empty: missing"
        return f"{state} in {percent(now)} of {new.rows:,} rows, against {percent(before)} before"

    size = 1.0 if old.present and not new.present else abs(now - before)
    return Change(size, share_surprise(before, old.rows, now, new.rows), words)


def unseen(old: ColumnProfile, new: ColumnProfile) -> Change | None:
    """Measure the share of values that `old` does not list, less the share that `old` itself predicts."""
    known, found = old.tokens, new.tokens
    if not (known and found):
        return None
    fresh = found.shares.keys() - known.shares.keys()
    unlisted = found.total - int(found.counts.sum())
    surely_fresh = max(unlisted - len(known.tokens) * found.slack, 0) / found.total
    share, expected = min(math.fsum(found.shares[each] for each in fresh) + surely_fresh, 1.0), known.novelty

    def words() -> str:
        examples = sorted(fresh, key=lambda each: (-found.shares[each], each))[:3]
        kind = "rare or unseen" if known.slack else "unseen"
        such_as = f", such as {listing(map(spelt, examples))}" if examples else ""
        return f"has {percent(share)} {kind} values{such_as}, where {percent(expected)} were to be expected"

    # The prediction varies up to three times as much as a plain share would.
    surprise = share_surprise(expected, old.present / 3, share, new.present)
    return Change(max(share - expected, 0.0), surprise, words)


def distribution(old: ColumnProfile, new: ColumnProfile) -> Change | None:
    """Measure the largest change in the share of rows below any number, or in any set of common values."""
    if (before := old.numbers) and (now := new.numbers):
        size = _rank_distance(before, now)

        def spreads() -> str:
            return f"has moved by a distance of {size:.2f}: {_spread(now)}, against {_spread(before)} before"

        return Change(size, _rank_surprise(size - RANK_ERROR, old.present, new.present), spreads)
    if not (old.tokens and new.tokens):
        return None
    # Rarer categories are lumped, since each one adds to the distance that chance alone gives.
    least = min(max(5 / min(old.present, new.present), 0.01), 0.25)
    common = sorted({*old.tokens.commoner_than(least), *new.tokens.commoner_than(least)})
    earlier = np.array([old.tokens.shares.get(each, 0.0) for each in common])
    later = np.array([new.tokens.shares.get(each, 0.0) for each in common])
    gaps = later - earlier
    size = float(np.abs(gaps).sum() + abs(gaps.sum())) / 2

    def words() -> str:
        most = int(np.abs(gaps).argmax())
        example = f"{shown(spelt(common[most]))} makes up {percent(later[most])}"
        return f"has moved by a distance of {size:.2f}: {example}, against {percent(earlier[most])} before"

    # By the inequality of Bretagnolle, Huber and Carol.
    surprise = 2 * _joint_size(old.present, new.present) * size**2 - (len(common) + 1) * math.log(2)
    return Change(size, surprise, words)


def _spread(numbers: Numbers) -> str:
    """Describe where most of the numbers lie."""
    low, median, high = map(figure, numbers.quantiles([0.1, 0.5, 0.9]))
    if numbers.low == numbers.high:
        return f"always {median}"
    return f"median {median} and mostly {low} to {high}"


def label_distribution(old: ColumnProfile, new: ColumnProfile) -> Change | None:
    """Measure a label's change as `distribution` does.

    A label that has only one class left counts in full, however rare the others were.
    """
    change = distribution(old, new)
    if not (change and old.tokens and new.tokens and not new.tokens.slack and len(new.tokens.shares) == 1):
        return change
    (only,) = new.tokens.shares
    if (share := old.tokens.shares.get(only, 0.0)) == 1:
        return change
    text = f"is {shown(spelt(only))} in 100% of {new.present:,} rows, against {percent(share)} before"
    return Change(1.0, share_surprise(share, old.present, 1.0, new.present), lambda: text)


def scale(old: ColumnProfile, new: ColumnProfile) -> Change | None:
    """Measure the factor by which values have grown or shrunk, as they do in a change of unit.

    The factor counts only as far as small and large values agree on it.
    """
    if not (old.numbers and new.numbers):
        return None
    before, now = old.numbers.magnitudes, new.numbers.magnitudes
    if not (before and now):
        return None
    shares = before.total / old.numbers.total, now.total / new.numbers.total
    rows = old.present * shares[0], new.present * shares[1]
    negative = [each.share_up_to(np.zeros(1), inclusive=False)[0] for each in (old.numbers, new.numbers)]
    if abs(negative[0] / shares[0] - negative[1] / shares[1]) > _SIGN_SHIFT + 1.5 / _joint_size(*rows) ** 0.5:
        return None  # another unit would have left the signs as they were
    logs = (np.log(now.quantiles(_LADDER)) - np.log(before.quantiles(_LADDER))).clip(-700, 700)
    typical = float(np.median(logs))
    # Each quarter of the values must have gone at least half the way.
    agreed = 2 * float((logs.reshape(4, -1).mean(axis=1) * np.sign(typical)).min())
    distance = _rank_distance(before, now) - RANK_ERROR / min(shares)

    def words() -> str:
        factor = figure(float(f"{math.exp(abs(typical)):.2g}"))
        later, earlier = (figure(each.quantiles([0.5])[0]) for each in (now, before))
        change = f"about {factor} times {'larger' if typical > 0 else 'smaller'}"
        return f"has values {change}, as if in another unit: typically {later}, against {earlier} before"

    surprise = _rank_surprise(distance, *rows) if distance >= _LEAST_RESCALED_RANKS else 0.0
    return Change(math.exp(max(min(abs(typical), agreed), 0.0)), surprise, words)
