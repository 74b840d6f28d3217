"""A fully cached run against a Prefect server that is already up."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.bench import ENVIRONMENT, SHARDMILL, Row, clicks
from harness.measure import measure

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.servers.prefect_server import serving

_REPEATS = 5


def rows() -> Iterator[Row]:
    """Compare the quickest of several cached runs with the quickest import of Prefect."""
    command = [SHARDMILL, "run", clicks(1_000_000, 4) / "csv.yaml", "--until", "materialize", "--json"]
    with serving(ENVIRONMENT) as environment:
        measure(command, env=environment, memory=False)
        pairs = [
            [
                measure(each, env=environment, memory=False)
                for each in (command, [sys.executable, "-c", "from prefect import flow"])
            ]
            for _ in range(_REPEATS)
        ]
    assert all(json.loads(run.stdout)["outcome"] == "unchanged" for run, _ in pairs)
    ours, imported = (min(pair[side].seconds for pair in pairs) for side in (0, 1))
    yield Row(
        "Fully cached run",
        f"{ours:.2f} s",
        f"importing Prefect {imported:.2f} s",
        ours / imported,
        3,
        at_most=True,
    )
