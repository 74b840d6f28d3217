"""Help a run that a Prefect deployment started: find its overrides and its names, and skip missed runs.

Such a run has a process of its own, and knows only the flow's parameters and its environment.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import coolname.data
from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, State

from shardmill.errors import ShardmillError
from shardmill.spec.load import load_spec
from shardmill.spec.pipeline import Spec

# The variable through which `shardmill schedule` informs its runs. Prefect would store parameters, and an
# override may be a secret.
_HANDED_DOWN = "SHARDMILL_SERVED"


@dataclass(frozen=True)
class Identity:
    """A spec's name, and the notification block to tell if its run fails."""

    name: str
    notify: str | None


@dataclass(frozen=True)
class _Served(Identity):
    """What `shardmill schedule` knew of a spec when it began to serve it."""

    overrides: dict[str, Any]


def hand_down(path: Path, spec: Spec, overrides: dict[str, Any]) -> None:
    """Leave the spec's identity and the command's overrides for the runs that this process will start."""
    served = _Served(spec.name, spec.schedule.notify, overrides)
    os.environ[_HANDED_DOWN] = json.dumps({str(path): asdict(served)})


def _served(path: str) -> _Served:
    """Return what was handed down for this spec. If nothing was, the spec is known by its file's name."""
    found = json.loads(os.environ.get(_HANDED_DOWN, "{}")).get(path)
    return _Served(**found) if found else _Served(Path(path).name, None, {})


def all_overrides(path: str, given: dict[str, Any] | None) -> dict[str, Any]:
    """Return the overrides of `shardmill schedule` followed by those `given` to the run. Later ones win."""
    given = given or {}
    return {key: value for key, value in _served(path).overrides.items() if key not in given} | given


def identify(parameters: dict[str, Any]) -> Identity:
    """Return the identity of the spec that a flow run with these parameters is for.

    This works even if the spec cannot be loaded, which is just when someone has to be told. It tries the
    spec without the run's own overrides next, and then falls back on what was handed down.
    """
    path = str(parameters.get("spec"))
    for given in (parameters.get("overrides"), None):
        with suppress(ShardmillError):
            spec = load_spec(path, all_overrides(path, given if isinstance(given, dict) else None))
            return Identity(spec.name, spec.schedule.notify)
    return _served(path)


def is_made_up(name: str) -> bool:
    """Tell whether a run's name is like those that Prefect invents, such as `brave-otter`."""
    lists: dict[str, Any] = coolname.data.config
    words = {word for each in lists.values() for word in each.get("words", ())}
    return "-" in name and set(name.split("-")) <= words


def skip_missed(this: FlowRun) -> int:
    """Cancel the deployment's other scheduled runs that are due, and return how many there were.

    This run reads all the data that they would. A run that someone started by hand skips none.
    """
    if not (this.auto_scheduled and this.deployment_id):
        return 0
    scheduled, past = {"type": {"any_": ["SCHEDULED"]}}, {"before_": datetime.now(UTC)}
    due = FlowRunFilter.model_validate({"state": scheduled, "expected_start_time": past})
    deployment = DeploymentFilter.model_validate({"id": {"any_": [this.deployment_id]}})
    with get_client(sync_client=True) as client:
        waiting = client.read_flow_runs(flow_run_filter=due, deployment_filter=deployment)
        missed = [run for run in waiting if run.auto_scheduled and run.parameters == this.parameters]
        for run in missed:
            state: State = Cancelled(name="Skipped", message="Missed, and made up for by one later run.")
            client.set_flow_run_state(run.id, state)
    return len(missed)
