"""Run the `shardmill` command as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

SHARDMILL = str(Path(sys.executable).with_name("shardmill"))

SPEC = """\
name: shop
sources:
  - path: data/*.csv
split: {eval: 0.2}
label: {column: bought, task: binary}
features:
  price: number
  city: category
train: {epochs: 2, batch_size: 64}
"""


def write_part(path, seed, rows=600):
    rng = np.random.default_rng(seed)
    price, city = rng.normal(50, 10, rows).round(2), rng.choice(["Oslo", "Lima", "Pune"], rows)
    bought = (50 - price + 10 * (city == "Lima") + rng.normal(0, 3, rows)) > 0
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"price": price, "city": city, "bought": np.where(bought, "yes", "no")})
    pyarrow.csv.write_csv(table, path)


def make_project(folder, parts=2, spec=SPEC):
    for part in range(parts):
        write_part(folder / "data" / f"part-{part:02}.csv", part)
    (folder / "pipeline.yaml").write_text(spec)
    return folder


def shardmill(folder, *arguments, env=None, program=SHARDMILL):
    return subprocess.run(
        [program, *map(str, arguments)],
        cwd=folder,
        env=env or os.environ,
        capture_output=True,
        text=True,
        timeout=600,
    )


def run_spec(folder, *arguments, **options):
    """The finished process, with its JSON summary as `summary`."""
    done = shardmill(folder, "run", "pipeline.yaml", "--json", *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    done.summary = json.loads(done.stdout)
    done.statuses = {stage: record["status"] for stage, record in done.summary["stages"].items()}
    return done
