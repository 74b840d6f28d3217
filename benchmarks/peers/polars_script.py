"""Peer: the clicks job as a hand-written Polars script, to plain Arrow files of scaled numbers and ids.

Usage: python polars_script.py FOLDER OUT [csv|parquet], with `polars` installed.
It has no rejects, checks, cache or serving graph, so it shows what the bare arithmetic costs.
"""

import json
import sys
import time
from pathlib import Path

STARTED = time.perf_counter()

import polars as pl

NUMBERS = [f"i{n}" for n in range(13)]
CATEGORIES = [f"c{n}" for n in range(26)]
TOP_K = 100_000


def scan(paths: list[Path]) -> pl.LazyFrame:
    if paths[0].suffix == ".parquet":
        return pl.scan_parquet(paths)
    return pl.scan_csv(paths, schema_overrides=dict.fromkeys(CATEGORIES, pl.String))


def main(folder: Path, out: Path, suffix: str = "parquet") -> None:
    paths, logs = sorted(folder.glob(f"*.{suffix}")), pl.col(NUMBERS).log1p()
    rows = scan(paths)
    means, deviations, *vocabularies = pl.collect_all(
        [rows.select(logs.mean()), rows.select(logs.std(ddof=0))]
        + [rows.group_by(name).len().drop_nulls().top_k(TOP_K, by="len") for name in CATEGORIES],
        engine="streaming",
    )
    scaled = [
        ((pl.col(name).log1p() - means[name][0]) / deviations[name][0]).fill_null(0).cast(pl.Float32)
        for name in NUMBERS
    ]
    ids = [
        (
            pl.col(name).cast(pl.Enum(vocabulary[name]), strict=False).to_physical().cast(pl.Int32) + 2
        ).fill_null(1)
        for name, vocabulary in zip(CATEGORIES, vocabularies)
    ]
    out.mkdir(parents=True, exist_ok=True)
    for path in paths:
        scan([path]).select("label", *scaled, *ids).sink_ipc(
            out / f"{path.stem}.arrow", compression="uncompressed"
        )
    print(json.dumps({"seconds": time.perf_counter() - STARTED}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
