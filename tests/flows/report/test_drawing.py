"""Drawing a chart."""

import re
from typing import get_args, get_type_hints
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardmill._flows.report.charts import BLUE, Chart, Series
from shardmill._flows.report.drawing import draw


def line(*y, **options):
    return Chart([Series("line", BLUE, list(range(len(y))), y)], x_ticks=[(0, "start")], **options)


def texts_in(svg):
    return list(ElementTree.fromstring(svg).iterfind(".//{*}text"))


def y_ticks(chart):
    return [each.text for each in texts_in(draw(chart)) if each.text != "start"]


def as_read(chart):
    """The first series' points, as a reader takes them from the ticks' texts and places."""
    svg = ElementTree.fromstring(drawn := draw(chart))
    grid, baseline = (each.get("d") for each in svg.iterfind("{*}path"))
    across, up = re.findall(r"M([\d.]+),[\d.]+v", baseline), re.findall(r",([\d.]+)H", grid)
    values = [float(each.text) for each in texts_in(drawn)]
    x = np.poly1d(np.polyfit(np.array(across, float), values[: len(across)], 1))
    y = np.poly1d(np.polyfit(np.array(up, float), values[len(across) :], 1))
    paths = " ".join(re.match(r"M[\d., ]+", each.get("d"))[0] for each in svg.find("{*}g"))
    return np.array([(x(float(a)), y(float(b))) for a, b in re.findall(r"([\d.]+),([\d.]+)", paths)])


@pytest.mark.parametrize("style", get_args(get_type_hints(Series)["style"]))
def test_points_lie_where_the_axes_say(style):
    x, y = [-3, 10, 42], [0.5, 7.25, 2]
    expected = list(zip(x, y, strict=True))
    if style in ("area", "steps"):
        y, expected = y[:2], [(-3, 0), (-3, 0.5), (10, 0.5), (10, 7.25), (42, 7.25), (42, 0)]
    drawn = as_read(Chart([Series(style, BLUE, x, y)], y_scale="counts"))
    np.testing.assert_allclose(drawn, expected, atol=0.01)


@settings(max_examples=200)
@example([0, 5e-324], 180)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=3),
    st.sampled_from([105, 180]),
)
def test_any_values_get_ticks_that_differ(values, height):
    ticks = y_ticks(line(*values, points=(225, height)))
    assert 7 >= len(set(ticks)) == len(ticks) >= 2 and max(map(len, ticks)) < 20


def test_counts_are_whole_and_shares_are_percentages():
    assert y_ticks(line(0, 2, y_scale="counts")) == ["0", "1", "2"]
    assert y_ticks(line(0, 0, y_scale="counts")) == ["0", "1"]
    assert y_ticks(line(0.1, 0.3, y_scale="shares", points=(200, 105))) == ["0%", "10%", "20%", "30%"]


def test_a_label_stays_text():
    assert texts_in(draw(line(1, 2, y_label="<b>&$x$")))[-1].text == "<b>&$x$"
