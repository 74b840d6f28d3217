"""What the benchmarks share: their data, how Shardmill is run, and the rows of the table."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.measure import Measurement, measure

HERE = Path(__file__).absolute().parents[1]
WORK = Path(os.environ.get("SHARDMILL_BENCH_DIR", HERE.parent / ".bench")).absolute()
SHARDMILL = Path(sys.executable).with_name("shardmill")
GIB = 2**30
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")},
    "PREFECT_HOME": str(WORK / "prefect"),
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "PYTHONPATH": str(HERE),  # for the scripts in its folders
}


@dataclass(frozen=True)
class Install:
    """A copy of Shardmill: its command, and the variables under which Python finds it."""

    program: Path
    variables: dict[str, str]


CURRENT = Install(SHARDMILL, {})


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str
    peer: str
    value: float
    floor: float | None
    at_most: bool = False
    unit: str = "×"
    digits: int = 2

    @property
    def met(self) -> bool:
        if self.floor is None:
            return True
        return self.value <= self.floor if self.at_most else self.value >= self.floor

    def __str__(self) -> str:
        floor = "" if self.floor is None else f"{'≤' if self.at_most else '≥'} {self.floor:g}{self.unit}"
        cells = (
            self.measure,
            self.ours,
            self.peer,
            f"{self.value:.{self.digits}f}{self.unit}",
            floor,
            floor and ("yes" if self.met else "NO"),
        )
        return f"| {' | '.join(cells)} |"


def clicks(rows: int, files: int) -> Path:
    """The workload's folder, written on first use."""
    folder = WORK / f"clicks-{rows}-{files}"
    if not (folder / "parquet.yaml").exists():
        subprocess.run(
            [sys.executable, HERE / "workloads/clicks.py", str(rows), str(files), folder], check=True
        )
    return folder


def run_cold(
    spec: Path, *options: str, memory: bool = False, keep: bool = False, install: Install = CURRENT
) -> tuple[Measurement, dict[str, Any]]:
    """The whole command on an empty store, Prefect's temporary server included."""
    store = spec.parent / ".shardmill"
    shutil.rmtree(store, ignore_errors=True)
    command = [install.program, "run", spec, "--until", "materialize", "--json", *options]
    result = measure(command, env=ENVIRONMENT | install.variables, memory=memory)
    if not keep:
        shutil.rmtree(store)
    return result, json.loads(result.stdout)


def run_script(name: str, *arguments: object, settings: dict[str, str] | None = None) -> dict[str, Any]:
    """A script of the benchmarks that prints JSON last, in a process of its own."""
    result = measure(
        [sys.executable, "-P", HERE / name, *arguments], env=ENVIRONMENT | (settings or {}), memory=False
    )
    return json.loads(result.stdout.splitlines()[-1])


def rate(rows_per_second: float) -> str:
    return f"{rows_per_second / 1000:,.1f}k rows/s"
