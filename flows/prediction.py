"""`shardmill predict`: find the published model, and have a worker score the data with it."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from shardmill.errors import ShardmillError, SpecError
from shardmill.features.served import Served
from shardmill.fingerprints import StampsOnly
from shardmill.reading.fields import Reading, feature_field
from shardmill.sources.paths import find_files, format_of
from shardmill.sources.registry import kind_of, open_source
from shardmill.spec.arguments import as_source, source_keys
from shardmill.spec.features import Keep
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SourceSpec
from shardmill.store import Store
from shardmill.tasks import PredictTask

from .launch import open_log
from .publishing import Published
from .worker import Worker

_ORIGIN_KEYS = {"path", "arrays", "database", "table", "query", "partition_by", "split"}


def predict(spec: Spec, data: str, output: Path) -> str:
    """Returns what to tell the user."""
    store = Store(spec)
    if (model := Published(store).folder()) is None:
        raise ShardmillError(f"{spec.name} has no published model yet. Use `shardmill run` first.")
    fields = Served.load(model).fields()
    kept = [feature_field(name, each) for name, each in spec.features.items() if isinstance(each, Keep)]
    for field in kept:
        if field.name in ("prediction", "probability") or field.name in {
            each.name for each in fields.values()
        }:
            raise SpecError(
                f"features.{field.name}: the name is taken by the model's input or output. Rename it."
            )
    reading = Reading((*kept, *fields.values()), "test")
    source_spec, output = _source(spec, source_keys(data)), output.absolute()
    if output.is_dir() or (
        source_spec.path and output.resolve() in map(Path.resolve, find_files(source_spec.path, Path.cwd()))
    ):
        raise SpecError(f"-o: {output} is a folder, or is among the data to score. Name a new file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        closing(open_source(source_spec, Path.cwd(), reading.columns)) as source,
        open_log(store, "predict") as log,
        tempfile.TemporaryDirectory(prefix=".shardmill-", dir=output.parent) as scratch,
    ):
        task = PredictTask(
            source,
            source.partitions(StampsOnly()),
            reading,
            model,
            output,
            output.with_suffix(".rejected.jsonl"),
        )
        worker = Worker(log)
        try:
            # Its own scratch space, which a run that starts meanwhile does not sweep away.
            worker("_beam_jobs.predict:predict", spec.model_copy(update={"store": scratch}), task)
        finally:
            worker.stop()
    return f"Wrote {pq.read_metadata(output).num_rows:,} rows to {output}, from model version {model.name}."


def _source(spec: Spec, keys: dict[str, Any]) -> SourceSpec:
    """A bare path is read as the spec reads that very file, or else as it reads files of that kind."""
    if keys.keys() != {"path"}:
        return as_source(keys)
    files = set(map(Path.resolve, find_files(keys["path"], Path.cwd())))
    own, alike = [], []
    for source in filter(lambda source: source.path, spec.sources):
        try:
            if files <= set(map(Path.resolve, find_files(source.path or "", spec.folder))):
                own.append(source)
        except SpecError:  # the training data may be gone
            pass
        kind = _kind(source, spec.folder) or format_of(Path(source.path or ""))
        if kind == (_kind(as_source(keys), Path.cwd()) or source.format):
            alike.append(source)
    options = next((each.model_dump(exclude_defaults=True, exclude=_ORIGIN_KEYS) for each in own + alike), {})
    return as_source({**options, **keys})


def _kind(source: SourceSpec, folder: Path) -> str | None:
    try:
        return kind_of(source, folder)
    except SpecError:
        return None
