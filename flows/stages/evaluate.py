"""The evaluate stage: measure the trained model on the held-out rows, and export it."""

from shardmill.reading.jobs import chunks_of
from shardmill.serving.dialect import Dialect, SourceDialect
from shardmill.serving.publishing import MODEL
from shardmill.store.records import EvaluationInfo, IngestInfo, Settled

from ..plan import keys
from ..plan.summary import headline_among
from .stage import Stage, StageResult, Step, Steps


class Evaluate(Stage):
    """Has the trainer score the model and write its SavedModel."""

    name = "evaluate"
    kinds = ("evaluate",)
    done_word, done_headline = "Trained", "A model is trained"

    def steps(self) -> Steps:
        context, job = self.context, "_trainer.evaluate_stage:evaluate"
        upstream = [context.artifacts[kind] for kind in ("analyze", "materialize", "train")]
        slot = self.store.slot("evaluate", keys.evaluate(self.spec, context.artifacts["train"]))
        arguments = (*upstream, chunks_of(context.ingested, "eval"), context.plan.computed)
        yield Step([slot], lambda _: context.execute(job, self.spec, slot, *arguments, self._dialect()))

    def _dialect(self) -> Dialect:
        partitions = self.context.partitions
        sources = {id(each.task.source): each.task.source for each in partitions}.values()
        return Dialect(
            sources=[SourceDialect.of(each.name, each.spec) for each in sources],
            settled=Settled.total([each.whole.info_as(IngestInfo).settled for each in partitions]),
        )

    def finish(self) -> StageResult:
        evaluated, summary = self.context.artifacts["evaluate"], self.context.summary
        info = evaluated.info_as(EvaluationInfo)
        summary.model = str(evaluated.folder / MODEL)
        summary.metrics, summary.test_metrics = info.metrics, info.test_metrics
        summary.threshold, summary.class_metrics = info.threshold, info.class_metrics
        summary.importance = info.importance
        headline = headline_among(info.metrics)
        chosen = f", threshold {info.threshold:.4g}" if self.spec.label and self.spec.label.threshold else ""
        return StageResult(self.ran, f"{headline} {info.metrics[headline]:.4g}{chosen}")

    def settings(self) -> keys.Inputs:
        return keys.evaluate_settings(self.spec)
