"""This process's place among the training workers that `TF_CONFIG` lists."""

import json
import os

from shardmill.errors import SpecError


def is_chief() -> bool:
    """The `chief` task if there is one, and else worker 0. A process without a cluster is its own chief."""
    return _place()[0]


def worker_count() -> int:
    return _place()[1]


def _place() -> tuple[bool, int]:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not (cluster := config.get("cluster")):
            return True, 1
        kind, index = config["task"]["type"], int(config["task"]["index"])
        if not 0 <= index < len(cluster[kind]):
            raise KeyError(index)
        count = sum(map(len, cluster.values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SpecError(
            "TF_CONFIG must be JSON with a `cluster` and this process's `task` in it, as in "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None
    if others := sorted(cluster.keys() - {"chief", "worker"}):
        raise SpecError(f"TF_CONFIG may list only `chief` and `worker` tasks, not {others[0]!r}.")
    return index == 0 and kind == ("chief" if "chief" in cluster else "worker"), count
