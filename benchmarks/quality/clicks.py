"""The default model on the click log: its AUC beside LightGBM's, and its memory at two sizes."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import pyarrow.csv

from harness.bench import ENVIRONMENT, GIB, SHARDMILL, WORK, Row
from harness.measure import measure
from harness.models import SPLITS, run_peer, split_files, train, write_spec
from workloads.clicks import CATEGORIES, CHUNK_ROWS, NUMBERS, TOP_K, make_chunk

_TENTHS = (8, 1, 1)  # of the rows, in each of the splits
_GROWTH = 4


def workload(rows: int) -> Path:
    """Return the spec of so many rows in all, which are written on first use as a file for each split."""
    folder = WORK / f"clicks-split-{rows}"
    if (folder / "pipeline.yaml").exists():
        return folder / "pipeline.yaml"
    folder.mkdir(parents=True, exist_ok=True)
    schema, unquoted = make_chunk(1000, (0, 0)).schema, pyarrow.csv.WriteOptions(quoting_style="none")
    for part, (split, tenths) in enumerate(zip(SPLITS, _TENTHS, strict=True)):
        count = rows * tenths // 10
        with pyarrow.csv.CSVWriter(folder / f"{split}.csv", schema, write_options=unquoted) as file:
            for start in range(0, count, CHUNK_ROWS):
                file.write_table(make_chunk(min(CHUNK_ROWS, count - start), (part, start)))
    features = {name: {"type": "number", "log": True} for name in NUMBERS}
    features |= {name: {"type": "category", "top_k": TOP_K} for name in CATEGORIES}
    label = {"column": "label", "task": "binary"}
    return write_spec(
        folder, {"name": "clicks", "sources": split_files(Path()), "label": label, "features": features}
    )


def _peak_gib(spec: Path) -> float:
    """Return the peak memory of the train stage alone, over one epoch."""
    measure([SHARDMILL, "run", spec, "--until", "materialize"], env=ENVIRONMENT, memory=False)
    shutil.rmtree(spec.parent / ".shardmill/train", ignore_errors=True)
    return measure([SHARDMILL, "train", spec, "--set", "train.epochs=1"], env=ENVIRONMENT).peak_bytes / GIB


def auc_rows(count: str = "5_000_000") -> Iterator[Row]:
    """Yield by how much our test AUC is above LightGBM's, on `count` rows."""
    spec = workload(int(count))
    ours = train(spec)
    peer = run_peer(spec.with_name("peers.json"), "peers/trees.py", spec.parent, "LightGBM")["LightGBM"]
    yield Row(
        f"{int(count):,} clicks, AUC",
        f"{ours.metrics['auc']:.4f} in {ours.seconds:.0f} s",
        f"LightGBM {peer['auc']:.4f} in {peer['seconds']:.0f} s",
        ours.metrics["auc"] - peer["auc"],
        0,
        unit="",
        digits=4,
    )


def memory_rows(count: str = "5_000_000") -> Iterator[Row]:
    """Yield the train stage's peak memory on four times `count` rows, by itself and against `count` rows."""
    few, many = int(count), _GROWTH * int(count)
    small, large = _peak_gib(workload(few)), _peak_gib(workload(many))
    yield Row(f"Train stage's peak memory, {many:,} clicks", f"{large:.2f} GiB", "", large, 4, True, " GiB")
    yield Row(f"…against {few:,}", f"{large:.2f} GiB", f"{small:.2f} GiB", large / small, 1.25, True)
