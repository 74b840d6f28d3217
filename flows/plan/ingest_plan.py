"""List a spec's partitions, and check cheaply that they can be read before any work starts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from shardmill.checks.watched import watched_columns
from shardmill.derive.sample import Listed
from shardmill.errors import DataError, SpecError
from shardmill.features.registry import spec_fields
from shardmill.features.row_times import time_fields
from shardmill.reading.fields import TIME, Field, Reading, TableUse, plan_reading
from shardmill.reading.jobs import IngestTask
from shardmill.serving.opening import table_sources
from shardmill.serving.publishing import Version
from shardmill.sources.base import Partition, Source
from shardmill.sources.paths import identity
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import hash_json, read_json, write_json
from shardmill.storage.fingerprints import Fingerprints
from shardmill.store.artifacts import Store
from shardmill.tables.catalog import Catalog, open_listed

from . import keys

_CHECKED_HERE = 32


@dataclass(frozen=True)
class TablePlan:
    """The partitions of one table, each with the slot of its typed copy."""

    use: TableUse
    tasks: list[IngestTask]

    @property
    def names(self) -> list[str]:
        """The partitions' names, which differ from those of the same files anywhere else in the spec."""
        return [f"tables.{self.use.join.table}: {task.partition.name}" for task in self.tasks]


@dataclass(frozen=True)
class IngestPlan:
    """The partitions of all a spec's sources, each with the slot of its typed copy."""

    tasks: list[IngestTask]
    raw_schema: str | None  # of a user's preprocessing_fn
    readings: dict[str, keys.Inputs]  # what each source's partitions share, by its hash
    tables: Sequence[TablePlan] = ()
    computed: Mapping[str, Field] = field(default_factory=dict)  # the fields that are derived or looked up

    @property
    def table_tasks(self) -> dict[str, IngestTask]:
        """The partitions of all tables, by their `TablePlan.names`."""
        return {name: task for each in self.tables for name, task in zip(each.names, each.tasks, strict=True)}

    @property
    def all_tasks(self) -> dict[str, IngestTask]:
        """The partitions of the sources and of the tables, by name."""
        return {task.partition.name: task for task in self.tasks} | self.table_tasks

    @property
    def noun(self) -> str:
        """What to call the partitions in a message."""
        return "file" if all(task.partition.stamps for task in self.tasks) else "partition"

    def save(self, store: Store) -> None:
        """Record the plan as the spec's last, for `status` to compare the next one with."""
        partitions = {name: task.slot.inputs for name, task in self.all_tasks.items()}
        write_json(store.partitions, vars(LastIngest(partitions, self.readings)))

    def removed_since(self, store: Store) -> int:
        """Count the partitions of the spec's last ingest that this plan lacks."""
        return len(LastIngest.load(store).partitions.keys() - self.all_tasks.keys())


@dataclass(frozen=True)
class LastIngest:
    """The inputs of each partition in the spec's last ingest, by name, and the readings that they cite."""

    partitions: dict[str, keys.Inputs]
    readings: dict[str, keys.Inputs]

    @classmethod
    def load(cls, store: Store) -> "LastIngest":
        return cls(**record) if (record := read_json(store.partitions)) else cls({}, {})


@contextmanager
def planning(spec: Spec, store: Store, fingerprints: Fingerprints) -> Iterator[IngestPlan]:
    """List the spec's partitions, which can be read as they were listed until the block ends."""
    with ExitStack() as stack:
        catalog, fields, raw_schema = Catalog(spec, fingerprints, stack), spec_fields(spec), None
        if spec.transform.preprocessing_fn:
            from shardmill.reading import tfx_schema

            raw_schema = tfx_schema.schema_text(spec, fingerprints, catalog.derived_cells)
            fields += tfx_schema.input_fields(raw_schema)
            watched_columns(spec, fields)  # refuses a check on an unknown column, before any row is read
        planned = catalog.plan(
            [plan_reading(spec, fields + time_fields(spec, each), each.split) for each in spec.sources]
        )
        tasks = [
            task
            for each, reading in planned
            for task in ingest_tasks(store, each.source, reading, each.partitions, fingerprints)
        ]
        _check_listed_once(tasks, "sources")
        first, tables = planned[0][1], []
        for use in first.uses:
            sources = catalog.tables[use.join.table].sample.sources
            tables.append(_plan_table(store, use, sources, fingerprints))
            planned += [(each, use.reading) for each in sources]
        readings = [keys.reading(each.source, reading) for each, reading in planned]
        computed = {
            each.name: each for each in first.fields if (each.formula or each.lookup) and each.name != TIME
        }
        yield IngestPlan(tasks, raw_schema, {hash_json(each): each for each in readings}, tables, computed)


