"""Record a finished run in MLflow: its settings, its metrics, its report and where its model is."""

import json
import os
import re
import time

from shardmill.errors import ShardmillError
from shardmill.storage.files import as_path, local_copy

from ..plan.context import Context
from ..plan.recordable import dotted, recordable
from ..report.history import is_remembered

# By default, MLflow's client tries a server that is down for minutes, and calls home.
_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # where the summary's JSON goes
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000


def track(context: Context, address: str) -> None:
    """Make one run in the experiment of the spec's name, unless this one only repeats a result.

    An error never quotes the address.
    """
    if not is_remembered(context):
        return
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        _send(context, address)
    except Exception as error:
        raise ShardmillError(f"its server is down, or has refused it ({type(error).__name__}).") from None


def _send(context: Context, address: str) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, spec, summary = MlflowClient(address), context.spec, context.summary
    known = client.get_experiment_by_name(spec.name)
    experiment = known.experiment_id if known else client.create_experiment(spec.name)
    tags = {
        "outcome": summary.outcome,
        "trial": spec.trial,
        "model": summary.model,
        "published_model": summary.published_model,
    }
    tags = {f"shardmill.{name}": value for name, value in tags.items() if value}
    run = client.create_run(experiment, tags=tags, run_name=spec.trial or context.cache.run_name).info.run_id
    scores = (summary.metrics or {}) | {
        f"test_{name}": each for name, each in (summary.test_metrics or {}).items()
    }
    metrics = [Metric(name, value, int(time.time() * 1000), 0) for name, value in scores.items()]
    params = [
        Param(
            re.sub(r"[^\w.]", "_", key)[:_LONGEST_KEY],
            (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE],
        )
        for key, value in dotted(recordable(spec))
    ]
    client.log_batch(run, metrics, params)
    if summary.report:
        with local_copy(as_path(summary.report)) as report:
            client.log_artifact(run, str(report))
    client.set_terminated(run, "FAILED" if summary.error else "FINISHED")
