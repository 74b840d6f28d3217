"""Run a search: the spec as it is, then the tries, and last a comparison of the best with the first."""

import io
import statistics
from collections.abc import Callable, Mapping
from typing import IO, Any

from ruamel.yaml import YAML

from shardmill import progress
from shardmill.errors import ShardmillError, SpecError
from shardmill.labels.tally import STANDARD_ERRORS
from shardmill.reading.jobs import chunks_of
from shardmill.serving.publishing import MODEL
from shardmill.spec.load import load_spec
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import hash_json, remove
from shardmill.storage.locks import holding
from shardmill.store.artifacts import Slot, Store
from shardmill.store.records import Comparison

from ..automation import entry
from ..plan.context import stages_to_run
from ..run.display import Display
from ..run.log_file import open_log
from ..run.run import Run, Stopped
from ..workers.processes import keep_libraries_quiet
from ..workers.worker import Worker
from .search import Attempt, Search, Try
from .space import Space

_AS_IT_IS = "tune-start"  # the trial of the spec's own settings
_START_AGAIN = "Its losses cannot be compared with the earlier ones, so run `tune` again to start a new one."


class Pruned(Stopped):
    """A trial was ended because it was far behind the others."""

    how = "pruned"


def tune(path: str, overrides: Mapping[str, Any], count: int, display: Display) -> str:
    """Search until there have been `count` tries, and return the best settings as YAML."""
    space = Space(spec := load_spec(path, overrides))
    if count < 1:
        raise SpecError("--trials must be at least 1.")
    stages_to_run(spec, "evaluate")
    # The type is named, since `hidden` or `dropout` would otherwise turn the default model into an `mlp`.
    fixed = {} if spec.model.build else {"model.type": spec.model_type}
    # A try would continue a live model that has seen these rows, and get the credit for its longer training.
    cold = {"train.warm_start": False} if spec.train.warm_start else {}
    for settings in space.extremes():
        load_spec(path, {**overrides, **fixed, **settings})
    (store := Store(spec.as_trial(_AS_IT_IS))).create()
    if spec.train.class_weight:
        text = "Trials are ranked by the eval loss without `train.class_weight`, which they are trained with."
        display.show(progress.Note(text, warning=True))
    keep_libraries_quiet()
    from ..automation.prefect_setup import logging_to, prefect_server

    datasets: set[str] = set()

    def run_trial(name: str, settings: Mapping[str, Any], attempt: Attempt | None = None) -> Run:
        if load_spec(path, overrides) != spec:
            raise ShardmillError(f"The spec has changed during the search. {_START_AGAIN}")
        this = Run(Display(is_quiet=True))
        this.on_epoch = _pruning(attempt) if attempt else None
        display.begin(name)
        try:
            entry.conduct(this, path, "evaluate", None, {**overrides, **cold, **settings}, name)
        except ShardmillError as error:
            if attempt is None or not _is_of_the_settings(error):
                error.summary = None  # so that the command shows it, which the quiet trial has not
                raise
        if this.summary.dataset:
            datasets.add(this.summary.dataset)
        if len(datasets) > 1:
            raise ShardmillError(f"The data has changed during the search. {_START_AGAIN}")
        return this

    with (
        holding(store.home / "tune.lock", f"Another search of {spec.name} is in progress.", wait=False),
        open_log(store, "tune") as log,
        logging_to(log),
        prefect_server(log),
    ):
        first = run_trial(_AS_IT_IS, {})
        display.show(progress.Note(f"As the spec is, the eval loss is {_loss(first):.5g}."))
        name = f"tune-{hash_json([first.context.artifacts['train'].folder.name, repr(space.choices)])[:6]}"
        search = Search(store.home / f"{name}.json", space)
        while (number := len(search.tries) + 1) <= count:
            settings = space.settings((attempt := search.begin()).drawn)
            run = run_trial(f"{name}-{number}", fixed | settings, attempt)
            search.end(_ended(attempt, run))
            tried = ", ".join(f"{key}={value}" for key, value in settings.items())
            result = str(run.failure) if run.failure else f"The eval loss is {_loss(run):.5g}."
            display.show(progress.Note(f"{number} of {count}: {tried}. {result}"))
        if all(each.state == "fail" for each in search.tries):
            raise ShardmillError("Every trial has failed. Mend what they said, or narrow `tune`.")
        if (best := search.best) is None or (search.tries[best].loss or 0) >= _loss(first):
            display.finish("No trial has a lower eval loss than the spec as it is.")
            return ""
        settings = fixed | space.settings(search.tries[best].drawn)
        run = run_trial(f"{name}-{best + 1}", settings)
        display.begin("comparing")
        display.finish(f"The best is trial {name}-{best + 1}. {_verdict(run, first, len(search.tries), log)}")
    return _as_yaml(load_spec(path, {**overrides, **settings}))


def _is_of_the_settings(error: ShardmillError) -> bool:
    """Tell whether an error counts against a try. Any other ends the search, which makes the try again."""
    if isinstance(error, Stopped):
        return isinstance(error, Pruned)
    return error.outcome in ("failed", "bad_spec") and not error.transient


def _pruning(attempt: Attempt) -> Callable[[progress.Epoch], None]:
    def watch(epoch: progress.Epoch) -> None:
        if attempt.is_hopeless(epoch.number, epoch.loss):
            raise Pruned(f"It was pruned after epoch {epoch.number}.")

    return watch


def _loss(run: Run) -> float:
    assert run.summary.metrics is not None
    return run.summary.metrics["loss"]


def _ended(attempt: Attempt, run: Run) -> Try:
    if run.failure is None:
        return Try(drawn=attempt.drawn, state="complete", loss=_loss(run), losses=attempt.losses)
    is_pruned = isinstance(run.failure, Pruned)
    return Try(drawn=attempt.drawn, state="pruned" if is_pruned else "fail", loss=None, losses=attempt.losses)


def _verdict(best: Run, first: Run, tries: int, log: IO[str]) -> str:
    """Say whether the gain is more than chance. The test rows judge it if there are any, since none chose.

    On the eval rows, the best of many tries looks better than it is, so the margin grows with their number.
    """
    context, normal = best.context, statistics.NormalDist()
    split = "test" if context.rows.test else "eval"
    slot, worker = Slot(context.store.scratch, "compare", {}), Worker(log, context.spec.train)
    models = (each.context.artifacts["evaluate"].folder / MODEL for each in (best, first))
    rows = chunks_of(context.ingested, split), getattr(context.rows, split)
    try:
        worker("_trainer.compare_stage:compare", slot, context.artifacts["analyze"], *models, {}, *rows)
        compared = slot.find()
    finally:
        worker.stop()
        remove(context.store.scratch)
    assert compared is not None
    comparison = compared.info_as(Comparison)
    ours, theirs = comparison.metrics["loss"], comparison.published_metrics["loss"]
    widening = (
        1 if split == "test" else normal.inv_cdf(normal.cdf(-STANDARD_ERRORS) / tries) / -STANDARD_ERRORS
    )
    margin = widening * comparison.loss_by_chance
    judged = "The gain is more than chance" if theirs - ours > margin else "That may be chance"
    return (
        f"Its {split} loss is {ours:.5g}, against {theirs:.5g}. {judged}, which explains up to {margin:.2g}."
    )


def _as_yaml(spec: Spec) -> str:
    """Return the spec's `model` and `train`, to take the place of those in its file."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = None
    hidden = {"train": {"launch"}}  # it may hold a password
    yaml.dump(
        spec.model_dump(mode="json", include={"model", "train"}, exclude=hidden, exclude_unset=True), text
    )
    return text.getvalue()
