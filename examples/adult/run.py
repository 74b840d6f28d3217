"""Usage: python run.py FOLDER, where FOLDER holds UCI's adult.data and adult.test."""

import sys
from pathlib import Path

import shardmill

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1]).absolute()
    paths = {"sources.0.path": str(folder / "adult.data"), "sources.1.path": str(folder / "adult.test")}
    try:
        shardmill.run(Path(__file__).with_name("pipeline.yaml"), overrides=paths)
    except shardmill.ShardmillError:
        sys.exit(1)  # the run has said why
