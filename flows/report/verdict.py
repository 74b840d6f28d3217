"""Word the top of the page: what happened, which model is live now, and what to do."""

from dataclasses import dataclass
from typing import Literal

from shardmill.serving.publishing import Published
from shardmill.spec.pipeline import STAGES

from ..plan.context import Context
from ..stages.registry import STAGE_CLASSES

# The outcomes in which a stage turned the data or the model down, although nothing broke.
REFUSALS = ("data_refused", "not_published")


@dataclass(frozen=True)
class Verdict:
    """How a run ended, in words for the person who opens its page."""

    tone: Literal["good", "quiet", "held", "bad"]  # settles the colour and the mark
    word: str  # sums the run up, in the page's title and in the list of past runs
    headline: str
    state: str  # where things stand now
    advice: str = ""
    is_live: bool = False  # whether this run published its model


def judge(context: Context) -> Verdict:
    """Return the verdict on a run that has ended."""
    summary, folder = context.summary, Published(context.store).folder()
    live = f"Version {folder.name} is still the published model." if folder else ""
    outcome, stages = summary.outcome, summary.stages
    last = next(reversed(stages), None)
    if summary.rolled_back:
        advice = "Wait for new data, change the spec, or run with --force publish to bring it back."
        return Verdict("quiet", "Rolled back", "This model was rolled back", live, advice)
    if (trial := context.spec.trial) and outcome in ("done", "unchanged"):
        state = f"A trial publishes nothing. {live}"
        return Verdict(
            "good", "Trial", f"The trial {trial} is done", state, "Compare it by `shardmill runs`."
        )
    if outcome == "unchanged":
        state = f"Every stage was cached. The figures below are from the run that made them. {live}"
        return Verdict("quiet", "Unchanged", "Nothing changed", state)
    if outcome == "done" and last == "publish" and stages[last].status == "ran" and folder:
        state = "The new model passed the gate, and is now the one that is served."
        return Verdict("good", "Published", f"Version {folder.name} is published", state, is_live=True)
    if outcome == "done":
        final = STAGE_CLASSES[context.stages[-1]]
        planned = "" if final.name == STAGES[-1] else f"The run went as far as {final.name}, as planned. "
        return Verdict("good", final.done_word, final.done_headline, planned + live)
    if outcome == "not_published":
        advice = (
            "Compare the scores and curves below. Until the data or the spec changes, a run ends the same."
        )
        state = live or "No model is published yet."
        return Verdict("held", "Not published", "The new model did not pass the gate", state, advice)
    if outcome == "data_refused":
        advice = "Mend or remove the data, or do as the message says. Then run again."
        return Verdict("bad", "Data refused", "The data was refused", f"Nothing was trained. {live}", advice)
    if outcome == "bad_spec":
        return Verdict("bad", "Bad spec", "The spec needs a change", live, "Mend the spec, and run again.")
    where = f" in {last}" if last and stages[last].status == "failed" else ""
    if context.stop:
        return Verdict("held", context.stop.capitalize(), f"The run was {context.stop}{where}", live)
    advice = "The log has the details. Finished stages are kept, so the next run carries on from there."
    return Verdict("bad", "Failed", f"The run failed{where}", live, advice)
