"""The flights of `examples/flights`, as its own files and as a plain spec over twelve monthly ones."""

import runpy
import sys
from unittest import mock

from shardmill.spec.load import parse_yaml
from tests.support import ROOT

FLIGHTS = ROOT / "examples" / "flights"
MONTHLY_SPEC = """\
name: flights
sources:
  - path: data/*.csv
split: {eval: 0.1, test: 0.1}
label: {column: arr_delay, task: binary, above: 15}
features:
  carrier: category
  origin: category
  dest: category
  flight: {type: category, min_count: 20}
  month: category
  day: category
  hour: category
  time_hour: timestamp
  sched_dep_time: number
  sched_arr_time: number
  distance: {type: number, log: true}
gate: [{metric: auc, min: 0.75}]
"""


def write_months(folder):
    with mock.patch.object(sys, "path", [str(FLIGHTS), *sys.path]):
        runpy.run_path(str(FLIGHTS / "replay.py"))["write_months"](folder)


def example_in(folder):
    """Unpack the example's data into `folder`, and return its spec with paths that lead there."""
    runpy.run_path(str(FLIGHTS / "unpack.py"))["main"](folder)
    return parse_yaml((FLIGHTS / "pipeline.yaml").read_text().replace("data/", f"{folder}/"), "example")
