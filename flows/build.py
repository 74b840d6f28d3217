"""The seven stages as plain functions: find each one's artifact in the store, or have it made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from shardmill.errors import DataError, SpecError
from shardmill.features.fitted import transform_folder
from shardmill.files import write_json
from shardmill.fingerprints import Fingerprints, NotHashedYet, Remembered
from shardmill.hooks import hook_file
from shardmill.spec.pipeline import STAGES, Spec, Stage
from shardmill.store import Artifact, Slot, Store
from shardmill.tasks import MaterializeTask

from . import keys
from .cache import Cache
from .display import plural, size
from .planning import IngestPlan, check_columns, planning, stages_to_run
from .publishing import MODEL, Published, check_gate, served_record
from .validation import REJECTS, count_rows, validate


class Executor(Protocol):
    def __call__(self, function: str, *arguments: Any) -> None:
        """Call `module:name`, a module of `shardmill`. By name, so that the caller need not import it."""


@dataclass(frozen=True)
class StageResult:
    ran: bool
    detail: str = ""
    counts: dict[str, int] = field(default_factory=dict)


class Build:
    """One run of a spec. `summary` gathers the keys of the JSON summary as the stages reach them."""

    def __init__(
        self, spec: Spec, execute: Executor, until: Stage | None = None, force: Stage | None = None
    ) -> None:
        self.spec, self.store, self._execute = spec, Store(spec), execute
        self.artifacts: dict[str, Artifact] = {}
        self.summary: dict[str, Any] = {}
        self.stages, self.cache = stages_to_run(spec, until), Cache(spec, self.store)
        if force and force not in self.stages:
            raise SpecError(f"Cannot force {force}: this run ends at {self.stages[-1]}.")
        for hook in filter(None, (spec.transform.preprocessing_fn, spec.model.build)):
            hook_file(spec, hook)
        self._forced = STAGES[STAGES.index(force) :] if force else ()
        self._plan = IngestPlan([], None, {})
        self._ingested: list[Artifact] = []
        self.store.create()

    def run_stage(self, stage: Stage) -> StageResult:
        return getattr(self, f"_{stage}")()

    def expects_new_data(self) -> bool:
        """A cheap guess. Listing a database is not cheap, so it counts as new only the first time."""
        if any(source.database for source in self.spec.sources):
            return self.store.latest("validate") is None
        try:
            with planning(self.spec, self.store, Remembered(self.store.fingerprints)) as plan:
                return "ingest" in self._forced or not all(task.slot.find() for task in plan.tasks)
        except NotHashedYet:
            return True

    def _ensure_one(
        self, stage: Stage, inputs: keys.Inputs, make: Callable[[Slot], None]
    ) -> tuple[Artifact, bool]:
        slot = self.store.slot(stage, inputs)
        (artifact,), made = self.cache.ensure([slot], lambda _: make(slot), stage in self._forced)
        self.artifacts[stage] = artifact
        self.store.set_latest(artifact)
        return artifact, bool(made)

    def _ingest(self) -> StageResult:
        fingerprints, listed = Fingerprints(self.store.fingerprints), False
        try:
            with planning(self.spec, self.store, fingerprints) as self._plan:
                fingerprints.save()
                listed = True
                return self._ingest_planned()
        finally:
            if not listed:  # so that a retry goes on hashing where a time-out struck
                fingerprints.save(listed_all=False)

    def _ingest_planned(self) -> StageResult:
        tasks = {task.slot.key: task for task in self._plan.tasks}

        def make(missing: set[str]) -> None:
            new = [task for key, task in tasks.items() if key in missing]
            check_columns(new, all_new=len(new) == len(tasks))
            self._execute("_beam_jobs.ingest:ingest", self.spec, new)

        slots = [task.slot for task in self._plan.tasks]
        self._ingested, made = self.cache.ensure(slots, make, "ingest" in self._forced)
        partitions = {task.partition.name: task.slot.inputs for task in self._plan.tasks}
        write_json(self.store.partitions, {"partitions": partitions, "readings": self._plan.readings})
        rows = self.summary["rows"] = count_rows(self._ingested)
        return _per_partition(slots, made, f"{rows['read']:,} rows")

    def _validate(self) -> StageResult:
        named = [
            (task.partition.name, each) for task, each in zip(self._plan.tasks, self._ingested, strict=True)
        ]
        inputs = keys.validate(self.spec, named)
        artifact, ran = self._ensure_one("validate", inputs, lambda slot: validate(self.spec, slot, named))
        rows = self.summary["rows"]
        self.summary["rejected"] = str(artifact.folder / REJECTS)
        if refusal := artifact.info["refusal"]:
            raise DataError(
                refusal
                + (f" All rejected rows are in {self.summary['rejected']}" if rows["rejected"] else "")
            )
        return StageResult(
            ran, ", ".join(f"{count:,} {kind}" for kind, count in rows.items() if count and kind != "read")
        )

    def _analyze(self) -> StageResult:
        schema = self._plan.raw_schema
        artifact, ran = self._ensure_one(
            "analyze",
            keys.analyze(self.spec, self._ingested, schema),
            lambda slot: self._execute("_beam_jobs.analyze:analyze", self.spec, slot, self._ingested, schema),
        )
        self.summary["transform"] = str(transform_folder(artifact.folder))
        return StageResult(ran, f"{artifact.info['columns']:,} columns")

    def _materialize(self) -> StageResult:
        analyzed = self.artifacts["analyze"]
        slots = [self.store.slot("shards", keys.shards(self.spec, each, analyzed)) for each in self._ingested]
        tasks = {
            slot.key: MaterializeTask(each, slot) for each, slot in zip(self._ingested, slots, strict=True)
        }

        def make(missing: set[str]) -> None:
            new = [task for key, task in tasks.items() if key in missing]
            self._execute("_beam_jobs.materialize:materialize", self.spec, analyzed, new)

        def assemble(slot: Slot) -> None:
            from .assembly import assemble_dataset

            assemble_dataset(self.spec, slot, analyzed, shards)

        shards, made = self.cache.ensure(slots, make, "materialize" in self._forced)
        self.store.set_latest(shards[0])  # for `status` to compare settings with
        dataset, assembled = self._ensure_one("materialize", keys.materialize(shards), assemble)
        self.summary["dataset"] = str(dataset.folder)
        result = _per_partition(
            slots, made, f"{size(dataset.info['bytes'])} in {plural(dataset.info['shards'], 'shard')}"
        )
        return StageResult(result.ran or assembled, result.detail, result.counts)

    def _train(self) -> StageResult:
        if not (rows := self.summary["rows"])["eval"]:
            raise DataError(
                f"None of the {rows['read']:,} rows is in the eval split, which training needs. "
                "Raise `split.eval`, or stop with `--until materialize`."
            )
        upstream = self.artifacts["analyze"], self.artifacts["materialize"]
        artifact, ran = self._ensure_one(
            "train",
            keys.train(self.spec, upstream[1]),
            lambda slot: self._execute("_trainer.stages:train", self.spec, slot, *upstream),
        )
        info = artifact.info
        self.summary |= {"training": str(artifact.folder), "device": info["device"]}
        early = f", stopped early (best: {info['best_epoch']})" if info["stopped_early"] else ""
        return StageResult(ran, f"{plural(info['epochs'], 'epoch')} on {info['device']}{early}")

    def _evaluate(self) -> StageResult:
        upstream = [self.artifacts[stage] for stage in ("analyze", "materialize", "train")]
        artifact, ran = self._ensure_one(
            "evaluate",
            keys.evaluate(upstream[2]),
            lambda slot: self._execute("_trainer.stages:evaluate", self.spec, slot, *upstream),
        )
        self.summary["model"] = str(artifact.folder / MODEL)
        self.summary |= {
            key: artifact.info[key] for key in ("metrics", "test_metrics") if key in artifact.info
        }
        metrics = artifact.info["metrics"]
        headline = next(name for name in ("auc", "accuracy", "rmse") if name in metrics)
        return StageResult(ran, f"{headline} {metrics[headline]:.4g}")

    def _publish(self) -> StageResult:
        published, evaluated = Published(self.store), self.artifacts["evaluate"]
        check_gate(self.spec, evaluated)
        if ran := "publish" in self._forced or not published.holds(evaluated):
            published.publish(evaluated, served_record(self.spec, self.artifacts["analyze"]))
        folder = published.folder()
        assert folder is not None
        self.summary["published_model"] = str(folder)
        return StageResult(ran, f"version {folder.name}")


def _per_partition(slots: Sequence[Slot], made: set[str], what: str) -> StageResult:
    ran = sum(slot.key in made for slot in slots)
    reused = f", {len(slots) - ran:,} cached" if 0 < ran < len(slots) else ""
    counts = {"partitions_ran": ran, "partitions_cached": len(slots) - ran}
    return StageResult(bool(ran), f"{what} from {plural(len(slots), 'partition')}{reused}", counts)
