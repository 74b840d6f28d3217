"""Peak memory of all Shardmill's processes while a large PostgreSQL table becomes shards."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from harness.measure import measure

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.servers.postgres_server import find_binaries, running_server

LIMIT_BYTES = 3 * 2**30
ROWS_PER_GB = 1_711_000  # 14 rows fill a block of 8 KiB

TABLE = """
    CREATE UNLOGGED TABLE events AS
    SELECT n::int8 AS id, timestamptz '2024-01-01Z' + n * interval '1 second' AS seen,
           (random() * 500)::numeric(8, 2) AS price, 'city ' || n % 1000 AS city, random() < 0.3 AS bought,
           array_fill(random()::float4, ARRAY[32]) AS history, repeat(md5(n::text), 11) AS remark
    FROM generate_series(1, {rows}) n"""
SPEC = """\
name: events
sources: [{database: "${DATABASE_URL}", table: events}]
label: {column: bought, task: binary}
features:
  id: keep
  seen: timestamp
  price: number
  city: category
  history: {type: number_list, shape: [32]}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3.0)
    rows = int(parser.parse_args().gigabytes * ROWS_PER_GB)
    if not (binaries := find_binaries()):
        raise SystemExit("No PostgreSQL server is installed. On Debian, install `postgresql`.")
    with running_server(binaries) as server, tempfile.TemporaryDirectory() as name:
        server.execute(TABLE.format(rows=rows))
        ((table_bytes,),) = server.rows("SELECT pg_table_size('events')")
        Path(name, "pipeline.yaml").write_text(SPEC)
        shardmill = Path(sys.executable).with_name("shardmill")
        run = measure(
            [shardmill, "run", "pipeline.yaml", "--until", "materialize", "--json"],
            cwd=Path(name),
            env={**os.environ, "DATABASE_URL": server.url, "PREFECT_HOME": str(Path(name, "prefect"))},
        )
    summary = json.loads(run.stdout)
    print(f"table: {table_bytes / 1e9:.2f} GB, {summary['rows']['read']:,} rows read")
    print(f"time: {run.seconds:.0f} s, of which ingest {summary['stages']['ingest']['seconds']:.0f} s")
    print(f"peak memory: {run.peak_bytes / 2**30:.2f} GiB")
    if summary["rows"]["read"] != rows or run.peak_bytes > LIMIT_BYTES:
        raise SystemExit(f"Expected {rows:,} rows within {LIMIT_BYTES / 2**30:.0f} GiB.")


if __name__ == "__main__":
    main()
