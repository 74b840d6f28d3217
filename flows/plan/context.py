"""What a run's stages share: the spec, the store, and what the stages before have made."""

import importlib.util
from collections.abc import Callable
from typing import Literal

from shardmill.encoders.pretrained import find_encoders
from shardmill.errors import SpecError, needs_extra
from shardmill.hooks.loading import hook_file
from shardmill.reading.jobs import Ingested
from shardmill.spec.pipeline import STAGES, Spec, StageName
from shardmill.store.artifacts import Artifact, Store
from shardmill.store.records import RowCounts

from .cache import Cache
from .ingest_plan import IngestPlan
from .summary import RunSummary

# Calls `module:name` with the other arguments, usually in a child process. The module is one of
# `shardmill`'s, and is named so that the caller need not import it.
Executor = Callable[..., None]


Stop = Literal["interrupted", "cancelled", "pruned"]


class Context:
    """The state that the stages of one run pass along.

    `force` names the first stage to redo even if it is cached. A context without an executor is a forecast:
    its stages only say what they would do, and write nothing.
    """

    def __init__(self, spec: Spec, execute: Executor | None = None, force: StageName | None = None) -> None:
        self.spec, self.store, self._execute = spec, Store(spec), execute
        self.cache = Cache(spec, self.store)
        self.forced = STAGES[STAGES.index(force) :] if force else ()
        self.stages: tuple[StageName, ...] = ()
        self.plan = IngestPlan([], None, {})
        self.partitions: list[Ingested] = []
        self.artifacts: dict[str, Artifact] = {}  # by their kind
        self.summary = RunSummary()
        self.overridden: list[str] = []  # the keys that were set for this run alone
        self.stop: Stop | None = None  # how the run was ended, if that was on purpose

    @property
    def is_forecast(self) -> bool:
        return self._execute is None

    @property
    def is_build(self) -> bool:
        """Whether the run may change what later builds look at, which a forecast and a trial may not."""
        return not self.is_forecast and self.spec.trial is None

    @property
    def rows(self) -> RowCounts:
        """Where the build's rows went, which is known once `ingest` has finished."""
        assert self.summary.rows is not None
        return self.summary.rows

    @property
    def ingested(self) -> list[Artifact]:
        """The rows that this build takes of each partition."""
        return [each.used for each in self.partitions]

    def execute(self, function: str, *arguments: object) -> None:
        """Have the executor call `module:name`."""
        assert self._execute is not None
        self._execute(function, *arguments)


def start_context(
    spec: Spec, execute: Executor, until: StageName | None = None, force: StageName | None = None
) -> Context:
    """Return the context of a whole run, after refusing what is sure to stop it and creating its store."""
    context = Context(spec, execute, force)
    context.stages = stages_to_run(spec, until)
    if force and spec.trial:
        raise SpecError("A trial cannot force a stage, because builds share its results.")
    if force and force not in context.stages:
        raise SpecError(f"Cannot force {force}: this run ends at {context.stages[-1]}.")
    for hook in filter(None, (spec.transform.preprocessing_fn, spec.model.build)):
        hook_file(spec, hook)
    if spec.tracking.mlflow and not importlib.util.find_spec("mlflow"):
        raise needs_extra("tracking.mlflow", "mlflow")
    if "analyze" in context.stages:
        find_encoders(spec)
    context.store.create()
    return context


def stages_to_run(spec: Spec, until: StageName | None = None) -> tuple[StageName, ...]:
    """Return the stages up to `until`. By default, a spec that cannot train a model ends at its shards."""
    asked, splits, lack = until or spec.until, {source.split for source in spec.sources}, None
    if not spec.label:
        lack = "the spec has no label. Add `label`"
    elif "eval" not in splits and not (None in splits and spec.split.eval):
        lack = "no rows go to the eval split. Give a source `split: eval`, or set `split.eval`"
    stages = STAGES[: STAGES.index(asked or ("materialize" if lack else "publish")) + 1]
    if spec.trial and until == "publish":
        raise SpecError("A trial never publishes. Leave out `--until publish`, or else `--trial`.")
    if spec.trial:
        stages = stages[: STAGES.index("publish")]
    if lack and "train" in stages:
        raise SpecError(f"Cannot run until {asked}: {lack}, or stop at materialize.")
    return stages
