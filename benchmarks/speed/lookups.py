"""Three trailing aggregates over an event table, against one hand-written DuckDB query.

As a script, `lookups.py ours FOLDER` or `lookups.py query FOLDER` does one side, and prints its seconds.
"""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness.bench import GIB, WORK, Row, run_cold, run_script

DAYS, DAY_MICROSECONDS, ROWS_A_USER = 20, 86_400_000_000, 100
SPEC = """
name: lookups
sources: {path: rows/*.parquet}
split: {eval: 0}
time: at
tables:
  payments: {sources: {path: payments/*.parquet}, key: user, time: at}
features:
  count: {type: number, from: payments, aggregate: count, over: 1d}
  mean: {type: number, from: payments, column: amount, aggregate: mean, over: 7d}
  most: {type: number, from: payments, column: amount, aggregate: max, over: 7d}
"""
# The fastest form that we know. A range join with GROUP BY takes twice as long.
QUERY = """
SELECT count(amount) OVER daily AS count, avg(amount) OVER weekly AS mean, max(amount) OVER weekly AS most
FROM (
  SELECT *, epoch_us("at") AS t
  FROM (FROM '{0}/payments/*.parquet' UNION ALL BY NAME SELECT *, true AS is_row FROM '{0}/rows/*.parquet'))
WINDOW
  daily AS (PARTITION BY "user" ORDER BY t RANGE BETWEEN 86400000000 PRECEDING AND 1 PRECEDING),
  weekly AS (PARTITION BY "user" ORDER BY t RANGE BETWEEN 604800000000 PRECEDING AND 1 PRECEDING)
QUALIFY is_row
"""


def workload(count: int, is_skewed: bool) -> Path:
    """`count` rows and as many payments, in daily files. With skew, one user has a third of each."""
    folder, rng = WORK / f"lookups-{count}{'-skewed' * is_skewed}", np.random.default_rng(0)
    if (folder / "spec.yaml").exists():
        return folder
    for kind in ("rows", "payments"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for day in range(DAYS):
            users = rng.integers(0, count // ROWS_A_USER, size := count // DAYS)
            users[rng.random(size) < is_skewed / 3] = 7
            times = (20_000 + day) * DAY_MICROSECONDS + np.sort(rng.integers(0, DAY_MICROSECONDS, size))
            columns = {"user": users, "at": times.astype("datetime64[us]")}
            amounts = {"amount": rng.lognormal(3, 1, size).round(2)} if kind == "payments" else {}
            pq.write_table(pa.table(columns | amounts), folder / kind / f"{day:02}.parquet")
    (folder / "spec.yaml").write_text(SPEC)
    return folder


def rows(count: str = "20000000") -> Iterator[Row]:
    folder, title = workload(int(count), False), f"{int(count) / 1e6:g}M rows and as many events"
    ours, query = (run_script("speed/lookups.py", side, folder) for side in ("ours", "query"))
    if not np.allclose(ours["totals"], query["totals"], rtol=1e-9):
        raise SystemExit(f"The results differ: {ours['totals']} and {query['totals']}")
    times = f"{ours['seconds']:.1f} s, after {ours['reading']:.1f} s of reading"
    peer = f"one DuckDB query, {query['seconds']:.1f} s"
    yield Row(f"Lookups, {title}", times, peer, ours["seconds"] / query["seconds"], 1.5, True)
    for is_skewed, name in ((False, "…peak memory of the whole run"), (True, "…with a third on one key")):
        run = run_cold(workload(int(count), is_skewed) / "spec.yaml", memory=True)[0]
        peak = run.peak_bytes / GIB
        yield Row(name, f"{peak:.2f} GiB, in {run.seconds:.0f} s", "", peak, 3, True, " GiB")


def _ours(folder: Path) -> dict[str, object]:
    """Run the ingest stage in this process, and time its jobs apart."""
    import shardmill._beam_jobs.lookup  # noqa: F401  (so that no import is timed)
    from shardmill._flows.plan.context import start_context
    from shardmill._flows.stages.ingest import Ingest
    from shardmill._flows.workers.worker import call_by_name
    from shardmill.reading.chunks import read_chunk
    from shardmill.reading.jobs import chunks_of
    from shardmill.spec.load import load_spec

    seconds = {"reading": 0.0, "seconds": 0.0}

    def timed(job: str, *arguments: object) -> None:
        started = time.perf_counter()
        call_by_name(job, *arguments)
        seconds["seconds" if job.endswith("look_up") else "reading"] += time.perf_counter() - started

    shutil.rmtree(folder / ".shardmill", ignore_errors=True)
    Ingest(context := start_context(load_spec(folder / "spec.yaml"), timed)).run()
    totals = sum(_totals(read_chunk(path)) for path in chunks_of(context.ingested, "train"))
    shutil.rmtree(folder / ".shardmill")
    return {**seconds, "totals": list(totals)}


def _query(folder: Path) -> dict[str, object]:
    """Run the query with all cores and no memory limit, from the Parquet files to a Parquet file."""
    import duckdb

    duckdb.execute("SET enable_progress_bar = false")
    started = time.perf_counter()
    duckdb.execute(f"COPY ({QUERY.format(folder)}) TO '{folder}/found.parquet'")
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "totals": list(_totals(pq.read_table(folder / "found.parquet")))}


def _totals(found: pa.Table | pa.RecordBatch) -> np.ndarray:
    columns = (found[name].to_numpy(zero_copy_only=False) for name in ("count", "mean", "most"))
    return np.array([np.nansum(each, dtype=float) for each in columns])


if __name__ == "__main__":
    print(json.dumps({"ours": _ours, "query": _query}[sys.argv[1]](Path(sys.argv[2]))))
