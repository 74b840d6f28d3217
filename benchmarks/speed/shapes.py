"""Awkward shapes, each at a quarter and at full size. Four times the job should cost four times,
give or take a tenth for noise.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from harness.bench import GIB, WORK, Row, run_cold

Features = dict[str, Any]


def _table(columns: int, rows: int, seed: int) -> tuple[pa.Table, Features]:
    rng, tokens = np.random.default_rng(seed), pa.array([f"t{n}" for n in range(1000)])
    numbers = {f"n{n}": rng.integers(0, 1000, rows) for n in range(columns // 2)}
    categories = {f"c{n}": tokens.take(rng.zipf(1.3, rows) % 1000) for n in range(columns // 2)}
    features = {**dict.fromkeys(numbers, "number"), **dict.fromkeys(categories, "category")}
    return pa.table({**numbers, **categories}), features


def _wide(folder: Path, columns: int) -> Features:
    table, features = _table(columns, 50_000, 0)
    pq.write_table(table, folder / "part.parquet", row_group_size=10_000)
    return features


def _many_files(folder: Path, files: int) -> Features:
    table, features = _table(6, 100 * files, 0)
    for number in range(files):
        pyarrow.csv.write_csv(table.slice(100 * number, 100), folder / f"part-{number:05}.csv")
    return features


def _big_rows(folder: Path, rows: int) -> Features:
    rng, width = np.random.default_rng(0), 2**18
    with pq.ParquetWriter(
        folder / "part.parquet", pa.schema({"x": pa.list_(pa.float32())}), use_dictionary=False
    ) as writer:
        for _ in range(rows // 25):
            values = rng.random(25 * width, np.float32)
            writer.write_table(
                pa.table({"x": pa.ListArray.from_arrays(np.arange(26, dtype=np.int32) * width, values)})
            )
    return {"x": {"type": "number_list", "shape": [width]}}


def _many_tokens(folder: Path, tokens: int) -> Features:
    ids = np.random.default_rng(0).permutation(np.append(np.arange(tokens), np.arange(tokens // 10)))
    pq.write_table(pa.table({"user": pa.array(ids + 10**11).cast(pa.string())}), folder / "part.parquet")
    return {"user": {"type": "category", "top_k": 100_000}}


SHAPES: dict[str, tuple[Callable[[Path, int], Features], int]] = {
    "1,000 columns, 50,000 rows": (_wide, 1000),
    "10,000 CSV files of 100 rows": (_many_files, 10_000),
    "1,000 rows of 1 MiB": (_big_rows, 1000),
    "A category with 20M distinct values": (_many_tokens, 20_000_000),
}


def spec_for(write: Callable[[Path, int], Features], size: int) -> Path:
    spec = WORK / f"shape{write.__name__}-{size}" / "spec.yaml"
    if not spec.exists():
        spec.parent.mkdir(parents=True, exist_ok=True)
        features = write(spec.parent, size)
        spec.write_text(
            json.dumps(
                {"name": "shape", "sources": [{"path": "part*", "split": "train"}], "features": features}
            )
        )
    return spec


def rows() -> Iterator[Row]:
    for name, (write, size) in SHAPES.items():
        (small, early), (large, late) = (
            run_cold(spec_for(write, each), memory=True) for each in (size // 4, size)
        )
        # Time in the stages, because start-up would flatter the ratio.
        quarter, whole = (
            sum(stage["seconds"] for stage in each["stages"].values()) for each in (early, late)
        )
        ours, peer = (
            f"{seconds:.1f} s, {run.peak_bytes / GIB:.2f} GiB"
            for seconds, run in ((whole, large), (quarter, small))
        )
        yield Row(name, ours, f"a quarter: {peer}", whole / quarter, 4.4, at_most=True)
