"""`shardmill predict`: find the published model, and have a worker score the data with it."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill.derive.sample import Listed
from shardmill.errors import SpecError
from shardmill.features.registry import feature_field
from shardmill.reading.fields import Field, Reading
from shardmill.reading.jobs import PredictTask
from shardmill.serving.opening import find_version
from shardmill.serving.served import Served
from shardmill.sources.paths import find_files
from shardmill.sources.registry import format_of, source_class
from shardmill.spec.load import as_source, source_keys
from shardmill.spec.pipeline import Spec
from shardmill.spec.runner import RunnerSpec
from shardmill.spec.sources import SourceSpec
from shardmill.storage.files import StorePath, local_copy, require_local
from shardmill.storage.fingerprints import Fingerprints, StampsOnly
from shardmill.store.artifacts import Store
from shardmill.tables.catalog import Catalog, open_listed

from ..plan.cache import usable
from ..plan.context import Context
from ..plan.ingest_plan import TablePlan, plan_tables_of
from ..run.log_file import open_log
from ..stages.ingest_steps import filled, table_steps
from ..workers.worker import BEAM, Worker


def predict(spec: Spec, data: str, output: Path) -> str:
    """Score `data` with the live model into a Parquet file, and return what to tell the user."""
    import pyarrow.parquet as pq

    if output.suffix.lower() not in (".parquet", ".pq"):
        raise SpecError(
            f"-o: the scores are written as Parquet, so end the name {output.name!r} in .parquet."
        )
    store, live, keys = Store(spec), find_version(spec), source_keys(data)
    model = live.folder
    fields = (served := Served.load(model)).fields()
    kept = [feature_field(name, each) for name, each in spec.features.items() if not each.is_input]
    taken = {"prediction", "probability", *(each.name for each in fields.values())}
    if clash := next((field.name for field in kept if field.name in taken), None):
        raise SpecError(f"features.{clash}: the name is taken by the model's input or output. Rename it.")
    source_spec, output = _source(spec, keys), require_local(output).absolute()
    if served.dialect:
        source_spec = source_spec.model_copy(update={"units": served.dialect.units | source_spec.units})
    if output.is_dir() or output.resolve() in _files(source_spec, Path.cwd()):
        raise SpecError(f"-o: {output} is a folder, or is among the data to score. Name a new file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        ExitStack() as stack,
        open_log(store, "predict", optional=True) as log,
        local_copy(model) as local_model,
        tempfile.TemporaryDirectory(prefix=".shardmill-", dir=output.parent) as scratch,
    ):
        # Only this machine has the data and the model's copy. The job gets scratch space of its own, because
        # a run that starts meanwhile empties the store's.
        worker = Worker(log)
        context = Context(spec.model_copy(update={"store": scratch, "runner": RunnerSpec()}), worker)
        try:
            worker.start([f"{BEAM}.ingest", f"{BEAM}.predict"])  # it loads while the data is listed
            rows, reading = _open_data(spec, source_spec, served, kept, stack)
            with plan_tables_of(live, spec, store, reading) as plans:
                tables = filled(context, table_steps(context, [_in_scratch(context, each) for each in plans]))
            rejects = output.with_suffix(".rejected.jsonl")
            habits = served.dialect.habits_for(rows.source, keys) if served.dialect else None
            task = PredictTask(
                rows.source, rows.partitions, reading, local_model, output, rejects, tables, habits
            )
            context.execute("_beam_jobs.predict:predict", context.spec, task)
        finally:
            worker.stop()
    return f"Wrote {pq.read_metadata(output).num_rows:,} rows to {output}, from model version {model.name}."


def _open_data(
    spec: Spec, source: SourceSpec, served: Served, kept: list[Field], stack: ExitStack
) -> tuple[Listed, Reading]:
    """List the data to score, and say how to read the model's inputs and the spec's `keep` features.

    A kept column that is made of the label may be lacking, as the label is in new data.
    """
    catalog, inputs = (
        Catalog(spec, Fingerprints(Store(spec).fingerprints), stack),
        tuple(served.fields().values()),
    )
    of_label = set(catalog.behind([spec.label.column]) if spec.label and not spec.label.table else ())
    optional = tuple(each.name for each in kept if of_label and of_label <= {*catalog.behind([each.column])})
    wanted = [*catalog.columns_for(Reading(tuple(kept), optional=optional)), *Reading(inputs).columns]
    rows = open_listed(source, Path.cwd(), [*dict.fromkeys(wanted)], StampsOnly(), stack)
    if spec.derive or spec.tables:
        scope = catalog.scope_of([rows])
        for place, field in enumerate(kept := list(kept)):
            lacking = [name for name in catalog.behind([field.column]) if not scope.has_stored(name)]
            is_absent = lacking and field.name in optional and not spec.features[field.name].table
            kept[place] = (
                replace(field, column=lacking[0]) if is_absent else catalog.complete([field], scope)[0]
            )
    return rows, Reading((*kept, *inputs), "test", optional=optional)


def _in_scratch(context: Context, plan: TablePlan) -> TablePlan:
    """Return the plan with each partition that no run has ingested yet moved into the context's own store."""
    found = usable(context.spec, [task.slot for task in plan.tasks])
    tasks = [
        task if artifact else replace(task, slot=replace(task.slot, root=context.store.root))
        for task, artifact in zip(plan.tasks, found, strict=True)
    ]
    return replace(plan, tasks=tasks)


def _source(spec: Spec, keys: dict[str, Any]) -> SourceSpec:
    """Return the source to score, with the options of the spec's source that holds the same files.

    Failing that, the spec's sources of the same format lend theirs. Any in `keys` override them.
    """
    given = as_source(keys)
    files, kind = _files(given, Path.cwd()), _kind(given, Path.cwd())
    own = [each for each in spec.sources if files and files <= _files(each, spec.folder)]
    alike = [each for each in spec.sources if _kind(each, spec.folder) == (kind or each.format)]
    choices = [_lent_options(each) for each in own or alike]
    for key in sorted({key for choice in choices for key in choice} - keys.keys() - {"format"}):
        if any(choice.get(key) != choices[0].get(key) for choice in choices):
            raise SpecError(f"The spec's sources differ in `{key}`, so give DATA as '{{path: …, {key}: …}}'.")
    return as_source({**(choices[0] if choices else {}), **keys})


def _lent_options(source: SourceSpec) -> dict[str, Any]:
    """Return the keys of one of the spec's sources that can apply to other files too."""
    return source.cell_options() | source.model_dump(include={"format", "constants"}, exclude_defaults=True)


def _files(source: SourceSpec, folder: Path) -> set[StorePath]:
    """Return the files that the source's `path` matches, which may be none."""
    try:
        return {path.resolve() for path in find_files(source.path, folder)} if source.path else set()
    except SpecError:  # the training data may be gone
        return set()


def _kind(source: SourceSpec, folder: Path) -> str | None:
    """Return the source's format, by its path alone if its files are gone."""
    try:
        return source_class(source, folder).name
    except SpecError:
        return format_of(Path(source.path or ""))
