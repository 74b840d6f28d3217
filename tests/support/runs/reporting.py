"""Run a spec's real stages in this process, however they end, and write the run's report."""

import csv
import time
from pathlib import Path

import numpy as np

from shardmill._flows.plan.summary import StageRecord
from shardmill._flows.report.page import write_report
from shardmill._flows.workers.worker import call_by_name
from shardmill.errors import explain
from shardmill.spec.load import make_spec
from tests.support.runs.building import Build

MARKUP = '<img src="http://127.0.0.1:9/x" onerror="document.title=1">'
SCRIPT = "</style><script>document.title=1</script>"
CITIES = [SCRIPT, r"$\frac{a$ {{ 7*7 }}", "_hidden", "東京 दिल्ली", "bell\a\u202eend", "long" * 300]
SPEC = {
    "sources": [{"path": "data/*.csv"}],
    "split": {"eval": 0.3},
    "label": {"column": "bought", "task": "binary"},
    "features": {"city": "category", "day": "timestamp", "price": {"type": "number", "column": MARKUP}},
    "model": {"type": "linear"},
    "train": {"epochs": 3, "batch_size": 64, "learning_rate": 0.05},
    "report": {"slices": ["city"]},
}


def write_day(folder, day, price_unit=1.0):
    """Write one day's file for `SPEC`: 900 rows with text that a page must escape, and one to reject."""
    rng = np.random.default_rng(day)
    price, city = rng.normal(50, 10, 900).round(2), rng.integers(len(CITIES), size=900)
    spent = 50 - price + 8 * (city == 1) + rng.normal(0, 4, 900)
    (folder / "data").mkdir(exist_ok=True)
    with (folder / "data" / f"day-{day}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([MARKUP, "city", "day", "bought", "spent", "size"])
        for cost, place, amount in zip(price, city, spent, strict=True):
            size = SCRIPT if amount > 5 else "_small" if amount < -5 else "$mid$"
            writer.writerow([cost * price_unit, CITIES[place], f"2024-03-0{day}", amount > 0, amount, size])
        writer.writerow([SCRIPT, "Oslo", f"2024-03-0{day}", True, 0, "_small"])


def reported(folder, spec, until=None, execute=call_by_name):
    """Return the ended `Build`, with its report's path in `page`."""
    run = Build(make_spec({"name": "shop", **spec}, Path(folder)), execute, until)
    summary = run.context.summary
    summary.outcome = "unchanged"
    for stage in run.stages:
        started = time.monotonic()
        try:
            result = run.run_stage(stage)
        except Exception as raised:
            summary.stages[stage] = StageRecord(status="failed", seconds=time.monotonic() - started)
            summary.outcome, summary.error = explain(raised).outcome, str(explain(raised))
            break
        summary.stages[stage] = result.record(time.monotonic() - started)
        summary.outcome = "done" if result.ran else summary.outcome
    run.page = write_report(run.context)
    return run
