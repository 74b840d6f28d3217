"""What the benchmarks of model quality share: training our default model, and running a peer."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.bench import ENVIRONMENT, HERE, SHARDMILL
from harness.measure import measure

PEERS_PYTHON = HERE.parent / ".venv-peers/bin/python"
SPLITS = ("train", "eval", "test")


@dataclass(frozen=True)
class Trained:
    """A model's test and eval metrics, the wall seconds of its train stage, and the shards it learnt."""

    metrics: dict[str, float]
    eval_metrics: dict[str, float]
    seconds: float
    dataset: str


def train(spec: Path) -> Trained:
    """Train the spec's model afresh, and measure it. The stages before training are kept between runs."""
    command = [SHARDMILL, "run", spec, "--until", "evaluate", "--force", "train", "--json"]
    summary = json.loads(measure(command, env=ENVIRONMENT, memory=False).stdout)
    seconds = summary["stages"]["train"]["seconds"]
    return Trained(summary["test_metrics"], summary["metrics"], seconds, summary["dataset"])


def run_peer(record: Path, script: str, *arguments: object) -> dict[str, Any]:
    """Return what a script prints in the peers' environment, and keep that in the file `record`.

    With SHARDMILL_BENCH_REUSE_PEERS set, an earlier run's record is used instead.
    """
    if not (os.environ.get("SHARDMILL_BENCH_REUSE_PEERS") and record.exists()):
        result = measure([PEERS_PYTHON, HERE / script, *arguments], memory=False)
        record.write_text(result.stdout.splitlines()[-1])
    return json.loads(record.read_text())


def write_spec(folder: Path, document: dict[str, Any]) -> Path:
    """Write a spec into `folder`, and return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pipeline.yaml").write_text(json.dumps(document, indent=1))
    return folder / "pipeline.yaml"


def split_files(folder: Path) -> list[dict[str, str]]:
    """Return the `sources` of a folder that has one CSV file for each split."""
    return [{"path": str(folder / f"{split}.csv"), "split": split} for split in SPLITS]


def public_data(name: str) -> Path | None:
    """Return the folder of a public data set, or say why it is skipped and return None."""
    root = os.environ.get("SHARDMILL_TEST_DATA")
    if root and Path(root, name).is_dir():
        return Path(root, name).absolute()
    print(f"Skipping {name}: set SHARDMILL_TEST_DATA to a folder that holds `{name}/`.", file=sys.stderr)
    return None
