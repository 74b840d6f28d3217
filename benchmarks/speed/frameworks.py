"""Preprocessing and reading, beside stock tf.Transform and Ray Data."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from harness.bench import ENVIRONMENT, HERE, WORK, Row, clicks, rate, run_cold, run_script
from harness.measure import measure

MILLION = 1_000_000
LARGE = 5 * MILLION
STOCK_SMALL = 200_000  # stock tf.Transform would take half an hour, and most of the memory, at LARGE
RAY_PYTHON = HERE.parent / ".venv-ray/bin/python"


def _ours(rows: int, suffix: str, keep: bool = False) -> tuple[float, Path]:
    result, summary = run_cold(clicks(rows, 4) / f"{suffix}.yaml", keep=keep)
    return result.seconds, Path(summary["dataset"])


def _ray(rows: int) -> dict[str, float]:
    """Ray looks for a cluster network, so it is given loopback alone."""
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    shutil.rmtree(WORK / "ray", ignore_errors=True)
    script = [RAY_PYTHON, HERE / "peers/ray_data.py", clicks(rows, 4), WORK / "ray"]
    command = [*isolated, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *script]
    lines = measure(command, env=ENVIRONMENT, memory=False).stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith('{"seconds"')))


def _stock(rows: int) -> dict[str, float]:
    shutil.rmtree(WORK / "stock", ignore_errors=True)
    return run_script("peers/stock_tft.py", clicks(rows, 4), WORK / "stock")


def _bytes(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def rows() -> Iterator[Row]:
    stock_small, stock = _stock(STOCK_SMALL), _stock(MILLION)
    whole = _ours(MILLION, "csv")[0]
    yield Row(
        "1M rows from CSV, whole run",
        f"{whole:.1f} s",
        f"stock {stock['seconds']:.0f} s",
        stock["seconds"] / whole,
        7,
    )

    ours = (_ours(LARGE, "csv")[0] - whole) / (LARGE / MILLION - 1)
    theirs = (stock["seconds"] - stock_small["seconds"]) / (1 - STOCK_SMALL / MILLION)
    yield Row("Marginal time, CSV", f"{ours:.2f} s", f"stock {theirs:.0f} s", theirs / ours, 30)

    ray_small, ray = _ray(MILLION), _ray(LARGE)
    small, (large, dataset) = _ours(MILLION, "parquet")[0], _ours(LARGE, "parquet", keep=True)
    ours = (large - small) / (LARGE / MILLION - 1)
    theirs = (ray["seconds"] - ray_small["seconds"]) / (LARGE / MILLION - 1)
    yield Row("Marginal time, Parquet", f"{ours:.2f} s", f"Ray {theirs:.2f} s", theirs / ours, 1)

    read, ray_rate, stock_rate = (
        run_script("speed/read_rates.py", dataset),
        max(ray["read_rows_per_s"], ray_small["read_rows_per_s"]),
        stock["read_rows_per_s"],
    )
    for reader, peer, theirs, floor in (
        ("input_fn", "`parse_example`", stock_rate, 12),
        ("input_fn", "Ray", ray_rate, 3),
        ("Dataset.batches", "Ray", ray_rate, 3),
    ):
        yield Row(
            f"`{reader}`, shuffled",
            rate(read[reader]),
            f"{peer} {rate(theirs)}",
            read[reader] / theirs,
            floor,
        )

    ours, theirs = _bytes(dataset, "train/*") / LARGE, _bytes(WORK / "stock", "train*") / MILLION
    yield Row("Shard bytes a row", f"{ours:.0f}", f"stock {theirs:.0f}", theirs / ours, 4)
