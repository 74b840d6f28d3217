"""The analyze stage: fit the transform on the train rows, or keep the one that an earlier build fitted."""

from shardmill import progress
from shardmill.features.fitted import transform_folder
from shardmill.spec.pipeline import StageName
from shardmill.store.artifacts import Artifact, Slot
from shardmill.store.records import TransformInfo

from ..plan import keys
from ..plan.baseline import Baseline
from ..plan.cache import apart_from_builds
from .stage import Stage, StageResult, Step, Steps


class Analyze(Stage):
    """Has Beam and tf.Transform fit the transform, as often as `transform.refit` says."""

    name = "analyze"
    kinds = ("analyze",)
    done_word, done_headline = "Analyzed", "The transform is fitted"

    def steps(self) -> Steps:
        context, schema = self.context, self.context.plan.raw_schema
        slot, why_refit = Baseline(context).analyze_slot(self.is_forced)
        slot = apart_from_builds(self.spec, slot)
        if why_refit and not context.is_forecast:
            progress.emit(progress.Note(f"The transform is fitted again: {why_refit}."))

        def explain(slots: list[Slot]) -> list[str]:
            return self.why_empty(slots) + ([f"it is fitted again: {why_refit}"] if why_refit else [])

        job = "_beam_jobs.analyze:analyze"
        yield Step([slot], lambda _: context.execute(job, self.spec, slot, context.ingested, schema), explain)

    def finish(self) -> StageResult:
        analyzed = self.context.artifacts["analyze"]
        self.context.summary.transform = str(transform_folder(analyzed.folder))
        is_kept = analyzed.inputs["data"] != keys.digests(self.context.ingested)
        columns = analyzed.info_as(TransformInfo).columns
        return StageResult(self.ran, f"{columns:,} columns{', as fitted on earlier data' * is_kept}")

    def settings(self) -> keys.Inputs:
        return keys.analyze_settings(self.spec, self.context.plan.raw_schema)

    def reasons_after(self, blocker: StageName) -> list[str]:
        """Under `refit: never`, the transform is known to be kept whatever the new data turns out to be."""
        may_keep = self.spec.transform.refit == "never" and not self.changed_settings()
        if may_keep and isinstance(Baseline(self.context).kept_transform(), Artifact):
            return []
        return super().reasons_after(blocker)
