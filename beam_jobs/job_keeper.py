"""A process that runs Beam's job server, and cancels the cluster's job when the stage's process is gone.

A stage is ended by killing its whole process group, so nothing in that group can tidy up. The keeper is in a
session of its own, and learns of the end when its standard input closes.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import IO, Any

from .hiding import hide

_STOP_SECONDS = 20


class Keeper:
    """`command` starts a job server, unless it is empty. `folder` is removed at the end."""

    def __init__(self, command: Sequence[str], folder: str, secrets: Collection[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self._tell((command, folder, secrets))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def on_end(self, cancel: Callable[[], None] | None) -> None:
        self._tell(pickle.dumps(cancel))

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()

    def _tell(self, message: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # its server died, which the job will tell of
            pickle.dump(message, self._process.stdin)


def _relay_output(server: subprocess.Popen[bytes], secrets: Collection[str], over: threading.Event) -> None:
    assert server.stdout is not None
    for line in server.stdout:
        with contextlib.suppress(OSError):  # whoever read the log may be gone
            os.write(2, hide(line.decode(errors="replace"), secrets).encode())
    over.set()


def _take_orders(orders: IO[bytes], latest: list[bytes], over: threading.Event) -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            latest[0] = pickle.load(orders)
    over.set()


def main() -> None:
    """Waits for the end of the stage's process or of the job server."""
    orders = os.fdopen(0, "rb")  # Python would wait at exit for a thread that reads `sys.stdin`
    (command, folder, secrets), server = pickle.load(orders), None
    latest, over = [pickle.dumps(None)], threading.Event()
    if command:
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=folder
        )
        threading.Thread(target=_relay_output, args=(server, secrets, over), daemon=True).start()
    threading.Thread(target=_take_orders, args=(orders, latest, over), daemon=True).start()
    try:
        over.wait()
        if cancel := pickle.loads(latest[0]):
            cancel()
    except Exception as error:
        print(
            hide(f"The cluster did not confirm that its job is cancelled: {error}", secrets), file=sys.stderr
        )
    finally:
        if server:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
