"""Choose the column that tells each row's time, for windows and time splits."""

import re
from dataclasses import replace

from shardmill.errors import SpecError
from shardmill.features.registry import feature_field
from shardmill.reading.fields import TIME, Field
from shardmill.sources.base import plain_name
from shardmill.sources.paths import display_name, find_files, hive_values
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SourceSpec


def time_fields(spec: Spec, source: SourceSpec) -> list[Field]:
    """Return the source's time field in a list, which is empty unless it has a window or is split by time.

    A timestamp feature of the same column says how the times are spelt.
    """
    split_by = None if source.split else spec.split.by
    if not (source.window or split_by):
        return []
    if split_by and source.window_by and plain_name(split_by) != plain_name(source.window_by):
        raise SpecError("sources: `window_by` and `split.by` must name the same column.")
    fields = (feature_field(name, options) for name, options in spec.features.items() if not options.table)
    stamps = {plain_name(field.column): field for field in fields if field.kind == "timestamp"}
    column = source.window_by or spec.split.by or source.partition_by or _date_folder(spec, source)
    if column is None and len(stamps) != 1 and not (column := spec.time):
        raise SpecError("sources: a `window` needs `window_by`, the column that holds each row's time.")
    column = column or next(iter(stamps.values())).column
    field = stamps.get(plain_name(column), Field(TIME, column, "timestamp"))
    return [replace(field, name=TIME, required=True)]


def _date_folder(spec: Spec, source: SourceSpec) -> str | None:
    """Return the key of folders such as `day=2026-01-31`, or None unless exactly one key has dates."""
    if not source.path:
        return None
    values = hive_values(display_name(find_files(source.path, spec.folder)[0], spec.folder))
    dated = [key for key, value in values.items() if re.match(r"\d{4}-\d\d-\d\d", value or "")]
    return dated[0] if len(dated) == 1 else None
