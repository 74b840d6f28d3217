"""The program behind the `shardmill` command, which imports as little as it can."""

import sys
from contextlib import nullcontext

from ..automation.entry import spare_server


def start() -> int:
    """Run the command. For `run`, Prefect's server starts loading first, because it takes the longest."""
    with spare_server() if sys.argv[1:2] == ["run"] else nullcontext():
        from .main import main

        return main()
