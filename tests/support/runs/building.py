"""Run a spec's real stages in this process, without Prefect."""

from pathlib import Path

from shardmill._flows.plan.context import start_context
from shardmill._flows.run import status as forecasting
from shardmill._flows.stages.registry import STAGE_CLASSES
from shardmill._flows.workers.worker import call_by_name
from shardmill.spec.load import make_spec


class Build:
    """A run whose stages a test starts one by one. It has its context's attributes, and `summary` as JSON."""

    def __init__(self, spec, execute, until=None, force=None):
        self.context = start_context(spec, execute, until, force)

    def __getattr__(self, name):
        return getattr(vars(self)["context"], name)

    @property
    def summary(self):
        return self.context.summary.as_json()

    def run_stage(self, stage):
        return STAGE_CLASSES[stage](self.context).run()


def build(folder, spec, until="materialize", force=None, execute=call_by_name):
    """Return the finished `Build`, with each stage's result in `results`."""
    run = Build(make_spec({"name": "test", **spec}, Path(folder)), execute, until, force)
    run.results = {stage: run.run_stage(stage) for stage in run.stages}
    return run


def status(spec):
    """Return what `shardmill status --json` would print."""
    return forecasting.status(spec).as_json()
