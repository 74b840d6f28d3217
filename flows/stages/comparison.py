"""Score the live model and the new one on this build's eval rows."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

from shardmill.errors import DataError, ShardmillError, SpecError, listing
from shardmill.reading.fields import Field
from shardmill.reading.jobs import CutTask, Ingested, IngestTask, chunks_of
from shardmill.serving.publishing import MODEL, Blocked, Compared, Version
from shardmill.serving.served import Served
from shardmill.sources.registry import open_source
from shardmill.storage.fingerprints import Fingerprints
from shardmill.store.artifacts import Artifact, Slot, Store
from shardmill.store.records import IngestInfo, Obstacle

from ..plan import keys
from ..plan.context import Context
from ..plan.ingest_plan import ingest_tasks, plan_tables_of
from .ingest_steps import cutting_step, filled, lookup_step, reading_step, table_steps

# This keeps a field that only the live model reads apart from the spec's own.
_PREFIX = "published:"


def known_comparison(store: Store, model: str, live: Version) -> Compared | Blocked | None:
    """Return the stored comparison of a model with the live version, or None if it has not been made."""
    if (artifact := store.slot("compare", keys.compare(model, live.model)).find()) is None:
        return None
    kind = Blocked if "obstacle" in artifact.info else Compared
    return kind.model_validate({"version": live.number, "model": live.model, **artifact.info})


def score_both(context: Context, live: Version, slots: list[Slot]) -> None:
    """Fill the one slot with both models' metrics on the same eval rows, or with the obstacle to that."""
    if obstacle := _score(context, live, slots[0]):
        slots[0].commit(Obstacle(obstacle=obstacle))


def _score(context: Context, live: Version, slot: Slot) -> str | None:
    """Have the trainer fill the slot, or return why the live model cannot be scored."""
    assert context.spec.label is not None
    candidate, served = context.artifacts["evaluate"].folder / MODEL, Served.load(live.folder)
    if obstacle := served.other_question(
        context.spec.label, Served.load(candidate).classes, context.plan.computed
    ):
        return obstacle
    partitions = [each for each in context.partitions if each.used.info_as(IngestInfo).rows.eval]
    ingested = [each.used for each in partitions]
    columns = served.columns_among(partitions[0].task.reading.fields)
    lacking = {
        name: replace(field, name=_PREFIX + name)
        for name, field in served.ingested_fields().items()
        if name not in columns
    }
    needs = listing(dict.fromkeys(field.column for field in lacking.values()))
    if lacking:
        try:
            ingested = _ingest_again(context, live, partitions, list(lacking.values()))
        except (DataError, SpecError) as error:
            return f"it needs {needs}, and {str(error).partition('. ')[0].rstrip('.')}"
        columns |= {name: field.name for name, field in lacking.items()}
    rows, all_rows = sum(each.info_as(IngestInfo).rows.eval for each in ingested), context.rows.eval
    if 2 * rows < all_rows:
        return f"it can read {needs} in only {rows:,} of the {all_rows:,} eval rows"
    job, chunks = "_trainer.compare_stage:compare", chunks_of(ingested, "eval")
    context.execute(job, slot, context.artifacts["analyze"], candidate, live.folder, columns, chunks, rows)
    return None


def _ingest_again(
    context: Context, live: Version, partitions: list[Ingested], fields: list[Field]
) -> list[Artifact]:
    """Ingest the partitions with more fields, and cut them as before. More fields move no row's split."""
    with ExitStack() as sources:
        tasks: list[IngestTask] = []
        for _, group in itertools.groupby(partitions, lambda each: id(each.task.source)):
            tasks += _wider_tasks(context, list(group), fields, sources)
        plans = sources.enter_context(plan_tables_of(live, context.spec, context.store, tasks[0].reading))
        tables = filled(context, table_steps(context, plans))
        wholes = reading_step(context, tasks, blame_spec=True).fill(context)
    if tables:
        wholes = lookup_step(context, list(zip(tasks, wholes, strict=True)), tables).fill(context)
    uncut, cuts = [], []
    for before, task, whole in zip(partitions, tasks, wholes, strict=True):
        if bounds := before.used.inputs.get("bounds"):
            slot = context.store.slot("cut", keys.cut(whole, bounds))
            cuts.append(CutTask(whole, task.reading, tuple(bounds), slot))
        else:
            uncut.append(whole)
    return uncut + cutting_step(context, cuts).fill(context)


def _wider_tasks(
    context: Context, partitions: list[Ingested], fields: list[Field], sources: ExitStack
) -> list[IngestTask]:
    """Plan one source's partitions with more fields. It is listed again, as a table's snapshot has ended."""
    first, fingerprints = partitions[0].task, Fingerprints(context.store.fingerprints)
    reading = replace(first.reading, fields=(*first.reading.fields, *fields))
    source = open_source(first.source.spec, context.spec.folder, reading.columns)
    sources.callback(source.close)
    try:
        listed = {each.name: each for each in source.partitions(fingerprints)}
    except (DataError, SpecError) as error:
        if not source.cheap_to_list:  # it reads the rows to list them, so a lost column shows here
            raise
        # A passing fault must not be cached as an obstacle, which the default gate would let by.
        raise ShardmillError(f"The live model cannot be scored just now: {error}") from error
    for before in partitions:
        partition = listed.get(before.name)
        if partition is None or partition.stamps.items() - before.task.partition.stamps.items():
            raise ShardmillError(f"{before.name} changed during the run. Run again.")
    same = [listed[each.name] for each in partitions]
    return list(ingest_tasks(context.store, source, reading, same, fingerprints))
