"""Measure training's speed, its memory use, and how it mixes sorted rows."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from harness.bench import ENVIRONMENT, GIB, HERE, SHARDMILL, WORK, Row, clicks, rate, run_cold, run_script
from shardmill._flows.workers.worker import tuning_variables

MNIST = Path(os.environ.get("SHARDMILL_TEST_DATA", HERE.parents[1] / "shared/data"), "mnist")
_SORTED_ROWS = 5_000_000


def _write_spec(name: str, text: str) -> Path:
    (WORK / name).mkdir(exist_ok=True)
    (WORK / name / "spec.yaml").write_text(text)
    return WORK / name / "spec.yaml"


def _materialized(spec: Path) -> tuple[Path, str, str]:
    """Write the spec's shards, and return the spec with the folders of its dataset and its transform."""
    summary = run_cold(spec, keep=True)[1]
    return spec, summary["dataset"], summary["transform"]


def _speeds(name: str, inputs: tuple[Path, str, str], steps: int) -> Iterator[Row]:
    """Compare training from shards with one batch in memory, and with Keras's `fit`."""
    rates = run_script("training/rates.py", *inputs, steps, settings=tuning_variables())
    for key, peer, floor in (("memory", "one batch in memory", 0.9), ("fit", "Keras's `fit`", 1)):
        yield Row(
            f"Training {name}",
            rate(rates["shards"]),
            f"{peer} {rate(rates[key])}",
            rates["shards"] / rates[key],
            floor,
        )


def _updates_by_row(inputs: tuple[Path, str, str]) -> Iterator[Row]:
    """Compare updates by row with those of whole tables, and a huge vocabulary with a small one."""
    figures = run_script("training/row_updates.py", *inputs, settings=tuning_variables())
    by_row, whole = figures["rates"]
    yield Row("Training `mlp` on clicks", rate(by_row), f"whole tables {rate(whole)}", by_row / whole, 4)
    by_row, whole = figures["aucs"]
    peer = f"whole tables {whole:.4f}"
    yield Row("…its AUC after an epoch", f"{by_row:.4f}", peer, by_row - whole, -0.002, unit="", digits=4)
    small, huge = figures["vocabularies"]
    yield Row("A step's time with 2M ids", rate(huge), f"2,000 ids {rate(small)}", small / huge, 2, True)


def _mixing(spec: Path) -> Row:
    """Measure how balanced the first batches of sorted rows are, and that an epoch has each row once."""
    data = shardmill.Dataset.open(run_cold(spec, keep=True)[1]["dataset"])
    batches = itertools.islice(data.batches("train", 1024, shuffle=True), 100)
    gap = np.mean([abs(batch["label"].mean() - 0.5) for batch in batches]) * 100
    for epoch in range(2):
        seen = data.batches(
            "train", 2**16, shuffle=True, epochs=epoch + 1, start_step=epoch * data.steps("train", 2**16)
        )
        ids = np.concatenate([batch["id"] for batch in seen])
        assert len(ids) == len(np.unique(ids)) == data.num_rows("train")
    return Row(
        "5M rows sorted by label: first 100 batches' distance from 50/50", "", "", gap, 5, True, " points"
    )


def _memory_over_epochs(spec: Path) -> Row:
    """Compare the trainer's peak memory late in a long run with its peak early on."""
    options = ["--set", "train={epochs: 20, patience: null, batch_size: 8192}", "--set", "model.type=linear"]
    command = [SHARDMILL, "run", spec, "--until", "train", *options]
    process, sizes = psutil.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL), []
    while process.poll() is None:
        # The trainer writes its first checkpoint when the first epoch ends.
        if any(spec.parent.glob(".shardmill/train/*/checkpoints/*")):
            with contextlib.suppress(psutil.NoSuchProcess):
                workers = (each for each in process.children() if "worker_main" in " ".join(each.cmdline()))
                sizes += [each.memory_full_info().pss / GIB for each in workers]
        time.sleep(0.2)
    assert process.returncode == 0
    early, late = max(sizes[: len(sizes) // 4]), max(sizes[-len(sizes) // 4 :])
    return Row(
        "Trainer's memory, last 5 of 20 epochs",
        f"{late:.2f} GiB",
        f"first 5: {early:.2f} GiB",
        late / early,
        1.1,
        True,
    )


def rows() -> Iterator[Row]:
    """Run the training benchmarks, and yield their results."""
    folder = clicks(1_000_000, 4)
    text = (
        (folder / "parquet.yaml")
        .read_text()
        .replace("    split: train\n", "")
        .replace('"*.', f'"{folder}/*.')
    )
    inputs = _materialized(_write_spec("train-clicks", f"{text}model: {{type: mlp}}\n"))
    yield from _updates_by_row(inputs)
    yield from _speeds("`mlp` on clicks", inputs, 40)

    if MNIST.is_dir():
        arrays = {
            "image": str(MNIST / "train-images-idx3-ubyte.gz"),
            "label": str(MNIST / "train-labels-idx1-ubyte.gz"),
        }
        document = {
            "name": "mnist",
            "sources": [{"arrays": arrays}],
            "label": {"column": "label", "task": "multiclass"},
            "features": {"image": {"type": "image", "shape": [28, 28, 1]}},
            "model": {"type": "cnn"},
            "train": {"batch_size": 128},
        }
        yield from _speeds(
            "`cnn` on MNIST", _materialized(_write_spec("train-mnist", json.dumps(document))), 30
        )
    else:
        print(f"MNIST is not in {MNIST}; set SHARDMILL_TEST_DATA.", file=sys.stderr)

    features = "features: {x: number, id: keep}"
    spec = _write_spec(
        "sorted",
        f"name: s\nsources: [{{path: rows.parquet}}]\nlabel: {{column: y, task: binary}}\n{features}",
    )
    ids = np.arange(_SORTED_ROWS)
    table = pa.table({"id": ids, "x": np.random.default_rng(0).random(len(ids)), "y": ids >= len(ids) // 2})
    pq.write_table(table, spec.parent / "rows.parquet")
    yield _mixing(spec)
    yield _memory_over_epochs(spec)
