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
from typing import Any

from .hiding import hide

_STOP_SECONDS = 20
_CANCEL_SECONDS = 30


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


def cancel_portable_job(endpoint: str, job_id: str) -> None:
    import grpc
    from apache_beam.portability.api import beam_job_api_pb2 as api
    from apache_beam.portability.api import beam_job_api_pb2_grpc
    from apache_beam.runners.portability.portable_runner import TERMINAL_STATES

    service = beam_job_api_pb2_grpc.JobServiceStub(grpc.insecure_channel(endpoint))
    service.Cancel(api.CancelJobRequest(job_id=job_id), timeout=_CANCEL_SECONDS)
    # The server passes the request on in the background, so it must not be stopped at once.
    for event in service.GetStateStream(api.GetJobStateRequest(job_id=job_id), timeout=_CANCEL_SECONDS):
        if event.state in TERMINAL_STATES:
            return


def cancel_dataflow_job(options: Any, job_id: str) -> None:
    from apache_beam.runners.dataflow.internal.apiclient import DataflowApplicationClient

    DataflowApplicationClient(options).modify_job_state(job_id, "JOB_STATE_CANCELLED")


def _watch(server: subprocess.Popen[bytes], folder: str, secrets: Collection[str]) -> None:
    assert server.stdout is not None
    for line in server.stdout:
        with contextlib.suppress(OSError):  # whoever read the log may be gone
            os.write(2, hide(line.decode(errors="replace"), secrets).encode())
    server.wait()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    (command, folder, secrets), server = pickle.load(sys.stdin.buffer), None
    if command:
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=folder
        )
        threading.Thread(target=_watch, args=(server, folder, secrets), daemon=True).start()
    last = pickle.dumps(None)
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                last = pickle.load(sys.stdin.buffer)
        if cancel := pickle.loads(last):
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
