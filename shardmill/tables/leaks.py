"""Refuse a feature that is computed from its own row's label."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from shardmill.arrays import flags, floats, is_missing, plain
from shardmill.derive.scope import Scope
from shardmill.errors import SpecError
from shardmill.reading.fields import Field, Join
from shardmill.sources.base import plain_name
from shardmill.spec.pipeline import Spec
from shardmill.tables.reach import seen_after

# One cell of any other kind may hold several facts, as a file's path holds both its class and its name.
_SINGLE_FACTS = ("number", "integer", "timestamp")


def refuse_leaks(spec: Spec, fields: Sequence[Field], rows: Scope, tables: Mapping[str, Scope]) -> None:
    """Raise SpecError for the first input that is made from the label, in its row or through a table."""
    if not (label := next((each for each in fields if each.name == "label"), None)):
        return
    home = tables[label.lookup.join.table] if label.lookup else rows
    truth = label.lookup.value if label.lookup else label
    assert truth is not None
    for field in (each for each in fields if each.name in spec.features and each.kind != "keep"):
        advice = "Remove it, or make it `keep`."
        is_leak = not label.lookup and _reveal(field.own_parts, truth)
        if not is_leak and (lookup := field.lookup):
            join = lookup.join
            read = filter(None, [lookup.value, join.where, join.time, join.known, *join.table_key])
            if _reveal(read, truth) and _share_rows(home, tables[join.table]):
                is_leak = (
                    join.row_key == label.lookup.join.row_key if label.lookup else _sees_itself(join, rows)
                )
            if join.time:
                advice = (
                    f"A row is visible to itself in tables.{join.table}. Give that table `known`, the column "
                    "that says when its label became known."
                )
        if is_leak:
            raise SpecError(f"features.{field.name} is computed from the label {label.column!r}. {advice}")


def _reveal(fields: Iterable[Field], truth: Field) -> bool:
    """Tell whether the fields use the label's column or its expression, or all that it is made from."""
    fields = list(fields)
    used = {_content(part) for each in fields for part in each.with_operands()}
    whole = {_content(each) for each in fields if each.kind != "image"}
    stored = [part for part in truth.with_operands() if not part.formula]
    uses_all = all(_content(part) in (used if part.kind in _SINGLE_FACTS else whole) for part in stored)
    return _content(truth) in used or (bool(stored) and uses_all)


def _content(field: Field) -> tuple[str, ...]:
    """Return what is the same for two fields that read one column, or compute one expression."""
    return ("derived", "".join(field.formula.sql.split())) if field.formula else (plain_name(field.column),)


def _share_rows(one: Scope, other: Scope) -> bool:
    """Tell whether two lists of sources have a file or a database's table in common."""

    def origins(scope: Scope) -> set[object]:
        sources = scope.sample.sources
        files = {part.fingerprint for each in sources for part in each.partitions}
        specs = (each.source.spec for each in sources)
        return {*files, *((each.database, each.table, each.query) for each in specs if each.database)}

    return bool(origins(one) & origins(other))


def _sees_itself(join: Join, rows: Scope) -> bool:
    """Tell whether any of the first rows, taken as a row of the table, is visible to itself."""
    times = [each for each in (join.time, join.known) if each]
    fields = {each.name: each for each in (*join.row_fields, *join.table_key, *times)}
    first = rows.sample.first_rows(list(fields.values()))
    if first is None or first.num_columns < len(fields):
        return False
    visible = np.ones(first.num_rows, bool)
    for own, other in zip(join.row_key, join.table_key, strict=True):
        equal = pc.equal(plain(first[own.name]), plain(first[other.name]))
        visible &= flags(equal) & ~is_missing(first[own.name])
    if row_time := join.row_time:
        visible &= seen_after(first, join) < floats(first[row_time.name])
    return bool(visible.any())
