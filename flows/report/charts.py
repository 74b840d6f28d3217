"""Charts as plain data. `drawing.py` draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# From Okabe and Ito's palette, which people with any common colour blindness can tell apart.
BLUE, VERMILION, GREY = "#0072b2", "#d55e00", "#8a94a0"

# The place and the text of each tick on an axis.
Ticks = Sequence[tuple[float, str]]


@dataclass(frozen=True)
class Series:
    """Points that are drawn in one style. `area` and `steps` are histograms, with bins' edges for `x`."""

    style: Literal["area", "steps", "line", "dashes", "dots", "rings", "crosses", "cloud"]
    colour: str
    x: Sequence[float]
    y: Sequence[float]


@dataclass(frozen=True)
class Chart:
    """Some series on one pair of axes. Its texts must be short, because none is wrapped or cut."""

    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    x_ticks: Ticks | None = None  # by default, round numbers
    y_scale: Literal["free", "counts", "shares"] = "free"  # the last two start at 0
    points: tuple[int, int] = (225, 180)  # the width and the height


def spaced(count: int, most: int) -> range:
    """Return up to `most` evenly spaced positions below `count`, of which the last is `count - 1`."""
    step = -(-count // most)
    return range((count - 1) % step, count, step)
