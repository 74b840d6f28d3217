"""The publish stage: compare the new model with the live one, apply the gate, and make the model live."""

import platform
from functools import partial
from importlib import metadata
from typing import Any

from shardmill import progress
from shardmill.errors import GateError, ShardmillError
from shardmill.hooks import user_code
from shardmill.hooks.loading import hook_file
from shardmill.serving.publishing import MODEL, Blocked, Compared, Published, Version, VersionRecord
from shardmill.storage.files import hash_file, read_json
from shardmill.store.records import EvaluationInfo, TrainInfo
from shardmill.wording import plural

from ..plan import keys
from ..plan.context import Context
from ..plan.recordable import recordable
from .comparison import known_comparison, score_both
from .gate import check_gate
from .stage import Stage, StageResult, Step, Steps

_LIBRARIES = ("tensorflow", "keras", "tensorflow-transform", "tfx-bsl", "apache-beam", "pyarrow", "numpy")


class Publish(Stage):
    """Publishes the model as a new version, unless it is live already, fails the gate or was rolled back."""

    name = "publish"
    kinds = ("compare",)
    done_word, done_headline = "Done", "Done, with no new model to publish"

    def steps(self) -> Steps:
        self._published, self._model = (
            Published(self.store),
            keys.model(self.context.artifacts["train"], self.spec.label),
        )
        if not self.context.is_forecast:
            self._published.heal()
            self._mend()
        # Where another model is live, and this one may replace it.
        self._rival: Version | None = None
        if (live := self._published.live) is None:
            return
        self.context.summary.published_model = str(live.folder)
        if live.holds_back(self._model) and not self.is_forced:
            self.context.summary.rolled_back = True
        elif live.model != self._model:
            self._rival = live
            if not self._published.damage():
                slot = self.store.slot("compare", keys.compare(self._model, live.model))
                score = partial(score_both, self.context, live)
                yield Step([slot], score, explain=lambda _: self.reasons_when_cached())

    def _mend(self) -> None:
        """Copy a damaged live model again, if it is not this run's and a rollback has left a whole copy."""
        published, self._mended = self._published, False
        live, damage = published.live, published.damage()
        if live and damage and live.model != self._model and (copy := published.whole_copy(live.model)):
            text = f"{damage[0]}, so version {copy.number} is copied again."
            progress.emit(progress.Note(text, warning=True))
            published.publish(copy.folder, live.record)
            self._mended = True

    def _comparison(self) -> Compared | Blocked | None:
        """Return how the model fares against its rival, if it has one and that is known yet."""
        if (rival := self._rival) is None:
            return None
        if damage := self._published.damage():
            return Blocked(version=rival.number, model=rival.model, obstacle=f"it is damaged: {damage[0]}")
        return known_comparison(self.store, self._model, rival)

    def finish(self) -> StageResult:
        context, published, live = self.context, self._published, self._published.live
        if live and context.summary.rolled_back:
            return self._hold_back(live)
        evaluated = context.artifacts["evaluate"]
        info, comparison = evaluated.info_as(EvaluationInfo), self._comparison()
        self._warn_if_partial(comparison)
        is_live = live is not None and self._rival is None
        # A model that is live already keeps the record of how it got there.
        recorded = live.record.comparison if live and is_live else comparison
        if live and is_live and self.is_forced:  # it now takes its own place
            own: dict[str, Any] = {
                "metrics": info.metrics,
                "published_metrics": info.metrics,
                "loss_by_chance": 0,
            }
            recorded = Compared(version=live.number, model=live.model, rows=context.rows.eval, **own)
        self._summarize(recorded)
        check_gate(self.spec, info, comparison)
        if live and is_live and not self.is_forced and not published.damage():
            return StageResult(False, f"version {live.number}")

        record = VersionRecord(
            model=self._model,
            evaluated=evaluated.digest,
            previous=(live.record.previous if is_live else live.number) if live else None,
            started_from=context.artifacts["train"].info_as(TrainInfo).started_from,
            **info.model_dump(include={"metrics", "test_metrics"}, exclude_unset=True),
            comparison=recorded,
            withdrawn=[each for each in live.record.withdrawn if each != self._model] if live else [],
        )
        version = published.publish(evaluated.folder / MODEL, with_provenance(record, context))
        context.summary.published_model = str(version.folder)
        return StageResult(True, f"version {version.number}")

    def _warn_if_partial(self, comparison: Compared | Blocked | None) -> None:
        if isinstance(comparison, Blocked):
            version, why = comparison.version, comparison.obstacle
            text = f"The model cannot be compared with version {version}, because {why}."
            progress.emit(progress.Note(text, warning=True))
        elif comparison and (lost := self.context.rows.eval - comparison.rows) > 0:
            unread = plural(lost, "eval row")
            text = f"Version {comparison.version} cannot read {unread}, so both are scored on the rest."
            progress.emit(progress.Note(text, warning=True))

    def _summarize(self, comparison: Compared | Blocked | None) -> None:
        if isinstance(comparison, Compared):
            self.context.summary.published_metrics = comparison.published_metrics

    def _hold_back(self, live: Version) -> StageResult:
        """End without publishing, because a rollback has withdrawn this very model."""
        if damage := self._published.damage():
            self.context.summary.rolled_back = None
            raise ShardmillError(
                f"The live model is damaged ({damage[0]}), and this run's was rolled back. Choose another "
                "with `shardmill rollback --to N`, or publish this one with `--force publish`."
            )
        self._summarize(known_comparison(self.store, self._model, live))
        stays = f"version {live.number} stays live"
        text = f"This model was rolled back, so {stays}. `--force publish` overrides that."
        progress.emit(progress.Note(text, warning=True))
        return StageResult(self._mended, f"rolled back; {stays}")

    def reasons_when_cached(self) -> list[str]:
        if self.context.summary.rolled_back:
            return self._published.damage()
        try:
            info = self.context.artifacts["evaluate"].info_as(EvaluationInfo)
            check_gate(self.spec, info, self._comparison())
        except GateError:
            return ["the model fails the gate"]
        is_live = self._published.live and self._rival is None
        return self._published.damage() if is_live else ["this model is not published"]


def with_provenance(record: VersionRecord, context: Context) -> VersionRecord:
    """Add the data, spec, code and libraries of this run to a version's record, without any secret."""
    spec = context.spec
    hooks = filter(None, (spec.transform.preprocessing_fn, spec.model.build))
    files = {hook.rpartition(":")[0]: hash_file(hook_file(spec, hook)) for hook in hooks}
    libraries = {"python": platform.python_version(), **{each: metadata.version(each) for each in _LIBRARIES}}
    for stage in ("analyze", "train"):
        used = read_json(context.artifacts[stage].folder / user_code.RECORD) or {}
        # A model travels, and the hash of a file that holds a weak password would give that away.
        hashes = used.get("files", {})
        files |= {name: each if name.endswith(".py") else None for name, each in hashes.items()}
        libraries |= used.get("packages", {})
    provenance = {
        "run": context.cache.run_name,
        "inputs": [
            {"partition": name, "fingerprint": task.partition.fingerprint}
            for name, task in [
                *((each.name, each.task) for each in context.partitions),
                *context.plan.table_tasks.items(),
            ]
        ],
        "rows": context.rows,
        "spec": recordable(spec),
        "code": {"shardmill": metadata.version("shardmill"), "files": files},
        "libraries": libraries,
        **({"folder": str(spec.folder)} if spec.tables else {}),
    }
    return record.model_copy(update=provenance)
