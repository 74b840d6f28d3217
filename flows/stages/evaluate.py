"""The evaluate stage: measure the trained model on the held-out rows, and export it."""

from shardmill.reading.jobs import chunks_of
from shardmill.serving.publishing import MODEL
from shardmill.store.records import EvaluationInfo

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
        chunks, computed = chunks_of(context.ingested, "eval"), context.plan.computed
        yield Step([slot], lambda _: context.execute(job, self.spec, slot, *upstream, chunks, computed))

    def finish(self) -> StageResult:
        evaluated, summary = self.context.artifacts["evaluate"], self.context.summary
        info = evaluated.info_as(EvaluationInfo)
        summary.model = str(evaluated.folder / MODEL)
        summary.metrics, summary.test_metrics = info.metrics, info.test_metrics
        headline = headline_among(info.metrics)
        return StageResult(self.ran, f"{headline} {info.metrics[headline]:.4g}")

    def settings(self) -> keys.Inputs:
        return keys.evaluate_settings(self.spec)
