"""Train on another machine, through the command in `train.launch`.

The job's description travels through the store. Its progress and errors come back as lines of output.
"""

import collections
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

from shardmill import progress
from shardmill.errors import DataError, ShardmillError, SpecError, TransientError
from shardmill.serving.publishing import Version
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, remove, write_json
from shardmill.store.artifacts import Slot
from shardmill.store.records import Record

from ..plan.context import Context

JOB, PULSE = "job.json", "pulse.json"
JOB_VERSION = 1
PULSE_SECONDS = 2
# Launchers put text of their own around a line, so ours are found by this mark.
_MARK = "\x1eshardmill "
_TOLD_LINES = 5
# A network file system may take this long to show another machine's new file.
_APPEARING_SECONDS = 60
_MESSAGES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*get_args(progress.Event), ShardmillError, SpecError, TransientError, DataError)
}


class RemoteJob(Record):
    """What the training machine is to do: fill the slot of `inputs`, from the published version `start`."""

    version: int
    spec: dict[str, Any]
    inputs: dict[str, Any]
    start: int | None
    trial: str | None = None


def train_elsewhere(context: Context, slot: Slot, start: Version | None) -> None:
    """Describe the job in a folder of the store, and launch it. Removing the folder ends it anywhere."""
    spec, folder = context.spec, context.store.scratch / f"job-{uuid.uuid4().hex}"
    # The job gets the spec with its overrides, and without the keys that can hold a password.
    document = spec.model_dump(
        mode="json",
        by_alias=True,
        exclude_unset=True,
        include={"name", "label", "features", "transform", "dataset", "model", "train", "time", "tables"},
        exclude={"train": {"launch"}, "tables": {"__all__": {"sources"}}},
    )
    document |= {"store": str(context.store.root), "sources": [{"path": "unused"}]}
    for table in document.get("tables", {}).values():
        table["sources"] = document["sources"]
    job = RemoteJob(
        version=JOB_VERSION,
        trial=spec.trial,
        spec=document,
        inputs=slot.inputs,
        start=start.number if start else None,
    )
    try:
        write_json(folder / PULSE, 0)
        write_json(folder / JOB, job.as_json())
        context.execute("_flows.stages.remote_training:launch", spec, slot, folder)
    finally:
        (folder / JOB).unlink(missing_ok=True)
        remove(folder)


def as_word(path: object) -> str:
    """Spell a path with nothing that a shell would act on, because `ssh` hands its arguments to one."""
    return quote(os.fsencode(str(path)), safe="/:")


def tell(message: progress.Event | ShardmillError | None) -> None:
    """Send a message from the launched command back to `launch`. None says that training has finished."""
    fields = message and (
        [str(message)] if isinstance(message, ShardmillError) else [*asdict(message).values()]
    )
    sys.stdout.write(f"{_MARK}{json.dumps([type(message).__name__, fields])}\n")
    sys.stdout.flush()


def launch(spec: Spec, slot: Slot, folder: StorePath) -> None:
    """Run the launcher and wait for the trained model.

    This runs in the flow's worker process, so that the launcher ends with that worker's process group.
    """
    launcher = spec.train.launch or []
    command = [*launcher, "shardmill", "train", as_word(spec.file), "--job", as_word(folder)]
    # A launcher that stays on this machine then finds `shardmill` without an activated environment.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=spec.folder,
            env={**os.environ, "PATH": path},
            text=True,
            errors="backslashreplace",
        )
    except (FileNotFoundError, PermissionError) as error:
        raise SpecError(f"train.launch: cannot run {launcher[0]!r}: {error.strerror}.") from None
    ended = threading.Event()
    threading.Thread(target=_pulse, args=(folder, ended), daemon=True).start()
    try:
        finished, last_lines = _relay(process)
    finally:
        ended.set()
    said = "".join(f"\n  {line}" for line in last_lines)
    if finished:
        deadline = time.monotonic() + _APPEARING_SECONDS
        while not slot.find() and time.monotonic() < deadline:
            time.sleep(1)
    if slot.find():
        return
    if process.returncode:
        raise TransientError(f"train.launch: {launcher[0]!r} ended with status {process.returncode}.{said}")
    raise ShardmillError(
        f"train.launch: {launcher[0]!r} ended without training. It must run the command that follows its "
        f"arguments, pass its output on and wait for it, as `srun` does and `sbatch` does not.{said}"
    )


def _pulse(folder: StorePath, ended: threading.Event) -> None:
    """Keep showing the job that its flow is alive."""
    while not ended.wait(PULSE_SECONDS):
        with contextlib.suppress(OSError, TransientError):  # the job outlasts a few missed ones
            write_json(folder / PULSE, time.time())


def _relay(process: subprocess.Popen[str]) -> tuple[bool, list[str]]:
    """Pass on the launcher's output until it ends. Return whether training finished, and its last lines."""
    assert process.stdout is not None
    last_lines: collections.deque[str] = collections.deque(maxlen=_TOLD_LINES)
    failures, finished = [], False
    for line in process.stdout:
        text, _, told = line.partition(_MARK)
        try:
            kind, fields = json.JSONDecoder().raw_decode(told)[0]
        except ValueError:
            print(text.rstrip(), file=sys.stderr)
            last_lines += filter(None, [text.strip()])
            continue
        if kind not in _MESSAGES:
            finished = True
        elif isinstance(message := _MESSAGES[kind](*fields), ShardmillError):
            failures.append(message)
        else:
            progress.emit(message)
    process.wait()
    if failures:
        # One worker's own fault looks like a lost connection to the others.
        raise min(failures, key=lambda failure: failure.transient)
    return finished, list(last_lines)
