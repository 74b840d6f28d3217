"""Run heavy stages in a child process, so that a time-out really ends them and their memory is returned.

A stage's function is called by name, as "module:function", so that the parent never imports its libraries.
The module's name is relative to the package `shardmill`.
"""

import importlib
import importlib.util
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from shardmill import progress
from shardmill.errors import ShardmillError, SpecError, TransientError
from shardmill.spec.training import TrainSpec
from shardmill.storage.objects.lease import check_leases

from .processes import Child
from .threads import stop_if_abandoned

BEAM = "_beam_jobs"
_POLL_SECONDS = 0.2
_TUNING = {
    "TF_ENABLE_ONEDNN_OPTS": "1",  # off by default on AMD processors, where it doubles a convolution's speed
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages: large buffers cost far fewer page faults
}


@dataclass(frozen=True)
class Needs:
    """What a module needs of the process that it runs in."""

    variables: Mapping[str, str] = field(default_factory=dict)
    follows_train_backend: bool = False  # if not, Keras runs on TensorFlow, which exports and serves models
    # A "module:function" to call once the first module is imported. It is given the thread that will import
    # the others, and the first module's jobs may then start before that has ended.
    preparation: str = ""


# A module has its own entry's needs, or else its package's, or else none.
NEEDS = {
    # Beam workers leave the GPU alone, and take their parallelism from Beam.
    # tf.Transform asks for the legacy Keras, but only after TensorFlow has spent seconds importing the other.
    BEAM: Needs(
        {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1", "TF_USE_LEGACY_KERAS": "1"},
        preparation=f"{BEAM}.runner.forks:start_forks",
    ),
    "_trainer.train_stage": Needs(follows_train_backend=True),
}


def _needs_of(module: str) -> Needs:
    return NEEDS.get(module) or NEEDS.get(module.partition(".")[0], Needs())


def tuning_variables() -> dict[str, str]:
    """Return the variables that speed a child up, except those that the user has set."""
    return {name: value for name, value in _TUNING.items() if name not in os.environ}


def environment_for(module: str, train: TrainSpec) -> dict[str, str]:
    """Return the variables that a child needs in order to run this module. The user cannot override them."""
    needs = _needs_of(module)
    backend = train.backend if needs.follows_train_backend else "tensorflow"
    if backend == "jax" and not importlib.util.find_spec("jax"):
        raise SpecError("train.backend: jax is not installed. Install Shardmill with its `jax` extra.")
    without_gpu = {"CUDA_VISIBLE_DEVICES": ""} if train.device == "cpu" else {}
    return {"KERAS_BACKEND": backend, **needs.variables, **without_gpu}


class Worker:
    """Calls functions in a child process, and emits their progress and raises their errors here.

    Imports take seconds, so a child is kept for as long as the calls need the same environment: one serves
    all the Beam stages, and another the trainer's. The child's output goes to `log`.
    """

    def __init__(self, log: IO[str] = sys.stderr, train: TrainSpec | None = None) -> None:
        self.log, self._train = log, train or TrainSpec()
        self.check: Callable[[], None] = lambda: None  # called often while waiting; raises to end the stage
        self._child: Child | None = None
        self._environment: dict[str, str] = {}

    def start(self, modules: Sequence[str]) -> None:
        """Start a child that imports `modules`, without waiting for it, unless a suitable one is running.

        The modules must all have the same `Needs`.
        """
        environment = environment_for(modules[0], self._train)
        if self._child and self._environment == environment:
            return
        self.stop()
        self._connection, theirs = multiprocessing.Pipe()
        variables = tuning_variables() | environment
        arguments = [_needs_of(modules[0]).preparation, *modules]
        with theirs:
            self._child = Child(f"{__package__}.worker_main", theirs.fileno(), self.log, variables, arguments)
        self._environment = environment

    def stop(self) -> int | None:
        """Kill the child and all that it started. Return its exit status, or None if there was no child."""
        child, self._child = self._child, None
        if child is None:
            return None
        with self._connection:
            return child.end()

    def __call__(self, function: str, *arguments: Any) -> None:
        """Call "module:function" in the child and wait for it. If the call fails, the child is stopped."""
        stop_if_abandoned()
        self.start([function.split(":")[0]])
        child, told = self._child, set[progress.Note]()
        try:
            self._connection.send((function, arguments))
            while (message := self._receive()) is not None:
                if isinstance(message, ShardmillError):
                    raise message
                if message not in told:
                    progress.emit(message)
                if isinstance(message, progress.Note) and message.once:
                    told.add(message)
        except (EOFError, ConnectionError):
            raise _died(self.stop()) from None
        except BaseException:
            if self._child is child:  # an attempt that was left behind must not stop the next one's
                self.stop()
            raise

    def _receive(self) -> Any:
        """Wait for the child's next message: a progress event, an error, or None once the call is done."""
        while True:
            stop_if_abandoned()
            assert self._child is not None
            self.check()
            check_leases()
            if self._connection.poll(_POLL_SECONDS):
                return self._connection.recv()
            # A process that the user's code forked may hold the pipe open.
            if self._child.process.poll() is not None:
                raise EOFError


def timed_out() -> TransientError:
    """Return the error for a stage that ran past its time limit."""
    return TransientError("The stage ran past its `timeout` and was ended.")


def _died(status: int | None) -> TransientError:
    if status == -signal.SIGKILL:
        return TransientError("The worker process was killed. If memory ran out, lower `memory` in the spec.")
    return TransientError(f"The worker process died with status {status}.")


def call_by_name(function: str, *arguments: Any) -> None:
    """Import and call "module:function" in this process."""
    module, name = function.split(":")
    getattr(importlib.import_module(f"shardmill.{module}"), name)(*arguments)
