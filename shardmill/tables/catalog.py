"""Open a spec's sources and tables, and say for each field how it is derived or looked up."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from shardmill.derive.definitions import Definitions
from shardmill.derive.sample import Listed, Sample
from shardmill.derive.scope import Scope
from shardmill.errors import SpecError
from shardmill.reading.fields import TIME, Field, Join, Kind, Lookup, Reading
from shardmill.sources.base import Partition, Source
from shardmill.sources.registry import open_source
from shardmill.spec.features import FeatureSpec
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SourceSpec
from shardmill.spec.tables import AGGREGATE_OPTIONS
from shardmill.storage.fingerprints import Fingerprints
from shardmill.tables.leaks import refuse_leaks


def open_listed(
    spec: SourceSpec, folder: Path, wanted: Sequence[str], fingerprints: Fingerprints, stack: ExitStack
) -> Listed:
    """Open a source, which `stack` will close, and list its partitions."""
    source = stack.enter_context(closing(open_source(spec, folder, wanted)))
    return Listed(source, source.partitions(fingerprints))


class Catalog:
    """Opens sources as they are needed, and leaves it to `stack` to close them.

    A spec without `derive`, `where` and `tables` has its sources listed, and no row is read.
    """

    def __init__(self, spec: Spec, fingerprints: Fingerprints, stack: ExitStack) -> None:
        self._spec, self._fingerprints, self._stack = spec, fingerprints, stack
        self._definitions = Definitions("", spec.derive, spec.where)
        self.tables: dict[str, Scope] = {}  # those that have been opened

    def _listed(self, source: SourceSpec, wanted: Iterable[str]) -> Listed:
        return open_listed(
            source, self._spec.folder, [*dict.fromkeys(wanted)], self._fingerprints, self._stack
        )

    def plan(self, readings: Sequence[Reading]) -> list[tuple[Listed, Reading]]:
        """List the spec's own sources, and complete the reading of each. Refuse whatever cannot work."""
        spec, others = self._spec, self._definitions.source_columns
        sources = [
            self._listed(source, [*self.columns_for(reading), *others])
            for source, reading in zip(spec.sources, readings, strict=True)
        ]
        if not (spec.derive or spec.where or spec.tables or spec.time):
            return list(zip(sources, readings, strict=True))
        rows = self.scope_of(sources)
        rows.check()
        if spec.time:
            rows.require(spec.time, "time")
        key = [Field("", name, "cells") for name in spec.split.key or () if not rows.has_stored(name)]
        derived_key = tuple(rows.field(each, "split.key").named_by_content() for each in key)
        planned = []
        for source, reading in zip(sources, readings, strict=True):
            fields = tuple(self.complete(reading.fields, rows, reading.optional))
            own_key = tuple(each for each in derived_key if each.formula and reading.key)
            planned.append((source, replace(reading, fields=fields, where=rows.where(), derived_key=own_key)))
        refuse_leaks(spec, planned[0][1].fields, rows, self.tables)
        return planned

    def columns_for(self, reading: Reading) -> list[str]:
        """List the source's columns that a reading will need once its fields are complete."""
        columns = []
        for field in reading.fields:
            if table := self._spec.tables.get(self._table_of(field.name) or ""):
                columns += [*table.key, *filter(None, [table.time and self._spec.time])]
            elif reading.needs(field):
                columns.append(field.column)
        return self.behind([*columns, *reading.key])

    def behind(self, columns: Iterable[str]) -> list[str]:
        """List the source's columns that these columns of the rows are, or are derived from."""
        return self._definitions.behind(columns)

    def derived_cells(self, source: Source, partition: Partition) -> dict[str, pa.Array]:
        """Return the derived columns of a partition's first rows, by name. A duration is in seconds."""
        rows, fields = self.scope_of([Listed(source, [partition])]), {}
        for each in self._definitions:
            kind: Kind = "number" if rows.likeliest_type(each.name) == "INTERVAL" else "cells"
            fields[each.name] = rows.field(Field("", each.name, kind), each.key).named_by_content()
        first = rows.sample.first_rows(list(fields.values())) if fields else None
        return {} if first is None else {name: first[each.name] for name, each in fields.items()}

    def scope_of(self, sources: Sequence[Listed]) -> Scope:
        """Return the columns of the rows, with their types as these sources show them."""
        return Scope(self._definitions, Sample(sources), self._features_from(None))

    def complete(self, fields: Iterable[Field], rows: Scope, optional: Sequence[str] = ()) -> list[Field]:
        """Return the spec's fields, each with its formula or its lookup if it has one."""
        completed = []
        for field in fields:
            key = self._key_of(field)
            if table := self._table_of(field.name):
                completed.append(replace(field, lookup=self._lookup(field, self._join(table, rows), key)))
                continue
            if field.name not in optional:
                rows.require(field.column, key)
            completed.append(rows.field(field, key))
        return completed

    def _key_of(self, field: Field) -> str:
        """Return the key of the spec that asks for a field."""
        if field.name in self._spec.features:
            return f"features.{field.name}"
        if field.name == TIME:
            return "split.by" if field.column == self._spec.split.by else "sources: window_by"
        return {"label": "label.column", "weight": "label.weight"}.get(field.name, "transform.schema")

    def _table_of(self, name: str) -> str | None:
        options = self._spec.label if name == "label" else self._spec.features.get(name)
        return options.table if options else None

    def _features_from(self, table: str | None) -> dict[str, FeatureSpec]:
        return {name: each for name, each in self._spec.features.items() if each.table == table}

    def _table(self, name: str) -> Scope:
        """Return a table's columns, opening its sources on first use."""
        if name not in self.tables:
            spec, table, features = self._spec, self._spec.tables[name], self._features_from(name)
            definitions = Definitions(f"tables.{name}.", table.derive, table.where)
            label = spec.label.column if spec.label and spec.label.table == name else None
            values = [_value_column(each, options) for each, options in features.items()]
            columns = filter(None, [*table.key.values(), table.time, table.known, label, *values])
            wanted = [*definitions.behind(columns), *definitions.source_columns]
            try:
                sources = [self._listed(each, wanted) for each in table.sources]
            except SpecError as error:
                raise SpecError(f"tables.{name}.sources: {str(error).removeprefix('sources: ')}") from None
            self.tables[name] = Scope(definitions, Sample(sources), features)
            self.tables[name].check()
        return self.tables[name]

    def _join(self, name: str, rows: Scope) -> Join:
        options, table, key = self._spec.tables[name], self._table(name), f"tables.{name}"

        def key_of(scope: Scope, columns: Iterable[str]) -> tuple[Field, ...]:
            return tuple(_hidden(scope, Field("", column, "token"), f"{key}.key") for column in columns)

        join = Join(name, key_of(rows, options.key), key_of(table, options.key.values()), where=table.where())
        if not (options.time and self._spec.time):
            return join
        (row_time, rows_are_zoned), times = rows.time(self._spec.time, "time"), []
        for role, column in (("time", options.time), ("known", options.known)):
            field, is_zoned = table.time(column, f"{key}.{role}") if column else (None, None)
            if {is_zoned, rows_are_zoned} == {True, False}:
                own, other = ("a time zone", "none") if is_zoned else ("no time zone", "one")
                raise SpecError(
                    f"{key}.{role}: {column!r} has {own}, and the rows' `time`, {self._spec.time!r}, has "
                    f"{other}, so they cannot be compared. Under `derive`, give the other its zone, as in "
                    f"\"{self._spec.time if is_zoned else column} AT TIME ZONE 'UTC'\"."
                )
            times.append(field and field.named_by_content())
        row_time = replace(row_time, required=True).named_by_content()
        return replace(join, row_time=row_time, time=times[0], known=times[1])

    def _lookup(self, field: Field, join: Join, key: str) -> Lookup:
        table, options = self._table(join.table), self._spec.features.get(field.name)
        if options is None or options.aggregate is None:
            table.require(field.column, key)
            kind = field.kind
            if kind == "keep":  # its value needs one type in all the table's partitions
                kind = "number" if table.holds_fractions(field.column) else "token"
            # Text is cut into words only once it has been looked up.
            value = _hidden(table, replace(field, kind=kind, raw=kind == "text"), key)
            return Lookup(join, value, reach=self._spec.tables[join.table].within)
        if AGGREGATE_OPTIONS[options.aggregate].takes_any_cell:
            cells = Field("", field.column, "token")
        elif field.is_list or field.kind == "timestamp":
            cells = replace(field, is_list=False, size=None, shape=())
        else:
            cells = Field("", field.column, "number")
        of_column = _hidden(table, cells, key) if _value_column(field.name, options) else None
        return Lookup(join, of_column, options.aggregate, options.over, getattr(options, "max_length", None))


def _value_column(name: str, options: FeatureSpec) -> str | None:
    """Return the table's column that a feature reads, or None if it takes the rows as such."""
    needs_one = not options.aggregate or AGGREGATE_OPTIONS[options.aggregate].needs_column
    return options.column or (name if needs_one else None)


def _hidden(scope: Scope, field: Field, key: str) -> Field:
    """Return a field that serves a lookup, after checking that its column exists."""
    scope.require(field.column, key)
    return scope.field(field, key).named_by_content()
