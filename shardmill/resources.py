"""How much may run at once. Nothing here may change a result."""

import math
import os
from pathlib import Path

import psutil

from shardmill.limits import MIB
from shardmill.spec.pipeline import Spec

# Peak sizes on the clicks benchmark: Prefect, Beam and TensorFlow loaded; one piece being worked on.
_RESIDENT_BYTES = 1280 * MIB
_WORKER_BYTES = 384 * MIB
_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(*names: str) -> list[int]:
    words = [
        word for name in names if (_CGROUP / name).exists() for word in (_CGROUP / name).read_text().split()
    ]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def memory_bytes(spec: Spec) -> int:
    if spec.memory != "auto":
        return spec.memory
    return min(
        [psutil.virtual_memory().total, *_cgroup_numbers("memory.max", "memory/memory.limit_in_bytes")]
    )


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(usable, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else usable


def worker_count(spec: Spec) -> int:
    """On this machine. With a cluster, `runner.workers` counts the cluster's."""
    wanted = cores() if spec.runner.workers == "auto" or spec.runner.is_cluster else spec.runner.workers
    return max(1, min(wanted, (memory_bytes(spec) - _RESIDENT_BYTES) // _WORKER_BYTES))
