"""This process's place among the training workers that `TF_CONFIG` lists."""

import json
import os

from shardmill.errors import SpecError


def is_chief() -> bool:
    """The `chief` task if there is one, and else worker 0. A process without a cluster is its own chief."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not (cluster := config.get("cluster")):
            return True
        kind, index = config["task"]["type"], int(config["task"]["index"])
        if not 0 <= index < len(cluster[kind]):
            raise KeyError(index)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SpecError(
            "TF_CONFIG must be JSON with a `cluster` and this process's `task` in it, as in "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None
    return index == 0 and kind == ("chief" if "chief" in cluster else "worker")