@contextmanager
def plan_tables_of(version: Version, spec: Spec, store: Store, reading: Reading) -> Iterator[list[TablePlan]]:
    """List the tables that a reading for a published version looks up, as they are now."""
    fingerprints, plans = Fingerprints(store.fingerprints), []
    with ExitStack() as stack:
        for use in reading.uses:
            specs = table_sources(version, spec, use.join.table)
            sources = [
                open_listed(each, spec.folder, use.reading.columns, fingerprints, stack) for each in specs
            ]
            plans.append(_plan_table(store, use, sources, fingerprints))
        yield plans


def _plan_table(
    store: Store, use: TableUse, sources: Sequence[Listed], fingerprints: Fingerprints
) -> TablePlan:
    """Give each of a table's partitions the slot of its typed copy."""
    reading = use.reading
    tasks = [
        task
        for each in sources
        for task in ingest_tasks(store, each.source, reading, each.partitions, fingerprints)
    ]
    _check_listed_once(tasks, f"tables.{use.join.table}.sources")
    return TablePlan(use, tasks)


def ingest_tasks(
    store: Store, source: Source, reading: Reading, partitions: list[Partition], fingerprints: Fingerprints
) -> Iterator[IngestTask]:
    """Give each of a source's partitions the slot of its typed copy."""
    shared = hash_json(keys.reading(source, reading))
    has_images = any(field.kind == "image" for field in reading.fields)
    for partition in partitions:
        if has_images:
            from shardmill.reading.image_links import with_linked_images

            partition = with_linked_images(source, partition, reading.fields, fingerprints)
        yield IngestTask(source, partition, reading, store.slot("ingest", keys.ingest(shared, partition)))


def _check_listed_once(tasks: Sequence[IngestTask], key: str) -> None:
    """Refuse a partition that two sources match, whether by one name or through a link."""
    names, files = set[str](), dict[object, IngestTask]()
    has_several = any(task.source is not tasks[0].source for task in tasks)
    for task in tasks:
        name, path, spec = task.partition.name, task.partition.location, task.source.spec
        first = task
        if has_several and isinstance(path, Path):
            part = spec.table, spec.query, spec.sheet, *task.partition.values.items()
            first = files.setdefault((identity(path), part), task)
        if name in names or first is not task:
            link = f" (once as {first.partition.name})" * (first.partition.name != name)
            raise SpecError(
                f"{key}: {name} is matched twice{link}, so its rows would count twice or stand in two "
                "splits. Narrow one `path`."
            )
        names.add(name)


def check_columns(new: Sequence[IngestTask], all_new: bool) -> None:
    """Refuse partitions that lack a column in use, before any row is read.

    A column that no partition has is a mistake in the spec, and one that only some lack is bad data.
    `all_new` says that no cached partition has shown the column to exist.
    """
    from shardmill.reading.typed_rows import MissingColumnError, PartitionReader

    missing, readable = None, not all_new
    # The workers check the rest, in parallel and still before any row is read.
    for task in new[:_CHECKED_HERE]:
        try:
            readable |= not PartitionReader(task.source, task.partition, task.reading).is_empty
        except MissingColumnError as error:
            missing = missing or error
        if missing and readable:
            break
    if missing:
        raise (DataError if readable else SpecError)(str(missing))
