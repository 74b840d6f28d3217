"""Count the workers that share a job: Beam's on this machine, and the trainers that `TF_CONFIG` lists.

These counts set only how much runs at once. None of them may change a result.
"""

import json
import os
from pathlib import Path

import psutil

from shardmill.errors import SpecError
from shardmill.limits import MIB
from shardmill.spec.pipeline import Spec

# Peak sizes, measured on the clicks benchmark.
_RESIDENT_BYTES = 1280 * MIB  # with Prefect, Beam and TensorFlow loaded
_WORKER_BYTES = 384 * MIB  # more for each piece that is being worked on
# A container's limit, in versions 2 and 1 of Linux's control groups.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def core_count() -> int:
    """Return how many cores this process may use, which a container's quota may lower."""
    from joblib import cpu_count  # slow to import, and absent from a JAX install

    return cpu_count()


def beam_worker_count(spec: Spec) -> int:
    """Return how many of Beam's workers to run on this machine: as many as are wanted and fit in memory.

    With a cluster, `runner.workers` counts the cluster's workers, so this machine wants one for each core.
    """
    wanted = core_count() if spec.runner.workers == "auto" or spec.runner.is_cluster else spec.runner.workers
    memory = _usable_memory() if spec.memory == "auto" else spec.memory
    return max(1, min(wanted, (memory - _RESIDENT_BYTES) // _WORKER_BYTES))


def _usable_memory() -> int:
    """Return the bytes of memory that the machine has, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _MEMORY_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def is_chief() -> bool:
    """Say whether this process leads the training workers.

    The chief is the `chief` task if there is one, and else worker 0. A process without a cluster is its own
    chief.
    """
    return _place()[0]


def training_worker_count() -> int:
    """Return how many processes train together, the chief included. It is 1 without a cluster."""
    return _place()[1]


def _place() -> tuple[bool, int]:
    """Read from `TF_CONFIG` whether this process is the chief, and how many workers there are."""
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
