"""The steps that turn partitions into typed rows. The gate and `predict` take some of them too."""

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from shardmill.checks.validation import too_many_rejects
from shardmill.errors import DataError
from shardmill.reading.jobs import CutTask, IngestedTable, IngestTask, LookupTask
from shardmill.store.artifacts import Artifact, Slot
from shardmill.tables.reach import Horizon, moments_in

from ..plan import keys
from ..plan.context import Context
from ..plan.ingest_plan import TablePlan, check_columns
from .stage import Step

Explain = Callable[[list[Slot]], list[str]]
Result = TypeVar("Result")


def reading_step(context: Context, tasks: Sequence[IngestTask], blame_spec: bool = False) -> Step:
    """Return the step that makes the partitions' typed copies.

    With `blame_spec`, a column that the new partitions lack is the spec's fault even if others are cached.
    """
    by_key = {task.slot.key: task for task in tasks}

    def read(slots: list[Slot]) -> None:
        new = [by_key[slot.key] for slot in slots]
        check_columns(new, all_new=blame_spec or len(new) == len(by_key))
        context.execute("_beam_jobs.ingest:ingest", context.spec, new)

    return Step([task.slot for task in tasks], read, is_repeatable=True, is_latest=False)


def table_steps(
    context: Context, plans: Sequence[TablePlan], explain: Explain | None = None
) -> Generator[Step, None, list[IngestedTable]]:
    """Yield the steps that read the tables and check their keys, and return the tables.

    Raise DataError if a table has too many rows that cannot be read, or a key that repeats.
    """
    if not plans:
        return []
    reading = reading_step(context, [task for plan in plans for task in plan.tasks])
    reading.explain = explain
    yield reading
    made = iter(reading.artifacts)
    tables = [IngestedTable(plan.use, list(itertools.islice(made, len(plan.tasks)))) for plan in plans]
    for plan, table in () if context.is_forecast else zip(plans, tables, strict=True):
        if refusal := too_many_rejects(context.spec, zip(plan.names, table.partitions, strict=True)):
            raise DataError(refusal)

    timeless = [each for each in tables if not each.use.join.time]
    slots = [context.store.slot("unique", keys.unique(each)) for each in timeless]
    by_key = {slot.key: each for slot, each in zip(slots, timeless, strict=True)}

    def check(empty: list[Slot]) -> None:
        context.execute(
            "_beam_jobs.lookup:check_keys", context.spec, [by_key[each.key] for each in empty], empty
        )

    def why_unchecked(empty: list[Slot]) -> list[str]:
        return [
            f"tables.{by_key[each.key].use.join.table} is not checked for repeated keys" for each in empty
        ]

    yield Step(slots, check, why_unchecked, is_repeatable=True, is_latest=False)
    return tables


def lookup_step(
    context: Context, ingested: Sequence[tuple[IngestTask, Artifact]], tables: Sequence[IngestedTable]
) -> Step:
    """Return the step that looks partitions up. A slot covers only those of a table that its rows reach."""
    horizons = [Horizon(each.use, map(moments_in, each.partitions)) for each in tables]
    features, slots, by_key = keys.lookup_features(ingested[0][0].reading) if ingested else {}, [], {}
    for task, artifact in ingested:
        moments = moments_in(artifact)
        reached = [
            IngestedTable(each.use, [*itertools.compress(each.partitions, horizon.reached_from(moments))])
            for each, horizon in zip(tables, horizons, strict=True)
        ]
        slots.append(slot := context.store.slot("lookup", keys.lookup(artifact, features, reached)))
        by_key[slot.key] = LookupTask(artifact, task.reading, slot)

    def look_up(empty: list[Slot]) -> None:
        context.execute(
            "_beam_jobs.lookup:look_up", context.spec, [by_key[each.key] for each in empty], tables
        )

    return Step(slots, look_up, is_repeatable=True, is_latest=False)


def cutting_step(context: Context, cuts: Sequence[CutTask]) -> Step:
    """Return the step that cuts typed copies at the edges of a window or a time split."""
    by_key = {cut.slot.key: cut for cut in cuts}
    return Step(
        [cut.slot for cut in cuts],
        lambda slots: context.execute(
            "_beam_jobs.ingest:cut", context.spec, [by_key[one.key] for one in slots]
        ),
        explain=lambda _: ["a window or the time split has moved"],
        is_repeatable=True,
        is_latest=False,
    )


def filled(context: Context, steps: Generator[Step, None, Result]) -> Result:
    """Fill the steps outside any stage's own, and return their result."""
    try:
        while True:
            next(steps).fill(context)
    except StopIteration as end:
        return end.value
