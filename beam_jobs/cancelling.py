"""End a job that runs on a cluster. Imports are late, because the keeper seldom needs them."""

import contextlib
import json
import time
import urllib.request
from collections.abc import Callable
from typing import Any

_ANSWER_SECONDS = 30
_SUBMISSION_SECONDS = 10
_POLL_SECONDS = 0.5
_FLINK_ENDED = ("FINISHED", "FAILED", "CANCELED")


def cancel_portable_job(endpoint: str, job_id: str) -> None:
    import grpc
    from apache_beam.portability.api import beam_job_api_pb2 as api
    from apache_beam.portability.api import beam_job_api_pb2_grpc
    from apache_beam.runners.portability.portable_runner import TERMINAL_STATES

    service = beam_job_api_pb2_grpc.JobServiceStub(grpc.insecure_channel(endpoint))
    service.Cancel(api.CancelJobRequest(job_id=job_id), timeout=_ANSWER_SECONDS)
    # The server passes the request on in the background, so it must not be stopped at once.
    for event in service.GetStateStream(api.GetJobStateRequest(job_id=job_id), timeout=_ANSWER_SECONDS):
        if event.state in TERMINAL_STATES:
            return


def cancel_flink_job(cancel_in_server: Callable[[], None], master: str, name: str) -> None:
    """Beam's job server only stops waiting for a cancelled job, so Flink is told too."""
    import grpc

    with contextlib.suppress(grpc.RpcError):  # the job outlives its server
        cancel_in_server()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # direct, as Java goes

    def ask(path: str, method: str = "GET") -> Any:
        request = urllib.request.Request(f"{master.rstrip('/')}/jobs/{path}", method=method)
        with opener.open(request, timeout=_ANSWER_SECONDS) as answer:
            return json.load(answer)

    deadline = time.monotonic() + _SUBMISSION_SECONDS  # its jars may still be on their way
    while not (jobs := [job for job in ask("overview")["jobs"] if job["name"] == name]):
        if time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)
    for job in jobs:
        if job["state"] not in _FLINK_ENDED:
            ask(f"{job['jid']}?mode=cancel", "PATCH")


def cancel_dataflow_job(options: Any, job_id: str) -> None:
    from apache_beam.runners.dataflow.internal.apiclient import DataflowApplicationClient

    DataflowApplicationClient(options).modify_job_state(job_id, "JOB_STATE_CANCELLED")
