"""Start child processes that each lead their own process group, and that never outlive their parent."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

# Several libraries call home unless told not to.
QUIET_ENVIRONMENT = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Collect no garbage during the block, and afterwards pass over all that it has made.

    Large imports make millions of objects and no garbage. Use this only in a process that is Shardmill's own.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_seldom() -> None:
    """Collect garbage far less often than by default, in a process that is Shardmill's own."""
    gc.set_threshold(50_000, 20, 20)


def keep_libraries_quiet() -> None:
    """Tell libraries not to call home, unless the user has said otherwise.

    Call this before Prefect is imported, which is when it reads its settings.
    """
    for name, value in QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


class Child:
    """A process that runs `module` as its main program, which must call `die_with_parent`.

    It inherits the open file `fd`, whose number is its first argument, and writes all its output to `log`.
    `environment` is added to this process's own.
    """

    def __init__(
        self, module: str, fd: int, log: IO[str], environment: Mapping[str, str], arguments: Sequence[str]
    ) -> None:
        self._is_ended = False
        self.process = subprocess.Popen(
            # -P keeps the working folder off the import path, where a user's files could shadow a library.
            [sys.executable, "-P", "-u", "-m", module, str(fd), *arguments],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[fd],
            env={**os.environ, **QUIET_ENVIRONMENT, **environment},
            start_new_session=True,
        )

    def end(self, grace_seconds: float = 0) -> int:
        """Kill the child's whole process group, and return the child's exit status.

        With `grace_seconds`, the child is first asked to stop, and has that long to do so.
        """
        if self._is_ended:  # its number may be another process's by now
            return self.process.returncode
        if grace_seconds:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()  # closes its standard input, and waits
        self._is_ended = True
        return self.process.returncode


def die_with_parent() -> None:
    """In a `Child`, arrange for the whole process group to be killed when the parent is gone.

    The parent holds the other end of standard input, which closes however the parent ends.
    """
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # other code that reads standard input must not block

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
