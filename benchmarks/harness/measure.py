"""Time a command, and find the peak summed PSS of all its processes."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    stdout: str


def measure(
    command: Sequence[object],
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    memory: bool = True,
) -> Measurement:
    """Sampling memory takes some CPU, so runs that are timed closely turn it off."""
    os.sync()  # or the command would share the disk with what the one before it wrote or deleted
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=env, stdout=output, stderr=errors)
        while memory and process.poll() is None:
            peak = max(peak, summed_pss(psutil.Process(process.pid)))
            time.sleep(_SAMPLE_SECONDS)
        status = process.wait()
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        return Measurement(seconds, peak, output.read())


def summed_pss(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                total += process.memory_full_info().pss
    return total
