"""Draw a chart as SVG.

A plotting library would take longer to import than a small run takes to write its shards.
"""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from .charts import Chart, Series, Ticks
from .formatting import brief

_INK, _RULE = "#56606b", "#e3e7eb"
_FONT_POINTS = 9
_CHARACTER_POINTS = 0.64 * _FONT_POINTS  # about how wide one is
_LETTERING = f"fill: {_INK}; font: {_FONT_POINTS}px 'DejaVu Sans', sans-serif; text-anchor: middle"


@dataclass(frozen=True)
class _Style:
    """How a series is drawn: as one path through its points, or as a `mark` at each of them."""

    css: str
    mark: str = ""  # the path's commands, from the point on
    is_histogram: bool = False


_STYLES = {
    "area": _Style("fill: currentColor; opacity: 0.4; stroke: none", is_histogram=True),
    "steps": _Style("stroke-width: 1.6", is_histogram=True),
    "line": _Style("stroke-width: 1.8"),
    "dashes": _Style("stroke-width: 1.2; stroke-dasharray: 4.4 2"),
    "dots": _Style("stroke-width: 5.5; stroke-linecap: round", "h0"),
    "cloud": _Style("stroke-width: 3; stroke-linecap: round; stroke-opacity: 0.35", "h0"),
    "rings": _Style("stroke-width: 1.3", "m-4.5,0 a4.5,4.5 0 0 0 9,0 a4.5,4.5 0 0 0 -9,0"),
    "crosses": _Style("stroke-width: 2.2", "m-2.7,-2.7 l5.4,5.4 m0,-5.4 l-5.4,5.4"),
}


@dataclass(frozen=True)
class _Axis:
    """The values at an axis's two ends, and where those ends lie in the picture."""

    limits: tuple[float, float]
    ends: tuple[float, float]

    def places(self, values: Sequence[float] | np.ndarray) -> list[float]:
        return np.asarray(np.interp(values, self.limits, self.ends)).round(2).tolist()


def as_image(chart: Chart) -> str:
    """Return the chart as a data URL for an `<img>`, in which an SVG can run nothing."""
    return f"data:image/svg+xml;base64,{base64.b64encode(draw(chart).encode()).decode()}"


def draw(chart: Chart) -> str:
    """Return the chart as an `<svg>` element."""
    (width, height), series = chart.points, chart.series
    x_limits, y_limits = _limits([each.x for each in series]), _limits([each.y for each in series])
    if chart.y_scale != "free":
        y_limits = 0.0, max(max(each.y, default=0) for each in series) * 1.06 or 1.0
    x_ticks, y_ticks = _x_ticks(chart, *x_limits), _y_ticks(chart, *y_limits)

    (low, high), (last, last_text) = x_limits, x_ticks[-1]
    overhang = _CHARACTER_POINTS * len(last_text) / 2 - 0.6 * width * (high - last) / (high - low)
    left = 10 + _CHARACTER_POINTS * max(len(text) for _, text in y_ticks) + 15 * bool(chart.y_label)
    right, bottom, top = width - max(6.0, overhang), height - 20 - 15 * bool(chart.x_label), 6
    x, y = _Axis(x_limits, (left, right)), _Axis(y_limits, (bottom, top))

    size = {"width": f"{width}pt", "height": f"{height}pt", "viewBox": f"0 0 {width} {height}"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", fill="none")
    rules, marks = y.places([at for at, _ in y_ticks]), x.places([at for at, _ in x_ticks])
    grid = "".join(f"M{left:g},{at}H{right:g}" for at in rules)
    baseline = f"M{left:g},{bottom}H{right:g}" + "".join(f"M{at},{bottom}v3.5" for at in marks)
    SubElement(svg, "path", d=grid, style=f"stroke: {_RULE}; stroke-width: 0.8")
    for each in series:
        css = f"color: {each.colour}; stroke: currentColor; stroke-linejoin: round; {_STYLES[each.style].css}"
        SubElement(svg, "g", style=css).extend(Element("path", d=path) for path in _paths(each, x, y))
    SubElement(svg, "path", d=baseline, style=f"stroke: {_INK}; stroke-width: 0.8")

    texts = SubElement(svg, "g", style=_LETTERING)
    for at, (_, text) in zip(marks, x_ticks, strict=True):
        _write(texts, text, at, bottom + 14)
    for at, (_, text) in zip(rules, y_ticks, strict=True):
        _write(texts, text, left - 7, at + 3.4, style="text-anchor: end")
    _write(texts, chart.x_label, (left + right) / 2, bottom + 29)
    _write(texts, chart.y_label, -(top + bottom) / 2, 10, transform="rotate(-90)")
    return tostring(svg, "unicode")


def _write(parent: Element, text: str, x: float, y: float, **attributes: str) -> None:
    if text:
        SubElement(parent, "text", attributes, x=f"{x:g}", y=f"{y:g}").text = text


def _paths(series: Series, x: _Axis, y: _Axis) -> Iterator[str]:
    """Yield the paths of one series. A histogram's is the outline of its bins."""
    style, across, up = _STYLES[series.style], np.asarray(series.x, float), np.asarray(series.y, float)
    if style.is_histogram:
        across, up = np.repeat(across, 2), np.pad(np.repeat(up, 2), 1)
    points = map("{},{}".format, x.places(across), y.places(up))
    if style.mark:
        yield from (f"M{each}{style.mark}" for each in points)
    elif len(across):
        yield f"M{' '.join(points)}"


def _limits(parts: list[Sequence[float]]) -> tuple[float, float]:
    """Return an axis's limits: the values' range with a margin, which equal values get too."""
    values = np.concatenate(parts)
    low, high = float(values.min()), float(values.max())
    margin = max(0.05 * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1.0), 1e-300)
    return low - margin, high + margin


def _x_ticks(chart: Chart, low: float, high: float) -> Ticks:
    """Return the chart's own ticks or round ones, thinned until their texts do not run together."""
    ticks = [each for each in chart.x_ticks or () if low <= each[0] <= high] or _round_ticks(low, high, 7)
    while len(ticks) > 1 and _room_for(ticks) > 0.8 * chart.points[0]:
        ticks = ticks[::2]
    return ticks


def _room_for(ticks: Ticks) -> float:
    return len(ticks) * (max(len(text) for _, text in ticks) + 1) * _CHARACTER_POINTS


def _y_ticks(chart: Chart, low: float, high: float) -> Ticks:
    ticks = _round_ticks(low, high, 5 if chart.points[1] < 150 else 7, whole=chart.y_scale == "counts")
    return [(at, f"{100 * at:.3g}%") for at, _ in ticks] if chart.y_scale == "shares" else ticks


def _round_ticks(low: float, high: float, most: int, whole: bool = False) -> list[tuple[float, str]]:
    """Return up to `most` ticks at round numbers, with enough digits to tell them apart."""
    power = math.floor(math.log10((high - low) / most))
    power = max(power, 0) if whole else power
    for step in (each * 10.0**power for each in (1, 2, 5, 10)):
        if len(multiples := range(math.ceil(low / step), math.floor(high / step) + 1)) <= most:
            break
    places = [round(each * step, -power) for each in multiples]  # or 0.3 would be 0.30000000000000004
    # `brief` shows four significant digits.
    is_exact = all(math.isclose(float(f"{at:.4g}"), at, rel_tol=1e-12) for at in places)
    return [(at, brief(at) if is_exact else f"{at:,.12g}") for at in places]
