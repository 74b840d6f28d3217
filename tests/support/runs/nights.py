"""Rows with a feature of every type, a run that may be refused, and an exported model's raw answers."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from shardmill._flows.workers.worker import call_by_name
from shardmill.errors import GateError
from shardmill.spec.load import make_spec
from tests.support.runs.building import Build
from tests.support.waiting import listening

CITIES = ("Oslo", "Lima", "Pune", "Graz")
FEATURES = {
    "price": "number",
    "city": "category",
    "when": "timestamp",
    "remark": "text",
    "tags": "category_list",
    "history": "number_list",
    "grid": {"type": "number_list", "shape": [2, 2]},
    "photo": {"type": "image", "shape": [2, 2, 3]},
}


def make_rows(count, seed, cities=CITIES, words=("Good", "bad", "猫", "so-so"), level=50, day=0, longest=3):
    """Return rows that have a column for each of `FEATURES`, and the labels `amount` and `band`.

    Cities and words are given from the commonest to the rarest.
    """
    random, rows = np.random.default_rng(seed), []

    def skewed(values, size=None):
        odds = 1 / np.arange(1, len(values) + 1)
        return np.array(random.choice(values, size, p=odds / odds.sum())).tolist()

    for _ in range(count):
        price, city, file = random.normal(level, level / 5), skewed(cities), io.BytesIO()
        Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8)).save(file, "PNG")
        amount = price + 15 * (city == "Lima") + random.normal(0, 4)
        rows.append(
            {
                "price": price,
                "city": city,
                "when": 1_700_000_000 + 86_400 * day + int(random.integers(86_400)),
                "remark": ", ".join(skewed(words, random.integers(longest + 1))),
                "tags": skewed(cities, random.integers(longest + 1)),
                "history": random.normal(level, level / 9, random.integers(longest + 1)).tolist(),
                "grid": random.normal(level, level / 3, 4).tolist(),
                "photo": file.getvalue(),
                "share": random.uniform(1, 5),
                "amount": amount,
                "band": ("low", "middle", "high", "extreme")[np.digitize(amount, [48, 58, 100])],
            }
        )
    return rows


def write_rows(path, rows):
    """Write what `make_rows` made as a Parquet file."""
    table = pa.Table.from_pylist(rows)
    times = table["when"].cast(pa.timestamp("s"))
    pq.write_table(table.drop_columns("when").append_column("when", times), path)


def night(folder, spec, force=None):
    """Run all stages in this process, and return the run.

    It gains the `notes` that were emitted, the gate's `refusal`, the stages that `ran` and the jobs' `calls`.
    """
    calls = []

    def execute(function, *arguments):
        calls.append(function.partition(":")[2])
        call_by_name(function, *arguments)

    run = Build(make_spec({"name": "test", **spec}, Path(folder)), execute, None, force)
    run.calls, run.ran, run.refusal = calls, [], None
    with listening() as notes:
        try:
            run.ran.extend(stage for stage in run.stages if run.run_stage(stage).ran)
        except GateError as error:
            run.refusal = str(error)
    run.notes = "\n".join(notes)
    return run


def answers(model, rows):
    """Return what a client of the SavedModel gets for the rows."""
    import tensorflow as tf  # here, because most users of this module do without it

    loaded, request = tf.saved_model.load(str(model)), {}
    serve = loaded.signatures["serving_default"]
    for name, spec in serve.structured_input_signature[1].items():
        cells = [row[name.removesuffix("_lengths")] for row in rows]
        if isinstance(cells[0], list):
            is_lengths = name.endswith("_lengths")
            cells = list(map(len, cells)) if is_lengths else [value for cell in cells for value in cell]
        request[name] = tf.constant(cells, spec.dtype)
    return {name: each.numpy() for name, each in serve(**request).items()}
